"""Limits on the size of the input, checked before memory is allocated for it."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jumpflow.errors import LimitError

LIMITS = {
    "columns": 2_000,
    "variables": 500,
    "kinds of intervention": 200,
    "categories": 1_000,
    "expanded doses": 5_000_000,
    "steady states": 100_000,
    "variables and inputs of a state-space model": 40,
    "occasions": 24,
    "simulated events": 20_000_000_000,
    "simulated events of one series": 300_000_000,
    "targets": 50,
    "intervals and tablet sizes": 50,
    "queries": 20_000_000,
    "sampled values": 50_000_000,
    "simulated values": 2_000_000_000,
    "forecast steps": 30_000_000,
    "forecast values": 50_000_000,
    "rows in a workbook": 1_048_575,
    "cells in a sheet": 50_000_000,
    "empty cells in a sheet": 8_000_000,
    "cells in a Parquet table": 1_000_000_000,
    "decompressed bytes": 1_000_000_000,
    "decompressed bytes per stored byte": 200,
    "cells in a timeline": 500_000_000,
    "solver steps": 100_000_000,
    "solver steps in one gap": 1_000_000,
}


class _Restriction(NamedTuple):
    limits: Mapping[str, int]
    timeout: float
    start_time: float


_UNRESTRICTED = _Restriction({}, math.inf, 0)
_restriction = ContextVar("restriction", default=_UNRESTRICTED)


def check_limit(quantity: str, count: float, remedy: str, location: str = "") -> None:
    """Raise `LimitError` if `count` exceeds the limit on `quantity`. `location` names the table or column."""
    restriction = _restriction.get()
    check_count(quantity, count, restriction.limits.get(quantity, LIMITS[quantity]), remedy, location)
    if time.monotonic() - restriction.start_time > restriction.timeout:
        raise LimitError(f"The computation exceeded the timeout of {restriction.timeout:g} s. Ask for less at once.")


def check_count(quantity: str, count: float, limit: int, remedy: str, location: str = "") -> None:
    """As `check_limit`, for a `limit` of the caller's own."""
    if count > limit:
        prefix = f"{location}: " if location else ""
        raise LimitError(f"{prefix}{count:,.0f} {quantity}, over the limit of {limit:,}. {remedy}")


@contextmanager
def restrict_limits(limits: Mapping[str, int], timeout: float) -> Iterator[None]:
    """In this thread, let `limits` override `LIMITS`, and fail the first check after `timeout` seconds."""
    token = _restriction.set(_Restriction(limits, timeout, time.monotonic()))
    try:
        yield
    finally:
        _restriction.reset(token)
