"""The datasets with a frozen name and digest. Each is one JSON file in fingerprints/.

Builds from different sources differ in their last bits, so no content hash can identify them.
A dataset has fingerprints instead, and every build that matches them gets its digest.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.results import BenchmarkId
from wormbench.errors import format_name_list
from wormbench.io.files import compute_digest
from wormbench.worms.r2 import Sums, compute_r2

TOLERANCE = 1e-6


@dataclass(frozen=True)
class NamedDataset:
    name: str
    digest: str
    official: bool
    causal: bool
    source: str
    licence: str
    credits: dict[str, str]
    horizon: int
    split: dict[str, Any]
    preprocessing: str
    # Each animal's fold, its number `n` of scored entries, and its `scores`.
    animals: dict[str, dict[str, Any]]
    neurons: dict[str, list[float]]  # in order, each with its fingerprint
    references: dict[str, str]  # the published models, each with its description

    @property
    def identity(self) -> BenchmarkId:
        return BenchmarkId(self.name, self.official, self.digest)

    @property
    def fold_of(self) -> dict[str, int]:
        return {animal_id: entry["fold"] for animal_id, entry in self.animals.items()}

    def find_differences(
        self,
        fold_of: Mapping[str, int],
        neurons: Sequence[str],
        horizon: int,
        persistence: Mapping[str, Sums],
    ) -> list[str]:
        """Describe how a build differs from this dataset. Return [] if it matches."""
        if fold_of.keys() != self.animals.keys():
            common_count = len(fold_of.keys() & self.animals.keys())
            return [
                f"it has {common_count} of the {len(self.animals)} official animals, and "
                f"{len(fold_of) - common_count} others"
            ]
        if (
            dict(fold_of) != self.fold_of
            or list(neurons) != list(self.neurons)
            or horizon != self.horizon
        ):
            return ["its folds, neuron order or horizon are not the frozen ones"]
        changed_ids = [
            animal_id
            for animal_id, sums in persistence.items()
            if not self._matches_animal(animal_id, sums)
        ]
        if changed_ids:
            return [
                "the count or persistence score differs from the published one for "
                f"{format_name_list(changed_ids)}"
            ]
        errors = np.abs(compute_neuron_fingerprints(persistence) - list(self.neurons.values()))
        changed_columns = np.flatnonzero(~(errors <= TOLERANCE).all(axis=1)).tolist()
        if changed_columns:
            names = format_name_list([neurons[column] for column in changed_columns])
            return [f"the traces of {names} are mislabelled or scaled differently"]
        return []

    def _matches_animal(self, animal_id: str, persistence: Sums) -> bool:
        expected = self.animals[animal_id]
        return bool(
            persistence.n.sum() == expected["n"]
            and abs(compute_r2(persistence, animal_id) - expected["scores"]["persistence"])
            <= TOLERANCE
        )


@cache
def load_named_datasets() -> dict[str, NamedDataset]:
    """Return the registered datasets by name."""
    files = Path(__file__).with_name("fingerprints").glob("*.json")
    return {file.stem: NamedDataset(**json.loads(file.read_bytes())) for file in files}


def compute_neuron_fingerprints(persistence: Mapping[str, Sums]) -> np.ndarray:
    """Return (K, 4): count, persistence R², mean and variance of each neuron's targets.

    They detect swapped labels, which per-animal figures miss, and a changed sign or scale.
    """
    n, mean, sst, sse = np.swapaxes(list(persistence.values()), 0, 1)
    count = n.sum(axis=0)
    total_sst = sst.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.column_stack(
            [count, 1 - sse.sum(axis=0) / total_sst, mean.sum(axis=0), total_sst / count]
        )


def get_official_dataset() -> NamedDataset:
    return load_named_datasets()["wormbench"]


def get_official_metadata() -> dict[str, Any]:
    return vars(get_official_dataset())


def get_official_neurons() -> tuple[str, ...]:
    return tuple(get_official_dataset().neurons)


def get_official_folds() -> dict[str, int]:
    return get_official_dataset().fold_of


def compute_split_digest() -> str:
    """Return the hash of the official split, as the original paper computes it."""
    return compute_digest(
        {
            **get_official_dataset().split,
            "animals": sorted(get_official_folds()),
            "fold_of": get_official_folds(),
        }
    )
