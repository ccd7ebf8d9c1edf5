"""The entry point that runs experiments by name."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from jumpflow.atomic_write import write_atomically
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.experiments import imode_benchmarks, small_samples, spiral, titration_control, tumour
from jumpflow.experiments.harness import ExperimentConfig, lock_outputs
from jumpflow.generated_files import check_replaceable, record_generated_files
from jumpflow.models.registry import FORECASTERS

PAPER_EXPERIMENTS = ("exp-decay", "moving-ball", "eicu")
EXPERIMENTS = (*PAPER_EXPERIMENTS, "spiral", "tumour", "control", "small")


def run_experiments(names: list[str] | None, output_directory: Path, eicu: Path | None, **settings: Any) -> str:
    """Write each experiment's figures and `<name>.md`, and return the Markdown of all of them.

    Args:
        names: By default, every experiment whose data are available.
        eicu: The directory of the eICU tables.
        settings: The fields of `ExperimentConfig`.
    """
    names, config = names or [name for name in EXPERIMENTS if name != "eicu" or eicu], ExperimentConfig(**settings)
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        raise JumpflowError(f"{unknown[0]!r} is not an experiment. Choose from {', '.join(EXPERIMENTS)}.")
    if "eicu" in names and not (eicu and eicu.is_dir()):
        contents = "patient, infusiondrug and vital sign tables"
        raise JumpflowError(f"The eICU experiment needs {cite_parameter('eicu')}, a directory with {contents}.")
    for model in config.models:
        if model not in FORECASTERS:
            raise JumpflowError(f"{cite_parameter('models', model)} is not one of {', '.join(FORECASTERS)}.")
    # Another process may have written its files without recording their hashes yet. If so, `runs` exists.
    with lock_outputs(output_directory) if (output_directory / "runs").is_dir() else nullcontext():
        check_replaceable(output_directory, [*chain.from_iterable(map(_list_file_names, names))])
    return "\n".join(_run_experiment(name, output_directory, config, eicu) for name in names)


def _list_file_names(name: str) -> list[str]:
    return [f"{name}.md", f"{name}.png", f"{name}-counterfactual.png"]


def _run_experiment(name: str, output_directory: Path, config: ExperimentConfig, eicu: Path | None) -> str:
    if name in PAPER_EXPERIMENTS:
        benchmark = imode_benchmarks.Benchmark(name, output_directory, config, eicu if name == "eicu" else None)
        benchmark.fit_models()
        with lock_outputs(output_directory):
            return _write_section(name, output_directory, benchmark.write_results)
    runners: dict[str, Callable[[], str]] = {
        "spiral": partial(spiral.run_experiment, output_directory),
        "tumour": partial(tumour.run_experiment, output_directory, config),
        "control": partial(titration_control.run_experiment, output_directory, config),
        "small": partial(small_samples.run_experiment, config),
    }
    return _write_section(name, output_directory, runners[name])


def _write_section(name: str, output_directory: Path, run: Callable[[], str]) -> str:
    """Call `run`, which writes the figures and returns Markdown, and write that to `<name>.md`."""
    with record_generated_files(output_directory, _list_file_names(name)):
        section = f"## {name}\n\n{run()}"
        with write_atomically(output_directory / f"{name}.md") as temporary_path:
            temporary_path.write_text(section, encoding="utf-8")
    return section
