"""A summary of how a set of tables is interpreted, available before any training."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from jumpflow.data.merging import find_duplicate_doses, find_similar_ids, merge_duplicates
from jumpflow.data.records import Records
from jumpflow.data.sentinels import list_suspected_sentinels
from jumpflow.data.statistics import compute_dose_totals
from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.formatting import MAX_ROWS, format_name_list, format_section, replace_control_characters
from jumpflow.tables.column_usage import describe_columns
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, find_implied_labels, load_labels, parse_sources
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.tables.readers import Table
from jumpflow.tables.source import SourceTable
from jumpflow.tables.table_parsers import parse_keys

SECTIONS = ("tables", "variables", "interventions", "covariates", "classes", "per_subject")
_TIME = pl.col("time")
_TOTAL_AMOUNT = pl.col("total").sum().round_sig_figs(12)


@dataclass(frozen=True)
class InspectionResult:
    """Counts of the records, before duplicates are averaged. Print it, or read `facts`.

    Attributes:
        facts: JSON-serializable values, as the `inspect` command prints them. Spans are in the unit of the times.
        records: The input of `jumpflow.plots.timelines`.
    """

    facts: dict[str, Any]
    records: Records

    def __repr__(self) -> str:
        facts = self.facts
        lines = ["{subjects:,} subjects, {readings:,} readings, {doses:,} doses".format(**facts)]
        for name in ("time_ranges", *SECTIONS):
            lines += format_section(name.replace("_", " ").capitalize(), facts[name], digits=7)
        lines += ["", "Columns", *_format_columns(facts["columns"])]
        if sentinels := [f"  {row['count']:,} of {row['value']:g} in {row['name']!r}" for row in facts["sentinels"]]:
            lines += ["", "Suspected codes for a missing value, used as numbers unless declared as missing", *sentinels]
        if notes := [f"  {count:,} {note}" for note, count in facts["notes"].items()]:
            lines += ["", "Merged, skipped or added", *notes]
        if warnings := [f"  {warning['message']}: {format_name_list(warning['ids'])}" for warning in facts["warnings"]]:
            lines += ["", "Check", *warnings]
        return "\n".join(map(replace_control_characters, lines))


def inspect(
    observations: Table | None = None,
    interventions: Table | None = None,
    static: Table | None = None,
    *,
    events: Table | None = None,
    labels: Table | None = None,
    layout: Layout | None = None,
) -> InspectionResult:
    """Read tables as `fit` would, and count their records.

    A table is a path, a pattern of file names, a pandas, Polars or Arrow table, or a list of these.

    Args:
        observations: Readings: `id`, `time`, and either one column per variable or `variable` and `value`.
        interventions: Doses: `id`, `time`, `name`, `amount` or `rate`, and optionally `duration`.
        static: Covariates: `id`, then numbers or categories.
        events: A NONMEM-style table of readings, doses and covariates.
        labels: `id` and `label`. By default, those in a `.ts` file or in the files that `layout` maps.
        layout: Options for reading the tables.

    Returns:
        The counts, notes and warnings. Print the result, or read its `facts` dictionary.

    Raises:
        TableError: If a table is invalid. The message names the file, row and column.
        LimitError: If a table exceeds a size limit.
        JumpflowError: If there is no table, or `layout` has an unknown time unit or zone.
    """
    inputs = InputTables(observations, interventions, static, events)
    config = ReaderConfig(layout or Layout())
    if not (sources := inputs.open_sources(config.layout)):
        parameters = f"{cite_parameter('observations')}, {cite_parameter('events')}"
        raise JumpflowError(f"There is nothing to inspect. Give {parameters}, or a directory with a mapping.")
    records = parse_sources(sources, config)
    classes = []
    labels = find_implied_labels(inputs, config.layout) if labels is None else labels
    if labels is not None:
        records, label_table = load_labels(labels, records, config.layout)
        classes = label_table.group_by(name="label").len("subjects").sort("name").to_dicts()
    return describe_records(records, sources, classes)


def describe_records(records: Records, sources: list[SourceTable], classes: list[dict[str, Any]]) -> InspectionResult:
    """Summarize the unmerged `records` of `sources`. `classes` has a `name` and a count of `subjects` per class."""
    readings, doses, covariates = records.readings, compute_dose_totals(records), records.covariates
    times = readings.select("id", "time").unique().sort("id", "time").with_columns(interval=_TIME.diff().over("id"))
    spans = times.group_by("id").agg(time_count=pl.len(), span=_TIME.max() - _TIME.min(), first_time=_TIME.min())
    distributions = {"reading times": spans["time_count"], "span": spans["span"], "gap": times["interval"]}
    ids_by_warning = _find_suspect_doses(doses, spans, times["interval"].max()) | _find_suspect_repeats(records)
    facts = {
        "subjects": len(records.ids),
        "readings": len(readings),
        "doses": len(doses),
        "times": records.time_axis.kind,
        "time_ranges": _describe_time_ranges(records),
        "tables": [_describe_table(source, records.time_axis) for source in sources],
        "columns": [
            {"table": source.name, "kind": source.kind} | column
            for source in sources
            for column in describe_columns(source, records)
        ],
        "variables": _describe_variables(readings),
        "interventions": _describe_interventions(doses),
        "covariates": [_describe_covariate(covariates, name) for name in covariates.drop("id", "time").columns],
        "sentinels": _list_sentinels(records),
        "classes": classes,
        "per_subject": [
            {"name": name, "min": values.min(), "median": values.median(), "max": values.max(), "sum": values.sum()}
            for name, values in distributions.items()
            if values.count()
        ],
        "notes": dict(merge_duplicates(records).notes),
        "warnings": [{"message": message, "ids": ids} for message, ids in ids_by_warning.items() if ids],
        "by_subject": _describe_subjects(records, doses),
    }
    return InspectionResult(facts, records)


def _format_columns(columns: list[dict[str, str]]) -> list[str]:
    """Return one line for each kind of table and use. A column with a role is shown with it, unless they match."""
    groups = defaultdict[str, dict[str, None]](dict)
    for column in columns:
        name, use = column["name"], column["use"]
        if use in ("covariate", "ignored", "excluded"):
            label = f"excluded as {column['reason']}" if "reason" in column else use.replace("covariate", "covariates")
        else:
            label, name = "used", name if use in (name.lower(), "variable", "intervention") else f"{name} ({use})"
        groups[f"{column['kind']}, {label}"][name] = None
    return [f"  {label}: {format_name_list(names, MAX_ROWS)}" for label, names in groups.items()]


def _describe_time_ranges(records: Records) -> list[dict[str, Any]]:
    """Return the `first` and `last` time of the readings and of the doses, as numbers or as ISO 8601 text."""
    rows = []
    for name, table in (("readings", records.readings), ("doses", records.doses)):
        if len(table):
            times = records.time_axis.format_times(np.array([table["time"].min(), table["time"].max()]))
            first, last = (time.isoformat() if records.time_axis.is_datetime else time for time in times)
            rows.append({"name": name, "first": first, "last": last})
    return rows


def _list_sentinels(records: Records) -> list[dict[str, Any]]:
    """Return the `name`, `value` and `count` of each suspected code that remains in a variable or covariate."""
    exact = records.readings.select("variable", "value").filter(records.readings["censored"] == 0)
    variables = [rows["value"].alias(name) for (name,), rows in exact.partition_by("variable", as_dict=True).items()]
    covariates = [cells.drop_nulls() for cells in records.covariates.drop("id", "time") if cells.dtype.is_numeric()]
    return [
        {"name": values.name, "value": code, "count": int((values == code).sum())}
        for values in (*variables, *covariates)
        for code in list_suspected_sentinels(values)
    ]


def _describe_table(source: SourceTable, axis: TimeAxis) -> dict[str, Any]:
    """Return the table's counts. `repeats` is the number of rows with the id, time and name of an earlier row."""
    counts = {"name": source.name, "kind": source.kind, "rows": len(source.frame), "columns": source.column_count}
    if source.kind in ("static", "events"):
        return counts
    keys, _, _ = parse_keys(source, axis)
    name_column = source.find_column("name" if source.kind == "interventions" else "variable")
    keys = keys.with_columns(name=source.get_text(name_column) if name_column else None)
    name_count = {"names": keys["name"].drop_nulls().n_unique()} if name_column else {}
    return counts | {"negative_times": (keys["time"] < 0).sum(), "repeats": len(keys) - keys.n_unique()} | name_count


