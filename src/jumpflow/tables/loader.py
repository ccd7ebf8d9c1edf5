"""Loading a set of tables as records, with an optional query or labels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from jumpflow import limits
from jumpflow.data.merging import merge_duplicates, unify_names
from jumpflow.data.queries import QueryTable
from jumpflow.data.records import Records
from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.covariate_parser import join_covariates
from jumpflow.tables.date_parser import infer_date_order
from jumpflow.tables.file_mapping import locate_tables, open_sources
from jumpflow.tables.id_spellings import check_ids_match
from jumpflow.tables.input_sources import collect_units, is_rereadable, open_inputs
from jumpflow.tables.layout import INPUT_KINDS, READING_KINDS, Layout
from jumpflow.tables.nonmem import parse_event_table
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.tables.readers import Table, is_directory, is_path, open_table
from jumpflow.tables.sktime_format import has_class_labels, is_ts_file
from jumpflow.tables.source import SourceTable
from jumpflow.tables.table_parsers import parse_interventions, parse_labels, parse_observations, parse_static
from jumpflow.tables.time_parser import TimeParser

_PARSERS = {
    "observations": parse_observations,
    "interventions": parse_interventions,
    "static": parse_static,
    "events": parse_event_table,
}


class InputTables(NamedTuple):
    """The tables of one call. A field may also be a list of tables, or a pattern of file names."""

    observations: Table | None = None
    interventions: Table | None = None
    static: Table | None = None
    events: Table | None = None

    def expand_directory(self, layout: Layout) -> "InputTables":
        """If the only input is a directory, use it for every kind of table that `layout` has a mapping for."""
        tables = [table for table in self if table is not None]
        mapped_kinds = {mapping.kind for mapping in layout.exports}
        if len(tables) == 1 and is_directory(tables[0]) and mapped_kinds & READING_KINDS:
            return InputTables(*(tables[0] if kind in mapped_kinds else None for kind in INPUT_KINDS))
        return self

    def open_sources(self, layout: Layout) -> list[SourceTable]:
        return open_inputs(self.expand_directory(layout)._asdict(), layout)


def load_records(inputs: InputTables, config: ReaderConfig) -> Records:
    """Read and validate the tables, and average duplicate records."""
    sources = inputs.open_sources(config.layout)
    is_doses_omitted = not any(source.kind in ("interventions", "events") for source in sources)
    return replace(merge_duplicates(parse_sources(sources, config)), is_doses_omitted=is_doses_omitted)


def parse_sources(sources: list[SourceTable], config: ReaderConfig) -> Records:
    """Return all records of `sources`, including duplicates. Each is parsed with the axis that the previous returns."""
    axis, timed_sources = config.time_axis, [source for source in sources if source.kind != "static"]
    parts = [Records(infer_date_order(timed_sources, axis) if len(timed_sources) > 1 else axis)]
    for source in sources:
        parts.append(_PARSERS[source.kind](source, parts[-1].time_axis, config.known_names))
    file_notes = sum({source.name: source.notes for source in sources}.values(), Counter[str]())
    records = Records(
        parts[-1].time_axis,
        readings=pl.concat(part.readings for part in parts),
        doses=pl.concat(part.doses for part in parts),
        covariates=join_covariates([part.covariates for part in parts]),
        resets=pl.concat(part.resets for part in parts),
        steady_states=pl.concat(part.steady_states for part in parts),
        extra_ids=[ids.unique(maintain_order=True) for part in parts for ids in part.extra_ids],
        notes=sum((part.notes for part in parts), file_notes),
    )
    table_counts = (sum(len(getattr(part, name)) > 0 for part in parts) for name in ("readings", "doses"))
    if max(table_counts) > 1 and config.known_names.variables is None:
        records = unify_names(records)
    return replace(records, id_type=_infer_id_type(records, sources), units=collect_units(sources))


def load_query(table: Table, records: Records, layout: Layout) -> tuple[Records, QueryTable]:
    """Return `records` with the query's ids and resolved time axis, and the query."""
    source = open_table(table, "query", layout)
    limits.check_limit("queries", len(source.frame), "Split the query into several calls.", source.name)
    if not source.find_column("id") and len(records.ids) == 1:
        source = source.assign_column("id", records.ids.cast(records.id_type).new_from_index(0, len(source.frame)))
    id_column = source.require_column("id")
    time_column = source.find_column("time") or source.find_column("date") or source.require_column("time")
    ids, times = source.get_required_text(id_column), TimeParser(records.time_axis).parse_times(source, time_column)
    if not layout.is_legacy:
        check_ids_match([source], set(records.ids))
    id_cells, time_cells = source.frame[id_column], source.frame[time_column]
    is_converted = time_cells.dtype == pl.String or source.find_column("date") not in (None, time_column)
    output_keys = {
        "id": ids if id_cells.dtype == pl.String else id_cells,
        "time": times.values if is_converted else time_cells,
    }
    query = QueryTable(ids, times.numbers, pl.DataFrame(output_keys))
    return replace(records, time_axis=times.axis, extra_ids=[*records.extra_ids, ids]), query


