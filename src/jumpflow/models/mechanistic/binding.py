"""Equations matched to the names of a data set."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.data.names import match_name, normalize_name
from jumpflow.errors import JumpflowError
from jumpflow.formatting import format_name_list
from jumpflow.models.mechanistic.equations import Coefficient, Equations, Output
from jumpflow.models.mechanistic.expressions import (
    Expression,
    Operation,
    Symbol,
    evaluate_expression,
    iterate_nodes,
    list_symbols,
    parse_expression,
)
from jumpflow.models.mechanistic.structure import Structure, check_symbols


class CovariateTerm(NamedTuple):
    """A term of the covariate model of the parameter with index `parameter`."""

    parameter: int
    text: str
    expression: Expression
    coefficient: Coefficient


@dataclass(frozen=True)
class BoundModel:
    """Equations, and the names and typical covariates of the training data. Construction checks that they agree.

    Attributes:
        numeric_covariates: Each one's median, which replaces a missing value.
        categorical_covariates: Each one's levels and their frequencies, which replace a missing indicator.
    """

    equations: Equations
    variable_names: list[str]
    intervention_names: list[str]
    numeric_covariates: dict[str, float]
    categorical_covariates: dict[str, dict[str, float]]

    def __post_init__(self) -> None:
        for symbol in list_symbols(*self.structure.covariates, *(term.expression for term in self.terms)):
            self._get_default(symbol)
        entering = [name for name, _ in self.routes] + [
            match_name(name, self.intervention_names) for name in self.equations.ignore
        ]
        if unused := [name for name in self.intervention_names if name not in entering]:
            raise JumpflowError(
                f"No state has input = {unused[0]!r}, which the tables give. Add it to a state, or to `ignore`."
            )
        if self.equations.random.occasion:
            self._find_column(self.equations.random.occasion, "random.occasion")

    @property
    def covariate_names(self) -> list[str]:
        return [*self.numeric_covariates, *self.categorical_covariates]

    @cached_property
    def output_keys(self) -> list[str]:
        """Each variable's key among the equations' outputs. A single output serves a single variable of any name."""
        keys = list(self.equations.outputs)
        if len(keys) == len(self.variable_names) == 1:
            return keys
        if unknown := [key for key in keys if match_name(key, self.variable_names) is None]:
            raise JumpflowError(
                f"outputs.{unknown[0]}: the tables have no such variable, only {format_name_list(self.variable_names)}."
            )
        if missing := [name for name in self.variable_names if match_name(name, keys) is None]:
            raise JumpflowError(
                f"outputs: there is none for the variable {missing[0]!r}. Add one, or remove those readings."
            )
        return [match_name(name, keys) or "" for name in self.variable_names]

    @property
    def outputs(self) -> list[Output]:
        return [self.equations.outputs[key] for key in self.output_keys]

    @cached_property
    def structure(self) -> Structure:
        """Its outputs are in the order of `variable_names`."""
        structure = Structure.from_equations(self.equations, self.covariate_names)
        keys = list(self.equations.outputs)
        return replace(structure, outputs=tuple(structure.outputs[keys.index(key)] for key in self.output_keys))

    @cached_property
    def routes(self) -> list[tuple[str, int]]:
        """Pairs of an intervention and the index of a state that it enters. Single ones match whatever their names."""
        inputs = [(name, index) for index, state in enumerate(self.equations.states.values()) for name in state.input]
        if len({name for name, _ in inputs}) == len(self.intervention_names) == 1 and not self.equations.ignore:
            return [(self.intervention_names[0], index) for _, index in inputs]
        for name, index in inputs:
            if match_name(name, self.intervention_names) is None:
                available = format_name_list(self.intervention_names) or "none"
                raise JumpflowError(
                    f"states.{self.structure.states[index]}.input: "
                    f"the tables have no intervention {name!r}, only {available}."
                )
        return [(match_name(name, self.intervention_names) or "", index) for name, index in inputs]

    @cached_property
    def terms(self) -> list[CovariateTerm]:
        terms = []
        for index, (name, parameter) in enumerate(self.equations.parameters.items()):
            for text, coefficient in parameter.covariates.items():
                expression = parse_expression(text, key := f"parameters.{name}.covariates")
                check_symbols(expression, key, set(), [*self.covariate_names, *self.equations.covariates])
                if any(isinstance(node, Operation) and node.name == "nn" for node in iterate_nodes(expression)):
                    raise JumpflowError(
                        f"{key}: a term cannot hold 'nn'. Use it in [definitions], like '{name} * exp(nn(WT))'."
                    )
                terms.append(CovariateTerm(index, text, expression, coefficient))
        return terms

    @property
    def occasion_parameters(self) -> list[int]:
        return [index for index, parameter in enumerate(self.equations.parameters.values()) if parameter.occasion]

    def evaluate_covariates(self, table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row of covariates, the values of `structure.covariates` and of `terms`."""

        @cache
        def get_column(symbol: Symbol) -> np.ndarray:
            name, default = self._find_column(symbol.name, "covariates"), self._get_default(symbol)
            cells = self._get_cells(table, name)
            if symbol.level is None:
                return cells.cast(pl.Float64, strict=False).fill_null(default).to_numpy()
            known = {normalize_name(level) for level in self.categorical_covariates[name]}
            levels = (None if cell is None else normalize_name(cell) for cell in cells.cast(pl.String))
            return np.array(
                [level == normalize_name(symbol.level) if level in known else default for level in levels], float
            )

        with np.errstate(all="ignore"):
            terms = [
                np.broadcast_to(evaluate_expression(term.expression, get_column, np), len(table)) for term in self.terms
            ]
        for term, values in zip(self.terms, terms, strict=True):
            if not np.isfinite(values).all():
                subject = table["id"][int(np.argmin(np.isfinite(values)))]
                raise JumpflowError(
                    f"The covariate term {term.text!r} is not finite for id {subject!r}. Correct its covariates."
                )
        symbols = [get_column(symbol) for symbol in self.structure.covariates]
        return np.reshape(symbols, (len(symbols), len(table))).T, np.reshape(terms, (len(terms), len(table))).T

    def get_occasions(self, table: pl.DataFrame) -> pl.Series:
        """Return the column of occasions, which is null if the model or `table` has none."""
        name = self.equations.random.occasion
        return self._get_cells(table, self._find_column(name, "random.occasion") if name else "")

    def _get_cells(self, table: pl.DataFrame, name: str) -> pl.Series:
        header = match_name(name, table.columns)
        return table[header] if header else pl.repeat(None, len(table), dtype=pl.String, eager=True)

    def _find_column(self, symbol: str, key: str) -> str:
        column = self.equations.covariates.get(symbol, symbol)
        if (name := match_name(column, self.covariate_names)) is None:
            raise JumpflowError(
                f"{key}: the tables have no covariate {column!r}, "
                f"only {format_name_list(self.covariate_names) or 'none'}."
            )
        return name

    def _get_default(self, symbol: Symbol) -> float:
        name = self._find_column(symbol.name, f"covariates.{symbol.name}")
        if name in self.numeric_covariates:
            if symbol.level is not None:
                raise JumpflowError(
                    f"The covariate {symbol.name!r} is numeric. Compare it with a number, not with {symbol.level!r}."
                )
            return self.numeric_covariates[name]
        frequencies = self.categorical_covariates[name]
        if (level := match_name(symbol.level or "", list(frequencies))) is None:
            example = f"{symbol.name} == {next(iter(frequencies))!r}"
            raise JumpflowError(
                f"The covariate {symbol.name!r} has the levels {format_name_list(frequencies)}. "
                f"Compare it with one, like {example}."
            )
        return frequencies[level]


def summarize_covariates(covariates: pl.DataFrame) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return `numeric_covariates` and `categorical_covariates`, from each subject's first values."""
    first = (
        covariates.sort("id", "time").group_by("id", maintain_order=True).agg(pl.exclude("time").drop_nulls().first())
    )
    numeric, categorical = {}, {}
    for column in first.drop("id"):
        if column.count() and column.dtype.is_numeric():
            numeric[column.name] = float(np.median(column.drop_nulls()))
        elif column.count():
            levels = covariates[column.name].drop_nulls().unique().sort()
            categorical[column.name] = {level: (column == level).sum() / column.count() for level in levels}
    return numeric, categorical
