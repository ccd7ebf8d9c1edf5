"""Streaming, checkpoints, and distributed training."""

import os
import socket
import subprocess
import sys
import time
from itertools import repeat

import numpy as np
import polars as pl
import pytest
from drug_studies import get_estimates, simulate_oral_study
from support import (
    INITIAL_ENSEMBLE,
    assert_same_forecast,
    build_batch,
    build_query,
    build_training_tables,
    compute_squared_distance,
    read_records,
)

import jumpflow as jf
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.estimators import model_selection
from jumpflow.tables import shards
from jumpflow.tables.loader import InputTables
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.training import checkpoint, training_data
from jumpflow.training.checkpoint import Checkpoint
from jumpflow.training.loop import train_ensemble
from jumpflow.training.schedule import TrainingSchedule


@pytest.fixture
def table_directory(tmp_path, monkeypatch):
    """A working directory whose readings are shuffled across two Parquet files."""
    monkeypatch.chdir(tmp_path)
    readings, doses, static = build_training_tables(subjects=64)
    (tmp_path / "o").mkdir()
    for index, part in enumerate(readings.sample(fraction=1, shuffle=True, seed=0).iter_slices(400)):
        part.write_parquet(f"o/{index}.parquet")
    doses.write_parquet("i.parquet")
    static.write_csv("s.csv")
    return tmp_path


def test_shards_partition_records_and_match_in_memory_scales(table_directory, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 30)
    monkeypatch.setattr(shards, "ROWS_AT_ONCE", 250)
    in_memory = training_data.TrainingData.from_records(read_records("o", "i.parquet", "s.csv"))
    with training_data.open_training_data(
        InputTables("o", "i.parquet", "s.csv"), ReaderConfig(), stream=True
    ) as streamed:
        parts = [
            build_timeline(streamed.load_shard(stream, part), streamed.scaler)
            for stream in range(8)
            for part in range(3)
        ]
    assert (streamed.part_count, streamed.summary) == (3, in_memory.summary)
    for field in ("reading", "impulse", "covariates"):
        sum_of_squares = sum((getattr(part, field).astype(float) ** 2).sum() for part in parts)
        assert sum_of_squares == pytest.approx(
            (getattr(build_timeline(in_memory.load_first_shard(), in_memory.scaler), field).astype(float) ** 2).sum(),
            rel=1e-5,
        )


def test_processes_store_disjoint_subjects(table_directory):
    ids_by_process = []
    for stream_indices in (range(4), range(4, 8)):
        (shard_directory := table_directory / str(stream_indices.start)).mkdir()
        shards.ShardedDataset(InputTables("o", "i.parquet"), ReaderConfig(), 8, stream_indices, shard_directory)
        ids_by_process.append({name for path in shard_directory.glob("*/*") for name in pl.read_parquet(path)["id"]})
    assert (len(ids_by_process[0]), len(ids_by_process[0] | ids_by_process[1])) == (32, 64)


@pytest.mark.parametrize(("column", "cell"), [("time", None), ("id", None)])
def test_streamed_table_error_names_row(table_directory, column, cell):
    readings = pl.read_parquet("o")
    readings[499, column] = cell
    readings.write_parquet("bad.parquet")
    with pytest.raises(jf.TableError, match=f"row 500, column '{column}'"):
        jf.Forecaster(stream=True).fit("bad.parquet")


@pytest.mark.parametrize("stop_step", [10, 40])
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, monkeypatch, stop_step):
    """Step 40 is after the validation loss has stalled, during the retry."""
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 0)
    schedule, path = (
        TrainingSchedule(steps=400, validation_interval=5, learning_rate=0.1, max_stalled_checks=3, retry_steps=20),
        tmp_path / "c",
    )

    def run_training(batches, fit_checkpoint):
        return train_ensemble(
            INITIAL_ENSEMBLE, compute_squared_distance, batches, [build_batch(1)], schedule, checkpoint=fit_checkpoint
        )

    uninterrupted = run_training(repeat(build_batch(10)), None)
    run_training(repeat(build_batch(10), stop_step + 2), Checkpoint(path, "this fit"))
    assert (Checkpoint(path, "this fit").step, Checkpoint(path, "another").step) == (stop_step, 0)
    resumed = run_training(repeat(build_batch(10)), Checkpoint(path, "this fit"))
    assert (resumed[0].k, resumed[1]) == (uninterrupted[0].k, uninterrupted[1])


