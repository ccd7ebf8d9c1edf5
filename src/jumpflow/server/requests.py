"""The schemas of request bodies. A field has the name and the meaning of the Python parameter.

A table is always a list of rows, so no text from a client reaches a reader as a path.
"""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from jumpflow.server import request_limits as limits

Text = Annotated[str, Field(max_length=limits.MAX_TEXT_LENGTH)]
Number = Annotated[float, Field(strict=True, ge=-limits.MAX_ABS_NUMBER, le=limits.MAX_ABS_NUMBER)]
Integer = Annotated[int, Field(strict=True, gt=-(2**63), lt=2**63)]
Probability = Annotated[float, Field(ge=0.001, le=0.999)]
DrawCount = Annotated[int, Field(ge=1, le=limits.MAX_DRAWS)]
Span = Annotated[Number | Text, Field(description="A number in the unit of the times, or text such as `90min`.")]
Rows = list[dict[Text, Integer | Number | Text | StrictBool | None]]
Plans = Annotated[dict[Text, Rows | None], Field(max_length=limits.MAX_PLANS, description="`null`: no further doses.")]
Costs = Annotated[dict[Text, Number], Field(max_length=limits.MAX_LIST_LENGTH)]
TrackerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _define_list(item_type: Any, max_length: int = limits.MAX_LIST_LENGTH) -> Any:
    """Return the annotations of a list that may also be given as its only item."""
    annotation = Annotated[list[item_type], Field(min_length=1, max_length=max_length)]
    validator = BeforeValidator(_wrap_in_list, json_schema_input_type=annotation | item_type)
    return Annotated[annotation, validator]


Ranges: Any = _define_list(Text)
Spans: Any = _define_list(Span)
DoseTimes: Any = _define_list(Span, limits.MAX_DOSE_TIMES)
Sizes: Any = _define_list(Number)
Levels: Any = _define_list(Probability)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Subjects(Body):
    """Either `ids` or tables. With neither, all the series of the server's tables."""

    ids: list[Text | Integer] | None = Field(None, min_length=1, description="Series of the server's tables.")
    observations: Rows | None = None
    interventions: Rows | None = None
    static: Rows | None = None
    events: Rows | None = None


class OutputTimes(Body):
    horizon: Span | None = None
    step: Span | None = None


class ForecastRequest(OutputTimes, Subjects):
    at: Rows | None = None
    level: Levels = Field([0.9])


class WhatifRequest(OutputTimes, Subjects):
    plans: Plans
    at: Rows | None = None
    level: Probability = 0.9


class AttainmentRequest(Subjects):
    target: Ranges
    plans: Plans | None = None
    subjects: DrawCount | None = Field(None, description="The number of new subjects to simulate.")
    by_subject: bool = False
    samples: DrawCount | None = None
    horizon: Span | None = None
    level: Probability = 0.9
    seed: int = Field(0, ge=0, lt=2**31)


class ControlRequest(OutputTimes):
    dose: Ranges
    target: Ranges | None = None
    dose_at: DoseTimes | None = None
    setpoints: Rows | None = None
    weight: Costs | None = None
    move_limit: Costs | None = None
    move_cost: Costs | None = None
    input_cost: Costs | None = None


class PlanRequest(ControlRequest, Subjects):
    interval: Spans | None = None
    tablet: Sizes | None = None
    duration: Span | None = None
    loading: bool = False


class TrackerRequest(Subjects):
    """With neither `ids` nor tables, the series starts without records."""

    name: TrackerName
    max_delay: Span | None = None


class Reading(Body):
    time: Number | datetime
    values: dict[Text, Number | None] = Field(description="By variable.")


class Dose(Body):
    time: Number | datetime
    name: Text
    amount: Number | None = None
    rate: Number | None = None
    duration: Span | None = None


class TrackerUpdate(Body):
    """Applied completely or not at all: the readings and doses in order of time, then the schedule."""

    readings: list[Reading] = Field([], max_length=limits.MAX_RECORDS_PER_UPDATE)
    doses: list[Dose] = Field([], max_length=limits.MAX_RECORDS_PER_UPDATE)
    schedule: Rows | None = Field(None, description="Known future inputs, in the form of a plan.")
    sequence: int | None = Field(
        None, ge=0, lt=2**53, description="Increase it with each update. A retry with the same number has no effect."
    )


class TrackerForecastRequest(OutputTimes):
    plan: Rows | None = None
    level: Levels = Field([0.9])
