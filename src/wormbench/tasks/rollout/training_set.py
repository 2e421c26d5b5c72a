"""The argument of a rollout model's `fit`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wormbench.core.training_set import BaseTrainingSet
from wormbench.errors import WormbenchError

VALIDATION_STRIDE = 5


@dataclass(frozen=True, eq=False)
class TrainingSet(BaseTrainingSet):
    """The training sequences' chunks, normalised. Iterating gives (context, target) pairs."""

    DATA_FIELDS = ("chunks",)

    chunks: np.ndarray = field(repr=False)  # (N, 180, R) float32
    sequence: np.ndarray = field(repr=False)  # (N,): the index of each chunk's sequence
    regions: Sequence[str]

    @property
    def context(self) -> np.ndarray:
        return self.chunks[:, : self.chunks.shape[1] // 2]

    @property
    def target(self) -> np.ndarray:
        return self.chunks[:, self.chunks.shape[1] // 2 :]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(self.context, self.target, strict=True)

    def __len__(self) -> int:
        return len(self.sequence)

    def split_validation(self) -> tuple["TrainingSet", "TrainingSet"]:
        """Return a training set and a validation set, which has every fifth sequence."""
        validation_sequences = select_validation_sequences(np.unique(self.sequence))
        is_validation = np.isin(self.sequence, validation_sequences)
        return self._select_chunks(~is_validation), self._select_chunks(is_validation)

    def _select_chunks(self, mask: np.ndarray) -> "TrainingSet":
        return self._replace(chunks=self.chunks[mask], sequence=self.sequence[mask])


def select_validation_sequences(sequences: np.ndarray) -> np.ndarray:
    if len(sequences) < 2:
        raise WormbenchError(
            f"Validation needs at least 2 training sequences; got {len(sequences)}."
        )
    return sequences[::VALIDATION_STRIDE]


def unpack_training_set(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
) -> TrainingSet:
    regions = tuple(description["regions"])
    return TrainingSet(arrays["chunks"], arrays["sequence"], regions, **run_fields)
