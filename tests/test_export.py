"""Exported code, evaluated in Python and compared with the equations' closed form."""

import math
import re
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from drug_studies import parse_equations
from support import read_records

import jumpflow as jf
from jumpflow.estimation.population_fit import bind_equations
from jumpflow.prediction.mechanistic.export import export_model
from jumpflow.prediction.mechanistic.posterior import Population

# `f` and `rate` are reserved in the target languages. `V` and `v` differ only in case.
EQUATIONS = """
[parameters]
f = { initial = 0.6, transform = "logit" }
rate = { initial = 3.0, random = true, covariates = { "log(WT / 70)" = 0.75, "SEX == 'f'" = -0.2 } }
V = { initial = 30.0, random = true }
v = 2.0
[random]
correlated = [["V", "rate"]]
[definitions]
conc = "central / V"
[states]
central = "v * depot - rate * ifelse(conc > 1, min(conc, 5), tanh(conc)) - -(conc - 9)^2 / (v / V)"
depot = { derivative = "-v * depot", input = "cmt 1", bioavailability = "f" }
[outputs]
DV = { prediction = "conc", error = "combined" }
"""
FUNCTIONS = {"exp": math.exp, "log": math.log, "tanh": math.tanh, "sqrt": math.sqrt}


def build_population(text, variables=("DV",)):
    """Return the population whose estimates are the initial values."""
    readings = pl.DataFrame({"id": [1, 2], "time": 1.0} | dict.fromkeys(variables, 1.0))
    static = pl.DataFrame({"id": [1, 2], "WT": [60, 80], "SEX": ["f", "female"]})
    layout = bind_equations(parse_equations(text), read_records(readings, None, static), ["cmt 1"], 1.0)
    theta = np.array([entry.initial for entry in layout.entries])
    return Population(layout, theta, np.eye(len(theta)), np.ones((0, 0, 2)))


def compute_central_derivative(conc):
    clearance = 3 * (90 / 70) ** 0.75 * math.exp(-0.2)
    return 2 * 10 - clearance * (min(conc, 5) if conc > 1 else math.tanh(conc)) + (conc - 9) ** 2 * 15


@pytest.mark.parametrize("conc", [0.5, 3.0, 8.0])
def test_nonmem_statements_match_equations(conc):
    stream = export_model(build_population(EQUATIONS), "nonmem")
    thetas = [float(value) for value in re.findall(r"\$THETA (?:\(0, )?([^ )]+)", stream)]
    code = stream[stream.index("$PK") : stream.index("$THETA")].replace("&\n", "").replace("/=", "!=").lower()
    code = re.sub(
        r"(?m)^if (\(.*\)) (?=\w+ = )",
        r"if \1: ",
        re.sub(r"\$\w+|dadt\((\d)\)", lambda m: f"slope{m[1]}" * bool(m[1]), code),
    )
    values = FUNCTIONS | {
        "wt": 90,
        "sex_f": 1,
        "theta": lambda n: thetas[n - 1],
        "eta": lambda n: 0,
        "eps": lambda n: 0,
    }
    exec(code, values := values | {"a": {1: 10, 2: 30 * conc}.get})
    # The estimates are written with 10 digits.
    expected = -20, compute_central_derivative(conc), 0.6, conc
    assert (values["slope1"], values["slope2"], values["f1"], values["y"]) == pytest.approx(expected, rel=1e-8)
    assert stream.count("$OMEGA") == 1 and "$OMEGA BLOCK(2)" in stream


@pytest.mark.parametrize("conc", [0.5, 3.0, 8.0])
def test_rxode2_statements_match_equations(conc):
    text = export_model(build_population(EQUATIONS), "rxode2")
    code = "\n".join(line.strip() for line in text.splitlines() if line.startswith("    ") and "~" not in line)
    code = re.sub(r"(d/dt|\bf)\((\w+)\) <-", r"results['\1 \2'] <-", code).replace("<-", "=").replace("^", "**")
    values = FUNCTIONS | {"WT": 90, "SEX_f": 1, "eta_rate": 0, "eta_V": 0, "depot": 10, "central": 30 * conc}
    exec(code, values | {"results": (results := {}), "ifelse": np.where})
    expected = {"d/dt depot": -20, "d/dt central": compute_central_derivative(conc), "f depot": 0.6}
    assert results == pytest.approx(expected, rel=1e-8)
    assert next(iter(results)) == "d/dt depot"  # Compartment 1 receives `cmt 1`.
    assert "eta_rate + eta_V ~ c(0.1, 0, 0.1)" in text


def test_nonmem_stream_without_random_effects_is_population_model():
    text = '[parameters]\nk = 1\n[states]\nx = { derivative = "-k * x", input = "cmt 1" }\n[outputs]\nDV = "x"'
    stream = export_model(build_population(text), "nonmem")
    assert "ETA(1))" in stream.replace("THETA", "") and "$OMEGA 0 FIX" in stream and "$THETA 0 ;" not in stream


def test_fraction_near_one_is_exported_as_valid_initial_value():
    text = export_model(build_population(EQUATIONS.replace("0.6", "0.9999999")), "toml")
    assert 0.9999 < tomllib.loads(text)["parameters"]["f"]["initial"] < 1


def test_unknown_language_is_rejected():
    with pytest.raises(jf.JumpflowError, match="toml, rxode2 or nonmem"):
        export_model(build_population(EQUATIONS), "stan")


def test_manual_equation_file_survives_export():
    page = (Path(__file__).parents[1] / "docs/drug-models.md").read_text("utf-8")
    text = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0]
    assert parse_equations(export_model(build_population(text, ("cp", "activity")), "toml")) == parse_equations(text)
