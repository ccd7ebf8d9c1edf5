"""Opening a file or an in-memory table as a `SourceTable`."""

__lazy_modules__ = ["jumpflow.tables.workbook"]

import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import narwhals as nw
import polars as pl

from jumpflow import limits
from jumpflow.atomic_write import PathLike
from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.delimited import read_delimited
from jumpflow.tables.header import RawTable, apply_header
from jumpflow.tables.layout import EVENT_ROLES, ROLES, Layout
from jumpflow.tables.sktime_format import is_ts_file, read_ts_file
from jumpflow.tables.source import SourceTable
from jumpflow.tables.summary_rows import drop_summary_rows
from jumpflow.tables.units_row import drop_units_row
from jumpflow.tables.workbook import read_sheet

type Table = Any
"""A path, or a pandas, Polars or Arrow table."""

PARQUET_SUFFIXES = (".parquet", ".pq")


def is_path(table: Table) -> bool:
    return isinstance(table, str | os.PathLike)


def is_directory(table: Table) -> bool:
    return is_path(table) and Path(table).is_dir()


def is_parquet(table: Table) -> bool:
    return (is_path(table) and Path(table).suffix.lower() in PARQUET_SUFFIXES) or is_directory(table)


def scan_parquet(path: PathLike) -> pl.LazyFrame:
    """Scan a Parquet file, or all Parquet files under a directory."""
    path = Path(path).absolute()  # Polars could interpret a relative path as a URL.
    if not (files := sorted(path.rglob("*.parquet")) if path.is_dir() else [path]):
        raise TableError(f"{path} is a directory without Parquet files. Name a file or a pattern, or use a mapping.")
    return pl.scan_parquet(files, glob=False)


def collect_parquet(rows: pl.LazyFrame, name: str) -> pl.DataFrame:
    """Collect a scan of the Parquet data set `name`, or raise `LimitError` if its metadata give too many cells."""
    cell_count = rows.select(pl.len()).collect().item() * len(rows.collect_schema())
    remedy = f"Split the table, or fit with {cite_parameter('stream')}."
    limits.check_limit("cells in a Parquet table", cell_count, remedy, name)
    return rows.collect()


@contextmanager
def translate_read_errors(name: PathLike) -> Iterator[None]:
    """Convert a failure to read the file `name` into a `TableError`."""
    try:
        yield
    except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise TableError(f"{name} cannot be read: {reason}. Check the path, and that the file is complete.") from error


def open_table(table: Table, kind: str, layout: Layout, sheet: str | None = None) -> SourceTable:
    """Open one table, without its empty rows and ignored columns. A workbook's path may end in `#sheet`."""
    if is_path(table):
        with translate_read_errors(name := os.fspath(table)):
            if is_ts_file(name):
                frame, line_numbers = read_ts_file(Path(name), as_labels=kind == "labels")
                return SourceTable(name, kind, frame, line_numbers, Layout(missing=layout.missing))
            raw, error_count = _read_file(name, sheet, kind, layout)
    else:
        name, frame = kind, convert_to_polars(table, kind)
        raw, error_count = RawTable(frame.columns, frame), 0
    row_numbers = pl.int_range(raw.header_row + 1, raw.header_row + 1 + len(raw.body), eager=True)
    source = clean_source(SourceTable(name, kind, raw.body, row_numbers, layout, raw.separator), raw.header)
    notes = Counter({"workbook error cells read as empty": error_count})
    row_count, source = len(source.frame), drop_summary_rows(source)
    notes["summary rows skipped"] = row_count - len(source.frame)
    if kind in ("observations", "interventions"):  # An event table may have comments above its units.
        row_count, source = len(source.frame), drop_units_row(source)
        notes["rows of units skipped"] = row_count - len(source.frame)
    return replace(source, notes=+notes)


def split_sheet(path: PathLike) -> tuple[Path, str | None]:
    """Return the file's path, and the sheet name if `path` has the form `book.xlsx#sheet`."""
    match = re.fullmatch(r"(?is)(.*?\.(?:xls[xmb]?|ods))#(.+)", os.fspath(path))
    return (Path(match[1]), match[2]) if match and not Path(path).exists() else (Path(path), None)


def clean_source(source: SourceTable, header: list[str] | None = None) -> SourceTable:
    """Apply `header`, which defaults to the current column names, and drop the empty rows."""
    source = apply_header(source, header or source.frame.columns)
    if source.frame.is_empty() or any(map(_is_filled_numeric_column, source.frame)):
        return source
    is_empty = [_is_empty_cell(pl.col(column), dtype) for column, dtype in source.frame.schema.items()]
    if not source.frame.select(is_empty[0].any()).item():  # The first column usually decides.
        return source
    return source.filter_rows(~source.frame.select(pl.all_horizontal(is_empty)).to_series())


def convert_to_polars(table: Table, kind: str) -> pl.DataFrame:
    """Return an in-memory table as a Polars frame. The error for any other object cites `kind`."""
    if isinstance(table, pl.DataFrame):
        return table
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if nw.dependencies.is_pandas_dataframe(table):
        index_names = [name for name in table.index.names if name is not None and name not in table.columns]
        table = table.reset_index(index_names) if index_names else table
        return pl.DataFrame([_convert_pandas_column(str(name), cells) for name, cells in table.items()])
    if not hasattr(table, "__arrow_c_stream__"):
        raise TableError(
            f"{kind}: a {type(table).__name__} is not a table. Pass a path, or a pandas, Polars or Arrow table."
        )
    return pl.DataFrame(table)


def _read_file(name: str, default_sheet: str | None, kind: str, layout: Layout) -> tuple[RawTable, int]:
    """Return the cells, and the number of a workbook's error cells."""
    path, sheet = split_sheet(name)
    if is_parquet(path):
        frame = collect_parquet(scan_parquet(path), name)
        return RawTable(frame.columns, frame), 0
    roles = ROLES + (EVENT_ROLES if kind == "events" else ())
    expected_headers = [header for role in roles for header in layout.list_headers(kind, role)]
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
        return read_sheet(path, sheet or default_sheet, kind, expected_headers)
    return read_delimited(path, expected_headers), 0


def _convert_pandas_column(name: str, cells: Any) -> pl.Series:
    """Convert one column without PyArrow, which is an optional dependency of pandas."""
    if cells.dtype.kind == "M" and getattr(cells.dtype, "tz", None):
        return pl.Series(name, cells.to_numpy("datetime64[us]")).dt.replace_time_zone("UTC")
    if cells.dtype.kind in "Mm":
        return pl.Series(name, cells.to_numpy(f"{cells.dtype.kind}8[us]"))
    if cells.dtype.kind in "iufb" and not cells.hasnans:
        return pl.Series(name, cells.to_numpy())
    if cells.dtype.kind == "f":
        return pl.Series(name, cells.to_numpy(float, na_value=float("nan")))
    return pl.Series(name, cells.astype("string").to_numpy(object, na_value=None).tolist(), pl.String)


def _is_filled_numeric_column(cells: pl.Series) -> bool:
    return cells.dtype.is_numeric() and not cells.has_nulls() and not math.isnan(cells.sum())


def _is_empty_cell(cells: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.String:
        return cells.str.strip_chars().fill_null("") == ""
    return cells.fill_nan(None).is_null() if dtype.is_float() else cells.is_null()
