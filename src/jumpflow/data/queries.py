"""The ids and times at which predictions are requested."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.records import Records
from jumpflow.errors import cite_parameter


class QueryTable(NamedTuple):
    """Times to predict: `id` and `time` as in the records, and `output_keys` as they are to be returned."""

    id: pl.Series
    time: pl.Series
    output_keys: pl.DataFrame


def build_horizon_query(records: Records, horizon: float, step_size: float) -> QueryTable:
    """Return steps of `step_size` after each series' last reading, ending at `horizon`."""
    count = max(math.ceil(horizon / step_size - 1e-4), 1)
    remedy = f"Shorten {cite_parameter('horizon')}, or list the times in {cite_parameter('at')}."
    limits.check_limit("queries", count * len(records.ids), remedy)
    series, step = np.divmod(np.arange(count * len(records.ids)), count)
    times = records.time_axis.format_times(records.origin_times[series] + np.minimum((step + 1) * step_size, horizon))
    return build_query(records, series, records.time_axis.to_numbers(times).to_numpy())


def build_query(records: Records, series: np.ndarray, time: np.ndarray) -> QueryTable:
    """Return a query of the `series` indices at the numeric times `time`."""
    ids = records.ids[series]
    output_keys = pl.DataFrame([ids.cast(records.id_type), records.time_axis.format_times(time)])
    return QueryTable(ids, pl.Series("time", time, pl.Float64), output_keys)
