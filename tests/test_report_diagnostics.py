"""The report's tables, on studies that NumPy simulates from a closed form."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import jumpflow as jf
from jumpflow.report import figures
from jumpflow.report.equation_text import format_equations
from jumpflow.report.predictive_checks import assign_bins

TIMES = np.array([0.5, 1, 2, 4, 8, 12, 14, 24])
DOSE_TIMES = np.array([0.0, 12.0])
CLEARANCE, VOLUME, CLEARANCE_SD, VOLUME_SD, RESIDUAL_SD = 3.0, 20.0, 0.3, 0.2, 0.15
EQUATIONS = {
    "parameters": {
        "cl": {"initial": CLEARANCE, "random": True},
        "v": {"initial": VOLUME, "random": True, "covariates": {"log(WT / 70)": 1.0}},
    },
    "states": {"central": {"derivative": "-cl / v * central", "input": "dose"}},
    "outputs": {"DV": {"prediction": "central / v", "error": "lognormal"}},
}


def simulate_study(seed, subject_count, limit=0.0, clearance=CLEARANCE):
    """Return an event table of two boluses, of 100 or 400. The reading at the second dose's time precedes it."""
    rng, shape = np.random.default_rng(seed), (subject_count, 1)
    weight, amount = rng.uniform(50, 100, shape), np.resize([100.0, 400.0], shape)
    volume = VOLUME * weight / 70 * rng.lognormal(0, VOLUME_SD, shape)
    rate = clearance * rng.lognormal(0, CLEARANCE_SD, shape) / volume
    exact = sum(amount / volume * np.exp(-rate * (TIMES - time)) * (time < TIMES) for time in DOSE_TIMES)
    value, ids = exact * rng.lognormal(0, RESIDUAL_SD, exact.shape), np.arange(subject_count)[:, None]

    def build_rows(**columns):
        return pl.DataFrame(dict(zip(columns, map(np.ravel, np.broadcast_arrays(*columns.values())), strict=True)))

    readings = build_rows(ID=ids, TIME=TIMES, WT=weight, EVID=0, DV=value.clip(limit), CENS=1 * (value < limit))
    doses = build_rows(ID=ids, TIME=DOSE_TIMES, WT=weight, EVID=1, AMT=amount)
    return pl.concat([readings, doses], how="diagonal").sort("ID", "TIME", "EVID")


@pytest.fixture(scope="module")
def true_model():
    """A fitted model whose estimates are replaced with the simulator's values."""
    model = jf.Forecaster(model=jf.Equations.from_dict(EQUATIONS), steps=2, verbose=False)
    population = model.fit(events=simulate_study(0, 12)).predictor_.population
    theta = {"cl": CLEARANCE, "v": VOLUME, "v: log(WT / 70)": np.e, "proportional_sd(DV)": RESIDUAL_SD}
    theta |= {"variance(cl)": CLEARANCE_SD, "variance(v)": VOLUME_SD}
    theta = np.log([theta[entry.name] for entry in population.layout.entries])
    population = replace(population, theta=theta, covariance=0 * population.covariance)
    model.predictor_ = replace(model.predictor_, population=population)
    return model


@pytest.fixture(scope="module", params=[0.0, 2.0], ids=["exact", "censored"])
def result(request, true_model):
    return jf.diagnose(true_model, events=simulate_study(1, 160, request.param), stratify=["dose", "wt"], ids=[3])


def compute_inside_fraction(check):
    return check.select(pl.col("value").is_between("lower", "upper").mean()).item()


def test_npde_are_independent_standard_normals(result):
    npde = result.predictions["npde"].to_numpy()
    assert stats.kstest(npde, "norm").pvalue > 0.01
    # Each tolerance is about three standard errors, for 1,280 values.
    assert npde.mean() == pytest.approx(0, abs=0.09) and npde.var() == pytest.approx(1, abs=0.12)
    by_subject = npde.reshape(-1, len(TIMES))
    assert abs(np.corrcoef(by_subject[:, :-1].ravel(), by_subject[:, 1:].ravel())[0, 1]) < 0.09


def test_predictive_check_covers_the_true_model(result):
    for _, rows in result.predictive_check.group_by("stratified_by", "corrected"):
        assert compute_inside_fraction(rows) > 0.75  # Nominally 0.9, but one study's percentiles are correlated.
    strata = result.predictive_check.filter(stratified_by="dose", corrected=False, axis="age", percentile=50, time=0.5)
    assert strata["stratum"].to_list() == ["dose = 100", "dose = 400"]
    assert strata["point"][1] / strata["point"][0] == pytest.approx(4, rel=0.1)


def test_diagnostics_detect_wrong_clearance(true_model):
    wrong = jf.diagnose(true_model, events=simulate_study(1, 60, clearance=1.5 * CLEARANCE))
    assert wrong.npde_summary["mean"][0] < -0.25
    assert compute_inside_fraction(wrong.predictive_check.filter("corrected", axis="age")) < 0.5


def test_simulations_are_censored_as_the_readings_were(result):
    censored_count, fractions = result.predictions["censored"].sum(), result.censored_fractions
    if not censored_count:
        assert fractions.is_empty()
        return
    fractions = fractions.filter(stratified_by="none", axis="age")
    assert (fractions["value"] * fractions["readings"]).sum() == pytest.approx(censored_count)
    assert (fractions["point"] * fractions["readings"]).sum() == pytest.approx(censored_count, rel=0.15)
    assert result.predictive_check.filter(corrected=False)["lower"].min() == 2


