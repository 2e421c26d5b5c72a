"""Match a submission's arrays to the benchmark's animals and neurons, and validate them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.tensors import as_array
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.archive import open_archive
from wormbench.io.files import PathLike
from wormbench.worms.benchmark import Animal, Benchmark

Predictions = Mapping[str, Any] | PathLike

# Thresholds of `ColumnMatcher`.
SAMPLED_ROWS = 200  # of each animal
MIN_CORRELATION = 0.3  # with the best-matching neuron
MIN_MARGIN = 0.2  # over the correlation with the column's own neuron
MIN_MISMATCHES = 2
# Columns that all follow one signal, such as the population's mean, share a few best matches.
MIN_DISTINCT_FRACTION = 0.25
# A shuffled column's own neuron ranks at random, so half of the neurons match it better.
MIN_SHUFFLED_RANK = 0.35
MIN_SHUFFLED_COLUMNS = 20  # the mean rank of fewer varies too much


class ColumnMatcher:
    """Collects the correlation of each predicted column with each neuron, animal by animal."""

    def __init__(self, neurons: Sequence[str]) -> None:
        self.neurons = neurons
        self.correlation_sums = np.zeros((len(neurons), len(neurons)))  # (columns, neurons)
        self.animal_counts = np.zeros_like(self.correlation_sums)

    def add(self, animal: Animal, predictions: np.ndarray) -> None:
        """Correlate a sample of the (T, K) `predictions` with the same rows of the animal."""
        rows = slice(None, None, max(len(predictions) // SAMPLED_ROWS, 1))
        columns = _normalise_columns(predictions[rows])
        neurons = _normalise_columns(animal.x[rows] * animal.mask[rows])
        # `@` waits for BLAS threads, which is slow on a busy machine.
        self.correlation_sums += np.vecdot(columns[:, None], neurons)
        self.animal_counts += np.outer(columns.any(axis=1), neurons.any(axis=1))

    def describe(self, *, require_shuffle: bool = False) -> list[str]:
        """Return a note that names the mismatched columns, or an empty list.

        Args:
            require_shuffle: Report only a file whose columns match their own neurons no better
                than chance. Use it where correct columns are computed from other neurons.
        """
        measured = self.animal_counts > 0
        correlations = np.abs(self.correlation_sums) / np.maximum(self.animal_counts, 1)
        diagonal = correlations.diagonal()
        best_matches = correlations.argmax(axis=1)
        margins = correlations.max(axis=1) - diagonal
        mismatched = np.flatnonzero(
            measured.diagonal()
            & (margins > MIN_MARGIN)
            & (correlations.max(axis=1) > MIN_CORRELATION)
        )
        distinct_count = len(set(best_matches[mismatched].tolist()))
        if distinct_count < max(MIN_MISMATCHES, MIN_DISTINCT_FRACTION * len(mismatched)):
            return []
        better_counts = (measured & (correlations > diagonal[:, None])).sum(axis=1)
        ranks = better_counts / np.maximum(measured.sum(axis=1), 1)
        is_shuffled = (
            len(mismatched) >= max(MIN_SHUFFLED_COLUMNS, len(self.neurons) / 2)
            and ranks[measured.diagonal()].mean() >= MIN_SHUFFLED_RANK
        )
        if require_shuffle and not is_shuffled:
            return []
        names = self.neurons
        examples = format_name_list(
            f"{names[column]} matches {names[best_matches[column]]}"
            for column in mismatched[np.argsort(-margins[mismatched])]
        )
        return [
            f"{len(mismatched)} columns match other neurons better than their own: {examples}. "
            "Check that the columns are in the order of the benchmark's neurons: "
            f"{format_name_list(names)}."
        ]


def read_arrays(
    predictions: Predictions,
    benchmark: Benchmark,
    validate_ids: Callable[[set[str]], None],
    horizon: int = 0,
) -> Iterator[tuple[Animal, np.ndarray]]:
    """Yield each animal with its (T, K) array, one at a time and in the order of ids.

    `validate_ids` receives the submitted ids, and raises if a required one is missing.
    """
    if isinstance(predictions, Mapping):
        for animal, key in _match_keys(predictions, benchmark, validate_ids):
            values = as_array(predictions[key])
            check_layout(values.shape, values.dtype, animal, horizon)
            yield animal, values
    elif isinstance(predictions, str | Path):
        with open_archive(predictions) as archive:
            if archive.names == ["arr_0"]:
                archive.read_header("arr_0")  # most often a dict, which has a message of its own
            matches = _match_keys(archive.names, benchmark, validate_ids)
            for animal, key in matches:
                header = archive.read_header(key)
                check_layout(header.shape, header.dtype, animal, horizon)
            for animal, key in matches:
                yield animal, archive.read(key)
    else:
        raise WormbenchError("Give predictions as {animal id: (T, K) array} or as an .npz path.")


def check_layout(shape: tuple[int, ...], dtype: np.dtype, animal: Animal, horizon: int) -> None:
    """Raise unless `shape` and `dtype` fit the animal, with advice for common mistakes."""
    frame_count, neuron_count = animal.x.shape
    if dtype.kind not in "fiu":
        raise WormbenchError(f"{animal.id} holds {dtype.name} values. Save real numbers (float32).")
    if shape == (frame_count, neuron_count):
        return
    if shape == (neuron_count, frame_count):
        advice = "It is transposed: save array.T."
    elif shape == (frame_count - horizon, neuron_count):
        advice = (
            f"It is {horizon} rows short. Row t forecasts row t + {horizon}, so add {horizon} rows "
            "of NaN at the end."
        )
    elif tuple(size for size in shape if size != 1) == (frame_count, neuron_count):
        advice = "It has an extra axis: save array.squeeze()."
    else:
        advice = "Give one row per frame of this animal and one column per neuron of the benchmark."
    raise WormbenchError(
        f"{animal.id} has shape {shape}, not {(frame_count, neuron_count)}. {advice}"
    )


def _match_keys(
    keys: Iterable[Any], benchmark: Benchmark, validate_ids: Callable[[set[str]], None]
) -> list[tuple[Animal, Any]]:
    """Pair each submitted animal with its key, in the benchmark's order."""
    resolve_id = _build_id_resolver([animal.id for animal in benchmark.animals])
    key_by_id: dict[str, Any] = {}
    unknown_keys = []
    for key in keys:
        if str(key).upper().startswith("M/"):  # the masks of a file modelled on benchmark.npz
            continue
        animal_id = resolve_id(str(key))
        if animal_id is None:
            unknown_keys.append(str(key))
        elif animal_id in key_by_id:
            duplicate_keys = format_name_list([str(key_by_id[animal_id]), str(key)])
            raise WormbenchError(f"{animal_id} is given twice ({duplicate_keys}). Keep one.")
        else:
            key_by_id[animal_id] = key
    if unknown_keys:
        raise WormbenchError(
            f"Unknown animals: {format_name_list(unknown_keys)}. Name each array after an animal "
            f"of {benchmark.name}, like {benchmark.animals[0].id}, and remove other arrays."
        )
    if not key_by_id:
        raise WormbenchError("The submission is empty. Save one array per animal id.")
    validate_ids(set(key_by_id))
    return [
        (animal, key_by_id[animal.id]) for animal in benchmark.animals if animal.id in key_by_id
    ]


