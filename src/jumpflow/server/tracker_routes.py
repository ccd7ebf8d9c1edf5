"""The operations that follow series online."""

import hashlib
from collections.abc import Callable
from typing import Annotated

import polars as pl
from fastapi import APIRouter, Depends, HTTPException, Response

from jumpflow.errors import JumpflowError
from jumpflow.estimators.tracker import Tracker
from jumpflow.server import requests, responses
from jumpflow.server.json_tables import OutputFormat, build_arguments, build_frame, build_table_response
from jumpflow.server.prediction_routes import CSV_RESPONSE
from jumpflow.server.requests import TrackerName
from jumpflow.server.service import CurrentService, Service
from jumpflow.server.tracker_store import TrackerStore

router = APIRouter(prefix="/trackers")


async def _get_store(service: CurrentService) -> TrackerStore | None:
    return service.trackers


_Store = Annotated[TrackerStore, Depends(_get_store)]


@router.get("")
async def list_trackers(store: _Store) -> list[responses.TrackerStatus]:
    """List the tracked series."""
    return [_describe_tracker(store, tracker) for tracker in store.list_trackers()]


@router.post("", status_code=201)
async def create_tracker(
    service: CurrentService, store: _Store, body: requests.TrackerRequest
) -> responses.TrackerStatus:
    """Start to follow one series, from its history or from no records."""

    def start_tracking() -> Tracker:
        tracker = service.model.track(service.read_subjects(body, defaults_to_all=False), max_delay=body.max_delay)
        tracker.metadata = {"name": body.name, "sequence": None}
        store.commit_tracker(tracker)
        return tracker

    async with store.reserve_name(body.name):
        return _describe_tracker(store, await service.run_in_worker(start_tracking))


@router.delete("/{name}", status_code=204)
async def delete_tracker(store: _Store, name: TrackerName) -> None:
    """Stop following a series, and delete its records."""
    async with store.lock_tracker(name):
        store.delete_tracker(name)


@router.post("/{name}/records")
async def add_records(
    service: CurrentService, store: _Store, name: TrackerName, body: requests.TrackerUpdate
) -> responses.TrackerStatus:
    """Add readings and doses. With a state directory, they are on disk before the response is sent."""

    def commit_update() -> Tracker:
        updated = tracker.copy()
        _apply_update(updated, body)
        store.commit_tracker(updated)
        return updated

    async with store.lock_tracker(name) as tracker:
        is_retry = _check_sequence(tracker, body)
        return _describe_tracker(store, tracker if is_retry else await service.run_in_worker(commit_update))


@router.post("/{name}/forecast", response_model=list[responses.ForecastRow], responses=CSV_RESPONSE)
async def forecast_tracker(
    service: CurrentService,
    store: _Store,
    name: TrackerName,
    body: requests.TrackerForecastRequest,
    format: OutputFormat = "json",
) -> Response:
    """Forecast from the last reading."""
    async with store.lock_tracker(name) as tracker:
        return await _call_method(service, tracker.forecast, body, format)


@router.post("/{name}/plan", response_model=list[responses.PlanRow], responses=CSV_RESPONSE)
async def plan_tracker(
    service: CurrentService,
    store: _Store,
    name: TrackerName,
    body: requests.ControlRequest,
    format: OutputFormat = "json",
) -> Response:
    """Choose the next doses. They are not recorded: add those that are applied."""
    async with store.lock_tracker(name) as tracker:
        return await _call_method(service, tracker.plan, body, format)


async def _call_method(
    service: Service, method: Callable[..., pl.DataFrame], body: requests.Body, output_format: OutputFormat
) -> Response:
    return await service.run_in_worker(lambda: build_table_response(method(**build_arguments(body)), output_format))


def _check_sequence(tracker: Tracker, update: requests.TrackerUpdate) -> bool:
    """Return whether `update` repeats the last one. Any other reuse of a number is refused, so no record is lost."""
    last_sequence = tracker.metadata["sequence"]
    if update.sequence is None or last_sequence is None or update.sequence > last_sequence:
        return False
    if _hash_update(update) != tracker.metadata["digest"]:
        raise HTTPException(409, f"`sequence` must exceed {last_sequence}, that of the last update.")
    return True


def _apply_update(tracker: Tracker, update: requests.TrackerUpdate) -> None:
    records: list[requests.Reading | requests.Dose] = [*update.readings, *update.doses]
    try:
        records.sort(key=lambda record: record.time)
    except TypeError as error:
        raise JumpflowError("The times mix numbers, dates, or dates with a time zone. Use one kind.") from error
    for record in records:
        if isinstance(record, requests.Reading):
            tracker.observe(record.time, record.values)
        else:
            tracker.dose(**dict(record))
    if update.schedule:
        tracker.schedule(build_frame(update.schedule, "schedule"))
    if update.sequence is not None:
        tracker.metadata |= {"sequence": update.sequence, "digest": _hash_update(update)}


def _hash_update(update: requests.TrackerUpdate) -> str:
    return hashlib.sha256(update.model_dump_json().encode()).hexdigest()


def _describe_tracker(store: TrackerStore, tracker: Tracker) -> responses.TrackerStatus:
    return responses.TrackerStatus(
        name=tracker.metadata["name"],
        series_id=tracker.series_id,
        sequence=tracker.metadata["sequence"],
        outlier_count=tracker.outlier_count,
        is_stored=store.directory is not None,
    )
