"""The parameter tables of a population model."""

__lazy_modules__ = ["scipy"]

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import polars as pl
from scipy import special

from jumpflow.data.records import Records
from jumpflow.estimation.residuals import CORRELATED_FRACTION, list_residual_parameters
from jumpflow.models.mechanistic.scope import Scope, compute_parameters, constrain_value
from jumpflow.models.mechanistic.structure import TIME, Structure
from jumpflow.prediction.mechanistic.posterior import Population, Posterior
from jumpflow.prediction.parameter_table import PARAMETER_TABLE, build_parameter_row, compute_delta_sd
from jumpflow.prediction.quantiles import compute_weighted_quantiles


def tabulate_population(population: Population, statistics: dict[str, float], level: float) -> pl.DataFrame:
    """Return the population's parameters, quantities derived from them, and `statistics`. Intervals use Student's t."""
    z_score = special.stdtrit(max(statistics["subjects"] - 1, 0) or np.inf, (1 + level) / 2)
    layout, theta, covariance = population.layout, population.theta, population.covariance
    sds, rows, components = np.sqrt(covariance.diagonal().clip(0)), [], list_residual_parameters(layout.model.outputs)
    correlation_sds = iter(compute_delta_sd(partial(compute_correlations, population), theta, covariance))
    correlations = iter(compute_correlations(population, theta))
    for entry, value, sd in zip(layout.entries, theta, sds, strict=True):
        match entry.kind:
            case "typical":
                transform = layout.model.structure.parameters[entry.position][1]
                constrain = partial(constrain_value, transform=transform, xp=np)
                rows.append(build_parameter_row(entry.name, "typical", value, sd, z_score, constrain))
            case "covariate":
                rows.append(build_parameter_row(entry.name, "covariate", value, sd, z_score))
            case "sd" | "occasion_sd":
                rows.append(build_parameter_row(entry.name, "variance", 2 * value, 2 * sd, z_score, np.exp))
            case "correlation":
                value, sd = next(correlations), next(correlation_sds)
                rows.append(build_parameter_row(entry.name, "variance", value, sd, z_score, np.tanh))
            case "residual":
                transform = "logit" if components[entry.position][1] == CORRELATED_FRACTION else "log"
                constrain = partial(constrain_value, transform=transform, xp=np)
                rows.append(build_parameter_row(entry.name, "residual", value, sd, z_score, constrain))
    with np.errstate(all="ignore"):
        half_lives = _compute_log_half_lives(population, theta)
        half_life_sds = compute_delta_sd(partial(_compute_log_half_lives, population), theta, covariance)
    for name, value, sd in zip(layout.model.variable_names, half_lives, half_life_sds, strict=True):
        if np.isfinite(value):
            rows.append(build_parameter_row(f"half_life({name})", "derived", value, sd, z_score, np.exp))
    rows += [
        build_parameter_row(name, "derived" if "(" in name else "fit", value, None, z_score)
        for name, value in statistics.items()
    ]
    return pl.DataFrame(rows, PARAMETER_TABLE, orient="row")


def tabulate_subjects(
    structure: Structure, records: Records, posteriors: Iterable[Posterior], level: float
) -> pl.DataFrame:
    """Return each subject's parameters at its first covariates: the posterior's median, deviation and interval."""
    parts = [np.empty((0, len(structure.parameters), 4))]
    for posterior in posteriors:
        values = np.stack([*compute_parameters(structure, np.moveaxis(posterior.vectors, -1, 0), None, np).values()], 1)
        weights = posterior.weights[:, None]
        sd = np.sqrt(np.vecdot(weights, (values - np.vecdot(weights, values)[..., None]) ** 2))
        quantiles = compute_weighted_quantiles(values, weights, np.array([1, 1 - level, 1 + level]) / 2)
        parts.append(np.insert(quantiles, 1, sd, 2))
    subject, parameter = np.indices((len(records.ids), len(structure.parameters))).reshape(2, -1)
    keys = {
        "id": records.ids.cast(records.id_type)[subject],
        "name": pl.Series([name for name, _ in structure.parameters])[parameter],
    }
    return pl.DataFrame(
        keys | dict(zip(PARAMETER_TABLE.names()[2:], np.concatenate(parts).reshape(-1, 4).T, strict=True))
    )


def compute_correlations(population: Population, theta: np.ndarray) -> np.ndarray:
    """Return Fisher's transform of each estimated correlation."""
    layout = population.layout
    omega = layout.compute_omega(theta, 0)
    position = [layout.entries[index].position for index in layout.find_entries("sd")]
    matrix = omega / np.sqrt(np.outer(omega.diagonal(), omega.diagonal()))
    entries = (layout.entries[index] for index in layout.find_entries("correlation"))
    correlations = [matrix[position.index(entry.position), position.index(entry.partner)] for entry in entries]
    return np.arctanh(np.clip(correlations, -1 + 1e-12, 1 - 1e-12))


def _compute_log_half_lives(population: Population, theta: np.ndarray) -> np.ndarray:
    """Return each output's terminal half-life: the slowest mode of the states behind it, at their initial values."""
    model, layout = population.layout.model, population.layout
    structure, vector = model.structure, theta[layout.find_entries("typical", "weight")]
    features, size = model.evaluate_covariates(pl.DataFrame({"id": [""]}))[0][0], len(structure.states)
    values = compute_parameters(structure, vector, features, np) | {TIME: 0.0}
    initial = np.array(
        Scope(structure, values, vector, features, population.network_scales, np).evaluate_all(structure.initial_values)
    )
    probes = (
        initial[:, None] + 1e-7 * np.eye(size, size + 1) * (steps := np.where(initial, np.abs(initial), 1))[:, None]
    )
    scope = Scope(
        structure,
        values | dict(zip(structure.states, probes, strict=True)),
        vector,
        features,
        population.network_scales,
        np,
    )
    slopes = np.array([np.broadcast_to(slope, size + 1) for slope in scope.evaluate_all(structure.derivatives)])
    jacobian, half_lives = np.nan_to_num((slopes[:, :size] - slopes[:, size:]) / (1e-7 * steps)), []
    for output in structure.outputs:
        is_used = np.isin(structure.states, list(structure.find_dependencies(output)))
        for _ in range(size):
            is_used |= (jacobian[is_used] != 0).any(0)
        half_lives.append(
            math.log(2) / (-np.linalg.eigvals(jacobian[np.ix_(is_used, is_used)]).real).min(initial=np.inf)
        )
    return np.log(half_lives)
