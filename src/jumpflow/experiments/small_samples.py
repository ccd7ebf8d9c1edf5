"""The default model on 50 readings, compared with a least-squares fit of the true equations."""

import numpy as np
import polars as pl
from scipy import optimize

from jumpflow.estimators.forecaster import Forecaster
from jumpflow.experiments.harness import ExperimentConfig, format_markdown_table
from jumpflow.simulators.dataset import build_table, create_ids

TEST_SERIES_COUNT = 200


def run_experiment(config: ExperimentConfig) -> str:
    """Return a Markdown table of each case's test RMSE, for `config.fold_count` independent training sets."""
    rows = []
    for name, score_case in (("Linear process", _score_linear_process), ("One compartment (logs)", _score_compartment)):
        errors = np.transpose([score_case(seed, config.steps) for seed in range(config.fold_count)])
        rows.append([name, *(f"{rmses.mean():.3f} ({', '.join(f'{rmse:.2f}' for rmse in rmses)})" for rmses in errors)])
    return format_markdown_table(["50 readings of", "The default model", "The true equations, fitted"], rows)


def _score_linear_process(seed: int, steps: int | None) -> tuple[float, float]:
    """Train on one run of a noisy first-order process. Forecast 10 steps of new runs from 10 readings."""
    rng = np.random.default_rng(seed)

    def simulate_runs(count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        rates, levels = rng.uniform(0, 2, (count, length // 5)).repeat(5, 1), np.full((count, length), 2.0)
        for step in range(1, length):
            levels[:, step] = 0.8 * levels[:, step - 1] + 0.4 * rates[:, step - 1] + rng.normal(0, 0.05, count)
        return levels + rng.normal(0, 0.1, levels.shape), rates

    def build_tables(levels: np.ndarray, rates: np.ndarray, history_length: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        ids, mask = create_ids("s{}", len(levels)), np.ones(levels.shape, bool)
        readings = build_table(ids, mask[:, :history_length], level=levels)
        return readings, build_table(ids, mask, name="input", rate=rates)

    (levels, rates), (test_levels, test_rates) = simulate_runs(1, 50), simulate_runs(TEST_SERIES_COUNT, 20)
    model = Forecaster(horizon=10, steps=steps, seed=seed, verbose=False).fit(*build_tables(levels, rates, 50))
    is_truth = np.broadcast_to(np.arange(20) >= 10, test_levels.shape)
    truth = build_table(create_ids("s{}", TEST_SERIES_COUNT), is_truth, value=test_levels)
    forecast = model.forecast(*build_tables(test_levels, test_rates, 10), at=truth)["point"]
    autoregression, gain, intercept = np.linalg.lstsq(np.c_[levels[0], rates[0], np.ones(50)][:-1], levels[0, 1:])[0]
    reference = test_levels.copy()
    for step in range(10, 20):
        reference[:, step] = autoregression * reference[:, step - 1] + gain * test_rates[:, step - 1] + intercept
    return _compute_rmse((forecast - truth["value"]).to_numpy()), _compute_rmse((reference - test_levels)[:, 10:])


def _score_compartment(seed: int, steps: int | None) -> tuple[float, float]:
    """Train on ten subjects with five concentrations after an oral dose. Forecast new subjects' last three."""
    rng, hours, typical_log_parameters = np.random.default_rng(seed), np.arange(25), np.log([1, 0.1, 20])

    def compute_log_concentration(log_parameters: np.ndarray, dose: np.ndarray) -> np.ndarray:
        absorption, elimination, volume = np.exp(log_parameters)
        response = (np.exp(-elimination * hours) - np.exp(-absorption * hours)) / (1 - elimination / absorption)
        return np.log(np.maximum(dose / volume * response, 1e-9))

    def simulate_subjects(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        dose, is_observed = rng.choice([50.0, 100, 200], (count, 1)), np.zeros((count, 25), bool)
        np.put_along_axis(is_observed, rng.integers([1, 3, 6, 11, 18], [3, 6, 11, 18, 25], (count, 5)), True, 1)
        log_parameters = rng.normal(typical_log_parameters[:, None, None], 0.25, (3, count, 1))
        return compute_log_concentration(log_parameters, dose) + rng.normal(0, 0.1, (count, 25)), is_observed, dose

    def build_tables(log_values: np.ndarray, mask: np.ndarray, dose: np.ndarray) -> tuple[pl.DataFrame, pl.DataFrame]:
        ids = create_ids("s{}", len(dose))
        return build_table(ids, mask, level=np.exp(log_values)), build_table(ids, dose > 0, name="drug", amount=dose)

    log_values, mask, dose = simulate_subjects(10)
    test_log_values, test_mask, test_dose = simulate_subjects(TEST_SERIES_COUNT)
    model = Forecaster(horizon=24, steps=steps, seed=seed, verbose=False).fit(*build_tables(log_values, mask, dose))
    is_history, is_truth = test_mask & (hours < 6), test_mask & (hours >= 6)
    truth = build_table(create_ids("s{}", TEST_SERIES_COUNT), is_truth, value=test_log_values)
    forecast = model.forecast(*build_tables(test_log_values, is_history, test_dose), at=truth)["point"].log()
    pooled_fit = optimize.least_squares(
        lambda parameters: (compute_log_concentration(parameters, dose) - log_values)[mask], typical_log_parameters
    )
    reference_errors = (compute_log_concentration(pooled_fit.x, test_dose) - test_log_values)[is_truth]
    return _compute_rmse((forecast - truth["value"]).to_numpy()), _compute_rmse(reference_errors)


def _compute_rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
