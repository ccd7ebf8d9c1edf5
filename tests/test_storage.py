"""The model file."""

import copy

import numpy as np
import pytest
import safetensors.numpy
from support import build_training_tables

import jumpflow as jf
from jumpflow.atomic_write import write_atomically


def _replace_header(path, **header):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.save(file.get_tensors(), file.metadata() | header)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.read_bytes()[:-100], "truncated"),
        (lambda path: path.read_bytes()[:-1] + b"\x7f", "checksum"),
        (lambda path: b"\x80\x04a pickle", "not a jumpflow model"),
        (lambda path: _replace_header(path, jumpflow=""), "not a jumpflow model"),
        (lambda path: _replace_header(path, jumpflow="99"), "Upgrade"),
    ],
)
def test_corrupt_unrecognized_or_newer_file_is_rejected(default, tmp_path, corrupt_file, message):
    path = tmp_path / "m"
    default.save(path)
    path.write_bytes(corrupt_file(path))
    with pytest.raises(jf.ModelFileError, match=message):
        jf.load(path)


def test_failed_write_preserves_old_file_and_removes_temporary_file(tmp_path):
    (tmp_path / "m").write_text("old")
    with pytest.raises(jf.JumpflowError, match="No space"), write_atomically(tmp_path / "m") as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m", "old")]


@pytest.mark.xdist_group("imode")  # The fit reuses the programs that were traced for `default`.
def test_numpy_settings_are_saved(tmp_path):
    settings = {"seed": np.int64(1), "steps": np.int32(10), "horizon": np.float32(4), "objective": "filter"}
    jf.Forecaster(model="imode", **settings, verbose=False).fit(*build_training_tables()).save(tmp_path / "m")
    assert jf.load(tmp_path / "m").get_params().items() >= settings.items()


def test_set_params_does_not_change_the_fitted_model(default, tmp_path):
    model = copy.copy(default).set_params(model="crn")
    model.save(tmp_path / "m")
    assert model.summary() == jf.load(tmp_path / "m").summary() == default.summary()
    assert "Forecaster imode:" in model.summary()
