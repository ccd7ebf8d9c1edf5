"""Interactive Plotly figures, for the report and for notebooks. A figure shows at most six variables."""

__lazy_modules__ = ["scipy"]

from itertools import cycle, product
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl
from scipy import special

from jumpflow.errors import JumpflowError
from jumpflow.palette import SERIES_COLORS, TEXT_COLOR
from jumpflow.report.panels import (
    MAX_SCATTER_POINTS,
    MAX_VARIABLES,
    Panel,
    add_band,
    add_identity_line,
    add_points,
    add_scale_buttons,
    add_trace,
    create_grid,
    create_variable_grid,
    escape_text,
    group_rows,
)
from jumpflow.report.predictive_checks import UNSTRATIFIED


def plot_learning_curves(history: Any) -> go.Figure:
    """Plot the training and validation losses, and mark the step whose weights were kept.

    Args:
        history: A fitted estimator's `fit_.history`.
    """
    figure, (panel,) = create_grid([""], "training step", "loss", height=220)
    for name, color in zip(("training", "validation"), SERIES_COLORS, strict=False):
        add_trace(figure, panel, history.steps, getattr(history, name), name, color)
    if history.steps:
        best = history.best_index
        add_trace(figure, panel, [history.steps[best]], [history.validation[best]], "best", TEXT_COLOR, mode="markers")
    return figure


def plot_forecasts(
    forecasts: pl.DataFrame, readings: pl.DataFrame, doses: pl.DataFrame, unit: str = "time"
) -> go.Figure:
    """Plot one subject's readings and forecasts, above the doses. A plan's traces have its name as their `meta`.

    Args:
        forecasts: The subject's rows of the first table from `diagnostics.compute_forecasts`.
        readings: Its rows of `Forecaster.readings`.
        doses: Its rows of the second table from `diagnostics.compute_forecasts`.
        unit: The title of the time axis.
    """
    variables = group_rows(forecasts, "variable")[:MAX_VARIABLES]
    options = {
        "shared_xaxes": True,
        "vertical_spacing": 0.1 / len(variables),
        "row_heights": [3] * len(variables) + [1],
    }
    figure, (*panels, dose_panel) = create_grid([*(name for name, _ in variables), ""], unit, "", 170, 1, **options)
    for panel, (variable, variable_rows) in zip(panels, variables, strict=True):
        for plan, rows in group_rows(variable_rows, "plan"):
            add_band(figure, panel, rows, f"forecast{_format_status_suffix(rows)}", SERIES_COLORS[0], meta=plan)
        rows = readings.filter(variable=variable)
        add_trace(figure, panel, rows["time"], rows["value"], "readings", TEXT_COLOR, mode="markers", marker_size=5)
    names = doses["name"].unique().sort().to_list()
    hover_text = pl.coalesce(pl.format(f"{size} {{}}", pl.col(size).round_sig_figs(4)) for size in ("amount", "rate"))
    style = {"mode": "markers", "marker": {"symbol": "triangle-up", "size": 10}, "hoverinfo": "x+text+name"}
    for (plan, name), rows in doses.partition_by("plan", "name", as_dict=True).items():
        index, text = names.index(name), rows.select(hover_text).to_series().to_list()
        color = SERIES_COLORS[1 + index % 5]
        add_trace(figure, dose_panel, rows["time"], [index] * len(rows), name, color, meta=plan, text=text, **style)
    ticks = {"tickvals": list(range(len(names))), "ticktext": [*map(escape_text, names)]}
    return figure.update_yaxes(**ticks, range=[-1, max(len(names), 1)], zeroline=False, automargin=True, **dose_panel)


def plot_backtest_predictions(cases: pl.DataFrame) -> go.Figure:
    """Plot the observed values against the point forecasts, for a sample of up to 2,500 cases per variable.

    Args:
        cases: One model's rows of `Backtest.cases`.
    """
    figure, panels = _plot_scatter_panels(cases, "point", "value", "forecast from earlier readings", "observed")
    for panel, rows in panels:
        add_identity_line(figure, panel, [rows["value"].min(), rows["value"].max()])
    return figure


def plot_residuals(cases: pl.DataFrame, unit: str = "time") -> go.Figure:
    """Plot the standardised residual of each next reading against the time since the start of its series.

    Args:
        cases: One model's rows of `Backtest.cases`.
        unit: The name of the time unit, for the axis title.
    """
    x_title, y_title = _format_time_title("age", unit), "error, in predicted standard deviations"
    return _plot_scatter_panels(cases.filter("next"), "age", "residual", x_title, y_title)[0]


