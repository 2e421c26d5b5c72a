"""Execute one job: fit a model in one worker, and evaluate copies of it in others."""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError, format_name_list, sanitize_text
from wormbench.io.files import CacheSubdirectory, atomic_writer, get_cache_directory, write_text
from wormbench.runner import journal
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.isolation.host import isolate_copy, isolate_fit
from wormbench.runner.plan import (
    DisqualifiedError,
    FitSpec,
    ModelClient,
    ModelClientFactory,
    ModelOutputs,
)
from wormbench.runner.protocol import Arrays, Message, ProtocolError, decode_arrays, encode_arrays
from wormbench.runner.sandbox.base import Connection, Sandbox, StopEvent, start_worker

STATE_FILE = "state.safetensors"
OUTPUTS_FILE = "outputs.safetensors"
RESULT_FILE = "outcome.json"
JOURNAL_FILE = "journal.jsonl"
FIT_LOG_FILE = "fit.log"
MAX_STATE_BYTES = 2 << 30
MAX_LIBRARIES = 500
FIT_PROGRESS_FRACTION = 0.95  # of a job's progress; evaluation is the remainder
DETERMINISM_TOLERANCE = 1e-5
SAVING_TOLERANCE = 1e-4
SCALAR_RESULT_FIELDS = ("device", "seconds", "trained", "deterministic")

ProgressCallback = Callable[[float], None]


@dataclass(frozen=True)
class JobResult:
    outputs: ModelOutputs
    device: str
    seconds: float
    trained: bool  # False if `fit` never read its training data
    deterministic: bool
    journal_entries: list[journal.Entry]
    state: Arrays = field(default_factory=dict)
    logs: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One fit and its evaluation. It is sent to cluster workers, so it must be picklable."""

    label: str
    run_name: str
    fit_spec: FitSpec
    sandbox: Sandbox
    model_fields: dict[str, Any]  # from `build_model_fields`
    initial_entries: list[journal.Entry]  # what building the model read when the run started
    cached_state: Arrays | None = None  # an earlier run's fit, which is loaded instead of fitting
    cached_directory: str | None = None  # of the job that `cached_state` comes from
    check_saving: bool = False
    check_determinism: bool = False  # fit again with another seed, if the model declares it
    model_package: str | None = None
    source_fingerprints: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"{self.run_name}/{self.fit_spec.name}"

    @property
    def directory(self) -> Path:
        return get_runs_directory() / self.name

    def load_result(self) -> JobResult | None:
        """Return the result of an earlier attempt, if it finished and its files are intact."""
        try:
            document = json.loads((self.directory / RESULT_FILE).read_bytes())
            decode_arrays((self.directory / STATE_FILE).read_bytes())
            arrays = decode_arrays((self.directory / OUTPUTS_FILE).read_bytes())
            outputs = [arrays[str(index)] for index in range(document["outputs"])]
            return JobResult(
                outputs=ModelOutputs(outputs, document["facts"]),
                journal_entries=[journal.Entry(*entry) for entry in document["touched"]],
                **{key: document[key] for key in SCALAR_RESULT_FIELDS},
            )
        except (OSError, ValueError, LookupError, TypeError, ProtocolError):
            return None

    def save_fit(self, result: JobResult) -> None:
        """Write the model state and the logs on this machine, wherever the job ran."""
        for name, content in {**result.logs, STATE_FILE: encode_arrays(result.state)}.items():
            _write_bytes(self.directory / name, content)

    def save_outputs(self, result: JobResult) -> None:
        """Write the files that mark the job as finished."""
        arrays = {str(index): output for index, output in enumerate(result.outputs.outputs)}
        _write_bytes(self.directory / OUTPUTS_FILE, encode_arrays(arrays))
        document = {
            **{key: getattr(result, key) for key in SCALAR_RESULT_FIELDS},
            "touched": result.journal_entries,
            "outputs": len(arrays),
            "facts": result.outputs.metadata,
        }
        write_text(self.directory / RESULT_FILE, json.dumps(document))

    def execute(self, stop: StopEvent, on_progress: ProgressCallback | None = None) -> JobResult:
        """Fit and evaluate the model. Setting `stop` kills the job's workers."""
        start_time = time.monotonic()
        session = _JobSession(self, stop)
        fit_reply, outputs = session.fit_and_evaluate(on_progress)
        seconds = time.monotonic() - start_time
        metadata = dict(outputs.metadata)
        if session.training_mode_modules:
            metadata["training_mode"] = sanitize_text(session.training_mode_modules)
        deterministic = fit_reply.fields.get("deterministic") is True
        if deterministic and self.check_determinism and self._depends_on_seed(outputs, stop):
            deterministic = False
            metadata["seed_dependent"] = True
        return JobResult(
            outputs=replace(outputs, metadata=metadata),
            device=sanitize_text(fit_reply.fields.get("device", "unknown"), 60),
            seconds=seconds,
            trained=fit_reply.fields.get("trained") is not False,
            deterministic=deterministic,
            journal_entries=session.update_journal(fit_reply),
            state=fit_reply.arrays,
            logs={path.name: path.read_bytes() for path in self.directory.glob("*.log")},
        )

    def _depends_on_seed(self, outputs: ModelOutputs, stop: StopEvent) -> bool:
        """Fit again with another seed, and return whether the outputs differ from `outputs`."""
        repeat = replace(
            self,
            fit_spec=replace(self.fit_spec, name=f"{self.fit_spec.name}-repeat"),
            model_fields={**self.model_fields, "seed": self.model_fields["seed"] ^ 1},
            check_saving=False,
            check_determinism=False,
        )
        try:
            repeated_outputs = repeat.execute(stop).outputs
        finally:
            (repeat.directory / STATE_FILE).unlink(missing_ok=True)  # it is no fit of this run
        shutil.rmtree(repeat.directory)
        pairs = zip(outputs.outputs, repeated_outputs.outputs, strict=True)
        return not all(_are_close(*pair, DETERMINISM_TOLERANCE) for pair in pairs)


