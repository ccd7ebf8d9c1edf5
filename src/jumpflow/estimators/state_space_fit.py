"""The fitter of the state-space family."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jumpflow import limits
from jumpflow.core.parameters import stack_members
from jumpflow.data.splits import assign_folds
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.estimation.state_space.ensemble_fit import (
    NETWORK_STEP,
    StateSpaceFit,
    StateSpaceFitter,
    StateSpaceOptions,
)
from jumpflow.estimation.state_space.held_out_forecasts import forecast_members
from jumpflow.estimation.state_space.least_squares import SMALL_READING_COUNT
from jumpflow.estimation.state_space.noise_estimation import restrain_noise
from jumpflow.estimation.state_space.subject_effects import adapt_to_new_series
from jumpflow.estimators.fit_result import Candidate, FitResult
from jumpflow.estimators.neural_fit import choose_objective
from jumpflow.models.state_space.model import GAIN, StateSpaceModel
from jumpflow.prediction.ensemble.calibration import IntervalCalibration
from jumpflow.prediction.ensemble.holdout import calibrate_intervals
from jumpflow.prediction.ensemble.predictor import EnsembleConfig
from jumpflow.prediction.ensemble.sampling import SamplingConfig
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.prediction.holdout import HeldOutForecasts
from jumpflow.prediction.state_space_predictor import StateSpacePredictor
from jumpflow.progress import ProgressCallback
from jumpflow.serialization.model_file import Arrays, rebuild_dataclass, restore_arrays
from jumpflow.training.config import FitConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.schedule import TrainingHistory
from jumpflow.training.training_data import TrainingData

MEMBER_COUNT = 4  # Twice as many on small data.
MIN_SAMPLED_GAIN_SD, GAIN_SAMPLE_COUNT = 0.02, 4
MAX_DISAGREEMENT_FRACTION = 0.5


def fit_state_space_model(
    definition: StateSpaceOptions | None,
    data: TrainingData,
    profile: DataProfile,
    config: FitConfig,
    progress: ProgressCallback,
) -> Candidate:
    """A `Fitter`. Of streamed data, it uses the first shard."""
    options, initial = definition or StateSpaceOptions(), config.initial_ensemble
    spec = replace(profile.spec, hidden=profile.spec.hidden or options.max_order)
    member_count = config.member_count or MEMBER_COUNT * (2 if spec.readings < SMALL_READING_COUNT else 1)
    objective, reason = choose_objective(config.objective, "auto", profile)
    horizon = spec.horizon if objective == "rollout" else None
    if options.uses_inputs:
        size = 2 * len(spec.variables) + len(spec.interventions)
        limits.check_limit(
            "variables and inputs of a state-space model", size, "Each variable counts twice. Keep fewer."
        )
    else:
        profile = replace(profile, support=replace(profile.support, varied=[False] * len(spec.interventions)))
    timeline = build_timeline(data.load_first_shard(), profile.scaler, "float64", with_run_in=True)
    options = options._replace(allows_network=_allows_network(options, timeline, initial))

    def assign_member_folds(timeline: Timeline) -> np.ndarray:
        rng = np.random.default_rng([config.seed, 0, 0])
        return assign_folds(timeline, member_count, spec.horizon, rng, config.known_times)

    stepped = timeline.insert_solver_steps(NETWORK_STEP if options.allows_network else None)
    fitter = StateSpaceFitter(stepped, assign_member_folds(stepped), spec, horizon, options, config.steps, config.seed)
    fit = fitter.fit_members(member_count, progress) if initial is None else fitter.continue_members(initial, progress)
    width = fit.ensemble.plant.hidden_bias.shape[-1]
    timeline = stepped if width else timeline
    fold = assign_member_folds(timeline)
    sampling = _choose_sampling(fit.ensemble, config.seed)
    ensemble, calibration, forecasts = _calibrate_ensemble(
        fit, timeline, fold, spec.horizon, replace(config, objective=objective), sampling
    )
    ensemble = adapt_to_new_series(ensemble, timeline, fold, recenters=initial is None)
    if sampling.sample_count == 1:  # The gains may vary enough only now.
        sampling = _choose_sampling(ensemble, config.seed)
    fold_count = max(int(fold.max()) + 1, 2)
    settings = EnsembleConfig(NETWORK_STEP if width else None, sampling, calibration, fold_count, "float64")
    network = f"a network of {width} units" if width else "no network"
    if width and initial is None:
        network += f", which lowers the held-out error by {-np.expm1(-fit.network_gain):.0%}"
    notes = [f"State-space model of order {ensemble.order}, with {network}."] if options.uses_inputs else []
    result = FitResult(profile, objective, reason, TrainingHistory(), forecasts.compute_errors(profile.scaler), notes)
    return Candidate(StateSpacePredictor(profile, ensemble, settings), result, forecasts)


def restore_state_space_model(profile: DataProfile, saved: dict[str, Any], arrays: Arrays) -> StateSpacePredictor:
    """The inverse of `StateSpacePredictor.export_state`."""
    template = stack_members(
        [StateSpaceModel.build(profile.spec, saved["order"], saved["width"])] * saved["member_count"]
    )
    return StateSpacePredictor(
        profile, restore_arrays(template, arrays), rebuild_dataclass(EnsembleConfig, saved["config"])
    )


def _allows_network(options: StateSpaceOptions, timeline: Timeline, initial: StateSpaceModel | None) -> bool:
    """Long gaps are not divided into steps for a network, which then stays off."""
    if initial is not None:
        return bool(initial.plant.hidden_bias.size)
    has_short_gaps = timeline.elapsed.sum() < 4 * NETWORK_STEP * len(timeline.time)
    return bool(options.uses_inputs and options.allows_network and has_short_gaps)


def _choose_sampling(ensemble: StateSpaceModel, seed: int) -> SamplingConfig:
    """A subject's gains are sampled only if they vary."""
    gain_sd = np.exp(ensemble.noise.log_sd[:, GAIN])
    sample_count = GAIN_SAMPLE_COUNT if gain_sd.max() > MIN_SAMPLED_GAIN_SD else 1
    return SamplingConfig("nothing", sample_count, seed, np.eye(gain_sd.shape[1]).tolist())


