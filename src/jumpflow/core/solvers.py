"""Solvers for nonlinear flows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

MAX_DIFFERENTIABLE_STEPS = 256

# The Dormand-Prince 5(4) pair: each stage's time and weights, then the weights of the error estimate.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def take_rk4_step[Tree](field: Callable[[Any, Tree], Tree], state: Tree, start: Any, step_size: Any) -> Tree:
    """Return `state` after one classical Runge-Kutta step of d state/dt = field(t, state)."""

    def add_scaled(slope: Tree, scale: Any) -> Tree:
        return jax.tree.map(lambda value, derivative: value + scale * derivative, state, slope)

    first = field(start, state)
    second = field(start + step_size / 2, add_scaled(first, step_size / 2))
    third = field(start + step_size / 2, add_scaled(second, step_size / 2))
    fourth = field(start + step_size, add_scaled(third, step_size))
    return add_scaled(jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, first, second, third, fourth), step_size / 6)


def take_dormand_prince_step(
    field: Callable[[Any, Array], Array], state: Array, start: Any, step_size: Any
) -> tuple[Array, Array]:
    """Return `state` after one fifth-order step, and an estimate of its error."""
    slopes = [field(start, state)]

    def combine_slopes(weights: tuple[float, ...]) -> Any:
        return step_size * sum(weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)

    for fraction, weights in _STAGES:
        stage = state + combine_slopes(weights)
        slopes.append(field(start + fraction * step_size, stage))
    return stage, combine_slopes(_ERROR_WEIGHTS)


def scale_step_size(step_size: Array, error_ratio: Array, order: int) -> Array:
    """Return the next step size, given the last step's error as a multiple of the tolerance."""
    return step_size * jnp.clip(0.9 * jnp.nan_to_num(error_ratio, nan=jnp.inf) ** (-1 / order), 0.2, 10)


def solve_adaptive[Tree](field: Callable[[Any, Tree], Tree], state: Tree, rtol: float, atol: float) -> Tree:
    """Solve d state/dt = field(t, state) over the unit interval, or return NaN if that needs too many steps.

    Gradients are those of the accepted steps. They recompute each step's start, so they store no states.
    """
    vector, unflatten = ravel_pytree(state)
    traced = jax.make_jaxpr(lambda t, value: ravel_pytree(field(t, unflatten(value)))[0])(
        jnp.zeros((), vector.dtype), vector
    )

    def evaluate_field(constants: list[Any], t: Any, value: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, jnp.asarray(t, value.dtype), value)[0]

    return unflatten(_solve_unit_interval(evaluate_field, rtol, atol, list(traced.consts), vector))


class _SolverState(NamedTuple):
    value: Array
    step_size: Array
    attempt_count: Array
    step_count: Array
    knots: Array  # The times that bound the accepted steps.


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _solve_unit_interval(field: Any, rtol: float, atol: float, constants: list[Any], initial: Array) -> Array:
    return _solve_forward(field, rtol, atol, constants, initial)[0]


def _solve_forward(field: Any, rtol: float, atol: float, constants: list[Any], initial: Array) -> tuple[Array, Any]:
    def is_running(solver: _SolverState) -> Array:
        is_unfinished = solver.knots[solver.step_count] < 1
        return is_unfinished & (solver.attempt_count < MAX_DIFFERENTIABLE_STEPS) & jnp.isfinite(solver.value).all()

    def attempt_step(solver: _SolverState) -> _SolverState:
        start = solver.knots[solver.step_count]
        end = jnp.minimum(start + solver.step_size, 1)
        value, error = take_dormand_prince_step(partial(field, constants), solver.value, start, end - start)
        ratio = (jnp.abs(error) / (atol + rtol * jnp.maximum(jnp.abs(value), jnp.abs(solver.value)))).max(initial=0)
        return _SolverState(
            jnp.where(ratio <= 1, value, solver.value),
            scale_step_size(end - start, ratio, 5),
            solver.attempt_count + 1,
            solver.step_count + (ratio <= 1),
            solver.knots.at[solver.step_count + 1].set(end),
        )

    zero, knots = jnp.zeros((), int), jnp.zeros(MAX_DIFFERENTIABLE_STEPS + 1, initial.dtype)
    solver = jax.lax.while_loop(is_running, attempt_step, _SolverState(initial, 1 + knots[0], zero, zero, knots))
    is_solved = solver.knots[solver.step_count] >= 1
    return jnp.where(is_solved, solver.value, jnp.nan), (
        constants,
        initial,
        solver.knots,
        solver.step_count * is_solved,
    )


def _solve_backward(field: Any, rtol: float, atol: float, residuals: Any, cotangent: Array) -> tuple[list[Any], Array]:
    constants, initial, knots, step_count = residuals
    differentiable, other = eqx.partition(constants, eqx.is_inexact_array)

    def take_step(index: Any, value: Array, differentiable: list[Any]) -> Array:
        bound_field = partial(field, eqx.combine(differentiable, other))
        return take_dormand_prince_step(bound_field, value, knots[index], knots[index + 1] - knots[index])[0]

    def reverse_step(done: Any, cotangents: Any) -> Any:
        index = step_count - 1 - done
        total, cotangent = cotangents
        start = jax.lax.fori_loop(0, index, partial(take_step, differentiable=differentiable), initial)
        cotangent, increment = jax.vjp(partial(take_step, index), start, differentiable)[1](cotangent)
        return jax.tree.map(jnp.add, total, increment), cotangent

    return jax.lax.fori_loop(0, step_count, reverse_step, (jax.tree.map(jnp.zeros_like, differentiable), cotangent))


_solve_unit_interval.defvjp(_solve_forward, _solve_backward)
