"""Opening all the tables of one call, and checking that every option matches something in them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from jumpflow.data.names import match_name, normalize_name
from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.tables.column_usage import list_variable_names
from jumpflow.tables.covariate_units import share_covariate_units
from jumpflow.tables.file_mapping import locate_tables, open_sources
from jumpflow.tables.id_spellings import check_id_spellings
from jumpflow.tables.layout import (
    COLUMN_LIST_OPTIONS,
    INPUT_KINDS,
    LIMIT_OPTIONS,
    FileMapping,
    Layout,
    format_option_key,
)
from jumpflow.tables.readers import Table, is_path, open_table, split_sheet
from jumpflow.tables.single_series import match_default_ids
from jumpflow.tables.source import SourceTable


def open_inputs(tables_by_kind: Mapping[str, Table | None], layout: Layout) -> list[SourceTable]:
    """Open the tables of each of `INPUT_KINDS`. Mapped files of readings also supply the kinds that were not given."""
    tables = {
        kind: _find_shared_files(tables_by_kind, kind, layout) if table is None else table
        for kind, table in tables_by_kind.items()
    }
    if all(table is None for table in tables.values()):
        return []
    entries = [
        entry
        for entry in layout.exports
        if entry.kind in INPUT_KINDS and format_option_key("exports", entry) not in layout.optional_keys
    ]
    _check_files_match(entries, tables, layout)
    sources = [source for kind, table in tables.items() for source in open_sources(table, kind, layout)]
    _check_filters_match(entries, sources)
    check_options_match(sources, layout)
    sources = share_covariate_units(match_default_ids(sources))
    _check_limits_match(sources, layout)
    check_id_spellings(sources)
    return sources


def check_options_match(sources: list[SourceTable], layout: Layout) -> None:
    """Raise `TableError` if an option names a column that none of `sources` has, unless the option is optional."""
    for option, value, is_matched in _match_options(sources, layout):
        # Labels are opened later, and are refused then if they lack the column.
        is_for_labels = isinstance(value, tuple) and value[0].startswith("label")
        if not (is_matched or is_for_labels or format_option_key(option, value) in layout.optional_keys):
            parameter = cite_parameter(option, dict([value]) if isinstance(value, tuple) else [value])
            scope = "the static or event tables" if option in ("categories", "covariates") else "the tables"
            columns = format_name_list(dict.fromkeys(name for source in sources for name in source.frame.columns))
            raise TableError(
                f"{parameter} matches no column of {scope}. Correct or omit it. The tables have {columns}."
            )


def exempt_options(layout: Layout | None, **tables_by_kind: Table | None) -> Layout | None:
    """Return `layout` with the options made optional that match a call's other tables, such as its plans."""
    if layout is None or not (layout.ignore or layout.columns):
        return layout
    sources = [
        open_table(table, kind, layout)
        for kind, tables in tables_by_kind.items()
        for table, _ in locate_tables(tables, kind, layout)
        if is_rereadable(table)
    ]
    keys = [format_option_key(option, value) for option, value, matched in _match_options(sources, layout) if matched]
    return replace(layout, optional_keys=[*layout.optional_keys, *keys])


def is_rereadable(table: Table) -> bool:
    """Return whether `table` is a file or a data frame. A pipe or an Arrow stream can be read only once."""
    return split_sheet(table)[0].is_file() if is_path(table) else hasattr(table, "columns")


def collect_units(sources: Iterable[SourceTable]) -> dict[str, str]:
    """Return the `Layout.units` that `sources` are converted to."""
    return {key: unit for source in sources for key, unit in source.layout.units.items()}


def _match_options(sources: list[SourceTable], layout: Layout) -> Iterator[tuple[str, str | tuple[str, str], bool]]:
    """Yield the name and the value of each option that names a column, and whether `sources` have that column."""
    for key, header in layout.columns.items():
        kind = key.rpartition(".")[0]
        names = [header, *(map(str.strip, header.split(",")) if key.endswith("dv") else [])]
        yield "columns", (key, header), any(each.find_header(*names) for each in sources if kind in ("", each.kind))
    ignored_names = {normalize_name(name) for source in sources for name in source.ignored_columns}
    covariate_sources = [source for source in sources if source.kind in ("static", "events")]
    for option in COLUMN_LIST_OPTIONS:
        for name in getattr(layout, option):
            if option == "ignore":
                yield option, name, normalize_name(name) in ignored_names
            else:
                yield option, name, any(source.find_header(name) for source in covariate_sources)


def _check_limits_match(sources: list[SourceTable], layout: Layout) -> None:
    """Raise `TableError` if `lloq` or `uloq` names a variable that none of `sources` has, unless it is optional."""
    required_limits = [
        (option, name, limit)
        for option in LIMIT_OPTIONS
        for name, limit in getattr(layout, option).items()
        if name and format_option_key(option, (name, limit)) not in layout.optional_keys
    ]
    if not required_limits:
        return
    variables = list(dict.fromkeys(name for source in sources for name in list_variable_names(source)))
    for option, name, limit in required_limits:
        if not match_name(name, variables):
            raise TableError(
                f"{cite_parameter(option, {name: limit})} matches no variable. Correct the name, or omit it to set the "
                f"limit of every variable. The tables have {format_name_list(variables) or 'none'}."
            )


def _find_shared_files(tables_by_kind: Mapping[str, Table | None], kind: str, layout: Layout) -> list[Path] | None:
    """Return the directories among the observations, and the files that an entry for `kind` also matches."""
    if not (entries := [entry for entry in layout.exports if entry.kind == kind]):
        return None
    observations = tables_by_kind["observations"]
    paths = [
        Path(table)
        for table, mapping in locate_tables(observations, "observations", layout)
        if mapping in layout.exports and any(entry.match_file_name(Path(table).name) for entry in entries)
    ]
    tables: Iterable[Table] = observations if isinstance(observations, list | tuple) else [observations]
    return paths + [Path(table) for table in tables if is_path(table) and Path(table).is_dir()] or None


def _check_files_match(entries: list[FileMapping], tables: Mapping[str, Table | None], layout: Layout) -> None:
    for kind in dict.fromkeys(entry.kind for entry in entries):
        matched_entries = [mapping for _, mapping in locate_tables(tables[kind], kind, layout)]
        for entry in entries:
            if entry.kind == kind and not entry.is_optional and entry not in matched_entries:
                raise TableError(
                    f"No file matches {entry.files!r}, of {entry.description}. Correct the pattern, give the file or "
                    "its directory, or add `optional = true` to the entry."
                )


def _check_filters_match(entries: list[FileMapping], sources: list[SourceTable]) -> None:
    for entry in entries:
        entry_sources = [source for source in sources if source.mapping == entry]
        if entry.where and not entry.is_optional and not any(len(source.frame) for source in entry_sources):
            conditions = " and ".join(
                f"{header!r} = {format_name_list(texts)}" for header, texts in entry.where.items()
            )
            raise TableError(
                f"No row of {entry.files!r} has {conditions}, as {entry.description} requires. Correct `where`, or "
                "add `optional = true` to the entry."
            )
