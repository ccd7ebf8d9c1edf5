"""Forecasts and responses for the report's figures, in the user's units. Times are counted in the tables' unit."""

from dataclasses import replace

import numpy as np
import polars as pl

from jumpflow.data.plans import expand_relative_plan
from jumpflow.data.records import DOSES, Records, conform_to_schema
from jumpflow.data.scaling import DoseScaler
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.prediction.forecast import compute_forecast
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.whatif import compare_plans
from jumpflow.report.curves import build_curve_request, list_plant_inputs
from jumpflow.report.effects import compare_with_first_plan, tabulate_step_responses
from jumpflow.report.predictive_checks import assign_strata, tabulate_percentiles
from jumpflow.report.simulated_study import SimulatedStudy

MAX_INTERVENTIONS = 6
BACKTEST_PLAN = "backtest, under the recorded doses"


def get_horizon(model: Forecaster) -> float:
    """Return the horizon of the fit, in the unit of the times."""
    return model.fit_.profile.horizon


def compute_forecasts(
    model: Forecaster, records: Records, given: dict[str, pl.DataFrame]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Forecast a backtest over the last horizon, then each plan from the last reading.

    Args:
        given: Plans by name. If empty, a typical dose of each common intervention is used.

    Returns:
        The forecasts and their doses, each with a `plan` column.
    """
    first_times = records.readings.group_by("id").agg(pl.col("time").min()).sort("id")["time"].to_numpy()
    truncated = records.truncate_series(np.maximum(first_times, records.origin_times - get_horizon(model)))
    history = replace(records, readings=truncated.readings, outliers=truncated.outliers)
    past = _build_horizon_request(model, history, records.doses)
    if not given:
        typical = {kind.name: _build_typical_dose(kind, 1) for kind in _list_common_interventions(model)}
        given = {f"{name}: {label}": expand_relative_plan(dose, records) for name, (label, dose) in typical.items()}
    plans = {"no further doses": DOSES.to_frame()} | given
    requests = _build_horizon_request(model, records, pl.concat([records.doses, *plans.values()])).apply_plans(plans)
    backtest = compute_forecast(model.predictor_, past, 0.9).with_columns(plan=pl.lit(BACKTEST_PLAN))
    doses = [
        planned.records.doses.with_columns(plan=pl.lit(name))
        for name, planned in ({BACKTEST_PLAN: past} | requests).items()
    ]
    return pl.concat([backtest, compare_plans(model.predictor_, requests, 0.9)], how="diagonal"), pl.concat(doses)


def compute_responses(model: Forecaster, include_plant_inputs: bool = True) -> pl.DataFrame:
    """Return what a `dose` of each `intervention` adds over `time`, for a new subject with typical covariates.

    Args:
        include_plant_inputs: Whether to include the interventions that `compute_step_responses` covers.
    """
    request, tables = _build_horizon_request(model, _build_new_subject(model), DOSES.to_frame()), []
    for kind in _list_common_interventions(model):
        if include_plant_inputs or kind.name not in list_plant_inputs(model.fit_.profile):
            plans = {"none": DOSES.to_frame()} | dict(_build_typical_dose(kind, factor) for factor in (0.25, 0.5, 1))
            tables.append(compare_with_first_plan(model.predictor_, request.apply_plans(plans), kind.name))
    return pl.concat(tables) if tables else pl.DataFrame()


def compute_step_responses(model: Forecaster) -> pl.DataFrame:
    """Return the table that `Diagnostics.step_responses` documents."""
    names = [
        kind.name for kind in _list_common_interventions(model) if kind.name in list_plant_inputs(model.fit_.profile)
    ]
    return tabulate_step_responses(model.predictor_, _build_new_subject(model), names)


def compute_predictive_check(model: Forecaster, records: Records) -> pl.DataFrame:
    """Return the rows of `Diagnostics.predictive_check` that are unstratified, uncorrected and binned by `age`."""
    study = SimulatedStudy.from_records(model.predictor_, records)
    return tabulate_percentiles(study, assign_strata(study.records, None), "age", is_corrected=False)


def _build_new_subject(model: Forecaster) -> Records:
    return Records(replace(model.reader_config_.time_axis, kind="numbers"), extra_ids=[pl.Series([""])])


def _build_horizon_request(model: Forecaster, records: Records, doses: pl.DataFrame) -> PredictionRequest:
    origins = records.origin_times
    return build_curve_request(model.fit_.profile, records, origins, origins + get_horizon(model), doses)


def _list_common_interventions(model: Forecaster) -> list[DoseScaler]:
    kinds = [kind for kind in model.scaler_.interventions if kind.impulse or kind.rate]
    return sorted(kinds, key=lambda kind: -kind.events)[:MAX_INTERVENTIONS]


def _build_typical_dose(kind: DoseScaler, factor: float) -> tuple[str, pl.DataFrame]:
    """Return a label and a plan for `factor` times a typical dose, at time 0."""
    column, size = "amount" if kind.impulse else "rate", float(f"{factor * (kind.impulse or kind.rate):.2g}")
    plan = pl.DataFrame({"id": [""], "time": 0.0, "name": kind.name, column: size})
    return f"{size:g}" if kind.impulse else f"rate {size:g}", conform_to_schema(plan, DOSES)


# The names that version 0.2 documents.
outlooks = compute_forecasts
responses = compute_responses
predictive_check = compute_predictive_check
horizon = get_horizon
