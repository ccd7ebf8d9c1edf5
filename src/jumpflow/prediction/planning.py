"""Plans that keep variables at their targets: the checks on the request, and the risk of the result."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.data.dose_support import RANGE_TOLERANCE
from jumpflow.data.names import find_name_index
from jumpflow.data.plans import apply_plan
from jumpflow.data.time_axis import Span, TimeAxis
from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.dose_optimizer import Correction, PlanSolution, optimize_doses
from jumpflow.prediction.plan_objective import InputObjective, OutputObjective, PlanSettings
from jumpflow.prediction.predictor import DoseVariables, Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.status import DIVERGED, find_cautions, select_status
from jumpflow.prediction.targets import Ranges, parse_ranges

MAX_DOSES, MAX_QUERIES_PER_SERIES = 500, 5000
MAX_CHECKED_SERIES = 128  # Whether an effect is established depends on a mean over series, which a sample gives.


class DoseBounds(NamedTuple):
    """The finite bounds of one intervention's doses: of amounts if `is_impulse`, else of a held rate."""

    kind: int
    low: float
    high: float
    is_impulse: bool


class Planner:
    """Chooses plans. For a single series, each search starts from the previous plan, and skips the checks it passed."""

    def __init__(self, predictor: Predictor, previous_plan: pl.DataFrame | None = None):
        self.predictor, self.previous_plan = predictor, previous_plan
        self._correction: Correction | None = None
        self._established: set[tuple[bytes, bytes]] = set()

    def choose_plan(self, request: PredictionRequest, settings: PlanSettings) -> tuple[pl.DataFrame, PredictionRequest]:
        """Return the table that `Forecaster.plan` documents, and `request` under that plan."""
        predictor, profile = self.predictor, self.predictor.profile
        variables = _build_dose_variables(predictor, request, settings.dose, settings.dose_at)
        outputs = OutputObjective.from_settings(profile, request, settings)
        inputs = InputObjective.from_settings(profile, request, variables, settings)
        is_targeted = np.isin(np.arange(len(profile.scaler.variables)), outputs.variable)
        key = np.unique(variables.kind[variables.high > variables.low]).tobytes(), is_targeted.tobytes()
        if key not in self._established:
            check_effects_established(predictor, request, variables, is_targeted)
            self._established.add(key)
        start = self._shift_previous_plan(request, variables, inputs.recorded)
        search_request = replace(request, context=None)  # Only the status needs the context.
        solution = optimize_doses(predictor, search_request, variables, outputs, inputs, start, self._correction)
        if request.context is not None:
            context = apply_plan(request.context, solution.plan)
            solution = solution._replace(request=replace(solution.request, context=context))
        self.previous_plan, self._correction = solution.plan, solution.correction
        return _tabulate_plan(predictor, solution, outputs, is_targeted), solution.request

    def _shift_previous_plan(
        self, request: PredictionRequest, variables: DoseVariables, recorded: np.ndarray
    ) -> np.ndarray | None:
        """Return the rates that the previous plan holds at the new dose times. Impulses start as in a first search."""
        if self.previous_plan is None or variables.is_impulse.any():
            return None
        start, times = recorded.copy(), request.records.origin_times[0] + variables.time
        for (name,), rows in self.previous_plan.drop_nulls("rate").group_by("name"):
            index = np.searchsorted(rows["time"].to_numpy(), times + TIME_TOLERANCE * np.abs(times), "right") - 1
            is_held = (variables.kind == self.predictor.profile.scaler.intervention_names.index(name)) & (index >= 0)
            start[0, is_held] = rows["rate"].to_numpy()[index[is_held]]
        return start


def parse_dose_bounds(predictor: Predictor, dose: Ranges, duration: float = 1) -> list[DoseBounds]:
    """Return the bounds in `dose`, or raise an error if the model cannot answer for them.

    A bound that is left out is the extreme of the training doses. Those of a rate are its totals over `duration`.
    """
    support, scaler, parsed = predictor.profile.support, predictor.profile.scaler, {}
    for name, low, high in parse_ranges(dose, "dose"):
        kind = find_name_index(name, scaler.intervention_names, "intervention", "dose")
        if kind in parsed:
            raise JumpflowError(f"{cite_parameter('dose')} gives {name} two ranges. Keep one.")
        is_impulse = bool(scaler.has_impulses[kind])
        unit = scaler.dose_units[kind] * (1 if is_impulse else duration)
        minimum, maximum = (
            float(f"{extreme[0 if is_impulse else 1][kind] * unit:.6g}") for extreme in (support.low, support.high)
        )
        low, high = low if np.isfinite(low) else min(minimum, high), high if np.isfinite(high) else max(maximum, low)
        is_outside = low < minimum - RANGE_TOLERANCE * abs(minimum) or high > maximum + RANGE_TOLERANCE * abs(maximum)
        # Structure extrapolates to other sizes of dose, but a dose of the opposite sign has no meaning for a drug.
        is_opposite_sign = low < 0 <= minimum or high > 0 >= maximum
        if is_outside and (is_opposite_sign or not predictor.extrapolates_doses):
            raise JumpflowError(
                f"{cite_parameter('dose')}: training saw only {minimum:.4g}..{maximum:.4g} of {name}. "
                "Keep the bounds within that."
            )
        parsed[kind] = DoseBounds(kind, low, high, is_impulse)
    return list(parsed.values())


