"""Score predicted types by accuracy and macro F1, resampling whole classes, and merge folds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core import stats
from wormbench.core.results import BenchmarkId, Result
from wormbench.core.significance import compare_results
from wormbench.errors import WormbenchError
from wormbench.tasks.classify import official
from wormbench.tasks.classify.benchmark import Benchmark, load
from wormbench.tasks.classify.leak_detection import apply_probe_verdict, describe_copies
from wormbench.tasks.classify.official import TYPES
from wormbench.tasks.classify.submission import Predictions, PredictionsByFold, read_submission


def score(
    predictions: Predictions,
    benchmark: Benchmark | None = None,
    *,
    partial: bool = False,
    name: str | None = None,
) -> Result:
    """Score a table with the columns neuron and type, or a mapping from neuron to type."""
    benchmark = benchmark or load()
    default_name = Path(predictions).stem if isinstance(predictions, str | Path) else "predictions"
    predictions_by_fold = read_submission(predictions, benchmark, partial)
    return score_folds(predictions_by_fold, benchmark, name or default_name)


def score_folds(predictions: PredictionsByFold, benchmark: Benchmark, model_name: str) -> Result:
    class_names = sorted(
        {benchmark.classes[neuron] for types in predictions.values() for neuron in types}
    )
    # (folds, classes, true type, predicted type)
    counts = np.zeros((len(predictions), len(class_names), len(TYPES), len(TYPES)), int)
    for fold_counts, types in zip(counts, predictions.values(), strict=True):
        for neuron, predicted_type in types.items():
            class_index = class_names.index(benchmark.classes[neuron])
            true_index = TYPES.index(benchmark.types[neuron])
            fold_counts[class_index, true_index, TYPES.index(predicted_type)] += 1
    return _build_result(
        model_name,
        benchmark.identity,
        fold_confusions=dict(zip(predictions, counts.sum(axis=1), strict=True)),
        class_confusions=dict(zip(class_names, counts.sum(axis=0), strict=True)),
        majority_counts=_count_majority_matches(predictions, benchmark),
        fold_count=len(benchmark.folds),
    )


def merge_folds(results: Sequence[Result]) -> Result:
    """Merge the results of disjoint folds. A class may span folds, so its counts are summed."""
    class_confusions: dict[str, Any] = {}
    majority_counts: Counter[str] = Counter()
    fold_rows: dict[int, Any] = {}
    probe_counts: dict[str, Any] = {}
    for result in results:
        class_names = list(result.per_unit)
        confusions = _get_class_confusions(result, class_names)
        for class_name, confusion in zip(class_names, confusions, strict=True):
            class_confusions[class_name] = class_confusions.get(class_name, 0) + confusion
        majority_counts.update(result.breakdown["majority"]["right"])
        fold_rows |= {int(fold): row for fold, row in result.breakdown["fold"].items()}
        probe_counts |= result.breakdown.get("probe", {})
    merged = _build_result(
        results[0].model,
        results[0].benchmark,
        fold_confusions={
            fold: np.array(fold_rows[fold]["confusion"], int) for fold in sorted(fold_rows)
        },
        class_confusions=dict(sorted(class_confusions.items())),
        majority_counts=majority_counts,
        fold_count=fold_rows[min(fold_rows)]["of"],
    )
    if not probe_counts:
        return merged
    return apply_probe_verdict(merged, dict(sorted(probe_counts.items())))


def rescore_with_f1(result: Result) -> Result:
    """Return `result` with its macro F1 as the score, for display."""
    confusions = _get_class_confusions(result, sorted(result.per_unit))
    return replace(result, score=_bootstrap_f1(confusions))


def compare_f1(first: Result, second: Result) -> stats.Comparison:
    """Return `first` minus `second` in macro F1. `wins` counts classes with a higher accuracy."""
    accuracy_comparison = compare_results(first, second)
    class_names = sorted(first.per_unit.keys() & second.per_unit.keys())
    first_counts = _get_class_confusions(first, class_names)
    second_counts = _get_class_confusions(second, class_names)
    mean = _compute_f1(first_counts.sum(axis=0)) - _compute_f1(second_counts.sum(axis=0))
    differences = _resample_f1(first_counts) - _resample_f1(second_counts)
    ci = stats.compute_percentile_interval(differences, len(class_names))
    verdict = stats.compute_verdict(ci, len(class_names))
    return replace(accuracy_comparison, mean=float(mean), ci=ci, verdict=verdict)


def _build_result(
    model_name: str,
    benchmark_id: BenchmarkId,
    *,
    fold_confusions: Mapping[int, np.ndarray],
    class_confusions: Mapping[str, np.ndarray],
    majority_counts: Mapping[str, int],
    fold_count: int,
) -> Result:
    """Build a result from confusion matrices.

    `majority_counts` has each class's correct predictions by the majority baseline, and
    `fold_count` is the number of folds in the whole benchmark.
    """
    class_names = list(class_confusions)
    by_fold = np.array(list(fold_confusions.values()))
    by_class = np.array(list(class_confusions.values()))
    per_unit = dict(zip(class_names, _compute_accuracy(by_class).tolist(), strict=True))
    weights = dict(zip(class_names, by_class.sum(axis=(1, 2)).tolist(), strict=True))
    majority_per_unit = {name: majority_counts[name] / weights[name] for name in class_names}
    accuracy = stats.bootstrap_mean(per_unit, weights=weights)
    fold_rows = {
        str(fold): {
            "accuracy": float(_compute_accuracy(confusion)),
            "f1": float(_compute_f1(confusion)),
            "neurons": int(confusion.sum()),
            "confusion": confusion.tolist(),
            "of": fold_count,
        }
        for fold, confusion in fold_confusions.items()
    }
    copy_notes = describe_copies(fold_confusions)
    return Result(
        task="classify",
        model=model_name,
        benchmark=benchmark_id,
        score=accuracy,
        status="suspect" if copy_notes else "self-reported",
        notes=copy_notes,
        partial=len(fold_confusions) < fold_count,
        per_unit=per_unit,
        weights=weights,
        comparisons={
            "majority": stats.compare_paired(per_unit, majority_per_unit, weights=weights)
        },
        breakdown={
            "measure": {
                "accuracy": asdict(accuracy) | _summarize_folds(_compute_accuracy(by_fold)),
                "f1": asdict(_bootstrap_f1(by_class)) | _summarize_folds(_compute_f1(by_fold)),
            },
            "fold": fold_rows,
            "confusion": _label_counts(TYPES, by_class.sum(axis=0)),
            "class": _label_counts(class_names, by_class.sum(axis=1)),
            "majority": {"right": dict(majority_counts)},
        },
    )


def _compute_accuracy(confusion: np.ndarray) -> np.ndarray:
    """Return the accuracy of (..., true type, predicted type) counts."""
    return np.trace(confusion, axis1=-2, axis2=-1) / confusion.sum(axis=(-2, -1))


def _compute_f1(confusion: np.ndarray) -> np.ndarray:
    """Return the macro F1: the mean over the types that occur as true or as predicted."""
    occurrences = confusion.sum(axis=-1) + confusion.sum(axis=-2)
    f1 = 2 * np.diagonal(confusion, axis1=-2, axis2=-1) / np.maximum(occurrences, 1)
    return f1.sum(axis=-1) / (occurrences > 0).sum(axis=-1)


def _bootstrap_f1(class_confusions: np.ndarray) -> stats.Score:
    ci = stats.compute_percentile_interval(_resample_f1(class_confusions), len(class_confusions))
    return stats.Score(float(_compute_f1(class_confusions.sum(axis=0))), ci)


def _resample_f1(class_confusions: np.ndarray) -> np.ndarray:
    """Return the macro F1 of each bootstrap sample of the classes."""
    indices = stats.draw_resample_indices(len(class_confusions))
    return _compute_f1(class_confusions[indices].sum(axis=1))


def _get_class_confusions(result: Result, class_names: list[str]) -> np.ndarray:
    """Return a result's counts as (classes, true type, predicted type)."""
    confusions = np.zeros((len(class_names), len(TYPES), len(TYPES)), int)
    try:
        for confusion, class_name in zip(confusions, class_names, strict=True):
            counts = result.breakdown["class"][class_name]
            true_index = TYPES.index(official.get_class_types()[class_name])
            confusion[true_index] = [counts[predicted_type] for predicted_type in TYPES]
    except (KeyError, TypeError, ValueError):
        raise WormbenchError(
            f"{result.label} lacks the counts of predicted types by class, which F1 needs."
        ) from None
    return confusions


def _count_majority_matches(predictions: PredictionsByFold, benchmark: Benchmark) -> dict[str, int]:
    """Count each class's correct predictions if each fold predicts its commonest training type."""
    match_counts: Counter[str] = Counter()
    for test_neurons in predictions.values():
        type_counts = Counter(
            label for neuron, label in benchmark.types.items() if neuron not in test_neurons
        )
        majority_type = max(TYPES, key=type_counts.__getitem__)
        for neuron in test_neurons:
            match_counts[benchmark.classes[neuron]] += int(benchmark.types[neuron] == majority_type)
    return dict(match_counts)


def _summarize_folds(fold_scores: np.ndarray) -> dict[str, Any]:
    return {"fold_mean": float(fold_scores.mean()), "fold_sd": float(fold_scores.std())}


def _label_counts(row_names: Sequence[str], counts: np.ndarray) -> dict[str, dict[str, Any]]:
    """Convert (rows, predicted type) counts to nested dictionaries."""
    rows = [dict(zip(TYPES, row, strict=True)) for row in counts.tolist()]
    return dict(zip(row_names, rows, strict=True))
