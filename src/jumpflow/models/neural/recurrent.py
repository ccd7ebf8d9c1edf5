"""The IMODE paper's recurrent baselines. Each takes readings and interventions together, in one gated jump."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jumpflow.core.events import Event, ExogenousInput, Prediction
from jumpflow.core.parameters import Positive
from jumpflow.models.composition import (
    JumpFlow,
    Rk4Flow,
    build_dose_inputs,
    build_reading_inputs,
    get_input_sizes,
    name_hidden_state,
)
from jumpflow.models.layers import Dense, Gru, Mlp, apply_leaky_relu, to_float_array
from jumpflow.models.neural.imode_variants import DEFAULT_SIZE, LATENT_FIELD_SCALE
from jumpflow.models.spec import Spec

ERROR_FEATURE_COUNT = 10


class RecurrentState(NamedTuple):
    h: Any
    time_since_jump: Any


def accumulate_elapsed(latent: Any, elapsed: Array, drive: ExogenousInput) -> Any:
    """Add `elapsed` to `latent.time_since_jump`. This is the flow of a model that changes only at events."""
    return latent._replace(time_since_jump=latent.time_since_jump + elapsed)


class _ExponentialDecayFlow(eqx.Module):
    decay_rate: Any

    def __call__(self, latent: RecurrentState, elapsed: Array, drive: ExogenousInput) -> RecurrentState:
        return RecurrentState(latent.h * jnp.exp(-self.decay_rate * elapsed), latent.time_since_jump + elapsed)


class _MlpVectorField(eqx.Module):
    network: Mlp

    def __call__(self, latent: RecurrentState, drive: ExogenousInput) -> RecurrentState:
        return RecurrentState(LATENT_FIELD_SCALE * self.network(latent.h), jnp.ones_like(latent.time_since_jump))


class _GruVectorField(eqx.Module):
    """GRU-ODE: h relaxes towards a GRU's output, which keeps it within [-1, 1]."""

    cell: Gru

    def __call__(self, latent: RecurrentState, drive: ExogenousInput) -> RecurrentState:
        h_derivative = LATENT_FIELD_SCALE * (self.cell(latent.h, 0.0) - latent.h)
        return RecurrentState(h_derivative, jnp.ones_like(latent.time_since_jump))


class _GruJump(eqx.Module):
    """A GRU update. With `error_encoder` it is GRU-Bayes, which also receives each reading's standardised error."""

    input_layer: Dense
    cell: Gru
    error_encoder: Dense | None

    def __call__(self, latent: RecurrentState, event: Event, predicted: Prediction) -> RecurrentState:
        inputs = [build_reading_inputs(event, predicted), build_dose_inputs(event), jnp.log1p(latent.time_since_jump)]
        if self.error_encoder:
            error = jnp.tanh((event.reading - predicted.mean) / jnp.sqrt(predicted.variance) / 3)
            features = jnp.stack([predicted.mean, jnp.log(predicted.variance) / 4, event.reading, error]) * event.seen
            inputs.append(jnp.maximum(self.error_encoder(features.ravel()), 0))
        h = self.cell(latent.h, self.input_layer(jnp.concatenate(inputs)))
        return RecurrentState(h, jnp.zeros_like(latent.time_since_jump))


class _Decoder(eqx.Module):
    network: Mlp
    with_variance: bool = eqx.field(static=True)

    def __call__(self, latent: RecurrentState, drive: ExogenousInput) -> Array | Prediction:
        output = self.network(jnp.concatenate([latent.h, jnp.log1p(latent.time_since_jump)]))
        if not self.with_variance:
            return output
        mean, log_variance = jnp.split(output, 2)
        return Prediction(mean, jnp.exp(10 * jnp.tanh(log_variance / 5)))


def _build_recurrent_model(spec: Spec, rng: np.random.Generator, flow: Any, is_bayesian: bool = False) -> JumpFlow:
    hidden_size = spec.hidden or DEFAULT_SIZE
    width = spec.width or DEFAULT_SIZE
    variable_count = len(spec.variables)
    error_encoder = Dense(4 * variable_count, ERROR_FEATURE_COUNT, rng) if is_bayesian else None
    input_size = sum(get_input_sizes(spec)) + 1 + ERROR_FEATURE_COUNT * is_bayesian
    jump = _GruJump(Dense(input_size, 3 * hidden_size, rng), Gru(hidden_size, rng), error_encoder)
    network = Mlp([hidden_size + 1, width, variable_count * (1 + is_bayesian)], rng, apply_leaky_relu)
    initial_latent = RecurrentState(np.zeros(hidden_size), np.zeros(1))
    return JumpFlow(spec, initial_latent, flow, [jump], _Decoder(network, is_bayesian), named_states=name_hidden_state)


def build_gru_dt(spec: Spec, rng: np.random.Generator) -> JumpFlow:
    """Build a GRU that receives the interval since the previous event as an input."""
    return _build_recurrent_model(spec, rng, accumulate_elapsed)


def build_gru_decay(spec: Spec, rng: np.random.Generator) -> JumpFlow:
    """Build a GRU whose state decays between events (Che et al. 2018)."""
    decay_rate = Positive(to_float_array(np.linspace(-6, -1, spec.hidden or DEFAULT_SIZE)))
    return _build_recurrent_model(spec, rng, _ExponentialDecayFlow(decay_rate))


def build_ode_rnn(spec: Spec, rng: np.random.Generator) -> JumpFlow:
    """Build a GRU whose state follows a neural ODE between events (Rubanova et al. 2019)."""
    hidden_size = spec.hidden or DEFAULT_SIZE
    field = _MlpVectorField(Mlp([hidden_size, spec.width or DEFAULT_SIZE, hidden_size], rng, gain=0.5))
    return _build_recurrent_model(spec, rng, Rk4Flow(field))


def build_gru_ode_bayes(spec: Spec, rng: np.random.Generator) -> JumpFlow:
    """Build a continuous-time GRU that predicts a mean and a variance (De Brouwer et al. 2019)."""
    field = _GruVectorField(Gru(spec.hidden or DEFAULT_SIZE, rng))
    return _build_recurrent_model(spec, rng, Rk4Flow(field), is_bayesian=True)
