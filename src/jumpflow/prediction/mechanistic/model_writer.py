"""The names, comments and expressions that the rxode2 and NONMEM writers share."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from jumpflow.formatting import replace_control_characters
from jumpflow.models.mechanistic.expressions import COMPARISONS, Expression, Symbol, list_symbols
from jumpflow.models.mechanistic.structure import PI
from jumpflow.prediction.mechanistic.posterior import Population

MAX_STEM_LENGTH = 17  # NONMEM allows 20 characters, which leaves 3 for a suffix.
_PRECEDENCE = {"+": 1, "-": 1, "neg": 1, "*": 2, "/": 2, "^": 3}

type SymbolFormatter = Callable[[Symbol], str]


class ModelWriter(ABC):
    """Writes one fitted model, once. Text from the tables reaches the code only as sanitised identifiers.

    Attributes:
        reserved_names: A regular expression for the identifiers that the language reserves.
        random_parameters: By row of `omega`, the parameter's index.
    """

    reserved_names: str
    power_operator: str

    def __init__(self, population: Population):
        self.layout, self.theta, self.model = population.layout, population.theta, population.layout.model
        self.structure, self.errors = self.model.structure, self.layout.get_errors(self.theta)
        self.parameter_names = [name for name, _ in self.structure.parameters]
        self.omega = self.layout.compute_omega(self.theta, 0)
        self.random_parameters = [self.layout.entries[index].position for index in self.layout.find_entries("sd")]
        self._identifiers: dict[object, str] = {}
        self.comments = self._list_comments()  # This names the data columns first, so they win any name collision.

    @abstractmethod
    def write_lines(self) -> list[str]: ...

    def get_identifier(self, key: object, proposal: str | None = None) -> str:
        """Return a valid name for `key` that differs from all others in more than letter case."""
        if key not in self._identifiers:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", proposal or str(key))
            stem = (stem if stem[:1].isalpha() else f"x{stem}")[:MAX_STEM_LENGTH]
            used = {name.lower() for name in self._identifiers.values()}
            candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count()))
            self._identifiers[key] = next(
                name for name in candidates if name.lower() not in used and not re.fullmatch(self.reserved_names, name)
            )
        return self._identifiers[key]

    @cached_property
    def state_order(self) -> list[int]:
        """A state that the intervention `cmt N` enters is the Nth, so the same event table applies."""
        count, order = len(self.structure.states), dict[int, int]()
        for name, state in self.model.routes:
            match = re.fullmatch(r"cmt (\d+)", name)
            if match and 0 < int(match[1]) <= count and state not in order.values():
                order.setdefault(int(match[1]) - 1, state)
        dosed = [state for _, state in self.model.routes]
        others = (state for state in dict.fromkeys([*dosed, *range(count)]) if state not in order.values())
        return [order[index] if index in order else next(others) for index in range(count)]

    def list_omega_blocks(self) -> list[tuple[list[int], list[list[float]]]]:
        """Return each group of correlated effects: its parameters, and the rows of its covariance's lower triangle."""
        names, groups = [self.parameter_names[index] for index in self.random_parameters], []
        for name in names:
            group = next((group for group in self.model.equations.random.correlated if name in group), [name])
            groups.append(tuple(sorted(map(names.index, group))))
        return [
            (
                [self.random_parameters[row] for row in rows],
                [self.omega[row, list(rows[:length])].tolist() for length, row in enumerate(rows, 1)],
            )
            for rows in dict.fromkeys(groups)
        ]

    def list_occasion_variances(self) -> list[tuple[int, float]]:
        """Return the index and variance of each parameter that varies between occasions."""
        indices = self.layout.find_entries("occasion_sd")
        return [(self.layout.entries[index].position, float(np.exp(2 * self.theta[index]))) for index in indices]

    def list_covariates(self) -> list[Symbol]:
        return list_symbols(*self.structure.covariates, *(term.expression for term in self.model.terms))

    def format_comments(self, marker: str) -> list[str]:
        return [f"{marker} {replace_control_characters(comment)}" for comment in self.comments]

    def format_symbol(self, symbol: Symbol) -> str:
        if symbol.name == PI:
            return repr(np.pi)
        if symbol.level is None:
            return self.get_identifier(symbol.name)
        return self.get_identifier(symbol, f"{symbol.name}_{symbol.level}")

    def format_expression(
        self, expression: Expression, format_symbol: SymbolFormatter | None = None, context: int = 0
    ) -> str:
        """Use parentheses if the expression binds less tightly than the precedence `context`."""
        if isinstance(expression, Symbol):
            return (format_symbol or self.format_symbol)(expression)
        if isinstance(expression, float):
            return repr(expression)
        name, precedence = expression.name, _PRECEDENCE.get(expression.name, 0)
        if name == "nn":
            return "0.0"
        contexts = {0: [0, 0, 0], 3: [4, 4]}.get(precedence, [precedence + (name == "neg"), precedence + 1])
        parts = [
            self.format_expression(part, format_symbol, level)
            for part, level in zip(expression.arguments, contexts, strict=False)
        ]
        if not precedence:
            return self.format_call(name, parts)
        if name == "^":  # In Fortran, a negative base needs an integer exponent.
            parts[1] = parts[1].removesuffix(".0")
        text = f"-{parts[0]}" if name == "neg" else f" {name.replace('^', self.power_operator)} ".join(parts)
        return f"({text})" if precedence < context else text

    def format_call(self, name: str, arguments: list[str]) -> str:
        return f"({f' {name} '.join(arguments)})" if name in COMPARISONS else f"{name}({', '.join(arguments)})"

    def format_parameter(self, index: int, theta_names: list[str], effects: Iterable[str]) -> str:
        """Return a parameter's value, from its typical value, covariate terms and random `effects`."""
        parts = [theta_names[index]]
        for number, term in enumerate(self.model.terms, len(self.parameter_names)):
            if term.parameter == index:
                parts.append(f"{theta_names[number]} * {self.format_expression(term.expression, context=3)}")
        value, transform = " + ".join([*parts, *effects]), self.structure.parameters[index][1]
        return {"log": f"exp({value})", "logit": f"1 / (1 + exp(-({value})))", "none": value}[transform]

    def _list_comments(self) -> list[str]:
        comments, equations, states = ["Exported by jumpflow."], self.model.equations, self.structure.states
        for name, state in self.model.routes:
            comments.append(
                f"Doses of {name!r} enter compartment {self.state_order.index(state) + 1}, {states[state]}."
            )
        comments += [f"Remove the doses of {name!r}, which have no effect." for name in equations.ignore]
        for state, kind, _ in self.structure.modifiers:
            if code := {"rate": -1, "duration": -2}.get(kind):
                comments.append(f"Doses into {states[state]} need RATE = {code} for the modelled {kind} to apply.")
        for symbol in self.list_covariates():
            column = equations.covariates.get(symbol.name, symbol.name)
            meaning = repr(column) if symbol.level is None else f"1 where {column!r} is {symbol.level!r}, else 0"
            comments.append(f"The data need a column {self.format_symbol(symbol)}: {meaning}.")
        if self.model.occasion_parameters:
            column = equations.random.occasion or ""
            comments.append(f"The data need a column {self.get_identifier(column)}: the occasion, from {column!r}.")
        if len(self.model.variable_names) > 1:
            comments += [f"DVID {number} is {name!r}." for number, name in enumerate(self.model.variable_names, 1)]
        if self.errors.correlated_fraction.any():
            comments.append("The autocorrelation of the residuals is omitted.")
        return comments