def _describe_variables(readings: pl.DataFrame) -> list[dict[str, Any]]:
    value = pl.col("value")
    summary = readings.group_by(name="variable").agg(
        readings=pl.len(),
        subjects=pl.col("id").n_unique(),
        censored=(pl.col("censored") != 0).sum(),
        zero=(value == 0).sum(),
        min=value.min(),
        median=value.median(),
        max=value.max(),
    )
    return summary.sort("name").to_dicts()


def _describe_interventions(doses: pl.DataFrame) -> list[dict[str, Any]]:
    is_infusion = pl.col("rate").is_not_null() & ~pl.col("is_held")
    durations = (pl.col("end") - _TIME).filter(is_infusion)
    summary = doses.group_by("name").agg(
        doses=pl.len(),
        subjects=pl.col("id").n_unique(),
        impulses=pl.col("amount").count(),
        infusions=is_infusion.sum(),
        held_rates=pl.col("is_held").sum(),
        zero=(pl.coalesce("amount", "rate") == 0).sum(),
        total=_TOTAL_AMOUNT,
        shortest=durations.min(),
        longest=durations.max(),
    )
    return summary.sort("name").to_dicts()


def _describe_covariate(covariates: pl.DataFrame, name: str) -> dict[str, Any]:
    value_counts = covariates.group_by("id").agg(pl.col(name).drop_nulls().n_unique())[name]
    values, is_numeric = covariates[name].drop_nulls(), covariates[name].dtype.is_numeric()
    return {
        "name": name,
        "kind": "number" if is_numeric else "category",
        "distinct": values.n_unique(),
        "missing": (value_counts == 0).sum(),
        "changing": (value_counts > 1).sum(),
        "min": values.min() if is_numeric else None,
        "max": values.max() if is_numeric else None,
        "levels": None if is_numeric else format_name_list(values.unique().sort(), 4),
    }


