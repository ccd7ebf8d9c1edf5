"""Fits that continue from a fitted model."""

import numpy as np
import polars as pl
import pytest
from support import (
    SMALL_EQUATIONS,
    assert_same_forecast,
    build_query,
    build_scaled_timeline,
    build_training_tables,
    fit_perturbed_model,
    read_records,
)

import jumpflow as jf
from jumpflow.data.fingerprints import compute_series_hashes, find_known_times
from jumpflow.data.splits import assign_folds

pytestmark = pytest.mark.xdist_group("imode")


def build_new_tables():
    """Return 12 other subjects, one of whom has a larger dose and weight than any earlier one."""
    readings, doses, static = (table.with_columns(id="new " + pl.col("id")) for table in build_training_tables(5, 12))
    is_extreme = pl.col("id") == "new s2"
    late_dose = doses.filter(is_extreme).head(1).with_columns(time=100.0, amount=9.0)
    return (
        readings,
        pl.concat([doses, late_dose]),
        static.with_columns(weight=pl.when(is_extreme).then(130).otherwise("weight")),
    )


def build_pooled_tables():
    return [pl.concat(pair) for pair in zip(build_training_tables(), build_new_tables(), strict=True)]


def test_known_readings_are_found_and_never_held_out():
    readings = build_training_tables()[0]
    parts = readings.filter(pl.col("time") <= 4), readings.filter(pl.col("time") > 4, pl.col("time") <= 7)
    hashes = [value for part in parts for value in compute_series_hashes(read_records(part))]
    renamed = readings.with_columns(id="renamed " + pl.col("id")).reverse()
    known_times, count = find_known_times(records := read_records(renamed), hashes)
    assert count == (records.readings["time"] <= 7).sum()
    timeline = build_scaled_timeline(renamed)
    is_held_out = (assign_folds(timeline, 4, 4, np.random.default_rng(0), known_times) < 4) & timeline.is_observed
    np.testing.assert_array_equal(is_held_out, timeline.is_observed & (timeline.time > 7))


def test_continued_equations_match_fresh_fit_on_pooled_tables():
    fresh = jf.Forecaster(model=SMALL_EQUATIONS, verbose=False).fit(*build_pooled_tables()).parameters()
    is_typical = pl.col("kind") == "typical", pl.col("standard_error") > 0
    expected, errors = fresh.filter(*is_typical).select("estimate", "standard_error").to_numpy().T
    # With the new tables alone, the earlier ones enter through a normal approximation.
    for tables, tolerance in ((build_pooled_tables(), 0.15), (build_new_tables(), 0.5)):
        continued = jf.Forecaster(verbose=False).fit(*tables, init=fit_perturbed_model("equations")).parameters()
        actual = continued.filter(*is_typical)
        assert np.abs((actual["estimate"].to_numpy() - expected) / errors).max() < tolerance
        np.testing.assert_allclose(actual["standard_error"], errors, rtol=0.3)


def test_continued_average_keeps_structure_and_widens_ranges(tmp_path):
    # With 22 subjects in all, the batches have the shapes that the initial fit compiled.
    known_tables = (table.filter(pl.col("id").str.slice(1).cast(int) < 10) for table in build_training_tables())
    tables = [pl.concat(pair) for pair in zip(known_tables, build_new_tables(), strict=True)]
    initial = fit_perturbed_model("average")
    query = build_query(5, 12, id="s3")
    before = initial.forecast(*tables, at=query)
    continued = jf.Forecaster(steps=10, verbose=False).fit(*tables, init=initial)
    assert_same_forecast(initial.forecast(*tables, at=query), before, 0)
    assert continued.predictor_.weight == initial.predictor_.weight
    assert continued.predictor_.structured.ensemble.order == 2
    profile = continued.predictor_.profile
    assert profile.ranges.covariates["weight"].high == 130
    assert profile.support.high[0][0] * profile.scaler.amount_units[0] == pytest.approx(9)
    assert f"{2 * len(build_new_tables()[0]) - 10} new readings" in continued.summary()
    continued.save(tmp_path / "model.jumpflow")
    assert_same_forecast(
        jf.load(tmp_path / "model.jumpflow").forecast(*tables, at=query), continued.forecast(*tables, at=query)
    )


def test_mismatched_tables_and_settings_are_refused(default, cli):
    readings, doses, static = build_new_tables()
    for tables, settings, message in (
        ((readings.drop("y"), doses), {}, "lack the variable"),
        ((readings,), {}, "lack the intervention"),
        ((readings, doses.with_columns(name=pl.lit("other"))), {}, "other"),
        ((readings, doses, static), {"model": "state-space"}, "differs"),
        (build_training_tables(), {}, "0 readings"),
    ):
        with pytest.raises(jf.JumpflowError, match=message):
            jf.Forecaster(verbose=False, **settings).fit(*tables, init=default)
    default.save("model.jumpflow")
    readings.write_csv("readings.csv")
    status, _, error = cli(
        "fit", "--observations", "readings.csv", "--init", "model.jumpflow", "--out", "model.jumpflow"
    )
    assert status == 2 and "one of the inputs" in error
