"""The argument of an infer model's `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wormbench.atlas.graph import Graph
from wormbench.worms.training_set import WormTrainingSet, unpack_animals


@dataclass(frozen=True, eq=False)
class TrainingSet(WormTrainingSet):
    """Every animal, with the hidden neurons zero and masked. Iterate over it.

    `cells` are all 302 neurons, and begin with the K `neurons` that are the columns of `x`.
    `classes`, `positions` and `graph` follow the order of `cells`.
    """

    hidden: Sequence[str]
    cells: Sequence[str]
    classes: Sequence[str]
    positions: np.ndarray = field(repr=False)  # (302, 3), in about 100 µm; NaN for CANL and CANR
    graph: Graph
    fold: int = 0

    @property
    def hidden_columns(self) -> list[int]:
        return [self.neurons.index(neuron) for neuron in self.hidden]


def unpack_training_set(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **run_fields: Any
) -> TrainingSet:
    """Build a training set from the output of `NeuronMasker.mask_columns`."""
    return TrainingSet(
        unpack_animals(description["animals"], arrays),
        tuple(description["neurons"]),
        tuple(description["hidden"]),
        tuple(description["cells"]),
        tuple(description["classes"]),
        arrays["positions"],
        Graph.unpack(description["graph"], arrays),
        description["fold"],
        **run_fields,
    )
