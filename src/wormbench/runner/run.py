"""Execute runs on any task: prepare the models, plan their fits, and share one pool of workers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from wormbench.atlas.graph import Graph
from wormbench.core.results import Result
from wormbench.core.seeds import MAX_SEEDS
from wormbench.core.task_registry import find_task
from wormbench.errors import (
    RunInterruptedError,
    RunKeyboardInterrupt,
    WormbenchError,
    describe_error,
    explain_missing_extras,
    format_name_list,
)
from wormbench.io.files import PathLike, check_writable, compute_digest
from wormbench.runner import run_cache
from wormbench.runner.environment import compute_harness_digest, count_cpus
from wormbench.runner.options import RunOptions, build_model_fields, requests_gpu
from wormbench.runner.plan import RunConfig, RunPlan, build_validation_plan
from wormbench.runner.pool import LocalPool, Pool, connect_to_cluster
from wormbench.runner.prepared_model import PreparedModel
from wormbench.runner.progress import RunProgress
from wormbench.runner.run_state import RunState
from wormbench.runner.sandbox.apptainer import ApptainerSandbox, is_apptainer_image
from wormbench.runner.sandbox.base import CONTAINER_TIMEOUT_SECONDS, Sandbox
from wormbench.runner.sandbox.local import LocalSandbox


@dataclass(frozen=True)
class Run:
    """One model with one graph and one set of settings.

    `out` is the path for its predictions. `options` are task-specific, such as `features`.
    """

    model: str | type
    graph: Graph | PathLike | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    out: PathLike | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def expand_seeds(self, count: int) -> list["Run"]:
        """Return `count` copies of this run with consecutive seeds, starting at its `seed`."""
        if type(count) is not int or not 1 <= count <= MAX_SEEDS:
            raise WormbenchError(
                f"`seeds=...` takes how many seeds to run, from 1 to {MAX_SEEDS}; got {count!r}."
            )
        if count > 1 and self.out:
            raise WormbenchError(
                "Each seed has its own predictions. Drop `out=...` or `seeds=...`."
            )
        first_seed = self.settings.get("seed", 0)
        if type(first_seed) is not int:
            return [self]  # `build_model_fields` reports the invalid seed
        seeds = range(first_seed, first_seed + count)
        return [replace(self, settings={**self.settings, "seed": seed}) for seed in seeds]


def execute_runs(
    task: str, runs: Sequence[Run], benchmark: Any, folds: Iterable[int] | None, options: RunOptions
) -> list[Result]:
    """Execute `runs` on one pool, and return their results in the same order."""
    if not runs:
        raise WormbenchError("There is nothing to run. Give at least one model.")
    for run in runs:
        if run.out:
            check_writable(run.out)
    selected_folds = None if folds is None else list(folds)
    model_fields = [build_model_fields(task, run.model, run.settings) for run in runs]
    progress = RunProgress(options.progress)
    needs_gpu = any(map(requests_gpu, model_fields))
    with _create_pool(options, needs_gpu, progress) as pool, ExitStack() as locks:
        models = _prepare_models(pool, model_fields, options)
        plans = [
            _build_plan(task, run, model, benchmark, selected_folds, options)
            for run, model in zip(runs, models, strict=True)
        ]
        harness_digest = compute_harness_digest()
        states = []
        for model, plan in zip(models, plans, strict=True):
            cached_run = _find_cached_run(model, plan, options, progress)
            directory = _acquire_directory(model, plan, options, harness_digest, progress)
            locks.callback(directory.lock.release)
            directory.write_status("unfinished")
            states.append(RunState(model, plan, directory, options, harness_digest, cached_run))
        job_count = sum(len(plan.fit_specs) for plan in plans)
        concurrency = min(
            options.get_concurrency(job_count, len(model.gpu_indices)) for model in models
        )
        try:
            pool.run(states, concurrency)
            results = [state.build_result() for state in states]
        except BaseException as error:
            _raise_interruption(error, states, options)
        for state, result in zip(states, results, strict=True):
            state.directory.write_status("finished")
            progress.log_message(f"{result.label}: weights and logs are in {state.directory.path}")
        return results


def _create_pool(
    options: RunOptions, needs_gpu: bool, progress: RunProgress
) -> AbstractContextManager[Pool]:
    if options.debug:
        from wormbench.runner.debug_pool import DebugPool

        return closing(DebugPool())
    if options.scheduler:
        return connect_to_cluster(options.scheduler, needs_gpu, options.time_limit, progress)
    return closing(LocalPool(count_cpus(), progress))


def _create_sandbox(model_fields: Mapping[str, Any], options: RunOptions) -> Sandbox:
    if not options.image:
        return LocalSandbox(timeout_seconds=options.time_limit)
    if "class" in model_fields["model"]:
        raise WormbenchError(
            "With an image, name the model: package.module:Class or file.py:Class."
        )
    image = os.fspath(options.image)
    timeout_seconds = options.time_limit or CONTAINER_TIMEOUT_SECONDS
    use_gpu = requests_gpu(model_fields)
    if is_apptainer_image(image):
        return ApptainerSandbox(image, timeout_seconds, options.memory, use_gpu)
    with explain_missing_extras():
        from wormbench.runner.sandbox.docker import DEFAULT_MEMORY, DockerSandbox
    return DockerSandbox(image, timeout_seconds, options.memory or DEFAULT_MEMORY, use_gpu)


def _prepare_models(
    pool: Pool, model_fields: Sequence[dict[str, Any]], options: RunOptions
) -> list[PreparedModel]:
    """Return one prepared model per item. Equal items are prepared once."""
    digests = [compute_digest(fields) for fields in model_fields]
    models = {
        digest: pool.prepare_model(fields, _create_sandbox(fields, options))
        for digest, fields in dict(zip(digests, model_fields, strict=True)).items()
    }
    return [models[digest] for digest in digests]


def _build_plan(
    task_name: str,
    run: Run,
    model: PreparedModel,
    benchmark: Any,
    folds: list[int] | None,
    options: RunOptions,
) -> RunPlan:
    """Check that the task supports what the model requires, and return the run's plan."""
    task = find_task(task_name)
    metadata = task.metadata
    if run.graph is not None and not (model.uses_graph and metadata.supports_graphs):
        raise WormbenchError(
            f"{model.name} does not use a graph. Drop `graph=...`, or give it uses_graph = True."
        )
    if model.is_streaming and not metadata.supports_streaming:
        raise WormbenchError(f"{model.name} has no predict method, which this task needs.")
    if model.uses_behaviour and not metadata.supports_behaviour:
        raise WormbenchError(f"{model.name} uses behaviour, which this task does not give.")
    if folds is not None and not metadata.has_folds:
        raise WormbenchError("This task has one split, and no folds to choose from.")
    config = RunConfig(
        model_name=model.name,
        folds=folds,
        probes=options.probes,
        graph=run.graph or ("connectome" if model.uses_graph else "none"),
        output_path=run.out,
        streaming=model.is_streaming,
        context=model.context,
        behaviour=model.uses_behaviour,
    )
    if options.validate:
        return build_validation_plan(task, benchmark, config, **run.options)
    return task.build_plan(benchmark, config, **run.options)


