"""Maximising a marginal likelihood: Fisher scoring with secant corrections."""

from collections import deque
from typing import NamedTuple

import numpy as np

from jumpflow.estimation.marginal_likelihood import Derivatives, Evaluation, MarginalLikelihood
from jumpflow.estimation.modes import solve_positive, update_hessian

MAX_STEP = 1.0
SECANT_COUNT = 8
MIN_LOG_SD = -7.0
COARSE_TOLERANCE = 0.3  # On -2 log likelihood. It is enough to compare models.
CONVERGED = "converged"
STALLED = "stalled"
OUT_OF_ITERATIONS = "iteration limit reached"


class Optimum(NamedTuple):
    """`remaining` is the decrease in -2 log likelihood that the last quadratic model still predicted."""

    evaluation: Evaluation
    derivatives: Derivatives
    status: str
    remaining: float
    iteration_count: int


def compute_mode_tolerance(tolerance: float) -> float:
    """Return the error allowed in all subjects' modes together. More would make the objective noisy at `tolerance`."""
    return tolerance * min(tolerance, COARSE_TOLERANCE)


def minimize_objective(
    problem: MarginalLikelihood, start: Evaluation, tolerance: float, max_iterations: int
) -> Optimum:
    """Iterate from the finite `start` until the predicted decrease in -2 log likelihood is below `tolerance`.

    It stalls where no step improves although the gradient is not small. FOCE is discontinuous where a subject's mode
    jumps or crosses a kink, as it can with a lag time.
    """
    layout, current = problem.layout, start
    mode_tolerance = max(compute_mode_tolerance(tolerance) / len(start.means), 1e-9)
    is_log_sd = np.isin(np.arange(len(start.theta)), layout.find_entries("sd", "occasion_sd"))
    derivatives = problem.differentiate_objective(current)
    secants = deque[tuple[np.ndarray, np.ndarray]](maxlen=SECANT_COUNT)
    recent = deque[float](maxlen=5)
    for iteration in range(max_iterations + 1):
        is_free = layout.is_free & ~(is_log_sd & (current.theta <= MIN_LOG_SD) & (derivatives.gradient > 0))
        hessian = derivatives.information
        for secant in secants:
            hessian = update_hessian(hessian, *secant)
        step = _solve_trust_region(problem, hessian, derivatives.gradient, is_free)
        remaining = float(-derivatives.gradient @ step)
        recent.append(current.objective)
        if remaining < tolerance or iteration == max_iterations:
            return Optimum(
                current, derivatives, CONVERGED if remaining < tolerance else OUT_OF_ITERATIONS, remaining, iteration
            )
        trial = None if len(recent) == recent.maxlen and recent[0] - recent[-1] < tolerance / 2 else current
        for fraction in 0.3 ** np.arange(5 * bool(trial)):
            theta = current.theta + fraction * step
            trial = problem.evaluate_theta(
                np.where(is_log_sd, np.maximum(theta, MIN_LOG_SD), theta), current, mode_tolerance
            )
            if trial.objective < current.objective:
                break
        else:
            if trial is None or not secants:
                return Optimum(current, derivatives, STALLED, remaining, iteration)
            secants.clear()
            continue
        assert trial
        previous, derivatives = derivatives, problem.differentiate_objective(trial)
        move, current = trial.theta - current.theta, trial
        if move @ previous.information @ move > 100:  # The curvature along a long step is already out of date.
            secants.clear()
        else:
            secants.append((move, (derivatives.gradient - previous.gradient) * layout.is_free))
    raise AssertionError


def _solve_trust_region(
    problem: MarginalLikelihood, hessian: np.ndarray, gradient: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Damp the Newton step until no element moves a typical subject's vector, or a log deviation, beyond `MAX_STEP`."""
    metric = problem.metric
    step, free = np.zeros(len(gradient)), np.ix_(is_free, is_free)
    for damping in 1e-4 * 3.0 ** np.arange(30):
        step[is_free] = -solve_positive((hessian + damping * np.diag(metric))[free], gradient[is_free])
        if (step**2 * metric).max() <= MAX_STEP**2:
            break
    return step
