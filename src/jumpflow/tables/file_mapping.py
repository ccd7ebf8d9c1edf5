"""Resolving paths, patterns and directories to files, and applying the `FileMapping` that matches each file."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import polars as pl

from jumpflow.errors import TableError
from jumpflow.formatting import format_name_list
from jumpflow.tables.carelink_format import read_carelink_export
from jumpflow.tables.entry_selection import select_entry_cells
from jumpflow.tables.layout import READING_KINDS, FileMapping, Layout
from jumpflow.tables.partitions import scan_partitioned_parquet
from jumpflow.tables.readers import Table, collect_parquet, is_directory, is_path, open_table, translate_read_errors
from jumpflow.tables.sdtm_format import convert_sdtm_domain
from jumpflow.tables.single_series import assign_default_id
from jumpflow.tables.sktime_format import is_ts_file
from jumpflow.tables.source import SourceTable
from jumpflow.tables.units import share_units


def open_sources(tables: Table | None, kind: str, layout: Layout) -> list[SourceTable]:
    """Open a table, a list of tables, a pattern of file names, or the files of a directory that `layout` maps."""
    sources = []
    for _, pairs in groupby(locate_tables(tables, kind, layout), lambda pair: id(pair[0])):
        (table, *_), mappings = zip(*pairs, strict=True)
        sources += (
            _open_mapped_table(table, mappings, layout)
            if is_path(table)
            else [_open_file(table, mapping, layout) for mapping in mappings]
        )
    if sum(is_ts_file(source.name) for source in sources) > 1:  # Every `.ts` file numbers its series from 1.
        return [_prefix_ids(source) if is_ts_file(source.name) else source for source in sources]
    return share_units(list(map(assign_default_id, sources)) if kind in READING_KINDS else sources, kind)


def locate_tables(tables: Table | None, kind: str, layout: Layout) -> list[tuple[Table, FileMapping]]:
    """Return each table or file that `tables` refers to, once for every mapping that applies to it."""
    mappings = [mapping for mapping in layout.exports if mapping.kind == kind]
    pairs: dict[object, tuple[Table, FileMapping]] = {}
    for table in [] if tables is None else tables if isinstance(tables, list | tuple) else [tables]:
        if is_path(table):
            # Keyed by path, so that a file listed twice does not duplicate its doses.
            for path, mapping in _match_files(Path(table), kind, mappings):
                pairs[path.resolve(), repr(mapping)] = path, mapping
        else:
            pairs[len(pairs)] = table, FileMapping(kind, "*")
    return list(pairs.values())


def _match_files(path: Path, kind: str, mappings: list[FileMapping]) -> list[tuple[Path, FileMapping]]:
    def find_mappings(file: Path) -> list[FileMapping]:
        return [mapping for mapping in mappings if mapping.match_file_name(file.name)]

    if path.is_dir() and mappings:
        pairs = [(file, mapping) for file in _list_files(path) for mapping in find_mappings(file)]
        if not pairs and kind in READING_KINDS:
            raise TableError(f"No file in {path} matches {format_name_list(mapping.files for mapping in mappings)}.")
        return pairs
    default_mapping, files = FileMapping(kind, "*"), [path]
    if not path.exists() and ("*" in path.name or "{id}" in path.name):
        default_mapping = FileMapping(kind, path.name)
        if not (files := [file for file in _list_files(path.parent) if default_mapping.match_file_name(file.name)]):
            raise TableError(f"No file matches {path}. Check the directory and the pattern.")
    return [(file, mapping) for file in files for mapping in find_mappings(file) or [default_mapping]]


def _list_files(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except hidden files and the lock files of open workbooks."""
    return [directory / name for name in sorted(glob.glob("*", root_dir=directory)) if not name.startswith("~$")]


def _open_mapped_table(path: Path, mappings: Sequence[FileMapping], layout: Layout) -> list[SourceTable]:
    """Return one source for each of `mappings` that applies to the file."""
    sources = []
    opened = {}
    missing_header = None
    for mapping in mappings:
        # Entries share one reading of the file, unless they could locate different header rows.
        key = mapping.format, mapping.sheet, *map(mapping.columns.get, ("id", "date", "time"))
        if key not in opened:
            opened[key] = _open_file(path, mapping, layout)
        source = replace(opened[key], layout=opened[key].layout.merge_with(_build_entry_layout(mapping)))
        if mapping.is_optional and (absent := [name for name in mapping.headers if not source.find_header(name)]):
            missing_header = missing_header or absent[0]
            continue
        sources.append(select_entry_cells(source, mapping, path.name))
    if missing_header and not sources and source.kind in READING_KINDS:
        source.require_header(missing_header)
    kept = [each for each in sources if len(each.frame) or not (each.mapping and each.mapping.is_optional)]
    return kept or sources[:1]


def _open_file(table: Table, mapping: FileMapping, layout: Layout) -> SourceTable:
    """Open `table`. Its layout is `layout`, with any options that the file's format determines."""
    kind = mapping.kind
    entry_layout = layout.merge_with(_build_entry_layout(mapping)) if mapping.columns else layout
    if mapping.format == "carelink":
        source = read_carelink_export(table, kind, entry_layout)
    elif is_directory(table):
        with translate_read_errors(table):
            frame = collect_parquet(scan_partitioned_parquet(table, kind, entry_layout), str(table))
        source = replace(open_table(frame, kind, entry_layout), name=str(table))
    else:
        source = open_table(table, kind, entry_layout, mapping.sheet)
    source = convert_sdtm_domain(source) if mapping.format == "sdtm" else source
    return replace(source, layout=replace(layout, decimal=source.layout.decimal)) if mapping.columns else source


def _build_entry_layout(mapping: FileMapping) -> Layout:
    columns = {f"{mapping.kind}.{role}": header for role, header in mapping.columns.items()}
    return Layout(columns, lloq=_get_limit(mapping, "lloq"), uloq=_get_limit(mapping, "uloq"))


def _get_limit(mapping: FileMapping, option: str) -> dict[str, float]:
    return {"": mapping.limits[option]} if option in mapping.limits else {}


def _prefix_ids(source: SourceTable) -> SourceTable:
    return source.assign_column("id", f"{Path(source.name).stem}:" + pl.col("id").cast(pl.String))
