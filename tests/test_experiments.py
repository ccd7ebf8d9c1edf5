from functools import partial

import numpy as np
import polars as pl
import pytest

from jumpflow.experiments import eicu, reference_scores
from jumpflow.simulators import SIMULATORS, exponential_decay, moving_ball, tumour


def test_exponential_decay_satisfies_difference_equation():
    interventions = np.full((1, 4, 2), np.nan)
    interventions[0, 1] = 1
    positions = exponential_decay.simulate_trajectories(np.ones((1, 2)), interventions).position[0]
    effects = np.diff(positions, axis=0) / 0.01 - [1.5, -2.5] * positions[:-1]
    expected = np.outer([0, 1, 0.5], exponential_decay.compute_velocity_jump(positions[1], np.ones(2)))
    np.testing.assert_allclose(effects, expected, atol=1e-12)


def test_collisions_conserve_momentum_and_energy():
    states = np.random.default_rng(0).normal(size=(2, 5, 4))
    positions, before = states[..., :2], states[..., 2:]
    after = np.array(list(map(moving_ball.apply_collision, positions, before, states[::-1])))
    np.testing.assert_allclose(after.sum(0), before.sum(0))
    np.testing.assert_allclose((after**2).sum((0, 2)), (before**2).sum((0, 2)))
    assert not np.allclose(after, before)


@pytest.mark.parametrize("name", ["exp-decay", "moving-ball", "titration"])
def test_simulate_writes_plans_with_shared_history(cli, tmp_path, name):
    assert cli("simulate", name, "--out", "data", "--series", 6)[0] == 0
    assert pl.read_csv("data/train/observations.csv")["id"].n_unique() == 6
    directory = tmp_path / "data" / ("test" if name == "titration" else "branches")
    for kind, is_shared in (("observations", True), ("truth", False)):
        rows = pl.read_csv(directory / f"{kind}.csv").with_columns(pl.col("id").str.replace("-.*", ""))
        assert rows.is_duplicated().all() == is_shared


def test_linear_reference_has_lower_error_than_last_value():
    dataset = exponential_decay.simulate_dataset()
    assert reference_scores.compute_linear_mse(dataset.train, dataset.test) < 1e-4
    assert reference_scores.compute_last_value_mse(dataset.test) > 0.1


def test_reproduce_writes_tables_and_figures_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(SIMULATORS, "exp-decay", partial(exponential_decay.simulate_dataset, series=60))
    arguments = ["reproduce", "exp-decay", "--model", "imode-switch", "--folds", "2", "--steps", "10", "--out", "out"]
    status, table, _ = cli(*arguments)
    assert status == 0
    assert "2.70e-06" in table and "±" in table and "last value" in table
    for name in ("exp-decay.md", "exp-decay.png", "exp-decay-counterfactual.png"):
        assert (tmp_path / "out" / name).is_file()
    cached_path, deleted_path = sorted(tmp_path.glob("out/runs/*/*.json"))
    deleted_path.unlink()
    modification_time = cached_path.stat().st_mtime_ns
    assert cli(*arguments)[1] == table
    assert cached_path.stat().st_mtime_ns == modification_time


def test_eicu_windows_are_split_by_patient(tmp_path):
    stays, times = np.repeat(np.arange(12), 60), np.tile(np.arange(60) * 5, 12)
    pressures = {f"systemic{name}": 60.0 + stays + times / 50 for name in eicu.PRESSURES}
    drugs = {"infusionoffset": 100, "drugname": "Propofol  (ml/hr)", "drugrate": ["4"] * 11 + ["ERROR"]}
    tables = {
        "vitalPeriodic": {"patientunitstayid": stays, "observationoffset": times} | pressures,
        "patient": {"patientunitstayid": range(12), "uniquepid": np.arange(12) // 2},
        "infusionDrug": {"patientunitstayid": range(12)} | drugs,
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(tmp_path / f"{name}.csv")
    for fold in eicu.load_folds(tmp_path):
        train_patients, test_patients = (
            {int(window_id.split("-")[0]) // 2 for window_id in split["observations"]["id"]}
            for split in (fold.train, fold.test)
        )
        assert test_patients and not train_patients & test_patients
        assert fold.test["observations"]["time"].max() == 25
    doses = eicu.load_windows(tmp_path)[1].filter(pl.col("id").str.starts_with("0-"))
    assert sorted(doses.select("time", "duration").rows()) == [(0, 70), (100, 50)]


def test_tumour_patients_match_published_summaries():
    patients = tumour.PatientParameters.sample_prior(20_000, np.random.default_rng(0))
    median_diameter = np.median(np.cbrt(6 * patients.initial_volume / np.pi))
    summary = median_diameter, patients.radio_sensitivity.mean(), patients.growth_rate.mean()
    np.testing.assert_allclose(summary, [2.0, 0.177, 0.0062], rtol=0.04)
    for gamma, expected_fraction in ((0, 0.5), (2, 0.3), (4, 0.18)):
        factual = tumour.simulate_patients(1000, gamma, np.random.default_rng(0), is_test=True)
        assert factual.chemo[:, :-1][factual.is_active[:, :-1]].mean() == pytest.approx(expected_fraction, abs=0.02)


def test_tumour_branch_under_factual_treatment_matches_factual_trajectory():
    factual = tumour.simulate_patients(300, 0, np.random.default_rng(0), is_test=True)
    # On days 4 and 5, the first sliding plan from day 3 has only one dose: chemotherapy on day 4.
    follows_plan = (factual.chemo[:, 4:6] == [1, 0]).all(1) & ~factual.radio[:, 4:6].any(1)
    index = np.flatnonzero(factual.is_active[:, 6] & follows_plan)[:1]
    truth = tumour.simulate_branches(factual, index, np.array([3]), is_sliding=True)[0]["truth"].filter(id="c0")
    np.testing.assert_allclose(truth["value"][:2], factual.volume[index[0], 5:7])
