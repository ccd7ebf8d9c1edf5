"""Grids of Plotly panels, and the traces and controls that the figures share."""

import html
import math
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from jumpflow.palette import TEXT_COLOR

MAX_VARIABLES, MAX_SCATTER_POINTS = 6, 2500

type Panel = dict[str, int]  # The `row` and `col` of a subplot.


def escape_text(text: object) -> str:
    """Escape the HTML tags that Plotly interprets in any text."""
    return html.escape(str(text), quote=False)


def group_rows(table: pl.DataFrame, column: str) -> list[tuple[Any, pl.DataFrame]]:
    """Return each value of `column` with its rows. An empty table may lack the column."""
    return [(key, rows) for (key,), rows in table.partition_by(column, as_dict=True).items()] if len(table) else []


def create_grid(
    titles: list[Any], x_title: str, y_title: str, height: int = 300, max_columns: int = 3, **options: Any
) -> tuple[go.Figure, list[Panel]]:
    """Return a figure and a panel for each of `titles`. `height` is per row, and `options` go to `make_subplots`."""
    column_count = max(min(len(titles), max_columns), 1)
    row_count = max(math.ceil(len(titles) / column_count), 1)
    options = {"vertical_spacing": min(70 / (height * row_count), 0.3)} | options
    figure = make_subplots(row_count, column_count, subplot_titles=[*map(escape_text, titles)], **options)
    figure.update_layout(template="none", height=110 + height * row_count, margin={"t": 40, "r": 10, "l": 70, "b": 60})
    figure.update_annotations(font_size=14)
    figure.update_xaxes(title_text=escape_text(x_title), row=row_count).update_xaxes(zeroline=False)
    figure.update_yaxes(title_text=escape_text(y_title), col=1).update_yaxes(zerolinecolor="#bbb")
    return figure, [{"row": 1 + index // column_count, "col": 1 + index % column_count} for index in range(len(titles))]


def create_variable_grid(
    table: pl.DataFrame, x_title: str, y_title: str, height: int = 300, **options: Any
) -> tuple[go.Figure, list[tuple[Panel, pl.DataFrame]]]:
    """Return a figure, and the panel and rows of each of the first `MAX_VARIABLES` variables."""
    variables = dict(group_rows(table, "variable")[:MAX_VARIABLES])
    figure, panels = create_grid(list(variables), x_title, y_title, height, **options)
    return figure, list(zip(panels, variables.values(), strict=True))


def add_trace(figure: go.Figure, panel: Panel, x: Any, y: Any, name: object, color: str, **style: Any) -> None:
    """Add a scatter trace. Traces with the same `name` and `meta` share a legend entry."""
    name, meta = escape_text(name), style.get("meta")
    is_in_legend = any(trace.name == name and trace.showlegend and trace.meta == meta for trace in figure.data)
    style = {"mode": "lines", "showlegend": not is_in_legend, "line_color": color, "marker_color": color} | style
    figure.add_scatter(x=list(x), y=list(y), name=name, legendgroup=name, **style, **panel)


def add_band(figure: go.Figure, panel: Panel, rows: pl.DataFrame, name: object, color: str, **style: Any) -> None:
    """Add `point` against `time`, within a band from `lower` to `upper`."""
    band, edge_style = rows.drop_nulls("lower"), {"line_width": 0, "showlegend": False, "meta": style.get("meta")}
    fill_style = {"fill": "tonexty", "fillcolor": "rgba({},{},{},0.16)".format(*hex_to_rgb(color))}
    add_trace(figure, panel, band["time"], band["lower"], name, color, **edge_style)
    add_trace(figure, panel, band["time"], band["upper"], name, color, **edge_style, **fill_style)
    add_trace(figure, panel, rows["time"], rows["point"], name, color, **style)


def add_identity_line(figure: go.Figure, panel: Panel, limits: list[Any]) -> None:
    add_trace(figure, panel, limits, limits, "identity", TEXT_COLOR, line_width=1, showlegend=False)


def add_points(figure: go.Figure, panel: Panel, rows: pl.DataFrame, x: str, y: str, name: str, color: str) -> None:
    """Add a sample of up to `MAX_SCATTER_POINTS` rows as markers that show their `id`, open if censored."""
    rows = rows.sample(min(len(rows), MAX_SCATTER_POINTS), seed=0).with_columns(pl.selectors.float().round_sig_figs(5))
    is_censored = pl.col("censored") != 0 if "censored" in rows.columns else pl.lit(False)
    for part, suffix, symbol in (
        (rows.filter(~is_censored), "", "circle"),
        (rows.filter(is_censored), ", censored (at the limit)", "circle-open"),
    ):
        if len(part):
            marker, text = {"size": 5, "opacity": 0.65, "symbol": symbol}, [*map(escape_text, part["id"])]
            add_trace(figure, panel, part[x], part[y], name + suffix, color, mode="markers", marker=marker, text=text)


def add_scale_buttons(figure: go.Figure, log: bool, axis_letters: str = "y") -> go.Figure:
    """Add buttons that switch between linear and log axes. An axis with a negative marker stays linear.

    A log axis starts just below the smallest positive marker, since a curve from 0 would extend it without bound.
    """
    markers, maxima = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for trace, letter in product(figure.data, axis_letters):
        values, axis = np.array(trace[letter], float), f"{letter}axis{trace.yaxis[1:]}"
        maxima[axis].append(np.nanmax(values, initial=0))
        markers[axis] += list(values) if "markers" in trace.mode else []
    # Each button replaces whole axes. Given only a new type, Plotly would convert the range a second time.
    settings: dict[str, dict[str, Any]] = {"linear": {}, "log": {}}
    for axis, values in ((axis, np.array(values)) for axis, values in markers.items()):
        if (values > 0).any() and not (values < 0).any():
            maximum, original = max(maxima[axis]), figure.layout[axis].to_plotly_json()
            # A prediction just after a dose can be far below every reading, so the readings bound the x axis too.
            lowest_reading = min((value for value in markers[f"y{axis[1:]}"] if value > 0), default=0)
            low, high = np.log10([max(values[values > 0].min() / 1.5, lowest_reading / 10), 1.2 * maximum]).tolist()
            ticks = {"minorloglabels": "complete"} | ({"dtick": "D2"} if 0.7 < high - low < 3 else {})
            settings["linear"][axis] = original | {"type": "linear"}
            settings["log"][axis] = original | {"type": "log", "range": [low, high]} | ticks
    if not settings["log"]:
        return figure
    buttons = [{"label": label, "method": "relayout", "args": [changes]} for label, changes in settings.items()]
    position = {"x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 26}}
    menu = {"type": "buttons", "direction": "right", "buttons": buttons, "active": int(log)} | position
    figure.update_layout(updatemenus=[menu], margin_t=70)
    return figure.update_layout(settings["log"]) if log else figure
