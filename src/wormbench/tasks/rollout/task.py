"""The rollout task and its model interface.

Methods import their implementation lazily, so that a command or a worker loads only what it uses.
Models work in normalised units.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from wormbench.core.task import FileGuard, Task, TaskMetadata, TaskOption, TaskReport

if TYPE_CHECKING:
    import click
    import numpy as np
    from numpy.typing import ArrayLike

    from wormbench.core.results import Result
    from wormbench.core.stats import Comparison
    from wormbench.io.files import PathLike
    from wormbench.runner.plan import RunConfig, RunPlan
    from wormbench.tasks.rollout.benchmark import Benchmark
    from wormbench.tasks.rollout.training_set import TrainingSet

RELEASE_FILE_NAMES = ("rollout.json", "data100_ba16.npy", "data-clean-all.parquet")


@runtime_checkable
class Model(Protocol):
    def fit(self, train: TrainingSet) -> object:
        """Learn from the chunks of the training sequences."""

    def predict(self, context: np.ndarray, steps: int) -> ArrayLike:
        """Forecast (B, steps, R) from a (B, 90, R) context. An axis of samples may come first."""


class RolloutTask(Task["Benchmark"]):
    metadata = TaskMetadata(
        title="Mouse rollouts",
        question="Forecast mouse widefield activity, far ahead.",
        measure="R²",
        units="sequences",
        submission="an .npz, or a wide CSV or Parquet table, in the recording's units",
        prediction_fields=("forecast",),
        export_help=(
            "Write the contexts to forecast from, as PATH if that is an .npz, else inside it."
        ),
        data_help=(
            "A directory or Hub id. Default: $WORMBENCH_ROLLOUT_DATA, else ./wormbench-rollout."
        ),
        statuses={
            "self-reported": (
                "only its forecasts were scored, which cannot show what they came from"
            ),
            "suspect": "the forecasts copy their targets",
            "checked": "we ran the model, and gave it only training data and contexts",
        },
        metric_name="rollout_skill",
        measures=("r2", "crps"),
        seed_sd=(0.010, 0.005),
        options=(
            TaskOption("short", "Forecast 90 steps instead of 720.", default=False),
            TaskOption(
                "realism", "The realism scores take some seconds.", of="score", default=True
            ),
        ),
    )

    @cached_property
    def report(self) -> TaskReport[Benchmark]:
        from wormbench.tasks.rollout.report import RolloutReport

        return RolloutReport()

    def load_benchmark(self, data: PathLike | None, **options: Any) -> Benchmark:
        from wormbench.tasks.rollout.reader import load

        return load(data, **options)

    def score_predictions(self, predictions: Any, benchmark: Benchmark, **options: Any) -> Result:
        from wormbench.tasks.rollout.scoring import score

        return score(predictions, benchmark, **options)

    def build_plan(self, benchmark: Benchmark, config: RunConfig, **options: Any) -> RunPlan:
        from wormbench.tasks.rollout.plan import build_plan

        return build_plan(benchmark, config, **options)

    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> TrainingSet:
        from wormbench.tasks.rollout.training_set import unpack_training_set

        return unpack_training_set(description, arrays, **run_fields)

    def export_inputs(self, benchmark: Benchmark, output_path: Path) -> list[Path]:
        from wormbench.tasks.rollout.submission import export_inputs

        return export_inputs(benchmark, output_path)

    def get_validation_benchmark(self, benchmark: Benchmark, fold: int) -> Benchmark:
        return replace(benchmark, is_validation=True)

    def get_sample_benchmark(self, benchmark: Benchmark | None) -> Benchmark:
        from wormbench.tasks.rollout.benchmark import build_sample_benchmark

        return build_sample_benchmark(benchmark)

    def get_file_guard(self, test_units: Collection[str]) -> FileGuard:
        return _is_release_file

    def import_worker_modules(self) -> None:
        from wormbench.tasks.rollout import training_set  # noqa: F401

    def compare_on_measure(
        self, first: Result, second: Result, measure: str
    ) -> tuple[str, Result, Result, Comparison]:
        from wormbench.core.significance import compare_results
        from wormbench.tasks.rollout.scoring import rescore_with_crps

        first = rescore_with_crps(first)
        second = rescore_with_crps(second)
        return "−CRPS", first, second, compare_results(first, second)

    def stage_dataset(self, benchmark: Benchmark, output_directory: Path, hub_id: str) -> None:
        from wormbench.tasks.rollout.writer import stage_dataset

        stage_dataset(benchmark, output_directory)

    def get_data_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.rollout.commands import DATA_COMMANDS

        return DATA_COMMANDS


def _is_release_file(path: Path) -> bool:
    """Recognise any release's files and exports, since they hold the scored sequences.

    The plan's `source_fingerprints` recognise this release's tensor and table under other names.
    """
    from wormbench.io.dataset_reader import has_columns, list_array_names

    key_columns = {"sequenceId", "itemPosition"}
    # In the export, a later context shows where an earlier rollout ends.
    if {"context", *key_columns} <= list_array_names(path):
        return True
    if path.suffix == ".arrow":  # the cache of `datasets`
        return has_columns(path, key_columns)
    if path.name == "tensor.npy":
        return (path.parent.parent / "rollout.json").is_file()
    return path.name in RELEASE_FILE_NAMES and path.is_file()
