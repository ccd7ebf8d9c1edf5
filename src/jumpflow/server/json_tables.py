"""Conversion between JSON rows and Polars frames."""

from typing import Any, Literal

import polars as pl
from fastapi import Response

from jumpflow import limits
from jumpflow.server.request_limits import MAX_TABLE_CELLS
from jumpflow.server.requests import Body, Rows, Subjects
from jumpflow.tables.writers import format_csv

OutputFormat = Literal["json", "csv"]
_TABLE_FIELDS = {"at", "setpoints", "plan"}


def build_frame(rows: Rows, name: str) -> pl.DataFrame:
    """A row may omit cells. A column of numbers and text becomes text, which the readers parse as in a file."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    limits.check_limit("columns", len(columns), "Keep fewer columns.", name)
    limits.check_count(
        "cells in a table", len(columns) * len(rows), MAX_TABLE_CELLS, "Send fewer series at a time.", name
    )
    series = {column: pl.Series([row.get(column) for row in rows], strict=False) for column in columns}
    return pl.DataFrame(
        {key: cells.cast(pl.String) if cells.dtype == pl.Null else cells for key, cells in series.items()}
    )


def build_arguments(body: Body) -> dict[str, Any]:
    """Return the fields of `body` as keyword arguments, except for those that select the subjects."""
    arguments = {name: value for name, value in body if value is not None and name not in Subjects.model_fields}
    if "plans" in arguments:
        arguments["plans"] = {
            name: build_frame(rows, "plan") if rows else None for name, rows in arguments["plans"].items()
        }
    return arguments | {name: build_frame(arguments[name], name) for name in _TABLE_FIELDS & arguments.keys()}


def format_datetimes(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with its datetimes as ISO 8601 text."""
    return table.with_columns(cells.dt.to_string("iso:strict") for cells in table if cells.dtype == pl.Datetime)


def build_table_response(table: pl.DataFrame, output_format: OutputFormat) -> Response:
    """The CSV is what the command line writes, so text cannot become a spreadsheet formula."""
    if output_format == "csv":
        return Response(format_csv(table), media_type="text/csv")
    return Response(format_datetimes(table).write_json(), media_type="application/json")
