"""Time realism and fidelity on 58×720×16, against a direct transcription of their definitions.

The transcription loops over traces and uses scikit-learn's and SciPy's estimators. It shares only
the persistent homology routines, which those libraries lack. The two must agree to 1e-6.
"""

import math
import time
from itertools import permutations

import numpy as np
from numpy.linalg import norm
from numpy.random import default_rng
from scipy import signal, stats
from sklearn.cluster import MiniBatchKMeans
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import PCA
from sklearn.feature_selection import mutual_info_regression
from sklearn.neighbors import NearestNeighbors

from wormbench.rollout import realism
from wormbench.tasks.rollout.nethobench.geometry import compute_lifetimes, subsample_farthest_points

SEQUENCE_COUNT = 58
STEP_COUNT = 720
REGION_COUNT = 16
EPSILON = 1e-8
FAMILY_WEIGHTS = [0.22, 0.18, 0.24, 0.18, 0.18]


def convert_to_score(distance):
    return 1 / (1 + distance)


def average_with_low_quantile(scores):
    return (np.mean(scores) + np.quantile(scores, 0.1)) / 2


def score_worst_regions(distances, fraction):
    return convert_to_score(np.sort(distances)[:, -math.ceil(fraction * REGION_COUNT) :].mean())


def score_quantiles(x, y, levels=(0.1, 0.25, 0.5, 0.75, 0.9)):
    if min(len(x), len(y)) < 8:
        return np.nan
    scale = next(spread for spread in (stats.iqr(x), x.std(), 0.05) if spread >= 0.05)
    distance = np.abs(np.quantile(x, levels) - np.quantile(y, levels)).mean()
    return convert_to_score(distance / (scale + EPSILON))


def score_correlation(x, y):
    return (1 + stats.pearsonr(x, y)[0]) / 2


def score_rmse(x, y):
    return convert_to_score(np.sqrt(np.mean((x - y) ** 2)) / x.std())


def score_matrices(x, y):
    upper = np.triu_indices(REGION_COUNT, 1)
    return 0.6 * score_correlation(x[upper], y[upper]) + 0.4 * score_rmse(x[upper], y[upper])


def score_histograms(true_labels, forecast_labels, bin_count):
    x, y = (
        np.bincount(labels.ravel(), minlength=bin_count) / labels.size
        for labels in (true_labels, forecast_labels)
    )
    return 0.4 * np.minimum(x, y).sum() + 0.25 * score_correlation(x, y) + 0.35 * score_rmse(x, y)


def score_vectors(x, y):
    return 1 - norm(np.subtract(x, y)) / (norm(x) + norm(y))


def scale_robustly(x, reference=None):
    reference = x if reference is None else reference
    return (x - np.median(reference, axis=0)) / stats.iqr(reference, axis=0)


def split_sequences(x):
    return x.reshape(SEQUENCE_COUNT, STEP_COUNT, -1)


def estimate_mutual_information(x, y):
    return mutual_info_regression(x[:, None], y, n_neighbors=5, random_state=0)[0]


def project_to_latents(truth, forecast, max_components):
    """Return both arrays in the principal components of `truth`, and those components."""
    pca = PCA().fit(stats.zscore(truth))
    count = np.clip((pca.explained_variance_ratio_.cumsum() < 0.9).sum() + 1, 2, max_components)
    components = pca.components_[:count].T
    latents = [((x - truth.mean(0)) / truth.std(0)) @ components for x in (truth, forecast)]
    return latents, components


def compute_autocorrelations(x):
    return [np.corrcoef(x[:-lag], x[lag:])[0, 1] for lag in (1, 2, 4, 8, 16, 32, 48)]


def compare_traces(truth, forecast, spread):
    """Return the seven statistics that compare one region's traces in one sequence."""
    traces = (truth, forecast)
    low, high = np.quantile(np.r_[truth, forecast], [0.001, 0.999])
    edges = np.linspace(low, high, 61)
    counts = [
        np.r_[(x < edges[0]).sum(), np.histogram(x, edges)[0], (x > edges[-1]).sum()] + 1e-12
        for x in traces
    ]
    divergence = (stats.entropy(*counts) + stats.entropy(*counts[::-1])) / 2
    tails = np.r_[1:11, 90:100] / 100
    level_score = score_vectors(*map(compute_autocorrelations, traces))
    difference_score = score_vectors(*(compute_autocorrelations(np.diff(x)) for x in traces))
    spectra = [signal.welch(x, 30, nperseg=256)[1][1:] for x in traces]
    powers = [spectrum.sum() for spectrum in spectra]
    spectral_overlap = np.sqrt(spectra[0] / powers[0] * spectra[1] / powers[1]).sum()
    standardised = [(x - np.median(x)) / (1.4826 * stats.median_abs_deviation(x)) for x in traces]
    return (
        convert_to_score(divergence),
        np.abs(np.quantile(truth, tails) - np.quantile(forecast, tails)).mean() / spread,
        abs(truth.mean() - forecast.mean()) / spread,
        np.sqrt(np.mean((truth - forecast) ** 2)) / spread,
        (level_score + difference_score) / 2,
        np.sqrt(spectral_overlap * min(powers) / max(powers)),
        estimate_mutual_information(*standardised),
    )


