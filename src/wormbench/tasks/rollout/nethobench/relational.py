"""Score relations between regions, and mutual information (Kraskov et al., first estimator)."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import permutations

import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma

from wormbench.tasks.rollout.nethobench import common
from wormbench.tasks.rollout.nethobench.common import (
    EPSILON,
    MAX_TRACE_STEPS,
    MIN_TRACE_STEPS,
    average_defined,
    flatten_rows,
    scale_robustly,
    to_region_major,
)

NEIGHBOUR_COUNT = 5
MAX_INFORMATION_ROWS = 1500
MAD_TO_SD = 1.4826  # for a normal distribution


class JitteredSamples:
    """One variable's samples, scaled, jittered to break ties, and sorted once for all pairs.

    `variable_index` is 0 for the first variable of a pair and 1 for the second. It selects the
    jitter.
    """

    def __init__(self, samples: np.ndarray, variable_index: int) -> None:
        sd = samples.std()
        scaled = samples / (sd if sd >= 10 * np.finfo(float).eps else 1)
        jitter = _generate_jitter(len(samples))[variable_index]
        self.values = scaled + 1e-10 * max(1, np.abs(scaled).mean()) * jitter
        self._order = self.values.argsort()
        self._padded_values = np.concatenate([[-np.inf], self.values[self._order], [np.inf]])

    def count_neighbours(self, radii: np.ndarray) -> np.ndarray:
        """Count the other samples strictly within each sample's radius, in sorted order."""
        values = self._padded_values
        centres = values[1:-1]
        radii = radii[self._order]
        # A neighbour lies exactly on each radius. So search with a margin for rounding, and then
        # narrow the range by the same subtraction that gave the radius.
        search_radii = radii + 4 * np.spacing(np.abs(centres) + radii)
        first = values.searchsorted(centres - search_radii)
        last = values.searchsorted(centres + search_radii) - 1
        while (is_outside := (centres - values[first] >= radii) & (values[first] < centres)).any():
            first += is_outside
        while (is_outside := (values[last] - centres >= radii) & (values[last] > centres)).any():
            last -= is_outside
        return last - first


def estimate_mutual_information(x: JitteredSamples, y: JitteredSamples) -> float:
    """Return the mutual information in nats."""
    points = np.column_stack([x.values, y.values])
    tree = KDTree(points, leafsize=16, balanced_tree=False, compact_nodes=False)
    radii = tree.query(points, [NEIGHBOUR_COUNT + 1], p=np.inf)[0][:, 0]
    psi = _tabulate_digamma(len(points))
    marginal_terms = psi[x.count_neighbours(radii)].mean() + psi[y.count_neighbours(radii)].mean()
    return max(0.0, float(psi[-1] + psi[NEIGHBOUR_COUNT - 1] - marginal_terms))


def score_fidelity(truth: np.ndarray, forecast: np.ndarray) -> dict[str, float]:
    """Score the mutual information between each true trace and its forecast."""
    sequence_count, step_count, _ = truth.shape
    if step_count < MIN_TRACE_STEPS:
        return {"MI": math.nan}
    pairs = np.stack([flatten_rows(to_region_major(values)) for values in (truth, forecast)], 1)
    if step_count > MAX_TRACE_STEPS:
        rng = np.random.default_rng(0)
        pairs = np.array(
            [pair[:, common.sample_indices(rng, step_count, MAX_TRACE_STEPS)] for pair in pairs]
        )
    centred = pairs - np.median(pairs, axis=-1, keepdims=True)
    robust_sd = MAD_TO_SD * np.median(np.abs(centred), axis=-1)
    spread = common.select_first_above(1e-12, robust_sd, pairs.std(axis=-1))
    information = [
        estimate_mutual_information(JitteredSamples(x, 0), JitteredSamples(y, 1))
        for x, y in centred / spread[..., None]
    ]
    by_sequence = np.quantile(np.reshape(information, (sequence_count, -1)), 0.1, axis=1)
    lower_decile = np.quantile(by_sequence, 0.1)
    return {"MI": float(lower_decile / (1 + lower_decile))}


