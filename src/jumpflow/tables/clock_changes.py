"""Using row order where a clock goes back: at the end of daylight saving time, and at midnight."""

import numpy as np
import polars as pl

from jumpflow.data.records import repeat_value
from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.source import SourceTable

_MICROSECONDS_PER_HOUR = 3_600_000_000
_NAME_ROLES = ("variable", "name", "dvid")
_TIME, _STEP = pl.col("time"), pl.col("step")


def hash_series_keys(source: SourceTable, roles: tuple[str, ...] = ()) -> pl.Series:
    """Return a hash of each row's id, and of its cells in the columns of `roles`."""
    columns = [source.get_text(column) for column in set(map(source.find_column, ("id", *roles))) if column]
    return pl.DataFrame(columns).hash_rows() if columns else repeat_value(0, len(source.frame), pl.UInt64)


def localize_datetimes(source: SourceTable, column: str, datetimes: pl.Series, zone: str) -> pl.Series:
    """Return naive `datetimes` as times in `zone`. Row order resolves the hour that a clock change repeats."""
    try:
        localized = datetimes.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
    except pl.exceptions.PolarsError as error:
        parameter = cite_parameter("timezone", zone)
        raise TableError(f"{parameter} is not a known zone. Use a name like Europe/London.") from error
    for roles in ((), _NAME_ROLES):  # A long table is sorted by time, or by name and then time.
        if localized.has_nulls():
            resolved = _resolve_repeated_hours(source, datetimes, zone, roles)
            localized = localized.fill_null(resolved)
    message = (
        f"{{cell}} is ambiguous or nonexistent in {zone}, whose UTC offset changed, and the order of the rows does not "
        "resolve it. Write times with offsets."
    )
    source.raise_for_invalid_rows(localized.is_null(), column, message)
    return localized


def check_unzoned_clock_change(source: SourceTable, column: str, datetimes: pl.Series) -> None:
    """Raise `TableError` if sorted times go back by under an hour on a night when daylight saving time ends."""
    differences = np.diff(datetimes.to_physical().to_numpy())
    direction = 1 if np.count_nonzero(differences > 0) >= np.count_nonzero(differences < 0) else -1
    if not (np.abs(differences[differences < 0 if direction > 0 else differences > 0]) < _MICROSECONDS_PER_HOUR).any():
        return
    steps = datetimes.to_physical().diff() * direction
    is_suspect = (
        steps.is_between(-_MICROSECONDS_PER_HOUR, 0, closed="none") & (steps.shift() >= 0) & (steps.shift(-1) >= 0)
    )
    if not is_suspect.any():
        return
    month, day = datetimes.dt.month(), datetimes.dt.day()
    is_changeover_week = ((month == 10) & (day >= 25)) | (month.is_in([4, 11]) & (day <= 7))
    keys = hash_series_keys(source, _NAME_ROLES)
    is_suspect &= is_changeover_week & (datetimes.dt.weekday() == 7) & datetimes.dt.hour().is_between(1, 3)
    message = (
        "the clock goes back at {cell}, as it does when daylight saving time ends. "
        f"Set {cite_parameter('timezone')} to the clock's zone, or sort the rows."
    )
    source.raise_for_invalid_rows(is_suspect & (keys == keys.shift()), column, message)


def check_midnight(source: SourceTable, column: str, hours: pl.Series) -> None:
    """Raise `TableError` if times of day without dates go back within a series, as they would on a later day."""
    rows = pl.DataFrame({"time": hours})
    is_elapsed = (_TIME.max() > 24) | (_TIME.min() < 0) | ((_TIME.min() == 0) & (_TIME.max() < 12))
    # The event reader has its own check, which knows the table's resets and occasions.
    if source.kind == "events" or rows.select(is_elapsed | (_TIME.diff() >= 0).all()).item():
        return
    steps = rows.with_columns(key=hash_series_keys(source, _NAME_ROLES)).select(_TIME.diff().over("key")).to_series()
    is_newest_first = steps.is_between(-12, 0).all()
    message = (
        "the clock goes back at {cell}, and no date says whether a new day has begun. Add a column `date` (or name "
        f"it with {cite_parameter('columns', {'date': 'NAME'})}), count the hours on as in 25:30, or sort the rows."
    )
    if not is_newest_first:
        source.raise_for_invalid_rows(steps < 0, column, message)


def _resolve_repeated_hours(source: SourceTable, datetimes: pl.Series, zone: str, roles: tuple[str, ...]) -> pl.Series:
    """Localize the repeated hours in which a sorted series' clock goes back exactly once. Other rows are null."""
    earliest, latest = (
        datetimes.dt.replace_time_zone(zone, ambiguous=choice, non_existent="null") for choice in ("earliest", "latest")
    )
    rows = pl.DataFrame(
        {"key": hash_series_keys(source, roles), "time": datetimes, "earliest": earliest, "latest": latest}
    )
    rows = rows.with_columns(
        is_repeated=earliest != latest, day=_TIME.dt.date(), step=_TIME.to_physical().diff().over("key")
    )
    direction = 1 if rows["step"].sign().sum() >= 0 else -1  # Some devices export the newest row first.
    is_repeated, night = pl.col("is_repeated"), ("key", "day")
    # Two equal times are an hourly reading, if they are the only ones in the repeated hour.
    is_hourly = (_STEP == 0) & (is_repeated.sum().over(night) == 2) & (bool(roles) and source.kind == "observations")
    is_back = is_repeated & is_repeated.shift().over("key") & ((_STEP * direction < 0) | is_hourly)
    rows = rows.with_columns(is_back=is_back.fill_null(False))
    is_second_pass = (pl.col("is_back").cum_sum().over(night) > 0) == (direction > 0)
    rows = rows.with_columns(resolved=pl.when(is_second_pass).then("latest").otherwise("earliest"))
    is_sorted = (pl.col("resolved").to_physical().diff() * direction >= 0).all().over(night)
    return rows.select(pl.when(pl.col("is_back").sum().over(night) == 1, is_sorted).then("resolved")).to_series()
