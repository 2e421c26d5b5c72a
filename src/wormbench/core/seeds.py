"""Average over training seeds, and include their variance in intervals and verdicts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, variance
from typing import Any

from wormbench.core.stats import CONFIDENCE, Comparison, Interval, compute_verdict

MAX_SEEDS = 20
UPPER_QUANTILE = (1 + CONFIDENCE) / 2


def average_json(values: Sequence[Any], constant_keys: Collection[str] = ()) -> Any:
    """Average JSON values of the same structure elementwise.

    A key is averaged over the values that have it. Non-numeric values, and those under a key in
    `constant_keys`, are copied from the first value.
    """
    first = values[0]
    if all(value == first for value in values):
        return first
    if all(isinstance(value, dict) for value in values):
        average = {}
        for key in dict.fromkeys(key for value in values for key in value):
            items = [value[key] for value in values if key in value]
            average[key] = items[0] if key in constant_keys else average_json(items, constant_keys)
        return average
    if all(isinstance(value, list | tuple) and len(value) == len(first) for value in values):
        return [average_json(column, constant_keys) for column in zip(*values, strict=True)]
    return fmean(values) if all(isinstance(value, int | float) for value in values) else first


def widen_interval(mean: float, ci: Interval, *seed_scores: Sequence[float]) -> Interval:
    """Widen an interval over units by the uncertainty of each model's mean over its seeds.

    That uncertainty is a Welch t interval, and the two half-widths add in quadrature.
    `seed_scores` has one sequence per model, with one score per seed.
    """
    samples = [scores for scores in seed_scores if len(scores) > 1]
    variances = [variance(scores) / len(scores) for scores in samples]
    total_variance = sum(variances)
    if not ci or not total_variance:
        return ci
    from scipy.special import stdtrit

    degrees_of_freedom = 1 / sum(
        (mean_variance / total_variance) ** 2 / (len(scores) - 1)
        for mean_variance, scores in zip(variances, samples, strict=True)
    )
    margin = float(stdtrit(degrees_of_freedom, UPPER_QUANTILE)) * math.sqrt(total_variance)
    return mean - math.hypot(mean - ci[0], margin), mean + math.hypot(ci[1] - mean, margin)


def widen_comparison(comparison: Comparison, *seed_scores: Sequence[float]) -> Comparison:
    """Apply `widen_interval` to a comparison, and recompute its verdict."""
    ci = widen_interval(comparison.mean, comparison.ci, *seed_scores)
    return replace(comparison, ci=ci, verdict=compute_verdict(ci, comparison.n))


def compute_seed_threshold(seed_sd: float, fold_count: float, model_count: int) -> float:
    """Return the largest difference that seed variance alone explains, at `CONFIDENCE`.

    Args:
        seed_sd: The standard deviation of one fold's score over seeds.
        fold_count: The number of independently fitted folds that are compared.
        model_count: The number of compared models that have only one seed.
    """
    return NormalDist().inv_cdf(UPPER_QUANTILE) * seed_sd * math.sqrt(model_count / fold_count)


def apply_tie_threshold(comparison: Comparison, threshold: float) -> Comparison:
    """Set a significant `verdict` to "tied" if `abs(comparison.mean) <= threshold`."""
    if not comparison.is_significant or abs(comparison.mean) > threshold:
        return comparison
    return replace(comparison, verdict="tied", seed_spread=threshold)
