"""Kill `jumpflow fit` twenty times at random times, and check that the model file stays intact. It takes minutes."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jumpflow as jf
from jumpflow.serialization import model_file
from jumpflow.simulators import doc_examples

KILL_COUNT = 20
# A checkpoint is written at every validation, so that some kills occur during a write.
SCRIPT = "import jumpflow.cli, jumpflow.training.checkpoint as c; c.MIN_WRITE_INTERVAL_SECONDS = 0; jumpflow.cli.main()"


def main(directory):
    doc_examples.simulate_oven().write_csv(directory)
    model_path, checkpoint_path = directory / "model", directory / "model.checkpoint"
    command = [sys.executable, "-c", SCRIPT, "fit", "--model=imode-switch", "--steps=1200", f"--out={model_path}"]
    command += [f"--{kind}={directory}/train/{kind}.csv" for kind in ("observations", "interventions")]
    for _ in range(2):  # The second run is timed, since it has a warm compilation cache like the later ones.
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    expected_weights, checkpoint_count = jax.tree.leaves(jf.load(model_path).ensemble_), 0
    for kill_delay in [*np.random.default_rng(0).uniform(0.1, 0.85, KILL_COUNT) * seconds, None]:
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            if kill_delay:
                time.sleep(kill_delay)
                process.kill()
        if checkpoint_path.exists():
            checkpoint_count += model_file.read_model_file(checkpoint_path).contents["step"] > 0
        for actual, expected in zip(jax.tree.leaves(jf.load(model_path).ensemble_), expected_weights, strict=True):
            np.testing.assert_array_equal(actual, expected)
    assert process.returncode == 0 and checkpoint_count
    print(f"{KILL_COUNT} kills of a {seconds:.0f} s fit left {checkpoint_count} checkpoints and the same model.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