def compute_path_features(path):
    speeds = norm(np.diff(path, axis=0), axis=1)
    displacement = norm(path[-1] - path[0])
    return (
        speeds.sum(),
        displacement,
        norm(path - path.mean(0), axis=1).mean(),
        displacement / (speeds.sum() + EPSILON),
        score_correlation(speeds[1:], speeds[:-1]),
    )


def score_trajectories(truth, forecast):
    latents, components = project_to_latents(truth, forecast, 3)
    terms = []
    for axes in zip(latents[0].T, latents[1].T, strict=True):
        low, high = np.quantile(axes[0], [0.02, 0.98])
        counts = (np.histogram(x.clip(low, high), 12, (low, high))[0] for x in axes)
        terms.append(np.minimum(*counts).sum() / len(truth))
    velocities = [
        np.concatenate(np.diff(split_sequences(x @ components), axis=1)) for x in (truth, forecast)
    ]
    turn_cosines = [
        (x[1:] * x[:-1]).sum(1) / (norm(x[1:], axis=1) * norm(x[:-1], axis=1) + EPSILON)
        for x in velocities
    ]
    terms.append(score_quantiles(*(norm(x, axis=1) for x in velocities)))
    terms.append(score_quantiles(turn_cosines[0], turn_cosines[1], (0.1, 0.3, 0.5, 0.7, 0.9)))
    true_features, forecast_features = (
        np.mean([compute_path_features(path) for path in split_sequences(x)], axis=0)
        for x in project_to_latents(truth, forecast, 4)[0]
    )
    distance = np.mean(np.abs(forecast_features - true_features) / (true_features + EPSILON))
    return 0.6 * np.mean(terms) + 0.4 * convert_to_score(distance)


def compute_relations(x):
    """Return the graph statistics, mutual information, lagged covariances and VAR(1) matrix."""
    correlations = np.abs(np.corrcoef(x.T))
    threshold = np.sort(correlations[np.triu_indices(REGION_COUNT, 1)])[-18]
    edges = (correlations >= threshold) & ~np.eye(REGION_COUNT, dtype=bool)
    clustering = np.array(
        [edges[np.ix_(row, row)].sum() / max(row.sum() * (row.sum() - 1), 1) for row in edges]
    )
    scaled = scale_robustly(x)
    sample = scale_robustly(scaled[default_rng(0).choice(len(scaled), 1500, replace=False)])
    information = np.zeros((REGION_COUNT, REGION_COUNT))
    for i, j in permutations(range(REGION_COUNT), 2):
        information[i, j] = estimate_mutual_information(sample[:, i], sample[:, j])
    covariances = [
        np.cov(scaled[:-lag].T, scaled[lag:].T)[:REGION_COUNT, REGION_COUNT:] for lag in (1, 2, 4)
    ]
    gram = scaled[:-1].T @ scaled[:-1] + 0.01 * np.eye(REGION_COUNT)
    response = np.linalg.solve(gram, scaled[:-1].T @ scaled[1:]).T
    degrees = correlations.sum(1)
    return edges, degrees, clustering, (information + information.T) / 2, covariances, response


def score_relations(truth, forecast):
    edges, degrees, clustering, information, covariances, responses = zip(
        compute_relations(truth), compute_relations(forecast), strict=True
    )
    graph_scores = [
        (edges[0] & edges[1]).sum() / (edges[0] | edges[1]).sum(),
        convert_to_score(np.abs(degrees[0] - degrees[1]).mean() / (degrees[0].mean() + EPSILON)),
        1 - np.abs(clustering[0] - clustering[1]).mean(),
    ]
    return (
        stats.gmean(np.clip(graph_scores, 1e-6, 1)),
        score_matrices(*information),
        np.mean(list(map(score_matrices, *covariances))),
        score_matrices(*responses),
    )


def score_homology(point_clouds):
    lifetimes = (compute_lifetimes(subsample_farthest_points(x)) for x in point_clouds)
    scores = []
    for x, y in zip(*lifetimes, strict=True):
        total_score = convert_to_score(abs(x.sum() - y.sum()) / (x.sum() + 0.05))
        scores.append(np.nanmean([score_quantiles(x, y, (0.25, 0.5, 0.75, 0.9)), total_score]))
    return np.mean(scores)


def sample_rows(arrays, row_count, seed):
    rng = default_rng(seed)
    return [x[rng.choice(len(x), row_count, replace=False)] for x in arrays]


