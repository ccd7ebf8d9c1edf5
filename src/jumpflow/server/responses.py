"""The schemas of responses. The rows have the columns of the Python results."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class ErrorResponse(BaseModel):
    detail: str


class _SeriesRow(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str | int | float | bool


class _TimedRow(_SeriesRow):
    time: float | str


class ForecastRow(_TimedRow):
    variable: str
    point: float | None
    lower: float | None
    upper: float | None
    status: str


class WhatifRow(ForecastRow):
    plan: str
    difference: float | None
    difference_lower: float | None
    difference_upper: float | None


class PlanRow(_TimedRow):
    name: str
    amount: float | None
    rate: float | None
    risk: float | None
    time_outside: float | None
    status: str


class AttainmentRow(BaseModel):
    model_config = ConfigDict(extra="allow")

    plan: str
    target: str
    probability: float | None
    lower: float | None
    upper: float | None
    status: str


class ClassRow(_SeriesRow):
    """It also has `p_<class>` for each class."""

    label: str | int | bool


class VariableDescription(BaseModel):
    name: str
    unit: str | None


class InterventionDescription(VariableDescription):
    """The ranges are those of training."""

    has_impulses: bool
    is_intermittent: bool = Field(description="Whether it is given as separate doses, and so can have a regimen.")
    amount_range: tuple[float, float]
    rate_range: tuple[float, float]
    typical: float = Field(description="An amount if `has_impulses`, and otherwise a rate.")


class CovariateDescription(BaseModel):
    name: str
    levels: list[str] | None
    typical: float | None


class ModelDescription(BaseModel):
    title: str
    kind: Literal["forecaster", "classifier"]
    summary: str
    notice: str
    has_dates: bool
    requires_offset: bool = Field(description="Whether a date must have a UTC offset.")
    time_unit: str | None
    seconds_per_unit: float | None
    median_interval: float
    horizon: float | None
    extrapolates_doses: bool
    variables: list[VariableDescription]
    interventions: list[InterventionDescription]
    covariates: list[CovariateDescription]
    statuses: dict[str, str] = Field(description="Each `status` in plain words.")
    plan_colors: list[str]


class SubjectList(BaseModel):
    ids: list[str]
    match_count: int


class HistoryReading(BaseModel):
    lead: float
    variable: str
    value: float
    censored: int = Field(description="0 for an exact value.")
    is_outlier: bool


class HistoryDose(BaseModel):
    lead: float
    name: str
    amount: float | None
    rate: float | None
    duration: float | None


class History(BaseModel):
    """One series as the model reads it. A `lead` is a time minus `origin`, in the unit of the times."""

    origin: float | str = Field(description="The time of the last reading, from which plans count.")
    readings: list[HistoryReading]
    doses: list[HistoryDose]
    covariates: dict[str, float | str | None]


class TrackerStatus(BaseModel):
    name: str
    series_id: str
    sequence: int | None = Field(description="That of the last update that had one.")
    outlier_count: int
    is_stored: bool = Field(description="Whether the state survives the process.")
