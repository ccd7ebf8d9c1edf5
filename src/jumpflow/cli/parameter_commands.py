"""The commands that show what a model has learned."""

__lazy_modules__ = ["jumpflow.tables.writers"]

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import jumpflow as jf
from jumpflow.atomic_write import write_atomically
from jumpflow.cli.app import app
from jumpflow.cli.options import (
    InputOptions,
    ModelFile,
    OutputTable,
    add_input_options,
    create_file_option,
    load_estimator,
)
from jumpflow.cli.outputs import check_outputs
from jumpflow.formatting import MAX_ROWS, format_section
from jumpflow.output_checks import SUFFIXES_BY_KIND, get_format_suffix
from jumpflow.tables.writers import write_table
from jumpflow.terminal import print_file_contents


@app.command()
@add_input_options
def parameters(
    model: ModelFile,
    inputs: InputOptions,
    out: OutputTable = None,
    level: Annotated[float, Option(help="The coverage probability of the intervals.")] = 0.9,
) -> None:
    """List a model's parameters with their uncertainty. With tables, list those of each subject in them.

    A terminal gets a rounded table, unless it is long.
    """
    forecaster = load_estimator(model, jf.Forecaster)
    check_outputs(inputs, model, estimator=forecaster, out=out)
    table = forecaster.parameters(**inputs.tables, level=level, layout=inputs.layout)
    if out is None and sys.stdout.isatty() and len(table) <= MAX_ROWS:
        print(*format_section(f"Parameters, with {level:.0%} intervals", table.to_dicts())[1:], sep="\n")
    else:
        write_table(table, out)


@app.command()
def export(
    model: ModelFile,
    language: Annotated[
        str | None,
        Option(metavar="toml|rxode2|nonmem", help="toml can be fitted again. [default: by the suffix, or toml]"),
    ] = None,
    out: Annotated[Path | None, create_file_option("The file to write. [default: standard output]")] = None,
) -> None:
    """Write a model's equations and estimates as an equation file, rxode2 code or a NONMEM control stream."""
    suffix = get_format_suffix(out or "")
    matches = (name for name in ("toml", "rxode2", "nonmem") if suffix in SUFFIXES_BY_KIND[f"{name} export"])
    language = language or next(matches, "toml")
    text = load_estimator(model, jf.Forecaster).export(language)
    if out is None:
        print_file_contents(text)
        return
    check_outputs(InputOptions(), model, kind=f"{language} export", out=out)
    with write_atomically(out) as temporary_path:
        temporary_path.write_text(text, "utf-8")