def plot_errors_by_lead(by_lead: pl.DataFrame, unit: str = "time") -> go.Figure:
    """Plot each model's RMSE against the lead time.

    Args:
        by_lead: `Backtest.by_lead`.
        unit: The name of the time unit, for the axis title.
    """
    figure, panels = create_variable_grid(by_lead, f"{unit} ahead", "RMSE, in the variable's unit", height=240)
    for panel, variable_rows in panels:
        for color, (model, rows) in zip(cycle(SERIES_COLORS), group_rows(variable_rows, "model")):
            add_trace(figure, panel, rows["lead"], rows["rmse"], model, color, mode="lines+markers")
    return figure.update_yaxes(rangemode="tozero")


def plot_predictive_check(check: pl.DataFrame, unit: str = "time", log: bool = False) -> go.Figure:
    """Plot a visual predictive check: the observed percentiles over the intervals of the simulated ones.

    Args:
        check: From `diagnostics.compute_predictive_check`, or the rows of `Diagnostics.predictive_check` for one
            `stratified_by`, `axis` and `corrected`.
        unit: The name of the time unit, for the axis title.
        log: Whether the figure opens with log axes.
    """
    _check_single_view(check, "stratified_by", "axis", "corrected")
    is_corrected = "corrected" in check.columns and check["corrected"].any()
    figure, panels = _create_stratum_grid(check, unit, "prediction-corrected value" if is_corrected else "value", 340)
    median_style, tail_style = ("median", SERIES_COLORS[1], "solid"), ("5th, 95th", SERIES_COLORS[0], "dash")
    for panel, stratum_rows in panels:
        for percentile, rows in group_rows(stratum_rows, "percentile"):
            _add_checked_statistic(figure, panel, rows, *(median_style if percentile == 50 else tail_style))
    return add_scale_buttons(figure, log)


def plot_censored_fractions(fractions: pl.DataFrame, unit: str = "time") -> go.Figure:
    """Plot the observed fraction of censored readings over the interval of the simulated ones.

    Args:
        fractions: The rows of `Diagnostics.censored_fractions` for one `stratified_by` and `axis`.
        unit: The name of the time unit, for the axis title.
    """
    _check_single_view(fractions, "stratified_by", "axis")
    figure, panels = _create_stratum_grid(fractions, unit, "fraction censored", 180)
    for panel, rows in panels:
        _add_checked_statistic(figure, panel, rows, "fraction", SERIES_COLORS[2], "solid")
    return figure.update_yaxes(range=[-0.05, 1.05])


def plot_predictions(predictions: pl.DataFrame, log: bool = False) -> go.Figure:
    """Plot the readings against the population predictions, and against the individual ones.

    Args:
        predictions: `Diagnostics.predictions`.
        log: Whether the figure opens with log axes.
    """
    variables = group_rows(predictions.sort("variable"), "variable")[:MAX_VARIABLES]
    kinds = "population", "individual"
    titles = [f"{name}: {kind} prediction" for name, _ in variables for kind in kinds]
    figure, panels = create_grid(titles, "predicted", "observed", 340, 2)
    for panel, ((_, rows), kind) in zip(panels, product(variables, kinds), strict=True):
        add_points(figure, panel, rows, kind, "value", "reading", SERIES_COLORS[0])
        limits = rows["value"].to_numpy()
        add_identity_line(
            figure, panel, np.unique([limits.min(), *np.sort(limits[limits > 0])[:1], limits.max()]).tolist()
        )
    return add_scale_buttons(figure, log, "xy")


def plot_individual_fits(fits: pl.DataFrame, unit: str = "time", log: bool = False) -> go.Figure:
    """Plot each subject's readings, with its population and individual predictions.

    Args:
        fits: One variable's rows of `Diagnostics.individual_fits`.
        unit: The name of the time unit, for the axis title.
        log: Whether the figure opens with log axes.
    """
    _check_single_view(fits, "variable")
    subjects = dict(group_rows(fits.with_columns(pl.selectors.float().round_sig_figs(5)), "id"))
    height = 190 if len(subjects) > 4 else 320
    figure, panels = create_grid(list(subjects), _format_time_title("age", unit), fits["variable"][0], height, 4)
    for panel, rows in zip(panels, subjects.values(), strict=True):
        curve = rows.filter(pl.col("value").is_null()).with_columns(time="age", point="individual")
        add_band(figure, panel, curve, "individual", SERIES_COLORS[0])
        style = {"line_dash": "dash", "line_width": 1.5}
        add_trace(figure, panel, curve["age"], curve["population"], "population", SERIES_COLORS[1], **style)
        add_points(figure, panel, rows.drop_nulls("value"), "age", "value", "reading", TEXT_COLOR)
    return add_scale_buttons(figure, log)


