"""Run a study: score a graph and its null graphs with any model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from wormbench.atlas.graph import Graph
from wormbench.core.results import Result, Status
from wormbench.core.significance import compute_contrasts, select_group_pairs
from wormbench.core.task_registry import find_task, get_main_task_name
from wormbench.errors import InvalidSettingError, WormbenchError, validate_setting
from wormbench.harness import Harness
from wormbench.io.files import PathLike
from wormbench.runner.options import build_model_fields
from wormbench.runner.run import Run
from wormbench.runner.worker import model_loader
from wormbench.studies.permutation_test import (
    NULL_MODELS,
    GraphScorer,
    Study,
    compute_required_null_count,
    run_permutation_tests,
)
from wormbench.worms.benchmark import Benchmark
from wormbench.worms.storage.reader import load
from wormbench.worms.variants import change_horizon

BREAKDOWNS = ("neuron", "condition")
MIN_NULL_COUNT = 19  # fewer could never reach p = 0.05
MAX_NULL_COUNT = 10_000
DEFAULT_SWEEP_NULL_COUNT = 200
NULL_SEED_STRIDE = 2000  # between the first nulls of studies with consecutive seeds
RUN_BATCH_SIZE = 16  # the predictions of a batch are in memory together


@dataclass
class _GraphRunner:
    """Scores graphs with a full run each, and keeps the status and notes of those runs."""

    harness: Harness
    benchmark: Benchmark
    model: str | type
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    status: Status | None = None
    notes: list[str] = field(default_factory=list)

    def score_graphs(self, graphs: Sequence[Graph]) -> tuple[np.ndarray, np.ndarray]:
        """Return scores by animal and by neuron. Only the first graph's run is probed."""
        runs = [Run(self.model, graph, self.settings) for graph in graphs]
        results = self.harness.run_all(runs[:1], self.benchmark, **self.options)
        null_options = {**self.options, "probes": False}
        for start in range(1, len(runs), RUN_BATCH_SIZE):
            batch = runs[start : start + RUN_BATCH_SIZE]
            results += self.harness.run_all(batch, self.benchmark, **null_options)
        for result in results:
            self._record_status(result)
        animal_ids = [animal.id for animal in self.benchmark.animals]
        neuron_breakdowns = [result.breakdown.get("neuron", {}) for result in results]
        neurons = self.benchmark.neurons if neuron_breakdowns[0] else ()
        return (
            np.array([[result.per_unit[unit] for unit in animal_ids] for result in results]),
            np.array(
                [
                    [row.get(name, {}).get("r2", np.nan) for name in neurons]
                    for row in neuron_breakdowns
                ]
            ),
        )

    def _record_status(self, result: Result) -> None:
        """Keep the status and notes of the first suspect run, or else of the first run."""
        if self.status is None or (result.status == "suspect" and self.status != "suspect"):
            self.status = result.status
            self.notes = result.notes


