"""Bootstrap intervals and paired comparisons over units such as animals.

Imports nothing from wormbench: `publish` copies this file beside each metric.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Literal

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95
# Scores are reproducible to about this, so a smaller difference is rounding error.
RESOLUTION = 1e-6
# With fewer units, even a win on every unit has a two-sided p-value above 0.05.
MIN_VERDICT_UNITS = 6
# With fewer units, a percentile interval undercovers, so a verdict expands it.
LARGE_SAMPLE_UNITS = 30

Verdict = Literal["better", "tied", "worse", "too few"]
# None for a single unit, from which the variance between units cannot be estimated.
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Score:
    """A mean over units, and its confidence interval."""

    mean: float
    ci: Interval


@dataclass(frozen=True)
class Comparison:
    """A paired difference over `n` units, of which `wins` favour the first entry."""

    mean: float
    ci: Interval
    wins: int
    n: int
    verdict: Verdict
    # The tie threshold, if the verdict is "tied" only because of single-seed variance.
    seed_spread: float | None = None

    def __post_init__(self) -> None:
        # Results stored before 0.5.0 may hold "better" or "worse" on any number of units.
        if self.n < MIN_VERDICT_UNITS and self.is_significant:
            object.__setattr__(self, "verdict", "too few")

    @property
    def is_significant(self) -> bool:
        return self.verdict in ("better", "worse")


@lru_cache(maxsize=4)
def draw_resample_indices(unit_count: int, resamples: int = RESAMPLES) -> np.ndarray:
    """Return the unit indices of each bootstrap resample, with shape (resamples, unit_count)."""
    return np.random.default_rng(0).integers(0, unit_count, (resamples, unit_count))


def compute_percentile_interval(
    resampled: np.ndarray, unit_count: int, confidence: float = CONFIDENCE
) -> Interval:
    """Return the central `confidence` interval of `resampled`, or None if `unit_count < 2`."""
    if unit_count < 2:
        return None
    ranks = np.array([1 - confidence, 1 + confidence]) / 2 * (len(resampled) - 1)
    low, high = np.interp(ranks, np.arange(len(resampled)), np.sort(resampled))
    return float(low), float(high)


def get_interval_bounds(ci: Interval) -> tuple[float | None, float | None]:
    """Return (low, high), or (None, None) if there is no interval."""
    return ci or (None, None)


def compute_verdict(ci: Interval, unit_count: int, confidence: float = CONFIDENCE) -> Verdict:
    """Return "tied" if `ci` contains zero after the small-sample expansion for `unit_count`."""
    if not ci or unit_count < MIN_VERDICT_UNITS:
        return "too few"
    low, high = ci
    margin = (compute_expansion_factor(unit_count, confidence) - 1) * (high - low) / 2
    if low - margin > RESOLUTION:
        return "better"
    return "worse" if high + margin < -RESOLUTION else "tied"


@lru_cache
def compute_expansion_factor(unit_count: int, confidence: float = CONFIDENCE) -> float:
    """Return the width of Student's interval over that of a percentile one (Hesterberg, 2015)."""
    if not 1 < unit_count < LARGE_SAMPLE_UNITS:
        return 1
    # The quantile is integrated here because `evaluate` does not install SciPy for the metric, and
    # importing it would slow `score` on every small dataset. With n units, Student's t is
    # √(n − 1)·tan θ, for a θ whose density is proportional to cos θ^(n − 2).
    angles = np.linspace(0, np.pi / 2, 10_001)
    cdf = np.cumsum(np.cos(angles[1:] - angles[1] / 2) ** (unit_count - 2))  # unnormalised
    angle = np.interp(confidence * cdf[-1], cdf, angles[1:])
    # A resampled mean is bounded by the extreme units, which caps its z-score at about √n.
    z_score = min(NormalDist().inv_cdf((1 + confidence) / 2), unit_count**0.5)
    return max(float(unit_count**0.5 * np.tan(angle) / z_score), 1)


def bootstrap_mean(
    per_unit: Mapping[str, float],
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    weights: Mapping[str, float] | None = None,
) -> Score:
    """Return the mean over units, with a deterministic percentile bootstrap interval."""
    if not per_unit:
        raise ValueError("`per_unit` must have at least one score; got none.")
    if resamples < 1:
        raise ValueError(f"`resamples` must be >= 1; got {resamples!r}.")
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be > 0 and < 1; got {confidence!r}.")
    mean, resampled = resample_mean(per_unit, resamples, weights)
    return Score(mean, compute_percentile_interval(resampled, len(per_unit), confidence))


def resample_mean(
    per_unit: Mapping[str, float],
    resamples: int = RESAMPLES,
    weights: Mapping[str, float] | None = None,
) -> tuple[float, np.ndarray]:
    """Return the mean over units, and the mean of each resample."""
    units = sorted(per_unit)
    values = np.array([per_unit[unit] for unit in units], dtype=np.float64)
    if not np.isfinite(values).all():
        unit = units[np.isfinite(values).argmin()]
        raise ValueError(f"A bootstrap needs finite scores; got {per_unit[unit]} for {unit!r}.")
    sizes = np.array([weights[unit] if weights else 1 for unit in units], np.float64)
    totals = values * sizes
    indices = draw_resample_indices(len(units), resamples)
    resample_sizes = sizes[indices].sum(axis=1) if weights else len(units)
    return float(totals.sum() / sizes.sum()), totals.take(indices).sum(axis=1) / resample_sizes


def compare_paired(
    first: Mapping[str, float],
    second: Mapping[str, float],
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    weights: Mapping[str, float] | None = None,
) -> Comparison:
    """Return `first` minus `second` on the units of `first`, paired by id."""
    if missing := sorted(first.keys() - second.keys()):
        raise ValueError(f"The baseline has no score for {missing[0]!r}. Give one for every id.")
    differences = {unit: first[unit] - second[unit] for unit in first}
    score = bootstrap_mean(differences, resamples, confidence, weights)
    wins = sum(bool(difference > RESOLUTION) for difference in differences.values())
    verdict = compute_verdict(score.ci, len(first), confidence)
    return Comparison(score.mean, score.ci, wins, len(first), verdict)
