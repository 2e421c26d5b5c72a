"""The worm benchmark in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from wormbench.core.results import BenchmarkId
from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest
from wormbench.worms import registry
from wormbench.worms.r2 import Sums, compute_sums, has_variance
from wormbench.worms.registry import NamedDataset, load_named_datasets
from wormbench.worms.sources import SIMULATED_PREFIX

if TYPE_CHECKING:
    from wormbench.atlas.graph import Graph
    from wormbench.atlas.graph_registry import Distances
    from wormbench.io.files import PathLike

CUSTOM_NAME_PATTERN = re.compile(r"(?!worm[_.-]?bench)[a-z0-9][a-z0-9_.-]{0,59}", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Animal:
    """One animal's preprocessed traces and metadata."""

    HOLDS_TEST_DATA = True

    id: str
    x: np.ndarray = field(repr=False)  # (T, K) float32, z-scored, 0 where there is no sample
    mask: np.ndarray = field(repr=False)  # (T, K) bool, true where there is a sample
    fold: int  # the fold that tests this animal
    date: str | None = None
    condition: str | None = None
    heat_frame: int | None = None  # counted from 1
    time: np.ndarray | None = field(default=None, repr=False)  # (T,) seconds
    positions: np.ndarray | None = field(default=None, repr=False)  # (K, 3) µm
    behaviour: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)  # (S, 2)
    dropped: Mapping[str, str] = field(default_factory=dict, repr=False)  # label → reason
    masked: Mapping[str, int] = field(default_factory=dict, repr=False)  # reason → count
    # The start row and exclusive end row of each session. Empty for a single session.
    sessions: Mapping[str, Sequence[int]] = field(default_factory=dict, repr=False)
    copy_of: str | None = None  # the id of the animal that this one duplicates
    # If the sessions differ in condition, `condition` is None and this has each session's.
    session_conditions: Mapping[str, str] = field(default_factory=dict, repr=False)
    # By session and neuron, the standard deviation before z-scoring, if the user gave conditions.
    amplitudes: Mapping[str, Mapping[str, float]] = field(default_factory=dict, repr=False)

    def scored(self, horizon: int) -> np.ndarray:
        """Return the (T − horizon, K) mask of entries with a sample at input and target frames."""
        return self.mask[:-horizon] & self.mask[horizon:]

    def behaviour_at_frames(self, names: Sequence[str]) -> np.ndarray:
        """Return (T, M) values in their original units, with NaN in gaps and delays applied."""
        from wormbench.worms.behaviour import align_to_frames

        values = np.full((len(self.x), len(names)), np.nan, np.float32)
        for column, name in enumerate(names):
            if name in self.behaviour and self.time is not None:
                delay = self.behaviour_delays[name]
                values[:, column] = align_to_frames(self.behaviour[name], self.time, delay)
        return values

    @cached_property
    def behaviour_delays(self) -> dict[str, float]:
        """Return the seconds by which each series is delayed, since its filter reads ahead."""
        from wormbench.worms.behaviour import compute_delay, get_known_lookaheads

        if self.time is None:
            return {}
        lookaheads = get_known_lookaheads(self.id, self.behaviour)
        return {
            name: compute_delay(name, samples, self.time, lookaheads.get(name))
            for name, samples in self.behaviour.items()
        }


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """Animals in folds. The identity is computed from the content, never read from a file."""

    animals: tuple[Animal, ...]  # sorted by id
    neurons: tuple[str, ...]
    horizon: int
    source: str
    causal: bool = False  # inputs were standardised from the past only; see variants.py
    # With separate test data: the animals to train on, and the test neurons that they lack.
    training: tuple[Animal, ...] = ()
    unscored: tuple[str, ...] = ()
    smoothed: bool = False  # built with `smoothed=True` or `causal_filter=True`
    custom_name: str | None = None  # `BuildConfig.name`
    source_fingerprints: tuple[str, ...] = ()  # of the raw files, which no worker may open
    causal_filter: bool = False  # the smoothing was declared to use no later frame

    def __post_init__(self) -> None:
        for animal in self.animals:
            animal.x.flags.writeable = animal.mask.flags.writeable = False

    def __repr__(self) -> str:
        return f"<Benchmark {self.name}: {len(self.animals)} animals, {len(self.neurons)} neurons>"

    @property
    def folds(self) -> dict[int, tuple[str, ...]]:
        """Return the ids of each fold's test animals."""
        return {
            fold: tuple(animal.id for animal in self.animals if animal.fold == fold)
            for fold in sorted({animal.fold for animal in self.animals})
        }

    @cached_property
    def period(self) -> float | None:
        """Return the seconds between frames, or None if the source had no timestamps."""
        from wormbench.worms.sources.resample import estimate_period

        periods = [
            estimate_period(animal.time) for animal in self.animals if animal.time is not None
        ]
        return float(np.median(periods)) if periods else None

    @property
    def behaviours(self) -> tuple[str, ...]:
        """Return the names of the behaviour series that any animal has."""
        all_animals = (*self.animals, *self.training)
        return tuple(sorted({name for animal in all_animals for name in animal.behaviour}))

    @property
    def caveats(self) -> list[str]:
        """Return the notes that every result on this data must include."""
        if self.causal_filter:
            return [
                "The traces were smoothed with a filter that was declared causal, which wormbench "
                "cannot check. Smoothing removes noise from the targets, so scores are higher than "
                "on raw traces."
            ]
        if self.smoothed:
            return [
                "The traces were smoothed, which puts later frames into earlier ones. Scores are "
                "too high, and do not show that a model forecasts."
            ]
        return []

    def split(self, fold: int) -> tuple[list[Animal], list[Animal]]:
        """Return the training animals and the test animals of `fold`."""
        if fold not in self.folds:
            raise WormbenchError(f"There is no fold {fold}. Choose from {list(self.folds)}.")
        return (
            [*self.training, *(animal for animal in self.animals if animal.fold != fold)],
            [animal for animal in self.animals if animal.fold == fold],
        )

    def graph(self, name: "PathLike") -> "Graph":
        """Load a built-in graph, such as connectome or shuffled:0, or an edge-list file."""
        from wormbench.atlas.graph_registry import load_graph

        return load_graph(str(name), self.neurons, lambda: compute_neuron_distances(self))

    def weights(self, animal: Animal) -> np.ndarray:
        """Return the (K,) weights of the neurons' squared errors. Only the scorer may use them."""
        if not self.causal:
            return np.ones(len(self.neurons))
        sums = compute_sums(animal.x, animal.x, animal.mask)
        return np.divide(sums.n, sums.sst, out=np.zeros_like(sums.n), where=has_variance(sums))

    @cached_property
    def persistence(self) -> dict[str, Sums]:
        """Return each animal's weighted sums for the forecast that repeats the current frame."""
        horizon = self.horizon
        sums_by_animal = {}
        for animal in self.animals:
            sums = compute_sums(animal.x[:-horizon], animal.x[horizon:], animal.scored(horizon))
            weights = self.weights(animal)
            sums_by_animal[animal.id] = Sums(
                sums.n, sums.mean * np.sqrt(weights), sums.sst * weights, sums.sse * weights
            )
        return sums_by_animal

    @cached_property
    def departures(self) -> list[str]:
        """Return the differences from the official benchmark, if any."""
        if self.training:
            return ["it trains on one dataset and tests on another"]
        if self.causal:
            return ["its inputs are standardised from the past only"]
        return self._find_differences(registry.get_official_dataset())

    def _find_differences(self, dataset: NamedDataset) -> list[str]:
        fold_of = {animal.id: animal.fold for animal in self.animals}
        return dataset.find_differences(fold_of, self.neurons, self.horizon, self.persistence)

    @cached_property
    def named_dataset(self) -> NamedDataset | None:
        """Return the registered dataset whose fingerprints match this benchmark, if any."""
        if self.training:
            return None
        for dataset in load_named_datasets().values():
            if dataset.causal == self.causal and not self._find_differences(dataset):
                return dataset
        return None

    @property
    def official(self) -> bool:
        return bool(self.named_dataset and self.named_dataset.official)

    @property
    def frozen(self) -> bool:
        """Return whether the animals come from a named dataset."""
        return self.named_dataset is not None

    @property
    def simulated(self) -> bool:
        return any(
            animal.id.startswith(SIMULATED_PREFIX) for animal in (*self.animals, *self.training)
        )

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def digest(self) -> str:
        return self.identity.digest

    @cached_property
    def identity(self) -> BenchmarkId:
        if self.named_dataset:
            return self.named_dataset.identity
        animal_folds = [(animal.id, animal.fold) for animal in self.animals]
        all_animals = (*self.animals, *self.training)
        digest = compute_digest(
            [self.neurons, self.horizon, self.causal, animal_folds],
            (array for animal in all_animals for array in (animal.x, animal.mask)),
        )
        variants = {
            "simulated": self.simulated,
            "smoothed": self.smoothed,
            "causal": self.causal,
            "held-out": bool(self.training),
        }
        suffix = "-".join(variant for variant, applies in variants.items() if applies) or "custom"
        return BenchmarkId(self.custom_name or f"wormbench-{suffix}", False, digest, self.simulated)


