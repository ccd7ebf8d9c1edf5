"""The small systems of the manual's worked examples."""

from datetime import datetime

import numpy as np
import polars as pl
from scipy import integrate, signal

from jumpflow.simulators.dataset import SimulatedDataset, Tables, build_table, create_ids

QUANTIFICATION_LIMIT = 0.2


def _apply_lags(inputs: np.ndarray, *time_constants: float) -> np.ndarray:
    """Filter the last axis of `inputs` through a cascade of first-order lags. Each adds a delay of one step."""
    for time_constant in time_constants:
        inputs = signal.lfilter([0, 1 / time_constant], [1, 1 / time_constant - 1], inputs)
    return inputs


def _build_rate_table(ids: list[str], name: str, rates: np.ndarray) -> pl.DataFrame:
    """Return an interventions table with a row for each change of the non-negative `rates`, by series and step."""
    return build_table(ids, np.diff(rates, prepend=-1) != 0, name=name, rate=rates)


def simulate_dosing(seed: int = 0, series: int = 60) -> SimulatedDataset:
    """Simulate an event table of three oral doses, 12 hours apart, with left-censored concentrations.

    The test split has three new subjects, and their true `ka`, `cl` and `v` in the table `parameters`.
    """
    rng = np.random.default_rng(seed)
    hours = np.arange(61)

    def simulate_study(count: int, first_id: int, sampling_hours: list[int]) -> tuple[pl.DataFrame, pl.DataFrame]:
        weight = rng.normal(70, 12, (count, 1)).round()
        dose = rng.choice([50.0, 100, 200], (count, 1))
        absorption, elimination, volume = rng.lognormal(np.log([[[1.0]], [[0.12]], [[0.3]]]), 0.2, (3, count, 1))
        since_dose = np.maximum(hours - np.array([0, 12, 24])[:, None, None], 0)
        exponentials = np.exp(-elimination * since_dose) - np.exp(-absorption * since_dose)
        response = exponentials.sum(0) / (1 - elimination / absorption)
        concentration = dose / (volume * weight) * response * rng.lognormal(0, 0.1, response.shape)
        ids = [str(first_id + index) for index in range(count)]
        is_observed = np.broadcast_to(np.isin(hours, sampling_hours), concentration.shape)
        reported = concentration.clip(QUANTIFICATION_LIMIT).round(2)
        is_censored = concentration < QUANTIFICATION_LIMIT
        rows = [
            build_table(ids, dose > 0, amt=dose, wt=weight).with_columns(evid=1, ii=12, addl=2),
            build_table(ids, is_observed, dv=reported, cens=1 * is_censored).with_columns(evid=0),
        ]
        events = pl.concat(rows, how="diagonal").sort(pl.col("id").cast(int), "time").rename(str.upper)
        parameters = build_table(ids, dose > 0, ka=absorption, cl=elimination * volume * weight, v=volume * weight)
        return events, parameters.drop("time")

    train_events, _ = simulate_study(series, 1, [1, 2, 4, 8, 11, 23, 26, 36, 48, 60])
    test_events, test_parameters = simulate_study(3, series + 1, [1, 4, 11])
    return SimulatedDataset({"events": train_events}, {"events": test_events, "parameters": test_parameters})


def simulate_glucose(seed: int = 0, series: int = 8) -> SimulatedDataset:
    """Simulate five days of sensor readings, 15 minutes apart. A fifth of the meals have a bolus but are not logged."""
    rng = np.random.default_rng(seed)

    def simulate_subjects(ids: list[str]) -> Tables:
        shape = (len(ids), 480)
        carbs = rng.integers(20, 90, shape) * (rng.random(shape) < 0.04)
        bolus = (carbs / 10 * rng.uniform(0.5, 1.5, shape)).round(1)
        drift = _apply_lags(rng.normal(0, 6, shape), 16)
        glucose = 8 + _apply_lags(carbs, 2, 5) - 10 * _apply_lags(bolus, 4, 5) + drift + rng.normal(0, 0.2, shape)
        is_logged = (carbs > 0) & (rng.random(shape) > 0.2)
        doses = [
            build_table(ids, is_logged, name="carbs", amount=1.0 * carbs),
            build_table(ids, bolus > 0, name="bolus", amount=bolus),
        ]
        tables = {
            "observations": build_table(ids, np.ones(shape, bool), glucose=glucose.clip(2).round(1)),
            "interventions": pl.concat(doses),
        }
        timestamp = datetime(2026, 3, 2) + pl.duration(minutes=15 * pl.col("time"))
        return {kind: table.with_columns(time=timestamp) for kind, table in tables.items()}

    return SimulatedDataset(simulate_subjects(create_ids("p{}", series)), simulate_subjects(["new0"]))


