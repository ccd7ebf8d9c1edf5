"""Batches of whole series with their labels, and the loss on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jumpflow.core.events import Event
from jumpflow.data.ragged_arrays import round_up_length
from jumpflow.data.timeline import Timeline
from jumpflow.models.neural.classifiers import AbstractClassifier
from jumpflow.training.objectives import LossAccumulator

BATCH_SIZE = 32
MIN_BATCH_SIZE = 4
MAX_BATCH_ROWS = 65_536
READING_DROP_RATE, LABEL_SMOOTHING = 0.15, 0.05


class ClassificationBatch(NamedTuple):
    """Padded series. `dropout_mask` multiplies the inputs of the classifier's head."""

    events: Event
    label: Any
    dropout_mask: Any


@dataclass(frozen=True)
class CrossEntropyLoss:
    """Cross-entropy with label smoothing. The fitted temperature later corrects the resulting underconfidence."""

    def __call__(self, model: Any, batch: ClassificationBatch) -> LossAccumulator:
        class_losses = -jax.nn.log_softmax(model(batch.events, batch.dropout_mask))
        label_loss = jnp.take_along_axis(class_losses, batch.label[:, None], 1).sum()
        smoothed_loss = (1 - LABEL_SMOOTHING) * label_loss + LABEL_SMOOTHING * class_losses.mean(1).sum()
        return LossAccumulator(cost=(smoothed_loss, len(batch.label)))


def iterate_batches(
    timeline: Timeline,
    labels: np.ndarray,
    member_masks: np.ndarray,
    model: AbstractClassifier,
    rng: np.random.Generator,
    augment: bool,
) -> Iterator[ClassificationBatch]:
    """Yield batches indefinitely, with leading axes for members and series.

    Args:
        member_masks: A mask, by member and series, of the series to sample from.
        augment: Whether to apply dropout to the readings and to the head's inputs. In a ragged timeline, whole
            variables are dropped too, because a model can overfit to which of them are measured.
    """
    lengths = _choose_bucket_lengths(timeline.lengths[member_masks.any(0)])
    bucket = np.minimum(np.searchsorted(lengths, timeline.lengths), len(lengths) - 1)
    pools = [member_masks & (bucket == index) for index in range(len(lengths))]
    if not pools[0].any(1).all():
        pools, lengths = [member_masks], lengths[-1:]
    fractions = np.array([pool.sum() for pool in pools]) / member_masks.sum()
    deficits = np.zeros(len(pools))
    pools[-1] = pools[-1] | member_masks & ~pools[-1].any(1, keepdims=True)  # A member may have no long series.
    iterators = [
        [_iterate_shuffled(np.flatnonzero(mask), int(choose_batch_size(length)), rng) for mask in pool]
        for pool, length in zip(pools, lengths, strict=True)
    ]
    head_drop_rate, variable_drop_rate = (0.5, 0.2) if timeline.is_ragged else (0.25, 0)
    while True:
        deficits += fractions
        deficits[index := int(deficits.argmax())] -= 1
        series = np.stack([next(iterator) for iterator in iterators[index]])
        events = _gather_series_events(timeline, series, lengths[index])
        dropout_mask = np.ones((*series.shape, model.head_input_size), np.float32)
        if augment:
            is_row_kept = rng.random(events.elapsed.shape, np.float32)[..., None] > READING_DROP_RATE
            is_variable_kept = rng.random((*series.shape, 1, events.seen.shape[-1])) > variable_drop_rate
            events = events._replace(seen=events.seen & is_row_kept & is_variable_kept)
            is_input_kept = rng.random(dropout_mask.shape, np.float32) > head_drop_rate
            dropout_mask = is_input_kept / np.float32(1 - head_drop_rate)
        yield ClassificationBatch(events, labels[series].astype(np.int32), dropout_mask)


def choose_batch_size(length: np.ndarray) -> np.ndarray:
    """Return a power of 2. A batch of long series holds fewer, which bounds the memory and time of a step."""
    return np.clip(2 ** np.floor(np.log2(MAX_BATCH_ROWS / length)), MIN_BATCH_SIZE, BATCH_SIZE).astype(int)


def _gather_series_events(timeline: Timeline, series: np.ndarray, length: int) -> Event:
    """Return the events of `series`, an index array of any shape, padded to `length`."""
    offsets = np.arange(length)
    is_valid = offsets < timeline.lengths[series][..., None]
    rows = timeline.starts[series][..., None] + np.where(is_valid, offsets, 0)
    return Event(**timeline.gather_events(rows, is_valid))


def _choose_bucket_lengths(lengths: np.ndarray) -> np.ndarray:
    """Return one padded length, or two if the shorter one saves over a quarter of the rows."""
    longest = round_up_length(lengths.max())
    candidates = np.unique([round_up_length(length) for length in np.quantile(lengths, [0.5, 0.7, 0.8, 0.9, 0.97])])
    mean_lengths = [np.where(lengths <= candidate, candidate, longest).mean() for candidate in candidates]
    return np.array([candidates[np.argmin(mean_lengths)], longest] if min(mean_lengths) < 0.75 * longest else [longest])


def _iterate_shuffled(series: np.ndarray, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    queue = series[:0]
    while True:
        while len(queue) < batch_size:
            queue = np.append(queue, rng.permutation(series))
        yield queue[:batch_size]
        queue = queue[batch_size:]