def test_prediction_correction_removes_the_spread_of_doses(true_model):
    check = jf.diagnose(true_model, events=simulate_study(2, 80)).predictive_check.filter(axis="age", time=0.5)
    low, _, high = check.filter("corrected")["point"]
    # So soon after a bolus, only the volume and the residual vary.
    assert np.log(high / low) == pytest.approx(2 * 1.645 * np.hypot(VOLUME_SD, RESIDUAL_SD), rel=0.1)
    low, _, high = check.filter(corrected=False)["point"]
    assert high / low > 6


def test_time_after_dose_counts_a_trough_from_the_previous_dose(result):
    assert result.predictions.filter(id=0)["time_after_dose"].to_list() == [0.5, 1, 2, 4, 8, 12, 2, 12]


def test_reading_after_a_dose_at_the_same_time_includes_it(true_model):
    events = pl.DataFrame({"ID": 1, "TIME": 0.0, "WT": 70.0, "EVID": [1, 0], "AMT": [100.0, None], "DV": [None, 5.0]})
    row = jf.diagnose(true_model, events=events).predictions.row(0, named=True)
    assert row["time_after_dose"] == 0 and row["population"] == pytest.approx(100 / VOLUME, rel=0.03)


def test_individual_fit_resolves_post_dose_peaks(result):
    curve = result.individual_fits.drop_nulls("population")
    weight = result.records.covariates.filter(id="3")["WT"][0]
    assert curve["population"][0] == pytest.approx(400 / (VOLUME * weight / 70), rel=0.03)
    assert curve.filter(pl.col("time") > 12)["time"].min() < 12.05
    population, individual = result.prediction_errors["rmse_of_log"]
    assert individual < RESIDUAL_SD and population > np.hypot(RESIDUAL_SD, VOLUME_SD)


def test_covariate_effect_matches_closed_form(true_model):
    """With a single dose, the maximum is the dose over the volume."""
    events = simulate_study(2, 20).filter((pl.col("TIME") < 12) | (pl.col("EVID") == 0))
    peaks = jf.diagnose(true_model, events=events).covariate_effects.filter(statistic="maximum")
    expected = peaks["reference_level"].cast(float) / peaks["level"].cast(float)
    assert len(peaks) == 2
    np.testing.assert_allclose(peaks["ratio"], expected, rtol=0.01)


def test_step_response_matches_first_order_lag():
    times, rates = np.arange(120.0), np.random.default_rng(0).uniform(40, 60, 12).round()
    level, values = 0.0, []
    for rate in rates.repeat(10):
        values.append(level + 100)
        level = 2 * rate + (level - 2 * rate) * np.exp(-1 / 4)
    readings = pl.DataFrame({"id": "log", "time": times, "y": np.random.default_rng(1).normal(values, 0.05)})
    inputs = pl.DataFrame({"id": "log", "time": times[::10], "name": "valve", "rate": rates})
    equations = {
        "parameters": {"gain": 1.5, "tau": 3},
        "states": {"x": {"derivative": "-x / tau", "input": "valve"}},
        "outputs": {"y": "100 + gain * x / tau"},
    }
    model = jf.Forecaster(model=jf.Equations.from_dict(equations), horizon=10, verbose=False).fit(readings, inputs)
    result = jf.diagnose(model, readings, inputs)
    steps = result.step_responses
    assert result.responses.is_empty() and steps["step"].n_unique() == 4 and steps["time"].max() > 16
    assert steps["operating_point"][0] == (rates.min() + rates.max()) / 2
    np.testing.assert_allclose(steps["difference"] / steps["step"], -2 * np.expm1(-steps["time"] / 4), atol=0.02)


def test_bins_keep_nominal_times_apart():
    nominal = np.repeat([0, 0.25, 0.5, 1, 2, 4, 8, 12, 24], 12)
    jittered = nominal * np.random.default_rng(0).uniform(0.95, 1.05, len(nominal))
    np.testing.assert_array_equal(assign_bins(jittered), np.arange(9).repeat(12))


def test_equations_show_the_estimates(true_model):
    lines = format_equations(true_model.export()).splitlines()
    assert "v = 20 * exp(1 * log(WT / 70) + η_v)" in lines and "d central / dt = -cl / v * central" in lines


def test_evaluate_reports_metric_scales(true_model):
    backtest = jf.evaluate(events=simulate_study(2, 6), models=true_model, level=0.8)
    cases, floor = backtest.cases.filter(model=true_model.name_), true_model.scaler_.variables[0].floor
    expected = np.sqrt(np.mean(np.log(cases["point"].clip(floor) / cases["value"].clip(floor)).to_numpy() ** 2))
    assert backtest.scores.filter(model=true_model.name_)["rmse_of_log"][0] == pytest.approx(expected)
    assert all(text in repr(backtest) for text in ("own unit", "natural logarithms", "80% interval"))


def test_diagnose_command_writes_a_stratified_check(true_model, cli, tmp_path):
    true_model.save(tmp_path / "model.jumpflow")
    simulate_study(2, 20).write_csv(tmp_path / "events.csv")
    command = ["diagnose", "model.jumpflow", "--events", "events.csv"]
    assert cli(*command, "--table", "predictive_check", "--stratify", "WT", "--out", "check.csv")[0] == 0
    check = pl.read_csv("check.csv")
    assert check.filter(stratified_by="WT")["stratum"].n_unique() == 2
    with pytest.raises(jf.JumpflowError, match="Filter it"):
        figures.plot_predictive_check(check)
    for option, remedy in (("--stratify", "only 'WT', 'dose'"), ("--table", "individual_fits")):
        status, _, stderr = cli(*command, option, "height")
        assert status and option in stderr and remedy in stderr
