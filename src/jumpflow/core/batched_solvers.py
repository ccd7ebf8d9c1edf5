"""Solvers for many small systems at once, in float64 and without gradients.

A state has the axes state, any others, unit and draw. The last two are innermost, so that XLA vectorises over them.
The draws of a unit share their steps, which makes finite differences between draws smooth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jumpflow.core.solvers import scale_step_size, take_dormand_prince_step

MAX_EXPLICIT_STEPS = 600
MAX_IMPLICIT_STEPS = 20_000
MAX_NEWTON_ITERATIONS = 40
_TAYLOR_ORDER, _TAYLOR_RADIUS = 7, 1 / 8  # The truncation error is about 1e-11.

# RODAS4 (Hairer and Wanner 1996): for each stage after the first, its weights in the argument and in the right side.
_RODAS_GAMMA = 0.25
_RODAS_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_RODAS_STAGES = (
    ((1.544,), (-5.6688,)),
    ((0.9466785280815826, 0.2557011698983284), (-2.430093356833875, -0.2063599157091915)),
    (
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    (_RODAS_FIFTH, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160)),
    (
        (*_RODAS_FIFTH, 1.0),
        (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
    ),
)

type Field = Callable[[Any, Array], Array]


def _multiply_matrices(left: Array, right: Array) -> Any:
    return sum(left[:, index, None] * right[index] for index in range(len(right)))


def _multiply_vector(matrix: Array, vector: Array) -> Any:
    matrix = jnp.expand_dims(matrix, tuple(range(2, 2 + vector.ndim + 1 - matrix.ndim)))
    return sum(matrix[:, index] * vector[index] for index in range(len(vector)))


def _invert_matrices(matrix: Array) -> Array:
    return jnp.moveaxis(jnp.linalg.inv(jnp.moveaxis(matrix, (0, 1), (-2, -1))), (-2, -1), (0, 1))


def _build_identity(state: Array) -> Array:
    return jnp.eye(len(state)).reshape(len(state), len(state), *[1] * (state.ndim - 1))


def solve_affine(matrix: Array, offset: Array, state: Array, elapsed: Array) -> Array:
    """Solve d state/dt = matrix state + offset exactly, by scaling and squaring.

    Squaring exp(M) - I instead of exp(M) keeps the slow modes of a stiff system accurate. Unlike an
    eigendecomposition, this works for repeated and complex eigenvalues.
    """
    size = len(state)
    norm = jnp.abs(matrix).sum(0).max(0) * elapsed
    squaring_count = jnp.ceil(jnp.log2(jnp.where(norm < 1e15, norm / _TAYLOR_RADIUS, 0).max(initial=1))).astype(int)
    scaled = jnp.concatenate([matrix, offset[:, None]], 1) * jnp.where(
        norm < 1e15, elapsed * 0.5**squaring_count, jnp.nan
    )
    change = jax.lax.fori_loop(
        0,
        _TAYLOR_ORDER - 1,
        lambda done, tail: scaled + _multiply_matrices(scaled[:, :size], tail) * (1 / (_TAYLOR_ORDER - done)),
        scaled,
    )
    change = jax.lax.fori_loop(
        0, squaring_count, lambda _, half: 2 * half + _multiply_matrices(half[:, :size], half), change
    )
    return state + _multiply_vector(change, jnp.concatenate([state, jnp.ones_like(state[:1])]))


def take_rosenbrock_step(field: Field, state: Array, start: Any, step_size: Array) -> tuple[Array, Array]:
    """Return `state` after one fourth-order, L-stable step, and an estimate of its error."""

    def evaluate_autonomous(extended: Array) -> Array:
        return jnp.concatenate([field(extended[-1], extended[:-1]), jnp.ones_like(extended[-1:])])

    extended = jnp.concatenate([state, jnp.broadcast_to(start, state[:1].shape)])
    slope, push_forward = jax.linearize(evaluate_autonomous, extended)
    identity = _build_identity(extended)
    jacobian = jax.vmap(lambda direction: push_forward(jnp.broadcast_to(direction, extended.shape)), out_axes=1)(
        identity
    )
    inverse = _invert_matrices(identity / (_RODAS_GAMMA * step_size) - jnp.nan_to_num(jacobian, posinf=0, neginf=0))
    increments = [_multiply_vector(inverse, slope)]
    for argument_weights, right_weights in _RODAS_STAGES:
        stage = extended + sum(map(jnp.multiply, argument_weights, increments))
        right_side = evaluate_autonomous(stage) + sum(map(jnp.multiply, right_weights, increments)) / step_size
        increments.append(_multiply_vector(inverse, right_side))
    return (stage + increments[-1])[:-1], increments[-1][:-1]


class StepControl(NamedTuple):
    """What an adaptive solver carries between calls, by unit.

    Attributes:
        peak: Each state's largest magnitude so far, which sets its absolute tolerance.
        is_exhausted: Whether the step limit was reached, which indicates stiffness.
    """

    step_size: Array
    peak: Array
    is_exhausted: Array


def solve_controlled(
    field: Field, state: Array, elapsed: Array, control: StepControl, rtol: Array, controls_step: Array, is_stiff: bool
) -> tuple[Array, StepControl]:
    """Solve d state/dt = field(t, state) from t = 0 to `elapsed`. A unit that cannot meet `rtol` becomes NaN.

    Args:
        controls_step: By draw, whether its error counts in the choice of steps.
    """
    take_step, order, max_steps = (
        (take_rosenbrock_step, 4, MAX_IMPLICIT_STEPS) if is_stiff else (take_dormand_prince_step, 5, MAX_EXPLICIT_STEPS)
    )
    inner_axes = tuple(range(1, state.ndim - 2))
    longest = jnp.where(controls_step, elapsed, 0).max(-1, keepdims=True)
    longest = jnp.where(longest > 0, longest, elapsed.max(-1, keepdims=True))

    def reduce_draws(values: Array) -> Array:
        return jnp.where(controls_step, values, 0).max((*inner_axes, -1))[..., None]

    def attempt_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        value, done, fraction, peak, count = carry
        step = jnp.clip(fraction, 1e-300, jnp.maximum(1 - done, 1e-300))
        new, error = take_step(lambda s, y: elapsed * field(s * elapsed, y), value, done, step)
        size = jnp.maximum(jnp.abs(value), jnp.abs(new))
        new_peak = jnp.maximum(peak, reduce_draws(jnp.nan_to_num(size, posinf=0)))
        floor = jnp.expand_dims(1e-5 * new_peak + 1e-9 * new_peak.max(0) + 1e-200, inner_axes)
        ratio = reduce_draws(
            jnp.where(jnp.isnan(value), 0, jnp.nan_to_num(jnp.abs(error) / (rtol * (size + floor)), nan=1e9))
        ).max(0)
        is_accepted = (ratio <= 1) & (done < 1)
        # A step that was cut short by the end of the interval says little about the next one.
        proposal = scale_step_size(step, ratio, order)
        proposal = jnp.where(
            done < 1, jnp.where(is_accepted & (step < fraction), jnp.maximum(proposal, fraction), proposal), fraction
        )
        done = jnp.where(
            is_accepted, jnp.where(step >= 1 - done, 1, done + step), jnp.where(proposal < 1e-13, jnp.nan, done)
        )
        return jnp.where(is_accepted, new, value), done, proposal, jnp.where(is_accepted, new_peak, peak), count + 1

    is_moving = longest > 0
    start = (
        state,
        jnp.where(is_moving, 0.0, 1.0),
        jnp.maximum(control.step_size / jnp.where(is_moving, longest, 1), 1e-9),
        control.peak,
        0,
    )
    value, done, fraction, peak, _ = jax.lax.while_loop(
        lambda carry: (carry[1] < 1).any() & (carry[4] < max_steps), attempt_step, start
    )
    step_size = jnp.where(is_moving, fraction * longest, control.step_size)
    return jnp.where(done >= 1, value, jnp.nan), StepControl(step_size, peak, control.is_exhausted | (done < 1))


def find_fixed_point(
    advance: Callable[[Array], Array], state: Array, is_free: Array, is_needed: Array, rtol: Any
) -> Array:
    """Return the state that `advance` maps to itself, by Newton's method from `state`, or NaN if there is none.

    Args:
        advance: Takes states with an extra second axis.
        is_free: By state, whether it takes part. The others keep their values.
        is_needed: By unit and draw, whether to wait for convergence there.
    """
    identity, is_free = _build_identity(state), is_free[:, None, None]
    probes = jnp.concatenate([jnp.zeros_like(identity[:, :1]), identity], 1)

    def take_newton_step(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        value, _, count = carry
        offset = 1e-5 * (jnp.abs(value) + 1e-3 * jnp.abs(value).max(0) + 1e-100)
        images = advance(value[:, None] + probes * offset[:, None])
        jacobian = (images[:, 1:] - images[:, :1]) / offset * is_free[:, None] * is_free * (count > 0)
        residual = (images[:, 0] - value) * is_free
        change = _multiply_vector(_invert_matrices(identity - jacobian), residual)
        new = jnp.where((value > 0) & (images[:, 0] > 0), jnp.maximum(value + change, value / 10), value + change)
        return (
            new,
            (jnp.abs(change) > rtol * (jnp.abs(new) + 1e-3 * jnp.abs(new).max(0))).any(0) | (count == 0),
            count + 1,
        )

    def is_running(carry: tuple[Array, Array, Any]) -> Array:
        return (carry[1] & is_needed).any() & (carry[2] < MAX_NEWTON_ITERATIONS)

    value, is_moving, _ = jax.lax.while_loop(is_running, take_newton_step, (state, jnp.ones(state.shape[1:], bool), 0))
    return jnp.where(is_moving, jnp.nan, value)
