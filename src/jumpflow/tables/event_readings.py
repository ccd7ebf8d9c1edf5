"""Parsing the observation rows of an event table, with their censoring columns."""

from collections import Counter

import polars as pl

from jumpflow.data.records import READINGS, Notes, conform_to_schema, repeat_value
from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.event_columns import filter_events, list_response_columns
from jumpflow.tables.event_names import parse_variables, reject_mixed_units
from jumpflow.tables.name_parser import NameParser
from jumpflow.tables.number_parser import LIMIT_OPTIONS_BY_CODE, get_limits, parse_numbers, parse_readings
from jumpflow.tables.source import SourceTable

_FLAG_TEXTS = {
    **dict.fromkeys(("y", "yes", "t", "true", "blq", "bql", "bloq", "left"), "1"),
    **dict.fromkeys(("n", "no", "f", "false", "none"), "0"),
    "right": "-1",
}
_VALUE, _CENSORED = pl.col("value"), pl.col("censored")


def parse_event_readings(
    source: SourceTable, rows: pl.DataFrame, name_parser: NameParser
) -> tuple[pl.DataFrame, list[pl.Series], Notes]:
    """Return the readings, each response column's values by row of `source`, and the notes."""
    is_observation, row_count = rows["evid"] == 0, len(rows)
    columns = list_response_columns(source)
    if not columns and not (is_observation & (rows["mdv"] == 0)).any():
        return READINGS.to_frame(), [], Counter()
    columns = columns or [source.require_column("dv")]
    if len(columns) > 1 and (shared_column := source.find_column("dvid") or source.find_column("cens")):
        remedy = f"Name one with {cite_parameter('columns', {'dv': columns[0]})}."
        raise TableError(f"{source.name}: {shared_column!r} cannot describe several columns of readings. {remedy}")
    rows = rows.select("id", "time", "order", "mdv", index=pl.int_range(row_count))
    source, rows = filter_events(source, rows, is_observation & (rows["mdv"] % 100 == 0))
    rows, notes = _parse_censoring_flags(source, rows)
    frames, responses = [], []
    for column in columns:
        readings, column_notes = _parse_column(source, rows, column, name_parser, is_only_column=len(columns) == 1)
        frames.append(readings)
        responses.append(repeat_value(None, row_count, pl.Float64).scatter(readings["index"], readings["value"]))
        notes += column_notes
    used_count = len(frames[0]) if len(frames) == 1 else pl.concat(frames)["index"].n_unique()
    notes += Counter({"empty readings skipped": int(is_observation.sum()) - used_count})
    return pl.concat(conform_to_schema(frame, READINGS) for frame in frames), responses, notes


def _parse_censoring_flags(source: SourceTable, rows: pl.DataFrame) -> tuple[pl.DataFrame, Notes]:
    """Add `cens`: the first flag that is not 0, if the table has both CENS and BLQ."""
    rows, notes = rows.with_columns(cens=0.0), Counter[str]()
    for column in dict.fromkeys(filter(None, map(source.find_header, source.layout.list_headers("events", "cens")))):
        cells = source.frame[column]
        if cells.dtype == pl.String and cells.cast(pl.Int8, strict=False).null_count() > cells.null_count():
            cells = source.get_text(column).str.to_lowercase().replace(_FLAG_TEXTS)
        flags, flag_notes = parse_numbers(source.assign_column(column, cells), column)
        source.raise_for_invalid_rows(~flags.is_in([-1.0, 0.0, 1.0]), column, "CENS is 0, 1 or -1, not {cell}.")
        rows = rows.with_columns(cens=pl.when(pl.col("cens") == 0).then(flags.fill_null(0)).otherwise("cens"))
        notes += flag_notes
    if limit_column := source.find_column("limit"):
        is_infinite = source.get_text(limit_column).str.contains(r"(?i)^[+-]?inf(?:inity)?$").fill_null(False)
        finite_cells = pl.when(~is_infinite).then(source.frame[limit_column])
        has_limit = parse_numbers(source.assign_column(limit_column, finite_cells), limit_column)[0].fill_null(0) != 0
        message = "censoring within an interval is not supported. Leave LIMIT empty or 0."
        source.raise_for_invalid_rows(has_limit & (rows["cens"] != 0), limit_column, message)
        notes["LIMIT values of uncensored readings ignored"] = int(has_limit.sum())
    return rows, notes


def _parse_column(
    source: SourceTable, rows: pl.DataFrame, column: str, name_parser: NameParser, is_only_column: bool
) -> tuple[pl.DataFrame, Notes]:
    """Return the rows that have a reading in `column`, with `variable`, `value` and `censored`."""
    is_present = source.get_nullable_text(column).is_not_null() | (rows["cens"] != 0)
    declared_count = (
        int(source.get_text(column).str.to_lowercase().is_in(source.layout.missing_texts).sum())
        if source.layout.missing
        else 0
    )
    source, rows = filter_events(source, rows, is_present)
    if is_only_column:
        variables = parse_variables(source, rows, column, name_parser)
        reject_mixed_units(source, variables, "dvunit", "dvunits", "dvu")
    else:
        variables = repeat_value(name_parser.parse_header(source, column), len(rows), pl.String)
    values, codes, notes = parse_readings(source, column, variables)
    rows = rows.with_columns(
        variable=variables, value=values, censored=pl.when(codes != 0).then(codes).otherwise("cens")
    )
    if rows["censored"].ne(0).any():
        rows = _apply_limits(source, rows, column)
    return rows.drop_nulls("value"), notes + Counter({"cells declared as missing values": declared_count})


def _apply_limits(source: SourceTable, rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """Give each censored reading its limit: from the LLOQ or ULOQ column, else its cell, else the layout."""
    # A flagged 0 is a filler, unless negative values show that the variable is on a scale where 0 can be a limit.
    is_filler = (_CENSORED == 1) & (_VALUE == 0) & (_VALUE.min().over("variable") >= 0)
    rows = rows.with_columns(value=pl.when(~is_filler).then(_VALUE))
    for code, option in LIMIT_OPTIONS_BY_CODE.items():
        limits = get_limits(source, option, rows["variable"])
        if limit_column := source.find_column(option):
            limits = parse_numbers(source, limit_column)[0].fill_null(rows["value"]).fill_null(limits)
        else:
            limits = rows["value"].fill_null(limits)
        rows = rows.with_columns(value=pl.when(_CENSORED.eq(code)).then(limits).otherwise(_VALUE))
        remedy = f"Enter the limit here or in {option.upper()}, or pass {cite_parameter(option, {'': 'LIMIT'})}."
        lacks_limit = (rows["censored"] == code) & rows["value"].is_null()
        source.raise_for_invalid_rows(lacks_limit, column, f"the reading is censored, but has no limit. {remedy}")
    return rows
