"""Equation files: their errors, and their solutions against closed forms and SciPy."""

import numpy as np
import polars as pl
import pytest
from drug_studies import ORAL, compute_oral_curve, parse_equations, simulate_equations, simulate_oral_study
from scipy.integrate import solve_ivp
from support import build_frame

import jumpflow as jf

TIMES = np.array([0.25, 0.9, 2, 5, 11.5, 12.5, 20, 47])
SATURABLE = ORAL.replace("cl / v * central", "cl * central / (v + central / 3)")


def add_to_depot(text, keys):
    return text.replace('input = "drug"', f'input = "drug", {keys}')


def build_events(*rows):
    return build_frame("TIME AMT RATE II ADDL SS EVID", *rows).with_columns(ID=1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cl / v", "cll / v", r"states.central.derivative: 'cll' is not .* Did you mean 'cl'"),
        ("cl / v", "__import__('os')", "states.central.derivative: '__import__' is not a function"),
        ("cl / v", "cl.real / v", "'cl.real' is not allowed"),
        ("cl / v", "[cl][0] / v", "is not allowed"),
        ("cl / v", "cl / / v", "states.central.derivative: .* is not a valid expression"),
        ("cl / v", "-" * 100 + "cl / v", "nested more than 60 deep"),
        ("cl / v", "cl + " * 500 + "v", "over the limit of 2,000"),
        ("cl / v", "2 / v", "parameters.cl: no expression uses 'cl'"),
        ("initial = 2.0", "initial = -2.0", "parameters.cl: .* must be positive"),
        ("initial = 2.0", "inital = 2.0", "parameters.cl.inital: this is not a known key"),
        ('"lognormal"', '"log"', "outputs.conc.error"),
        (', input = "drug"', "", "No state has input = 'drug'"),
        ('"drug"', '"drug", lag = "central"', "states.depot.lag: this cannot depend on the state 'central'"),
        ("[states]", '[definitions]\na = "b"\nb = "a"\n[states]', "definitions.a: it depends on itself"),
        ("initial = 2.0", 'covariates = { "log(WT)" = 1 }', "parameters.cl.covariates: 'WT' is not"),
    ],
    ids=lambda value: value[:20],
)
def test_mistake_names_key_and_symbol(old, new, message):
    with pytest.raises(jf.JumpflowError, match=message):
        jf.Forecaster(model=parse_equations(ORAL.replace(old, new)), verbose=False).fit(*simulate_oral_study(0, 3))


def test_equations_round_trip_through_toml():
    equations = parse_equations(
        add_to_depot(ORAL, "lag = 0.5").replace("initial = 2.0", """covariates = { "sex == 'f'" = 1 }""")
    )
    assert parse_equations(equations.format_toml()) == equations


def test_lag_and_bioavailability_match_closed_form():
    result = simulate_equations(
        add_to_depot(ORAL, "lag = 0.75, bioavailability = 0.8"), TIMES, events=build_events((0, 100, 0, 12, 1, 0, 1))
    )
    expected = sum(compute_oral_curve(TIMES - 0.75 - start, 80, 1, 2, 20) for start in (0, 12))
    np.testing.assert_allclose(result, expected, rtol=1e-9)


def test_equal_rate_constants_are_solved_exactly():
    result = simulate_equations(
        ORAL.replace("initial = 2.0", "initial = 20.0"), TIMES[:6], events=build_events((0, 100, 0, 0, 0, 0, 1))
    )
    np.testing.assert_allclose(result, 5 * TIMES[:6] * np.exp(-TIMES[:6]), rtol=1e-8)


