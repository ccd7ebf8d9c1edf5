"""Partitioning a Parquet data set by subject into shards that fit in memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl

from jumpflow.data.merging import merge_duplicates
from jumpflow.data.records import KnownNames, Records
from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.covariate_units import share_covariate_units
from jumpflow.tables.input_sources import check_options_match
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, parse_sources
from jumpflow.tables.partitions import scan_partitioned_parquet
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.tables.readers import Table, clean_source, is_parquet, open_table, scan_parquet, translate_read_errors
from jumpflow.tables.source import SourceTable, convert_to_text
from jumpflow.tables.table_parsers import parse_static
from jumpflow.tables.units import list_unit_counts, select_units

SHARD_ROWS = 250_000  # The target number of observation rows per shard.
ROWS_AT_ONCE = 2_000_000  # The number of rows in memory while a table is partitioned.
_ROW, _SHARD, _ID = "jumpflow: row", "jumpflow: shard", "jumpflow: id"


def count_rows(table: Table) -> int:
    """Return the row count in the metadata of a Parquet data set, or 0 for any other table."""
    if not is_parquet(table) or not Path(table).exists():
        return 0
    with translate_read_errors(table):
        return scan_parquet(table).select(pl.len()).collect().item()


@dataclass(frozen=True)
class _LazyTable:
    """An unread table. `template` has its columns and no rows, and `rows` has an additional `_ROW` column."""

    template: SourceTable
    rows: pl.LazyFrame

    @classmethod
    def from_table(cls, table: Table, kind: str, layout: Layout) -> Self:
        if not is_parquet(table):
            source = open_table(table, kind, layout)
            return cls(source.take_first_rows(0), source.frame.with_columns(source.row_numbers.alias(_ROW)).lazy())
        with translate_read_errors(table):
            rows = scan_partitioned_parquet(table, kind, layout)
            template = SourceTable(str(table), kind, rows.clear().collect(), pl.Series(dtype=pl.Int64), layout)
        return cls(template, rows.with_row_index(_ROW, 1))

    @property
    def id_text(self) -> pl.Expr:
        column = self.template.require_column("id")
        return convert_to_text(pl.col(column), self.template.frame.schema[column]).alias(_ID)

    @property
    def header(self) -> SourceTable:
        """`template` without its ignored columns."""
        return self.template if self.template.column_count else clean_source(self.template)

    def resolve_units(self) -> Self:
        """Return this table with the units that all its rows determine, so that every shard uses the same."""
        with translate_read_errors(self.template.name):
            counts = list_unit_counts(self.header, self.rows)
        units = select_units(self.template.kind, counts, self.template.layout.units)
        layout = replace(self.template.layout, units=units)
        return replace(self, template=replace(self.template, layout=layout))

    def build_source(self, rows: pl.DataFrame) -> SourceTable:
        """Return a collected subset of `self.rows` as a source."""
        return replace(self.template, frame=rows.drop(_ROW), row_numbers=rows[_ROW])

    def count_rows_by_id(self) -> pl.DataFrame:
        """Return `_ID` and `len`, or raise `TableError` if a nonempty row has no id."""
        with translate_read_errors(self.template.name):
            counts = self.rows.group_by(self.id_text).len().collect(engine="streaming")
            if counts[_ID].has_nulls():
                invalid = self.rows.filter(self.id_text.is_null(), pl.any_horizontal(pl.exclude(_ROW).is_not_null()))
                source = self.build_source(invalid.head(1).collect(engine="streaming"))
                source.get_required_text(source.require_column("id"))
        return counts.drop_nulls()


class ShardedDataset:
    """The shards of `local_streams`, out of `stream_count` streams, copied into `directory`.

    Subjects are assigned round-robin in the order of their ids, so every shard is a representative sample and is the
    same in every process. The subjects of other streams are not copied.

    Attributes:
        part_count: The number of shards per stream. Stream s has the shards s, s + `stream_count`, and so on.
    """

    def __init__(
        self, tables: InputTables, config: ReaderConfig, stream_count: int, local_streams: range, directory: Path
    ):
        has_lists = any(isinstance(table, list | tuple) for table in tables)
        if tables.events is not None or config.layout.exports or has_lists:
            raise TableError(
                "Streaming needs one Parquet file or directory per table. "
                f"It supports neither {cite_parameter('events')} nor file mappings."
            )
        self.config, self.stream_count, self.local_streams = config, stream_count, local_streams
        self._directory = directory
        self._tables = {
            kind: _LazyTable.from_table(table, kind, config.layout)
            for kind in ("observations", "interventions")
            if (table := getattr(tables, kind)) is not None
        }
        sources = [table.header for table in self._tables.values()]
        self._covariates: pl.DataFrame | None = None
        self._covariate_units: dict[str, str] = {}
        self._tables = {kind: table.resolve_units() for kind, table in self._tables.items()}
        if tables.static is not None:
            (static,) = share_covariate_units([open_table(tables.static, "static", config.layout)])
            self._covariate_units = static.layout.units
            sources.append(static)
            self._covariates = parse_static(static, config.time_axis, KnownNames()).covariates
        check_options_match(sources, config.layout)
        self.part_count, self._assignments = self._assign_shards()
        for lazy_table in self._tables.values():
            self._partition_table(lazy_table)

    def load_shard(self, shard_index: int, config: ReaderConfig) -> Records:
        """Read and validate one local shard."""
        sources = []
        for kind, table in self._tables.items():
            paths = sorted((self._directory / str(shard_index)).glob(f"{kind}-*"))
            rows = pl.concat(map(pl.read_parquet, paths)) if paths else table.rows.clear().collect()
            sources.append(clean_source(table.build_source(rows)))
        records = merge_duplicates(parse_sources(sources, config))
        if self._covariates is None:
            return records
        ids = self._assignments.filter(pl.col(_SHARD) == shard_index)[_ID]
        covariates = self._covariates.filter(pl.col("id").is_in(ids.implode()))
        return replace(records, covariates=covariates, units=self._covariate_units | records.units)

    def _assign_shards(self) -> tuple[int, pl.DataFrame]:
        """Return the number of shards per stream, and the `_ID` and `_SHARD` of the local subjects."""
        counts = {kind: table.count_rows_by_id() for kind, table in self._tables.items()}
        observed_ids, row_count = counts["observations"][_ID], counts["observations"]["len"].sum()
        if len(observed_ids) < (stream_count := self.stream_count):
            raise TableError(f"Streaming needs {stream_count} series or more, but the tables have {len(observed_ids)}.")
        part_count = int(min(-(-row_count // (stream_count * SHARD_ROWS)), len(observed_ids) // stream_count))
        static_ids = [] if self._covariates is None else [self._covariates["id"]]
        all_ids = pl.concat([*(table[_ID] for table in counts.values()), *static_ids])
        ids = pl.concat([observed_ids.sort(), all_ids.unique().sort()]).unique(maintain_order=True).to_frame(_ID)
        assignments = ids.with_columns((pl.int_range(pl.len()) % (stream_count * part_count)).alias(_SHARD))
        return part_count, assignments.filter((pl.col(_SHARD) % stream_count).is_in(list(self.local_streams)))

    def _partition_table(self, table: _LazyTable) -> None:
        """Write the rows of the local subjects to their shards, in one pass. The rows may be in any order."""
        shard = table.id_text.replace_strict(self._assignments[_ID], self._assignments[_SHARD], default=None)
        with translate_read_errors(f"{table.template.name}, or its copy in {self._directory},"):
            row_count = table.rows.select(pl.len()).collect().item()
            for chunk_index, offset in enumerate(range(0, row_count, ROWS_AT_ONCE)):
                chunk = table.rows.slice(offset, ROWS_AT_ONCE).with_columns(shard.alias(_SHARD)).drop_nulls(_SHARD)
                partitions = chunk.collect().partition_by(_SHARD, include_key=False, as_dict=True)
                for (shard_index,), rows in partitions.items():
                    path = self._directory / str(shard_index) / f"{table.template.kind}-{chunk_index:06}"
                    rows.write_parquet(path, compression="lz4", mkdir=True)
