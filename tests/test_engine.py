"""The engine and its exact flows, against closed forms, SciPy and Diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, linalg, stats
from support import (
    NAN,
    OneCompartmentModel,
    build_doses,
    build_events,
    build_readings,
    build_unscaled_timeline,
    simulate_doses,
)

from jumpflow.core import engine, kalman, linear_compartments

RTOL = 2e-5  # The flows are exact, so only single-precision rounding remains.


@pytest.mark.parametrize(
    ("doses", "times", "expected"),
    [
        pytest.param([(0.5, 100)], [3], [8.20850], id="impulse between solver steps"),
        pytest.param([(5, NAN, 1000, 0.001)], [6], [0.368063], id="short infusion between solver steps"),
        pytest.param([(1, 10)], [1, 2], [0, 3.67879], id="query at a dose time precedes the dose"),
        pytest.param(
            [(0, NAN, 1, 2), (0, NAN, 2, 2)], [2, 3], [2.59399, 0.954277], id="simultaneous infusions sum and stop"
        ),
        pytest.param([(0, 1), (4.5, 1), (9, 1)], [10], [0.372012], id="dose at a fractional time is applied once"),
        pytest.param(
            [(0, NAN, 2), (1, NAN, 0)], [1, 2], [1.264241, 0.465088], id="held rate applies until the next rate"
        ),
        pytest.param([(0, 2, NAN, 1)], [1], [1.264241], id="amount with duration"),
        pytest.param([(0, 2, 2)], [2], [0.465088], id="amount with rate"),
        pytest.param(
            [(0, NAN, 1), (0, NAN, 1, 1), (1, -1)],
            [1, 2],
            [1.264241, 0.729329],
            id="impulse, infusion and held rate sum",
        ),
        pytest.param([(1e6, 1, NAN, 1e-11)], [1e6 + 1], [0.367879], id="duration below float64 time resolution"),
    ],
)
def test_doses_match_the_closed_form(doses, times, expected):
    np.testing.assert_allclose(simulate_doses(build_doses(*doses), *times), expected, rtol=RTOL)


def test_dose_at_last_reading_is_applied():
    np.testing.assert_allclose(simulate_doses(build_doses((2, 10)), 3, readings=build_readings()), 3.67879, rtol=RTOL)


@pytest.mark.parametrize("seed", range(8))
def test_random_plans_match_superposition(seed):
    """Times are halves and tenths, so that doses, readings, queries and solver steps often coincide."""
    rng = np.random.default_rng(seed)
    unit, k = (0.5, 0.1)[seed % 2], 0.3
    impulse_times, start, duration, times, reading_times = (rng.integers(1, 40, n) * unit for n in (6, 4, 4, 30, 5))
    amount, rate = rng.normal(size=6), rng.normal(size=4)
    doses = build_doses(*zip(impulse_times, amount, strict=True), *zip(start, [NAN] * 4, rate, duration, strict=True))
    t = times[:, None]
    impulses = (amount * np.exp(-k * (t - impulse_times)) * (t > impulse_times)).sum(1)
    step_responses = [rate / k * -np.expm1(-k * np.maximum(t - edge, 0)) for edge in (start, start + duration)]
    actual = simulate_doses(doses, *times, readings=build_readings(times=reading_times, x=1), k=k)
    np.testing.assert_allclose(actual, impulses + (step_responses[0] - step_responses[1]).sum(1), atol=2e-5)


def test_gradients_through_impulse_match_closed_form():
    events = build_events(build_unscaled_timeline(build_doses((1, 2)), build_readings(times=[2], x=0)))
    k_gradient, amount_gradient = jax.grad(
        lambda k, a: OneCompartmentModel(k)(events._replace(impulse=events.impulse / 2 * a)).mean[-1, 0], (0, 1)
    )(1.0, 2.0)
    np.testing.assert_allclose([amount_gradient, k_gradient], [0.367879, -0.735759], rtol=RTOL)


def test_values_and_gradients_match_diffrax():
    events = build_events(
        build_unscaled_timeline(
            build_doses((0.4, NAN, 3, 1.1), (1, 2)), build_readings(times=[0, 3], x=0)
        ).insert_solver_steps(0.7)
    )

    def solve_with_engine(k, rate, amount):
        return OneCompartmentModel(k)(
            events._replace(rate=events.rate / 3 * rate, impulse=events.impulse / 2 * amount)
        ).mean[-1, 0]

    def solve_with_diffrax(k, rate, amount):
        z, term = 0.0, diffrax.ODETerm(lambda t, z, inflow: inflow - k * z)
        for t0, t1, jump in ((0.4, 1.0, amount), (1.0, 1.5, 0), (1.5, 3.0, 0)):
            z = diffrax.diffeqsolve(term, diffrax.Tsit5(), t0, t1, 0.05, z, args=rate * (t1 < 2)).ys[0] + jump
        return z

    actual, expected = (
        jax.jit(jax.value_and_grad(solve, (0, 1, 2)))(0.8, 3.0, 2.0)
        for solve in (solve_with_engine, solve_with_diffrax)
    )
    np.testing.assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), rtol=RTOL)


def test_chunked_run_matches_single_run():
    events = build_events(
        build_unscaled_timeline(build_doses((0, NAN, 3, 5), (1, 2)), build_readings(times=[2, 3, 6], x=0))
    )
    model = OneCompartmentModel(jnp.float32(0.5))
    state, first, _ = engine.run_events(
        model, engine.initialize_state(model, events), jax.tree.map(lambda x: x[:3], events)
    )
    second = engine.run_events(model, state, jax.tree.map(lambda x: x[3:], events))[1]
    np.testing.assert_array_equal(np.concatenate([first.mean, second.mean]), model(events).mean)


def test_compartments_match_scipy():
    rate_constants, rate = np.array([[0.01, 0.7, 9.0]]), np.array([1.5])
    start = np.array([[[1.0, 2, 3]], [[0.5, 0, -1]]])

    def evaluate_field(t, flat):
        first, second = flat.reshape(2, 3)
        return np.concatenate([rate_constants[0] * (rate - first), rate_constants[0] * (first - second)])

    expected = integrate.solve_ivp(evaluate_field, (0, 1.3), start.ravel(), rtol=1e-10, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(
        linear_compartments.advance_compartments(start, rate_constants, rate, 1.3).ravel(), expected, rtol=RTOL
    )


def test_kalman_filter_matches_gaussian_process():
    """Both give the exact likelihood of irregular readings of a sum of correlated Ornstein-Uhlenbeck processes."""
    rng = np.random.default_rng(0)
    rate_constants, factor, noise = np.array([0.1, 1.0]), rng.normal(size=(2, 2)), 0.2
    stationary = linalg.solve_continuous_lyapunov(-np.diag(rate_constants), -factor @ factor.T)
    times, readings = np.sort(rng.uniform(0, 10, 12)), rng.normal(size=12)
    lags = np.abs(times[:, None] - times)[..., None]
    covariance = np.exp(-lags * rate_constants) @ stationary.sum(1) + noise * np.eye(12)
    state, loading, log_likelihood = kalman.GaussianState(np.zeros((1, 2)), stationary[None]), np.ones((1, 2)), 0.0
    for elapsed, reading in zip(np.diff(times, prepend=0), readings, strict=True):
        state = kalman.predict_state(state, rate_constants[None], stationary[None], elapsed)
        innovation, variance = reading - state.mean.sum(-1), kalman.compute_output_variance(state, loading) + noise
        log_likelihood += stats.norm.logpdf(innovation[0], scale=np.sqrt(variance[0]))
        state = kalman.update_state(state, loading, innovation, 1 / variance)
    np.testing.assert_allclose(log_likelihood, stats.multivariate_normal(cov=covariance).logpdf(readings), rtol=RTOL)
