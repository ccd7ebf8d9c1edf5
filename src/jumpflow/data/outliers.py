"""Detection of single bad readings, such as sentinel codes and sensor faults.

A reading is an outlier if it is far outside the training range, and agrees neither with the last accepted reading nor
with the previous one. The decision uses no later record, so a change of level loses only its first reading.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import polars as pl

from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.ragged_arrays import find_group_starts
from jumpflow.data.records import READINGS, Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.data.timeline_builder import build_timeline

OUTLIER_NOTE = "outliers set aside"
MAX_DOSE_LOOKBACK = 1024  # In median intervals. Earlier doses do not affect a decision.
# Distances beyond the training range, as multiples of its width.
MIN_MARGIN, SKEW_MARGIN, GROSS_MARGIN = 0.25, 3.0, 10.0
SMALL_SAMPLE_COUNT = 20  # With this many training readings, margins and steps are doubled.
MAX_STEP_FACTOR = 1.5  # Of the largest change between consecutive training readings.
MAX_GROWTH_FACTOR = 4.0  # Of the distance from the mean, between consecutive readings outside the training range.
TAIL_FRACTION = 0.02  # Of the distinct training values on each side, which may be outliers.

type DoseRatios = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps readings' series, times and previous times to their recent doses, as multiples (at least 1) of training's."""


@dataclass(frozen=True)
class ReadingBounds:
    """One variable's training readings, in the user's units.

    Attributes:
        mean_step, max_step: Of the absolute changes between consecutive readings.
    """

    low: float
    high: float
    mean: float
    mean_step: float
    max_step: float
    count: float
    is_integer: bool

    @classmethod
    def from_moments(cls, row: dict[str, Any]) -> Self:
        steps = row["change_mean"] or 0.0, row["change_max"] or 0.0
        return cls(
            row["value_min"], row["value_max"], row["value_mean"], *steps, row["value_n"], not row["fraction_max"]
        )

    def merge_with(self, other: Self) -> Self:
        """Return bounds that admit the readings of both, which may overlap."""
        larger = max(self, other, key=lambda bounds: bounds.count)
        return replace(
            larger,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            max_step=max(self.max_step, other.max_step),
            is_integer=self.is_integer and other.is_integer,
        )

    @property
    def width(self) -> float:
        """The width of the range, enlarged for a small sample. A constant variable's is its magnitude."""
        return (self.high - self.low or abs(self.high) or 1.0) * (1 + SMALL_SAMPLE_COUNT / self.count)

    def find_outside(self, values: Any, dose_ratio: Any = 1.0, margin: float | None = None) -> Any:
        """Return whether `values` are over `margin` widths outside the range.

        The default margin is larger on the side of a long tail. `dose_ratio` scales each limit's distance from the
        opposite extreme or from 0, either of which may be the level without doses.
        """
        skew = (self.high + self.low - 2 * self.mean) / (self.high - self.low or 1.0)
        below, above = (self.width * (margin or _compute_margin(sign * skew)) for sign in (-1, 1))
        bottom, top = min(self.low, 0), max(self.high, 0)
        lower_limit = top + dose_ratio * (self.low - below - top)
        upper_limit = bottom + dose_ratio * (self.high + above - bottom)
        return (values < lower_limit) | (values > upper_limit)

    def find_negative_codes(self, values: Any) -> Any:
        """Return whether `values` are negative integers, although no training reading was negative."""
        return (values < 0) & (values % 1 == 0) & (self.low >= 0)

    def is_outlier(
        self, value: float, accepted: float, previous: float, interval_count: float, dose_ratio: float
    ) -> bool:
        """Judge `value`, given the last `accepted` reading and the `previous` one, which are NaN if absent.

        Args:
            interval_count: The time since `previous`, in median intervals.
        """
        if self.find_negative_codes(value) and not accepted < 0:
            is_descending = previous < 0 and previous != value
            is_adjacent = self.is_integer and accepted - value <= max(self.mean_step, 2)
            if not (is_descending or is_adjacent):
                return True
        is_gross = self.find_outside(value, dose_ratio, GROSS_MARGIN)
        if not (is_gross if np.isnan(accepted) else self.find_outside(value, dose_ratio)):
            return False
        max_step = dose_ratio * max(
            MAX_STEP_FACTOR * self.max_step * (1 + SMALL_SAMPLE_COUNT / self.count),
            min(self.mean_step * interval_count, GROSS_MARGIN * self.width),
            MIN_MARGIN * self.width,
        )
        is_repeated_code = is_gross and previous == value
        references = [accepted] if is_repeated_code else [accepted, previous]
        return not any(self._is_consistent(value, reference, max_step) for reference in references)

    def _is_consistent(self, value: float, reference: float, max_step: float) -> bool:
        if abs(value - reference) <= max_step:
            return True
        is_outside = reference < self.low or reference > self.high
        return (
            is_outside and 1 / MAX_GROWTH_FACTOR <= (value - self.mean) / (reference - self.mean) <= MAX_GROWTH_FACTOR
        )


