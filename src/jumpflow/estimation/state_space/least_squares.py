"""Levenberg-Marquardt on a plant's prediction errors."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jumpflow.estimation.state_space.error_derivatives import compute_normal_equations
from jumpflow.estimation.state_space.noise_estimation import scale_noise
from jumpflow.estimation.state_space.parameter_vector import flatten_tuple, unflatten_tuple
from jumpflow.estimation.state_space.prediction_errors import Gains, compute_scores, run_filter
from jumpflow.estimation.state_space.rows import Rows
from jumpflow.models.state_space.model import StateSpaceModel
from jumpflow.models.state_space.plant import Plant

REFRESH_INTERVAL, SMALL_READING_COUNT = 12, 2000
LOG_FREQUENCY_RANGE = (-14.0, 1.8)
LOG_DAMPING_RANGE = (-6.0, 6.0)


class PlantFit(NamedTuple):
    """A model and its losses per reading: logarithms of the innovations' deviation, on each part of the rows.

    Attributes:
        effective_count: The number of training readings, discounted for the autocorrelation of their innovations.
        efficiency: The fraction of the readings that this discount leaves, before any bounds.
    """

    model: StateSpaceModel
    training_loss: float
    validation_loss: float
    effective_count: float
    efficiency: float


@dataclass(frozen=True)
class LeastSquaresProblem:
    """With a `horizon`, models have the noise of `build_rollout_noise`, and otherwise the noise that is estimated.

    Attributes:
        max_efficiency, min_efficiency: Bounds on the fraction of an independent reading that each one counts for.
    """

    rows: Rows
    horizon: float | None
    max_efficiency: float = 1.0
    min_efficiency: float = 0.0

    def compute_gains(self, model: StateSpaceModel) -> tuple[Gains, np.ndarray]:
        """Return the gains and the standardised innovations."""
        return run_filter(model, self.rows)[:2]

    def summarize_fit(self, model: StateSpaceModel, gains: Gains, scores: np.ndarray) -> PlantFit:
        training, losses = self.rows.seen & self.rows.is_training[:, None], []
        for mask in (training, self.rows.seen & ~training):
            loss = np.log(np.mean(scores[mask] ** 2) + 1e-30) / 2 + gains.log_sd[mask].mean() if mask.any() else np.inf
            losses.append(float(np.nan_to_num(loss, nan=np.inf, posinf=np.inf)))
        series = scores.T[training.T]
        correlation = float(np.clip(np.nan_to_num(series[1:] @ series[:-1] / (series @ series + 1e-30)), 0, 0.97))
        efficiency = (1 - correlation) / (1 + correlation)
        count = len(series) * min(max(efficiency, self.min_efficiency), self.max_efficiency)
        return PlantFit(model, losses[0], losses[1], count, efficiency)

    def evaluate_model(self, model: StateSpaceModel) -> PlantFit:
        return self.summarize_fit(model, *self.compute_gains(model))

    def rescale_noise(self, model: StateSpaceModel) -> StateSpaceModel:
        """Match the noise to the errors. Those of a rollout are correlated, so each reading counts for less."""
        gains, scores = self.compute_gains(model)
        effective_count = self.summarize_fit(model, gains, scores).effective_count
        is_training = self.rows.seen & self.rows.is_training[:, None]
        variance = ((scores**2 * is_training).sum(0) + 1e-6) / (is_training.sum(0) + 1e-6)
        variance *= is_training.sum() / max(effective_count, 1) if self.horizon else 1
        return replace(model, noise=scale_noise(model.noise, np.sqrt(np.clip(variance, 1e-4, 1e4))))

    @np.errstate(all="ignore")
    def minimize_errors(
        self, model: StateSpaceModel, prior_sd: Plant, max_iterations: int, min_gain: float
    ) -> PlantFit:
        """Return the last fit or, if some rows are held out, the best on those.

        Args:
            prior_sd: Of normal priors around 0. A parameter whose deviation is 0 is fixed.
            min_gain: It stops when `REFRESH_INTERVAL` iterations lower the loss by less than this.
        """
        sd = flatten_tuple(prior_sd)
        free, damping, history = np.flatnonzero(sd), 1e-2, list[PlantFit]()
        precision, is_training = sd[free] ** -2.0, self.rows.seen & self.rows.is_training[:, None]
        has_network = bool(model.plant.hidden_bias.size)
        section_count = int(np.count_nonzero(prior_sd.log_frequency))
        for iteration in range(max_iterations):
            if iteration % REFRESH_INTERVAL == 0:
                if iteration:
                    model = self.rescale_noise(model)
                gains = self.compute_gains(model)[0]
                scores, means = compute_scores(model, self.rows, gains)
                history.append(fit := self.summarize_fit(model, gains, scores))
                count = fit.effective_count
                if not np.isfinite(fit.training_loss):
                    break
            vector = flatten_tuple(model.plant)
            hessian, gradient = compute_normal_equations(model, section_count, self.rows, gains, scores, means)
            weight = count / ((scores[is_training] ** 2).sum() + 1e-30)
            hessian = weight * hessian[np.ix_(free, free)] + np.diag(precision)
            gradient = weight * gradient[free] + precision * vector[free]
            cost = count * fit.training_loss + precision @ vector[free] ** 2 / 2
            # A network's weights are on one scale, and those that have no effect yet must not take long steps.
            metric = np.sqrt(hessian.diagonal() * np.median(hessian.diagonal())) if has_network else hessian.diagonal()
            for _ in range(8):
                moved = vector.copy()
                moved[free] -= np.linalg.solve(hessian + damping * np.diag(metric), gradient)
                trial = replace(model, plant=_clip_sections(unflatten_tuple(model.plant, moved)))
                trial_scores, trial_means = compute_scores(trial, self.rows, gains)
                trial_fit = self.summarize_fit(trial, gains, trial_scores)
                if (decrease := cost - count * trial_fit.training_loss - precision @ moved[free] ** 2 / 2) > 0:
                    break
                damping *= 5
            else:
                break
            model = trial
            scores = trial_scores
            means = trial_means
            fit = trial_fit
            damping = max(damping / 3, 1e-12)
            history.append(fit)
            losses = [
                past.validation_loss if math.isfinite(fit.validation_loss) else past.training_loss for past in history
            ]
            window = REFRESH_INTERVAL * (3 if has_network and is_training.sum() < SMALL_READING_COUNT else 1) + 2
            is_stalled = min(losses[:-window], default=np.inf) < min(losses[-window:]) + min_gain
            if is_stalled or (decrease < 0.02 and damping < 1e-2):
                break
        return min(reversed(history), key=lambda past: past.validation_loss)


def _clip_sections(plant: Plant) -> Plant:
    return plant._replace(
        log_frequency=np.clip(plant.log_frequency, *LOG_FREQUENCY_RANGE),
        log_damping=np.clip(plant.log_damping, *LOG_DAMPING_RANGE),
    )
