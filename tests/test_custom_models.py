"""Custom models: the ODE solver, parameter roles, precision and clock time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from support import assert_same_forecast, build_doses, build_events, build_readings, build_unscaled_timeline

import jumpflow as jf
from jumpflow.models import Intervention, JumpFlow, Ode, Positive, Recipe, Role, Spec, Variable


def simulate_field(field, time):
    timeline = build_unscaled_timeline(build_doses((0, 1)), build_readings(times=[time], x=0)).insert_solver_steps(2.0)
    spec = Spec([Variable()], [Intervention()])
    model = JumpFlow(spec, np.zeros(1), Ode(field), [lambda z, event, _: z + event.impulse], lambda z, _: z)
    return model(build_events(timeline)).mean[-1, 0]


def test_ode_is_accurate_where_one_runge_kutta_step_is_unstable():
    assert simulate_field(lambda z, drive: -2 * z, 4) == pytest.approx(np.exp(-8), abs=2e-6)  # The solver's atol.


def test_ode_returns_nan_after_finite_time_blow_up():
    assert np.isnan(simulate_field(lambda z, drive: z**2, 4))  # The solution has a pole at t = 1.


class DailyRhythm(eqx.Module):
    fixed: jnp.ndarray  # The name has no effect on training.
    period: jnp.ndarray = eqx.field(metadata={"role": Role.CONSTANT})
    gain: Positive

    def __call__(self, z, drive):
        return self.fixed + self.gain * jnp.sin(2 * jnp.pi * drive.time / self.period)


def test_declared_roles_and_clock_time_reach_a_float64_model(tmp_path):
    specs = []

    def build_model(spec, rng):
        specs.append(spec)
        readout = DailyRhythm(jnp.ones(1), jnp.array([24.0]), Positive(jnp.zeros(1)))
        return JumpFlow(spec, np.zeros(1), lambda z, elapsed, drive: z, [], readout)

    times = 2.4e9 + np.arange(96.0)  # float32 could not resolve the hour at this offset.
    readings = pl.DataFrame({"id": "a", "time": times, "level": 5 + 3 * np.sin(2 * np.pi * times / 24)})
    recipe = Recipe(build_model, dtype="float64", uses_clock=True, rate=0.05)
    fitted = jf.Forecaster(model=recipe, steps=200, horizon=6, verbose=False).fit(readings)
    fitted.save(tmp_path / "m")
    with pytest.raises(jf.ModelFileError, match="recipe"):
        jf.load(tmp_path / "m")
    model = jf.load(tmp_path / "m", recipe)
    result, readout = model.forecast(readings, horizon=24), model.ensemble_.decoder
    np.testing.assert_allclose(result["point"], 5 + 3 * np.sin(2 * np.pi * result["time"].to_numpy() / 24), atol=0.1)
    assert_same_forecast(result, fitted.forecast(readings, horizon=24))
    assert (readout.period.item(), readout.period.dtype) == (24, np.float64)
    assert (specs[0].variables[0].name, specs[0].variables[0].center) == ("level", pytest.approx(5))


def test_ode_gradient_matches_the_closed_form():
    gradient = jax.grad(lambda rate: simulate_field(lambda z, drive: -rate * z, 1.5))(2.0)
    assert gradient == pytest.approx(-1.5 * np.exp(-3), rel=1e-4)
