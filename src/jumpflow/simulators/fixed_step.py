"""The protocol of the IMODE paper's two simulations: 50 regular steps, of which a model observes the first 10."""

from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.simulators.dataset import (
    SimulatedDataset,
    Tables,
    build_table,
    concatenate_tables,
    convert_to_long,
    create_ids,
)

STEP_COUNT, HISTORY_STEPS, BRANCH_STEPS, STEP_SIZE = 50, 10, 10, 0.01
TEST_SERIES_COUNT = 100


class Trajectories(NamedTuple):
    """By series and step: the position, and the intervention applied after it is read (NaN for none)."""

    position: np.ndarray
    intervention: np.ndarray


def build_dataset(
    train: Trajectories, test: Trajectories, branches: dict[str, Trajectories], intervention_names: list[str]
) -> SimulatedDataset:
    """Convert trajectories to tables. `branches` is keyed by plan, and its ids end in `-<plan>`."""

    def build_tables(trajectories: Trajectories, id_template: str, has_truth: bool = True) -> Tables:
        position, intervention = trajectories
        ids, has_dose = create_ids(id_template, len(position)), ~np.isnan(intervention[..., 0])
        doses = pl.concat(
            build_table(ids, has_dose, name=name, amount=intervention[..., index])
            for index, name in enumerate(intervention_names)
        )
        readings = build_table(ids, np.ones_like(has_dose), x=position[..., 0], y=position[..., 1])
        tables = {"observations": readings, "interventions": doses.sort("id", "time")}
        if has_truth:
            is_history = pl.col("time") < HISTORY_STEPS
            tables["observations"] = readings.filter(is_history)
            tables["truth"] = convert_to_long(readings.filter(~is_history))
        return tables

    branch_tables = concatenate_tables([build_tables(branch, f"b{{}}-{plan}") for plan, branch in branches.items()])
    return SimulatedDataset(build_tables(train, "s{}", has_truth=False), build_tables(test, "t{}"), branch_tables)
