"""Score the geometry of the state space, with Vietoris-Rips persistence in dimensions 0 and 1."""

import math

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.cluster import MiniBatchKMeans
from sklearn.covariance import ledoit_wolf

from wormbench.tasks.rollout.nethobench import common
from wormbench.tasks.rollout.nethobench.common import (
    average_defined,
    compute_quantile_similarity,
    flatten_rows,
    sample_indices,
)

MAX_POINTS = 64
MAX_ENDPOINT_SEQUENCES = 48
MAX_HISTOGRAM_ROWS = 30_000
MAX_KMEANS_ROWS = 10_000
STATE_COUNTS = (11, 12)
TRANSITION_STATE_COUNT = 11
TRANSITION_LAGS = (1, 2, 3)


def score_geometry(truth: np.ndarray, forecast: np.ndarray) -> dict[str, float]:
    return {
        "MANI": _score_manifold(truth, forecast),
        "SubspaceAngle": _score_subspace(truth, forecast),
        **_score_states(truth, forecast),
    }


def subsample_farthest_points(points: np.ndarray) -> np.ndarray:
    """Select up to MAX_POINTS points greedily, each the farthest from those already selected."""
    if len(points) <= MAX_POINTS:
        return points
    distances = squareform(pdist(points))
    indices = [0]
    while len(indices) < MAX_POINTS:
        indices.append(int(distances[indices].min(axis=0).argmax()))
    return points[indices]


