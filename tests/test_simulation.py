"""Sampled trajectories, attainment and regimens, against closed forms."""

import numpy as np
import polars as pl
import pytest
from drug_studies import ORAL, compute_oral_curve, get_estimates, parse_equations, simulate_oral_study
from scipy import stats
from support import build_doses, build_frame, build_readings

import jumpflow as jf
from jumpflow.data.time_axis import TimeAxis
from jumpflow.plots import refine_times
from jumpflow.prediction.regimen_score import simulate_amounts
from jumpflow.prediction.targets import parse_targets

WEIGHTED = ORAL.replace("2.0, random = true", '2.0, random = true, covariates = { "log(weight / 70)" = 0.5 }').replace(
    "20.0, random = true", '20.0, random = true, covariates = { "log(weight / 70)" = 0.5 }'
)
TROUGH = "min(conc,108,120)=2..5"


@pytest.fixture(scope="module")
def oral_model():
    return jf.Forecaster(model=parse_equations(WEIGHTED), verbose=False).fit(*simulate_oral_study(subject_count=120))


def build_regimen(amount):
    return build_frame("time amount interval count", (0, amount, 12, 10))


def compute_curves(times, doses, ka, cl, v):
    """Return concentrations by subject and time, for `doses` of (time, amount)."""
    return sum(compute_oral_curve(np.asarray(times) - time, amount, ka, cl, v) for time, amount in doses)


def build_history(levels=(), amount=150.0, id="A"):
    """Return tables for doses every 12 hours up to time 108, and `levels` at times 110 and 119.5."""
    readings = pl.DataFrame({"id": id, "time": [110, 119.5], "conc": levels}, strict=False)
    return readings, build_doses(*((time, amount) for time in range(0, 120, 12)), id=id)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=1..", (None, 0, np.inf, 1, np.inf)),
        (" MAX( X , 30min, 1d ) = ..2.5", ("max", 0.5, 24, -np.inf, 2.5)),
        ("auc(a, b (mg),0,1)=-2..-1", ("auc", 0, 1, -2, -1)),
    ],
)
def test_parse_targets(text, expected):
    (target,) = parse_targets(text, ["x", "a, b (mg)"], TimeAxis("numbers", "h"))
    assert (target.statistic, target.start, target.end, target.low, target.high) == expected


@pytest.mark.parametrize(
    "text", ["x", "x=..", "x=3", "x=2..1", "x=a..b", "y=1..2", "min(x,2,1)=1..2", "sum(x,0,1)=1.."]
)
def test_invalid_target_is_rejected(text):
    with pytest.raises(jf.JumpflowError, match="target"):
        parse_targets(text, ["x"], TimeAxis("numbers"))


def test_attainment_matches_closed_form_population(oral_model):
    estimates, times = get_estimates(oral_model), np.linspace(108, 120, 241)
    rng = np.random.default_rng(0)
    draws = [
        rng.lognormal(np.log(estimates[name]), estimates[f"variance({name})"] ** 0.5, (8000, 1))
        for name in ("ka", "cl", "v")
    ]
    curves = compute_curves(times, [(time, 150) for time in range(0, 120, 12)], *draws)
    attained = {
        TROUGH: (curves.min(1) >= 2) & (curves.min(1) <= 5),
        "max(conc,108,120)=..7": curves.max(1) <= 7,
        "mean(conc,108,120)=4..": curves.mean(1) >= 4,
        "auc(conc,108,120)=30..60": np.abs(np.trapezoid(curves, times) - 45) <= 15,
    }
    result = oral_model.attainment(subjects=4000, plans={"usual": build_regimen(150)}, target=list(attained))
    assert result["target"].to_list() == [*attained, "all"] and set(result["status"]) == {"extrapolated"}
    expected = [*(each.mean() for each in attained.values()), np.all([*attained.values()], 0).mean()]
    # Three standard errors of the two simulations.
    np.testing.assert_allclose(result["probability"], expected, atol=0.03)
    # An estimate from 120 subjects is about as uncertain as a proportion of 120.
    assert (result["upper"] - result["lower"]).is_between(0.06, 0.25).all()


