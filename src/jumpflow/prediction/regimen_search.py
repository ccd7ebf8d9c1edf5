"""The regimen that is most likely to meet exposure targets, for each series."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.prediction import status
from jumpflow.prediction.attainment import build_target_leads, find_attained, query_leads
from jumpflow.prediction.predictor import PLANNING_DRAW_COUNT, Predictor
from jumpflow.prediction.regimen_score import KNOT_COUNT, choose_amounts, compute_exposures, simulate_amounts
from jumpflow.prediction.regimens import RegimenSpace, Schedule
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.sampling import find_sampling_cautions, sample_values
from jumpflow.prediction.targets import Target

MAX_BLOCK_EVENTS, EVALUATION_SAMPLE_COUNT = 6000, 500
INTERVAL_TOLERANCE = 0.02  # The gain in log probability for which doses become more frequent.


class _Regimen(NamedTuple):
    schedule: Schedule
    first_amount: float
    amount: float
    score: float


def choose_regimens(
    predictor: Predictor, request: PredictionRequest, targets: list[Target], space: RegimenSpace
) -> pl.DataFrame:
    """Return each series' doses, with its `risk`, `time_outside`, `probability` and `status`."""
    records, horizon = request.records, max(target.end for target in targets)
    choices, amounts = space.list_schedules(records, horizon), space.list_amounts()
    schedule_counts = Counter(schedule for schedules in choices for schedule in schedules)
    event_count = sum(count * _count_events(predictor, targets, each) for each, count in schedule_counts.items())
    remedy = "Plan for fewer series, intervals or targets at once."
    limits.check_limit("simulated values", event_count * KNOT_COUNT * PLANNING_DRAW_COUNT, remedy)
    candidates: dict[tuple[int, Schedule], _Regimen] = {}
    for schedule, series, part in _iterate_groups(predictor, request, targets, choices):
        regimens = _choose_amounts(predictor, part, targets, space, schedule, amounts)
        candidates |= {(index, schedule): regimen for index, regimen in zip(series, regimens, strict=True)}
    chosen = []
    for index, schedules in enumerate(choices):
        own = [candidates[index, schedule] for schedule in schedules]
        threshold = max(regimen.score for regimen in own) - INTERVAL_TOLERANCE
        chosen.append(next(regimen for regimen in own if regimen.score >= threshold))
    tables = [
        _evaluate_regimens(predictor, part, targets, space, [chosen[index] for index in series])
        for _, series, part in _iterate_groups(predictor, request, targets, [[regimen.schedule] for regimen in chosen])
    ]
    table = pl.concat(tables).sort("id", "time")
    return table.with_columns(
        pl.col("id").cast(records.id_type), records.time_axis.format_times(table["time"].to_numpy())
    ).drop(["duration"] * table["duration"].is_null().all())


def _count_events(predictor: Predictor, targets: list[Target], schedule: Schedule) -> int:
    """Return the number of doses and queries that are simulated for one series."""
    leads = build_target_leads(targets, np.array(schedule.times), predictor.profile.scaler.median_interval)
    return len(schedule.times) + len(leads)


def _iterate_groups(
    predictor: Predictor, request: PredictionRequest, targets: list[Target], choices: list[list[Schedule]]
) -> Iterator[tuple[Schedule, list[int], PredictionRequest]]:
    """Yield blocks of the series that share a schedule, and a request about those alone."""
    members = defaultdict(list)
    for series, schedules in enumerate(choices):
        for schedule in schedules:
            members[schedule].append(series)
    for schedule, group in members.items():
        for block in batched(group, math.ceil(MAX_BLOCK_EVENTS / _count_events(predictor, targets, schedule))):
            ids = request.records.ids[list(block)]
            records = request.records.filter_series(pl.col("id").is_in(ids.implode()))
            yield schedule, list(block), replace(request, records=records)


def _query_targets(
    predictor: Predictor, request: PredictionRequest, targets: list[Target], dose_times: np.ndarray
) -> tuple[np.ndarray, PredictionRequest]:
    leads = build_target_leads(targets, dose_times, predictor.profile.scaler.median_interval)
    return leads, query_leads(request, leads, predictor.profile.scaler.median_interval)


def _shift_to_start(targets: list[Target], schedule: Schedule) -> list[Target]:
    """Return the windowed targets as they would apply from the first dose on, or for a minimum from the second."""
    shifted = []
    for target in (target for target in targets if target.statistic):
        start = min(schedule.times[target.statistic == "min"], target.start)
        shifted.append(replace(target, start=start, end=start + target.end - target.start))
    return shifted


