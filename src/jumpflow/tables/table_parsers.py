"""Parsing tables of observations, interventions, static covariates and labels."""

from collections import Counter

import numpy as np
import polars as pl

from jumpflow.data.names import match_name, unify_spellings
from jumpflow.data.records import DOSES, READINGS, DoseMode, KnownNames, Notes, Records, conform_to_schema, repeat_value
from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.tables.covariate_parser import parse_covariates
from jumpflow.tables.dose_schedule import parse_schedule, repeat_doses
from jumpflow.tables.layout import SCHEDULE_ROLES
from jumpflow.tables.name_parser import NameParser
from jumpflow.tables.number_parser import parse_numbers, parse_readings
from jumpflow.tables.source import SourceTable
from jumpflow.tables.time_parser import TimeParser
from jumpflow.tables.units import compute_unit_factors, find_unit_column
from jumpflow.tables.unused_columns import (
    check_unused_columns,
    count_skipped_columns,
    is_remark_column,
    list_unused_columns,
)

KEY_ROLES = ("id", "date", "time")
_DOSE_ROLES = ("amount", "rate", "duration")
_LONG_DOSE_ROLES = (*KEY_ROLES, "name", "unit", *_DOSE_ROLES, *SCHEDULE_ROLES)
_DURATION_WITHOUT_DOSE = "the row has a duration but no dose. Enter the rate or amount, or remove the row."


def parse_keys(source: SourceTable, axis: TimeAxis) -> tuple[pl.DataFrame, TimeAxis, Notes]:
    """Return each row's `id` and numeric `time`, the resolved axis, and the notes."""
    ids = source.get_required_text(source.require_column("id"))
    times = TimeParser(axis).parse_times(source, source.require_column("time"))
    return pl.DataFrame({"id": ids, "time": times.numbers}), times.axis, times.notes


def parse_observations(source: SourceTable, axis: TimeAxis, known_names: KnownNames) -> Records:
    """Return the readings of a long or wide table."""
    keys, axis, key_notes = parse_keys(source, axis)
    name_parser = NameParser("variable", known_names.variables)
    if variable_column := source.find_column("variable"):
        rows, notes = _parse_long_readings(source, variable_column, keys, axis, name_parser)
    elif all(map(source.find_column, ("name", "value"))) and len(source.list_other_columns(*KEY_ROLES)) > 1:
        parameter = cite_parameter("columns", {"variable": "name"})
        raise TableError(f"{source.name}: the table looks long, but has no column 'variable'. Pass {parameter}.")
    else:
        rows, notes = unpivot_wide_table(source, keys, axis, name_parser)
    readings = conform_to_schema(rows.rename({"name": "variable"}), READINGS)
    return Records(axis, readings=readings, extra_ids=[keys["id"]], notes=key_notes + notes)


def parse_interventions(source: SourceTable, axis: TimeAxis, known_names: KnownNames) -> Records:
    """Return the doses of a long or wide table."""
    keys, axis, key_notes = parse_keys(source, axis)
    doses, notes = parse_doses(source, keys, axis, known_names)
    return Records(axis, doses=doses, extra_ids=[keys["id"]], notes=key_notes + notes)


def parse_static(source: SourceTable, axis: TimeAxis, known_names: KnownNames) -> Records:
    """Return one row of covariates per id."""
    ids = source.get_required_text(source.require_column("id"))
    covariates, notes = parse_covariates(source, source.list_other_columns("id"), known_names.numeric_covariates)
    table = _deduplicate_ids(source, pl.DataFrame([ids.alias("id"), *covariates]))
    return Records(axis, covariates=table.with_columns(time=-np.inf), notes=notes)


def parse_labels(source: SourceTable) -> pl.DataFrame:
    """Return `id` and `label`. Integer and boolean labels keep their type, and any others become text."""
    ids, column = source.get_required_text(source.require_column("id")), source.require_column("label")
    text, cells = source.get_required_text(column), source.frame[column]
    numbers = text.cast(pl.Float64, strict=False)
    if not numbers.has_nulls():
        message = "{cell} is not a whole number, so the labels are measurements. A classifier needs class labels."
        source.raise_for_invalid_rows(numbers % 1 != 0, column, message)
    labels = cells if cells.dtype.is_integer() or cells.dtype == pl.Boolean else unify_spellings(text)
    return _deduplicate_ids(source, pl.DataFrame({"id": ids, "label": labels}))