def plot_npde(predictions: pl.DataFrame, unit: str = "time", axis: str = "age") -> go.Figure:
    """Plot the NPDE against normal quantiles, time and the population prediction.

    Args:
        predictions: `Diagnostics.predictions`.
        unit: The name of the time unit, for the axis title.
        axis: `age` or `time_after_dose`.
    """
    quantile = (pl.col("npde").rank("ordinal") - 0.5) / pl.len()
    variables = group_rows(predictions.drop_nulls("npde").sort("variable"), "variable")[:MAX_VARIABLES]
    x_titles = {
        "quantile": "normal quantile",
        axis: _format_time_title(axis, unit),
        "population": "population prediction",
    }
    figure, panels = create_grid([name for name, _ in variables for _ in x_titles], "", "NPDE", 260)
    for panel, ((_, rows), x) in zip(panels, product(variables, x_titles), strict=True):
        rows = rows.with_columns(quantile=quantile.map_batches(special.ndtri, pl.Float64)).drop_nulls(x)
        add_points(figure, panel, rows, x, "npde", "reading", SERIES_COLORS[0])
        limits, style = [rows[x].min(), rows[x].max()], {"line_width": 1, "line_dash": "dot"}
        if x == "quantile":
            add_identity_line(figure, panel, limits)
        for bound in () if x == "quantile" else (-1.645, 1.645):
            add_trace(figure, panel, limits, [bound] * 2, "central 90%", TEXT_COLOR, **style)
        if panel["row"] == len(variables):
            figure.update_xaxes(title_text=escape_text(x_titles[x]), **panel)
    return figure


def plot_covariate_effects(effects: pl.DataFrame) -> go.Figure:
    """Plot each covariate's effect on the population prediction: as a ratio on a log scale, otherwise a difference.

    Args:
        effects: `Diagnostics.covariate_effects`.
    """
    label = pl.format("{} {} (typical {})", "covariate", "level", "reference_level")
    height = 40 + 30 * effects.select(label).n_unique()
    figure, panels = create_variable_grid(effects.with_columns(label=label), "", "", height, shared_yaxes=True)
    for panel, variable_rows in panels:
        column, neutral = ("ratio", 1) if variable_rows["ratio"].count() else ("difference", 0)
        symbols = {"mean": "circle", "maximum": "diamond-open", "minimum": "square-open"}
        for color, (statistic, symbol) in zip(SERIES_COLORS, symbols.items(), strict=False):
            if len(rows := variable_rows.filter(statistic=statistic)):
                style = {"mode": "markers", "marker_symbol": symbol, "marker_size": 9}
                add_trace(figure, panel, rows[column], map(escape_text, rows["label"]), statistic, color, **style)
        figure.add_vline(neutral, line_width=1, line_color=TEXT_COLOR, **panel)
        figure.update_xaxes(title_text=f"{column} from typical".replace("ratio from", "ratio to"), **panel)
    return figure.update_yaxes(automargin=True, autorange="reversed")


def plot_subject_effects(effects: pl.DataFrame) -> go.Figure:
    """Plot up to 12 of the subjects' estimates against a covariate.

    Args:
        effects: One covariate's rows of `Diagnostics.subject_effects`.
    """
    _check_single_view(effects, "covariate")
    estimates, is_numeric = dict(group_rows(effects, "name")[:12]), bool(effects["number"].count())
    figure, panels = create_grid(list(estimates), effects["covariate"][0], "estimate", 200, 4)
    for panel, rows in zip(panels, estimates.values(), strict=True):
        rows = rows.with_columns(x="number" if is_numeric else pl.Series(map(escape_text, rows["level"])))
        add_points(figure, panel, rows, "x", "estimate", "subject", SERIES_COLORS[0])
    categories = {} if is_numeric else {"type": "category", "categoryorder": "category ascending"}
    return figure.update_xaxes(**categories).update_layout(showlegend=False)


def plot_response(curves: pl.DataFrame, unit: str = "time") -> go.Figure:
    """Plot the effect of each size of dose or step over time, with its interval.

    Args:
        curves: One intervention's rows of `Diagnostics.responses` or `Diagnostics.step_responses`.
        unit: The name of the time unit, for the axis title.
    """
    x_title = f"{unit} since the {'step' if 'step' in curves.columns else 'dose'}"
    curves = curves.with_columns(point="difference", lower="difference_lower", upper="difference_upper")
    figure, panels = create_variable_grid(curves, x_title, "difference", height=240)
    for panel, variable_rows in panels:
        for color, (dose, rows) in zip(cycle(SERIES_COLORS), group_rows(variable_rows, "dose")):
            add_band(figure, panel, rows, dose + _format_status_suffix(rows), color)
    return figure.update_layout(showlegend=True)


