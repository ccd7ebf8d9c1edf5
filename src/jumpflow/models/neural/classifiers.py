"""Models that give one set of class logits for a whole series."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core import engine, paths
from jumpflow.core.events import Event, ExogenousInput, Prediction
from jumpflow.core.parameters import Positive, Role
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.models.layers import Dense, Gru, Mlp, apply_relu, to_float_array
from jumpflow.models.neural.cde import NeuralCde
from jumpflow.models.spec import Spec

BLOCK_SIZE = 3
MAX_READING_Z_SCORE = 6


class AbstractClassifier(eqx.Module):
    """Features of a series and its covariates, and a `head` that maps them to logits.

    Events have leading axes for series and time, and hold the whole of each series.
    """

    head: Mlp

    @abc.abstractmethod
    def compute_features(self, events: Event) -> Float[Array, "series feature"]:
        """Return the head's inputs, other than the covariates."""

    def __call__(self, events: Event, dropout_mask: Any = 1.0) -> Float[Array, "series class"]:
        reading = events.reading
        if events.censored is not None:  # Standardised readings have mean 0 and standard deviation 1.
            reading = engine.impute_censored(reading, events.censored, 0.0, 1.0)
        events = events._replace(reading=jnp.clip(reading, -MAX_READING_Z_SCORE, MAX_READING_Z_SCORE))
        return self.head(dropout_mask * jnp.concatenate([self.compute_features(events), events.covariates[:, 1]], -1))

    @property
    def head_input_size(self) -> int:
        return self.head.layers[0].weight.shape[-2]

    def compute_prior_penalty(self, reading_count: Array | float) -> Float[Array, ""]:
        return jnp.zeros(())


class _DecayingGru(engine.AbstractModel):
    """A GRU whose state decays between events. Its readings are the cell's inputs, already projected."""

    cell: Gru
    decay_rate: Any

    def initialize_latent(self, covariates: Array) -> Array:
        return jnp.zeros_like(self.decay_rate)

    def apply_flow(self, latent: Array, elapsed: Array, drive: ExogenousInput) -> Array:
        return latent * jnp.exp(-self.decay_rate * elapsed)

    def apply_jump(self, latent: Array, event: Event, predicted: Prediction) -> Array:
        return jnp.where(event.dosed, self.cell(latent, event.reading), latent)

    def predict_reading(self, latent: Array, drive: ExogenousInput) -> Prediction:
        return Prediction(latent[:0], latent[:0])


class GatedClassifier(AbstractClassifier):
    """A GRU state's mean, maximum and last value over time, with each channel's summary statistics.

    A reset clears the GRU's state.
    """

    input_layer: Dense
    recurrence: _DecayingGru
    typical_scales: Array = eqx.field(metadata={"role": Role.CONSTANT})  # A series' span, then each variable's change.

    @classmethod
    def build(cls, spec: Spec, rng: np.random.Generator) -> Self:
        hidden = spec.hidden or 48
        variable_count = len(spec.variables)
        kind_count = len(spec.interventions)
        input_layer = Dense(3 * variable_count + 2 * kind_count + 2 + spec.covariates, 3 * hidden, rng)
        decay_rate = Positive(to_float_array(np.linspace(-2, 1, hidden) - np.log(spec.horizon) - 1))
        recurrence = _DecayingGru(Gru(hidden, rng), decay_rate)
        feature_count = 3 * hidden + 7 * variable_count + kind_count + 1 + spec.covariates
        head = Mlp([feature_count, spec.width or 64, spec.classes], rng, apply_relu, gain=0.1)
        return cls(head, input_layer, recurrence, to_float_array([spec.horizon, *(v.change for v in spec.variables)]))

    def compute_features(self, events: Event) -> Float[Array, "series feature"]:
        rate = jax.vmap(paths.carried)(events.rate, events.dosed[..., None])
        readings = events.reading
        seen = events.seen
        is_event = (seen.any(-1) | events.dosed)[..., None]
        time = events.elapsed.cumsum(-1)[..., None] / self.typical_scales[0]
        filled = jax.vmap(paths.carried)(readings, seen)
        previous = jnp.pad(filled[:, :-1], ((0, 0), (1, 0), (0, 0)))
        changes = jnp.where(seen & (previous != 0), jnp.tanh((filled - previous) / self.typical_scales[1:] / 3), 0)
        gaps, empty = jnp.log1p(events.elapsed)[..., None], rate[..., :0]
        inputs = [filled, seen, 2 * changes, events.impulse, rate, jnp.minimum(time, 4), gaps, events.covariates]
        projection = self.input_layer(jnp.concatenate(inputs, -1))
        projected = Event(events.elapsed, empty, empty, empty, is_event[..., 0], projection, reset=events.reset)
        initial = engine.initialize_state(self.recurrence, projected)
        final, _, states = engine.run_events(self.recurrence, initial, projected, lambda state: state.latent)

        mean, is_measured = _compute_masked_mean(readings, seen), seen.any(1)
        features = [
            2 * _compute_masked_mean(states, is_event),
            jnp.where(is_event, states, -1).max(1),
            final.latent,
            mean,
            jnp.sqrt(_compute_masked_mean((readings - mean[:, None]) ** 2, seen)),
            jnp.where(is_measured, jnp.where(seen, readings, MAX_READING_Z_SCORE).min(1), 0),
            jnp.where(is_measured, jnp.where(seen, readings, -MAX_READING_Z_SCORE).max(1), 0),
            jnp.where(seen & (previous == 0), readings, 0).sum(1),
            filled[:, -1],
            jnp.log1p(seen.sum(1)) / 2,
            jnp.arcsinh((is_event * (events.impulse + rate)).sum(1)),
            jnp.log(time[:, -1] + 0.1),
        ]
        return jnp.concatenate(features, -1)


