"""Reference errors: the IMODE paper's published ones, and those of the last-value and linear baselines."""

import numpy as np
import polars as pl

from jumpflow.data.records import encode_names
from jumpflow.data.scaling import DataScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.evaluation.ridge import fit_predict_ridge
from jumpflow.simulators.dataset import Tables
from jumpflow.simulators.fixed_step import HISTORY_STEPS
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.reader_config import ReaderConfig

_MODELS = ("gru-dt", "gru-decay", "ode-rnn", "gru-ode-bayes", "crn", "imode-switch", "imode-decay", "imode-general")
_TABLES = {  # Tables 4 to 6 of Gwak et al. 2020: a scale factor, then the mean for each of `_MODELS`.
    ("moving-ball", "validation"): (1e-2, 6.033, 6.384, 2.478, 2.506, 2.209, 1.914, 1.794, 1.798),
    ("moving-ball", "test"): (1e-2, 5.994, 5.994, 2.502, 2.597, 2.220, 1.794, 1.816, 1.824),
    ("moving-ball", "counterfactual"): (1e-2, 1.761, 1.802, 1.280, 1.318, 0.682, 0.247, 0.222, 0.221),
    ("exp-decay", "validation"): (1e-4, 4.381, 5.135, 3.342, 3.852, 3.716, 0.019, 0.142, 0.039),
    ("exp-decay", "test"): (1e-4, 5.686, 6.589, 2.778, 3.643, 4.881, 0.027, 0.131, 0.041),
    ("exp-decay", "counterfactual"): (1e-4, 2.014, 2.289, 1.771, 1.246, 1.446, 0.092, 0.082, 0.094),
    ("eicu", "validation"): (1e-3, 6.010, 6.789, 4.234, 5.588, 5.551, 6.437, 4.262, 4.047),
    ("eicu", "test"): (1e-3, 6.061, 6.899, 4.414, 5.988, 5.771, 6.410, 4.245, 4.209),
}
PUBLISHED_MSE = {
    (experiment, split, model): scale * mean
    for (experiment, split), (scale, *means) in _TABLES.items()
    for model, mean in zip(_MODELS, means, strict=True)
}


def compute_last_value_mse(test: Tables) -> float:
    """Return the mean squared error of the last-value baseline."""
    records = load_records(InputTables(test["observations"]), ReaderConfig())
    scaler = DataScaler.from_statistics(DatasetStatistics.from_records(records))
    timeline, truth = build_timeline(records, scaler, "float64"), test["truth"]
    values = scaler.decode_values(timeline.get_last_values(timeline.starts + timeline.lengths - 1)[..., 0])
    forecast = values[records.find_series_indices(truth["id"]), encode_names(truth["variable"], scaler.variable_names)]
    return float(np.mean((forecast - truth["value"].to_numpy()) ** 2))


def compute_linear_mse(train: Tables, test: Tables) -> float:
    """Return the mean squared error of one ridge regression per step, on the history and the earlier interventions."""
    names = train["interventions"]["name"].unique().sort().to_list()
    train_positions, train_doses = _build_arrays(train, names)
    test_positions, test_doses = _build_arrays(test, names)
    errors = []
    for step in range(HISTORY_STEPS, test_positions.shape[1]):
        train_features, train_changes = _build_regression(train_positions, train_doses, step)
        test_features, test_changes = _build_regression(test_positions, test_doses, step)
        for target, expected in zip(train_changes.T, test_changes.T, strict=True):
            errors.append(((fit_predict_ridge(train_features, target, test_features)[0] - expected) ** 2).mean())
    return float(np.mean(errors))


def _build_arrays(tables: Tables, intervention_names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the doses, with a dose indicator, indexed by series and step."""
    readings = tables["observations"]
    if "truth" in tables:
        truth = tables["truth"].pivot("variable", index=["id", "time"])
        readings = pl.concat([readings, truth.select(readings.columns)])
    doses = tables["interventions"].pivot("name", index=["id", "time"], values="amount").with_columns(has_dose=1.0)
    rows = readings.join(doses, ["id", "time"], "left").fill_null(0).sort("id", "time")
    shape = (rows["id"].n_unique(), len(rows) // rows["id"].n_unique(), -1)
    positions = rows.select("x", "y").to_numpy().reshape(shape)
    return positions, rows.select(*intervention_names, "has_dose").to_numpy().reshape(shape)


def _build_regression(positions: np.ndarray, doses: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the features for `step`, and the change in position from the end of the history to `step`."""
    history = positions[:, :HISTORY_STEPS]
    features = history[:, -1], np.diff(history, axis=1), doses[:, :step]
    return np.hstack([part.reshape(len(positions), -1) for part in features]), positions[:, step] - history[:, -1]