def _describe_subjects(records: Records, doses: pl.DataFrame) -> dict[str, Any]:
    subjects: dict[str, Any] = {subject: {"readings": {}, "doses": {}, "totals": {}} for subject in records.ids}
    for subject, variable, count in records.readings.group_by("id", "variable").len().sort("variable").iter_rows():
        subjects[subject]["readings"][variable] = count
    dose_counts = doses.group_by("id", "name").agg(pl.len(), _TOTAL_AMOUNT).sort("name")
    for subject, name, count, total in dose_counts.iter_rows():
        subjects[subject]["doses"][name], subjects[subject]["totals"][name] = count, total
    return subjects


def _find_suspect_repeats(records: Records) -> dict[str, list[str]]:
    """Return the affected ids by warning."""
    duplicated_ids = find_duplicate_doses(records.doses)["id"].unique().sort().to_list()
    return {
        "Doses that duplicate another exactly, and add to it (remove the row if it is a copy)": duplicated_ids,
        "Ids that differ only in spelling, and are separate series": find_similar_ids(records),
    }


def _find_suspect_doses(doses: pl.DataFrame, spans: pl.DataFrame, max_interval: Any) -> dict[str, list[str]]:
    """Return ids by warning. A dose is far from the readings beyond both twice their span and `max_interval`."""
    rows, first_time, span = doses.join(spans, "id", "left"), pl.col("first_time"), pl.col("span")
    distance = pl.max_horizontal(first_time - _TIME, _TIME - first_time - span)
    rules = {
        "Doses for an id with no readings (a new patient, or a mistyped id)": first_time.is_null(),
        "Doses far outside the readings in time": distance > pl.max_horizontal(2 * span, max_interval or float("inf")),
    }
    return {message: rows.filter(rule)["id"].unique().sort().to_list() for message, rule in rules.items()}
