"""Parsing cells as numbers, with a decimal point or comma, and as readings, which may be censored."""

import math
import re
import string
from collections import Counter
from typing import Literal

import numpy as np
import polars as pl

from jumpflow.data.names import match_name
from jumpflow.data.records import Notes, repeat_value
from jumpflow.data.sentinels import mask_sentinel_readings
from jumpflow.errors import cite_parameter
from jumpflow.tables.source import SourceTable, mask_cells

LIMIT_OPTIONS_BY_CODE: dict[int, Literal["lloq", "uloq"]] = {1: "lloq", -1: "uloq"}
_MAX_MAGNITUDE = 1e30
_DECIMAL_MARK_SAMPLE_ROWS = 2000
_DECIMAL_FRACTION = re.compile(r"\.\d\d?$")
_GROUPED_NUMBER = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$"
_LIMIT_NUMBER = r"[-+\u2212]?[.,]?\d[\d.,'\u2019\s]*(?:e[+-]?\d+)?"
_CENSORING_PATTERNS = {
    code: rf"(?i)^(?:(?:{sign})?\s*(?:{words})|(?:{sign})\s*(?:{limits})|"
    rf"(?:(?:{words})\s*)?\(?(?:{sign})\s*\(?({_LIMIT_NUMBER})\)?)$"
    for code, sign, words, limits in (
        (1, "<=?|≤|below|less than", "bl?loq|blq|bql|blod|bld|bdl|low?", "l?loq|l?lod|l?lq|ql"),
        (-1, ">=?|≥|above|greater than", "au?loq|alq|aql|high|hi", "u?loq|ulq|ql"),
    )
}
"""By `censored` code. The first group is the limit, if the cell has one."""


def parse_readings(source: SourceTable, column: str, variables: str | pl.Series) -> tuple[pl.Series, pl.Series, Notes]:
    """Return the values of `column`, their `censored` codes (1 below a limit, -1 above, else 0), and the notes.

    A censored reading's value is its limit: the cell's own, as in `<40`, or else the result of `get_limits`.

    Args:
        variables: The variable of every row, or one name per row.
    """
    values, is_text = try_parse_numbers(source, column)
    censored = repeat_value(0, len(values), pl.Int8)
    if is_text.any():
        rows = is_text.arg_true()
        names = variables if isinstance(variables, str) else variables.gather(rows)
        limits, codes = _parse_censored_cells(source, column, is_text, names)
        values, censored = values.scatter(rows, limits), censored.scatter(rows, codes)
        is_text &= censored == 0
    notes = validate_numbers(source, column, values, is_text)
    values, sentinel_notes = mask_sentinel_readings(values, variables)
    return values, censored, notes + sentinel_notes


def get_limits(source: SourceTable, option: Literal["lloq", "uloq"], variables: str | pl.Series) -> pl.Series:
    """Return each row's limit of quantification, from the column named `option` or else the layout. Null if none."""
    limits: dict[str, float] = getattr(source.layout, option)
    names = repeat_value(variables, len(source.frame), pl.String) if isinstance(variables, str) else variables
    names = names.cast(pl.String).fill_null("")
    by_name = {name: limits.get(match_name(name, list(limits)) or "") for name in names.unique()}
    defaults = names.replace_strict(by_name, default=None, return_dtype=pl.Float64).cast(pl.Float64)
    column = source.find_column(option)
    return parse_numbers(source, column)[0].fill_null(defaults) if column else defaults


def parse_numbers(source: SourceTable, column: str) -> tuple[pl.Series, Notes]:
    """Return `column` as finite numbers, null where missing. Any other text raises `TableError`."""
    values, is_text = try_parse_numbers(source, column)
    return values, validate_numbers(source, column, values, is_text)


def check_magnitudes(source: SourceTable, column: str, values: pl.Series) -> None:
    """Raise `TableError` if one of `values` is infinite, or too large for 32-bit arithmetic."""
    source.raise_for_invalid_rows(
        (values > _MAX_MAGNITUDE) | (values < -_MAX_MAGNITUDE),
        column,
        "{cell} is infinite or too large. Correct it, or leave the cell empty.",
    )


def validate_numbers(source: SourceTable, column: str, values: pl.Series, is_text: pl.Series) -> Notes:
    """Raise `TableError` for text or an infinite value, and count the cells that `Layout.missing` matches."""
    if source.kind == "observations" and not values.count() and column in source.list_other_columns("time", "value"):
        remedy = f"Pass {cite_parameter('ignore', [column])}, or move it to {cite_parameter('static')}."
        source.raise_for_invalid_rows(is_text, column, "{cell} is text, and the column has no numbers. " + remedy)
    source.raise_for_invalid_rows(is_text, column, _format_not_a_number)
    check_magnitudes(source, column, values)
    if not (missing_texts := source.layout.missing_texts):
        return Counter()
    missing_count = int(source.get_text(column).str.to_lowercase().is_in(missing_texts).sum())
    return Counter({"cells declared as missing values": missing_count})