def parse_doses(
    source: SourceTable, keys: pl.DataFrame, axis: TimeAxis, known_names: KnownNames
) -> tuple[pl.DataFrame, Notes]:
    """Return the doses of a long or wide table, whose rows have the ids and times in `keys`."""
    name_parser = NameParser("intervention", known_names.interventions)
    amount_column, rate_column, duration_column = map(source.find_column, _DOSE_ROLES)
    if not (amount_column or rate_column):
        return _parse_wide_doses(source, keys, axis, name_parser)
    rows, notes = parse_numeric_roles(source, keys, axis, _DOSE_ROLES, duration_roles=("duration",))
    if rows["amount"].has_nulls() and rows["rate"].has_nulls():
        has_dose = rows["amount"].is_not_null() | rows["rate"].is_not_null()
        source.raise_for_invalid_rows(
            (rows["duration"] > 0) & ~has_dose, rate_column or amount_column or "", _DURATION_WITHOUT_DOSE
        )
        notes += Counter({"rows with an empty dose skipped": int((~has_dose).sum())})
        source, rows = source.filter_rows(has_dose), rows.filter(has_dose)
    rows = rows.hstack([_parse_dose_names(source, name_parser).alias("name")])
    notes += check_unused_columns(source, *_list_usable_roles(source, _LONG_DOSE_ROLES))
    if factors := compute_unit_factors(source, rows["name"], axis, rows["rate"].is_not_null()):
        rows = rows.with_columns(pl.col("amount") * factors.amounts, pl.col("rate") * factors.rates)
        notes += factors.notes
    rows, schedule_notes = parse_schedule(source, rows, axis)
    rows = normalize_doses(
        source, rows, amount_column or rate_column or "", rate_column or amount_column or "", duration_column or ""
    )
    return conform_to_schema(repeat_doses(rows), DOSES), notes + schedule_notes


def parse_numeric_roles(
    source: SourceTable, keys: pl.DataFrame, axis: TimeAxis, roles: tuple[str, ...], duration_roles: tuple[str, ...]
) -> tuple[pl.DataFrame, Notes]:
    """Return `keys` with a numeric column for each of `roles`, which is null if `source` lacks the role."""
    columns = dict.fromkeys(roles, repeat_value(None, len(keys), pl.Float64))
    notes = Counter[str]()
    for role in roles:
        if column := source.find_column(role):
            parse_column = TimeParser(axis).parse_durations if role in duration_roles else parse_numbers
            columns[role], column_notes = parse_column(source, column)
            notes += column_notes
    return keys.hstack([values.alias(role) for role, values in columns.items()]), notes


def normalize_doses(
    source: SourceTable, rows: pl.DataFrame, amount_column: str, rate_column: str, duration_column: str
) -> pl.DataFrame:
    """Convert `amount`, `rate` and `duration` to an impulse's `amount`, or to a `rate` with an optional `end`.

    Errors cite the three columns of `source`.
    """
    amounts, rates, durations = map(rows.get_column, _DOSE_ROLES)
    if not (rates.count() or durations.count()):  # Every dose is an impulse.
        return rows.with_columns(end=pl.lit(None, pl.Float64), mode=int(DoseMode.DEFAULT))
    source.raise_for_invalid_rows(
        durations < 0,
        duration_column,
        "{cell} is negative. Enter how long the infusion ran, or leave the cell empty for an impulse.",
    )
    source.raise_for_invalid_rows(
        (durations > 0) & amounts.is_null() & rates.is_null(),
        rate_column,
        _DURATION_WITHOUT_DOSE,
    )
    source.raise_for_invalid_rows(
        (amounts * rates < 0) | ((amounts == 0) & (rates != 0)),
        amount_column,
        "the amount {cell} conflicts with this row's rate. Give both the same sign, or leave one empty.",
    )
    source.raise_for_invalid_rows(
        (rates != 0) & (durations > 0) & ((rates * durations - amounts).abs() > 0.01 * amounts.abs()),
        amount_column,
        "{cell} is not the rate times the duration. Correct it, or keep two of the three.",
    )
    time, amount, rate, duration = map(pl.col, ("time", *_DOSE_ROLES))
    span = pl.when(amount.is_null() | (duration > 0)).then(duration).when(rate != 0).then(amount / rate)
    # An infusion whose end is within rounding error of its start is an impulse.
    is_impulse = (span <= time.abs() * 1e-12).fill_null(amount.is_not_null())
    return rows.with_columns(
        amount=pl.when(is_impulse).then(amount.fill_null(rate * duration)),
        rate=pl.when(~is_impulse).then(pl.when(amount.is_null()).then(rate).otherwise(amount / span)),
        end=pl.when(~is_impulse).then(time + span),
        mode=pl.when(amount != 0, rate != 0).then(int(DoseMode.FIXED_RATE)).otherwise(int(DoseMode.DEFAULT)),
    )


def _parse_dose_names(source: SourceTable, name_parser: NameParser) -> pl.Series:
    if column := source.find_column("name"):
        return name_parser.parse_column(source, column)
    if other_columns := list_unused_columns(source, *_LONG_DOSE_ROLES):
        remedy = f"Pass {cite_parameter('columns', {'name': 'NAME'})} or {cite_parameter('ignore')}"
        raise TableError(f"{source.name}: no column 'name'. {remedy} for {format_name_list(other_columns)}.")
    name = name_parser.single_name or name_parser.parse_header(source, "dose")
    return repeat_value(name, len(source.frame), pl.String)


