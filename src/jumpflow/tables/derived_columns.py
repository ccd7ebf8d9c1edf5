"""Detecting the columns that are not covariates: those derived from the readings, the times or the row order."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from jumpflow.data.records import Notes
from jumpflow.tables import column_names
from jumpflow.tables.source import SourceTable

_SAMPLE_ROWS = 5000
_MAX_VARIABLES = 8
_MIN_EVIDENCE_NATS = 9  # An unrelated column passes one test with a probability of about 1 in 8,000.
_MIN_ROWS = 10  # For tests of a share of the rows.
_NOTE_PREFIX = "columns excluded from the covariates as "


def find_derived_columns(
    source: SourceTable, columns: list[str], responses: Sequence[pl.Series], is_reading: pl.Series | None
) -> dict[str, str]:
    """Return the reason for exclusion of each of `columns` that has one. Only the first rows are examined.

    Args:
        responses: The readings, by row of `source`. Empty for a static table.
        is_reading: Which rows are readings. By default, those with a response.
    """
    if not columns:
        return {}
    sample = source.take_first_rows(_SAMPLE_ROWS)
    cells = {column: _encode_cells(sample, column) for column in columns if not column_names.is_design_factor(column)}
    indicators = {column for column in cells if _is_indicator(*cells[column])}
    reasons = column_names.classify_headers(list(cells), indicators)
    context = _RowContext.from_source(sample, responses, is_reading) if responses else None
    for column, (values, is_text) in cells.items():
        if column in reasons:
            continue
        is_row_number = (
            not is_text and len(values) >= _MIN_ROWS and values[0] in (0, 1) and (np.diff(values) == 1).all()
        )
        if is_row_number or (column_names.is_identifier_header(column) and _is_mostly_distinct(values)):
            reasons[column] = column_names.ROW_NUMBER
        elif context and (reason := context.classify_column(values[context.row_order], is_text)):
            reasons[column] = reason
    return {column: reasons[column] for column in columns if column in reasons}


def count_exclusions(reasons: dict[str, str]) -> Notes:
    """Return one note for each reason, which lists its columns."""
    notes = Counter[str]()
    for reason in dict.fromkeys(reasons.values()):
        columns = [repr(column) for column in reasons if reasons[column] == reason]
        notes[f"{_NOTE_PREFIX}{reason} ({', '.join(columns)})"] = len(columns)
    return notes


def find_exclusion_reason(notes: Notes, column: str) -> str | None:
    """Return the reason that a note of `count_exclusions` gives for `column`."""
    matches = (note for note in notes if note.startswith(_NOTE_PREFIX) and repr(column) in note)
    return next((note.removeprefix(_NOTE_PREFIX).partition(" (")[0] for note in matches), None)


@dataclass(frozen=True)
class _Response:
    """The readings of one variable, with their `rows` in a `_RowContext`."""

    rows: np.ndarray
    values: np.ndarray
    series: np.ndarray
    times: np.ndarray


@dataclass(frozen=True)
class _RowContext:
    """The rows of an event table, grouped by series.

    Attributes:
        row_order: The index in the table of each row.
        times: As numbers, or else the row's index within its series.
        is_continued: For each row but the first, whether the previous row is of the same series.
    """

    row_order: np.ndarray
    series: np.ndarray
    times: np.ndarray
    is_reading: np.ndarray
    is_continued: np.ndarray
    responses: list[_Response]

    @classmethod
    def from_source(cls, source: SourceTable, responses: Sequence[pl.Series], is_reading: pl.Series | None) -> Self:
        row_count = len(source.frame)

        def encode_role(role: str) -> np.ndarray:
            column = source.find_column(role)
            return _encode_levels(source.get_text(column)) if column else np.zeros(row_count)

        order = np.argsort(series := encode_role("id"), kind="stable")
        series, variables = series[order], encode_role("dvid" if source.find_column("dvid") else "cmt")[order]
        times, is_text = _encode_cells(source, source.require_column("time"))
        times = np.arange(row_count) - np.searchsorted(series, series) if is_text else times[order]
        values = [_convert_to_numbers(response.head(row_count))[order] for response in responses]
        mask = np.isfinite(values).any(0)
        if is_reading is not None:
            mask &= is_reading.head(row_count).fill_null(False).to_numpy()[order]
        groups = [mask & (variables == level) for level in np.unique(variables[mask])[:_MAX_VARIABLES]]
        parts = []
        for response in values:
            for group in [mask, *(groups if len(groups) > 1 else [])]:
                rows = np.flatnonzero(group & np.isfinite(response))
                parts.append(_Response(rows, response[rows], series[rows], times[rows]))
        return cls(order, series, times, mask, np.diff(series) == 0, parts)

    def classify_column(self, values: np.ndarray, is_text: bool) -> str | None:
        """Return the reason to exclude a column of numbers or of level codes, or `None` if it is a covariate."""
        is_present = ~np.isnan(values)
        present, series = values[is_present], self.series[is_present]
        is_change = np.diff(present)[np.diff(series) == 0] != 0
        if not is_change.any() and (is_present.all() or not is_text):
            if is_text:
                return column_names.ROW_NUMBER if _MIN_ROWS <= len(set(present)) == len(set(series)) else None
            return column_names.RESPONSE_COPY if any(_is_summary(values, each) for each in self.responses) else None
        if any(_is_function_of_response(values[each.rows], is_text, each) for each in self.responses):
            return column_names.RESPONSE_COPY
        if self._marks_readings(values):
            return column_names.FLAG
        if is_text:
            is_varying = 2 * is_change.sum() > len(is_change)
            is_unique = is_varying and len(set(present)) > max(_MIN_ROWS, 0.5 * len(present))
            return column_names.ROW_NUMBER if is_unique else None
        if self._is_time_copy(values):
            return column_names.TIME_COPY
        if self._is_counter(values):
            return column_names.ROW_NUMBER
        is_filler = not np.nan_to_num(values[~self.is_reading]).any()
        is_output = any(_is_model_output(values[each.rows], is_filler, each) for each in self.responses)
        return column_names.MODEL_OUTPUT if is_output else None

    def _marks_readings(self, values: np.ndarray) -> bool:
        """Return whether all readings have one value, and all other rows another."""
        first, second = (np.unique(values[mask]) for mask in (self.is_reading, ~self.is_reading))
        return len(values) >= _MIN_ROWS and len(first) == len(second) == 1 and abs(first[0] - second[0]) > 0

    def _is_time_copy(self, values: np.ndarray) -> bool:
        """Return whether `values` advance with time, from a dose or a common origin. An age has its own origin."""
        steps, intervals = np.diff(values), np.diff(self.times)
        is_step = self.is_continued & ~np.isnan(steps) & (intervals > 0)
        slopes = (steps[is_step] / intervals[is_step])[self.is_reading[1:][is_step]]
        if len(slopes) < 3 or not (rising := slopes[slopes > 0]).size:
            return False
        slope = np.quantile(rising, 0.5, method="lower")
        if (np.abs(slopes - slope) <= 0.02 * slope).sum() < max(3, 0.6 * len(slopes)):
            return False
        origins = (values - slope * self.times)[~np.isnan(values)]
        has_common_origin = np.ptp(origins) < 0.05 * np.ptp(slope * self.times) and (
            self.series[0] != self.series[-1] or np.abs(origins).max() <= 1
        )
        starts_at_zero = np.nanmin(np.abs(values)) <= slope * np.median(intervals[is_step])
        return bool(has_common_origin or (starts_at_zero and ((steps[is_step] < 0).any() or np.nanmin(values) == 0)))

    def _is_counter(self, values: np.ndarray) -> bool:
        """Return whether `values` number the rows or the readings, through the table or from 0 or 1 in each series."""
        for mask in (~np.isnan(values), ~np.isnan(values) & self.is_reading):
            steps, is_continued = np.diff(numbers := values[mask]), np.diff(self.series[mask]) == 0
            if is_continued.sum() < 4 or (steps[is_continued] < 1).any() or (steps[is_continued] == 1).mean() < 0.7:
                continue
            if np.median(numbers[np.r_[True, ~is_continued]]) <= 1 or len(set(numbers)) == len(numbers) >= _MIN_ROWS:
                return True
        return False


def _convert_to_numbers(cells: pl.Series) -> np.ndarray:
    """Return `cells` as finite numbers or NaN. A decimal comma is accepted, and a censoring sign is dropped."""
    numbers = cells.cast(pl.Float64, strict=False)
    if cells.dtype == pl.String and numbers.null_count() > cells.null_count():
        numbers = cells.str.strip_chars("<>= ").str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return np.where(np.abs(values := numbers.to_numpy()) < 1e30, values, np.nan)


def _encode_levels(cells: pl.Series) -> np.ndarray:
    return cells.rank("dense").cast(pl.Float64).to_numpy()


def _encode_cells(source: SourceTable, column: str) -> tuple[np.ndarray, bool]:
    """Return `column` as numbers or as the codes of its levels, with NaN where missing, and whether it is text."""
    cells = source.frame[column]
    if cells.dtype.is_numeric() or (cells.dtype == pl.String and not source.layout.missing):
        values = _convert_to_numbers(cells)
        if not np.isnan(values).any():
            return values, False
    values = _convert_to_numbers(cells := source.get_nullable_text(column))
    is_text = 2 * np.isfinite(values).sum() < cells.count()
    return _encode_levels(cells) if is_text else values, bool(is_text)


def _is_indicator(values: np.ndarray, is_text: bool) -> bool:
    present = values[~np.isnan(values)]
    return is_text or (not (present % 1).any() and len(np.unique(present)) <= 5)


def _is_mostly_distinct(values: np.ndarray) -> bool:
    present = values[~np.isnan(values)]
    return len(np.unique(present)) >= max(_MIN_ROWS, 0.9 * len(present))


def _is_summary(values: np.ndarray, response: _Response) -> bool:
    """Return whether `values`, constant within a series, are its highest, lowest, mean or last reading."""
    starts = np.flatnonzero(np.diff(response.series, prepend=-1))
    if len(starts) < 3:
        return False
    readings, counts = response.values, np.diff(starts, append=len(response.rows))
    constants = values[response.rows[starts]]
    summaries = np.array(
        [
            np.maximum.reduceat(readings, starts),
            np.minimum.reduceat(readings, starts),
            np.add.reduceat(readings, starts) / counts,
            readings[starts + counts - 1],
        ]
    )
    is_equal = np.abs(summaries - constants) <= 2e-3 * np.abs(constants)
    is_summary = (is_equal.mean(1) >= 0.9).any() and len(set(constants)) >= 3
    # The first reading is a baseline, which is known from the start.
    return bool(is_summary and not np.allclose(constants, readings[starts], rtol=2e-3))


def _is_function_of_response(values: np.ndarray, is_text: bool, response: _Response) -> bool:
    """Return whether `values` are a monotonic function of the same, the previous or the next reading."""
    if is_text:  # An empty cell is a level of a flag. Levels are ranked by their mean reading.
        codes = np.nan_to_num(values).astype(int)
        values = (np.bincount(codes, response.values) / np.bincount(codes).clip(1))[codes]
    for rows, readings in _list_shifted_readings(response):
        is_present = ~np.isnan(values[rows])
        rows, readings = rows[is_present], readings[is_present]
        cells, times, is_continued = values[rows], response.times[rows], np.diff(response.series[rows]) == 0
        if not (np.diff(cells)[is_continued] != 0).any():
            continue
        if not is_text and _is_exact_transform(cells, readings) and not _is_linear(cells, times):
            return True
        level_evidence = math.lgamma(len(np.unique(cells)) + 1) if is_text else 0
        is_monotonic = _compute_order_evidence(cells, readings) > _MIN_EVIDENCE_NATS + level_evidence
        if is_monotonic and not _compute_order_evidence(cells, times):
            return True
        if not is_text and _has_concordant_changes(np.diff(cells)[is_continued], np.diff(readings)[is_continued]):
            return True
        if not is_text and _is_series_transform(cells, readings, times, is_continued):
            return True
    return False


def _list_shifted_readings(response: _Response) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices into `response`, each with its own reading, then with the previous and with the next one."""
    yield np.arange(len(response.values)), response.values
    if len(earlier := np.flatnonzero(np.diff(response.series) == 0)) >= _MIN_ROWS:
        yield earlier + 1, response.values[earlier]
        yield earlier, response.values[earlier + 1]


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / norm) if (norm := math.sqrt((first @ first) * (second @ second))) else 0.0


