"""The random draws of a forecast. They depend only on the seed, the member and the grid index."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jumpflow.core.events import Event

NOISE_BLOCK_LENGTH = 64


@dataclass(frozen=True)
class SamplingConfig:
    """How a model runs without readings.

    Attributes:
        feedback: What it takes as readings on the grid: `samples`, its `mean`, or `nothing`.
        sample_count: The number of trajectories per member.
        correlation: Of the variables' innovations.
    """

    feedback: Literal["samples", "mean", "nothing"]
    sample_count: int
    seed: int
    correlation: list[list[float]]

    def sample_random_effect_noise(self, member_count: int) -> np.ndarray:
        """Return the draws for a subject's random effects, by member and sample."""
        return self._sample_normal(0, member_count, 4 * len(self.correlation))

    def add_feedback(
        self, fields: dict[str, Any], grid_index: np.ndarray, member_count: int
    ) -> tuple[Event, np.ndarray | None]:
        """Return a branch's events, and the noise to feed back on them."""
        events = Event(**fields, fed=None if self.feedback == "nothing" else grid_index > 0)
        return events, self._sample_feedback_noise(grid_index, member_count) if self.feedback == "samples" else None

    def _sample_normal(self, stream: int, member_count: int, *shape: int) -> np.ndarray:
        """Return antithetic draws with axes member, sample, then `shape`, scaled to a variance of exactly 1."""
        if self.sample_count == 1:
            return np.zeros((member_count, 1, *shape), np.float32)
        rng = np.random.default_rng([self.seed, stream])
        half = rng.standard_normal((member_count, self.sample_count // 2, *shape), np.float32)
        half /= np.sqrt((half**2).mean(1, keepdims=True))
        return np.concatenate([half, -half], 1)

    def _sample_feedback_noise(self, grid_index: np.ndarray, member_count: int) -> np.ndarray:
        blocks, block_index = np.unique(grid_index // NOISE_BLOCK_LENGTH, return_inverse=True)
        shape = member_count, NOISE_BLOCK_LENGTH, len(self.correlation)
        table = np.concatenate([self._sample_normal(1 + block, *shape) for block in blocks], 2)
        table = table @ np.linalg.cholesky(self.correlation).T.astype(np.float32)
        return np.moveaxis(table[:, :, block_index * NOISE_BLOCK_LENGTH + grid_index % NOISE_BLOCK_LENGTH], 1, 2)


class SharedSamplingConfig(SamplingConfig):
    """Every member gets the first member's draws, so that their forecasts differ only by their weights."""

    def _sample_normal(self, stream: int, member_count: int, *shape: int) -> np.ndarray:
        return super()._sample_normal(stream, 1, *shape).repeat(member_count, 0)
