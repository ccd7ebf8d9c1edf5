"""Which requests are answered: checks of the Host, Origin and Authorization headers."""

import secrets
from dataclasses import dataclass

from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jumpflow.server.error_responses import build_error_response

API_PREFIX = "/api"
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class AccessPolicy:
    """Without a `token`, the Host header must name loopback, which defeats DNS rebinding."""

    address: str = "127.0.0.1"
    token: str | None = None

    def add_middleware(self, app: FastAPI) -> None:
        app.add_middleware(_AccessMiddleware, policy=self)
        if self.token is None:
            app.add_middleware(TrustedHostMiddleware, ["localhost", "127.0.0.1", "[::1]", self.address])

    def find_refusal(self, path: str, headers: Headers) -> Response | None:
        """Return the response that refuses a request, if any. The explorer's files and the schema hold no data."""
        if (origin := headers.get("origin")) and origin.partition("://")[2].lower() != headers.get("host", "").lower():
            return build_error_response(403, "The Origin header names another site than the Host header.")
        if self.token is None or not path.startswith(f"{API_PREFIX}/"):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self.token.encode()):
            return None
        message = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
        return build_error_response(401, message, {"WWW-Authenticate": "Bearer"})


@dataclass(frozen=True)
class _AccessMiddleware:
    """Applies `policy` before a body is read, and adds the headers that confine a browser."""

    app: ASGIApp
    policy: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        refusal = self.policy.find_refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send_with_headers)
