"""Smoothing with any recursive filter: each forecast is conditioned on the innovations that follow it.

A pseudo-reading at the query's time is perturbed, one variable at a time, and the filter runs on from each value. That
gives the sensitivities of the next innovations, and so a normal likelihood of the pseudo-reading. For a linear filter
of one variable, the result is that of a fixed-lag Kalman smoother.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jumpflow.data.batching import Chunk
from jumpflow.data.ragged_arrays import build_sort_keys, expand_group_indices, find_group_starts
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.prediction.ensemble.calibration import CalibratedDistribution
from jumpflow.prediction.ensemble.predictor import EnsemblePredictor
from jumpflow.prediction.ensemble.simulation import concatenate_states, count_members, iterate_states, run_histories
from jumpflow.prediction.request import PredictionRequest

LAG_READING_COUNT, MAX_LAG_ROWS = 15, 2048
MAX_SENSITIVITY_COUNT = 4_000_000  # The number of predictions that one block of queries holds in memory.


@dataclass(frozen=True)
class SmoothedDistribution(CalibratedDistribution):
    """`deviation` is the forecast's, and `smoothed_deviation` what remains of it given the later readings."""

    smoothed_deviation: np.ndarray

    @property
    def _scale(self) -> np.ndarray:
        """The more the later readings explain, the more the factor of the shortest lead replaces the forecast's."""
        forecast_factor = self.calibration.compute_scale(self.lead, self.deviation) / self.deviation
        fraction = np.minimum(self.smoothed_deviation / self.deviation, 1) ** 2
        shortest_factor = np.array(self.calibration.factor)[:, 0]
        return self.smoothed_deviation * (fraction * forecast_factor + (1 - fraction) * shortest_factor)


def pool_members(
    predictor: EnsemblePredictor, lead: np.ndarray, forecast: np.ndarray, smoothed: np.ndarray
) -> SmoothedDistribution:
    """`forecast` and `smoothed` each stack a mean and a variance, with axes query, member and variable."""
    deviation, smoothed_deviation = (np.sqrt(variance.mean(1) + mean.var(1)) for mean, variance in (forecast, smoothed))
    scaler, calibration = predictor.profile.scaler, predictor.config.calibration
    return SmoothedDistribution(scaler, calibration, lead, smoothed[0].mean(1), deviation, smoothed_deviation)


def build_query_timeline(
    predictor: EnsemblePredictor, request: PredictionRequest, shares_rows: bool
) -> tuple[Timeline, np.ndarray]:
    """Return a timeline with an empty row before the events at each query's time, and each query's row.

    A query before a series' first event moves the series' start back to it.

    Args:
        shares_rows: Whether a query at the time of an event uses that event's row instead.
    """
    timeline = build_timeline(request.records, *predictor.timeline_arguments)
    keys = np.unique(build_sort_keys(request.series, request.time), return_index=True)[1]
    series, time = request.series[keys], request.time[keys]
    previous = timeline.find_rows_before(series, time)
    if shares_rows:
        following = np.minimum(previous + 1, len(timeline.time) - 1)
        is_new = (timeline.find_rows_until(series, time) == previous) | (timeline.pause[timeline.entry[following]] > 0)
        series, time, previous = series[is_new], time[is_new], previous[is_new]
    times = timeline.time.copy()
    np.minimum.at(times, timeline.starts[series], time)
    timeline = replace(
        timeline,
        series=np.insert(timeline.series, previous + 1, series),
        time=np.insert(times, previous + 1, time),
        entry=np.insert(timeline.entry, previous + 1, 0),
        covariate_row=np.insert(timeline.covariate_row, previous + 1, timeline.covariate_row[previous]),
    ).insert_solver_steps(predictor.config.step)
    return timeline, timeline.find_rows_before(request.series, request.time) + 1


