"""Running a fitted ensemble: through each history once, then along a branch from each origin, in bounded memory.

Values are in a model's units, and the precision is the timeline's.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jumpflow import limits
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, Prediction
from jumpflow.data.batching import Chunk, iterate_chunks
from jumpflow.data.branches import ForecastBranches, QueryIndex, build_branches
from jumpflow.data.ragged_arrays import expand_group_indices
from jumpflow.data.timeline import Timeline
from jumpflow.errors import cite_parameter
from jumpflow.prediction.ensemble.programs import advance_branch_chunk, advance_history_chunk, compute_state_size
from jumpflow.prediction.ensemble.sampling import SamplingConfig
from jumpflow.prediction.result_cache import get_or_compute
from jumpflow.progress import ForecastProgress

# By batch size. Each call has a fixed cost, which a small batch spreads over a longer chunk.
HISTORY_CHUNK_LENGTHS, BRANCH_CHUNK_LENGTHS = {1: 256, 16: 128, 128: 64}, {1: 128, 32: 16}
HISTORY_BATCH_SIZES, BRANCH_BATCH_SIZES = (*HISTORY_CHUNK_LENGTHS,), (*BRANCH_CHUNK_LENGTHS,)
MAX_PENDING_ORIGINS, MAX_BRANCH_ROWS = 2048, 500_000
MAX_CACHED_SERIES, MAX_CACHED_ROWS = 48, 1_000_000

type EventEditor = Callable[[dict[str, Any], Chunk], dict[str, Any]]


class PredictiveSamples(NamedTuple):
    """The predictions for the queries numbered `queries`, with axes query, member, sample and variable."""

    queries: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def compute_member_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each member's predictive mean and variance."""
        return self.mean.mean(2), self.variance.mean(2) + self.mean.var(2)

    def compute_pooled_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ensemble's mean and standard deviation, which includes the variance between members."""
        mean, variance = self.compute_member_moments()
        return mean.mean(1), np.sqrt(variance.mean(1) + mean.var(1))


def count_members(ensemble: AbstractModel) -> int:
    return len(jax.tree.leaves(ensemble)[0])


def count_forecast_steps(queries: QueryIndex) -> float:
    """Return the number of queries and of grid points on their branches, or raise `LimitError`."""
    max_lead = np.zeros(queries.origin.max(initial=0) + 1)
    np.maximum.at(max_lead, queries.origin, queries.lead)
    remedy = f"Shorten {cite_parameter('horizon')}, look for a mistyped time, or forecast fewer series at once."
    limits.check_limit("forecast steps", grid_point_count := np.floor(max_lead).sum(), remedy)
    return grid_point_count + len(queries.lead)


