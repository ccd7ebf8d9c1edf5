"""Errors as JSON responses, whose `detail` names the cause and the remedy."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError

from jumpflow.errors import LAYOUT_PARAMETERS, JumpflowError, LimitError


def build_error_response(status_code: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    """The JSON is ASCII, since `detail` can quote text that is not valid Unicode."""
    return Response(json.dumps({"detail": detail}), status_code, headers, "application/json")


def format_field(name: str, value: Any) -> str:
    """Render a reference to a Python parameter as a field of the request. A reading option belongs to the fit."""
    text = f"`{name}`" if value is None else f"`{name}`: {json.dumps(value, ensure_ascii=False)}"
    return f"the fit's option {text}" if name in LAYOUT_PARAMETERS else text


async def convert_library_error(request: Request, error: JumpflowError) -> Response:
    return build_error_response(413 if isinstance(error, LimitError) else 422, error.render_message(format_field))


async def convert_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Report the first violation of the schema, without the request's values."""
    violation = error.errors()[0]
    location = ".".join(str(part)[:60] for part in violation["loc"])
    return build_error_response(422, f"{location}: {violation['msg']}.")
