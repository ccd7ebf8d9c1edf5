"""Removing the rows of an event table that are no events: comments, units, repeated headers and excluded rows."""

from collections import Counter
from dataclasses import replace

import polars as pl

from jumpflow.data.records import Notes
from jumpflow.errors import cite_parameter
from jumpflow.tables.event_columns import find_convention_column
from jumpflow.tables.header import COMMENT_PATTERN
from jumpflow.tables.number_parser import try_parse_numbers
from jumpflow.tables.source import SourceTable
from jumpflow.tables.units_row import drop_units_row

_EXCLUSION_HEADERS = ("ignoredline", "ignore", "exclude", "excl")


def drop_non_event_rows(source: SourceTable) -> tuple[SourceTable, Notes]:
    """Return the event rows of `source`, without the columns that mark the other rows."""
    notes = Counter[str]()
    if not source.frame.columns:
        source.require_column("time")
    for drop_rows, note in (
        (_drop_comments, "comment rows skipped"),
        (drop_units_row, "rows of units skipped"),
        (_drop_excluded_rows, "rows marked as ignored skipped"),
    ):
        row_count, source = len(source.frame), drop_rows(source)
        notes[note] = row_count - len(source.frame)
    return source, notes


def _drop_comments(source: SourceTable) -> SourceTable:
    """Drop comments, repeated headers, and the rows that NONMEM's `IGNORE=C` skips."""
    column = source.frame.columns[0]
    if column.upper() == "C":
        is_comment = source.get_text(column).str.contains(f"^[Cc]|{COMMENT_PATTERN}").fill_null(False)
        return replace(source, frame=source.frame.drop(column)).filter_rows(~is_comment)
    cells = source.frame[column]
    if cells.dtype != pl.String or cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return source
    cells = source.get_text(column)
    is_comment = cells.str.contains(COMMENT_PATTERN).fill_null(False)
    if time_column := source.find_column("time"):
        if source.frame[time_column].dtype == pl.String:
            is_comment |= source.get_text(time_column).eq_missing(time_column)
        is_comment |= cells.str.contains(r"^[Cc](?:$|\s)").fill_null(False) & ~_has_digit(source, time_column)
    return _drop_prefixed_rows(source.filter_rows(~is_comment), column)


def _drop_prefixed_rows(source: SourceTable, column: str) -> SourceTable:
    """Drop the rows whose number in the first column has the prefix C, if the other rows have plain numbers."""
    cells = source.get_text(column)
    is_prefixed = cells.str.contains(r"^[Cc] *[\d.]*$").fill_null(False)
    if not is_prefixed.any():
        return source
    others = cells.set(is_prefixed, None)
    if not others.count() or not others.str.contains(r"^[\d.]+$").all():
        return source
    if column == source.find_column("id"):
        number = cells.str.strip_chars("Cc ")
        is_adjacent = number.eq_missing(others.forward_fill()) | number.eq_missing(others.backward_fill())
        message = (
            "{cell} could be a subject, or a row that NONMEM's IGNORE=C skips. "
            "Begin the row with # to skip it, or give the subject an id that does not begin with C."
        )
        source.raise_for_invalid_rows(is_prefixed & ~is_adjacent & (number != ""), column, message)
    return source.filter_rows(~is_prefixed)


def _drop_excluded_rows(source: SourceTable) -> SourceTable:
    """Drop the rows with 1 in Monolix's IGNORED LINE column."""
    if not (column := find_convention_column(source, *_EXCLUSION_HEADERS)):
        return source
    flags, is_text = try_parse_numbers(source, column)
    remedy = f"Use 1 to skip a row and 0 to keep it, or pass {cite_parameter('ignore', [column])} to keep all rows."
    source.raise_for_invalid_rows(is_text | ~flags.is_in([0.0, 1.0]), column, f"{{cell}} is not a flag. {remedy}")
    return replace(source, frame=source.frame.drop(column)).filter_rows(flags.ne_missing(1))


def _has_digit(source: SourceTable, column: str) -> pl.Series:
    return source.frame[column].cast(pl.String).str.contains(r"\d").fill_null(False)
