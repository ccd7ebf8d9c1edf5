"""The tracked series of a service, and their files."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import filelock
from fastapi import HTTPException

from jumpflow import limits
from jumpflow.errors import JumpflowError, LimitError, cite_parameter
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.estimators.tracker import Tracker
from jumpflow.server.request_limits import MAX_TRACKER_RECORDS, MAX_TRACKERS

_SUFFIX = ".tracker"


@dataclass
class _Slot:
    """`user_count` includes the requests that wait for `lock`. They wait in the event loop, and occupy no worker."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    user_count: int = 0


class TrackerStore:
    """Trackers by name. With a directory, each is on disk before `commit_tracker` returns."""

    def __init__(self, model: Forecaster, directory: Path | None):
        self.directory = directory
        self._trackers: dict[str, Tracker] = {}
        self._slots: dict[str, _Slot] = {}
        self._reserved_count = 0
        if directory:
            self._directory_lock = _lock_directory(directory)
            for path in directory.glob(f".*.partial{_SUFFIX}"):  # Unacknowledged writes of a killed process.
                path.unlink()
            for path in directory.glob(f"series-*{_SUFFIX}"):
                tracker = model.load_tracker(path)
                self._trackers[tracker.metadata["name"]] = tracker

    def list_trackers(self) -> list[Tracker]:
        return [tracker for _, tracker in sorted(self._trackers.items())]

    @asynccontextmanager
    async def lock_tracker(self, name: str) -> AsyncIterator[Tracker]:
        """Yield the tracker, after the earlier requests for it have finished."""
        async with self._lock_name(name):
            if name not in self._trackers:
                raise HTTPException(404, f"There is no tracker {name!r}. Create it first.")
            yield self._trackers[name]

    @asynccontextmanager
    async def reserve_name(self, name: str) -> AsyncIterator[None]:
        """Hold `name`, and one of the `MAX_TRACKERS` entries, while a new tracker is built."""
        async with self._lock_name(name):
            if name in self._trackers:
                raise HTTPException(409, f"The tracker {name!r} exists. Delete it first, or use another name.")
            if len(self._trackers) + self._reserved_count >= MAX_TRACKERS:
                raise HTTPException(409, f"The server has its limit of {MAX_TRACKERS:,} trackers. Delete one.")
            self._reserved_count += 1
            try:
                yield
            finally:
                self._reserved_count -= 1

    def commit_tracker(self, tracker: Tracker) -> None:
        """Replace the tracker that has the same `metadata["name"]`. After an error, the earlier one remains."""
        name = tracker.metadata["name"]
        remedy = "Track the recent history under another name."
        limits.check_count("records in a tracker", tracker.count_retained_records(), MAX_TRACKER_RECORDS, remedy)
        if self.directory:
            try:
                tracker.save(_build_path(self.directory, name))
            except LimitError:
                raise
            except JumpflowError as error:
                raise HTTPException(507, "The state directory cannot be written. Nothing was recorded.") from error
        self._trackers[name] = tracker

    def delete_tracker(self, name: str) -> None:
        if self.directory:
            _build_path(self.directory, name).unlink(missing_ok=True)
        del self._trackers[name]

    @asynccontextmanager
    async def _lock_name(self, name: str) -> AsyncIterator[None]:
        slot = self._slots.setdefault(name, _Slot())
        slot.user_count += 1
        try:
            async with slot.lock:
                yield
        finally:
            slot.user_count -= 1
            if not slot.user_count:
                del self._slots[name]


def _build_path(directory: Path, name: str) -> Path:
    """In hexadecimal, a client's name cannot be a path, a device or another name in a different letter case."""
    return directory / f"series-{name.encode().hex()}{_SUFFIX}"


def _lock_directory(directory: Path) -> filelock.BaseFileLock:
    """Create `directory` for this user alone, and lock it, since two servers would overwrite each other's records."""
    lock, parameter = filelock.FileLock(directory / ".lock"), cite_parameter("state_dir", directory)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise JumpflowError(f"Another server uses {parameter}. Stop it, or give another directory.") from error
    except OSError as error:
        raise JumpflowError(f"{parameter} cannot be used ({error.strerror}). Give another directory.") from error
    return lock
