"""Population fits: their likelihood against quadrature, their estimates against the truth, and their forecasts."""

import numpy as np
import polars as pl
import pytest
from drug_studies import (
    ORAL,
    SAMPLING_TIMES,
    compute_oral_curve,
    get_estimates,
    parse_equations,
    simulate_bolus_study,
    simulate_oral_study,
)
from scipy import stats
from support import assert_same_forecast, build_frame, build_query, read_records

import jumpflow as jf
from jumpflow.estimation.population_fit import bind_equations, build_problem
from jumpflow.estimation.study_summary import StudySummary

WITH_WEIGHT = ORAL.replace("initial = 2.0", 'initial = 2.0, covariates = { "log(weight / 70)" = 0 }').replace(
    "initial = 20.0", 'initial = 20.0, covariates = { "log(weight / 70)" = { initial = 1, fixed = true } }'
)
BOLUS = """
[parameters]
cl = { initial = 1.0, random = true }
v = { initial = 10.0, random = true }
[states]
central = { derivative = "-cl / v * central", input = "drug" }
[outputs]
conc = { prediction = "central / v", error = "lognormal" }
"""
DOSE = pl.DataFrame({"id": "A", "time": 0.0, "name": "drug", "amount": 100.0})


def fit_equations(text, *tables, **keywords):
    return jf.Forecaster(model=parse_equations(text), horizon=24, verbose=False).fit(*tables, **keywords)


def build_likelihood(text, *tables, **keywords):
    records = read_records(*tables, **keywords)
    problem = build_problem(
        bind_equations(parse_equations(text), records, records.doses["name"].unique().to_list(), 1.0), records
    )
    return problem, np.array([entry.initial for entry in problem.layout.entries])


@pytest.fixture(scope="module")
def oral_model():
    return fit_equations(WITH_WEIGHT, *simulate_oral_study(0, 60))


def test_fit_recovers_true_parameters(oral_model):
    truth = {
        "ka": 1.5,
        "cl": 3,
        "v": 30,
        "cl: log(weight / 70)": 0.75,
        "variance(cl)": 0.09,
        "proportional_sd(conc)": 0.1,
    }
    truth["half_life(conc)"] = np.log(2) * 10
    for name, value in truth.items():
        row = oral_model.parameters(level=0.99).filter(name=name).row(0, named=True)
        assert row["lower"] < value < row["upper"] and row["standard_error"] < 0.3 * value, name
    assert get_estimates(oral_model)["converged"] == 1


@pytest.mark.parametrize("initial", [1.0, 500.0, 0.01])
def test_fit_needs_no_good_initial_values(oral_model, initial):
    text = WITH_WEIGHT
    for value in ("1.0", "2.0", "20.0"):
        text = text.replace(f"initial = {value},", f"initial = {initial:e},")
    expected, actual = get_estimates(oral_model), get_estimates(fit_equations(text, *simulate_oral_study(0, 60)))
    assert [actual[name] for name in ("ka", "cl", "v")] == pytest.approx(
        [expected[name] for name in ("ka", "cl", "v")], rel=0.01
    )


def test_unfinished_fit_says_so():
    model = jf.Forecaster(model=parse_equations(ORAL), steps=1, verbose=False).fit(*simulate_oral_study(0, 60, 0.01))
    assert get_estimates(model)["converged"] == 0 and "Not converged" in model.summary()


def test_linear_mixed_model_likelihood_is_exact():
    """With a linear random effect and autocorrelated residuals, the readings are jointly normal."""
    text = BOLUS.replace('"central / v", error = "lognormal"', '"central / v + base", autocorrelated = true').replace(
        ", random = true", ""
    )
    text = text.replace(
        "[states]", 'base = { initial = 0.5, transform = "none", random = true, variance = 2 }\n[states]'
    )
    times, values = np.array([1, 2, 2.5, 7]), np.array([10, 8.5, 9, 4])
    problem, theta = build_likelihood(text, pl.DataFrame({"id": "A", "time": times, "conc": values}), DOSE)
    theta[-3:] = np.log([0.7, 3, 4])
    covariance = 2 + 0.7**2 * (0.8 * np.exp(-np.abs(times[:, None] - times) / 3) + 0.2 * np.eye(4))
    expected = -stats.multivariate_normal(0.5 + 10 * np.exp(-times / 10), covariance).logpdf(values)
    assert problem.evaluate_theta(theta, None, 1e-12).loss == pytest.approx(expected, abs=1e-6)


