"""Random numbers that belong to a series, whatever other series or plan a request holds."""

import numpy as np
import polars as pl


class SeriesStreams:
    """One stream for each id and `purpose`. It takes a single draw from `rng`."""

    def __init__(self, ids: pl.Series, rng: np.random.Generator):
        self._ids, self._seed = ids.to_list(), int(rng.integers(2**63))

    def create_generator(self, series: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, purpose, int.from_bytes(self._ids[series].encode())])

    def sample_normal(self, series: np.ndarray, purpose: int, *shape: int) -> np.ndarray:
        """Return draws by element of `series`, then `shape`. A series that repeats gets the same draws again."""
        distinct, position = np.unique(series, return_inverse=True)
        return np.stack([self.create_generator(index, purpose).standard_normal(shape) for index in distinct])[position]
