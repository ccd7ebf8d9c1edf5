"""Finding the header row of a file, and naming the columns by it."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from jumpflow import limits
from jumpflow.data.names import normalize_name
from jumpflow.errors import TableError
from jumpflow.tables.layout import ROLES
from jumpflow.tables.source import SourceTable

MAX_HEADER_ROW = 50
COMMENT_PATTERN = r"^(?:[#;]|TABLE(?: NO\.|$))"
"""Matches the first cell of a comment in an event table, and of the title that NONMEM repeats in its output tables."""
_POLARS_PATTERN = re.compile(r"\*|\^.*\$")  # Polars would select other columns by such a name.


class RawTable(NamedTuple):
    """The cells of a table, before its header is applied.

    Attributes:
        header: One name per column of `body`. Names may be empty or repeated.
        header_row: The header's row number in the file, or 0 if the format has no header row.
        separator: Of a delimited file, and otherwise empty.
    """

    header: list[str]
    body: pl.DataFrame
    header_row: int = 0
    separator: str = ""


def find_header_index(rows: list[list[str]], expected_headers: Collection[str]) -> int:
    """Return the index of the first row with the most `expected_headers` and, among those, the most nonempty cells."""
    expected_names = set(map(normalize_name, expected_headers))

    def score_row(index: int) -> tuple[int, int]:
        names = [normalize_name(cell) for cell in rows[index] if cell.strip()]
        return len(expected_names.intersection(names)), len(names)

    return max(range(len(rows)), key=score_row)


def apply_header(source: SourceTable, header: list[str]) -> SourceTable:
    """Name the columns and drop the ignored ones. An unnamed first column is the row index that pandas and R write."""
    limits.check_limit("columns", len(header) - 1, "Keep fewer columns.", source.name)
    names = [" ".join(name.split()) for name in header]
    if source.kind == "events" and names:
        source, names = _normalize_event_header(source, names)
    for index, (column, name) in enumerate(zip(source.frame.columns, names, strict=True)):
        if not name and index and (has_text := source.get_text(column).is_not_null()).any():
            raise TableError(
                f"{source.name}, row {source.row_numbers.filter(has_text)[0]}, column {index + 1}: the cell has no "
                "header. Name the column, or quote cells that contain the separator, such as decimal commas."
            )
    ignored_names = {"", "unnamed: 0", *map(normalize_name, source.layout.ignore)}
    kept_names = {index: name for index, name in enumerate(names) if normalize_name(name) not in ignored_names}
    if duplicates := [name for name, count in Counter(kept_names.values()).items() if count > 1]:
        raise TableError(f"{source.name}: two columns are named {duplicates[0]!r}. Rename or remove one.")
    if patterns := list(filter(_POLARS_PATTERN.fullmatch, kept_names.values())):
        raise TableError(f"{source.name}: the column name {patterns[0]!r} has the form of a pattern. Rename it.")
    for role in ROLES:
        matches = [name for name in kept_names.values() if normalize_name(name) == role]
        if len(matches) > 1 and role not in matches:
            raise TableError(f"{source.name}: both {matches[0]!r} and {matches[1]!r} could be {role!r}. Rename one.")
    frame = pl.DataFrame([source.frame.to_series(index).alias(name) for index, name in kept_names.items()])
    ignored_columns = tuple(name for index, name in enumerate(names) if name and index not in kept_names)
    return replace(source, frame=frame, ignored_columns=ignored_columns, column_count=sum(map(bool, names)))


def _normalize_event_header(source: SourceTable, names: list[str]) -> tuple[SourceTable, list[str]]:
    """Accept NONMEM's headers: an id with a comment character, a repeated column, and comments of any width."""
    if re.fullmatch(r"(?i)[C@#] ?ID", names[0]) and "id" not in map(normalize_name, names):
        is_mapped = normalize_name(names[0]) in map(normalize_name, source.layout.list_headers("events", "id"))
        names = names if is_mapped else ["ID", *names[1:]]
    frame = source.frame
    if all(name and names.count(name) == 1 for name, cells in zip(names, frame, strict=True) if cells.count()):
        return source, names
    pattern = COMMENT_PATTERN + ("|^[Cc]" if names[0].upper() == "C" else r"|^[Cc](?:$|\s)")
    is_event = ~source.get_text(frame.columns[0]).str.contains(pattern).fill_null(False)
    events, kept_names, kept_columns = frame.filter(is_event), [], []
    for index, (name, cells) in enumerate(zip(names, frame, strict=True)):
        is_copy = names.index(name) < index and events[:, index].equals(events[:, names.index(name)])
        if not (is_copy if name else index and not events[:, index].count()):
            kept_names.append(name)
            kept_columns.append(cells)
    return replace(source, frame=pl.DataFrame(kept_columns)), kept_names
