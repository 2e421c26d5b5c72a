"""The argument of a classifier's `fit`, and the serialisation of it and of predicted types."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from wormbench.atlas.graph import Graph
from wormbench.core.training_set import BaseTrainingSet
from wormbench.errors import WormbenchError, format_name_list
from wormbench.tasks.classify.features import Activity, pack_activity, unpack_activity
from wormbench.tasks.classify.official import TYPES

UNLABELLED = -1
TYPE_SPELLINGS = {
    neuron_type + suffix: neuron_type
    for neuron_type in TYPES
    for suffix in ("", "neuron", "neurons", "neurone")
} | {"motoneuron": "motor"}


@dataclass(frozen=True, eq=False)
class TrainingSet(BaseTrainingSet):
    """Every neuron's features and edges, and the types of the training neurons only."""

    DATA_FIELDS = ("labels",)

    neurons: Sequence[str]
    labels: Mapping[str, str] = field(repr=False)  # training neuron → type
    features: Mapping[str, np.ndarray] = field(repr=False)  # each (K, D); NaN is unmeasured
    graph: Graph = field(repr=False)
    validation: Sequence[Sequence[str]] = field(repr=False)  # the neurons of each inner split
    activity: Activity | None = field(default=None, repr=False)  # only with the feature activity
    fold: int = 0

    @cached_property
    def x(self) -> np.ndarray:
        """Return all the features, standardised and concatenated, as (K, D) float32."""
        return np.hstack([standardised(values) for values in self.features.values()])

    @cached_property
    def y(self) -> np.ndarray:
        """Return the index in TYPES of each neuron's type, or −1 for a test neuron."""
        labels = map(self.labels.get, self.neurons)
        return np.array([TYPES.index(label) if label else UNLABELLED for label in labels])

    @property
    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return pairs of training and validation rows. They keep classes whole if the folds do."""
        is_labelled = self.y != UNLABELLED
        masks = [np.isin(self.neurons, neurons) for neurons in self.validation]
        return [(np.flatnonzero(is_labelled & ~mask), np.flatnonzero(mask)) for mask in masks]

    def split_validation(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first pair of `splits`."""
        return self.splits[0]

    def rows(self, neurons: Iterable[str]) -> np.ndarray:
        """Return the row index of each of `neurons`."""
        return np.array([self.neurons.index(neuron) for neuron in neurons])


def standardised(values: np.ndarray) -> np.ndarray:
    """Z-score each column over all neurons, and drop the constant columns.

    An unmeasured value becomes the mean, and an additional indicator column marks it.
    """
    columns = np.ma.masked_invalid(np.hstack([values, np.isfinite(values)]))
    columns = columns[:, np.ma.filled(np.ma.ptp(columns, axis=0) > 0, False)]
    return ((columns - columns.mean(axis=0)) / columns.std(axis=0)).filled(0).astype(np.float32)


def parse_type(text: object) -> str | None:
    """Return the member of TYPES that `text` spells, ignoring case and punctuation, or None."""
    return TYPE_SPELLINGS.get("".join(filter(str.isalnum, str(text).lower())))


def encode_types(output: Any) -> np.ndarray:
    """Convert the return value of `predict` to indices in TYPES."""
    if isinstance(output, str | Mapping) or not isinstance(output, Iterable):
        raise WormbenchError(
            f"predict must return a list with one type per neuron; got {type(output).__name__}."
        )
    types = [parse_type(value) or str(value) for value in output]
    if invalid_types := sorted(set(types) - set(TYPES)):
        raise WormbenchError(
            f"predict must return only {', '.join(TYPES)}; got {format_name_list(invalid_types)}. "
            "For a code from train.y, use wormbench.classify.TYPES[code]."
        )
    return np.array([TYPES.index(neuron_type) for neuron_type in types], dtype=np.float32)


def pack_training_set(train: TrainingSet) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    graph_description, arrays = train.graph.pack()
    arrays |= {f"features/{name}": values for name, values in train.features.items()}
    description = {
        "neurons": train.neurons,
        "labels": train.labels,
        "features": list(train.features),
        "validation": train.validation,
        "fold": train.fold,
        "graph": graph_description,
    }
    if train.activity:
        activity_fields, activity_arrays = pack_activity(train.activity)
        description |= activity_fields
        arrays |= activity_arrays
    return description, arrays


def unpack_training_set(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
) -> TrainingSet:
    return TrainingSet(
        neurons=tuple(description["neurons"]),
        labels=description["labels"],
        features={name: arrays[f"features/{name}"] for name in description["features"]},
        graph=Graph.unpack(description["graph"], arrays),
        validation=description["validation"],
        activity=unpack_activity(description, arrays) if "recordings" in description else None,
        fold=description["fold"],
        **run_fields,
    )
