"""Record who wrote the files that lie outside every worker's layer, so that no other reads them.

A record is an empty file whose modification time is when its writer stopped writing. It no longer
applies to a file that has been saved since.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

ACTIVE_NANOSECONDS = 365 * 86400 * 10**9  # added to the time of a writer that has not stopped
HEARTBEAT_SECONDS = 1
CLOCK_TICK_SECONDS = 0.02  # file times advance in steps of up to 16 ms


class WriteRegistry:
    """The records in `directory`, as seen by one `writer`, which may read what `parent` wrote."""

    def __init__(self, directory: Path, writer: str, parent: str | None = None) -> None:
        self._directory = directory
        self._writer = _hash_text(writer)
        self._trusted_writers = {self._writer, _hash_text(parent or writer)}
        self._active_records: dict[Path, str] = {}  # with the path that each describes

    def record_write(self, path: str, truncates: bool) -> None:
        records = [self._directory / _hash_text(path) / self._writer]
        if not truncates:  # the earlier writers' content stays in the file
            records += self._find_foreign_records(path)
            if self._was_written_in_debug_run(path):
                records.append(records[0].with_name("debug"))
        for record in set(records) - self._active_records.keys():
            record.parent.mkdir(parents=True, exist_ok=True)
            _set_time(record, time.time_ns() + ACTIVE_NANOSECONDS)
            self._active_records[record] = path

    def has_written(self, path: str) -> bool:
        directory = self._directory / _hash_text(path)
        return any((directory / writer).exists() for writer in self._trusted_writers)

    def find_foreign_writer(self, path: str) -> str | None:
        """Describe the other worker or run whose content `path` holds, if there is one."""
        if self._find_foreign_records(path):
            return "was written by another fold or run"
        if self._was_written_in_debug_run(path):
            return "was saved during a debug run"
        return None

    def close(self) -> None:
        for record, path in self._active_records.items():
            with suppress(OSError):
                if os.path.lexists(path):
                    _set_time(record, max(time.time_ns(), os.lstat(path).st_mtime_ns))
                else:
                    record.unlink()
                    record.parent.rmdir()

    def _find_foreign_records(self, path: str) -> list[Path]:
        """Search the parent directories too, since a directory can be renamed into place."""
        if (modified := _get_time(Path(path))) is None:
            return []
        return [
            record
            for candidate in (path, *map(str, Path(path).parents))
            for record in (self._directory / _hash_text(candidate)).glob("*")
            if record.name not in self._trusted_writers and modified <= (_get_time(record) or 0)
        ]

    def _was_written_in_debug_run(self, path: str) -> bool:
        modified = _get_time(Path(path)) or 0
        is_source = path.endswith(".py")  # which the user edits while debugging
        return not is_source and any(start < modified <= end for start, end in self._debug_runs)

    @cached_property
    def _debug_runs(self) -> list[tuple[int, int]]:
        records = (self._directory / "debug").glob("[0-9]*")
        return [(int(record.name), _get_time(record) or 0) for record in records]


@contextmanager
def record_debug_run(directory: Path) -> Iterator[None]:
    """Record an interval in which a model ran unconfined, and could have written any file."""
    (directory / "debug").mkdir(parents=True, exist_ok=True)
    record = directory / "debug" / str(time.time_ns())
    finished = threading.Event()

    def extend_interval() -> None:
        _set_time(record, time.time_ns() + 2 * HEARTBEAT_SECONDS * 10**9)

    def send_heartbeats() -> None:
        """Keep the interval's end just ahead of the present, in case this process is killed."""
        while not finished.wait(HEARTBEAT_SECONDS):
            extend_interval()

    extend_interval()
    time.sleep(CLOCK_TICK_SECONDS)
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _set_time(record, time.time_ns())
        time.sleep(CLOCK_TICK_SECONDS)


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _get_time(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _set_time(path: Path, nanoseconds: int) -> None:
    path.touch()
    os.utime(path, ns=(nanoseconds, nanoseconds))
