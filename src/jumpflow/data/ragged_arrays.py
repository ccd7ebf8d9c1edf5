"""Operations on ragged arrays: groups of different lengths, concatenated into one array."""

import numpy as np


def expand_group_indices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's group index and its index within the group, for groups of sizes `counts`."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def build_sort_keys(group: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return exact keys that sort by `group` and then by `value`. NumPy orders complex numbers lexicographically."""
    keys = np.empty(len(group), np.complex128)
    keys.real, keys.imag = group, value
    return keys


def find_last_true_index(flags: np.ndarray) -> np.ndarray:
    """Return, for each index, the last index at or before it where `flags` is true, or 0 if there is none."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), 0))


def find_group_starts(*columns: np.ndarray) -> np.ndarray:
    """Return a mask of the first element and of those where any column differs from the previous element."""
    is_start = np.ones(len(columns[0]), bool)
    is_start[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return is_start


def round_up_length(length: float) -> int:
    """Round `length` up to one of eight sizes per power of two, so that similar data share compiled code."""
    multiple = 2 ** max(int(np.log2(max(length, 1))) - 3, 2)
    return int(max(-(-length // multiple), 1) * multiple)
