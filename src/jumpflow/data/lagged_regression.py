"""Linear regressions that control for one variable's earlier readings and for the earlier doses."""

import numpy as np

from jumpflow.data.cumulative_doses import CumulativeDoses

MAX_ROWS = 20_000
LAG_COUNT = 4
PAST_EDGES = np.array([0, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 32])  # Of the bins of past doses, in median intervals.


class VariableReadings:
    """The readings of one variable. An `index` argument refers to `rows` and `values`.

    Attributes:
        rows: The timeline rows that hold a reading of `variable`.
        values: Those readings, standardised.
    """

    def __init__(self, doses: CumulativeDoses, variable: int):
        timeline = doses.timeline
        self.doses, self.variable = doses, variable
        self.rows = np.flatnonzero(timeline.seen[timeline.entry, variable])
        self.values = timeline.reading[timeline.entry[self.rows], variable]

    def select_indices(self, max_count: int = MAX_ROWS) -> np.ndarray:
        """Return at most `max_count` indices of readings that are not the first of their series."""
        return subsample_indices(1 + np.flatnonzero(np.diff(self.doses.timeline.series[self.rows]) == 0), max_count)

    def find_lag_indices(self, index: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """Return `index - lags`, by reading and lag, clipped to the first reading of each series."""
        timeline = self.doses.timeline
        first_index = np.searchsorted(self.rows, timeline.starts[timeline.series[self.rows[index]]])
        return np.maximum(index[:, None] - lags, first_index[:, None])

    def build_design(self, index: np.ndarray) -> np.ndarray:
        """Return regressors that describe the history strictly before each reading."""
        doses, timeline, rows = self.doses, self.doses.timeline, self.rows[index]
        lag_rows = self.rows[self.find_lag_indices(index, np.arange(1, LAG_COUNT + 1))]
        lagged, first_rows = timeline.reading[timeline.entry[lag_rows]], timeline.starts[timeline.series[rows]]
        spans = (timeline.time[rows] - timeline.time[[first_rows, lag_rows[:, 0]]]) / timeline.median_interval
        past_doses = doses.sum_between(rows, -PAST_EDGES), doses.rate[rows - 1]
        return np.column_stack(
            [np.ones(len(rows)), *np.log1p(spans), lagged[:, :, self.variable], lagged[:, 0], *past_doses]
        )

    def compute_next_doses(self, index: np.ndarray) -> np.ndarray:
        """Return the dose sizes in the median interval after each reading, cut short at the next reading.

        Doses from the next reading on are excluded, since they can respond to it.
        """
        timeline, rows = self.doses.timeline, self.rows[index]
        observed = np.flatnonzero(timeline.is_observed)
        next_rows = observed.take(np.searchsorted(observed, rows, "right"), mode="clip")
        series, start = timeline.series[rows], timeline.time[rows]
        has_next = (timeline.series[next_rows] == series) & (timeline.time[next_rows] > start)
        end = np.minimum(start + timeline.median_interval, np.where(has_next, timeline.time[next_rows], np.inf))
        return compute_dose_sizes(self.doses, series, start, end)


def compute_dose_sizes(doses: CumulativeDoses, series: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return, by interval and intervention, the sum of the impulses plus the mean rate from `start` to before `end`."""
    timeline, impulse_totals = doses.timeline, doses.impulse.cumsum(0, np.float64)
    first_rows, last_rows = (timeline.find_rows_before(series, time) for time in (start, end))
    impulses = impulse_totals[last_rows] - impulse_totals[first_rows]
    infused = doses.get_total_before(series, end) - doses.get_total_before(series, start) - impulses
    return impulses + infused * (timeline.median_interval / (end - start))[:, None]


def subsample_indices(indices: np.ndarray, max_count: int = MAX_ROWS) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices[:: -(-len(indices) // max_count) or 1]


def compute_residuals(design: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """Return the least-squares residuals of each column of `targets`, or `None` if `design` has too few rows."""
    design = design[:, design.any(0)]
    if len(design) < 2 * design.shape[1] + 10:
        return None
    return targets - design @ np.linalg.lstsq(design, targets, rcond=1e-7)[0]


def compute_clustered_sd(terms: np.ndarray) -> np.ndarray:
    """Return the standard error of `terms.sum(0)`, clustered by runs of rows to allow for autocorrelated misfit."""
    clusters = np.add.reduceat(terms, np.arange(0, len(terms), max(min(len(terms) // 50, 20), 1)))
    return np.sqrt(((clusters - clusters.mean(0)) ** 2).sum(0))
