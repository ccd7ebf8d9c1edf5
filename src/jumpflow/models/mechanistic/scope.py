"""The values of a model's symbols, in NumPy or JAX."""

import math
from typing import Any

from jumpflow.models.mechanistic.equations import Transform
from jumpflow.models.mechanistic.expressions import Expression, Operation, Symbol, evaluate_expression
from jumpflow.models.mechanistic.structure import HIDDEN_UNITS, PI, Structure


def constrain_value(value: Any, transform: Transform, xp: Any) -> Any:
    """Map a transformed value to the parameter's own scale."""
    return xp.exp(value) if transform == "log" else 1 / (1 + xp.exp(-value)) if transform == "logit" else value


def unconstrain_value(value: float, transform: Transform) -> float:
    """The inverse of `constrain_value`."""
    return math.log(value) if transform == "log" else math.log(value / (1 - value)) if transform == "logit" else value


def compute_parameters(structure: Structure, vector: Any, features: Any, xp: Any) -> dict[str, Any]:
    """Return the parameters by name. The first axes of `vector` and `features` are as `Structure` describes."""
    transformed = [vector[index] for index in range(len(structure.parameters))]
    for index, term in enumerate(structure.varying_terms, structure.core_size):
        transformed[term.parameter] = transformed[term.parameter] + vector[index] * features[term.feature]
    return {
        name: constrain_value(value, transform, xp)
        for (name, transform), value in zip(structure.parameters, transformed, strict=True)
    }


class Scope:
    """Evaluates expressions elementwise, and each definition at most once.

    Args:
        values: The parameters, and the states and time if any expression needs them.
        network_scales: By network and input, the center and scale that standardise it.
    """

    def __init__(
        self, structure: Structure, values: dict[str, Any], vector: Any, features: Any, network_scales: Any, xp: Any
    ):
        self._structure = structure
        self._vector = vector
        self._features = features
        self._network_scales = network_scales
        self._xp = xp
        self._values = values | {PI: math.pi}

    def evaluate_all(self, expressions: tuple[Expression, ...]) -> list[Any]:
        names = self._structure.find_dependencies(*expressions)
        for name, definition in self._structure.definitions:
            if name in names and name not in self._values:
                self._values[name] = evaluate_expression(definition, self._get_value, self._xp, self._apply_network)
        return [
            evaluate_expression(expression, self._get_value, self._xp, self._apply_network)
            for expression in expressions
        ]

    def _get_value(self, symbol: Symbol) -> Any:
        if symbol.name in self._values:
            return self._values[symbol.name]
        return self._features[self._structure.covariates.index(symbol)]

    def _apply_network(self, network: Operation, inputs: list[Any]) -> Any:
        """One hidden layer of tanh units, so the output is bounded however far the inputs extrapolate."""
        index, xp = self._structure.networks.index(network), self._xp
        weights, scales = self._vector[self._structure.network_slices[index]], self._network_scales[index]
        inputs = [xp.arcsinh((value - scales[column, 0]) / scales[column, 1]) for column, value in enumerate(inputs)]
        total = 0.0
        for unit in range(HIDDEN_UNITS):
            offset = HIDDEN_UNITS + unit * (1 + len(inputs))
            activation = weights[offset] + sum(
                weights[offset + 1 + column] * value for column, value in enumerate(inputs)
            )
            total += weights[unit] * xp.tanh(activation)
        return total