def compute_lifetimes(points: np.ndarray) -> list[np.ndarray]:
    """Return the finite positive lifetimes of components and of loops, by persistent cohomology."""
    point_count = len(points)
    lengths = pdist(points).astype(np.float32).astype(np.float64)
    edge_order = lengths.argsort(kind="stable")
    lengths = lengths[edge_order]
    sources, targets = np.array(np.triu_indices(point_count, 1))[:, edge_order]

    components = np.arange(point_count)
    loop_edges = []
    component_lifetimes = []
    for edge, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if components[source] == components[target]:
            loop_edges.append(edge)
        else:
            components[components == components[source]] = components[target]
            component_lifetimes.append(lengths[edge])

    # A triangle's id orders it by its longest edge, and then by the sum of its vertices.
    ids_per_edge = 3 * point_count
    edge_ranks = squareform(edge_order.argsort())
    vertices = np.arange(point_count)
    longest_edges = np.maximum(
        np.maximum(edge_ranks[sources], edge_ranks[targets]), np.arange(len(lengths))[:, None]
    )
    triangle_ids = ids_per_edge * longest_edges + (sources + targets)[:, None] + vertices
    is_third_vertex = (vertices != sources[:, None]) & (vertices != targets[:, None])
    cofaces = triangle_ids[is_third_vertex].reshape(len(lengths), -1)
    reduced_columns: dict[int, set[int]] = {}
    loop_lifetimes = []
    for edge in reversed(loop_edges):
        column = set(cofaces[edge].tolist())
        while (pivot := min(column)) in reduced_columns:
            column ^= reduced_columns[pivot]
        reduced_columns[pivot] = column
        loop_lifetimes.append(lengths[pivot // ids_per_edge] - lengths[edge])
    return [
        np.array([lifetime for lifetime in lifetimes if lifetime > 0])
        for lifetimes in (component_lifetimes, loop_lifetimes)
    ]


def _score_subspace(truth: np.ndarray, forecast: np.ndarray) -> float:
    """Return the mean squared cosine of the principal angles between the main subspaces."""

    def compute_axes(values: np.ndarray) -> tuple[np.ndarray, int]:
        covariance, _ = ledoit_wolf(common.scale_robustly(flatten_rows(values)))
        return common.compute_principal_axes(covariance, 0.85)

    truth_axes, truth_axis_count = compute_axes(truth)
    forecast_axes, forecast_axis_count = compute_axes(forecast)
    axis_count = min(truth_axis_count, forecast_axis_count, 6)
    cosines = truth_axes[:, :axis_count].T @ forecast_axes[:, :axis_count]
    return float((cosines**2).sum() / axis_count)


def _score_manifold(truth: np.ndarray, forecast: np.ndarray) -> float:
    """Compare the topology of the paths' endpoints, and the topology and density of all points."""
    latent_paths = common.project_latent_paths(truth, forecast, 3)[:2]

    def sample_points(seed: int, max_count: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [
            rows[sample_indices(rng, len(rows), max_count)]
            for rows in map(flatten_rows, latent_paths)
        ]

    sequence_count = min(len(truth), MAX_ENDPOINT_SEQUENCES)
    sequence_indices = np.linspace(0, len(truth) - 1, sequence_count).astype(int)
    endpoints = [flatten_rows(paths[sequence_indices][:, [0, -1]]) for paths in latent_paths]
    truth_radii, forecast_radii = (
        np.sort(cdist(points, points))[:, 5]  # the distance to the fifth neighbour
        for points in sample_points(3, 128)
    )
    density_score = compute_quantile_similarity(truth_radii, forecast_radii)
    point_score = math.sqrt(_score_topology(*sample_points(0, 96)) * density_score)
    return average_defined([_score_topology(*endpoints), point_score], [0.75, 0.25])


def _score_topology(truth_points: np.ndarray, forecast_points: np.ndarray) -> float:
    if len(truth_points) < 16:
        return math.nan
    truth_lifetimes = compute_lifetimes(subsample_farthest_points(truth_points))
    forecast_lifetimes = compute_lifetimes(subsample_farthest_points(forecast_points))
    return average_defined(list(map(_score_lifetimes, truth_lifetimes, forecast_lifetimes)))


def _score_lifetimes(truth: np.ndarray, forecast: np.ndarray) -> float:
    if not len(truth) or not len(forecast):
        return float(len(truth) == len(forecast))
    quantile_score = compute_quantile_similarity(truth, forecast, (0.25, 0.5, 0.75, 0.9))
    total_score = common.to_similarity(abs(truth.sum() - forecast.sum()) / (truth.sum() + 0.05))
    return average_defined([quantile_score, total_score])


def _score_states(truth: np.ndarray, forecast: np.ndarray) -> dict[str, float]:
    """Cluster the truth into states, and compare their occupancy and their transitions."""
    median, spread = common.compute_median_and_spread(flatten_rows(truth))
    truth_rows = (flatten_rows(truth) - median) / spread
    forecast_rows = (flatten_rows(forecast) - median) / spread
    axes = common.compute_principal_axes(np.cov(truth_rows.T), 1)[0][:, :3]
    truth_points = (truth_rows - truth_rows.mean(axis=0)) @ axes
    forecast_points = (forecast_rows - truth_rows.mean(axis=0)) @ axes
    rng = np.random.default_rng(0)
    candidate_points = truth_points[sample_indices(rng, len(truth_points), MAX_HISTOGRAM_ROWS)]
    truth_indices = sample_indices(rng, len(truth_points), MAX_HISTOGRAM_ROWS)
    forecast_indices = sample_indices(1, len(forecast_points), MAX_HISTOGRAM_ROWS)
    scores = {}
    for state_count in STATE_COUNTS:
        centres = _fit_state_centres(candidate_points, state_count)
        truth_states = cdist(truth_points, centres).argmin(axis=1)
        forecast_states = cdist(forecast_points, centres).argmin(axis=1)
        scores[f"LatentStateOccupancyK{state_count}"] = _score_histograms(
            truth_states[truth_indices], forecast_states[forecast_indices], state_count
        )
        if state_count != TRANSITION_STATE_COUNT:
            continue
        state_paths = np.reshape([truth_states, forecast_states], (2, len(truth), -1))
        for lag in TRANSITION_LAGS:
            transitions = state_paths[..., :-lag] * state_count + state_paths[..., lag:]
            scores[f"LatentStateTransitionLag{lag}K{state_count}"] = _score_histograms(
                transitions[0].ravel(), transitions[1].ravel(), state_count**2
            )
    return scores


def _fit_state_centres(points: np.ndarray, state_count: int) -> np.ndarray:
    seed = state_count
    points = points[sample_indices(seed, len(points), MAX_KMEANS_ROWS)]
    kmeans = MiniBatchKMeans(
        state_count, n_init=10, random_state=seed, batch_size=min(2048, len(points))
    )
    return kmeans.fit(points).cluster_centers_


def _score_histograms(
    truth_labels: np.ndarray, forecast_labels: np.ndarray, label_count: int
) -> float:
    truth = np.bincount(truth_labels, minlength=label_count) / len(truth_labels)
    forecast = np.bincount(forecast_labels, minlength=label_count) / len(forecast_labels)
    terms = [
        np.minimum(truth, forecast).sum(),
        common.compute_correlation_similarity(truth, forecast),
        common.compute_error_similarity(truth, forecast),
    ]
    return average_defined(terms, [0.4, 0.25, 0.35])
