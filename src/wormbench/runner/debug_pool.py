"""Run the model in this process and thread, where `breakpoint()` and `print` work."""

import io
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, Self

from wormbench.errors import explain_missing_extras
from wormbench.io.files import CacheSubdirectory, get_cache_directory
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.isolation.layers import create_mirror
from wormbench.runner.isolation.ownership import record_debug_run
from wormbench.runner.isolation.paths import get_layer_path
from wormbench.runner.job import Job, JobResult
from wormbench.runner.pool import execute_jobs
from wormbench.runner.prepared_model import PreparedModel, prepare_model
from wormbench.runner.progress import RunProgress
from wormbench.runner.protocol import read_message
from wormbench.runner.run_state import RunState
from wormbench.runner.sandbox.base import Process, Sandbox
from wormbench.runner.worker.model_loader import isolate_imports
from wormbench.runner.worker.server import Worker


class DebugPool:
    def __init__(self) -> None:
        self._resources = ExitStack()
        self._resources.enter_context(
            record_debug_run(get_cache_directory() / CacheSubdirectory.WRITE_REGISTRY)
        )

    def close(self) -> None:
        self._resources.close()

    def prepare_model(self, model_fields: dict[str, Any], sandbox: Sandbox) -> PreparedModel:
        self._resources.enter_context(isolate_imports(model_fields["model"]))
        return prepare_model(model_fields, _InProcessSandbox(), Event())

    def run(self, runs: Sequence[RunState], concurrency: int) -> None:
        jobs: dict[Future[JobResult], Job] = {}

        def submit_job(job: Job, model: PreparedModel) -> Future[JobResult]:
            future = Future[JobResult]()
            jobs[future] = job
            return future

        def execute_next(futures: Collection[Future[JobResult]]) -> Future[JobResult]:
            future = next(iter(futures))
            future.set_result(jobs[future].execute(Event()))
            return future

        # A progress bar would overwrite the debugger's prompt.
        execute_jobs(runs, submit_job, execute_next, RunProgress(visible=False))


@dataclass(frozen=True)
class _InProcessSandbox:
    timeout_seconds: None = None
    image: None = None

    def pin_version(self) -> Self:
        return self

    def assign_resources(self, thread_count: int, gpu_index: int | None) -> Self:
        return self

    def start_process(self, log_path: Path, isolation: IsolationConfig) -> Process:
        log_path.touch()
        directory = Path.cwd()
        if create_mirror(Path(isolation.layer), [get_cache_directory()]):
            directory = get_layer_path(Path(isolation.layer), directory)
        workdir = Path(isolation.workdir) if isolation.workdir else None
        return _InProcessWorker(Worker(lambda message: None, workdir), directory)


class _InProcessWorker:
    """A `Process` that handles a request in `read`, so the model's exceptions reach the caller."""

    def __init__(self, worker: Worker, directory: Path) -> None:
        self._worker = worker
        self._directory = directory
        self._request = b""
        self._reply = io.BytesIO()

    def write(self, content: bytes) -> None:
        self._request = content

    def read(self, size: int) -> bytes:
        if self._request:
            request = read_message(io.BytesIO(self._request).read)
            self._request = b""
            try:
                with explain_missing_extras(), chdir(self._directory):
                    reply = self._worker.handle_request(request)
            except (OSError, EOFError) as error:  # `Connection` would report a crashed process
                raise RuntimeError(f"The model raised {error!r}.") from error
            self._reply = io.BytesIO(reply.encode())
        return self._reply.read(size)

    def kill(self) -> None:
        """Do nothing, because there is no process."""

    close = kill

    def explain_exit(self) -> str:
        return "sent no reply."
