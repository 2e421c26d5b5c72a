"""The forecast task and its model interface.

Methods import their implementation lazily, so that a command or a worker loads only what it uses.
In shapes, T is the number of frames and K the number of neurons.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from wormbench.core.task import FileGuard, Task, TaskMetadata, TaskOption, TaskReport
from wormbench.errors import WormbenchError

if TYPE_CHECKING:
    import click
    import numpy as np
    from numpy.typing import ArrayLike

    from wormbench.core.results import Result
    from wormbench.io.files import PathLike
    from wormbench.runner.plan import RunConfig, RunPlan
    from wormbench.tasks.forecast.training_set import TrainingSet
    from wormbench.worms.benchmark import Benchmark


@runtime_checkable
class Model(Protocol):
    """A model that forecasts a whole recording in one call.

    With `uses_behaviour = True`, `predict` or `step` gets a third array, `behaviour`. It has a
    column for each of `train.behaviours`, and NaN where there is no sample.
    """

    def fit(self, train: TrainingSet) -> object:
        """Learn from one fold's training animals."""

    def predict(self, x: np.ndarray, mask: np.ndarray) -> ArrayLike:
        """Map (T, K) to (T, K). Row t forecasts row t + horizon, from rows 0 to t only."""


@runtime_checkable
class StreamingModel(Protocol):
    """A model that gets one frame at a time, and so cannot look ahead.

    It may have a method `reset()`, which is called before the first frame. With an attribute
    `context = N`, `step` gets the last N frames, as (B, N, K), padded and masked at the start.
    """

    def fit(self, train: TrainingSet) -> object:
        """Learn from one fold's training animals."""

    def step(self, x: np.ndarray, mask: np.ndarray) -> ArrayLike:
        """Map frame t of B animals, (B, K), to the forecast of frame t + horizon, (B, K)."""


class ForecastTask(Task["Benchmark"]):
    metadata = TaskMetadata(
        title="Forecast",
        question="Forecast the activity of worm neurons, in animals that the model never saw.",
        measure="R²",
        units="animals",
        submission="an .npz with one (T, K) array per animal id",
        export_help=(
            "Write benchmark.npz and benchmark_meta.json, in the format of the original paper."
        ),
        data_help="A dataset directory or Hub id. Default: $WORMBENCH_DATA, else ./wormbench.",
        statuses={
            "self-reported": (
                "only its predictions were scored, which cannot show that they are causal"
            ),
            "suspect": "the predictions use their targets, later frames or the zero sum",
            "checked": "we ran the model, and its tests found no look ahead",
        },
        model_entry_point_group="wormbench.models",
        metric_name="masked_r2",
        has_folds=True,
        supports_graphs=True,
        supports_behaviour=True,
        has_probes=True,
        supports_streaming=True,
        supports_study=True,
        breakdowns=("animal", "neuron", "condition", "fold"),
        key_references=("baseline/ridge-connectome", "baseline/persistence"),
        seed_sd=(0.0023,),
        options=(
            TaskOption(
                "horizon", "Frames ahead. Default: the dataset's own, 4 if official.", kind=int
            ),
            TaskOption(
                "test_data",
                "Train on all of --data, and test on this dataset, matching neurons by name.",
            ),
        ),
        is_main=True,
    )

    @cached_property
    def report(self) -> TaskReport[Benchmark]:
        from wormbench.tasks.forecast.report import ForecastReport

        return ForecastReport()

    def load_benchmark(self, data: PathLike | None, **options: Any) -> Benchmark:
        from wormbench.worms.storage.reader import load

        return load(data, **options)

    def score_predictions(self, predictions: Any, benchmark: Benchmark, **options: Any) -> Result:
        from wormbench.tasks.forecast.scoring import score

        return score(predictions, benchmark, **options)

    def build_plan(self, benchmark: Benchmark, config: RunConfig, **options: Any) -> RunPlan:
        from wormbench.tasks.forecast.plan import build_plan

        return build_plan(benchmark, config, **options)

    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> TrainingSet:
        from wormbench.tasks.forecast.training_set import unpack_training_set

        return unpack_training_set(description, arrays, **run_fields)

    def export_inputs(self, benchmark: Benchmark, output_path: Path) -> list[Path]:
        from wormbench.worms.storage.npz_export import export_npz

        return export_npz(benchmark, output_path)

    def apply_load_options(self, benchmark: Benchmark, **options: Any) -> Benchmark:
        from wormbench.worms.variants import change_horizon

        if options.get("test_data"):
            raise WormbenchError(
                "`test_data` cannot be applied to a loaded benchmark. Pass it to load()."
            )
        return change_horizon(benchmark, options.get("horizon"))

    def get_validation_benchmark(self, benchmark: Benchmark, fold: int) -> Benchmark:
        from wormbench.worms.splits import build_validation_benchmark

        return build_validation_benchmark(benchmark, fold)

    def get_sample_benchmark(self, benchmark: Benchmark | None) -> Benchmark:
        from wormbench.worms.sample import build_sample_benchmark

        # Marked causal, because recordings this short cannot show a use of the zero sum.
        return replace(build_sample_benchmark(benchmark), causal=True)

    def get_file_guard(self, test_units: Collection[str]) -> FileGuard:
        from wormbench.worms.guard import build_worm_file_guard

        return build_worm_file_guard(test_units)

    def import_worker_modules(self) -> None:
        from wormbench.tasks.forecast import training_set  # noqa: F401
        from wormbench.worms import guard  # noqa: F401

    def merge_folds(self, results: Sequence[Result]) -> Result:
        from wormbench.tasks.forecast.results import merge_folds

        return merge_folds(results)

    def get_published_results(self) -> Mapping[str, Callable[[], Result]]:
        from wormbench.tasks.forecast.results import get_published_results

        return get_published_results()

    def stage_dataset(self, benchmark: Benchmark, output_directory: Path, hub_id: str) -> None:
        from wormbench.worms.storage.writer import save_benchmark

        save_benchmark(benchmark, output_directory, hub_id)

    def get_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.forecast.commands import COMMANDS

        return COMMANDS

    def get_data_commands(self) -> Sequence[click.Command]:
        from wormbench.tasks.forecast.commands import DATA_COMMANDS

        return DATA_COMMANDS