def _describe_training_inputs(model: PreparedModel, plan: RunPlan) -> dict[str, Any]:
    """Return the values that a cached fit must share with a run that reuses it."""
    return {
        "model": model.name,
        "data or graph": compute_digest([plan.cache_key, plan.graph and plan.graph.digest]),
        "settings": model.fields["settings"],
        "image": bool(model.sandbox.image),  # a container's state is loaded only in a container
    }


def _find_cached_run(
    model: PreparedModel, plan: RunPlan, options: RunOptions, progress: RunProgress
) -> run_cache.CachedRun | None:
    """Return the run that `options.fits` names, after checking that its inputs match."""
    if not options.fits:
        return None
    cached_run = run_cache.find_run(options.fits, model.fields["seed"])
    run_name = cached_run.path.name
    for key, expected in _describe_training_inputs(model, plan).items():
        if cached_run.metadata.get("trained_on", {}).get(key) != expected:
            raise WormbenchError(
                f"{run_name} differs from this run in its {key}. Use `fits=...` with the same "
                "arguments as before."
            )
    fit_names = run_cache.list_fit_names(cached_run.path)
    if missing_names := [spec.name for spec in plan.fit_specs if spec.name not in fit_names]:
        progress.log_message(
            f"{run_name} has no fit of {format_name_list(missing_names, 10)}, which will be "
            "trained."
        )
    return cached_run


def _acquire_directory(
    model: PreparedModel,
    plan: RunPlan,
    options: RunOptions,
    harness_digest: str,
    progress: RunProgress,
) -> run_cache.RunDirectory:
    """Lock a reusable run directory, or a new one.

    Not every input of a user's model can be observed, so its work is reused only with `resume`.
    """
    reusable_statuses: tuple[run_cache.RunStatus, ...] = ("unfinished",) if options.resume else ()
    has_known_inputs = model.is_baseline or model.sandbox.image
    if has_known_inputs and not (options.fresh or options.debug or options.fits):
        reusable_statuses = ("unfinished", "finished")
    reference = model.fields["model"]
    model_id = [reference["name"], reference.get("file"), model.sent_code_digest]
    cache_key = compute_digest(
        [
            {**model.fields, "model": model_id},
            [harness_digest, str(model.description.get("environment")), model.sandbox.image],
            plan.cache_key,
            plan.graph and [plan.graph.name, plan.graph.digest],
            plan.guarantee,
            options.debug,
            bool(options.fits),
        ]
    )
    metadata = {
        "model": model.fields,
        "trained_on": _describe_training_inputs(model, plan),
        "environment": model.variable_digests,
    }
    directory = run_cache.acquire_directory(
        model.name, cache_key, metadata, model.source, reusable_statuses, progress.log_message
    )
    if options.resume and not (directory.path / run_cache.RUN_FILE).exists():
        progress.log_message(
            f"{model.name} starts from the beginning: no interrupted run has the same code, "
            "files, libraries, environment, settings and data."
        )
    return directory


def _raise_interruption(
    error: BaseException, states: Sequence[RunState], options: RunOptions
) -> NoReturn:
    """Raise the typed error that tells front ends what can be reused, or re-raise a bug."""
    is_intact = [state.record_failure(error) for state in states]
    resumable = all(is_intact) and not (options.debug or options.fits)
    path = states[0].directory.path
    run_name = path.name if len(states) == 1 and run_cache.list_fit_names(path) else None
    failure = error
    if resumable and isinstance(error, KeyboardInterrupt):
        failure = RunKeyboardInterrupt()
    elif (resumable or run_name) and isinstance(error, WormbenchError | OSError):
        failure = RunInterruptedError(describe_error(error), run_name=run_name, resumable=resumable)
    # The notes are for a traceback. Front ends read the fields.
    if resumable:
        failure.add_note("Finished folds are kept. To finish the run, call it with resume=True.")
    if run_name:
        failure.add_note(f"To try a corrected model without training, pass fits={run_name!r}.")
    if failure is error:
        raise error
    raise failure from error
