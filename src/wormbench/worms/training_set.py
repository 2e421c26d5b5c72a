"""The animals that a model is trained on: traces, masks and optional behaviour."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from wormbench.core.training_set import BaseTrainingSet


@dataclass(frozen=True, eq=False)
class TrainingAnimal:
    id: str
    x: np.ndarray = field(repr=False)  # (T, K) float32
    mask: np.ndarray = field(repr=False)  # (T, K) bool
    # (T, M) float32 with NaN in gaps, only for a model that has `uses_behaviour`
    behaviour: np.ndarray | None = field(default=None, repr=False)
    copy_of: str | None = None  # the id of the animal that this one duplicates

    def inputs(self) -> dict[str, np.ndarray]:
        """Return the arguments of `predict`, in order."""
        arguments = {"x": self.x, "mask": self.mask}
        if self.behaviour is not None:
            arguments["behaviour"] = self.behaviour
        return arguments


@dataclass(frozen=True, eq=False)
class WormTrainingSet(BaseTrainingSet):
    DATA_FIELDS = ("animals",)

    animals: Sequence[TrainingAnimal]
    neurons: Sequence[str]

    def __iter__(self) -> Iterator[TrainingAnimal]:
        return iter(self.animals)

    def __len__(self) -> int:
        return len(vars(self)["animals"])  # bypasses the tracking of data access

    def __getitem__(self, index: int) -> TrainingAnimal:
        return self.animals[index]


def unpack_animals(
    animal_ids: Sequence[str],
    arrays: Mapping[str, np.ndarray],
    original_ids: Mapping[str, str] | None = None,
) -> list[TrainingAnimal]:
    """Create the animals from arrays named like `x/0`. `original_ids` gives each `copy_of`."""
    return [
        TrainingAnimal(
            animal_id,
            arrays[f"x/{index}"],
            arrays[f"mask/{index}"],
            arrays.get(f"behaviour/{index}"),
            (original_ids or {}).get(animal_id),
        )
        for index, animal_id in enumerate(animal_ids)
    ]
