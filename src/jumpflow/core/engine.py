"""The loop that runs every model over an event timeline."""

__lazy_modules__ = ["jax.scipy.stats"]

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jumpflow.core.cpu import matmul
from jumpflow.core.cpu.batching import move_batch_last, pad_batch_size, vmap_last_axis
from jumpflow.core.events import EngineState, Event, ExogenousInput, Prediction, WarmStart, select_tree
from jumpflow.core.parameters import Role, apply_transforms, cast_floats, describe_leaves

MAX_REPLICATED_SIZE = 1024  # Larger arrays are shared by the series of a batch.


class AbstractModel(eqx.Module):
    """A flow between events, a jump at events and a readout, written for one series.

    Calling a model on events, stacked along time or along series and time, returns its prediction just before each.
    It runs in the precision that JAX is set to. The methods that take a latent state expect `prepare_model(model)`.

    Attributes:
        supports_run_in: Whether one flow is stable over any span, and treats a rate as the limit of impulses. If so, a
            steady state includes the doses before the last 20. See `jumpflow.data.steady_state`.
    """

    supports_run_in: ClassVar[bool] = False

    @abc.abstractmethod
    def initialize_latent(self, covariates: Float[Array, " covariate"]) -> Any:
        """Return the latent state before the first event."""

    @abc.abstractmethod
    def apply_flow(self, latent: Any, elapsed: Float[Array, ""], drive: ExogenousInput) -> Any:
        """Advance the latent state by `elapsed`. With `elapsed` 0 it must change nothing."""

    @abc.abstractmethod
    def apply_jump(self, latent: Any, event: Event, predicted: Prediction) -> Any:
        """Apply an event's readings and doses. With neither it must change nothing."""

    @abc.abstractmethod
    def predict_reading(self, latent: Any, drive: ExogenousInput) -> Prediction:
        """Return the distribution of a reading taken now."""

    def precompute_parameters(self) -> Self:
        """Return this model with its derived fields filled in, which is done once, outside the loop."""
        return self

    def reset_latent(self, latent: Any, covariates: Float[Array, " covariate"]) -> Any:
        """Return the latent state after a reset. It may keep the subject's random effects."""
        return self.initialize_latent(covariates)

    def apply_warm_start(self, latent: Any, warm_start: WarmStart) -> Any:
        """Return the initial `latent` adapted to a training window. Only a model that `supports_run_in` receives it."""
        return latent

    def sample_random_effects(self, latent: Any, normal: Callable[[tuple[int, ...]], Array]) -> Any:
        """Return `latent` with subject-level random effects sampled from `normal(shape)`."""
        return latent

    def compute_prior_penalty(self, reading_count: Array | float) -> Float[Array, ""]:
        """Return the negative log prior of the parameters, divided by `reading_count`."""
        return jnp.zeros(())

    def compute_auxiliary_loss(self, latent: Any) -> Any:
        """Return a further training loss that the latent state has summed over its readings."""
        return 0.0

    def get_named_states(self, latent: Any) -> dict[str, Any]:
        """Return the parts of the latent state by name, for plots."""
        return {"h": latent}

    def __call__(self, events: Event) -> Prediction:
        return run_events(self, initialize_state(self, events), events)[1]


def prepare_model[Model: AbstractModel](model: Model) -> Model:
    """Return `model` in the current precision, with transforms applied and derived fields computed."""
    return apply_transforms(cast_floats(model)).precompute_parameters()


def initialize_state(model: AbstractModel, events: Event) -> EngineState:
    """Return the state before the first of `events`."""
    initialize = prepare_model(model).initialize_latent
    initialize = jax.vmap(initialize) if events.elapsed.ndim == 2 else initialize
    return cast_floats(EngineState(initialize(events.covariates[..., 0, :]), jnp.zeros_like(events.rate[..., 0, :])))


