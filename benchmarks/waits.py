"""Time every command except `fit`, through the command line and through Python, and print docs/speed.md's tables.

uv run benchmarks/waits.py [PATTERN...] [--only commands python growth] [--series N...] [--models DIR]
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import jumpflow as jf
from jumpflow.simulators.doc_examples import simulate_dosing
from jumpflow.simulators.titration import TitrationSimulator
from jumpflow.tables.loader import InputTables
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.training.training_data import open_training_data

EQUATION_FILE = Path(__file__).resolve().parent / "population_models" / "theophylline.toml"
SERIES_LENGTH = 72
FORECAST_COMMANDS = ("forecast", "whatif", "attainment", "plan", "sample", "smooth", "evaluate")
COMMANDS = {
    "drug": (*FORECAST_COMMANDS, "parameters", "report", "inspect"),
    "state-space": FORECAST_COMMANDS[:4],
    "neural": FORECAST_COMMANDS,
    "classifier": ("classify",),
}
# The number of series, their length, the length of one more series, and the number of queries per series.
FORECAST_SIZES = {
    "1,000 series of 100 readings": (1000, 100, 1, 6),
    "Ten times the series": (10_000, 100, 1, 6),
    "Ten times as long": (1000, 1000, 1, 6),
    "One more series, of 100,000 readings": (1000, 100, 100_000, 6),
    "A million queries": (10_000, 10, 1, 100),
}
SEEDS = itertools.count(1)  # Each call gets new tables, so that none reuses the cached state of another.

type Tables = dict[str, pl.DataFrame]


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_python(*arguments: object) -> str:
    """Return the output of a process whose compilation cache is in the working directory."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache"}
    return subprocess.run(command, capture_output=True, env=environment, text=True, check=True).stdout


