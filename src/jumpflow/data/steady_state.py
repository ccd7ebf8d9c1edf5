"""Steady states, expanded into the doses that precede them.

These doses all have the time of the steady state. After the reset, each is followed by a *pause* in which only model
time advances, so they neither overlap the recorded history nor affect an earlier prediction.

The last 20 doses are given exactly. A *run-in* can stand for all earlier ones: the regimen's mean rate, held over a few
very long pauses. With it, a first-order decay is within 0.01% of its steady state for half-lives up to 1,000 cycles.
"""

import polars as pl

from jumpflow.data.records import DOSES, EVENT_KEYS, conform_to_schema

PAUSES = pl.Schema([*EVENT_KEYS.items(), ("pause", pl.Float64), ("is_run_in", pl.Boolean)])
_CYCLE_COUNT = 20
_ORDERS_PER_CYCLE = 4  # The dose or infusion start, a pause, the infusion end, and a pause until the next cycle.
_CONSTANT_INFUSION_INTERVALS = 4  # The length of one cycle of a constant infusion, in median intervals.
# In cycles. One would suffice for a linear flow. With several, a nonlinear term is re-evaluated as the state converges.
_RUN_IN_PAUSES = (2**5, 2**10, 2**15, 2**20)
_RUN_IN_ORDERS = len(_RUN_IN_PAUSES) + 2  # Also the start of the mean rate, and a pause until the first cycle.
ORDERS_PER_STEADY_STATE = _RUN_IN_ORDERS + _ORDERS_PER_CYCLE * _CYCLE_COUNT + 1  # The last is for the recorded dose.
_ORDER, _INTERVAL, _DURATION, _RATE = map(pl.col, ("order", "interval", "duration", "rate"))

type _DosesAndPauses = tuple[list[pl.DataFrame], list[pl.DataFrame]]


def expand_steady_states(
    steady_states: pl.DataFrame, median_interval: float, with_run_in: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the preceding doses as `DOSES`, and the pauses as `PAUSES`."""
    is_constant, constant_duration = _INTERVAL <= 0, _CONSTANT_INFUSION_INTERVALS * median_interval
    regimens = steady_states.drop("end").with_columns(
        interval=pl.when(is_constant).then(constant_duration).otherwise(_INTERVAL),
        duration=pl.when(is_constant).then(constant_duration).otherwise(_DURATION.fill_null(0)),
        is_run_in=False,
    )
    parts = [_build_cycles(regimens.with_columns(_ORDER + _RUN_IN_ORDERS * with_run_in))]
    if with_run_in:
        parts.append(_build_run_in(regimens))
    doses = pl.concat(conform_to_schema(frame, DOSES) for frames, _ in parts for frame in frames)
    pauses = pl.concat(conform_to_schema(frame, PAUSES) for _, frames in parts for frame in frames)
    return doses, pauses.filter(pl.col("pause") > 0)


def _build_cycles(regimens: pl.DataFrame) -> _DosesAndPauses:
    cycles = regimens.join(pl.DataFrame({"cycle": range(_CYCLE_COUNT)}), how="cross")
    cycles = cycles.with_columns(_ORDER + _ORDERS_PER_CYCLE * pl.col("cycle"))
    infusions = cycles.drop_nulls("rate").drop("amount")
    doses = [cycles.filter(_RATE.is_null()), infusions, infusions.with_columns(_ORDER + 2, rate=0.0)]
    pauses = [
        infusions.with_columns(_ORDER + 1, pause=_DURATION),
        cycles.with_columns(_ORDER + 3, pause=_INTERVAL - _DURATION),
    ]
    return doses, pauses


def _build_run_in(regimens: pl.DataFrame) -> _DosesAndPauses:
    """Each dose is spread over one cycle around its own midpoint, so the error is second order in the interval."""
    starts = regimens.with_columns(rate=pl.coalesce(_RATE * _DURATION, "amount") / _INTERVAL).drop("amount")
    doses = [starts, starts.with_columns(_ORDER + len(_RUN_IN_PAUSES), rate=0.0)]
    pauses = [
        regimens.with_columns(_ORDER + offset, pause=cycle_count * _INTERVAL, is_run_in=True)
        for offset, cycle_count in enumerate(_RUN_IN_PAUSES, 1)
    ]
    pauses.append(regimens.with_columns(_ORDER + _RUN_IN_ORDERS - 1, pause=(_INTERVAL - _DURATION) / 2))
    return doses, pauses
