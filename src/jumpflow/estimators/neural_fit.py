"""The fitter of the neural family: choose the objective, train an ensemble, and calibrate it."""

from dataclasses import replace
from typing import Any

import numpy as np

from jumpflow.estimators.fit_result import Candidate, FitResult
from jumpflow.models.registry import Recipe
from jumpflow.prediction.ensemble.holdout import calibrate_intervals, estimate_innovation_correlation
from jumpflow.prediction.ensemble.predictor import EnsembleConfig, EnsemblePredictor
from jumpflow.prediction.ensemble.sampling import SamplingConfig
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.progress import ProgressCallback, ProgressEvent
from jumpflow.serialization.model_file import Arrays, rebuild_dataclass, restore_arrays
from jumpflow.training.config import FitConfig
from jumpflow.training.distributed import broadcast_from_process_zero
from jumpflow.training.minibatch_fitter import EnsembleFit, fit_ensemble
from jumpflow.training.profile import DataProfile
from jumpflow.training.training_data import TrainingData


def fit_neural_model(
    definition: Recipe, data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
) -> Candidate:
    """A `Fitter`. Of streamed data, the first shard calibrates the intervals."""
    objective, reason = choose_objective(config.objective, definition.objective, profile)
    progress(ProgressEvent(f"Objective: {objective}, {reason}."))
    fit = fit_ensemble(definition, data, profile.spec, replace(config, objective=objective), progress)
    sampling = _choose_sampling(definition, objective, fit, config.seed)
    calibration, forecasts = calibrate_intervals(
        fit.ensemble, fit.timeline, fit.fold, profile.spec.horizon, config, sampling
    )
    fold_count = max(int(fit.fold.max()) + 1, 2)
    settings = EnsembleConfig(
        definition.step, sampling, calibration, fold_count, definition.dtype, definition.uses_clock
    )
    result = broadcast_from_process_zero(
        FitResult(profile, objective, reason, fit.history, forecasts.compute_errors(profile.scaler))
    )
    return Candidate(EnsemblePredictor(profile, fit.ensemble, broadcast_from_process_zero(settings)), result, forecasts)


def restore_neural_model(
    recipe: Recipe, profile: DataProfile, saved: dict[str, Any], arrays: Arrays
) -> EnsemblePredictor:
    """The inverse of `EnsemblePredictor.export_state`."""
    ensemble = restore_arrays(recipe.build_ensemble(profile.spec, saved["member_count"], 0), arrays)
    return EnsemblePredictor(profile, ensemble, rebuild_dataclass(EnsembleConfig, saved["config"]))


def choose_objective(requested: str, prescribed: str, profile: DataProfile) -> tuple[str, str]:
    """Return the objective and the reason for it, given the user's choice and the model's. Either may be `auto`."""
    evidence, is_confounded = profile.describe_confounding(), profile.spec.confounded
    if requested == prescribed == "auto":
        return "filter" if is_confounded else "rollout", f"since {evidence}"
    objective, reason = (
        (prescribed, "as in this model's source") if requested == "auto" else (requested, "as requested")
    )
    warning = f"; but {evidence}, so its what-ifs will be biased" if is_confounded and objective == "rollout" else ""
    return objective, reason + warning


def _choose_sampling(recipe: Recipe, objective: str, fit: EnsembleFit, seed: int) -> SamplingConfig:
    member_count = count_members(fit.ensemble)
    identity = np.eye(fit.timeline.seen.shape[1]).tolist()
    if objective == "filter":
        correlation = estimate_innovation_correlation(fit.ensemble, fit.timeline).tolist()
        return SamplingConfig("samples", max(64 // member_count * 2, 8), seed, correlation)
    if recipe.feeds_back:
        return SamplingConfig("mean", 1, seed, identity)
    return SamplingConfig("nothing", max(16 // member_count * 2, 8), seed, identity)
