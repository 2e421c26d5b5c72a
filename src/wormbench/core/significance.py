"""Test differences between two results, and between groups of units such as genotypes."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import combinations
from math import comb
from statistics import fmean
from typing import Any, Literal, TypeVar

import numpy as np

from wormbench.core.results import SEED_PARAMETER, Result, compute_overall_score
from wormbench.core.seeds import apply_tie_threshold, compute_seed_threshold, widen_comparison
from wormbench.core.stats import CONFIDENCE, RESOLUTION, Comparison, Interval, compare_paired
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, format_name_list

ALPHA = round(1 - CONFIDENCE, 6)
PERMUTATIONS = 9999
MAX_CONTRASTS = 200

ContrastVerdict = Literal["higher", "lower", "no evidence", "too few"]


@dataclass(frozen=True)
class GroupContrast:
    """The mean of one group minus the mean of another."""

    group: str
    control: str
    sizes: tuple[int, int]
    means: tuple[float, float]
    difference: float
    ci: Interval = None  # Welch's
    p: float | None = None  # two-sided
    corrected_p: float | None = None  # by Holm's method, over all the contrasts
    verdict: ContrastVerdict = "too few"


ContrastT = TypeVar("ContrastT", bound=GroupContrast)


def select_shared_folds(first: Result, second: Result) -> tuple[Result, Result]:
    """Return both results such that a unit that both have covers the same data in each.

    Raises:
        WormbenchError: If the results cannot be compared.
    """
    if (first.status == "validation") != (second.status == "validation"):
        raise WormbenchError(
            f"Only one of {first.label} and {second.label} is a validation result, which cannot "
            "be compared with a test result. Run both with `validate=True`, or neither."
        )
    if (first.task, first.benchmark.digest) != (second.task, second.benchmark.digest):
        raise WormbenchError(
            f"{first.label} and {second.label} were scored on different benchmarks "
            f"({first.benchmark.name} {first.benchmark.digest[:8]} and {second.benchmark.name} "
            f"{second.benchmark.digest[:8]}). Score both on the same "
            + ("data and folds." if first.status == "validation" else "data and neurons.")
        )
    folds = [result.breakdown.get("fold", {}).keys() for result in (first, second)]
    shared_folds = folds[0] & folds[1]
    if folds[0] != folds[1] and shared_folds and find_task(first.task).metadata.folds_split_units:
        return _select_folds(first, shared_folds), _select_folds(second, shared_folds)
    shared_units = first.per_unit.keys() & second.per_unit.keys()
    if first.weights:  # a unit is complete if it has the same size as in a result of all folds
        is_split = (first.partial and second.partial) or any(
            first.weights[unit] != second.weights[unit] for unit in shared_units
        )
    else:
        is_split = find_task(first.task).metadata.folds_split_units
    if not shared_units or (is_split and folds[0] != folds[1]):
        raise WormbenchError(
            f"{first.label} and {second.label} cover different folds. Run both on the same folds."
        )
    return first, second


def align_results(first: Result, second: Result) -> tuple[Result, Result]:
    """Return both results with their scores restricted to what `compare_results` compares."""
    first, second = select_shared_folds(first, second)
    units = first.per_unit.keys() & second.per_unit.keys()
    return _select_units(first, units), _select_units(second, units)


def compare_results(first: Result, second: Result) -> Comparison:
    """Return `first` minus `second`, on the folds and units that both scored."""
    first, second = select_shared_folds(first, second)
    scores = {unit: score for unit, score in first.per_unit.items() if unit in second.per_unit}
    weights = [first.weights.get(unit, 1) for unit in scores]
    seed_scores = [
        [fmean([run.per_unit[unit] for unit in scores], weights) for run in result.seeds]
        for result in (first, second)
    ]
    comparison = compare_paired(scores, second.per_unit, weights=first.weights)
    return adjust_for_seed_variance(comparison, first, second, seed_scores)


def adjust_for_seed_variance(
    comparison: Comparison,
    first: Result,
    second: Result,
    seed_scores: Sequence[Sequence[float]] = (),
    measure: str | None = None,
) -> Comparison:
    """Widen `comparison` by the variance of `seed_scores`, which has one sequence per result.

    A stochastic model with one seed is assumed to vary by the task's `metadata.seed_sd`, and a
    difference that this explains becomes a tie.
    """
    units = first.per_unit.keys() & second.per_unit or first.per_unit.keys()
    if all(second.per_unit.get(unit) == first.per_unit[unit] for unit in units):
        return comparison
    comparison = widen_comparison(comparison, *seed_scores)
    is_measured = all(result.seeds and not has_one_seed(result) for result in (first, second))
    if not is_measured and _get_configuration(first) == _get_configuration(second):
        # The difference is then itself an instance of seed-to-seed variation.
        return apply_tie_threshold(comparison, abs(comparison.mean))
    single_seed_count = sum(has_one_seed(result) for result in (first, second))
    if not single_seed_count:
        return comparison
    metadata = find_task(first.task).metadata
    seed_sd = 0.0
    if metadata.seed_sd:
        seed_sd = metadata.seed_sd[metadata.measures.index(measure) if measure else 0]
    fold_counts = [  # scaled by the fraction of each result's units that are compared
        len(result.breakdown["fold"]) * len(units) / len(result.per_unit)
        for result in (first, second)
        if result.breakdown.get("fold") and result.per_unit
    ]
    threshold = compute_seed_threshold(seed_sd, min(fold_counts, default=1), single_seed_count)
    return apply_tie_threshold(comparison, threshold)


def has_one_seed(result: Result) -> bool:
    """Check for a stochastic model whose variation is unmeasured.

    Seeds that all give the same scores measure nothing: the model takes its seed from elsewhere.
    Published scores and files of predictions have no recorded seed.
    """
    provenance = result.provenance
    is_stochastic = provenance.seed is not None and not provenance.deterministic
    return is_stochastic and all(run.per_unit == result.seeds[0].per_unit for run in result.seeds)


def compute_contrasts(
    values: Mapping[str, float], group_by_unit: Mapping[str, str | None], control: str | None = None
) -> list[GroupContrast]:
    """Compare each group with `control`, or else every pair. Skip units that have no group."""
    groups: dict[str, list[float]] = {}
    for unit in sorted(values):
        if group := group_by_unit.get(unit):
            groups.setdefault(group, []).append(values[unit])
    pairs = select_group_pairs(sorted(groups), control)
    contrasts = [
        compare_groups(first, second, np.array(groups[first]), np.array(groups[second]))
        for first, second in pairs
    ]
    return correct_by_holm(contrasts, [compute_minimum_p(contrast.sizes) for contrast in contrasts])


def correct_by_holm(
    uncorrected: Sequence[ContrastT], minimum_p: Sequence[float]
) -> list[ContrastT]:
    """Set `corrected_p` and `verdict`. `minimum_p` is the lowest p that each test can give."""
    corrected = list(uncorrected)
    tested = sorted((item.p, index) for index, item in enumerate(corrected) if item.p is not None)
    corrected_p = 0.0
    for rank, (p, index) in enumerate(tested):
        factor = len(tested) - rank
        corrected_p = min(1, max(corrected_p, p * factor))
        contrast = replace(corrected[index], corrected_p=corrected_p)
        if corrected_p <= ALPHA:
            contrast = replace(contrast, verdict="higher" if contrast.difference > 0 else "lower")
        elif minimum_p[index] * factor <= ALPHA:
            contrast = replace(contrast, verdict="no evidence")
        corrected[index] = contrast
    return corrected


def select_group_pairs(names: Sequence[str], control: str | None) -> list[tuple[str, str]]:
    """Return each name paired with `control`, or every pair of names if `control` is None."""
    if len(names) < 2:
        raise WormbenchError(
            "A comparison needs at least two conditions, and the data has "
            f"{format_name_list(names) or 'none'}. Set each animal's condition in animals.csv, or "
            "by its subdirectory, and build the data again."
        )
    if control is not None and control not in names:
        raise WormbenchError(
            f"There is no condition {control!r}. Choose from {format_name_list(names, 20)}."
        )
    if control is None:
        pairs = list(combinations(names, 2))
    else:
        pairs = [(name, control) for name in names if name != control]
    if len(pairs) > MAX_CONTRASTS:
        raise WormbenchError(
            f"{len(names)} conditions make {len(pairs)} comparisons, and the limit is "
            f"{MAX_CONTRASTS}. Pass `control=...`, or merge some conditions."
        )
    return pairs


def compute_minimum_p(sizes: tuple[int, int], paired: bool = False) -> float:
    """Return the minimum two-sided permutation p-value for the two group sizes."""
    first_size, second_size = sizes
    if paired:
        return 2 / 2**first_size
    return (2 if first_size == second_size else 1) / comb(first_size + second_size, first_size)


def compare_groups(
    group: str, control: str, first: np.ndarray, second: np.ndarray
) -> GroupContrast:
    """Compare two independent samples, without correcting for multiple tests."""
    from scipy.special import stdtrit

    sizes = len(first), len(second)
    means = float(first.mean()), float(second.mean())
    difference = means[0] - means[1]
    if min(sizes) < 2:
        return GroupContrast(group, control, sizes, means, difference)
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in (first, second)])
    variances += RESOLUTION**2
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (np.array(sizes) - 1)).sum()
    margin = float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2) * np.sqrt(variances.sum()))
    ci = difference - margin, difference + margin
    p = _compute_permutation_p(np.concatenate([first, second]), len(first))
    return GroupContrast(group, control, sizes, means, difference, ci, p)


def generate_permutations(count: int, group_size: int) -> np.ndarray:
    """Return index rows whose first `group_size` entries form a group. Row 0 is the identity."""
    if comb(count, group_size) <= PERMUTATIONS:
        indices = set(range(count))
        groups = combinations(range(count), group_size)
        return np.array([[*group, *sorted(indices - {*group})] for group in groups])
    permutations = np.tile(np.arange(count), (PERMUTATIONS + 1, 1))
    permutations[1:] = np.random.default_rng(0).permuted(permutations[1:], axis=1)
    return permutations


def _select_folds(result: Result, folds: Set[str]) -> Result:
    if result.breakdown["fold"].keys() == folds:
        return result
    subset = find_task(result.task).select_folds(result, folds)
    runs = [_select_folds(run, folds) for run in result.seeds]
    return _replace_scores(replace(result, breakdown=subset.breakdown), subset.per_unit, runs)


def _select_units(result: Result, units: Set[str]) -> Result:
    if result.per_unit.keys() == units:
        return result
    per_unit = {unit: value for unit, value in result.per_unit.items() if unit in units}
    return _replace_scores(result, per_unit, [_select_units(run, units) for run in result.seeds])


def _replace_scores(result: Result, per_unit: dict[str, float], runs: list[Result]) -> Result:
    subset = replace(result, per_unit=per_unit, seeds=runs, partial=True, comparisons={})
    return replace(subset, score=compute_overall_score(subset))


def _get_configuration(result: Result) -> list[Any]:
    """Return what defines a run's model, apart from its seeds. Other results are all distinct."""
    provenance = result.provenance
    if provenance.seed is None:
        return [id(result)]
    parameters = [
        {name: value for name, value in values.items() if not SEED_PARAMETER.search(name)}
        for values in (provenance.settings, provenance.environment)
    ]
    code = [provenance.code, provenance.files, provenance.image]
    return [result.label, provenance.graph, code, parameters]


def _compute_permutation_p(values: np.ndarray, group_size: int) -> float:
    """Return the two-sided permutation p-value of Welch's t, which allows unequal variances."""
    permutations = generate_permutations(len(values), group_size)
    first, second = np.split(values[permutations], [group_size], axis=1)
    variance = sum(
        sample.var(axis=1, ddof=1) / sample.shape[1] + RESOLUTION**2 for sample in (first, second)
    )
    t = np.abs(first.mean(axis=1) - second.mean(axis=1)) / np.sqrt(variance)
    return float((t >= t[0] - RESOLUTION).mean())  # row 0 is the observed grouping
