"""State-space models against SciPy and a known plant, and the choice among families."""

from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest
from drug_studies import get_estimates
from scipy import linalg, signal, stats
from support import build_query, replace_predictor

import jumpflow as jf
from jumpflow.core.devices import use_precision
from jumpflow.estimation.state_space.order_selection import resize_model
from jumpflow.estimators.candidate_averaging import _describe_ratio, combine_candidates
from jumpflow.estimators.fit_result import Candidate
from jumpflow.models.state_space.plant import compute_transition
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.holdout import HeldOutForecasts
from jumpflow.prediction.state_space_predictor import _simulate_step
from jumpflow.prediction.step_shape import describe_step_shape
from jumpflow.simulators.doc_examples import simulate_exchanger
from jumpflow.simulators.titration import TitrationSimulator


def simulate_plant(seed, length):
    """Return irregular readings of 2 exp(-2 s) / (25 s² + 3 s + 1), with a noise deviation of 0.2, and its input."""
    rng, times = np.random.default_rng(seed), np.arange(length)
    valve = rng.uniform(-5, 5, length)[(rng.random(length) < 0.08).cumsum()]
    numerator, denominator, _ = signal.cont2discrete(([2], [25, 3, 1]), 1)
    level = 100 + signal.lfilter([0, 0, *numerator[0]], denominator, valve) + rng.normal(0, 0.2, length)
    readings = pl.DataFrame({"id": "A", "time": times, "level": level}).filter(rng.random(length) < 0.8)
    return readings, pl.DataFrame({"id": "A", "time": times, "name": "valve", "rate": 50 + valve})


def simulate_runs(seed, gains, ambients, first_time=0):
    """Return runs of a first-order heater with a time constant of 20 and a slow drift, and their power."""
    rng, times, decay, tables = np.random.default_rng(seed), np.arange(240), np.exp(-1 / 20), []
    for run, (gain, ambient) in enumerate(zip(gains, ambients, strict=True)):
        power = rng.uniform(0, 100, len(times))[(rng.random(len(times)) < 1 / 40).cumsum()] * (times >= 10)
        noise = signal.lfilter([0.07], [1, -0.97], rng.normal(size=len(times))) + rng.normal(0, 0.2, len(times))
        temperature = ambient + gain * signal.lfilter([0, 1 - decay], [1, -decay], power) + noise
        tables.append(pl.DataFrame({"id": run, "time": times, "temperature": temperature, "rate": power})[first_time:])
    table = pl.concat(tables)
    return table.drop("rate"), table.drop("temperature").with_columns(name=pl.lit("power"))


@pytest.fixture(scope="module")
def plant_model():
    return jf.Forecaster(horizon=40, steps=3, hidden=4, verbose=False).fit(*simulate_plant(0, 1000))


@pytest.mark.parametrize("damping", [0.01, 0.7, 1, 1 + 1e-9, 1.5, 300])
def test_transition_matches_matrix_exponential(damping):
    for elapsed in (0, 1e-5, 0.7, 40):
        with use_precision("float64"):
            first, cross, second = compute_transition(np.log(0.3), np.log(damping), np.float64(elapsed))
        expected = linalg.expm(0.3 * elapsed * np.array([[0, 1], [-1, -2 * damping]]))
        np.testing.assert_allclose([[first, cross], [-cross, second]], expected, atol=1e-9)


def test_default_identifies_plant(plant_model):
    assert "State-space model of order 4, with no network" in plant_model.summary()
    estimates = get_estimates(plant_model)
    actual = [estimates[f"{name}(valve -> level)"] for name in ("gain", "time_constant", "damping", "dead_time")]
    assert actual == pytest.approx([2, 5, 0.3, 2], rel=0.08)


@pytest.mark.parametrize(
    ("denominator", "expected"),
    [
        ([12, 1], {"time_constant": 24}),
        ([36, 15, 1], {"time_constant": 24, "second_time_constant": 6}),
        ([25, 3, 1], {"time_constant": 10, "damping": 0.3}),
    ],
)
@pytest.mark.parametrize("dead_time", [0, 3])
def test_step_shape_lists_only_the_parameters_of_its_form(denominator, expected, dead_time):
    response = np.pad(signal.step(([1], denominator), T=np.arange(300))[1], (dead_time, 0))[1:]
    shape = describe_step_shape([(np.arange(1.0, len(response) + 1), response)], median_interval=2)
    actual = {name: values.item() for name, values in shape.items()}
    assert actual == pytest.approx(expected | {"dead_time": 2 * dead_time}, rel=0.01)


def test_attainment_interval_includes_calibration_error(plant_model):
    """With identical members, the interval is that of a proportion from the log's 1,000 / 40 independent horizons."""
    ensemble = jax.tree.map(lambda leaf: np.repeat(leaf[:1], len(leaf), 0), plant_model.ensemble_)
    model, tables = replace_predictor(plant_model, ensemble=ensemble), simulate_plant(1, 50)
    median = model.forecast(*tables, horizon=5, step=5)["point"].item()
    row = model.attainment(*tables, target=f"mean(level,4.99,5)=..{median}").row(0, named=True)
    # The Wilson interval differs from the arcsine one by about 4% at this count.
    expected = stats.binomtest(round(25 * row["probability"]), 25).proportion_ci(0.9, "wilson")
    assert row["upper"] - row["lower"] == pytest.approx(expected.high - expected.low, rel=0.08)


def test_errors_stay_near_noise_over_ten_times_training_length(plant_model):
    readings, inputs = simulate_plant(1, 10_000)
    for history, later in ((readings, readings.tail(300)), (readings.head(50), readings.tail(2000))):
        forecast = plant_model.forecast(history, inputs, at=later.select("id", "time"))
        assert (forecast["point"] - later["level"]).std() < 0.3
        assert 0.8 < later["level"].is_between(forecast["lower"], forecast["upper"]).mean() < 0.99


