"""The interface of a sandbox, and the host's connection to a worker in one."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from wormbench.errors import WormbenchError, sanitize_text
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.protocol import Message, ProtocolError, read_message

WATCHDOG_INTERVAL_SECONDS = 0.2
CONTAINER_TIMEOUT_SECONDS = 6 * 3600
MAX_CONTAINER_LOG_BYTES = 16 << 20


class Process(Protocol):
    """The host's handle on a running worker."""

    def write(self, content: bytes) -> None: ...
    def read(self, size: int) -> bytes: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...
    def explain_exit(self) -> str:
        """Return the end of a sentence that starts with "The model's process"."""


class Sandbox(Protocol):
    """A factory of worker processes. It is sent to cluster workers, so it must be picklable."""

    @property
    def timeout_seconds(self) -> float | None: ...
    @property
    def image(self) -> str | None: ...
    def pin_version(self) -> "Sandbox":
        """Return a copy whose workers all run the image or source files that exist now."""

    def assign_resources(self, thread_count: int, gpu_index: int | None) -> "Sandbox":
        """Return a copy with these limits. `gpu_index` counts visible GPUs; None allows all."""

    def start_process(self, log_path: Path, isolation: IsolationConfig) -> Process: ...


class StopEvent(Protocol):
    """A `threading.Event` or a `distributed.Event`."""

    def is_set(self) -> bool: ...
    def set(self) -> object: ...


@dataclass(frozen=True)
class Connection:
    process: Process
    log_path: Path
    timed_out: threading.Event
    timeout_seconds: float | None
    isolation: IsolationConfig

    def send_request(
        self, request: Message, max_bytes: int, on_progress: Callable[[float], None] | None = None
    ) -> Message:
        """Return the worker's reply, or raise `WormbenchError` with the cause and the log path."""
        refusal_file = self.isolation.refusal_file
        denial_file = self.isolation.denial_file
        try:
            with suppress(OSError):  # if the worker has exited, the read reports why
                self.process.write(request.encode())
            reply = self._read_reply(max_bytes, on_progress)
        except (EOFError, OSError):
            problem = self._explain_disconnection()
        except ProtocolError as error:
            problem = f"The model's reply is not valid: {error}. See docs/protocol.md."
        else:
            if reply.fields.get("op") == "done" and not refusal_file.exists():
                return reply
            problem = sanitize_text(reply.fields.get("message", "The model's reply is not valid."))
        if refusal_file.exists():  # also if the model handled the error
            problem = sanitize_text(refusal_file.read_text("utf-8")) or problem
        elif denial_file.exists():
            problem += "\n" + sanitize_text(denial_file.read_text("utf-8"))
        raise WormbenchError(f"{problem}\nLog: {self.log_path}")

    def _read_reply(self, max_bytes: int, on_progress: Callable[[float], None] | None) -> Message:
        """Return the first message that is not a progress update."""
        while True:
            message = read_message(self.process.read, max_bytes)
            if message.fields.get("op") != "progress":
                return message
            fraction = message.fields.get("fraction")
            if on_progress and isinstance(fraction, int | float) and 0 <= fraction <= 1:
                on_progress(fraction)

    def _explain_disconnection(self) -> str:
        if self.timed_out.is_set():
            return (
                f"The model was stopped after {self.timeout_seconds:g} s. Raise `time_limit=...`."
            )
        return f"The model's process {self.process.explain_exit()}"


@contextmanager
def start_worker(
    sandbox: Sandbox, log_path: Path, stop: StopEvent, isolation: IsolationConfig
) -> Iterator[Connection]:
    """Start a worker, and kill it on exit, when `stop` is set, or at the sandbox's timeout."""
    if stop.is_set():
        raise WormbenchError("The run was stopped.")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    process = sandbox.start_process(log_path, isolation)
    deadline = time.monotonic() + (sandbox.timeout_seconds or float("inf"))
    finished = threading.Event()
    timed_out = threading.Event()

    def run_watchdog() -> None:
        try:
            while not finished.wait(WATCHDOG_INTERVAL_SECONDS) and not stop.is_set():
                if time.monotonic() > deadline:
                    timed_out.set()
                    break
        finally:
            process.kill()

    watchdog = threading.Thread(target=run_watchdog, daemon=True)
    watchdog.start()
    try:
        yield Connection(process, log_path, timed_out, sandbox.timeout_seconds, isolation)
    finally:
        finished.set()
        watchdog.join()
        process.close()
