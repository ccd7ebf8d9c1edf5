"""The regimens that a plan may choose among: amounts, and the times of their doses."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.predictor import DoseVariables

MAX_AMOUNTS, MAX_DOSES = 20_000, 2000


class Schedule(NamedTuple):
    """The times of doses after the last reading. With a `duration`, each is infused over that span."""

    times: tuple[float, ...]
    duration: float | None


@dataclass(frozen=True)
class RegimenSpace:
    """One intervention, given in equal amounts from `low` to `high`.

    Attributes:
        is_impulse: Whether training had impulses of it.
        times: If given, the dose times, or with `intervals` the first of them.
        tablets: If given, an amount is a sum of these sizes.
        has_loading_dose: Whether the first amount may differ.
    """

    kind: int
    name: str
    low: float
    high: float
    is_impulse: bool
    times: list[float]
    intervals: list[float]
    tablets: list[float]
    duration: float | None
    has_loading_dose: bool

    def list_amounts(self) -> np.ndarray:
        """Without tablets, the amounts have three significant digits."""
        if not self.tablets:
            largest = max(abs(self.low), abs(self.high), 1e-30)
            magnitudes = pl.Series(np.geomspace(largest / 1000, largest, 4000)).round_sig_figs(3).to_numpy()
            amounts = np.concatenate([magnitudes, -magnitudes, [0, self.low, self.high]])
        else:
            amounts = np.zeros(1)
            for size in self.tablets:
                if len(amounts) * (count := max(self.high, 0) / size + 1) > 100 * MAX_AMOUNTS:
                    raise JumpflowError(f"{cite_parameter('tablet', size)} allows too many amounts. Give larger sizes.")
                sums = (amounts[:, None] + size * np.arange(int(count + 1e-9))).ravel()
                amounts = np.unique(pl.Series(sums[sums <= self.high * (1 + 1e-9)]).round_sig_figs(12))
        amounts = np.unique(amounts[(amounts >= self.low) & (amounts <= self.high)])
        if not len(amounts):
            raise JumpflowError(f"No sum of {cite_parameter('tablet')} sizes is within {cite_parameter('dose')}.")
        return amounts[:: math.ceil(len(amounts) / MAX_AMOUNTS)]

    def list_schedules(self, records: Records, horizon: float) -> list[list[Schedule]]:
        """Return each series' choices, longest interval first. What is not given continues the series' own doses."""
        habits = {series: (lead, gap) for series, lead, gap, _ in summarize_past_doses(records, self.name).rows()}
        choices, dose_count = [], 0
        for series in range(len(records.ids)):
            choices.append(self._list_series_schedules(horizon, *habits.get(series, (None, None))))
            dose_count += sum(len(schedule.times) for schedule in choices[-1])
            limits.check_limit("expanded doses", dose_count, "Plan for fewer series or intervals at once.")
        return choices

    def build_variables(self, schedule: Schedule) -> tuple[DoseVariables, np.ndarray]:
        """Return the schedule's variables, and their values for an amount of 1. An infusion is a start and a stop."""
        times, unit = np.array(schedule.times), np.ones(len(schedule.times))
        if schedule.duration:
            times, unit = np.append(times, times + schedule.duration), np.append(unit / schedule.duration, 0 * unit)
        kind = np.full(len(times), self.kind)
        is_impulse = np.full(len(times), self.is_impulse and not schedule.duration)
        return DoseVariables(kind, times, self.low * unit, self.high * unit, is_impulse), unit

    def _list_series_schedules(self, horizon: float, last_lead: float | None, last_gap: float | None) -> list[Schedule]:
        continues_doses = (self.is_impulse or self.duration) and not self.times
        duration, intervals = self.duration, self.intervals or ([last_gap] if last_gap and continues_doses else [])
        schedules = []
        for interval in sorted(intervals, reverse=True):
            if horizon > MAX_DOSES * interval:
                raise JumpflowError(
                    f"A regimen has at most {MAX_DOSES:,} doses. Lengthen {cite_parameter('interval')}."
                )
            due = 0 if last_lead is None else max(last_lead + min(last_gap or interval, interval), 0)
            times = np.arange(self.times[0] if self.times else due, horizon - 1e-9 * interval, interval)
            schedules.append(Schedule(tuple(times.round(9).tolist()), duration))
        schedules = [each for each in schedules or [Schedule(tuple(self.times or [0]), duration)] if each.times]
        if not schedules or max(schedules[0].times) >= horizon:
            raise JumpflowError(
                f"A dose falls after the end of the targets, {horizon:g} after the last reading. "
                f"Give an earlier {cite_parameter('dose_at')}."
            )
        if duration and any((np.diff(schedule.times) <= duration).any() for schedule in schedules):
            raise JumpflowError(f"{cite_parameter('duration')} must be shorter than the time between doses.")
        return schedules


def summarize_past_doses(records: Records, name: str) -> pl.DataFrame:
    """Return each `series`, the `lead` of its last past dose, and its recent doses' median `gap` and `duration`."""
    doses = records.add_series_index(
        records.doses.filter((pl.col("name") == name) & (pl.coalesce("amount", "rate") != 0))
    )
    doses = doses.with_columns(lead=pl.col("time") - records.origin_times[doses["series"].to_numpy()])
    summary = (
        doses.filter(pl.col("lead") < 0)
        .sort("lead")
        .group_by("series")
        .agg(
            pl.last("lead"),
            gap=pl.col("lead").unique(maintain_order=True).diff().tail(3).median(),
            duration=(pl.col("end") - pl.col("time")).tail(3).median(),
        )
    )
    # A dose at steady state states its interval, and stands for earlier doses.
    steady = records.add_series_index(records.steady_states.filter(pl.col("interval") > 0, name=name))
    stated = steady.sort("time").group_by("series").agg(pl.last("interval"))
    return summary.join(stated, "series", "left").with_columns(gap=pl.coalesce("gap", "interval")).drop("interval")
