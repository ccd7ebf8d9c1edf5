"""Time `jumpflow serve` on loopback beside the Python call, and load it. It prints the tables of docs/speed.md.

uv run benchmarks/service.py [FAMILY...] [--requests N] [--models DIR]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from playwright.sync_api import sync_playwright
from waits import Tables, build_options, build_tables, get_model_path, load_model, print_header, print_row, time_call

ROUND_COUNT, CLIENT_COUNT, MEMORY_SAMPLE_COUNT = 60, 20, 5
# Resolves with the milliseconds from a slider's input event to the end of the frame that draws the new curve.
MOVE_SLIDER = """step => new Promise(resolve => {
    const slider = document.querySelector("[type=range]");
    const observer = new MutationObserver(() => {
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    });
    observer.observe(document.querySelector(".chart"), { childList: true });
    slider.value = Number(slider.min) + step * Number(slider.step);
    const start = performance.now();
    slider.dispatchEvent(new Event("input"));
})"""


@contextmanager
def start_server(model_path: Path, tables: Tables, directory: Path) -> Iterator[tuple[str, int]]:
    """Yield the URL and the process id."""
    command = [sys.executable, "-m", "jumpflow", "serve", model_path, "--port", "0"]
    for kind, table in tables.items():
        table.write_csv(path := directory / f"{kind}.csv")
        command += [f"--{kind}", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().split()[1], process.pid
        finally:
            process.terminate()


def build_body(family: str, tables: Tables) -> dict[str, Any]:
    """Return a what-if with a dose size that no earlier request had, so that no cache holds its answer."""
    options = build_options(family, "whatif")
    plans = {name: None if plan is None else plan.to_dicts() for name, plan in options["plans"].items()}
    return options | {"plans": plans} | {kind: table.to_dicts() for kind, table in tables.items()}


def post_whatif(client: httpx2.Client, body: dict[str, Any]) -> list[dict[str, Any]]:
    return client.post("api/whatif", json=body).raise_for_status().json()


def time_whatif(family: str, model_path: Path, tables: Tables, client: httpx2.Client) -> np.ndarray:
    """Return the median ms in Python, over HTTP with the same tables, and over HTTP by id. The rounds alternate."""
    model, rounds = load_model(model_path), []
    for _ in range(ROUND_COUNT):
        calls = [
            partial(model.whatif, **tables, **build_options(family, "whatif")),
            partial(post_whatif, client, build_body(family, tables)),
            partial(post_whatif, client, build_body(family, {})),
        ]
        rounds.append(list(map(time_call, calls)))
    return 1e3 * np.median(rounds[5:], 0)


def time_slider(url: str) -> float:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 860})
        page.goto(url)
        page.wait_for_selector(".curve")
        page.wait_for_timeout(1000)
        return float(np.median([page.evaluate(MOVE_SLIDER, step) for step in range(1, ROUND_COUNT)][5:]))


def apply_load(family: str, url: str, process_id: int, request_count: int) -> list[object]:
    """Return the number of errors, the requests per second, and the resident MB after each part of the requests."""

    def run_client(count: int) -> int:
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
            tables = build_tables(family, 1)
            bodies = (build_body(family, tables if index % 2 else {}) for index in range(count))
            return sum(not client.post("api/whatif", json=body).is_success for body in bodies)

    error_counts, seconds, memory = [], 0.0, []
    counts = [request_count // (CLIENT_COUNT * MEMORY_SAMPLE_COUNT)] * CLIENT_COUNT
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for _ in range(MEMORY_SAMPLE_COUNT):
            seconds += time_call(lambda: error_counts.extend(pool.map(run_client, counts)))
            memory.append(int(Path(f"/proc/{process_id}/status").read_text().split("VmRSS:")[1].split()[0]) // 1000)
    return [sum(error_counts), request_count / seconds, ", ".join(map(str, memory))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["drug", "state-space", "neural"])
    parser.add_argument("--requests", type=int, default=10_000, help="The size of the load. 0 skips it.")
    parser.add_argument("--models", type=Path, help="An existing directory that keeps the fitted models between runs.")
    options, load_rows = parser.parse_args(), []
    print_header("Model", "Python, ms", "HTTP, ms", "Ratio", "HTTP by id, ms", "Slider to curve, ms")
    with tempfile.TemporaryDirectory() as directory:
        for family in options.families:
            model_path, tables = get_model_path(family, options.models or Path(directory)), build_tables(family, 1)
            with start_server(model_path, tables, Path(directory)) as (url, process_id):
                with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                    python_ms, http_ms, by_id_ms = time_whatif(family, model_path, tables, client)
                print_row(family, python_ms, http_ms, http_ms / python_ms, by_id_ms, time_slider(url))
                if options.requests:
                    load_rows.append([family, *apply_load(family, url, process_id, options.requests)])
    print_header("Model", "Errors", "Requests per second", "Resident MB after each fifth")
    for row in load_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
