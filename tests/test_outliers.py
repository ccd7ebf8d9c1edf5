"""Bad readings are set aside, counted and flagged, and legitimate extreme readings are kept."""

import numpy as np
import polars as pl
import pytest
from support import (
    NAN,
    assert_different_forecast,
    assert_same_forecast,
    build_doses,
    build_query,
    build_readings,
    build_training_tables,
    read_records,
)

import jumpflow as jf
from jumpflow.tables.loader import InputTables
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.training_data import TrainingData, open_training_data

SAMPLE_TIMES = np.array([0.5, 1, 2, 4, 8, 12, 24])


def build_series(values, id="A", times=None):
    return build_readings(id, np.arange(len(values)) if times is None else times, values).drop("y")


def build_pressure_table():
    """Return 40 series of 30 readings, from about 35 to 100."""
    rng = np.random.default_rng(0)
    return pl.concat(
        build_series(level + rng.normal(0, 2, 30), f"s{index:02}")
        for index, level in enumerate(np.linspace(40, 95, 40))
    )


def compute_concentration(times, dose_times, amount):
    elapsed = np.maximum(np.subtract.outer(times, dose_times), 0)
    return amount / 10 * (np.exp(-0.02 * elapsed) - np.exp(-2 * elapsed)).sum(1)


def build_drug_tables(amounts):
    rng = np.random.default_rng(0)
    readings = [
        build_series(compute_concentration(SAMPLE_TIMES, [0], amount) * rng.lognormal(0, 0.1, 7), f"s{n}", SAMPLE_TIMES)
        for n, amount in enumerate(amounts)
    ]
    return pl.concat(readings), pl.concat(build_doses((0, amount), id=f"s{n}") for n, amount in enumerate(amounts))


def build_profile(*tables):
    return DataProfile.from_data(TrainingData.from_records(read_records(*tables)), None, [])


def find_outlier_times(profile, *tables):
    return sorted(profile.remove_outliers(read_records(*tables)).outliers["time"])


@pytest.fixture(scope="module")
def pressure_profile():
    return build_profile(build_pressure_table())


@pytest.mark.parametrize(
    ("values", "expected_times"),
    [
        ([70, 71, 9999], [2]),
        ([70, 71, -1], [2]),
        ([70, 700, 71, 700, 0, 72], [1, 3, 4]),
        ([9999, 70, 71], [0]),
        ([70, 9999, 9999, 9999, -1, -1, 71], [1, 2, 3, 4, 5]),
        ([70, 71, 160, 161, 159, 9999, 160], [2, 5]),
        ([70, 71, 160, 160, 160], [2]),
        ([40, 95, 40], []),
        ([300, 302, 299], []),
        (70 * 1.5 ** np.arange(20), []),
        ([40, 30, 20, 10, 1, -9.5, -19], []),
        ([40, 30, 20, 10, -1, -11, -21], [4]),
    ],
    ids=[
        "high code",
        "negative code",
        "isolated spikes",
        "first reading",
        "runs of codes",
        "step",
        "noise-free step",
        "step within range",
        "other baseline",
        "growth",
        "gradual descent",
        "descent through a code",
    ],
)
def test_only_isolated_readings_are_outliers(pressure_profile, values, expected_times):
    assert find_outlier_times(pressure_profile, build_series(values)) == expected_times


def test_decision_ignores_later_readings(pressure_profile):
    values = np.random.default_rng(0).choice([70, 72, 160, 165, 9999, -1], 30)
    all_times = find_outlier_times(pressure_profile, build_series(values))
    assert 0 < len(all_times) < 30
    for count in range(1, 30, 4):
        expected = [time for time in all_times if time < count]
        assert find_outlier_times(pressure_profile, build_series(values[:count])) == expected


@pytest.mark.parametrize(("dose_times", "amount", "times"), [([0], 3000, [0, 2, 24]), (np.arange(359), 100, [1, 359])])
def test_high_concentration_is_kept_only_if_doses_explain_it(dose_times, amount, times):
    profile = build_profile(*build_drug_tables([100] * 20))
    readings = build_series(compute_concentration(np.array(times), dose_times, amount), times=times)
    assert find_outlier_times(profile, readings, build_doses(*((time, amount) for time in dose_times))) == []
    assert find_outlier_times(profile, readings, build_doses((0, 100))) == [times[1]]


