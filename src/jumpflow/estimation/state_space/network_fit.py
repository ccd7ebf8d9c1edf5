"""Adding the network to linear state-space models."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jumpflow.core.devices import map_in_threads
from jumpflow.estimation.state_space.least_squares import SMALL_READING_COUNT, LeastSquaresProblem, PlantFit
from jumpflow.estimation.state_space.order_selection import build_prior, measure_states, resize_model
from jumpflow.models.spec import Spec
from jumpflow.models.state_space.model import StateSpaceModel

MAX_ITERATIONS = 120
SCREENING_ITERATIONS = 10
GROWTH_ITERATIONS = 30
MAX_ORDER = 10
MIN_NETWORK_GAIN, MIN_LOSS_DECREASE, MIN_GROWTH_GAIN = 0.03, 0.03, 0.3  # In nats of validation loss.
# On simulated linear plants, the gain times the effective number of readings reached 13, and the gain 0.19.
CHANCE_GAIN_NATS, MAX_CHANCE_GAIN = 14.0, 0.25
COVARIATE_PRIOR_SD = 0.1
PRIOR_SDS = {"hidden_weight": 2.0, "hidden_bias": 3.0, "feedback_weight": 1.0, "readout_weight": 1.0}
LARGE_DATA_EFFICIENCY = 0.5
MAX_CORRELATED_EFFICIENCY = 0.15


def compute_validation_gain(before: list[PlantFit], after: list[PlantFit]) -> float:
    gains = [old.validation_loss - new.validation_loss for old, new in zip(before, after, strict=False)]
    return float(np.mean([gain for gain in gains if np.isfinite(gain)] or [0]))


def estimate_chance_gain(linear: list[PlantFit]) -> float:
    """Return the validation gain that a needless network can reach on held-out blocks of time.

    Its iterations are stopped on those same blocks, and it can learn slow noise from the adjacent ones.
    """
    effective_count = float(np.mean([fit.effective_count for fit in linear]))
    return min(CHANCE_GAIN_NATS / max(effective_count, 1), MAX_CHANCE_GAIN)


@dataclass(frozen=True)
class NetworkFitter:
    spec: Spec
    series_count: int
    max_iterations: int | None
    seed: int

    def fit_members(
        self,
        problems: list[LeastSquaresProblem],
        linear: list[PlantFit],
        extended: StateSpaceModel | None,
        is_small: bool,
    ) -> list[PlantFit]:
        """Return fits with a network, or `linear` if a short trial shows no gain.

        On small data each member has its own start, since averaging them helps. On large data, one model is fitted
        and each member then adapts it to its own rows.
        """
        width = self.spec.width or (6 if is_small else 12)
        count = len(problems) if is_small else min(len(problems), 2)
        starts = [self._add_network(extended or fit.model, width, member) for member, fit in enumerate(linear[:count])]
        fits = self._fit_all(problems, starts, SCREENING_ITERATIONS)
        if (gain := compute_validation_gain(linear, fits)) <= MIN_NETWORK_GAIN:
            return linear
        if is_small:
            return self._fit_all(problems, [fit.model for fit in fits], MAX_ITERATIONS)
        if gain > MIN_GROWTH_GAIN:
            # The errors are then misfit and not noise, and a prior would only slow their decrease.
            problems = [replace(problem, min_efficiency=LARGE_DATA_EFFICIENCY) for problem in problems]
            fits = [self._grow_order(problems[0], min(fits, key=lambda fit: fit.training_loss))]
        best = self._fit_network(problems[0], fits[0].model, MAX_ITERATIONS)
        return self._fit_all(problems, [best.model] * len(problems), SCREENING_ITERATIONS + 2)

    def refit_on_all_rows(self, problem: LeastSquaresProblem, fit: PlantFit) -> PlantFit:
        rows = problem.rows._replace(is_training=problem.rows.is_training | problem.rows.seen.any(1))
        iteration_count = MAX_ITERATIONS if self.spec.readings < SMALL_READING_COUNT else SCREENING_ITERATIONS
        return self._fit_network(replace(problem, rows=rows), fit.model, iteration_count)

    def continue_member(self, problem: LeastSquaresProblem, model: StateSpaceModel) -> PlantFit:
        """Refine a fitted `model`, which may have no network, for a few iterations."""
        return self._fit_network(problem, model, SCREENING_ITERATIONS + 2)

    def _grow_order(self, problem: LeastSquaresProblem, fit: PlantFit) -> PlantFit:
        """A nonlinearity hides weak modes from the linear fit. Add sections while the errors stay correlated."""
        best = self._fit_network(problem, fit.model, SCREENING_ITERATIONS)
        while best.model.order < (self.spec.hidden or MAX_ORDER) and best.efficiency < MAX_CORRELATED_EFFICIENCY:
            trial = self._fit_network(problem, self._add_section(problem, best.model), GROWTH_ITERATIONS)
            if trial.validation_loss > best.validation_loss - MIN_GROWTH_GAIN:
                break
            best = trial
        return best

    def _fit_all(
        self, problems: list[LeastSquaresProblem], starts: list[StateSpaceModel], iteration_count: int
    ) -> list[PlantFit]:
        return map_in_threads(self._fit_network, problems, starts, [iteration_count] * len(starts))

    def _fit_network(self, problem: LeastSquaresProblem, start: StateSpaceModel, iteration_count: int) -> PlantFit:
        prior = build_prior(start, self.spec, start.order // 2, self.series_count)
        prior = prior._replace(**{name: getattr(prior, name) + sd for name, sd in PRIOR_SDS.items()})
        prior.hidden_weight[:, prior.hidden_weight.shape[1] - self.spec.covariates :] = COVARIATE_PRIOR_SD
        return problem.minimize_errors(
            start, prior, min(iteration_count, self.max_iterations or iteration_count), MIN_LOSS_DECREASE
        )

    def _add_network(self, model: StateSpaceModel, width: int, member: int) -> StateSpaceModel:
        """The units start with random directions and no effect."""
        model = resize_model(model, self.spec, model.order // 2, model.order // 2, width)
        rng = np.random.default_rng([self.seed, member])
        weight = rng.normal(size=model.plant.hidden_weight.shape)
        weight[:, weight.shape[1] - self.spec.covariates :] = 0
        weight *= 0.8 / np.linalg.norm(weight, axis=1, keepdims=True)
        return replace(
            model, plant=model.plant._replace(hidden_weight=weight, hidden_bias=rng.uniform(-1.5, 1.5, width))
        )

    def _add_section(self, problem: LeastSquaresProblem, model: StateSpaceModel) -> StateSpaceModel:
        """The inputs drive the new section, at about the others' mean frequency, and it has no effect yet."""
        count = model.order // 2
        grown = resize_model(model, self.spec, count, count + 1, len(model.plant.hidden_bias))
        plant: Any = grown.plant
        plant.log_frequency[count] = np.mean(model.plant.log_frequency) + 0.4 * (-1) ** count
        plant.log_damping[count] = -0.5
        plant.input_weight[count] = 1
        scale = measure_states(grown, problem.rows, count + 1).scales.state_scale
        return replace(
            grown,
            scales=grown.scales._replace(
                state_scale=np.where(np.arange(grown.order) % (count + 1) == count, scale, grown.scales.state_scale)
            ),
        )
