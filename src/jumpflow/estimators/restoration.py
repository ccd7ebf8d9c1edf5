"""Restoring each model family from its saved form."""

from typing import Any

from jumpflow.estimators.mechanistic_fit import restore_mechanistic_model
from jumpflow.estimators.neural_fit import restore_neural_model
from jumpflow.estimators.state_space_fit import restore_state_space_model
from jumpflow.models.registry import FORECASTERS
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.predictor import Predictor
from jumpflow.serialization.model_file import Arrays
from jumpflow.training.profile import DataProfile


def restore_predictor(definition: Any, profile: DataProfile, saved: dict[str, Any], arrays: Arrays) -> Predictor:
    """The inverse of `Predictor.export_state`. `definition` is the one that `resolve_model` returns."""
    if saved["family"] == "average":
        parts = [
            restore_predictor(
                None, profile, part, {key[3:]: array for key, array in arrays.items() if key.startswith(f"[{index}]")}
            )
            for index, part in enumerate(saved["parts"])
        ]
        return AveragedPredictor(parts[0], parts[1], saved["weight"], saved["width_factor"])
    if saved["family"] == "state-space":
        return restore_state_space_model(profile, saved, arrays)
    if saved["family"] == "mechanistic":
        return restore_mechanistic_model(profile, saved, arrays)
    return restore_neural_model(definition or FORECASTERS["imode"], profile, saved, arrays)
