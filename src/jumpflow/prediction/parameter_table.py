"""The form of the table that `parameters` returns."""

from collections.abc import Callable

import numpy as np
import polars as pl

PARAMETER_TABLE = pl.Schema(
    {"name": pl.String, "kind": pl.String} | dict.fromkeys(("estimate", "standard_error", "lower", "upper"), pl.Float64)
)

type ParameterRow = tuple[str, str, float, float | None, float | None, float | None]


def build_parameter_row(
    name: str,
    kind: str,
    value: float,
    sd: float | None,
    z_score: float,
    constrain: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> ParameterRow:
    """Return the row of `constrain(value)`, where the interval of `value` extends `z_score` times `sd` each way."""
    if not sd or not np.isfinite(sd):
        return name, kind, float(constrain(np.float64(value))), None, None, None
    with np.errstate(over="ignore"):
        estimate, nearby, lower, upper = constrain(value + sd * np.array([0, 1e-6, -z_score, z_score])).tolist()
    return name, kind, estimate, (nearby - estimate) / 1e-6, lower, upper


def compute_delta_sd(
    function: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return the deviation of each element of `function(theta)`, by the delta method."""
    center, steps = function(theta), 1e-5 * np.minimum(np.sqrt(covariance.diagonal().clip(0)), 1)
    jacobian = np.stack(
        [
            (function(theta + offset) - center) / step if step else 0 * center
            for offset, step in zip(np.diag(steps), steps, strict=True)
        ],
        1,
    )
    return np.sqrt(np.vecdot(jacobian @ covariance, jacobian).clip(0))
