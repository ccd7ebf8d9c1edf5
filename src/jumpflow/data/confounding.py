"""A test of whether doses were chosen in response to the readings, which determines the training objective."""

from dataclasses import dataclass, field, replace

import numpy as np

from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.lagged_regression import (
    LAG_COUNT,
    PAST_EDGES,
    VariableReadings,
    compute_clustered_sd,
    compute_residuals,
    subsample_indices,
)
from jumpflow.data.timeline import Timeline

MAX_VARIABLES = 8
FUTURE_EDGES = np.array([0, 1, 4, 12])
MIN_Z_SCORE = 4.0
STRONG_CORRELATION = 0.3
MIN_EXPLAINED_DOSE_SD = 0.015
RECENT_READING_COUNT = 2  # The number of readings before a change of rate that are averaged as its possible cause.
MIN_RECENT_INNOVATION_SD = 0.1  # In standard deviations. A smaller innovation may be the misfit of a linear model.


@dataclass(frozen=True)
class ConfoundingTestResult:
    """The partial correlation between one variable's innovations and one intervention's later doses.

    Attributes:
        residual_fraction: The fraction of the doses' standard deviation that earlier records do not predict.
        dose_innovation_sds: For a significant result, by intervention, the standard deviation of the dose just
            after a reading, given that reading and the history. Only this variation identifies effects.
    """

    variable: int = 0
    intervention: int = 0
    correlation: float = 0.0
    z_score: float = 0.0
    residual_fraction: float = 0.0
    dose_innovation_sds: list[float] = field(default_factory=list)

    @property
    def is_significant(self) -> bool:
        """A weak correlation counts only if it moves the doses materially.

        A smooth programmed input leaves small residuals, which can correlate with the misfit of a linear model.
        """
        strength = abs(self.correlation)
        is_material = strength > STRONG_CORRELATION or strength * self.residual_fraction > MIN_EXPLAINED_DOSE_SD
        return abs(self.z_score) > MIN_Z_SCORE and is_material


def detect_confounding(timeline: Timeline) -> ConfoundingTestResult:
    """Return the strongest correlation of a reading with later doses, given the earlier readings and doses."""
    results = [ConfoundingTestResult()]
    if timeline.dosed.any():
        doses = CumulativeDoses(timeline)
        for variable in np.argsort(-timeline.seen.sum(0), kind="stable")[:MAX_VARIABLES].tolist():
            readings = VariableReadings(doses, variable)
            results += _test_later_amounts(readings)
            for intervention in range(timeline.rate.shape[1]):
                results += _test_rate_changes(readings, intervention)
    strongest = max(results, key=lambda result: (result.is_significant, abs(result.z_score)))
    if not strongest.is_significant:
        return strongest
    readings = VariableReadings(doses, strongest.variable)
    return replace(strongest, dose_innovation_sds=_compute_dose_innovation_sds(readings))


def _compute_dose_innovation_sds(readings: VariableReadings) -> list[float]:
    index = readings.select_indices()
    design = np.column_stack([readings.build_design(index), readings.values[index]])
    residuals = compute_residuals(design, readings.compute_next_doses(index))
    return [] if residuals is None else residuals.std(0).tolist()


def _test_later_amounts(readings: VariableReadings) -> list[ConfoundingTestResult]:
    """Correlate each reading with the amounts given in the bins of `FUTURE_EDGES` after it."""
    index = readings.select_indices()
    future_doses = readings.doses.sum_between(readings.rows[index], FUTURE_EDGES)
    targets = np.column_stack([readings.values[index], future_doses])
    if (residuals := compute_residuals(readings.build_design(index), targets)) is None:
        return []
    kind_count = readings.doses.rate.shape[1]
    return [
        ConfoundingTestResult(readings.variable, column % kind_count, *statistics)
        for column, statistics in enumerate(_compute_correlations(residuals, targets))
    ]


def _test_rate_changes(readings: VariableReadings, intervention: int) -> list[ConfoundingTestResult]:
    """Correlate the direction of each change of a running rate with the readings just before it.

    This finds a rate that is adjusted rarely or charted late, where most readings are followed by no change. Starts and
    stops are excluded, because they include the gaps in a chart.
    """
    doses, series = readings.doses, readings.doses.timeline.series
    rate = doses.rate[:, intervention]
    previous_rate = np.roll(rate, 1)
    rows = np.flatnonzero((rate != previous_rate) & (rate != 0) & (previous_rate != 0))
    if not len(rows) or not len(readings.rows):
        return []
    index = np.searchsorted(readings.rows, rows, "right") - 1
    has_reading = subsample_indices(np.flatnonzero((index >= 0) & (series[readings.rows[index]] == series[rows])))
    rows, index = rows[has_reading], index[has_reading]
    lagged = readings.values[readings.find_lag_indices(index, np.arange(RECENT_READING_COUNT + LAG_COUNT))]
    recent, earlier = np.split(lagged, [RECENT_READING_COUNT], 1)
    past_doses = doses.sum_between(rows, -PAST_EDGES)[:, intervention :: doses.rate.shape[1]]
    design = np.column_stack([np.ones(len(rows)), earlier, past_doses, previous_rate[rows]])
    targets = np.column_stack([recent.mean(1), np.sign(rate - previous_rate)[rows]])
    residuals = compute_residuals(design, targets)
    if residuals is None or residuals[:, 0].std() < MIN_RECENT_INNOVATION_SD:
        return []
    return [ConfoundingTestResult(readings.variable, intervention, *_compute_correlations(residuals, targets)[0])]


def _compute_correlations(residuals: np.ndarray, targets: np.ndarray) -> list[tuple[float, float, float]]:
    """Return, for each column after the first, its correlation with the first, z-score and residual fraction."""
    sd = residuals.std(0)
    residuals = np.clip(residuals, -4 * sd, 4 * sd) * (sd > 1e-4 * targets.std(0))
    products, sd = residuals[:, :1] * residuals[:, 1:], residuals.std(0)
    correlations = products.mean(0) / (sd[0] * sd[1:] + 1e-30)
    z_scores = products.sum(0) / (compute_clustered_sd(products) + 1e-30)
    residual_fractions = sd[1:] / (targets[:, 1:].std(0) + 1e-30)
    return list(zip(correlations.tolist(), z_scores.tolist(), residual_fractions.tolist(), strict=True))
