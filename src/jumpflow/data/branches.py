"""The future after a reading, as it is simulated when later readings are unknown.

Every query is answered on a branch from the last reading before it. A query inside the history therefore gets the
same answer as it would from the history truncated there.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jumpflow.data.ragged_arrays import build_sort_keys, expand_group_indices, find_group_starts, find_last_true_index
from jumpflow.data.timeline import Timeline, check_step_counts

GRID_TOLERANCE = 1e-4  # In median intervals. A dose or query within this of a feedback grid point is at that point.


class QueryIndex(NamedTuple):
    """Times to predict, each `lead` median intervals after the timeline row `origin`."""

    origin: np.ndarray
    time: np.ndarray
    lead: np.ndarray

    def select_rows(self, indices: np.ndarray | slice) -> "QueryIndex":
        return QueryIndex(self.origin[indices], self.time[indices], self.lead[indices])


@dataclass(frozen=True)
class ForecastBranches:
    """Concatenated rows of branches: the doses, a grid of the median interval from the origin, and the queries.

    Attributes:
        grid_index: A row's index on the grid, from 1, or 0 if it is off the grid.
        is_query_only: Whether a row leaves the state unchanged.
        query_row: The row whose prediction answers each query.
    """

    timeline: Timeline
    starts: np.ndarray
    lengths: np.ndarray
    entry: np.ndarray
    elapsed: np.ndarray
    time: np.ndarray
    covariate_row: np.ndarray
    grid_index: np.ndarray
    is_query_only: np.ndarray
    query_row: np.ndarray

    def gather_events(self, rows: np.ndarray, is_real: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """Return the fields of an `Event` for any array of rows, and their grid indices."""
        rows = np.minimum(rows, len(self.entry) - 1)
        entry, elapsed = self.entry[rows] * is_real, self.elapsed[rows] * is_real
        fields = self.timeline.gather_inputs(entry, elapsed, self.covariate_row[rows], self.time[rows])
        return fields | {"side": self.is_query_only[rows]}, (self.grid_index[rows] * is_real).astype(np.int32)


def index_queries(
    timeline: Timeline, series: np.ndarray, time: np.ndarray, cutoff: np.ndarray | None = None
) -> QueryIndex:
    """Find each query's origin: the last reading before its `time`, and at or before its `cutoff` if one is given."""
    previous_row = timeline.find_rows_before(series, time)
    last_usable_row = (
        previous_row if cutoff is None else np.minimum(previous_row, timeline.find_rows_until(series, cutoff))
    )
    if cutoff is not None:  # A series' empty first row shares the time of its first event.
        last_usable_row = np.where(cutoff == -np.inf, timeline.starts[series], last_usable_row)
    origin = timeline.last_observed_row[last_usable_row]
    lead = np.where(
        previous_row == timeline.starts[series], 0, (time - timeline.time[origin]) / timeline.median_interval
    )
    check_step_counts(lead.max(initial=0, keepdims=True), timeline.median_interval)
    return QueryIndex(origin, time, lead)


def build_branches(
    timeline: Timeline, origins: np.ndarray, query_branch: np.ndarray, queries: QueryIndex
) -> ForecastBranches:
    """Build a branch from each row in `origins`. Query i lies on the branch `query_branch[i]`."""
    lead, interval = queries.lead, timeline.median_interval
    previous_row = np.maximum(timeline.find_rows_before(timeline.series[queries.origin], queries.time), queries.origin)
    last_row, max_lead = origins.copy(), np.zeros(len(origins))
    np.maximum.at(last_row, query_branch, previous_row)
    np.maximum.at(max_lead, query_branch, lead)

    # The recorded rows. Every branch starts with its origin, emptied, so that each query has a row to step from.
    branch, offset = expand_group_indices(last_row - origins + 1)
    source_row = origins[branch] + offset
    is_kept = timeline.changes_input[source_row] | (offset == 0)
    branch, source_row = branch[is_kept], source_row[is_kept]
    row_lead = (timeline.time[source_row] - timeline.time[origins][branch]) / interval
    grid_index = np.where(np.abs(row_lead - np.rint(row_lead)) < GRID_TOLERANCE, np.rint(row_lead), 0).astype(np.int64)
    grid_index *= find_group_starts(branch, grid_index)

    # The grid points that coincide with no recorded row.
    point_counts = np.floor(max_lead + GRID_TOLERANCE).astype(np.int64)
    point_branch, point_offset = expand_group_indices(point_counts)
    is_free, is_on_grid = np.ones(len(point_offset), bool), (grid_index > 0) & (grid_index <= point_counts[branch])
    is_free[(point_counts.cumsum() - point_counts)[branch[is_on_grid]] + grid_index[is_on_grid] - 1] = False
    point_branch, point_index = point_branch[is_free], point_offset[is_free] + 1
    order = np.argsort(
        build_sort_keys(np.append(branch, point_branch), np.append(row_lead, point_index)), kind="stable"
    )
    is_recorded = order < len(branch)
    pairs = ((branch, point_branch), (row_lead, point_index), (grid_index, point_index))
    branch, row_lead, grid_index = (np.append(recorded, added)[order] for recorded, added in pairs)
    source_row = source_row[order[find_last_true_index(is_recorded)]]
    is_start = find_group_starts(branch)

    # A query follows the recorded rows before it, and the grid points that precede it by more than the tolerance.
    row_keys = build_sort_keys(branch, row_lead + GRID_TOLERANCE * ~is_recorded)
    by_time = np.searchsorted(row_keys, build_sort_keys(query_branch, lead - 2 * GRID_TOLERANCE)) - 1
    source_keys = build_sort_keys(branch, source_row)[is_recorded]
    by_source = np.searchsorted(source_keys, build_sort_keys(query_branch, previous_row), "right") - 1
    preceding = np.maximum(by_time, np.flatnonzero(is_recorded)[by_source])
    following = np.minimum(preceding + 1, len(branch) - 1)
    # Where the following row is at the query's time, that row's prediction is the answer.
    is_shared = (
        (following > preceding) & (branch[following] == query_branch) & (np.abs(row_lead[following] - lead) < 1e-6)
    )
    if timeline.reset is not None:
        is_shared &= ~(is_recorded[following] & timeline.reset[timeline.entry[source_row[following]]])

    separate = np.flatnonzero(~is_shared)
    order = np.argsort(np.append(2 * np.arange(len(branch)), 2 * preceding[separate] + 1), kind="stable")
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    query_row = position[following]
    query_row[separate] = position[len(branch) :]
    covariate_row, starts = timeline.covariate_row[source_row], position[np.flatnonzero(is_start)]

    def interleave_rows(of_events: np.ndarray, of_queries: np.ndarray) -> np.ndarray:
        return np.append(of_events, of_queries[separate])[order]

    return ForecastBranches(
        timeline,
        starts,
        np.diff(starts, append=len(order)),
        entry=interleave_rows(np.where(is_recorded & ~is_start, timeline.entry[source_row], 0), 0 * preceding),
        elapsed=interleave_rows(np.diff(row_lead, prepend=0) * ~is_start, np.maximum(lead - row_lead[preceding], 0)),
        time=interleave_rows(timeline.time[origins][branch] + row_lead * interval, queries.time),
        covariate_row=interleave_rows(
            np.where(is_start, covariate_row, np.roll(covariate_row, 1)), covariate_row[preceding]
        ),
        grid_index=interleave_rows(grid_index, 0 * preceding),
        is_query_only=order >= len(branch),
        query_row=query_row,
    )
