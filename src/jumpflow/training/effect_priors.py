"""What the training data show of the effects that are declared without a size."""

from dataclasses import replace

import numpy as np

from jumpflow.data.local_projection import estimate_dose_responses
from jumpflow.data.timeline import Timeline
from jumpflow.models.neural.dose_response import EFFECT_SIZE_PRIOR_MEAN
from jumpflow.models.spec import Spec
from jumpflow.training.distributed import broadcast_from_process_zero

MIN_RESPONSE_Z_SCORE = 3.5
MIN_CONTRADICTION_Z_SCORE = 2.0  # It is lower because a false positive only widens an interval.


def mark_effect_evidence(spec: Spec, timeline: Timeline) -> Spec:
    """Return `spec` with `is_null` and `is_contradicted` set on the effects without a declared size.

    A null effect's responses are indistinguishable from 0 at every lead, and significantly below the prior's size.
    A response against any declared direction is evidence of a hidden confounder, which could also mask the other
    effects on that variable, so none of them is null.
    """
    if all(effect.size for effect in spec.effects):
        return spec
    effects, confounded_variables = [], set()
    for effect in spec.effects:
        response, standard_error = estimate_dose_responses(
            timeline, effect.variable, effect.intervention, effect.lead
        ).T
        margin = MIN_RESPONSE_Z_SCORE * standard_error
        is_negligible = np.abs(response) < np.minimum(margin, EFFECT_SIZE_PRIOR_MEAN - margin)
        is_null = len(response) > 0 and bool(is_negligible.all())
        is_opposed = effect.sign * response < -MIN_CONTRADICTION_Z_SCORE * standard_error
        is_contradicted = bool(is_opposed.any()) and not is_null
        if (effect.sign * response < -margin).any():
            confounded_variables.add(effect.variable)
        effects.append(effect if effect.size else replace(effect, is_null=is_null, is_contradicted=is_contradicted))
    effects = [replace(each, is_null=each.is_null and each.variable not in confounded_variables) for each in effects]
    return broadcast_from_process_zero(replace(spec, effects=effects))
