"""Simulated drug studies, and models with known parameters."""

import tomllib
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.integrate import solve_ivp
from support import read_records

import jumpflow as jf
from jumpflow.estimation.population_fit import bind_equations, build_problem
from jumpflow.estimation.simulator import Simulator

ORAL = """
[parameters]
ka = { initial = 1.0, random = true }
cl = { initial = 2.0, random = true }
v = { initial = 20.0, random = true }
[states]
depot = { derivative = "-ka * depot", input = "drug" }
central = "ka * depot - cl / v * central"
[outputs]
conc = { prediction = "central / v", error = "lognormal" }
"""
SAMPLING_TIMES = np.array([0.3, 1, 2, 4, 8, 12, 24.0])


def parse_equations(text):
    return jf.Equations.from_dict(tomllib.loads(text))


def simulate_equations(text, times, interventions=None, events=None):
    """Return the first output of subject 1 at `times`, under the initial values of the parameters."""
    equations, records = parse_equations(text), read_records(interventions=interventions, events=events)
    readings = read_records(pl.DataFrame({"id": "1", "time": 1e9, next(iter(equations.outputs)): 1.0})).readings
    names = sorted({*records.doses["name"], *records.steady_states["name"]})
    layout = bind_equations(equations, records := replace(records, readings=readings), names, 1.0)
    problem, theta = build_problem(layout, records), np.array([entry.initial for entry in layout.entries])
    points = problem.study.design.build_query_points(np.zeros(len(times), int), np.array(times, float))
    vectors = problem.mean_map @ theta[: problem.mean_map.shape[2]]
    return Simulator(problem.study.design, points, problem.study.network_scales).simulate_draws(vectors[:, None])[
        :, 0, 0
    ]


def compute_oral_curve(time, dose, ka, cl, v):
    time, k = np.maximum(time, 0), cl / v
    return dose / v * ka / (ka - k) * (np.exp(-k * time) - np.exp(-ka * time))


def simulate_oral_study(seed=0, subject_count=30, error_sd=0.1):
    """Return tables for ka = 1.5, cl = 3 (weight / 70)^0.75 and v = 30 (weight / 70), with variances of 0.09."""
    rng, ids = np.random.default_rng(seed), np.arange(subject_count)
    weight, dose = 70 * rng.lognormal(0, 0.25, (subject_count, 1)), rng.choice([100.0, 200.0], (subject_count, 1))
    ka, cl, v = rng.lognormal(np.log([1.5, 3, 30]), 0.3, (subject_count, 3)).T[..., None]
    curves = compute_oral_curve(SAMPLING_TIMES, dose, ka, cl * (weight / 70) ** 0.75, v * weight / 70)
    columns = {"id": ids.repeat(len(SAMPLING_TIMES)), "time": np.tile(SAMPLING_TIMES, subject_count)}
    return (
        pl.DataFrame(columns | {"conc": (curves * rng.lognormal(0, error_sd, curves.shape)).ravel()}),
        pl.DataFrame({"id": ids, "time": 0.0, "name": "drug", "amount": dose[:, 0]}),
        pl.DataFrame({"id": ids, "weight": weight[:, 0]}),
    )


def simulate_bolus_study(eliminate, respond=None, seed=0, subject_count=24):
    """Return tables for a volume of 10, and `eliminate(conc)` as the amount eliminated per unit time.

    Args:
        respond: Maps the concentration and a state that starts at 1 to that state's derivative and a response.
    """
    rng, readings, doses, times = np.random.default_rng(seed), [], [], np.array([0.5, 1, 2, 4, 6, 9, 12, 18, 24.0])
    for index in range(subject_count):
        dose, (volume, speed, baseline) = (30.0, 100.0, 300.0)[index % 3], rng.lognormal(np.log([10, 1, 50]), 0.15)

        def compute_derivative(time, state, volume=volume, speed=speed):
            return [-speed * eliminate(state[0]) / volume, respond(*state)[0] if respond else 0]

        conc, state = solve_ivp(compute_derivative, (0, 24), [dose / volume, 1], t_eval=times, rtol=1e-8, atol=1e-12).y
        table = pl.DataFrame({"id": index, "time": times, "conc": conc * rng.lognormal(0, 0.07, len(times))})
        if respond:
            effect = baseline * np.append(1, respond(conc, state)[1]) * rng.lognormal(0, 0.04, len(times) + 1)
            table = pl.concat(
                [table.clear(1).with_columns(id=pl.lit(index, table["id"].dtype), time=0.0), table]
            ).with_columns(effect=effect)
        readings.append(table)
        doses.append((index, 0.0, "drug", dose))
    return pl.concat(readings), pl.DataFrame(doses, ["id", "time", "name", "amount"], orient="row")


def get_estimates(model):
    return dict(model.parameters().select("name", "estimate").rows())
