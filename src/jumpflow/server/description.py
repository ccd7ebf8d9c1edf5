"""What a client needs to draw its controls and charts: the model's names and ranges, and a series' records."""

import numpy as np
import polars as pl

from jumpflow.data.names import normalize_name
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.estimators.classifier import Classifier
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.palette import SERIES_COLORS
from jumpflow.prediction import status
from jumpflow.server import responses
from jumpflow.server.json_tables import format_datetimes
from jumpflow.tables.units import normalize_unit_keys

NOTICE = "This is a research tool, not a medical device. Do not use it to treat anyone."
STATUS_TEXTS = {
    status.OK: "No caution applies.",
    status.DIVERGED: "The model could not be solved here, so there is no forecast.",
    status.NEVER_VARIED: "This input never varied in the training data, so its effect is unknown.",
    status.NO_ENSEMBLE: "The model was fitted only once, so it cannot say how certain an effect is.",
    status.SIGN_UNCERTAIN: "The data do not show whether this plan gives more or less than the first plan.",
    status.OUTSIDE_SUPPORT: "The doses are beyond those that the model learned from. Do not rely on this curve.",
    status.EXTRAPOLATED: "The doses are beyond those that the model learned from, so this rests on its equations.",
    status.OUTLIER: "The latest reading looks like an error, and was left out.",
    status.NO_HISTORY: "There is no reading yet, so this is a forecast for the population, not for one subject.",
    status.NO_INTERVENTIONS: "No dose is recorded or planned, unlike in the data that the model learned from.",
    status.OUTSIDE_COVARIATES: "A covariate is beyond those of the subjects that the model learned from.",
    status.MISSING_COVARIATES: "A covariate is missing, so a typical value is used.",
    status.LONG_LEAD: "This is further ahead than the model was trained for.",
}
MAX_HISTORY_ROWS = 2000


def describe_model(model: Forecaster | Classifier, title: str) -> responses.ModelDescription:
    scaler, axis = model.scaler_, model.reader_config_.time_axis
    units = normalize_unit_keys(model.reader_config_.layout.units)
    predictor = model.predictor_ if isinstance(model, Forecaster) else None
    # By bound, form (impulse, rate, total within a horizon) and intervention.
    extremes = np.zeros((2, 3, len(scaler.interventions)))
    if predictor:
        scales = np.stack([scaler.amount_units, scaler.rate_units, scaler.amount_units])
        extremes = np.array([predictor.profile.support.low, predictor.profile.support.high]) * scales
    interventions = [
        responses.InterventionDescription(
            name=dose.name,
            unit=units.get(normalize_name(f"interventions.{dose.name}")),
            has_impulses=dose.impulse > 0,
            is_intermittent=dose.impulse > 0 or any(variable.concentration for variable in scaler.variables),
            amount_range=_round_range(extremes[:, 0 if dose.impulse else 2, index]),
            rate_range=_round_range(extremes[:, 1, index]),
            typical=dose.impulse or dose.rate,
        )
        for index, dose in enumerate(scaler.interventions)
    ]
    return responses.ModelDescription(
        title=title,
        kind="forecaster" if predictor else "classifier",
        summary=model.summary(),
        notice=NOTICE,
        has_dates=axis.is_datetime,
        requires_offset=axis.is_datetime and axis.kind != "dates" and not axis.timezone,
        time_unit=axis.unit_name or None,
        seconds_per_unit=axis.seconds_per_unit if axis.unit_name else None,
        median_interval=scaler.median_interval,
        horizon=predictor.profile.horizon if predictor else None,
        extrapolates_doses=bool(predictor and predictor.extrapolates_doses),
        variables=[
            responses.VariableDescription(name=name, unit=units.get(normalize_name(f"observations.{name}")))
            for name in scaler.variable_names
        ],
        interventions=interventions,
        covariates=[_describe_covariate(scaler, name) for name in scaler.covariate_names],
        statuses=STATUS_TEXTS,
        plan_colors=list(SERIES_COLORS),
    )


def describe_history(records: Records) -> responses.History:
    """Of a long series, the doses are those nearest to its last reading, and the last past one of each name."""
    origin = records.origin_times[0]
    lead = (pl.col("time") - origin).round(9)
    readings = pl.concat(
        [records.readings.with_columns(is_outlier=False), records.outliers.with_columns(is_outlier=True)]
    )
    readings = readings.sort("time", "order").tail(MAX_HISTORY_ROWS).with_columns(lead=lead)
    is_last_past = lead == lead.filter(lead < 0).max().over("name")
    doses = records.doses.filter((lead.abs().rank("ordinal") <= MAX_HISTORY_ROWS) | is_last_past).sort("time", "order")
    doses = doses.with_columns(lead=lead, duration=(pl.col("end") - pl.col("time")).round(9))
    covariates = records.covariates.filter(pl.col("time") <= origin).sort("time").drop("id", "time")
    return responses.History(
        origin=format_datetimes(records.time_axis.format_times(records.origin_times).to_frame()).item(),
        readings=[responses.HistoryReading(**row) for row in readings.to_dicts()],
        doses=[responses.HistoryDose(**row) for row in doses.to_dicts()],
        covariates=covariates.row(-1, named=True) if len(covariates) else {},
    )


def _describe_covariate(scaler: DataScaler, name: str) -> responses.CovariateDescription:
    inputs = [covariate for covariate in scaler.covariates if covariate.name == name]
    levels = [covariate.level for covariate in inputs if covariate.level is not None]
    return responses.CovariateDescription(
        name=name, levels=levels or None, typical=None if levels else inputs[0].center
    )


def _round_range(bounds: np.ndarray) -> tuple[float, float]:
    """Remove the rounding error of the model's float32 units."""
    return float(f"{bounds[0]:.5g}"), float(f"{bounds[1]:.5g}")