def compute_reading_bounds(statistics: DatasetStatistics) -> dict[str, ReadingBounds]:
    return {row["variable"]: ReadingBounds.from_moments(row) for row in statistics.variables.iter_rows(named=True)}


def remove_outliers(
    records: Records,
    bounds: dict[str, ReadingBounds],
    median_interval: float,
    compute_dose_ratios: DoseRatios,
    start_time: float = -np.inf,
) -> Records:
    """Return `records` with outliers moved from `readings` to `outliers`, and counted in `notes`.

    Args:
        start_time: Readings before it, and censored ones, are accepted without a test.
    """
    found = [READINGS.to_frame()]
    for (name,), readings in records.readings.filter(censored=0).partition_by("variable", as_dict=True).items():
        if name in bounds and _find_candidates(readings["value"].to_numpy(), bounds[name]).any():
            earlier = records.outliers.filter(variable=name)
            rows = pl.concat([readings.with_columns(is_outlier=False), earlier.with_columns(is_outlier=True)])
            rows = records.add_series_index(rows).sort("series", "time", "order")
            is_outlier = _classify_readings(rows, bounds[name], median_interval, compute_dose_ratios, start_time)
            found.append(rows.filter(is_outlier, ~pl.col("is_outlier")).select(READINGS.names()))
    if (outliers := pl.concat(found)).is_empty():
        return records
    return replace(
        records,
        readings=exclude_readings(records.readings, outliers),
        outliers=pl.concat([records.outliers, outliers]),
        extra_ids=[records.ids],
        notes=records.notes + Counter({OUTLIER_NOTE: len(outliers)}),
    )


def remove_training_outliers(records: Records) -> Records:
    """Apply `remove_outliers` with bounds estimated from `records`, without their isolated extreme values.

    A second pass uses the bounds of the readings that the first accepted, so it keeps the start of a sustained level.
    Doses are compared with the median subject's.
    """
    is_inlier = np.ones(len(records.readings), bool)
    for rows in records.readings.select("variable", "value").with_row_index().partition_by("variable"):
        values = rows["value"].to_numpy()
        low, high = _estimate_inlier_range(np.unique(values))
        is_inlier[rows["index"].to_numpy()] = (values >= low) & (values <= high)
    if is_inlier.all():
        return records
    statistics = DatasetStatistics.from_records(replace(records, readings=records.readings.filter(is_inlier)))
    scaler = DataScaler.from_statistics(statistics)
    ratios = build_dose_ratios(records, scaler, MAX_DOSE_LOOKBACK, None)
    screened = remove_outliers(records, compute_reading_bounds(statistics), scaler.median_interval, ratios)
    if screened is records:
        return records
    bounds = compute_reading_bounds(DatasetStatistics.from_records(screened))
    return remove_outliers(records, bounds, scaler.median_interval, ratios)