def _compute_masked_mean(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0).sum(1) / jnp.maximum(mask.sum(1), 1)


class _ControlPathBuilder(NamedTuple):
    """Maps events to a path: time, readings and their counts, and the total of each intervention.

    A reset returns the time and the totals to zero.
    """

    kind: str
    typical_span: float
    has_counts: bool

    def count_channels(self, spec: Spec) -> int:
        return 1 + len(spec.variables) * (1 + self.has_counts) + len(spec.interventions)

    def __call__(self, events: Event) -> paths.Path:
        return jax.vmap(self._build_path)(events)

    def _build_path(self, events: Event) -> paths.Path:
        times, variable_count = events.elapsed.cumsum() / self.typical_span, events.seen.shape[1]
        rate = paths.carried(events.rate, events.dosed[:, None])
        totals = (events.impulse + jnp.roll(rate, 1, 0) * events.elapsed[:, None] / self.typical_span).cumsum(0)
        values = paths.with_clock(times, jnp.where(events.seen, events.reading, jnp.nan), self.has_counts)
        values = values.at[:, 1 + variable_count :].divide(self.typical_span)
        if events.reset is not None:
            totals -= paths.carried(totals - events.impulse, events.reset[:, None])
            values = values.at[:, :1].subtract(paths.carried(times[:, None], events.reset[:, None]))
        return paths.PATHS[self.kind](times[1:], jnp.concatenate([values, totals], 1)[1:])  # Row 0 is empty.


class CdeClassifier(AbstractClassifier):
    """A Neural CDE along a path through the whole series."""

    cde: NeuralCde
    path_builder: _ControlPathBuilder = eqx.field(static=True)

    @classmethod
    def build(cls, spec: Spec, rng: np.random.Generator, path: str = "hermite", tolerances: Any = None) -> Self:
        """`path` names one of `paths.PATHS`. Counts are channels only if variables are read at different times."""
        if path not in paths.PATHS:
            raise JumpflowError(f"{cite_parameter('path', path)} is not one of {', '.join(paths.PATHS)}.")
        path_builder = _ControlPathBuilder(path, spec.horizon, spec.ragged)
        hidden = spec.hidden or 32
        cde = NeuralCde(path_builder.count_channels(spec), hidden, spec.width or 64, 0, rng, tolerances=tolerances)
        return cls(Mlp([hidden + spec.covariates, spec.classes], rng, gain=0.1), cde, path_builder)

    def compute_features(self, events: Event) -> Float[Array, "series feature"]:
        return self.cde.solve(self.path_builder(events))


class LinearCdeClassifier(AbstractClassifier):
    """A block-diagonal linear CDE (Walker et al. 2025), whose steps are multiplied in parallel."""

    generators: Dense
    initial_layer: Dense
    path_builder: _ControlPathBuilder = eqx.field(static=True)

    @classmethod
    def build(cls, spec: Spec, rng: np.random.Generator) -> Self:
        path_builder = _ControlPathBuilder("linear", spec.horizon, spec.ragged)
        channel_count = path_builder.count_channels(spec)
        hidden = -(-(spec.hidden or 48) // BLOCK_SIZE) * BLOCK_SIZE
        generators = Dense(channel_count, hidden * BLOCK_SIZE, rng, 0.2)
        initial_layer = Dense(channel_count, hidden, rng)
        head = Mlp([hidden + spec.covariates, spec.width or 64, spec.classes], rng, apply_relu, 0.1)
        return cls(head, generators, initial_layer, path_builder)

    def compute_features(self, events: Event) -> Float[Array, "series feature"]:
        path, batch_size = self.path_builder(events), len(events.elapsed)
        steps = jnp.einsum("stc,cg->tgs", path.slopes[:, :, 0], self.generators.weight)
        initial = (1 + self.initial_layer(path.start)).T.reshape(-1, BLOCK_SIZE, batch_size)
        final = solve_linear_cde(steps.reshape(len(steps), -1, BLOCK_SIZE, BLOCK_SIZE, batch_size), initial)
        return jnp.arcsinh(final.reshape(-1, batch_size).T)


def solve_linear_cde(
    steps: Float[Array, "time block row column series"], initial: Float[Array, "block row series"]
) -> Array:
    """Apply exp(step), to second order, for each step in order. Adjacent steps are multiplied in a binary tree."""

    def multiply_blocks(later: Array, earlier: Array) -> Any:
        return sum(later[..., :, k, None, :] * earlier[..., None, k, :, :] for k in range(later.shape[-2]))

    flows = jnp.eye(steps.shape[2])[..., None] + steps + multiply_blocks(steps, steps) / 2
    while len(flows) > 1:
        paired = len(flows) // 2 * 2
        flows = jnp.concatenate([multiply_blocks(flows[1::2], flows[:paired:2]), flows[paired:]])
    return (flows[0] * initial[:, None]).sum(2)
