"""The command that serves a model over HTTP."""

__lazy_modules__ = ["jumpflow.server.launch"]

from pathlib import Path
from typing import Annotated

from typer import Option

import jumpflow as jf
from jumpflow.cli.app import app
from jumpflow.cli.options import InputOptions, ModelFile, add_input_options
from jumpflow.server.launch import run_server


@app.command()
@add_input_options
def serve(
    model: ModelFile,
    inputs: InputOptions,
    port: Annotated[int, Option(min=0, max=65535, help="The TCP port. 0 selects a free one.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, Option(envvar="JUMPFLOW_TOKEN", metavar="TEXT", help="A secret that every client must send.")
    ] = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Store tracked series here, so that they survive a restart.")
    ] = None,
) -> None:
    """Serve a what-if explorer for the browser, and a JSON API. The tables give the subjects to pick from."""
    estimator = jf.load(model)
    run_server(
        estimator,
        model.stem,
        inputs.tables,
        inputs.layout,
        host=host,
        port=port,
        token=token,
        state_directory=state_dir,
    )
