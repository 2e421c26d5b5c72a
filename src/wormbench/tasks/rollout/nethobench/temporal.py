"""Score the trajectories, autocorrelations and power spectra of the traces."""

from collections.abc import Sequence

import numpy as np
from scipy.signal import welch

from wormbench.tasks.rollout.nethobench import common
from wormbench.tasks.rollout.nethobench.common import (
    EPSILON,
    average_defined,
    compute_pessimistic_mean,
    flatten_rows,
    to_region_major,
)

ZERO_TOLERANCE = 1e-12
# In steps at 30 Hz.
AUTOCORRELATION_LAGS = (1, 2, 4, 8, 16, 32, 48)
DIRECTIONAL_LAGS = (1, 2, 4, 8)


def score_temporal(truth: np.ndarray, forecast: np.ndarray, rate_hz: float) -> dict[str, float]:
    # (truth and forecast, sequences, regions, steps)
    traces = np.array([to_region_major(truth), to_region_major(forecast)])
    trajectory_scores = [
        _score_occupancy_and_motion(truth, forecast),
        _score_path_shapes(truth, forecast),
    ]
    return {
        "TRJDIST": average_defined(trajectory_scores, [0.6, 0.4]),
        "ACF": _score_autocorrelations(traces, _scale_lags(AUTOCORRELATION_LAGS, rate_hz)),
        "DirectionalDynamics": _score_directions(traces, _scale_lags(DIRECTIONAL_LAGS, rate_hz)),
        **_score_spectra(traces, rate_hz),
    }


def _scale_lags(lags_at_30_hz: Sequence[int], rate_hz: float) -> list[int]:
    return sorted({max(1, round(lag / 30 * rate_hz)) for lag in lags_at_30_hz})


def _score_occupancy_and_motion(truth: np.ndarray, forecast: np.ndarray) -> float:
    """Compare the histogram along each latent axis, the speeds, and the angles between steps."""
    truth_paths, forecast_paths, axes = common.project_latent_paths(truth, forecast, 3)
    terms = list(map(_compute_overlap, flatten_rows(truth_paths).T, flatten_rows(forecast_paths).T))
    velocities = np.array(
        [flatten_rows(np.diff(values @ axes, axis=1)) for values in (truth, forecast)]
    )
    speeds = np.linalg.norm(velocities, axis=-1)
    dot_products = (velocities[:, 1:] * velocities[:, :-1]).sum(-1)
    cosines = dot_products / (speeds[:, 1:] * speeds[:, :-1] + EPSILON)
    terms += [
        common.compute_quantile_similarity(speeds[0], speeds[1]),
        common.compute_quantile_similarity(cosines[0], cosines[1], (0.1, 0.3, 0.5, 0.7, 0.9)),
    ]
    return average_defined(terms)


def _compute_overlap(truth: np.ndarray, forecast: np.ndarray) -> float:
    """Return the intersection of two histograms over the central 96% of `truth`."""
    low, high = np.quantile(truth, [0.02, 0.98])
    truth_counts, _ = np.histogram(truth.clip(low, high), 12, (low, high))
    forecast_counts, _ = np.histogram(forecast.clip(low, high), 12, (low, high))
    return np.minimum(truth_counts, forecast_counts).sum() / len(truth)


def _score_path_shapes(truth: np.ndarray, forecast: np.ndarray) -> float:
    truth_paths, forecast_paths, _ = common.project_latent_paths(truth, forecast, 4)
    truth_features = _compute_path_features(truth_paths)
    errors = np.abs(_compute_path_features(forecast_paths) - truth_features)
    return common.to_similarity(average_defined(errors / (truth_features + EPSILON)))


