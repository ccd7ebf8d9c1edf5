"""The marginal likelihood of a population model by first-order conditional estimation with interaction (FOCEi).

The simulator supplies the predictions' first and second derivatives, and all the algebra is in NumPy. So only the
forward simulation is compiled, and a change of error model, covariates or random effects compiles nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jumpflow.estimation.modes import Modes, find_modes, restart_modes, solve_positive, stabilize_matrix
from jumpflow.estimation.population import PopulationLayout
from jumpflow.estimation.residuals import Likelihood, LikelihoodTerms, list_residual_parameters
from jumpflow.estimation.study import Study

_ALGEBRA_STEP = 1e-6  # For differences of functions that are evaluated in NumPy.


class Evaluation(NamedTuple):
    """`loss` is the negative log marginal likelihood at `theta`, and `objective` adds the priors' quadratic forms."""

    theta: np.ndarray
    means: np.ndarray
    modes: Modes
    loss: float
    objective: float


class Derivatives(NamedTuple):
    """Of the objective. `scores` is the loss's gradient by subject, and `information` the expected Hessian."""

    gradient: np.ndarray
    information: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class MarginalLikelihood:
    """`earlier`, a mean and a precision matrix of `theta`, stands for readings that an earlier fit had."""

    layout: PopulationLayout
    study: Study
    earlier: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def prior_precision(self) -> np.ndarray:
        return np.diag(self.layout.prior[1]) + (self.earlier[1] if self.earlier else 0)

    @cached_property
    def mean_map(self) -> np.ndarray:
        return self.layout.build_mean_map(self.study.design)

    @cached_property
    def random_elements(self) -> np.ndarray:
        return self.layout.find_random_elements(self.study.design)

    @cached_property
    def active_elements(self) -> np.ndarray:
        """The random elements, then the others that depend on a free population parameter."""
        is_estimated = self.mean_map[:, :, self.layout.is_free[: self.mean_map.shape[2]]].any((0, 2))
        return np.append(self.random_elements, np.setdiff1d(np.flatnonzero(is_estimated), self.random_elements))

    @cached_property
    def metric(self) -> np.ndarray:
        """By element of `theta`, the inverse square of a large change: one that moves a typical vector by its scale."""
        metric = np.ones(len(self.layout.entries))
        metric[: self.mean_map.shape[2]] = ((self.mean_map / self.study.scales[:, None]) ** 2).sum(1).mean(0) + 1e-12
        return metric

    def build_likelihood(self, theta: np.ndarray) -> Likelihood:
        return Likelihood(self.study.readings, self.study.design.subject_count, self.layout.get_errors(theta))

    def get_vectors(self, evaluation: Evaluation) -> np.ndarray:
        """Return each subject's most probable vector."""
        vectors = evaluation.means.copy()
        vectors[:, self.random_elements] += evaluation.modes.effects
        return vectors

    def evaluate_theta(
        self, theta: np.ndarray, nearby: Evaluation | None, tolerance: float, restart: bool = False
    ) -> Evaluation:
        """Find the modes, starting from those of a `nearby` evaluation. With `restart`, also from other points."""
        means, elements = self.mean_map @ theta[: self.mean_map.shape[2]], self.random_elements
        omega = self.layout.compute_omega(theta, self.study.design.occasion_count)
        precision = np.linalg.inv(stabilize_matrix(omega))
        start = np.zeros((len(means), len(elements)))
        if nearby:  # The minimum under the new prior of the data's quadratic model.
            information = nearby.modes.terms.information
            offset = (self.get_vectors(nearby) - means)[:, elements]
            start = solve_positive(
                information + precision, np.matvec(information, offset) - nearby.modes.terms.gradient
            )
        likelihood = self.build_likelihood(theta)
        modes = find_modes(self.study, likelihood, means, elements, precision, start, tolerance)
        if restart:
            modes = restart_modes(self.study, likelihood, means, elements, precision, modes, tolerance)
        loss = modes.objective.sum()
        if np.isfinite(loss):
            loss += np.linalg.slogdet(np.eye(len(omega)) + omega @ modes.terms.information)[1].sum() / 2
        objective = float(loss + self._evaluate_prior(theta)[0])
        return Evaluation(theta, means, modes, float(loss), objective if np.isfinite(objective) else np.inf)

    def differentiate_objective(self, evaluation: Evaluation) -> Derivatives:
        """The log determinant depends on the modes, whose own derivatives follow from their stationarity."""
        layout, theta, effects = self.layout, evaluation.theta, evaluation.modes.effects
        elements, count = self.active_elements, len(self.random_elements)
        prediction, jacobian, second = self.study.compute_second_derivatives(
            self.get_vectors(evaluation), elements, count
        )
        jacobian = np.nan_to_num(jacobian)
        second = np.nan_to_num(second)
        likelihood = self.build_likelihood(theta)
        full = likelihood.compute_terms(prediction, jacobian)
        base = LikelihoodTerms(full.loss, full.gradient[:, :count], full.information[:, :count, :count])
        omega = layout.compute_omega(theta, self.study.design.occasion_count)
        precision = np.linalg.inv(stabilize_matrix(omega))
        covariance = np.linalg.inv(stabilize_matrix(base.information + precision))

        def compute_slopes(terms: LikelihoodTerms, step: float) -> np.ndarray:
            """Return the slopes of the loss, of half the log determinant, and of the effects' gradient, by subject."""
            determinant = (covariance * (terms.information - base.information)).sum((1, 2)) / 2
            return np.column_stack([terms.loss - base.loss, determinant, terms.gradient - base.gradient]) / step

        residual_entries, slopes = layout.find_entries("residual"), []
        for column, step in enumerate(_ALGEBRA_STEP * self.study.scales[elements]):
            moved = prediction + step * jacobian[:, column], jacobian[:, :count] + step * second[:, column]
            slopes.append(compute_slopes(likelihood.compute_terms(*moved), step))
        for direction in np.eye(len(theta))[residual_entries]:
            terms = self.build_likelihood(theta + _ALGEBRA_STEP * direction).compute_terms(
                prediction, jacobian[:, :count]
            )
            slopes.append(compute_slopes(terms, _ALGEBRA_STEP))
        stacked = np.stack(slopes, 1)
        # A forward difference errs by half its step times the curvature, which swamps a poorly determined direction.
        stacked[:, : len(elements), 0] = full.gradient
        hessian = (stacked[:, :count, 2:] + stacked[:, :count, 2:].mT) / 2 + precision
        # At a kink, such as a lag time equal to a reading's time, the Hessian need not be positive definite.
        is_regular = (np.linalg.eigvals(covariance @ hessian).real > 0.05).all(1)[:, None, None]
        adjoint = solve_positive(np.where(is_regular, hessian, base.information + precision), stacked[:, :count, 1])
        totals = stacked[..., 0] + stacked[..., 1] - np.matvec(stacked[..., 2:], adjoint)
        totals[:, :count] = (adjoint - effects) @ precision  # The same by stationarity, and more accurate.

        mean_map, mean_count = self.mean_map[:, elements], self.mean_map.shape[2]
        scores = np.zeros((len(effects), len(theta)))
        information = np.zeros((len(theta), len(theta)))
        scores[:, :mean_count] = np.vecmat(totals[:, : len(elements)], mean_map)
        scores[:, residual_entries] = totals[:, len(elements) :]
        marginal = full.information - full.information[:, :, :count] @ covariance @ full.information[:, :count]
        information[:mean_count, :mean_count] = mean_map.reshape(-1, mean_count).T @ (marginal @ mean_map).reshape(
            -1, mean_count
        )
        variance_entries = layout.find_entries("sd", "occasion_sd", "correlation")
        if len(variance_entries):
            changes = [
                layout.compute_omega(theta + _ALGEBRA_STEP * direction, self.study.design.occasion_count) - omega
                for direction in np.eye(len(theta))[variance_entries]
            ]
            omega_slopes = np.stack(changes) / _ALGEBRA_STEP
            weight = precision - precision @ covariance @ precision
            by_omega = weight / 2 + ((adjoint - effects / 2) @ precision)[:, :, None] * (effects @ precision)[:, None]
            scores[:, variance_entries] = np.tensordot(by_omega, omega_slopes, ((1, 2), (1, 2)))
            products = weight[:, None] @ omega_slopes
            information[np.ix_(variance_entries, variance_entries)] = (
                np.tensordot(products, products, ((0, 2, 3), (0, 3, 2))) / 2
            )
        information[np.ix_(residual_entries, residual_entries)] = self._compute_residual_curvature(theta, prediction)
        return Derivatives(scores.sum(0) + self._evaluate_prior(theta)[1], information + self.prior_precision, scores)

    def _evaluate_prior(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the priors' quadratic form and its gradient."""
        mean, precision = self.layout.prior
        penalty, gradient = precision @ (theta - mean) ** 2 / 2, precision * (theta - mean)
        if self.earlier:
            slope = self.earlier[1] @ (theta - self.earlier[0])
            penalty, gradient = penalty + slope @ (theta - self.earlier[0]) / 2, gradient + slope
        return penalty, gradient

    def _compute_residual_curvature(self, theta: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """Return the loss's Hessian in the residual parameters at fixed predictions, made positive definite."""
        step, directions = 1e-3, np.eye(len(theta))[self.layout.find_entries("residual")]

        def compute_loss(offset: np.ndarray) -> float:
            return self.build_likelihood(theta + step * offset).compute_loss(prediction[:, None]).sum()

        center = compute_loss(0 * theta)
        single = list(map(compute_loss, directions))
        hessian = np.zeros((len(directions),) * 2)
        outputs = [output for output, _ in list_residual_parameters(self.layout.model.outputs)]
        for row, column in zip(*np.nonzero(np.tril(np.equal.outer(outputs, outputs))), strict=True):
            hessian[row, column] = (
                compute_loss(directions[row] + directions[column]) - single[row] - single[column] + center
            )
        eigenvalues, eigenvectors = np.linalg.eigh(hessian / step**2)
        return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
