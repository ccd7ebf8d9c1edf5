"""Naming the interventions and variables of an event table by compartment, administration, route and DVID."""

import polars as pl

from jumpflow.data.names import match_name
from jumpflow.data.records import repeat_value
from jumpflow.errors import cite_parameter
from jumpflow.tables.event_columns import find_convention_column
from jumpflow.tables.name_parser import NameParser
from jumpflow.tables.source import SourceTable
from jumpflow.tables.units import parse_unit

_DEFAULT_COMPARTMENTS = {"(default)": "0", "(obs)": "0"}  # As rxode2's `et()` writes them.
_INTRAVENOUS_PATTERN = r"^(?:iv|inf|infusion|iv[ _-]?(?:bolus|inf|infusion)|bolus)$"
_INTEGER_PATTERN = r"^(\d+)$"


def parse_codes(source: SourceTable, column: str) -> pl.Series:
    """Return `column` as text in which each whole number has one spelling: `2.0` and `2.0000E+00` are `2`."""
    cells = source.frame[column]
    distinct = cells.unique().to_frame()
    text = SourceTable(source.name, source.kind, distinct, source.row_numbers, source.layout).get_nullable_text(column)
    numbers = text.str.replace(r",(0+)$", ".$1").cast(pl.Float64, strict=False)
    integers = numbers.cast(pl.Int32, strict=False)
    codes = integers.cast(pl.String).zip_with((numbers == integers).fill_null(False), text)
    if cells.dtype != pl.String:
        cells, distinct = cells.cast(pl.String), distinct.cast(pl.String)
    return cells.replace_strict(distinct[column], codes, default=None, return_dtype=pl.String)


def find_route_column(source: SourceTable) -> str | None:
    """Return Monolix's ADM if it stands beside CMT, or else Pumas's route."""
    column = find_convention_column(source, "adm", "admid", "administrationid")
    return column if column and column != source.find_column("cmt") else find_convention_column(source, "route")


def reject_negative_compartments(source: SourceTable, rows: pl.DataFrame) -> None:
    """Raise `TableError` for a negative CMT, except on a reset, where NONMEM ignores it."""
    if column := source.find_column("cmt"):
        is_negative = source.frame[column].cast(pl.String).str.contains(r"^\s*[-\u2212]\s*[1-9a-zA-Z]")
        if is_negative.any():
            message = "{cell} means turning a compartment off, which is not supported. Use EVID 3 to empty them all."
            is_negative &= source.get_nullable_text(column).is_not_null() & (rows["evid"] != 3)
            source.raise_for_invalid_rows(is_negative, column, message)


def reject_mixed_units(source: SourceTable, names: pl.Series, *headers: str) -> None:
    """Raise `TableError` if a name has several units in the first of `headers`, or else in a column UNIT."""
    if not (column := find_convention_column(source, *headers, "unit", "units")):
        return
    pairs = pl.DataFrame({"name": names, "unit": source.get_nullable_text(column)}).with_row_index().drop_nulls()
    first_units: dict[str, str] = {}
    for index, name, unit in pairs.unique(["name", "unit"], keep="first", maintain_order=True).iter_rows():
        if parse_unit(first_units.setdefault(name, unit)) != parse_unit(unit):
            remedy = f"Convert the rows to one unit, or pass {cite_parameter('covariates', [column])} if it is no unit."
            source.raise_for_row(
                index, column, f"{name!r} is in {{cell}} here, but in {first_units[name]!r} above. {remedy}"
            )


def parse_dose_names(source: SourceTable, rows: pl.DataFrame, name_parser: NameParser) -> tuple[pl.Series, bool]:
    """Return each dose's name, and whether the names include the route.

    A numbered compartment is `cmt 1`, a named one keeps its text, and a row with neither is `dose`. A compartment that
    is dosed by several routes has one name per route.
    """
    column, compartments = source.find_column("cmt"), rows["compartment"]
    verbatim_text, default_name = compartments, name_parser.single_name or "dose"
    if column:
        verbatim_text = source.get_nullable_text(column).fill_null(compartments)
        codes = parse_codes(source, column).replace(_DEFAULT_COMPARTMENTS)
        is_named = ~codes.str.contains(_INTEGER_PATTERN).fill_null(True)
        compartments = codes.zip_with(is_named, compartments.fill_null(codes))
        if compartments.str.contains(r"^[1-9]\d*$").any() or "cmt 1" in (name_parser.known_names or []):
            compartments = compartments.fill_null("1").replace("0", "1")  # The default dose compartment.
        compartments = compartments.replace("0", None if name_parser.single_name else "1")
    names = plain_names = compartments.str.replace(_INTEGER_PATTERN, "cmt $1").fill_null(default_name)
    if route_column := find_route_column(source):
        names = _append_routes(source, route_column, names, compartments.is_null(), name_parser)
    verbatim_names = verbatim_text.str.replace(r"^(\d+)(?:[.,]0+)?$", "cmt $1").fill_null(default_name)
    parsed_names = _match_names(source, column or source.require_column("time"), names, verbatim_names, name_parser)
    return parsed_names, not names.equals(plain_names)