def print_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{float(f'{cell:.2g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def print_header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def build_pressure_tables(lengths: list[int]) -> Tables:
    """Return random readings about 10 minutes apart, and a rate change at each."""
    rng, series = np.random.default_rng(next(SEEDS)), np.repeat(np.arange(len(lengths)), lengths)
    times = pl.DataFrame({"id": series, "time": rng.integers(5, 16, len(series))})
    times = times.with_columns(pl.col("time").cum_sum().over("id"))
    return {
        "observations": times.with_columns(pressure=rng.normal(75, 5, len(times)).round(2)),
        "interventions": times.with_columns(name=pl.lit("drug"), rate=rng.uniform(4, 10, len(times)).round(2)),
    }


def build_tables(family: str, series_count: int) -> Tables:
    if family == "drug":
        return simulate_dosing(next(SEEDS), series_count).train
    return build_pressure_tables([SERIES_LENGTH] * series_count)


def build_plan(family: str) -> pl.DataFrame:
    """Return a plan with a new dose size."""
    factor = 1 + next(SEEDS) / 1e4
    if family == "drug":
        return pl.DataFrame({"time": [0], "amount": 100 * factor, "interval": 12, "count": 4})
    return pl.DataFrame({"time": [0], "name": "drug", "rate": 8 * factor})


def build_options(family: str, command: str) -> dict[str, Any]:
    """Return the keyword arguments of `command`, which are also its command-line options."""
    horizon = {"horizon": 48, "step": 1} if family == "drug" else {"horizon": 60}
    target = "min(DV,36,48)=1..5" if family == "drug" else "pressure=70..80"
    doses = {"dose": "dose=10..300", "interval": 12} if family == "drug" else {"dose": "drug=0..15"}
    return {
        "forecast": horizon,
        "whatif": horizon | {"plans": {"none": None, "new": build_plan(family)}},
        "attainment": {"target": target, "plans": {"new": build_plan(family)}},
        "plan": {"target": target, **doses},
        "sample": horizon,
    }.get(command, {})


@cache
def get_model_path(family: str, directory: Path) -> Path:
    """Fit the family's model, unless `directory` holds it."""
    if not (path := directory / f"{family}.jumpflow").exists():
        tables = TitrationSimulator().simulate_dataset(series=400 if family == "neural" else 60).train
        if family == "drug":
            model = jf.Forecaster(model=EQUATION_FILE, verbose=False).fit(**simulate_dosing().train)
        elif family == "classifier":
            labels = tables["observations"].group_by("id").agg(label=pl.col("pressure").mean() > 75)
            model = jf.Classifier(steps=10, verbose=False).fit(**tables, labels=labels)
        else:
            settings = {"model": "imode", "steps": 300} if family == "neural" else {"model": family}
            model = jf.Forecaster(horizon=60, verbose=False, **settings).fit(**tables)
        model.save(path)
    return path


@cache
def load_model(path: Path) -> Any:
    model = jf.load(path)
    model.verbose = False
    return model


def time_command(family: str, command: str, model_path: Path) -> list[float]:
    """Return the durations of two runs on one series. The first compiles what no earlier command has."""
    arguments = ["-m", "jumpflow", command, model_path]
    arguments += [] if command == "inspect" else ["--out", "out.html" if command == "report" else "out.csv"]
    for kind, table in build_tables(family, 1).items():
        table.write_csv(f"{kind}.csv")
        arguments += [f"--{kind}", f"{kind}.csv"]
    options = build_options(family, command)
    for name, plan in options.pop("plans", {}).items():
        if plan is not None:
            plan.write_csv(name := f"{name}.csv")
        arguments += ["--plan", name]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    return [time_call(partial(run_python, *arguments)) for _ in range(2)]


def time_method(family: str, command: str, model_path: Path, series_counts: list[int]) -> list[float | str]:
    """Return the durations, once compiled, for a new plan on a known series, one new series, and `series_counts`."""
    model = load_model(model_path)
    function = {
        "evaluate": partial(jf.evaluate, models=model),
        "report": partial(jf.write_report, model, "out.html"),
        "inspect": jf.inspect,
    }.get(command) or getattr(model, "predict_proba" if command == "classify" else command)

    def time_tables(tables: Tables) -> float:
        return time_call(partial(function, **tables, **build_options(family, command)))

    time_tables(tables := build_tables(family, 1))
    seconds = [np.median([time_tables(tables) for _ in range(5)]) if command in ("whatif", "attainment") else ""]
    seconds.append(min(time_tables(build_tables(family, 1)) for _ in range(2)))
    # Every count above 48 uses the same compiled programs, so one warm-up call serves all.
    return seconds + [time_tables(build_tables(family, count)) for count in series_counts[:1] + series_counts][1:]


def time_forecast(model_path: str, *sizes: str) -> None:
    """Print one forecast's duration, after compilation, and the peak memory. It needs a separate process."""
    model, (series_count, length, extra_length, query_count) = load_model(Path(model_path)), map(int, sizes)
    model.forecast(**build_pressure_tables([2] * 200 + [7000]), horizon=60)
    tables = build_pressure_tables([length] * series_count + [extra_length])
    seconds = time_call(partial(model.forecast, **tables, horizon=10 * query_count))
    print(json.dumps([seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e6]))


def time_tracker(model_path: Path) -> None:
    tracker = load_model(model_path).track()
    seconds = [time_call(partial(tracker.observe, 10 * index, {"pressure": 75})) for index in range(3000)][1000:]
    forecast_seconds = min(time_call(partial(tracker.forecast, 60)) for _ in range(3))
    print(f"\nAn online update: mean {np.mean(seconds) * 1e3:.2f} ms, slowest {max(seconds) * 1e3:.0f} ms.")
    print(f"A tracker's forecast: {forecast_seconds * 1e3:.0f} ms.")


def time_reading() -> None:
    for kind, table in (tables := build_pressure_tables([100] * 10_000)).items():
        table.write_csv(f"{kind}.csv")

    def read_tables() -> None:
        with open_training_data(InputTables(*(f"{kind}.csv" for kind in tables)), ReaderConfig(), stream=False):
            pass

    print(
        f"From CSV to scaled timelines: {2 / min(time_call(read_tables) for _ in range(2)):.2f} million rows a second."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="Regular expressions, such as 'drug (plan|whatif)'.")
    parser.add_argument("--only", nargs="+", choices=["commands", "python", "growth"], default=["commands", "python"])
    parser.add_argument("--series", nargs="*", type=int, default=[50, 500], help="The sizes timed in Python.")
    parser.add_argument("--models", type=Path, help="An existing directory that keeps the fitted models between runs.")
    options = parser.parse_args()
    cases = [
        (family, command)
        for family, commands in COMMANDS.items()
        for command in commands
        if any(re.search(pattern, f"{family} {command}") for pattern in options.patterns)
    ]
    with tempfile.TemporaryDirectory() as directory:
        get_path = partial(get_model_path, directory=(options.models or Path(directory)).resolve())
        os.chdir(directory)
        if "commands" in options.only:
            print_header("Model", "Command, for one series", "First run, s", "Later runs, s")
            print_row("", '`python -c "import jax"`', "", time_call(partial(run_python, "-c", "import jax")))
            print_row("", "`--help`", "", time_call(partial(run_python, "-m", "jumpflow", "--help")))
            for family, command in cases:
                print_row(family, f"`{command}`", *time_command(family, command, get_path(family)))
        if "python" in options.only:
            counts = (f"{count} series" for count in options.series)
            print_header("Model", "In Python, s", "New plan, same series", "1 series", *counts)
            for family, command in cases:
                print_row(family, f"`{command}`", *time_method(family, command, get_path(family), options.series))
        if "growth" in options.only:
            print_header("A neural forecast in Python, once compiled", "Seconds", "Peak GB")
            for name, sizes in FORECAST_SIZES.items():
                print_row(name, *json.loads(run_python(Path(__file__).resolve(), "worker", get_path("neural"), *sizes)))
            time_tracker(get_path("neural"))
            time_reading()


if __name__ == "__main__":
    time_forecast(*sys.argv[2:]) if sys.argv[1:2] == ["worker"] else main()
