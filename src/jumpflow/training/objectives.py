"""The training losses, for one member and one batch."""

__lazy_modules__ = ["jax.scipy.stats"]

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jumpflow.core import engine
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import EngineState, Event, Prediction

MAX_HISTORY_GROUP = 3  # Rollouts are grouped by the number of readings before them, up to this count.
HUBER_THRESHOLD = 4.0  # Beyond this many standard deviations, the loss is linear in the innovation.


class LossAccumulator(NamedTuple):
    """Pairs of a total and a count, which are additive across devices and batches.

    Attributes:
        squared_error: Contributes half the log of its mean, which has the minimum of the paper's loss but is
            scale-invariant. Each group has a separate mean, so that rollouts from short histories do not dominate.
        cost: Contributes its mean.
        auxiliary: Contributes its mean in training, but not in validation.
    """

    squared_error: Any = (np.zeros(1), np.zeros(1))
    cost: Any = (0.0, 0.0)
    auxiliary: Any = (0.0, 0.0)

    def compute_loss(self, is_training: bool, xp: Any = jnp) -> Any:
        """Return the scalar loss, computed with the array namespace `xp`."""
        mean_squared_errors, cost, auxiliary = (total / xp.maximum(count, 1e-9) for total, count in self)
        group_weights = self.squared_error[1] / xp.maximum(self.squared_error[1].sum(), 1e-9)
        return 0.5 * (group_weights * xp.log(mean_squared_errors + 1e-12)).sum() + cost + is_training * auxiliary


class WindowBatch(NamedTuple):
    """Windows of consecutive events.

    Attributes:
        is_scored: Which rows' readings contribute to the loss.
        origins: For rollouts, the row indices in each window after which a future starts.
        futures: The events after each of `origins`.
        is_future_scored: As `is_scored`, for `futures`.
        warm_start: For rollouts, each window's `WarmStart`, or `None`.
    """

    events: Event
    is_scored: Any
    origins: Any = None
    futures: Any = None
    is_future_scored: Any = None
    warm_start: Any = None


@dataclass(frozen=True)
class FilterLoss:
    """The negative log likelihood of each next reading. Doses that depend on earlier readings do not bias it."""

    def __call__(self, model: AbstractModel, batch: WindowBatch) -> LossAccumulator:
        state, predicted, _ = engine.run_events(model, engine.initialize_state(model, batch.events), batch.events)
        cost = _sum_negative_log_likelihood(predicted, batch)
        return LossAccumulator(cost=cost, auxiliary=_sum_auxiliary_loss(model, state, batch.events))


@dataclass(frozen=True)
class RolloutLoss:
    """The IMODE paper's loss: the squared error of open-loop forecasts under the recorded doses.

    Attributes:
        feeds_back: Whether predictions are fed back as readings during a rollout.
        probabilistic: Whether to add the filter loss with a small weight, which trains the predicted variance.
    """

    feeds_back: bool
    probabilistic: bool

    def __call__(self, model: AbstractModel, batch: WindowBatch) -> LossAccumulator:
        initial_state = engine.initialize_state(model, batch.events)
        if batch.warm_start is not None:
            latent = jax.vmap(engine.prepare_model(model).apply_warm_start)(initial_state.latent, batch.warm_start)
            initial_state = initial_state._replace(latent=latent)
        final_state, filtered, states = engine.run_events(model, initial_state, batch.events, lambda state: state)
        origins = jax.tree.map(lambda leaf: jax.vmap(jnp.take, (0, 0, None))(leaf, batch.origins, 0), states)
        forks = (origins, batch.futures, batch.is_future_scored)
        origins, futures, is_scored = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), forks)
        is_fed = futures.seen.any(-1) if self.feeds_back else None
        open_loop_events = futures._replace(reading=None, seen=None, censored=None, fed=is_fed)
        error = futures.reading - engine.run_events(model, origins, open_loop_events)[1].mean
        if futures.censored is not None:
            error = jnp.where(futures.censored * error > 0, 0, error)
        history_lengths = jnp.take_along_axis(batch.events.seen.any(-1).cumsum(-1), batch.origins, -1).ravel()
        groups = jax.nn.one_hot(jnp.minimum(history_lengths, MAX_HISTORY_GROUP), MAX_HISTORY_GROUP + 1)
        squared_error = tuple(sums @ groups for sums in jax.vmap(_sum_scored)(error**2, futures, is_scored))
        if not self.probabilistic:
            return LossAccumulator(squared_error, auxiliary=_sum_auxiliary_loss(model, final_state, batch.events))
        total, count = _sum_negative_log_likelihood(filtered, batch)
        return LossAccumulator(squared_error, auxiliary=(0.1 * total, count))


def compute_negative_log_likelihood(predicted: Prediction, events: Event) -> Float[Array, "... variable"]:
    """Return each reading's negative log likelihood, up to a constant, with Huber tails."""
    z_score = (events.reading - predicted.mean) * jax.lax.rsqrt(predicted.variance)
    clipped = jnp.clip(z_score, -HUBER_THRESHOLD, HUBER_THRESHOLD)
    loss = clipped * (z_score - clipped / 2) + 0.5 * jnp.log(predicted.variance)
    if events.censored is None:
        return loss
    return jnp.where(events.censored != 0, -norm.logcdf(events.censored * jnp.clip(z_score, -30, 30)), loss)


def _sum_negative_log_likelihood(predicted: Prediction, batch: WindowBatch) -> tuple[Array, Array]:
    return _sum_scored(compute_negative_log_likelihood(predicted, batch.events), batch.events, batch.is_scored)


def _sum_auxiliary_loss(model: AbstractModel, state: EngineState, events: Event) -> tuple[Array, Array]:
    return jax.vmap(model.compute_auxiliary_loss)(state.latent).sum(), events.seen.any(-1).sum(dtype=jnp.float32)


def _sum_scored(values: Array, events: Event, is_scored: Array) -> tuple[Array, Array]:
    mask = events.seen & is_scored[..., None]
    return jnp.where(mask, values, 0).sum(), mask.sum(dtype=jnp.float32)
