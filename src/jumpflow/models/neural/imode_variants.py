"""The three variants of IMODE in Tables 1 to 3 of Gwak et al. 2020."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from jumpflow.core.events import Event, ExogenousInput, Prediction
from jumpflow.core.parameters import Role
from jumpflow.core.solvers import take_rk4_step
from jumpflow.models.composition import (
    AbstractPrecomputedFlow,
    JumpFlow,
    Rk4Flow,
    build_dose_inputs,
    build_reading_inputs,
    get_input_sizes,
)
from jumpflow.models.layers import Mlp, apply_leaky_relu, to_float_array
from jumpflow.models.spec import Spec

DEFAULT_SIZE = 40  # The size of hidden states and layers in the paper's appendix.
LATENT_FIELD_SCALE = 0.1  # Latent vector fields are per ten median intervals, so that they are initially small.
MAX_INNOVATION = 4.0  # In typical changes. It bounds the correction after a long gap or an outlier.
INITIAL_LEAK = 0.2  # A retention of 0.96 per event.


class ImodeVariantState(NamedTuple):
    h: Any
    z_x: Any
    z_a: Any


class _VectorField(eqx.Module):
    """The continuous dynamics. Without networks, h' = z_x + z_a, and z_x and z_a are constant."""

    typical_change: Array = eqx.field(metadata={"role": Role.CONSTANT})  # Of h, in one median interval.
    h: Mlp | None = None
    z_x: Mlp | None = None
    z_a: Mlp | None = None
    decay: Any = None

    def __call__(self, latent: ImodeVariantState, drive: ExogenousInput) -> ImodeVariantState:
        if self.h is None or self.z_x is None:
            return ImodeVariantState(self.typical_change * (latent.z_x + latent.z_a), *map(jnp.zeros_like, latent[1:]))
        # The decay rate is below 1 per median interval, where the Runge-Kutta step is stable.
        z_a = LATENT_FIELD_SCALE * self.z_a(latent.z_a) if self.z_a else -(1 + jnp.tanh(self.decay)) / 2 * latent.z_a
        h = self.typical_change * self.h(jnp.concatenate(latent))
        return ImodeVariantState(h, LATENT_FIELD_SCALE * self.z_x(latent.z_x), z_a)


class _Affine(NamedTuple):
    weight: Array
    bias: Array


class _FusedRk4Flow(AbstractPrecomputedFlow):
    """`Rk4Flow` for the general variant's field, with 5 matrix products per step instead of 24.

    The three networks are concatenated into one. Runge-Kutta steps commute with a linear change of variables, so they
    are taken on its hidden layer, where the output layer and the next input layer fuse into one product.

    Attributes:
        fused_layers: The input layer, that product and the output layer.
    """

    field: _VectorField
    fused_layers: tuple[_Affine, ...] = ()

    def precompute_parameters(self) -> Self:
        networks: list[Any] = [self.field.h, self.field.z_x, self.field.z_a]
        (h, z_x, z_a), last_layers = zip(*(network.layers for network in networks), strict=True)
        h_size = len(self.field.typical_change)
        z_weight = block_diag(np.zeros((h_size, 0), np.float32), z_x.weight, z_a.weight)
        input_layer = _Affine(jnp.hstack([h.weight, z_weight]), jnp.concatenate([h.bias, z_x.bias, z_a.bias]))
        scale = jnp.pad(self.field.typical_change, (0, len(z_weight) - h_size), constant_values=LATENT_FIELD_SCALE)
        weight = block_diag(*(layer.weight for layer in last_layers))
        bias = jnp.concatenate([layer.bias for layer in last_layers])
        output_layer = _Affine(scale * weight, scale * bias)
        recurrent_layer = _Affine(output_layer.weight @ input_layer.weight, output_layer.bias @ input_layer.weight)
        return replace(self, fused_layers=(input_layer, recurrent_layer, output_layer))

    def __call__(self, latent: ImodeVariantState, elapsed: Array, drive: ExogenousInput) -> ImodeVariantState:
        input_layer, recurrent_layer, output_layer = self.fused_layers or self.precompute_parameters().fused_layers

        def evaluate_field(t: Any, state: Any) -> Any:
            activation = apply_leaky_relu(state[0])
            return activation @ recurrent_layer.weight + recurrent_layer.bias, activation

        state = jnp.concatenate(latent)
        hidden = state @ input_layer.weight + input_layer.bias
        activation_integral = take_rk4_step(evaluate_field, (hidden, jnp.zeros_like(hidden)), 0.0, elapsed)[1]
        next_state = state + activation_integral @ output_layer.weight + elapsed * output_layer.bias
        return ImodeVariantState(*jnp.split(next_state, np.cumsum([len(latent.h), len(latent.z_x)])))


def _initialize_h(h: Array, event: Event) -> Array:
    """Return `h` with its leading components set to each variable's first reading."""
    observed_h, unobserved_h = h[: len(event.reading)], h[len(event.reading) :]
    return jnp.concatenate([jnp.where(event.first, event.reading, observed_h), unobserved_h])


