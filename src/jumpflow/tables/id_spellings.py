"""Detecting a table that spells ids differently from the readings, as when a spreadsheet has saved `007` as `7`."""

import polars as pl

from jumpflow.data.names import build_id_keys
from jumpflow.tables.layout import READING_KINDS
from jumpflow.tables.source import SourceTable


def check_id_spellings(sources: list[SourceTable]) -> None:
    """Raise `TableError` if a series' doses or covariates are under another spelling of its id, and none under its own.

    They would otherwise form a second series, and the first would be fitted or forecast without them.
    """
    if len({source.kind for source in sources}) < 2 or sources[0].layout.is_legacy:
        return
    observed_ids = _collect_ids([source for source in sources if source.kind in READING_KINDS])
    for kind in ("interventions", "static"):
        check_ids_match([source for source in sources if source.kind == kind], observed_ids)


def check_ids_match(sources: list[SourceTable], observed_ids: set[str]) -> None:
    """Raise `TableError` if `sources`, which are of one kind, have one of `observed_ids` only in another spelling."""
    ids = _collect_ids(sources)
    if ids - observed_ids and (absent_ids := pl.Series(sorted(observed_ids - ids), dtype=pl.String)).len():
        spellings = dict(zip(build_id_keys(absent_ids), absent_ids, strict=True))
        for source in sources:
            _reject_spellings(source, spellings, observed_ids)


def _collect_ids(sources: list[SourceTable]) -> set[str]:
    return {id_ for source in sources for id_ in source.get_text(source.require_column("id")).unique() if id_}


def _reject_spellings(source: SourceTable, spellings: dict[str, str], observed_ids: set[str]) -> None:
    """`spellings` has, by key, the ids of the readings that no table of this kind has."""
    column = source.require_column("id")
    ids = source.get_text(column).unique(maintain_order=True).drop_nulls()
    for id_, key in zip(ids, build_id_keys(ids), strict=True):
        if key in spellings and id_ not in observed_ids:
            remedy = "Spell each id one way in all tables, or rename it if it is another series."
            message = f"no reading has the id {{cell}}, but some have {spellings[key]!r}. {remedy}"
            source.raise_for_invalid_rows(source.get_text(column) == id_, column, message)
