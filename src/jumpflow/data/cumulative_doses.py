"""The amount of each intervention given up to any time."""

import numpy as np

from jumpflow.data.ragged_arrays import find_group_starts
from jumpflow.data.timeline import Timeline


class CumulativeDoses:
    """Amounts in a model's units, by timeline row and intervention.

    Attributes:
        rate: The running rates after each row.
        impulse: Each row's impulses.
        total: The amount given up to and including each row, plus a constant for each series.
    """

    def __init__(self, timeline: Timeline):
        self.timeline = timeline
        self.rate, self.impulse = timeline.rate[timeline.rate_entry], timeline.impulse[timeline.entry]
        self.total = np.cumsum(self.impulse + np.roll(self.rate, 1, 0) * timeline.elapsed[:, None], 0)

    @property
    def is_dose(self) -> np.ndarray:
        """By row and intervention, whether an impulse is given or the rate changes."""
        previous_rate = np.roll(self.rate, 1, 0) * ~find_group_starts(self.timeline.series)[:, None]
        return (self.impulse != 0) | (self.rate != previous_rate)

    def get_total_before(self, series: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return `total` strictly before each time."""
        timeline = self.timeline
        row = timeline.find_rows_before(series, time)
        return self.total[row] + self.rate[row] * ((time - timeline.time[row]) / timeline.median_interval)[:, None]

    def sum_between(self, rows: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the amounts between consecutive `edges`, in median intervals from each row, as adjacent columns."""
        series, time, interval = self.timeline.series[rows], self.timeline.time[rows], self.timeline.median_interval
        return np.hstack(
            list(np.diff([self.get_total_before(series, time + edge * interval) for edge in edges], axis=0))
        )
