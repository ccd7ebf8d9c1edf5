"""IMODE's three states, built on a compartment model with random effects."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core import kalman
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, ExogenousInput, Prediction, WarmStart, select_tree
from jumpflow.core.linear_compartments import CompartmentAmounts, add_impulses, advance_compartments, relax_to_target
from jumpflow.core.parameters import Positive, Role, UnitInterval
from jumpflow.models.layers import Dense, Mlp, apply_leaky_relu_and_silu, to_float_array
from jumpflow.models.neural.dose_response import DoseResponse, ResponseOutput
from jumpflow.models.neural.residual_process import DRIFT_COUNT, ResidualProcess
from jumpflow.models.spec import Spec


class _ZeroOrderHold(NamedTuple):
    """The field's last value, which is renewed on a grid of the median interval from the last reading."""

    field: Array
    phase: Array
    is_stale: Array


class _LastObservationState(NamedTuple):
    """The compartments as they would be had no dose followed the last real reading."""

    amounts: CompartmentAmounts
    rate: Array
    current_rate: Array


class ImodeState(NamedTuple):
    """The paper's h; z_x as `modes`, `memory` and `variance_ratio`; z_a as `amounts` and `effect`."""

    h: Float[Array, " variable+hidden"]
    modes: kalman.GaussianState
    memory: Float[Array, " hidden"]
    variance_ratio: Float[Array, " variable"]  # The running mean of the squared standardised innovations.
    amounts: CompartmentAmounts
    effect: Float[Array, " effect"]
    hold: _ZeroOrderHold | None
    last_observation: _LastObservationState | None


class _LinearParameters(NamedTuple):
    """The linear or compartment model."""

    response: DoseResponse
    residual: ResidualProcess
    intercept: Float[Array, " variable"]
    covariate_weight: Float[Array, "variable 1+gain covariate"]
    volatility: Any  # By variable: the update rate of `variance_ratio`, and its weight in the predicted variance.


class _DecayRates(NamedTuple):
    h: Any
    memory: Any
    effect: Any


class _ImodeConstants(NamedTuple):
    typical_change: Float[Array, " variable"]
    field_scale: Float[Array, " variable"]  # Of the field on the visible part of h.
    rate_scale: Float[Array, " intervention"]


