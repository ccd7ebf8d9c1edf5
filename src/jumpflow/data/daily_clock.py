"""The time of day as inputs of a model."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from jumpflow.data.time_axis import SECONDS_PER_DAY

OFFSET_RESOLUTION_SECONDS = 900  # Every zone changes its UTC offset on a quarter hour.


@dataclass(frozen=True)
class DailyClock:
    """Sines and cosines of the local time of day, each with a variance of 1.

    Attributes:
        timezone: `None` if the times are already local, or have only UTC offsets.
    """

    harmonic_count: int
    seconds_per_unit: float
    timezone: str | None

    @property
    def feature_names(self) -> list[str]:
        periods = (24 // harmonic for harmonic in range(1, self.harmonic_count + 1))
        return [f"{function}(time of day, {period} h)" for period in periods for function in ("cos", "sin")]

    def convert_to_days(self, time: np.ndarray) -> np.ndarray:
        """Return the local days since 1970."""
        seconds = time * self.seconds_per_unit
        if self.timezone:
            steps, index = np.unique(seconds // OFFSET_RESOLUTION_SECONDS, return_inverse=True)
            milliseconds = pl.Series((steps * OFFSET_RESOLUTION_SECONDS * 1000).astype(np.int64))
            local = milliseconds.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(self.timezone)
            offsets = local.dt.replace_time_zone(None).dt.epoch("ms") - milliseconds
            seconds = seconds + offsets.to_numpy()[index] / 1000
        return seconds / SECONDS_PER_DAY

    def compute_features(self, time: np.ndarray) -> np.ndarray:
        """Return the features of `time` along a new last axis, in the order of `feature_names`."""
        fraction = self.convert_to_days(time)[..., None] % 1
        angle = (2 * np.pi * fraction * np.arange(1, self.harmonic_count + 1)).astype(np.float32)
        return 2**0.5 * np.stack([np.cos(angle), np.sin(angle)], -1).reshape(*time.shape, 2 * self.harmonic_count)
