"""Covariates whose cells state a unit, such as `70 kg`."""

import re
from dataclasses import replace

import polars as pl

from jumpflow.data.names import build_name_key, normalize_name
from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.tables.source import SourceTable
from jumpflow.tables.units import Unit, normalize_unit_keys, parse_unit

_UNITS = (
    r"[kmµun]?g|kgs|lbs?|oz|[cm]?m|m[2²]|in|ft|[dm]?l|y|yrs?|years?|months?|weeks?|"
    r"days?|h|min|%|°[cf]|bpm|mmhg|kpa|bar"
)
_QUANTITY_PATTERN = rf"(?i)^\s*([-+]?[.,]?\d(?:[\d.,' ]*\d)?)\s*({_UNITS}|[\pL%]+/[\pL\d/.² ]+?)\s*$"
_SAMPLE_ROWS = 5000


def share_covariate_units(sources: list[SourceTable]) -> list[SourceTable]:
    """Return `sources` with the first unit that each covariate states added to `Layout.units`, unless it has one."""
    units: dict[str, str] = {}
    for source in sources:
        if source.kind in ("static", "events"):
            for column in source.list_other_columns("id", "date", "time", "dur", "ii"):
                for unit in _list_units(source.frame[column].head(_SAMPLE_ROWS)):
                    units.setdefault(_format_key(column), unit)
    if not units:
        return sources
    return [
        replace(each, layout=replace(each.layout, units=units | normalize_unit_keys(each.layout.units)))
        for each in sources
    ]


def strip_units(source: SourceTable, column: str) -> tuple[SourceTable, list[str]]:
    """Return `source` with `70 kg` as `70` in `column`, and the distinct units that were removed."""
    cells = source.frame[column]
    if cells.dtype == pl.String and cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return source, []
    if not (units := _list_units(cells)):
        return source, []
    return source.assign_column(column, source.get_text(column).str.replace(_QUANTITY_PATTERN, "$1")), units


def compute_covariate_factor(source: SourceTable, column: str, units: list[str]) -> tuple[float, str]:
    """Return the factor from the one unit in `units` to the covariate's unit in `Layout.units`, and the latter."""
    location = f"{source.name}, column {column!r}"
    if len(units) > 1:
        raise TableError(
            f"{location}: the numbers have the units {format_name_list(units)}. "
            f"Convert them to one unit, or pass {cite_parameter('categories', [column])}."
        )
    target_text = normalize_unit_keys(source.layout.units).get(_format_key(column), units[0])
    unit, target = map(_parse_covariate_unit, (units[0], target_text))
    if (unit.dimension, unit.seconds) != (target.dimension, target.seconds):
        raise TableError(
            f"{location}: the numbers are in {units[0]!r}, but the model's or another table's are in {target_text!r}. "
            "Convert them."
        )
    return unit.scale / target.scale, target_text


def _list_units(cells: pl.Series) -> list[str]:
    """Return one spelling of each unit in `cells`."""
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return []
    texts = cells.unique(maintain_order=True).cast(pl.String).str.extract(_QUANTITY_PATTERN, 2).drop_nulls()
    spellings: dict[Unit, str] = {}
    for text in dict.fromkeys(texts):
        spellings.setdefault(_parse_covariate_unit(text), text)
    return list(spellings.values())


def _parse_covariate_unit(text: str) -> Unit:
    """As `parse_unit`, whatever the letter case, number and abbreviation: `Years` is `y`."""
    return parse_unit(re.sub(r"^y(?:ea)?r$", "y", build_name_key(text).removesuffix("s")))


def _format_key(column: str) -> str:
    return f"covariates.{normalize_name(column)}"
