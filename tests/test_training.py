import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import repeat

import numpy as np
import polars as pl
import pytest
from support import (
    INITIAL_ENSEMBLE,
    UNSCALED,
    assert_same_forecast,
    build_batch,
    build_doses,
    build_query,
    build_readings,
    build_scaled_timeline,
    build_training_tables,
    compute_squared_distance,
    fit_small_forecaster,
    get_forecast_values,
    read_records,
)

import jumpflow as jf
from jumpflow.data import splits
from jumpflow.data.confounding import detect_confounding
from jumpflow.data.scaling import DataScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.prediction.ensemble.calibration import CalibratedDistribution, IntervalCalibration
from jumpflow.simulators.titration import TitrationSimulator
from jumpflow.training.loop import train_ensemble
from jumpflow.training.schedule import TrainingHistory, TrainingSchedule
from jumpflow.training.windows import BatchShape, WindowSampler


def test_non_finite_batch_is_skipped_and_counted():
    batches = map(build_batch, [1, np.nan, 1, 1, 1])
    fitted, history = train_ensemble(
        INITIAL_ENSEMBLE,
        compute_squared_distance,
        batches,
        [build_batch(1)],
        TrainingSchedule(steps=5, validation_interval=5),
    )
    assert history.skipped == 1
    assert 0 < fitted.k.item() < 1


def test_training_raises_if_every_batch_is_non_finite():
    with pytest.raises(jf.TrainingError, match="loss was not finite"):
        train_ensemble(
            INITIAL_ENSEMBLE,
            compute_squared_distance,
            repeat(build_batch(np.nan)),
            [build_batch(1)],
            TrainingSchedule(steps=5, validation_interval=5),
        )


def test_early_stopping_restores_best_weights():
    """Training moves k towards 10, past the 1 that minimises the validation loss."""
    schedule = TrainingSchedule(steps=400, validation_interval=5, learning_rate=0.1, max_stalled_checks=3)
    fitted, history = train_ensemble(
        INITIAL_ENSEMBLE, compute_squared_distance, repeat(build_batch(10)), [build_batch(1)], schedule
    )
    assert 0 < np.argmin(history.validation) == len(history.steps) - 4 == history.best_index
    assert (fitted.k.item() - 1) ** 2 == pytest.approx(min(history.validation), rel=1e-6)


@pytest.mark.parametrize(("tolerance", "is_shortened"), [(0.01, True), (0.0, False)])
def test_stage_converges_when_gains_are_below_tolerance(tolerance, is_shortened):
    schedule = TrainingSchedule(400, validation_interval=10, base_steps=200, max_stalled_checks=3, tolerance=tolerance)
    history = TrainingHistory([10, 20, 30, 40, 50], validation=[1, 0.5, 0.498, 0.497, 0.496], base_steps=200)
    assert schedule.has_converged(history) == is_shortened
    shortened = schedule.shorten_base_stage(50)
    assert (shortened.base_steps, shortened.steps) == (60, 260)


def fit_and_forecast(name="imode", seed=0, factor=1.0, objective="filter"):
    readings, doses, static = build_training_tables()
    time, query = pl.col("time") * factor, build_query(3, 6.5, 14, id="s2")
    readings = readings.with_columns(time)
    doses = doses.with_columns(time, pl.col("duration") * factor, pl.col("rate") / factor)
    model = fit_small_forecaster(
        (readings, doses, static), model=name, horizon=4 * factor, objective=objective, seed=seed
    )
    subject_tables = (table.filter(id="s2") for table in (readings, doses, static))
    return model.forecast(*subject_tables, at=query.with_columns(time))


@pytest.mark.parametrize("model", ["imode", "imode-switch"], indirect=True)
def test_fit_is_determined_by_seed_and_invariant_to_time_unit(model):
    first = fit_and_forecast(model.model)
    # A fit must not depend on the global generators.
    np.random.random(5)  # noqa: NPY002
    random.random()
    np.testing.assert_array_equal(get_forecast_values(first), get_forecast_values(fit_and_forecast(model.model)))
    assert not np.array_equal(get_forecast_values(first), get_forecast_values(fit_and_forecast(model.model, seed=1)))
    for factor in (6000, 1e-9):
        assert_same_forecast(first, fit_and_forecast(model.model, factor=factor), 1e-3)


