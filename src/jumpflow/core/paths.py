"""Continuous control paths through irregular, partly missing readings.

Each function takes one series: non-decreasing `times`, and `values` with NaN where missing. Repeats of the last time,
with NaN values, are padding. A channel is constant before its first reading and after its last.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

type Times = Float[Array, " time"]
type Values = Float[Array, "time channel"]


class Path(NamedTuple):
    """Cubic pieces. On piece i, as s runs from 0 to 1, dX/ds = slopes[i, 0] + slopes[i, 1] s + slopes[i, 2] s²."""

    start: Float[Array, " channel"]
    slopes: Float[Array, "piece power channel"]

    def value(self, piece: int, s: float) -> Float[Array, " channel"]:
        """Evaluate the path at the fraction `s` of the piece with index `piece`."""
        powers = jnp.arange(1, self.slopes.shape[1] + 1)[:, None]
        piece_start = self.start + (self.slopes[:piece] / powers).sum((0, 1))
        return piece_start + (self.slopes[piece] * s**powers / powers).sum(0)


def derivative(slopes: Float[Array, "power channel"], s: Array | float) -> Float[Array, " channel"]:
    """Evaluate dX/ds on one piece."""
    *lower_coefficients, result = slopes
    for coefficient in reversed(lower_coefficients):
        result = coefficient + s * result
    return result


def linear(times: Times, values: Values) -> Path:
    """Interpolate linearly. A piece depends on the next reading of each channel."""
    filled = _interpolate_missing(times, values)
    return Path(filled[0], jnp.diff(filled, axis=0)[:, None])


def rectilinear(times: Times, values: Values) -> Path:
    """Interpolate with two pieces per interval: channel 0, time, changes first, and then the other channels.

    Only this path is causal, so a channel is 0 until its first reading.
    """
    filled = carried(values, ~jnp.isnan(values))
    increments, is_time = jnp.diff(filled, axis=0), jnp.arange(values.shape[1]) == 0
    slopes = jnp.stack([increments * is_time, increments * ~is_time], 1)
    return Path(filled[0], slopes.reshape(-1, 1, values.shape[1]))


def hermite(times: Times, values: Values) -> Path:
    """Interpolate with Hermite cubics, whose slope at each time is the backward difference."""
    filled = _interpolate_missing(times, values)
    secants = _divide_or_zero(jnp.diff(filled, axis=0), jnp.diff(times)[:, None])
    return _build_cubic_path(times, filled, jnp.concatenate([secants[:1], secants]))


def natural(times: Times, values: Values) -> Path:
    """Interpolate with natural cubic splines. They are the smoothest, but every piece depends on every reading."""
    is_observed = ~jnp.isnan(values)
    previous_rows, next_rows = _find_adjacent_readings(is_observed)
    is_new_time = jnp.diff(times, prepend=-jnp.inf) > 0
    is_knot = (is_observed | (previous_rows < 0) | (next_rows == len(times))) & is_new_time[:, None]
    fit_splines = jax.vmap(_fit_natural_spline, (None, 1, 1), 1)
    return _build_cubic_path(times, *fit_splines(times, _interpolate_missing(times, values), is_knot))


PATHS: dict[str, Callable[[Times, Values], Path]] = {
    "natural": natural,
    "hermite": hermite,
    "linear": linear,
    "rectilinear": rectilinear,
}


def with_clock(times: Times, values: Values, counts: bool = True) -> Values:
    """Prepend time as channel 0 and, if `counts`, append each channel's cumulative count of readings."""
    count_channels = [jnp.cumsum(~jnp.isnan(values), 0).astype(values.dtype)] if counts else []
    return jnp.concatenate([times[:, None], values, *count_channels], 1)


def carried(values: Values, seen: Bool[Array, "time channel"]) -> Values:
    """Forward-fill each channel from the rows where `seen` is true. Before the first such row it is 0."""

    def fill_row(latest: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        value, is_observed = row
        latest = jnp.where(is_observed, value, latest)
        return latest, latest

    return jax.lax.scan(fill_row, jnp.zeros_like(values[0]), (values, seen))[1]


def _find_adjacent_readings(is_observed: Array) -> tuple[Array, Array]:
    """Return the row of the reading at or before each row (or -1), and of the one at or after it (or the length)."""
    rows = jnp.arange(len(is_observed))[:, None]
    previous_rows = jax.lax.cummax(jnp.where(is_observed, rows, -1))
    return previous_rows, jax.lax.cummin(jnp.where(is_observed, rows, len(is_observed)), reverse=True)


def _interpolate_missing(times: Times, values: Values) -> Values:
    left, right = _find_adjacent_readings(~jnp.isnan(values))
    endpoints = jnp.where(left < 0, right, left), jnp.where(right == len(times), left, right)
    left_value, right_value = (jnp.take_along_axis(jnp.nan_to_num(values), rows, 0, mode="clip") for rows in endpoints)
    left_time, right_time = (jnp.take(times, rows, mode="clip") for rows in endpoints)
    return left_value + (right_value - left_value) * _divide_or_zero(times[:, None] - left_time, right_time - left_time)


def _divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0)


def _build_cubic_path(times: Times, values: Values, slopes: Values) -> Path:
    """Return the cubic pieces that have `values` and `slopes` at `times`."""
    intervals, increments = jnp.diff(times)[:, None], jnp.diff(values, axis=0)
    left, right = slopes[:-1] * intervals, slopes[1:] * intervals
    coefficients = [left, 6 * increments - 4 * left - 2 * right, 3 * (left + right - 2 * increments)]
    return Path(values[0], jnp.stack(coefficients, 1))


def _fit_natural_spline(times: Times, values: Array, is_knot: Array) -> tuple[Array, Array]:
    """Return one channel's value and slope at every time. The knots are compacted to the front for the solve."""
    knot = jnp.cumsum(is_knot) - 1
    destinations = jnp.where(is_knot, knot, len(times))
    knot_times = jnp.full_like(times, times[-1]).at[destinations].set(times, mode="drop")
    knot_values = jnp.zeros_like(values).at[destinations].set(values, mode="drop")
    intervals = jnp.diff(knot_times, append=knot_times[-1])
    reciprocals = _divide_or_zero(1, intervals)
    increments = jnp.diff(knot_values, append=0) * (intervals > 0)
    subdiagonal, weighted_secants = jnp.roll(reciprocals, 1), 3 * increments * reciprocals**2
    diagonal = 2 * (reciprocals + subdiagonal)
    right_hand_side = (weighted_secants + jnp.roll(weighted_secants, 1))[:, None]
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    slopes = jax.lax.linalg.tridiagonal_solve(subdiagonal, diagonal, reciprocals, right_hand_side)[:, 0]
    s = (times - knot_times[knot]) * reciprocals[knot]
    left, right = (slopes * intervals)[knot], (jnp.roll(slopes, -1) * intervals)[knot]
    quadratic, cubic = 3 * increments[knot] - 2 * left - right, left + right - 2 * increments[knot]
    spline_values = knot_values[knot] + s * (left + s * (quadratic + s * cubic))
    return spline_values, slopes[knot] + s * (2 * quadratic + 3 * s * cubic) * reciprocals[knot]