def _parse_long_readings(
    source: SourceTable, variable_column: str, keys: pl.DataFrame, axis: TimeAxis, name_parser: NameParser
) -> tuple[pl.DataFrame, Notes]:
    # Trimming the names would cost a pass over the column, and limits are matched whatever the spacing.
    names = source.frame[variable_column]
    names = names if names.dtype == pl.String else source.get_text(variable_column)
    values, censored, notes = parse_readings(source, source.require_column("value"), names)
    roles = _list_usable_roles(source, (*KEY_ROLES, "variable", "value", "unit", "lloq", "uloq"))
    notes += check_unused_columns(source, *roles) + Counter({"empty readings skipped": values.null_count()})
    rows = keys.hstack([values.alias("value"), censored.alias("censored")])
    if values.has_nulls():
        source, rows = source.filter_rows(values.is_not_null()), rows.drop_nulls("value")
    rows = rows.hstack([name_parser.parse_column(source, variable_column).alias("name")])
    rows, unit_notes = _convert_values(source, rows, axis, name_parser)
    return rows, notes + unit_notes


def _parse_wide_doses(
    source: SourceTable, keys: pl.DataFrame, axis: TimeAxis, name_parser: NameParser
) -> tuple[pl.DataFrame, Notes]:
    # An intervention may itself be named `count` or `frequency`, so only a plan's other columns are a schedule.
    end_column, _, *repeat_columns = (
        column
        if (column := source.find_column(role)) and not match_name(column, name_parser.known_names or [])
        else None
        for role in SCHEDULE_ROLES
    )
    if source.find_column("name") or source.find_column("duration") or end_column:
        source.require_column("amount")
    notes = Counter[str]()
    if source.kind == "plan" and any(repeat_columns):
        keys, notes = parse_schedule(source.drop_columns(*source.list_other_columns("interval", "count")), keys, axis)
        source = source.drop_columns(*repeat_columns)
    rows, value_notes = unpivot_wide_table(source, keys, axis, name_parser)
    return conform_to_schema(repeat_doses(rows.rename({"value": "amount"})), DOSES), notes + value_notes


def unpivot_wide_table(
    source: SourceTable, keys: pl.DataFrame, axis: TimeAxis, name_parser: NameParser
) -> tuple[pl.DataFrame, Notes]:
    """Return one row of `keys` with `value, censored, name` per nonempty cell."""
    columns = source.list_other_columns(*_list_usable_roles(source, (*KEY_ROLES, "unit")))
    remark_columns = [column for column in columns if is_remark_column(source, column)]
    columns = [name for name in columns if name not in remark_columns]
    notes = count_skipped_columns(source, remark_columns)
    name_parser.check_count(source, len(columns), "Keep fewer columns.")
    if len(columns) > 1 and (unit_column := find_unit_column(source)):
        raise TableError(
            f"{source.name}: the column {unit_column!r} could be the unit of any of {format_name_list(columns)}. Use "
            f"a long table, or pass {cite_parameter('ignore', [unit_column])}."
        )
    empty_cells = {"value": pl.lit(None, pl.Float64), "censored": pl.lit(0, pl.Int8), "name": pl.lit(None, pl.String)}
    frames = [keys.clear().with_columns(**empty_cells)]
    for column in columns:
        if source.kind == "observations":
            values, censored, column_notes = parse_readings(source, column, column)
        else:
            values, column_notes = parse_numbers(source, column)
            censored = repeat_value(0, len(keys), pl.Int8)
        notes += column_notes
        if len(rows := keys.with_columns(value=values, censored=censored).drop_nulls("value")):
            rows = rows.with_columns(name=pl.lit(name_parser.parse_header(source, column)))
            if len(columns) == 1 and find_unit_column(source):
                rows, unit_notes = _convert_values(source.filter_rows(values.is_not_null()), rows, axis, name_parser)
                notes += unit_notes
            frames.append(rows)
    return pl.concat(frames), notes


def _convert_values(
    source: SourceTable, rows: pl.DataFrame, axis: TimeAxis, name_parser: NameParser
) -> tuple[pl.DataFrame, Notes]:
    """Return `rows` with each `value` in the unit of its `name`."""
    is_rate = repeat_value(False, len(rows), pl.Boolean) if name_parser.kind == "intervention" else None
    if factors := compute_unit_factors(source, rows["name"], axis, is_rate):
        return rows.with_columns(pl.col("value") * factors.amounts), factors.notes
    return rows, Counter()


def _list_usable_roles(source: SourceTable, roles: tuple[str, ...]) -> list[str]:
    """Return `roles`, without `unit` if that column holds numbers."""
    return [role for role in roles if role != "unit" or find_unit_column(source)]


def _deduplicate_ids(source: SourceTable, table: pl.DataFrame) -> pl.DataFrame:
    """Drop duplicate rows, and raise `TableError` if an id has rows that differ."""
    if table["id"].n_unique() == len(table):
        return table
    is_first = table.select(pl.struct(pl.all()).is_first_distinct()).to_series()
    message = "{cell} already has a different row. Keep one row per id."
    source.raise_for_invalid_rows(is_first & ~table["id"].is_first_distinct(), source.require_column("id"), message)
    return table.filter(is_first)