def assemble_benchmark(
    animals: Sequence[Animal],
    neurons: Sequence[str],
    horizon: int,
    source: str,
    causal: bool = False,
) -> Benchmark:
    """Create a benchmark with sorted animals. Raise if an animal cannot be scored."""
    for animal in animals:
        is_scored = animal.scored(horizon)
        targets = np.ma.masked_array(animal.x[horizon:], ~is_scored)
        if not is_scored.any() or not targets.ptp(axis=0).any():
            raise WormbenchError(
                f"{animal.id} cannot be scored: it is too short, or none of the benchmark's "
                f"{len(neurons)} neurons has a trace that varies. Check its labels or leave it out."
            )
    sorted_animals = tuple(sorted(animals, key=lambda animal: animal.id))
    return Benchmark(sorted_animals, tuple(neurons), horizon, source, causal)


def compute_neuron_distances(benchmark: Benchmark) -> "Distances":
    """Return median measured distances, or the atlas's if an animal has no positions.

    The distance is infinite for a pair that no animal has positions for.
    """
    from wormbench.atlas import anatomy
    from wormbench.atlas.graph_registry import compute_atlas_distances

    animals = benchmark.training or benchmark.animals
    distances = [
        anatomy.compute_pairwise_distances(animal.positions)
        for animal in animals
        if animal.positions is not None
    ]
    if len(distances) < len(animals) or np.isnan(distances).all():
        return compute_atlas_distances(benchmark.neurons)
    median = np.ma.median(np.ma.masked_invalid(distances), axis=0).filled(np.inf)
    return median, "median distance within the recorded animals"
