"""Leaving out lone records months from the rest of their series, as a mistyped year gives, when time scales are set."""

from dataclasses import replace

import polars as pl

from jumpflow.data.records import Records
from jumpflow.data.time_axis import SECONDS_PER_DAY

MIN_ISOLATION_DAYS = 180
_MIN_GAP_RATIO = 20  # To the typical gap and to the largest inner gap of any series.
_MAX_ISOLATED_FRACTION = 0.05  # Of the series. A gap that more of them have is part of the study's design.
_TIME, _GAP = pl.col("time"), pl.col("gap")


def remove_isolated_times(records: Records) -> Records:
    """Return `records` without the readings and doses that are a series' isolated first or last time."""
    if not records.time_axis.is_datetime:
        return records
    min_gap = MIN_ISOLATION_DAYS * SECONDS_PER_DAY / records.time_axis.seconds_per_unit
    times = pl.concat(frame.select("id", "time") for frame in (records.readings, records.doses))
    if not (times.group_by("id").agg(_TIME.max() - _TIME.min())["time"] > min_gap).any():
        return records
    is_first, is_last = (pl.col("id").ne_missing(pl.col("id").shift(offset)) for offset in (1, -1))
    times = times.unique().sort("id", "time").with_columns(is_first=is_first, is_last=is_last)
    gap = pl.when("is_first", ~pl.col("is_last")).then(-_TIME.diff(-1)).when(~pl.col("is_first")).then(_TIME.diff())
    times = times.with_columns(gap=gap, is_end=pl.col("is_first") | pl.col("is_last"))
    # The second row of a series has the same gap as the first.
    inner_gaps = _GAP.filter(~pl.col("is_end"), ~pl.col("is_first").shift(fill_value=False))
    typical_gap = _GAP.filter(~pl.col("is_first")).quantile(0.5, "lower")
    threshold = pl.max_horizontal(min_gap, _MIN_GAP_RATIO * pl.max_horizontal(inner_gaps.max(), typical_gap))
    isolated = times.filter("is_end", threshold < _GAP)
    if isolated.is_empty() or len(isolated) > max(2, _MAX_ISOLATED_FRACTION * len(records.ids)):
        return records
    readings, doses = (
        frame.join(isolated, ["id", "time"], "anti", maintain_order="left")
        for frame in (records.readings, records.doses)
    )
    return replace(records, readings=readings, doses=doses, extra_ids=[records.ids])
