"""The command line. JAX, Polars and Matplotlib are imported only when a command runs."""

import atexit
import contextlib
import errno
import gc
import logging
import os
import sys
from pathlib import Path

from jumpflow.cli import (
    evaluation_commands,
    example_commands,
    fit_commands,
    parameter_commands,
    planning_commands,
    server_commands,
    simulation_commands,
)
from jumpflow.cli.app import app
from jumpflow.cli.options import format_option
from jumpflow.errors import JobError, JumpflowError
from jumpflow.formatting import replace_control_characters
from jumpflow.terminal import escape_unencodable_characters

__all__ = [
    "app",
    "evaluation_commands",
    "example_commands",
    "fit_commands",
    "launch_program",
    "main",
    "parameter_commands",
    "planning_commands",
    "server_commands",
    "simulation_commands",
]


def main() -> None:
    """Run a command. An error in the user's input exits with status 2 and one message."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jumpflow"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    logger = logging.getLogger("jumpflow")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    try:
        _run_app()
    except JumpflowError as error:
        print("jumpflow:", replace_control_characters(error.render_message(format_option)), file=sys.stderr)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            sys.stderr.flush()
            os._exit(1 if isinstance(error, JobError) else 2)  # An orderly exit would wait for the other processes.
        sys.exit(2)


def _run_app() -> None:
    """Convert the errors of a full disk under standard output, or under a library's temporary files."""
    try:
        with escape_unencodable_characters():
            try:
                app()
            finally:
                with contextlib.suppress(BrokenPipeError):
                    sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Otherwise the interpreter flushes it again on exit, and reports that too.
        raise JumpflowError(f"{error.filename or 'The output'} could not be written ({error.strerror}).") from error


def launch_program() -> None:
    """The console entry point. The libraries create many long-lived objects, so garbage collection is made rare."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    main()
