"""Telling replicate readings from readings that share a time because their table was misunderstood."""

import polars as pl

from jumpflow.data.records import EVENT_KEYS, Records
from jumpflow.errors import TableError, cite_parameter

_SERIES_KEYS = ["id", "variable"]
_MAX_REPLICATE_COUNT = 6
_MAX_ADJACENT_SPREAD = 0.3  # The range of replicates on consecutive rows, as a fraction of their magnitude.
_MAX_SCATTERED_SPREAD = 0.1  # The same, for replicates in other parts of the table.
_MAX_VARIANCE_RATIO = 0.25  # Of the variance between replicates to that of all the variable's readings.


def check_collisions(readings: pl.DataFrame, merged: Records) -> None:
    """Raise `TableError` if many readings of a variable share an id and a time, and disagree more than replicates do.

    Args:
        readings: Before merging, in the order of the tables' rows.
        merged: The records after merging, whose `replicates` are the readings that disagree.
    """
    if (affected := _find_affected_series(merged)).is_empty():
        return
    value, index = pl.col("value"), pl.col("index")
    rows = readings.join(affected, _SERIES_KEYS, maintain_order="left")
    events = (
        rows.with_columns(index=pl.int_range(pl.len()).over(_SERIES_KEYS))
        .group_by(*EVENT_KEYS, "variable")
        .agg(
            pl.col("is_widespread").first(),
            count=pl.len(),
            low=value.min(),
            high=value.max(),
            variance=value.var(),
            step=value.last() - value.first(),
            is_adjacent=index.max() - index.min() < pl.len(),
        )
    )
    # In a few series of many, only a second pass through the times suggests a reused id.
    is_reused_id = pl.col("is_adjacent").mean().over(_SERIES_KEYS) < 0.2
    conflicts = events.filter(pl.col("low") < pl.col("high")).filter(pl.col("is_widespread") | is_reused_id)
    conflicts = conflicts.sort("variable", *EVENT_KEYS)
    for (variable,), rows in conflicts.partition_by("variable", as_dict=True).items():
        variance = readings.filter(variable=variable).select(value.var()).item()
        if cause := _find_cause(rows, variance):
            first = rows.row(0, named=True)
            time = merged.time_axis.format_times(rows["time"].head(1).to_numpy()).item()
            raise TableError(
                f"{rows['count'].sum():,} readings of {variable!r} share an id and a time with a different reading, "
                f"such as {first['low']:g} and {first['high']:g} for id {first['id']!r} at {time}. {cause} "
                "If they are replicates, give their mean instead."
            )


def _find_affected_series(merged: Records) -> pl.DataFrame:
    """Return each `id` and `variable` with conflicts at many times, and whether that `is_widespread`."""
    conflicts = merged.replicates.unique([*EVENT_KEYS, "variable"]).group_by(_SERIES_KEYS).len("conflict_count")
    series = merged.readings.group_by(_SERIES_KEYS).len().join(conflicts, _SERIES_KEYS, "left").fill_null(0)
    count, share = pl.col("conflict_count"), pl.col("conflict_count") / pl.col("len")
    is_affected = ((count >= 2) & (share > 0.6)) | ((count >= 5) & (share > 0.3))
    is_pooled = (share.mean().over("variable") > 0.5) & (count.sum().over("variable") >= 4)
    series = series.with_columns(is_widespread=(is_affected & (is_affected.mean().over("variable") >= 0.2)) | is_pooled)
    affected = series.filter(pl.col("is_widespread") | ((count >= 4) & (share > 0.8)))
    return affected.select(*_SERIES_KEYS, "is_widespread")


def _find_cause(conflicts: pl.DataFrame, total_variance: float) -> str | None:
    """Return the likely cause of one variable's `conflicts` with its remedy, or `None` if they are replicates."""
    low, high, step = pl.col("low"), pl.col("high"), pl.col("step")
    count, spread, variance, adjacent_share, step_sign = conflicts.select(
        pl.col("count").median(),
        ((high - low) / pl.max_horizontal(low.abs(), high.abs())).median().alias("spread"),
        pl.col("variance").median(),
        pl.col("is_adjacent").mean(),
        step.sign().mean().abs(),
    ).row(0)
    is_precise = variance < _MAX_VARIANCE_RATIO * total_variance
    is_ordered = step_sign > 0.8 and len(conflicts) >= 8
    if adjacent_share < 0.5:
        if is_precise and spread < _MAX_SCATTERED_SPREAD and count <= _MAX_REPLICATE_COUNT and not is_ordered:
            return None
        return (
            "Time starts again within the id, so the table may hold several occasions, days or people under one id, "
            "or several variables under one name. Give each its own id or name, or name the column of dates with "
            f"{cite_parameter('columns', {'date': 'NAME'})}."
        )
    if count > _MAX_REPLICATE_COUNT:
        return "The times may have been rounded, or lack the time of day. Give them in full."
    if (is_precise or spread < _MAX_ADJACENT_SPREAD) and not (is_ordered and spread > _MAX_SCATTERED_SPREAD):
        return None
    return (
        f"They may be different variables: name their column with {cite_parameter('columns', {'variable': 'NAME'})}, "
        f"or with {cite_parameter('columns', {'dvid': 'NAME'})} in an event table. "
        "Or the times may lack the time of day."
    )
