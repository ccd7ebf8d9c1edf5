"""Fit 50 million simulated readings from Parquet, and report the time and the peak memory. It needs Linux.

uv run benchmarks/scale.py DIR [--millions 50] [--cap-gb 4] [more options for jumpflow fit]
"""

import argparse
import mmap
import subprocess
import sys
import time
from pathlib import Path

from jumpflow.simulators.dataset import create_ids
from jumpflow.simulators.titration import TitrationSimulator

PATIENTS_PER_SHARD, DURATION_MINUTES = 5000, 2000  # About a million readings per shard.


def write_shards(directory: Path, shard_count: int) -> None:
    for index in range(shard_count):
        if not (directory / "interventions" / f"{index}.parquet").exists():
            trajectories = TitrationSimulator().simulate_patients(PATIENTS_PER_SHARD, DURATION_MINUTES, seed=index)
            for kind, table in trajectories.build_tables(create_ids(f"{index}-{{}}", PATIENTS_PER_SHARD)).items():
                (directory / kind).mkdir(parents=True, exist_ok=True)
                table.write_parquet(directory / kind / f"{index}.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--millions", type=int, default=50)
    parser.add_argument("--cap-gb", type=float, default=4, help="the resident memory above which the fit is killed")
    options, fit_arguments = parser.parse_known_args()
    write_shards(options.directory, options.millions)
    tables = [f"--{kind}={options.directory / kind}" for kind in ("observations", "interventions")]
    command = [sys.executable, "-m", "jumpflow", "fit", *tables, "--horizon=60", f"--out={options.directory / 'model'}"]
    start, peak_bytes = time.perf_counter(), 0
    process = subprocess.Popen([*command, *fit_arguments], stdin=subprocess.DEVNULL)
    while process.poll() is None:
        resident_pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        peak_bytes = max(peak_bytes, resident_pages * mmap.PAGESIZE)
        if peak_bytes > options.cap_gb * 1e9:
            process.kill()
        time.sleep(0.02)
    seconds = time.perf_counter() - start
    print(f"Exit status {process.returncode} after {seconds:.0f} s, with peak memory of {peak_bytes / 1e9:.2f} GB.")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
