"""The similarity measures and array operations that the realism scores share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

EPSILON = 1e-8
MIN_SCALE = 0.05
# The tail and fidelity scores are NaN for a shorter trace, and subsample a longer one.
MIN_TRACE_STEPS = 80
MAX_TRACE_STEPS = 1200


def to_similarity(distance: Any) -> Any:
    return 1 / (1 + distance)


def average_defined(values: Any, weights: Sequence[float] | None = None) -> float:
    """Return the weighted mean of the values that are not NaN, or NaN if there are none."""
    is_defined = ~np.isnan(values)
    if not is_defined.any():
        return math.nan
    all_weights = np.ones(is_defined.shape) if weights is None else np.array(weights)
    return float(np.average(np.asarray(values)[is_defined], weights=all_weights[is_defined]))


def compute_pessimistic_mean(values: np.ndarray) -> float:
    """Return the midpoint of the mean and the 10th percentile, ignoring NaN."""
    defined_values = values[~np.isnan(values)]
    if not defined_values.size:
        return math.nan
    return float(defined_values.mean() + np.quantile(defined_values, 0.1)) / 2


def score_worst_regions(distances: np.ndarray, fraction: float) -> float:
    """Score (sequences, regions) distances by the largest `fraction` in each sequence."""
    region_count = math.ceil(fraction * distances.shape[1])
    return float(to_similarity(np.sort(distances)[:, -region_count:].mean()))


def flatten_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def to_region_major(array: np.ndarray) -> np.ndarray:
    """Transpose (sequences, steps, regions) to a contiguous (sequences, regions, steps)."""
    return np.ascontiguousarray(array.swapaxes(1, 2))


def select_first_above(threshold: float, preferred: Any, fallback: Any) -> np.ndarray:
    """Return `preferred` where it exceeds `threshold`, else `fallback` where that does, else 1."""
    return np.where(preferred > threshold, preferred, np.where(fallback > threshold, fallback, 1))


def compute_median_and_spread(
    rows: np.ndarray, threshold: float = 1e-9
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median, and its interquartile range, else its sd, else 1."""
    low, median, high = np.quantile(np.sort(rows.T), [0.25, 0.5, 0.75], axis=1)
    return median, select_first_above(threshold, high - low, rows.std(axis=0))


def scale_robustly(rows: np.ndarray) -> np.ndarray:
    median, spread = compute_median_and_spread(rows)
    return (rows - median) / spread


def sample_indices(rng: np.random.Generator | int, size: int, max_count: int) -> np.ndarray:
    """Draw `max_count` distinct indices below `size`, or return all of them if there are fewer."""
    if size <= max_count:
        return np.arange(size)
    return np.random.default_rng(rng).choice(size, max_count, replace=False)


def compute_quantile_similarity(
    truth: np.ndarray, forecast: np.ndarray, levels: Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9)
) -> float:
    if min(len(truth), len(forecast)) < 8:
        return math.nan
    candidates = (np.subtract(*np.quantile(truth, [0.75, 0.25])), truth.std(), MIN_SCALE)
    scale = next(candidate for candidate in candidates if candidate >= MIN_SCALE)
    distance = np.abs(np.quantile(truth, levels) - np.quantile(forecast, levels)).mean()
    return to_similarity(distance / (scale + EPSILON))


def compute_correlation_similarity(truth: np.ndarray, forecast: np.ndarray) -> float:
    if len(truth) < 3 or min(truth.std(), forecast.std()) < EPSILON:
        return math.nan
    return (1 + np.corrcoef(truth, forecast)[0, 1]) / 2


def compute_error_similarity(truth: np.ndarray, forecast: np.ndarray) -> float:
    if len(truth) < 3:
        return math.nan
    scale = select_first_above(EPSILON, truth.std(), np.abs(truth).mean())
    return to_similarity(np.sqrt(np.mean((truth - forecast) ** 2)) / scale)


def compute_norm_similarity(truth: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """Return 1 − |truth − forecast| / (|truth| + |forecast|), over the last axis.

    Only the entries that are finite in both arrays count.
    """
    is_finite = np.isfinite(truth) & np.isfinite(forecast)

    def compute_norm(values: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.where(is_finite, values, 0), axis=-1)

    total_norm = compute_norm(truth) + compute_norm(forecast)
    distance = compute_norm(truth - forecast) / np.where(total_norm > 1e-12, total_norm, np.inf)
    return np.where(is_finite.any(-1), 1 - distance, np.nan)


def compute_principal_axes(
    covariance: np.ndarray, variance_fraction: float
) -> tuple[np.ndarray, int]:
    """Return the axes as columns, largest first, and how many explain `variance_fraction`."""
    variances, axes = np.linalg.eigh(covariance)
    cumulative_fractions = variances[::-1].cumsum() / variances.sum()
    return axes[:, ::-1], int(np.searchsorted(cumulative_fractions, variance_fraction)) + 1


def project_latent_paths(
    truth: np.ndarray, forecast: np.ndarray, max_axes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Z-score both arrays by `truth`. Return their projections on its main axes, and the axes."""
    mean = flatten_rows(truth).mean(axis=0)
    sd = flatten_rows(truth).std(axis=0)
    scale = np.where(sd < EPSILON, 1, sd)
    truth = (truth - mean) / scale
    forecast = (forecast - mean) / scale
    axes, axis_count = compute_principal_axes(flatten_rows(truth).T @ flatten_rows(truth), 0.9)
    axes = axes[:, : min(max(axis_count, 2), max_axes)]
    return truth @ axes, forecast @ axes, axes
