"""An in-memory cache of intermediate results, such as the state after a history that several plans share."""

import hashlib
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

MAX_TOTAL_BYTES, MAX_ENTRY_BYTES, MAX_ENTRY_COUNT = 64_000_000, 24_000_000, 1024


class _Entry(NamedTuple):
    """It references `model`, so that no other object can reuse the `id` in its key."""

    model: object
    result: Any
    byte_count: int


_entries: OrderedDict[tuple[int, bytes], _Entry] = OrderedDict()
_lock = threading.Lock()


def compute_digest(inputs: Any) -> bytes:
    """Return a hash of the content of `inputs`, which must be picklable."""
    digest = hashlib.sha256()
    digest.update(pickle.dumps(inputs, 5, buffer_callback=lambda buffer: digest.update(buffer.raw())))
    return digest.digest()


def get_or_compute[Result](model: object, inputs: Any, compute: Callable[[], Result]) -> Result:
    """Return `compute()`, or its earlier result. The least recently used results are evicted first.

    Args:
        model: An immutable object, compared by identity.
        inputs: Everything else that determines the result, compared by content. It must be picklable.
        compute: Returns a tree of arrays and dataclasses. The arrays become read-only if they are cached.
    """
    key = id(model), compute_digest(inputs)
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return _entries[key].result
    leaves = list(_iterate_leaves(result := compute()))
    if (byte_count := sum(getattr(leaf, "nbytes", 0) for leaf in leaves)) <= MAX_ENTRY_BYTES:
        for leaf in leaves:
            if isinstance(leaf, np.ndarray):
                leaf.setflags(write=False)
        with _lock:
            _entries[key] = _Entry(model, result, byte_count)
            total_bytes = sum(entry.byte_count for entry in _entries.values())
            while total_bytes > MAX_TOTAL_BYTES or len(_entries) > MAX_ENTRY_COUNT:
                total_bytes -= _entries.popitem(last=False)[1].byte_count
    return result


def _iterate_leaves(tree: Any) -> Iterator[Any]:
    for leaf in jax.tree.leaves(tree):
        yield from jax.tree.leaves(vars(leaf)) if is_dataclass(leaf) else [leaf]
