"""The interface between a task and the runner: which fits to run, and how to evaluate them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from wormbench.atlas.graph import Graph
from wormbench.core.results import BenchmarkId, Result
from wormbench.core.task import Task, resolve_graph
from wormbench.errors import WormbenchError
from wormbench.io.files import PathLike, compute_digest
from wormbench.runner.protocol import Arrays, Message


class DisqualifiedError(WormbenchError):
    """The model failed a check, so no fold of the run may be reused."""


@dataclass(frozen=True)
class RunConfig:
    """The parameters of one run that a task needs to build its plan."""

    model_name: str
    folds: Sequence[int] | None = None  # the requested folds; None selects all
    probes: bool = True
    graph: Graph | PathLike = "none"
    output_path: PathLike | None = None  # of the predictions
    streaming: bool = False  # the model has `step` instead of `predict`
    context: int | None = None
    behaviour: bool = False  # the model has `uses_behaviour`

    def select_folds(self, available_folds: Sequence[int]) -> list[int]:
        """Return the requested folds in order, after checking that each exists."""
        selected_folds = sorted(set(available_folds if self.folds is None else self.folds))
        for fold in selected_folds:
            if fold not in available_folds:
                raise WormbenchError(
                    f"There is no fold {fold}. Choose from {list(available_folds)}."
                )
        if not selected_folds:
            raise WormbenchError("There is nothing to run. Give at least one fold.")
        return selected_folds

    def get_graph(self, benchmark: Any) -> Graph:
        """Return the run's graph. `benchmark` must have `neurons` and a method `graph(name)`."""
        return resolve_graph(benchmark, self.graph)


class ModelClient(Protocol):
    """A connection to a fitted model in a worker."""

    def __call__(
        self, request: Message, shape: tuple[int, ...], max_samples: int = 0
    ) -> np.ndarray:
        """Return the output, which must have `shape`. `max_samples` allows a leading axis."""


# Starts a copy of the fitted model that shares no state with other copies.
ModelClientFactory = Callable[[], AbstractContextManager[ModelClient]]


@dataclass(frozen=True)
class ModelOutputs:
    """What an evaluator collected from one fitted model."""

    outputs: list[np.ndarray]
    metadata: dict[str, Any] = field(default_factory=dict)  # plain JSON values


@dataclass(frozen=True)
class RequestEvaluator:
    """An evaluator that sends `requests` to one model copy in turn, and checks each shape."""

    requests: Sequence[Message]
    shapes: Sequence[tuple[int, ...]]
    max_samples: int = 0

    def __call__(self, create_client: ModelClientFactory) -> ModelOutputs:
        with create_client() as client:
            pairs = zip(self.requests, self.shapes, strict=True)
            return ModelOutputs(
                [client(request, shape, self.max_samples) for request, shape in pairs]
            )


def build_predict_request(**arguments: Any) -> Message:
    """Build a request that calls `predict` with these arrays and JSON values, in this order."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    fields = {name: value for name, value in arguments.items() if name not in arrays}
    return Message({"op": "predict", "arguments": list(arguments), **fields}, arrays)


@dataclass(frozen=True)
class FitSpec:
    """One fit and its evaluation. It is sent to cluster workers, so it must be picklable."""

    name: str  # of its directory, such as fold0
    training_data: tuple[dict[str, Any], Arrays]  # the arguments of `Task.unpack_training_set`
    evaluator: Callable[[ModelClientFactory], ModelOutputs]
    test_units: Sequence[str] = ()  # the argument of `Task.get_file_guard`
    fresh_copies: bool = True  # False lets the process that fitted the model predict too
    scored: bool = True  # False for a fit that is only a probe


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The fits of one run, and how to score their outputs."""

    fit_specs: Sequence[FitSpec]
    # Takes the outputs by fit name. It writes `RunConfig.output_path`, and may set "suspect".
    build_result: Callable[[Mapping[str, ModelOutputs]], Result]
    cache_key: Any  # JSON that changes whenever any input other than the model does
    # What passing this plan's checks shows, or None if the model is not checked.
    guarantee: str | None = None
    graph: Graph | None = None
    # The `sample_fingerprint` of each raw file of the benchmark, which no worker may open.
    source_fingerprints: Sequence[str] = ()
    # Called as soon as a fit's outputs arrive. It raises if they are unusable.
    validate_outputs: Callable[[FitSpec, ModelOutputs], None] = lambda fit_spec, outputs: None


def build_validation_plan(
    task: Task[Any], benchmark: Any, config: RunConfig, **task_options: Any
) -> RunPlan:
    """Return a plan that scores each fold's validation units, and never sends its test units."""
    has_folds = task.metadata.has_folds
    folds = config.select_folds(list(benchmark.folds)) if has_folds else [0]
    fold_benchmarks = {fold: task.get_validation_benchmark(benchmark, fold) for fold in folds}
    if config.output_path and len(folds) > 1:
        raise WormbenchError(
            f"Folds may validate on the same {task.metadata.units}, so `validate=True` with "
            "`out=...` takes one fold. Add `folds=[0]`."
        )
    plans = [
        task.build_plan(
            fold_benchmark, replace(config, folds=[fold] if has_folds else None), **task_options
        )
        for fold, fold_benchmark in fold_benchmarks.items()
    ]
    plan_by_fit_name = {spec.name: plan for plan in plans for spec in plan.fit_specs}

    def build_result(outputs: Mapping[str, ModelOutputs]) -> Result:
        result = _merge_fold_results(task, [plan.build_result(outputs) for plan in plans])
        return _mark_as_validation(result, benchmark.identity, folds)

    def validate_outputs(fit_spec: FitSpec, outputs: ModelOutputs) -> None:
        plan_by_fit_name[fit_spec.name].validate_outputs(fit_spec, outputs)

    return replace(
        plans[0],
        fit_specs=[spec for plan in plans for spec in plan.fit_specs],
        build_result=build_result,
        cache_key=["validation", *(plan.cache_key for plan in plans)],
        validate_outputs=validate_outputs,
    )


def _merge_fold_results(task: Task[Any], results: list[Result]) -> Result:
    if len(results) == 1:
        return results[0]
    merged = task.merge_folds(results)
    fold_rows = {fold: row for result in results for fold, row in result.breakdown["fold"].items()}
    return replace(
        merged,
        provenance=results[0].provenance,
        notes=list(dict.fromkeys(note for result in (merged, *results) for note in result.notes)),
        breakdown={**merged.breakdown, "fold": fold_rows},
    )


def _mark_as_validation(result: Result, benchmark_id: BenchmarkId, folds: list[int]) -> Result:
    """Give `result` a distinct benchmark digest, so that it never passes for a test result."""
    digest = compute_digest(
        [benchmark_id.digest, "validation", folds, sorted(result.per_unit), result.weights]
    )
    identity = BenchmarkId(f"{benchmark_id.name}-validation", False, digest, benchmark_id.simulated)
    return replace(result, benchmark=identity, status="validation", partial=False)
