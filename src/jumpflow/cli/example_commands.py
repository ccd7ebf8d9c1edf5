"""The commands that run on simulated or published data."""

__lazy_modules__ = ["jumpflow.demo", "jumpflow.experiments.suite", "jumpflow.simulators"]

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jumpflow.cli.app import app
from jumpflow.cli.options import Seed, drop_unset
from jumpflow.demo import run_demo
from jumpflow.errors import JumpflowError
from jumpflow.experiments.suite import run_experiments
from jumpflow.simulators import SIMULATORS

OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory.")]


@app.command()
def demo(out: OutputDirectory = Path("jumpflow-demo")) -> None:
    """Simulate patients, write their tables, fit, forecast and plot."""
    print(run_demo(out))


@app.command()
def simulate(
    system: Annotated[
        str, Argument(help="exp-decay, moving-ball, titration, tumour, dosing, tank, glucose, exchanger or oven.")
    ],
    out: OutputDirectory,
    series: Annotated[int | None, Option(min=1, max=100_000, help="The number of training series.")] = None,
    seed: Seed = None,
) -> None:
    """Write a simulated system's training, test and counterfactual tables."""
    if system not in SIMULATORS:
        raise JumpflowError(f"{system!r} is not a simulator. Choose from {', '.join(SIMULATORS)}.")
    SIMULATORS[system](**drop_unset(seed=seed, series=series)).write_csv(out)


@app.command()
def reproduce(
    experiments: Annotated[
        list[str] | None, Argument(help="exp-decay, moving-ball, eicu, spiral, tumour, control, small. [default: all]")
    ] = None,
    out: OutputDirectory = Path("reproduced"),
    eicu: Annotated[Path | None, Option(metavar="DIR", help="A directory of eICU tables.")] = None,
    quick: Annotated[bool, Option("--quick", help="One fold and 300 steps: minutes instead of hours.")] = False,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="Fit only this model. Repeatable.")] = None,
    folds: Annotated[int | None, Option(min=1, max=5, help="The number of folds. [default: 5]")] = None,
    steps: Annotated[int | None, Option(min=1, help="The number of training steps per fit.")] = None,
) -> None:
    """Run the experiments of the IMODE paper and the Neural CDE example. An interrupted run resumes from --out."""
    settings = {"fold_count": 1, "steps": 300} if quick else {}
    settings |= drop_unset(models=model and tuple(model), fold_count=folds, steps=steps)
    logging.getLogger("jumpflow").setLevel(logging.WARNING)  # Suppresses the summary of each simulated table.
    print(run_experiments(experiments, out, eicu, **settings))
