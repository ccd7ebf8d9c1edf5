"""Candidate covariate terms, and the choice of their prior deviations by the evidence."""

import keyword
import re
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.data.records import Records
from jumpflow.estimation.population_fit import PopulationFit

MAX_TERMS = 24
MIN_SUBJECTS_PER_LEVEL = 3
MIN_SUBJECTS_FOR_CURVATURE = 40
# Prior deviations of the change in a log parameter for one standard deviation of a term.
INITIAL_EFFECT_SD, EFFECT_SDS = 0.12, (0.0, 0.04, 0.08, 0.16, 0.32)
INCLUSION_COST_NATS = 1.0


class CandidateTerm(NamedTuple):
    text: str
    sd: float
    is_varying: bool


def assign_symbols(records: Records) -> dict[str, str]:
    """Return each covariate's symbol. It is the column's name, unless that could not stand in an expression."""
    names = records.covariates.drop("id", "time").columns
    is_plain = [
        name.isascii()
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and (name != name.lower() or not _LIBRARY_SYMBOL.fullmatch(name))
        for name in names
    ]
    return {
        name: name if plain else f"COVARIATE{index + 1}"
        for index, (name, plain) in enumerate(zip(names, is_plain, strict=True))
    }


_LIBRARY_SYMBOL = re.compile(
    r"(t|pi|v|cl|ka|km|f|q\d|vp\d|conc|central|depot|tlag|ktr|baseline|response|duration|c50|[ei]max|hill)[\d_]*"
)


def format_log_ratio(symbol: str, values: pl.Series) -> str:
    return f"log({symbol} / {np.median(values.drop_nulls()):.3g})"


def list_candidate_terms(records: Records, symbols: dict[str, str], weight_name: str | None) -> list[CandidateTerm]:
    """Return a linear term for each number or level, then terms that let the slope change at the median.

    A column that changes at most readings records the time rather than the subject, and is left out.
    """
    table, linear, curved = records.covariates.sort("id", "time"), [], []
    first = table.group_by("id", maintain_order=True).agg(pl.exclude("time").drop_nulls().first())
    for name, symbol in symbols.items():
        change_count = table.select((pl.col(name) != pl.col(name).shift().over("id")).sum()).item()
        column, is_varying = first[name].drop_nulls(), change_count > 0
        if change_count > len(records.readings) / 2 or column.n_unique() < 2:
            continue
        if not column.dtype.is_numeric():
            levels = column.value_counts(name=" ").sort(" ", name, descending=[True, False]).rows()[1:]
            sds = [
                (level, np.sqrt(count / len(column) * (1 - count / len(column))))
                for level, count in levels
                if count >= MIN_SUBJECTS_PER_LEVEL
            ]
            linear += [
                CandidateTerm(f"{symbol} == {level!r}", float(sd), is_varying) for level, sd in sds if len(level) < 200
            ]
            continue
        values, is_continuous = column.to_numpy(), column.n_unique() > 4
        if name == weight_name or (is_continuous and (table[name] > 0).all() and values.max() < 20 * values.min()):
            text, centered = format_log_ratio(symbol, column), np.log(values / np.median(values))
        else:
            text, centered = f"{symbol} - {np.median(values):.4g}", values - np.median(values)
        linear.append(CandidateTerm(text, float(centered.std()), is_varying))
        if is_continuous and len(values) >= MIN_SUBJECTS_FOR_CURVATURE and not is_varying:
            curved.append(CandidateTerm(f"abs({text})", float(np.abs(centered).std()), False))
    return [*linear, *curved][:MAX_TERMS]


def choose_effect_sds(fit: PopulationFit, term_sds: dict[str, float], excluded: set[str]) -> dict[str, float]:
    """Return the element of `EFFECT_SDS` for each term that maximises the evidence of the fit's quadratic model.

    A term's coefficients share that deviation over the parameters, so it is kept or dropped as a whole.

    Args:
        excluded: The names of entries whose priors are not chosen.
    """
    layout, is_free = fit.layout, fit.layout.is_free
    mean, precision = layout.prior
    information = (fit.optimum.derivatives.information - np.diag(precision))[np.ix_(is_free, is_free)]
    # The data's quadratic model, in the distance from the prior's mean.
    linear = (precision * (fit.theta - mean) - fit.optimum.derivatives.gradient)[is_free] + information @ (
        fit.theta - mean
    )[is_free]
    texts = np.array(
        [
            layout.model.terms[e.position].text if e.kind == "covariate" and e.name not in excluded else ""
            for e in layout.entries
        ]
    )[is_free]

    def compute_cost(choice: dict[str, float]) -> float:
        sd = np.maximum(precision[is_free], 0.01) ** -0.5
        for text, effect_sd in choice.items():
            sd[texts == text] = effect_sd / term_sds[text]
        matrix, vector = np.eye(len(sd)) + information * sd * sd[:, None], linear * sd
        return (
            np.linalg.slogdet(matrix)[1] - vector @ np.linalg.solve(matrix, vector)
        ) / 2 + INCLUSION_COST_NATS * np.count_nonzero([*choice.values()])

    choice = dict.fromkeys(term_sds, INITIAL_EFFECT_SD)
    for text in [*reversed(term_sds)] * 2:
        choice[text] = EFFECT_SDS[int(np.argmin([compute_cost(choice | {text: value}) for value in EFFECT_SDS]))]
    return choice
