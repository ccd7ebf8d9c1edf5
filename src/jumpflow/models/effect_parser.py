"""Parsing a declared effect: the direction of an intervention's effect on a variable, and optionally its size."""

import math
import re

from jumpflow.data.names import find_name_index
from jumpflow.data.scaling import DataScaler
from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.models.spec import EffectConstraint

_EFFECT_PATTERN = re.compile(
    r"(.+?)\s+(raises|lowers)\s+(.+?)(?:\s+by\s+(\S+)(?:\s+per\s+(\S+))?(?:\s+after\s+(.+))?)?", re.IGNORECASE
)


def parse_effects(texts: list[str], scaler: DataScaler, time_axis: TimeAxis, horizon: float) -> list[EffectConstraint]:
    """Parse each `NAME raises|lowers VARIABLE [by SIZE [per DOSE] [after SPAN]]`. `horizon` is in median intervals."""
    effects = [_parse_effect(text, scaler, time_axis, horizon) for text in texts]
    if len({(effect.variable, effect.intervention) for effect in effects}) < len(effects):
        raise JumpflowError(f"{cite_parameter('effects')} declares one intervention's effect on a variable twice.")
    return effects


def _parse_effect(text: str, scaler: DataScaler, time_axis: TimeAxis, horizon: float) -> EffectConstraint:
    parameter = cite_parameter("effects", [text])
    if not (match := _EFFECT_PATTERN.fullmatch(text.strip()[:500])):
        raise JumpflowError(
            f"{parameter} is not like 'bolus lowers glucose' or 'bolus lowers glucose by 2 per 3 after 2h'."
        )
    name, verb, variable_name, size, dose, delay = match.groups()
    kind = find_name_index(name, scaler.intervention_names, "intervention", "effects")
    index = find_name_index(variable_name, scaler.variable_names, "variable", "effects")
    sign, variable = 1 if verb.lower() == "raises" else -1, scaler.variables[index]
    lead = time_axis.parse_span(delay, "effects") / scaler.median_interval if delay else horizon
    if size is None:
        return EffectConstraint(kind, index, sign, lead)
    raises_concentration = variable.concentration and sign > 0
    if variable.floor is not None and (not size.endswith("%") or raises_concentration):
        remedy = "Omit the size." if raises_concentration else "Give the size as a percentage, like 20%."
        raise JumpflowError(f"{parameter}: {variable.name} is modelled on a log scale. {remedy}")
    try:
        change = sign * math.log1p(sign * float(size[:-1]) / 100) if variable.floor is not None else float(size)
        change /= float(dose or 1)
    except (ValueError, ZeroDivisionError):
        change = 0
    if not 0 < change < math.inf:
        raise JumpflowError(f"{parameter}: the size and the dose must be positive numbers, in the tables' units.")
    return EffectConstraint(kind, index, sign, lead, change * float(scaler.dose_units[kind]) / variable.scale)