def simulate_queries(
    ensemble: AbstractModel,
    timeline: Timeline,
    queries: QueryIndex,
    sampling: SamplingConfig,
    state: np.ndarray | None = None,
    progress: ForecastProgress | None = None,
) -> Iterator[PredictiveSamples]:
    """Answer every query once, in no particular order. `state` is as in `iterate_states`."""
    total_steps, completed_steps = count_forecast_steps(queries), 0

    def report_steps(step_count: int) -> None:
        nonlocal completed_steps
        completed_steps += step_count
        if progress:
            progress.report_fraction(completed_steps / total_steps)

    by_origin = np.argsort(queries.origin, kind="stable")
    origins, first_queries, query_counts = np.unique(queries.origin[by_origin], return_index=True, return_counts=True)
    for index, states in _group_states(iterate_states(ensemble, timeline, origins, state)):
        counts = query_counts[index]
        branch, offset = expand_group_indices(counts)
        pending = by_origin[first_queries[index][branch] + offset]
        max_lead = np.maximum.reduceat(queries.lead[pending], counts.cumsum() - counts)
        part = ((max_lead + counts).cumsum() // MAX_BRANCH_ROWS).astype(np.int64)
        for number in np.unique(part):
            is_in_part, selected = part == number, pending[part[branch] == number]
            query_branch = expand_group_indices(counts[is_in_part])[0]
            branches = build_branches(timeline, origins[index][is_in_part], query_branch, queries.select_rows(selected))
            for samples in _answer_queries(ensemble, branches, states[:, is_in_part], sampling, report_steps):
                yield samples._replace(queries=selected[samples.queries])


def iterate_states(
    ensemble: AbstractModel, timeline: Timeline, rows: np.ndarray, state: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices into the sorted `rows`, and the flattened states just after them, by member and row.

    For a timeline of one series, `state` may give the state just after its first event.
    """
    series, last = np.unique(timeline.series[rows][::-1], return_index=True)
    starts = timeline.starts[series] + (0 if state is None else 2)
    lengths = rows[::-1][last] + 1 - starts
    if 0 < len(series) == len(rows) <= MAX_CACHED_SERIES and lengths.min() > 1 and lengths.sum() <= MAX_CACHED_ROWS:
        # A plan can add doses to a history's last row, but the rows before it are the same under every plan.
        sequence, offset = expand_group_indices(lengths - 1)
        inputs = "states", lengths, state, timeline.gather_events(starts[sequence] + offset, np.True_)
        state = get_or_compute(
            ensemble, inputs, lambda: _compute_last_states(ensemble, timeline, starts, lengths - 1, state)
        )
        starts, lengths = rows, np.ones_like(lengths)
    yield from _select_states(run_histories(ensemble, timeline, starts, lengths, state), rows)


def concatenate_states(parts: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the states that `iterate_states` yields, in the order of its `rows`."""
    indices, states = zip(*parts, strict=True)
    return np.concatenate(states, 1)[:, np.argsort(np.concatenate(indices))]


def run_histories(
    ensemble: AbstractModel,
    timeline: Timeline,
    starts: np.ndarray,
    lengths: np.ndarray,
    initial_state: np.ndarray | None = None,
    edit_events: EventEditor = lambda fields, chunk: fields,
) -> Iterator[tuple[Chunk, tuple[Prediction, Any]]]:
    """Yield chunks of rows, with each member's predictions before them and flattened states after them.

    `initial_state` has axes member, sequence and state.
    """
    member_count, dtype = count_members(ensemble), timeline.reading.dtype

    def advance_chunk(chunk: Chunk, state: Any) -> tuple[Any, Any]:
        events = Event(**edit_events(timeline.gather_events(chunk.rows, chunk.is_real), chunk))
        if state is None and initial_state is not None:
            state = initial_state[:, chunk.sequences].astype(dtype, copy=False)
        if is_first := state is None:
            state = np.zeros((member_count, len(chunk.rows), compute_state_size(ensemble, events)), dtype)
        return advance_history_chunk(ensemble, state, events, chunk.is_real, is_first)

    return iterate_chunks(advance_chunk, starts, lengths, HISTORY_CHUNK_LENGTHS, HISTORY_BATCH_SIZES)


def run_branches(
    ensemble: AbstractModel,
    branches: ForecastBranches,
    selected: np.ndarray,
    states: np.ndarray,
    sampling: SamplingConfig,
    edit_events: EventEditor = lambda fields, chunk: fields,
) -> Iterator[tuple[Chunk, Prediction]]:
    """Run the `selected` branches from `states`. Predictions have axes member, batch, sample, time and variable."""
    member_count = len(states)
    effect_noise = sampling.sample_random_effect_noise(member_count)

    def advance_chunk(chunk: Chunk, state: Any) -> tuple[Any, Any]:
        fields, grid_index = branches.gather_events(chunk.rows, chunk.is_real)
        events, noise = sampling.add_feedback(edit_events(fields, chunk), grid_index, member_count)
        if is_first := state is None:
            state = np.repeat(states[:, selected[chunk.sequences], None], sampling.sample_count, 2)
        return advance_branch_chunk(ensemble, state, events, chunk.is_real, noise, effect_noise, is_first)

    starts, lengths = branches.starts[selected], branches.lengths[selected]
    return iterate_chunks(advance_chunk, starts, lengths, BRANCH_CHUNK_LENGTHS, BRANCH_BATCH_SIZES)


def _compute_last_states(
    ensemble: AbstractModel, timeline: Timeline, starts: np.ndarray, lengths: np.ndarray, state: np.ndarray | None
) -> np.ndarray:
    chunks = run_histories(ensemble, timeline, starts, lengths, state)
    return concatenate_states(_select_states(chunks, starts + lengths - 1))


def _select_states(chunks: Iterator[tuple[Chunk, Any]], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices into the sorted `rows`, and the states that `run_histories` returned for them."""
    for chunk, (_, states) in chunks:
        index = np.minimum(np.searchsorted(rows, chunk.rows), len(rows) - 1)
        if (is_selected := chunk.is_real & (rows[index] == chunk.rows)).any():
            yield index[is_selected], np.asarray(states)[:, is_selected]


def _answer_queries(
    ensemble: AbstractModel,
    branches: ForecastBranches,
    states: np.ndarray,
    sampling: SamplingConfig,
    report_steps: Callable[[int], None],
) -> Iterator[PredictiveSamples]:
    order = np.argsort(branches.query_row, kind="stable")
    sorted_rows = branches.query_row[order]
    for chunk, predicted in run_branches(ensemble, branches, np.arange(len(branches.starts)), states, sampling):
        low, high = (np.searchsorted(sorted_rows, chunk.rows[chunk.is_real], side) for side in ("left", "right"))
        cell, offset = expand_group_indices(high - low)
        report_steps(len(cell) + np.count_nonzero(branches.grid_index[chunk.rows[chunk.is_real]]))
        batch, step = (axis[cell] for axis in np.nonzero(chunk.is_real))
        if len(cell):
            yield PredictiveSamples(
                order[low[cell] + offset], *(np.asarray(part)[:, batch, :, step] for part in predicted)
            )


def _group_states(parts: Iterator[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    indices, states = [], []
    for index, state in parts:
        indices.append(index)
        states.append(state)
        if sum(map(len, indices)) >= MAX_PENDING_ORIGINS:
            yield np.concatenate(indices), np.concatenate(states, 1)
            indices, states = [], []
    if indices:
        yield np.concatenate(indices), np.concatenate(states, 1)
