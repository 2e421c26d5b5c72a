"""Show progress and remaining time on standard error: a bar in a terminal, lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

LOG_INTERVAL_SECONDS = 30


class RunProgress:
    def __init__(self, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._bar_task = self._bar.add_task("starting", total=1)
        self._job_fractions: dict[str, float] = {}
        self._job_count = 0
        self._start_time = self._last_log_time = time.monotonic()

    @contextmanager
    def track_jobs(self, job_count: int, reused_count: int) -> Iterator[None]:
        """Show the bar while `job_count` jobs run."""
        self._job_count = job_count
        self._start_time = time.monotonic()
        if reused_count:
            message = f"Reusing {reused_count} finished folds (`fresh=True` redoes them)."
            self.log_message(_render_for_caller(message))
        with self._bar:
            yield

    def log_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def update_job(self, job_name: str, fraction: float) -> None:
        status = self._advance_bar(job_name, fraction)
        now = time.monotonic()
        if not self._console.is_terminal and now > self._last_log_time + LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            self.log_message(status)

    def finish_job(self, job_name: str, label: str, seconds: float) -> None:
        status = self._advance_bar(job_name, 1)
        if not self._console.is_terminal:
            self.log_message(f"{label} took {seconds:.1f} s; {status}")

    def _advance_bar(self, job_name: str, fraction: float) -> str:
        """Record a job's progress, and return the overall status as text."""
        self._job_fractions[job_name] = fraction
        completed = sum(self._job_fractions.copy().values()) / self._job_count
        elapsed_seconds = time.monotonic() - self._start_time
        remaining_seconds = elapsed_seconds * (1 - completed) / max(completed, 1e-3)
        estimate = f"{timedelta(seconds=round(remaining_seconds))} left"
        self._bar.update(self._bar_task, completed=completed, description=estimate)
        return f"{completed:.0%} done, {estimate}"


def _render_for_caller(message: str) -> str:
    """Reword parameter references as flags if a command started the run."""
    from click import get_current_context

    from wormbench.report.terminal import render_flags

    return render_flags(message) if get_current_context(silent=True) else message
