"""Converting readings and doses to one unit per name, where a table has a column of units."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from jumpflow import limits
from jumpflow.data.names import normalize_name
from jumpflow.data.records import Notes
from jumpflow.data.time_axis import SECONDS_PER_UNIT, TimeAxis
from jumpflow.errors import cite_parameter
from jumpflow.tables.source import SourceTable

_PREFIXES = {"": 1, "k": 1e3, "d": 0.1, "c": 0.01, "m": 1e-3, "u": 1e-6, "mc": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_PREFIXES |= {"kilo": 1e3, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
_BASE_UNITS = {
    "g": "g gram grams",
    "l": "l liter liters litre litres",
    "mol": "mol mole moles",
    "u": "u iu unit units",
    "eq": "eq",
    "pa": "pa",
    "bar": "bar",
}
_SYMBOLS = {
    prefix + spelling: (base, scale)
    for base, spellings in _BASE_UNITS.items()
    for spelling in spellings.split()
    for prefix, scale in _PREFIXES.items()
}
_MEGA_SYMBOLS = {"MU": ("u", 1e6), "MIU": ("u", 1e6), "MPa": ("pa", 1e6)}
_MOLAR_PATTERN = re.compile(r"^([munp])M$")
_RATE_SUFFIX_PATTERN = re.compile(rf"(?i) *(?:/| per ) *[\d.]* *(?:{'|'.join(SECONDS_PER_UNIT)})(?=/|$)")
_TERM_PATTERN = re.compile(r"(\d+(?:\.\d+)?)? *(\D.*)")


@dataclass(frozen=True)
class Unit:
    """A multiple of a quotient of base units.

    Attributes:
        dimension: The numerator's base unit, then the sorted denominators' other than time.
        scale: The size in those base units.
        seconds: The unit of time in the denominator, if the unit is a rate's.
    """

    dimension: tuple[str, ...]
    scale: float
    seconds: float | None


class UnitFactors(NamedTuple):
    """The factors, by row, that convert a value or an amount, and a rate."""

    amounts: pl.Series
    rates: pl.Series
    notes: Notes


def parse_unit(text: str) -> Unit:
    """Parse a unit such as `mcg/kg/min`. An unknown symbol is a base unit of its own."""
    text = unicodedata.normalize("NFKC", text).replace("\u03bc", "u")
    numerator, *denominators = re.split(r" */ *| +per +", _MOLAR_PATTERN.sub(r"\1mol/L", text))
    (base, scale), bases, seconds = _parse_term(numerator), list[str](), None
    for denominator in denominators:
        denominator_base, size = _parse_term(denominator)
        if seconds is None and denominator_base.lower() in SECONDS_PER_UNIT and denominator_base != "m":
            seconds = size * SECONDS_PER_UNIT[denominator_base.lower()]
        else:
            bases, scale = [*bases, denominator_base], scale / size
    return Unit((base, *sorted(bases)), scale, seconds)


def find_unit_column(source: SourceTable) -> str | None:
    """Return the column of units. A column `units` of numbers holds amounts instead."""
    if not (column := source.find_column("unit")) or source.frame[column].dtype.is_numeric():
        return None
    cells = source.take_first_rows(1000).get_nullable_text(column).drop_nulls()
    return None if len(cells) and cells.str.contains(r"^[-+\d.,]+$").all() else column


def list_unit_counts(source: SourceTable, rows: pl.LazyFrame | None = None) -> list[tuple[str, str, int]]:
    """Return the name, unit and row count of each pair in `rows`, which default to those of `source`."""
    if source.kind not in ("observations", "interventions") or not (column := find_unit_column(source)):
        return []
    if name_column := source.find_column("variable" if source.kind == "observations" else "name"):
        name = pl.col(name_column).cast(pl.String)
    elif source.find_column("amount") or source.find_column("rate"):
        name = pl.lit("dose")
    else:
        name = pl.lit(next(iter(source.list_other_columns("id", "date", "time", "unit")), ""))
    counts = (source.frame.lazy() if rows is None else rows).group_by(name.alias("name"), unit=pl.col(column)).len()
    frame = counts.collect(engine="streaming")
    units = replace(source, frame=frame).get_nullable_text("unit")
    return frame.with_columns(units).drop_nulls().rows()


def normalize_unit_keys(units: dict[str, str]) -> dict[str, str]:
    """Return `Layout.units` with `normalize_name` applied to its keys."""
    return {normalize_name(key): unit for key, unit in units.items()}


def select_units(kind: str, counts: Iterable[tuple[str, str, int]], stored_units: dict[str, str]) -> dict[str, str]:
    """Return `Layout.units`: `stored_units`, and for each other name its most frequent unit, or else the smallest."""
    totals = Counter[tuple[str, str]]()
    for name, unit, count in counts:
        totals[_format_key(kind, name), unit] += count
    ranked = sorted(totals, key=lambda pair: (totals[pair], -parse_unit(pair[1]).scale, pair[1]))
    return dict(ranked) | normalize_unit_keys(stored_units)


def share_units(sources: list[SourceTable], kind: str) -> list[SourceTable]:
    """Return `sources`, which are of one `kind`, with the same `Layout.units`."""
    if not (counts := [count for source in sources for count in list_unit_counts(source)]):
        return sources
    units = select_units(kind, counts, sources[0].layout.units)
    return [replace(source, layout=replace(source.layout, units=units)) for source in sources]


def compute_unit_factors(
    source: SourceTable, names: pl.Series, axis: TimeAxis, is_rate: pl.Series | None = None
) -> UnitFactors | None:
    """Return the factors to each name's unit, or `None` without a column of units.

    Args:
        is_rate: For doses, the rows that have a rate. Rates are converted to the axis' unit of time, if it is known.
    """
    if not (column := find_unit_column(source)):
        return None
    kind = "observations" if is_rate is None else "interventions"
    rows = pl.DataFrame({"name": names, "unit": source.get_nullable_text(column)})
    rows = rows.with_columns(is_rate=False if is_rate is None else is_rate)
    groups = rows.with_row_index().group_by("name", "unit", "is_rate", maintain_order=True)
    groups_frame = groups.agg(pl.first("index"), pl.len())
    limits.check_limit("categories", groups_frame["unit"].n_unique(), f"Check that {column!r} has units.", source.name)
    counts = groups_frame.drop_nulls("unit").select("name", "unit", "len").rows()
    targets, notes = select_units(kind, counts, source.layout.units), Counter[str]()
    seconds = axis.seconds_per_unit if axis.unit_name and is_rate is not None else None
    factors, converted_names = [], set()
    for name, text, has_rate, index, count in groups_frame.iter_rows():
        target = targets.get(_format_key(kind, name), "")
        factor = (1.0, 1.0) if text is None else _divide_units(parse_unit(text), parse_unit(target), seconds, has_rate)
        if factor is None:
            source.raise_for_row(index, column, _format_unit_conflict(name, text, target, column, seconds, has_rate))
        if factor != (1, 1):
            converted_names.add(name)
            per_time = f" per {axis.unit_name}" if seconds and has_rate else ""
            label = _RATE_SUFFIX_PATTERN.sub("", target) if seconds and parse_unit(target).seconds else target
            notes[f"rows of {name} converted from {text} to {label}{per_time}"] += count
        factors.append(factor)
    is_ambiguous = rows["unit"].is_null() & rows["name"].is_in(list(converted_names))
    source.raise_for_invalid_rows(is_ambiguous, column, "the unit is missing, and other rows' units vary. Fill it in.")
    factor_frame = pl.DataFrame(factors, {"amounts": pl.Float64, "rates": pl.Float64}, orient="row")
    keys = ["name", "unit", "is_rate"]
    by_row = rows.join(groups_frame.hstack(factor_frame), keys, "left", nulls_equal=True, maintain_order="left")
    return UnitFactors(by_row["amounts"], by_row["rates"], notes)


def _parse_term(text: str) -> tuple[str, float]:
    """Return the base unit and the size of a term such as `mg` or `100 mL`."""
    match = _TERM_PATTERN.fullmatch(text)
    multiple, symbol = (float(match[1] or 1) or 1, match[2]) if match else (1, text)
    # In a short unknown symbol the letter case is significant, as in mW and MW.
    unknown = (symbol if len(symbol) <= 2 else symbol.lower(), 1)
    base, scale = _MEGA_SYMBOLS.get(symbol) or _SYMBOLS.get(symbol.lower(), unknown)
    return base, multiple * scale


def _divide_units(unit: Unit, target: Unit, seconds: float | None, is_rate: bool) -> tuple[float, float] | None:
    """Return the factors of an amount and a rate, or `None` if there are none. `seconds` is the axis' unit of time."""
    if unit.dimension != target.dimension:
        return None
    if seconds:
        if unit.seconds and not is_rate:
            return None
        amount_time_factor, rate_time_factor = 1.0, seconds / (unit.seconds or seconds)
    elif bool(unit.seconds) != bool(target.seconds):
        return None
    else:
        rate_time_factor = (target.seconds or 1) / (unit.seconds or 1)
        amount_time_factor = 1.0 if is_rate else rate_time_factor
    ratio = float(f"{unit.scale / target.scale:.12g}")  # Removes the rounding error of quotients of powers of ten.
    return ratio * amount_time_factor, ratio * rate_time_factor


def _format_unit_conflict(name: str, text: str, target: str, column: str, seconds: float | None, is_rate: bool) -> str:
    unit, ignore_option = parse_unit(text), cite_parameter("ignore", [column])
    if unit.dimension != parse_unit(target).dimension:
        return (
            f"{{cell}} cannot be converted to {target!r}, the unit of {name!r} in other rows or in the model. Convert "
            f"the row or give it another name. If the column does not hold units, pass {ignore_option}."
        )
    if seconds and not is_rate:
        return "{cell} is the unit of a rate, but the row has an amount. Enter a rate, or the unit of one dose."
    parameter = cite_parameter("time_unit")
    return f"{{cell}} and {target!r} differ by a unit of time. Correct one, or for doses set {parameter}."


def _format_key(kind: str, name: str) -> str:
    return f"{kind}.{normalize_name(name)}"
