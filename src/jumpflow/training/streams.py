"""Batches concatenated from several streams of shards. They do not depend on the number of processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import jax
import numpy as np

from jumpflow.training.objectives import WindowBatch
from jumpflow.training.windows import WindowSampler


@dataclass(frozen=True)
class ShardStreams:
    """Streams that each sample from one part at a time. Only the parts in use are in memory.

    Attributes:
        load_sampler: `(stream, part) -> (sampler, rng)`.
        local_streams: The indices of this process's streams.
        steps_per_part: The number of steps after which each stream advances to its next part.
    """

    load_sampler: Callable[[int, int], tuple[WindowSampler, np.random.Generator]]
    local_streams: range
    steps_per_part: int

    def iterate_batches(self, held_out: bool, first_step: int = 0) -> Iterator[WindowBatch]:
        """Yield this process's shard of each batch, starting at `first_step`."""
        first_part, skipped_steps = divmod(first_step, self.steps_per_part)
        for part in count(first_part):
            samplers = (self.load_sampler(stream, part) for stream in self.local_streams)
            iterators = (sampler.iterate_batches(rng, held_out) for sampler, rng in samplers)
            for batches in islice(
                zip(*iterators, strict=True), skipped_steps * (part == first_part), self.steps_per_part
            ):
                yield batches[0] if len(batches) == 1 else jax.tree.map(_concatenate_windows, *batches)


def _concatenate_windows(*leaves: np.ndarray) -> np.ndarray:
    return np.concatenate(leaves, 1)
