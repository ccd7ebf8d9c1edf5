"""Helpers that test modules share: small tables, assertions, and a model with a closed-form solution."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

import jumpflow as jf
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, Prediction
from jumpflow.core.linear_compartments import relax_to_target
from jumpflow.core.parameters import Role, describe_leaves
from jumpflow.data.branches import index_queries
from jumpflow.data.scaling import DataScaler, DoseScaler, VariableScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.ensemble import simulation
from jumpflow.prediction.ensemble.sampling import SamplingConfig
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.training.objectives import LossAccumulator

NAN = float("nan")


def build_frame(header, *rows):
    return pl.DataFrame(list(rows), schema=header.split(), orient="row", strict=False, infer_schema_length=None)


def build_readings(id="A", times=(0, 1, 2), x=(1, 2, 3), y=NAN):
    columns = {"time": times, "x": x, "y": y}
    return pl.DataFrame(
        {"id": id} | {name: np.broadcast_to(values, len(times)).astype(float) for name, values in columns.items()}
    )


def build_doses(*rows, id="A"):
    """Return an interventions table from `rows` of (time, amount, rate, duration). Trailing fields are optional."""
    cells = np.array([[*row, NAN, NAN][:4] for row in rows], float).reshape(-1, 4)
    table = pl.DataFrame(cells, schema=["time", "amount", "rate", "duration"], orient="row")
    return table.with_columns(id=pl.lit(id), name=pl.lit("drug"))


def build_query(*times, id="A"):
    return pl.DataFrame({"time": np.array(times, float)}).with_columns(id=pl.lit(id))


def build_training_tables(seed=0, subjects=24):
    """Return tables in which x and y respond to a drug. Subject s0 has no y, and s1 has a single row."""
    rng, readings, doses = np.random.default_rng(seed), [], []
    for index in range(subjects):
        times = np.cumsum(rng.choice([0.5, 1, 1, 1, 3], 1 if index == 1 else 10))
        dose_time, amount = rng.uniform(0, 8), rng.uniform(1, 5)
        effect = amount * np.exp(-(times - dose_time) / 3) * (times > dose_time)
        x, y = 2 + rng.normal() + effect + rng.normal(0, 0.2, len(times)), 4 - effect + rng.normal(0, 0.5, len(times))
        readings.append(build_readings(f"s{index}", times, x, NAN if index == 0 else y))
        doses.append(build_doses((dose_time, amount), (rng.uniform(0, 8), NAN, rng.uniform(0.2, 1), 2), id=f"s{index}"))
    ids = [f"s{index}" for index in range(subjects)]
    static = pl.DataFrame({"id": ids, "weight": rng.normal(70, 10, subjects), "sex": rng.choice(["f", "m"], subjects)})
    return pl.concat(readings), pl.concat(doses), static


SMALL_EQUATIONS = jf.Equations.from_dict(
    {
        "parameters": {
            "k": {"initial": 0.3, "random": True, "covariates": {"log(weight / 70)": 0}},
            "delay": {"initial": 0.05, "fixed": True},
            "base_x": {"initial": 2, "transform": "none", "random": True},
            "base_y": {"initial": 4, "transform": "none", "random": True},
        },
        "states": {"effect": {"derivative": "-k * effect", "input": "drug", "lag": "delay"}},
        "outputs": {"x": {"prediction": "base_x + effect", "autocorrelated": True}, "y": "base_y - effect"},
    }
)


def disable_forecast_batching():
    """Return a context in which calibration reuses the programs of single-series forecasts, and compiles no others."""
    return mock.patch.multiple(simulation, HISTORY_BATCH_SIZES=(1,), BRANCH_BATCH_SIZES=(1,))


def fit_small_forecaster(tables=None, **settings):
    """Return a forecaster with `settings`, fitted for 10 steps on `tables` or else on `build_training_tables()`.

    Tables with the same columns and a similar number of rows reuse the compiled programs.
    """
    settings = {"model": "imode", "horizon": 4, "objective": "filter", "steps": 10, "verbose": False} | settings
    # Other tests need the batched programs of `imode` and `state-space` in any case.
    with nullcontext() if settings["model"] in ("imode", "state-space") else disable_forecast_batching():
        return jf.Forecaster(**settings).fit(*tables or build_training_tables())


def replace_predictor(model, **changes):
    """Return a copy of a fitted forecaster with fields of its predictor replaced."""
    modified = copy.copy(model)
    modified.predictor_ = replace(model.predictor_, **changes)
    return modified


def perturb_weights(model, seed, sd):
    """Return a copy of a fitted forecaster with noise on its trainable parameters."""
    rng, (leaves, structure) = np.random.default_rng(seed), jax.tree.flatten(model.ensemble_)
    perturbed = [
        leaf if info.role is Role.CONSTANT else leaf + rng.normal(0, sd, leaf.shape).astype(leaf.dtype)
        for leaf, info in zip(leaves, describe_leaves(model.ensemble_), strict=True)
    ]
    return replace_predictor(model, ensemble=structure.unflatten(perturbed))


@cache
def fit_perturbed_model(name):
    """Return a briefly fitted model, perturbed so that no weight is zero and every component affects the output."""
    if name == "state-space":
        return fit_small_forecaster(model=name, hidden=2, members=2)
    if name == "average":
        averaged, parts = copy.copy(fit_perturbed_model("imode")), ("state-space", "imode")
        averaged.predictor_ = AveragedPredictor(*(fit_perturbed_model(part).predictor_ for part in parts), 0.5, 0.95)
        return averaged
    if name == "equations":
        return fit_small_forecaster(model=SMALL_EQUATIONS)
    return perturb_weights(fit_small_forecaster(model=name), 0, 0.05)


def get_forecast_values(forecast):
    return forecast.select("point", "lower", "upper").to_numpy()


def assert_same_forecast(first, second, tolerance=1e-5):
    """`tolerance` is absolute. The standard deviations of x and y are 1 to 2, so it also bounds the relative error."""
    assert len(first) and np.isfinite(get_forecast_values(first)).all()
    np.testing.assert_allclose(
        get_forecast_values(first), get_forecast_values(second), atol=tolerance, rtol=2e-6, equal_nan=False
    )


def assert_different_forecast(first, second):
    assert np.abs(get_forecast_values(first) - get_forecast_values(second)).max() > 1e-4


def read_records(observations=None, interventions=None, static=None, events=None, **layout):
    return load_records(InputTables(observations, interventions, static, events), ReaderConfig(Layout(**layout)))


class OneCompartmentModel(AbstractModel):
    """dz/dt = -k z + rate, and a dose adds its amount."""

    k: jnp.ndarray

    def initialize_latent(self, covariates):
        return jnp.zeros(1)

    def apply_flow(self, latent, elapsed, drive):
        return relax_to_target(latent, drive.rate / self.k, self.k, elapsed)

    def apply_jump(self, latent, event, predicted):
        return latent + event.impulse

    def predict_reading(self, latent, drive):
        return Prediction(latent, jnp.ones(1))


INITIAL_ENSEMBLE = OneCompartmentModel(np.zeros((1, 1), np.float32))


def compute_squared_distance(model, target):
    """Return a training loss whose minimum is at `model.k == target`."""
    return LossAccumulator(cost=(jnp.sum((model.k - target) ** 2), target.size))


def build_batch(target):
    """Return a batch for `compute_squared_distance`."""
    return np.full((1, 1), target, np.float32)


UNSCALED = DataScaler(
    [VariableScaler("x", 0, 1, None, 1, False, 0, 1)],
    [DoseScaler("drug", 1, 1, 1, 1, 1, 1)],
    [],
    median_interval=1.0,
)


def build_unscaled_timeline(given, readings=None):
    return build_timeline(read_records(readings, given), UNSCALED)


def build_scaled_timeline(*tables):
    records = read_records(*tables)
    return build_timeline(records, DataScaler.from_statistics(DatasetStatistics.from_records(records)))


def build_events(timeline):
    """Return every row of `timeline` as one `Event`, stacked along time."""
    rows = np.arange(len(timeline.time))
    return Event(**timeline.gather_events(rows, rows >= 0))


def simulate_doses(doses, *times, readings=None, k=1.0):
    return simulate_timeline(build_unscaled_timeline(doses, readings), *times, k=k)


def simulate_timeline(events, *times, k=1.0):
    """Return the state of `OneCompartmentModel(k)` at `times`, computed by the same code as a forecast."""
    events, times = events.insert_solver_steps(2.0), np.array(times, float)
    queries = index_queries(events, np.zeros(len(times), int), times)
    predicted = np.full(len(times), np.nan)
    ensemble, sampling = OneCompartmentModel(np.full(1, k, np.float32)), SamplingConfig("nothing", 1, 0, [[1.0]])
    for draws in simulation.simulate_queries(ensemble, events, queries, sampling):
        predicted[draws.queries] = draws.mean.ravel()
    return predicted
