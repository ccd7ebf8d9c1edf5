"""The application that the commands register with."""

from typing import Annotated

import typer

app = typer.Typer(
    name="jumpflow",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("jumpflow", version("jumpflow"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Learn how a system responds to interventions from irregular records, then forecast it under any plan.

    Start with `jumpflow demo`.
    """
