"""The IMODE paper's intensive care windows, extracted from the eICU Collaborative Research Database."""

from pathlib import Path

import numpy as np
import polars as pl

from jumpflow.errors import TableError, cite_parameter
from jumpflow.formatting import format_name_list
from jumpflow.simulators.dataset import SimulatedDataset, Tables, convert_to_long

DRUGS = ("norepinephrine", "vasopressin", "propofol", "amiodarone", "phenylephrine")
PRESSURES = ("systolic", "diastolic", "mean")
WINDOW_MINUTES, HISTORY_MINUTES = 150, 30  # The paper's 30 and 6 steps of 5 minutes.
MAX_INFUSION_MINUTES = 120  # Rates have no end times. Each applies until the next entry, or for at most this long.
MAX_WINDOW_COUNT = 5000


def load_windows(directory: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the readings, with their `patient`, and the infusions of disjoint windows in which a drug is infused."""
    readings, rates = _read_tables(directory)
    time, end, window_start = pl.col("time"), pl.col("end"), pl.col("window") * WINDOW_MINUTES
    window_index, window_id = (time // WINDOW_MINUTES).cast(int), pl.format("{}-{}", "stay", "window").alias("id")
    infusion_end = pl.min_horizontal(time.shift(-1).over("stay", "name"), time + MAX_INFUSION_MINUTES)
    rates = rates.sort("stay", "name", "time").with_columns(end=infusion_end).filter(pl.col("rate") > 0)
    rates = rates.with_columns(window=pl.int_ranges(window_index, (end / WINDOW_MINUTES).ceil().cast(int)))
    dose_start, dose_end = (time - window_start).clip(0), (end - window_start).clip(0, WINDOW_MINUTES)
    doses = rates.explode("window").select(window_id, dose_start, "name", "rate", duration=dose_end - dose_start)
    readings = readings.with_columns(window=window_index).select(window_id, time - window_start, *PRESSURES, "patient")
    has_history_and_truth = ((time < HISTORY_MINUTES).any() & (time >= HISTORY_MINUTES).any()).over("id")
    readings = readings.join(doses, "id", "semi").filter(has_history_and_truth).sort("id", "time")
    ids = readings.select("id").unique(maintain_order=True).sample(fraction=1, shuffle=True, seed=0)
    ids = ids.head(MAX_WINDOW_COUNT)
    return readings.join(ids, "id", "semi", maintain_order="left"), doses.join(ids, "id", "semi")


def load_folds(directory: Path, fold_count: int = 5) -> list[SimulatedDataset]:
    """Split the windows by patient. Each pressure is min-max scaled on the fold's training patients."""
    readings, doses = load_windows(directory)
    patients = readings["patient"].unique().sort()
    if len(patients) < fold_count:
        cause = f"only {len(patients)} patients have these drugs and pressures"
        raise TableError(f"{directory}: {cause}, and {fold_count} folds need more.")
    folds, is_history = [], pl.col("time") < HISTORY_MINUTES
    for test_indices in np.array_split(np.random.default_rng(0).permutation(len(patients)), fold_count):
        is_test = pl.col("patient").is_in(patients[test_indices].to_list())
        pressures = readings.filter(~is_test).select(PRESSURES)
        bounds = zip(PRESSURES, pressures.min().row(0), pressures.max().row(0), strict=True)
        scaled = readings.with_columns((pl.col(name) - low) / (high - low) for name, low, high in bounds)
        train, test = (scaled.filter(mask).drop("patient") for mask in (~is_test, is_test))
        train_doses = doses.join(train, "id", "semi")
        test_tables: Tables = {
            "observations": test.filter(is_history),
            "interventions": doses.join(test, "id", "semi").join(train_doses, "name", "semi"),
            "truth": convert_to_long(test.filter(~is_history)),
        }
        folds.append(SimulatedDataset({"observations": train, "interventions": train_doses}, test_tables))
    return folds


def _read_tables(directory: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the pressures and the infusion rates of the stays that have one of `DRUGS`."""
    stay = pl.col("patientunitstayid").alias("stay")
    drug = pl.col("drugname").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    vitals, table_name = _scan_table(directory, "vitalperiodic", "vitalaperiodic")
    prefix = "systemic" if table_name == "vitalperiodic" else "noninvasive"
    try:
        infusions = _scan_table(directory, "infusiondrug")[0]
        infusions = infusions.select(
            stay, time=_parse_float("infusionoffset"), name=drug, rate=_parse_float("drugrate")
        )
        infusions = infusions.filter(pl.col("name").str.contains_any(list(DRUGS))).drop_nulls()
        rates = infusions.group_by("stay", "name", "time").mean().collect()
        patients = _scan_table(directory, "patient")[0].select(stay, patient="uniquepid").collect()
        pressures = {name: _parse_float(prefix + name) for name in PRESSURES}
        vitals = vitals.select(stay, time=_parse_float("observationoffset"), **pressures)
        readings = vitals.join(rates.lazy(), "stay", "semi").drop_nulls().collect(engine="streaming")
    except pl.exceptions.PolarsError as error:
        raise TableError(f"{directory}: these are not eICU's tables ({str(error).partition('\n')[0]}).") from error
    return readings.join(patients, "stay"), rates


def _scan_table(directory: Path, *names: str) -> tuple[pl.LazyFrame, str]:
    """Return the first of the tables `names` that exists in `directory`, and its name."""
    files = {path.name.lower().partition(".")[0]: path for path in sorted(directory.glob("*.csv*"))}
    for name in names:
        if name in files:
            return pl.scan_csv(files[name], infer_schema=False, glob=False).rename(str.lower), name
    expected = format_name_list(f"{name}.csv" for name in names)
    raise TableError(f"{directory} has no table {expected}. Set {cite_parameter('eicu')} to the eICU directory.")


def _parse_float(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.Float64, strict=False)
