"""A linear system in which each intervention adds a velocity that halves at every step."""

import numpy as np

from jumpflow.simulators.dataset import SimulatedDataset
from jumpflow.simulators.fixed_step import (
    BRANCH_STEPS,
    HISTORY_STEPS,
    STEP_COUNT,
    STEP_SIZE,
    TEST_SERIES_COUNT,
    Trajectories,
    build_dataset,
)

GROWTH_RATES = np.array([1.5, -2.5])


def compute_velocity_jump(position: np.ndarray, intervention: np.ndarray) -> np.ndarray:
    """Apply a fixed random 4-12-2 ReLU network, scaled to the output means and deviations of the authors' network."""
    rng = np.random.default_rng(2020)
    input_weight, bias = rng.uniform(-0.5, 0.5, (4, 12)), rng.uniform(-0.5, 0.5, 12)
    output_weight = rng.uniform(-1, 1, (12, 2))
    reference, output = (
        np.maximum(inputs @ input_weight + bias, 0) @ output_weight
        for inputs in (rng.normal(size=(2000, 4)), np.concatenate([position, intervention], -1))
    )
    return (output - reference.mean(0)) / reference.std(0) * [0.18, 0.28] + [-0.02, 0.28]


def simulate_trajectories(initial_position: np.ndarray, interventions: np.ndarray) -> Trajectories:
    """Integrate the system under `interventions`, which are indexed by series and step."""
    position, effect, positions = initial_position, np.zeros_like(initial_position), []
    for intervention in interventions.swapaxes(0, 1):
        positions.append(position)
        effect = effect / 2 + np.nan_to_num(compute_velocity_jump(position, intervention))
        position = position + STEP_SIZE * (GROWTH_RATES * position + effect)
    return Trajectories(np.stack(positions, 1), interventions)


def simulate_dataset(seed: int = 0, series: int = 1100) -> SimulatedDataset:
    """Simulate `series` training series, the test series, and branches `with` and `without` an intervention."""
    rng = np.random.default_rng(seed)

    def sample_inputs(series_count: int, step_count: int) -> tuple[np.ndarray, np.ndarray]:
        has_dose = rng.random((series_count, step_count, 1)) < 0.1
        initial_position = rng.normal(size=(series_count, 2))
        return initial_position, np.where(has_dose, rng.normal(size=(series_count, step_count, 2)), np.nan)

    initial_position, control = sample_inputs(TEST_SERIES_COUNT, HISTORY_STEPS + BRANCH_STEPS)
    control[:, HISTORY_STEPS - 1 :] = np.nan
    treatment = control.copy()
    treatment[:, HISTORY_STEPS - 1] = rng.normal(size=(TEST_SERIES_COUNT, 2))
    plans = {"with": treatment, "without": control}
    branches = {plan: simulate_trajectories(initial_position, interventions) for plan, interventions in plans.items()}
    train, test = (simulate_trajectories(*sample_inputs(count, STEP_COUNT)) for count in (series, TEST_SERIES_COUNT))
    return build_dataset(train, test, branches, ["a1", "a2"])
