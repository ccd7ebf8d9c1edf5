"""An end-to-end example on simulated patients: tables, a fit, forecasts under two plans, and a plot."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
from matplotlib.figure import Figure

from jumpflow import plots
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.generated_files import check_replaceable, record_generated_files
from jumpflow.palette import SERIES_COLORS, TEXT_COLOR
from jumpflow.simulators.dataset import Tables
from jumpflow.simulators.titration import HORIZON, ORIGIN, TitrationSimulator
from jumpflow.tables.writers import write_table

PLAN_LABELS = {"keep": "keep the rate", "raise": "raise it by 4"}
RESULT_NAMES = ("model.jumpflow", "forecast.csv", "forecast.png")
TRAINING_STEPS = 800


def run_demo(output_directory: Path) -> str:
    """Write the tables, model, forecast and plot to `output_directory`, and return a summary of the results."""
    dataset = TitrationSimulator().simulate_dataset(seed=0, series=300)
    train, test, truth = output_directory / "train", output_directory / "test", dataset.test["truth"]
    check_replaceable(output_directory, RESULT_NAMES)
    replace(dataset, test=dataset.test | {"query": truth.select("id", "time")}).write_csv(output_directory)
    model = Forecaster(model="imode", horizon=HORIZON, steps=TRAINING_STEPS)
    model.fit(train / "observations.csv", train / "interventions.csv")
    forecast = model.forecast(test / "observations.csv", test / "interventions.csv", at=test / "query.csv")
    cases = forecast.with_columns(truth["value"])
    figure = _plot_patients(dataset.test, cases)
    writers: list[Callable[[Path], None]] = [model.save, partial(write_table, forecast), partial(plots.save, figure)]
    for name, write_file in zip(RESULT_NAMES, writers, strict=True):
        with record_generated_files(output_directory, [name]):
            write_file(output_directory / name)

    point, value = pl.col("point"), pl.col("value")
    contrast = pl.when(pl.col("id").str.ends_with("-raise")).then(2).otherwise(-2)
    rmse, coverage, estimated_effect, true_effect = cases.select(
        rmse=((point - value) ** 2).mean().sqrt(),
        coverage=value.is_between("lower", "upper").mean(),
        estimated_effect=(contrast * point).mean(),
        true_effect=(contrast * value).mean(),
    ).row(0)
    serve_command = ["jumpflow", "serve", str(output_directory / RESULT_NAMES[0])]
    for kind in ("observations", "interventions"):
        serve_command += [f"--{kind}", str(test / f"{kind}.csv")]
    return (
        f"On new patients, up to an hour ahead, the RMSE is {rmse:.1f}, "
        f"and {coverage:.0%} of readings are inside the 90% intervals.\n"
        f"Raising the rate by 4 is forecast to add {estimated_effect:.1f} to the pressure; "
        f"the true effect is {true_effect:.1f}.\n"
        f"The tables, model, forecast and forecast.png are in {output_directory}. Use the tables as a template.\n"
        f"To try other plans in a browser: {shlex.join(serve_command)}"
    )


def _plot_patients(test: Tables, cases: pl.DataFrame) -> Figure:
    figure, grid = plots.create_figure(2, 3, (11, 4.6), sharex=True, sharey="row", height_ratios=[3, 1])
    for index, (pressure_axes, rate_axes) in enumerate(grid.T):
        # The plans share the history before `ORIGIN`.
        history = test["observations"].filter(id=f"q{index}-keep")
        past_doses = test["interventions"].filter(pl.col("time") < ORIGIN, id=f"q{index}-keep")
        last_rate = past_doses["rate"][-1]
        for color, (plan, label) in zip(SERIES_COLORS, PLAN_LABELS.items(), strict=False):
            forecast, doses = (table.filter(id=f"q{index}-{plan}") for table in (cases, test["interventions"]))
            plots.draw_band(pressure_axes, forecast, color, label)
            pressure_axes.plot(forecast["time"], forecast["value"], "x", color=color, markersize=5)
            rate_axes.plot([ORIGIN, ORIGIN, ORIGIN + HORIZON], [last_rate, *[doses["rate"][-1]] * 2], color=color)
        pressure_axes.plot(history["time"], history["pressure"], "o", color=TEXT_COLOR, markersize=3, label="readings")
        pressure_axes.plot([], [], "x", color=TEXT_COLOR, label="later readings")
        rate_axes.step([*past_doses["time"], ORIGIN], [*past_doses["rate"], last_rate], where="post", color=TEXT_COLOR)
        pressure_axes.set(title=f"patient q{index}", xlim=(180, 425))
        rate_axes.set(xlabel="minutes")
    grid[0, 0].set_ylabel("pressure")
    grid[1, 0].set_ylabel("drug rate")
    plots.add_legend(figure, grid[0, 0].get_legend_handles_labels()[0])
    return figure
