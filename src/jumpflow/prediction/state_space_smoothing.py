"""The extended Kalman smoother of a state-space ensemble, in the Bryson-Frazier form, which inverts no covariance.

All series run as one sequence, in chunks. Only each chunk's first state is kept, and the backward pass recomputes the
rest, so memory does not grow with the square of the order times the length.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jumpflow.core import engine
from jumpflow.core.devices import use_cpu_float64
from jumpflow.core.events import EngineState, Event, ExogenousInput, Prediction, select_tree
from jumpflow.data.ragged_arrays import find_group_starts
from jumpflow.data.timeline import Timeline
from jumpflow.models.state_space.model import StateSpaceModel
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.prediction.ensemble.smoothing import SmoothedDistribution, build_query_timeline, pool_members
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.state_space_predictor import StateSpacePredictor

CHUNK_LENGTH = 512


class _FilterStep(NamedTuple):
    """The linearised filter at one row. `cross_covariance` is of the output with the state, before the update."""

    predicted: Prediction
    transition: jax.Array
    loading: jax.Array
    cross_covariance: jax.Array
    gain: jax.Array
    precision: jax.Array
    innovation: jax.Array


def smooth_state_space(
    predictor: StateSpacePredictor, request: PredictionRequest, is_leave_one_out: bool = False
) -> SmoothedDistribution:
    """Return the distribution at the queries, given all of each series' readings.

    Args:
        is_leave_one_out: Whether each variable's distribution omits its own reading at the query's time.
    """
    timeline, query_rows = build_query_timeline(predictor, request, shares_rows=True)
    rows, row_index = np.unique(query_rows, return_inverse=True)
    with use_cpu_float64():
        forecast, smoothed, left_out = _smooth_rows(predictor.ensemble, timeline, rows)[:, :, row_index]
    if is_leave_one_out:
        smoothed = np.where(timeline.seen[timeline.entry[query_rows], None], left_out, smoothed)
    origin_times = timeline.time[timeline.last_observed_row[query_rows - 1]]
    lead = (timeline.time[query_rows] - origin_times) / timeline.median_interval
    return pool_members(predictor, lead, forecast, smoothed)


def _smooth_rows(ensemble: StateSpaceModel, timeline: Timeline, rows: np.ndarray) -> np.ndarray:
    """Return the forecast, smoothed and leave-one-out moments at the sorted `rows`, by row, member and variable."""
    is_start, row_count, member_count = find_group_starts(timeline.series), len(timeline.time), count_members(ensemble)
    size, ensemble = ensemble.order + ensemble.noise.log_sd[0].size, jax.device_put(jax.device_get(ensemble))
    moments = np.empty((3, 2, len(rows), member_count, timeline.seen.shape[1]))
    adjoint = np.zeros((member_count, size)), np.zeros((member_count, size, size))

    def run_filter(offset: int, state: Any) -> tuple[Any, _FilterStep]:
        chunk = offset + np.arange(CHUNK_LENGTH)
        events = Event(**timeline.gather_events(chunk, chunk < row_count))
        return _filter_chunk(ensemble, state, events, is_start.take(chunk, mode="clip"))

    offsets, states = range(0, row_count, CHUNK_LENGTH), [(*adjoint, np.zeros((member_count, timeline.rate.shape[1])))]
    for offset in offsets[:-1]:
        states.append(jax.device_get(run_filter(offset, states[-1])[0]))
    for offset, state in zip(reversed(offsets), reversed(states), strict=False):
        adjoint, results = jax.device_get(_smooth_chunk(adjoint, run_filter(offset, state)[1]))
        selected = slice(*np.searchsorted(rows, [offset, offset + CHUNK_LENGTH]))
        moments[:, :, selected] = results[:, rows[selected] - offset].transpose(2, 3, 1, 0, 4)
    return moments


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None))
def _filter_chunk(model: StateSpaceModel, state: Any, events: Event, is_start: jax.Array) -> tuple[Any, _FilterStep]:
    """`state` is the mean, the covariance and the rates in force."""
    model = engine.prepare_model(model)
    initial = EngineState(model.initialize_latent(events.covariates[0]), jnp.zeros_like(state[2]))

    def advance_row(state: EngineState, row: tuple[Event, jax.Array]) -> tuple[EngineState, _FilterStep]:
        event, state = row[0], select_tree(row[1], initial, state)
        drive = ExogenousInput(state.rate, event.covariates)
        prior = model.apply_flow(state.latent, event.elapsed, drive)
        transition = jax.jacfwd(model.advance_mean)(state.latent.mean, event.elapsed, drive) * ~row[1]
        if event.reset is not None:
            prior = select_tree(event.reset, model.reset_latent(prior, event.covariates), prior)
            transition *= (~event.reset | model.find_subject_effects())[:, None]
        state, predicted = engine.process_event(model, state, event)
        update, reading = model.compute_update(prior, drive, event.seen), event.reading
        if event.censored is not None:
            reading = engine.impute_censored(reading, event.censored, predicted.mean, jnp.sqrt(predicted.variance))
        loading = jax.jacfwd(model.compute_output)(prior.mean, drive)
        precision = update.whitening.T @ update.whitening
        innovation = jnp.where(event.seen, reading - predicted.mean, 0)
        return state, _FilterStep(
            predicted, transition, loading, loading @ prior.covariance, update.gain, precision, innovation
        )

    start = EngineState(initial.latent._make(state[:2]), state[2])
    final, steps = jax.lax.scan(advance_row, start, (events, is_start))
    # `predict_reading` caps the variance, but the backward pass subtracts from the whole of it.
    variance = (steps.cross_covariance * steps.loading).sum(-1) + jnp.exp(2 * model.noise.log_white_sd)
    return (*final.latent, final.rate), steps._replace(predicted=steps.predicted._replace(variance=variance))


@jax.jit
@jax.vmap
def _smooth_chunk(adjoint: Any, steps: _FilterStep) -> tuple[Any, jax.Array]:
    """`adjoint` is the gradient and information of the later readings' log likelihood, with respect to the mean."""

    def reverse_row(adjoint: Any, step: _FilterStep) -> tuple[Any, jax.Array]:
        (gradient, information), (mean, variance), cross = adjoint, step.predicted, step.cross_covariance
        score = step.precision @ step.innovation - step.gain.T @ gradient
        leave_one_out_precision = step.precision.diagonal() + (information @ step.gain * step.gain).sum(0)
        closed_loop = jnp.eye(len(gradient)) - step.gain @ step.loading
        gradient += step.loading.T @ score
        information = step.loading.T @ step.precision @ step.loading + closed_loop.T @ information @ closed_loop
        smoothed_variance = jnp.maximum(variance - (cross @ information * cross).sum(1), 1e-12 * variance)
        moments = [
            [mean, variance],
            [mean + cross @ gradient, smoothed_variance],
            [mean + step.innovation - score / leave_one_out_precision, 1 / leave_one_out_precision],
        ]
        return (step.transition.T @ gradient, step.transition.T @ information @ step.transition), jnp.array(moments)

    return jax.lax.scan(reverse_row, adjoint, steps, reverse=True)
