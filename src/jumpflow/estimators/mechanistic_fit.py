"""The fitters of the mechanistic family: for the user's equations, and for the library of drug models."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jumpflow.data.queries import build_query
from jumpflow.data.records import Records
from jumpflow.data.splits import assign_folds
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.estimation.library_search import LibrarySearch
from jumpflow.estimation.modes import solve_positive
from jumpflow.estimation.optimizer import CONVERGED, STALLED
from jumpflow.estimation.population import PopulationLayout
from jumpflow.estimation.population_fit import (
    MAX_ITERATIONS,
    SEARCH_SPREAD,
    PopulationFit,
    bind_equations,
    build_problem,
    check_has_readings,
    choose_coarse_tolerance,
    choose_fine_tolerance,
    fit_population,
)
from jumpflow.estimators.fit_result import Candidate, ComparedModel, FitResult
from jumpflow.models.mechanistic.binding import BoundModel
from jumpflow.models.mechanistic.equations import Equations
from jumpflow.prediction.backtest_cases import compute_central_width
from jumpflow.prediction.holdout import HeldOutForecasts, choose_cases
from jumpflow.prediction.mechanistic.export import export_model
from jumpflow.prediction.mechanistic.posterior import Population
from jumpflow.prediction.mechanistic.predictor import MechanisticPredictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.progress import ProgressCallback, ProgressEvent
from jumpflow.serialization.model_file import Arrays
from jumpflow.training.config import FitConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.schedule import TrainingHistory
from jumpflow.training.training_data import TrainingData

FOLD_COUNT, ORIGIN_COUNT_RANGE = 4, (96, 400)


def fit_equations(
    definition: Equations, data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
) -> Candidate:
    """A `Fitter` for the user's own equations. Of streamed data, it uses the first shard."""
    records, max_iterations = data.load_first_shard(), config.steps or MAX_ITERATIONS
    layout = bind_equations(definition, records, profile.scaler.intervention_names, profile.scaler.median_interval)
    progress(ProgressEvent("Fitting the equations", 0, 1))
    fit = fit_population(layout, records, {}, SEARCH_SPREAD, max_iterations).refine_optimum(
        choose_fine_tolerance(len(records.ids)), max_iterations
    )
    return _complete_fit(fit, records, profile, config, [])


def fit_compartment_model(
    definition: None, data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
) -> Candidate:
    """A `Fitter` that searches the library. Of streamed data, it uses the first shard."""
    records, names = data.load_first_shard(), profile.scaler.variable_names
    directions = {names[effect.variable]: effect.sign for effect in profile.spec.effects}
    search = LibrarySearch(records, profile.scaler.median_interval, directions, config.seed, progress)
    model, fit = search.find_model()
    note = f"Chose from {len(search.trials)} fits of library models: {model.describe_structure()}."
    fit = fit.refine_optimum(choose_coarse_tolerance(fit.problem), config.steps or MAX_ITERATIONS)
    population = Population(fit.layout, fit.theta, np.zeros(0), fit.problem.study.network_scales)
    for line in [
        "Its equations, which `jumpflow export` writes to a file:",
        *export_model(population, "toml").splitlines(),
    ]:
        progress(ProgressEvent(line))
    candidate = _complete_fit(fit, records, profile, config, [note])
    chosen = [*search.stage_results, model]
    comparisons = [
        ComparedModel(
            name, trial.describe_variant(), "-2 log evidence", 2 * float(loss), any(trial is kept for kept in chosen)
        )
        for name, trial, loss in search.trials
        if math.isfinite(loss)
    ]
    return candidate._replace(result=replace(candidate.result, comparisons=comparisons))


def continue_mechanistic_fit(
    previous: MechanisticPredictor, absent_fraction: float, records: Records, profile: DataProfile, config: FitConfig
) -> Candidate:
    """Fit the equations of `previous` from its estimates.

    Args:
        absent_fraction: Of the readings of `previous`, those that `records` lack. That fraction of the information in
            its estimates becomes a normal prior.
    """
    population, layout = previous.population, previous.population.layout
    problem = build_problem(layout, records, population.network_scales)
    check_has_readings(problem)
    if absent_fraction:
        free = np.ix_(layout.is_free, layout.is_free)
        information = np.zeros_like(population.covariance)
        values, vectors = np.linalg.eigh(np.linalg.inv(population.covariance[free]) - problem.prior_precision[free])
        information[free] = absent_fraction * vectors * np.maximum(values, 0) @ vectors.T
        # With the layout's own prior, the optimum without new readings is then the earlier estimate.
        prior_gradient = absent_fraction * layout.prior[1] * (population.theta - layout.prior[0])
        mean = population.theta + np.linalg.pinv(information, 1e-12, hermitian=True) @ prior_gradient
        problem = replace(problem, earlier=(mean, information))
    fit = PopulationFit.from_start(problem, population.theta).refine_optimum(
        choose_fine_tolerance(len(records.ids)), config.steps or MAX_ITERATIONS
    )
    return _complete_fit(fit, records, profile, config, [])


def restore_mechanistic_model(profile: DataProfile, saved: dict[str, Any], arrays: Arrays) -> MechanisticPredictor:
    """The inverse of `MechanisticPredictor.export_state`."""
    model = saved["layout"]["model"]
    layout = PopulationLayout(
        **saved["layout"] | {"model": BoundModel(**model | {"equations": Equations.from_dict(model["equations"])})}
    )
    population = Population(layout, *(arrays[f"['{name}']"] for name in ("theta", "covariance", "network_scales")))
    return MechanisticPredictor(profile, population, saved["seed"], saved["statistics"])