def test_censored_likelihood_matches_quadrature():
    events = build_frame(
        "ID TIME AMT DV CENS", (1, 0, 100, None, 0), (1, 2, 0, 8.0, 0), (1, 10, 0, 3.0, 0), (1, 30, 0, 0.5, 1)
    )
    problem, theta = build_likelihood(BOLUS.replace("10.0, random = true", "10.0"), events=events)
    effect = np.linspace(-2, 2, 4001)
    early, middle, late = np.log(10) - np.exp(effect) * np.array([[2], [10], [30]]) / 10
    density = stats.lognorm.pdf(8, 0.2, scale=np.exp(early)) * stats.lognorm.pdf(3, 0.2, scale=np.exp(middle))
    density *= stats.norm.cdf(np.log(0.5), late, 0.2) * stats.norm.pdf(effect, 0, 0.1**0.5)
    assert problem.evaluate_theta(theta, None, 1e-12).loss == pytest.approx(
        -np.log(np.trapezoid(density, effect)), abs=0.1
    )


@pytest.mark.parametrize("error", ['"combined"', '"shifted-lognormal", autocorrelated = true'])
def test_gradient_matches_differences(error):
    text = WITH_WEIGHT.replace('"lognormal"', error) + '[random]\ncorrelated = [["cl", "v"]]'
    problem, theta = build_likelihood(text, *simulate_oral_study(1, 6))
    center = problem.evaluate_theta(theta, None, 1e-14)
    slopes = [
        np.subtract(*(problem.evaluate_theta(theta + sign * step, center, 1e-14).objective for sign in (1, -1))) / 2e-3
        for step in 1e-3 * np.eye(len(theta))
    ]
    np.testing.assert_allclose(problem.differentiate_objective(center).gradient, slopes, rtol=0.02, atol=0.03)


def test_gradient_is_zero_at_exact_fit_with_small_residual_sd():
    """The curvature is then large, and a forward difference of the loss would give a gradient of about 1."""
    rows = [(1, time, 0, 10 * np.exp(-time / 10)) for time in range(1, 9)]
    events = build_frame("ID TIME AMT DV", (1, 0, 100, None), *rows)
    problem, theta = build_likelihood(BOLUS.replace(", random = true", ""), events=events)
    theta[problem.layout.find_entries("residual")] = np.log(1e-3)
    gradient = problem.differentiate_objective(problem.evaluate_theta(theta, None, 1e-14)).gradient
    np.testing.assert_allclose(gradient[problem.layout.find_entries("typical")], 0, atol=0.01)


def test_correlated_and_occasion_effects_are_recovered():
    rng, rows = np.random.default_rng(0), []
    for subject in range(80):
        cl, v = np.exp(rng.multivariate_normal(np.log([1, 10]), [[0.1, 0.07], [0.07, 0.1]]))
        for occasion in range(3):
            rows.append((subject, 100 * occasion, 100, None, 4, occasion))
            rate = cl * rng.lognormal(0, 0.2) / v
            rows += [
                (subject, 100 * occasion + t, 0, 100 / v * np.exp(-rate * t + rng.normal(0, 0.1)), 0, occasion)
                for t in (1, 8, 20)
            ]
    text = (
        BOLUS.replace("1.0, random = true", "1.0, random = true, occasion = true")
        + '[random]\ncorrelated = [["cl", "v"]]\noccasion = "OCC"'
    )
    estimates = get_estimates(fit_equations(text, events=build_frame("ID TIME AMT DV EVID OCC", *rows)))
    assert estimates["correlation(cl, v)"] == pytest.approx(0.7, abs=0.15)
    assert estimates["occasion_variance(cl)"] == pytest.approx(0.04, rel=0.3)


@pytest.mark.parametrize("is_saturable", [True, False])
def test_network_learns_only_a_missing_law(is_saturable):
    tables = simulate_bolus_study(lambda conc: conc * (2 / (1 + conc / 6) if is_saturable else 1))
    model = fit_equations(BOLUS.replace("-cl / v", "-cl * exp(nn(central / v)) / v"), *tables)
    low, high = (
        model.forecast(None, DOSE.with_columns(amount=amount), at=build_query(6, 7))["point"]
        for amount in (40.0, 300.0)
    )
    ratio = np.log(high[0] / high[1]) / np.log(low[0] / low[1])
    assert ratio == pytest.approx(
        (1 + low.mean() / 6) / (1 + high.mean() / 6) if is_saturable else 1, rel=0.2 if is_saturable else 1e-3
    )
    assert ("nn term 1 is in use" in model.summary()) == is_saturable


def test_readings_individualise_forecast_and_parameters(oral_model):
    readings = pl.DataFrame(
        {"id": "A", "time": SAMPLING_TIMES[:6], "conc": compute_oral_curve(SAMPLING_TIMES[:6], 100, 1.5, 5, 30)}
    )
    with_readings, without = (
        oral_model.forecast(table, DOSE, at=build_query(24)).row(0, named=True) for table in (readings, None)
    )
    assert with_readings["point"] == pytest.approx(compute_oral_curve(24, 100, 1.5, 5, 30), rel=0.25)
    assert with_readings["upper"] / with_readings["lower"] < without["upper"] / without["lower"] / 3
    assert oral_model.parameters(readings, DOSE).filter(name="cl")["estimate"].item() == pytest.approx(5, rel=0.08)


