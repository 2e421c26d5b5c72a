"""Detect predictions that were copied from the public table of types.

The accuracy test applies to every submission. The best baseline has an accuracy of 0.88 even when
it has seen each neuron's mirror cell, and no fold of any baseline is above 0.90.

The probe applies to runs, and fits the model again on permuted labels. A model that learns from its
labels then permutes its predictions too. Where it predicts the same type in both fits, at most one
of the two matches that fit's labels, and the first is as likely to match as the second.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import comb
from typing import Any

import numpy as np

from wormbench.core.results import Result
from wormbench.tasks.classify.benchmark import Benchmark
from wormbench.tasks.classify.official import TYPES

MAX_ACCURACY = 0.95
# The best few folds vary more than the whole, so they need a higher accuracy and enough neurons.
MAX_POOLED_ACCURACY = 0.98
MIN_POOLED_NEURONS = 50
# A fold at MAX_ACCURACY is copied if the other folds' accuracy makes it this improbable. The limit
# is the square of 0.001, because the two neurons of a pair mostly get the same prediction.
MAX_FOLD_PROBABILITY = 1e-6

LABEL_PERMUTATION = dict(zip(TYPES, (*TYPES[1:], TYPES[0]), strict=True))
# The significance levels of the probe's true types: among all classes, and among those with the
# same prediction in both fits.
TRUE_TYPE_ALPHA = 1e-4
REPEATED_TYPE_ALPHA = 1e-3
PROBE_GUARANTEE = (
    "when fitted again on renamed labels, it kept no more true types than chance allows"
)


def describe_copies(confusions: Mapping[int, np.ndarray]) -> list[str]:
    """Return a note if the confusion matrices by fold are too accurate, or an empty list."""
    correct = {fold: int(np.trace(matrix)) for fold, matrix in confusions.items()}
    sizes = {fold: int(matrix.sum()) for fold, matrix in confusions.items()}
    if sum(correct.values()) >= MAX_ACCURACY * sum(sizes.values()):
        location = ""
    elif folds := {*_find_best_folds(correct, sizes), *_find_outlier_folds(correct, sizes)}:
        noun = "fold" if len(folds) == 1 else "folds"
        location = f" in {noun} {', '.join(map(str, sorted(folds)))}"
    else:
        return []
    return [
        f"Nearly every type is right{location}, far beyond any known model. The types are public."
    ]


def count_probe_matches(
    predictions: Mapping[str, str], probe_predictions: Mapping[str, str], benchmark: Benchmark
) -> dict[str, int]:
    """Count one fold's classes whose probe prediction is the true type, or is unchanged.

    The members of a class are not independent, so one neuron represents each class.
    """
    neurons = {benchmark.classes[neuron]: neuron for neuron in predictions}.values()
    correct = {neuron for neuron in neurons if probe_predictions[neuron] == benchmark.types[neuron]}
    repeated = {neuron for neuron in neurons if probe_predictions[neuron] == predictions[neuron]}
    return {
        "classes": len(neurons),
        "right": len(correct),
        "repeated": len(repeated),
        "repeated_right": len(correct & repeated),
    }


def apply_probe_verdict(result: Result, counts_by_fold: Mapping[str, dict[str, Any]]) -> Result:
    """Mark `result` as suspect if the probe gave more true types than chance allows.

    The counts are stored in the breakdown, so that a merge can test all folds together.
    """
    result = replace(result, breakdown={**result.breakdown, "probe": dict(counts_by_fold)})
    totals = sum(map(Counter, counts_by_fold.values()), Counter())
    true_type_p = _compute_binomial_tail(totals["right"], totals["classes"], 1 / len(TYPES))
    repeated_type_p = _compute_binomial_tail(totals["repeated_right"], totals["repeated"], 1 / 2)
    if true_type_p > TRUE_TYPE_ALPHA and repeated_type_p > REPEATED_TYPE_ALPHA:
        return result
    note = (
        f"Trained on wrong types, it still gave the true type for {totals['right']} of "
        f"{totals['classes']} classes, so it does not learn them from its training labels."
    )
    return replace(result, status="suspect", notes=[*result.notes, note])


def _find_best_folds(correct: Mapping[int, int], sizes: Mapping[int, int]) -> list[int]:
    """Return the largest set of folds whose pooled accuracy is at least MAX_POOLED_ACCURACY."""
    folds = sorted(sizes, key=lambda fold: correct[fold] / sizes[fold], reverse=True)
    while (neuron_count := sum(sizes[fold] for fold in folds)) >= MIN_POOLED_NEURONS:
        if sum(correct[fold] for fold in folds) >= MAX_POOLED_ACCURACY * neuron_count:
            return folds
        folds.pop()
    return []


def _find_outlier_folds(correct: Mapping[int, int], sizes: Mapping[int, int]) -> list[int]:
    """Return the nearly perfect folds that the accuracy of the remaining folds cannot explain."""
    candidates = [fold for fold in sizes if correct[fold] >= MAX_ACCURACY * sizes[fold]]
    other_folds = sizes.keys() - candidates
    correct_count = sum(correct[fold] for fold in other_folds)
    accuracy = correct_count / sum(sizes[fold] for fold in other_folds)
    return [
        fold
        for fold in candidates
        if _compute_binomial_tail(correct[fold], sizes[fold], accuracy) < MAX_FOLD_PROBABILITY
    ]


def _compute_binomial_tail(successes: int, trials: int, probability: float) -> float:
    """Return the probability of at least `successes` in `trials`."""
    return sum(
        comb(trials, count) * probability**count * (1 - probability) ** (trials - count)
        for count in range(successes, trials + 1)
    )
