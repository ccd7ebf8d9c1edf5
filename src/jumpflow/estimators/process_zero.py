"""Fitters that run in one process of a job, whose result every process receives."""

import base64
from dataclasses import asdict
from typing import Any

import jax
import polars as pl
import safetensors.numpy

from jumpflow.errors import JumpflowError, TrainingError
from jumpflow.estimators.fit_result import Candidate, FitResult, Fitter
from jumpflow.estimators.restoration import restore_predictor
from jumpflow.prediction.holdout import HeldOutForecasts
from jumpflow.progress import ProgressCallback
from jumpflow.serialization.model_file import flatten_arrays, rebuild_dataclass
from jumpflow.training.config import FitConfig
from jumpflow.training.distributed import all_gather_json
from jumpflow.training.profile import DataProfile
from jumpflow.training.training_data import TrainingData


def fit_on_process_zero(
    fitter: Fitter,
    definition: Any,
    data: TrainingData,
    profile: DataProfile,
    config: FitConfig,
    progress: ProgressCallback,
) -> Candidate:
    """Call `fitter` in process 0 alone, and return its candidate everywhere. It must not communicate with the others.

    Raises:
        TrainingError: In every process of a job, if `fitter` raises a `JumpflowError`.
    """
    if jax.process_count() == 1:
        return fitter(definition, data, profile, config, progress)
    candidate, message = None, None
    if jax.process_index() == 0:
        try:
            candidate = fitter(definition, data, profile, config, progress)
        except JumpflowError as error:
            message = error.template
    if message := all_gather_json(message)[0]:
        raise TrainingError(message)
    return broadcast_candidate(candidate)


def broadcast_candidate(candidate: Candidate | None) -> Candidate:
    """Return process 0's `candidate` in every process. The others may pass `None`."""
    if candidate and jax.process_count() == 1:
        return candidate
    message = all_gather_json(_encode_candidate(candidate) if candidate and jax.process_index() == 0 else None)[0]
    result = rebuild_dataclass(FitResult, message["result"])
    arrays = safetensors.numpy.load(base64.b64decode(message["arrays"]))
    predictor = restore_predictor(None, result.profile, message["model"], arrays)
    return Candidate(predictor, result, HeldOutForecasts(pl.DataFrame(message["forecasts"])))


def _encode_candidate(candidate: Candidate) -> dict[str, Any]:
    model, tree = candidate.predictor.export_state()
    return {
        "model": model,
        "arrays": base64.b64encode(safetensors.numpy.save(flatten_arrays(tree))).decode(),
        "result": asdict(candidate.result),
        "forecasts": candidate.forecasts.table.to_dict(as_series=False),
    }
