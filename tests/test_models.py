"""The models as plain modules."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats
from support import (
    NAN,
    build_doses,
    build_events,
    build_readings,
    build_unscaled_timeline,
)

from jumpflow.core import engine
from jumpflow.core.cpu import matmul
from jumpflow.core.cpu.batching import vmap_last_axis
from jumpflow.core.parameters import apply_transforms
from jumpflow.models import FORECASTERS, Intervention, JumpFlow, Ode, Spec, Variable
from jumpflow.models.composition import Rk4Flow
from jumpflow.models.neural.dose_response import DoseResponse
from jumpflow.models.spec import EffectConstraint

SPEC = Spec([Variable()], [Intervention()])


EVENTS = build_events(
    build_unscaled_timeline(
        build_doses((0.5, 1), (1.2, NAN, 0.5, 1)), build_readings(times=(0, 1, 2, 3), x=(0.1, 0.5, -0.3, 1))
    )
)


@pytest.mark.parametrize("name", FORECASTERS)
@jax.default_matmul_precision("highest")
def test_batched_values_and_gradients_match_single_series(name):
    rng = np.random.default_rng(0)
    model = jax.tree.map(
        lambda leaf: leaf + rng.normal(0, 0.03, leaf.shape).astype("f4"), FORECASTERS[name].build(SPEC, rng)
    )
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), EVENTS)

    def compute_mean_prediction(model, events):
        return model(events).mean.mean()

    unbatched, batched = jax.jit(
        lambda model: [jax.value_and_grad(compute_mean_prediction)(model, events) for events in (EVENTS, batch)]
    )(model)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(unbatched[1]))
    for unbatched_leaf, batched_leaf in zip(*map(jax.tree.leaves, (unbatched, batched)), strict=True):
        np.testing.assert_allclose(unbatched_leaf, batched_leaf, atol=1e-5, rtol=1e-4, equal_nan=False)


def test_vmap_last_axis_matches_vmap_on_operations_without_batching_rule():
    def apply_mixed_operations(matrix, x):
        grid = jnp.outer(x, x).T.reshape(-1)
        return (
            jnp.sort(grid)[jnp.argmax(x)],
            jax.nn.softmax(matrix @ x),
            jnp.linalg.norm(jnp.cumsum(x) @ matrix),
            matrix,
        )

    matrix, x = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("f4")
    actual, expected = (
        vmap_last_axis(apply_mixed_operations, (matrix, x), (False, True)),
        jax.vmap(apply_mixed_operations, (None, -1), -1)(matrix, x),
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-5)


@pytest.mark.parametrize("name", ["imode-switch", "imode-decay", "imode-general"])
def test_imode_variants_keep_h_continuous_and_jumps_separate(name):
    model = FORECASTERS[name].build(SPEC, np.random.default_rng(0))
    empty_event = jax.tree.map(lambda leaf: 0 * leaf[0], EVENTS)._replace(dosed=False, seen=np.array([False]))
    state = engine.run_events(model, engine.initialize_state(model, EVENTS), EVENTS)[0]
    model = engine.prepare_model(model)
    reading_event = empty_event._replace(seen=np.array([True]), reading=np.ones(1))
    dose_event = empty_event._replace(dosed=True, impulse=np.ones(1))
    after_reading, after_dose = (
        engine.process_event(model, state, event)[0].latent.inner for event in (reading_event, dose_event)
    )
    before = state.latent.inner
    assert np.array_equal(after_reading.h, before.h) and np.array_equal(after_dose.h, before.h)
    assert np.array_equal(after_dose.z_x, before.z_x)
    assert not np.allclose(after_reading.z_x, before.z_x) and not np.allclose(after_dose.z_a, before.z_a)


def test_nonlinear_flow_matches_scipy():
    def compute_saturating_field(z, drive):
        return drive.rate - z / (1 + z)

    model = JumpFlow(
        SPEC, np.zeros(1), Ode(compute_saturating_field), [lambda z, event, _: z + event.impulse], lambda z, _: z
    )
    actual = model(
        build_events(
            build_unscaled_timeline(
                build_doses((0, 2), (0, NAN, 1, 1.5)), build_readings(times=[4], x=0)
            ).insert_solver_steps(0.25)
        )
    ).mean[-1]
    expected = [2.0]
    for span, rate in (((0, 1.5), 1), ((1.5, 4), 0)):
        expected = integrate.solve_ivp(lambda t, z, r=rate: r - z / (1 + z), span, expected, rtol=1e-10).y[:, -1]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_crn_reverses_adversary_gradient():
    def compute_gradient(balancing):
        model = FORECASTERS["crn"].build(SPEC, np.random.default_rng(0), balancing=balancing)
        differentiate_loss = jax.grad(
            lambda model: model.compute_auxiliary_loss(
                engine.run_events(model, engine.initialize_state(model, EVENTS), EVENTS)[0].latent
            )
        )
        return jax.jit(differentiate_loss)(model).jumps[0]

    with_reversal, without_reversal = compute_gradient(1.0), compute_gradient(-1.0)
    np.testing.assert_allclose(
        with_reversal.adversary.layers[0].weight, without_reversal.adversary.layers[0].weight, atol=1e-6
    )
    np.testing.assert_allclose(
        with_reversal.representation_layer.weight, -without_reversal.representation_layer.weight, atol=1e-6
    )
    assert np.any(without_reversal.representation_layer.weight)


@pytest.mark.parametrize("effects", [[], [EffectConstraint(0, 0, -1, 4.0)]], ids=["free", "declared"])
@pytest.mark.parametrize("gain", [-3.0, -0.5, 0.0, 2.0])
def test_gain_loading_matches_response_gradient(effects, gain):
    """A loading that stayed large where the gain saturates would make the filter diverge."""
    spec = Spec([Variable()], [Intervention()], effects=effects)
    response = DoseResponse.build(spec, np.random.default_rng(0))
    response = eqx.tree_at(lambda module: module.coefficients, response, response.coefficients + 1)
    response = apply_transforms(response).precompute_parameters()
    amounts, gains = np.ones_like(response.initialize_amounts()), np.full((1, 1), gain, np.float32)
    slope = jax.grad(lambda gains: response(amounts, gains).value[0])(gains)
    np.testing.assert_allclose(response(amounts, gains).loading, slope, rtol=0.11, atol=1e-5)


@pytest.mark.parametrize(("compartment", "rate"), [(1, 5.0), (1, 1.0), (0, 0.3)], ids=["spike", "lag", "jump"])
def test_declared_effect_is_penalized_only_for_a_peak_between_readings(compartment, rate):
    spec = Spec([Variable()], [Intervention()], effects=[EffectConstraint(0, 0, -1, 1.0, size=1.0)])
    response = apply_transforms(DoseResponse.build(spec, np.random.default_rng(0)))
    coefficients = np.full_like(response.coefficients, -20)
    coefficients[0, compartment] = 0
    response = replace(response, coefficients=coefficients, rate_constant=np.full_like(response.rate_constant, rate))
    shape = stats.gamma(compartment + 1, scale=1 / rate).pdf
    excess = max(shape(min(compartment / rate, 1)) / shape(1) - 1.5, 0)
    penalty = response.compute_prior_penalty(1) - 0.5 * (coefficients**2).sum()
    # The peak is located on a grid with a ratio of 1.4 between leads.
    assert 0.1 * np.sqrt(2 * penalty) == pytest.approx(excess, rel=0.03, abs=0.01)


def test_specialized_matrix_products_match_matmul():
    matrix, vectors = (np.float32(np.random.default_rng(0).normal(size=shape)) for shape in ((3, 5), (3, 8)))

    def compute_loss(matrix, vectors, form):
        forms = matmul.build_products([matrix], 8)[id(matrix)]
        product = getattr(forms, form)(vectors) if form else matrix.T @ vectors
        return jnp.sin(product).sum()

    expected, *results = (
        jax.tree.leaves(jax.value_and_grad(compute_loss, (0, 1))(matrix, vectors, form))
        for form in (None, "library", "unrolled")
    )
    for actual in results:
        for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-5)


def test_fused_rk4_step_matches_unfused_step():
    model, rng = FORECASTERS["imode-general"].build(SPEC, np.random.default_rng(0)), np.random.default_rng(1)
    states = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), model.initial_latent)
    fused, unfused = (
        jax.jit(lambda flow: flow(states, 1.7, None))(flow) for flow in (model.motion, Rk4Flow(model.motion.field))
    )
    np.testing.assert_allclose(np.concatenate(fused), np.concatenate(unfused), atol=1e-5)
