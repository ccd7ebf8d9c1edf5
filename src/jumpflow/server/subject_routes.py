"""The operations that describe the model and the series."""

from typing import Annotated

import polars as pl
from fastapi import APIRouter, Query

from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.server import requests, responses
from jumpflow.server.description import describe_history, describe_model
from jumpflow.server.request_limits import MAX_TEXT_LENGTH
from jumpflow.server.service import CurrentService
from jumpflow.tables.loader import InputTables

MAX_LISTED_SUBJECTS = 1000
router = APIRouter()


@router.get("/model")
async def get_model(service: CurrentService) -> responses.ModelDescription:
    """Describe the model: its variables, interventions and covariates, and the ranges of the training doses."""
    return await service.run_in_worker(lambda: describe_model(service.model, service.title))


@router.get("/subjects")
async def list_subjects(
    service: CurrentService, search: Annotated[str, Query(max_length=MAX_TEXT_LENGTH)] = ""
) -> responses.SubjectList:
    """List the first 1,000 ids of the server's tables that contain `search`, in any letter case, shortest first."""

    def find_ids() -> responses.SubjectList:
        id_column = pl.col("id")
        matches = service.records.ids.to_frame().filter(
            id_column.str.to_lowercase().str.contains(search.lower(), literal=True)
        )
        ids = matches.sort(id_column.str.len_chars(), id_column)["id"].head(MAX_LISTED_SUBJECTS)
        return responses.SubjectList(ids=ids.to_list(), match_count=len(matches))

    return await service.run_in_worker(find_ids)


@router.post("/history")
async def read_history(service: CurrentService, body: requests.Subjects) -> responses.History:
    """Return one series' latest 2,000 readings and its doses, as the model reads them."""

    def read_series() -> responses.History:
        if len((records := service.read_subjects(body)).ids) != 1:
            raise JumpflowError(f"Give exactly one series, in {cite_parameter('ids')} or in tables.")
        return describe_history(service.model.read_records(InputTables(records)))

    return await service.run_in_worker(read_series)