def _complete_fit(
    fit: PopulationFit, records: Records, profile: DataProfile, config: FitConfig, notes: list[str]
) -> Candidate:
    population = Population(fit.layout, fit.theta, fit.estimate_covariance(), fit.problem.study.network_scales)
    predictor = MechanisticPredictor(profile, population, config.seed, _compute_statistics(fit))
    notes = [*notes, _describe_convergence(fit)]
    if dropped_count := len(records.expand_replicates()) - len(fit.problem.study.readings.time):
        notes.append(f"Left out {dropped_count:,} readings of a concentration from before the first dose.")
    for number, sd in enumerate(fit.layout.network_sds, 1):
        notes.append(f"nn term {number} is " + ("in use." if sd else "0, since the data do not support it."))
    forecasts = _forecast_held_out(fit, predictor, records, config)
    objective = config.objective.replace("auto", "filter")
    reason = "by the marginal likelihood, which suits either"
    errors = forecasts.compute_errors(profile.scaler)
    return Candidate(predictor, FitResult(profile, objective, reason, TrainingHistory(), errors, notes), forecasts)


def _describe_convergence(fit: PopulationFit) -> str:
    optimum = fit.optimum
    summary = f"-2 log likelihood {2 * optimum.evaluation.loss:,.3f}."
    if optimum.status == CONVERGED:
        return f"Converged: {summary}"
    cause = (
        "no step improves, as happens at a kink in the likelihood"
        if optimum.status == STALLED
        else "it reached the iteration limit"
    )
    return (
        f"Not converged, since {cause}: {summary} The gradient suggests that it could fall by {optimum.remaining:.2g}."
    )


def _compute_statistics(fit: PopulationFit) -> dict[str, float]:
    layout, evaluation, readings = fit.layout, fit.optimum.evaluation, fit.problem.study.readings
    deviance = 2 * evaluation.loss
    count = int(layout.is_free.sum())
    effects = evaluation.modes.effects[np.unique(readings.subject)]
    statistics = {}
    for column, index in enumerate(layout.find_entries("sd") if len(effects) > 1 else []):
        name = layout.model.structure.parameters[layout.entries[index].position][0]
        statistics[f"shrinkage({name})"] = float(1 - effects[:, column].std(ddof=1) / np.exp(fit.theta[index]))
    return statistics | {
        "minus_two_log_likelihood": deviance,
        "aic": deviance + 2 * count,
        "bic": deviance + math.log(len(readings.time)) * count,
        "subjects": float(len(effects)),
        "converged": float(fit.optimum.status == CONVERGED),
    }


def _forecast_held_out(
    fit: PopulationFit, predictor: MechanisticPredictor, records: Records, config: FitConfig
) -> HeldOutForecasts:
    scaler, horizon = predictor.profile.scaler, predictor.profile.spec.horizon
    timeline = build_timeline(records, scaler, "float64")
    fold, thetas = _hold_out_folds(fit, records, timeline, np.random.default_rng([config.seed, 0, 0]))
    count = int(np.clip(len(records.readings) / 4, *ORIGIN_COUNT_RANGE))
    is_new = True if config.known_times is None else timeline.time > config.known_times[timeline.series]
    origin, target = choose_cases(timeline, (fold < len(thetas)) & is_new, horizon, None, config.seed, count)
    mean, sd = np.empty((2, len(target), len(scaler.variables)))
    for number, theta in enumerate(thetas):
        cases = fold[target] == number
        query = build_query(records, timeline.series[target[cases]], timeline.time[target[cases]])
        cutoff = np.where(timeline.is_observed[origin[cases]], timeline.time[origin[cases]], -np.inf)
        distribution = replace(predictor, population=replace(predictor.population, theta=theta)).predict(
            PredictionRequest(records, query, cutoff)
        )
        width = compute_central_width(scaler, distribution)
        mean[cases] = scaler.encode_values(distribution.point)
        sd[cases] = np.maximum(width, 1e-3) / 2
    return HeldOutForecasts.from_cases(timeline, origin, target, mean, sd)


def _hold_out_folds(
    fit: PopulationFit, records: Records, timeline: Timeline, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each row's fold, and the parameters fitted without each of the first folds.

    Leaving out subjects is approximated by one scoring step from the full fit. With too few, the last quarter of each
    series is left out instead, and the model is fitted again.
    """
    if records.readings["id"].n_unique() < 2 * FOLD_COUNT:
        cutoffs = records.compute_time_quantiles(0.75)
        return (timeline.time <= cutoffs[timeline.series]).astype(int), [
            fit.refit_records(records.truncate_series(cutoffs)).theta
        ]
    fold, derivatives = assign_folds(timeline, FOLD_COUNT, math.inf, rng), fit.optimum.derivatives
    is_free, precision, thetas = fit.layout.is_free, fit.problem.prior_precision, []
    for number in range(FOLD_COUNT):
        is_held_out = fold[timeline.starts] == number
        information = (
            (derivatives.information - precision) * (1 - is_held_out.mean()) + precision + np.diag(fit.problem.metric)
        )
        thetas.append(fit.theta.copy())
        thetas[-1][is_free] += solve_positive(
            information[np.ix_(is_free, is_free)], derivatives.scores[is_held_out].sum(0)[is_free]
        )
    return fold, thetas
