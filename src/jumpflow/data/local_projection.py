"""Linear estimates of an intervention's effect on a variable, which need no fitted model."""

import numpy as np

from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.lagged_regression import VariableReadings, compute_clustered_sd, compute_residuals
from jumpflow.data.timeline import Timeline

LEAD_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)  # Of the lead at which the effect is declared.
MAX_AMOUNT_COUNT = 600_000  # Rows times interventions. It limits the size of the design matrix.


def estimate_dose_responses(timeline: Timeline, variable: int, intervention: int, lead: float) -> np.ndarray:
    """Return pairs of an estimate and its standard error, for each of `LEAD_FRACTIONS` that has enough data.

    Each is a local projection: the regression of a later reading on the dose just after a reading, controlling for
    the history, that reading and the other interventions' doses. The unit is the variable's standard deviation per
    unit of dose, and `lead` is in median intervals.
    """
    readings = VariableReadings(CumulativeDoses(timeline), variable)
    index = readings.select_indices(MAX_AMOUNT_COUNT // timeline.rate.shape[1])
    rows, responses = readings.rows[index], []
    amounts = readings.compute_next_doses(index)
    design = np.column_stack(
        [readings.build_design(index), readings.values[index], np.delete(amounts, intervention, 1)]
    )
    for delay in np.unique(np.maximum(lead * np.array(LEAD_FRACTIONS), 1)) * timeline.median_interval:
        later_rows = timeline.find_rows_before(timeline.series[rows], timeline.time[rows] + delay) + 1
        later = np.minimum(np.searchsorted(readings.rows, later_rows), len(readings.rows) - 1)
        gap = timeline.time[readings.rows[later]] - timeline.time[rows]
        is_usable = (timeline.series[readings.rows[later]] == timeline.series[rows]) & (gap > 0) & (gap <= 2 * delay)
        targets = np.column_stack([readings.values[later], amounts[:, intervention]])[is_usable]
        residuals = compute_residuals(design[is_usable], targets)
        if residuals is None or residuals[:, 1].std() <= 1e-4 * np.abs(targets[:, 1]).max():
            continue
        reading, dose = residuals.T
        slope = reading @ dose / (dose @ dose)
        responses.append((slope, compute_clustered_sd(dose * (reading - slope * dose)) / (dose @ dose)))
    return np.reshape(responses, (-1, 2))
