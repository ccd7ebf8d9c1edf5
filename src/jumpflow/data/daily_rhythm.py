"""Whether the time of day improves cross-validated linear forecasts, which need no fitted model."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.daily_clock import DailyClock
from jumpflow.data.lagged_regression import VariableReadings, compute_residuals
from jumpflow.data.time_axis import SECONDS_PER_DAY, TimeAxis
from jumpflow.data.timeline import Timeline

MAX_HARMONIC_COUNT = 3
MAX_CASE_COUNT = 12_000
MAX_VARIABLE_COUNT = 16
FOLD_COUNT = 5
MIN_GAIN = 0.005  # The relative decrease in squared error.
MIN_Z_SCORE = 2.5
MAX_SCHEDULED_FRACTION = 0.5  # Of the variance of an intervention's doses that the time of day explains.
MAX_LEAD_DAYS = 0.25
MAX_START_CONCENTRATION = 0.7  # The mean resultant length of the series' starting times of day.
DOSE_EDGES = np.array([0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 2, 4])  # Before the target, as fractions of the lead.


@dataclass(frozen=True)
class RhythmTest:
    """The clock to use, if any, and the reason as a clause."""

    clock: DailyClock | None
    reason: str


def detect_daily_rhythm(timeline: Timeline, time_axis: TimeAxis, horizon: float) -> RhythmTest:
    """Choose the number of harmonics, which may be none. `horizon` is in median intervals."""
    clock = DailyClock(MAX_HARMONIC_COUNT, time_axis.seconds_per_unit, time_axis.timezone)
    day = SECONDS_PER_DAY / clock.seconds_per_unit / timeline.median_interval
    start_concentration = np.abs(np.exp(2j * np.pi * clock.convert_to_days(timeline.time[timeline.starts])).mean())
    if timeline.spans.max() < 2 * day and start_concentration > MAX_START_CONCENTRATION:
        return RhythmTest(None, "it cannot be separated from the time since each series' start")
    doses, lead = CumulativeDoses(timeline), max(min(horizon, MAX_LEAD_DAYS * day), 1)
    variables = range(min(timeline.seen.shape[1], MAX_VARIABLE_COUNT))
    cases = [_build_cases(VariableReadings(doses, variable), lead, len(variables)) for variable in variables]
    targets = np.concatenate([case.targets for case in cases])
    amounts = doses.sum_between(targets, np.array([-lead, 0]))
    design = np.column_stack([np.ones(len(targets)), clock.compute_features(timeline.time[targets])])
    if (residuals := compute_residuals(design, amounts)) is None:
        return RhythmTest(None, "there are too few readings to test it")
    if (residuals.var(0) < (1 - MAX_SCHEDULED_FRACTION) * amounts.var(0) - 1e-9).any():
        return RhythmTest(None, "an intervention follows a daily schedule, whose effect it would absorb")
    gains = np.max([_validate_harmonics(timeline, clock, case) for case in cases], 0)
    if gains.max() < MIN_GAIN:
        return RhythmTest(None, "it does not improve cross-validated linear forecasts")
    count = 1 + int(np.argmax(gains >= max(0.9 * gains.max(), MIN_GAIN)))
    reason = f"it lowers the squared error of cross-validated linear forecasts by {gains[count - 1]:.1%}"
    return RhythmTest(replace(clock, harmonic_count=count), reason)


class _Cases(NamedTuple):
    """Forecasts from the rows `origins` of the `values` at the rows `targets`, with regressors other than the clock."""

    origins: np.ndarray
    targets: np.ndarray
    design: np.ndarray
    values: np.ndarray


def _build_cases(readings: VariableReadings, lead: float, variable_count: int) -> _Cases:
    timeline = readings.doses.timeline
    index = readings.select_indices(len(readings.rows) + 1)
    # An even stride could be a multiple of a day.
    count = max(MAX_CASE_COUNT // (variable_count * max(timeline.rate.shape[1] // 3, 1)), 1000)
    index = np.sort(np.random.default_rng(0).permutation(index)[:count])
    rows = readings.rows[index]
    later_rows = timeline.find_rows_before(timeline.series[rows], timeline.time[rows] + lead * timeline.median_interval)
    later = np.searchsorted(readings.rows, later_rows, "right").clip(max=len(readings.rows) - 1)
    ratio = (timeline.time[readings.rows[later]] - timeline.time[rows]) / (lead * timeline.median_interval)
    is_usable = (timeline.series[readings.rows[later]] == timeline.series[rows]) & (ratio > 0.99) & (ratio < 3)
    index, later = index[is_usable], later[is_usable]
    targets = readings.rows[later]
    columns = (
        readings.build_design(index),
        readings.values[index],
        readings.doses.sum_between(targets, -lead * DOSE_EDGES),
    )
    return _Cases(readings.rows[index], targets, np.column_stack(columns), readings.values[later])


def _validate_harmonics(timeline: Timeline, clock: DailyClock, cases: _Cases) -> np.ndarray:
    """Return the gain of each number of harmonics, or 0 where it is not significant. Whole days are held out."""
    day = np.floor(clock.convert_to_days(timeline.time[cases.targets]))
    clusters, cluster = np.unique(timeline.series[cases.targets] + 1j * day, return_inverse=True)
    if len(clusters) < FOLD_COUNT or len(cluster) < 2 * cases.design.any(0).sum() + 30:
        return np.zeros(clock.harmonic_count)
    features = np.stack([clock.compute_features(timeline.time[rows]) for rows in (cases.origins, cases.targets)], -1)
    design = np.column_stack(
        [cases.design / (np.sqrt((cases.design**2).mean(0)) + 1e-12), features.reshape(len(day), -1)]
    )
    # Series that share a calendar day may share its weather, so folds follow the day where there are enough days.
    fold = (day if len(np.unique(day)) >= FOLD_COUNT else cluster) % FOLD_COUNT
    errors = np.empty((clock.harmonic_count + 1, len(day)))
    for is_held_out in (fold == number for number in np.unique(fold)):
        training = design[~is_held_out]
        gram, moment = training.T @ training + 0.1 * np.eye(design.shape[1]), cases.values[~is_held_out] @ training
        for count in range(len(errors)):
            size = cases.design.shape[1] + 4 * count
            weights = np.linalg.solve(gram[:size, :size], moment[:size])
            errors[count, is_held_out] = (cases.values[is_held_out] - design[is_held_out, :size] @ weights) ** 2
    totals, counts = np.array([np.bincount(cluster, error) for error in errors]) + 1e-30, np.bincount(cluster)
    # The test uses relative gains, so that one day with large errors cannot dominate the standard error.
    gains = counts * (totals[0] - totals[1:]) / (totals[0] + totals[1:])
    is_significant = gains.sum(1) > MIN_Z_SCORE * gains.std(1, ddof=1) * np.sqrt(len(clusters))
    return (1 - totals[1:].sum(1) / totals[0].sum()) * is_significant
