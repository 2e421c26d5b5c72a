"""Timing helpers that the benchmark scripts share."""

import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile


@dataclass(frozen=True)
class ResourceUsage:
    wall_seconds: float
    cpu_seconds: float  # summed over child processes
    peak_gigabytes: float  # of the largest process

    def __str__(self) -> str:
        return (
            f"{self.wall_seconds:.1f} s, {self.cpu_seconds:.1f} CPU s, "
            f"peak {self.peak_gigabytes:.2f} GB"
        )


class CommandFailedError(Exception):
    """A measured command exited with a nonzero status."""


def time_call(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum wall time of `function` over `repeat_count` calls, in seconds."""
    return min(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat_count))


def measure_python(
    *arguments: str | Path,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> ResourceUsage:
    """Run Python with `arguments` in a subprocess, and return its resource usage."""
    command = [sys.executable, *map(str, arguments)]
    with TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise CommandFailedError(f"{command} failed:\n{log.read().decode(errors='replace')}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ResourceUsage(wall_seconds, cpu_seconds, usage.ru_maxrss * 1024 / 1e9)


def measure_wormbench(*arguments: str | Path) -> ResourceUsage:
    """Run a wormbench command, and return its resource usage."""
    return measure_python("-m", "wormbench", *arguments)
