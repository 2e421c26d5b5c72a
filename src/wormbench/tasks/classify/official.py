"""The frozen neurons, types and folds, and the published table, from official.json."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from wormbench.atlas import anatomy
from wormbench.errors import WormbenchError

TYPES = ("sensory", "inter", "motor")
SPLITS = ("grouped", "stratified", "holdouts")
FOLDS = range(5)


@dataclass(frozen=True)
class Fold:
    test: tuple[str, ...]
    # One set of training neurons to validate on for each inner split.
    validation: tuple[tuple[str, ...], ...]


@cache
def load_metadata() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("official.json").read_bytes())


@cache
def get_neurons() -> tuple[str, ...]:
    """Return all neurons in order, except the two CAN cells, which have no type."""
    return tuple(sorted(anatomy.get_neuron_names() - {"CANL", "CANR"}))


@cache
def get_neuron_classes() -> dict[str, str]:
    return {neuron: anatomy.get_neuron_class(neuron) for neuron in get_neurons()}


@cache
def get_neuron_types() -> dict[str, str]:
    class_types = get_class_types()
    return {neuron: class_types[class_name] for neuron, class_name in get_neuron_classes().items()}


@cache
def get_class_types() -> dict[str, str]:
    return {
        class_name: neuron_type
        for neuron_type, class_names in load_metadata()["classes"].items()
        for class_name in class_names.split()
    }


def build_folds(split: str, neurons: tuple[str, ...]) -> dict[int, Fold]:
    """Return the frozen folds of `split`, restricted to `neurons`."""
    if split not in SPLITS:
        raise WormbenchError(f"`split` must be one of {', '.join(SPLITS)}; got {split!r}.")

    def select_neurons(codes: str, selected_code: str) -> tuple[str, ...]:
        """Return the neurons with `selected_code` in `codes`, which has one character for each."""
        code_by_neuron = dict(zip(get_neurons(), codes, strict=True))
        return tuple(neuron for neuron in neurons if code_by_neuron[neuron] == selected_code)

    if split == "holdouts":
        return {
            index: Fold(test=select_neurons(codes, "t"), validation=(select_neurons(codes, "v"),))
            for index, codes in enumerate(load_metadata()[split])
        }
    test_sets = [select_neurons(load_metadata()[split], str(index)) for index in FOLDS]
    return {
        index: Fold(test=test_sets[index], validation=(*test_sets[index + 1 :], *test_sets[:index]))
        for index in FOLDS
    }