@pytest.mark.xdist_group("imode-switch")
def test_rollout_fit_is_invariant_to_time_unit():
    assert_same_forecast(
        *(fit_and_forecast("imode-switch", factor=factor, objective="rollout") for factor in (1, 6000)), 1e-3
    )


def test_saved_model_loads_in_new_process_with_different_device_count(default, tmp_path):
    default.save(tmp_path / "m.jumpflow")
    build_readings().write_csv(tmp_path / "o.csv")
    command = "-m jumpflow forecast m.jumpflow --observations o.csv --horizon 1 --out f.csv"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, env=environment, check=True)
    assert_same_forecast(pl.read_csv(tmp_path / "f.csv"), default.forecast(build_readings(), horizon=1), 1e-4)


def test_folds_split_many_subjects_by_subject_and_few_by_time():
    for subjects, is_split_by_subject in ((24, True), (6, False)):
        events = build_scaled_timeline(*build_training_tables(subjects=subjects))
        fold = splits.assign_folds(events, 4, 4, np.random.default_rng(0))
        assert (len(set(zip(events.series, fold, strict=True))) == subjects) == is_split_by_subject
        assert set(fold[events.is_observed]) == {0, 1, 2, 3}


def test_member_training_windows_exclude_held_out_fold():
    """Each reading's value equals its time, so that a batch identifies the rows that it contains."""
    records = read_records(build_readings(times=np.arange(2000), x=np.arange(2000)), build_doses((5, float("nan"), 2)))
    scaler = DataScaler.from_statistics(DatasetStatistics.from_records(records))
    events, rng = build_timeline(records, scaler), np.random.default_rng(0)
    fold = splits.assign_folds(events, 4, 4, rng)
    windows = WindowSampler(events, fold, 4, BatchShape.from_timeline(events, 30, rollout=True), 30)
    for held_out in (False, True):
        window_batch = next(windows.iterate_batches(rng, held_out))
        for member in range(4):
            targets = window_batch.futures.reading[member][
                window_batch.is_future_scored[member] & window_batch.futures.seen[member, ..., 0]
            ]
            rows = 1 + np.rint(scaler.decode_values(targets)).astype(int)
            assert len(rows) and ((fold[rows] == member) == held_out).all()
        is_after_dose = (
            window_batch.events.seen[:, :, 0] & (scaler.decode_values(window_batch.events.reading[:, :, 0]) > 5)
        )[..., 0]
        assert (
            window_batch.events.rate[:, :, 0][is_after_dose] == 1
        ).all()  # A rate set before the window still applies.


def test_batch_length_adapts_to_series_length():
    readings = pl.concat([build_readings(f"s{n}", np.arange(100 if n < 8 else 10), 1.0 + n) for n in range(40)])
    events, rng = build_scaled_timeline(readings), np.random.default_rng(0)
    stream = WindowSampler(
        events, splits.assign_folds(events, 1, 8, rng), 1, BatchShape.from_timeline(events, 8, False), 8
    ).iterate_batches(rng, False)
    assert {next(stream).is_scored.shape[-1] for _ in range(20)} == {28, 104}


@pytest.mark.parametrize(("response", "is_confounded"), [(0.15, True), (0.02, True), (0.0, False)])
def test_doses_that_respond_to_readings_are_detected(response, is_confounded):
    tables = TitrationSimulator(response=response).simulate_dataset(series=100).train
    assert detect_confounding(build_scaled_timeline(*tables.values())).is_significant == is_confounded


@pytest.mark.parametrize("readings", [build_readings(), build_readings()[:1]], ids=["three readings", "one reading"])
def test_minimal_data_fits_and_forecasts(readings):
    model = jf.Forecaster(model="imode", steps=10, members=2, verbose=False).fit(readings)
    result = model.whatif(readings, plans={"as is": None}, horizon=2)
    assert np.isfinite(get_forecast_values(result)).all()
    assert (result["lower"] < result["upper"]).all()


