"""Progress reports from a fit or a long forecast, and their display on standard error."""

__lazy_modules__ = ["rich", "rich.console", "rich.progress"]

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import rich.console
import rich.progress

from jumpflow.formatting import replace_control_characters

FIRST_REPORT_SECONDS = 3.0
REPORT_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class ProgressEvent:
    """A line to log or, if `total` is set, the status of a stage of which `completed` of `total` steps are done."""

    message: str
    completed: int = 0
    total: int | None = None


type ProgressCallback = Callable[[ProgressEvent], None]


def ignore_progress(event: ProgressEvent) -> None:
    """Discard `event`."""


def print_message(message: str) -> None:
    """Print one line on standard error."""
    print(replace_control_characters(message), file=sys.stderr, flush=True)


class ForecastProgress:
    """Prints the completed percentage of a computation that takes over `FIRST_REPORT_SECONDS`.

    Loops nest: the fraction that an inner one reports is a fraction of the enclosing loop's current item.
    """

    def __init__(self, is_enabled: bool = False):
        self._is_enabled = is_enabled
        self._start_time = time.monotonic()
        self._next_report_time = self._start_time + FIRST_REPORT_SECONDS
        self._offset, self._scale = 0.0, 1.0

    def iterate_items[Item](self, items: Sequence[Item], costs: Sequence[float] | None = None) -> Iterator[Item]:
        """Yield `items`, each of which takes a share of the work that is proportional to its cost."""
        costs = [1.0] * len(items) if costs is None else costs
        start, total_cost = 0.0, sum(costs) or 1.0
        for item, cost in zip(items, costs, strict=True):
            with self.enter_range(start, start := start + cost / total_cost):
                yield item

    @contextmanager
    def enter_range(self, start: float, end: float) -> Iterator[None]:
        """Count the block as the part of the current item between the fractions `start` and `end`."""
        offset, scale = self._offset, self._scale
        self._offset, self._scale = offset + scale * start, scale * (end - start)
        try:
            yield
        finally:
            self._offset, self._scale = offset, scale
        self.report_fraction(end)

    def report_fraction(self, fraction: float) -> None:
        """Record that `fraction` of the current item is complete."""
        if self._is_enabled and (now := time.monotonic()) >= self._next_report_time:
            self._next_report_time = now + REPORT_INTERVAL_SECONDS
            completed = self._offset + self._scale * min(fraction, 1.0)
            print_message(f"Forecasting: {completed:.0%} done after {now - self._start_time:,.0f} s.")


@contextmanager
def open_console_progress(is_enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that prints messages, and draws a progress bar on a terminal or in a notebook."""
    if not is_enabled:
        yield ignore_progress
        return
    console = rich.console.Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    is_interactive = console.is_terminal or console.is_jupyter
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not is_interactive) as bar:
        task = bar.add_task("", visible=False)

        def show_event(event: ProgressEvent) -> None:
            if event.total is None:
                print_message(event.message)
            else:
                description = replace_control_characters(event.message)
                bar.update(task, description=description, completed=event.completed, total=event.total, visible=True)

        yield show_event
