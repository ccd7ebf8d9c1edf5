"""The deterministic part of a state-space model: pairs of stable modes, and a bounded network in feedback.

Each pair is a second-order section with a natural frequency and a damping ratio, so one form covers real, repeated and
oscillating modes. The states relax towards a *target* that is linear in the inputs and in the network's output. The
sections are stable and the network is bounded, so bounded inputs give bounded outputs whatever the parameters.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

type State = Float[Array, " state"]


class PlantScales(NamedTuple):
    """Constants that standardise the inputs and the states, and the rates at whose equilibrium a series starts."""

    input_center: Float[Array, " intervention"]
    input_scale: Float[Array, " intervention"]
    state_scale: State
    initial_rate: Float[Array, " intervention"]

    def standardize_rates(self, rate: Any) -> Any:
        return (rate - self.input_center) / self.input_scale

    def build_features(self, rate: Any, covariates: Any, xp: ModuleType = jnp) -> Any:
        """Return the standardised rates, then the covariates, along the last axis."""
        return xp.concatenate([self.standardize_rates(rate), covariates], -1)


class Plant(NamedTuple):
    """The first half of the state holds each section's position, and the second half its scaled velocity.

    *Features* are the standardised rates, then the covariates.
    """

    log_frequency: Float[Array, " section"]
    log_damping: Float[Array, " section"]
    input_weight: Float[Array, "state intervention"]
    output_weight: Float[Array, "variable state"]
    feedthrough: Float[Array, "variable feature"]
    intercept: Float[Array, " variable"]
    initial_state: State
    hidden_weight: Float[Array, "unit state+feature"]
    hidden_bias: Float[Array, " unit"]
    feedback_weight: Float[Array, "state unit"]
    readout_weight: Float[Array, "variable unit"]

    @classmethod
    def build(cls, order: int, width: int, variable_count: int, input_count: int, covariate_count: int) -> Self:
        """Return a plant whose output is 0."""
        feature_count = input_count + covariate_count
        shapes: dict[str, Any] = {
            "log_frequency": order // 2,
            "log_damping": order // 2,
            "input_weight": (order, input_count),
            "output_weight": (variable_count, order),
            "feedthrough": (variable_count, feature_count),
            "intercept": variable_count,
            "initial_state": order,
            "hidden_weight": (width, order + feature_count),
            "hidden_bias": width,
            "feedback_weight": (order, width),
            "readout_weight": (variable_count, width),
        }
        return cls(**{name: np.zeros(shape) for name, shape in shapes.items()})

    def compute_initial_state(self, scales: PlantScales) -> State:
        return self.initial_state + self.input_weight @ scales.standardize_rates(scales.initial_rate)

    def advance_state(self, scales: PlantScales, state: State, elapsed: Array, rate: Array, covariates: Array) -> State:
        """The linear part is exact. The network's output is held over the step."""
        features = scales.build_features(rate, covariates)
        target = self.input_weight @ features[: len(rate)]
        target += scales.state_scale * (self.feedback_weight @ self._activate_units(scales, state, features))
        return target + apply_transition(
            compute_transition(self.log_frequency, self.log_damping, elapsed), state - target
        )

    def add_impulses(self, scales: PlantScales, state: State, impulse: Array) -> State:
        """An impulse is the limit of ever shorter rates of the same amount."""
        position, velocity = jnp.split(self.input_weight @ (impulse / scales.input_scale), 2)
        change = jnp.concatenate([-velocity, position + 2 * jnp.exp(self.log_damping) * velocity])
        return state + jnp.tile(jnp.exp(self.log_frequency), 2) * change

    def compute_output(self, scales: PlantScales, state: State, rate: Array, covariates: Array, gain: Array) -> Array:
        """`gain` is a subject's relative change in the response to the inputs, which is measured from no input."""
        features = scales.build_features(rate, covariates)
        response = self.output_weight @ state + self.feedthrough @ features
        response += self.readout_weight @ self._activate_units(scales, state, features)
        return self.intercept + response + gain * (response + self.compute_center_response(scales))

    def compute_center_response(self, scales: PlantScales) -> Any:
        """Return the linear part's equilibrium at the inputs' centers, relative to that at no input."""
        center = scales.input_center / scales.input_scale
        return self.output_weight @ self.input_weight @ center + self.feedthrough[:, : len(center)] @ center

    def _activate_units(self, scales: PlantScales, state: State, features: Array) -> Array:
        return jnp.tanh(self.hidden_weight @ jnp.concatenate([state / scales.state_scale, features]) + self.hidden_bias)


def compute_transition(
    log_frequency: Any, log_damping: Any, elapsed: Any, xp: ModuleType = jnp
) -> tuple[Any, Any, Any]:
    """Return (a, b, d) such that exp(t [[0, w], [-w, -2 z w]]) = [[a, b], [-b, d]], for frequency w and damping z.

    `xp` is `numpy` or `jax.numpy`.
    """
    phase, damping = xp.exp(log_frequency) * elapsed, xp.exp(log_damping)
    square = phase**2 * (damping**2 - 1)
    is_small = xp.abs(square) < 1e-6
    root, decay = xp.sqrt(xp.where(is_small, 1, xp.abs(square))), xp.exp(-damping * phase)
    slow, fast = xp.exp(-(phase**2) / (damping * phase + root)), xp.exp(-damping * phase - root)
    even = xp.where(is_small, decay * (1 + square / 2), xp.where(square > 0, (slow + fast) / 2, decay * xp.cos(root)))
    odd = xp.where(
        is_small, decay * (1 + square / 6), xp.where(square > 0, (slow - fast) / 2, decay * xp.sin(root)) / root
    )
    return even + damping * phase * odd, phase * odd, even - damping * phase * odd


def apply_transition(transition: tuple[Array, Array, Array], state: Array) -> Array:
    """Multiply by the matrix that `compute_transition` describes, along the last axis of `state`."""
    first, cross, second = transition
    position, velocity = jnp.split(state, 2, -1)
    return jnp.concatenate([first * position + cross * velocity, second * velocity - cross * position], -1)
