"""The jumps of the IMODE paper's variants, and the lock on the outputs of their benchmark."""

import sqlite3

import numpy as np
import pytest

from jumpflow.core.events import Event, Prediction
from jumpflow.experiments import harness
from jumpflow.models import FORECASTERS, Intervention, Spec, Variable

ZERO = np.zeros(1, np.float32)


def apply_reading_jump(change, reading, z_a=0.0):
    """Return the latent state of `imode-switch` after `reading`, from h = 0 and without a dose."""
    spec = Spec([Variable(change)], [Intervention()], has_skip_connections=True)
    model = FORECASTERS["imode-switch"].build(spec, np.random.default_rng(0))
    is_seen = np.array([True])
    event = Event(0.0, ZERO[:0], ZERO, ZERO, False, ZERO + reading, is_seen, first=~is_seen, previous_rate=ZERO)
    return model.jumps[0](model.initial_latent._replace(z_a=ZERO + z_a), event, Prediction(ZERO, ZERO + 1))


def test_velocity_correction_is_independent_of_the_typical_change():
    corrections = [
        (apply_reading_jump(change, change).z_x - apply_reading_jump(change, 0).z_x).item() for change in (1e-2, 1e-3)
    ]
    # The reading itself is also an input, and contributes in proportion to `change`.
    assert corrections[0] == pytest.approx(corrections[1], rel=0.1)


def test_intervention_effect_only_decays_without_a_dose():
    effects = [apply_reading_jump(0.3, 1.0, z_a).z_a.item() for z_a in (0.0, 1.0)]
    assert effects[0] == 0 and 0.9 < effects[1] <= 1


def test_output_lock_is_exclusive_until_released(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "LOCK_TIMEOUT_SECONDS", 0)
    with (
        harness.lock_outputs(tmp_path),
        pytest.raises(sqlite3.OperationalError, match="locked"),
        harness.lock_outputs(tmp_path),
    ):
        pass
    with harness.lock_outputs(tmp_path):
        pass
