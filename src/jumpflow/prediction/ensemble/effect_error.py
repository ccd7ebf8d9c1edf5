"""A lower bound on the standard error of a difference between plans, where doses respond to readings."""

import numpy as np

from jumpflow.data.branches import QueryIndex
from jumpflow.data.cumulative_doses import CumulativeDoses
from jumpflow.data.lagged_regression import compute_dose_sizes
from jumpflow.data.timeline import Timeline
from jumpflow.training.profile import DataProfile


def compute_relative_effect_errors(profile: DataProfile, plans: list[tuple[Timeline, QueryIndex]]) -> np.ndarray:
    """Return the standard errors of differences from the first plan, by plan, query and variable.

    They are those of a linear regression on the doses' innovations, as fractions of the forecast's standard deviation.
    They are 0 if the doses did not respond to readings, and exclude effects whose size is declared.
    """
    spec, shape = profile.spec, (len(plans), len(plans[0][1].time), len(profile.spec.variables))
    if not profile.confounding or not profile.confounding.dose_innovation_sds:
        return np.zeros(shape)
    # The 1 keeps the error finite for an intervention without any independent variation.
    information = 1 + np.square(profile.confounding.dose_innovation_sds) * spec.readings / len(spec.variables)
    unit_variance = np.repeat(1 / information[:, None], len(spec.variables), 1)
    for effect in spec.effects:
        unit_variance[effect.intervention, effect.variable] *= effect.size is None
    doses = np.stack([_compute_recent_doses(timeline, queries, spec.horizon) for timeline, queries in plans])
    return np.sqrt((doses - doses[0]) ** 2 @ unit_variance)


def _compute_recent_doses(timeline: Timeline, queries: QueryIndex, horizon: float) -> np.ndarray:
    """Return the dose sizes over each query's lead, clipped to between 1 and `horizon` median intervals."""
    start = queries.time - np.clip(queries.lead, 1, horizon) * timeline.median_interval
    return compute_dose_sizes(CumulativeDoses(timeline), timeline.series[queries.origin], start, queries.time)
