"""Compute the network's inputs: causal statistics of one recording's recorded neurons.

Every statistic decays with time. None counts frames or sums the whole past, so none leaks the
position in the recording or the zero sum of a z-scored trace. Constant factors only bring the
features to similar scales.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wormbench_baselines.forecast.adaptive.online import (
    delay,
    fill_forward,
    forecast_online_ridge,
    regress_on_other_neurons,
    smooth,
)

BLOCK_LENGTH = 16  # frames between refits
SPANS = (2, 4, 8, 16, 40, 100, 200)
# Columns of `Features.neuron_features`.
FEATURE_GROUPS = {
    "recent": slice(0, 12),
    "slow": slice(12, 26),
    "partners": slice(26, 37),
    "ridges": slice(37, 52),
}
FEATURE_COUNT = 52
MAX_FEATURE_VALUE = 1e4  # training keeps the features in half precision


@dataclass(frozen=True)
class Features:
    neurons: Tensor  # (N,): the recorded columns
    mask: Tensor  # (T, N)
    x: Tensor  # (T, N), with gaps filled
    base: Tensor  # (T, N): a fixed autoregressive forecast, which the network corrects
    neuron_features: Tensor  # (T, N, FEATURE_COUNT)
    pair_features: Tensor  # (blocks, N, N, 2): fast and slow regression weights


def extract_features(
    recording: np.ndarray, recording_mask: np.ndarray, horizon: int, out: Tensor | None = None
) -> Features:
    """Compute the features. `out`, of any dtype and device, receives `neuron_features`."""
    neurons = torch.from_numpy(np.flatnonzero(recording_mask.any(axis=0)))
    mask = torch.tensor(recording_mask, dtype=torch.bool)[:, neurons]
    x = fill_forward(torch.tensor(recording, dtype=torch.float32)[:, neurons], mask)
    neuron_features = torch.empty(*x.shape, FEATURE_COUNT) if out is None else out
    columns = iter(neuron_features.unbind(-1))

    def append_features(*features: Tensor) -> None:
        """Write to the next columns at once, so that no feature is held in memory twice."""
        for feature in features:
            next(columns).copy_(feature.clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE))

    mean = dict(zip(SPANS, smooth(x, SPANS), strict=True))
    base = 0.42 * x + 0.2 * mean[4] + 0.2 * mean[16] + 0.1 * mean[100]
    residual = (x - delay(base, horizon)) * mask * delay(mask, horizon)
    append_features(x, *(2 * (delay(x, k) - x) for k in range(1, 8)))
    append_features(*(2 * (mean[span] - x) for span in SPANS))
    noise, noise_features = _compute_noise_features(x, mask, residual)
    append_features(*noise_features)

    # The regressions below run in float64, so that a prefix gives the same values as the whole.
    bands = [
        (band * mask).double() for band in (x - mean[4], mean[2] - mean[16], mean[8] - mean[100])
    ]
    noise_scale = noise.double() + 0.15
    detrended = (x - mean[40]) * mask
    del mean, noise_features  # lowers peak memory
    scaled_fast = (bands[0] / noise_scale).tanh_()
    pair_features, partner_estimates = _compute_partner_features(
        scaled_fast, noise_scale, detrended
    )
    for gain, estimate, lags in ((3, partner_estimates[0], 4), (2, partner_estimates[1], 3)):
        append_features(*_stack_lags(gain * estimate.float(), lags))
    del noise_scale, detrended
    append_features(
        *_compute_ridge_features(scaled_fast, bands, partner_estimates, residual, horizon)
    )
    return Features(neurons, mask, x, base, neuron_features, pair_features)


def _compute_partner_features(
    scaled_fast: Tensor, noise_scale: Tensor, detrended: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Regress each neuron on the others. Return the fast and slow weights, and the estimates."""
    fast_weights, fast_estimates = regress_on_other_neurons(scaled_fast, BLOCK_LENGTH, 500, 60)
    slow_weights, slow_estimates = regress_on_other_neurons(
        detrended.double(), BLOCK_LENGTH, 1000, 150
    )
    return torch.stack([fast_weights, slow_weights], -1), [
        fast_estimates.mul_(noise_scale),
        slow_estimates,
    ]


def _stack_lags(values: Tensor, lags: int) -> list[Tensor]:
    return [*(delay(values, k) for k in range(lags)), *smooth(values, (4, 12))]


def _compute_noise_features(
    x: Tensor, mask: Tensor, residual: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the running noise level, and features of variance, autocorrelation and skewness."""
    difference = (x - delay(x, 1)) * delay(mask, 1)
    coverage = smooth(mask.float(), (12, 200)) + 1e-2
    variance = (smooth(difference**2, (12, 200)) + 2e-3) / coverage

    def average_observed(values: Tensor) -> Tensor:
        return smooth(values, [200])[0] / coverage[1]

    residual_variance = average_observed(residual**2) + 0.02
    return variance[1].sqrt(), [
        *(variance.log() / 2 + 0.7),
        *(
            3 * average_observed(difference * delay(difference, k)) / variance[1]
            for k in range(1, 7)
        ),
        (average_observed(difference**3) / variance[1] ** 1.5).asinh(),
        residual_variance.log() / 2,
        (average_observed(residual**3) / residual_variance**1.5).asinh(),
    ]


def _compute_ridge_features(
    scaled_fast: Tensor,
    bands: list[Tensor],
    partner_estimates: list[Tensor],
    residual: Tensor,
    horizon: int,
) -> list[Tensor]:
    """Return five ridge forecasts of the residual, their calibration slopes, and the products."""
    fast, middle, slow = bands
    target = residual.double()

    def forecast_residual(
        inputs: Tensor, targets: Tensor, memory: int, *penalties: float
    ) -> list[Tensor]:
        outputs = forecast_online_ridge(inputs, targets, horizon, BLOCK_LENGTH, memory, penalties)
        return [output.float().view_as(residual) for output in outputs]

    def compute_calibration(forecast: Tensor) -> Tensor:
        delayed = delay(forecast, horizon)
        covariance, variance = smooth(torch.stack([delayed * residual, delayed**2], 1), [150])[
            0
        ].unbind(1)
        return covariance / (variance + 0.01)

    forecasts = [
        *forecast_residual(torch.cat([scaled_fast, delay(scaled_fast, 1)], 1), target, 1000, 400),
        *forecast_residual(torch.cat(bands, 1).tanh_(), target, 1000, 100, 1000),
        *forecast_residual(torch.cat([fast, middle], 1).tanh_(), target, 150, 100),
    ]
    lagged_signals = [
        *((fast, k) for k in range(5)),
        *((values, 0) for values in (middle, slow, *partner_estimates)),
        (partner_estimates[0], 1),
    ]
    design = target.new_empty(*target.shape, len(lagged_signals))
    for column, (values, lag) in enumerate(lagged_signals):
        design[..., column] = delay(values, lag)
    forecasts += forecast_residual(design, target[..., None], 500, 20)
    del design
    calibrations = [compute_calibration(forecast) for forecast in forecasts]
    forecasts = [forecast.mul_(4) for forecast in forecasts]
    return [*forecasts, *calibrations, *map(torch.mul, forecasts, calibrations)]
