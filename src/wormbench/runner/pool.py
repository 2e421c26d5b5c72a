"""Execute jobs concurrently, on this machine or on a dask.distributed cluster."""

import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from wormbench.errors import WormbenchError, explain_missing_extras
from wormbench.io.files import compute_digest
from wormbench.runner.job import Job, JobResult
from wormbench.runner.prepared_model import PreparedModel, prepare_model
from wormbench.runner.progress import RunProgress
from wormbench.runner.run_state import RunState
from wormbench.runner.sandbox.base import Sandbox, StopEvent
from wormbench.runner.sandbox.local import attach_fork_server, detach_fork_server

CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 1
REMINDER_INTERVAL_SECONDS = 60

ValueT = TypeVar("ValueT")


class Pool(Protocol):
    def prepare_model(self, model_fields: dict[str, Any], sandbox: Sandbox) -> PreparedModel:
        """Build the model once, where its jobs will run."""

    def run(self, runs: Sequence[RunState], concurrency: int) -> None:
        """Execute the runs' jobs, saving each result on arrival. The first failure stops all."""


class LocalPool:
    """A pool on this machine. Its threads only wait for worker processes."""

    def __init__(self, cpu_count: int, progress: RunProgress) -> None:
        self._cpu_count = cpu_count
        self._progress = progress
        self._stop = threading.Event()
        self._active_gpus: list[int | None] = []  # the GPU index of each running job
        self._gpu_lock = threading.Lock()
        self._fork_servers = ExitStack()
        self._sandboxes: dict[object, Sandbox] = {}  # runs of the same code share a fork server

    def close(self) -> None:
        self._fork_servers.close()

    def prepare_model(self, model_fields: dict[str, Any], sandbox: Sandbox) -> PreparedModel:
        key = (compute_digest(model_fields["model"]), sandbox)
        if key not in self._sandboxes:
            self._sandboxes[key] = self._fork_servers.enter_context(
                attach_fork_server(sandbox, model_fields["task"])
            )
        model = prepare_model(model_fields, self._sandboxes[key], self._stop)
        self._sandboxes[key] = model.sandbox
        return model

    def run(self, runs: Sequence[RunState], concurrency: int) -> None:
        executor = ThreadPoolExecutor(concurrency)
        thread_count = max(1, self._cpu_count // concurrency)

        def execute_job(job: Job, model: PreparedModel) -> JobResult:
            with self._reserve_gpu(model.gpu_indices if concurrency > 1 else []) as gpu_index:
                job = replace(job, sandbox=job.sandbox.assign_resources(thread_count, gpu_index))
                return job.execute(self._stop, partial(self._progress.update_job, job.name))

        try:
            execute_jobs(
                runs,
                lambda job, model: executor.submit(execute_job, job, model),
                lambda futures: wait(futures, return_when=FIRST_COMPLETED).done.pop(),
                self._progress,
            )
        finally:
            self._stop.set()
            executor.shutdown(cancel_futures=True)

    @contextmanager
    def _reserve_gpu(self, gpu_indices: Sequence[int | None]) -> Iterator[int | None]:
        """Yield the index that has the fewest running jobs, or None if there are no indices."""
        with self._gpu_lock:
            gpu_index = min(gpu_indices, key=self._active_gpus.count, default=None)
            self._active_gpus.append(gpu_index)
        try:
            yield gpu_index
        finally:
            self._active_gpus.remove(gpu_index)


class ClusterPool:
    """A pool on a dask cluster. `timeout_seconds` limits the wait for a usable dask worker."""

    def __init__(
        self, client: Any, needs_gpu: bool, timeout_seconds: float | None, progress: RunProgress
    ) -> None:
        import distributed

        self._client = client
        self._needs_gpu = needs_gpu
        self._timeout_seconds = timeout_seconds
        self._progress = progress
        resources = {"GPU": 1} if needs_gpu else None
        self._executor = client.get_executor(pure=False, resources=resources)
        self._stop = distributed.Event()

    def close(self) -> None:
        self._stop.set()
        self._executor.shutdown(wait=False)

    def prepare_model(self, model_fields: dict[str, Any], sandbox: Sandbox) -> PreparedModel:
        future = self._executor.submit(_prepare_remotely, model_fields, sandbox, self._stop)
        return self._wait_for_next([future]).result()

    def run(self, runs: Sequence[RunState], concurrency: int) -> None:
        def submit_job(job: Job, model: PreparedModel) -> Future[JobResult]:
            return self._executor.submit(_execute_remotely, job, self._stop)

        execute_jobs(runs, submit_job, self._wait_for_next, self._progress)

    def _wait_for_next(self, futures: Collection[Future[ValueT]]) -> Future[ValueT]:
        """Return a finished future. Missing dask workers may still be in a batch queue."""
        last_worker_time = time.monotonic()
        last_reminder_time = -float("inf")
        while not (finished := wait(futures, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done):
            now = time.monotonic()
            address = self._client.scheduler.address
            resources = _list_worker_resources(self._client)
            if any("GPU" in names or not self._needs_gpu for names in resources):
                last_worker_time = now
            elif now - last_worker_time > (self._timeout_seconds or float("inf")):
                raise WormbenchError(
                    f"The scheduler at {address} has had no workers for "
                    f"{self._timeout_seconds:g} s. Start one (dask worker {address}), or raise "
                    "`time_limit=...`."
                )
            elif now - last_reminder_time > REMINDER_INTERVAL_SECONDS:
                last_reminder_time = now
                self._progress.log_message(
                    f"The scheduler has no workers. Waiting for one: dask worker {address}"
                )
        from distributed import KilledWorker

        future = finished.pop()
        if isinstance(future.exception(), KilledWorker):
            raise WormbenchError(
                "A fold's dask worker died on every attempt. Check the workers' logs and memory."
            )
        return future


@contextmanager
def connect_to_cluster(
    address: str, needs_gpu: bool, timeout_seconds: float | None, progress: RunProgress
) -> Iterator[Pool]:
    """Yield a pool on the dask scheduler at `address`."""
    with explain_missing_extras():
        import distributed
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError):
        raise WormbenchError(
            f"No dask scheduler answers at {address}. Start one, or check the address."
        ) from None
    with client, warnings.catch_warnings():
        # Each job carries its fold's data, because no shared filesystem is assumed.
        warnings.filterwarnings("ignore", "Sending large graph")
        resources = _list_worker_resources(client) if needs_gpu else []
        if resources and not any("GPU" in names for names in resources):
            raise WormbenchError("No dask worker offers a GPU. Start them with: --resources GPU=1")
        with closing(ClusterPool(client, needs_gpu, timeout_seconds, progress)) as pool:
            yield pool


def execute_jobs(
    runs: Sequence[RunState],
    submit_job: Callable[[Job, PreparedModel], Future[JobResult]],
    wait_for_next: Callable[[Collection[Future[JobResult]]], Future[JobResult]],
    progress: RunProgress,
) -> None:
    """Submit the jobs that have no stored result, and give every result to its run."""
    pending_jobs = []
    reused_count = 0
    for run in runs:
        for job in run.create_jobs():
            if stored_result := job.load_result():
                run.add_job_result(job, stored_result)
                reused_count += 1
            else:
                pending_jobs.append((run, job))
    with progress.track_jobs(len(pending_jobs), reused_count):
        futures = {submit_job(job, run.model): (run, job) for run, job in pending_jobs}
        while futures:
            future = wait_for_next(futures)
            run, job = futures.pop(future)
            try:
                job_result = future.result()
                job.save_fit(job_result)
                run.add_job_result(job, job_result)
            except WormbenchError as error:
                raise type(error)(f"{job.label}: {error}") from None
            job.save_outputs(job_result)
            progress.finish_job(job.name, job.label, job_result.seconds)


def _list_worker_resources(client: Any) -> list[dict[str, float]]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [worker["resources"] for worker in workers.values()]


def _prepare_remotely(
    model_fields: dict[str, Any], sandbox: Sandbox, stop: StopEvent
) -> PreparedModel:
    with attach_fork_server(sandbox, model_fields["task"]) as forking_sandbox:
        model = prepare_model(model_fields, forking_sandbox, stop)
    return replace(model, sandbox=detach_fork_server(model.sandbox))


def _execute_remotely(job: Job, stop: StopEvent) -> JobResult:
    with attach_fork_server(job.sandbox, job.model_fields["task"]) as forking_sandbox:
        return replace(job, sandbox=forking_sandbox).execute(stop)
