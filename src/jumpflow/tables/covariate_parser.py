"""Parsing covariate columns, and combining those of several tables."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.names import build_name_key, find_spelling_variants, match_name, normalize_name, unify_spellings
from jumpflow.data.records import Notes
from jumpflow.data.sentinels import NEGATIVE_CODES, mask_sentinels
from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.tables.covariate_units import compute_covariate_factor, strip_units
from jumpflow.tables.derived_columns import count_exclusions, find_derived_columns
from jumpflow.tables.number_parser import try_parse_numbers, validate_numbers
from jumpflow.tables.source import SourceTable, mask_cells

_MAX_GROUPS = 8
_CONTROL_GROUP = "(?i)placebo|control|vehicle|none|saline|untreated"


class _Quantities(NamedTuple):
    """A column as `try_parse_numbers` returns it, after the `units` were removed from its cells."""

    values: pl.Series
    is_text: pl.Series
    units: list[str]


def parse_covariates(
    source: SourceTable,
    columns: list[str],
    numeric_names: list[str] | None,
    responses: Sequence[pl.Series] = (),
    is_reading: pl.Series | None = None,
) -> tuple[list[pl.Series], Notes]:
    """Return those of `columns` that are covariates, as numbers or categories. The notes list the other columns.

    Args:
        numeric_names: A fitted model's numeric covariates, all of which `Layout.covariates` lists with its
            categorical ones. If `None`, the types are inferred.
        responses: The readings, by row, from which a covariate must not be derived.
        is_reading: Which rows are readings. By default, those with a response.
    """
    declared = {build_name_key(name) for name in [*source.layout.covariates, *(numeric_names or [])]}
    candidates = [column for column in columns if build_name_key(column) not in declared]
    exclusions = find_derived_columns(source, candidates, responses, is_reading)
    columns = [column for column in columns if column not in exclusions]
    notes = count_exclusions(exclusions)
    if numeric_names is None and (variants := find_spelling_variants(columns)):
        raise TableError(
            f"{source.name}: the columns {format_name_list(variants)} have one name. Rename or remove one."
        )
    covariates = []
    for column in columns:
        if normalize_name(column) in ("id", "time"):
            raise TableError(f"{source.name}: a covariate cannot be named {column!r}. Rename or remove the column.")
        if numeric_names is None:
            cells, column_notes = _parse_new_covariate(source, column)
        elif match_name(column, numeric_names):
            cells, column_notes = _convert_quantities(source, column, _parse_quantities(source, column))
        else:
            cells, column_notes = _parse_categories(source, column), Counter()
            if responses and column in candidates and _varies_within_series(source, cells):
                # Its changes would add events. The empty column lets a misspelt header be reported.
                cells, column_notes = cells.clear(len(cells)), count_exclusions({column: "unknown to the model"})
        covariates.append(cells.alias(column))
        notes += column_notes
    return covariates, notes


def keep_covariate_changes(covariates: pl.DataFrame) -> pl.DataFrame:
    """Forward-fill the covariates, and keep the rows at which one changes. A series' first row gets the time -inf."""
    if covariates.width == 2:  # Every column was excluded.
        return covariates.clear()
    values, time = pl.exclude("id", "time"), pl.col("time")
    table = covariates.sort("id", "time", maintain_order=True).with_columns(values.forward_fill().over("id"))
    table = table.filter(pl.struct("id", "time").is_last_distinct())
    table = table.filter(pl.any_horizontal(pl.exclude("time").ne_missing(pl.exclude("time").shift())))
    return table.with_columns(time=pl.when(pl.col("id").is_first_distinct()).then(-np.inf).otherwise(time))


def join_covariates(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the covariates of `tables` as one table, or raise `TableError` if two values conflict."""
    if len(nonempty_tables := [table for table in tables if len(table)]) < 2:
        return (nonempty_tables or tables)[0]
    table = nonempty_tables[0]
    for other in nonempty_tables[1:]:
        other = other.rename({name: match_name(name, table.columns) or name for name in other.columns})
        for name, dtype in other.drop("id").schema.items():
            if dtype == pl.String == table.schema.get(name):
                levels = table[name].drop_nulls().unique(maintain_order=True).to_list()
                spellings = {level: match_name(level, levels) or level for level in other[name].drop_nulls().unique()}
                other = other.with_columns(pl.col(name).replace(spellings))
        table = pl.concat([table, other], how="diagonal_relaxed")
    value_counts = table.group_by("id", "time").agg(pl.all().drop_nulls().n_unique()).sort("id")
    for name in value_counts.drop("id", "time").columns:
        if len(conflicts := value_counts["id"].filter(value_counts[name] > 1)):
            raise TableError(f"Two tables give the id {conflicts[0]!r} different values of {name!r}. Keep one.")
    return keep_covariate_changes(table)


def _varies_within_series(source: SourceTable, cells: pl.Series) -> bool:
    id_column = source.find_column("id")
    rows = pl.DataFrame({"id": source.frame[id_column] if id_column else 0, "cell": cells}).drop_nulls()
    return rows.n_unique() > rows["id"].n_unique()


def _parse_new_covariate(source: SourceTable, column: str) -> tuple[pl.Series, Notes]:
    """Return numbers if at least half of the values are, unless the layout declares `column` a category."""

    def format_error(cell: str) -> str:
        remedy = f"pass {cite_parameter('missing', [cell])} or {cite_parameter('categories', [column])}"
        return f"{cell!r} is not a number, but the other cells are. Correct it, or {remedy}."

    if not match_name(column, source.layout.categories):
        quantities = _parse_quantities(source, column)
        if quantities.values.count() >= quantities.is_text.sum() and not _is_group_names(source, column, quantities):
            source.raise_for_invalid_rows(quantities.is_text, column, format_error)
            return _convert_quantities(source, column, quantities)
    cells = _parse_categories(source, column)
    distinct = cells.unique()
    location = f"{source.name}, column {column!r}"
    limits.check_limit("categories", len(distinct), "Remove the column, or group them.", location)
    return unify_spellings(cells, distinct), Counter()


def _parse_categories(source: SourceTable, column: str) -> pl.Series:
    cells = source.get_nullable_text(column)
    return mask_cells(cells, cells.is_in([f"{code:g}" for code in NEGATIVE_CODES]))


def _parse_quantities(source: SourceTable, column: str) -> _Quantities:
    stripped, units = strip_units(source, column)
    return _Quantities(*try_parse_numbers(stripped, column), units)


def _is_group_names(source: SourceTable, column: str, quantities: _Quantities) -> bool:
    """Return whether the quantities repeat or stand beside a control, as in 10 mg, 20 mg, placebo."""
    values, is_text, units = quantities
    if not (units and is_text.any()):
        return False
    is_repeated = 2 * values.drop_nulls().n_unique() <= values.count() and values.n_unique() <= _MAX_GROUPS
    return is_repeated or source.get_text(column).str.contains(_CONTROL_GROUP).any()


def _convert_quantities(source: SourceTable, column: str, quantities: _Quantities) -> tuple[pl.Series, Notes]:
    """Return the numbers in the covariate's unit. Codes for a missing value are null."""
    notes = validate_numbers(source, column, quantities.values, quantities.is_text)
    values, sentinel_notes = mask_sentinels(quantities.values, column)
    if quantities.units:
        factor, unit = compute_covariate_factor(source, column, quantities.units)
        values *= factor
        notes[f"values of {column!r} read as numbers in {unit!r}"] = values.count()
    return values, notes + sentinel_notes