def smooth_ensemble(predictor: EnsemblePredictor, request: PredictionRequest) -> SmoothedDistribution:
    """Return the distribution at the queries, given the readings before each and `LAG_READING_COUNT` after it."""
    history, queries = predictor.index_request(request)
    shape = len(request.time), count_members(predictor.ensemble), len(predictor.profile.scaler.variables)
    forecast = np.empty((2, *shape))
    for samples in predictor.simulate_queries(request, history, queries):
        forecast[:, samples.queries] = samples.compute_member_moments()
    timeline, query_rows = build_query_timeline(predictor, request, shares_rows=False)
    rows, first_query, row_index = np.unique(query_rows, return_index=True, return_inverse=True)
    lengths, smoothed = _count_lag_rows(timeline, rows), forecast[:, first_query]
    pending = np.flatnonzero(lengths > 1)
    if len(pending):
        states = concatenate_states(iterate_states(predictor.ensemble, timeline, rows[pending] - 1))
        sizes = lengths[pending] * shape[1] * shape[2] * (shape[2] + 1)
        bounds = np.flatnonzero(np.diff(sizes.cumsum() // MAX_SENSITIVITY_COUNT)) + 1
        for block, block_states in zip(np.split(pending, bounds), np.split(states, bounds, 1), strict=True):
            smoothed[:, block] = _condition_forecasts(
                predictor, timeline, rows[block], lengths[block], block_states, smoothed[:, block]
            )
    return pool_members(predictor, queries.lead, forecast, smoothed[:, row_index])


def _count_lag_rows(timeline: Timeline, rows: np.ndarray) -> np.ndarray:
    """Count the rows from each of `rows` to the end of its lag, which includes each variable's next reading."""
    limit = np.minimum((timeline.starts + timeline.lengths)[timeline.series[rows]], rows + MAX_LAG_ROWS)
    last = rows
    masks = [(timeline.is_observed, LAG_READING_COUNT), *((seen[timeline.entry], 1) for seen in timeline.seen.T)]
    for mask, count in masks:
        observed = np.append(-1, np.flatnonzero(mask))
        index = np.minimum(np.searchsorted(observed, rows) + count, np.searchsorted(observed, limit)) - 1
        last = np.maximum(last, observed[index])
    return last - rows + 1


@np.errstate(all="ignore")
def _condition_forecasts(
    predictor: EnsemblePredictor,
    timeline: Timeline,
    rows: np.ndarray,
    lengths: np.ndarray,
    states: np.ndarray,
    forecast: np.ndarray,
) -> np.ndarray:
    """Return the smoothed mean and variance at `rows`, from the `forecast` there and the `states` just before."""
    mean, sd = forecast[0], np.sqrt(forecast[1])
    variable_count, run_count = mean.shape[2], mean.shape[2] + 1
    center, step = mean.mean(1), sd.mean(1)  # The members share their events, and so the pseudo-readings.
    perturbations = np.eye(run_count, variable_count, -1) * step[:, None]
    pseudo_readings = (center[:, None] + perturbations).reshape(-1, variable_count)
    starts, (query, offset) = rows.repeat(run_count), expand_group_indices(lengths)
    first_cell = np.flatnonzero(find_group_starts(query))

    def insert_pseudo_readings(fields: dict[str, Any], chunk: Chunk) -> dict[str, Any]:
        is_query = (chunk.rows == starts[chunk.sequences, None]) & chunk.is_real
        fields["reading"][is_query] = pseudo_readings[chunk.sequences[is_query.any(1)]]
        fields["seen"][is_query] = True
        return fields

    predicted = np.empty((len(query), run_count, *mean.shape[1:]))
    variance = np.empty((len(query), run_count, *mean.shape[1:]), np.float32)
    for chunk, (prediction, _) in run_histories(
        predictor.ensemble,
        timeline,
        starts,
        lengths.repeat(run_count),
        states.repeat(run_count, 1),
        insert_pseudo_readings,
    ):
        sequence = np.broadcast_to(chunk.sequences[:, None], chunk.rows.shape)[chunk.is_real]
        cell = first_cell[sequence // run_count] + chunk.rows[chunk.is_real] - starts[sequence]
        for result, moment in zip((predicted, variance), prediction, strict=True):
            result[cell, sequence % run_count] = np.asarray(moment)[:, chunk.is_real].swapaxes(0, 1)

    readings = timeline.get_exact_readings(rows[query] + offset)
    correlation = np.array(predictor.config.sampling.correlation)
    is_seen, innovation_sd = np.isfinite(readings), np.sqrt(variance[:, 0])
    patterns, pattern = np.unique(is_seen, axis=0, return_inverse=True)
    is_pair_seen = patterns[:, :, None] & patterns[:, None]
    pattern_precision = np.linalg.inv(np.where(is_pair_seen, correlation, np.eye(variable_count))) * is_pair_seen
    precision = pattern_precision[pattern, None]
    innovation = np.nan_to_num((readings[:, None] - predicted[:, 0]) / innovation_sd)
    # By cell, member, pseudo-reading and predicted variable, per deviation of that member's forecast.
    change = (predicted[:, 1:] - predicted[:, :1]) / innovation_sd[:, None]
    slope = change.swapaxes(1, 2) * (sd / step[:, None])[query, ..., None]
    innovation -= np.vecmat(((mean - center[:, None]) / sd)[query], slope)
    weighted = slope @ precision
    information = np.add.reduceat(weighted @ slope.mT, first_cell)
    score = np.add.reduceat(np.matvec(weighted, innovation), first_cell)
    covariance = np.linalg.inv(np.linalg.inv(correlation) + np.nan_to_num(information, posinf=0, neginf=0))
    return np.stack([mean + sd * np.matvec(covariance, score), sd**2 * covariance.diagonal(0, -2, -1)])
