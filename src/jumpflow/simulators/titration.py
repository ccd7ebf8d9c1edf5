"""Blood pressure under a drug whose rate is adjusted after each reading.

The rate correlates negatively with the pressure although the drug raises it, so a model that ignores this confounding
estimates the wrong effect.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jumpflow.simulators.dataset import (
    SimulatedDataset,
    Tables,
    build_table,
    concatenate_tables,
    convert_to_long,
    create_ids,
)

ORIGIN, HORIZON = 360, 60  # The minute at which the test plans start, and their duration.

type Policy = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""`(minute, is_observed, reading, rate) -> new rate`, with arrays indexed by patient."""


@dataclass(frozen=True)
class TitrationTrajectories:
    """Arrays indexed by patient and minute. `reading` is `pressure` plus measurement noise."""

    pressure: np.ndarray
    reading: np.ndarray
    is_observed: np.ndarray
    rate: np.ndarray

    def build_tables(self, ids: list[str], history_end: float = np.inf) -> Tables:
        """Return the readings before the minute `history_end`, and the rates throughout."""
        is_observed = self.is_observed & (np.arange(self.rate.shape[1]) < history_end)
        has_dose = is_observed | (np.diff(self.rate, prepend=0) != 0)
        return {
            "observations": build_table(ids, is_observed, pressure=self.reading.round(2)),
            "interventions": build_table(ids, has_dose, name="drug", rate=self.rate.round(3)),
        }


@dataclass(frozen=True)
class TitrationSimulator:
    """A simulator with steps of one minute.

    Attributes:
        gain: The median rise in pressure per unit of rate.
        base: The mean pressure without the drug.
        lags: The time constants of the drug's effect and of the pressure.
        gaps: The minimum and maximum interval between readings.
        target: The set point of the default policy.
        response: The default policy's rate increase per unit that a reading is below `target`.
        jitter: The standard deviation of the noise in each new rate.
    """

    gain: float = 2.0
    base: float = 59.0
    lags: tuple[float, float] = (12.0, 10.0)
    gaps: tuple[int, int] = (5, 15)
    target: float = 75.0
    response: float = 0.15
    jitter: float = 0.7

    def simulate_patients(
        self, count: int, duration: int, seed: int, policy: Policy | None = None, policy_start: int = 0
    ) -> TitrationTrajectories:
        """Simulate `duration` minutes, under `policy` from `policy_start`. The noise depends only on `seed`."""
        rng = np.random.default_rng(seed)
        gain, baseline = self.gain * rng.lognormal(0, 0.25, count), self.base + rng.normal(0, 5, count)
        drift, autocorrelation = rng.normal(0, 8, count), np.exp(-1 / 90)
        pressure, (effect, rate, next_reading_time), steps = baseline + drift, np.zeros((3, count)), []
        for minute in range(duration):
            is_observed, reading = next_reading_time == minute, pressure + rng.normal(0, 2, count)
            adjusted_rate = rate + self.response * (self.target - reading) + rng.normal(0, self.jitter, count)
            if policy and minute >= policy_start:
                rate = policy(minute, is_observed, reading, rate)
            else:
                rate = np.where(is_observed, np.maximum(0, adjusted_rate), rate)
            next_reading_time = next_reading_time + is_observed * rng.integers(*self.gaps, count, endpoint=True)
            steps.append((pressure, reading, is_observed, rate))
            drift = autocorrelation * drift + rng.normal(0, 8 * np.sqrt(1 - autocorrelation**2), count)
            effect = effect + (rate - effect) / self.lags[0]
            pressure = pressure + (baseline + drift + gain * effect - pressure) / self.lags[1]
        return TitrationTrajectories(*(np.stack(arrays, 1) for arrays in zip(*steps, strict=True)))

    def simulate_dataset(self, seed: int = 0, series: int = 400) -> SimulatedDataset:
        """Simulate `series` training patients for 720 minutes, and half as many test patients under two plans.

        At `ORIGIN`, the rate stays constant for ids that end in `-keep` and rises by 4 for those that end in `-raise`.
        Both plans have the same noise.
        """
        train = self.simulate_patients(series, 720, 2 * seed).build_tables(create_ids("p{}", series))
        count, duration, parts = max(series // 2, 1), ORIGIN + HORIZON + 1, []
        is_truth = np.broadcast_to(np.isin(np.arange(duration), range(ORIGIN + 10, duration, 10)), (count, duration))
        for plan, increase in (("keep", 0), ("raise", 4)):
            trajectories = self.simulate_patients(count, duration, 2 * seed + 1, _create_step_policy(increase), ORIGIN)
            ids = create_ids(f"q{{}}-{plan}", count)
            truth = convert_to_long(build_table(ids, is_truth, pressure=trajectories.reading.round(2)))
            parts.append(trajectories.build_tables(ids, history_end=ORIGIN) | {"truth": truth})
        return SimulatedDataset(train, concatenate_tables(parts))


def _create_step_policy(increase: float) -> Policy:
    return lambda minute, is_observed, reading, rate: rate + increase * (minute == ORIGIN)
