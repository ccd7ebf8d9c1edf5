"""Lung tumours under chemotherapy and radiotherapy (Geng et al. 2017), in days and cm³.

`gamma` is the strength of confounding: above 0, larger tumours are treated more often.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy import special

from jumpflow.simulators.dataset import SimulatedDataset, Tables, build_table, create_ids

DAY_COUNT, HORIZON, POLICY_WINDOW = 60, 6, 15
# By cancer stage: its frequency, the mean and standard deviation of the log diameter, and the maximum diameter.
STAGES = np.array(
    [
        [1432, 1.72, 4.70, 5],
        [128, 1.96, 1.63, 13],
        [1306, 1.91, 9.40, 13],
        [7248, 2.76, 6.87, 13],
        [12840, 3.86, 8.82, 13],
    ]
)
MAX_VOLUME, CARRYING_CAPACITY = np.pi * 13**3 / 6, np.pi * 30**3 / 6


@dataclass(frozen=True)
class PatientParameters:
    """Arrays indexed by patient. `noise` also has an axis for the day."""

    initial_volume: np.ndarray
    patient_type: np.ndarray
    growth_rate: np.ndarray
    radio_sensitivity: np.ndarray
    chemo_sensitivity: np.ndarray
    noise: np.ndarray

    @classmethod
    def sample_prior(cls, count: int, rng: np.random.Generator) -> Self:
        _, mean, sd, max_diameter = rng.choice(STAGES, count, p=STAGES[:, 0] / STAGES[:, 0].sum()).T
        quantile = rng.uniform(*(special.ndtr((np.log(bound) - mean) / sd) for bound in (0.3, max_diameter)))
        diameter = np.exp(mean + sd * special.ndtri(quantile))
        covariance = np.outer([0.168, 0.00723], [0.168, 0.00723]) * [[1, 0.87], [0.87, 1]]
        candidates = rng.multivariate_normal([0.0398, 7e-5], covariance, 4 * count + 100)
        radio_sensitivity, growth_rate = candidates[(candidates > 0).all(1)][:count].T
        patient_type = rng.integers(1, 4, count)
        radio_sensitivity = radio_sensitivity + 0.00398 * (patient_type == 1)
        chemo_sensitivity = rng.normal(0.028, 0.0007, count) + 0.0028 * (patient_type == 3)
        noise = rng.normal(0, 0.01, (count, DAY_COUNT + HORIZON))
        return cls(np.pi * diameter**3 / 6, patient_type, growth_rate, radio_sensitivity, chemo_sensitivity, noise)

    def advance_volume(
        self, index: np.ndarray, day: np.ndarray | int, volume: np.ndarray, concentration: np.ndarray, radio: np.ndarray
    ) -> np.ndarray:
        """Return the next day's volume of the patients at `index`. `radio` is 1 for a dose of 2 Gy, or 0."""
        with np.errstate(invalid="ignore"):
            growth = self.growth_rate[index] * np.log(CARRYING_CAPACITY / (volume + 1e-7 * (volume <= 0)))
        cell_kill = self.chemo_sensitivity[index] * concentration + self.radio_sensitivity[index] * (2 + 4 / 10) * radio
        return volume * (1 + growth - cell_kill + self.noise[index, day + 1])


class TumourTrajectories(NamedTuple):
    """Arrays indexed by patient and day. `is_active` is true until death or recovery."""

    patients: PatientParameters
    volume: np.ndarray
    chemo: np.ndarray
    radio: np.ndarray
    concentration: np.ndarray
    is_active: np.ndarray


def simulate_patients(count: int, gamma: float, rng: np.random.Generator, is_test: bool) -> TumourTrajectories:
    """Simulate the treatment policy. If `is_test`, it also uses the current day's volume, and no recovery is random."""
    patients, index = PatientParameters.sample_prior(count, rng), np.arange(count)
    volume, chemo, radio, concentration = np.zeros((4, count, DAY_COUNT))
    is_active = np.zeros((count, DAY_COUNT), bool)
    volume[:, 0], is_active[:, 0] = patients.initial_volume, True
    for day in range(DAY_COUNT - 1):
        if window_end := day + is_test:
            diameter = np.cbrt(6 * volume[:, max(day - POLICY_WINDOW, 0) : window_end] / np.pi).mean(1)
            chemo[:, day], radio[:, day] = rng.random((2, count)) < special.expit(gamma * (diameter - 6.5) / 13)
        concentration[:, day] = concentration[:, day - 1] / 2 + 5 * chemo[:, day]
        next_volume = patients.advance_volume(index, day, volume[:, day], concentration[:, day], radio[:, day])
        next_volume = np.clip(next_volume, 0, MAX_VOLUME)
        is_cured = (next_volume <= 0) | ((rng.random(count) < np.exp(-5.8e8 * next_volume)) & (not is_test))
        volume[:, day + 1] = next_volume * ~is_cured * is_active[:, day]
        is_active[:, day + 1] = is_active[:, day] & ~is_cured & (next_volume < MAX_VOLUME)
    return TumourTrajectories(patients, volume, chemo, radio, concentration, is_active)