def build_dose_ratios(records: Records, scaler: DataScaler, window: float, totals: list[float] | None) -> DoseRatios:
    """Compare the amounts given within `window` median intervals, or since the previous reading, with `totals`.

    Args:
        totals: By intervention, in a model's units. By default, the medians over the readings that follow a dose.
    """

    @cache
    def get_doses() -> CumulativeDoses:
        return CumulativeDoses(build_timeline(records, scaler, "float64"))

    def sum_doses(series: np.ndarray, time: np.ndarray, previous_time: Any) -> np.ndarray:
        doses, interval = get_doses(), scaler.median_interval
        start = np.clip(previous_time, time - MAX_DOSE_LOOKBACK * interval, time - window * interval)
        return np.abs(doses.total[doses.timeline.find_rows_until(series, time)] - doses.get_total_before(series, start))

    @cache
    def get_reference_totals() -> np.ndarray:
        if totals is not None:
            return np.array(totals)
        timeline = get_doses().timeline
        amounts = sum_doses(timeline.series[timeline.is_observed], timeline.time[timeline.is_observed], np.inf)
        return np.array([np.median(column[column > 1e-9]) if (column > 1e-9).any() else 0 for column in amounts.T])

    def compute_dose_ratios(series: np.ndarray, time: np.ndarray, previous_time: np.ndarray) -> np.ndarray:
        reference = get_reference_totals()
        return (sum_doses(series, time, previous_time) / np.where(reference > 0, reference, np.inf)).max(1, initial=1)

    return compute_dose_ratios


def exclude_readings(readings: pl.DataFrame, excluded: pl.DataFrame) -> pl.DataFrame:
    """Return the `readings` whose id, time, order and variable are not in `excluded`."""
    return readings.join(excluded, ["id", "time", "order", "variable"], "anti", maintain_order="left")


def _compute_margin(skew: Any) -> Any:
    return MIN_MARGIN + SKEW_MARGIN * np.clip(skew, 0, 1)


def _find_candidates(values: np.ndarray, bounds: ReadingBounds) -> np.ndarray:
    return bounds.find_outside(values) | bounds.find_negative_codes(values)


def _classify_readings(
    rows: pl.DataFrame, bounds: ReadingBounds, median_interval: float, compute_ratios: DoseRatios, start_time: float
) -> np.ndarray:
    """Return whether each of one variable's `rows`, sorted by series and time, is an outlier."""
    series, time, value, is_outlier = (rows[name].to_numpy() for name in ("series", "time", "value", "is_outlier"))
    is_outlier = is_outlier.copy()
    is_first = find_group_starts(series)
    previous_time = np.where(is_first, -np.inf, np.roll(time, 1))
    previous = np.where(is_first, np.nan, np.roll(value, 1))
    candidates = np.flatnonzero(is_outlier | (_find_candidates(value, bounds) & (time >= start_time)))
    ratios = compute_ratios(series[candidates], time[candidates], previous_time[candidates])
    accepted = np.nan
    for row, ratio in zip(candidates.tolist(), ratios.tolist(), strict=True):
        if is_first[row] or not is_outlier[row - 1]:
            accepted = previous[row]
        interval_count = 0 if is_first[row] else (time[row] - previous_time[row]) / median_interval
        is_outlier[row] |= bounds.is_outlier(value[row], accepted, previous[row], interval_count, ratio)
    return is_outlier


def _estimate_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the extremes of the sorted, distinct `values` before the first wide gap in each tail."""
    codes, others = values[values < 0], values[values >= 0]
    has_only_codes = 0 < len(codes) <= 2 and len(others) >= 5 and not (codes % 1).any()
    if has_only_codes and others[0] - codes[-1] > 3 * np.median(np.diff(others[:10])):
        values = others
    if len(values) < 5:
        return values[0], values[-1]
    tail_size = max(int(TAIL_FRACTION * len(values)), min(len(values) // 5, 3))
    return -_find_upper_extreme(-values[::-1], tail_size), _find_upper_extreme(values, tail_size)


def _find_upper_extreme(values: np.ndarray, tail_size: int) -> float:
    low, median, tail = values[tail_size], np.median(values), values[-tail_size - 1 :]
    width = tail[:-1] - low
    margin = _compute_margin((tail[:-1] + low - 2 * median) / width) * (1 + SMALL_SAMPLE_COUNT / len(values))
    return tail[np.append(np.diff(tail) > margin * width, True).argmax()]