@pytest.mark.parametrize(("retry_steps", "check_count"), [(5, 9), (100, 10)])
def test_stalled_training_retries_from_best_weights_until_loss_worsens(retry_steps, check_count):
    schedule = TrainingSchedule(
        400, validation_interval=5, learning_rate=0.1, max_stalled_checks=3, retry_steps=retry_steps
    )
    losses = train_ensemble(
        INITIAL_ENSEMBLE, compute_squared_distance, repeat(build_batch(10)), [build_batch(1)], schedule
    )[1].validation
    assert np.argmin(losses[:7]) == 3 and losses[7] < losses[4] < losses[6]
    assert len(losses) == check_count


def test_best_index_requires_min_improvement():
    history = TrainingHistory([10, 20], [0, 0], [1.0, 0.9], base_steps=10)
    assert (replace(history, min_improvement=0.05).best_index, replace(history, min_improvement=0.2).best_index) == (
        1,
        0,
    )


@pytest.mark.parametrize(("target", "steps"), [(100, 90), (0.5, 60)])
def test_training_is_extended_only_if_validation_loss_is_improving(target, steps):
    schedule = TrainingSchedule(steps=60, validation_interval=5, learning_rate=0.1, extension_steps=30)
    assert (
        train_ensemble(
            INITIAL_ENSEMBLE, compute_squared_distance, repeat(build_batch(target)), [build_batch(target)], schedule
        )[1].steps[-1]
        == steps
    )


@pytest.mark.parametrize("query_lead", [1, 16])
def test_intervals_are_calibrated_at_low_and_high_volatility(query_lead):
    """The predicted standard deviation is exact at lead 1, and varies more than the true one at lead 16."""
    rng, lead = np.random.default_rng(0), np.repeat([1, 16], 10_000)
    predicted_sd = rng.lognormal(0, 0.6, (len(lead), 1))
    errors = rng.normal(0, np.where(lead[:, None] == 1, predicted_sd, 2 * predicted_sd**0.3))
    calibration = IntervalCalibration.fit(errors, predicted_sd, lead, len(lead))
    distribution = CalibratedDistribution(UNSCALED, calibration, lead, 0 * predicted_sd, predicted_sd)
    upper = distribution.compute_quantile(0.95)
    for is_in_regime in (predicted_sd < 0.6, predicted_sd > 1.7):
        assert (np.abs(errors) < upper)[is_in_regime[:, 0] & (lead == query_lead)].mean() == pytest.approx(
            0.9, abs=0.02
        )
    np.testing.assert_allclose(distribution.compute_cdf(upper), 0.95, atol=1e-6)


@pytest.mark.parametrize(("error", "decay", "steps"), [(0.01, 0.002, 80), (0.5, 0.1, 50), (np.nan, 0.4, 30)])
def test_noise_increases_weight_decay_and_reduces_steps(error, decay, steps):
    schedule = TrainingSchedule(
        80, validation_interval=5, base_steps=10, weight_decay=0.002, noise_decay=0.4
    ).adapt_to_base_loss(np.log(error))
    assert (schedule.weight_decay, schedule.steps) == (pytest.approx(decay), steps)


@pytest.mark.xdist_group("imode-switch")
def test_last_value_error_uses_last_reading_per_variable():
    """Each subject's x and y are constant, and after its first row they are read at alternating times."""
    readings, *other_tables = build_training_tables()
    value, row = pl.col("id").str.slice(1).cast(float), pl.int_range(pl.len()).over("id")
    readings = readings.with_columns(
        x=pl.when((row == 0) | (row % 2 == 1)).then(value), y=pl.when(row % 2 == 0).then(-value)
    )
    model = fit_small_forecaster((readings, *other_tables), model="imode-switch", objective="rollout", steps=2)
    assert [errors["last value"] for errors in model.fit_.held_out.values()] == [0, 0]
