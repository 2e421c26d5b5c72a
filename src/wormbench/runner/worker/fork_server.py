"""A process that imports a model's large libraries once, and forks each worker.

It never runs the model's code and never receives data, so its forks share no state of a model.
Each fork imports the model's code itself, as a new interpreter would.
"""

import gc
import json
import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from wormbench.runner.worker.supervisor import SCRATCH_VARIABLE, STATUS_VARIABLE, start_supervisor

WORKER_COMMAND = [sys.executable, "-uP", "-m", "wormbench.runner.worker"]
MAX_REQUEST_BYTES = 1 << 16
WORKER_MODULES = (
    "numpy.random",
    "threadpoolctl",
    "wormbench.runner.isolation.seccomp",
    "wormbench.runner.worker.server",
)
FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # pyarrow starts it


def main() -> None:
    start_supervisor()
    gc.disable()  # a third of an import's time goes to collections that free nothing
    host_socket = socket.socket(fileno=os.dup(0))
    is_fork_safe = True
    while True:
        content, descriptors, *_ = socket.recv_fds(host_socket, MAX_REQUEST_BYTES, 3)
        if not content:
            os._exit(0)
        request = json.loads(content)
        is_fork_safe = is_fork_safe and _preload_modules(request["task"], request["modules"])
        gc.freeze()  # otherwise a fork's first collection would copy every page
        if not os.fork():
            host_socket.close()
            _run_worker(request["environment"], descriptors, needs_exec=not is_fork_safe)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _preload_modules(task: str, module_names: list[str]) -> bool:
    """Import what workers need, and return whether a fork can still serve as a worker."""
    try:
        for name in WORKER_MODULES:
            import_module(name)
        from wormbench.core.task_registry import find_task
        from wormbench.runner.isolation.confinement import list_shared_directories
        from wormbench.runner.worker.model_loader import list_registered_models

        find_task(task).import_worker_modules()
        list_registered_models(task)
        list_shared_directories()
        for name in module_names:
            import_module(name)
    except Exception:  # the worker will raise the same error, and report it
        return False
    return not _has_extra_threads() and not _has_open_gpu()


def _has_extra_threads() -> bool:
    threads = (path for path in Path("/proc/self/task").iterdir() if int(path.name) != os.getpid())
    try:
        return any((path / "comm").read_text().strip() not in FORK_SAFE_THREADS for path in threads)
    except OSError:  # a thread has just exited
        return True


def _has_open_gpu() -> bool:
    """Return whether a GPU runtime is initialised, after which it does not work in a fork."""
    open_files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return any(file.startswith(("/dev/nvidia-uvm", "/dev/dxg", "/dev/kfd")) for file in open_files)


def _run_worker(
    environment: Mapping[str, str], descriptors: list[int], needs_exec: bool
) -> NoReturn:
    """Serve requests in this fork, or in a new interpreter if `needs_exec`."""
    stream_descriptor, log_descriptor, status_descriptor = descriptors
    os.dup2(stream_descriptor, 0)
    os.dup2(stream_descriptor, 1)
    os.dup2(log_descriptor, 2)
    os.close(stream_descriptor)
    os.close(log_descriptor)
    _relocate_variables(os.environ["TMPDIR"], environment[SCRATCH_VARIABLE])
    os.environ |= {**environment, STATUS_VARIABLE: str(status_descriptor)}
    if needs_exec:
        os.set_inheritable(status_descriptor, True)
        os.execv(sys.executable, WORKER_COMMAND)
    start_supervisor()
    from wormbench.runner.worker.server import serve_requests

    tempfile.tempdir = None
    _set_thread_count(int(os.environ["OMP_NUM_THREADS"]))
    gc.enable()
    serve_requests()
    os._exit(0)


def _relocate_variables(server_scratch: str, worker_scratch: str) -> None:
    """Move the cache paths that libraries put in the environment to the worker's directory."""
    for name, value in list(os.environ.items()):
        if value.startswith(server_scratch):
            os.environ[name] = worker_scratch + value.removeprefix(server_scratch)


def _set_thread_count(thread_count: int) -> None:
    """Raise the limit of the preloaded libraries, which the server loaded with one thread."""
    from threadpoolctl import threadpool_limits

    if thread_count > 1:
        threadpool_limits(thread_count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(thread_count)
        if numba := sys.modules.get("numba"):
            numba.config.reload_config()


if __name__ == "__main__":
    main()
