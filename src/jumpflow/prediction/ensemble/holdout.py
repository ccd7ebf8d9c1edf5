"""Forecasts of the readings that each member held out: their errors, and the calibration that they give."""

import math
from collections.abc import Callable

import numpy as np

from jumpflow.core.engine import AbstractModel
from jumpflow.data.branches import QueryIndex
from jumpflow.data.timeline import Timeline
from jumpflow.prediction.ensemble.calibration import PRIOR_WEIGHT, IntervalCalibration
from jumpflow.prediction.ensemble.sampling import SamplingConfig
from jumpflow.prediction.ensemble.simulation import count_members, run_histories, simulate_queries
from jumpflow.prediction.holdout import MAX_HORIZON, HeldOutForecasts, choose_cases
from jumpflow.training.config import FitConfig


def _forecast_members(
    ensemble: AbstractModel, timeline: Timeline, queries: QueryIndex, owner: np.ndarray, sampling: SamplingConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictive means by query, member and variable, and the variances under each query's `owner`."""
    shape = 2, len(owner), count_members(ensemble), timeline.seen.shape[1]
    means, variances = np.empty(shape, timeline.reading.dtype)
    for samples in simulate_queries(ensemble, timeline, queries, sampling):
        means[samples.queries], variances[samples.queries] = samples.compute_member_moments()
    return means, variances[np.arange(len(owner)), owner]


def calibrate_intervals(
    ensemble: AbstractModel,
    timeline: Timeline,
    fold: np.ndarray,
    horizon: float,
    config: FitConfig,
    sampling: SamplingConfig,
    max_disagreement: float = 0.1,
    forecast_members: Callable[..., tuple[np.ndarray, np.ndarray]] = _forecast_members,
) -> tuple[IntervalCalibration, HeldOutForecasts]:
    """Forecast held-out readings as `forecast` would, each with the member that did not train on it.

    Args:
        max_disagreement: The largest fraction of a member's squared error that averaging is trusted to remove.
    """
    member_count = count_members(ensemble)
    origin, target = choose_cases(timeline, fold < member_count, horizon, config.conditioning_window, config.seed)
    queries = QueryIndex(
        origin, timeline.time[target], (timeline.time[target] - timeline.time[origin]) / timeline.median_interval
    )
    truth = timeline.get_exact_readings(target)
    means, variance = forecast_members(ensemble, timeline, queries, fold[target], sampling)
    mean = means[np.arange(len(target)), fold[target]]
    between_variance = means.var(1)
    errors, deviation = truth - mean, np.sqrt(variance + between_variance)
    # On average a member's squared error is the ensemble's plus the variance between members. Members that trained on
    # a reading inflate that variance there, so the correction is capped.
    fraction = (between_variance / deviation**2)[np.isfinite(errors)].sum() / (
        np.nansum((errors / deviation) ** 2) + 1e-9
    )
    errors *= np.sqrt(1 - min(fraction, max_disagreement))
    effective_count = min(
        len(np.unique(origin)), max(len(timeline.starts), math.ceil(timeline.elapsed.sum() / min(horizon, MAX_HORIZON)))
    )
    calibration = IntervalCalibration.fit(errors, deviation, queries.lead, effective_count)
    return calibration, HeldOutForecasts.from_cases(
        timeline, origin, target, mean, calibration.compute_scale(queries.lead, deviation)
    )


def estimate_innovation_correlation(ensemble: AbstractModel, timeline: Timeline) -> np.ndarray:
    """Return the correlation of the variables' innovations, from the start of up to 128 series."""
    size = timeline.seen.shape[1]
    products, counts = np.zeros((2, size, size))
    if size > 1:
        starts, lengths = timeline.starts[:128], np.minimum(timeline.lengths[:128], 512)
        for chunk, (predicted, _) in run_histories(ensemble, timeline, starts, lengths):
            mean, variance = (np.asarray(moment)[:, chunk.is_real].mean(0) for moment in predicted)
            scores = np.clip((timeline.get_exact_readings(chunk.rows[chunk.is_real]) - mean) / np.sqrt(variance), -4, 4)
            is_known = np.isfinite(scores).astype(float)
            products += np.nan_to_num(scores).T @ np.nan_to_num(scores)
            counts += is_known.T @ is_known
    eigenvalues, eigenvectors = np.linalg.eigh((products + PRIOR_WEIGHT * np.eye(size)) / (counts + PRIOR_WEIGHT))
    covariance = eigenvectors * np.maximum(eigenvalues, 1e-3) @ eigenvectors.T
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