def test_virtual_subjects_resample_covariates_and_share_draws_between_plans(oral_model):
    static = build_frame("id weight", (1, 40), (2, 120))
    plans = {"low": build_regimen(100), "high": build_regimen(200)}
    result = oral_model.sample(static=static, subjects=401, plans=plans, horizon=24, step=12)
    assert result.columns == ["id", "plan", "sample", "time", "variable", "value", "status"]
    assert result["id"].unique().to_list() == list(range(1, 402)) and result["time"][:3].to_list() == [0, 12, 24]
    low, high = (rows["value"].to_numpy() for rows in result.filter(time=24).partition_by("plan"))
    np.testing.assert_allclose(high, 2 * low)
    assert len(set(low)) == 401 and abs(np.log(np.median(low[::2]) / np.median(low[1::2]))) > 0.4


@pytest.mark.parametrize("model", ["equations", "state-space", "average"], indirect=True)
def test_trajectories_match_forecast_and_ignore_other_series(model):
    readings, doses = build_readings(y=(4, 4, 3)), build_doses((1.5, 2))
    forecast = model.forecast(readings, doses, horizon=3, level=[0.5, 0.9])
    noisy, smooth = (model.sample(readings, doses, horizon=3, samples=2000, noise=noise) for noise in (True, False))
    rows = noisy.join(forecast, ["time", "variable"])
    for level in (50, 90):
        assert rows["value"].is_between(rows[f"lower_{level}"], rows[f"upper_{level}"]).mean() == pytest.approx(
            level / 100, abs=0.07
        )
    values = smooth.filter(variable="x")["value"].to_numpy().reshape(2000, -1)
    assert np.corrcoef(values.T)[1, 2] > 0.5 and values[:, 0].std() < noisy.filter(variable="x", time=3)["value"].std()
    both = model.sample(
        pl.concat([build_readings("0", y=(4, 4, 3)), readings]), doses, horizon=3, samples=2000, noise=True
    )
    np.testing.assert_allclose(both.filter(id="A")["value"], noisy["value"], atol=1e-3)
    assert (
        abs(stats.pearsonr(*(rows["value"] for rows in both.filter(variable="x", time=3).partition_by("id")))[0]) < 0.1
    )


@pytest.mark.parametrize("exponent", [1, 2])
def test_amounts_are_interpolated_only_if_the_response_is_linear(exponent):
    amounts, simulated = np.arange(9.0), []

    def simulate(selected):
        simulated.extend(selected)
        return (1 + selected**exponent).reshape(1, -1, 1, 1, 1)

    np.testing.assert_allclose(simulate_amounts(simulate, amounts).ravel(), 1 + amounts**exponent)
    assert len(simulated) == (3 if exponent == 1 else 9)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("attainment", {"target": [TROUGH] * 51}, "51 targets"),
        ("sample", {"samples": 10**7, "horizon": 1, "step": 1}, "events of one series"),
        ("plan", {"target": TROUGH, "dose": "drug=0..300", "interval": range(1, 52)}, "51 intervals"),
        ("plan", {"target": TROUGH, "dose": "drug=0..300", "dose_at": np.arange(2001) / 20}, "2,000 doses"),
    ],
)
def test_excessive_work_is_refused(oral_model, method, arguments, message):
    with pytest.raises(jf.JumpflowError, match=message):
        getattr(oral_model, method)(*build_history([5, 3]), **arguments)


def test_commands_write_tables_and_plots(oral_model, cli, tmp_path):
    oral_model.save("m.jumpflow")
    build_regimen(150).write_csv("usual.csv")
    population = "m.jumpflow", "--subjects", 50, "--plan", "usual.csv", "--plan", "none"
    assert cli("attainment", *population, "--target", TROUGH, "--out", "a.csv", "--plot", "a.png")[0] == 0
    assert pl.read_csv("a.csv")["probability"][1] == 0 and (tmp_path / "a.png").stat().st_size
    assert cli("sample", *population, "--horizon", 24, "--step", 6, "--out", "s.csv")[0] == 0
    assert len(pl.read_csv("s.csv")) == 50 * 2 * 5
    assert "--plan" in cli("sample", "m.jumpflow", "--subjects", 5)[2]
    assert "over the limit" in cli("sample", "m.jumpflow", "--subjects", 10**9, "--plan", "none")[2]


