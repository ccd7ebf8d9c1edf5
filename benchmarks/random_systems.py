"""Score the default model on seeded random plants and drug studies, beside the model that generated each.

python benchmarks/random_systems.py --first-seed 1000 --count 20
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import signal

import jumpflow as jf


class RandomTask(NamedTuple):
    """`truth` has `id, time, value`, and the true model's forecast as `best`. Drug studies are scored on logarithms."""

    description: str
    horizon: float
    train: dict[str, pl.DataFrame]
    test: dict[str, pl.DataFrame]
    truth: pl.DataFrame
    is_logarithmic: bool


def draw_plant(rng: np.random.Generator) -> RandomTask:
    """Return a plant of order 1 to 3 with a drifting disturbance, and some of the features that make plants hard."""
    lag, damping, delay = rng.uniform(3, 20), rng.choice([0.25, 0.6, 1.5]), int(rng.choice([0, 0, 2, 5]))
    denominator = [[lag, 1], [lag**2 / 4, damping * lag, 1], np.convolve([lag**2 / 4, damping * lag, 1], [lag / 3, 1])][
        rng.integers(3)
    ]
    is_inverse, is_saturating, is_irregular, is_controlled, has_load = rng.random(5) < [
        0.2 * (len(denominator) > 2),
        0.35,
        0.35,
        0.25,
        0.4,
    ]
    numerator, denominator, _ = signal.cont2discrete(([-lag / 3, 1] if is_inverse else [1], denominator), 1)
    gain, noise_sd = rng.choice([-1, 1]) * rng.uniform(0.3, 3), rng.uniform(0.02, 0.12)
    drift_sd, decay, horizon = (
        noise_sd * rng.uniform(0, 2),
        np.exp(-1 / rng.uniform(30, 300)),
        int(rng.choice([30, 100])),
    )

    def simulate_run(name: str, length: int, history_length: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        valve, load = (
            rng.uniform(-1, 1, length)[(rng.random(length) < 1 / hold).cumsum() % length] for hold in (2 * lag, 80)
        )
        drift = signal.lfilter([drift_sd * np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=length + 1000))[
            -length:
        ]
        is_read = rng.random(length) < (0.5 if is_irregular else 1)
        response = has_load * signal.lfilter([0, 0.04], [1, -0.9], load)
        value, state, mean, variance = (
            drift + rng.normal(0, noise_sd, length),
            np.zeros(len(denominator) - 1),
            0.0,
            drift_sd**2,
        )
        best, last_value = np.zeros(length), 0.0
        for step in range(length):
            response[step] += state[0]
            value[step] += response[step]
            mean, variance = decay * mean, decay**2 * variance + drift_sd**2 * (1 - decay**2)
            best[step] = response[step] + mean
            if is_read[step] and step < history_length:
                kalman_gain, last_value = variance / (variance + noise_sd**2), value[step]
                mean, variance = mean + kalman_gain * (value[step] - best[step]), variance * (1 - kalman_gain)
            if is_controlled and history_length == length:
                valve[step] = np.clip(valve[step] - 0.3 * last_value, -1.2, 1.2)
            delayed = valve[step - delay] if step >= delay else 0
            state = signal.lfilter(
                numerator[0], denominator, [np.tanh(1.5 * delayed) if is_saturating else delayed], zi=state
            )[1]
        times = np.arange(length)
        readings = pl.DataFrame(
            {"id": name, "time": times, "value": 40 + 10 * gain * value, "best": 40 + 10 * gain * best}
        ).filter(is_read)
        inputs = {"valve": 50 + 20 * valve} | ({"load": 10 + 3 * load} if has_load else {})
        return readings, pl.concat(
            pl.DataFrame({"id": name, "time": times, "name": key, "rate": rate}) for key, rate in inputs.items()
        )

    length = int(rng.choice([1000, 3000]))
    readings, inputs = simulate_run("log", length, length)
    test_readings, test_inputs = map(
        pl.concat, zip(*(simulate_run(f"run {n}", 300 + horizon, 300) for n in range(12)), strict=True)
    )
    flags = {
        "inverse": is_inverse,
        "saturating": is_saturating,
        "irregular": is_irregular,
        "closed loop": is_controlled,
        "load": has_load,
    }
    return RandomTask(
        ", ".join(
            [
                f"plant of order {len(denominator) - 1}",
                f"delay {delay}",
                *(name for name, flag in flags.items() if flag),
            ]
        ),
        horizon,
        {"observations": readings.drop("best"), "interventions": inputs},
        {"observations": test_readings.filter(pl.col("time") < 300).drop("best"), "interventions": test_inputs},
        test_readings.filter(pl.col("time") >= 300),
        False,
    )


def draw_drug_study(rng: np.random.Generator) -> RandomTask:
    """Return a study of single doses. New subjects are forecast under repeated doses, from three readings."""
    is_oral, has_peripheral, has_lag, has_weight = rng.random(4) < [0.7, 0.5, 0.3, 0.6]
    half_life, volume, effect_sd, error_sd = (
        rng.uniform(4, 20),
        10 ** rng.uniform(0.7, 2.3),
        rng.uniform(0.15, 0.4),
        rng.uniform(0.08, 0.2),
    )
    clearance = volume * np.log(2) / half_life
    typical = np.array(
        [clearance, volume, clearance * rng.uniform(1, 3), volume * rng.uniform(0.7, 2), rng.uniform(0.6, 2.5), 0.6]
    )

    def compute_curves(count: int, weight: float, times: np.ndarray, dose_times: np.ndarray) -> np.ndarray:
        size = (weight / 70) ** (has_weight * np.array([0.75, 1, 0.75, 1, 0, 0]))
        cl, v, q, vp, ka, lag = (typical * size * rng.lognormal(0, effect_sd, (count, 6))).T[..., None, None]
        total, product = (cl + q) / v + q / vp, cl / v * q / vp
        fast, slow = ((total + sign * np.sqrt(total**2 - 4 * product)) / 2 for sign in (1, -1))
        modes = (
            [(fast, (fast - q / vp) / (fast - slow)), (slow, (q / vp - slow) / (fast - slow))]
            if has_peripheral
            else [(cl / v, 1)]
        )
        since = times[:, None] - dose_times - lag * (has_lag and is_oral)
        elapsed = np.maximum(since, 0)
        curves = (
            share
            * (ka / (ka - k) * (np.exp(-k * elapsed) - np.exp(-ka * elapsed)) if is_oral else np.exp(-k * elapsed))
            for k, share in modes
        )
        return (sum(curves) * (since > 0) / v).sum(-1)

    def simulate_subjects(count: int, times: np.ndarray, dose_times: np.ndarray, is_test: bool) -> list[pl.DataFrame]:
        tables = []
        for index in range(count):
            weight, dose = 70 * rng.lognormal(0, 0.2), rng.choice([100.0, 200.0])
            curves = np.log(dose * compute_curves(1 + 20_000 * is_test, weight, times, dose_times) + 1e-9)
            value = curves[0] + rng.normal(0, error_sd, len(times))
            cost = ((curves[is_test:, :3] - value[:3]) ** 2).sum(1) / error_sd**2 / 2
            best = np.average(curves[is_test:], 0, np.exp(cost.min() - cost))
            readings = pl.DataFrame({"id": index, "time": times, "value": np.exp(value), "best": np.exp(best)}).filter(
                value > -15
            )
            doses = pl.DataFrame({"id": index, "time": dose_times, "name": "drug", "amount": dose})
            tables.append((readings, doses, pl.DataFrame({"id": [index], "weight": weight})))
        return list(map(pl.concat, zip(*tables, strict=True)))

    readings, doses, static = simulate_subjects(
        int(rng.choice([20, 50])), np.array([0.5, 1, 2, 3, 5, 8, 12, 24, 48]), np.zeros(1), False
    )
    test_readings, test_doses, test_static = simulate_subjects(
        40, np.array([2, 5, 11.5, 26, 47.5, 74, 95.5]), 12.0 * np.arange(8), True
    )
    flags = {"oral": is_oral, "lag": has_lag and is_oral, "weight": has_weight}
    return RandomTask(
        ", ".join([f"drug in {1 + has_peripheral} compartments", *(name for name, flag in flags.items() if flag)]),
        84,
        {"observations": readings.drop("best"), "interventions": doses, "static": static},
        {
            "observations": test_readings.filter(pl.col("time") < 12).drop("best"),
            "interventions": test_doses,
            "static": test_static,
        },
        test_readings.filter(pl.col("time") > 12),
        True,
    )


def score_task(task: RandomTask) -> tuple[float, float, int]:
    """Return the RMSE relative to the true model's, the coverage of the 90% intervals, and the number of forecasts."""
    model = jf.Forecaster(horizon=task.horizon, verbose=False).fit(**task.train)
    forecast, truth = model.forecast(**task.test, at=task.truth.select("id", "time")), task.truth["value"].to_numpy()
    transform = np.log if task.is_logarithmic else np.asarray
    actual, best = (
        np.linalg.norm(transform(point.to_numpy()) - transform(truth))
        for point in (forecast["point"], task.truth["best"])
    )
    return actual / best, task.truth["value"].is_between(forecast["lower"], forecast["upper"]).mean(), len(truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    arguments, results = parser.parse_args(), []
    print("| Seed | System | RMSE / true model's | Coverage | Seconds |\n|---|---|---|---|---|")
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        task, start = (
            (draw_drug_study if seed % 5 > 2 else draw_plant)(np.random.default_rng(seed)),
            time.perf_counter(),
        )
        results.append(score_task(task))
        ratio, coverage, _ = results[-1]
        seconds = time.perf_counter() - start
        print(f"| {seed} | {task.description} | {ratio:.2f} | {coverage:.0%} | {seconds:.0f} |", flush=True)
    ratios, coverages, counts = np.transpose(results)
    pooled = np.average(coverages, weights=counts)
    print(f"\nMedian ratio {np.median(ratios):.2f}, largest {ratios.max():.2f}, pooled coverage {pooled:.1%}.")


if __name__ == "__main__":
    main()
