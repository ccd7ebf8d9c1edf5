"""Reading Medtronic CareLink exports, whose sections each have a header, as one table of delivered insulin."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from jumpflow.data.records import repeat_value
from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import TableError
from jumpflow.tables.delimited import read_text
from jumpflow.tables.header import apply_header
from jumpflow.tables.layout import Layout
from jumpflow.tables.number_parser import parse_numbers
from jumpflow.tables.readers import translate_read_errors
from jumpflow.tables.source import SourceTable
from jumpflow.tables.time_parser import TimeParser

_HEADER_PATTERN = re.compile(r'"?Index"?([,;\t])')
_BASAL, _BOLUS, _BOLUS_DURATION = "Basal Rate (U/h)", "Bolus Volume Delivered (U)", "Bolus Duration (h:mm:ss)"
_ROW = "jumpflow: row"
_MAX_BOLUS_HOURS = 9  # A pump extends a bolus over 8 hours at most, and reuses bolus numbers.
_RETURN_TOLERANCE_HOURS = 2 / 60  # The return to the scheduled rate is logged this close to a temporary rate's end.
_TIME_PARSER = TimeParser(TimeAxis(time_unit="h"))


def read_carelink_export(path: Path, kind: str, layout: Layout) -> SourceTable:
    """Return the rows of all sections. For interventions, they are in order of time and describe what was delivered."""
    with translate_read_errors(path):
        source = _read_sections(path, kind, layout)
    if kind != "interventions" or source.frame.is_empty():
        return source
    hours = _TIME_PARSER.parse_times(source, source.require_column("time")).numbers
    # Exports list the newest row first, which also orders the rows of one second.
    is_descending = (hours.diff() < 0).sum() >= (hours.diff() > 0).sum()
    keys = pl.DataFrame({"hours": hours, "row": source.row_numbers}).with_row_index()
    order = keys.sort("hours", "row", descending=[False, is_descending])["index"]
    source, hours = replace(source, frame=source.frame[order], row_numbers=source.row_numbers[order]), hours[order]
    return _convert_boluses(_convert_basal_rates(source, hours), hours)


def _read_sections(path: Path, kind: str, layout: Layout) -> SourceTable:
    lines = read_text(path).split("\n")
    headers = {index: match[1] for index, line in enumerate(lines) if (match := _HEADER_PATTERN.match(line))}
    if not headers:
        raise TableError(f"{path} is not a CareLink export: no line starts with the column 'Index'.")
    sections = []
    for (start, separator), end in zip(headers.items(), [*list(headers)[1:], len(lines)], strict=True):
        text = "\n".join(lines[start:end]).encode()
        section = pl.read_csv(text, separator=separator, infer_schema=False, truncate_ragged_lines=True)
        is_divider = pl.col("Index").str.starts_with("--").fill_null(False)
        is_empty = pl.all_horizontal(pl.exclude(_ROW).str.strip_chars().fill_null("") == "")
        sections.append(section.with_row_index(_ROW, start + 2).filter(~is_divider, ~is_empty))
    frame = pl.concat(sections, how="diagonal")
    # No number has a thousands mark, so 3,000 is three units.
    has_decimal_comma = frame.select(pl.any_horizontal(pl.exclude(_ROW).str.contains(r"^\d+,\d+$").any())).item()
    layout = replace(layout, decimal=layout.decimal or ("," if has_decimal_comma else "."))
    source = SourceTable(str(path), kind, frame.drop(_ROW), frame[_ROW].cast(pl.Int64), layout, separator)
    return apply_header(source, [header.replace("(hh:mm:ss)", "(h:mm:ss)") for header in source.frame.columns])


def _convert_basal_rates(source: SourceTable, hours: pl.Series) -> SourceTable:
    """Apply percentage temporary rates and suspensions, which the logged rate does not always show."""
    if not (column := source.find_header(_BASAL)):
        return source
    rates, temporary_type = parse_numbers(source, column)[0], _get_cells(source, "Temp Basal Type").str.to_lowercase()
    is_suspended = _get_cells(source, "Suspend").str.to_uppercase() != "NORMAL_PUMPING"
    effective = pl.lit(rates).forward_fill()
    if (is_percent := temporary_type == "percent").any():
        percents = parse_numbers(source, source.require_header("Temp Basal Amount"))[0]
        durations = _TIME_PARSER.parse_durations(source, source.require_header("Temp Basal Duration (h:mm:ss)"))[0]
        factor = pl.when(is_percent).then(percents / 100).when(~is_percent).then(1).forward_fill()
        is_active = pl.lit(hours) < pl.lit(hours + durations - _RETURN_TOLERANCE_HOURS).forward_fill()
        effective *= pl.when(is_active).then(factor).otherwise(1)
    effective = pl.when(is_suspended.forward_fill()).then(0).otherwise(effective)
    is_change = rates.is_not_null() | temporary_type.is_not_null() | is_suspended.is_not_null()
    is_last = pl.when(is_change).then(hours).is_last_distinct()
    return source.assign_column(column, pl.when(is_last, is_change).then(effective))


def _convert_boluses(source: SourceTable, hours: pl.Series) -> SourceTable:
    """Move each delivered bolus to its start, and set daily totals of automatic insulin apart."""
    if not (column := source.find_header(_BOLUS)):
        return source
    delivered, numbers = source.get_text(column), _get_cells(source, "Bolus Number")
    # A bolus is logged when it is programmed, and again with the delivered amount when it ends.
    bolus_key = [numbers.alias("number"), _get_cells(source, "Bolus Type").alias("type")]
    is_programmed = delivered.is_null() & _get_cells(source, "Bolus Volume Selected (U)").is_not_null()
    start_index = pl.when(is_programmed).then(pl.int_range(pl.len()))
    starts = pl.DataFrame(bolus_key).with_columns(start=start_index)
    start = starts.select(pl.col("start").forward_fill().over("number", "type")).to_series()
    has_start = delivered.is_not_null() & numbers.is_not_null() & (hours - hours.gather(start) < _MAX_BOLUS_HOURS)
    for key_column in map(source.require_column, ("date", "time")):
        cells = source.frame[key_column]
        source = source.assign_column(key_column, pl.when(has_start).then(cells.gather(start)).otherwise(cells))
    is_daily = (_get_cells(source, "Bolus Source") == "CLOSED_LOOP_AUTO_INSULIN").fill_null(False)
    source = source.assign_column(_BOLUS_DURATION, _get_cells(source, _BOLUS_DURATION).set(is_daily, "24:00:00"))
    source = source.assign_column("Daily Auto Insulin (U)", delivered.set(~is_daily, None))
    return source.assign_column(column, delivered.set(is_daily, None))


def _get_cells(source: SourceTable, header: str) -> pl.Series:
    """Return the text of a column, or nulls if this pump's export lacks it."""
    if column := source.find_header(header):
        return source.get_text(column)
    return repeat_value(None, len(source.frame), pl.String)
