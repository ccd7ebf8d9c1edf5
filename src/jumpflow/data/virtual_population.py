"""New subjects with covariates like those of given ones."""

from dataclasses import replace

import numpy as np
import polars as pl

from jumpflow.data.records import Records


def build_virtual_records(source: Records, subject_count: int, rng: np.random.Generator) -> Records:
    """Return series without events, one for each sampled row of `source`'s first covariates, or one typical series.

    Subject i belongs to series i modulo their number, so each row is used equally often. Times are numbers from 0.
    """
    rows = source.covariates.sort("id", "time").unique("id", keep="first", maintain_order=True)
    covariates = rows.drop("id", "time")
    if not covariates.width or covariates.n_unique() == 1:
        rows = rows.head(1)
    rows = rows[rng.permutation(len(rows))[:subject_count]]
    ids = pl.Series("id", [f"virtual subject {index:09}" for index in range(max(len(rows), 1))])
    axis = replace(source.time_axis, kind="numbers", time_unit=source.time_axis.unit_name or None)
    return Records(axis, covariates=rows.with_columns(ids.head(len(rows)), time=-np.inf), extra_ids=[ids])
