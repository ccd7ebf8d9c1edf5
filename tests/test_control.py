"""Plans for control, and the tracker in a live loop."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize
from support import NAN, assert_same_forecast, build_doses, build_frame, build_readings

import jumpflow as jf
from jumpflow.prediction.quadratic_program import solve_quadratic_programs

HORIZON, DECAY = 12, np.exp(-1 / 4)
OPTIONS = {"dose": "valve=0..100", "dose_at": range(0, 8, 2), "horizon": HORIZON}


def simulate_plant(valve, ambient):
    """Return a first-order lag's output at times 0, 1, ..., from equilibrium. Each input holds for one step."""
    levels = 0.5 * valve + ambient
    outputs = [levels[0]]
    for level in levels:
        outputs.append(level + DECAY * (outputs[-1] - level))
    return np.array(outputs)


def build_tables(readings, **rates):
    rows = [("A", time, name, float(rate)) for name, values in rates.items() for time, rate in enumerate(values)]
    observations = pl.DataFrame({"id": "A", "time": range(len(readings)), "y": readings})
    return observations, build_frame("id time name rate", *rows)


@pytest.fixture(scope="module")
def plant_model():
    rng = np.random.default_rng(0)
    valve, ambient = rng.uniform(30, 70, 40).repeat(10), rng.uniform(15, 30, 58).repeat(7)[:400]
    readings = simulate_plant(valve, ambient) + rng.normal(0, 0.02, 401)
    model = jf.Forecaster(model="state-space", hidden=2, members=2, horizon=HORIZON, verbose=False)
    return model.fit(*build_tables(readings, valve=valve, ambient=ambient))


@pytest.fixture(scope="module")
def history():
    """The plant is at 45 until time 30, the last reading. The ambient temperature is known to rise by 5 at time 33."""
    return build_tables(np.full(31, 45.0), valve=[50], ambient=np.repeat([20, 25], [33, 10]))


def simulate_future(rates):
    """Return the true outputs over the horizon of `history`, under `rates` at the times of `OPTIONS`."""
    valve = np.append(50, np.repeat(rates, [2, 2, 2, 6]))
    return simulate_plant(valve, np.repeat([20, 25], [4, 9]))[2:]


def test_quadratic_programs_match_slsqp():
    rng, is_soft = np.random.default_rng(0), np.arange(12) < 6
    matrices, gradients = rng.normal(size=(5, 12, 4)), rng.normal(size=(5, 4))
    bounds = np.where(is_soft, rng.normal(size=(5, 12)), rng.uniform(0, 1, (5, 12)))
    bounds[:, 0] = np.inf
    solutions = solve_quadratic_programs(np.eye(4)[None], gradients, matrices, bounds, is_soft)
    for solution, gradient, matrix, bound in zip(solutions, gradients, matrices, bounds, strict=True):
        expected = optimize.minimize(
            lambda x, g, a, b: x @ x / 2 + g @ x + (np.maximum(a @ x - b, 0) ** 2).sum() / 2,
            np.zeros(4),
            args=(gradient, matrix[is_soft], bound[is_soft]),
            constraints=optimize.LinearConstraint(matrix[~is_soft], ub=bound[~is_soft]),
            tol=1e-12,
        )
        np.testing.assert_allclose(solution, expected.x, atol=1e-5)


def test_plan_minimizes_the_documented_objective(plant_model, history):
    plan = plant_model.plan(
        *history,
        setpoints=build_frame("time y", (0, 45), (6, 42)),
        weight={"y": 2},
        move_limit={"valve": 6},
        move_cost={"valve": 0.05},
        input_cost={"valve": 0.002},
        **OPTIONS,
    )

    def compute_cost(rates):
        errors, moves = simulate_future(rates) - np.repeat([45, 42], [5, 7]), np.diff(rates, prepend=50)
        return 2 * errors @ errors + 0.05 * moves @ moves + 0.002 * rates**2 @ [2, 2, 2, 6]

    move_limit = optimize.NonlinearConstraint(lambda rates: np.diff(rates, prepend=50), -6, 6)
    expected = optimize.minimize(compute_cost, np.full(4, 50.0), constraints=move_limit).x
    np.testing.assert_allclose(plan["rate"], expected, atol=0.15)  # The fitted gains are within about 1%.
    assert np.abs(np.diff(plan["rate"], prepend=50)).max() == pytest.approx(6)
    assert plan["risk"].is_null().all()


def test_plan_changes_only_what_the_target_requires(plant_model, history):
    assert plant_model.plan(*history, target="y=40..55", **OPTIONS)["rate"].to_list() == [50] * 4
    plan = plant_model.plan(*history, target="y=..47", **OPTIONS)
    assert 46.5 < simulate_future(plan["rate"].to_numpy()).max() < 47
    assert plan["risk"][0] == pytest.approx(0.025, abs=0.01)


