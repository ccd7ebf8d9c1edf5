"""`plan` for a regimen: the checks on the request, then the search."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.names import find_name_index
from jumpflow.data.records import Records
from jumpflow.data.time_axis import Span
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.attainment import query_leads
from jumpflow.prediction.planning import check_effects_established, parse_dose_bounds, parse_spans
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.regimen_search import choose_regimens
from jumpflow.prediction.regimens import MAX_DOSES, RegimenSpace, summarize_past_doses
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.targets import Ranges, Target, parse_ranges

MAX_CHECKED_SERIES = 20


@dataclass(frozen=True)
class RegimenSettings:
    """The arguments of `Forecaster.plan` that have these names."""

    dose: Ranges
    dose_at: Iterable[Span] | None
    interval: Span | Iterable[Span] | None
    tablet: float | Iterable[float] | None
    duration: Span | None
    loading: bool

    @property
    def has_regimen_option(self) -> bool:
        return self.loading or any(value is not None for value in (self.interval, self.tablet, self.duration))


def plan_regimens(
    predictor: Predictor, request: PredictionRequest, targets: list[Target], settings: RegimenSettings
) -> pl.DataFrame:
    """Return the table that `Forecaster.plan` documents. Every target has a finite end."""
    space, scaler = _build_space(predictor, request.records, settings), predictor.profile.scaler
    if len(space.intervals) > 1 and max(target.end - target.start for target in targets) < max(space.intervals):
        raise JumpflowError(
            f"Every window of {cite_parameter('target')} is shorter than the longest {cite_parameter('interval')}, "
            "so it could miss a trough or peak. Lengthen one."
        )
    horizon, records = max(target.end for target in targets), request.records
    records = records.filter_series(pl.col("id").is_in(records.ids.head(MAX_CHECKED_SERIES).implode()))
    variables = space.build_variables(space.list_schedules(records, horizon)[0][0])[0]
    probe = query_leads(
        PredictionRequest(records, request.query), np.linspace(0, horizon, 25)[1:], scaler.median_interval
    )
    is_targeted = np.isin(np.arange(len(scaler.variables)), [target.variable for target in targets])
    check_effects_established(predictor, probe, variables, is_targeted)
    return choose_regimens(predictor, request, targets, space)


def _build_space(predictor: Predictor, records: Records, settings: RegimenSettings) -> RegimenSpace:
    scaler, axis, ranges = predictor.profile.scaler, records.time_axis, parse_ranges(settings.dose, "dose")
    if len(ranges) > 1:
        raise JumpflowError(f"A regimen is of one intervention. Give {cite_parameter('dose')} once.")
    kind = find_name_index(ranges[0][0], scaler.intervention_names, "intervention", "dose")
    name, is_impulse = scaler.intervention_names[kind], bool(scaler.has_impulses[kind])
    times, intervals = parse_spans(settings.dose_at, axis, "dose_at"), parse_spans(settings.interval, axis, "interval")
    if intervals and (len(times) > 1 or not intervals[0]):
        raise JumpflowError(
            f"{cite_parameter('interval')} must be above 0, and {cite_parameter('dose_at')} only the first dose's time."
        )
    if len(times) > MAX_DOSES:
        raise JumpflowError(f"A regimen has at most {MAX_DOSES:,} doses. Shorten {cite_parameter('dose_at')}.")
    duration = None if settings.duration is None else axis.parse_span(settings.duration, "duration")
    if duration is None and not is_impulse:
        is_intermittent = (pl.col("duration") < 0.9 * pl.col("gap")).fill_null(bool(intervals))
        duration = (
            summarize_past_doses(records, name).select(pl.col("duration").filter(is_intermittent).median()).item()
        )
        if intervals and not duration:
            raise JumpflowError(f"{name} was only infused in training. Give each dose's {cite_parameter('duration')}.")
    tablets = np.unique([*settings.tablet] if isinstance(settings.tablet, Iterable) else settings.tablet or [])
    if settings.tablet is not None and not (len(tablets) and tablets.dtype.kind in "if" and (tablets > 0).all()):
        raise JumpflowError(f"{cite_parameter('tablet', settings.tablet)} needs sizes above 0.")
    limits.check_limit("intervals and tablet sizes", len(intervals) + len(tablets), "Give fewer choices.")
    ((_, low, high, _),) = parse_dose_bounds(predictor, settings.dose, duration or 1)
    return RegimenSpace(
        kind, name, low, high, is_impulse, times, intervals, tablets.tolist(), duration, settings.loading
    )
