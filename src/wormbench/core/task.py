"""Base classes of tasks. docs/adding-a-task.md is the guide.

Every worker and every command imports this module, so it imports NumPy only on demand.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from wormbench.errors import WormbenchError

if TYPE_CHECKING:
    import click
    import numpy as np
    from matplotlib.axes import Axes

    from wormbench.atlas.graph import Graph
    from wormbench.core.results import BenchmarkId, Result
    from wormbench.core.stats import Comparison
    from wormbench.core.training_set import BaseTrainingSet
    from wormbench.io.files import PathLike
    from wormbench.report.components import ExplorerView, Finding, ReferenceLabels, SubmissionGuide
    from wormbench.report.tables import Table
    from wormbench.runner.plan import RunConfig, RunPlan


# Returns True for a file that the model must not open.
FileGuard = Callable[[Path], bool]


class HasIdentity(Protocol):
    """The one attribute that every benchmark must have."""

    @property
    def identity(self) -> BenchmarkId: ...


BenchmarkT = TypeVar("BenchmarkT", bound=HasIdentity)


@dataclass(frozen=True)
class TaskOption:
    """A task-specific option: a keyword argument in Python, and a flag of the task's commands."""

    name: str
    help: str
    # The function that takes it. `run` takes the options of `score` too.
    of: Literal["load", "score", "run"] = "load"
    default: str | bool | int | None = None  # a bool makes it a switch
    choices: tuple[str, ...] = ()
    kind: type = str
    flags: tuple[str, ...] = ()  # its command-line spellings, if they differ from --name


@dataclass(frozen=True, kw_only=True)
class TaskMetadata:
    """The static description of a task: its texts, capabilities and options."""

    title: str
    question: str  # one sentence
    measure: str  # the headline score's name. Higher is better
    units: str  # the unit of resampling, in the plural
    submission: str  # a description of the predictions file
    prediction_suffix: str = ".npz"  # of the predictions that a run writes
    prediction_fields: tuple[str, ...] = ()  # their CSV header, or their arrays' fixed names
    export_help: str = "Write the inputs that a submission is made from."
    data_help: str = "A dataset directory or Hub id."
    statuses: Mapping[str, str] = field(default_factory=dict)  # descriptions, by status
    model_entry_point_group: str = ""  # default: wormbench.models.<task>
    metric_name: str | None = None  # the directory of its `evaluate` metric, under metric/
    has_folds: bool = False
    folds_split_units: bool = False  # a unit's score depends on which folds were run
    supports_graphs: bool = False
    supports_behaviour: bool = False  # passed to a model that has `uses_behaviour`
    has_probes: bool = False
    supports_streaming: bool = False  # models may have `step` instead of `predict`
    supports_study: bool = False  # requires the worm dataset as the benchmark
    study_model: str = "ridge"  # the default
    study_rungs: tuple[str, ...] = ("random", "degrees", "pairs", "lengths")
    supports_horizons: bool = True  # a study may ask for another horizon
    is_weighted: bool = False  # units differ in size, so results have `weights`
    breakdowns: tuple[str, ...] = ()  # the choices of --by
    measures: tuple[str, ...] = ()  # the choices of --measure, with the headline first
    key_references: tuple[str, ...] = ()  # shown after a run, beside the best references
    # For each measure, the sd over seeds of one fold's score, in the most variable baseline.
    seed_sd: tuple[float, ...] = ()
    options: tuple[TaskOption, ...] = ()
    is_main: bool = False  # its commands need no prefix, as in `wormbench run`

    def describe_status(self, status: str) -> str:
        """Return the description of a result status in this task."""
        checked = self.statuses.get("checked", "we fitted the model and requested its predictions")
        return {
            "published": "a figure from the literature",
            "self-reported": "its predictions were scored, which cannot show how they were made",
            "suspect": "it seems to use the test targets",
            "checked": checked,
            "verified": f"in isolated containers, {checked}",
            "validation": f"scored on validation {self.units}, for tuning; it is not a test result",
            **self.statuses,
        }[status]


