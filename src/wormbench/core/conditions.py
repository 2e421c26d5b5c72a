"""Compare the conditions in a result, overall and per neuron."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from wormbench.core.results import Result
from wormbench.core.significance import (
    ALPHA,
    PERMUTATIONS,
    ContrastVerdict,
    GroupContrast,
    compare_groups,
    compare_results,
    compute_minimum_p,
    correct_by_holm,
    generate_permutations,
    select_group_pairs,
)
from wormbench.core.stats import RESOLUTION

MIN_SAMPLE_SIZE = 3  # units per condition that must have a neuron for it to be tested

# One unit's values in one condition, by neuron and measure.
NeuronValues = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class NeuronContrast:
    """One neuron's `measure` in a condition, against the same in the control."""

    neuron: str
    measure: str  # "score" or "amplitude"
    sizes: tuple[int, int]
    means: tuple[float, float]  # geometric means for the amplitude
    corrected_p: float
    verdict: ContrastVerdict


@dataclass(frozen=True)
class ConditionContrast(GroupContrast):
    """The difference between two conditions, overall and per neuron."""

    paired: bool = False
    units: list[str] = field(default_factory=list)  # the units that were compared
    neurons: list[NeuronContrast] = field(default_factory=list)  # if the results have them


class Observation(NamedTuple):
    """One unit in one condition."""

    score: float
    neurons: NeuronValues


def compare_conditions(
    results: Sequence[Result], control: str | None = None
) -> list[ConditionContrast]:
    """Compare conditions on one result's scores, or on the first of two minus the second."""
    observations = _collect_observations(results)
    pairs = select_group_pairs(sorted(observations), control)
    contrasts = [_compare_pair(observations, *pair, len(pairs)) for pair in pairs]
    minimum_p = [compute_minimum_p(contrast.sizes, contrast.paired) for contrast in contrasts]
    return correct_by_holm(contrasts, minimum_p)


