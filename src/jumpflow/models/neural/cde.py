"""Neural controlled differential equations (Kidger et al. 2020): dz = f(z) dX."""

from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core import engine, solvers
from jumpflow.core.events import EngineState, Event, ExogenousInput, Prediction
from jumpflow.core.parameters import Role
from jumpflow.core.paths import Path, derivative
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.models.composition import JumpFlow, name_hidden_state
from jumpflow.models.layers import Dense, Mlp, apply_relu, to_float_array
from jumpflow.models.spec import Spec

MAX_UNROLLED_CHANNELS = 8  # Up to this count, an unrolled sum over the channels is faster on a CPU than a reduction.
TIME_SCALE = 0.1  # The increment of the forecaster's time channel per median interval, and of its counts per reading.


class CdeStep(eqx.Module):
    """The solution over one piece of a path, for the vector field `tanh(network(z))`.

    Attributes:
        steps: The number of Runge-Kutta steps per piece.
        tolerances: Relative and absolute. If set, the step size is adaptive and `steps` is ignored.
    """

    network: Mlp
    steps: int = eqx.field(static=True, default=1)
    tolerances: tuple[float, float] | None = eqx.field(static=True, default=None)

    def __call__(self, z: Float[Array, " hidden"], slopes: Float[Array, "power channel"]) -> Float[Array, " hidden"]:
        def evaluate_field(s: Any, z: Array) -> Array:
            columns, control = jnp.tanh(self.network(z)), derivative(slopes, s)
            if len(control) > MAX_UNROLLED_CHANNELS:
                return (columns.reshape(-1, len(z)) * control[:, None]).sum(0)
            return reduce(jnp.add, map(jnp.multiply, jnp.split(columns, len(control)), jnp.unstack(control)))

        def take_step(index: Any, z: Array) -> Array:
            return solvers.take_rk4_step(evaluate_field, z, index / self.steps, 1 / self.steps)

        if self.tolerances:
            return solvers.solve_adaptive(evaluate_field, z, *self.tolerances)
        return take_step(0, z) if self.steps == 1 else jax.lax.fori_loop(0, self.steps, jax.checkpoint(take_step), z)


def _build_cde_step(
    channel_count: int, hidden_size: int, width: int, rng: np.random.Generator, steps: int = 1, tolerances: Any = None
) -> CdeStep:
    tolerances = tuple(tolerances) if tolerances else None
    if tolerances and (len(tolerances) != 2 or not all(1e-7 <= tolerance < 1 for tolerance in tolerances)):
        parameter = cite_parameter("tolerances")
        raise JumpflowError(f"{parameter} must be two numbers, relative and absolute, from 1e-7 to below 1.")
    return CdeStep(Mlp([hidden_size, width, channel_count * hidden_size], rng, apply_relu, gain=0.6), steps, tolerances)


class NeuralCde(engine.AbstractModel):
    """A CDE whose initial state is an affine map of the path's start, with an affine readout.

    Args:
        solver: `steps` or `tolerances`, as `CdeStep` takes them.
    """

    initial_layer: Dense
    step: CdeStep
    output_layer: Dense

    def __init__(self, channels: int, hidden: int, width: int, outputs: int, rng: np.random.Generator, **solver: Any):
        self.initial_layer = Dense(channels, hidden, rng, gain=0.6)
        self.output_layer = Dense(hidden, outputs, rng, gain=0.6)
        self.step = _build_cde_step(channels, hidden, width, rng, **solver)

    def solve(self, path: Path) -> Float[Array, "... hidden"]:
        """Return the state at the end of `path`, which may have a leading batch axis."""
        empty = jnp.zeros((*path.slopes.shape[:-2], 0))
        events = Event(empty.sum(-1), empty, empty, empty, empty.any(-1), path=path.slopes)
        initial_state = EngineState(self.initialize_latent(path.start), empty[..., 0, :])
        return engine.run_events(self, initial_state, events)[0].latent

    def outputs(self, path: Path) -> Float[Array, "... output"]:
        """Return the readout at the end of `path`, which may have a leading batch axis."""
        return self.output_layer(self.solve(path))

    def initialize_latent(self, covariates: Array) -> Array:
        return self.initial_layer(covariates)

    def apply_flow(self, latent: Array, elapsed: Array, drive: ExogenousInput) -> Array:
        return self.step(latent, drive.path)

    def apply_jump(self, latent: Array, event: Event, predicted: Prediction) -> Array:
        return latent

    def predict_reading(self, latent: Array, drive: ExogenousInput) -> Prediction:
        mean = self.output_layer(latent)
        return Prediction(mean, jnp.ones_like(mean))


class _CdeState(NamedTuple):
    h: Any
    last_reading: Any


class _CdeFlow(eqx.Module):
    """Between events, only the channels of time and of the cumulative infused amounts change."""

    field: CdeStep
    time_scale: float = eqx.field(static=True, default=TIME_SCALE)

    def __call__(self, latent: _CdeState, elapsed: Array, drive: ExogenousInput) -> _CdeState:
        increments = self.time_scale * elapsed * jnp.concatenate([jnp.ones(1), drive.rate])
        return latent._replace(h=self.field(latent.h, increments[None]))


class _CdeJump(eqx.Module):
    """At an event, the channels of the readings, their counts and the cumulative impulses change at constant time."""

    field: CdeStep
    initial_layer: Dense
    time_scale: float = eqx.field(static=True, default=TIME_SCALE)

    def __call__(self, latent: _CdeState, event: Event, predicted: Prediction) -> _CdeState:
        last_reading = jnp.where(event.seen, event.reading, latent.last_reading)
        initial_inputs = jnp.concatenate([event.reading * event.first, event.covariates])
        reading_increments = (last_reading - latent.last_reading) * ~event.first
        increments = jnp.concatenate([reading_increments, self.time_scale * event.seen, event.impulse])
        h = latent.h + event.first.any() * self.initial_layer(initial_inputs)
        return _CdeState(self.field(h, increments[None]), last_reading)


class _LinearReadout(eqx.Module):
    """Predicts the change from each variable's last reading."""

    layer: Dense
    typical_change: Array = eqx.field(metadata={"role": Role.CONSTANT})

    def __call__(self, latent: _CdeState, drive: ExogenousInput) -> Array:
        return latent.last_reading + self.typical_change * self.layer(latent.h)


def build_ncde(spec: Spec, rng: np.random.Generator, tolerances: Any = None) -> JumpFlow:
    """Build a forecaster on the rectilinear path, which is causal (Morrill et al. 2021).

    No piece of that path changes both the flow's channels and the jump's, so they have separate vector fields.
    """
    hidden_size, width = spec.hidden or 16, spec.width or 40
    variable_count, intervention_count = len(spec.variables), len(spec.interventions)
    flow = _CdeFlow(_build_cde_step(1 + intervention_count, hidden_size, width, rng, tolerances=tolerances))
    field = _build_cde_step(2 * variable_count + intervention_count, hidden_size, width, rng, tolerances=tolerances)
    jump = _CdeJump(field, Dense(variable_count + spec.covariates, hidden_size, rng))
    typical_change = to_float_array([variable.change for variable in spec.variables])
    readout = _LinearReadout(Dense(hidden_size, variable_count, rng, gain=0.3), typical_change)
    initial_latent = _CdeState(np.zeros(hidden_size), np.zeros(variable_count))
    return JumpFlow(spec, initial_latent, flow, [jump], readout, named_states=name_hidden_state)