def _build_id_resolver(animal_ids: list[str]) -> Callable[[str], str | None]:
    """Return a function from a key to its animal id, or to None if it is unknown or ambiguous.

    Keys match in any letter case, after any `prefix/`, and without `sub-` or the strain.
    """
    ids_by_alias: dict[str, set[str]] = {}
    for animal_id in animal_ids:
        without_prefix = animal_id.lower().removeprefix("sub-")
        without_strain = re.sub(r"(?<=\d{4}-\d\d-\d\d-\d\d)-\w+$", "", without_prefix)
        for alias in (without_prefix, without_strain):
            ids_by_alias.setdefault(alias, set()).add(animal_id)
    id_by_lowercase = {animal_id.lower(): animal_id for animal_id in animal_ids}

    def resolve_id(key: str) -> str | None:
        name = re.split(r"[/\\]", key)[-1].strip().lower()
        matches = ids_by_alias.get(name.removeprefix("sub-"), set())
        return id_by_lowercase.get(name) or (next(iter(matches)) if len(matches) == 1 else None)

    return resolve_id


def _normalise_columns(values: np.ndarray) -> np.ndarray:
    """Return (columns, rows) with zero mean and unit norm. A constant column becomes zero."""
    columns = np.array(values.T, np.float64, order="C")
    columns[~np.isfinite(columns)] = 0
    columns /= np.abs(columns).max(axis=1, keepdims=True).clip(1e-300)
    columns -= columns.mean(axis=1, keepdims=True)
    return (columns / np.linalg.norm(columns, axis=1, keepdims=True).clip(1e-300)).astype(
        np.float32
    )