class Imode(AbstractModel):
    """A reading is the sum of an intercept, the doses' direct response, the subject's drifts and the visible part of h.

    Networks move h and scale the noise. They start at zero, so training starts from a linear or compartment model.
    A dose with a declared effect acts through its direct response alone. With `past_doses_feed_network`, the networks
    receive it once a real reading has followed, as evidence of unrecorded causes. A plan's doses never reach them.

    The field's linear term and `impulse_jump` may be expansive, as exponential growth requires. So `h` and `effect`
    saturate at `state_bound`. Every other state is stable, which keeps predictions bounded under bounded inputs.
    """

    supports_run_in: ClassVar[bool] = True

    base: _LinearParameters = eqx.field(metadata={"role": Role.BASE})
    input_layer: Dense  # To the field's hidden layer and, in the same product, to its linear term.
    output_layer: Dense
    reading_jump: Dense
    impulse_jump: Mlp | None
    decay_rates: _DecayRates
    constants: _ImodeConstants = eqx.field(metadata={"role": Role.CONSTANT})
    past_doses_feed_network: bool = eqx.field(static=True)
    state_bound: float | None = eqx.field(static=True)

    @classmethod
    def build(cls, spec: Spec, rng: np.random.Generator) -> Self:
        variable_count, kind_count = len(spec.variables), len(spec.interventions)
        hidden = spec.hidden or (4 if spec.readings < 20_000 else 8)
        width = spec.width or (16 if spec.readings < 20_000 else 32)
        response = DoseResponse.build(spec, rng)
        effect_size = (
            hidden if any(np.array([kind.impulse for kind in spec.interventions]) * response.is_undeclared) else 0
        )
        base = _LinearParameters(
            response,
            ResidualProcess.build(spec, response.gain_count),
            to_float_array(np.zeros(variable_count)),
            to_float_array(np.zeros((variable_count, 1 + response.gain_count, spec.covariates))),
            UnitInterval(to_float_array(np.repeat([[-2.5], [-0.5]], variable_count, 1))),
        )
        state_size = 2 * variable_count + 2 * hidden + effect_size + spec.covariates
        input_size = state_size + variable_count * DRIFT_COUNT + response.constants.compartment_scale.size + kind_count
        output_size, longest = 2 * variable_count + hidden, max(spec.horizon, 8)
        change = np.array([variable.change for variable in spec.variables])
        log_rates = -np.log(np.geomspace(1.5, min(longest, 64), hidden))
        all_log_rates = ([*[-np.log(longest)] * variable_count, *log_rates], log_rates, log_rates[:effect_size])
        impulse_sizes = [state_size + kind_count, width, width, effect_size]
        return cls(
            base,
            input_layer=Dense(input_size, width + output_size, rng, gain=np.arange(width + output_size) < width),
            output_layer=Dense(width, output_size, rng, gain=0),
            reading_jump=Dense(state_size + 3 * variable_count, 2 * hidden, rng),
            impulse_jump=Mlp(impulse_sizes, rng, apply_leaky_relu_and_silu) if effect_size else None,
            decay_rates=_DecayRates(*(Positive(to_float_array(values)) for values in all_log_rates)),
            constants=_ImodeConstants(
                typical_change=to_float_array(change),
                field_scale=to_float_array(np.minimum(change, 1 / min(longest, 32))),
                rate_scale=to_float_array(
                    [1 / a.rate if a.rate else 0 for a in spec.interventions] * response.is_undeclared
                ),
            ),
            past_doses_feed_network=spec.past_doses_feed_network,
            state_bound=spec.state_bound,
        )

    def precompute_parameters(self) -> Self:
        response = self.base.response.precompute_parameters()
        residual = self.base.residual.precompute_parameters()
        return replace(self, base=self.base._replace(response=response, residual=residual))

    def initialize_latent(self, covariates: Float[Array, " covariate"]) -> ImodeState:
        h, memory, effect = map(jnp.zeros_like, self.decay_rates)
        modes = self.base.residual.initialize_modes()
        amounts = self.base.response.initialize_amounts()
        hold = last_observation = None
        if self.base.response.effects:
            hold = _ZeroOrderHold(jnp.zeros_like(self.output_layer.bias), jnp.zeros(()), jnp.ones(()))
        if self.past_doses_feed_network:
            last_observation = _LastObservationState(amounts, *jnp.zeros((2, amounts.shape[1])))
        return ImodeState(h, modes, memory, jnp.ones_like(self.base.intercept), amounts, effect, hold, last_observation)

    def reset_latent(self, latent: ImodeState, covariates: Float[Array, " covariate"]) -> ImodeState:
        """The subject keeps its gains, as it keeps its random effects in NONMEM."""
        initial = self.initialize_latent(covariates)
        is_gain = np.arange(latent.modes.mean.shape[1]) >= DRIFT_COUNT
        covariance = jnp.where(np.outer(is_gain, is_gain), latent.modes.covariance, initial.modes.covariance)
        return initial._replace(modes=kalman.GaussianState(latent.modes.mean * is_gain, covariance))

    def apply_warm_start(self, latent: ImodeState, warm_start: WarmStart) -> ImodeState:
        """Fill the compartments from the earlier doses, and randomise h.

        From a fixed initial state, the slow states encode the time since the window's start. The networks then rely on
        that, and drift on histories longer than a window.
        """

        def advance_amounts(amounts: CompartmentAmounts, interval: tuple[Array, Array]) -> tuple[Array, None]:
            return advance_compartments(amounts, self.base.response.rate_constant, *interval), None

        amounts = jax.lax.scan(advance_amounts, latent.amounts, (warm_start.rates, warm_start.durations))[0]
        past = latent.last_observation and latent.last_observation._replace(amounts=amounts)
        return latent._replace(h=jnp.resize(warm_start.noise, latent.h.shape), amounts=amounts, last_observation=past)

    def apply_flow(self, latent: ImodeState, elapsed: Float[Array, ""], drive: ExogenousInput) -> ImodeState:
        response, residual, rates = self.base.response, self.base.residual, self.decay_rates
        field = self._evaluate_field(latent, drive)
        hold = latent.hold
        past = latent.last_observation
        if hold is not None:
            # Otherwise a declared dose would move h slightly, in either direction, by splitting a solver step.
            field, phase = jnp.where(hold.is_stale > 0, field, hold.field), hold.phase + elapsed
            periods = jnp.floor(phase + 1e-3)
            phase = jnp.where(jnp.abs(phase - periods) < 1e-3, 0, phase - periods)
            hold = _ZeroOrderHold(field, phase, jnp.where(elapsed > 0, periods, hold.is_stale))
        if past is not None:
            past = past._replace(amounts=advance_compartments(past.amounts, response.rate_constant, past.rate, elapsed))
        variable_count = len(self.base.intercept)
        log_noise_scale, target = jnp.split(field, [variable_count])
        target *= jnp.concatenate([self.constants.field_scale / rates.h[:variable_count], jnp.ones_like(rates.memory)])
        stationary = residual.stationary_covariance * jnp.exp(4 * jnp.tanh(log_noise_scale / 4))[:, None, None]
        return latent._replace(
            h=self._clip_state(relax_to_target(latent.h, target, rates.h, elapsed)),
            modes=kalman.predict_state(latent.modes, residual.mode_decay_rate, stationary, elapsed),
            memory=latent.memory * jnp.exp(-rates.memory * elapsed),
            amounts=advance_compartments(latent.amounts, response.rate_constant, drive.rate, elapsed),
            effect=latent.effect * jnp.exp(-rates.effect * elapsed),
            hold=hold,
            last_observation=past,
        )

    def predict_reading(self, latent: ImodeState, drive: ExogenousInput) -> Prediction:
        expected = self._compute_expected_reading(latent, drive.covariates)
        variance_scale = 1 + self.base.volatility[1] * (latent.variance_ratio - 1)
        return Prediction(expected.value, self._compute_innovation_variance(latent, expected) * variance_scale)

    def apply_jump(self, latent: ImodeState, event: Event, predicted: Prediction) -> ImodeState:
        expected = self._compute_expected_reading(latent, event.covariates)
        level = expected.value - expected.declared
        if event.seen is not None:
            latent, level = self._assimilate_reading(latent, event, predicted, expected)
        if (past := latent.last_observation) is not None:
            if event.seen is not None:
                is_real = event.seen.any() if event.fed is None else event.seen.any() & ~event.fed
                past = select_tree(
                    is_real, _LastObservationState(latent.amounts, past.current_rate, past.current_rate), past
                )
            latent = latent._replace(last_observation=past._replace(current_rate=event.rate))
        if self.impulse_jump is not None:
            impulse = event.impulse * self.base.response.is_undeclared
            increment = self.impulse_jump(
                jnp.concatenate([self._build_features(latent, level, event.covariates), impulse])
            )
            effect = latent.effect + jnp.where((impulse != 0).any(), increment, 0)
            latent = latent._replace(effect=self._clip_state(effect))
        return latent._replace(amounts=add_impulses(latent.amounts, self.base.response.rate_constant, event.impulse))

    def sample_random_effects(self, latent: ImodeState, normal: Callable[[tuple[int, ...]], Array]) -> ImodeState:
        modes = latent.modes
        for index, draws in enumerate(normal((self.base.response.gain_count, len(self.base.intercept)))):
            modes = kalman.sample_mode(modes, DRIFT_COUNT + index, draws)
        return latent._replace(modes=modes)

    def compute_prior_penalty(self, reading_count: Array | float) -> Float[Array, ""]:
        covariate_penalty = 0.5 * jnp.sum((self.base.covariate_weight / 0.1) ** 2) / reading_count
        return self.base.response.compute_prior_penalty(reading_count) + covariate_penalty

    def get_named_states(self, latent: ImodeState) -> dict[str, Array]:
        z_a = jnp.concatenate(
            [(latent.amounts * self.base.response.constants.compartment_scale).ravel(), latent.effect]
        )
        return {"h": latent.h, "z_x": jnp.concatenate([latent.modes.mean.ravel(), latent.memory]), "z_a": z_a}

    def _clip_state(self, state: Array) -> Array:
        if self.state_bound is None:
            return state
        return jnp.where(jnp.abs(state) > self.state_bound, jnp.sign(state) * self.state_bound, state)

    def _evaluate_field(self, latent: ImodeState, drive: ExogenousInput) -> Array:
        expected = self._compute_expected_reading(latent, drive.covariates)
        past = latent.last_observation
        inputs = [
            self._build_features(latent, expected.value - expected.declared, drive.covariates),
            latent.modes.mean[:, :DRIFT_COUNT].ravel(),
            self.base.response.build_features(latent.amounts, 0.0 if past is None else past.amounts),
            drive.rate * self.constants.rate_scale,
        ]
        hidden, linear = jnp.split(self.input_layer(jnp.concatenate(inputs)), [len(self.output_layer.weight)])
        return linear + self.output_layer(jnp.tanh(hidden))

    def _assimilate_reading(
        self, latent: ImodeState, event: Event, predicted: Prediction, expected: ResponseOutput
    ) -> tuple[ImodeState, Array]:
        """Return the updated state, and the filtered level without the declared effects."""
        innovation = jnp.where(event.seen, event.reading - expected.value, 0)
        precision = event.seen / self._compute_innovation_variance(latent, expected)
        level = expected.value - expected.declared + innovation * (1 - self.base.residual.noise_variance * precision)
        scaled = jnp.concatenate(
            [innovation / self.constants.typical_change, innovation * jax.lax.rsqrt(predicted.variance)]
        )
        inputs = [self._build_features(latent, level, event.covariates), 3 * jnp.tanh(scaled / 3), event.seen]
        gate, candidate = jnp.split(jnp.tanh(self.reading_jump(jnp.concatenate(inputs))), 2)
        ratio, hold = latent.variance_ratio, latent.hold
        squared = jnp.minimum(innovation**2 * precision, 16 * ratio + 1)
        if hold is not None:
            hold = select_tree(
                event.seen.any(), _ZeroOrderHold(hold.field, 0 * hold.phase, 1 + 0 * hold.is_stale), hold
            )
        latent = latent._replace(
            modes=kalman.update_state(latent.modes, expected.loading, innovation, precision),
            memory=latent.memory + event.seen.any() * (gate + 1) / 2 * (candidate - latent.memory),
            variance_ratio=jnp.minimum(ratio + event.seen * self.base.volatility[0] * (squared - ratio), 100),
            hold=hold,
        )
        return latent, level

    def _compute_expected_reading(self, latent: ImodeState, covariates: Array) -> ResponseOutput:
        """Return the expected reading, with its derivative with respect to each of `latent.modes`."""
        drifts, gains = jnp.split(latent.modes.mean, [DRIFT_COUNT], axis=1)
        shift = (self.base.covariate_weight * covariates).sum(-1)
        direct = self.base.response(latent.amounts, gains + shift[:, 1:])
        value = self.base.intercept + shift[:, 0] + direct.value + drifts.sum(-1) + latent.h[: len(drifts)]
        return ResponseOutput(value, direct.declared, jnp.concatenate([jnp.ones_like(drifts), direct.loading], axis=1))

    def _compute_innovation_variance(self, latent: ImodeState, expected: ResponseOutput) -> Array:
        return kalman.compute_output_variance(latent.modes, expected.loading) + self.base.residual.noise_variance

    def _build_features(self, latent: ImodeState, level: Array, covariates: Array) -> Array:
        volatility = (latent.variance_ratio - 1) / (latent.variance_ratio + 1)
        return jnp.concatenate([level, volatility, latent.h[len(level) :], latent.memory, latent.effect, covariates])
