"""Recognising numbers that encode dates: compact dates such as 20240130, and serial dates such as 45321.5."""

import re

import polars as pl

from jumpflow.data.time_axis import SECONDS_PER_DAY, TimeAxis
from jumpflow.errors import cite_parameter
from jumpflow.tables.source import SourceTable

_MIN_SAS_SERIAL = 10_000  # In 1987.
_MIN_SPREADSHEET_SERIAL = 30_000  # In 1982.
_MAX_SERIAL = 80_000  # In 2119.
_SAS_EPOCH_DAYS = -3653  # 1960-01-01, counted from 1970.
_SPREADSHEET_EPOCH_DAYS = -25_569  # 1899-12-30.
_MONTH, _DAY, _YEAR = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])", "(?:19|20)[0-9]{2}"
_YEAR_FIRST_PATTERN = f"^{_YEAR}{_MONTH}{_DAY}(?:[0-2][0-9](?:[0-5][0-9]){{1,2}})?$"
_YEAR_LAST_PATTERN = f"^(?:{_DAY}{_MONTH}|{_MONTH}{_DAY}){_YEAR}$"
_SHORT_PATTERN = f"^[0-9]{{2}}{_MONTH}{_DAY}$"
_MIN_COMPACT_FRACTION = 0.6  # Of the distinct values. At most 0.31 of a hundred consecutive integers are dates.


def expects_dates(source: SourceTable, column: str, axis: TimeAxis) -> bool:
    """Return whether the other tables, the options or the column's header say that `column` has dates."""
    if axis.kind:
        return axis.is_datetime
    return bool(source.layout.date_order or axis.timezone) or _has_date_header(source, column)


def convert_numeric_dates(
    source: SourceTable, column: str, numbers: pl.Series, axis: TimeAxis, is_expected: bool
) -> pl.Series | None:
    """Return compact dates as text, serial dates as datetimes, and `None` for plain numbers.

    Args:
        numbers: Not empty, and without nulls.
        is_expected: Whether the column is known to have dates. Otherwise its values must show it.
    """
    if numbers[0] < _MIN_SAS_SERIAL or (axis.kind == "numbers" and not is_expected):
        return None
    low, high = numbers.to_frame("number").select(low=pl.min("number"), high=pl.max("number")).row(0)
    if low < _MIN_SAS_SERIAL:
        return None
    if high < _MAX_SERIAL:
        if low < _MIN_SPREADSHEET_SERIAL:
            is_serial = is_expected and _has_date_header(source, column)
        else:
            is_serial = is_expected or (not axis.time_unit and _has_clock_fractions(numbers))
        epoch_days = _SPREADSHEET_EPOCH_DAYS if high >= _MIN_SPREADSHEET_SERIAL else _SAS_EPOCH_DAYS
        return _convert_seconds((numbers + epoch_days) * SECONDS_PER_DAY) if is_serial else None
    if (numbers % 1 != 0).any() or high > 1e14 or (not is_expected and axis.seconds_per_unit <= 1):
        return None
    width = 6 if high < 1e6 else 8
    distinct = numbers.unique().head(1000).cast(pl.Int64).cast(pl.String).str.zfill(width)
    is_compact = (
        distinct.str.contains(_YEAR_FIRST_PATTERN).sum() > _MIN_COMPACT_FRACTION * len(distinct)
        or (high > 1e7 and distinct.str.contains(_YEAR_LAST_PATTERN).all())
        or (is_expected and high < 1e8)
    )
    if is_compact:
        return numbers.cast(pl.Int64).cast(pl.String).str.zfill(width)
    if not axis.time_unit and len(distinct) > 2 and distinct.str.contains(_SHORT_PATTERN).all():
        remedy = f"Pass {cite_parameter('date_order', 'ymd')} for dates, or {cite_parameter('time_unit')} for numbers."
        source.raise_for_row(0, column, "{cell} could be a number or a date. " + remedy)
    return None


def _has_date_header(source: SourceTable, column: str) -> bool:
    return column == source.find_column("date") or bool(re.search(r"(?i)\bdate(?:time)?\b", column))


def _has_clock_fractions(numbers: pl.Series) -> bool:
    """Return whether the fractions of a day are whole minutes or seconds, and some are repeating decimals."""
    seconds = numbers * SECONDS_PER_DAY
    is_whole = (_measure_remainders(seconds, 60) < 0.5).all() or (_measure_remainders(seconds, 1) < 0.005).all()
    return bool(is_whole and (_measure_remainders(numbers, 1 / 800) > 2e-6).any())


def _measure_remainders(numbers: pl.Series, unit: float) -> pl.Series:
    return (numbers - (numbers / unit).round() * unit).abs()


def _convert_seconds(seconds: pl.Series) -> pl.Series:
    """Return seconds since 1970 as datetimes, rounded to the second unless that would merge times."""
    rounded = seconds.round()
    rounded = rounded if rounded.n_unique() == seconds.n_unique() else seconds.round(3)
    return (rounded * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
