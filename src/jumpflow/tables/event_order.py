"""Ordering the rows of an event table: occasions, times that decrease, and ties."""

from dataclasses import replace

import polars as pl

from jumpflow.data.records import repeat_value
from jumpflow.data.steady_state import ORDERS_PER_STEADY_STATE
from jumpflow.tables.event_columns import find_convention_column, list_unreserved_columns, reject_rows
from jumpflow.tables.event_conflicts import add_streams, reject_time_conflicts
from jumpflow.tables.event_names import parse_codes
from jumpflow.tables.source import SourceTable

_EVID, _TIME, _OCCASION, _IS_RESTART = map(pl.col, ("evid", "time", "occasion", "is_restart"))
_RESTART_MARGIN = 1e-6  # Relative to the decrease of time.


def order_events(source: SourceTable, rows: pl.DataFrame) -> tuple[SourceTable, pl.DataFrame]:
    """Add `is_restart`, and the `order` of the rows at one time.

    Time restarts at a reset, or at an occasion that overlaps the previous one. The earlier occasions are then shifted
    to end at the restart, and `source` and `rows` are sorted alike.
    """
    rows = rows.with_columns(segment=pl.lit(0, pl.UInt32))
    for header in ("occ", "occasion", "period"):
        if (column := find_convention_column(source, header)) and not rows["segment"].max():
            rows = rows.with_columns(segment=_number_overlapping_occasions(source, rows, column))
    is_grouped = rows["id"].rle_id().max() == rows["id"].n_unique() - 1 and not rows["segment"].max()
    decreases = (_TIME.diff() < 0) & (pl.col("id") == pl.col("id").shift())
    rows = rows.with_columns(
        is_decrease=(decreases if is_grouped else (_TIME.diff() < 0).over("id", "segment")).fill_null(False)
    )
    rows = rows.with_columns(is_restart=pl.col("is_decrease") & (_EVID >= 3))
    if rows["is_decrease"].any():
        is_unsorted = pl.col("is_decrease") & ~_IS_RESTART
        message = "time decreases both here and at a reset. Sort the rows within each occasion."
        reject_rows(source, rows, is_unsorted & _IS_RESTART.any().over("id"), "time", message)
        reject_time_conflicts(source, rows.with_columns(is_decrease=is_unsorted))
    if rows["is_restart"].any() or rows["segment"].max():
        source, rows = _shift_occasions(source, rows)
    # Within one order a reset comes first, then the readings, then the doses.
    follows_dose = pl.when(_EVID != 2).then(_EVID != 0).forward_fill().shift()
    is_later_reset = pl.col("is_reset") & follows_dose.is_not_null()
    starts_order = is_later_reset | ((_EVID == 0) & follows_dose) | (pl.col("ss") != 0).shift()
    rank = starts_order.fill_null(False).cum_sum().over("id", "time")
    is_tied = rows.select(pl.struct("id", "time").hash().is_duplicated()).to_series()
    ranks = rows.filter(is_tied).select(rank * ORDERS_PER_STEADY_STATE).to_series().cast(pl.Int32)
    return source, rows.with_columns(order=repeat_value(0, len(rows), pl.Int32).scatter(is_tied.arg_true(), ranks))


