"""The classify task and its model interface.

Methods import their implementation lazily, so that a command or a worker loads only what it uses.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from wormbench.core.task import FileGuard, Task, TaskMetadata, TaskOption, TaskReport

if TYPE_CHECKING:
    import click
    import numpy as np

    from wormbench.core.results import Result
    from wormbench.core.stats import Comparison
    from wormbench.io.files import PathLike
    from wormbench.runner.plan import RunConfig, RunPlan
    from wormbench.tasks.classify.benchmark import Benchmark
    from wormbench.tasks.classify.training_set import TrainingSet


@runtime_checkable
class Model(Protocol):
    def fit(self, train: TrainingSet) -> object:
        """Learn from every neuron's features, and from the types of the training neurons."""

    def predict(self, neurons: Sequence[str]) -> Iterable[str]:
        """Return sensory, inter or motor for each of `neurons`."""


class ClassifyTask(Task["Benchmark"]):
    metadata = TaskMetadata(
        title="Neuron types",
        question="Tell sensory, inter and motor neurons apart.",
        measure="Accuracy",
        units="classes",
        submission="a table with the columns neuron and type",
        prediction_suffix=".csv",
        prediction_fields=("neuron", "type", "fold"),
        export_help="Write features.npz, and an example submission.",
        data_help=(
            "Needed only for activity. Default: $WORMBENCH_CLASSIFY_DATA, else "
            "./wormbench-classify."
        ),
        statuses={
            "suspect": "it seems to know the test types",
            "checked": "we ran the model, and its answers followed its training labels",
        },
        has_folds=True,
        supports_graphs=True,
        has_probes=True,
        is_weighted=True,
        measures=("accuracy", "f1"),
        seed_sd=(0.046, 0.05),
        options=(
            TaskOption(
                "split",
                "grouped keeps each class whole; holdouts are the paper's.",
                default="grouped",
                choices=("grouped", "stratified", "holdouts"),
            ),
            TaskOption(
                "neurons",
                "A feature, to keep only the neurons that it covers.",
                default="all",
                flags=("--covered-by",),
            ),
            TaskOption(
                "features",
                "spatial, connection, response, anatomy, degrees, activity or correlation, or "
                "several joined by +.",
                of="run",
                default="spatial",
            ),
        ),
    )

    @cached_property
    def report(self) -> TaskReport[Benchmark]:
        from wormbench.tasks.classify.report import ClassifyReport

        return ClassifyReport()

    def load_benchmark(self, data: PathLike | None, **options: Any) -> Benchmark:
        from wormbench.tasks.classify.benchmark import load

        return load(data, **options)

    def score_predictions(self, predictions: Any, benchmark: Benchmark, **options: Any) -> Result:
        from wormbench.tasks.classify.scoring import score

        return score(predictions, benchmark, **options)

    def build_plan(self, benchmark: Benchmark, config: RunConfig, **options: Any) -> RunPlan:
        from wormbench.tasks.classify.plan import build_plan

        return build_plan(benchmark, config, **options)

    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> TrainingSet:
        from wormbench.tasks.classify.training_set import unpack_training_set

        return unpack_training_set(description, arrays, **run_fields)

    def export_inputs(self, benchmark: Benchmark, output_path: Path) -> list[Path]:
        from wormbench.tasks.classify.submission import export_inputs

        return export_inputs(benchmark, output_path)

    def get_validation_benchmark(self, benchmark: Benchmark, fold: int) -> Benchmark:
        return replace(benchmark, validation_fold=fold)

    def get_file_guard(self, test_units: Collection[str]) -> FileGuard:
        from wormbench.io.dataset_reader import (
            find_nearby_manifest,
            has_columns,
            is_dataset_metadata,
            list_array_names,
        )

        def contains_neuron_types(path: Path) -> bool:
            return (
                path == Path(__file__).with_name("official.json")
                or bool(find_nearby_manifest(path, "classify.json"))
                or {"types", "test"} <= list_array_names(path)  # the export
                or has_columns(path, ["neuron", "class", "type"])
                or is_dataset_metadata(path)
            )

        return contains_neuron_types

    def import_worker_modules(self) -> None:
        from wormbench.io import dataset_reader  # noqa: F401
        from wormbench.tasks.classify import training_set  # noqa: F401

    def encode_output(self, output: Any) -> np.ndarray:
        from wormbench.tasks.classify.training_set import encode_types

        return encode_types(output)

    def merge_folds(self, results: Sequence[Result]) -> Result:
        from wormbench.tasks.classify.scoring import merge_folds

        return merge_folds(results)

    def compare_on_measure(
        self, first: Result, second: Result, measure: str
    ) -> tuple[str, Result, Result, Comparison]:
        from wormbench.tasks.classify.scoring import compare_f1, rescore_with_f1

        return (
            "macro F1",
            rescore_with_f1(first),
            rescore_with_f1(second),
            compare_f1(first, second),
        )

    def stage_dataset(self, benchmark: Benchmark, output_directory: Path, hub_id: str) -> None:
        from wormbench.tasks.classify.dataset import save_dataset

        save_dataset(benchmark.recorded_activity, output_directory, hub_id)

    def is_public(self, benchmark: Benchmark) -> bool:
        return benchmark.recorded_activity is None  # the atlas is public, but recordings may not be

    def get_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.classify.commands import COMMANDS

        return COMMANDS

    def get_data_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.classify.commands import DATA_COMMANDS

        return DATA_COMMANDS
