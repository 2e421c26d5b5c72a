"""Score the distribution of the values, regardless of their order in time."""

import math

import numpy as np

from wormbench.tasks.rollout.nethobench import common
from wormbench.tasks.rollout.nethobench.common import (
    EPSILON,
    MAX_TRACE_STEPS,
    MIN_TRACE_STEPS,
    flatten_rows,
    score_worst_regions,
    to_region_major,
    to_similarity,
)

BIN_COUNT = 60
TAIL_LEVELS = np.concatenate([np.linspace(0.01, 0.1, 10), np.linspace(0.9, 0.99, 10)])


def score_distribution(truth: np.ndarray, forecast: np.ndarray) -> dict[str, float]:
    _, spread = common.compute_median_and_spread(flatten_rows(truth), threshold=0)
    # (sequences, regions, truth and forecast, steps)
    traces = np.stack([to_region_major(truth), to_region_major(forecast)], axis=2)
    sorted_traces = np.sort(traces)
    errors = truth - forecast
    return {
        "KL_or_JSD": _score_divergence(sorted_traces),
        "QNT": _score_tails(traces, sorted_traces, spread),
        "MOM": _score_moments(flatten_rows(truth), flatten_rows(forecast)),
        "Mean": score_worst_regions(np.abs(errors.mean(axis=1)) / spread, 0.1),
        "Error": score_worst_regions(np.sqrt((errors**2).mean(axis=1)) / spread, 0.25),
    }


def _score_divergence(sorted_traces: np.ndarray) -> float:
    """Score the symmetric Kullback-Leibler divergence between each pair of histograms."""
    pooled = np.sort(sorted_traces.reshape(*sorted_traces.shape[:2], -1))
    low, high = np.quantile(pooled, [0.001, 0.999], axis=-1)
    low, high = np.where(low < high, (low, high), (pooled[..., 0], pooled[..., -1]))
    edges = np.linspace(low, np.where(low < high, high, low + 1e-6), BIN_COUNT + 1, axis=-1)
    edges[..., -1] = np.nextafter(edges[..., -1], np.inf)  # the last bin is closed
    cumulative_counts = np.empty((*sorted_traces.shape[:3], BIN_COUNT + 1))
    for index in np.ndindex(sorted_traces.shape[:3]):
        cumulative_counts[index] = sorted_traces[index].searchsorted(edges[index[:2]])
    counts = np.diff(cumulative_counts, prepend=0, append=sorted_traces.shape[-1]) + 1e-12
    truth, forecast = np.moveaxis(counts / counts.sum(-1, keepdims=True), 2, 0)
    similarity = to_similarity(((truth - forecast) * np.log(truth / forecast)).sum(-1) / 2)
    return common.compute_pessimistic_mean(np.exp(np.log(similarity).mean(axis=1)))


def _score_tails(traces: np.ndarray, sorted_traces: np.ndarray, spread: np.ndarray) -> float:
    step_count = traces.shape[-1]
    if step_count < MIN_TRACE_STEPS:
        return math.nan
    if step_count > MAX_TRACE_STEPS:
        rng = np.random.default_rng(0)
        subsamples = [
            trace[common.sample_indices(rng, step_count, MAX_TRACE_STEPS)]
            for trace in flatten_rows(traces)
        ]
        sorted_traces = np.sort(subsamples).reshape(*traces.shape[:3], -1)
    lower_ranks, fractions = np.divmod(TAIL_LEVELS * (sorted_traces.shape[-1] - 1), 1)
    indices = lower_ranks.astype(int)
    quantiles = (
        sorted_traces[..., indices] * (1 - fractions) + sorted_traces[..., indices + 1] * fractions
    )
    distances = np.abs(quantiles[:, :, 0] - quantiles[:, :, 1]).mean(-1)
    return score_worst_regions(distances / spread, 0.25)


def _score_moments(truth_rows: np.ndarray, forecast_rows: np.ndarray) -> float:
    differences = np.abs(_compute_moments(truth_rows) - _compute_moments(forecast_rows))
    return float(to_similarity([1, 0.5, 0.25] @ differences).mean())


def _compute_moments(rows: np.ndarray) -> np.ndarray:
    """Return each column's log variance, and its bias-corrected skewness and excess kurtosis."""
    n = len(rows)
    z = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    skewness = (z * z * z).mean(axis=0) * math.sqrt(n * (n - 1)) / (n - 2)
    kurtosis = ((n + 1) * (((z * z) ** 2).mean(axis=0) - 3) + 6) * (n - 1) / ((n - 2) * (n - 3))
    return np.array([np.log(rows.var(axis=0) + EPSILON), skewness, kurtosis])
