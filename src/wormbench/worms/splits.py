"""Split animals for validation, and neurons into one fold per class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.training_set import TrainingAnimal

if TYPE_CHECKING:
    from wormbench.atlas.graph import Graph
    from wormbench.io.files import PathLike

VALIDATION_SEED = 20261008
VALIDATION_FRACTION: float = 0.25

AnimalT = TypeVar("AnimalT", Animal, TrainingAnimal)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ValidationBenchmark(Benchmark):
    parent: Benchmark

    @property
    def frozen(self) -> bool:
        return self.parent.frozen

    def graph(self, name: "PathLike") -> "Graph":
        """Use the parent's graph, since one built from positions depends on the animals."""
        return self.parent.graph(name)


@dataclass(frozen=True)
class ClassFold:
    name: str  # of the class
    columns: list[int]


def list_distinct_recordings(animals: Sequence[AnimalT]) -> list[str]:
    """Return one id per recording, since duplicates must stay on one side of a split."""
    return list(dict.fromkeys(map(_get_recording_id, animals)))


def split_animals(
    animals: Sequence[AnimalT], fold: int, fraction: float = VALIDATION_FRACTION
) -> tuple[list[AnimalT], list[AnimalT]]:
    """Return the training and the validation animals, in a split that `fold` seeds."""
    recording_ids = list_distinct_recordings(animals)
    if len(recording_ids) < 2 or not 0 < fraction < 1:
        raise WormbenchError(
            "Validation needs two animals and a `fraction` between 0 and 1; got "
            f"{len(recording_ids)} distinct animals and {fraction!r}."
        )
    order = np.random.default_rng(VALIDATION_SEED + fold).permutation(len(recording_ids))
    validation_count = max(int(fraction * len(recording_ids)), 1)
    validation_ids = {recording_ids[index] for index in order[:validation_count]}
    return (
        [animal for animal in animals if _get_recording_id(animal) not in validation_ids],
        [animal for animal in animals if _get_recording_id(animal) in validation_ids],
    )


def build_validation_benchmark(benchmark: Benchmark, fold: int) -> Benchmark:
    """Return a single-fold benchmark that tests on the validation animals of `fold`."""
    training_animals, validation_animals = split_animals(benchmark.split(fold)[0], fold)
    return _ValidationBenchmark(
        tuple(replace(animal, fold=fold) for animal in validation_animals),
        benchmark.neurons,
        benchmark.horizon,
        benchmark.source,
        benchmark.causal,
        tuple(training_animals),
        smoothed=benchmark.smoothed,
        causal_filter=benchmark.causal_filter,
        parent=benchmark,
    )


def build_class_folds(benchmark: Benchmark) -> list[ClassFold]:
    """Return one fold per class, alphabetically. Classes without a varying trace are omitted."""
    from wormbench.atlas.anatomy import get_neuron_class

    classes = np.array([get_neuron_class(neuron) for neuron in benchmark.neurons])
    has_variance = np.any([np.any(animal.x, axis=0) for animal in benchmark.animals], axis=0)
    return [
        ClassFold(name, np.flatnonzero(classes == name).tolist())
        for name in sorted(set(classes[has_variance].tolist()))
    ]


def _get_recording_id(animal: Animal | TrainingAnimal) -> str:
    return animal.copy_of or animal.id