def score_geometry(truth, forecast):
    latents = project_to_latents(truth, forecast, 3)[0]
    sequences = np.linspace(0, SEQUENCE_COUNT - 1, 48).astype(int)
    endpoints = [split_sequences(x)[sequences][:, [0, -1]].reshape(96, -1) for x in latents]
    neighbour_distances = (
        NearestNeighbors(n_neighbors=5).fit(x).kneighbors()[0][:, -1]
        for x in sample_rows(latents, 128, seed=3)
    )
    local_score = np.sqrt(
        score_homology(sample_rows(latents, 96, seed=0)) * score_quantiles(*neighbour_distances)
    )
    covariances = (LedoitWolf().fit(scale_robustly(x)).covariance_ for x in (truth, forecast))
    eigenvalues, eigenvectors = zip(*map(np.linalg.eigh, covariances), strict=True)
    rank = min(6, *((x[::-1].cumsum() < 0.85 * x.sum()).sum() + 1 for x in eigenvalues))
    subspace_score = norm(eigenvectors[0][:, -rank:].T @ eigenvectors[1][:, -rank:]) ** 2 / rank
    return 0.75 * score_homology(endpoints) + 0.25 * local_score, subspace_score


def score_states(truth, forecast):
    pca = PCA(3).fit(scale_robustly(truth))
    latents = [pca.transform(scale_robustly(x, truth)) for x in (truth, forecast)]
    shared_rng = default_rng(0)
    fit_rows, true_rows, forecast_rows = (
        rng.choice(len(truth), 30000, replace=False)
        for rng in (shared_rng, shared_rng, default_rng(1))
    )
    scores = []
    for state_count in (11, 12):
        sample = latents[0][fit_rows][default_rng(state_count).choice(30000, 10000, replace=False)]
        kmeans = MiniBatchKMeans(state_count, n_init=10, random_state=state_count, batch_size=2048)
        states = list(map(kmeans.fit(sample).predict, latents))
        scores.append(score_histograms(states[0][true_rows], states[1][forecast_rows], state_count))
        if state_count == 11:
            for lag in (1, 2, 3):
                true_transitions, forecast_transitions = (
                    x[:, :-lag] * state_count + x[:, lag:] for x in map(split_sequences, states)
                )
                scores.append(
                    score_histograms(true_transitions, forecast_transitions, state_count**2)
                )
    return scores


def compute_reference_scores(true_sequences, forecast_sequences):
    """Return the composite and the fidelity score. The three unweighted scores are omitted."""
    truth = true_sequences.reshape(-1, REGION_COUNT)
    forecast = forecast_sequences.reshape(-1, REGION_COUNT)
    spreads = stats.iqr(truth, axis=0)
    statistics = [
        list(map(compare_traces, x.T, y.T, spreads))
        for x, y in zip(true_sequences, forecast_sequences, strict=True)
    ]
    histograms, tails, means, errors, autocorrelations, spectra, information = np.moveaxis(
        np.array(statistics), -1, 0
    )
    moments = np.abs(np.log((forecast.var(0) + EPSILON) / (truth.var(0) + EPSILON)))
    for weight, moment in ((0.5, stats.skew), (0.25, stats.kurtosis)):
        moments += weight * np.abs(moment(forecast, bias=False) - moment(truth, bias=False))
    distribution_scores = (
        average_with_low_quantile(stats.gmean(histograms, axis=1)),
        score_worst_regions(tails, 0.25),
        convert_to_score(moments).mean(),
        score_worst_regions(means, 0.1),
    )
    temporal_scores = (
        score_trajectories(truth, forecast),
        average_with_low_quantile(autocorrelations),
        average_with_low_quantile(spectra),
    )
    families = [
        distribution_scores,
        temporal_scores,
        score_relations(truth, forecast),
        score_geometry(truth, forecast),
        score_states(truth, forecast),
    ]
    composite = np.dot(FAMILY_WEIGHTS, [np.mean(family) for family in families])
    nats = np.quantile(np.quantile(information, 0.1, axis=1), 0.1)
    return composite, 0.65 * score_worst_regions(errors, 0.25) + 0.35 * nats / (1 + nats)


def main():
    noise = default_rng(0).normal(size=(2, SEQUENCE_COUNT, STEP_COUNT, REGION_COUNT))
    mixing = default_rng(1).normal(size=(REGION_COUNT, REGION_COUNT))
    mixing /= np.arange(1, REGION_COUNT + 1)[:, None]
    truth, independent = signal.lfilter([1], [1, -0.95], noise, axis=2) @ mixing
    forecast = 0.5 * truth + 0.7 * independent
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        scores = realism(truth, forecast)
        reference_start = time.perf_counter()
        expected = compute_reference_scores(truth, forecast)
        timings.append((reference_start - start, time.perf_counter() - reference_start))
        actual = (scores["composite_score"], scores["FIDELITY_SCORE"])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
    seconds, reference_seconds = np.median(timings, axis=0)
    print(f"{seconds:.2f} s against {reference_seconds:.2f} s, {reference_seconds / seconds:.1f}x")


if __name__ == "__main__":
    main()
