"""Removing the row of units that some tables have below their header."""

import re
from dataclasses import replace

import polars as pl

from jumpflow.data.time_axis import SECONDS_PER_UNIT
from jumpflow.tables.source import SourceTable

_TIMED_ROLES = {"events": ("dur", "ii", "rate"), "interventions": ("duration", "interval", "rate")}


def drop_units_row(source: SourceTable) -> SourceTable:
    """Drop a first row that has text without digits for its time, and no number in any column.

    Except in an event table, the row must also have no id.

    Raises:
        TableError: If a duration, an interval or a rate has another unit of time than the times.
    """
    time_column = source.find_column("time")
    if not time_column or source.frame.is_empty() or source.frame[time_column].dtype != pl.String:
        return source
    first_row = source.take_first_rows(1)
    if re.search(r"\d", first_row.frame[time_column].item() or ""):
        return source
    id_column = source.find_column("id")
    if source.kind != "events" and id_column and first_row.get_nullable_text(id_column).item():
        return source
    time_unit = first_row.get_nullable_text(time_column).item()
    if not time_unit or any(re.fullmatch(r"[\d\s.,+-]*\d[\d\s.,]*", str(cell)) for cell in first_row.frame.row(0)):
        return source
    if not _parse_time_unit(time_unit):  # Dates and clock times are counted in the layout's unit.
        time_unit = source.layout.time_unit or "h"
    for role in _TIMED_ROLES.get(source.kind, ()):
        column = source.find_column(role)
        seconds = column and _parse_time_unit(first_row.get_text(column).item() or "")
        if column and seconds and seconds != _parse_time_unit(time_unit):
            source.raise_for_row(0, column, f"the unit is {{cell}}, but times are in {time_unit!r}. Convert it.")
    return replace(source, frame=source.frame.slice(1), row_numbers=source.row_numbers.slice(1))


def _parse_time_unit(text: str) -> float | None:
    """Return the seconds in a unit such as `[min]`, or in the denominator of `mg/h`."""
    return SECONDS_PER_UNIT.get(text.rpartition("/")[2].strip("()[] ").lower())