def simulate_oven(seed: int = 0, series: int = 60) -> SimulatedDataset:
    """Simulate one-hour runs of a heater whose power changes every 10 minutes, labelled by whether the door is ajar."""
    rng = np.random.default_rng(seed)

    def simulate_runs(ids: list[str]) -> Tables:
        power = rng.integers(0, 101, (len(ids), 6)).repeat(10, 1)
        is_ajar = rng.random(len(ids)) < 0.4
        temperature = 20 + np.where(is_ajar[:, None], 1.2 * _apply_lags(power, 3, 6), 2 * _apply_lags(power, 3, 10))
        is_observed = rng.random(power.shape) < 0.7
        return {
            "observations": build_table(ids, is_observed, temperature=rng.normal(temperature, 1).round(1)),
            "interventions": _build_rate_table(ids, "heater", power),
            "labels": pl.DataFrame({"id": ids, "label": np.where(is_ajar, "ajar", "shut")}),
        }

    return SimulatedDataset(simulate_runs(create_ids("run{}", series)), simulate_runs(create_ids("new{}", 10)))


def simulate_exchanger(seed: int = 0, series: int = 1) -> SimulatedDataset:
    """Simulate ten-hour logs of a heat exchanger, with a reading each minute.

    The outlet temperature settles at 40 + 0.6 steam - 0.3 feed, with a time constant of 12 minutes. The steam valve
    acts after a dead time of 3 minutes.
    """
    rng = np.random.default_rng(seed)
    decay = np.exp(-1 / 12)

    def simulate_logs(ids: list[str]) -> Tables:
        steam = rng.integers(20, 81, (len(ids), 40)).repeat(15, 1)
        feed = rng.integers(20, 61, (len(ids), 15)).repeat(40, 1)
        delayed_steam = np.pad(steam, ((0, 0), (3, 0)), mode="edge")[:, :-3]
        steady_state = 40 + 0.6 * delayed_steam - 0.3 * feed
        initial = steady_state[:, :1]
        temperature = initial + signal.lfilter([0, 1 - decay], [1, -decay], steady_state - initial)
        readings = rng.normal(temperature, 0.2).round(2)
        return {
            "observations": build_table(ids, np.ones(steam.shape, bool), temperature=readings),
            "interventions": pl.concat([_build_rate_table(ids, "steam", steam), _build_rate_table(ids, "feed", feed)]),
        }

    return SimulatedDataset(simulate_logs(create_ids("log{}", series)), simulate_logs(["new0"]))


def simulate_tank(seed: int = 0, series: int = 8) -> SimulatedDataset:
    """Simulate one-hour runs of a pumped tank that starts at a level of 5 dm, with a reading every 2 minutes.

    Its area is 50 dm², and it drains 10 sqrt(level) litres a minute, with the level in dm.
    """
    rng = np.random.default_rng(seed)

    def compute_slope(level: np.ndarray, _time: float, inflow: np.ndarray) -> np.ndarray:
        return (inflow - 10 * np.sqrt(level)) / 50

    def simulate_runs(ids: list[str]) -> Tables:
        pump = rng.integers(10, 46, (len(ids), 3)).repeat(20, 1)
        level = np.full(pump.shape, 5.0)
        for minute in range(1, 60):
            level[:, minute] = integrate.odeint(compute_slope, level[:, minute - 1], [0, 1], (pump[:, minute - 1],))[1]
        is_observed = np.broadcast_to(np.arange(60) % 2 == 1, level.shape)
        return {
            "observations": build_table(ids, is_observed, level=rng.normal(level, 0.05).round(2)),
            "interventions": _build_rate_table(ids, "pump", pump),
        }

    return SimulatedDataset(simulate_runs(create_ids("run{}", series)), simulate_runs(create_ids("new{}", 2)))
