"""The rows of a timeline that a state-space fit runs on."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from jumpflow.data.ragged_arrays import expand_group_indices
from jumpflow.data.timeline import Timeline

CHUNK_LENGTH, MIN_PARALLEL_ROW_COUNT = 512, 4096


class Rows(NamedTuple):
    """Pieces of a timeline, concatenated and padded to whole chunks. `rate` is the one in force before a row."""

    is_start: np.ndarray
    is_reset: np.ndarray
    elapsed: np.ndarray
    rate: np.ndarray
    covariates: np.ndarray
    impulse: np.ndarray
    reading: np.ndarray
    seen: np.ndarray
    is_training: np.ndarray

    @classmethod
    def from_timeline(
        cls, timeline: Timeline, starts: np.ndarray, lengths: np.ndarray, is_training: np.ndarray
    ) -> Self:
        """A censored reading counts as not measured."""
        piece, offset = expand_group_indices(lengths)
        rows, padding = starts[piece] + offset, (0, -len(offset) % CHUNK_LENGTH)
        is_real = np.pad(np.ones(len(rows), bool), padding)
        rows = np.pad(rows, padding)
        offset = np.pad(offset, padding)
        events = timeline.gather_events(rows, is_real)
        seen = events["seen"] & (events.get("censored", 0) == 0)
        rate = timeline.rate[timeline.rate_entry[np.where(offset > 0, rows - 1, rows)]]
        is_reset = events.get("reset", np.zeros(len(rows), bool))
        return cls(
            offset == 0,
            is_reset,
            events["elapsed"] * (offset > 0),
            rate,
            events["covariates"],
            events["impulse"],
            events["reading"],
            seen,
            is_training[rows] & is_real,
        )

    @property
    def piece_length(self) -> float:
        """The mean duration of a piece."""
        return self.elapsed.sum() / max((self.is_start & np.roll(~self.is_start, -1)).sum(), 1)

    def decimate_rows(self, factor: int) -> Self:
        """Keep every `factor`-th reading, with the mean rates between them. Impulses and resets stay as they are."""
        is_read = self.seen.any(1)
        is_kept = (is_read & (is_read.cumsum() % factor == 0)) | self.is_reset | self.impulse.any(1)
        is_start = self.is_start & np.roll(~self.is_start, -1)
        kept = np.flatnonzero(is_kept | is_start | np.roll(is_start, -1))
        elapsed, amount = (
            np.diff(np.cumsum(values, 0)[kept], axis=0, prepend=0)
            for values in (self.elapsed, self.rate * self.elapsed[:, None])
        )
        rows = self.select_rows(kept)
        rows = rows._replace(
            elapsed=elapsed,
            rate=np.where(elapsed[:, None] > 1e-6, amount / np.maximum(elapsed, 1e-6)[:, None], rows.rate),
        )
        return type(self)(
            *(np.pad(column, [(0, -len(kept) % CHUNK_LENGTH)] + [(0, 0)] * (column.ndim - 1)) for column in rows)
        )

    def split_halves(self, row_count: int, alignment: int) -> list[slice]:
        """Split the first `row_count` rows into two independent parts, if they are many and some piece allows it.

        The second part starts with a piece, at a multiple of `alignment`.
        """
        starts = alignment * np.flatnonzero(self.is_start[:row_count:alignment])
        middle = starts[np.abs(starts - row_count / 2).argsort()[: int(row_count >= MIN_PARALLEL_ROW_COUNT)]]
        return [slice(*bounds) for bounds in pairwise(np.unique([0, *middle, row_count]))]

    def select_rows(self, index: slice | np.ndarray) -> Self:
        return type(self)(*(column[index] for column in self))