class _JumpNetworks(eqx.Module):
    """Equation 3 with plain MLPs, as in model files of formats 1 and 2. z_x jumps at a reading, z_a at every event."""

    reading_jump: Mlp
    dose_jump: Mlp

    def __call__(self, latent: ImodeVariantState, event: Event, predicted: Prediction) -> ImodeVariantState:
        h = _initialize_h(latent.h, event)
        z_x = self.reading_jump(jnp.concatenate([h, latent.z_x, build_reading_inputs(event, predicted)]))
        z_a = self.dose_jump(jnp.concatenate([h, latent.z_a, build_dose_inputs(event)]))
        return ImodeVariantState(h, jnp.where(event.seen.any(), z_x, latent.z_x), z_a)


class _SkipJumpNetworks(eqx.Module):
    """Equation 3, where each jump adds an MLP's output to a learned fraction of the state.

    The innovation is a function of h and the reading, so it adds no information. It is an input because a velocity is
    their difference divided by `typical_change`, which for a slow variable needs weights in the hundreds.

    Attributes:
        z_x_leak, z_a_leak: A jump retains `1 / (1 + leak**2)` of the state, which reaches 1 at a finite parameter.
    """

    reading_jump: Mlp
    dose_jump: Mlp
    z_x_leak: Array
    z_a_leak: Array
    typical_change: Array = eqx.field(metadata={"role": Role.CONSTANT})

    def __call__(self, latent: ImodeVariantState, event: Event, predicted: Prediction) -> ImodeVariantState:
        h = _initialize_h(latent.h, event)
        innovation = jnp.where(event.seen & ~event.first, event.reading - predicted.mean, 0) / self.typical_change
        innovation = MAX_INNOVATION * jnp.tanh(innovation / MAX_INNOVATION)
        reading_inputs = jnp.concatenate([h, latent.z_x, build_reading_inputs(event, predicted), innovation])
        z_x = latent.z_x / (1 + self.z_x_leak**2) + self.reading_jump(reading_inputs)
        dose_effect = self.dose_jump(jnp.concatenate([h, latent.z_a, build_dose_inputs(event)]))
        has_dose = ((event.impulse != 0) | (event.rate != 0) | (event.previous_rate != 0)).any()
        z_a = latent.z_a / (1 + self.z_a_leak**2) + jnp.where(has_dose, dose_effect, 0)
        return ImodeVariantState(h, jnp.where(event.seen.any(), z_x, latent.z_x), z_a)


class _Decoder(eqx.Module):
    """The identity, an MLP or, with `typical_change`, the leading components of h plus an MLP in that unit."""

    network: Mlp | None = None
    typical_change: Array | None = eqx.field(default=None, metadata={"role": Role.CONSTANT})

    def __call__(self, latent: ImodeVariantState, drive: ExogenousInput) -> Array:
        decoded = self.network(latent.h) if self.network else latent.h
        return decoded if self.typical_change is None else latent.h[: len(decoded)] + self.typical_change * decoded


def build_variant(name: str, spec: Spec, rng: np.random.Generator) -> JumpFlow:
    """Build the variant `switch`, `decay` or `general`."""
    variable_count = len(spec.variables)
    reading_size, dose_size = get_input_sizes(spec)
    z_size = variable_count if name == "switch" else spec.hidden or DEFAULT_SIZE
    h_size = max(z_size, variable_count) if name == "general" else variable_count

    def build_mlp(input_size: int, output_size: int = z_size, gain: float = 0.1) -> Mlp:
        return Mlp([input_size, spec.width or DEFAULT_SIZE, output_size], rng, apply_leaky_relu, gain)

    changes = [variable.change for variable in spec.variables]
    networks = () if name == "switch" else (build_mlp(h_size + 2 * z_size, h_size, gain=0.5), build_mlp(z_size))
    field = _VectorField(to_float_array(np.resize(changes, h_size)), *networks)
    flow: Any = Rk4Flow(field)
    if name == "decay":
        flow = Rk4Flow(replace(field, decay=to_float_array(np.linspace(-3, 1, z_size))))
    elif name == "general":
        flow = _FusedRk4Flow(replace(field, z_a=build_mlp(z_size)))
    reading_jump = build_mlp(h_size + z_size + reading_size + spec.has_skip_connections * variable_count)
    dose_jump = build_mlp(h_size + z_size + dose_size)
    jump: Any = _JumpNetworks(reading_jump, dose_jump)
    if spec.has_skip_connections:
        leak = to_float_array(np.full(z_size, INITIAL_LEAK))
        jump = _SkipJumpNetworks(reading_jump, dose_jump, leak, leak, to_float_array(changes))
    decoder = _Decoder()
    if name == "general":
        decoder = _Decoder(
            build_mlp(h_size, variable_count), jump.typical_change if spec.has_skip_connections else None
        )
    return JumpFlow(spec, ImodeVariantState(*map(np.zeros, (h_size, z_size, z_size))), flow, [jump], decoder)