def _is_linear(first: np.ndarray, second: np.ndarray) -> bool:
    return abs(_compute_correlation(first, second)) > 1 - 1e-4


def _is_exact_transform(cells: np.ndarray, readings: np.ndarray) -> bool:
    """Return whether `cells` equal the readings, or are linear in them or their logarithm. This needs few rows."""
    if len(np.unique(cells)) < 4:
        return np.array_equal(cells, readings)
    is_positive = readings > 0
    return _is_linear(cells, readings) or (
        len(np.unique(cells[is_positive])) >= 4 and _is_linear(cells[is_positive], np.log(readings[is_positive]))
    )


def _is_series_transform(cells: np.ndarray, readings: np.ndarray, times: np.ndarray, is_continued: np.ndarray) -> bool:
    """Return whether `cells` are an exact transform of the readings within each of the first series, as DV/dose is."""
    starts = np.flatnonzero(np.r_[True, ~is_continued, True])
    parts = [slice(start, end) for start, end in pairwise(starts[:9]) if end - start >= 3]
    return sum(part.stop - part.start - 2 for part in parts) >= 3 and all(
        any(_is_linear(cells[part], each) for each in (readings[part], np.log(readings[part].clip(1e-30))))
        and not _is_linear(cells[part], times[part])
        for part in parts
    )


