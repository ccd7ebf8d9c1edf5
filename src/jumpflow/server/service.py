"""The state that all requests share, and the worker threads that compute their answers."""

import copy
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import anyio
import polars as pl
from fastapi import Depends, HTTPException, Request

from jumpflow import limits
from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.classifier import Classifier
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.server.json_tables import build_frame
from jumpflow.server.request_limits import TIMEOUT_SECONDS, WORK_LIMITS, WORKER_COUNT
from jumpflow.server.requests import Subjects
from jumpflow.server.tracker_store import TrackerStore
from jumpflow.tables.layout import INPUT_KINDS, Layout
from jumpflow.tables.loader import InputTables

type Model = Forecaster | Classifier

MAX_CACHED_SUBJECTS = 32
_LOGGER = logging.getLogger(__name__)


class Service:
    """One model, the series of the server's tables, and the tracked series.

    Attributes:
        records: The server's tables, which are read once.
        trackers: `None` for a classifier.
    """

    def __init__(self, model: Model, title: str, inputs: InputTables, layout: Layout, state_directory: Path | None):
        self.title, self.records = title, model.parse_records(inputs, layout)
        self.model: Any = copy.copy(model).set_params(verbose=False)
        # JSON has one decimal mark, whichever the training files had.
        config = model.reader_config_
        self.model.reader_config_ = replace(config, layout=replace(config.layout, decimal="."))
        if isinstance(model, Classifier) and state_directory:
            raise JumpflowError(f"A classifier tracks no series. Omit {cite_parameter('state_dir')}.")
        self.trackers = TrackerStore(self.model, state_directory) if isinstance(self.model, Forecaster) else None
        self._workers = anyio.CapacityLimiter(WORKER_COUNT)
        self._select_series = lru_cache(MAX_CACHED_SUBJECTS)(self._filter_records)

    async def run_in_worker[Result](self, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, run in a worker thread under the limits of a request."""
        return await anyio.to_thread.run_sync(_run_restricted, compute, limiter=self._workers)

    def read_subjects(self, body: Subjects, defaults_to_all: bool = True) -> Records:
        """Return the series that `body` lists or holds. If it does neither, all the server's series, or none."""
        tables = {kind: build_frame(rows, kind) for kind in INPUT_KINDS if (rows := getattr(body, kind))}
        if body.ids and tables:
            raise JumpflowError(f"{cite_parameter('ids')} selects from the server's tables, so omit your own.")
        if body.ids:
            ids = tuple(map(str, body.ids))
            return self._select_series(ids) if len(ids) == 1 else self._filter_records(ids)
        if defaults_to_all and all(getattr(body, kind) is None for kind in INPUT_KINDS):
            return self.records
        records = self.model.parse_records(InputTables(**tables))
        return replace(records, is_doses_omitted=records.is_doses_omitted and body.interventions is None)

    def _filter_records(self, ids: tuple[str, ...]) -> Records:
        selected = pl.Series(ids, dtype=pl.String)
        if len(unknown := selected.filter(~selected.is_in(self.records.ids.implode()))):
            raise HTTPException(404, f"The server's tables have no series {unknown[0]!r}.")
        return self.records.filter_series(pl.col("id").is_in(selected.implode()))


def _run_restricted[Result](compute: Callable[[], Result]) -> Result:
    try:
        with limits.restrict_limits(WORK_LIMITS, TIMEOUT_SECONDS):
            return compute()
    except (JumpflowError, HTTPException):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        # The message can quote a reading, so only the type and the stack are logged.
        _LOGGER.error("Internal %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        raise HTTPException(500, "An internal error occurred. The server's log has its location.") from None


async def _get_service(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_get_service)]