def parse_variables(source: SourceTable, rows: pl.DataFrame, dv_column: str, name_parser: NameParser) -> pl.Series:
    """Return each reading's variable: its DVID, else its compartment if there are several, else `dv_column`."""
    if rows.is_empty():
        return pl.Series(dtype=pl.String)
    if column := source.find_column("dvid"):
        text = source.get_required_text(column)
        return _match_names(source, column, parse_codes(source, column).fill_null(text), text, name_parser)
    default_name = name_parser.single_name or dv_column
    if not (column := source.find_column("cmt")):
        return repeat_value(name_parser.parse_header(source, default_name), len(rows), pl.String)

    def name_compartments(compartments: pl.Series) -> pl.Series:
        is_single_variable = name_parser.single_name and compartments.n_unique() == 1
        if is_single_variable or not (name_parser.known_names or compartments.drop_nulls().n_unique() > 1):
            return repeat_value(default_name, len(compartments), pl.String)
        return ("cmt " + compartments).fill_null(dv_column)

    compartments = parse_codes(source, column).replace(_DEFAULT_COMPARTMENTS)
    if "cmt 0" not in (name_parser.known_names or []):
        compartments = _resolve_default_compartment(source, rows, column, compartments)
    names = name_compartments(compartments)
    verbatim_names = name_compartments(source.get_nullable_text(column)) if name_parser.known_names else names
    return _match_names(source, dv_column, names, verbatim_names, name_parser)


def _resolve_default_compartment(
    source: SourceTable, rows: pl.DataFrame, column: str, compartments: pl.Series
) -> pl.Series:
    """Replace 0 and empty cells with the only other compartment, if that can be a model's central compartment."""
    is_zero, explicit = compartments.eq_missing("0"), set(compartments.unique()) - {"0", None}
    if len(explicit) == 1 and (is_default := is_zero | compartments.is_null()).any():
        (compartment,) = explicit
        is_central = compartment in ("1", "2") or not compartment.isdecimal()
        keys = rows.select("id", "time", is_default=is_default)
        is_simultaneous = keys.n_unique() > keys.n_unique(["id", "time"])
        if not is_zero.any() or (is_central and not is_simultaneous):
            return repeat_value(compartment, len(compartments), pl.String)
    if explicit:
        message = "{cell} is the default compartment, which the other readings do not identify. Enter its number."
        source.raise_for_invalid_rows(is_zero, column, message)
    return compartments


def _append_routes(
    source: SourceTable, column: str, names: pl.Series, is_unnamed: pl.Series, name_parser: NameParser
) -> pl.Series:
    """Return names such as `cmt 1 adm 2` or `oral` where one name has several routes, or where the model has them."""
    # A bolus and an infusion into a vein are one intervention: RATE or DUR tells them apart.
    routes = parse_codes(source, column).str.to_lowercase().str.replace(_INTRAVENOUS_PATTERN, "iv")
    prefix = "route" if column.lower() == "route" else "adm"
    routes = routes.str.replace(_INTEGER_PATTERN, f"{prefix} $1")
    routed_names = routes.zip_with(is_unnamed, names + " " + routes).fill_null(names)
    if (known_names := name_parser.known_names) is None:
        table = pl.DataFrame({"name": names, "route": routes})
        is_routed = table.select(pl.col("route").drop_nulls().n_unique().over("name") > 1).to_series()
    else:
        is_routed = _is_known(routed_names, known_names) | ~_is_known(names, known_names)
    return routed_names.zip_with(is_routed, names)


def _match_names(
    source: SourceTable, column: str, names: pl.Series, verbatim_names: pl.Series, name_parser: NameParser
) -> pl.Series:
    """Match `names` to the model's. A model that only knows a cell's own spelling, such as `cmt 2.0`, keeps it."""
    if (known_names := name_parser.known_names) and not names.equals(verbatim_names):
        matches_verbatim = _is_known(verbatim_names, known_names) & ~_is_known(names, known_names)
        names = verbatim_names.zip_with(matches_verbatim, names)
    return name_parser.parse_column(source.assign_column(column, names), column)


def _is_known(names: pl.Series, known_names: list[str]) -> pl.Series:
    return names.is_in([name for name in names.unique() if match_name(name, known_names)])
