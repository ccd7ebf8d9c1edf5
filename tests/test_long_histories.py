"""`imode` on histories that are longer than its training windows."""

from dataclasses import replace
from itertools import repeat

import jax
import numpy as np
import pytest
from support import (
    NAN,
    OneCompartmentModel,
    build_doses,
    build_query,
    build_readings,
    build_unscaled_timeline,
    compute_squared_distance,
    perturb_weights,
)

from jumpflow.core.engine import prepare_model
from jumpflow.models import FORECASTERS, Intervention, Spec, Variable
from jumpflow.training.loop import train_ensemble
from jumpflow.training.schedule import TrainingSchedule
from jumpflow.training.windows import BatchShape, WindowSampler


@pytest.mark.parametrize("seed", range(3))
def test_forecasts_stay_bounded_and_one_step_errors_do_not_grow(default, seed):
    """The training series span about 13 time units. The perturbation can make the feedback of h expansive."""
    model, times = perturb_weights(default, seed, 0.3), np.arange(400.0)
    values = np.column_stack([3 + np.sin(times * np.pi / 5), 3 + np.cos(times * np.pi / 5)])
    readings = build_readings(times=times, x=values[:, 0], y=values[:, 1])
    doses = build_doses((0, NAN, 0.5), *((time + 0.5, 3) for time in range(0, 600, 5)))
    scored = np.r_[100:120, 380:400]
    point = model.forecast(readings, doses, at=build_query(*scored, *range(400, 540, 7)))["point"].to_numpy()
    one_step, open_loop = np.split(point.reshape(-1, 2), [len(scored)])
    early_error, late_error = np.sqrt(((one_step - values[scored]) ** 2).reshape(2, -1).mean(1))
    assert late_error < 1.5 * early_error
    # h and the drifts that offset it are each within the state bound, and the direct response is smaller.
    assert np.abs(model.scaler_.encode_values(open_loop)).max() < 3 * model.fit_.profile.spec.state_bound


def test_member_that_diverges_on_long_histories_gets_its_base_weights():
    """The base stage leaves k at 0, and training moves it to 1. On long histories, member 1 is best at k = -1."""
    batch, messages = np.ones((2, 1), np.float32), []
    fitted, history = train_ensemble(
        OneCompartmentModel(np.zeros((2, 1), np.float32)),
        compute_squared_distance,
        repeat(batch),
        [batch],
        TrainingSchedule(steps=60, validation_interval=5, base_steps=5, learning_rate=0.1),
        messages.append,
        long_validation=np.float32([[1], [-1]]),
    )
    assert history.diverged_members == [1] and "1 of 2 members diverged" in messages[-1].message
    assert fitted.k.ravel().tolist() == [pytest.approx(1, abs=0.1), 0]


def test_warm_start_fills_compartments_from_earlier_doses():
    """Each reading's value equals its time, so that a window's first reading gives the infusion's duration."""
    timeline = build_unscaled_timeline(
        build_doses((0, NAN, 2)), build_readings(times=range(300), x=range(300)).drop("y")
    )
    shape = replace(BatchShape.from_timeline(timeline, 8, rollout=True), has_warm_start=True)
    sampler = WindowSampler(timeline, np.ones_like(timeline.series), 1, shape, 8)
    batch = jax.tree.map(lambda leaf: leaf[0], next(sampler.iterate_batches(np.random.default_rng(0), held_out=False)))
    spec = Spec([Variable()], [Intervention()], horizon=64)
    model = prepare_model(FORECASTERS["imode"].build(spec, np.random.default_rng(0)))
    latent = jax.vmap(model.apply_warm_start, (None, 0))(model.initialize_latent(np.zeros(0)), batch.warm_start)
    start_times = batch.events.reading[:, 0]
    expected = 2 * (1 - np.exp(-model.base.response.rate_constant * start_times))
    # A constant rate is solved exactly, so only float32 rounding remains.
    np.testing.assert_allclose(latent.amounts[:, 0, 0], expected, atol=1e-5)
    assert (np.any(latent.h, 1) == (start_times[:, 0] > 0)).all() and 0 < np.count_nonzero(start_times) < shape.size
