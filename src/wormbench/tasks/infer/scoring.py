"""Score inferred traces against the recorded ones."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wormbench.core.divergence import describe_divergence
from wormbench.core.results import Result
from wormbench.errors import WormbenchError, format_name_list
from wormbench.tasks.infer import dataset, leak_detection
from wormbench.tasks.infer.results import build_result
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.r2 import MAX_ERROR, compute_sums, has_variance
from wormbench.worms.splits import ClassFold
from wormbench.worms.submission import ColumnMatcher, Predictions, read_arrays


def score(
    predictions: Predictions,
    benchmark: Benchmark | None = None,
    *,
    partial: bool = False,
    name: str | None = None,
) -> Result:
    """Score {animal id: (T, K) traces}, or an .npz of the same. Row t is for frame t.

    With `partial`, the classes that are NaN throughout are left out.
    """
    benchmark = benchmark or dataset.load()
    is_file = isinstance(predictions, str | os.PathLike)
    name = name or (Path(str(predictions)).stem if is_file else "predictions")
    return score_folds(predictions, benchmark, name, partial=partial)


def read_submission(
    predictions: Predictions, benchmark: Benchmark
) -> Iterator[tuple[Animal, np.ndarray]]:
    """Yield each animal with its (T, K) inferred traces. No animal may be missing."""

    def require_all_animals(provided_ids: set[str]) -> None:
        missing_ids = [animal.id for animal in benchmark.animals if animal.id not in provided_ids]
        if missing_ids:
            raise WormbenchError(
                f"{len(missing_ids)} of {len(benchmark.animals)} animals are missing: "
                f"{format_name_list(missing_ids)}. Every fold of infer covers every animal, so "
                "add them."
            )

    return read_arrays(predictions, benchmark, require_all_animals)


def score_folds(
    predictions: Predictions,
    benchmark: Benchmark,
    name: str,
    selected_folds: Sequence[int] | None = None,
    partial: bool = False,
) -> Result:
    """Score `selected_folds`, or by default the folds that have a prediction other than NaN."""
    folds = dataset.folds(benchmark)
    animal_sums = []
    partial_r2 = []
    column_matcher = ColumnMatcher(benchmark.neurons)
    for animal, raw_traces in read_submission(predictions, benchmark):
        is_filled = np.isnan(raw_traces) & animal.mask
        traces = np.where(animal.mask & ~is_filled, raw_traces, 0)
        sums = compute_sums(traces, animal.x, animal.mask)
        if not (sums.sse < MAX_ERROR).all():
            row, column = np.unravel_index(np.abs(traces).argmax(), traces.shape)
            raise WormbenchError(
                f"{animal.id} has an infinite or overflowing value ({traces[row, column]}) at row "
                f"{row}, neuron {benchmark.neurons[column]}. Fix the model, or predict 0 there."
            )
        animal_sums.append([sums.sse, sums.sst * has_variance(sums), sums.n, is_filled.sum(axis=0)])
        if sums.sse.sum() > sums.sst.sum():  # accurate traces skip this slow test
            column_matcher.add(animal, raw_traces)
        partial_r2.append(leak_detection.compute_leak_statistics(animal, traces, folds))

    sse, sst, sample_counts, filled_counts = np.swapaxes(animal_sums, 0, 1)  # each (animals, K)
    if selected_folds is None:
        is_predicted = (filled_counts < sample_counts).any(axis=0)
        selected_folds = _select_predicted_folds(folds, is_predicted, partial)
    sums_by_neuron = {
        benchmark.neurons[column]: {
            "fold": fold_index,
            "filled": int(filled_counts[:, column].sum()),
            "sse": sse[:, column].tolist(),
            "sst": sst[:, column].tolist(),
        }
        for fold_index in selected_folds
        for column in folds[fold_index].columns
    }
    animal_ids = [animal.id for animal in benchmark.animals]
    result = build_result(name, benchmark.identity, animal_ids, sums_by_neuron, len(folds))
    leak_notes = leak_detection.format_leak_notes(np.array(partial_r2), folds, animal_ids)
    notes = [
        *column_matcher.describe(require_shuffle=True),  # a shuffle can also look like a copy
        *leak_notes,
        *describe_divergence(result.per_unit, "animal"),
        *benchmark.caveats,
    ]
    return replace(result, status="suspect" if leak_notes else result.status, notes=notes)


def _select_predicted_folds(
    folds: Sequence[ClassFold], is_predicted: np.ndarray, partial: bool
) -> list[int]:
    """Return the indices of the folds with a predicted column. Without `partial`, all need one."""
    fold_indices = [index for index, fold in enumerate(folds) if is_predicted[fold.columns].any()]
    if not fold_indices:
        raise WormbenchError("Every scored entry is NaN, so there is nothing to score.")
    missing_classes = [fold.name for index, fold in enumerate(folds) if index not in fold_indices]
    if missing_classes and not partial:
        raise WormbenchError(
            f"Every entry of {format_name_list(missing_classes)} is NaN. Predict 0 where the "
            "model has no estimate, or score the other classes with `partial=True`."
        )
    return fold_indices
