"""Matching the names of variables and interventions in a table to those of a fitted model."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from jumpflow import limits
from jumpflow.data.names import build_name_key, match_name, unify_spellings
from jumpflow.errors import TableError
from jumpflow.formatting import format_name_list
from jumpflow.tables.source import SourceTable

_LIMIT_KEYS = {"variable": "variables", "intervention": "kinds of intervention"}


@dataclass(frozen=True)
class NameParser:
    """Returns names in their spelling in `known_names`, or, if that is `None`, in the column's usual spelling."""

    kind: Literal["variable", "intervention"]
    known_names: list[str] | None

    @property
    def single_name(self) -> str | None:
        """The model's name, if it has exactly one. It is the default for a table that has no names."""
        return self.known_names[0] if self.known_names and len(self.known_names) == 1 else None

    def parse_column(self, source: SourceTable, column: str) -> pl.Series:
        """Return the names in `column`, or raise `TableError` for an empty or unknown one."""
        names = source.get_required_text(column)
        distinct = names.unique()
        self.check_count(source, len(distinct), f"Check that {column!r} contains names.")
        if self.known_names is None:
            return unify_spellings(names, distinct)
        if set(distinct) <= set(self.known_names):
            return names
        matches = {name: match_name(name, self.known_names) for name in distinct}
        names = names.replace_strict(matches, default=None, return_dtype=pl.String)
        source.raise_for_nulls(names, column, self._format_unknown_name)
        return names

    def parse_header(self, source: SourceTable, header: str) -> str:
        """Return the name that `header` matches, or raise `TableError`."""
        key = build_name_key(header)
        variants = [column for column in source.frame.columns if build_name_key(column) == key]
        if len(variants) > 1 and not set(variants) <= set(self.known_names or []):
            raise TableError(f"{source.name}: the columns {format_name_list(variants)} have one name. Rename one.")
        if name := match_name(header, self.known_names):
            return name
        raise TableError(f"{source.name}, column {header!r}: {self._format_unknown_name(header)}")

    def check_count(self, source: SourceTable, name_count: int, remedy: str) -> None:
        limits.check_limit(_LIMIT_KEYS[self.kind], name_count, remedy, source.name)

    def _format_unknown_name(self, name: str) -> str:
        available = format_name_list(self.known_names or []) or "none"
        return f"the model has no {self.kind} {name!r}, only {available}. Correct it, remove it, or fit again."
