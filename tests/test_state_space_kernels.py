"""The state-space fitter's own filter and derivatives, against the model on the engine and finite differences."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jumpflow.core.devices import use_cpu_float64
from jumpflow.core.events import Event
from jumpflow.estimation.state_space.error_derivatives import compute_normal_equations
from jumpflow.estimation.state_space.parameter_vector import flatten_tuple, unflatten_tuple
from jumpflow.estimation.state_space.prediction_errors import Branching, compute_scores, iterate_filter, run_filter
from jumpflow.estimation.state_space.rows import CHUNK_LENGTH, Rows
from jumpflow.models.state_space.model import NoiseModel, StateSpaceModel
from jumpflow.models.state_space.plant import Plant, PlantScales


@pytest.fixture(scope="module")
def model():
    """A random model of order 4, with 3 units, 2 variables, 2 inputs and a covariate."""
    rng = np.random.default_rng(0)
    plant = Plant(*(rng.normal(0, 0.4, leaf.shape) for leaf in Plant.build(4, 3, 2, 2, 1)))
    noise = NoiseModel(*(rng.normal(-1, 0.3, shape) for shape in (2, (4, 2), (2, 2), (), ())))
    scales = PlantScales(*(rng.uniform(0.5, 1.5, size) for size in (2, 2, 4, 2)))
    return StateSpaceModel(plant, noise._replace(log_time_constant=noise.log_time_constant + 3), scales)


@pytest.fixture(scope="module")
def rows():
    """Irregular rows with missing readings, impulses and resets. A second series starts at row 300."""
    rng, index = np.random.default_rng(1), np.arange(CHUNK_LENGTH)
    rate, impulse, reading = rng.normal(size=(3, len(index), 2))
    seen, is_start = rng.random(reading.shape) < 0.7, index % 300 == 0
    elapsed, covariates = rng.exponential(size=len(index)) * ~is_start, rng.normal(size=(len(index), 1))
    return Rows(is_start, index % 90 == 50, elapsed, rate, covariates, impulse * 0.3, reading * seen, seen, index < 450)


@use_cpu_float64()
def test_filter_matches_model_on_engine(model, rows):
    first = rows.select_rows(slice(300))
    inputs = first.elapsed, first.covariates, first.impulse, rows.rate[1:301], np.ones(300, bool)
    events = Event(*inputs, first.reading, first.seen, reset=first.is_reset)
    # The engine's rate before the first event is 0.
    (outputs,) = iterate_filter(model, rows._replace(rate=rows.rate * ~rows.is_start[:, None]))
    expected = jax.jit(StateSpaceModel.__call__)(model, events)
    np.testing.assert_allclose(first.reading - outputs.error[:300], expected.mean, atol=1e-9)
    np.testing.assert_allclose(outputs.variance[:300], expected.variance, atol=1e-9)


@use_cpu_float64()
def test_branch_continues_its_origin_and_ignores_side_steps(model, rows):
    (outputs,) = iterate_filter(model, rows)
    # Row 300 starts from the state after row 9, row 301 is a side step, and the next rows repeat those from 10.
    index = np.concatenate([np.arange(302), np.arange(10, CHUNK_LENGTH - 292)])
    branch = rows.select_rows(index)
    branch.seen[300], branch.impulse[300] = False, 0
    branching = Branching(outputs._make(map(np.asarray, outputs)), np.full(len(index), 9), index == 301)
    (actual,) = iterate_filter(model, branch, branching)
    np.testing.assert_allclose(actual.error[302:], outputs.error[index[302:]], atol=1e-9)


@use_cpu_float64()
def test_normal_equations_match_finite_differences(model, rows):
    gains, vector = run_filter(model, rows)[0], flatten_tuple(model.plant)
    is_counted = rows.seen & rows.is_training[:, None]

    def compute_counted_scores(offset):
        moved = replace(model, plant=unflatten_tuple(model.plant, vector + offset))
        return compute_scores(moved, rows, gains)[0][is_counted]

    steps = 1e-5 * np.eye(len(vector))
    jacobian = np.array([compute_counted_scores(step) - compute_counted_scores(-step) for step in steps]) / 2e-5
    scores, means = compute_scores(model, rows, gains)
    hessian, gradient = compute_normal_equations(model, 2, rows, gains, scores, means)
    # Derivatives with a network are in float32.
    norms = np.linalg.norm(jacobian, axis=1)
    np.testing.assert_allclose((hessian - jacobian @ jacobian.T) / np.outer(norms, norms), 0, atol=1e-4)
    np.testing.assert_allclose(gradient / norms, jacobian @ scores[is_counted] / norms, atol=1e-3)
