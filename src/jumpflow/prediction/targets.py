"""Targets: ranges for a variable, or for a statistic of it over a window of time."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jumpflow import limits
from jumpflow.data.names import find_name_index, match_name
from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import JumpflowError, cite_parameter

type Bounds = tuple[float | None, float | None]
type Ranges = str | Sequence[str] | Mapping[str, Bounds]
"""Texts such as `x=5..8`, or `{"x": (5, 8)}`. A bound that is left out, or `None`, is infinite."""

_STATISTIC = re.compile(r"(min|max|mean|auc)\s*\((.+),([^,]+),([^,]+)\)", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """A range for one variable. `start` and `end` count from a series' last reading.

    Attributes:
        statistic: `min`, `max`, `mean` or `auc`. With `None`, the range applies at every time of the horizon.
    """

    label: str
    variable: int
    low: float
    high: float
    statistic: str | None = None
    start: float = 0.0
    end: float = math.inf

    def find_window(self, lead: np.ndarray) -> slice:
        """Return the part of the sorted `lead` from `start` to `end`, both included."""
        return slice(lead.searchsorted(self.start * (1 - 1e-9)), lead.searchsorted(self.end * (1 + 1e-9), "right"))

    def compute_extremes(self, lead: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what must be at least `low`, and at most `high`, for `values` whose last axis is the sorted `lead`."""
        window = self.find_window(lead)
        lead, values = lead[window], values[..., window]
        if self.statistic is None:
            return values.min(-1), values.max(-1)
        if self.statistic in ("min", "max"):
            result = getattr(values, self.statistic)(-1)
        elif self.start == self.end:
            result = values[..., 0] * (self.statistic == "mean")
        else:
            result = np.trapezoid(values, lead) / (self.end - self.start if self.statistic == "mean" else 1)
        return result, result

    def is_attained(self, lead: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return whether each trajectory meets the target. One that is not finite does not."""
        lowest, highest = self.compute_extremes(lead, values)
        return (lowest >= self.low) & (highest <= self.high)


def parse_ranges(ranges: Ranges, parameter: str) -> list[tuple[str, float, float]]:
    """Return each range's name and bounds, or raise an error that cites `parameter`."""
    items: list[tuple[str, Iterable[str | float | None]]]
    if isinstance(ranges, Mapping):
        items = list(ranges.items())
    else:
        texts = [str(text).rpartition("=") for text in ([ranges] if isinstance(ranges, str) else ranges)]
        items = [(name, [part.strip() or None for part in bounds.split("..")]) for name, _, bounds in texts]
    if not items:
        raise JumpflowError(f"{cite_parameter(parameter)} needs at least one name and range.")
    return [(name.strip(), *_parse_bounds(name.strip(), bounds, parameter)) for name, bounds in items]


def parse_targets(targets: Ranges, variable_names: list[str], axis: TimeAxis) -> list[Target]:
    """Parse `VARIABLE=LOW..HIGH` and `min|max|mean|auc(VARIABLE,FROM,TO)=LOW..HIGH`."""
    parsed, ranges = [], parse_ranges(targets, "target")
    limits.check_limit("targets", len(ranges), "Ask about fewer at a time.")
    for name, low, high in ranges:
        label = f"{name}=" + "..".join(f"{bound:.15g}" if math.isfinite(bound) else "" for bound in (low, high))
        if match_name(name, variable_names) or not (match := _STATISTIC.fullmatch(name)):
            if "(" in name and not match_name(name, variable_names):
                raise JumpflowError(
                    f"{cite_parameter('target', label)} names no variable, and is not min, max, mean or "
                    "auc(VARIABLE,FROM,TO)."
                )
            parsed.append(Target(label, find_name_index(name, variable_names, "variable", "target"), low, high))
            continue
        start, end = (axis.parse_span(span, "target", allow_zero=True) for span in match.group(3, 4))
        if start > end:
            raise JumpflowError(f"{cite_parameter('target', label)} ends before it starts. Put the earlier time first.")
        variable = find_name_index(match[2], variable_names, "variable", "target")
        parsed.append(Target(label, variable, low, high, match[1].lower(), start, end))
    return parsed


def bound_targets(targets: list[Target], horizon: float) -> list[Target]:
    """Return the targets, with `horizon` as the end of each that has no window."""
    return [target if target.statistic else replace(target, end=horizon) for target in targets]


def _parse_bounds(name: str, bounds: Iterable[str | float | None], parameter: str) -> tuple[float, float]:
    try:
        low, high = (
            default if bound is None else float(bound)
            for bound, default in zip(bounds, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not name or math.isnan(low) or math.isnan(high) or (math.isinf(low) and math.isinf(high)):
        example = f"{name or 'NAME'}=5..8"
        raise JumpflowError(f"{cite_parameter(parameter)}: {name!r} is not given a range. Write it like {example}.")
    if low > high:
        raise JumpflowError(
            f"{cite_parameter(parameter)}: {name}={low:g}..{high:g} is not a range. Put the lower bound first."
        )
    return low, high
