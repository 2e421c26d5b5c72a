"""Read and write predicted types, and export the inputs that they are made from."""

import csv
import io
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names, to_atlas_name
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.archive import write_archive
from wormbench.io.files import PathLike, write_text
from wormbench.io.tables import read_table
from wormbench.tasks.classify.benchmark import Benchmark
from wormbench.tasks.classify.official import TYPES
from wormbench.tasks.classify.training_set import parse_type

MAX_BYTES = 8 << 20
NEURON_COLUMNS = ("neuron", "name")
# A predicted type comes first, since a table made from the dataset has the true one in `type`.
TYPE_COLUMNS = ("prediction", "predicted", "pred", "predicted_type", "y_pred", "type")

Predictions = PathLike | Mapping[str, str]
PredictionsByFold = dict[int, dict[str, str]]  # fold → neuron → type


class SubmissionRow(NamedTuple):
    location: str  # for error messages
    neuron_text: str
    type_text: str
    fold: float  # NaN if the row specifies none


def read_submission(
    predictions: Predictions, benchmark: Benchmark, partial: bool
) -> PredictionsByFold:
    """Return the predicted types of each fold. With `partial`, whole folds may be absent."""
    by_fold: PredictionsByFold = {fold: {} for fold in benchmark.folds}
    for row in _iter_rows(predictions):
        neuron = to_atlas_name(row.neuron_text)
        if neuron not in get_neuron_names():
            raise WormbenchError(
                f"{row.location}: {format_name_list([row.neuron_text])!r} is not a neuron. Use "
                "names such as AVAL."
            )
        if neuron not in benchmark.types:
            continue
        neuron_type = parse_type(row.type_text)
        if neuron_type is None:
            raise WormbenchError(
                f"{row.location}: the type of {neuron} is {format_name_list([row.type_text])!r}, "
                f"but must be one of {', '.join(TYPES)}."
            )
        fold = _find_test_fold(neuron, row, benchmark)
        if by_fold[fold].setdefault(neuron, neuron_type) != neuron_type:
            raise WormbenchError(f"{row.location}: {neuron} has two different types. Keep one.")
    if partial and any(by_fold.values()):
        by_fold = {fold: types for fold, types in by_fold.items() if types}
    missing_neurons = [
        neuron
        for fold, types in by_fold.items()
        for neuron in benchmark.folds[fold].test
        if neuron not in types
    ]
    if missing_neurons:
        alternative = "" if partial else ", or score whole folds with `partial=True`"
        raise WormbenchError(
            f"There is no type for {format_name_list(missing_neurons)}. Provide one for every "
            f"test neuron of {benchmark.name}{alternative}."
        )
    return by_fold


def write_submission(path: PathLike, predictions: PredictionsByFold) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(("neuron", "type", "fold"))
    for fold, types in predictions.items():
        writer.writerows((neuron, neuron_type, fold) for neuron, neuron_type in types.items())
    write_text(path, buffer.getvalue())


def export_inputs(benchmark: Benchmark, output_directory: Path) -> list[Path]:
    """Write the features and an example submission, and return their paths."""
    graph = benchmark.graph("connectome")
    arrays = {
        "neurons": np.array(benchmark.neurons),
        "classes": np.array(list(benchmark.classes.values())),
        "types": np.array(list(benchmark.types.values())),
        "test": np.array(
            [np.isin(benchmark.neurons, fold.test) for fold in benchmark.folds.values()]
        ),
        "chem": graph.chem,
        "gap": graph.gap,
        **{name: benchmark.get_feature(name) for name in benchmark.feature_names},
    }
    features_path = output_directory / "features.npz"
    write_archive(features_path, arrays)
    example = {index: dict.fromkeys(fold.test, "motor") for index, fold in benchmark.folds.items()}
    example_path = output_directory / "example_types.csv"
    write_submission(example_path, example)
    return [features_path, example_path]


def _iter_rows(predictions: Predictions) -> Iterator[SubmissionRow]:
    if hasattr(predictions, "items"):  # a mapping, or a pandas Series
        for neuron, neuron_type in predictions.items():
            yield SubmissionRow("The predictions", str(neuron), str(neuron_type), math.nan)
        return
    table = read_table(predictions, (NEURON_COLUMNS, TYPE_COLUMNS), MAX_BYTES)
    neurons = table.get_strings(table.find_column(*NEURON_COLUMNS))
    types = table.get_strings(table.find_column(*TYPE_COLUMNS))
    if table.has_column("fold"):
        folds = table.parse_numbers(table.find_column("fold"))
    else:
        folds = np.full(len(neurons), math.nan)
    for index, cells in enumerate(zip(neurons, types, folds, strict=True)):
        yield SubmissionRow(table.describe_row(index), *cells)


def _find_test_fold(neuron: str, row: SubmissionRow, benchmark: Benchmark) -> int:
    """Return the fold that tests `neuron`. It must equal the row's fold, if that is specified."""
    if math.isnan(row.fold) and benchmark.split == "holdouts":
        raise WormbenchError("The holdouts overlap, so their table needs a fold column, 0 to 4.")
    for index, fold in benchmark.folds.items():
        if neuron in fold.test and (math.isnan(row.fold) or row.fold == index):
            return index
    raise WormbenchError(
        f"{row.location}: fold {row.fold:g} of the {benchmark.split} split does not test {neuron}.",
        hint="If these predictions are for another split, select it with `split=...`.",
    )
