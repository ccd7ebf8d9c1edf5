"""A smooth estimate of the probability that a dose amount meets the targets, and the search over amounts."""

__lazy_modules__ = ["scipy"]

from collections.abc import Callable

import numpy as np
from scipy import interpolate, special

from jumpflow.prediction.targets import Target

KNOT_COUNT, COARSE_COUNT, MAX_RANGE_POINTS = 9, 48, 32
LINEARITY_TOLERANCE = 1e-6  # Relative.
BANDWIDTH = 0.4  # Of the draws' standard deviation.
SCORE_TOLERANCE = 0.01  # Amounts whose log probability is this close to the best are equally good.


def simulate_amounts(simulate: Callable[[np.ndarray], np.ndarray], amounts: np.ndarray) -> np.ndarray:
    """Return `simulate(amounts)`, by series, amount, draw, lead and variable. `amounts` are sorted.

    If the first, middle and last results lie on a line, as they do for linear kinetics, the others are interpolated.
    """
    if len(amounts) <= 3:
        return simulate(amounts)
    probed = np.array([0, len(amounts) // 2, len(amounts) - 1])
    values, fractions = simulate(amounts[probed]), (amounts - amounts[0]) / (amounts[-1] - amounts[0])
    first, middle, last = values.swapaxes(0, 1)
    if np.allclose(first + fractions[probed[1]] * (last - first), middle, LINEARITY_TOLERANCE, 1e-12):
        return first[:, None] + fractions[:, None, None, None] * (last - first)[:, None]
    others = np.delete(np.arange(len(amounts)), probed)
    return np.concatenate([values, simulate(amounts[others])], 1)[:, np.argsort(np.append(probed, others))]


def compute_exposures(targets: list[Target], leads: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """Map `values`, whose last axes are lead and variable, to each target's statistic or its values over time."""
    exposures = []
    for target in targets:
        curves = values[..., target.variable]
        if target.statistic:
            exposures.append(target.compute_extremes(leads, curves)[0][..., None])
        else:
            times = np.linspace(target.start, target.end, MAX_RANGE_POINTS + 1)[1:]
            exposures.append(curves[..., np.minimum(leads.searchsorted(times), len(leads) - 1)])
    return exposures


def score_exposures(targets: list[Target], exposures: list[np.ndarray]) -> np.ndarray:
    """Return the log probability of all targets, from exposures whose last axes are draw and time.

    Each draw is blurred by a normal kernel, so the score also ranks amounts that no draw, or every draw, attains. A
    target without a statistic contributes the fraction of time that it is met.
    """
    total = 0
    for target, exposure in zip(targets, exposures, strict=True):
        mean = exposure.mean(-2, keepdims=True)
        centers = mean + np.sqrt(1 - BANDWIDTH**2) * (exposure - mean)
        scale = max(abs(bound) for bound in (target.low, target.high, 1e-30) if np.isfinite(bound))
        width = np.hypot(
            BANDWIDTH * exposure.std(-2, keepdims=True), 0.01 * min(scale, target.high - target.low or scale)
        )
        log_probability = sum(
            special.log_ndtr(distance / width) for distance in (centers - target.low, target.high - centers)
        )
        total += special.logsumexp(log_probability, -1, 1 / exposure.shape[-1])
    return np.nan_to_num(special.logsumexp(total, -1, 1 / exposures[0].shape[-2]), nan=-np.inf)


def choose_amounts(
    simulate_exposures: Callable[[np.ndarray], list[np.ndarray]],
    targets: list[Target],
    amounts: np.ndarray,
    preferred: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each series, the best of the sorted `amounts` and its score. Ties go to the nearest to `preferred`.

    Args:
        simulate_exposures: Maps a few amounts to the exposures by series, amount, draw and time. They are interpolated
            in between, which is exact for linear kinetics.
    """
    knots = amounts[0] + (amounts[-1] - amounts[0]) * np.linspace(0, 1, KNOT_COUNT) ** 2
    knots = amounts if len(amounts) <= KNOT_COUNT else knots
    simulated, results = simulate_exposures(knots), []
    for series, preferred_amount in enumerate(preferred):
        exposures, candidates = [part[series] for part in simulated], amounts
        if knots is not amounts:
            curves = [interpolate.PchipInterpolator(knots, np.nan_to_num(part, nan=1e30)) for part in exposures]
            coarse = np.unique((np.linspace(0, 1, COARSE_COUNT) ** 2 * (len(amounts) - 1)).astype(int))
            scores = score_exposures(targets, [curve(amounts[coarse]) for curve in curves])
            # Refine around the best amount, and around the tie that is nearest to the preferred one.
            positions = scores.argmax(), _select_amount(amounts[coarse], scores, preferred_amount)
            neighbors = [coarse[np.clip([index - 1, index + 1], 0, len(coarse) - 1)] for index in positions]
            candidates = amounts[np.unique(np.concatenate([np.arange(low, high + 1) for low, high in neighbors]))]
            exposures = [curve(candidates) for curve in curves]
        scores = score_exposures(targets, exposures)
        results.append((candidates[_select_amount(candidates, scores, preferred_amount)], scores.max()))
    chosen, best_scores = np.transpose(results)
    return chosen, best_scores


def _select_amount(amounts: np.ndarray, scores: np.ndarray, preferred: float) -> int:
    return int(np.where(scores >= scores.max() - SCORE_TOLERANCE, np.abs(amounts - preferred), np.inf).argmin())
