"""Intervals calibrated on the errors that members make on the data that they held out."""

__lazy_modules__ = ["scipy"]

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jumpflow.data.scaling import DataScaler

NORMAL_SCORES = np.linspace(-3.5, 3.5, 71)  # The levels at which quantiles are stored.
LEADS = 2.0 ** np.arange(13)  # In median intervals.
PRIOR_WEIGHT = 10


@dataclass(frozen=True)
class IntervalCalibration:
    """By variable: a factor on the predicted deviation at each of `LEADS`, and the quantiles of the scaled errors.

    Recent volatility says less about the error the longer the lead is. So `damping` first shrinks a log deviation
    towards the middle of its range. For each lead it holds the shrinkage, and the bounds of the range seen.

    Attributes:
        effective_count: The number of independent forecasts that it was fitted on. Older model files lack it.
    """

    factor: list[list[float]]
    quantiles: list[list[float]]
    damping: list[list[list[float]]]
    effective_count: int | None = None

    @classmethod
    def fit(cls, errors: np.ndarray, deviations: np.ndarray, lead: np.ndarray, effective_count: int) -> Self:
        """`errors` are by query and variable, NaN where unmeasured, of `effective_count` independent forecasts.

        With few, the factors shrink to their mean, the quantiles to a normal's, and the damping to none.
        """
        factors, quantiles, dampings = [], [], []
        bins = np.clip(np.rint(np.log2(np.maximum(lead, 1))), 0, len(LEADS) - 1).astype(int)
        for error, deviation in zip(errors.T, deviations.T, strict=True):
            is_known = np.isfinite(error)
            damping = _fit_damping(error[is_known], deviation[is_known], bins[is_known], effective_count)
            scores = (error / _apply_damping(lead, deviation, damping))[is_known]
            size, counts = np.abs(scores) * np.sqrt(np.pi / 2), np.bincount(bins[is_known], minlength=len(LEADS))
            overall = (size.sum() + 1) / (len(size) + 1)
            factor = (np.bincount(bins[is_known], size, len(LEADS)) + 3 * overall) / (counts + 3)
            filled = np.flatnonzero(counts) if counts.any() else np.arange(1)
            factor = np.interp(np.arange(len(LEADS)), filled, factor[filled])
            scaled = scores / _interpolate_at_lead(lead[is_known], factor)
            weight = min(effective_count, len(scaled)) * np.exp(-(NORMAL_SCORES**2) / 2)
            empirical = np.quantile(scaled, special.ndtr(NORMAL_SCORES)) if len(scaled) else NORMAL_SCORES
            factors.append(factor.tolist())
            quantiles.append(
                np.sort((weight * empirical + PRIOR_WEIGHT * NORMAL_SCORES) / (weight + PRIOR_WEIGHT)).tolist()
            )
            dampings.append(damping.tolist())
        return cls(factors, quantiles, dampings, effective_count)

    def compute_scale(self, lead: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return the calibrated scale of the errors, by query and variable."""
        columns = zip(deviations.T, self.damping, self.factor, strict=True)
        return np.stack(
            [_apply_damping(lead, sd, damping) * _interpolate_at_lead(lead, factor) for sd, damping, factor in columns],
            1,
        )


@dataclass(frozen=True)
class CalibratedDistribution:
    """A `PredictiveDistribution` from a `mean` and a `deviation` in a model's units."""

    scaler: DataScaler
    calibration: IntervalCalibration
    lead: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    @cached_property
    def point(self) -> np.ndarray:
        return self.scaler.decode_values(self.mean)

    @cached_property
    def _scale(self) -> np.ndarray:
        return self.calibration.compute_scale(self.lead, self.deviation)

    def compute_quantile(self, probability: float) -> np.ndarray:
        z_scores = np.full((1, 1, self.mean.shape[1]), NormalDist().inv_cdf(probability))
        return self.convert_scores(z_scores)[:, 0]

    def convert_scores(self, z_scores: np.ndarray) -> np.ndarray:
        """Return the quantiles at normal scores, which are by query, sample and variable."""
        columns = zip(np.moveaxis(z_scores, -1, 0), self.calibration.quantiles, strict=True)
        errors = np.stack([_extrapolate_linearly(z_score, NORMAL_SCORES, knots) for z_score, knots in columns], -1)
        return self.scaler.decode_values(self.mean[:, None] + self._scale[:, None] * errors)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        columns = zip(
            ((self.scaler.encode_values(values) - self.mean) / self._scale).T, self.calibration.quantiles, strict=True
        )
        probability = special.ndtr(np.stack([_extrapolate_linearly(*column, NORMAL_SCORES) for column in columns], 1))
        return np.where(values == -np.inf, 0, probability)


def _extrapolate_linearly(x: ArrayLike, knots: ArrayLike, values: ArrayLike) -> np.ndarray:
    """Interpolate between the knots, and continue beyond them with slope 1."""
    return np.interp(x, knots, values) + x - np.clip(x, knots[0], knots[-1])


def _interpolate_at_lead(lead: np.ndarray, values: ArrayLike) -> np.ndarray:
    return np.interp(np.log(np.maximum(lead, 1)), np.log(LEADS), values)


def _fit_damping(errors: np.ndarray, deviation: np.ndarray, bins: np.ndarray, effective_count: int) -> np.ndarray:
    """Return, by lead, the most likely fraction of the log deviation's variation that the errors do not follow."""
    fractions, damping, filled = np.linspace(0, 1, 21), np.zeros((len(LEADS), 3)), np.unique(bins)
    for index in filled:
        size, log_deviation = np.abs(errors / deviation)[bins == index] + 1e-9, np.log(deviation[bins == index])
        bounds = np.quantile(log_deviation, [0.002, 0.998])
        log_deviation = np.clip(log_deviation, *bounds)
        laplace_loss = np.log(np.exp(fractions[:, None] * (log_deviation - log_deviation.mean())) @ size)
        best = np.argmin(min(effective_count, len(size)) * laplace_loss + PRIOR_WEIGHT * fractions**2)
        damping[index] = fractions[best], *bounds
    if len(filled):
        damping = np.stack([np.interp(np.arange(len(LEADS)), filled, column) for column in damping[filled].T], 1)
        damping[filled[-1] + 2 :, 0] = 0  # There is no evidence at these leads.
    return damping


def _apply_damping(lead: np.ndarray, deviation: np.ndarray, damping: ArrayLike) -> np.ndarray:
    fraction, low, high = (_interpolate_at_lead(lead, column) for column in np.transpose(damping))
    return deviation * np.exp(fraction * ((low + high) / 2 - np.clip(np.log(deviation), low, high)))
