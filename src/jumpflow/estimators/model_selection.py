"""The fitter of `auto`: it fits the structured family that suits the data, then `imode` unless that is needless."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jumpflow.errors import LimitError, TrainingError
from jumpflow.estimation.state_space.ensemble_fit import SCREENING_OPTIONS, StateSpaceOptions
from jumpflow.estimation.study_summary import StudySummary
from jumpflow.estimators.candidate_averaging import choose_neural_weight, combine_candidates
from jumpflow.estimators.fit_result import Candidate, ComparedModel
from jumpflow.estimators.mechanistic_fit import fit_compartment_model
from jumpflow.estimators.neural_fit import fit_neural_model
from jumpflow.estimators.process_zero import broadcast_candidate, fit_on_process_zero
from jumpflow.estimators.state_space_fit import fit_state_space_model
from jumpflow.models.registry import FORECASTERS
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.mechanistic.predictor import MechanisticPredictor
from jumpflow.progress import ProgressCallback
from jumpflow.training.config import FitConfig
from jumpflow.training.distributed import all_gather_json
from jumpflow.training.profile import DataProfile
from jumpflow.training.training_data import TrainingData

MAX_STATE_SPACE_SIZE = 14  # Twice the variables plus the interventions.
MIN_STATE_SPACE_READINGS = 30
MIN_READINGS_FOR_NETWORKS = 1000
MIN_SERIES_FOR_IMODE = 3  # With fewer, it cannot learn what varies between series.
# Held-out errors relative to the better baseline's, below which a state-space model is sufficient.
SINGLE_LOG_ERROR_RATIO, DECISIVE_ERROR_RATIO = 0.5, 0.1
RIVAL_EFFORT = 0.65  # imode shares the time of one fit with the structured model.
MIN_SAMPLE_READINGS = 1000  # In the shard of streamed data that a structured model is fitted to.
MIN_SCORE_RATIO_FOR_REFIT = 0.6  # Of imode to the screening fit. A full state-space fit rarely closes a larger gap.


class _StructuredFit(NamedTuple):
    """The candidate, if a family suits the data and the options. `refit` is set if it is only a screening fit."""

    candidate: Candidate | None
    notes: list[str]
    refit: Callable[[], Candidate] | None = None


def select_model(
    definition: None, data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
) -> Candidate:
    """A `Fitter`."""
    structured, notes, refit = _fit_structured_model(data, profile, config, progress)
    candidates = {}
    if structured and not refit and (reason := _explain_sufficiency(structured, profile)):
        best, verdicts = structured, [f"Did not try imode, since {reason}."]
    else:
        neural_config = replace(config, effort=RIVAL_EFFORT if structured else 1)
        neural = fit_neural_model(FORECASTERS["imode"], data, profile, neural_config, progress)
        # In a job, each process has forecast its own shard, and only those of process 0 compare with `structured`.
        best = candidates["imode"] = broadcast_candidate(neural)
        verdicts = []
        if structured and refit and _is_competitive(structured, best):
            with contextlib.suppress(TrainingError):  # The screening fit then stands.
                structured = refit()
        if structured:
            best, verdict = combine_candidates(structured, best)
            verdicts.append(verdict)
            if isinstance(best.predictor, AveragedPredictor):
                candidates["average"] = best
    if structured:
        candidates = {"compartment" if structured.predictor.can_extrapolate else "state-space": structured} | candidates
    notes = [*notes, *(structured.result.notes if structured else []), *verdicts]
    comparisons = [*(structured.result.comparisons if structured else []), *best.result.comparisons]
    if (
        best.result.compute_error_ratio() > 1
        and not profile.spec.effects
        and len(profile.spec.variables) < MAX_STATE_SPACE_SIZE
    ):
        options = StateSpaceOptions(uses_inputs=False)
        baseline = fit_on_process_zero(fit_state_space_model, options, data, profile, config, progress)
        candidates["filter of the readings"] = baseline
        if baseline.result.compute_error_ratio() < best.result.compute_error_ratio():
            best = baseline
            notes.append(
                "That lost to the last value or the mean. Chose a filter of the readings, which gives no what-ifs."
            )
    metric = "held-out RMSE over that of the better baseline, of logarithms on a log scale"
    families = [
        ComparedModel("Families", name, metric, each.result.compute_error_ratio(), each.predictor is best.predictor)
        for name, each in candidates.items()
    ]
    return best._replace(result=replace(best.result, notes=notes, comparisons=[*dict.fromkeys(families + comparisons)]))


def _fit_structured_model(
    data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
) -> _StructuredFit:
    spec = profile.spec
    if spec.effects or config.conditioning_window:
        return _StructuredFit(None, ["Chose imode, the only family for declared effects or a conditioning window."])
    records = data.load_first_shard()
    is_drug_study, series_count, reading_count = all_gather_json(
        [StudySummary(records).is_drug_study, len(records.ids), len(records.readings)]
    )[0]
    notes = ["The data look like a drug study."] * is_drug_study
    if data.stream_count > 1:
        if reading_count < MIN_SAMPLE_READINGS:
            return _StructuredFit(
                None, ["Chose imode, since one shard of the streamed data is too small for a structured family."]
            )
        notes.append(f"The structured model is of a sample: {series_count:,} series, {reading_count:,} readings.")
    if not is_drug_study and (
        2 * len(spec.variables) + len(spec.interventions) > MAX_STATE_SPACE_SIZE
        or spec.readings < MIN_STATE_SPACE_READINGS
    ):
        return _StructuredFit(
            None, ["Chose imode, since the numbers of variables, inputs and readings suit no structured family."]
        )
    run_fitter = partial(fit_on_process_zero, data=data, profile=profile, config=config, progress=progress)
    try:
        if is_drug_study:
            return _StructuredFit(run_fitter(fit_compartment_model, None), notes)
        if series_count < MIN_SERIES_FOR_IMODE or not any(kind.impulse for kind in spec.interventions):
            return _StructuredFit(run_fitter(fit_state_space_model, None), notes)
        # imode will be fitted whatever the result, and usually wins.
        refit = partial(run_fitter, fit_state_space_model, StateSpaceOptions(max_order=SCREENING_OPTIONS.max_order))
        if reading_count < SCREENING_OPTIONS.max_row_count:  # Screening would then save little.
            return _StructuredFit(refit(), notes)
        return _StructuredFit(run_fitter(fit_state_space_model, SCREENING_OPTIONS), notes, refit)
    except (TrainingError, LimitError) as error:
        return _StructuredFit(None, [f"Chose imode, since the structured model failed: {error}"])


def _is_competitive(screening: Candidate, neural: Candidate) -> bool:
    """Return whether a full state-space fit could get any weight beside `neural`."""
    weight, score_ratios = choose_neural_weight(screening, neural)
    is_close = score_ratios.get(weight, 1) > MIN_SCORE_RATIO_FOR_REFIT
    return weight < 1 or (is_close and not neural.result.profile.spec.confounded)


def _explain_sufficiency(candidate: Candidate, profile: DataProfile) -> str | None:
    """Return why a neural model is unlikely to improve on `candidate`, or `None` if it might."""
    ratio, table = candidate.result.compute_error_ratio(), candidate.forecasts.table
    if ratio > 1:
        return None
    if isinstance(candidate.predictor, MechanisticPredictor):
        if not any(output.autocorrelated for output in candidate.predictor.population.layout.model.outputs):
            return "the residuals show no misfit that persists in time"
        return (
            "there are too few readings for its networks" if profile.spec.readings < MIN_READINGS_FOR_NETWORKS else None
        )
    # imode learns what varies between series, and jumps that depend on the state.
    series_count = table["series"].n_unique()
    has_impulses = any(kind.impulse for kind in profile.spec.interventions)
    max_ratio = (
        SINGLE_LOG_ERROR_RATIO if series_count < MIN_SERIES_FOR_IMODE else DECISIVE_ERROR_RATIO * (not has_impulses)
    )
    return f"the held-out RMSE is {ratio:.2g} times that of the better baseline" if ratio < max_ratio else None
