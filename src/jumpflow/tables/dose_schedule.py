"""The end times and repetitions of doses: `end`, `frequency`, `interval` and `count`."""

import re
from collections import Counter

import polars as pl

from jumpflow import limits
from jumpflow.data.ragged_arrays import expand_group_indices
from jumpflow.data.records import Notes, repeat_value
from jumpflow.data.time_axis import SECONDS_PER_DAY, TimeAxis
from jumpflow.errors import cite_parameter
from jumpflow.tables.layout import SCHEDULE_ROLES
from jumpflow.tables.number_parser import parse_numbers
from jumpflow.tables.source import SourceTable
from jumpflow.tables.time_parser import TimeParser

_FREQUENCY_CODES = {
    "0h": "once|single|single dose|stat|continuous",
    "1h": "qh|hourly|every hour",
    "6h": "qid|qds|4 times per day",
    "8h": "tid|tds|3 times per day",
    "12h": "bid|bd|twice daily|2 times per day",
    "1d": "qd|od|qam|qpm|qhs|qn|daily|once daily|every day",
    "2d": "qod|every other day",
    "1w": "qw|qs|weekly|once weekly|every week|1 time per week",
}
_SPANS_BY_FREQUENCY = {code: span for span, codes in _FREQUENCY_CODES.items() for code in codes.split("|")}
_PERIOD_PATTERN = re.compile(r"(?:q|every )?(\d+(?:\.\d+)?) ?(h|hrs?|hours?|d|days?|w|wk|weeks?|min|minutes?)")
_LAST_DOSE_TOLERANCE = 0.1  # The last dose may be recorded this fraction of an interval early.


def parse_schedule(source: SourceTable, rows: pl.DataFrame, axis: TimeAxis) -> tuple[pl.DataFrame, Notes]:
    """Return `rows` with the `duration` that an end implies, and with `interval` and `count` if a row may repeat.

    Args:
        rows: One per row of `source`, with `time`, and for a long table `amount`, `rate` and `duration`.
    """
    end_column, frequency_column, interval_column, count_column = map(source.find_column, SCHEDULE_ROLES)
    if not (end_column or frequency_column or interval_column or count_column):
        return rows, Counter()
    intervals = counts = repeat_value(None, len(rows), pl.Float64)
    notes = Counter[str]()
    if count_column and not frequency_column:
        source.require_column("interval")
    if interval_column and not end_column:
        source.require_column("count")
    if interval_column:
        intervals, notes = TimeParser(axis).parse_durations(source, interval_column)
    if frequency_column:
        intervals = _parse_frequencies(source, frequency_column, intervals, axis)
        source.raise_for_invalid_rows(
            (intervals > 0) & rows["amount"].is_null() & rows["rate"].is_not_null() & rows["duration"].is_null(),
            frequency_column,
            "{cell} repeats a rate that has no duration. Enter the duration or the amount of one dose.",
        )
    if count_column:
        counts, count_notes = parse_numbers(source, count_column)
        notes += count_notes
    if end_column:
        rows, counts = _apply_ends(source, end_column, rows, intervals, counts, axis)
    if repeat_column := frequency_column or interval_column:
        source.raise_for_invalid_rows(
            ((counts < 1) | (counts % 1 != 0)).fill_null(intervals > 0),
            count_column or end_column or repeat_column,
            "enter the number of doses, the first included, as a whole number of 1 or more in the column 'count', "
            f"or the time of the last dose in 'end'. {cite_parameter('columns', {'end': 'NAME'})} names that column.",
        )
        is_invalid = (counts > 1) & (intervals <= 0).fill_null(True) | (intervals < 0)
        source.raise_for_invalid_rows(is_invalid, repeat_column, "enter the positive time between the doses.")
        remedy = f"Lower {count_column or end_column!r}."
        limits.check_limit("expanded doses", int(min(counts.fill_null(1).sum(), 1e18)), remedy)
        rows = rows.with_columns(interval=intervals.fill_null(0), count=counts.fill_null(1).cast(pl.Int64))
    return rows, notes