def adopt_date_order(tables: Iterable[Table | None], config: ReaderConfig, layout: Layout | None) -> Layout | None:
    """Return `layout` with the date order that the queries and plans in `tables` show, unless `config` has one."""
    axis = config.time_axis
    if axis.date_order or not axis.is_datetime:
        return layout
    sources = [open_table(table, "query", config.layout) for table in tables if is_rereadable(table)]
    date_order = infer_date_order(sources, axis, allow_ambiguous=True).date_order
    return replace(layout or Layout(), date_order=date_order) if date_order else layout


def load_labels(table: Table, records: Records, layout: Layout) -> tuple[Records, pl.DataFrame]:
    """Return `records` with the labels' ids, and the table of `id` and `label`."""
    sources = open_sources(table, "labels", layout)
    labels = pl.concat(map(parse_labels, sources), how="vertical_relaxed").unique(maintain_order=True)
    ids, table_name = labels["id"], sources[0].name
    if len(conflicts := ids.filter(ids.is_duplicated())):
        raise TableError(f"The labels give the id {conflicts[0]!r} two classes. Keep one.")
    limits.check_limit("categories", labels["label"].n_unique(), "Group the labels into fewer classes.", table_name)
    if not ids.is_in(records.readings["id"].unique().implode()).any():
        raise TableError(f"{table_name}: none of its ids has a reading. Use the same ids as the observations.")
    notes = Counter({"series without a label left out": int((~records.ids.is_in(ids.implode())).sum())})
    return replace(records, extra_ids=[*records.extra_ids, ids], notes=records.notes + notes), labels


def load_labelled(inputs: InputTables, labels: Table | None, config: ReaderConfig) -> tuple[Records, pl.DataFrame]:
    """Return the records and their labels, which default to those of `find_implied_labels`."""
    if labels is None and (labels := find_implied_labels(inputs, config.layout)) is None:
        raise TableError(f"A classifier needs {cite_parameter('labels')}, a table of id and label.")
    return load_labels(labels, load_records(inputs, config), config.layout)


def find_implied_labels(inputs: InputTables, layout: Layout) -> Table | None:
    """Return the observations if they include labels: as `.ts` files, or as a directory with a mapping for labels."""
    observations = inputs.observations
    if is_directory(observations) and any(mapping.kind == "labels" for mapping in layout.exports):
        return observations
    paths = [Path(table) for table, _ in locate_tables(observations, "observations", layout) if is_path(table)]
    return observations if paths and all(is_ts_file(path) and has_class_labels(path) for path in paths) else None


def _infer_id_type(records: Records, sources: list[SourceTable]) -> pl.DataType:
    """Return the id type of the first table of readings if it is an integer type that fits every id, or else text."""
    id_columns = ((source, source.find_column("id")) for source in sources if source.kind in READING_KINDS)
    dtype = next((source.frame[column].dtype for source, column in id_columns if column), pl.String())
    is_lossless = dtype.is_integer() and records.ids.cast(dtype, strict=False).cast(pl.String).equals(records.ids)
    return dtype if is_lossless else pl.String()