@pytest.mark.parametrize("width", [0, 2])
def test_step_response_starts_at_the_median_interval(plant_model, width):
    member, spec = jax.tree.map(lambda leaf: np.array(leaf[0]), plant_model.ensemble_), plant_model.fit_.profile.spec
    times, response = _simulate_step(resize_model(member, spec, 1, 1, width), 0, 0)
    assert np.diff(times) == pytest.approx(1) and np.isfinite(response).all()


@pytest.mark.parametrize("seed", range(3))
def test_forecast_is_bounded_for_any_parameters(plant_model, seed):
    rng, ensemble = np.random.default_rng(seed), plant_model.ensemble_
    plant = jax.tree.map(lambda leaf: leaf + rng.normal(0, 0.5, leaf.shape), ensemble.plant)
    model, (readings, inputs) = (
        replace_predictor(plant_model, ensemble=replace(ensemble, plant=plant)),
        simulate_plant(1, 10_000),
    )
    change = (model.forecast(readings.head(50), inputs, at=build_query(*range(100, 10_000, 10)))["point"] - 100).abs()
    assert change.tail(500).max() < 3 * change.head(490).max()


@pytest.mark.parametrize(
    ("neural_sd", "correlation", "expected"), [(1.0, 1, 0), (3.0, 0, 0), (1.0, 0, 0.5), (0.1, 0, 1)]
)
def test_neural_model_gets_weight_only_where_it_validates(plant_model, neural_sd, correlation, expected):
    errors, neural = np.random.default_rng(0).normal(size=(2, 400)), object()
    keys = {
        "series": np.arange(400) // 10,
        "origin": 0.0,
        "time": np.arange(400.0),
        "variable": 0,
        "truth": 0.0,
        "last_value": 1.0,
    }
    candidates = [
        Candidate(predictor, plant_model.fit_, HeldOutForecasts(pl.DataFrame(keys | {"mean": sd * error, "sd": sd})))
        for predictor, sd, error in (
            (plant_model.predictor_, 1.0, errors[0]),
            (neural, neural_sd, errors[1 - correlation]),
        )
    ]
    chosen = combine_candidates(*candidates)[0].predictor
    assert (chosen.weight if isinstance(chosen, AveragedPredictor) else chosen is neural) == expected


@pytest.mark.parametrize(("ratio", "expected"), [(1.0004, "within 0.1%"), (1.004, "0.4% above"), (0.75, "25.0% below")])
def test_score_ratio_is_described_as_a_percentage(ratio, expected):
    assert _describe_ratio(ratio).startswith(expected)


@pytest.mark.parametrize(
    ("gains", "ambients", "first_time"), [([0.35, 0.45], [19, 25], 0), ([0.35, 0.4, 0.45], [25, 19, 22], 40)]
)
def test_differences_between_few_runs_become_subject_effects(gains, ambients, first_time):
    tables = simulate_runs(0, gains, ambients, first_time)
    model = jf.Forecaster(model="state-space", horizon=100, hidden=2, members=2, steps=10, verbose=False).fit(*tables)
    estimates = get_estimates(model)
    assert estimates["network_units"] == 0
    assert estimates["gain(power -> temperature)"] == pytest.approx(np.mean(gains), rel=0.1)
    # Student's prediction interval for a new one of three runs. The plant's own error blurs each run's gain.
    expected = stats.t.ppf(0.95, 2) * np.sqrt(2) * np.std(gains) / np.mean(gains)
    actual = stats.norm.ppf(0.95) * np.sqrt(estimates["variance(relative gain of temperature)"])
    assert actual == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("feedthrough", [0, 0.1])
def test_response_between_readings_has_only_real_feedthrough(feedthrough):
    observations, interventions = simulate_exchanger().train.values()
    feed = interventions.filter(name="feed").select("time", "rate")
    previous_feed = observations.join_asof(feed, on="time", allow_exact_matches=False)["rate"].fill_null(
        feed["rate"][0]
    )
    tables = observations.with_columns(pl.col("temperature") + feedthrough * previous_feed), interventions
    model = jf.Forecaster(model="state-space", horizon=40, verbose=False).fit(*tables)
    plans = {str(rate): pl.DataFrame({"time": [0], "name": "feed", "rate": rate}) for rate in (30, 55)}
    low, high = model.whatif(*tables, plans=plans, horizon=1, step=0.1)["point"].reshape((2, -1)).to_numpy()
    expected = 25 * (feedthrough - 0.3 * (1 - np.exp(-np.arange(1, 11) / 120)))
    # The final effect is 7.5, and the noise 0.2. A real feedthrough is identified only at the next reading.
    compared = slice(-1 if feedthrough else 0, None)
    np.testing.assert_allclose((high - low)[compared], expected[compared], atol=0.3)


def test_loss_to_baseline_is_stated(plant_model):
    result = replace(plant_model.fit_, held_out={"level": {"model": 2.0, "last value": 3.0, "mean": 1.0}})
    assert "worse than the mean" in result.format_held_out_errors()[0]


def test_effect_is_recovered_under_strong_feedback():
    tables = TitrationSimulator(response=0.3, jitter=0.3).simulate_dataset(series=80).train
    model = jf.Forecaster(model="state-space", hidden=2, steps=1, members=2, verbose=False).fit(*tables.values())
    # The simulator's median gain is 2. A fit that stops before its noise model converges gives under 1.7.
    assert model.parameters().filter(pl.col("name").str.starts_with("gain"))["estimate"][0] == pytest.approx(
        2, rel=0.15
    )
