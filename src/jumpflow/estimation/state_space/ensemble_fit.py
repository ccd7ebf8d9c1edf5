"""Fitting an ensemble of state-space models, each of which holds out one fold."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from jumpflow.core.devices import map_in_threads, use_cpu_float64
from jumpflow.core.parameters import stack_members, unstack_members
from jumpflow.data.timeline import Timeline
from jumpflow.estimation.state_space.least_squares import LeastSquaresProblem, PlantFit
from jumpflow.estimation.state_space.network_fit import (
    MIN_NETWORK_GAIN,
    NetworkFitter,
    compute_validation_gain,
    estimate_chance_gain,
)
from jumpflow.estimation.state_space.noise_estimation import build_rollout_noise, estimate_noise, restart_noise
from jumpflow.estimation.state_space.order_selection import (
    LinearFit,
    build_empty_model,
    build_prior,
    clear_rate_feedthrough,
    fit_linear_model,
    remove_feedthrough,
    resize_model,
)
from jumpflow.estimation.state_space.row_sampler import MEMBER_ROW_COUNT, RowSampler
from jumpflow.estimation.state_space.subject_effects import has_time_blocks
from jumpflow.models.spec import Spec
from jumpflow.models.state_space.model import NoiseModel, StateSpaceModel
from jumpflow.models.state_space.plant import Plant
from jumpflow.progress import ProgressCallback, ProgressEvent

NETWORK_STEP = 1.5  # The longest step, in median intervals, over which the network's output is held.
NOISE_ITERATIONS = 7


class StateSpaceOptions(NamedTuple):
    """Limits on the model and on the fit.

    Attributes:
        uses_inputs: Without it, the model is of the noise alone, which nests the last value and the mean.
        max_row_count: The number of training rows that each member samples. The order is chosen on two thirds as many.
        max_alternations: Of fits of the plant and of its noise. Too few understate a gain under feedback.
    """

    uses_inputs: bool = True
    max_order: int | None = None
    allows_network: bool = True
    max_row_count: int = MEMBER_ROW_COUNT
    max_alternations: int = 6


# A quick linear fit, whose held-out errors show whether a full one could compete with another family.
SCREENING_OPTIONS = StateSpaceOptions(max_order=4, allows_network=False, max_row_count=4096, max_alternations=1)


class StateSpaceFit(NamedTuple):
    """Members stacked along a leading axis.

    Attributes:
        validated: The members before those with a network were refitted on their held-out rows too, if data are few.
        network_gain: The mean decrease in log error on held-out rows that is due to the network.
    """

    ensemble: StateSpaceModel
    validated: StateSpaceModel
    network_gain: float


@dataclass(frozen=True)
class StateSpaceFitter:
    """Member m holds out the rows of `timeline` whose `fold` is m.

    Attributes:
        horizon: As in `LeastSquaresProblem`.
        max_iterations: Of each stage with a network.
    """

    timeline: Timeline
    fold: np.ndarray
    spec: Spec
    horizon: float | None
    options: StateSpaceOptions
    max_iterations: int | None
    seed: int

    @use_cpu_float64()
    def fit_members(self, member_count: int, progress: ProgressCallback) -> StateSpaceFit:
        """Choose the linear order on all folds, then keep a network if it improves the members' held-out errors."""
        sampler, spec, options, fold = self._sampler, self.spec, self.options, self.fold
        series_count = sampler.series_count
        rows = sampler.sample_rows(np.ones(len(fold), bool), options.max_row_count * 2 // 3)
        progress(ProgressEvent("Choosing the linear order", 0, 2))
        if not options.uses_inputs:
            model = estimate_noise(build_empty_model(rows, spec, 1, series_count), rows, series_count, 12)
            ensemble = stack_members([model] * member_count)
            return StateSpaceFit(ensemble, ensemble, 0.0)
        problem = sampler.build_problem(rows)
        linear = fit_linear_model(problem, spec, series_count, spec.hidden, options.max_alternations)
        samples = [
            sampler.sample_rows((fold != member) | (fold == member).all(), options.max_row_count)
            for member in range(member_count)
        ]
        problems = list(map(sampler.build_problem, samples))
        prior = build_prior(linear.model, spec, linear.section_count, series_count)
        fits = linear_fits = map_in_threads(partial(self._fit_linear_member, linear, prior), problems)
        is_small = len(fold) <= options.max_row_count
        if options.allows_network:
            progress(ProgressEvent("Fitting a network", 1, 2))
            fits = self._network_fitter.fit_members(problems, linear_fits, linear.extended, is_small)
        gain = compute_validation_gain(linear_fits, fits)
        chance_gain = estimate_chance_gain(linear_fits) if has_time_blocks(self.timeline, fold) else 0
        if gain <= max(MIN_NETWORK_GAIN, chance_gain):
            if reduced := remove_feedthrough(problem, linear, prior):
                linear = reduced
                fit_member = partial(self._fit_linear_member, linear, clear_rate_feedthrough(prior))
                linear_fits = map_in_threads(fit_member, problems)
            fit_noise = restart_noise if self.horizon else estimate_noise
            ensemble = _stack_fits(linear_fits, fit_noise(linear.model, rows, series_count, NOISE_ITERATIONS).noise)
            return StateSpaceFit(ensemble, ensemble, gain)
        final = map_in_threads(self._network_fitter.refit_on_all_rows, problems, fits) if is_small else fits
        noise = restart_noise(final[0].model, samples[0], series_count, NOISE_ITERATIONS).noise
        return StateSpaceFit(_stack_fits(final, noise), _stack_fits(fits, noise), gain)

    @use_cpu_float64()
    def continue_members(self, initial: StateSpaceModel, progress: ProgressCallback) -> StateSpaceFit:
        """Refine each member of `initial` at its present size. It stays as it is unless its held-out fold improves."""
        progress(ProgressEvent("Refining the state-space model", 0, 1))
        sampler, members = self._sampler, unstack_members(initial)
        samples = [sampler.sample_rows(self.fold != index, self.options.max_row_count) for index in range(len(members))]
        if self.options.uses_inputs:
            members = map_in_threads(self._continue_member, members, list(map(sampler.build_problem, samples)))
        noise = estimate_noise(members[0], samples[0], sampler.series_count, NOISE_ITERATIONS // 2).noise
        ensemble = stack_members([replace(model, noise=noise) for model in members])
        return StateSpaceFit(ensemble, ensemble, 0.0)

    @cached_property
    def _sampler(self) -> RowSampler:
        return RowSampler(self.timeline, self.spec, self.horizon, np.random.default_rng(self.seed))

    @property
    def _network_fitter(self) -> NetworkFitter:
        return NetworkFitter(self.spec, self._sampler.series_count, self.max_iterations, self.seed)

    def _fit_linear_member(self, linear: LinearFit, prior: Plant, problem: LeastSquaresProblem) -> PlantFit:
        rows, count = problem.rows, linear.section_count
        training = replace(problem, rows=rows._replace(seen=rows.seen & rows.is_training[:, None]))
        model = training.minimize_errors(linear.model, prior, 4, 0).model
        return problem.evaluate_model(model)._replace(model=resize_model(model, self.spec, count, count, 0))

    def _continue_member(self, model: StateSpaceModel, problem: LeastSquaresProblem) -> StateSpaceModel:
        start = model
        if self.horizon:
            noise = build_rollout_noise(np.exp(model.noise.log_white_sd), self.horizon, self._sampler.series_count)
            start = problem.rescale_noise(replace(model, noise=noise))
        return replace(self._network_fitter.continue_member(problem, start).model, noise=model.noise)


def _stack_fits(fits: list[PlantFit], noise: NoiseModel) -> StateSpaceModel:
    return stack_members([replace(fit.model, noise=noise) for fit in fits])
