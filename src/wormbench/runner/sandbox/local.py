"""Run workers on this machine, as child processes or as forks of a fork server."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from wormbench.runner.environment import build_gpu_variables, build_thread_variables
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.sandbox.base import Process, Sandbox
from wormbench.runner.worker.fork_server import WORKER_COMMAND
from wormbench.runner.worker.supervisor import SCRATCH_VARIABLE

CAN_FORK = sys.platform == "linux"  # macOS system libraries crash in a fork, and Windows has none
FORK_SERVER_COMMAND = [sys.executable, "-uP", "-m", "wormbench.runner.worker.fork_server"]
NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"  # detects GPUs without initialising CUDA


@dataclass(frozen=True)
class LocalSandbox:
    """A sandbox whose workers isolate themselves as they start."""

    thread_count: int | None = None
    gpu_index: int | None = None
    timeout_seconds: float | None = None
    image: None = None
    start_time: float = float("inf")  # source files saved after this are refused
    preloaded_modules: tuple[str, ...] = ()  # which the fork server imports
    server: "ForkServer | None" = None  # without one, each worker is a new interpreter

    def pin_version(self) -> Self:
        return replace(self, start_time=min(self.start_time, time.time()))

    def assign_resources(self, thread_count: int, gpu_index: int | None) -> Self:
        return replace(self, thread_count=thread_count, gpu_index=gpu_index)

    def add_preloaded_module(self, name: str) -> Self:
        modules = tuple(dict.fromkeys([*self.preloaded_modules, name]))
        return replace(self, preloaded_modules=modules)

    def start_process(self, log_path: Path, isolation: IsolationConfig) -> Process:
        variables = build_thread_variables(self.thread_count) | build_gpu_variables(self.gpu_index)
        variables |= replace(isolation, start_time=self.start_time).save()
        if self.server:
            return self.server.fork_worker(self.preloaded_modules, variables, log_path)
        scratch = TemporaryDirectory(ignore_cleanup_errors=True)
        environment = build_python_environment() | variables
        return ChildProcess(WORKER_COMMAND, environment, log_path, scratch)


class ChildProcess:
    """A worker that is a child of the host, and communicates through pipes."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_path: Path,
        scratch: TemporaryDirectory[str],
        max_log_bytes: int | None = None,
    ) -> None:
        self._scratch = scratch
        with log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if max_log_bytes else log_file,
                env={**environment, **_build_scratch_variables(scratch.name)},
                start_new_session=True,  # Ctrl-C goes to the harness, which then kills its workers
            )
        assert self._process.stdin and self._process.stdout
        self._stdin = self._process.stdin
        self._stdout = self._process.stdout
        self._log_thread = threading.Thread(
            target=self._copy_log, args=(log_path, max_log_bytes or 0)
        )
        self._log_thread.start()

    def write(self, content: bytes) -> None:
        self._stdin.write(content)
        self._stdin.flush()

    def read(self, size: int) -> bytes:
        return self._stdout.read(size)

    def kill(self) -> None:
        """Signal the supervisor, which kills the model and its descendants."""
        self._process.terminate()

    def explain_exit(self) -> str:
        return _explain_exit_status(self.wait())

    def wait(self) -> int:
        self._log_thread.join()
        return self._process.wait()

    def close(self) -> None:
        for pipe in (self._stdin, self._stdout):
            with suppress(OSError):
                pipe.close()
        self.wait()
        self._scratch.cleanup()

    def _copy_log(self, log_path: Path, remaining_bytes: int) -> None:
        if stderr := self._process.stderr:
            with stderr, log_path.open("ab", buffering=0) as log_file:
                while content := os.read(stderr.fileno(), 1 << 16):
                    remaining_bytes -= log_file.write(content[:remaining_bytes])


