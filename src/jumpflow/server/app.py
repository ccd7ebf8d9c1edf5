"""The web application."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer

from jumpflow.errors import JumpflowError
from jumpflow.server import prediction_routes, subject_routes, tracker_routes
from jumpflow.server.access import API_PREFIX, AccessPolicy
from jumpflow.server.description import NOTICE
from jumpflow.server.error_responses import convert_library_error, convert_validation_error
from jumpflow.server.request_limits import MAX_BODY_BYTES
from jumpflow.server.responses import ErrorResponse
from jumpflow.server.service import Service

_EXPLORER_DIRECTORY = Path(__file__).with_name("explorer")
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    413: {"model": ErrorResponse, "description": "The request exceeds a limit."},
    "4XX": {"model": ErrorResponse, "description": "The request is invalid or not allowed."},
}


def create_app(service: Service, policy: AccessPolicy) -> FastAPI:
    """Return the API, with only the operations that the model supports, and the explorer at the root."""
    app = FastAPI(
        title="jumpflow",
        version=version("jumpflow"),
        description=f"A table is a list of rows, with the columns that the manual gives. {NOTICE}",
        docs=None,  # These pages load scripts from other hosts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        max_body_size=MAX_BODY_BYTES,
        exception_handlers={JumpflowError: convert_library_error, RequestValidationError: convert_validation_error},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    routers = [prediction_routes.forecaster_router, tracker_routes.router]
    # `policy` checks the token. The dependency only declares it in the schema.
    security = [Depends(HTTPBearer(auto_error=False))] if policy.token else []
    for router in [subject_routes.router, *(routers if service.trackers else [prediction_routes.classifier_router])]:
        app.include_router(router, prefix=API_PREFIX, responses=_ERROR_RESPONSES, dependencies=security)
    app.frontend("/", directory=_EXPLORER_DIRECTORY, fallback=None)
    policy.add_middleware(app)
    return app
