"""Merging records that have the same id, time, order and name, and reporting those that look repeated."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import xor

import polars as pl

from jumpflow.data.collisions import check_collisions
from jumpflow.data.names import build_id_keys, unify_spellings
from jumpflow.data.records import EVENT_KEYS, IS_HELD_RATE, Records
from jumpflow.formatting import format_name_list

DUPLICATE_DOSE_NOTE = "exact duplicates of another dose, given in addition to it"
_READING_KEYS = [*EVENT_KEYS, "variable"]


def merge_duplicates(records: Records) -> Records:
    """Return `merge_replicates(records)` for records in their tables' order, with notes on repeated doses and ids.

    Raises:
        TableError: If too many readings conflict to be replicates.
    """
    merged = merge_replicates(records)
    if len(merged.readings) < len(records.readings) and len(merged.replicates):
        check_collisions(records.readings, merged)
    notes = Counter[str]()
    if len(doses := find_duplicate_doses(records.doses)):
        ids = format_name_list(doses["id"].unique(maintain_order=True), 3)
        notes[f"{DUPLICATE_DOSE_NOTE} (id {ids})"] = len(doses)
    if similar_ids := find_similar_ids(records):
        examples = format_name_list(similar_ids, 4)
        notes[f"ids that differ only in spelling, kept as separate series ({examples})"] = len(similar_ids)
    return replace(merged, notes=merged.notes + notes)


def merge_replicates(records: Records) -> Records:
    """Return the records with repeated readings averaged and the last of tied held rates, counted in `notes`."""
    readings, doses, replicates = records.readings, merge_held_rates(records.doses), records.replicates
    hashes = _hash_keys(readings, _READING_KEYS)
    if hashes.n_unique() < len(readings):  # Only the rows whose hashes repeat are grouped.
        is_repeated = hashes.is_duplicated()
        repeated = replace(records, readings=readings.filter(is_repeated))
        rows = (records if len(replicates) else repeated).expand_replicates().unique()
        replicates = rows.filter(pl.len().over(_READING_KEYS) > 1)
        readings = pl.concat([readings.filter(~is_repeated), _average_readings(repeated.readings)], rechunk=True)
    notes = {
        "repeated readings averaged": len(records.readings) - len(readings),
        "held rates replaced by a later row at the same time": len(records.doses) - len(doses),
    }
    return replace(records, readings=readings, doses=doses, replicates=replicates, notes=records.notes + Counter(notes))


def merge_held_rates(doses: pl.DataFrame) -> pl.DataFrame:
    """Keep the last row of the held rates at one time: a pump that is stopped and restarted runs at the new rate."""
    if doses["rate"].count() < 2:
        return doses
    keys = [*EVENT_KEYS, "name"]
    held_rates = doses.filter(IS_HELD_RATE)
    if _has_unique_keys(held_rates, keys):
        return doses
    return pl.concat([doses.filter(~IS_HELD_RATE), held_rates.unique(keys, keep="last", maintain_order=True)])


def unify_names(records: Records) -> Records:
    """Return training records in which the tables spell each variable and intervention one way."""
    names = unify_spellings(pl.concat([records.doses["name"], records.steady_states["name"]]))
    return replace(
        records,
        readings=records.readings.with_columns(unify_spellings(records.readings["variable"])),
        doses=records.doses.with_columns(names[: len(records.doses)]),
        steady_states=records.steady_states.with_columns(names[len(records.doses) :]),
    )


def find_duplicate_doses(doses: pl.DataFrame) -> pl.DataFrame:
    """Return the nonzero impulses and infusions that equal an earlier row."""
    keys = ["id", "time", "name", "amount", "rate", "end"]
    if _has_unique_keys(doses, keys):
        return doses.clear()
    return doses.filter(~IS_HELD_RATE, pl.coalesce("amount", "rate") != 0, ~pl.struct(keys).is_first_distinct())


def find_similar_ids(records: Records) -> list[str]:
    """Return the ids that have the same `build_id_keys` as another."""
    ids = pl.concat([records.covariates["id"], *records.extra_ids]).unique()
    if len(ids) < 2:
        return []
    keys = build_id_keys(ids)
    return pl.DataFrame({"key": keys, "id": ids}).filter(keys.is_duplicated()).sort("key", "id")["id"].to_list()


def _average_readings(readings: pl.DataFrame) -> pl.DataFrame:
    """Average duplicate readings. A censored reading is dropped if it has an uncensored duplicate."""
    censored = pl.col("censored")
    least_censored = readings.filter(censored.abs() == censored.abs().min().over(_READING_KEYS))
    return least_censored.sort("value").group_by(_READING_KEYS).agg(pl.col("value").mean(), censored.max())


def _hash_keys(table: pl.DataFrame, keys: list[str]) -> pl.Series:
    """Return one hash per row. Combining the columns' hashes is faster than hashing a struct."""
    return table.select(reduce(xor, (pl.col(key).hash(seed) for seed, key in enumerate(keys)))).to_series()


def _has_unique_keys(table: pl.DataFrame, keys: list[str]) -> bool:
    return len(table) < 2 or _hash_keys(table, keys).n_unique() == len(table)
