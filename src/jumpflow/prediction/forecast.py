"""The forecast table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.predictor import PredictiveDistribution, Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.status import DIVERGED, Conditions, find_cautions, find_latest_readings, select_status
from jumpflow.training.profile import DataProfile


class ClippedDistribution(NamedTuple):
    """A `PredictiveDistribution` whose probability below `minimum`, by query and variable, is moved up to it."""

    distribution: PredictiveDistribution
    minimum: np.ndarray

    @property
    def point(self) -> np.ndarray:
        return self._clip_values(self.distribution.point)

    def compute_quantile(self, probability: float) -> np.ndarray:
        return self._clip_values(self.distribution.compute_quantile(probability))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of a reading strictly below `values`."""
        return np.where(values <= self.minimum, 0, self.distribution.compute_cdf(values))

    def _clip_values(self, values: np.ndarray) -> np.ndarray:
        """A value of -inf is kept, since it marks a diverged solution."""
        return np.where(np.isfinite(values), np.maximum(values, self.minimum), values)


def check_level(level: float | Sequence[float]) -> None:
    """Raise an error unless `level` is one or more probabilities."""
    levels = np.ravel(level)
    if not len(levels) or levels.dtype.kind not in "fi" or not ((levels > 0) & (levels < 1)).all():
        raise JumpflowError(f"{cite_parameter('level', level)} is not a probability between 0 and 1, such as 0.9.")


def clip_distribution(
    profile: DataProfile, request: PredictionRequest, distribution: PredictiveDistribution
) -> ClippedDistribution:
    return ClippedDistribution(distribution, compute_minimum(profile, request))


def compute_minimum(profile: DataProfile, request: PredictionRequest) -> np.ndarray:
    """Bound at 0 each variable that was never negative in training, unless the series' latest reading of it is."""
    minimum = np.full((len(request.time), len(profile.scaler.variables)), -np.inf)
    if profile.ranges is not None:
        minimum[:, [variable.low >= 0 for variable in profile.scaler.variables]] = 0
        request = request.status_request
        if minimum.max(initial=-1) == 0 and (request.records.readings["value"] < 0).any():
            minimum[find_latest_readings(profile, request, request.records.readings).value < 0] = -np.inf
    return minimum


def predict_distribution(predictor: Predictor, request: PredictionRequest) -> PredictiveDistribution:
    """Return the distribution that `forecast` reports."""
    return clip_distribution(predictor.profile, request, predictor.predict(request))


def compute_forecast(predictor: Predictor, request: PredictionRequest, level: float | Sequence[float]) -> pl.DataFrame:
    """Return `id, time, variable, point, lower, upper, status`. Only a diverged solution has null numbers."""
    distribution, cautions = predict_distribution(predictor, request), find_cautions(predictor, request)
    return tabulate_forecast(predictor.profile, request, distribution, level, cautions)


def tabulate_forecast(
    profile: DataProfile,
    request: PredictionRequest,
    distribution: PredictiveDistribution,
    level: float | Sequence[float],
    cautions: Conditions,
) -> pl.DataFrame:
    columns = compute_forecast_columns(distribution, level)
    statuses = select_status({DIVERGED: np.isnan(columns["point"])} | cautions, columns["point"].shape)
    return build_output_keys(profile, request).hstack([*build_value_columns(columns), statuses])


def compute_forecast_columns(
    distribution: PredictiveDistribution, level: float | Sequence[float]
) -> dict[str, np.ndarray]:
    """Return `point` and the intervals' bounds, by query and variable. All are NaN where any is not finite."""
    point, levels = distribution.point, np.unique(level)
    columns = {"point": point}
    named_levels = {"": levels[-1]} | {f"_{100 * each:.10g}": each for each in levels if len(levels) > 1}
    for suffix, each in named_levels.items():
        columns[f"lower{suffix}"] = np.minimum(distribution.compute_quantile((1 - each) / 2), point)
        columns[f"upper{suffix}"] = np.maximum(distribution.compute_quantile((1 + each) / 2), point)
    is_finite = np.isfinite([*columns.values()]).all(0)
    return {name: np.where(is_finite, values, np.nan) for name, values in columns.items()}


def build_output_keys(profile: DataProfile, request: PredictionRequest) -> pl.DataFrame:
    """Return `id, time, variable`, with a row for each query and variable."""
    names = pl.Series("variable", profile.scaler.variable_names)
    query, variable = np.indices((len(request.time), len(names)), np.uint32).reshape(2, -1)
    return request.query.output_keys[query].hstack([names[variable]])


def build_value_columns(columns: Mapping[str, np.ndarray]) -> list[pl.Series]:
    """Return the flattened arrays, with null in place of NaN."""
    return [pl.Series(name, values.ravel(), nan_to_null=True) for name, values in columns.items()]
