"""The operations that are one call of an estimator's method."""

from collections.abc import Callable
from typing import Any

import polars as pl
from fastapi import APIRouter, Response

from jumpflow import limits
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.server import requests, responses
from jumpflow.server.json_tables import OutputFormat, build_arguments, build_table_response
from jumpflow.server.request_limits import MAX_PLANNED_SERIES, MAX_SERIES
from jumpflow.server.service import CurrentService, Service

CSV_RESPONSE: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
forecaster_router, classifier_router = APIRouter(responses=CSV_RESPONSE), APIRouter(responses=CSV_RESPONSE)


@forecaster_router.post("/forecast", response_model=list[responses.ForecastRow])
async def forecast(service: CurrentService, body: requests.ForecastRequest, format: OutputFormat = "json") -> Response:
    """Predict each series under its recorded interventions. Give `at` or `horizon`."""
    return await _call_method(service, service.model.forecast, body, format)


@forecaster_router.post("/whatif", response_model=list[responses.WhatifRow])
async def whatif(service: CurrentService, body: requests.WhatifRequest, format: OutputFormat = "json") -> Response:
    """Forecast under several plans, with each plan's difference from the first."""
    return await _call_method(service, service.model.whatif, body, format)


@forecaster_router.post("/plan", response_model=list[responses.PlanRow])
async def plan(service: CurrentService, body: requests.PlanRequest, format: OutputFormat = "json") -> Response:
    """Choose doses that keep variables in range, or at setpoints."""
    return await _call_method(service, service.model.plan, body, format, MAX_PLANNED_SERIES)


@forecaster_router.post("/attainment", response_model=list[responses.AttainmentRow])
async def attainment(
    service: CurrentService, body: requests.AttainmentRequest, format: OutputFormat = "json"
) -> Response:
    """Estimate the probability of meeting each target. With `subjects`, the series give only covariates."""
    return await _call_method(service, service.model.attainment, body, format, None if body.subjects else MAX_SERIES)


@classifier_router.post("/classify", response_model=list[responses.ClassRow])
async def classify(service: CurrentService, body: requests.Subjects, format: OutputFormat = "json") -> Response:
    """Predict each series' label and class probabilities."""
    return await _call_method(service, service.model.predict_proba, body, format)


async def _call_method(
    service: Service,
    method: Callable[..., pl.DataFrame],
    body: requests.Subjects,
    output_format: OutputFormat,
    max_series: int | None = MAX_SERIES,
) -> Response:
    def compute_response() -> Response:
        records = service.read_subjects(body)
        if max_series:
            _check_series_count(len(records.ids), max_series)
        return build_table_response(method(records, **build_arguments(body)), output_format)

    return await service.run_in_worker(compute_response)


def _check_series_count(count: int, limit: int) -> None:
    if not count:
        raise JumpflowError(f"There is no series. Give {cite_parameter('ids')}, or tables.")
    limits.check_count("series", count, limit, f"Select fewer with {cite_parameter('ids')}, or send fewer.")
