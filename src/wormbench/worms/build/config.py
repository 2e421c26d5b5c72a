"""The options of a build, and the selection of neurons and folds."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names, to_atlas_name
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.tables import read_table, read_text
from wormbench.worms import drop_reasons, registry
from wormbench.worms.benchmark import CUSTOM_NAME_PATTERN
from wormbench.worms.sources import SIMULATED_PREFIX

DEFAULT_COVERAGE = 0.5
LIST_HEADINGS = ("neuron", "neurons", "name", "label")


@dataclass(frozen=True)
class BuildConfig:
    """Build options. Those that are None default to the official benchmark's values."""

    neurons: str | Sequence[str] | None = None  # official, names, or a file of names
    coverage: float | None = None  # the fraction of animals that must have a neuron
    horizon: int | None = None  # frames
    folds: int | None = None
    seed: int | None = None  # of the folds
    resample: float | None = None  # seconds between frames
    rate: float | None = None  # frames per second, for files without times
    series: str | None = None  # the series to read, if a file has several
    smoothed: bool = False  # accept smoothed traces, and add a caveat to every result
    name: str | None = None
    causal_filter: bool = False  # like `smoothed`, for a filter that uses no later frame

    @property
    def accepts_smoothing(self) -> bool:
        return self.smoothed or self.causal_filter

    def __post_init__(self) -> None:
        if self.smoothed and self.causal_filter:
            raise WormbenchError(
                "`smoothed=True` and `causal_filter=True` exclude each other. "
                "Give `causal_filter=True` only if no filter used a later frame."
            )
        if self.neurons is not None and self.coverage is not None:
            raise WormbenchError(
                "`neurons=...` and `coverage=...` both choose neurons. Give one of them."
            )
        if self.coverage is not None and not 0 <= self.coverage <= 1:
            raise WormbenchError(
                f"`coverage=...` must be a fraction from 0 to 1; got {self.coverage!r}."
            )
        if self.name is not None and not CUSTOM_NAME_PATTERN.fullmatch(self.name):
            raise WormbenchError(
                "`name=...` takes up to 60 letters, digits, hyphens, dots and underscores, like "
                f"smith-lab; got {self.name!r}. Names that start with wormbench are reserved."
            )
        for name, minimum in (("horizon", 1), ("folds", 2), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise WormbenchError(f"`{name}=...` must be at least {minimum}; got {value!r}.")

    def select_neurons(
        self, neurons_by_animal: Mapping[str, Collection[str]]
    ) -> tuple[tuple[str, ...], str]:
        """Return the neurons to keep, and the drop reason for all others."""
        counts = Counter(neuron for neurons in neurons_by_animal.values() for neuron in neurons)
        is_builtin_data = all(
            animal_id in registry.get_official_folds() or animal_id.startswith(SIMULATED_PREFIX)
            for animal_id in neurons_by_animal
        )
        uses_defaults = self.neurons is None and self.coverage is None
        if self.neurons == "official" or (is_builtin_data and uses_defaults):
            return registry.get_official_neurons(), drop_reasons.NOT_OFFICIAL
        if self.neurons is not None:
            requested_neurons = _parse_neuron_list(self.neurons)
            if not any(counts[neuron] for neuron in requested_neurons):
                raise WormbenchError(
                    f"No recording has any of {format_name_list(requested_neurons)}. "
                    "List other neurons."
                )
            return requested_neurons, drop_reasons.NOT_LISTED
        min_coverage = DEFAULT_COVERAGE if self.coverage is None else self.coverage
        animal_count = len(neurons_by_animal)
        selected_neurons = sorted(
            neuron for neuron, count in counts.items() if count / animal_count >= min_coverage
        )
        if not selected_neurons:
            raise WormbenchError(
                f"No neuron is identified in {min_coverage:.0%} of the animals. Check that the "
                "labels are names like AVAL, or lower `coverage=...`."
            )
        return tuple(selected_neurons), drop_reasons.format_low_coverage(min_coverage)

    def assign_folds(self, animal_ids: Collection[str]) -> dict[str, int]:
        """Return each animal's fold: frozen if official, else assigned by the study's method."""
        if len(animal_ids) < 2:
            raise WormbenchError(
                "A benchmark needs at least two animals, with different recordings; "
                f"got {len(animal_ids)}."
            )
        official_folds = registry.get_official_folds()
        if set(animal_ids) == official_folds.keys() and self.folds is None and self.seed is None:
            return official_folds
        if (self.folds or 0) > len(animal_ids):
            raise WormbenchError(f"{len(animal_ids)} animals cannot fill {self.folds} folds.")
        split = registry.get_official_metadata()["split"]
        rng = np.random.default_rng(split["seed"] if self.seed is None else self.seed)
        shuffled_ids = rng.permutation(sorted(animal_ids))
        fold_count = self.folds or split["n_folds"]
        return {str(animal_id): index % fold_count for index, animal_id in enumerate(shuffled_ids)}


def _parse_neuron_list(neurons: str | Sequence[str]) -> tuple[str, ...]:
    """Return unique atlas names from a sequence, a delimited string or a file path."""
    if isinstance(neurons, str):
        is_file = os.path.isfile(neurons)  # noqa: PTH113 (Path raises on long text)
        neurons = _read_neuron_file(Path(neurons)) if is_file else _split_words(neurons)
    unknown = [name for name in neurons if to_atlas_name(name) not in get_neuron_names()]
    if unknown or not neurons:
        raise WormbenchError(
            f"`neurons=...`: {format_name_list(unknown) or 'an empty list'} is neither a neuron "
            "nor a file. Give names like AVAL,AVAR, a file of such names, or: official"
        )
    return tuple(dict.fromkeys(map(to_atlas_name, neurons)))


def _read_neuron_file(path: Path) -> list[str]:
    """Read a table's neuron column, or else the words after any heading."""
    with suppress(WormbenchError):
        table = read_table(path, [LIST_HEADINGS])
        return table.get_strings(table.find_column(*LIST_HEADINGS))
    words = _split_words(read_text(path))
    start = next(
        (index + 1 for index, word in enumerate(words) if word.lower() in LIST_HEADINGS), 0
    )
    return words[start:]


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\s,;\"']+", re.sub("#.*", "", text))
