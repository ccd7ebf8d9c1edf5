"""A model's equations as a flow, a jump and a readout on the engine."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jumpflow.core.batched_solvers import StepControl, find_fixed_point, solve_affine, solve_controlled
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, ExogenousInput, Prediction
from jumpflow.models.mechanistic.expressions import Expression
from jumpflow.models.mechanistic.scope import Scope, compute_parameters
from jumpflow.models.mechanistic.structure import TIME, Structure


class PeriodicDose(NamedTuple):
    """One period of the regimen that led to a steady state, by unit and draw. An `interval` of 0 means none.

    It starts with `impulse`, has the rates `early_rate` until `switch_time`, and `late_rate` from there.
    """

    interval: Any
    switch_time: Any
    impulse: Any
    early_rate: Any
    late_rate: Any


class SystemState(NamedTuple):
    amounts: Array
    control: StepControl


class EquationSystem(AbstractModel):
    """The equations for a batch of units, each under several draws of its vector.

    It is vectorised itself: all arrays, those of events included, end in the axes unit and draw. An event's impulses
    and rates are by state, and its covariates are the features. The readout is the outputs, then the states,
    with no variance.

    Attributes:
        rtol, controls_step, is_stiff: As in `solve_controlled`.
        parameters: Derived, unless they vary with time.
    """

    structure: Structure = eqx.field(static=True)
    is_stiff: bool = eqx.field(static=True)
    vector: Array
    network_scales: Array
    rtol: Array
    controls_step: Array
    parameters: dict[str, Array] | None = None

    def precompute_parameters(self) -> Self:
        if self.structure.varying_terms:
            return self
        return replace(self, parameters=compute_parameters(self.structure, self.vector, None, jnp))

    def initialize_latent(self, covariates: Array, time: Any = 0.0) -> SystemState:
        amounts = self._evaluate_expressions(self.structure.initial_values, None, covariates, time)
        by_unit = self.vector[0, :, :1]
        control = StepControl(
            jnp.full_like(by_unit, 1e30), jnp.zeros_like(amounts[..., :1]), jnp.zeros(by_unit.shape, bool)
        )
        return SystemState(amounts, control)

    def initialize_steady_state(self, latent: SystemState, dose: PeriodicDose, drive: ExogenousInput) -> SystemState:
        """Return the state just before a dose of the periodic regimen."""

        def advance_period(amounts: Array) -> Array:
            def advance_phase(state: SystemState, phase: tuple[Array, Array, Array]) -> tuple[SystemState, None]:
                return self.apply_flow(state, phase[0], drive._replace(rate=phase[1], time=drive.time + phase[2])), None

            durations = (dose.switch_time, dose.interval - dose.switch_time)
            ends = (dose.switch_time - dose.interval, 0 * dose.interval)
            phases = jnp.stack(durations), jnp.stack([dose.early_rate, dose.late_rate]), jnp.stack(ends)
            start = latent._replace(amounts=amounts + dose.impulse[:, None])
            return jax.lax.scan(advance_phase, start, phases)[0].amounts

        # A state that no derivative uses, such as an area under a curve, has no steady state.
        is_free = np.isin(self.structure.states, list(self.structure.find_dependencies(*self.structure.derivatives)))
        is_needed, rtol = dose.interval > 0, 1e-9 if self.structure.is_linear else 100 * self.rtol
        amounts = find_fixed_point(advance_period, latent.amounts, is_free, is_needed, rtol)
        # A failure may be due to stiffness, which the implicit solver can settle.
        is_exhausted = (is_needed & jnp.isnan(amounts).any(0)).any(-1, keepdims=True) & (not self.structure.is_linear)
        return SystemState(
            jnp.where(is_needed, amounts, latent.amounts), latent.control._replace(is_exhausted=is_exhausted)
        )

    def apply_flow(self, latent: SystemState, elapsed: Array, drive: ExogenousInput) -> SystemState:
        def evaluate_field(t: Any, amounts: Array) -> Array:
            derivatives = self._evaluate_expressions(
                self.structure.derivatives, amounts, drive.covariates, drive.time - elapsed + t
            )
            return derivatives + jnp.expand_dims(drive.rate, tuple(range(1, amounts.ndim - 2)))

        if not self.structure.is_linear:
            return SystemState(
                *solve_controlled(
                    evaluate_field,
                    latent.amounts,
                    elapsed,
                    latent.control,
                    self.rtol,
                    self.controls_step,
                    self.is_stiff,
                )
            )
        size = len(self.structure.states)
        probes = np.eye(size, size + 1)[:, :, None, None]
        responses = self._evaluate_expressions(self.structure.derivatives, probes, drive.covariates, 0.0)
        matrix, offset = responses[:, :size] - responses[:, size:], responses[:, size] + drive.rate
        return latent._replace(amounts=solve_affine(matrix, offset, latent.amounts, elapsed))

    def apply_jump(self, latent: SystemState, event: Event, predicted: Prediction) -> SystemState:
        return latent._replace(amounts=latent.amounts + event.impulse)

    def predict_reading(self, latent: SystemState, drive: ExogenousInput) -> Prediction:
        mean = self._evaluate_expressions(self.structure.outputs, latent.amounts, drive.covariates, drive.time)
        return Prediction(jnp.concatenate([mean, latent.amounts]), mean[:0])

    def _evaluate_expressions(
        self, expressions: tuple[Expression, ...], amounts: Any, features: Array, time: Any
    ) -> Array:
        values = (self.parameters or compute_parameters(self.structure, self.vector, features, jnp)) | {TIME: time}
        shape = self.vector.shape[1:]
        if amounts is not None:
            values |= {name: amounts[index] for index, name in enumerate(self.structure.states)}
            shape = jnp.broadcast_shapes(shape, amounts.shape[1:])
        results = Scope(self.structure, values, self.vector, features, self.network_scales, jnp).evaluate_all(
            expressions
        )
        return jnp.stack([jnp.broadcast_to(jnp.asarray(result, float), shape) for result in results])