@pytest.mark.parametrize(
    ("keys", "rate", "equivalent_amount", "equivalent_rate"),
    [
        ("duration = 4", -2, 100, 25),
        ("rate = 25", -1, 100, 25),
        ("duration = 4, bioavailability = 0.5", -2, 50, 12.5),
        ("rate = 25, bioavailability = 0.5", -1, 50, 25),
        ("bioavailability = 0.5", 25, 50, 25),
    ],
)
def test_modelled_infusion_equals_recorded_one(keys, rate, equivalent_amount, equivalent_rate):
    result = simulate_equations(add_to_depot(ORAL, keys), TIMES, events=build_events((0, 100, rate, 0, 0, 0, 1)))
    expected = simulate_equations(ORAL, TIMES, events=build_events((0, equivalent_amount, equivalent_rate, 0, 0, 0, 1)))
    np.testing.assert_allclose(result, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("text", "rate"),
    [(ORAL.replace("initial = 2.0", "initial = 0.14"), 0), (add_to_depot(ORAL, "lag = 15"), 2), (SATURABLE, 0)],
    ids=["half-life of 100", "lagged infusion", "saturable"],
)
def test_steady_state_equals_many_doses(text, rate):
    times = np.append(0, TIMES[:5])
    steady = simulate_equations(text, times, events=build_events((0, 20, rate, 12, 0, 1, 1)))
    repeated = simulate_equations(text, times + 2400, events=build_events((0, 20, rate, 12, 200, 0, 1)))
    np.testing.assert_allclose(steady, repeated, rtol=1e-5)


def test_constant_infusion_starts_at_rate_over_clearance():
    assert simulate_equations(ORAL, [1e-9], events=build_events((0, 0, 6, 0, 0, 1, 1))) == pytest.approx(3, rel=1e-6)


def test_reset_discards_amounts_and_lagged_doses():
    events = build_events((0, 100, 0, 0, 0, 0, 1), (9.5, 100, 0, 0, 0, 0, 1), (10, 50, 0, 0, 0, 0, 4))
    result = simulate_equations(add_to_depot(ORAL, "lag = 0.75, bioavailability = 0.8"), TIMES[4:], events=events)
    np.testing.assert_allclose(result, compute_oral_curve(TIMES[4:] - 10.75, 40, 1, 2, 20), rtol=1e-9)


def test_changing_covariate_acts_from_its_time():
    text = ORAL.replace("initial = 2.0", 'initial = 2.0, covariates = { "log(WT / 70)" = 1 }')
    events = build_events((0, 100, 0, 0, 0, 0, 1), (30, 0, 0, 0, 0, 0, 2)).with_columns(WT=pl.Series([70, 140]))
    before, at_change, after = simulate_equations(text, [20, 30, 40], events=events)
    assert (at_change / before, after / at_change) == pytest.approx(np.exp([-1, -2]), rel=1e-6)


@pytest.mark.parametrize(("ka", "seed"), [(1, 0), (1, 1), (1e5, 2)], ids=["a", "b", "stiff"])
def test_nonlinear_solution_matches_scipy(ka, seed):
    rng = np.random.default_rng(seed)
    starts, amounts, durations = rng.uniform(0, 20, 4), rng.uniform(20, 200, 4), rng.choice([0, 0.5, 6], 4)
    doses = pl.DataFrame({"id": 1, "time": starts, "name": "drug", "amount": amounts, "duration": durations})
    state, expected, edges = np.zeros(2), [], np.unique([0, *starts, *(starts + durations), *TIMES])
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        is_running = (starts <= start) & (start < starts + durations)
        rate, state = (
            (amounts[is_running] / durations[is_running]).sum(),
            state + np.array([amounts[(starts == start) & (durations == 0)].sum(), 0]),
        )

        def compute_derivative(time, y, rate=rate):
            return [rate - ka * y[0], ka * y[0] - 2 * y[1] / (20 + y[1] / 3)]

        state = solve_ivp(compute_derivative, (start, end), state, "LSODA", rtol=1e-11, atol=1e-12).y[:, -1]
        expected += [state[1] / 20] * (end in TIMES)
    result = simulate_equations(SATURABLE.replace("initial = 1.0", f"initial = {ka}"), TIMES, doses)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-9)


def test_equation_file_is_read_once_in_a_fit(tmp_path):
    path = tmp_path / "decay.toml"
    path.write_text('[parameters]\nk = 1\n[states]\nx = { derivative = "-k * x", initial = 1 }\n[outputs]\ny = "x"\n')
    times = np.arange(12.0)
    readings = pl.DataFrame({"id": "A", "time": times, "y": np.exp(-0.3 * times) + 0.001 * (-1) ** times})
    model = jf.Forecaster(model=path).fit(readings, progress=lambda event: path.unlink(missing_ok=True))
    assert model.parameters().filter(name="k")["estimate"].item() == pytest.approx(0.3, rel=0.01)