def _reject_unknown_attributes(subclass: type, base: type) -> None:
    """Raise TypeError if `subclass` or a mixin defines a public name that `base` does not."""
    allowed_names = {*dir(base), *base.__annotations__}
    for name in dir(subclass):
        if not name.startswith("_") and name not in allowed_names:
            from difflib import get_close_matches

            matches = get_close_matches(name, allowed_names, n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise TypeError(
                f"{subclass.__name__}.{name} overrides nothing in {base.__name__}.{suggestion} "
                "The name of a helper must start with an underscore."
            )


class TaskReport(Generic[BenchmarkT]):
    """How a task's results appear in the terminal, the HTML report and the Space.

    Every method has a default. A subclass may define no other public name.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _reject_unknown_attributes(cls, TaskReport)

    def format_headline(self, result: Result) -> list[tuple[str, str]] | None:
        """Return the (label, text) lines that state the score, or None for the standard line."""
        return None

    def format_credits(self, result: Result) -> str:
        """Return the data credits for the HTML report."""
        return ""

    def build_tables(self, result: Result) -> list[Table]:
        """Return the tables that follow the summary."""
        return []

    def build_breakdown(self, result: Result, by: str) -> Table:
        """Return the table for `by`, which is one of `metadata.breakdowns`."""
        raise NotImplementedError(f"metadata.breakdowns has {by!r}, so override build_breakdown.")

    def compute_comparisons(self, result: Result) -> dict[str, Comparison]:
        """Return comparisons, by reference name, for a result that stores none."""
        return {}

    def draw_figures(
        self, result: Result, predictions: Any, benchmark: BenchmarkT | None
    ) -> Mapping[str, Axes | None]:
        """Return matplotlib axes by caption. `predictions` and `benchmark` may be None."""
        return {}

    def build_guide(self, benchmark: BenchmarkT, output_directory: Path) -> SubmissionGuide | None:
        """Write the Space's downloads and describe them, or return None to offer the export."""
        return None

    def build_explorer_view(
        self, result: Result, predictions: Path, benchmark: BenchmarkT, selection: Mapping[str, str]
    ) -> ExplorerView | None:
        """Return the Space's interactive chart for `selection`, the values of its controls."""
        return None

    def get_finding(self) -> Finding | None:
        """Return the conclusion on the official data, for the Space's home page."""
        return None

    def get_reference_labels(self) -> ReferenceLabels | None:
        """Return display names and links for the references on the leaderboard."""
        return None


class Task(ABC, Generic[BenchmarkT]):
    """A benchmark task. A subclass sets `metadata` and implements the five abstract methods.

    It may define no other public name, so a misspelt override raises TypeError. Where a method
    has `*args, **options`, an override may replace them with its own keyword parameters.
    """

    metadata: TaskMetadata

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _reject_unknown_attributes(cls, Task)

    @cached_property
    def report(self) -> TaskReport[BenchmarkT]:
        """Return the task's report. A subclass may assign one as a class attribute instead."""
        return TaskReport()

    @abstractmethod
    def load_benchmark(self, data: PathLike | None, *args: Any, **options: Any) -> BenchmarkT:
        """Load the benchmark from a dataset directory, a Hub id, or the default location."""

    @abstractmethod
    def score_predictions(
        self, predictions: Any, benchmark: BenchmarkT, *args: Any, **options: Any
    ) -> Result:
        """Score a submission. A task with folds must accept the option `partial`."""

    @abstractmethod
    def build_plan(
        self, benchmark: BenchmarkT, config: RunConfig, *args: Any, **options: Any
    ) -> RunPlan:
        """Return the fits of one run, and the function that scores their outputs."""

    @abstractmethod
    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> BaseTrainingSet:
        """Build the argument of `fit` in a worker. `run_fields` go to `BaseTrainingSet`."""

    @abstractmethod
    def export_inputs(self, benchmark: BenchmarkT, output_path: Path) -> list[Path]:
        """Write the plain files that a submission is made from, and return their paths."""

    def apply_load_options(self, benchmark: BenchmarkT, **options: Any) -> BenchmarkT:
        """Apply options of `load_benchmark` to a benchmark that is already loaded."""
        raise WormbenchError(
            f"The benchmark is already loaded. Pass {', '.join(options)} to load()."
        )

    def get_validation_benchmark(self, benchmark: BenchmarkT, fold: int) -> BenchmarkT:
        """Return the benchmark without `fold`'s test units, testing on its validation units."""
        raise WormbenchError("This task has no validation split. Drop `validate=True`.")

    def get_sample_benchmark(self, benchmark: BenchmarkT | None) -> BenchmarkT | None:
        """Return a small benchmark for `check`, or None to load the default dataset."""
        return benchmark

    def get_graph(self, benchmark: BenchmarkT, graph: Graph | PathLike) -> Graph:
        """Return the graph that a study tests."""
        return resolve_graph(benchmark, graph)

    def get_file_guard(self, test_units: Collection[str]) -> FileGuard | None:
        """Return a predicate for the files that hold `test_units`, which a model may not open."""
        return None

    def import_worker_modules(self) -> None:
        """Import the modules that workers load lazily, so that forked workers inherit them."""

    def encode_output(self, output: Any) -> np.ndarray:
        """Convert the return value of `predict` or `step` to a float array, in a worker."""
        from wormbench.core.tensors import as_array

        array = as_array(output)
        if array.dtype.kind not in "fiu":
            raise WormbenchError(
                f"predict returned {type(output).__name__} ({array.dtype}), not an array of "
                "numbers."
            )
        return array if array.dtype == "float32" else array.astype("float64")

    def merge_folds(self, results: Sequence[Result]) -> Result:
        """Merge the results of disjoint folds.

        The default concatenates their units, so each unit must lie in one fold. Each row of
        `breakdown["fold"]` must give the total number of folds as `of`.
        """
        from wormbench.core.stats import bootstrap_mean

        if len(results) == 1:
            return results[0]
        per_unit = dict(sorted(pair for result in results for pair in result.per_unit.items()))
        weights = {unit: size for result in results for unit, size in result.weights.items()}
        breakdown = {
            by: {name: row for result in results for name, row in result.breakdown[by].items()}
            for by in results[0].breakdown
        }
        fold_rows = breakdown["fold"].values()
        return replace(
            results[0],
            score=bootstrap_mean(per_unit, weights=weights),
            per_unit=per_unit,
            weights=weights,
            partial=any(row["of"] > len(fold_rows) for row in fold_rows),
            filled=sum(result.filled for result in results),
            comparisons={},
            breakdown=breakdown,
        )

    def select_folds(self, result: Result, folds: Collection[str]) -> Result:
        """Return the result that `folds` alone would give, if `metadata.folds_split_units`."""
        raise WormbenchError("These results cover different folds. Score both on the same folds.")

    def compare_on_measure(
        self, first: Result, second: Result, measure: str
    ) -> tuple[str, Result, Result, Comparison]:
        """Return a secondary measure's label, both results scored by it, and their difference."""
        raise NotImplementedError(
            f"metadata.measures has {measure!r}, so override compare_on_measure."
        )

    def compare_over_other_units(self, first: Result, second: Result) -> Mapping[str, Comparison]:
        """Return comparisons that resample other units, by unit name, allowing for seeds."""
        return {}

    def get_published_results(self) -> Mapping[str, Callable[[], Result]]:
        """Return a loader for each result from the literature, by reference name."""
        return {}

    def stage_dataset(self, benchmark: BenchmarkT, output_directory: Path, hub_id: str) -> None:
        """Write the dataset repository that `publish` uploads. The default is the export."""
        self.export_inputs(benchmark, output_directory)

    def is_public(self, benchmark: BenchmarkT) -> bool:
        """Return whether the data is public already, so that `publish` need not hide it."""
        return benchmark.identity.official

    def get_commands(self) -> Sequence[click.Command]:
        """Return additional commands for `wormbench TASK`."""
        return ()

    def get_data_commands(self) -> Sequence[click.Command]:
        """Return additional commands for `wormbench TASK data`."""
        return ()


def resolve_graph(benchmark: Any, graph: Graph | PathLike) -> Graph:
    """Load a name or path with `benchmark.graph`, and check the size against `neurons`."""
    resolved = benchmark.graph(graph) if isinstance(graph, str | os.PathLike) else graph
    if len(resolved.chem) != len(benchmark.neurons):
        raise WormbenchError(
            f"The graph must cover the {len(benchmark.neurons)} neurons, in order; "
            f"got {len(resolved.chem)}."
        )
    return resolved
