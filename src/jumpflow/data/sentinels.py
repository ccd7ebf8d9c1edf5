"""Detecting numeric codes for a missing value, such as -99."""

from collections import Counter

import numpy as np
import polars as pl

from jumpflow.data.records import Notes

NEGATIVE_CODES = [-99.0, -99.9, -99.99, -999.0, -999.9, -999.99, -999.25, -9999.0, -99999.0, -999999.0]
_POSITIVE_CODES = [999.0, 999.9, 9999.0, 99999.0, 999999.0]
_AMBIGUOUS_CODES = [-1.0, -9.0, 0.0, 99.0, 888.0, 32767.0, -32768.0, 65535.0]
_MIN_CODE_RATIO = 5  # Of a code to the most extreme other value of its sign.


def mask_sentinels(values: pl.Series, name: str, codes: list[float] | None = None) -> tuple[pl.Series, Notes]:
    """Return `values` with null for each of `codes` that is far outside the other values. By default, all codes."""
    codes = codes or NEGATIVE_CODES + _POSITIVE_CODES
    if not (is_code := values.is_in(codes)).any():
        return values, Counter()
    others = values.filter(~is_code).to_numpy()
    low, high = others.min(initial=0), others.max() if len(others) else np.inf
    counts = {
        code: count
        for code, count in values.filter(is_code).alias("code").value_counts().sort("code").iter_rows()
        if (code < _MIN_CODE_RATIO * low if code < 0 else code > _MIN_CODE_RATIO * high)
    }
    notes = Counter({f"values of {code:g} in {name!r} read as missing": count for code, count in counts.items()})
    return values.set(values.is_in(list(counts)).fill_null(False), None) if counts else values, notes


def mask_sentinel_readings(values: pl.Series, variables: str | pl.Series) -> tuple[pl.Series, Notes]:
    """Apply `mask_sentinels` to each variable. A positive code may be a true peak, so it is kept."""
    notes = Counter[str]()
    if not (values <= max(NEGATIVE_CODES)).any():
        return values, notes
    if isinstance(variables, str):
        return mask_sentinels(values, variables, NEGATIVE_CODES)
    for name in variables.filter(values.is_in(NEGATIVE_CODES)).drop_nulls().unique(maintain_order=True):
        rows = (variables == name).arg_true()
        masked, variable_notes = mask_sentinels(values.gather(rows), name, NEGATIVE_CODES)
        values, notes = values.clone().scatter(rows, masked), notes + variable_notes
    return values, notes


def list_suspected_sentinels(values: pl.Series) -> list[float]:
    """Return the usual codes among `values` that lie further from the other values than those spread."""
    is_code = values.is_in(NEGATIVE_CODES + _POSITIVE_CODES + _AMBIGUOUS_CODES)
    others = values.filter(~is_code).to_numpy()
    if len(others) < 2 or (low := others.min()) == (high := others.max()):
        return []
    codes = values.filter(is_code).unique().sort()
    is_discrete = high - low < 10 and not (others % 1).any()  # Small integers, such as scores, include 0 and -1.
    return [
        code
        for code in codes
        if (max(low - code, code - high) > high - low or code < 0 <= low) and not (is_discrete and abs(code) <= 1)
    ]
