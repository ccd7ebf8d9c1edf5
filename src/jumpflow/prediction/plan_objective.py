"""What `plan` minimises: the user's settings, and their form as arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from jumpflow.data.names import find_name_index
from jumpflow.data.plans import apply_plan
from jumpflow.data.records import DOSES, Records
from jumpflow.data.time_axis import Span
from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.predictor import DoseVariables
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.targets import Ranges, parse_targets
from jumpflow.training.profile import DataProfile

type NumberByName = Mapping[str, float] | None


@dataclass(frozen=True)
class PlanSettings:
    """The arguments of `Forecaster.plan`. `setpoints` is a result of `read_setpoints`."""

    target: Ranges | None
    dose: Ranges
    dose_at: Iterable[Span] | None = None
    setpoints: pl.DataFrame | None = None
    weight: NumberByName = None
    move_limit: NumberByName = None
    move_cost: NumberByName = None
    input_cost: NumberByName = None


@dataclass(frozen=True)
class OutputObjective:
    """One *term* for each target, and for each variable of the setpoints.

    Attributes:
        variable, weight: By term. The weight is on the squared distance, of the logarithm on a log scale.
        low, high: By series, query and term. They are infinite where the term does not apply.
    """

    variable: np.ndarray
    weight: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_settings(cls, profile: DataProfile, request: PredictionRequest, settings: PlanSettings) -> Self:
        names, terms = profile.scaler.variable_names, []
        targets = [] if settings.target is None else parse_targets(settings.target, names, request.records.time_axis)
        for target in targets:
            if target.statistic is not None:
                raise JumpflowError(
                    f"{cite_parameter('target', target.label)} is an exposure target. Here, give VARIABLE=LOW..HIGH."
                )
            terms.append((target.variable, *(np.full(len(request.time), bound) for bound in (target.low, target.high))))
        if settings.setpoints is not None:
            for (name,), rows in settings.setpoints.group_by("variable", maintain_order=True):
                terms.append((names.index(name), *_hold_setpoints(request, rows)))
        if not any(np.isfinite(term[1:]).any() for term in terms):
            raise JumpflowError(
                f"Give {cite_parameter('target')}, or {cite_parameter('setpoints')} with a time within the horizon."
            )
        variable, low, high = (np.stack(part, -1) for part in zip(*terms, strict=True))
        scales = np.array([each.scale for each in profile.scaler.variables])
        defaults = (scales[variable[0]] / scales) ** 2
        weight = _parse_numbers(settings.weight, "weight", names, variable, defaults, "variable with a target")
        shape = len(request.records.ids), -1, len(terms)
        return cls(variable, weight, low.reshape(shape), high.reshape(shape))


@dataclass(frozen=True)
class InputObjective:
    """The limits and costs on the doses. Vectors are by dose.

    Attributes:
        difference, previous: The moves are `difference @ doses - previous`. An impulse's move is its amount.
        recorded: By series, the doses that leave the recorded schedule unchanged.
        is_damped: Whether the move has the default cost, which depends on the input's step response. That is so after
            the first move of a held rate with neither `move_limit` nor `move_cost`.
        input_cost: For a held rate, summed over the queries during which it holds.
    """

    difference: np.ndarray
    previous: np.ndarray
    recorded: np.ndarray
    move_limit: np.ndarray
    move_cost: np.ndarray
    is_damped: np.ndarray
    input_cost: np.ndarray

    @classmethod
    def from_settings(
        cls, profile: DataProfile, request: PredictionRequest, variables: DoseVariables, settings: PlanSettings
    ) -> Self:
        """`variables` are sorted by intervention, then time."""
        names, records, kind = profile.scaler.intervention_names, request.records, variables.kind
        move_limit, move_cost, input_cost = (
            _parse_numbers(getattr(settings, name), name, names, kind, np.full(len(names), default), "chosen input")
            for name, default in (("move_limit", np.inf), ("move_cost", np.nan), ("input_cost", 0.0))
        )
        if (is_invalid := variables.is_impulse & (np.isfinite(move_limit) | (move_cost > 0))).any():
            raise JumpflowError(
                f"{names[kind[is_invalid][0]]} is given as amounts, and {cite_parameter('move_limit')} and "
                f"{cite_parameter('move_cost')} apply to held rates. Use {cite_parameter('input_cost')}."
            )
        follows_rate = np.append(False, kind[1:] == kind[:-1]) & ~variables.is_impulse
        is_first_rate = ~follows_rate & ~variables.is_impulse
        unplanned = apply_plan(records, DOSES.to_frame(), [names[index] for index in np.unique(kind)])
        recorded, kept = (
            _find_recorded_doses(each, records.origin_times, names, variables) for each in (records, unplanned)
        )
        # A rate recorded at the last reading is the running one, also if it is the series' first.
        previous = np.where((variables.time == 0) & (kept == 0), recorded, kept) * is_first_rate
        distance = np.maximum(variables.low - previous, previous - variables.high) * is_first_rate
        for series, dose in np.argwhere(distance > move_limit)[:1]:
            raise JumpflowError(
                f"{names[kind[dose]]} of {records.ids[int(series)]!r} is at {previous[series, dose]:g}, more than "
                f"{cite_parameter('move_limit')} from the bounds in {cite_parameter('dose')}. Widen one of them."
            )
        lead = request.time[: len(request.time) // len(records.ids)] - records.origin_times[0]
        start = np.searchsorted(lead, variables.time + 1e-6 * lead[0])
        held_count = np.where(np.roll(follows_rate, -1), np.roll(start, -1), len(lead)) - start
        return cls(
            np.eye(len(kind)) - np.eye(len(kind), k=-1) * follows_rate[:, None],
            previous,
            recorded - kept * variables.is_impulse,
            move_limit,
            np.nan_to_num(move_cost),
            follows_rate & np.isinf(move_limit) & np.isnan(move_cost),
            input_cost * np.where(variables.is_impulse, 1, held_count),
        )

    def clip_doses(self, variables: DoseVariables, series: np.ndarray, doses: np.ndarray) -> np.ndarray:
        """Return the `doses` of `series`, clipped in order of time to their bounds and move limits."""
        doses = np.clip(doses, variables.low, variables.high)
        for index in np.flatnonzero(np.isfinite(self.move_limit)):
            before = self.previous[series, index] - doses[:, :index] @ self.difference[index, :index]
            doses[:, index] = np.clip(doses[:, index], before - self.move_limit[index], before + self.move_limit[index])
        return doses


def _parse_numbers(
    numbers: NumberByName, parameter: str, names: list[str], indices: np.ndarray, defaults: np.ndarray, kind: str
) -> np.ndarray:
    """Return the number of each of `indices` into `names`. `numbers` may name only those."""
    if not isinstance(numbers, Mapping | None):
        raise JumpflowError(f"{cite_parameter(parameter)} takes a number by name, like {{{names[indices[0]]!r}: 1}}.")
    values, allowed = defaults.copy(), [names[index] for index in np.unique(indices)]
    for name, number in (numbers or {}).items():
        try:
            value = float(number)
        except (TypeError, ValueError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise JumpflowError(f"{cite_parameter(parameter, {name: number})} is not a finite number of 0 or more.")
        values[names.index(allowed[find_name_index(name, allowed, kind, parameter)])] = value
    return values[indices]


def _hold_setpoints(request: PredictionRequest, rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return, by query, the `low` and `high` of its series' latest row."""
    times = pl.DataFrame({"id": request.query.id, "time": request.time + TIME_TOLERANCE * np.abs(request.time)})
    held = times.join_asof(rows.sort("time"), on="time", by="id", check_sortedness=False)
    return held["low"].fill_null(-np.inf).to_numpy(), held["high"].fill_null(np.inf).to_numpy()


def _find_recorded_doses(
    records: Records, origins: np.ndarray, names: list[str], variables: DoseVariables
) -> np.ndarray:
    """Return, by series and dose, the total amount recorded at its time, or the total rate just after it."""
    doses, totals = records.sorted_doses, np.zeros((len(origins), len(variables.time)))
    for kind in np.unique(variables.kind):
        rows = doses.filter(pl.col("name") == names[kind])
        series, start, end, amount, rate = (
            rows[name].to_numpy() for name in ("series", "time", "end", "amount", "rate")
        )
        for index in np.flatnonzero(variables.kind == kind):
            time = origins[series] + variables.time[index]
            tolerance = TIME_TOLERANCE * np.abs(time)
            if variables.is_impulse[index]:
                sizes = amount * (np.abs(start - time) <= tolerance)
            else:
                sizes = rate * ((start <= time + tolerance) & ~(end <= time + tolerance))
            totals[:, index] = np.bincount(series, np.nan_to_num(sizes), len(origins))
    return totals
