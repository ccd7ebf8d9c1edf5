"""Running many sequences of rows through a compiled function, in a few fixed shapes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Chunk(NamedTuple):
    """A block of rows with axes batch and time. `sequences` holds each batch element's index into `starts`."""

    sequences: np.ndarray
    rows: np.ndarray
    is_real: np.ndarray


def choose_batch_size(sequence_count: int, batch_sizes: tuple[int, ...]) -> int:
    """Return the smallest of the ascending `batch_sizes` that needs at most three batches, or else the largest."""
    return next((size for size in batch_sizes if size >= sequence_count / 3), batch_sizes[-1])


def iterate_chunks(
    advance: Callable[[Chunk, Any], tuple[Any, Any]],
    starts: np.ndarray,
    lengths: np.ndarray,
    chunk_length: int | Mapping[int, int],
    batch_sizes: tuple[int, ...],
) -> Iterator[tuple[Chunk, Any]]:
    """Run sequences in batches, longest first, and yield each chunk with its outputs.

    Args:
        advance: Maps a chunk and the state after the previous one (`None` at the start) to a state and outputs.
            A state's second axis is the batch.
        chunk_length: The number of rows in a chunk, for every batch size or by batch size.
        batch_sizes: The allowed sizes, ascending. A batch shrinks once few of its sequences remain.
    """
    order = np.argsort(-lengths, kind="stable")
    batch_size = choose_batch_size(len(order), batch_sizes)
    chunk_lengths = chunk_length if isinstance(chunk_length, Mapping) else dict.fromkeys(batch_sizes, chunk_length)
    largest_chunk_size = batch_sizes[-1] * chunk_lengths[batch_sizes[-1]]
    pending = None
    for first in range(0, len(order), batch_size):
        sequences, state, offset = order[first : first + batch_size], None, 0
        ends = np.pad((starts + lengths)[sequences], (0, batch_size - len(sequences)))
        sequences = np.resize(sequences, batch_size)
        while offset < lengths[sequences[0]]:
            active_count = (starts[sequences] + offset < ends).sum()
            size = next(size for size in batch_sizes if size >= active_count)
            # A new batch size costs a compilation, which only many remaining rows repay.
            remaining_rows = (lengths[sequences[0]] - offset) * len(sequences)
            if state is not None and size < len(sequences) and remaining_rows > 100 * largest_chunk_size:
                sequences, ends, state = sequences[:size], ends[:size], np.asarray(state)[:, :size]
            rows = starts[sequences, None] + offset + np.arange(chunk_lengths[len(sequences)])
            offset += rows.shape[1]
            chunk = Chunk(sequences, rows, rows < ends[:, None])
            state, outputs = advance(chunk, state)
            if pending:
                yield pending  # One chunk late, so that the devices compute while the caller does.
            pending = chunk, outputs
    if pending:
        yield pending
