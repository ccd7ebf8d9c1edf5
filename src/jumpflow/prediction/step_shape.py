"""The time constants, damping and dead time that summarise a step response."""

__lazy_modules__ = ["scipy"]

import numpy as np
from scipy import optimize

# In median intervals.
MIN_SECOND_TIME_CONSTANT = 0.5  # Readings cannot distinguish a shorter lag from dead time.
MIN_DEAD_TIME = 1e-3  # A shorter one is at the search's bound of 0.


def describe_step_shape(curves: list[tuple[np.ndarray, np.ndarray]], median_interval: float) -> dict[str, np.ndarray]:
    """Return each curve's parameters by name, in the form that suits the median curve: oscillating, two lags or one.

    Args:
        curves: Pairs of times, in median intervals, and the step response at them.
        median_interval: In the user's unit of time, which is that of the result.
    """
    natural_time, damping, dead_time = np.transpose([_fit_second_order(*curve) for curve in curves])
    # The lags sum to 2 z T. An underdamped curve among overdamped ones gets two equal lags.
    slow_lag = natural_time * (damping + np.sqrt(np.maximum(damping**2 - 1, 0)))
    fast_lag = 2 * damping * natural_time - slow_lag
    if np.median(damping) < 1:
        shape = {"time_constant": natural_time * median_interval, "damping": damping}
    elif np.median(fast_lag) >= MIN_SECOND_TIME_CONSTANT:
        shape = {"time_constant": slow_lag * median_interval, "second_time_constant": fast_lag * median_interval}
    else:
        first_order = np.transpose([_fit_first_order(*curve) for curve in curves])
        shape, dead_time = {"time_constant": first_order[0] * median_interval}, first_order[1]
    return shape | {"dead_time": np.where(dead_time < MIN_DEAD_TIME, 0, dead_time) * median_interval}


def _sample_curve(times: np.ndarray, response: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the time to half the final value, times up to ten of those and relative to it, and the relative values."""
    shape = response / (response[-1] or 1)
    half_time = times[np.argmax(shape > 0.5)]
    sample = np.unique(np.minimum(np.searchsorted(times, np.linspace(0, 10 * half_time, 300)), len(times) - 1))
    return half_time, times[sample] / half_time, shape[sample]


def _fit_first_order(times: np.ndarray, response: np.ndarray) -> tuple[float, float]:
    """Return T and L of the nearest exp(-L s) / (T s + 1)."""
    half_time, relative_times, shape = _sample_curve(times, response)

    def compute_errors(parameters: np.ndarray) -> np.ndarray:
        return -np.expm1(-np.maximum(relative_times - parameters[1], 0) / np.exp(parameters[0])) - shape

    log_time, dead_time = optimize.least_squares(compute_errors, [0, 0.1], bounds=([-6, 0], [3, 1])).x
    return half_time * np.exp(log_time), half_time * dead_time


def _fit_second_order(times: np.ndarray, response: np.ndarray) -> tuple[float, float, float]:
    """Return T, z and L of the nearest exp(-L s) / (T² s² + 2 z T s + 1)."""
    half_time, relative_times, shape = _sample_curve(times, response)

    def compute_errors(parameters: np.ndarray) -> np.ndarray:
        phase = np.maximum(relative_times - parameters[2], 0) / np.exp(parameters[0])
        damping = np.exp(parameters[1])
        root = np.sqrt(damping**2 - 1 + 1e-12j)
        slow_mode = (root + damping) * np.exp((root - damping) * phase)
        fast_mode = (root - damping) * np.exp(-(root + damping) * phase)
        return 1 - ((slow_mode + fast_mode) / root / 2).real - shape

    fits = (
        optimize.least_squares(compute_errors, start, bounds=([-6, -5, 0], [3, 4, 1]))
        for start in ([-0.5, -0.5, 0.1], [-1.5, 0.7, 0.4])
    )
    log_time, log_damping, dead_time = min(fits, key=lambda fit: fit.cost).x
    return half_time * np.exp(log_time), np.exp(log_damping), half_time * dead_time