def get_condition_rows(row: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    """Return the statistics of each condition in one unit's row of a breakdown."""
    return row.get("conditions") or ({row["condition"]: row} if row.get("condition") else {})


def compare_neurons(
    group: Sequence[NeuronValues], control: Sequence[NeuronValues], paired: bool, family_count: int
) -> list[NeuronContrast]:
    """Test every neuron and measure, and return them in ascending order of p.

    If `paired`, `group[i]` and `control[i]` are the same unit. Each p is corrected by Westfall and
    Young's step-down method, and multiplied by `family_count`, the number of condition pairs.
    """
    keys = sorted(set().union(*group) & set().union(*control))
    if not keys:
        return []
    values = np.array([[unit.get(key, np.nan) for key in keys] for unit in (*group, *control)])
    is_amplitude = np.array([measure == "amplitude" for _, measure in keys])
    values[:, is_amplitude] = np.log(values[:, is_amplitude])
    first, second = np.split(values, [len(group)])
    if paired:
        incomplete = np.isnan(first - second)
        first[incomplete] = second[incomplete] = np.nan
        statistics = _permute_signs(first - second)
    else:
        statistics = _permute_groups(values, len(group))
    corrected_p = np.minimum(_correct_step_down(statistics) * family_count, 1)

    contrasts = []
    for index in np.lexsort((-statistics[0], corrected_p)):
        samples = [sample[~np.isnan(sample[:, index]), index] for sample in (first, second)]
        sizes = len(samples[0]), len(samples[1])
        if min(sizes) < MIN_SAMPLE_SIZE:
            continue
        means = np.array([sample.mean() for sample in samples])
        verdict: ContrastVerdict = "too few"
        if corrected_p[index] <= ALPHA:
            verdict = "higher" if means[0] > means[1] else "lower"
        elif compute_minimum_p(sizes, paired) * family_count <= ALPHA:
            verdict = "no evidence"
        if is_amplitude[index]:
            means = np.exp(means)
        first_mean, second_mean = means.tolist()
        neuron, measure = keys[index]
        p = float(corrected_p[index])
        contrasts.append(
            NeuronContrast(neuron, measure, sizes, (first_mean, second_mean), p, verdict)
        )
    return contrasts


def compute_sign_flip_p(differences: np.ndarray) -> float:
    """Return the two-sided p-value of the paired permutation test."""
    totals = np.abs(_generate_signs(len(differences)) @ differences)
    return float((totals >= totals[0] - RESOLUTION).mean())


def _generate_signs(count: int) -> np.ndarray:
    """Return all sign patterns, or a random sample of them. Row 0 is the observed one."""
    if 2**count <= PERMUTATIONS:
        return np.array(list(product([1.0, -1.0], repeat=count)))
    signs = np.random.default_rng(0).choice([1.0, -1.0], (PERMUTATIONS + 1, count))
    signs[0] = 1
    return signs


def _permute_signs(differences: np.ndarray) -> np.ndarray:
    """Return the paired statistic for each sign pattern and column. NaN is a missing value."""
    count = np.isfinite(differences).sum(axis=0)
    differences = np.nan_to_num(differences)
    sums = _generate_signs(len(differences)) @ differences
    mean, variance = _compute_moments(count, sums, (differences**2).sum(axis=0))
    statistics = _normalize_t(mean**2 / variance, np.maximum(count - 1, 1))
    return np.where(count >= MIN_SAMPLE_SIZE, statistics, 0)


def _permute_groups(values: np.ndarray, group_size: int) -> np.ndarray:
    """Return Welch's statistic for each permutation and column. NaN is a missing value."""
    in_group = generate_permutations(len(values), group_size).argsort(axis=1) < group_size
    present = np.isfinite(values).astype(np.float64)
    centered = np.nan_to_num(values - np.nanmean(values, axis=0))
    counts = [indicator @ present for indicator in (in_group, ~in_group)]
    (first_mean, first_variance), (second_mean, second_variance) = (
        _compute_moments(count, indicator @ centered, indicator @ centered**2)
        for count, indicator in zip(counts, (in_group, ~in_group), strict=True)
    )
    variance = first_variance + second_variance
    degrees_of_freedom = variance**2 / (
        first_variance**2 / np.maximum(counts[0] - 1, 1)
        + second_variance**2 / np.maximum(counts[1] - 1, 1)
    )
    statistics = _normalize_t((first_mean - second_mean) ** 2 / variance, degrees_of_freedom)
    return np.where(np.minimum(*counts) >= MIN_SAMPLE_SIZE, statistics, 0)


def _compute_moments(
    count: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and its squared standard error."""
    count = np.maximum(count, 2)
    mean = sums / count
    return mean, np.maximum(squares / count - mean**2, 0) / (count - 1) + RESOLUTION**2


def _normalize_t(t_squared: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Convert t to an approximate z-score, so that small samples do not dominate the maxima."""
    return np.sqrt(degrees_of_freedom * np.log1p(t_squared / degrees_of_freedom))


def _correct_step_down(statistics: np.ndarray) -> np.ndarray:
    """Return each column's corrected p. Row 0 is observed, and the others are permutations."""
    ascending = statistics[0].argsort()
    maxima = np.maximum.accumulate(statistics[:, ascending], axis=1)
    p = (maxima >= maxima[0] * (1 - 1e-6)).mean(axis=0)
    return np.maximum.accumulate(p[::-1])[::-1][ascending.argsort()]


def _collect_observations(results: Sequence[Result]) -> dict[str, dict[str, Observation]]:
    """Return the observations by condition and unit."""
    first = results[0]
    observations = _read_observations(first)
    for second in results[1:]:
        compare_results(first, second)  # raises if they cannot be compared
        baselines = _read_observations(second)
        gains = {}
        for (condition, unit), observation in observations.items():
            if (condition, unit) in baselines:
                gains[condition, unit] = _subtract(observation, baselines[condition, unit])
            elif unit in second.per_unit and _get_rows(first)[unit].get("condition"):
                # The second result has no conditions, or other ones: its total score applies.
                gains[condition, unit] = _subtract(
                    observation, Observation(second.per_unit[unit], {})
                )
        observations = gains
    by_condition: dict[str, dict[str, Observation]] = {}
    for (condition, unit), observation in observations.items():
        by_condition.setdefault(condition, {})[unit] = observation
    return by_condition


def _get_rows(result: Result) -> Mapping[str, Mapping[str, Any]]:
    """Return the breakdown that has one row per unit."""
    units = result.per_unit.keys()
    return next((rows for rows in result.breakdown.values() if rows.keys() == units), {})


def _read_observations(result: Result) -> dict[tuple[str, str], Observation]:
    observations = {}
    for unit, row in _get_rows(result).items():
        for condition, statistics in get_condition_rows(row).items():
            neurons = {
                (neuron, measure): value
                for measure, key in (("score", "neuron_r2"), ("amplitude", "neuron_amplitude"))
                for neuron, value in statistics.get(key, {}).items()
            }
            score = result.per_unit[unit] if row.get("condition") else statistics["r2"]
            observations[condition, unit] = Observation(score, neurons)
    return observations


def _subtract(first: Observation, second: Observation) -> Observation:
    """Subtract the scores. The amplitudes describe the data, so they are kept."""
    neurons = {
        key: value - second.neurons[key] if key[1] == "score" else value
        for key, value in first.neurons.items()
        if key[1] != "score" or key in second.neurons
    }
    return Observation(first.score - second.score, neurons)


def _compare_pair(
    observations: Mapping[str, Mapping[str, Observation]], group: str, control: str, pair_count: int
) -> ConditionContrast:
    """Compare the units that have both conditions (paired) or only one, whichever are more."""
    names = (group, control)
    shared_units = sorted(observations[group].keys() & observations[control].keys())
    exclusive_units = [sorted(observations[name].keys() - shared_units) for name in names]
    paired = len(shared_units) >= max(min(map(len, exclusive_units)), 1)
    group_units, control_units = [shared_units, shared_units] if paired else exclusive_units
    samples = [
        [observations[group][unit] for unit in group_units],
        [observations[control][unit] for unit in control_units],
    ]
    first, second = (np.array([item.score for item in sample]) for sample in samples)
    compare = _compare_paired if paired else compare_groups
    contrast = compare(group, control, first, second)
    first_neurons, second_neurons = ([item.neurons for item in sample] for sample in samples)
    return ConditionContrast(
        **vars(contrast),
        paired=paired,
        units=sorted({*group_units, *control_units}),
        neurons=compare_neurons(first_neurons, second_neurons, paired, pair_count),
    )


def _compare_paired(
    group: str, control: str, first: np.ndarray, second: np.ndarray
) -> GroupContrast:
    """Return the mean difference, with Student's interval and a sign-flip test."""
    from scipy.special import stdtrit

    differences = first - second
    count = len(differences)
    mean = float(differences.mean())
    means = float(first.mean()), float(second.mean())
    if count < 2:
        return GroupContrast(group, control, (count, count), means, mean)
    margin = float(stdtrit(count - 1, 1 - ALPHA / 2) * differences.std(ddof=1) / np.sqrt(count))
    ci = mean - margin, mean + margin
    p = compute_sign_flip_p(differences)
    return GroupContrast(group, control, (count, count), means, mean, ci, p)
