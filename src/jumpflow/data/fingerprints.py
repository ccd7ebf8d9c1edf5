"""One hash for each training series, by which a later fit tells the readings that a model has seen from new ones."""

import numpy as np
import polars as pl

from jumpflow.data.ragged_arrays import find_group_starts, find_last_true_index
from jumpflow.data.records import Records

MAX_SERIES_COUNT = 100_000
HASH_BITS = 48


def compute_series_hashes(records: Records) -> list[int] | None:
    """Return the sorted sums of the readings' hashes by series, or `None` beyond `MAX_SERIES_COUNT`."""
    series, _, hashes = _hash_readings(records)
    starts = np.flatnonzero(find_group_starts(series))
    if len(starts) > MAX_SERIES_COUNT:
        return None
    return np.unique(np.add.reduceat(hashes, starts) % 2**HASH_BITS).tolist()


def find_known_times(records: Records, series_hashes: list[int]) -> tuple[np.ndarray, int]:
    """Return by series the time up to which its readings are among `series_hashes`, or -inf, and their number.

    A series may match several in turn, if earlier fits were each given a part of it.
    """
    series, time, hashes = _hash_readings(records)
    known_times, known_count = np.full(len(records.ids), -np.inf), 0
    while len(series):
        totals = hashes.cumsum()
        prefix_sums = totals - (totals - hashes)[find_last_true_index(find_group_starts(series))]
        is_match = np.isin(prefix_sums % 2**HASH_BITS, np.array(series_hashes, np.uint64))
        np.maximum.at(known_times, series[is_match], time[is_match])
        is_known = time <= known_times[series]
        known_count += int(is_known.sum())
        is_pending = ~is_known & np.isin(series, series[is_match])
        series, time, hashes = series[is_pending], time[is_pending], hashes[is_pending]
    return known_times, known_count


def _hash_readings(records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the series, time and hash of each reading. Polars' own hashes change between its versions."""
    rows = records.add_series_index(pl.concat([records.readings, records.outliers])).sort("series", "time")
    hashes = np.zeros(len(rows), np.uint64)
    for values in (rows["time"], rows["value"]):
        hashes += (values.round_sig_figs(12).to_numpy() + 0.0).view(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            hashes = (hashes ^ hashes >> 31) * np.uint64(multiplier)
        hashes ^= hashes >> 31
    return rows["series"].to_numpy(), rows["time"].to_numpy(), hashes
