"""Settings of BLAS and of the allocator that suit a fit's many small NumPy operations."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

MAX_HEAP_ALLOCATION_BYTES = 30 * 2**20  # Just under glibc's limit of 32 MiB.


@contextmanager
def optimize_for_small_arrays() -> Iterator[None]:
    """Limit BLAS to one thread, since on small matrices its threads only spin and slow the others."""
    _retain_freed_memory()
    with threadpool_limits(1, "blas"):
        yield


def _retain_freed_memory() -> None:
    """Make glibc reuse freed arrays, since the page faults of a fresh array cost more than arithmetic on it.

    Freeing one large block raises its thresholds for mapping and for returning memory: see M_MMAP_THRESHOLD in
    mallopt(3). The block is never touched, so this costs nothing under other allocators.
    """
    np.empty(MAX_HEAP_ALLOCATION_BYTES, np.uint8)
