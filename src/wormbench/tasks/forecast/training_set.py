"""The argument of a forecast model's `fit`: its serialisation, and windows for a training loop."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wormbench.atlas.graph import Graph
from wormbench.core.tensors import as_array
from wormbench.errors import WormbenchError, validate_setting
from wormbench.worms import splits
from wormbench.worms.training_set import TrainingAnimal as TrainingAnimal
from wormbench.worms.training_set import WormTrainingSet, unpack_animals

DEFAULT_HORIZON = 4


@dataclass(frozen=True, eq=False)
class TrainingSet(WormTrainingSet):
    """One fold's training animals. Iterate over it."""

    horizon: int
    graph: Graph
    fold: int = 0
    behaviours: tuple[str, ...] = ()  # the columns of each animal's `behaviour`
    official: bool = False  # the official dataset, or its leak-free variant

    def split_validation(
        self, fraction: float = splits.VALIDATION_FRACTION
    ) -> tuple["TrainingSet", "TrainingSet"]:
        """Return training and validation sets, which are the same for every model and seed."""
        training_animals, validation_animals = splits.split_animals(
            self.animals, self.fold, fraction
        )
        return self._replace(animals=training_animals), self._replace(animals=validation_animals)


class Windows:
    """The dataset that `windows` returns. `ids` are its animals' ids, by `animal_index`."""

    # Stored fits may hold a pickled instance, so the attributes must keep their names.
    def __init__(self, animals: Iterable[Any], context: int, horizon: int) -> None:
        self.context = context
        self.horizon = horizon
        self.ids: list[str] = []
        self._padded: list[list[np.ndarray]] = []
        example_counts = []
        for animal_id, x, mask in map(_read_animal, animals):
            self.ids.append(animal_id)
            self._padded.append([np.pad(array, ((context - 1, 0), (0, 0))) for array in (x, mask)])
            example_counts.append(max(len(x) - horizon, 0))
        if not sum(example_counts):
            raise WormbenchError(f"`animals` has no animal with more than {horizon} frames.")
        # Each example's animal index, and each animal's first example index.
        self._animal = np.repeat(np.arange(len(example_counts)), example_counts)
        self._first = np.cumsum([0, *example_counts]).tolist()

    def __len__(self) -> int:
        return len(self._animal)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        animal_index = int(self._animal[index])
        x, mask = self._padded[animal_index]
        first_row = index - self._first[animal_index]
        current_row = first_row + self.context - 1
        target_row = current_row + self.horizon
        return {
            "inputs": x[first_row : current_row + 1],
            "input_mask": mask[first_row : current_row + 1],
            "target": x[target_row],
            "mask": mask[current_row] & mask[target_row],
            "animal": self.ids[animal_index],
            "animal_index": animal_index,
        }


def windows(animals: Iterable[Any], context: int = 48, horizon: int | None = None) -> Windows:
    """Return one example for each frame that the benchmark scores, for a `DataLoader` or `Trainer`.

    Each is a dict. `inputs` (context, K) holds the frames up to t, and `input_mask` says which of
    them are samples; both are padded at the start, as a `step` model gets them. `target` (K,) is
    frame t + horizon, and `mask` (K,) says which of its entries are scored. `animal` is the id,
    and `animal_index` its index in the result's `ids`. The inputs are views, not copies.

    Args:
        animals: A training set, some of a benchmark's animals, or a split of the dataset.
        context: The number of frames in each example.
        horizon: The target's lead in frames. By default that of the training set, else 4.

    Examples:
        >>> worm = {"animal": "a", "x": np.arange(9.0)[:, None], "mask": np.ones((9, 1), bool)}
        >>> example = windows([worm], context=3, horizon=4)[2]
        >>> example["inputs"].ravel().tolist(), example["target"].tolist()
        ([0.0, 1.0, 2.0], [6.0])
    """
    if horizon is None:
        horizon = getattr(animals, "horizon", DEFAULT_HORIZON)
    validate_setting("context", context, int, minimum=1)
    validate_setting("horizon", horizon, int, minimum=1)
    if isinstance(animals, Mapping) or not isinstance(animals, Iterable):
        raise WormbenchError(
            '`animals` must be the animals of one split, such as fold["train"] or '
            f"benchmark.split(0)[0]; got a {type(animals).__name__}."
        )
    if with_format := getattr(animals, "with_format", None):  # rows of lists are slow
        animals = with_format("numpy")
    return Windows(animals, int(context), int(horizon))


def pack_training_set(train: TrainingSet) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON description and the arrays that a worker is sent."""
    graph_description, arrays = train.graph.pack()
    description = {
        "animals": [animal.id for animal in train],
        "copies": {animal.id: animal.copy_of for animal in train if animal.copy_of},
        "neurons": list(train.neurons),
        "horizon": train.horizon,
        "fold": train.fold,
        "graph": graph_description,
        "behaviours": list(train.behaviours),
        "official": train.official,
    }
    for index, animal in enumerate(train):
        arrays |= {f"{name}/{index}": array for name, array in animal.inputs().items()}
    return description, arrays


def unpack_training_set(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
) -> TrainingSet:
    """Rebuild a training set from the output of `pack_training_set`."""
    return TrainingSet(
        unpack_animals(description["animals"], arrays, description["copies"]),
        tuple(description["neurons"]),
        description["horizon"],
        Graph.unpack(description["graph"], arrays),
        description["fold"],
        tuple(description["behaviours"]),
        description["official"],
        **run_fields,
    )


def _read_animal(animal: Any) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the id, `x` and `mask` of an animal object or a dataset row."""
    fields = animal if isinstance(animal, Mapping) else getattr(animal, "__dict__", {})
    animal_id = fields.get("animal", fields.get("id"))
    x = as_array(fields.get("x"))
    mask = as_array(fields.get("mask"))
    if animal_id is None or x.ndim != 2 or x.shape != mask.shape:
        raise WormbenchError(
            "Each animal needs an id, and `x` and `mask` of one shape, (T, K); got id "
            f"{animal_id!r} and shapes {x.shape} and {mask.shape}. Of the dataset's configs, use "
            "one like fold0 or fold0_dev."
        )
    return str(animal_id), x.astype(np.float32, copy=False), mask.astype(bool, copy=False)
