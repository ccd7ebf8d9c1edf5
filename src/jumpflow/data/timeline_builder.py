"""Merging readings, doses, resets and covariate changes into a `Timeline`."""

from dataclasses import replace

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.ragged_arrays import build_sort_keys, find_group_starts, find_last_true_index
from jumpflow.data.records import Records, encode_names
from jumpflow.data.scaling import MAX_ABS_Z_SCORE, DataScaler
from jumpflow.data.steady_state import PAUSES, expand_steady_states
from jumpflow.data.timeline import TIME_TOLERANCE, Timeline

_NO_PAUSES = PAUSES.to_frame()


def build_timeline(
    records: Records, scaler: DataScaler, dtype: str = "float32", uses_clock: bool = False, with_run_in: bool = False
) -> Timeline:
    """Return the records as standardised events of type `dtype`. Records with one time and order share a row.

    Args:
        with_run_in: Whether steady states have a run-in (see `jumpflow.data.steady_state`). Solver steps do not divide
            its pauses, so the model's flow must be stable over any span, and treat a rate as the limit of impulses.
    """
    pauses = _NO_PAUSES
    if len(records.steady_states):
        earlier_doses, pauses = expand_steady_states(records.steady_states, scaler.median_interval, with_run_in)
        records = replace(records, doses=pl.concat([records.doses, earlier_doses]))
    impulses, switches = records.sorted_doses.filter(pl.col("amount") != 0), _list_rate_switches(records.sorted_doses)
    covariates = records.covariates.sort("id", "time")
    changes = covariates.filter(~pl.col("id").is_first_distinct()).with_columns(order=0)
    readings, resets, changes, pauses = map(
        records.add_series_index, (records.readings, records.resets, changes, pauses)
    )
    series, time, entries = _assign_entries([readings, impulses, switches, resets, changes, pauses])
    reading_entry, impulse_entry, switch_entry, reset_entry, change_entry, pause_entry = entries
    entry_count = len(series)
    cell_count = entry_count * (len(scaler.variables) + 2 * len(scaler.interventions))
    limits.check_limit("cells in a timeline", cell_count, "Keep fewer variables, or stream the tables from Parquet.")

    reading, seen, censored = _encode_readings(readings, reading_entry, entry_count, scaler, dtype)
    impulse = np.zeros((entry_count, len(scaler.interventions)), dtype)
    kind = encode_names(impulses["name"], scaler.intervention_names)
    amounts = impulses["amount"].to_numpy() / scaler.amount_units[kind]
    np.add.at(impulse, (impulse_entry, kind), np.clip(amounts, -MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE))
    rate, is_switched = _sum_rates(switches, switch_entry, series, scaler, dtype)
    dosed = is_switched | impulse.any(1)
    reset = np.isin(np.arange(entry_count), reset_entry) if len(reset_entry) else None
    pause, is_run_in = np.zeros(entry_count, dtype), np.zeros(entry_count, bool)
    pause[pause_entry] = pauses["pause"].to_numpy() / scaler.median_interval
    is_run_in[pause_entry] = pauses["is_run_in"].to_numpy()

    is_event = seen.any(1) | dosed | (pause > 0)
    is_event[reset_entry] = is_event[change_entry] = True
    entry = np.flatnonzero(is_event)
    series, time = series[entry], time[entry]
    all_series = np.arange(len(records.ids))
    first_rows = np.searchsorted(series, all_series)
    start_times = np.where(np.append(series, -1)[first_rows] == all_series, np.append(time, 0)[first_rows], 0)
    series, time = np.insert(series, first_rows, all_series), np.insert(time, first_rows, start_times)
    if (clock := scaler.daily_clock) and clock.timezone:  # Tables from another zone have their own local time.
        clock = replace(clock, timezone=records.time_axis.timezone or clock.timezone)
    covariate_series = records.find_series_indices(covariates["id"])
    return Timeline(
        median_interval=scaler.median_interval,
        series=series,
        time=time,
        entry=np.insert(entry, first_rows, 0),
        covariate_row=_find_covariate_rows(covariate_series, covariates["time"].to_numpy(), series, time),
        covariates=np.pad(scaler.encode_covariates(covariates), ((1, 0), (0, 0))).astype(dtype),
        reading=reading,
        seen=seen,
        censored=censored,
        impulse=impulse,
        rate=rate,
        dosed=dosed,
        reset=reset,
        pause=pause,
        is_run_in=is_run_in,
        uses_clock=uses_clock,
        daily_clock=clock,
    )