def _choose_amounts(
    predictor: Predictor,
    request: PredictionRequest,
    targets: list[Target],
    space: RegimenSpace,
    schedule: Schedule,
    amounts: np.ndarray,
) -> list[_Regimen]:
    """With a loading dose, choose the amount, then the first amount, then the amount again."""
    has_loading_dose = space.has_loading_dose and len(schedule.times) > 1
    early_targets = [*targets, *_shift_to_start(targets, schedule)] if has_loading_dose else targets
    variables, unit = space.build_variables(schedule)
    leads, request = _query_targets(predictor, request, early_targets, variables.time)
    simulator, series_count = predictor.build_dose_simulator(request, variables), len(request.records.ids)
    is_first, smallest = np.arange(len(unit)) == 0, np.zeros(series_count)

    def search_amounts(
        scored: list[Target], is_varied: np.ndarray, others: np.ndarray, preferred: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        def simulate_trajectories(knots: np.ndarray) -> np.ndarray:
            doses = unit * np.where(is_varied, knots[:, None], others[:, None, None])
            values = simulator(np.arange(series_count).repeat(len(knots)), doses.reshape(-1, len(unit)))
            return values.reshape(series_count, len(knots), *values.shape[1:])

        def simulate_exposures(knots: np.ndarray) -> list[np.ndarray]:
            return compute_exposures(scored, leads, simulate_amounts(simulate_trajectories, knots))

        return choose_amounts(simulate_exposures, scored, amounts, preferred)

    amount, score = search_amounts(targets, np.ones_like(is_first), smallest, smallest)
    first_amount = amount
    if has_loading_dose:
        first_amount = search_amounts(early_targets, is_first, amount, amount)[0]
        amount, score = search_amounts(targets, ~is_first, first_amount, smallest)
    return [_Regimen(schedule, *values) for values in zip(first_amount, amount, score, strict=True)]


def _evaluate_regimens(
    predictor: Predictor,
    request: PredictionRequest,
    targets: list[Target],
    space: RegimenSpace,
    regimens: list[_Regimen],
) -> pl.DataFrame:
    """The regimens share a schedule. Their probabilities come from fresh draws, as in `attainment`."""
    schedule, records = regimens[0].schedule, request.records
    variables, unit = space.build_variables(schedule)
    amounts = np.array([[each.first_amount, *[each.amount] * (len(unit) - 1)] for each in regimens])
    plan = variables.build_plan(records, predictor.profile.scaler.intervention_names, amounts * unit)
    leads, planned = _query_targets(predictor, request.apply_plan(plan), targets, variables.time)
    values = sample_values(predictor, planned, EVALUATION_SAMPLE_COUNT, 0)
    values = values.reshape(len(regimens), len(leads), *values.shape[1:]).swapaxes(1, 2)
    is_targeted = np.isin(np.arange(values.shape[-1]), [target.variable for target in targets])
    conditions = {status.DIVERGED: ~np.isfinite(values).any(1)} | find_sampling_cautions(predictor, planned, False)
    by_series = {name: (mask & is_targeted).reshape(len(regimens), -1).any(1) for name, mask in conditions.items()}
    series = records.find_series_indices(plan["id"])
    table = plan.select(
        *("id", "time", "name", "amount", "rate"),
        duration=pl.lit(schedule.duration, pl.Float64),
        **{
            name: pl.Series(column[series], nan_to_null=True)
            for name, column in _compute_risks(targets, leads, values).items()
        },
        status=status.select_status(by_series, (len(regimens),))[series],
    )
    if not schedule.duration:
        return table
    infusions = table.with_columns(amount=amounts.ravel(), rate=pl.lit(None, pl.Float64))
    return infusions.filter(np.tile(unit > 0, len(regimens)))


def _compute_risks(targets: list[Target], leads: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """`probability` is that of all the windowed targets, and `time_outside` concerns the others. By series."""
    windowed, ranges = ([target for target in targets if bool(target.statistic) == flag] for flag in (True, False))
    probability, time_outside, risk = np.full((3, len(values)), np.nan)
    if windowed:
        probability = find_attained(windowed, leads, values)[-1].mean(1)
    if ranges:
        exposures = zip(ranges, compute_exposures(ranges, leads, values), strict=True)
        is_inside = np.all([(curves >= target.low) & (curves <= target.high) for target, curves in exposures], 0)
        time_outside, risk = 1 - is_inside.mean((1, 2)), 1 - is_inside.mean(1).min(1)
    return {"risk": np.fmax(risk, 1 - probability), "time_outside": time_outside, "probability": probability}
