"""Removing the rows of totals or means that a spreadsheet often has below its data."""

import math
import re

import numpy as np
import polars as pl

from jumpflow.tables.layout import INPUT_KINDS
from jumpflow.tables.source import SourceTable

_LABEL_PATTERN = re.compile(r"(?i)\s*(?:(?:grand )?totals?|sum|summe|gesamt|mean|average|median):?\s*")


def drop_summary_rows(source: SourceTable) -> SourceTable:
    """Drop the last rows that have a label such as `Total`, and either no time or a statistic of the rows above.

    Any other such row is a series, except in a static table, where it raises `TableError`.
    """
    if source.kind not in INPUT_KINDS or source.frame.is_empty():
        return source
    id_column = source.find_column("id")
    column = id_column if id_column and source.frame[id_column][-1] is not None else source.frame.columns[0]
    data_count = len(source.frame)
    while data_count > 1 and _has_label(source.frame[column], data_count - 1):
        data_count -= 1
    indices = range(data_count, len(source.frame))
    if any(_lacks_time(source, column, index) or _has_statistic(source, index, data_count) for index in indices):
        return source.take_first_rows(data_count)
    if indices and source.kind == "static":
        source.raise_for_row(data_count, column, "{cell} looks like a summary of the other rows. Remove the row.")
    return source


def _has_label(cells: pl.Series, index: int) -> bool:
    """A label that occurs again is the id of a series."""
    return isinstance(cell := cells[index], str) and bool(_LABEL_PATTERN.fullmatch(cell)) and (cells == cell).sum() == 1


def _lacks_time(source: SourceTable, label_column: str, index: int) -> bool:
    if source.kind == "static" or not (column := source.find_column("time")):
        return False
    return column == label_column or source.frame[column][index] in (None, "")


def _has_statistic(source: SourceTable, index: int, data_count: int) -> bool:
    """Return whether row `index` has the sum, mean or median of the first `data_count` cells of a column."""
    for cells in source.frame.select(pl.selectors.numeric() | pl.selectors.string()):
        numbers = cells.cast(pl.String).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        data = numbers.head(data_count).drop_nulls().to_numpy()
        if len(data) < 2 or not numbers[index] or not np.isfinite(data).all():
            continue
        # The center of a constant column is no evidence. The tolerance allows for a rounded display.
        statistics = [data.sum(), *((data.mean(), np.median(data)) if np.ptp(data) else ())]
        if any(math.isclose(numbers[index], statistic, rel_tol=1e-3) for statistic in statistics):
            return True
    return False
