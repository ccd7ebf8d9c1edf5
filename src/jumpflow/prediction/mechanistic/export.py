"""A fitted population model as an equation file, as rxode2 code, or as a NONMEM control stream."""

import numpy as np

from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.models.mechanistic.equations import Equations
from jumpflow.models.mechanistic.scope import constrain_value
from jumpflow.prediction.mechanistic.nonmem_writer import NonmemWriter
from jumpflow.prediction.mechanistic.posterior import Population
from jumpflow.prediction.mechanistic.rxode2_writer import Rxode2Writer

MAX_INITIAL_FRACTION = 0.99999  # Five digits would round a larger value to 1, whose logit is infinite.


def export_model(population: Population, language: str) -> str:
    """Return the model's text in `language`: `toml`, `rxode2` or `nonmem`."""
    if language == "toml":
        return _build_fitted_equations(population).format_toml()
    if language not in ("rxode2", "nonmem"):
        raise JumpflowError(f"{cite_parameter('language', language)} is not toml, rxode2 or nonmem.")
    if any(population.layout.network_sds):
        raise JumpflowError(
            f"A model with an nn term in use cannot be written for {language}. Fit it without the term."
        )
    writer = Rxode2Writer(population) if language == "rxode2" else NonmemWriter(population)
    return "\n".join(writer.write_lines()) + "\n"


def _build_fitted_equations(population: Population) -> Equations:
    """Return the equations with the estimates as their initial values."""
    model = population.layout.model
    tables, names = model.equations.to_dict(), list(model.equations.parameters)
    for entry, value in zip(population.layout.entries, population.theta, strict=True):
        if entry.is_fixed:
            continue
        if entry.kind == "typical":
            transform = model.structure.parameters[entry.position][1]
            typical = float(f"{constrain_value(value, transform, np):.5g}")
            maximum = MAX_INITIAL_FRACTION if transform == "logit" else np.inf
            tables["parameters"][entry.name]["initial"] = min(typical, maximum)
        elif entry.kind == "covariate":
            term = model.terms[entry.position]
            tables["parameters"][names[term.parameter]]["covariates"][term.text]["initial"] = float(f"{value:.4g}")
        elif entry.kind in ("sd", "occasion_sd"):
            key = "variance" if entry.kind == "sd" else "occasion_variance"
            tables["parameters"][names[entry.position]][key] = float(f"{np.exp(2 * value):.4g}")
    return Equations.from_dict(tables)