def score_relational(truth: np.ndarray, forecast: np.ndarray) -> dict[str, float]:
    truth_rows = scale_robustly(flatten_rows(truth))
    forecast_rows = scale_robustly(flatten_rows(forecast))

    def score_matrix(compute_matrix: Callable[[np.ndarray], np.ndarray]) -> float:
        return _score_upper_triangles(compute_matrix(truth_rows), compute_matrix(forecast_rows))

    lag_scores = [score_matrix(partial(_compute_lagged_covariance, lag=lag)) for lag in (1, 2, 4)]
    return {
        "GRAPH": _score_graphs(flatten_rows(truth), flatten_rows(forecast)),
        "CrossRegionMI": score_matrix(_compute_information_matrix),
        "LaggedCovariance": average_defined(lag_scores),
        "ImpulseResponse": score_matrix(_fit_transition_matrix),
    }


@lru_cache(maxsize=4)
def _generate_jitter(sample_count: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal((2, sample_count))


@lru_cache(maxsize=4)
def _tabulate_digamma(sample_count: int) -> np.ndarray:
    """Return digamma(n + 1) at each index n."""
    return digamma(np.arange(1, sample_count + 1))


def _score_upper_triangles(truth: np.ndarray, forecast: np.ndarray) -> float:
    indices = np.triu_indices(len(truth), 1)
    terms = [
        common.compute_correlation_similarity(truth[indices], forecast[indices]),
        common.compute_error_similarity(truth[indices], forecast[indices]),
    ]
    return average_defined(terms, [0.6, 0.4])


def _score_graphs(truth_rows: np.ndarray, forecast_rows: np.ndarray) -> float:
    """Return the geometric mean of the similarities in edges, node strength and clustering."""
    truth_edges, truth_strength, truth_clustering = _build_correlation_graph(truth_rows)
    edges, strength, clustering = _build_correlation_graph(forecast_rows)
    strength_error = np.abs(truth_strength - strength).mean() / (truth_strength.mean() + EPSILON)
    terms = [
        np.minimum(truth_edges, edges).sum() / np.maximum(truth_edges, edges).sum(),
        common.to_similarity(strength_error),
        1 - np.abs(truth_clustering - clustering).mean(),
    ]
    return float(np.clip(terms, 1e-6, 1).prod() ** (1 / 3))


def _build_correlation_graph(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges of the strongest 15% of pairs, and the node strengths and clustering."""
    weights = np.abs(np.corrcoef(rows.T))
    sources, targets = np.triu_indices(len(weights), 1)
    edge_count = max(3, math.ceil(0.15 * len(sources)))
    strongest = weights[sources, targets].argsort()[-edge_count:]
    edges = np.zeros_like(weights)
    edges[sources[strongest], targets[strongest]] = 1
    edges[targets[strongest], sources[strongest]] = 1
    degrees = edges.sum(axis=1)
    clustering = (edges @ edges @ edges).diagonal() / np.maximum(degrees * (degrees - 1), 1)
    return edges, weights.sum(axis=1), clustering


def _compute_information_matrix(rows: np.ndarray) -> np.ndarray:
    sampled_rows = rows[common.sample_indices(0, len(rows), MAX_INFORMATION_ROWS)]
    columns = np.ascontiguousarray(scale_robustly(sampled_rows).T)
    x_samples = [JitteredSamples(column, 0) for column in columns]
    y_samples = [JitteredSamples(column, 1) for column in columns]
    information = np.zeros((len(columns), len(columns)))
    for i, j in permutations(range(len(columns)), 2):
        information[i, j] = estimate_mutual_information(x_samples[i], y_samples[j])
    return (information + information.T) / 2


def _compute_lagged_covariance(rows: np.ndarray, lag: int) -> np.ndarray:
    past_rows = rows[:-lag]
    return (past_rows - past_rows.mean(axis=0)).T @ rows[lag:] / (len(past_rows) - 1)


def _fit_transition_matrix(rows: np.ndarray) -> np.ndarray:
    """Regress each row on the previous one, with a ridge penalty of 0.01.

    The normal equations would be singular if `rows` diverged, so this uses least squares.
    """
    penalty_rows = 0.1 * np.eye(rows.shape[1])
    inputs = np.vstack([rows[:-1], penalty_rows])
    targets = np.vstack([rows[1:], np.zeros_like(penalty_rows)])
    return np.linalg.lstsq(inputs, targets)[0].T
