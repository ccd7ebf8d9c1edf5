"""Compiling a model's programs before the first request, by running each operation on synthetic series."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl

from jumpflow.data.records import DOSES, READINGS, Records, conform_to_schema
from jumpflow.errors import JumpflowError
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.prediction.mechanistic.predictor import MechanisticPredictor
from jumpflow.server.service import Model, Service

SERIES_COUNTS = (1, 12, 130)  # One for each batch size of the compiled programs.
READING_COUNT = 4
POPULATION_SIZE = 1000
MAX_PLAN_ATTEMPTS = 3


def compile_programs(service: Service) -> None:
    """The server's first series is included, since a mechanistic model's programs depend on the kinds of record."""
    model = service.model
    has_batches = not (isinstance(model, Forecaster) and isinstance(model.predictor_, MechanisticPredictor))
    samples = [_build_records(model, count) for count in (SERIES_COUNTS if has_batches else [1])]
    # XLA compiles without the interpreter's lock, so different batch sizes compile in parallel.
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_run_operations, model), samples))
    if len(service.records.ids):
        _run_operations(model, service.records.filter_series(pl.col("id") == service.records.ids[0]))


def _run_operations(model: Model, records: Records) -> None:
    with contextlib.suppress(JumpflowError):  # A request for the same series will report it.
        if isinstance(model, Forecaster):
            _run_forecaster(model, records)
        else:
            model.predict_proba(records)


def _run_forecaster(model: Forecaster, records: Records) -> None:
    """The programs run in fixed chunks, so a short horizon compiles those of any other."""
    scaler = model.scaler_
    horizon = f"{READING_COUNT * scaler.median_interval}{records.time_axis.unit_name}"
    plans = {"none": None, "typical": _build_typical_doses(model).with_columns(time=0)}
    model.whatif(records, plans=plans, horizon=horizon)
    if len(records.ids) > 1:
        return
    variable = scaler.variables[0]
    target = {variable.name: (variable.low, variable.high)}
    for subject_count in (None, POPULATION_SIZE):
        model.attainment(records, target=target, plans=plans, subjects=subject_count, horizon=horizon)
    model.track(records, max_delay=0).forecast(horizon)
    for dose in scaler.interventions[:MAX_PLAN_ATTEMPTS]:
        with contextlib.suppress(JumpflowError):  # An effect that is not established.
            model.plan(records, target=target, dose={dose.name: (None, dose.impulse or dose.rate)})
            return


def _build_typical_doses(model: Model) -> pl.DataFrame:
    rows = [
        (dose.name, dose.impulse or None, None if dose.impulse else dose.rate) for dose in model.scaler_.interventions
    ]
    return pl.DataFrame(rows, {"name": pl.String, "amount": pl.Float64, "rate": pl.Float64}, orient="row")


def _build_records(model: Model, series_count: int) -> Records:
    """Return series with a typical dose of each intervention, then a few typical readings of each variable."""
    scaler = model.scaler_
    ids = pl.DataFrame({"id": np.arange(series_count)})
    times = pl.DataFrame({"time": scaler.median_interval * np.arange(1, READING_COUNT + 1)})
    values = pl.DataFrame(
        {"variable": scaler.variable_names, "value": scaler.decode_values(np.zeros(len(scaler.variables)))}
    )
    return Records(
        model.reader_config_.time_axis,
        conform_to_schema(ids.join(times, how="cross").join(values, how="cross"), READINGS),
        conform_to_schema(ids.join(_build_typical_doses(model), how="cross").with_columns(time=0), DOSES),
    )
