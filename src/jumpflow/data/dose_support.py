"""The support of the training doses: which interventions varied, and over what range."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.timeline import Timeline

RANGE_TOLERANCE = 0.02  # Relative, so that rounding does not put a training dose outside the range.
MAX_REGIMEN_WINDOW = 256  # In median intervals.
REGIMEN_FACTOR = 1.5  # A total or count of doses over this multiple of the training maximum is a new regimen.
MAX_ROWS = 200_000


@dataclass(frozen=True)
class DoseSupport:
    """By intervention, in a model's units.

    Attributes:
        low, high: The extremes of its impulses, of its summed rate, and of its total within `window` median intervals.
            The range of the rate includes 0 only if training did.
        varied: Whether its effect is identifiable: separable from time and from the other interventions.
        regimen_window: The duration of the longest series, up to `MAX_REGIMEN_WINDOW` median intervals.
        regimen_high: The maxima of its absolute total, and of its number of doses, within `regimen_window`. `None`
            disables the check.
    """

    window: float
    low: list[list[float]]
    high: list[list[float]]
    varied: list[bool]
    regimen_window: float = 0.0
    regimen_high: list[list[float]] | None = None

    @classmethod
    def from_timeline(cls, timeline: Timeline, window: float, has_concentration: bool, max_span: float = 0.0) -> Self:
        """A concentration is 0 without the drug, so it identifies the effect even of one dose common to all.

        Args:
            max_span: The duration of the longest series of any shard, in median intervals.
        """
        doses = CumulativeDoses(timeline)
        rows, is_dose = np.flatnonzero(timeline.entry), doses.is_dose
        sizes = _compute_dose_sizes(doses, rows, window)
        subject_count = len(np.unique(timeline.series[timeline.is_observed]))
        # One dose given to every subject before the first reading is confounded with the intercept.
        reading_count = timeline.is_observed.cumsum()
        is_before_readings = reading_count - reading_count[timeline.starts][timeline.series] == timeline.is_observed
        levels = np.where(is_dose, doses.impulse + 1j * doses.rate, np.nan)
        is_constant = np.array([len(np.unique(column[~np.isnan(column)])) == 1 for column in levels.T], bool)
        is_constant &= (
            (is_dose.sum(0) == subject_count) & ~is_dose[~is_before_readings].any(0) & (not has_concentration)
        )
        varied = is_dose.any(0) & ~is_constant & _find_separable_interventions(doses, is_dose)
        low, high = sizes.min(1, initial=0), sizes.max(1, initial=0)
        low[1], high[1] = _compute_rate_range(doses)
        regimen_window = float(min(max(max_span, window), MAX_REGIMEN_WINDOW))
        end_time = timeline.time[rows] + 1e-3 * timeline.median_interval  # Includes the row's own dose.
        regimen_high = _measure_regimen(doses, timeline.series[rows], end_time, regimen_window).max(1, initial=0)
        return cls(window, low.tolist(), high.tolist(), varied.tolist(), regimen_window, regimen_high.tolist())

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        """Return the union of the supports of several shards."""
        low, high, varied = zip(*((part.low, part.high, part.varied) for part in parts), strict=True)
        return replace(
            parts[0],
            low=np.min(low, 0).tolist(),
            high=np.max(high, 0).tolist(),
            varied=np.any(varied, 0).tolist(),
            regimen_high=np.array([part.regimen_high for part in parts]).max(0).tolist(),
        )

    def find_outside(self, timeline: Timeline, origin: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return, for each query, whether the doses from its `origin` row up to its `time` leave the support.

        Totals and counts also include the earlier doses within their windows.
        """
        doses, series = CumulativeDoses(timeline), timeline.series[origin]
        low, high = (
            bound + sign * (RANGE_TOLERANCE * np.abs(bound) + 1e-6)
            for sign, bound in ((-1, np.array(self.low)), (1, np.array(self.high)))
        )
        window_start = time - self.window * timeline.median_interval
        total = doses.get_total_before(series, time) - doses.get_total_before(series, window_start)
        is_impulse_outside, is_rate_outside, is_total_outside = (
            (sizes < low[index]) | (sizes > high[index])
            for index, sizes in enumerate((doses.impulse, doses.rate, total))
        )
        # A rate is 0 until its first record. That is a violation only if it is still 0 at the query.
        is_violation = is_impulse_outside | (is_rate_outside & ((doses.rate != 0) | doses.is_dose))
        violation_count, last_row = np.append(0, is_violation.any(1).cumsum()), timeline.find_rows_before(series, time)
        is_outside = (violation_count[last_row + 1] > violation_count[origin]) | is_total_outside.any(1)
        is_outside |= is_rate_outside[last_row].any(1) & (time > timeline.time[last_row])
        if self.regimen_high is not None:
            limit = REGIMEN_FACTOR * np.array(self.regimen_high)[:, None] + 1e-6
            is_outside |= (_measure_regimen(doses, series, time, self.regimen_window) > limit).any((0, 2))
        return is_outside


def _compute_rate_range(doses: CumulativeDoses) -> tuple[np.ndarray, np.ndarray]:
    """A rate of 0 does not count in a series' first median interval, or from its last reading on."""
    timeline = doses.timeline
    last_reading_time = timeline.time[timeline.last_observed_row[timeline.starts + timeline.lengths - 1]]
    end_time = np.minimum(np.append(timeline.time[1:], -np.inf), last_reading_time[timeline.series])
    first_interval_end = timeline.time[timeline.starts][timeline.series] + 1.001 * timeline.median_interval
    has_next_row = np.diff(timeline.series, append=-1) == 0
    is_interior = has_next_row & (end_time > np.maximum(timeline.time, first_interval_end))
    is_counted = (doses.rate != 0) | is_interior[:, None]
    low = doses.rate.min(0, initial=np.inf, where=is_counted)
    high = doses.rate.max(0, initial=-np.inf, where=is_counted)
    return np.where(low <= high, low, 0), np.where(low <= high, high, 0)


def _measure_regimen(doses: CumulativeDoses, series: np.ndarray, time: np.ndarray, window: float) -> np.ndarray:
    """Return the absolute total, and the number of impulses and infusions started, within `window` before each time."""
    timeline = doses.timeline
    start = time - (window + 0.01) * timeline.median_interval
    count = ((doses.impulse != 0) | (doses.is_dose & (np.roll(doses.rate, 1, 0) == 0))).cumsum(0)
    return np.stack(
        [
            np.abs(doses.get_total_before(series, time) - doses.get_total_before(series, start)),
            count[timeline.find_rows_before(series, time)] - count[timeline.find_rows_before(series, start)],
        ]
    )


def _compute_dose_sizes(doses: CumulativeDoses, rows: np.ndarray, window: float) -> np.ndarray:
    timeline = doses.timeline
    window_start = timeline.time[rows] - window * timeline.median_interval
    total = doses.total[rows] - doses.get_total_before(timeline.series[rows], window_start)
    return np.stack([doses.impulse[rows], doses.rate[rows], total])


def _find_separable_interventions(doses: CumulativeDoses, is_dose: np.ndarray) -> np.ndarray:
    """Return whether each intervention is more than a fixed linear combination of the others."""
    rows = np.flatnonzero(is_dose.any(1))
    rows = rows[:: len(rows) // MAX_ROWS + 1]
    design = np.vstack([doses.impulse[rows], doses.rate[rows]]).astype(float)
    design /= np.linalg.norm(design, axis=0) + 1e-30
    variance_inflation = np.linalg.inv(design.T @ design + 1e-9 * np.eye(design.shape[1])).diagonal()
    return (variance_inflation < 1e3) | ~design.any(0)
