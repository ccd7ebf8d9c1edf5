"""The members' forecasts of held-out readings, on the loops that the fit has already compiled.

They equal the engine's, whose programs take longer to compile than most fits take, except that a censored reading
counts as not measured.
"""

import numpy as np

from jumpflow.core.devices import map_in_threads
from jumpflow.core.kalman import GaussianState
from jumpflow.core.parameters import unstack_members
from jumpflow.data.branches import QueryIndex, build_branches
from jumpflow.data.ragged_arrays import find_last_true_index
from jumpflow.data.timeline import Timeline
from jumpflow.estimation.state_space.prediction_errors import Branching, compute_errors, iterate_filter
from jumpflow.estimation.state_space.rows import CHUNK_LENGTH, Rows
from jumpflow.models.state_space.model import MAX_STATE_VARIANCE, StateSpaceModel, sample_gains


def forecast_members(
    ensemble: StateSpaceModel, timeline: Timeline, queries: QueryIndex, owner: np.ndarray, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictive means by query, member and variable, and the variances under each query's `owner` member.

    Args:
        draws: Standard normal draws of a subject's gains, by member, sample and variable. Further draws are ignored.
    """
    means = np.empty((len(owner), len(draws), timeline.seen.shape[1]))
    variance = np.empty_like(means[:, 0])
    origins, origin_index = np.unique(queries.origin, return_inverse=True)
    history, origin_rows = build_history(timeline, origins)

    def forecast_member(member: int, model: StateSpaceModel) -> None:
        states = filter_history(model, history, origin_rows)
        samples = [sample_gains(states, draw[: means.shape[2]], np) for draw in draws[member]]
        for is_owner in (False, True):
            if not len(selected := np.flatnonzero((owner == member) == is_owner)):
                continue
            used, branch = np.unique(origin_index[selected], return_inverse=True)
            rows, is_side, query_row = _build_future(timeline, origins[used], branch, queries.select_rows(selected))
            index = used[np.minimum(rows.is_start.cumsum(), len(used)) - 1]
            errors, variances = np.zeros((2, len(samples), len(selected), means.shape[2]))
            for number, sample in enumerate(samples):
                branching = Branching(sample, index, is_side)
                if is_owner:
                    chunks = [(part.error, part.variance) for part in iterate_filter(model, rows, branching)]
                    errors[number], variances[number] = np.concatenate(chunks, 1)[:, query_row]
                else:
                    gain = np.broadcast_to(0.0, (len(index), sample.mean.shape[1], means.shape[2]))
                    errors[number] = compute_errors(model, rows, gain, branching)[0][query_row]
            means[selected, member] = -errors.mean(0)  # The rows' readings are 0.
            if is_owner:
                white = np.exp(2 * model.noise.log_white_sd)
                variance[selected] = np.clip(variances, white, white + MAX_STATE_VARIANCE).mean(0) + errors.var(0)

    if len(owner):
        map_in_threads(np.errstate(all="ignore")(forecast_member), range(len(draws)), unstack_members(ensemble))
    return means, variance


def build_history(timeline: Timeline, origins: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Return each series' rows up to the last of its sorted `origins`, and the origins' indices among those rows."""
    series, index, counts = np.unique(timeline.series[origins], return_inverse=True, return_counts=True)
    starts = timeline.starts[series]
    lengths = origins[counts.cumsum() - 1] + 1 - starts
    rows = Rows.from_timeline(timeline, starts, lengths, np.ones(len(timeline.time), bool))
    return rows, origins + (lengths.cumsum() - lengths - starts)[index]


def filter_history(model: StateSpaceModel, rows: Rows, origin_rows: np.ndarray) -> GaussianState:
    """Return the filter's states after the sorted `origin_rows`."""
    bounds = np.searchsorted(origin_rows, np.arange(0, len(rows.seen) + 1, CHUNK_LENGTH))
    parts = []
    for number, outputs in enumerate(iterate_filter(model, rows)):
        index = origin_rows[bounds[number] : bounds[number + 1]] % CHUNK_LENGTH
        parts.append((np.asarray(outputs.mean)[index], np.asarray(outputs.covariance)[index]))
    return GaussianState(*map(np.concatenate, zip(*parts, strict=True)))


def _build_future(
    timeline: Timeline, origins: np.ndarray, query_branch: np.ndarray, queries: QueryIndex
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Return the rows of a branch from each origin, whether each is a side step, and the row of each query."""
    branches = build_branches(timeline, origins, query_branch, queries)
    count = len(branches.entry)
    index = np.arange(count + -count % CHUNK_LENGTH)
    events = branches.gather_events(index, index < count)[0]
    is_start = np.isin(index, branches.starts)
    rate = events["rate"]
    rate[is_start] = timeline.rate[timeline.rate_entry[origins]]
    no_reading, no_row = np.zeros((len(index), timeline.seen.shape[1])), np.zeros(len(index), bool)
    rows = Rows(
        is_start,
        events.get("reset", no_row),
        events["elapsed"],
        rate[np.roll(find_last_true_index(is_start | events["dosed"]), 1)],
        events["covariates"],
        events["impulse"],
        no_reading,
        no_reading > 0,
        no_row,
    )
    return rows, events["side"], branches.query_row