def parse_spans(spans: Span | Iterable[Span] | None, axis: TimeAxis, parameter: str) -> list[float]:
    """Return the distinct values of none, one or several spans, in increasing order."""
    spans = spans if isinstance(spans, Iterable) and not isinstance(spans, str) else [] if spans is None else [spans]
    return sorted({axis.parse_span(span, parameter, allow_zero=True) for span in spans})


def check_effects_established(
    predictor: Predictor, request: PredictionRequest, variables: DoseVariables, is_targeted: np.ndarray
) -> None:
    """Each intervention needs a declared effect on a target, or one whose sign the data determine for these series."""
    profile, names = predictor.profile, predictor.profile.scaler.intervention_names
    series_count = len(request.records.ids)
    request = request.select_series(np.arange(0, series_count, math.ceil(series_count / MAX_CHECKED_SERIES)))
    for kind in np.unique(variables.kind[variables.high > variables.low]):
        declared = [
            effect for effect in profile.spec.effects if effect.intervention == kind and is_targeted[effect.variable]
        ]
        if any(effect.size or profile.support.varied[kind] for effect in declared):
            continue
        reason = "it never varied independently in training"
        if profile.support.varied[kind]:
            levels = variables.low, np.where(variables.kind == kind, variables.high, variables.low)
            requests = [request.apply_plan(variables.build_plan(request.records, names, values)) for values in levels]
            contrast = predictor.compare_plans(requests, 0.9)[1]
            reason = "one member cannot estimate its uncertainty"
            if contrast.model_deviations is not None:
                margin = np.linalg.norm(contrast.model_deviations.mean(0), axis=-1)
                if (np.abs(contrast.difference.mean(0)) > margin)[is_targeted].any():
                    continue
                reason = "the data leave its sign uncertain"
        declaration = cite_parameter("effects", [f"{names[kind]} raises|lowers VARIABLE by SIZE"])
        raise JumpflowError(
            f"The effect of {names[kind]} on the target is not established: {reason}. "
            f"If you know it, fit again with {declaration}."
        )


def _build_dose_variables(
    predictor: Predictor, request: PredictionRequest, dose: Ranges, dose_at: Iterable[Span] | None
) -> DoseVariables:
    bounds = parse_dose_bounds(predictor, dose)
    times = parse_spans(dose_at, request.records.time_axis, "dose_at") or [0.0]
    query_count = len(request.series) // len(request.records.ids)
    if len(bounds) * len(times) > MAX_DOSES or query_count > MAX_QUERIES_PER_SERIES:
        raise JumpflowError(
            f"A plan has at most {MAX_DOSES} doses and {MAX_QUERIES_PER_SERIES:,} output times. "
            f"Shorten {cite_parameter('dose_at')} or {cite_parameter('horizon')}, or raise {cite_parameter('step')}."
        )
    if times[-1] >= request.time[query_count - 1] - request.records.origin_times[0]:
        raise JumpflowError(
            f"{cite_parameter('dose_at')} needs times before the end of {cite_parameter('horizon')}, "
            "counted from the last reading."
        )
    rows = [(kind, time, low, high, is_impulse) for kind, low, high, is_impulse in bounds for time in times]
    return DoseVariables(*map(np.array, zip(*rows, strict=True)))


def _tabulate_plan(
    predictor: Predictor, solution: PlanSolution, outputs: OutputObjective, is_targeted: np.ndarray
) -> pl.DataFrame:
    records, distribution, plan = solution.request.records, solution.distribution, solution.plan
    low, high = (np.full(distribution.point.shape, bound) for bound in (-np.inf, np.inf))
    for term, variable in enumerate(outputs.variable):
        term_low, term_high = outputs.low[..., term].ravel(), outputs.high[..., term].ravel()
        is_range = term_low < term_high  # No reading equals a setpoint, so it has no risk.
        np.maximum(low[:, variable], term_low, out=low[:, variable], where=is_range)
        np.minimum(high[:, variable], term_high, out=high[:, variable], where=is_range)
    is_bounded, shape = np.isfinite(low) | np.isfinite(high), (len(records.ids), -1)
    outside = np.where(is_bounded, 1 - distribution.compute_cdf(high) + distribution.compute_cdf(low), 0)
    outside, count = np.clip(outside.sum(1), 0, 1).reshape(shape), is_bounded.any(1).reshape(shape).sum(1)
    risks = np.where(count, [outside.max(1), outside.sum(1) / np.maximum(count, 1)], np.nan)
    conditions = {DIVERGED: ~np.isfinite(distribution.point)} | find_cautions(predictor, solution.request)
    by_series = {name: (mask & is_targeted).reshape(shape).any(1) for name, mask in conditions.items()}
    series = records.find_series_indices(plan["id"])
    return pl.DataFrame(
        [
            plan["id"].cast(records.id_type),
            records.time_axis.format_times(plan["time"].to_numpy()),
            *plan.select("name", "amount", "rate"),
            pl.Series("risk", risks[0, series], nan_to_null=True),
            pl.Series("time_outside", risks[1, series], nan_to_null=True),
            select_status(by_series, (len(records.ids),))[series],
        ]
    )
