"""Isolation from JAX's global settings, and recovery from a corrupt compilation cache."""

import os
import subprocess
import sys

import jax
import numpy as np
import polars as pl
import pytest
from support import assert_same_forecast, build_query, build_readings, fit_small_forecaster, get_forecast_values


def test_import_changes_no_global_setting():
    code = """import os, jax, polars  # Polars sets an allocator variable.
before = dict(jax.config.values), dict(os.environ)
import jumpflow as jf, jumpflow.models, jumpflow.cli
jf.Forecaster(), jf.Classifier(), jf.evaluate, jf.load, jf.write_report
assert {name: jax.config.values[name] for name in before[0]} == before[0] and dict(os.environ) == before[1]"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_results_do_not_depend_on_jax_enable_x64(default):
    def fit_and_forecast():
        return fit_small_forecaster().forecast(build_readings(), at=build_query(3))

    expected = fit_and_forecast()
    jax.config.update("jax_enable_x64", True)
    try:
        actual = fit_and_forecast()
        assert jax.numpy.zeros(1).dtype == np.float64
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_array_equal(get_forecast_values(actual), get_forecast_values(expected))


@pytest.mark.xdist_group("test_coexistence")
def test_corrupt_compilation_cache_does_not_change_forecast(tmp_path):
    build_readings().write_csv(tmp_path / "o.csv")
    model_path = os.path.join(os.path.dirname(__file__), "fixtures/format-2/forecaster-imode-switch.jumpflow")
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}

    def run_forecast():
        command = [
            sys.executable,
            "-m",
            "jumpflow",
            "forecast",
            model_path,
            "--observations",
            "o.csv",
            "--horizon",
            "1",
        ]
        return pl.read_csv(
            subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True).stdout
        )

    expected, entries = run_forecast(), list((tmp_path / "cache").iterdir())
    for path in entries:
        path.write_bytes(path.read_bytes()[:100])
    assert entries
    assert_same_forecast(run_forecast(), expected, 0)
