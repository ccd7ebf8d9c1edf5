"""The configuration, result cache and table format that the experiments share."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jumpflow.atomic_write import create_directory, write_atomically

LOCK_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class ExperimentConfig:
    """The size of a run.

    Attributes:
        models: The names of the models to fit. If empty, the experiment's default.
        steps: The number of training steps per fit, or `None` for each model's default.
    """

    models: tuple[str, ...] = ()
    fold_count: int = 5
    steps: int | None = None

    def get_cache_directory(self, output_directory: Path, key: str) -> Path:
        """Return the directory of cached results. `key` must identify every setting of the run except `steps`."""
        return output_directory / "runs" / f"{key}-{self.steps or 'full'}"


def load_or_compute_json(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the result cached at `path`, computing and storing it first if the file does not exist."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        result = compute()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(result))
    return json.loads(path.read_text())


@contextmanager
def lock_outputs(output_directory: Path) -> Iterator[None]:
    """Exclude other processes from the tables, figures and manifest in `output_directory`.

    SQLite provides a file lock that is portable, and is released if the process is killed.
    """
    lock_path = output_directory / "runs" / "outputs.lock"
    create_directory(lock_path.parent)
    with closing(sqlite3.connect(lock_path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def format_markdown_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_markdown_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join([format_markdown_row(header), "|---" * len(header) + "|", *map(format_markdown_row, rows), ""])
