"""Whole trajectories of an ensemble: its calibrated forecasts, joined over time by a Gaussian copula.

The copula's covariance is that of a fixed pool of paths, on which the filter receives its own sampled readings. Each
trajectory is a random combination of the pool, so any number of them costs one simulation.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jumpflow.data.branches import GRID_TOLERANCE, QueryIndex
from jumpflow.prediction.ensemble.simulation import PredictiveSamples
from jumpflow.prediction.random_streams import SeriesStreams
from jumpflow.progress import ForecastProgress

POOL_SIZE, MAX_BLOCK_QUERIES, MAX_BLOCK_SAMPLES = 128, 50_000, 20_000


def sample_normal_scores(
    simulate_pool: Callable[[QueryIndex], tuple[np.ndarray, np.ndarray]],
    queries: QueryIndex,
    series: np.ndarray,
    streams: SeriesStreams,
    shape: tuple[int, int],
    with_noise: bool,
    progress: ForecastProgress,
) -> np.ndarray:
    """Return scores by query, then `shape`, which is sample and variable. With noise, each is standard normal.

    `simulate_pool` returns the result of `standardize_pool` for a block of queries.
    """
    # Just after a feedback, the paths hold all that persists of a reading, and their variance is the rest.
    queries = queries._replace(lead=np.maximum(np.ceil(queries.lead - GRID_TOLERANCE), 1) + 10 * GRID_TOLERANCE)
    scores, order = np.empty((len(series), *shape)), np.lexsort((queries.time, series))
    rows_by_series = np.split(order, np.flatnonzero(np.diff(series[order])) + 1)
    block_index = np.cumsum([len(rows) for rows in rows_by_series]) // MAX_BLOCK_QUERIES
    for number in progress.iterate_items(np.unique(block_index) if len(series) else []):
        groups = [rows_by_series[index] for index in np.flatnonzero(block_index == number)]
        loadings, noise_sd = simulate_pool(queries.select_rows(np.concatenate(groups)))
        start = 0
        for rows in groups:
            own, start = slice(start, start + len(rows)), start + len(rows)
            rng = streams.create_generator(series[rows[0]], 0)
            for first in range(0, shape[0], MAX_BLOCK_SAMPLES):
                weights = rng.standard_normal((min(MAX_BLOCK_SAMPLES, shape[0] - first), loadings.shape[1]))
                scores[rows, first : first + len(weights)] = weights @ loadings[own]
            if with_noise:
                noise = streams.create_generator(series[rows[0]], 1).standard_normal((len(rows), *shape))
                scores[rows] += noise_sd[own, None] * noise
    return scores


def standardize_pool(parts: Iterator[PredictiveSamples]) -> tuple[np.ndarray, np.ndarray]:
    """Return loadings by query, path and variable, and the noise's deviation. Their squares sum to 1."""
    index, mean, variance = map(np.concatenate, zip(*parts, strict=True))
    mean, variance = (
        moment[np.argsort(index)].reshape(len(index), -1, moment.shape[-1]) for moment in (mean, variance)
    )
    noise_variance = variance.mean(1, float)
    total_sd = np.sqrt(mean.var(1, float) + noise_variance)
    loadings = (mean - mean.mean(1, float, keepdims=True)) / (total_sd[:, None] * np.sqrt(mean.shape[1]))
    return loadings, np.sqrt(noise_variance) / total_sd
