"""Regression tests for defects known from similar libraries, run on every forecaster."""

import numpy as np
import polars as pl
import pytest
from support import (
    NAN,
    assert_different_forecast,
    assert_same_forecast,
    build_doses,
    build_frame,
    build_query,
    build_readings,
    get_forecast_values,
)

import jumpflow as jf

READINGS_A = build_readings()


def assert_finite_or_diverged(forecast):
    """Nothing bounds the papers' vector fields, so with perturbed weights they may overflow."""
    is_diverged = (forecast["status"] == "diverged").to_numpy()
    assert (np.isfinite(get_forecast_values(forecast)) == ~is_diverged[:, None]).all()


def test_unobserved_variable_has_finite_forecast(model):
    assert model.fit_.history.skipped == 0  # The training tables contain such a subject, and one with a single row.
    assert np.isfinite(get_forecast_values(model.forecast(READINGS_A, at=build_query(3)))).all()


def test_first_reading_affects_forecast(model):
    assert_different_forecast(*(model.forecast(build_readings(times=[0], x=x), at=build_query(1)) for x in (5, 6)))


def test_later_events_do_not_change_earlier_predictions(model):
    at = build_query(0.5, 1, 1.5)
    assert_same_forecast(
        model.forecast(READINGS_A, at=at), model.forecast(build_readings(x=(1, 2, 300)), build_doses((1.8, 3)), at=at)
    )


def test_running_infusion_does_not_leak_its_duration(model):
    assert_same_forecast(
        *(
            model.forecast(READINGS_A, build_doses((0.5, NAN, 1, duration)), at=build_query(1, 2.5, 4))
            for duration in (3.5, 9)
        )
    )


def test_leading_missing_values_are_not_backfilled(model):
    assert_same_forecast(
        *(model.forecast(build_readings(y=(NAN, NAN, y)), at=build_query(0, 1, 1.5)) for y in (4, 400))
    )


@pytest.mark.parametrize("last_time", [2, 9])
def test_query_inside_history_equals_forecast_from_truncated_history(model, last_time):
    history, at = build_readings(times=(0, 1, last_time)), build_query(1.5, last_time - 0.25, last_time)
    assert_same_forecast(model.forecast(history, at=at), model.forecast(history[:2], at=at))
    assert_different_forecast(
        model.forecast(history, at=at), model.forecast(build_readings(times=(0, 1, last_time), x=(1, 20, 3)), at=at)
    )


def test_forecast_is_independent_of_other_series_in_batch(model):
    long_series = build_readings("B", np.arange(200), 1e4 + np.arange(200))
    batched = model.forecast(
        pl.concat([READINGS_A, long_series]), at=pl.concat([build_query(3), build_query(205, id="B")])
    )
    assert_same_forecast(model.forecast(READINGS_A, at=build_query(3)), batched[:2])
    assert_finite_or_diverged(batched)


def test_batched_series_keep_separate_time_grids(model):
    readings_b = build_readings("B", (0, 0.3, 7))
    batched = model.forecast(
        pl.concat([READINGS_A, readings_b]), at=pl.concat([build_query(2.5), build_query(9, id="B")])
    )
    assert batched.select("id", "time").unique(maintain_order=True).rows() == [("A", 2.5), ("B", 9)]
    assert_same_forecast(
        batched,
        pl.concat(
            [model.forecast(READINGS_A, at=build_query(2.5)), model.forecast(readings_b, at=build_query(9, id="B"))]
        ),
    )


def test_forecast_is_finite_with_one_reading_or_none(model):
    at = pl.concat([build_query(1), build_query(-5), build_query(4, id="dosed"), build_query(4, id="unknown")])
    result = model.forecast(READINGS_A[:1], build_doses((0, 3), id="dosed"), at=at)
    assert np.isfinite(get_forecast_values(result)).all()
    assert_different_forecast(result.filter(id="dosed"), result.filter(id="unknown"))


def test_repeated_times_are_merged_or_averaged(model):
    def forecast_from_rows(*rows):
        return model.forecast(build_frame("id time x y", *rows), at=build_query(2, id="1"))

    assert_same_forecast(forecast_from_rows((1, 1, 2.0, NAN), (1, 1, NAN, 5.0)), forecast_from_rows((1, 1, 2, 5)))
    assert_same_forecast(forecast_from_rows((1, 1, 2, 5), (1, 1, 9, 5)), forecast_from_rows((1, 1, 5.5, 5)))


def test_forecast_is_invariant_to_row_and_column_order(model):
    readings, doses = pl.concat([READINGS_A, build_readings("B", y=1)]), build_doses((0.5, 1), (1.5, 2), (1, NAN, 1, 3))
    at = pl.concat([build_query(3), build_query(3, id="B")])
    shuffled = readings[[2, 4, 0, 5, 1, 3]].select("y", "time", "x", "id")
    assert_same_forecast(model.forecast(readings, doses, at=at), model.forecast(shuffled, doses.reverse(), at=at))