class _JobSession:
    """The workers of one execution of a job, and the journal that they share."""

    def __init__(self, job: Job, stop: StopEvent) -> None:
        self._job = job
        self._stop = stop
        self._journal_path = job.directory / JOURNAL_FILE
        self._isolation = IsolationConfig(
            task=job.model_fields["task"],
            journal=str(self._journal_path),
            job_directory=str(job.directory),
            model_file=job.model_fields["model"].get("file"),
            model_package=job.model_package,
            test_units=list(job.fit_spec.test_units),
            source_fingerprints=list(job.source_fingerprints),
        )
        self.training_mode_modules = ""  # as a restored copy reported them

    def fit_and_evaluate(
        self, on_progress: ProgressCallback | None
    ) -> tuple[Message, ModelOutputs]:
        """Return the reply to `fit`, which holds the model state, and the evaluator's outputs."""
        job = self._job
        with ExitStack() as fit_resources:
            if job.cached_state is None:
                isolation = fit_resources.enter_context(isolate_fit(self._isolation))
                fit_worker = fit_resources.enter_context(
                    start_worker(job.sandbox, job.directory / FIT_LOG_FILE, self._stop, isolation)
                )
                fit_reply = self._request_fit(fit_worker, on_progress)
            else:
                job.directory.mkdir(parents=True, exist_ok=True)
                fit_worker = None
                fit_reply = Message({}, job.cached_state)
            self.update_journal(fit_reply)
            try:
                return fit_reply, self._evaluate(fit_reply.arrays, fit_worker, fit_resources)
            except BaseException:
                # Keep the fit, so that `fits` can try a corrected model without training.
                _write_bytes(job.directory / STATE_FILE, encode_arrays(fit_reply.arrays))
                raise

    def update_journal(self, reply: Message) -> list[journal.Entry]:
        """Append the libraries in `reply`, check the journal's consistency, and return it."""
        journal.append_entries(self._journal_path, parse_library_entries(reply))
        entries = journal.read_entries(self._journal_path)
        journal.check_consistency([*self._job.initial_entries, *entries])
        return entries

    def _request_fit(self, worker: Connection, on_progress: ProgressCallback | None) -> Message:
        description, arrays = self._job.fit_spec.training_data
        return worker.send_request(
            Message({"op": "fit", **self._job.model_fields, "data": description}, arrays),
            MAX_STATE_BYTES,
            on_progress and (lambda fraction: on_progress(FIT_PROGRESS_FRACTION * fraction)),
        )

    def _evaluate(
        self, state: Arrays, fit_worker: Connection | None, fit_resources: ExitStack
    ) -> ModelOutputs:
        """Run the evaluator on new workers, or on `fit_worker` if the fit spec allows that."""
        fit_spec = self._job.fit_spec
        start_copy = partial(self._start_copy, state)
        if fit_worker and self._job.check_saving:
            return _evaluate_with_saving_check(
                fit_spec, start_copy, partial(_request_output, fit_worker)
            )
        if fit_worker and not fit_spec.fresh_copies:
            return fit_spec.evaluator(partial(self._load_state, state, fit_worker))
        fit_resources.close()
        return fit_spec.evaluator(start_copy)

    @contextmanager
    def _start_copy(self, state: Arrays) -> Iterator[ModelClient]:
        job = self._job
        with (
            isolate_copy(self._isolation, Path(job.cached_directory or job.directory)) as isolation,
            start_worker(
                job.sandbox, job.directory / "predict.log", self._stop, isolation
            ) as worker,
            self._load_state(state, worker) as client,
        ):
            yield client

    @contextmanager
    def _load_state(self, state: Arrays, worker: Connection) -> Iterator[ModelClient]:
        request = Message({"op": "load", **self._job.model_fields}, state)
        self.update_journal(worker.send_request(request, max_bytes=0))
        yield partial(_request_output, worker, on_reply=self._record_training_mode)

    def _record_training_mode(self, reply: Message) -> None:
        module_names = reply.fields.get("training_mode")
        if isinstance(module_names, list) and module_names:
            self.training_mode_modules = format_name_list(map(str, module_names))


