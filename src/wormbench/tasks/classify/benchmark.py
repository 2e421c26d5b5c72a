"""The classify benchmark: neurons with their types, folds, features and graphs, and its loader."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names
from wormbench.atlas.graph import Graph
from wormbench.atlas.graph_registry import load_graph
from wormbench.core.results import BenchmarkId
from wormbench.errors import WormbenchError
from wormbench.io.dataset_reader import DatasetKind
from wormbench.io.files import PathLike, compute_digest
from wormbench.tasks.classify import official
from wormbench.tasks.classify.features import (
    ACTIVITY_FEATURES,
    ATLAS_FEATURES,
    FEATURE_NAMES,
    Activity,
    parse_feature_names,
    unpack_activity,
)
from wormbench.tasks.classify.official import Fold

DATASET_KIND = DatasetKind(
    "classify.json",
    1,
    "wormbench-classify",
    "WORMBENCH_CLASSIFY_DATA",
    "wormbench classify data build",
)
INNER_VALIDATION_STRIDE = 8


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """A set of neurons and a split. Results that share both compare, whatever their features."""

    HOLDS_TEST_DATA = True

    split: str = "grouped"
    recorded_activity: Activity | None = None
    covered_by: tuple[str, ...] = ()  # keep only the neurons that all these features cover
    # If set, only this fold remains. It tests on its first validation set, and the types of its
    # test neurons are withheld.
    validation_fold: int | None = None
    _feature_cache: dict[str, np.ndarray] = field(default_factory=dict)  # rows for all 300 neurons

    def __post_init__(self) -> None:
        for index, fold in self.folds.items():
            for validation_neurons in fold.validation:
                training_neurons = self.types.keys() - {*fold.test, *validation_neurons}
                training_types = {self.types[neuron] for neuron in training_neurons}
                if not fold.test or not validation_neurons or training_types != {*official.TYPES}:
                    raise WormbenchError(
                        f"{'+'.join(self.covered_by)} covers {len(self.neurons)} neurons, too few "
                        f"to test fold {index} and train on every type. Add recordings."
                    )

    def __repr__(self) -> str:
        return f"<Benchmark {self.name}: {len(self.neurons)} neurons>"

    @property
    def name(self) -> str:
        return "-".join(["classify", self.split, *self.covered_by])

    @cached_property
    def identity(self) -> BenchmarkId:
        is_official = set(self.covered_by) <= ATLAS_FEATURES.keys()
        recordings = [] if is_official else self.activity.recordings
        animals = [recording.animal for recording in recordings]
        test_sets = [fold.test for fold in self.folds.values()]
        return BenchmarkId(self.name, is_official, compute_digest([self.types, test_sets, animals]))

    @cached_property
    def neurons(self) -> tuple[str, ...]:
        covered_sets = map(self.get_covered_neurons, self.covered_by)
        return tuple(sorted(set(official.get_neurons()).intersection(*covered_sets)))

    @cached_property
    def types(self) -> dict[str, str]:
        withheld_neurons: tuple[str, ...] = ()
        if self.validation_fold is not None:
            folds = official.build_folds(self.split, self.neurons)
            withheld_neurons = folds[self.validation_fold].test
        return {
            neuron: official.get_neuron_types()[neuron]
            for neuron in self.neurons
            if neuron not in withheld_neurons
        }

    @cached_property
    def classes(self) -> dict[str, str]:
        return {neuron: official.get_neuron_classes()[neuron] for neuron in self.neurons}

    @cached_property
    def folds(self) -> dict[int, Fold]:
        folds = official.build_folds(self.split, self.neurons)
        if self.validation_fold is None:
            return folds
        test_neurons, *validation_sets = folds[self.validation_fold].validation
        if not validation_sets:  # a holdout has only one, and a model that tunes needs another
            training_neurons = [neuron for neuron in self.types if neuron not in test_neurons]
            validation_sets = [tuple(training_neurons[::INNER_VALIDATION_STRIDE])]
        return {self.validation_fold: Fold(test_neurons, tuple(validation_sets))}

    @property
    def activity(self) -> Activity:
        """Return `recorded_activity`, or raise if the dataset has no recordings."""
        if self.recorded_activity is None:
            raise WormbenchError(
                "The features activity and correlation need recordings. Add them with: "
                "wormbench classify data build --from dandi (or mirror, or a directory)"
            )
        return self.recorded_activity

    @property
    def feature_names(self) -> tuple[str, ...]:
        return FEATURE_NAMES if self.recorded_activity else tuple(ATLAS_FEATURES)

    def get_feature(self, name: str) -> np.ndarray:
        """Return a feature as (neurons, values), with NaN where it was not measured."""
        return self._get_unfiltered_feature(name)[np.isin(official.get_neurons(), self.neurons)]

    def get_covered_neurons(self, name: str) -> tuple[str, ...]:
        """Return those of all 300 neurons for which a feature has any measurement."""
        is_measured = np.isfinite(self._get_unfiltered_feature(name)).any(axis=1)
        return tuple(np.array(official.get_neurons())[is_measured].tolist())

    def restrict_to_covered(self, features: str | Iterable[str]) -> "Benchmark":
        """Return the benchmark with only the neurons that all of `features` cover."""
        names = parse_feature_names([*self.covered_by, *parse_feature_names(features)])
        neuron_count = len(official.get_neurons())
        covered_by = [name for name in names if len(self.get_covered_neurons(name)) < neuron_count]
        return replace(self, covered_by=tuple(covered_by))

    def restrict_for_features(self, names: Iterable[str]) -> "Benchmark":
        """Keep only the recorded neurons if any of `names` is computed from recordings."""
        return self.restrict_to_covered("activity") if ACTIVITY_FEATURES.keys() & names else self

    def graph(self, name: PathLike) -> Graph:
        """Load any graph of the forecast task, or `correlation`."""
        extra_graphs = {"correlation": lambda: self.activity.build_graph(self.neurons)}
        return load_graph(str(name), self.neurons, extra_graphs=extra_graphs)

    def _get_unfiltered_feature(self, name: str) -> np.ndarray:
        (name,) = parse_feature_names(name)
        if name not in self._feature_cache:
            if name in ATLAS_FEATURES:
                values = ATLAS_FEATURES[name]()
            else:
                values = ACTIVITY_FEATURES[name](self.activity, official.get_neurons())
            self._feature_cache[name] = values
        return self._feature_cache[name]


def load(
    data: PathLike | None = None, *, split: str = "grouped", neurons: str = "all"
) -> Benchmark:
    """Load the benchmark. Only the features of recordings need a dataset.

    Args:
        data: The default is $WORMBENCH_CLASSIFY_DATA, else ./wormbench-classify if that exists.
        split: grouped, stratified or holdouts.
        neurons: all, or a feature, to keep only the neurons that it covers.
    """
    has_dataset = (
        data
        or os.environ.get(DATASET_KIND.environment_variable)
        or Path(DATASET_KIND.default_directory).exists()
    )
    activity = _read_activity(DATASET_KIND.locate(data)) if has_dataset else None
    benchmark = Benchmark(split, activity)
    return benchmark if neurons.strip().lower() == "all" else benchmark.restrict_to_covered(neurons)


def _read_activity(directory: Path) -> Activity | None:
    with DATASET_KIND.open_dataset(directory) as (manifest, arrays):
        if not all(map(get_neuron_names().issuperset, manifest["recordings"].values())):
            raise ValueError("the manifest names a neuron that does not exist")
        return unpack_activity(manifest, arrays)
