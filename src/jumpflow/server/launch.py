"""Starting the service: bind, read the tables, compile, then answer."""

import gc
import ipaddress
import logging
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn

from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.server.access import AccessPolicy
from jumpflow.server.app import create_app
from jumpflow.server.service import Model, Service
from jumpflow.server.warm_up import compile_programs
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables

MIN_TOKEN_LENGTH, MAX_CONNECTIONS, SHUTDOWN_TIMEOUT = 16, 512, 5


def run_server(
    model: Model,
    title: str,
    tables: dict[str, Any],
    layout: Layout,
    *,
    host: str,
    port: int,
    token: str | None,
    state_directory: Path | None,
) -> None:
    """Serve until a signal arrives. The URL is printed on standard output once requests are answered."""
    with bind_socket(host, port, token) as listener:
        service = Service(model, title, InputTables(**tables), layout, state_directory)
        print("Compiling the model.", file=sys.stderr)
        logging.getLogger("jumpflow").setLevel(logging.ERROR)  # Notes about a table can quote its cells.
        compile_programs(service)
        gc.freeze()
        gc.set_threshold(10_000)  # The long-lived objects are frozen, so frequent collections are cheap.
        address, port = listener.getsockname()[:2]
        server = create_server(create_app(service, AccessPolicy(address, token)))
        print(f"Ready: {_format_url(address, port)}", flush=True)
        server.run([listener])


def create_server(app: Any) -> uvicorn.Server:
    """Return a server without an access log, since a URL can hold a subject's id."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
    return uvicorn.Server(config)


def bind_socket(host: str, port: int, token: str | None) -> socket.socket:
    """Return a listening socket, or raise `JumpflowError` if the address is unsafe or unusable."""
    if token is not None and (len(token) < MIN_TOKEN_LENGTH or not token.isascii() or token.split() != [token]):
        raise JumpflowError(f"{cite_parameter('token')} needs {MIN_TOKEN_LENGTH} or more ASCII characters, no spaces.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise JumpflowError(
                f"{cite_parameter('host', host)} is reachable from other machines. Set JUMPFLOW_TOKEN, or "
                f"{cite_parameter('token')}, to a random secret of {MIN_TOKEN_LENGTH} or more characters."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise JumpflowError(
            f"{host}, port {port}, cannot be used ({getattr(error, 'strerror', error)}). "
            f"Give another {cite_parameter('port')} or {cite_parameter('host')}."
        ) from error
    # Connections inherit this. Otherwise a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _format_url(address: str, port: int) -> str:
    host = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else address
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
