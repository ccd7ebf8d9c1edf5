"""Plans compared under the same random draws, with a status wherever the data cannot determine the difference."""

from dataclasses import replace
from functools import partial
from statistics import NormalDist

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.records import encode_names, repeat_value
from jumpflow.prediction import status
from jumpflow.prediction.forecast import (
    ClippedDistribution,
    build_output_keys,
    build_value_columns,
    compute_forecast_columns,
    compute_minimum,
)
from jumpflow.prediction.predictor import PlanContrast, Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.training.profile import DataProfile

CONTRADICTED_EFFECT_LOG_SD = 1.0  # The assumed uncertainty of a size that only the prior supports.


def compare_plans(predictor: Predictor, requests: dict[str, PredictionRequest], level: float) -> pl.DataFrame:
    """Return each plan's forecast, with `plan, difference, difference_lower, difference_upper, status`.

    A call that repeats an earlier one with one plan changed simulates only that plan.
    """
    requests = {name: replace(request, is_cached=True) for name, request in requests.items()}
    profile, reference, tables = predictor.profile, next(iter(requests.values())), []
    value_count = len(requests) * len(reference.time) * len(profile.scaler.variables)
    limits.check_limit("forecast values", value_count, "Compare fewer plans, series or times at once.")
    contrasts = predictor.compare_plans(list(requests.values()), level)
    is_reference_outside = status.find_unsupported_queries(profile, reference)
    minimum, keys = compute_minimum(profile, reference), build_output_keys(profile, reference)
    dose_status = status.get_dose_status(predictor)
    for (name, request), contrast in zip(requests.items(), contrasts, strict=True):
        is_changed = _find_changed_interventions(profile, reference, request)
        cautions = dict(
            request.get_or_compute(predictor, "cautions", partial(status.find_cautions, predictor, request))
        )
        cautions[dose_status] = cautions[dose_status] | (is_reference_outside & is_changed.any(1))[:, None]
        widened = _widen_contradicted_effects(profile, contrast, is_changed, level)
        clipped = _clip_contrast(widened, contrasts[0].distribution.point, minimum)
        columns = [
            *build_value_columns(compute_forecast_columns(clipped.distribution, level)),
            repeat_value(name, len(keys), pl.String).alias("plan"),
            *_build_difference_columns(profile, clipped, is_changed, cautions),
        ]
        tables.append(keys.hstack(columns))
    return pl.concat(tables)


def _widen_contradicted_effects(
    profile: DataProfile, contrast: PlanContrast, is_changed: np.ndarray, level: float
) -> PlanContrast:
    """Extend the interval from 0 to a multiple of the difference, where plans differ only in a contradicted effect.

    The members share the prior and the hidden confounder, so their variation does not measure that effect's error.
    """
    is_contradicted = np.zeros((is_changed.shape[1], contrast.difference.shape[1]), bool)
    for effect in profile.spec.effects:
        is_contradicted[effect.intervention, effect.variable] = effect.is_contradicted
    if not is_contradicted.any():
        return contrast
    is_widened = _match_single_change(is_changed, is_contradicted)
    bound = contrast.difference * np.exp(CONTRADICTED_EFFECT_LOG_SD * NormalDist().inv_cdf((1 + level) / 2))
    return contrast._replace(
        lower=np.where(is_widened, np.minimum(contrast.lower, np.minimum(bound, 0)), contrast.lower),
        upper=np.where(is_widened, np.maximum(contrast.upper, np.maximum(bound, 0)), contrast.upper),
    )


