"""The named models, and the capabilities that each declares."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jumpflow.core.devices import use_precision
from jumpflow.core.parameters import stack_members
from jumpflow.errors import JumpflowError
from jumpflow.models.neural import recurrent
from jumpflow.models.neural.cde import build_ncde
from jumpflow.models.neural.classifiers import CdeClassifier, GatedClassifier, LinearCdeClassifier
from jumpflow.models.neural.crn import build_crn
from jumpflow.models.neural.imode import Imode
from jumpflow.models.neural.imode_variants import build_variant
from jumpflow.models.spec import Spec


@dataclass(frozen=True)
class Recipe:
    """How to build and run a model that is trained on minibatches.

    Attributes:
        build: Makes one member from a `Spec` and a NumPy random generator.
        step: The longest flow step in median intervals, or `None` if the flow is accurate over any span.
        members: The size of the ensemble.
        probabilistic: Whether it models its variance, as a filter does, rather than learning a constant.
        feeds_back: Whether it takes its own predictions as readings when there are none.
        objective: What `auto` stands for, if the model's source prescribes a loss.
        takes_effects: Whether it honours declared effects.
        cost: The work per event, relative to `imode`. It scales the number of training steps.
        rate: The learning rate.
        dtype: `float32` or `float64`.
        uses_clock: Whether it receives the clock time in `drive.time` and `event.time`. This needs `float64`.
    """

    build: Callable[..., Any]
    step: float | None = 2.0
    members: int = 1
    probabilistic: bool = False
    feeds_back: bool = True
    objective: str = "auto"
    takes_effects: bool = False
    cost: float = 1.0
    rate: float = 5e-3
    dtype: str = "float32"
    uses_clock: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (("float64",) if self.uses_clock else ("float32", "float64")):
            raise JumpflowError(f"Recipe dtype={self.dtype!r} must be float32 or float64, and float64 with uses_clock.")

    def bind_options(self, **options: Any) -> Self:
        """Return this recipe with keyword arguments for `build`, such as a CDE's `path` or `tolerances`."""
        if unknown := [name for name in options if name not in inspect.signature(self.build).parameters]:
            raise JumpflowError(f"This model has no option {unknown[0]!r}.")
        return replace(self, build=partial(self.build, **options))

    def build_ensemble(self, spec: Spec, member_count: int, seed: int) -> Any:
        """Return members with different initial weights, stacked along a leading axis."""
        with use_precision(self.dtype):
            members = [self.build(spec, np.random.default_rng([seed, member])) for member in range(member_count)]
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), stack_members(members))


_create_published_recipe = partial(Recipe, objective="rollout")

FORECASTERS = {
    "imode": Recipe(Imode.build, members=4, probabilistic=True, feeds_back=False, takes_effects=True, rate=8e-3),
    "imode-switch": _create_published_recipe(partial(build_variant, "switch"), step=None, rate=1.5e-2),
    "imode-decay": _create_published_recipe(partial(build_variant, "decay"), cost=4.5),
    "imode-general": _create_published_recipe(partial(build_variant, "general"), cost=5.5),
    "gru-dt": _create_published_recipe(recurrent.build_gru_dt, step=None, cost=3.55),
    "gru-decay": _create_published_recipe(recurrent.build_gru_decay, step=None, cost=3.55),
    "ode-rnn": _create_published_recipe(recurrent.build_ode_rnn, cost=4.5),
    "gru-ode-bayes": _create_published_recipe(recurrent.build_gru_ode_bayes, probabilistic=True, cost=5.5),
    "crn": _create_published_recipe(build_crn, step=None, cost=4.5),
    "ncde": Recipe(build_ncde, cost=5.5),
}

CLASSIFIERS = {
    "gated": Recipe(GatedClassifier.build, members=4, rate=3e-3),
    "ncde": Recipe(CdeClassifier.build, members=2, cost=4, rate=3e-3),
    "linear-cde": Recipe(LinearCdeClassifier.build, members=4, rate=3e-3),
}
