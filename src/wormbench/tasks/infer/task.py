"""The infer task and its model interface.

Methods import their implementation lazily, so that a command or a worker loads only what it uses.
In shapes, T is the number of frames and K the number of neurons.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from wormbench.core.task import FileGuard, Task, TaskMetadata, TaskReport

if TYPE_CHECKING:
    import click
    import numpy as np
    from numpy.typing import ArrayLike

    from wormbench.atlas.graph import Graph
    from wormbench.core.results import Result
    from wormbench.core.stats import Comparison
    from wormbench.io.files import PathLike
    from wormbench.runner.plan import RunConfig, RunPlan
    from wormbench.tasks.infer.training_set import TrainingSet
    from wormbench.worms.benchmark import Benchmark


@runtime_checkable
class Model(Protocol):
    """A model that infers the hidden neurons of a whole recording in one call."""

    def fit(self, train: TrainingSet) -> object:
        """Learn from every animal, without the neurons in `train.hidden`."""

    def predict(self, x: np.ndarray, mask: np.ndarray) -> ArrayLike:
        """Map (T, K) to (T, K), for the same frames. Only the hidden columns are read."""


class InferTask(Task["Benchmark"]):
    metadata = TaskMetadata(
        title="Hidden neurons",
        question="Infer the activity of a class of worm neurons that was never recorded.",
        measure="R²",
        units="animals",
        submission="an .npz with one (T, K) array per animal id, inferred class by class",
        export_help="Write the recordings, and infer.npz with the folds, positions and wiring.",
        data_help="A dataset directory or Hub id. Default: $WORMBENCH_DATA, else ./wormbench.",
        statuses={
            "self-reported": (
                "only its traces were scored, which cannot show that a class was hidden"
            ),
            "suspect": "the inferred traces copy the recorded ones",
            "checked": "we ran the model, and never sent it the class that it was inferring",
        },
        metric_name="masked_r2",
        has_folds=True,
        folds_split_units=True,
        supports_graphs=True,
        supports_study=True,
        study_model="linear",
        study_rungs=("random", "degrees", "pairs", "lengths", "classes"),
        supports_horizons=False,
        seed_sd=(0.0053,),
        breakdowns=("class", "neuron", "animal"),
    )

    @cached_property
    def report(self) -> TaskReport[Benchmark]:
        from wormbench.tasks.infer.report import InferReport

        return InferReport()

    def load_benchmark(self, data: PathLike | None, **options: Any) -> Benchmark:
        from wormbench.tasks.infer.dataset import load

        return load(data, **options)

    def score_predictions(self, predictions: Any, benchmark: Benchmark, **options: Any) -> Result:
        from wormbench.tasks.infer.scoring import score

        return score(predictions, benchmark, **options)

    def build_plan(self, benchmark: Benchmark, config: RunConfig, **options: Any) -> RunPlan:
        from wormbench.tasks.infer.plan import build_plan

        return build_plan(benchmark, config, **options)

    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> TrainingSet:
        from wormbench.tasks.infer.training_set import unpack_training_set

        return unpack_training_set(description, arrays, **run_fields)

    def export_inputs(self, benchmark: Benchmark, output_path: Path) -> list[Path]:
        from wormbench.tasks.infer.dataset import export_inputs

        return export_inputs(benchmark, output_path)

    def get_sample_benchmark(self, benchmark: Benchmark | None) -> Benchmark:
        from wormbench.worms.sample import build_sample_benchmark

        return build_sample_benchmark(benchmark)

    def get_graph(self, benchmark: Benchmark, graph: Graph | PathLike) -> Graph:
        from wormbench.tasks.infer import dataset

        return dataset.graph(benchmark, graph)

    def get_file_guard(self, test_units: Collection[str]) -> FileGuard:
        from wormbench.worms.guard import build_worm_file_guard

        return build_worm_file_guard(test_units)

    def import_worker_modules(self) -> None:
        from wormbench.tasks.infer import training_set  # noqa: F401
        from wormbench.worms import guard  # noqa: F401

    def merge_folds(self, results: Sequence[Result]) -> Result:
        from wormbench.tasks.infer.results import merge_folds

        return merge_folds(results)

    def select_folds(self, result: Result, folds: Collection[str]) -> Result:
        from wormbench.tasks.infer.results import select_folds

        return select_folds(result, folds)

    def compare_over_other_units(self, first: Result, second: Result) -> Mapping[str, Comparison]:
        from wormbench.tasks.infer.results import compare_classes

        return {"classes": compare_classes(first, second)}

    def stage_dataset(self, benchmark: Benchmark, output_directory: Path, hub_id: str) -> None:
        from wormbench.worms.storage.writer import save_benchmark

        save_benchmark(benchmark, output_directory, hub_id)

    def get_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.infer.commands import COMMANDS

        return COMMANDS