def study(
    graph: Graph | PathLike = "connectome",
    benchmark: Benchmark | None = None,
    *,
    model: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
    horizon: int | None = None,
    nulls: int | None = None,
    rungs: Sequence[str] | None = None,
    by: str | Sequence[str] = (),
    control: str | None = None,
    task: str | None = None,
    **options: Any,
) -> Study:
    """Test whether a graph helps a model more than null graphs do.

    Args:
        graph: A built-in graph's name, a file, or a `Graph`.
        benchmark: The result of `load`. The default is `load()`.
        model: Any model that uses a graph.
        settings: The model's settings. `seed` also selects the null graphs.
        horizon: The number of frames ahead. The default is the benchmark's.
        nulls: The number of null graphs for each rung.
        rungs: The null models to test against. The default is all of the task's.
        by: `neuron` also tests each neuron, and `condition` compares conditions on the gain.
        control: The condition to compare the others with. By default, every pair is compared.
        task: The task's name, if it is not the main one.
        **options: The execution options of `run`.
    """
    benchmark = benchmark or load()
    settings = dict(settings or {})
    harness = Harness(task or get_main_task_name())
    metadata = harness.metadata
    model = model or metadata.study_model
    rungs = metadata.study_rungs if rungs is None else rungs
    breakdowns = [by] if isinstance(by, str) else by
    by_neuron = "neuron" in breakdowns
    by_condition = "condition" in breakdowns or control is not None
    model_fields = build_model_fields(harness.name, model, settings)
    if horizon is None:
        horizon = benchmark.horizon
    elif not metadata.supports_horizons:
        raise WormbenchError(f"The task {harness.name} has no horizon; got `horizon={horizon!r}`.")
    for breakdown in breakdowns:
        validate_setting("by", breakdown, choices=BREAKDOWNS)
    if by_condition:
        _validate_conditions(benchmark, control)
    # A sweep runs in this process, and trains on the benchmark's own animals.
    needs_full_runs = options.get("image") or options.get("scheduler") or benchmark.training
    sweep = None if needs_full_runs else _load_sweep(harness.name, model, model_fields)
    if nulls is None and sweep:
        test_count = len(benchmark.neurons) if by_neuron else 0
        nulls = max(DEFAULT_SWEEP_NULL_COUNT, compute_required_null_count(test_count))
    elif nulls is None:
        nulls = MIN_NULL_COUNT
    validate_setting("nulls", nulls, int, minimum=MIN_NULL_COUNT, maximum=MAX_NULL_COUNT)
    validate_setting("horizon", horizon, int, minimum=1)
    if not rungs or not set(rungs) <= set(metadata.study_rungs):
        valid_rungs = ", ".join(metadata.study_rungs)
        raise InvalidSettingError(
            f"The rungs are {valid_rungs}; got {list(rungs)}.",
            name="rungs",
            value=rungs,
            expected=f"one or more of {valid_rungs}",
        )
    graph = find_task(harness.name).get_graph(benchmark, graph)
    if not graph.neighbours[: len(benchmark.neurons)].any():
        raise WormbenchError(
            f"A study needs a graph with edges among the benchmark's neurons; got {graph.name}."
        )

    variant = change_horizon(benchmark, horizon)
    runner = _GraphRunner(harness, variant, model, settings, options)
    scorer: GraphScorer = partial(sweep, variant) if sweep else runner.score_graphs
    first_seed = model_fields["seed"] * NULL_SEED_STRIDE
    seeds = range(first_seed, first_seed + nulls)
    ordered_rungs = [rung for rung in NULL_MODELS if rung in rungs]
    measurements = run_permutation_tests(graph, variant, scorer, ordered_rungs, seeds, by_neuron)
    contrasts = []
    if by_condition:
        animals = measurements["animals"]
        gains = {animal_id: animal.gain for animal_id, animal in animals.items()}
        conditions = {animal.id: animal.condition for animal in benchmark.animals}
        contrasts = compute_contrasts(gains, conditions, control)
    result = Study(
        model=model_fields["model"]["name"],
        settings=settings,
        benchmark=benchmark.identity,
        horizon=horizon if metadata.supports_horizons else None,
        measure=metadata.measure,
        required_rung=metadata.study_rungs[-1],
        status=runner.status,
        notes=list(dict.fromkeys([*runner.notes, *benchmark.caveats])),
        conditions=contrasts,
        **measurements,
    )
    return _apply_limitation_to_neurons(result)


def _validate_conditions(benchmark: Benchmark, control: str | None) -> None:
    """Raise unless the animals' conditions can be compared, before any model runs."""
    if any(animal.session_conditions for animal in benchmark.animals):
        raise WormbenchError(
            "A study cannot compare conditions within an animal. Run the model with and "
            "without the graph, and compare the two results with `conditions`."
        )
    conditions = {animal.condition for animal in benchmark.animals if animal.condition}
    select_group_pairs(sorted(conditions), control)


def _apply_limitation_to_neurons(result: Study) -> Study:
    """Clear each neuron's `helps` if the study's design or status rules out that verdict."""
    if result.can_test_neurons:
        return result
    neurons = {name: replace(test, helps=False) for name, test in result.neurons.items()}
    return replace(result, neurons=neurons)


def _load_sweep(
    task_name: str, model: str | type, model_fields: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """Return the model's sweep, which scores many graphs without a run for each, or None.

    A sweep is an entry point with the model's name, in the group with `sweeps` for `models`.
    """
    group = model_loader.get_entry_point_group(task_name).replace("models", "sweeps")
    for entry_point in entry_points(group=group, name=str(model)):
        model_class = model_loader.find_class(model_fields["model"], task_name)
        instance = model_loader.build_model(model_class, model_fields["settings"])
        if getattr(instance, "can_be_swept", True):
            return partial(entry_point.load(), model=instance)
    return None
