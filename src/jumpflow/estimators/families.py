"""The model families: which fitter a `model` setting names."""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jumpflow.atomic_write import PathLike
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.fit_result import Fitter
from jumpflow.estimators.mechanistic_fit import fit_compartment_model, fit_equations
from jumpflow.estimators.model_selection import select_model
from jumpflow.estimators.neural_fit import fit_neural_model
from jumpflow.estimators.process_zero import fit_on_process_zero
from jumpflow.estimators.state_space_fit import fit_state_space_model
from jumpflow.models.mechanistic.equations import Equations
from jumpflow.models.registry import FORECASTERS, Recipe

type ModelSetting = str | PathLike | Equations | Recipe


class ResolvedModel(NamedTuple):
    """What a `model` setting stands for. Every process of a job calls `fitter`, with `definition`."""

    fitter: Fitter
    definition: Any = None
    takes_effects: bool = False
    has_equations: bool = False


_FAMILIES = {
    "auto": ResolvedModel(select_model, takes_effects=True),
    "compartment": ResolvedModel(
        partial(fit_on_process_zero, fit_compartment_model), takes_effects=True, has_equations=True
    ),
    "state-space": ResolvedModel(partial(fit_on_process_zero, fit_state_space_model)),
}


def read_equation_file(model: ModelSetting) -> Equations | None:
    """Return the equations if `model` is the path of a file, and otherwise `None`."""
    if isinstance(model, os.PathLike) or (isinstance(model, str) and Path(model).suffix.lower() == ".toml"):
        return Equations.read_file(model)
    return None


def resolve_model(model: ModelSetting, options: dict[str, Any], has_effects: bool) -> ResolvedModel:
    """Return what `model` stands for, or raise an error if it does not take the other settings."""
    model = read_equation_file(model) or model
    if isinstance(model, Equations):
        resolved = ResolvedModel(partial(fit_on_process_zero, fit_equations), model, has_equations=True)
    elif isinstance(model, Recipe) or (isinstance(model, str) and model in FORECASTERS):
        recipe = (model if isinstance(model, Recipe) else FORECASTERS[model]).bind_options(**options)
        resolved = ResolvedModel(fit_neural_model, recipe, recipe.takes_effects)
    elif isinstance(model, str) and model in _FAMILIES:
        resolved = _FAMILIES[model]
    else:
        names = ", ".join([*_FAMILIES, *FORECASTERS])
        raise JumpflowError(f"{cite_parameter('model', model)} is not a .toml file, nor one of {names}.")
    if options and not isinstance(resolved.definition, Recipe):
        raise JumpflowError(f"This model has no option {next(iter(options))!r}.")
    if has_effects and not resolved.takes_effects:
        raise JumpflowError(f"This {cite_parameter('model')} does not support {cite_parameter('effects')}. Omit one.")
    return resolved