def _calibrate_ensemble(
    fit: StateSpaceFit,
    timeline: Timeline,
    fold: np.ndarray,
    horizon: float,
    config: FitConfig,
    sampling: SamplingConfig,
) -> tuple[StateSpaceModel, IntervalCalibration, HeldOutForecasts]:
    """Return the ensemble with the noise model that validates best, its calibration and its held-out forecasts."""
    ensemble, validated, _ = fit
    draws = sampling.sample_random_effect_noise(count_members(ensemble))
    calibrate_members = partial(
        calibrate_intervals,
        timeline=timeline,
        fold=fold,
        horizon=horizon,
        config=config,
        sampling=sampling,
        forecast_members=lambda members, rows, queries, owner, _: forecast_members(
            members, rows, queries, owner, draws
        ),
    )
    noises = [ensemble.noise]
    if config.objective == "rollout" and sampling.sample_count > 1:
        # A filter that is best for the next reading can overreact to a series' first readings, and be poor far ahead.
        noises.append(restrain_noise(ensemble.noise))
    results = [
        calibrate_members(replace(validated, noise=noise), max_disagreement=MAX_DISAGREEMENT_FRACTION)
        for noise in noises
    ]
    best = int(np.argmin([forecasts.compute_crps().mean() for _, forecasts in results]))
    ensemble = replace(ensemble, noise=noises[best])
    calibration, forecasts = results[best]
    if not np.array_equal(ensemble.plant.intercept, validated.plant.intercept):
        # The refitted members' errors on new data lie between those on their own rows and the held-out errors.
        calibration, refitted = calibrate_members(ensemble)
        ratio = max(forecasts.compute_crps().mean() / refitted.compute_crps().mean(), 1)
        calibration = replace(calibration, factor=(np.sqrt(ratio) * np.array(calibration.factor)).tolist())
    return ensemble, calibration, forecasts
