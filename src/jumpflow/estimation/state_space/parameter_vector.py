"""Named tuples of arrays as one vector."""

from typing import Any

import numpy as np


def flatten_tuple(arrays: tuple[Any, ...]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def unflatten_tuple[Arrays: tuple[Any, ...]](template: Arrays, vector: np.ndarray) -> Arrays:
    parts = np.split(vector, np.cumsum([np.size(array) for array in template])[:-1])
    return type(template)(*(part.reshape(np.shape(array)) for part, array in zip(parts, template, strict=True)))