def test_large_ids_round_trip_exactly(model):
    ids = [16777216, 16777217, 100100037]
    result = model.forecast(pl.DataFrame({"id": ids, "time": 0, "x": [1, 2, 3]}), horizon=1).filter(variable="x")
    assert sorted(result["id"]) == ids
    assert result["point"].n_unique() == 3


def test_leading_zeros_distinguish_ids(model, tmp_path):
    (tmp_path / "o.csv").write_text("id,time,x\n007,0,1\n07,0,1\n7,0,1\n")
    (tmp_path / "i.csv").write_text("id,time,name,amount\n007,0,drug,3\n")
    result = model.forecast(tmp_path / "o.csv", tmp_path / "i.csv", horizon=1)
    assert_same_forecast(result.filter(id="07"), result.filter(id="7"))
    assert_different_forecast(result.filter(id="007"), result.filter(id="7"))


def test_query_with_respelled_id_is_refused(default):
    with pytest.raises(jf.TableError, match="some have '007'"):
        default.forecast(build_readings("007"), at=build_query(3, id="7"))


def test_query_at_dose_time_precedes_dose(model):
    assert_same_forecast(
        model.forecast(READINGS_A, at=build_query(1)),
        model.forecast(READINGS_A, build_doses((1, 10)), at=build_query(1)),
    )
    assert_same_forecast(
        model.forecast(READINGS_A, at=build_query(4)),
        model.forecast(READINGS_A, build_doses((4, 10)), at=build_query(4, 6))[:2],
    )


def test_dose_at_last_reading_affects_forecast(model):
    assert_different_forecast(
        model.forecast(READINGS_A, at=build_query(3)),
        model.forecast(READINGS_A, build_doses((2, 10)), at=build_query(3)),
    )


def test_zero_dose_or_unchanged_rate_has_no_effect(model):
    assert_same_forecast(
        *(
            model.forecast(READINGS_A, build_doses((0, NAN, 1), *extra_doses), at=build_query(3, 5))
            for extra_doses in ([], [(0.7, 0), (2.4, NAN, 1)])
        )
    )


def test_large_time_offset_preserves_intervals(model):
    shifted_time = pl.col("time") + 1.7e9
    shifted = model.forecast(
        READINGS_A.with_columns(shifted_time),
        build_doses((1.5, 2)).with_columns(shifted_time),
        at=build_query(2, 3.25).with_columns(shifted_time),
    )
    assert_same_forecast(model.forecast(READINGS_A, build_doses((1.5, 2)), at=build_query(2, 3.25)), shifted)
    assert shifted["time"].unique().sort().to_list() == [1700000002, 1700000003.25]


def test_forecast_is_independent_of_other_queries(model):
    dense = model.forecast(READINGS_A, build_doses((4.2, 2)), at=build_query(*np.arange(300, 1001) / 100))
    assert_same_forecast(
        model.forecast(READINGS_A, build_doses((4.2, 2)), at=build_query(3, 10)),
        dense.filter(pl.col("time").is_in([3.0, 10.0])),
        1e-4,
    )


def test_distant_query_is_finite_or_marked_diverged(model):
    assert_finite_or_diverged(model.forecast(READINGS_A, build_doses((3, NAN, 1)), at=build_query(2000)))


def test_save_and_load_preserve_forecast(model, tmp_path):
    model.save(tmp_path / "m.jumpflow")
    assert_same_forecast(
        *(
            forecaster.forecast(READINGS_A, build_doses((1, 2)), at=build_query(3))
            for forecaster in (model, jf.load(tmp_path / "m.jumpflow"))
        ),
        0,
    )


@pytest.mark.parametrize("seed", range(3))
def test_forecast_is_invariant_to_shuffles_time_shifts_and_split_doses(model, seed):
    rng = np.random.default_rng(seed)
    readings = build_readings(
        times=np.sort(rng.choice(80, 8, replace=False)) / 10, x=rng.normal(3, 1, 8), y=rng.normal(4, 1, 8)
    )
    start, first, second = rng.integers(1, 50, 3) / 10
    unsplit = build_doses((start, NAN, 0.7, round(first + second, 1)), (first, 2))
    split = build_doses(
        (first, 1.5), (round(start + first, 1), NAN, 0.7, second), (start, 0.7 * first, NAN, first), (first, 0.5)
    )
    at, shift = build_query(*rng.integers(0, 150, 6) / 10), pl.col("time") + rng.integers(-(10**5), 10**5) / 10
    transformed = [
        table.with_columns(shift) for table in (readings.sample(fraction=1, shuffle=True, seed=seed), split, at)
    ]
    assert_same_forecast(model.forecast(readings, unsplit, at=at), model.forecast(*transformed[:2], at=transformed[2]))