def _compute_path_features(paths: np.ndarray) -> np.ndarray:
    """Return the mean length, displacement, radius, straightness and speed autocorrelation."""
    speeds = np.linalg.norm(np.diff(paths, axis=1), axis=-1)
    lengths = speeds.sum(axis=1)
    displacements = np.linalg.norm(paths[:, -1] - paths[:, 0], axis=-1)
    radii = np.linalg.norm(paths - paths.mean(axis=1, keepdims=True), axis=-1).mean(axis=1)
    straightness = displacements / (lengths + EPSILON)
    autocorrelations = [common.compute_correlation_similarity(row[1:], row[:-1]) for row in speeds]
    features = (lengths, displacements, radii, straightness, autocorrelations)
    return np.array([average_defined(feature) for feature in features])


def _score_autocorrelations(traces: np.ndarray, lags: list[int]) -> float:
    """Compare the autocorrelations of the traces, and those of their increments."""
    terms = [
        common.compute_norm_similarity(*_compute_autocorrelations(values, lags))
        for values in (traces, np.diff(traces))
    ]
    mean_terms = np.ma.masked_invalid(np.array(terms)).mean(axis=0)
    return compute_pessimistic_mean(mean_terms.filled(np.nan))


def _compute_autocorrelations(traces: np.ndarray, lags: list[int]) -> np.ndarray:
    """Return Pearson's r at each lag, or NaN for a constant trace or fewer than three pairs."""
    traces = traces - traces[..., :1]  # keeps the sums small, and exactly zero for a constant trace
    correlations = np.full((*traces.shape[:-1], len(lags)), np.nan)
    for index, lag in enumerate(lags):
        pair_count = traces.shape[-1] - lag
        if pair_count < 3:
            continue
        x = traces[..., :-lag]
        y = traces[..., lag:]
        x_sum = x.sum(-1)
        y_sum = y.sum(-1)
        x_squares = np.vecdot(x, x) - x_sum**2 / pair_count
        y_squares = np.vecdot(y, y) - y_sum**2 / pair_count
        product = x_squares * y_squares
        scale = np.sqrt(np.where(product > ZERO_TOLERANCE**2, product, np.nan))
        correlations[..., index] = (np.vecdot(x, y) - x_sum * y_sum / pair_count) / scale
    return correlations


def _score_spectra(traces: np.ndarray, rate_hz: float) -> dict[str, float]:
    """Compare the shape and the total power of Welch's spectra, without the zero frequency."""
    densities = welch(traces, rate_hz, nperseg=min(256, traces.shape[-1]))[1][..., 1:]
    powers = densities.sum(-1)
    is_constant = powers <= ZERO_TOLERANCE
    powers = np.where(is_constant, 1, powers)
    shape_scores = np.sqrt(densities.prod(axis=0)).sum(-1) / np.sqrt(powers.prod(axis=0))
    power_scores = powers.min(0) / powers.max(0)
    # Two constant traces score 1, and a constant trace against a varying one scores 0.
    shape_scores = np.where(is_constant.any(0), is_constant.all(0), shape_scores)
    power_scores = np.where(is_constant.any(0), is_constant.all(0), power_scores)
    return {
        "PSD": compute_pessimistic_mean(np.sqrt(shape_scores * power_scores)),
        "PSDShape": compute_pessimistic_mean(shape_scores),
        "PSDPower": compute_pessimistic_mean(power_scores),
    }


def _score_directions(traces: np.ndarray, lags: list[int]) -> float:
    """Compare each sequence's lagged correlations between the regions that are not constant."""
    step_count = traces.shape[-1]
    lags = [lag for lag in lags if step_count - lag >= 3]
    scores = []
    for pair in traces.swapaxes(0, 1):
        sd = pair.std(axis=-1, ddof=1, keepdims=True)
        is_varying = (sd > ZERO_TOLERANCE).all(axis=0)[:, 0]
        if is_varying.sum() >= 2 and lags:
            z = (pair - pair.mean(-1, keepdims=True))[:, is_varying] / sd[:, is_varying]
            correlations = np.stack(
                [z[..., :-lag] @ z[..., lag:].mT / (step_count - lag - 1) for lag in lags], 1
            )
            scores.append(common.compute_norm_similarity(*correlations.reshape(2, -1)))
    return compute_pessimistic_mean(np.array(scores))
