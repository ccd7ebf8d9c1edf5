"""One input table, with the row numbers and column names that error messages cite."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn, Self

import polars as pl

from jumpflow.data.names import normalize_name
from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.tables.layout import FileMapping, Layout

type CellMessage = str | Callable[[str], str]
"""A template in which `{cell}` is replaced by the quoted cell, or a function of the cell's text."""

_DEFAULT_MISSING_TEXTS = ["", ".", "na", "n/a", "#n/a", "nan", "null", "<na>"]


def convert_to_text[Cells: (pl.Series, pl.Expr)](cells: Cells, dtype: pl.DataType) -> Cells:
    """Return trimmed text, null where empty. The float 7.0 becomes "7", as it would be in a file."""
    if dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    text = cells.cast(pl.String)
    if dtype.is_integer():
        return text
    text = text.str.strip_chars()
    return text if isinstance(text, pl.Series) and not (text == "").any() else text.replace("", None)


def mask_cells(cells: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `cells` with null where `mask` is true. A null in `mask` counts as false."""
    return cells.set(mask.fill_null(False), None) if mask.any() else cells


@dataclass(frozen=True)
class SourceTable:
    """The unparsed cells of a table.

    Attributes:
        name: The file's path, or `kind` for an in-memory table.
        kind: One of `TABLE_KINDS`.
        row_numbers: As an editor or spreadsheet shows them. An in-memory table's start at 1.
        separator: Of a delimited file, and otherwise empty.
        column_count: The number of named columns, including the ignored ones.
        ignored_columns: The headers that `Layout.ignore` removed.
        mapped_columns: Columns that a mapping filters on or reads in another entry, so they need no role here.
        mapping: The entry that selected the rows and columns, if any.
        has_default_id: Whether the table has no ids of its own, and was given a column of one id.
        notes: The number of cells and rows that were left out on opening, by cause.
    """

    name: str
    kind: str
    frame: pl.DataFrame
    row_numbers: pl.Series
    layout: Layout
    separator: str = ""
    column_count: int = 0
    ignored_columns: tuple[str, ...] = ()
    mapped_columns: tuple[str, ...] = ()
    mapping: FileMapping | None = None
    has_default_id: bool = False
    notes: Counter[str] = field(default_factory=Counter)

    @cached_property
    def _columns_by_name(self) -> dict[str, str]:
        """The columns by their exact and their normalized names. An exact name has precedence."""
        columns = self.frame.columns
        return {normalize_name(column): column for column in columns} | {column: column for column in columns}

    def find_header(self, *names: str) -> str | None:
        """Return the column that matches the earliest of `names`, ignoring letter case and spacing."""
        columns = self._columns_by_name
        return next(filter(None, (columns.get(name) or columns.get(normalize_name(name)) for name in names)), None)

    def require_header(self, header: str) -> str:
        """Return the column that matches `header`, which a mapping names, or raise `TableError`."""
        return self.find_header(header) or self.raise_for_missing_column(header, "Correct the mapping.")

    def find_column(self, role: str) -> str | None:
        """Return the column that has `role`, or `None`."""
        return self.find_header(*self.layout.list_headers(self.kind, role))

    def require_column(self, role: str) -> str:
        """Return the column that has `role`, or raise `TableError`."""
        if column := self.find_column(role):
            return column
        remedy = f"Add it, or name the column with {cite_parameter('columns', {role: 'NAME'})}."
        self.raise_for_missing_column(self.layout.list_headers(self.kind, role)[0], remedy)

    def list_other_columns(self, *roles: str) -> list[str]:
        """Return the columns that have none of `roles`."""
        excluded = set(map(self.find_column, roles))
        return [column for column in self.frame.columns if column not in excluded]

    def get_text(self, column: str) -> pl.Series:
        """Return `column` as trimmed text, null where empty."""
        cells = self.frame[column]
        if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
            raise TableError(
                f"{self.name}, column {column!r}: {cells.dtype} cells cannot be read. Use numbers or text."
            )
        if column not in self._texts:
            self._texts[column] = convert_to_text(cells, cells.dtype)
        return self._texts[column].clone()

    @cached_property
    def _texts(self) -> dict[str, pl.Series]:
        return {}

    def get_required_text(self, column: str) -> pl.Series:
        """Return `column` as text, or raise `TableError` if a cell is empty."""
        cells = self.get_text(column)
        self.raise_for_nulls(cells, column, "the cell is empty. Fill it in, or remove the row.")
        return cells

    def get_nullable_text(self, column: str) -> pl.Series:
        """Return `column` as text, null where a cell is empty or marks a missing value."""
        cells = self.get_text(column)
        return mask_cells(cells, cells.str.to_lowercase().is_in(_DEFAULT_MISSING_TEXTS + self.layout.missing_texts))

    def filter_rows(self, mask: pl.Series) -> Self:
        """Return the rows where `mask` is true."""
        if mask.all(ignore_nulls=False):
            return self
        return replace(self, frame=self.frame.filter(mask), row_numbers=self.row_numbers.filter(mask))

    def take_first_rows(self, count: int) -> Self:
        return replace(self, frame=self.frame.head(count), row_numbers=self.row_numbers.head(count))

    def assign_column(self, column: str, cells: pl.Series | pl.Expr) -> Self:
        """Return a copy with `column` added or replaced."""
        return replace(self, frame=self.frame.with_columns(cells.alias(column)))

    def drop_columns(self, *columns: str | None) -> Self:
        """Return a copy without `columns`, of which any may be `None`."""
        names = list(filter(None, columns))
        return replace(self, frame=self.frame.drop(names)) if names else self

    def raise_for_invalid_rows(self, is_invalid: pl.Series, column: str, message: CellMessage) -> None:
        """Raise `TableError` for the first row where `is_invalid` is true, if there is one."""
        if is_invalid.any():
            self.raise_for_row(is_invalid.arg_true()[0], column, message, other_count=int(is_invalid.sum()) - 1)

    def raise_for_nulls(self, values: pl.Series, column: str, message: CellMessage) -> None:
        """Raise `TableError` for the first row where `values` is null, if there is one."""
        if values.has_nulls():
            self.raise_for_invalid_rows(values.is_null(), column, message)

    def raise_for_row(self, index: int, column: str, message: CellMessage, other_count: int = 0) -> NoReturn:
        """Raise a `TableError` that names the table, row and column, and the number of other invalid rows."""
        cell = str(self.frame[column][index])[:60]
        text = message.replace("{cell}", repr(cell)) if isinstance(message, str) else message(cell)
        if other_count:
            text += f" ({other_count:,} more {'row is' if other_count == 1 else 'rows are'} like it.)"
        raise TableError(f"{self.name}, row {self.row_numbers[index]}, column {column!r}: {text}")

    def raise_for_missing_column(self, header: str, remedy: str) -> NoReturn:
        raise TableError(f"{self.name}: no column {header!r} among {format_name_list(self.frame.columns)}. {remedy}")
