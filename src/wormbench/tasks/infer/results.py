"""Assemble a result from each trace's sums of squares.

The score is a mean over animals. It is also a weighted mean over classes, where a class's weight
is its fraction of an animal's variance, averaged over animals. So it can be resampled either way.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from wormbench.atlas.anatomy import get_neuron_class
from wormbench.core.results import BenchmarkId, Breakdown, Result
from wormbench.core.seeds import widen_interval
from wormbench.core.significance import adjust_for_seed_variance, select_shared_folds
from wormbench.core.stats import Comparison, Score, bootstrap_mean, compare_paired
from wormbench.errors import WormbenchError

# Each neuron's "fold" and "filled" count, and its "sse" and "sst" as lists by animal.
SumsByNeuron = dict[str, dict[str, Any]]


def build_result(
    model: str,
    benchmark: BenchmarkId,
    animal_ids: Sequence[str],
    sums: SumsByNeuron,
    fold_count: int,
) -> Result:
    """Build a self-reported result, which is partial unless `sums` cover `fold_count` classes."""
    sums = dict(sorted(sums.items()))
    sse = np.array([row["sse"] for row in sums.values()])  # (neurons, animals)
    sst = np.array([row["sst"] for row in sums.values()])
    scored_indices = np.flatnonzero(sst.any(axis=0))
    scored_ids = [animal_ids[index] for index in scored_indices.tolist()]
    sse = sse[:, scored_indices]
    sst = sst[:, scored_indices]
    explained_fractions = (sst - sse) / sst.sum(axis=0)
    weights = sst / sst.sum(axis=0)
    per_unit = dict(zip(scored_ids, explained_fractions.sum(axis=0).tolist(), strict=True))

    def compute_metrics(neuron_mask: np.ndarray) -> dict[str, Any]:
        return {
            "r2": float(explained_fractions[neuron_mask].sum() / weights[neuron_mask].sum()),
            "weight": float(weights[neuron_mask].sum() / len(scored_ids)),
            "animals": int(sst[neuron_mask].any(axis=0).sum()),
        }

    neurons = np.array(list(sums))
    scored_neurons = neurons[sst.any(axis=1)].tolist()
    classes = np.array([get_neuron_class(neuron) for neuron in sums])
    fold_by_class = dict(
        sorted((get_neuron_class(neuron), row["fold"]) for neuron, row in sums.items())
    )
    overall = {"classes": len(fold_by_class), "of": fold_count, "ids": list(animal_ids)}
    breakdown: Breakdown = {
        "overall": {"all": overall},
        "fold": {str(fold): {"class": name} for name, fold in fold_by_class.items()},
        "class": {
            name: compute_metrics(classes == name) | {"fold": fold}
            for name, fold in fold_by_class.items()
        },
        "neuron": {name: compute_metrics(neurons == name) for name in scored_neurons},
        "animal": {
            animal_id: {"r2": per_unit[animal_id], "neurons": int(neuron_count)}
            for animal_id, neuron_count in zip(scored_ids, (sst > 0).sum(axis=0), strict=True)
        },
        "sums": sums,  # for `merge_folds` and `select_folds`
    }
    return Result(
        task="infer",
        model=model,
        benchmark=benchmark,
        score=bootstrap_mean(per_unit),
        per_unit=per_unit,
        status="self-reported",
        partial=len(fold_by_class) < fold_count,
        filled=sum(row["filled"] for row in sums.values()),
        breakdown=breakdown,
    )


def merge_folds(results: Sequence[Result]) -> Result:
    """Combine the results of separate folds into one."""
    first = results[0]
    if not first.partial:
        return first
    merged_sums: SumsByNeuron = {}
    for result in results:
        sums = result.breakdown["sums"]
        if abs(_rebuild_result(first, sums).score.mean - result.score.mean) > 1e-9:
            raise WormbenchError(
                f"The breakdown of {result.label} differs from its scores. Run its folds again."
            )
        merged_sums |= sums
    return _rebuild_result(first, merged_sums)


def select_folds(result: Result, folds: Collection[str]) -> Result:
    """Return the scores that `result` would have if only `folds` had been run."""
    if "sums" not in result.breakdown:
        raise WormbenchError(
            f"{result.label} was scored by release {result.provenance.version}, which stored no "
            "scores by class and animal, so it cannot be compared with a result on different "
            "folds. Score or run it again."
        )
    sums = {
        neuron: row for neuron, row in result.breakdown["sums"].items() if str(row["fold"]) in folds
    }
    return _rebuild_result(result, sums)


def bootstrap_over_classes(result: Result) -> Score:
    """Return the score of `result`, with the interval from resampling classes."""
    weights = _get_class_metric(result, "weight")
    score = bootstrap_mean(_get_class_metric(result, "r2"), weights=weights)
    return Score(score.mean, widen_interval(score.mean, score.ci, _get_seed_scores(result)))


def compare_classes(first: Result, second: Result) -> Comparison:
    """Compute `first` minus `second`, paired by class, to test if a gain generalises."""
    first, second = select_shared_folds(first, second)
    comparison = compare_paired(
        _get_class_metric(first, "r2"),
        _get_class_metric(second, "r2"),
        weights=_get_class_metric(first, "weight"),
    )
    seed_scores = [_get_seed_scores(first), _get_seed_scores(second)]
    return adjust_for_seed_variance(comparison, first, second, seed_scores)


def _rebuild_result(template: Result, sums: SumsByNeuron) -> Result:
    """Build a result from `sums`, with the model, benchmark and animals of `template`."""
    overall = template.breakdown["overall"]["all"]
    return build_result(template.model, template.benchmark, overall["ids"], sums, overall["of"])


def _get_seed_scores(result: Result) -> list[float]:
    return [seed_result.score.mean for seed_result in result.seeds]


def _get_class_metric(result: Result, key: str) -> dict[str, float]:
    return {name: row[key] for name, row in result.breakdown["class"].items()}
