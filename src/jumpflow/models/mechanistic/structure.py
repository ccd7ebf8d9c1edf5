"""The parsed and checked form of a model's equations: all that simulating it depends on."""

import difflib
import graphlib
import keyword
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from jumpflow.data.names import match_name
from jumpflow.errors import JumpflowError
from jumpflow.models.mechanistic.equations import Equations, Transform
from jumpflow.models.mechanistic.expressions import (
    FUNCTIONS,
    NONLINEAR,
    Expression,
    Operation,
    Symbol,
    compute_degree,
    is_zero_when,
    iterate_nodes,
    list_symbols,
    parse_expression,
)

TIME, PI = "t", "pi"
HIDDEN_UNITS, MAX_NETWORKS = 4, 4
DOSE_MODIFIERS = ("lag", "bioavailability", "rate", "duration")


class DoseModifier(NamedTuple):
    """One of `DOSE_MODIFIERS` for the doses that enter a state."""

    state: int
    kind: str
    expression: Expression


class VaryingTerm(NamedTuple):
    """A coefficient that multiplies a time-varying feature, and adds to a parameter's transformed value."""

    parameter: int
    feature: int


@dataclass(frozen=True)
class Structure:
    """It is hashable, so models that differ only in their statistics share compiled code.

    A subject's *vector* holds the transformed parameters, the networks' weights, then a coefficient for each of
    `varying_terms`. A row of *features* holds the `covariates`, then any that `varying_terms` refer to.

    Attributes:
        definitions: In dependency order.
        networks: The distinct `nn` calls.
    """

    parameters: tuple[tuple[str, Transform], ...]
    definitions: tuple[tuple[str, Expression], ...]
    states: tuple[str, ...]
    derivatives: tuple[Expression, ...]
    initial_values: tuple[Expression, ...]
    modifiers: tuple[DoseModifier, ...]
    outputs: tuple[Expression, ...]
    covariates: tuple[Symbol, ...]
    networks: tuple[Operation, ...]
    varying_terms: tuple[VaryingTerm, ...] = ()

    @classmethod
    def from_equations(cls, equations: Equations, covariate_names: list[str]) -> Self:
        """Parse every expression. Its symbols must be declared in `equations`, or be among `covariate_names`."""
        declared = _check_declarations(equations)
        parsed = _parse_expressions(equations)
        for key, expression in parsed.items():
            check_symbols(expression, key, declared, [*covariate_names, *equations.covariates])
        nodes = (node for expression in parsed.values() for node in iterate_nodes(expression))
        structure = cls(
            parameters=tuple((name, parameter.transform) for name, parameter in equations.parameters.items()),
            definitions=_sort_definitions({name: parsed[f"definitions.{name}"] for name in equations.definitions}),
            states=tuple(equations.states),
            derivatives=tuple(parsed[f"states.{name}.derivative"] for name in equations.states),
            initial_values=tuple(parsed[f"states.{name}.initial"] for name in equations.states),
            modifiers=tuple(
                DoseModifier(index, kind, parsed[key])
                for index, name in enumerate(equations.states)
                for kind in DOSE_MODIFIERS
                if (key := f"states.{name}.{kind}") in parsed
            ),
            outputs=tuple(parsed[f"outputs.{name}.prediction"] for name in equations.outputs),
            covariates=tuple(symbol for symbol in list_symbols(*parsed.values()) if symbol.name not in declared),
            networks=tuple(dict.fromkeys(node for node in nodes if isinstance(node, Operation) and node.name == "nn")),
        )
        if len(structure.networks) > MAX_NETWORKS:
            raise JumpflowError(
                f"The equations have {len(structure.networks)} nn terms, over the limit of {MAX_NETWORKS}."
            )
        for key, expression in parsed.items():
            states = sorted(structure.find_dependencies(expression) & set(structure.states))
            if states and key.startswith("states.") and key.endswith(("initial", *DOSE_MODIFIERS)):
                raise JumpflowError(f"{key}: this cannot depend on the state {states[0]!r}.")
        if unused := [
            name for name in equations.parameters if name not in structure.find_dependencies(*parsed.values())
        ]:
            raise JumpflowError(f"parameters.{unused[0]}: no expression uses {unused[0]!r}. Use it or remove it.")
        return structure

    def find_dependencies(self, *expressions: Expression) -> set[str]:
        """Return the names that `expressions` use, directly or through definitions."""
        names = {symbol.name for symbol in list_symbols(*expressions)}
        for name, definition in reversed(self.definitions):
            if name in names:
                names |= {symbol.name for symbol in list_symbols(definition)}
        return names

    def is_zero_without_doses(self, expression: Expression) -> bool:
        """Return whether the form of the equations makes `expression` 0 until a dose is given."""
        zeros = {name for name, initial in zip(self.states, self.initial_values, strict=True) if initial == 0.0}
        for _ in range(len(self.states) + 1):
            for name, definition in self.definitions:
                zeros = zeros | {name} if is_zero_when(definition, zeros) else zeros - {name}
            zeros -= {
                name
                for name, slope in zip(self.states, self.derivatives, strict=True)
                if not is_zero_when(slope, zeros)
            }
        return is_zero_when(expression, zeros)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the derivatives are affine in the states, with coefficients that are constant between events."""
        degrees = dict.fromkeys(self.states, 1) | {TIME: NONLINEAR}
        for name, definition in self.definitions:
            degrees[name] = compute_degree(definition, degrees)
        return all(compute_degree(derivative, degrees) < NONLINEAR for derivative in self.derivatives)

    @cached_property
    def network_slices(self) -> list[slice]:
        """Each network's weights in the vector: the output weights, then each hidden unit's bias and input weights."""
        slices, start = [], len(self.parameters)
        for network in self.networks:
            slices.append(slice(start, start := start + HIDDEN_UNITS * (2 + len(network.arguments))))
        return slices

    @property
    def core_size(self) -> int:
        """The length of the vector without the coefficients of `varying_terms`."""
        return self.network_slices[-1].stop if self.networks else len(self.parameters)


def list_covariate_columns(equations: Equations) -> list[str]:
    """Return the columns that `equations` name: those of its undeclared symbols, and that of the occasions."""
    declared = _check_declarations(equations)
    expressions = list(_parse_expressions(equations).values())
    names = [symbol.name for each in expressions for symbol in list_symbols(each) if symbol.name not in declared]
    for name, parameter in equations.parameters.items():
        for text in parameter.covariates:
            names += [symbol.name for symbol in list_symbols(parse_expression(text, f"parameters.{name}.covariates"))]
    names += filter(None, [equations.random.occasion])
    return list(dict.fromkeys(equations.covariates.get(name, name) for name in names))


def _parse_expressions(equations: Equations) -> dict[str, Expression]:
    """Return the expressions of the definitions, states and outputs, by their key in the file."""
    texts: dict[str, str | float] = {f"definitions.{name}": text for name, text in equations.definitions.items()}
    for name, state in equations.states.items():
        fields = ("derivative", "initial", *DOSE_MODIFIERS)
        texts |= {f"states.{name}.{field}": text for field in fields if (text := getattr(state, field)) is not None}
    texts |= {f"outputs.{name}.prediction": output.prediction for name, output in equations.outputs.items()}
    return {key: parse_expression(text, key) for key, text in texts.items()}


def check_symbols(expression: Expression, key: str, declared: set[str], covariate_names: list[str]) -> None:
    """Raise an error that names `key` and the first symbol that is neither `declared` nor a covariate."""
    for symbol in list_symbols(expression):
        if symbol.name in declared and symbol.level is not None:
            raise JumpflowError(f"{key}: only a covariate can be compared with text, and {symbol.name!r} is not one.")
        if symbol.name not in declared and match_name(symbol.name, covariate_names) is None:
            close = difflib.get_close_matches(symbol.name, [*declared, *covariate_names], 1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Declare it, or give it as a column."
            raise JumpflowError(f"{key}: {symbol.name!r} is not a parameter, state, definition or covariate. {remedy}")


def _check_declarations(equations: Equations) -> set[str]:
    """Return the declared names, which must be distinct, valid and not reserved."""
    declared = {TIME, PI}
    for section in ("parameters", "definitions", "states"):
        for name in getattr(equations, section):
            if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name in (*FUNCTIONS, "nn"):
                raise JumpflowError(
                    f"{section}.{name}: {name!r} is not a valid name. Use letters, digits and _, and no reserved word."
                )
            if name in declared:
                raise JumpflowError(f"{section}.{name}: the name {name!r} is already in use.")
            declared.add(name)
    for name, parameter in equations.parameters.items():
        upper, scale = {"log": (math.inf, "positive"), "logit": (1, "between 0 and 1")}.get(
            parameter.transform, (None, "")
        )
        if upper and not all(0 < value < upper for value in (parameter.initial, *(parameter.prior or ())[:1])):
            raise JumpflowError(
                f"parameters.{name}: with transform = {parameter.transform!r} it must be {scale}. "
                "Or set transform = 'none'."
            )
        if parameter.occasion and not equations.random.occasion:
            raise JumpflowError(f"parameters.{name}.occasion: name the column of occasions in random.occasion.")
    grouped = [name for group in equations.random.correlated for name in group]
    for name in grouped:
        if grouped.count(name) > 1 or not (name in equations.parameters and equations.parameters[name].random):
            raise JumpflowError(
                f"random.correlated: {name!r} must be a parameter with random = true, in one group only."
            )
    for name, state in equations.states.items():
        if state.rate is not None and state.duration is not None:
            raise JumpflowError(f"states.{name}: give a rate or a duration, not both.")
    return declared


def _sort_definitions(definitions: dict[str, Expression]) -> tuple[tuple[str, Expression], ...]:
    graph = {name: [s.name for s in list_symbols(body) if s.name in definitions] for name, body in definitions.items()}
    try:
        return tuple((name, definitions[name]) for name in graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise JumpflowError(
            f"definitions.{error.args[1][0]}: it depends on itself, through {' -> '.join(error.args[1])}."
        ) from error
