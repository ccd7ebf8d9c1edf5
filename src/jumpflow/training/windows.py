"""Batches of windows sampled from a timeline, in a few fixed shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np

from jumpflow.core.events import Event, WarmStart
from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.ragged_arrays import round_up_length
from jumpflow.data.timeline import Timeline
from jumpflow.training.objectives import WindowBatch

TARGET_BATCH_ROWS = 4096
MIN_STREAM_COUNT = 8  # The minimum for streamed data. The batch size grows with any further streams.
MAX_WINDOW_LENGTH, MAX_FUTURE_LENGTH = 256, 1024
MAX_LONG_HISTORY_LENGTH = 4096
LONG_HISTORY_FORK_COUNT = 32
WARM_START_EDGES = np.array([np.inf, *np.geomspace(2048, 1, 19), 0])  # In median intervals before the window.
WARM_START_DRAW_COUNT, MAX_WARM_START_NOISE_SD = 32, 2.0


@dataclass(frozen=True)
class BatchShape:
    """A batch of `size` windows of `length` rows, each with `fork_count` futures of `future_length` rows.

    Attributes:
        conditioning_window: If set, the only future starts after the readings of this many median intervals.
        allows_bucketing: Whether short series may be batched separately, in shorter windows.
        has_warm_start: Whether a batch of rollouts includes a `WarmStart`.
    """

    size: int
    length: int
    fork_count: int = 0
    future_length: int = 0
    conditioning_window: float | None = None
    allows_bucketing: bool = True
    has_warm_start: bool = False

    def split_batch(self, stream_count: int) -> Self:
        """Return the shape of one stream's part of a batch. All streams must have the same shape at every step."""
        if stream_count == 1:
            return self
        return replace(self, size=max(self.size // MIN_STREAM_COUNT, 1), allows_bucketing=False)

    def extend_history(self, series_length: int) -> Self:
        """Return the shape of a small batch whose windows span series of `series_length` rows, up to a limit."""
        length = round_up_length(min(series_length, MAX_LONG_HISTORY_LENGTH))
        fork_count = LONG_HISTORY_FORK_COUNT if self.fork_count else 0
        return replace(self, size=MIN_STREAM_COUNT, length=length, fork_count=fork_count, allows_bucketing=False)

    @classmethod
    def from_timeline(
        cls, timeline: Timeline, horizon: float, rollout: bool, conditioning_window: float | None = None
    ) -> Self:
        """Choose windows that cover the 90th percentile of series length, or else a history of several horizons.

        Args:
            horizon: In median intervals.
            rollout: Whether the windows have futures.
            conditioning_window: As in `FitConfig`.
        """
        row_count = len(timeline.time)
        series_length = round_up_length(np.quantile(timeline.lengths, 0.9))
        rows_per_horizon = horizon * row_count / max(timeline.elapsed.sum(), 1)
        length = min(series_length, round_up_length(np.clip(4 * rows_per_horizon, 128, MAX_WINDOW_LENGTH)))
        future_length = fork_count = 0
        if rollout:
            end_times = timeline.time + (horizon + 0.01) * timeline.median_interval
            rows_ahead = np.quantile(timeline.find_rows_before(timeline.series, end_times) - np.arange(row_count), 0.9)
            future_length = round_up_length(min(rows_ahead, MAX_FUTURE_LENGTH, max(row_count / 4, 8)))
            if conditioning_window:
                history_length = (
                    timeline.find_last_reading_within(timeline.starts, conditioning_window) - timeline.starts
                ).max() + 1
                future_length = round_up_length(min(timeline.lengths.max() - 1, future_length))
                return cls(64, round_up_length(history_length), 1, future_length, conditioning_window)
            length = min(length, 96)
            fork_count = int(np.clip(round(2 * length / future_length), 1, 8))
        rows_per_window = length + fork_count * future_length / 2
        size = min(TARGET_BATCH_ROWS / rows_per_window, 2 * row_count / (length + future_length))
        return cls(int(2 ** np.clip(np.round(np.log2(size)), 3, 6)), length, fork_count, future_length)


class WindowSampler:
    """Random windows for each member, around its training readings or around its held-out readings.

    If most series are much shorter than the window, they are bucketed into batches of a second, shorter shape.
    """

    def __init__(self, timeline: Timeline, fold: np.ndarray, member_count: int, shape: BatchShape, horizon: float):
        self.timeline = timeline
        self.fold = fold
        self.member_count = member_count
        self.shape = shape
        self.horizon = horizon
        self.reading_rows = np.flatnonzero(timeline.is_observed)
        self.short_length = round_up_length(shape.length / 4)
        is_short = timeline.lengths <= self.short_length
        is_bucketed = shape.allows_bucketing and shape.length >= 64 and 0.6 < is_short.mean() < 1
        self.is_short = is_short[timeline.series[self.reading_rows]] & is_bucketed
        self.doses = CumulativeDoses(timeline) if shape.has_warm_start else None

    def iterate_batches(self, rng: np.random.Generator, held_out: bool) -> Iterator[WindowBatch]:
        """Yield batches indefinitely, with leading axes for members and windows."""
        timeline, shape, series = self.timeline, self.shape, self.timeline.series[self.reading_rows]
        windows_per_series = np.maximum(timeline.lengths[series] / (shape.length + shape.future_length), 1)
        # These sampling weights give every reading the same expected number of uses.
        weights = windows_per_series / np.bincount(timeline.series, timeline.is_observed)[series]
        pools: dict[bool, list[tuple[np.ndarray, np.ndarray]]] = {}
        for is_short in np.unique(self.is_short).tolist():
            in_bucket, pools[is_short] = self.is_short == is_short, []
            for member in range(self.member_count):
                mask = in_bucket & self._is_target(self.reading_rows, member, held_out)
                mask = mask if mask.any() else in_bucket
                pools[is_short].append((self.reading_rows[mask], weights[mask].cumsum()))
        short_fraction = weights[self.is_short].sum() / weights.sum()
        for index in count():
            is_short = int((index + 1) * short_fraction) > int(index * short_fraction)
            anchors = [rows[np.searchsorted(cdf, rng.random(shape.size) * cdf[-1])] for rows, cdf in pools[is_short]]
            yield self._build_batch(np.stack(anchors), self.short_length if is_short else shape.length, rng, held_out)

    def _is_target(self, rows: np.ndarray, member: Any, held_out: bool) -> np.ndarray:
        """Return whether `member` is scored on `rows`. A dataset's only reading is both trained on and held out."""
        is_held_out = self.fold[np.minimum(rows, len(self.fold) - 1)] == member
        return (is_held_out == held_out) | (len(self.reading_rows) < 2)

    def _build_batch(self, anchors: np.ndarray, length: int, rng: np.random.Generator, held_out: bool) -> WindowBatch:
        """Return windows of `length` rows that start at a random offset before the rows `anchors`."""
        timeline, shape, series = self.timeline, self.shape, self.timeline.series[anchors]
        series_start, total_length = timeline.starts[series], length + shape.future_length
        end = series_start + timeline.lengths[series]
        start = anchors - rng.integers(total_length, size=anchors.shape)
        max_start = np.where(end - series_start > total_length, end - length - shape.future_length // 2, series_start)
        start = timeline.last_observed_row[np.clip(start, series_start, max_start)]
        start = series_start if shape.conditioning_window else start
        rows = start[..., None] + np.arange(length)
        fields = timeline.gather_events(rows, rows < end[..., None])
        # A window that starts within a series is initialised with the rates in effect at that row.
        fields["elapsed"][..., 0], fields["dosed"][..., 0] = 0, start > series_start
        fields["rate"][..., 0, :] = timeline.rate[timeline.rate_entry[start]]
        members = np.arange(self.member_count)[:, None, None]
        batch = WindowBatch(Event(**fields), self._is_target(rows, members, held_out))
        if not shape.fork_count:
            return batch

        origins = self._sample_origins(start, end, length, rng)
        future_length = min(shape.future_length, length) if length < shape.length else shape.future_length
        rows = origins[..., None] + 1 + np.arange(future_length)
        futures = Event(**timeline.gather_events(rows, rows < end[..., None, None]))
        is_within_horizon = futures.elapsed.cumsum(-1) <= (self.horizon + (shape.conditioning_window or 0)) * 1.001
        is_first_reading = futures.seen.any(-1).cumsum(-1) == 1
        is_scored = self._is_target(rows, members[..., None], held_out) & (is_within_horizon | is_first_reading)
        offsets = (origins - start[..., None]).astype(np.int32)
        warm_start = self.doses and _build_warm_start(
            self.doses, start, rng, 0 if held_out else MAX_WARM_START_NOISE_SD
        )
        return batch._replace(origins=offsets, futures=futures, is_future_scored=is_scored, warm_start=warm_start)

    def _sample_origins(self, start: np.ndarray, end: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return the rows after which futures start. Three quarters leave `future_length` rows before `end`."""
        timeline, shape = self.timeline, self.shape
        offset_limit = np.minimum(end - start - 1, length)[..., None]
        full_horizon_limit = np.clip((end - start)[..., None] - shape.future_length, offset_limit / 4, offset_limit)
        size = (*start.shape, shape.fork_count)
        limits = np.where(rng.random(size) < 0.75, full_horizon_limit, offset_limit)
        offsets = np.minimum(limits * rng.random(size) ** 0.7 + 0.7, offset_limit - 1).astype(np.int64)
        if shape.conditioning_window:
            return timeline.find_last_reading_within(start.ravel(), shape.conditioning_window).reshape(size)
        return timeline.last_observed_row[start[..., None] + offsets]


def _build_warm_start(
    doses: CumulativeDoses, start: np.ndarray, rng: np.random.Generator, max_noise_sd: float
) -> WarmStart:
    """Return what precedes the rows `start`. The standard deviation of the noise varies between windows."""
    timeline, rows = doses.timeline, start[..., None]
    series, first_rows = timeline.series[rows], timeline.starts[timeline.series[rows]]
    times = np.maximum(timeline.time[rows] - WARM_START_EDGES * timeline.median_interval, timeline.time[first_rows])
    totals = doses.get_total_before(np.broadcast_to(series, times.shape).ravel(), times.ravel())
    amounts = np.diff(totals.reshape(*times.shape, totals.shape[-1]), axis=-2)
    durations = np.diff(times) / timeline.median_interval
    noise_sd = rng.uniform(0, max_noise_sd, rows.shape) * (times[..., -1:] > times[..., :1])
    noise = noise_sd * rng.standard_normal((*start.shape, WARM_START_DRAW_COUNT))
    fields = durations, amounts / np.maximum(durations, 1e-9)[..., None], noise
    return WarmStart(*(values.astype(timeline.reading.dtype) for values in fields))