def repeat_doses(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each row `count` times, with its `time` and any `end` moved on by `interval`."""
    if "count" not in rows.columns:
        return rows
    index, repeat = expand_group_indices(rows["count"].to_numpy())
    offsets = repeat * rows["interval"].to_numpy()[index]
    return rows[index].with_columns(pl.col("^(time|end)$") + pl.Series(offsets))


def _parse_frequencies(source: SourceTable, column: str, intervals: pl.Series, axis: TimeAxis) -> pl.Series:
    """Return `intervals`, filled in from codes such as BID and Q8H. A single dose has the interval 0."""
    codes = source.get_nullable_text(column).str.to_lowercase().str.replace_all(r"\.(\D|$)", "$1")
    spans = {}
    for code in codes.drop_nulls().unique():
        period = _PERIOD_PATTERN.fullmatch(code)
        text = "".join(period.groups()) if period else _SPANS_BY_FREQUENCY.get(code)
        spans[code] = text and axis.parse_span_text(text)
    values = codes.replace_strict(spans, default=None, return_dtype=pl.Float64).cast(pl.Float64)
    source.raise_for_invalid_rows(
        codes.is_not_null() & values.is_null(),
        column,
        "{cell} gives no fixed interval. Use a code such as ONCE, QD, BID or Q8H, or one row per dose.",
    )
    if not axis.unit_name:
        message = f"{{cell}} needs the unit of the times. Set {cite_parameter('time_unit')}."
        source.raise_for_invalid_rows(values > 0, column, message)
    source.raise_for_invalid_rows(values != intervals, column, "{cell} conflicts with the row's interval. Keep one.")
    return values.fill_null(intervals)


def _apply_ends(
    source: SourceTable, column: str, rows: pl.DataFrame, intervals: pl.Series, counts: pl.Series, axis: TimeAxis
) -> tuple[pl.DataFrame, pl.Series]:
    """Return `rows` with the durations of infusions, and `counts` with those of repeated doses, from their ends."""
    starts, ends = rows["time"], _parse_ends(source, column, rows["time"], axis)
    is_repeated = (intervals > 0).fill_null(False)
    has_clock_times = repeat_value(True, len(rows), pl.Boolean)
    implied_counts = ((ends - starts) / intervals + 1e-9).floor() + 1
    if axis.is_datetime and not _has_relative_times(source):
        is_end_date = _is_date_only(source, column, ends, axis)
        has_clock_times = ~is_end_date & ~_is_date_only(source, source.require_column("time"), starts, axis)
        implied_counts = _count_calendar_doses(starts, ends, is_end_date, intervals, axis)
        # An end without a time of day, on the day of the start, does not precede it.
        is_same_day = _to_local_days(starts, axis).floor() == _to_local_days(ends, axis).floor()
        ends = starts.zip_with((is_end_date & is_same_day).fill_null(False), ends)
    spans = ends - starts
    source.raise_for_invalid_rows(spans < 0, column, "{cell} is before the row's start. Correct one of them.")
    source.raise_for_invalid_rows(
        ~is_repeated & ~has_clock_times & (spans > 0) & rows["amount"].is_not_null() & rows["rate"].is_null(),
        column,
        "the amount could be one infusion until {cell}, or repeated doses. Give both times of day, or a dosing "
        f"frequency, like {cite_parameter('columns', {'frequency': 'NAME'})}.",
    )
    message = "{cell} conflicts with the row's count of doses. Keep one."
    source.raise_for_invalid_rows(is_repeated & (implied_counts != counts), column, message)
    # A record of one infusion may also state the regimen's frequency.
    is_infusion = ~is_repeated | (implied_counts == 1) & has_clock_times & rows["duration"].is_null()
    spans = spans.set(~is_infusion.fill_null(False), None)
    is_conflict = (spans - rows["duration"]).abs() > 0.01 * spans + 1e-9
    source.raise_for_invalid_rows(is_conflict, column, "{cell} is not the start plus the duration. Keep one of them.")
    counts = counts.fill_null(implied_counts.set(~is_repeated, None))
    return rows.with_columns(pl.col("duration").fill_null(spans)), counts


def _has_relative_times(source: SourceTable) -> bool:
    return source.kind == "plan" and not source.find_column("id")


def _parse_ends(source: SourceTable, column: str, starts: pl.Series, axis: TimeAxis) -> pl.Series:
    """Return the times in `column` as the starts were parsed, and null where a cell is empty."""
    if _has_relative_times(source):
        return TimeParser(axis).parse_durations(source, column)[0]
    cells, ends = source.frame[column], starts.clear(len(starts))
    cells = cells if cells.dtype.is_temporal() else source.get_nullable_text(column)
    if not cells.count():
        return ends
    has_end, date_column = cells.is_not_null(), source.find_column("date")
    is_clock_text = cells.dtype == pl.String and cells.drop_nulls().head(1).str.contains(r"^\d+:")[0]
    includes_date = not (is_clock_text or cells.dtype in (pl.Time, pl.Duration))
    subset = source.filter_rows(has_end).drop_columns(date_column if includes_date else None)
    ends = ends.scatter(has_end.arg_true(), TimeParser(axis).parse_times(subset, column).numbers)
    if date_column and not includes_date:  # An infusion from 22:00 to 02:00 ends on the next day.
        return ends + (ends < starts) * (SECONDS_PER_DAY / axis.seconds_per_unit)
    return ends


def _is_date_only(source: SourceTable, column: str, times: pl.Series, axis: TimeAxis) -> pl.Series:
    """Return where `column` has a date without a time of day. Typed cells have none if all are at midnight."""
    is_midnight, cells = (_to_local_days(times, axis) % 1 == 0).fill_null(False), source.frame[column]
    if cells.dtype == pl.String:
        return is_midnight & ~cells.str.contains(":").fill_null(False)
    return is_midnight & (cells.dtype != pl.Time and is_midnight.sum() == times.count())


def _to_local_days(times: pl.Series, axis: TimeAxis) -> pl.Series:
    """Return `times` in days on the local clock, on which a day with a clock change also has the length 1."""
    datetimes = axis.format_times(times.fill_null(0).to_numpy()).dt.replace_time_zone(None)
    return (datetimes.dt.epoch("ms") / (SECONDS_PER_DAY * 1e3)).round(9).set(times.is_null(), None)


def _count_calendar_doses(
    starts: pl.Series, ends: pl.Series, is_end_date: pl.Series, intervals: pl.Series, axis: TimeAxis
) -> pl.Series:
    """Return the number of doses up to each end. An end without a time of day includes that whole day."""
    start_days, end_days = _to_local_days(starts, axis), _to_local_days(ends, axis)
    interval_days = intervals * (axis.seconds_per_unit / SECONDS_PER_DAY)
    until_midnight = ((end_days.floor() + 1 - start_days) / interval_days - 1e-6).ceil()
    until_end = ((end_days - start_days) / interval_days + _LAST_DOSE_TOLERANCE).floor() + 1
    return until_midnight.zip_with((is_end_date | (until_midnight < until_end)).fill_null(False), until_end)