def plot_latent_norms(norms: pl.DataFrame, unit: str = "time") -> go.Figure:
    """Plot the norm of each latent state over time.

    Args:
        norms: One subject's rows of `Forecaster.latents`.
        unit: The title of the time axis.
    """
    figure, (panel,) = create_grid([""], unit, "norm", height=200)
    for color, (state, rows) in zip(cycle(SERIES_COLORS), group_rows(norms, "state")):
        add_trace(figure, panel, rows["time"], rows["norm"].round_sig_figs(4), state, color)
    return figure


def plot_calibration(table: pl.DataFrame) -> go.Figure:
    """Plot a reliability diagram for each classifier.

    Args:
        table: `Verdicts.calibration`.
    """
    figure, (panel,) = create_grid([""], "probability of the predicted class", "accuracy")
    add_identity_line(figure, panel, [0, 1])
    for color, (model, rows) in zip(cycle(SERIES_COLORS), group_rows(table, "model")):
        add_trace(figure, panel, rows["confidence"], rows["accuracy"], model, color, mode="lines+markers")
    return figure


def _format_status_suffix(rows: pl.DataFrame) -> str:
    """Return the most frequent `status` in parentheses, or an empty string if it is `ok`."""
    return "".join(f" ({status})" for status in rows["status"].mode().sort()[:1] if status != "ok")


def _format_time_title(axis: str, unit: str) -> str:
    return f"{unit} after dose" if axis == "time_after_dose" else f"{unit} since the first record"


def _check_single_view(table: pl.DataFrame, *columns: str) -> None:
    """Raise an error if any of `columns` varies, since the figure would join unrelated rows."""
    for column in columns:
        if column in table.columns and table[column].n_unique() > 1:
            raise JumpflowError(f"The table has several values of {column!r}. Filter it to one.")


def _create_stratum_grid(
    table: pl.DataFrame, unit: str, y_title: str, height: int
) -> tuple[go.Figure, list[tuple[Panel, pl.DataFrame]]]:
    """Return a figure, and the panel and rows of each variable and stratum."""
    parts, stratum_count = [], table["stratum"].n_unique()
    for variable, rows in group_rows(table, "variable")[:MAX_VARIABLES]:
        parts += [
            (variable if name == UNSTRATIFIED else f"{variable}: {name}", part)
            for name, part in group_rows(rows, "stratum")
        ]
    x_title = _format_time_title(table["axis"][0] if "axis" in table.columns and len(table) else "age", unit)
    figure, panels = create_grid(
        [title for title, _ in parts], x_title, y_title, height, 2 if stratum_count in (1, 2, 4) else 3
    )
    return figure, [(panel, rows) for panel, (_, rows) in zip(panels, parts, strict=True)]


def _add_checked_statistic(
    figure: go.Figure, panel: Panel, rows: pl.DataFrame, name: str, color: str, dash: str
) -> None:
    """Add the observed `value` over the band of its simulations. A single bin has an error bar instead of a band."""
    style: dict[str, Any] = {"line_width": 1}
    if len(rows) == 1:
        errors = {"array": list(rows["upper"] - rows["point"]), "arrayminus": list(rows["point"] - rows["lower"])}
        style["error_y"] = errors | {"color": color, "width": 12}
    add_band(figure, panel, rows, f"simulated {name}", color, **style)
    style = {"mode": "lines+markers", "line_dash": dash, "line_width": 1.5, "marker_size": 5}
    add_trace(figure, panel, rows["time"], rows["value"], f"observed {name}", TEXT_COLOR, **style)


def _plot_scatter_panels(
    cases: pl.DataFrame, x: str, y: str, x_title: str, y_title: str
) -> tuple[go.Figure, list[tuple[Panel, pl.DataFrame]]]:
    figure, panels = create_variable_grid(cases.sort("variable", maintain_order=True), x_title, y_title)
    for panel, variable_rows in panels:
        sample = variable_rows.sample(min(len(variable_rows), MAX_SCATTER_POINTS), seed=0)
        for name, color, is_next in (("later", SERIES_COLORS[5], False), ("next reading", SERIES_COLORS[0], True)):
            add_points(figure, panel, sample.filter(next=is_next), x, y, name, color)
    return figure, panels


# The names that version 0.2 documents.
learning_curves = plot_learning_curves
outlook = plot_forecasts
predicted_against_observed = plot_backtest_predictions
residuals = plot_residuals
errors_by_lead = plot_errors_by_lead
predictive_check = plot_predictive_check
response = plot_response
latent_norms = plot_latent_norms
calibration = plot_calibration
