"""Small layers. They are initialised with NumPy, since each random JAX call on a new shape costs a compilation."""

from collections.abc import Callable
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike


def apply_relu(x: Array) -> Array:
    return jnp.where(x > 0, x, 0)


def apply_leaky_relu(x: Array) -> Array:
    return jnp.where(x > 0, x, 0.01 * x)


def apply_sigmoid(x: Array) -> Array:
    return (1 + jnp.tanh(x / 2)) / 2


def apply_leaky_relu_and_silu(x: Array) -> Array:
    """Apply leaky ReLU, which fits thresholds, to the first half of `x`, and SiLU, which fits products, to the rest."""
    relu_input, silu_input = jnp.split(x, [x.shape[-1] // 2], -1)
    return jnp.concatenate([apply_leaky_relu(relu_input), silu_input * apply_sigmoid(silu_input)], -1)


def to_float_array(value: ArrayLike) -> Array:
    """Return `value` as a JAX array in the precision that JAX is set to."""
    return jax.device_put(np.asarray(value, jnp.result_type(float)))


class Dense(eqx.Module):
    """An affine map. `gain` scales its initial weights and bias; with 0 its initial output is zero."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, gain: float | np.ndarray = 1.0):
        self.weight = to_float_array(rng.normal(0, gain / max(inputs, 1) ** 0.5, (inputs, outputs)))
        self.bias = to_float_array(rng.normal(0, 0.1 * gain, outputs))

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        return x @ self.weight + self.bias


class Mlp(eqx.Module):
    """Dense layers between consecutive `sizes`, with `activation` between them. `gain` applies to the last layer."""

    layers: tuple[Dense, ...]
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        sizes: list[int],
        rng: np.random.Generator,
        activation: Callable[[Array], Array] = jnp.tanh,
        gain: float = 1.0,
    ):
        *hidden_shapes, output_shape = pairwise(sizes)
        self.layers = (*(Dense(*shape, rng) for shape in hidden_shapes), Dense(*output_shape, rng, gain))
        self.activation = activation

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class Gru(eqx.Module):
    """A gated recurrent cell that takes projected inputs, so that the projection can be hoisted out of the loop."""

    recurrent: Dense

    def __init__(self, size: int, rng: np.random.Generator):
        self.recurrent = Dense(size, 3 * size, rng, gain=0.7)

    def __call__(self, state: Float[Array, " size"], inputs: Float[Array, " 3*size"] | float) -> Float[Array, " size"]:
        recurrent = self.recurrent(state)
        state_reset, state_update, state_candidate = jnp.split(recurrent, 3)
        input_reset, input_update, input_candidate = jnp.split(jnp.broadcast_to(inputs, recurrent.shape), 3)
        candidate = jnp.tanh(input_candidate + apply_sigmoid(state_reset + input_reset) * state_candidate)
        return candidate + apply_sigmoid(state_update + input_update + 1) * (state - candidate)