def _compute_order_evidence(cells: np.ndarray, readings: np.ndarray) -> float:
    """Return minus the log probability that chance orders `cells` as `readings`, or 0 if the orders differ.

    Tied readings count once, and must have nearly equal cells, as rounding leaves them.
    """
    if abs(correlation := _compute_correlation(cells, readings)) < 0.05:
        return 0.0
    cells = cells * np.sign(correlation)
    order = np.lexsort((cells, readings))
    if (np.diff(cells[order]) < 0).any():
        return 0.0
    counts = np.unique(cells[order][np.diff(readings[order], prepend=-np.inf) > 0], return_counts=True)[1]
    return math.lgamma(counts.sum() + 1) - sum(math.lgamma(count + 1) for count in counts[counts > 1])


def _has_concordant_changes(cell_steps: np.ndarray, reading_steps: np.ndarray) -> bool:
    """Return whether a column rises and falls with the readings. A common trend in one direction is no evidence."""
    is_change = (cell_steps != 0) & (reading_steps != 0)
    rise_count, change_count = int((reading_steps[is_change] > 0).sum()), int(is_change.sum())
    if change_count < max(_MIN_ROWS, 0.7 * np.count_nonzero(reading_steps)):
        return False
    minority_count = min(rise_count, change_count - rise_count)
    agreement_count = int((cell_steps * reading_steps > 0).sum())
    error_count = min(agreement_count, change_count - agreement_count)
    return minority_count >= 4 and error_count <= 0.05 * minority_count


def _is_model_output(values: np.ndarray, is_filler: bool, response: _Response) -> bool:
    """Return whether `values` change with each reading, and predict it or scatter around 0 as residuals do.

    Args:
        is_filler: Whether the column is empty or 0 on the rows that are not readings.
    """
    is_present = ~np.isnan(values)
    cells, readings = values[is_present], response.values[is_present]
    is_continued = np.diff(response.series[is_present]) == 0
    if is_continued.sum() < _MIN_ROWS or (np.diff(cells)[is_continued] != 0).mean() < 0.9:
        return False
    # A prediction has the scale of the readings, or of their logarithm, and explains most of their variance.
    for target in (readings, np.log(readings.clip(1e-30))):
        if np.mean((cells - target) ** 2) < 0.4 * target.var():
            return True
    is_centered = abs(cells.mean()) < 0.5 * cells.std() and 0.25 < (cells < 0).mean() < 0.75
    is_rough = _compute_correlation(cells[1:][is_continued], cells[:-1][is_continued]) < 0.6
    correlation = _compute_correlation(np.diff(cells)[is_continued], np.diff(readings)[is_continued])
    return bool(is_centered and is_rough and (is_filler or abs(correlation) * math.sqrt(is_continued.sum()) > 4))