class ForkServer:
    """The host's handle on a fork server, which starts with the first fork.

    The server and all its workers exit when this is closed, or when the host dies.
    """

    def __init__(self, task: str) -> None:
        self._task = task
        self._lock = threading.Lock()
        self._scratch = TemporaryDirectory(ignore_cleanup_errors=True)
        self._host_socket, self._server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._process: subprocess.Popen[bytes] | None = None

    def fork_worker(
        self, preloaded_modules: Sequence[str], variables: Mapping[str, str], log_path: Path
    ) -> Process:
        host_stream, worker_stream = socket.socketpair()
        host_status, worker_status = socket.socketpair()
        with self._lock, worker_stream, worker_status, log_path.open("ab") as log_file:
            self._process = self._process or self._start_server(log_file.fileno())
            scratch = TemporaryDirectory("", "", self._scratch.name, ignore_cleanup_errors=True)
            environment = {**variables, **_build_scratch_variables(scratch.name)}
            environment[NVML_CHECK_VARIABLE] = os.environ.get(NVML_CHECK_VARIABLE, "0")
            request = {"task": self._task, "modules": preloaded_modules, "environment": environment}
            descriptors = [worker_stream.fileno(), log_file.fileno(), worker_status.fileno()]
            with suppress(ConnectionError):  # if the server has exited, the next read reports it
                socket.send_fds(self._host_socket, [json.dumps(request).encode()], descriptors)
        return _ForkedProcess(host_stream, host_status, scratch)

    def close(self) -> None:
        self._host_socket.close()
        self._server_socket.close()
        if self._process:
            self._process.terminate()
            self._process.wait()
        self._scratch.cleanup()

    def _start_server(self, log_descriptor: int) -> subprocess.Popen[bytes]:
        environment = build_python_environment() | _build_scratch_variables(self._scratch.name)
        # No other thread may run during a fork.
        environment |= build_thread_variables(1) | {NVML_CHECK_VARIABLE: "1"}
        with self._server_socket:
            return subprocess.Popen(
                FORK_SERVER_COMMAND,
                stdin=self._server_socket.fileno(),
                stdout=log_descriptor,
                stderr=log_descriptor,
                env=environment,
                start_new_session=True,
            )


class _ForkedProcess:
    """A worker that the fork server started, and that communicates through a socket."""

    def __init__(
        self, stream: socket.socket, status_socket: socket.socket, scratch: TemporaryDirectory[str]
    ) -> None:
        self._stream = stream
        self._status_socket = status_socket
        self._scratch = scratch
        self._reader = stream.makefile("rb")

    def write(self, content: bytes) -> None:
        self._stream.sendall(content)

    def read(self, size: int) -> bytes:
        return self._reader.read(size)

    def kill(self) -> None:
        """Shut down the socket, so that the supervisor kills the model and its descendants."""
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def explain_exit(self) -> str:
        return _explain_exit_status(self._exit_status)

    def close(self) -> None:
        self._reader.close()
        self._stream.close()
        self._exit_status  # noqa: B018 (waits for the exit)
        self._status_socket.close()
        self._scratch.cleanup()

    @cached_property
    def _exit_status(self) -> int | None:
        """A supervisor sends one byte as it starts, and the exit status after its cleanup."""
        with suppress(OSError, IndexError):
            self._status_socket.recv(1, socket.MSG_DONTWAIT)  # the server may still be importing
            return self._status_socket.recv(1)[0]
        return None


@contextmanager
def attach_fork_server(sandbox: Sandbox, task: str) -> Iterator[Sandbox]:
    """Yield `sandbox` with a fork server if it is local and this platform can fork."""
    if isinstance(sandbox, LocalSandbox) and CAN_FORK:
        with closing(ForkServer(task)) as server:
            yield replace(sandbox.pin_version(), server=server)
    else:
        yield sandbox


def detach_fork_server(sandbox: Sandbox) -> Sandbox:
    """Return a copy of `sandbox` that can be sent to another machine."""
    return replace(sandbox, server=None) if isinstance(sandbox, LocalSandbox) else sandbox


def build_python_environment() -> dict[str, str]:
    """Return the environment for a Python subprocess that must find the same modules."""
    python_path = os.pathsep.join(path or "." for path in [*sys.path, "."])
    return {**os.environ, "PYTHONPATH": python_path, "PYTHONIOENCODING": "utf-8:backslashreplace"}


def _build_scratch_variables(directory: str) -> dict[str, str]:
    return dict.fromkeys(("TMPDIR", SCRATCH_VARIABLE), directory)


def _explain_exit_status(status: int | None) -> str:
    if status in (-9, 128 + 9):
        return "was killed, most likely for lack of memory. Try `jobs=1`."
    return f"crashed (exit status {'unknown' if status is None else status})."