def test_intervals_cover_new_subjects(oral_model):
    readings, doses, static = simulate_oral_study(7, 300)
    later = readings.filter(pl.col("time") > 1)
    result = oral_model.forecast(readings.filter(pl.col("time") <= 1), doses, static, at=later.select("id", "time"))
    assert later["conc"].is_between(result["lower"], result["upper"]).mean() == pytest.approx(0.9, abs=0.04)


def test_errors_do_not_grow_over_ten_times_training_length(oral_model):
    dose_times, times = 12.0 * np.arange(24), 12.0 * np.arange(24) + 11
    values = compute_oral_curve(times[:, None] - dose_times, 100, 1.5, 2, 35).sum(1)
    doses = pl.DataFrame({"id": "A", "time": dose_times, "name": "drug", "amount": 100.0})
    forecast = oral_model.forecast(
        pl.DataFrame({"id": "A", "time": times, "conc": values}), doses, at=build_query(*times)
    )
    errors = np.abs(np.log(forecast["point"].to_numpy() / values))
    assert errors[-5:].max() < min(errors[:5].mean(), 0.03)


def test_concentration_is_zero_without_dose_and_washes_out(oral_model):
    result = oral_model.forecast(None, DOSE.with_columns(time=5.0), at=build_query(1, 2000))
    assert result["lower"].min() >= 0 and result["point"][0] == 0 and result["upper"].max() < 1e-6


def test_whatif_beyond_training_doses_is_marked_and_proportional(oral_model):
    plans = {"none": None, "usual": DOSE, "large": DOSE.with_columns(amount=1000.0)}
    result = oral_model.whatif(None, DOSE, plans=plans, at=build_query(3))
    assert result["status"].to_list() == ["no history", "no history", "extrapolated"]
    assert result["difference"][2] == pytest.approx(10 * result["difference"][1], rel=1e-6)


def test_exported_file_fits_to_same_optimum_and_saved_model_needs_no_file(oral_model, cli, tmp_path):
    oral_model.save("m")
    for name, table in zip("ois", simulate_oral_study(0, 60), strict=True):
        table.write_csv(f"{name}.csv")
    assert cli("export", "m", "--out", "e.toml")[0] == 0
    assert (
        cli(
            "fit",
            "--observations",
            "o.csv",
            "--interventions",
            "i.csv",
            "--static",
            "s.csv",
            "--model",
            "e.toml",
            "--out",
            "n",
        )[0]
        == 0
    )
    (tmp_path / "e.toml").unlink()
    assert_same_forecast(*(model.forecast(None, DOSE, at=build_query(3)) for model in (oral_model, jf.load("n"))), 0.01)
    assert cli("parameters", "n")[1].startswith("name,kind,estimate,standard_error,lower,upper\nka,typical,1.")


def test_exports_hold_estimates_and_equations(oral_model):
    typical = f"{np.log(get_estimates(oral_model)['cl']):.6f}"[:-1]
    rxode2, nonmem = oral_model.export("rxode2"), oral_model.export("nonmem")
    assert f"t_cl <- {typical}" in rxode2 and "d/dt(central) <- ka * depot - cl / v * central" in rxode2
    assert f"$THETA {typical}" in nonmem and "DADT(2) = KA * A(1) - CL / V * A(2)" in nonmem


def test_drug_study_gets_compartment_model_by_default(tmp_path):
    readings, doses, static = simulate_oral_study(2, 24)
    model = jf.Forecaster(verbose=False).fit(readings, doses, static)
    assert "conc: 1-compartment, first-order input, linear elimination" in model.summary()
    regimen = pl.DataFrame({"id": "A", "time": 12.0 * np.arange(14), "name": "drug", "amount": 100.0})
    trough = model.forecast(None, regimen, pl.DataFrame({"id": "A", "weight": 70}), at=build_query(168))["point"].item()
    assert trough == pytest.approx(
        compute_oral_curve(168 - regimen["time"].to_numpy(), 100, 1.5, 3, 30).sum(), rel=0.25
    )
    assert jf.evaluate(readings, doses, static, models=model).scores["model"][0] == "auto"
    jf.write_report(model, tmp_path / "r.html", readings, doses, static)
    assert "1-compartment" in (tmp_path / "r.html").read_text()


def test_logarithm_of_concentration_is_not_taken_for_one():
    readings, doses, _ = simulate_oral_study()
    logarithms = readings.with_columns(pl.col("conc").log() - pl.col("conc").log().quantile(0.01))
    assert StudySummary(read_records(readings, doses)).is_drug_study
    assert not StudySummary(read_records(logarithms, doses)).is_drug_study
