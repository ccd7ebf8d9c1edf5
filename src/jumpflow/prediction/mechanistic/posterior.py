"""Weighted draws of subjects' vectors, given their readings."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.estimation.design import Design, Readings, filter_rows
from jumpflow.estimation.modes import find_modes, stabilize_matrix
from jumpflow.estimation.population import PopulationLayout
from jumpflow.estimation.population_fit import drop_uninformative_readings
from jumpflow.estimation.residuals import Likelihood
from jumpflow.estimation.study import Study
from jumpflow.prediction.result_cache import get_or_compute

DRAW_COUNT, PROPOSAL_INFLATION, ORTHOGONAL_COLUMNS = 256, 1.1, 64
MODE_TOLERANCE, MODEL_MODE_TOLERANCE = 1e-9, 1e-3  # The second is under sampled estimates, which only set an interval.


class Posterior(NamedTuple):
    """By subject and draw.

    Attributes:
        residual_time, residual_mean, residual_variance: By subject and output, the state of the autocorrelated
            residual at its last reading. The mean has a last axis for the draw.
    """

    vectors: np.ndarray
    weights: np.ndarray
    residual_time: np.ndarray
    residual_mean: np.ndarray
    residual_variance: np.ndarray


@dataclass(frozen=True)
class Population:
    """A fitted population: the estimate `theta`, its `covariance`, and the scales of the networks' inputs."""

    layout: PopulationLayout
    theta: np.ndarray
    covariance: np.ndarray
    network_scales: np.ndarray

    def compute_prior(
        self, design: Design, estimate_seeds: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each subject's mean vector, the elements that are uncertain, and their covariance by subject.

        That covariance includes the uncertainty of `theta`. The effects of occasions come last, so that the draws of
        the other elements do not depend on their number.

        Args:
            estimate_seeds: By subject. Each selects one draw of the error of `theta`, which is then taken as known.
        """
        layout, core_size = self.layout, design.structure.core_size
        mean_map, random = layout.build_mean_map(design), layout.find_random_elements(design)
        count, scales = mean_map.shape[2], layout.get_vector_scales(design)
        sd_entries = layout.find_entries("sd", "occasion_sd")
        sd_variance = np.minimum(self.covariance.diagonal()[sd_entries], 0.1)
        is_uncertain = np.zeros(len(scales), bool)
        is_uncertain[random] = True
        for entry, variance in zip(layout.entries[:count], self._mean_covariance.diagonal(), strict=True):
            is_uncertain[
                layout.model.terms[entry.position].parameter if entry.kind == "covariate" else entry.position
            ] |= variance > 0
        elements = np.flatnonzero(is_uncertain)
        rows = mean_map[:, elements] * (elements < core_size)[:, None]
        covariance = rows @ self._mean_covariance @ rows.mT
        # A parameter that the data hardly determine is held within about one scale of its estimate.
        covariance = np.linalg.solve(np.eye(len(elements)) + covariance / scales[elements] ** 2, covariance)
        covariance = (covariance + covariance.mT) / 2 + np.diag(1e-12 * scales[elements] ** 2)
        means = mean_map @ self.theta[:count]
        position = np.searchsorted(elements, random)

        def add_random_effects(subjects: np.ndarray, log_sd_change: np.ndarray) -> None:
            theta = self.theta.copy()
            theta[sd_entries] += log_sd_change
            covariance[np.ix_(subjects, position, position)] += layout.compute_omega(theta, design.occasion_count)

        if estimate_seeds is None:
            add_random_effects(np.arange(len(means)), sd_variance)  # The mean of a log-normal variance.
            return means, elements, covariance
        factor = np.linalg.cholesky(covariance)
        covariance *= 1e-6
        for seed in np.unique(estimate_seeds):
            rng, subjects = np.random.default_rng(seed), np.flatnonzero(estimate_seeds == seed)
            add_random_effects(subjects, np.sqrt(sd_variance) * rng.standard_normal(len(sd_variance)))
            means[subjects[:, None], elements] += factor[subjects] @ rng.standard_normal(len(elements))
        return means, elements, covariance

    @cached_property
    def _mean_covariance(self) -> np.ndarray:
        """The covariance of the mean parameters given the hidden weights, in which a network is far from linear."""
        means, hidden = self.layout.find_entries("typical", "covariate", "weight"), self.layout.find_hidden_weights()
        cross = self.covariance[np.ix_(means, hidden)]
        conditional = (
            self.covariance[np.ix_(means, means)]
            - cross @ np.linalg.pinv(self.covariance[np.ix_(hidden, hidden)]) @ cross.T
        )
        conditional[hidden], conditional[:, hidden] = 0, 0
        return conditional

    def sample_posterior(
        self, design: Design, readings: Readings, normal: np.ndarray, estimate_seeds: np.ndarray | None = None
    ) -> Posterior:
        """Importance sampling from Laplace's approximation. Requests that differ only in later doses share the result.

        Args:
            normal: By subject (or 1), draw and element.
            estimate_seeds: As in `compute_prior`.
        """
        inputs = _drop_later_doses(design, readings), readings, normal, estimate_seeds
        return get_or_compute(self, inputs, lambda: self._compute_posterior(*inputs))

    @np.errstate(all="ignore")
    def _compute_posterior(
        self, design: Design, readings: Readings, normal: np.ndarray, estimate_seeds: np.ndarray | None
    ) -> Posterior:
        layout, (means, elements, covariance) = self.layout, self.compute_prior(design, estimate_seeds)
        readings, normal = drop_uninformative_readings(layout, design, readings), normal[..., : len(elements)]
        shape, draw_count = (design.subject_count, len(layout.floors)), normal.shape[1]
        residual = np.full(shape, -np.inf), np.zeros((*shape, draw_count)), np.zeros(shape)
        vectors, weights = np.repeat(means[:, None], draw_count, 1), np.full((len(means), draw_count), 1 / draw_count)
        if not len(readings.time):
            vectors[..., elements] += normal @ np.linalg.cholesky(covariance).mT
            return Posterior(vectors, weights, *residual)
        study = Study(design, readings, self.network_scales, layout.get_vector_scales(design))
        likelihood = Likelihood(readings, len(means), layout.get_errors(self.theta))
        precision = np.linalg.inv(covariance)
        tolerance = MODE_TOLERANCE if estimate_seeds is None else MODEL_MODE_TOLERANCE
        modes = find_modes(study, likelihood, means, elements, precision, np.zeros(precision.shape[:2]), tolerance)
        is_solved = np.isfinite(modes.objective)[:, None, None]
        has_readings = np.isin(np.arange(len(means)), readings.subject)
        laplace = np.linalg.inv(stabilize_matrix(np.where(is_solved, modes.terms.information, 0) + precision))
        factor = (
            np.linalg.cholesky(stabilize_matrix((laplace + laplace.mT) / 2))
            * np.where(has_readings, PROPOSAL_INFLATION, 1)[:, None, None]
        )
        effects = modes.effects[:, None] + normal @ factor.mT
        vectors[..., elements] += effects
        prediction = study.predict_draws(vectors)
        log_prior_ratio = ((normal**2).sum(-1) - np.vecdot(effects @ precision, effects)) / 2
        log_weights = log_prior_ratio - likelihood.compute_loss(prediction)
        weights = np.nan_to_num(np.exp(log_weights - np.fmax.reduce(log_weights, 1, keepdims=True)))
        # Truncation bounds the variance.
        weights = np.minimum(weights, weights.mean(1, keepdims=True) * np.sqrt(draw_count))
        last, mean, variance = likelihood.filter_residuals(prediction)
        for array, values in zip(residual, (readings.time[last], mean, variance), strict=True):
            array[readings.subject[last], readings.output[last]] = values
        return Posterior(vectors, weights / weights.sum(1, keepdims=True), *residual)


def _drop_later_doses(design: Design, readings: Readings) -> Design:
    """Return `design` without the doses that follow all of their subject's readings. `start_times` is kept."""
    doses, last_time = design.doses, np.full(design.subject_count, -np.inf)
    np.maximum.at(last_time, readings.subject, readings.time)
    last_order, is_last = np.zeros(design.subject_count, int), readings.time == last_time[readings.subject]
    np.maximum.at(last_order, readings.subject[is_last], readings.order[is_last])
    lead = doses.time - last_time[doses.subject]
    is_later = (lead > TIME_TOLERANCE * np.abs(doses.time)) | ((lead >= 0) & (doses.order >= last_order[doses.subject]))
    return replace(design, doses=filter_rows(doses, ~is_later))


@lru_cache(maxsize=8)
def get_common_draws(seed: int, column_count: int) -> np.ndarray:
    """Return stratified, antithetic normal draws by draw and column. A column does not depend on `column_count`."""
    half = np.array([NormalDist().inv_cdf((index + 0.5) / DRAW_COUNT) for index in range(DRAW_COUNT // 2)])
    rngs = (np.random.default_rng([seed, column]) for column in range(column_count))
    draws = np.column_stack([rng.permutation(half) * rng.choice([-1, 1], len(half)) for rng in rngs])
    orthogonal, triangle = np.linalg.qr(draws[:, :ORTHOGONAL_COLUMNS])
    draws[:, :ORTHOGONAL_COLUMNS] = orthogonal * np.sign(triangle.diagonal()) * np.sqrt(len(half))
    return np.vstack([draws, -draws])


def resample_draws(weights: np.ndarray, count: int, offsets: np.ndarray | float) -> np.ndarray:
    """Return `count` draw indices for each subject, by systematic resampling. `offsets` are uniform on [0, 1)."""
    rows = np.arange(len(weights))[:, None]
    cumulative = (np.nan_to_num(weights).cumsum(1).clip(0, 1) + 2 * rows).ravel()
    index = np.searchsorted(cumulative, 2 * rows + (np.arange(count) + offsets) / count) - rows * weights.shape[1]
    return np.minimum(index, weights.shape[1] - 1)
