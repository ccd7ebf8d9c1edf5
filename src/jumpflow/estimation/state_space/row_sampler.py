"""The rows that a state-space fit uses. Their number is bounded, so its time does not grow with the data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jumpflow.data.ragged_arrays import expand_group_indices
from jumpflow.data.timeline import Timeline
from jumpflow.estimation.state_space.least_squares import LeastSquaresProblem
from jumpflow.estimation.state_space.noise_estimation import MIN_SERIES_FOR_EFFECTS, MIN_SERIES_FOR_INITIAL_STATE
from jumpflow.estimation.state_space.rows import Rows
from jumpflow.models.spec import Spec

MEMBER_ROW_COUNT = 12_288
VALIDATION_ROW_COUNT = 4096
PIECE_LENGTH = 1024
READINGS_PER_HORIZON = 10
MAX_DECIMATED_CHANGE = 0.15
MIN_DECIMATED_ROW_COUNT = 1500


@dataclass
class RowSampler:
    """`horizon` is as in `LeastSquaresProblem`."""

    timeline: Timeline
    spec: Spec
    horizon: float | None
    rng: np.random.Generator

    @cached_property
    def series_count(self) -> int:
        return len(np.unique(self.timeline.series[self.timeline.is_observed]))

    def sample_rows(self, is_training: np.ndarray, training_count: int) -> Rows:
        """Return random pieces: about `training_count` rows of training ones, then some held-out ones."""
        starts, lengths = self._split_pieces()
        order = self.rng.permutation(len(starts))
        is_held_out = ~is_training[starts + lengths // 2][order]
        parts = (order[~is_held_out], training_count), (order[is_held_out], VALIDATION_ROW_COUNT)
        pieces = np.concatenate([part[lengths[part].cumsum() - lengths[part] < count] for part, count in parts])
        return Rows.from_timeline(self.timeline, starts[pieces], lengths[pieces], is_training)

    def build_problem(self, rows: Rows) -> LeastSquaresProblem:
        if not self.horizon:
            return LeastSquaresProblem(rows, None)
        # A rollout loses little by skipping readings that hardly differ, provided that enough remain.
        change = max(variable.change for variable in self.spec.variables)
        bounds = MAX_DECIMATED_CHANGE / change, len(self.timeline.time) / MIN_DECIMATED_ROW_COUNT, self.horizon / 20, 8
        factor = max(int(min(bounds)), 1)
        # Each series' own effects absorb its slow errors, so white residuals overstate what a rollout can rely on.
        efficiency = factor * READINGS_PER_HORIZON / self.horizon if self.series_count >= MIN_SERIES_FOR_EFFECTS else 1
        return LeastSquaresProblem(rows.decimate_rows(factor) if factor > 1 else rows, self.horizon, min(efficiency, 1))

    def _split_pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pieces' starts and lengths. Series that share an initial state keep theirs."""
        starts, lengths = self.timeline.starts, self.timeline.lengths
        if self.series_count >= MIN_SERIES_FOR_INITIAL_STATE:
            return starts, np.minimum(lengths, max(2 * PIECE_LENGTH, MEMBER_ROW_COUNT // self.series_count))
        if lengths.sum() <= MEMBER_ROW_COUNT:
            return starts, lengths
        series, index = expand_group_indices(np.maximum(lengths // PIECE_LENGTH, 1))
        return starts[series] + index * PIECE_LENGTH, np.minimum(lengths[series] - index * PIECE_LENGTH, PIECE_LENGTH)
