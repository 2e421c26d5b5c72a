"""An example task: from the first half of a recording, how smooth is each neuron in the second?

A neuron's smoothness is the correlation between its successive frames. The score is minus the
mean absolute error, so that higher is better.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import wormbench
from wormbench import Animal, Benchmark, WormbenchError, kit


def compute_smoothness(x: np.ndarray) -> np.ndarray:
    """Return each neuron's lag-1 autocorrelation, or NaN if it was not recorded."""
    centred = x - x.mean(axis=0)
    with np.errstate(invalid="ignore"):
        return (centred[1:] * centred[:-1]).sum(axis=0) / (centred**2).sum(axis=0)


def get_input(animal: Animal) -> np.ndarray:
    return animal.x[: len(animal.x) // 2]


def compute_target(animal: Animal) -> np.ndarray:
    return compute_smoothness(animal.x[len(animal.x) // 2 :])


def score_animal(prediction: np.ndarray, animal: Animal) -> float:
    target = compute_target(animal)
    if prediction.shape != target.shape or not np.isfinite(prediction).all():
        raise WormbenchError(f"{animal.id} needs {len(target)} finite values.")
    return -float(np.nanmean(np.abs(prediction - target)))


def build_fit_spec(benchmark: Benchmark, fold: int) -> kit.FitSpec:
    train_animals, test_animals = benchmark.split(fold)
    targets = np.array([compute_target(animal) for animal in train_animals])
    return kit.FitSpec(
        name=f"fold{fold}",
        training_data=({}, {"targets": targets}),
        evaluator=kit.RequestEvaluator(
            requests=[kit.build_predict_request(x=get_input(animal)) for animal in test_animals],
            shapes=[(len(benchmark.neurons),)] * len(test_animals),
        ),
        test_units=[animal.id for animal in test_animals],
    )


@dataclass(frozen=True, eq=False)
class TrainingSet(kit.BaseTrainingSet):
    DATA_FIELDS = ("targets",)

    targets: np.ndarray  # (animals, neurons)


class SmoothnessReport(kit.TaskReport[Benchmark]):
    def build_tables(self, result: kit.Result) -> list[kit.Table]:
        rows = [[animal_id, f"{score:.4f}"] for animal_id, score in result.per_unit.items()]
        return [kit.Table("By animal", ["Animal", "−MAE"], rows)]


class SmoothnessTask(kit.Task[Benchmark]):
    metadata = kit.TaskMetadata(
        title="Smoothness",
        question="Tell how smooth each neuron will be in the second half of a recording.",
        measure="−MAE",
        units="animals",
        submission="an .npz with one value for each neuron, under each animal's id",
        has_folds=True,
    )
    report = SmoothnessReport()

    def load_benchmark(self, data: Any) -> Benchmark:
        return wormbench.load(data)

    def export_inputs(self, benchmark: Benchmark, output_path: Path) -> list[Path]:
        path = output_path / "halves.npz"
        kit.write_archive(path, {animal.id: get_input(animal) for animal in benchmark.animals})
        return [path]

    def score_predictions(
        self, predictions: Any, benchmark: Benchmark, partial: bool = False, name: str = "file"
    ) -> kit.Result:
        if not isinstance(predictions, Mapping):
            with kit.open_archive(predictions) as archive:
                predictions = {key: archive.read(key) for key in archive.names}
        fold_count = len(benchmark.folds)
        folds = [fold for fold, ids in benchmark.folds.items() if predictions.keys() >= set(ids)]
        if len(folds) < (1 if partial else fold_count):
            raise WormbenchError("Some animals are missing. For whole folds, pass `partial=True`.")
        per_unit = {
            animal.id: score_animal(predictions[animal.id], animal)
            for animal in benchmark.animals
            if animal.fold in folds
        }
        return kit.Result(
            task="smoothness",
            model=name,
            benchmark=benchmark.identity,
            score=kit.bootstrap_mean(per_unit),
            per_unit=per_unit,
            status="self-reported",
            partial=len(folds) < fold_count,
            breakdown={"fold": {str(fold): {"of": fold_count} for fold in folds}},
        )

    def build_plan(self, benchmark: Benchmark, config: kit.RunConfig) -> kit.RunPlan:
        folds = config.select_folds(list(benchmark.folds))
        fit_specs = [build_fit_spec(benchmark, fold) for fold in folds]

        def build_result(outputs_by_fit: Mapping[str, kit.ModelOutputs]) -> kit.Result:
            predictions: dict[str, np.ndarray] = {}
            for spec in fit_specs:
                outputs = outputs_by_fit[spec.name].outputs
                predictions.update(zip(spec.test_units, outputs, strict=True))
            if config.output_path:
                kit.write_archive(config.output_path, predictions)
            return self.score_predictions(
                predictions, benchmark, partial=True, name=config.model_name
            )

        return kit.RunPlan(
            fit_specs=fit_specs,
            build_result=build_result,
            cache_key=benchmark.digest,
            guarantee="it was sent only the first half of each test recording",
        )

    def unpack_training_set(
        self, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
    ) -> TrainingSet:
        return TrainingSet(arrays["targets"], **run_fields)

    def get_file_guard(self, test_units: Collection[str]) -> kit.FileGuard:
        return kit.build_worm_file_guard(test_units)


class Average:
    """A baseline: the first half's smoothness, averaged with that of the training animals."""

    def fit(self, train: TrainingSet) -> None:
        self.training_mean = np.ma.masked_invalid(train.targets).mean(axis=0).filled(0)

    def predict(self, x: np.ndarray) -> np.ndarray:
        smoothness = compute_smoothness(x)
        average = (smoothness + self.training_mean) / 2
        return np.where(np.isnan(smoothness), self.training_mean, average)