def test_training_keeps_high_dose_subject_sustained_step_and_heavy_tail():
    step = pl.concat([build_pressure_table(), build_series([70, 71, 200, 201, 199])])
    heavy_tail = build_series(np.random.default_rng(0).lognormal(0, 1.5, 5000))
    for tables in (build_drug_tables([100] * 60 + [3000]), [step], [heavy_tail]):
        assert TrainingData.from_records(read_records(*tables)).load_first_shard().outliers.is_empty()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("code", [9999, -1])
def test_training_codes_do_not_change_scaler(tmp_path, stream, code):
    table, is_code = build_pressure_table(), pl.int_range(pl.len()) % 50 < 2
    table.with_columns(x=pl.when(is_code).then(code).otherwise("x")).write_parquet(tmp_path / "o.parquet")
    with open_training_data(InputTables(tmp_path / "o.parquet"), ReaderConfig(), stream) as data:
        (variable,), expected = data.scaler.variables, table.filter(~is_code)["x"]
        assert "48 outliers set aside" in data.summary
        shards = [data.load_shard(index, 0) for index in data.local_streams]
    assert sum(len(shard.readings) for shard in shards) == len(expected)
    assert (variable.center, variable.scale) == pytest.approx((expected.mean(), expected.std(ddof=0)))


def test_negative_code_keeps_log_scale():
    readings, doses = build_drug_tables(np.geomspace(20, 500, 20))
    readings[3, "x"] = -1.0
    assert build_profile(readings, doses).scaler.variables[0].concentration


def test_forecast_equals_forecast_without_the_outlier(model):
    doses, history = build_doses((1.5, 2)), build_readings(x=(1, 2, 9999))
    result = model.forecast(history, doses, horizon=2)
    assert result["time"].min() > 2
    assert_same_forecast(result, model.forecast(history[:2], doses, at=result.filter(variable="x")))
    assert result.filter(status="outlier set aside")["variable"].unique().to_list() == ["x"]
    assert "outlier set aside" not in model.forecast(history, doses, at=build_query(2))["status"]


def test_change_of_level_is_followed(default):
    history, doses = build_readings(times=range(5), x=(1, 2, 30, 31, 30)), build_doses((0, 2))
    result = default.forecast(history, doses, at=build_query(5))
    assert "outlier set aside" not in result["status"]
    assert_different_forecast(result, default.forecast(history[:2], doses, at=build_query(5)))


def test_plan_starts_at_the_outlier_and_keeps_earlier_doses(default):
    history, doses = build_readings(x=(1, 2, 9999)), build_doses((1.5, 2))
    result = default.whatif(history, doses, plans={"dose": build_doses((0, 1)).drop("id")}, at=build_query(3))
    assert_same_forecast(result, default.forecast(history[:2], build_doses((1.5, 2), (2, 1)), at=build_query(3)))
    assert result["status"][0] == "outlier set aside"


def test_evaluation_counts_outliers_and_does_not_score_them(default):
    readings, *tables = build_training_tables()
    readings[35, "x"] = 9999.0
    backtest = jf.evaluate(readings, *tables, models=default)
    assert backtest.cases["value"].max() < 100
    assert any(note.startswith("1 outliers set aside") for note in backtest.notes)


def test_tracker_matches_batch_with_outliers(default):
    x = np.random.default_rng(0).normal(3, 1, 90)
    x[60:] += 25
    x[[5, 40, 41, 42, 80]] = 9999
    readings, doses = build_readings(times=range(90), x=x), build_doses((0, NAN, 0.2), (39, 2))
    static = pl.DataFrame({"id": ["A"], "weight": 70, "sex": "f"})
    tracker = default.track(readings[:6], doses, static)
    for index in range(6, 90):
        tracker.observe(index, {"x": x[index]})
        if index in (40, 42, 43, 60, 61, 80, 89):
            actual, expected = tracker.forecast(2), default.forecast(readings[: index + 1], doses, static, horizon=2)
            assert_same_forecast(actual, expected, 1e-3)
            assert actual.select("time", "status").equals(expected.select("time", "status"))
            assert (actual["status"][0] == "outlier set aside") == (index in (40, 42, 60, 80))
    assert tracker.outlier_count == 6
