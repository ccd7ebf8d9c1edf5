"""Parsing columns of times and durations as numbers in the unit of a `TimeAxis`."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from jumpflow.data.records import Notes
from jumpflow.data.time_axis import CLOCK_TIME_PATTERN, SECONDS_PER_DAY, TimeAxis
from jumpflow.errors import cite_parameter
from jumpflow.tables.clock_changes import (
    check_midnight,
    check_unzoned_clock_change,
    hash_series_keys,
    localize_datetimes,
)
from jumpflow.tables.date_parser import TYPE_SAMPLE_ROWS, add_clocks, parse_clocks, parse_datetimes
from jumpflow.tables.mistyped_years import check_years
from jumpflow.tables.number_parser import check_magnitudes, parse_numbers, try_parse_numbers
from jumpflow.tables.numeric_dates import convert_numeric_dates, expects_dates
from jumpflow.tables.source import SourceTable

_TIME_OF_DAY_PATTERN = r"(?i)^T?\d{1,2}(?:[:h]\d\d|\.\d\d\.\d\d(?:$|\s)|\s*[ap]\.?m)"
_TIMEDELTA_PATTERN = r"(?i)^(?:-?\d+ days?\b|[+-]?P[T\d]|-\d+:\d\d)"
_SPREADSHEET_CLOCK_YEARS = (1899, 1900)  # A cell that has only a time of day is read as a time on the epoch's day.


class ParsedTimes(NamedTuple):
    """A column of times.

    Attributes:
        values: Numbers or datetimes, whichever the column has.
        numbers: `values` counted in the time unit.
        axis: The parser's axis, with the kind of time and the date order that this column determines.
    """

    values: pl.Series
    numbers: pl.Series
    axis: TimeAxis
    notes: Notes


class _ParsedValues(NamedTuple):
    values: pl.Series
    axis: TimeAxis
    notes: Notes


@dataclass(frozen=True)
class TimeParser:
    """Parses columns consistently with `axis`, which earlier tables or a fitted model have determined."""

    axis: TimeAxis

    def parse_times(self, source: SourceTable, column: str) -> ParsedTimes:
        """Parse `column`, or raise `TableError` if a time is missing or is not of the axis' kind.

        If another column has the role `date`, then `column` has the times of day on those dates.
        """
        if source.frame.is_empty():
            return ParsedTimes(pl.Series(dtype=pl.Float64), pl.Series(dtype=pl.Float64), self.axis, Counter())
        date_column = _find_date_column(source, column)
        parsed = self._parse_split_values(source, date_column, column) if date_column else None
        values, axis, notes = parsed or self._parse_values(source, column)
        if date_column and not parsed:
            notes += Counter({f"cells of {date_column!r} ignored, as {column!r} has complete times": len(values)})
        _check_present(source, column, values)
        if values.dtype.is_temporal():
            values = self._localize_datetimes(source, column, values)
            notes += check_years(source, date_column if parsed and date_column else column, values)
        axis = replace(axis, kind=self._resolve_kind(source, column, values.dtype))
        return ParsedTimes(values, axis.to_numbers(values), axis, notes)

    def parse_durations(self, source: SourceTable, column: str) -> tuple[pl.Series, Notes]:
        """Return `column` counted in the time unit, null where missing."""
        if (timedeltas := _try_timedeltas(source.frame[column])) is not None:
            return self._convert_timedeltas(timedeltas), Counter()
        if not self.axis.unit_name:
            return parse_numbers(source, column)
        cells = source.frame[column]
        if cells.dtype == pl.String and len(cells) > 1000 and (is_first := cells.is_first_distinct()).sum() < 100:
            values, notes = self.parse_durations(source.filter_rows(is_first), column)  # Each text is parsed once.
            return cells.replace_strict(cells.filter(is_first), values, return_dtype=pl.Float64), notes
        values, is_text = try_parse_numbers(source, column)
        if not self.axis.time_unit:
            remedy = f"Write it like 90min, or set {cite_parameter('time_unit')}."
            source.raise_for_invalid_rows(values != 0, column, "{cell} has no unit. " + remedy)
        if is_text.any():
            values = values.fill_null(self._parse_span_texts(source.get_nullable_text(column)))
            message = "{cell} is not a span of time. Write it like 90min or 1h30min."
            source.raise_for_invalid_rows(is_text & values.is_null(), column, message)
        check_magnitudes(source, column, values)
        return values, Counter()

    def _parse_values(self, source: SourceTable, column: str, is_date: bool = False) -> _ParsedValues:
        """Return numbers or datetimes. If `is_date`, numbers are dates wherever they can be."""
        cells = source.frame[column]
        if (timedeltas := _try_timedeltas(cells)) is not None:
            spans = self._convert_timedeltas(timedeltas)
            if cells.dtype != pl.Duration:
                check_midnight(source, column, spans * (self.axis.seconds_per_unit / 3600))
            return _ParsedValues(spans, self.axis, Counter())
        if cells.dtype.is_temporal():
            datetimes = cells.cast(pl.Datetime("us", getattr(cells.dtype, "time_zone", None)))
            return _ParsedValues(datetimes, self.axis, Counter())
        if _is_mostly_numeric(source, column):
            return self._parse_numeric_values(source, column, is_date or expects_dates(source, column, self.axis))
        text = source.get_required_text(column)
        if (elapsed_times := self._try_parse_elapsed_times(source, column, text)) is not None:
            return _ParsedValues(elapsed_times, self.axis, Counter())
        return _ParsedValues(*parse_datetimes(source, column, text, self.axis))

    def _parse_numeric_values(self, source: SourceTable, column: str, is_date: bool) -> _ParsedValues:
        numbers, notes = parse_numbers(source, column)
        _check_present(source, column, numbers)
        dates = convert_numeric_dates(source, column, numbers, self.axis, is_date)
        if dates is None:
            return _ParsedValues(numbers, self.axis, notes)
        if dates.dtype == pl.String:
            return _ParsedValues(*parse_datetimes(source, column, dates, self.axis))
        return _ParsedValues(dates, self.axis, Counter({"numbers read as serial dates": len(dates)}))

    def _try_parse_elapsed_times(self, source: SourceTable, column: str, text: pl.Series) -> pl.Series | None:
        """Return times without dates, such as `8:30 PM`, `25:30` and `1 days 01:30:00`, or else `None`."""
        sample = text.head(TYPE_SAMPLE_ROWS)
        if sample.str.contains(_TIMEDELTA_PATTERN).any():
            spans = self._parse_span_texts(text)
            source.raise_for_nulls(spans, column, "{cell} is not a span of time like the others.")
            return spans
        if not sample.str.contains(rf"{_TIME_OF_DAY_PATTERN}|^{CLOCK_TIME_PATTERN}$").all():
            return None
        if text.str.contains(f"^{CLOCK_TIME_PATTERN}$").all():
            spans = self._parse_span_texts(text)
        elif (clocks := parse_clocks(text))["seconds"].count() and not clocks["offset"].count():
            spans = clocks["seconds"] / self.axis.seconds_per_unit
            source.raise_for_nulls(spans, column, "{cell} is not a time of day like the others.")
        else:
            return None
        check_midnight(source, column, spans * (self.axis.seconds_per_unit / 3600))
        return spans

    def _parse_split_values(self, source: SourceTable, date_column: str, column: str) -> _ParsedValues | None:
        """Return the dates plus the times of day in `column`, or `None` if `column` needs no dates."""
        if (clocks := self._parse_times_of_day(source, date_column, column)) is None:
            return None
        message = "{cell} is not a time of day. Write it like 13:30."
        source.raise_for_nulls(clocks["seconds"], column, message)
        dates, axis, _ = self._parse_values(source, date_column, is_date=True)
        source.raise_for_nulls(dates, date_column, "the date is missing. Fill it in.")
        if dates.dtype.is_numeric():  # Days of the study. Time 0 is the start of day 1.
            source.raise_for_invalid_rows(dates % 1 != 0, date_column, "{cell} is not a date or the number of a day.")
            seconds = (dates - 1) * SECONDS_PER_DAY + clocks["seconds"]
            return _ParsedValues(seconds / axis.seconds_per_unit, axis, Counter())
        days = dates.dt.replace_time_zone(None).dt.truncate("1d")
        date_seconds = (dates.dt.replace_time_zone(None) - days).dt.total_seconds()
        is_conflict = (date_seconds != 0) & ((date_seconds - clocks["seconds"]).abs() >= 60)
        message = f"{{cell}} has another time of day than the column {column!r}. Keep only the date here."
        source.raise_for_invalid_rows(is_conflict, date_column, message)
        datetimes, notes = add_clocks(source, column, days, clocks)
        return _ParsedValues(datetimes, axis, notes)

    def _parse_times_of_day(self, source: SourceTable, date_column: str, column: str) -> pl.DataFrame | None:
        """Return `column` as `parse_clocks` does, or `None` if it has datetimes or elapsed times."""
        cells = source.frame[column]
        if (timedeltas := _try_timedeltas(cells)) is not None:
            seconds = timedeltas.dt.total_microseconds() / 1e6
            return _build_clocks(seconds) if seconds.is_between(0, SECONDS_PER_DAY).all() else None
        if cells.dtype.is_temporal():
            return None
        text = source.get_nullable_text(column)
        sample = text.drop_nulls().head(TYPE_SAMPLE_ROWS)
        is_compact = sample.str.contains(r"^\d{4}(?:\d\d)?$").all() and sample.str.starts_with("0").any()
        if is_compact or sample.is_empty() or sample.str.contains(_TIME_OF_DAY_PATTERN).any():
            clocks = parse_clocks(text)
            if source.kind == "events":  # NONMEM allows decimal hours among clock times.
                hours = text.cast(pl.Float64, strict=False)
                is_decimal = hours.is_between(0, 24).fill_null(False) & (not is_compact)
                clocks = clocks.select(
                    pl.when(is_decimal).then(decimal).otherwise(name).alias(name)
                    for name, decimal in _build_clocks(hours * 3600).to_dict().items()
                )
            return clocks
        return self._parse_numeric_clocks(source, date_column, column) if _is_mostly_numeric(source, column) else None

    def _parse_numeric_clocks(self, source: SourceTable, date_column: str, column: str) -> pl.DataFrame | None:
        """Numbers beside dates are elapsed times if they never restart, and otherwise hours or fractions of a day."""
        if self.axis.is_fitted and not self.axis.is_datetime and not _is_mostly_numeric(source, date_column):
            return None
        numbers = parse_numbers(source, column)[0]
        _check_present(source, column, numbers)
        is_within_day = numbers.is_between(0, 24).all()
        if source.kind == "events" and is_within_day:
            return _build_clocks(numbers * 3600)
        dates = self._parse_values(source, date_column, is_date=True).values
        rows = pl.DataFrame({"key": hash_series_keys(source), "date": dates, "time": numbers})
        days = rows.group_by("key", "date").agg(low=pl.min("time"), high=pl.max("time")).sort("key", "date")
        is_restarted = days.select((pl.col("low") <= pl.col("high").shift().over("key")).any()).item()
        if numbers.is_between(0, 1, closed="left").all() and (is_restarted or not self.axis.time_unit):
            return _build_clocks((numbers * SECONDS_PER_DAY).round())
        if is_within_day and (is_restarted or self.axis.is_datetime):
            return _build_clocks(numbers * 3600)
        could_be_clock = is_within_day or (numbers.is_between(100, 2400) & (numbers % 100 < 60)).all()
        if is_restarted or (could_be_clock and self.axis.kind != "numbers"):
            remedy = f"Write it like 08:30, or pass {cite_parameter('ignore', [date_column])} if it is elapsed time."
            source.raise_for_row(0, column, f"{{cell}} could be a time of day on the {date_column!r}. {remedy}")
        return None

    def _resolve_kind(self, source: SourceTable, column: str, dtype: pl.DataType) -> str:
        has_zone = getattr(dtype, "time_zone", None)
        kind = "numbers" if dtype.is_numeric() else "dates with a time zone" if has_zone else "dates"
        if self.axis.kind not in (None, kind):
            mixes_numbers = "numbers" in (kind, self.axis.kind)
            remedy = "Use one kind in all tables." if mixes_numbers else f"Set {cite_parameter('timezone')}."
            message = f"these times are {kind}, but the other tables' or the model's are {self.axis.kind}. {remedy}"
            source.raise_for_row(0, column, message)
        return kind

    def _localize_datetimes(self, source: SourceTable, column: str, datetimes: pl.Series) -> pl.Series:
        if getattr(datetimes.dtype, "time_zone", None):
            return datetimes
        if self.axis.timezone:
            return localize_datetimes(source, column, datetimes, self.axis.timezone)
        if not self.axis.is_fitted:
            check_unzoned_clock_change(source, column, datetimes)
        return datetimes

    def _convert_timedeltas(self, cells: pl.Series) -> pl.Series:
        return cells.dt.total_microseconds() / (self.axis.seconds_per_unit * 1e6)

    def _parse_span_texts(self, cells: pl.Series) -> pl.Series:
        distinct = cells.drop_nulls().unique()
        spans = pl.Series([self._parse_signed_span(text) for text in distinct], dtype=pl.Float64)
        return cells.replace_strict(distinct, spans, default=None, return_dtype=pl.Float64)

    def _parse_signed_span(self, text: str) -> float | None:
        """In pandas' `-1 days +23:00:00` and Python's `-1 day, 23:00:00`, only the days are negative."""
        if not text.startswith("-"):
            return self.axis.parse_span_text(text)
        match = re.fullmatch(r"-(\d+ days?)(?:, | \+)(.+)", text)
        negative, positive = map(self.axis.parse_span_text, match.groups() if match else (text[1:] or "-", "0s"))
        return None if negative is None or positive is None else positive - negative


def _check_present(source: SourceTable, column: str, times: pl.Series) -> None:
    source.raise_for_nulls(times, column, "the time is missing. Fill it in, or remove the row.")


def _find_date_column(source: SourceTable, time_column: str) -> str | None:
    """Return the column of the role `date`, unless it is `time_column` or is empty."""
    if (column := source.find_column("date")) is None or column == time_column:
        return None
    has_dates = any(rows.get_nullable_text(column).count() for rows in (source.take_first_rows(1), source))
    return column if has_dates else None


def _try_timedeltas(cells: pl.Series) -> pl.Series | None:
    """Return a column of durations or times of day as durations, and `None` for any other column."""
    if cells.dtype in (pl.Duration, pl.Time):
        return cells.cast(pl.Duration("us"))
    if cells.dtype == pl.Datetime and _is_on_epoch(cells.head(1)) and _is_on_epoch(cells):
        return pl.select(cells - pl.datetime(1899, 12, 31)).to_series().cast(pl.Duration("us"))
    return None


def _is_on_epoch(datetimes: pl.Series) -> bool:
    return getattr(datetimes.max(), "year", None) in _SPREADSHEET_CLOCK_YEARS


def _build_clocks(seconds: pl.Series) -> pl.DataFrame:
    """Return `seconds` since midnight as `parse_clocks` would."""
    is_present = seconds.is_not_null()
    return pl.DataFrame({"seconds": seconds.fill_null(0)}).with_columns(
        offset=pl.lit(None, pl.Int64), has_hour=is_present, has_minute=is_present
    )


def _is_mostly_numeric(source: SourceTable, column: str) -> bool:
    if source.frame[column].dtype.is_numeric() or source.frame[column].dtype.is_temporal():
        return source.frame[column].dtype.is_numeric()
    _, is_text = try_parse_numbers(source.take_first_rows(TYPE_SAMPLE_ROWS), column)
    return is_text.sum() * 2 <= len(is_text)
