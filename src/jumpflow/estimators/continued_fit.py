"""Continuing the fit of any family on more data, with its structure and scales unchanged."""

from dataclasses import replace

import numpy as np

from jumpflow.data.fingerprints import find_known_times
from jumpflow.data.scaling import DataScaler
from jumpflow.errors import JumpflowError, TableError, cite_parameter
from jumpflow.estimation.state_space.ensemble_fit import StateSpaceOptions
from jumpflow.estimators.candidate_averaging import average_forecasts, join_forecasts
from jumpflow.estimators.fit_result import Candidate, FitResult
from jumpflow.estimators.mechanistic_fit import continue_mechanistic_fit
from jumpflow.estimators.neural_fit import fit_neural_model
from jumpflow.estimators.state_space_fit import fit_state_space_model
from jumpflow.formatting import format_name_list
from jumpflow.models.registry import Recipe
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.ensemble.predictor import EnsemblePredictor
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.prediction.holdout import HeldOutForecasts
from jumpflow.prediction.mechanistic.predictor import MechanisticPredictor
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.state_space_predictor import StateSpacePredictor
from jumpflow.progress import ProgressCallback
from jumpflow.training.config import FitConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.training_data import TrainingData

MIN_NEW_READINGS = 20  # For an ensemble, which can validate on new readings only.
MIN_CALIBRATION_CASES = 100
NEURAL_EFFORT = 0.2


def continue_fit(
    predictor: Predictor,
    result: FitResult,
    recipe: Recipe,
    data: TrainingData,
    config: FitConfig,
    progress: ProgressCallback,
) -> Candidate:
    """Continue from `predictor`, whose fit gave `result`. `recipe` is that of its neural part, if it has one.

    `data` may hold the earlier readings too. Ensembles trained on those, so they hold out only the others.
    """
    previous, records = result.profile, data.load_first_shard()
    _check_names(previous.scaler, data.scaler)
    known_times, known_count = find_known_times(records, previous.series_hashes or [])
    new_count = len(records.readings) + len(records.outliers) - known_count
    if new_count < MIN_NEW_READINGS and not isinstance(predictor, MechanisticPredictor):
        raise JumpflowError(
            f"The tables hold {new_count} readings that the model of {cite_parameter('init')} has not seen, and it "
            f"needs {MIN_NEW_READINGS} to validate on. Forecasts use new readings without a fit."
        )
    profile = previous.extend_with_data(data, new_count)
    data = replace(data, scaler=previous.scaler)
    absent_fraction = max(1 - known_count / previous.total_reading_count, 0) * (previous.series_hashes is not None)
    config = replace(config, objective=result.objective, known_times=known_times, effort=NEURAL_EFFORT)

    def continue_part(part: Predictor, config: FitConfig) -> Candidate:
        if isinstance(part, MechanisticPredictor):
            return continue_mechanistic_fit(part, absent_fraction, records, profile, config)
        assert isinstance(part, EnsemblePredictor)
        config = replace(config, initial_ensemble=part.ensemble, member_count=count_members(part.ensemble))
        if isinstance(part, StateSpacePredictor):
            uses_inputs = bool(np.any(part.ensemble.plant.output_weight) or np.any(part.ensemble.plant.feedthrough))
            candidate = fit_state_space_model(StateSpaceOptions(uses_inputs), data, profile, config, progress)
        else:
            candidate = fit_neural_model(recipe, data, profile, config, progress)
        return _keep_calibration(candidate, part)

    if isinstance(predictor, AveragedPredictor):
        first, second = (continue_part(part, config) for part in (predictor.structured, predictor.neural))
        cases = join_forecasts(first.forecasts, second.forecasts)
        forecasts = HeldOutForecasts(average_forecasts(predictor.weight, cases)) if len(cases) else second.forecasts
        notes = [*first.result.notes, f"An average with {predictor.weight:.0%} of imode."]
        candidate = Candidate(
            replace(predictor, structured=first.predictor, neural=second.predictor),
            replace(second.result, held_out=forecasts.compute_errors(profile.scaler), notes=notes),
            forecasts,
        )
    else:
        is_mechanistic = isinstance(predictor, MechanisticPredictor)
        candidate = continue_part(predictor, replace(config, known_times=None) if is_mechanistic else config)
    notes = [_describe_data(previous, known_count, new_count), *candidate.result.notes]
    reason = candidate.result.objective_reason.replace("as requested", "as in the initial model")
    return candidate._replace(result=replace(candidate.result, objective_reason=reason, notes=notes))


def _check_names(expected: DataScaler, actual: DataScaler) -> None:
    """The reader has already refused the names that `expected` lacks."""
    for kind, expected_names, names in (
        ("variable", expected.variable_names, actual.variable_names),
        ("intervention", expected.intervention_names, actual.intervention_names),
    ):
        if absent := [name for name in expected_names if name not in names]:
            raise TableError(
                f"The tables lack the {kind} {format_name_list(absent)}, which the model of {cite_parameter('init')} "
                "has. Include the earlier tables too, or fit afresh."
            )


def _keep_calibration(candidate: Candidate, previous: EnsemblePredictor) -> Candidate:
    """Keep the earlier fold count, which scales the members' disagreement, and the calibration if cases are few."""
    predictor = candidate.predictor
    assert isinstance(predictor, EnsemblePredictor)
    calibration = (previous if len(candidate.forecasts.table) < MIN_CALIBRATION_CASES else predictor).config.calibration
    config = replace(predictor.config, calibration=calibration, fold_count=previous.config.fold_count)
    return candidate._replace(predictor=replace(predictor, config=config))


def _describe_data(previous: DataProfile, known_count: int, new_count: int) -> str:
    if previous.series_hashes is None:
        return "The initial model has no hashes of its readings. If the tables hold any, held-out errors are too low."
    return (
        f"Continued from a fitted model, with {new_count:,} new readings and {known_count:,} of its "
        f"{previous.total_reading_count:,} earlier ones."
    )