@np.errstate(invalid="ignore")
def _clip_contrast(contrast: PlanContrast, reference_point: np.ndarray, minimum: np.ndarray) -> PlanContrast:
    """Bound both forecasts at `minimum`, so that `difference` remains the difference of their points."""
    is_clipped = np.minimum(contrast.distribution.point, reference_point) < minimum
    is_clipped &= np.isfinite(contrast.difference)
    difference, lower, upper = (
        np.where(
            is_clipped, np.maximum(reference_point + change, minimum) - np.maximum(reference_point, minimum), change
        )
        for change in (contrast.difference, contrast.lower, contrast.upper)
    )
    distribution = ClippedDistribution(contrast.distribution, minimum)
    return contrast._replace(distribution=distribution, difference=difference, lower=lower, upper=upper)


def _build_difference_columns(
    profile: DataProfile, contrast: PlanContrast, is_changed: np.ndarray, cautions: status.Conditions
) -> list[pl.Series]:
    """A reason to withhold a number takes precedence over `cautions` that withhold none."""
    difference = contrast.difference
    is_declared, has_size = np.zeros((2, is_changed.shape[1], difference.shape[1]), bool)
    for effect in profile.spec.effects:
        is_declared[effect.intervention, effect.variable] = True
        has_size[effect.intervention, effect.variable] = bool(effect.size)
    differs = is_changed.any(1, keepdims=True)
    # Where the plans differ only in one declared effect, the opposite sign is impossible.
    is_sign_declared = _match_single_change(is_changed, is_declared)
    withheld = {
        status.DIVERGED: ~np.isfinite(difference),
        status.NEVER_VARIED: is_changed @ (~np.array(profile.support.varied, bool)[:, None] & ~has_size),
        status.OUTSIDE_SUPPORT: cautions.get(status.OUTSIDE_SUPPORT, np.zeros_like(differs)),
        status.NO_ENSEMBLE: differs & (contrast.model_deviations is None),
        status.SIGN_UNCERTAIN: differs & ~contrast.is_sign_certain & ~is_sign_declared,
    }
    conditions = withheld | cautions
    names, indices = [status.OK, *conditions], status.find_first_condition(conditions, difference.shape)
    lower = np.where(is_sign_declared & (difference > 0), np.maximum(contrast.lower, 0), contrast.lower)
    upper = np.where(is_sign_declared & (difference < 0), np.minimum(contrast.upper, 0), contrast.upper)
    columns = {}
    for name, values, tolerated in (
        ("difference", difference, status.NO_ENSEMBLE),
        ("difference_lower", lower, status.SIGN_UNCERTAIN),
        ("difference_upper", upper, status.SIGN_UNCERTAIN),
    ):
        is_withheld = np.array([each in withheld and each != tolerated for each in names])[indices] & differs
        columns[name] = np.where(is_withheld, np.nan, values * differs)
    return [*build_value_columns(columns), pl.Series("status", names)[indices.ravel()]]


def _match_single_change(is_changed: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Return, by query and variable, whether exactly one intervention changed, and its effect `is_marked`."""
    return (is_changed.sum(1, keepdims=True) == 1) & (is_changed @ is_marked)


def _find_changed_interventions(
    profile: DataProfile, first: PredictionRequest, second: PredictionRequest
) -> np.ndarray:
    """Return, by query and intervention, whether the two plans differ before the query's time."""
    names, records = profile.scaler.intervention_names, first.records
    if first is second:
        return np.zeros((len(first.time), len(names)), bool)
    doses = pl.concat([records.doses, second.records.doses])
    sign = np.where(np.arange(len(doses)) < len(records.doses), 1, -1) * (doses["amount"].to_numpy() != 0)
    group = np.unique(doses.drop("order", "mode").hash_rows().to_numpy(), return_inverse=True)[1]
    unmatched = np.flatnonzero(np.bincount(group, sign)[group])
    first_difference = np.full((len(records.ids), len(names)), np.inf)
    indices = records.find_series_indices(doses["id"][unmatched]), encode_names(doses["name"][unmatched], names)
    np.minimum.at(first_difference, indices, doses["time"].to_numpy()[unmatched])
    return first.time[:, None] > np.maximum(first_difference, records.origin_times[:, None])[first.series]