def _encode_readings(
    readings: pl.DataFrame, entry: np.ndarray, entry_count: int, scaler: DataScaler, dtype: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return `reading`, `seen` and `censored`, by entry and variable."""
    variable, values = encode_names(readings["variable"], scaler.variable_names), readings["value"].to_numpy().copy()
    order = np.argsort(variable.astype(np.int16), kind="stable")
    bounds = np.searchsorted(variable[order], np.arange(1, len(scaler.variables)))
    for variable_scaler, rows in zip(scaler.variables, np.split(order, bounds), strict=True):
        values[rows] = variable_scaler.encode_values(values[rows])
    reading, seen = (np.zeros((entry_count, len(scaler.variables)), kind) for kind in (dtype, bool))
    reading[entry, variable], seen[entry, variable] = values, True
    if not readings["censored"].to_numpy().any():
        return reading, seen, None
    censored = np.zeros_like(reading)
    censored[entry, variable] = readings["censored"].to_numpy()
    return reading, seen, censored


def _list_rate_switches(doses: pl.DataFrame) -> pl.DataFrame:
    """Return each start and end of a rate, with its `change` to the summed rate and to the number `running`."""
    rates, keys = doses.filter(pl.col("rate") != 0), ("series", "course", "name")
    starts = rates.select(*keys, "time", "order", change="rate", running=1)
    ends = rates.select(*keys, time="end", order=pl.col("last").fill_null(0), change=-pl.col("rate"), running=-1)
    return pl.concat([ends.drop_nulls("time"), starts])


def _assign_entries(tables: list[pl.DataFrame]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Number the distinct (series, time, order) keys from 1. Return their series and times, and each row's number."""
    keys = [np.concatenate([table[name].to_numpy() for table in tables]) for name in ("series", "time", "order")]
    permutation = np.argsort(build_sort_keys(*keys[:2]), kind="stable")
    series, time, order = (column[permutation] for column in keys)
    is_new = find_group_starts(series) | (np.diff(time, prepend=0) > TIME_TOLERANCE * np.abs(time))
    time = time[find_last_true_index(is_new)]
    if order.any():
        within_time = np.lexsort((order, is_new.cumsum()))
        permutation, is_new = permutation[within_time], is_new | find_group_starts(order[within_time])
    entry = np.empty(len(permutation), np.int64)
    entry[permutation] = is_new.cumsum()
    entries = np.split(entry, np.cumsum([len(table) for table in tables])[:-1])
    return np.append(-1, series[is_new]), np.append(0, time[is_new]), entries


def _sum_rates(
    switches: pl.DataFrame, entry: np.ndarray, series: np.ndarray, scaler: DataScaler, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the summed rates after each entry, and whether they differ from those before it."""
    rate, is_switched = np.zeros((len(series), len(scaler.interventions)), dtype), np.zeros(len(series), bool)
    if switches.is_empty():
        return rate, is_switched
    kind = encode_names(switches["name"], scaler.intervention_names)
    order = np.argsort(kind * len(series) + entry, kind="stable")
    change, running = (pl.col(name).cum_sum().over("course") for name in ("change", "running"))
    table = switches[["course", "change", "running"]][order].select(
        "course", pl.when(running > 0).then(change).otherwise(0)
    )
    is_last = np.roll(find_group_starts(kind[order], entry[order]), -1)
    kind, entry, course, total = (
        array[is_last] for array in (kind[order], entry[order], *map(pl.Series.to_numpy, table))
    )
    previous = np.where(find_group_starts(course), 0, np.roll(total, 1))
    is_changed = np.abs(total - previous) > 1e-9 * np.abs(previous)
    for index in np.unique(kind[is_changed]):
        rows, values, is_set = is_changed & (kind == index), np.zeros(len(series)), find_group_starts(series)
        values[entry[rows]] = total[rows] / scaler.rate_units[index]
        is_set[entry[rows]] = is_switched[entry[rows]] = True
        rate[:, index] = np.clip(values[find_last_true_index(is_set)], -MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE)
    return rate, is_switched


def _find_covariate_rows(
    covariate_series: np.ndarray, covariate_time: np.ndarray, series: np.ndarray, time: np.ndarray
) -> np.ndarray:
    """Return 1 + the row of covariates in force after each event, or 0. A series' first row holds from its start."""
    keys = build_sort_keys(covariate_series, np.where(find_group_starts(covariate_series), -np.inf, covariate_time))
    row = np.searchsorted(keys, build_sort_keys(series, time + TIME_TOLERANCE * np.abs(time)), side="right")
    return np.where(np.append(-1, covariate_series)[row] == series, row, 0)
