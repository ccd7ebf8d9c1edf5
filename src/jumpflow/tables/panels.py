"""Reading a *panel*, the series of scikit-learn, aeon and sktime, as a long table whose ids are their positions."""

from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from jumpflow.errors import TableError, cite_parameter
from jumpflow.tables.readers import convert_to_polars, is_path


def is_array(value: Any) -> bool:
    """Return whether `value` is an array, a column, or a list of numbers, text or such arrays."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and (np.isscalar(value[0]) or is_array(value[0]))
    return isinstance(value, np.ndarray) or nw.dependencies.is_into_series(value)


def is_panel(observations: Any, accepts_frames: bool) -> bool:
    """Return whether `observations` is a panel. Unless `accepts_frames`, a list of frames is parts of one table."""
    if not isinstance(observations, list | tuple):
        return isinstance(observations, np.ndarray)
    return len(observations) > 0 and not is_path(observations[0]) and (accepts_frames or is_array(observations))


def convert_panel(panel: Any) -> pl.DataFrame:
    """Return `id`, `time` and a column for each variable. A value of NaN is not measured."""
    frames = [_convert_series(series, index) for index, series in enumerate(panel)]
    if not frames:
        raise TableError(f"{cite_parameter('observations')} has no series.")
    for index, frame in enumerate(frames):
        if set(frame.columns) != set(frames[0].columns):
            raise TableError(
                f"Series {index} of {cite_parameter('observations')} has other variables than series 0. "
                "An array's axes must be variable, then time."
            )
    return pl.concat(frames, how="diagonal_relaxed")


def convert_labels(labels: Any, series_count: int) -> pl.DataFrame:
    """Return `id` and `label`, from one label for each series of a panel. Whole floats become integers."""
    values = np.asarray(labels) if is_array(labels) else None
    if values is None or values.shape not in ((series_count,), (series_count, 1)):
        raise TableError(
            f"{cite_parameter('labels')} must be an array with one label for each of {series_count:,} series."
        )
    column = pl.Series("label", values.ravel().tolist(), strict=False)
    if column.dtype.is_float():
        column = column.fill_nan(None)
        if (column % 1 != 0).any():
            raise TableError(f"{cite_parameter('labels')} has fractions, so it holds measurements and not classes.")
        column = column.cast(pl.Int64)
    if column.has_nulls():
        raise TableError(f"The label of series {column.is_null().arg_max()} is missing. Omit that series.")
    return pl.DataFrame([pl.Series("id", np.arange(series_count)), column])


def _convert_series(series: Any, index: int) -> pl.DataFrame:
    if nw.dependencies.is_pandas_series(series):
        series = series.to_frame("dim0")
    if nw.dependencies.is_pandas_dataframe(series) and "time" not in series.columns:
        series = series.rename_axis("time").reset_index()
    frame = _convert_array(series, index) if is_array(series) else convert_to_polars(series, "observations")
    if frame.is_empty():
        raise TableError(f"Series {index} of {cite_parameter('observations')} is empty.")
    if "id" in frame.columns and frame["id"].n_unique() > 1:
        raise TableError(f"Series {index} of {cite_parameter('observations')} has several ids. Split it by id.")
    frame = frame if "time" in frame.columns else frame.with_row_index("time")
    return frame.with_columns(id=pl.lit(index, pl.Int64))


def _convert_array(series: Any, index: int) -> pl.DataFrame:
    message = f"Series {index} of {cite_parameter('observations')} must be numbers by time, or by variable and time."
    try:
        values = np.atleast_2d(np.asarray(series, float))
    except (TypeError, ValueError) as error:
        raise TableError(message) from error
    if values.ndim != 2:
        raise TableError(message)
    return pl.DataFrame({f"dim{number}": row for number, row in enumerate(values)}, nan_to_null=True)
