"""The `status` of a forecast, what-if or plan: `ok`, or the first reason for caution that applies."""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.data.branches import index_queries
from jumpflow.data.names import match_name
from jumpflow.data.ragged_arrays import build_sort_keys
from jumpflow.data.records import encode_names
from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.data.training_ranges import TrainingRanges
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.training.profile import DataProfile

OK, DIVERGED = "ok", "diverged"
NEVER_VARIED, NO_ENSEMBLE, SIGN_UNCERTAIN = "never varied", "no ensemble", "sign uncertain"
OUTSIDE_SUPPORT, EXTRAPOLATED = "outside training doses", "extrapolated"
OUTLIER, NO_HISTORY, NO_INTERVENTIONS = "outlier set aside", "no history", "no interventions"
OUTSIDE_COVARIATES, MISSING_COVARIATES = "outside training covariates", "missing covariates"
LONG_LEAD = "beyond training lead time"
MAX_HORIZON_MULTIPLE = 2  # The lead time, in horizons of the fit, up to which a model without equations is `ok`.

type Conditions = dict[str, np.ndarray]
"""By status, in order of precedence, where it applies. The masks broadcast to the axes query and variable."""


class LatestReadings(NamedTuple):
    """By query and variable, the last reading that the query may use. Without one, -inf and NaN."""

    time: np.ndarray
    value: np.ndarray


def find_cautions(predictor: Predictor, request: PredictionRequest) -> Conditions:
    """Return the reasons for caution that follow from the request alone, whatever the model predicts."""
    profile, request = predictor.profile, request.status_request
    is_unsupported = find_unsupported_queries(profile, request)[:, None]
    dose_status = get_dose_status(predictor)
    if (ranges := profile.ranges) is None:
        return {dose_status: is_unsupported}
    accepted, outliers = (
        find_latest_readings(profile, request, table).time
        for table in (request.records.readings, request.records.outliers)
    )
    timeline = request.get_any_timeline(profile.scaler)
    lead = request.time - timeline.time[index_queries(timeline, request.series, request.time, request.cutoff).origin]
    max_lead = ranges.max_span if predictor.can_extrapolate else MAX_HORIZON_MULTIPLE * profile.horizon
    max_lead = max(min(max_lead, ranges.max_span), profile.horizon)
    expects_doses = bool(profile.scaler.interventions) and (ranges.is_always_dosed or request.records.is_doses_omitted)
    is_outside, is_missing = _check_covariates(profile, ranges, request)
    return {
        OUTLIER: outliers > accepted,
        NO_INTERVENTIONS: (~request.find_dosed_series()[request.series] & expects_doses)[:, None],
        dose_status: is_unsupported,
        OUTSIDE_COVARIATES: is_outside[:, None],
        NO_HISTORY: np.isinf(accepted).all(1, keepdims=True),
        MISSING_COVARIATES: is_missing[:, None],
        LONG_LEAD: (lead > 1.001 * max_lead)[:, None],
    }


def get_dose_status(predictor: Predictor) -> str:
    """Return the status of a query whose doses or regimen are beyond training."""
    return EXTRAPOLATED if predictor.extrapolates_doses else OUTSIDE_SUPPORT


def select_status(conditions: Conditions, shape: tuple[int, ...]) -> pl.Series:
    """Return the first status that applies to each element of an array of `shape`, flattened."""
    return pl.Series("status", [OK, *conditions])[find_first_condition(conditions, shape).ravel()]


def find_first_condition(conditions: Conditions, shape: tuple[int, ...]) -> np.ndarray:
    """Return, for each element of an array of `shape`, the index of its status in `[OK, *conditions]`."""
    indices = np.zeros(shape, np.uint32)
    for index, mask in reversed([*enumerate(conditions.values(), 1)]):
        np.copyto(indices, index, where=mask)
    return indices


def find_unsupported_queries(profile: DataProfile, request: PredictionRequest) -> np.ndarray:
    """Return, for each query, whether the doses since the last reading, or the regimen, are beyond training."""

    def find_outside(request: PredictionRequest) -> np.ndarray:
        timeline = request.get_any_timeline(profile.scaler)
        origin = index_queries(timeline, request.series, request.time, request.cutoff).origin
        return profile.support.find_outside(timeline, origin, request.time)

    return request.get_or_compute(profile, "unsupported queries", partial(find_outside, request.status_request))


def find_latest_readings(profile: DataProfile, request: PredictionRequest, readings: pl.DataFrame) -> LatestReadings:
    names, last_time = profile.scaler.variable_names, _get_last_usable_times(request)
    if request.cutoff is not None:
        last_time = np.minimum(last_time, request.cutoff)
    times, values = (np.full((len(last_time), len(names)), fill) for fill in (-np.inf, np.nan))
    variable = encode_names(readings["variable"], names)
    order, value = readings["order"].to_numpy(), readings["value"].to_numpy()
    series, time = request.records.find_series_indices(readings["id"]), readings["time"].to_numpy()
    for index in np.unique(variable):
        rows = np.flatnonzero(variable == index)
        rows = rows[np.argsort(order[rows], kind="stable")]
        latest = _find_latest_rows(series[rows], time[rows], request.series, last_time)
        times[:, index] = np.append(time[rows], -np.inf)[latest]
        values[:, index] = np.append(value[rows], np.nan)[latest]
    return LatestReadings(times, values)


def _get_last_usable_times(request: PredictionRequest) -> np.ndarray:
    return np.nextafter(request.time - TIME_TOLERANCE * np.abs(request.time), -np.inf)


def _find_latest_rows(row_series: np.ndarray, row_time: np.ndarray, series: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the index of the last row at or before each `time` in each of `series`, or -1."""
    keys = build_sort_keys(row_series, row_time)
    order = np.argsort(keys, kind="stable")
    row = np.append(-1, order)[np.searchsorted(keys[order], build_sort_keys(series, time), "right")]
    return np.where(np.append(row_series, -1)[row] == series, row, -1)


def _check_covariates(
    profile: DataProfile, ranges: TrainingRanges, request: PredictionRequest
) -> tuple[np.ndarray, np.ndarray]:
    """Return, by query, whether a covariate is outside its range, and whether covariates are missing.

    They are missing if the series has none, or lacks one that every training series had.
    """
    is_outside, lacks_required, has_any = np.zeros((3, len(request.time)), bool)
    used_names, records = profile.scaler.covariate_names, request.records
    if not ranges.covariates:
        return is_outside, lacks_required
    row_series, row_time = records.find_series_indices(records.covariates["id"]), records.covariates["time"].to_numpy()
    rows = _find_latest_rows(row_series, row_time, request.series, _get_last_usable_times(request))
    covariates = pl.concat([records.covariates.clear(1), records.covariates])
    for name, covariate in ranges.covariates.items():
        is_present = np.zeros_like(has_any)
        if column := match_name(name, records.covariates.columns):
            is_present = covariates[column].is_not_null().to_numpy()[rows + 1]
            is_outside |= covariate.find_outside(covariates[column])[rows + 1]
        if name in used_names:
            has_any |= is_present
            lacks_required |= ~is_present & covariate.is_complete
    return is_outside, lacks_required | (~has_any & bool(used_names))