def get_runs_directory() -> Path:
    return get_cache_directory() / CacheSubdirectory.RUNS


def parse_library_entries(reply: Message) -> list[journal.Entry]:
    """Return journal entries for the library versions in an untrusted reply."""
    versions = reply.fields.get("libraries")
    if not isinstance(versions, dict):
        return []
    return [
        journal.Entry("library", sanitize_text(name, 60), sanitize_text(version, 60))
        for name, version in list(versions.items())[:MAX_LIBRARIES]
    ]


def _request_output(
    worker: Connection,
    request: Message,
    shape: tuple[int, ...],
    max_samples: int = 0,
    on_reply: Callable[[Message], None] | None = None,
) -> np.ndarray:
    """Send `request`, and return the output array after checking its dtype and shape."""
    # Twice the size of float64, so that a wrong shape is reported as such.
    max_bytes = 16 * math.prod(shape) * max(max_samples, 1) + (16 << 20)
    reply = worker.send_request(request, max_bytes)
    if on_reply:
        on_reply(reply)
    output = reply.arrays.get("output")
    if output is None or output.dtype.kind != "f":
        raise WormbenchError("The model's reply has no float array named output.")
    has_sample_axis = output.ndim == len(shape) + 1 and 1 <= len(output) <= max_samples
    sample_shape = output.shape[1:] if has_sample_axis else output.shape
    if sample_shape != shape:
        method = request.fields["op"]
        raise WormbenchError(f"{method} returned shape {output.shape}, and must return {shape}.")
    return output


def _evaluate_with_saving_check(
    fit_spec: FitSpec, start_copy: ModelClientFactory, fitted_client: ModelClient
) -> ModelOutputs:
    """Run the evaluator, and send its first request to the model that was never saved too."""
    is_checked = False

    @contextmanager
    def start_checked_copy() -> Iterator[ModelClient]:
        with start_copy() as restored_client:

            def request_output(*arguments: Any, **keywords: Any) -> np.ndarray:
                nonlocal is_checked
                output = restored_client(*arguments, **keywords)
                if not is_checked:
                    is_checked = True
                    expected = fitted_client(*arguments, **keywords)
                    repeated = fitted_client(*arguments, **keywords)
                    _check_restored_output(output, expected, repeated)
                return output

            yield request_output

    return fit_spec.evaluator(start_checked_copy)


def _check_restored_output(output: np.ndarray, expected: np.ndarray, repeated: np.ndarray) -> None:
    """Raise if `output` differs from `expected`, unless the model is stochastic."""
    is_deterministic = _are_close(expected, repeated, SAVING_TOLERANCE)
    if is_deterministic and not _are_close(output, expected, SAVING_TOLERANCE):
        raise DisqualifiedError(
            "The model's predictions change after it is saved and loaded. save_state() must return "
            "all that fit learned, and load_state(arrays) must restore all of it. In PyTorch, call "
            ".eval() after loading too."
        )


def _are_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def _write_bytes(path: Path, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)