def test_plot_times_resolve_the_first_step():
    times = refine_times(build_frame("id time", *(("A", time) for time in (15.0, 30.0, 45.0))))["time"]
    assert 0 < times[0] < 0.5 and times[-1] == 45


def test_planned_doses_attain_the_target_as_often_as_those_of_the_true_model(oral_model):
    rng, past = np.random.default_rng(1), [(time, 150) for time in range(0, 120, 12)]
    subjects, prior = (rng.lognormal(np.log([1.5, 3, 30]), 0.3, (count, 3)).T[..., None] for count in (100, 4000))
    levels = compute_curves([110, 119.5], past, *subjects) * rng.lognormal(0, 0.1, (100, 2))
    tables = map(
        pl.concat, zip(*(build_history(row, id=f"{index:03}") for index, row in enumerate(levels)), strict=True)
    )
    plan = oral_model.plan(*tables, target="min(conc,60.5,72.5)=3..4", dose="drug=0..2000")
    assert plan["time"].unique().to_list() == list(range(120, 192, 12))

    def compute_attained(amounts, parameters):
        future = compute_curves([180, 192], [(time, 1) for time in range(120, 192, 12)], *parameters)
        troughs = (compute_curves([180, 192], past, *parameters) + amounts[..., None] * future).min(-1)
        return (troughs >= 3) & (troughs <= 4)

    # The true model's choice maximises the exact posterior probability.
    residuals = np.log(levels[:, None] / compute_curves([110, 119.5], past, *prior)) / 0.1
    amounts = np.geomspace(20, 2000, 300)
    best = amounts[(np.exp(-(residuals**2).sum(-1) / 2) @ compute_attained(amounts[:, None], prior).T).argmax(1)]
    attained = compute_attained(plan.unique("id", maintain_order=True)["amount"].to_numpy(), subjects).mean()
    assert attained > compute_attained(best, subjects).mean() - 0.05
    assert attained == pytest.approx(plan["probability"].mean(), abs=0.1)


def test_regimen_chooses_interval_tablets_and_loading_dose(oral_model):
    targets = ["min(conc,72,96)=3..", "max(conc,72,96)=..11"]
    fast, slow = (
        oral_model.plan(
            *build_history(levels), target=targets, dose="drug=0..600", interval=[6, 12, 24], tablet=[40, 100]
        )
        for levels in ((4.5, 0.9), (14, 11))
    )
    assert fast["time"].diff()[1] < slow["time"].diff()[1] and fast["amount"].sum() > slow["amount"].sum()
    assert {*(fast["amount"] % 20), *(slow["amount"] % 20)} == {0} and min(
        fast["probability"][0], slow["probability"][0]
    ) > 0.8
    static = build_frame("id weight", ("A", 70))
    new = oral_model.plan(static=static, target="auc(conc,96,102)=45..55", dose="drug=0..900", interval=6, loading=True)
    # At steady state, the AUC of an interval is the dose over a clearance of 3. The half-life is 7.
    assert new["amount"][1] == pytest.approx(150, rel=0.12) and 2 < new["amount"][0] / new["amount"][1] < 3
    infused = oral_model.plan(
        static=static, target="auc(conc,96,102)=45..55", dose="drug=0..900", interval=6, duration=2
    )
    assert infused["amount"][0] == pytest.approx(new["amount"][1], rel=0.05) and set(infused["duration"]) == {2}
    check = oral_model.attainment(static=static, plans={"planned": infused}, target="auc(conc,96,102)=45..55")
    assert check["probability"][0] == pytest.approx(infused["probability"][0], abs=0.06)