def process_event(model: AbstractModel, state: EngineState, event: Event) -> tuple[EngineState, Prediction]:
    """Apply the flow, the readout and the jump of a prepared `model`, in that order.

    The readout precedes the jump, so the prediction excludes this event's readings and doses.
    """
    drive = ExogenousInput(state.rate, event.covariates, event.path, event.time)
    latent = model.apply_flow(state.latent, event.elapsed, drive)
    if event.reset is not None:
        latent = select_tree(event.reset, model.reset_latent(latent, event.covariates), latent)
    predicted = model.predict_reading(latent, drive)
    event = _impute_reading(event, predicted)._replace(
        rate=jnp.where(event.dosed, event.rate, state.rate), previous_rate=state.rate
    )
    next_state = EngineState(model.apply_jump(latent, event, predicted), event.rate)
    return (next_state if event.side is None else select_tree(event.side, state, next_state)), predicted


def run_events(
    model: AbstractModel, state: EngineState, events: Event, record: Callable[[EngineState], Any] = lambda state: None
) -> tuple[EngineState, Prediction, Any]:
    """Run a chunk of events, with a leading axis for time or leading axes for series and time.

    With more than two axes, time leads, and the model is vectorised over the others itself.
    Gradients recompute each step, so they keep one state per event whatever happens within a step.

    Returns:
        The final state, each event's prediction, and `record` of each new state.
    """

    def advance_series(model: AbstractModel, state: EngineState, event: Event) -> tuple[EngineState, Any]:
        state, predicted = process_event(model, state, event)
        return state, (predicted, record(state))

    model = prepare_model(model)
    state, events = cast_floats((state, events))
    if events.elapsed.ndim != 2:
        step = jax.checkpoint(lambda state, event: advance_series(model, state, event), prevent_cse=False)
        state, (predicted, recorded) = jax.lax.scan(step, state, events)
        return state, predicted, recorded

    # Each series gets a copy of the small trainable arrays, so that their gradients are summed once, after the loop.
    series_count = len(events.elapsed)
    leaves, structure = jax.tree.flatten(model)
    batch_size = pad_batch_size(series_count)
    described = list(zip(leaves, describe_leaves(model), strict=True))
    is_replicated = jax.tree.unflatten(
        structure,
        [
            info.role is not Role.CONSTANT and not info.is_matrix and leaf.size <= MAX_REPLICATED_SIZE
            for leaf, info in described
        ],
    )
    matrices = [leaf for leaf, info in described if info.is_matrix and leaf.size]
    products = matmul.build_products(matrices, batch_size) if jax.default_backend() == "cpu" else None
    model = jax.tree.map(
        lambda leaf, flag: jnp.repeat(leaf[..., None], batch_size, -1) if flag else leaf, model, is_replicated
    )

    def advance_batch(state: EngineState, event: Event) -> Any:
        return vmap_last_axis(advance_series, (model, state, event), (is_replicated, True, True), products)

    state, events = jax.tree.map(lambda leaf: move_batch_last(leaf, batch_size), (state, events))
    result = jax.lax.scan(jax.checkpoint(advance_batch, prevent_cse=False), state, events)
    state, (predicted, recorded) = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[:series_count], result)
    return state, predicted, recorded


def impute_censored(reading: Array, censored: Array, mean: Array | float, sd: Array | float) -> Array:
    """Replace each censoring limit in `reading` with the mean of a normal distribution truncated there."""
    z_score = jnp.maximum(censored * (reading - mean) / sd, -8.0)
    return reading - censored * sd * (z_score + jnp.exp(norm.logpdf(z_score) - norm.logcdf(z_score)))


def _impute_reading(event: Event, predicted: Prediction) -> Event:
    """Fill in the reading that the jump receives, where it is fed back or censored."""
    if event.fed is not None:
        value = predicted.mean if event.noise is None else predicted.mean + event.noise * jnp.sqrt(predicted.variance)
        is_fed = jnp.broadcast_to(event.fed, value.shape)
        if event.seen is None:
            return event._replace(reading=jnp.where(is_fed, value, 0.0), seen=is_fed)
        return event._replace(reading=jnp.where(is_fed, value, event.reading), seen=is_fed | event.seen)
    if event.censored is not None:
        sd = jnp.sqrt(predicted.variance)
        return event._replace(reading=impute_censored(event.reading, event.censored, predicted.mean, sd))
    return event