def _number_overlapping_occasions(source: SourceTable, rows: pl.DataFrame, column: str) -> pl.Series:
    """Return, for each row, how many of its subject's occasions up to its own restart the time.

    As in Monolix, an occasion that overlaps the previous one follows a washout. Occasions that alternate in a
    continuous record do not: an overlapping occasion is one block of rows, or has events at the same times as another.
    """
    table = rows.select("id", "time", "is_dose", occasion=parse_codes(source, column), is_reading=_EVID == 0)
    if table["occasion"].has_nulls():
        table = table.with_columns(_OCCASION.forward_fill().backward_fill().over("id").fill_null(""))
    table = table.with_row_index()
    occasions = table.group_by("id", "occasion").agg(
        pl.col("is_dose", "is_reading").any(),
        start=_TIME.min(),
        end=_TIME.max(),
        first_index=pl.col("index").min(),
        last_index=pl.col("index").max(),
    )
    occasions = occasions.sort("id", _OCCASION.cast(pl.Float64, strict=False), "first_index")
    start, end, first_index, last_index = map(pl.col, ("start", "end", "first_index", "last_index"))
    is_later_block = first_index > last_index.shift()
    overlaps = (pl.col("id") == pl.col("id").shift()) & (start < end.shift()) & ((end > start.shift()) | is_later_block)
    if not occasions.select(overlaps.any()).item():
        return rows["segment"]
    events = table.with_columns(stream=add_streams(source, rows)["stream"]).drop_nulls("stream")
    collisions = events.filter(_OCCASION.n_unique().over("id", "time", "stream") > 1)
    collisions = collisions.select("id", "occasion", collides=True).unique()
    occasions = occasions.join(collisions, ["id", "occasion"], "left", maintain_order="left")
    is_block = is_later_block | (last_index < first_index.shift())
    is_alike = pl.col("is_reading").shift() & (pl.col("is_reading") | pl.col("is_dose").shift())
    starts_early = start <= (start + end).shift() / 2
    occasions = occasions.with_columns(
        is_restart=(overlaps & starts_early & ((is_block & is_alike) | pl.col("collides"))).fill_null(False),
        is_ambiguous=(overlaps & ~starts_early & is_block & is_alike).fill_null(False),
    ).with_columns(segment=_IS_RESTART.cum_sum().over("id"))
    table = table.select("id", "occasion", "index").join(occasions, ["id", "occasion"], "left", maintain_order="left")
    message = (
        "occasion {cell} starts shortly before the previous one ends. "
        "Give its first row EVID 3 or 4 if it follows a washout, or else sort the rows by time."
    )
    is_ambiguous = table["is_ambiguous"] & (table["index"] == table["first_index"]) & (rows["evid"] < 3)
    source.raise_for_invalid_rows(is_ambiguous, column, message)
    return table["segment"]


def _shift_occasions(source: SourceTable, rows: pl.DataFrame) -> tuple[SourceTable, pl.DataFrame]:
    """Sort the rows, start each segment with a reset, and shift the earlier segments to end where it starts."""
    rows = rows.with_columns(reset_count=_IS_RESTART.cum_sum().over("id", "segment")).with_row_index()
    rows = rows.sort(pl.col("index").min().over("id"), "segment", "reset_count", "time", maintain_order=True)
    source = replace(source, frame=source.frame[rows["index"]], row_numbers=source.row_numbers[rows["index"]])
    is_same_id = pl.col("id") == pl.col("id").shift()
    starts_segment = pl.any_horizontal(pl.col(name) != pl.col(name).shift() for name in ("segment", "reset_count"))
    rows = rows.drop("index").with_columns(is_restart=(is_same_id & starts_segment).fill_null(False))
    # A covariate holds from its time on, so a change at a restart would also apply to the reading just before it.
    cells = source.frame.select(list_unreserved_columns(source))
    has_change = pl.any_horizontal(False, *(column.ne_missing(column.shift()) for column in cells))
    margin = _RESTART_MARGIN * (has_change & (_EVID.shift() == 0))
    rows = rows.with_columns(offset=(-_TIME.diff()).clip(0) * _IS_RESTART * (1 + margin))
    offset = pl.col("offset")
    rows = rows.with_columns(offset.shift(-1).fill_null(0).cum_sum(reverse=True).over("id"))
    shifted = pl.when(offset > 0).then((_TIME - offset).round_sig_figs(12)).otherwise(_TIME)
    rows = rows.with_columns(time=shifted, is_reset=pl.col("is_reset") | _IS_RESTART)
    # Rounding must not move a segment's last row past the next segment's first.
    return source, rows.with_columns(_TIME.cum_min(reverse=True).over("id"))
