# /// script
# requires-python = "==3.14.*"
# dependencies = ["neuralforecast>=3.3"]
# ///
"""Fit NeuralForecast's NHITS to the glucose tables with early stopping, in a separate environment.

NHITS needs a regular grid: 5 minutes, with unobserved steps masked. Its inputs are 6 hours of readings and doses, and
the doses of the 2 hours that it forecasts. Series are split into chunks of 4 days, because each training step first
copies every window of the series in its batch. All other settings are the library's defaults.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import NHITS

STEP, HORIZON_STEPS, HISTORY_STEPS, CHUNK_STEPS = pd.Timedelta("5min"), 24, 72, 4 * 288
DOSE_SCALES = {"basal": 1, "bolus": 5, "carbs": 50, "long_acting": 20}


def read_table(directory: Path, kind: str) -> pd.DataFrame:
    return pd.read_csv(directory / f"{kind}.csv.gz", parse_dates=["time"], dtype={"id": str})


def compute_steps(table: pd.DataFrame, readings: pd.DataFrame) -> pd.Series:
    """Return the times of `table` as grid steps after each series' last reading."""
    last_times = readings.groupby("id")["time"].max()
    return ((table["time"] - table["id"].map(last_times)) / STEP).round().astype(int)


def load_grid(directory: Path, future_steps: int) -> pd.DataFrame:
    """Return the tables on the grid, up to `future_steps` after each series' last reading."""
    readings, doses, parts = read_table(directory, "observations"), read_table(directory, "interventions"), []
    for table in (readings, doses):
        table["ds"] = compute_steps(table, readings)
    dose_groups = dict(list(doses.groupby(["id", "name"])))
    for subject, rows in readings.groupby("id"):
        steps = pd.RangeIndex(min(rows["ds"].min(), -HISTORY_STEPS), future_steps + 1, name="ds")
        glucose = rows.groupby("ds")["glucose"].mean().reindex(steps)
        part = pd.DataFrame({"y": glucose.ffill().bfill(), "available_mask": glucose.notna().astype(float)})
        for name, scale in DOSE_SCALES.items():
            by_step = dose_groups.get((subject, name), doses[:0]).groupby("ds")
            rates = by_step["rate"].last().reindex(steps, method="ffill")
            part[name] = rates.fillna(by_step["amount"].sum()).fillna(0) / scale
        parts.append(part.reset_index().assign(unique_id=subject))
    return pd.concat(parts, ignore_index=True)


def main(directory: Path) -> None:
    train = load_grid(directory / "train", 0)
    train["unique_id"] += "/" + (-train["ds"] // CHUNK_STEPS).astype(str)
    chunks = train.groupby("unique_id")["available_mask"]
    train = train[(chunks.transform("size") > CHUNK_STEPS / 4) & (chunks.transform("mean") > 0.1)]
    options = {"futr_exog_list": list(DOSE_SCALES), "loss": MSE(), "early_stop_patience_steps": 3}
    options |= {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    model = NeuralForecast([NHITS(HORIZON_STEPS, HISTORY_STEPS, **options)], freq=1)
    model.fit(train, val_size=CHUNK_STEPS // 10)
    end_time = time.time()

    test, truth = load_grid(directory / "test", HORIZON_STEPS), read_table(directory / "test", "truth")
    forecast = model.predict(test[test["ds"] <= 0], futr_df=test[test["ds"] > 0]).set_index(["unique_id", "ds"])
    steps = compute_steps(truth, read_table(directory / "test", "observations")).clip(1, HORIZON_STEPS)
    errors = forecast["NHITS"].loc[list(zip(truth["id"], steps, strict=True))].to_numpy() - truth["value"]
    print(json.dumps({"end_time": end_time, "rmse": float((errors**2).mean() ** 0.5)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