def simulate_training_tables(count: int, gamma: float, rng: np.random.Generator) -> Tables:
    """Simulate series that end at death or recovery. The volume of 0 that marks recovery is not a reading."""
    patients, volume, chemo, radio, _, is_active = simulate_patients(count, gamma, rng, is_test=False)
    ids = create_ids("p{}", count)
    return _build_tables(ids, patients.patient_type, volume, volume > 0, chemo * is_active, radio * is_active)


def simulate_branches(
    factual: TumourTrajectories, index: np.ndarray, day: np.ndarray, is_sliding: bool
) -> tuple[Tables, np.ndarray]:
    """Simulate counterfactual plans for the patients at `index`, each from its `day`.

    Args:
        is_sliding: If false, the plans are the four treatment combinations on `day`. If true, they keep that day's
            treatment, then have one dose of either kind on one of the next five days.

    Returns:
        The tables, with `truth`, and for each row of `truth` its position in `index`.
    """
    sliding_plans = np.eye(2 * (HORIZON - 1)).reshape(-1, 2, HORIZON - 1)
    plans = sliding_plans if is_sliding else np.indices((2, 2)).reshape(2, -1).T[..., None]
    rows, days = np.arange(len(index) * len(plans)), np.arange(DAY_COUNT + HORIZON)
    origin, plan_index = np.divmod(rows, len(plans))
    index, day, plans = index[origin], day[origin], plans[plan_index]
    volume, chemo, radio = (
        np.pad(array[index], ((0, 0), (0, HORIZON))) for array in (factual.volume, factual.chemo, factual.radio)
    )
    is_factual = (plans[:, 0, 0] == chemo[rows, day]) & (plans[:, 1, 0] == radio[rows, day]) & (not is_sliding)
    start = day + is_sliding
    chemo, radio = (doses * (days < start[:, None]) for doses in (chemo, radio))
    concentration = factual.concentration[index, start - 1] * (start > 0)
    for step, (chemo_dose, radio_dose) in enumerate(plans.transpose(2, 1, 0)):
        dose_day, concentration = start + step, concentration / 2 + 5 * chemo_dose
        chemo[rows, dose_day], radio[rows, dose_day] = chemo_dose, radio_dose
        next_volume = factual.patients.advance_volume(
            index, dose_day, volume[rows, dose_day], concentration, radio_dose
        )
        volume[rows, dose_day + 1] = np.where(is_factual, volume[rows, dose_day + 1], next_volume)
    ids = create_ids("c{}", len(rows))
    is_truth = (days > start[:, None]) & (days <= start[:, None] + plans.shape[2])
    is_truth &= np.isfinite(volume).all(1, keepdims=True)
    tables = _build_tables(ids, factual.patients.patient_type[index], volume, days <= day[:, None], chemo, radio)
    truth = build_table(ids, is_truth, variable="volume", value=volume, ahead=days - day[:, None])
    return tables | {"truth": truth}, origin[np.nonzero(is_truth)[0]]


def simulate_dataset(seed: int = 0, series: int = 10_000, gamma: float = 0.0) -> SimulatedDataset:
    """Simulate `series` training patients, and 100 that branch on day 2: one step in `test`, sliding in `branches`."""
    rng = np.random.default_rng(seed)
    train, factual = simulate_training_tables(series, gamma, rng), simulate_patients(100, gamma, rng, is_test=True)
    index = np.flatnonzero(factual.is_active[:, 2])
    day = np.full(len(index), 2)
    test, branches = (simulate_branches(factual, index, day, is_sliding)[0] for is_sliding in (False, True))
    return SimulatedDataset(train, test, branches)


def _build_tables(
    ids: list[str], types: np.ndarray, volume: np.ndarray, is_observed: np.ndarray, chemo: np.ndarray, radio: np.ndarray
) -> Tables:
    amounts = {"chemo": chemo, "radio": radio}
    doses = [build_table(ids, amount > 0, name=name, amount=amount) for name, amount in amounts.items()]
    return {
        "observations": build_table(ids, is_observed, volume=volume),
        "interventions": pl.concat(doses).sort("id", "time"),
        "static": pl.DataFrame({"id": ids, "type": [f"type {patient_type}" for patient_type in types]}),
    }
