"""Distributions held as quantiles of weighted samples."""

__lazy_modules__ = ["scipy"]

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import special

KNOT_SCORES = np.linspace(-2.4, 2.4, 25)  # The normal scores of the stored quantiles.
KNOT_PROBABILITIES = np.array([NormalDist().cdf(score) for score in KNOT_SCORES])


def compute_weighted_quantiles(samples: np.ndarray, weights: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return quantiles along the last axis, interpolated between the midpoints of `weights`, which sum to 1."""
    shape, count = samples.shape[:-1], samples.shape[-1]
    rows = np.arange(math.prod(shape))[:, None]
    order = (np.argsort(samples.reshape(-1, count)) + count * rows).ravel()
    weights = np.broadcast_to(weights, samples.shape).take(order).reshape(-1, count)
    midpoints = weights.cumsum(1) - weights / 2
    upper = np.searchsorted((midpoints + 2.0 * rows).ravel(), probabilities + 2.0 * rows)
    upper = np.clip(upper, count * rows + 1, count * rows + count - 1)
    (low, high), (left, right) = samples.take(order.take([upper - 1, upper])), midpoints.take([upper - 1, upper])
    fraction = np.clip((probabilities - left) / np.maximum(right - left, 1e-300), 0, 1)
    return (low + (high - low) * fraction).reshape(*shape, len(probabilities))


class QuantileDistribution(NamedTuple):
    """A `PredictiveDistribution` from `knots`, its quantiles at `KNOT_SCORES`. It is linear in the normal score beyond.

    Attributes:
        minimum: By variable, a bound on the extrapolated quantiles.
    """

    point: np.ndarray
    knots: np.ndarray
    minimum: np.ndarray

    def compute_quantile(self, probability: float) -> np.ndarray:
        position = (NormalDist().inv_cdf(probability) - KNOT_SCORES[0]) / (KNOT_SCORES[1] - KNOT_SCORES[0])
        low, high = self._find_segment(int(position))
        slope = (self.knots[..., high] - self.knots[..., low]) / (high - low)
        quantile = self.knots[..., low] + slope * (position - low)
        return np.maximum(quantile, np.minimum(self.minimum, self.knots[..., 0]))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        segments = np.array([self._find_segment(index) for index in range(-1, len(KNOT_SCORES))])
        bounds = segments[(self.knots < values[..., None]).sum(-1)]
        low, high = np.moveaxis(np.take_along_axis(self.knots, bounds, -1), -1, 0)
        fraction = np.clip(values - low, -1e100, 1e100) / np.maximum(high - low, 1e-100)
        return special.ndtr(KNOT_SCORES[bounds[..., 0]] + fraction * np.diff(KNOT_SCORES[bounds])[..., 0])

    @staticmethod
    def _find_segment(index: int) -> tuple[int, int]:
        """The outermost knots are noisy, so the tails' slopes are taken over several."""
        last = len(KNOT_SCORES) - 1
        return (0, 4) if index < 0 else (last - 4, last) if index >= last else (index, index + 1)
