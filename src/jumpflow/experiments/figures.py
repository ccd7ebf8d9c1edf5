"""The IMODE paper's figures: open-loop trajectories, and the norms of the latent states along them."""

from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from jumpflow import plots
from jumpflow.estimators.loading import load
from jumpflow.palette import SERIES_COLORS, TEXT_COLOR
from jumpflow.simulators.dataset import SimulatedDataset, Tables

PLOTTED_MODELS = ("imode-general", "ode-rnn", "gru-decay")  # Those in the paper's figures.
LINE_STYLES = {"h": "-", "z_x": "--", "z_a": ":"}


def write_figures(name: str, dataset: SimulatedDataset, model_files: dict[str, Path], output_directory: Path) -> None:
    """Plot the test series at the 20th, 60th and 90th percentiles of dose count, and three counterfactual pairs."""
    model_names = [model for model in PLOTTED_MODELS if model in model_files] or list(model_files)[:3]
    models = {model: load(model_files[model]) for model in model_names}
    sorted_ids = dataset.test["interventions"].group_by("id").len().sort("len", "id")["id"]
    panel_ids = [[sorted_ids[len(sorted_ids) * decile // 10]] for decile in (2, 6, 9)]
    plots.save(_plot_trajectories(dataset.test, panel_ids, models, with_norms=True), output_directory / f"{name}.png")
    if dataset.branches:
        panel_ids = [[f"b{index}-with", f"b{index}-without"] for index in range(3)]
        figure = _plot_trajectories(dataset.branches, panel_ids, models, with_norms=False)
        plots.save(figure, output_directory / f"{name}-counterfactual.png")


def _plot_trajectories(test: Tables, panel_ids: list[list[str]], models: dict[str, Any], with_norms: bool) -> Figure:
    figure, grid = plots.create_figure(1 + with_norms, len(panel_ids), (12, 3.8 + 3 * with_norms))
    variables = test["observations"].drop("id", "time").columns
    x, y = variables if len(variables) == 2 else ("time", variables[-1])
    for axes, norm_axes, ids in zip(grid[0], grid[-1], panel_ids, strict=True):
        for series_id in ids:
            history, doses, truth = (
                test[kind].filter(id=series_id) for kind in ("observations", "interventions", "truth")
            )
            truth = truth.pivot("variable", index=["id", "time"], aggregate_function="mean")
            axes.plot(history[x], history[y], ".", color=TEXT_COLOR, label="history")
            axes.plot(truth[x], truth[y], color="#bbbbbb", linewidth=5, label="truth")
            for color, (name, model) in zip(SERIES_COLORS, models.items(), strict=False):
                forecast = model.forecast(history, doses, at=truth).pivot("variable", index="time", values="point")
                axes.plot(forecast[x], forecast[y], color=color, label=name)
            if with_norms:
                _draw_norms(norm_axes, models, history, doses, max(truth["time"]) - max(history["time"]))
        axes.set(xlabel=x, ylabel=y)
    for axes in grid[:, 0]:
        handles = {handle.get_label(): handle for handle in axes.get_legend_handles_labels()[0]}
        axes.legend(handles.values(), handles, frameon=False, fontsize="small")
    return figure


def _draw_norms(axes: Any, models: dict[str, Any], history: pl.DataFrame, doses: pl.DataFrame, horizon: float) -> None:
    for color, (name, model) in zip(SERIES_COLORS, models.items(), strict=False):
        for (state,), rows in model.latents(history, doses, horizon=horizon).group_by("state", maintain_order=True):
            axes.plot(rows["time"], rows["norm"], LINE_STYLES[state], color=color, label=f"{name}: {state}")
    axes.vlines(doses["time"].unique(), 0, 1, "#dddddd", transform=axes.get_xaxis_transform())
    axes.set(xlabel="time (grey lines: interventions)", ylabel="norm")