def test_default_move_cost_reduces_travel_at_a_small_error(plant_model, history):
    def measure_plan(**options):
        rates = plant_model.plan(*history, target="y=47..47", **OPTIONS | options)["rate"].to_numpy()
        return np.abs(np.diff(rates)).sum(), np.abs(simulate_future(rates) - 47).max()

    (travel, error), (free_travel, _) = measure_plan(), measure_plan(move_cost={"valve": 0})
    assert travel < 0.9 * free_travel and error < 1


def test_linear_model_plans_beyond_training_doses(plant_model, history):
    plan = plant_model.plan(*history, target="y=70..70", dose="valve=0..100", horizon=HORIZON)
    assert plan.select("rate", "status").rows() == [(100, "extrapolated")]
    assert 60 < plant_model.plan(*history, target="y=70..70", dose="valve=0..")["rate"].item() <= 70


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": None}, "Give `target`"),
        ({"move_limit": {"ambient": 1}}, "no chosen input 'ambient'"),
        ({"weight": {"y": -1}}, "0 or more"),
        ({"move_limit": {"valve": 1}, "dose": "valve=60..70"}, "is at 50"),
        ({"setpoints": build_frame("time y", (0, 1), (0, 2))}, "two setpoints"),
    ],
)
def test_invalid_objective_is_rejected(plant_model, history, arguments, message):
    with pytest.raises(jf.JumpflowError, match=message):
        plant_model.plan(*history, **OPTIONS | {"target": "y=40..50"} | arguments)


def test_cli_plans_for_a_band_that_changes(cli, plant_model, history):
    plant_model.save("m")
    band = build_frame("time variable low high", (0, "y", 40, NAN), (8, "y", 52, 54))
    for name, table in zip("ois", (*history, band), strict=True):
        table.write_csv(f"{name}.csv")
    options = "--setpoints s.csv --dose valve=30..70 --dose-at 0,2,4,6 --move-limit valve=5 --horizon 12"
    status, stdout, _ = cli(*f"plan m --observations o.csv --interventions i.csv {options}".split())
    rates = pl.read_csv(stdout.encode())["rate"].to_numpy()
    assert status == 0 and np.abs(np.diff(rates, prepend=50)).max() <= 5 + 1e-9
    assert 52 < simulate_future(rates)[7:].min() < simulate_future(rates).max() < 54


def test_warm_tracker_plan_equals_plan_from_full_history(plant_model, history, tmp_path):
    options = OPTIONS | {"target": "y=48..48", "move_limit": {"valve": 3}, "move_cost": {"valve": 0.1}}
    tracker = plant_model.track(*(pd.DataFrame(table.to_dict(as_series=False)) for table in history))
    valve, ambient = [50.0] * 30, np.repeat([20, 25], [33, 10])
    for time in range(30, 34):
        valve.append(tracker.plan(**options)["rate"][0])
        tracker.dose(time, "valve", rate=valve[-1])
        readings = simulate_plant(np.array(valve), ambient[: len(valve)])
        tracker.observe(time + 1, {"y": readings[-1]})
    expected = plant_model.plan(*build_tables(readings, valve=valve, ambient=ambient), **options)
    tracker.save(tmp_path / "tracker")
    for each in (tracker, plant_model.load_tracker(tmp_path / "tracker")):
        plan = each.plan(**options)
        assert isinstance(plan, pd.DataFrame)
        np.testing.assert_allclose(plan["rate"], expected["rate"], atol=0.02)


@pytest.mark.xdist_group("imode")
def test_tracker_accepts_revisions_and_late_records(default, tmp_path):
    readings = build_readings(times=range(60), x=3 + np.sin(np.arange(60)))
    tracker = default.track(readings.filter(pl.col("time") != 57), build_doses((61, 9), (62, NAN, 1)), max_delay=4)
    tracker.forecast(4)
    tracker.observe(57, {"x": readings["x"][57]})
    for time, size in ((56, {"amount": 1}), (56, {"amount": 2}), (61, {"amount": 1}), (62, {"rate": 0.2})):
        tracker.dose(time, "drug", **size)
    doses = build_doses((56, 3), (61, 1), (62, NAN, 0.2))
    options = {"horizon": 4, "step": 0.5, "level": [0.5, 0.9]}
    assert_same_forecast(tracker.forecast(**options), default.forecast(readings, doses, **options), 1e-4)
    tracker.schedule(build_doses((1, 2)).drop("id"))
    assert_same_forecast(
        tracker.forecast(4), default.forecast(readings, build_doses((56, 3), (60, 2)), horizon=4), 1e-4
    )
    with pytest.raises(jf.JumpflowError, match="max_delay"):
        tracker.observe(54, {"x": 1})


def test_tracker_file_requires_matching_model(plant_model, tmp_path):
    plant_model.track().save(tmp_path / "tracker")
    plant_model.save(tmp_path / "model")
    assert jf.load(tmp_path / "model").load_tracker(tmp_path / "tracker").series_id == "series"
    with pytest.raises(jf.JumpflowError, match="not a tracker"):
        plant_model.load_tracker(tmp_path / "model")
    with pytest.raises(jf.JumpflowError, match="another model"):
        jf.load(Path(__file__).parent / "fixtures/format-1.jumpflow").load_tracker(tmp_path / "tracker")
