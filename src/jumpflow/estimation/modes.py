"""Each subject's most probable random effects."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jumpflow.estimation.design import filter_rows
from jumpflow.estimation.residuals import Likelihood, LikelihoodTerms
from jumpflow.estimation.study import Study

SCREENED_DRAW_COUNT, RESTART_COUNT = 64, 3
MIN_SKIPPED_READINGS = 1000  # Skipping fewer does not repay building a second likelihood.
MAX_STEP = 1.5  # In units of `Study.scales`.


class Modes(NamedTuple):
    """By subject: the effects, the likelihood's terms there, and the loss with the prior's quadratic form."""

    effects: np.ndarray
    terms: LikelihoodTerms
    objective: np.ndarray


def find_modes(
    study: Study,
    likelihood: Likelihood,
    means: np.ndarray,
    elements: np.ndarray,
    precision: np.ndarray,
    start: np.ndarray,
    tolerance: float,
    max_iterations: int = 25,
) -> Modes:
    """Minimise each subject's loss by quasi-Newton steps, halved until they improve. Subjects do not affect each other.

    The Hessian is the expected one, with a secant update along the last step.

    Args:
        means: The subjects' vectors without their effects, which add to the `elements`.
        precision: Of the effects' prior: one matrix, or one for each subject.
        tolerance: On the Newton decrement. A subject that fails at `start` and at 0 has an infinite objective.
    """

    def evaluate_effects(effects: np.ndarray, is_active: np.ndarray | None) -> Modes:
        vectors = means.copy()
        vectors[:, elements] += effects
        prediction, jacobian = study.compute_jacobian(vectors, elements, is_active)
        if is_active is not None and (~(rows := is_active[study.readings.subject])).sum() > MIN_SKIPPED_READINGS:
            terms = replace(likelihood, readings=filter_rows(study.readings, rows)).compute_terms(
                prediction[rows], jacobian[rows]
            )
        else:
            terms = likelihood.compute_terms(prediction, jacobian)
        objective = terms.loss + np.vecdot(effects, np.matvec(precision, effects)) / 2
        return Modes(
            effects, terms, np.where(np.isfinite(objective + terms.information.sum((1, 2))), objective, np.inf)
        )

    def compute_gradient(modes: Modes) -> np.ndarray:
        return modes.terms.gradient + np.matvec(precision, modes.effects)

    best = evaluate_effects(start, None)
    if (is_failed := np.isinf(best.objective) & start.any(1)).any():
        best = select_modes(is_failed, evaluate_effects(0 * start, is_failed), best)
    is_active, damping = np.isfinite(best.objective) & bool(len(elements)), np.ones(len(means))
    move, gradient_change = np.zeros((2, *start.shape))
    for _ in range(max_iterations):
        hessian = update_hessian(
            np.where(is_active[:, None, None], best.terms.information, 0) + precision, move, gradient_change
        )
        gradient = np.where(is_active[:, None], compute_gradient(best), 0)
        step = -solve_positive(hessian, gradient)
        is_active &= -damping * np.vecdot(gradient, step) > tolerance
        if not is_active.any():
            break
        step *= (damping / np.maximum(np.abs(step / study.scales[elements]).max(1) / MAX_STEP, 1))[:, None]
        trial = evaluate_effects(best.effects + step, is_active)
        # Finite differences bias the gradient slightly, so its zero is not exactly the objective's minimum.
        is_better = is_active & (trial.objective <= best.objective + 1e-6 * (damping == 1))
        is_finite = (is_active & np.isfinite(trial.objective))[:, None]
        move = step * is_finite
        gradient_change = np.where(is_finite, compute_gradient(trial) - gradient, 0)
        best = select_modes(is_better, trial, best)
        damping = np.where(is_better, np.minimum(2 * damping, 1), damping / 3)
        is_active &= damping > 1e-3
    return best


def restart_modes(
    study: Study,
    likelihood: Likelihood,
    means: np.ndarray,
    elements: np.ndarray,
    precision: np.ndarray,
    best: Modes,
    tolerance: float,
) -> Modes:
    """Search again from 0, and keep each subject's mode of greater mass.

    A lag time gives a mode for each interval between readings. Such models also restart from the best prior draws.
    """
    starts = [np.zeros_like(best.effects)]
    if study.design.structure.modifiers and len(elements):
        normal = np.random.default_rng(0).normal(0, 1.3, (SCREENED_DRAW_COUNT, len(elements)))
        draws = np.broadcast_to(normal @ np.linalg.cholesky(np.linalg.inv(precision)).mT, (len(means), *normal.shape))
        vectors = np.repeat(means[:, None], len(normal), 1)
        vectors[..., elements] += draws
        ranking = np.argsort(likelihood.compute_loss(study.predict_draws(vectors)) + (normal**2).sum(1) / 2)
        starts += [draws[np.arange(len(means)), ranking[:, rank]] for rank in range(RESTART_COUNT)]

    def compute_cost(modes: Modes) -> np.ndarray:
        return (
            modes.objective
            + np.linalg.slogdet(np.nan_to_num(modes.terms.information, posinf=0, neginf=0) + precision)[1] / 2
        )

    for start in starts:
        other = find_modes(study, likelihood, means, elements, precision, start, tolerance)
        best = select_modes(compute_cost(other) < compute_cost(best) - 0.05, other, best)
    return best


def select_modes(condition: np.ndarray, if_true: Modes, if_false: Modes) -> Modes:
    def select_array(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(condition.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    terms = LikelihoodTerms(*map(select_array, if_true.terms, if_false.terms))
    return Modes(
        select_array(if_true.effects, if_false.effects), terms, select_array(if_true.objective, if_false.objective)
    )


def update_hessian(hessian: np.ndarray, move: np.ndarray, gradient_change: np.ndarray) -> np.ndarray:
    """Apply one BFGS update to a batch of matrices, with Powell's damping, which keeps them positive definite."""
    predicted = np.matvec(hessian, move)
    expected = np.vecdot(move, predicted)[..., None]
    actual = np.vecdot(move, gradient_change)[..., None]
    is_usable = expected > 1e-14
    weight = np.where(actual < 0.2 * expected, 0.8 * expected / np.where(is_usable, expected - actual, 1), 1)
    change = weight * gradient_change + (1 - weight) * predicted
    added = change * is_usable / np.sqrt(np.where(is_usable, np.vecdot(move, change)[..., None], 1))
    removed = predicted * is_usable / np.sqrt(np.where(is_usable, expected, 1))
    return hessian + added[..., :, None] * added[..., None, :] - removed[..., :, None] * removed[..., None, :]


def stabilize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Inflate the diagonal of positive semidefinite matrices just enough that rounding cannot make them singular."""
    return matrix + np.eye(matrix.shape[-1]) * (1e-12 * np.abs(matrix) + 1e-200)


def solve_positive(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return np.linalg.solve(stabilize_matrix(matrix), vector[..., None])[..., 0]
