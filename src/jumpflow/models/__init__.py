"""The models, as plain Equinox modules, and the parts to make your own from."""

from jumpflow.core.parameters import Positive, Role, UnitInterval
from jumpflow.models.composition import JumpFlow, Ode
from jumpflow.models.layers import Dense, Gru, Mlp
from jumpflow.models.neural.cde import NeuralCde
from jumpflow.models.registry import CLASSIFIERS, FORECASTERS, Recipe
from jumpflow.models.spec import Intervention, Spec, Variable

__all__ = [
    "CLASSIFIERS",
    "FORECASTERS",
    "Dense",
    "Gru",
    "Intervention",
    "JumpFlow",
    "Mlp",
    "NeuralCde",
    "Ode",
    "Positive",
    "Recipe",
    "Role",
    "Spec",
    "UnitInterval",
    "Variable",
]
