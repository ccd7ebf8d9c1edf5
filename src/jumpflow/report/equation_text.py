"""A population model's equations, with its estimates, as lines to read."""

import tomllib
from typing import Any

_ERROR_FORMULAS = {
    "additive": "y = f + additive_sd * ε",
    "proportional": "y = f + proportional_sd * f * ε",
    "combined": "y = f + sqrt(additive_sd² + (proportional_sd * f)²) * ε",
    "lognormal": "log(y) = log(f) + proportional_sd * ε",
    "shifted-lognormal": "log(y + s) = log(f + s) + proportional_sd * ε, with s = additive_sd / proportional_sd",
}
_DOSE_MODIFIERS = ("lag", "bioavailability", "rate", "duration")


def format_equations(toml_text: str) -> str:
    """Return the equations in `toml_text`, which comes from `Forecaster.export`."""
    tables = tomllib.loads(toml_text)
    groups = [
        [f"{symbol} = the column {column!r}" for symbol, column in tables.get("covariates", {}).items()],
        [_format_parameter(name, entry) for name, entry in tables.get("parameters", {}).items()],
        [f"{name} = {expression}" for name, expression in tables.get("definitions", {}).items()],
        [line for name, entry in tables["states"].items() for line in _format_state(name, entry)],
        [line for name, entry in tables["outputs"].items() for line in _format_output(name, entry)],
    ]
    return "\n\n".join("\n".join(lines) for lines in groups if lines)


def _format_parameter(name: str, entry: dict[str, Any]) -> str:
    terms = [
        f"{coefficient.get('initial', 0):.3g} * {_parenthesize_term(term)}"
        for term, coefficient in entry.get("covariates", {}).items()
    ]
    terms += [f"η_{name}"] * entry.get("random", False) + [f"κ_{name}"] * entry.get("occasion", False)
    value, effects = f"{entry.get('initial', 1):.4g}", " + ".join(terms)
    formulas = {
        "log": f"{value} * exp({effects})",
        "logit": f"expit(logit({value}) + {effects})",
        "none": f"{value} + {effects}",
    }
    formula = formulas[entry.get("transform", "log")].replace(" + -", " - ") if terms else value
    return f"{name} = {formula}" + "  (fixed)" * entry.get("fixed", False)


def _parenthesize_term(term: str) -> str:
    is_call = term.endswith(")") and term.count("(") == 1 and term.partition("(")[0].isidentifier()
    return term if is_call or term.isidentifier() else f"({term})"


def _format_state(name: str, entry: dict[str, Any]) -> list[str]:
    details = [f"{name}(0) = {entry['initial']}"] if entry.get("initial") else []
    details += [f"receives {', '.join(entry['input'])}"] if entry.get("input") else []
    details += [f"{modifier} = {entry[modifier]}" for modifier in _DOSE_MODIFIERS if modifier in entry]
    return [f"d {name} / dt = {entry['derivative']}", *(f"    {detail}" for detail in details)]


def _format_output(name: str, entry: dict[str, Any]) -> list[str]:
    error = _ERROR_FORMULAS[entry.get("error", "additive")]
    if entry.get("autocorrelated"):
        error += "; ε is autocorrelated"
    return [f"{name}: f = {entry['prediction']}", f"    {error}"]