def test_checkpoint_rejects_path_of_unrelated_file(tmp_path):
    (tmp_path / "c").write_text("existing contents")
    with pytest.raises(jf.JumpflowError, match="not a checkpoint file"):
        Checkpoint(tmp_path / "c")


def test_two_process_fit_matches_one_process_after_kill_and_resume(table_directory):
    settings = {"model": "imode-switch", "objective": "filter", "horizon": 4, "steps": 120, "width": 4}
    options = [f"--{name}={value}" for name, value in settings.items()]
    options += ["--observations=o", "--interventions=i.parquet", "--out=m", "--processes=2"]
    # Write a checkpoint and sleep at every validation check, so that the kill occurs during training.
    code = """import time, jumpflow.cli, jumpflow.training.checkpoint as c
c.MIN_WRITE_INTERVAL_SECONDS, write = 0, c.Checkpoint.write_state
c.Checkpoint.write_state = lambda *arguments: (write(*arguments), time.sleep(0.02))
jumpflow.cli.launch_program()"""

    def start_processes():
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            address = f"--coordinator=127.0.0.1:{free_socket.getsockname()[1]}"
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        command = [sys.executable, "-c", code, "fit", *options, address]
        return [
            subprocess.Popen([*command, f"--process={rank}"], stderr=subprocess.PIPE, text=True, env=environment)
            for rank in range(2)
        ]

    first, second = start_processes()
    while not (table_directory / "m.checkpoint").exists() and first.poll() is None:
        time.sleep(0.01)
    second.kill()
    second.communicate()
    stderr = first.communicate(timeout=60)[1]
    assert first.returncode == 1 and "Another process of this job has stopped" in stderr and "Traceback" not in stderr
    first, second = start_processes()
    assert "Resuming from the checkpoint" in first.communicate(timeout=120)[1]
    second.communicate(timeout=60)
    assert (first.returncode, second.returncode, (table_directory / "m.checkpoint").exists()) == (0, 0, False)
    single_process = jf.Forecaster(**settings, stream=True, verbose=False).fit("o", "i.parquet")
    distributed = jf.load("m")
    np.testing.assert_allclose(distributed.fit_.history.validation, single_process.fit_.history.validation, atol=1e-3)
    assert_same_forecast(
        *(model.forecast("o", "i.parquet", at=build_query(3, 14, id="s2")) for model in (single_process, distributed)),
        5e-3,
    )


def test_checkpoint_is_not_resumed_after_the_doses_shift(tmp_path, monkeypatch, default):
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 0)
    readings, doses, static = build_training_tables()

    def is_resumed(doses):
        events = []
        model = jf.Forecaster(model="imode", horizon=4, objective="filter", steps=10, checkpoint=tmp_path / "c")
        model.fit(readings, doses, static, progress=events.append)
        return any("Resuming" in event.message for event in events)

    shifted = doses.with_columns(pl.col("time") + 0.25)
    assert [is_resumed(table) for table in (doses, doses.reverse(), shifted)] == [False, True, False]


@pytest.mark.xdist_group("test_population")
def test_auto_fits_structured_model_to_sample_of_streamed_data(tmp_path, monkeypatch):
    monkeypatch.setattr(model_selection, "MIN_SAMPLE_READINGS", 100)
    readings, doses, _ = simulate_oral_study(subject_count=240)
    readings.write_parquet(tmp_path / "o.parquet")
    model = jf.Forecaster(stream=True, verbose=False).fit(tmp_path / "o.parquet", doses)
    assert "is of a sample" in model.summary()
    # About 30 subjects, whose clearances deviate by 35%.
    assert get_estimates(model)["cl"] == pytest.approx(3, rel=0.2)