def try_parse_numbers(source: SourceTable, column: str) -> tuple[pl.Series, pl.Series]:
    """Return `column` as numbers, and a mask of the cells that are neither a number nor missing."""
    cells = source.frame[column]
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        values = cells.cast(pl.Float64)
    else:
        cells = cells if cells.dtype == pl.String else source.get_text(column)
        values = cells.cast(pl.Float64, strict=False)
        has_decimal_point = source.separator in ("", ",", " ") and source.layout.decimal != ","
        if (
            values.null_count() > cells.null_count()
            or not has_decimal_point
            or _may_group_thousands(source, cells, values)
        ):
            cells = source.get_nullable_text(column)
            # A column of words needs no search for its decimal mark.
            if values.count() or cells.str.contains_any(list(string.digits)).any():
                values = _parse_localized_numbers(source, column, cells)
    has_text = values.null_count() > cells.null_count()
    is_text = values.is_null() & cells.is_not_null() if has_text else repeat_value(False, len(values), pl.Boolean)
    values = values.fill_nan(None) if math.isnan(values.sum()) else values
    if source.layout.missing:
        missing_codes = pl.Series(source.layout.missing, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
        values = mask_cells(values, values.is_in(missing_codes.to_list()))
    return values, is_text


def _parse_censored_cells(
    source: SourceTable, column: str, is_text: pl.Series, variables: str | pl.Series
) -> tuple[pl.Series, pl.Series]:
    """Return the limit and the `censored` code of each row where `is_text` is true. Other text has the code 0."""
    text = source.get_text(column)
    subset, cells = source.filter_rows(is_text), text.filter(is_text)
    codes = repeat_value(0, len(cells), pl.Int8)
    limit_text = repeat_value(None, len(cells), pl.String)
    for code, pattern in _CENSORING_PATTERNS.items():
        codes = codes.set(cells.str.contains(pattern), code)
        limit_text = limit_text.fill_null(cells.str.extract(pattern))
    limits = limit_text.cast(pl.Float64, strict=False)
    if limit_text.count():  # The other cells of the column determine the decimal mark.
        numbers = source.assign_column(column, text.scatter(is_text.arg_true(), limit_text))
        limits = parse_numbers(numbers, column)[0].filter(is_text)
    for code, option in LIMIT_OPTIONS_BY_CODE.items():
        if (needs_limit := (codes == code) & limits.is_null()).any():
            limits = get_limits(subset, option, variables).zip_with(needs_limit, limits)
            if len(indices := (needs_limit & limits.is_null()).arg_true()):
                variable = variables if isinstance(variables, str) else variables[indices[0]]
                parameter = cite_parameter(option, {variable or "": "LIMIT"})
                message = (
                    f"{{cell}} is a censored reading, but has no limit. Pass {parameter}, "
                    f"or {cite_parameter('missing', [cells[indices[0]]])} if it means not measured."
                )
                subset.raise_for_row(indices[0], column, message, len(indices) - 1)
    return limits, codes


def _may_group_thousands(source: SourceTable, cells: pl.Series, values: pl.Series) -> bool:
    """Return whether every point in `cells`, which were cast to `values`, may be a thousands mark: 1.200 beside 950."""
    maximum = values.max()
    if source.layout.decimal or source.layout.is_legacy or not (isinstance(maximum, float) and 100 <= maximum < 1000):
        return False
    if any(_DECIMAL_FRACTION.search(cell or "") for cell in cells.head(10)):
        return False
    has_point = cells.str.contains(".", literal=True)
    if not has_point.any():
        return False
    grouped, integers = cells.filter(has_point & values.is_not_null()), values.filter(~has_point & (values > 0))
    if grouped.is_empty() or integers.is_empty() or not grouped.str.contains(_GROUPED_NUMBER).all():
        return False
    typical = float(np.median(integers.to_numpy()))
    is_closer = typical > math.sqrt(1000) * np.median(grouped.cast(pl.Float64).abs().to_numpy())
    # A program that writes 950 writes 1.2, so a trailing zero is evidence. Only text files have other marks.
    return bool(is_closer) and (grouped.str.ends_with("0").any() or (bool(source.separator) and typical >= 100))


def _format_not_a_number(cell: str) -> str:
    parameter = cite_parameter("missing", [cell])
    return f"{cell!r} is not a number. Correct it, or pass {parameter} if it means not measured."


def _build_number_pattern(decimal_mark: str) -> str:
    group_mark = r"[. '’\u00a0\u202f]" if decimal_mark == "," else r"[, '’\u00a0\u202f]"  # noqa: RUF001
    return rf"^[+-]?(?:[1-9]\d{{0,2}}(?:{group_mark}\d{{3}})+|\d*)(?:[{decimal_mark}]\d*)?(?:[eE][+-]?\d+)?$"


def _parse_localized_numbers(source: SourceTable, column: str, cells: pl.Series) -> pl.Series:
    cells = cells.str.replace("\u2212", "-", literal=True)
    decimal_mark = source.layout.decimal or _infer_decimal_mark(source, column, cells)
    digits = cells.str.replace_all(rf"[^\deE+\-{decimal_mark}]", "").str.replace(",", ".", literal=True)
    return mask_cells(digits, ~cells.str.contains(_build_number_pattern(decimal_mark))).cast(pl.Float64, strict=False)


def _infer_decimal_mark(source: SourceTable, column: str, cells: pl.Series) -> str:
    """Return the majority mark of the column, or else of the table. Only forms like 1,234 and 1.234 are ambiguous."""
    sample = source.frame.head(_DECIMAL_MARK_SAMPLE_ROWS).select(pl.col(pl.String).str.strip_chars())
    for texts in (cells, pl.concat([cells.head(0), *sample])):
        fits_point, fits_comma = (texts.str.contains(_build_number_pattern(mark)) for mark in ".,")
        if point_margin := int((fits_point & ~fits_comma).sum()) - int((fits_comma & ~fits_point).sum()):
            return "." if point_margin > 0 else ","
    ambiguous_mark = "[.,]" if source.separator == ";" else ","
    is_ambiguous = cells.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:{ambiguous_mark}\d{{3}})+$")
    if _may_group_thousands(source, cells, cells.cast(pl.Float64, strict=False)):
        is_ambiguous = cells.str.contains(".", literal=True)
    remedy = f"Pass {cite_parameter('decimal', '.')} or {cite_parameter('decimal', ',')}"
    source.raise_for_invalid_rows(is_ambiguous, column, "{cell} has either a decimal or a thousands mark. " + remedy)
    return "."
