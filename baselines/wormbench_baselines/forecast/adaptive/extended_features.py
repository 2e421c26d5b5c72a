"""Compute the additional causal features of the large preset."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wormbench_baselines.forecast.adaptive.features import (
    BLOCK_LENGTH,
    FEATURE_COUNT,
    MAX_FEATURE_VALUE,
    Features,
)
from wormbench_baselines.forecast.adaptive.online import (
    accumulate_past_products,
    delay,
    forecast_online_ridge,
    regress_on_other_neurons,
    smooth,
)

EXTRA_NEURON_FEATURE_COUNT = 32
EXTRA_PAIR_FEATURE_COUNT = 5
EXTRA_SLOW_COLUMNS = slice(FEATURE_COUNT + 10, FEATURE_COUNT + 16)  # of `neuron_features`
MAX_ANALOGUE_AGE = 2048  # frames


class Signals(NamedTuple):
    """Hold (T, N) signals, which are zero in gaps except for the moving averages."""

    mean2: Tensor
    mean4: Tensor
    fast: Tensor  # three frequency bands
    middle: Tensor
    slow: Tensor
    detrended: Tensor
    difference: Tensor  # from the previous frame
    difference_rms: Tensor
    residual: Tensor  # of the base forecast


def extend_features(features: Features, horizon: int) -> Features:
    """Fill the remaining columns of `features.neuron_features`, and append pair features."""
    signals = _compute_signals(features, horizon)
    columns = chain(
        _compute_history_features(features.x, signals),
        _compute_forecast_features(signals, features.mask, horizon),
        _compute_partner_features(signals),
    )
    for column, feature in zip(
        range(FEATURE_COUNT, FEATURE_COUNT + EXTRA_NEURON_FEATURE_COUNT), columns, strict=True
    ):
        features.neuron_features[..., column] = feature.clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
    pairs = torch.stack(_compute_pair_features(signals, horizon), -1)
    return replace(features, pair_features=torch.cat([features.pair_features, pairs], -1))


def _compute_signals(features: Features, horizon: int) -> Signals:
    x = features.x
    mask = features.mask
    mean2, mean4, mean8, mean16, mean100 = smooth(x, (2, 4, 8, 16, 100))
    difference = (x - delay(x, 1)) * mask
    return Signals(
        mean2=mean2,
        mean4=mean4,
        fast=(x - mean4) * mask,
        middle=(mean2 - mean16) * mask,
        slow=(mean8 - mean100) * mask,
        detrended=(x - mean16) * mask,
        difference=difference,
        difference_rms=(smooth(difference**2, [200])[0] + 0.02).sqrt(),
        residual=(x - delay(features.base, horizon)) * mask * delay(mask, horizon),
    )


def _compute_history_features(x: Tensor, signals: Signals) -> Iterator[Tensor]:
    """Yield longer lags, distances to the upper and lower envelopes, and running variances."""
    yield from (2 * (delay(x, k) - x) for k in (8, 9, 10, 11))
    yield from (2 * (delay(signals.mean2, k) - x) for k in (12, 15, 19, 24))
    for mean, span in ((signals.mean2, 30), (signals.mean4, 150)):
        yield from (
            _compute_envelope(signed_mean, span) - signed_mean for signed_mean in (mean, -mean)
        )
    yield from (smooth(signals.middle**2, (30, 200)) + 0.01).log() / 2 + 0.7
    yield (smooth(signals.residual**2, [16])[0] + 0.02).log() / 2
    yield (smooth(signals.slow**2, [200])[0] + 0.01).log() / 2
    yield 3 * smooth(signals.residual, [30])[0]


def _compute_forecast_features(signals: Signals, mask: Tensor, horizon: int) -> Iterator[Tensor]:
    """Yield online forecasts of the residual: first from each neuron alone, then from all."""

    def forecast_residual(inputs: Tensor, memory: int, penalty: float) -> Tensor:
        targets = signals.residual.double().view(*inputs.shape[:-1], -1)
        (forecast,) = forecast_online_ridge(
            inputs.double(), targets, horizon, BLOCK_LENGTH, memory, [penalty]
        )
        return 4 * forecast.float().view_as(signals.residual)

    nonlinear_terms = [
        signals.fast.abs(),
        signals.middle.abs(),
        signals.fast * signals.mean4.tanh(),
        signals.middle * signals.mean4.tanh(),
    ]
    levels = [(2 * (signals.mean2 - level)).tanh() / 2 * mask for level in (-1, 0, 1, 2)]
    yield forecast_residual(
        torch.stack([signals.fast, signals.middle, signals.slow, *nonlinear_terms, *levels], -1),
        500,
        30,
    )
    yield forecast_residual(
        torch.stack([delay(signals.detrended, k) for k in range(16)], -1), 1000, 60
    )

    middle = signals.middle.tanh()
    level = signals.mean2.tanh() * mask
    yield forecast_residual(torch.cat([middle, delay(middle, 4)], 1), 1000, 200)
    yield forecast_residual(torch.cat([2 * levels[1], middle.abs()], 1), 1000, 300)
    for parts, sharpness in (
        ([middle, 0.5 * level], 8),
        ([middle, 0.7 * signals.fast.tanh()], 8),
        ([level], 12),
    ):
        yield 4 * _forecast_by_analogues(torch.cat(parts, 1), signals.residual, sharpness, horizon)


def _compute_partner_features(signals: Signals) -> Iterator[Tensor]:
    """Regress each neuron's middle band, residual and first difference on the other neurons."""

    def estimate_from_others(values: Tensor, scale: Tensor | float, penalty: float) -> Tensor:
        squashed = (values / scale).tanh().double()
        return regress_on_other_neurons(squashed, BLOCK_LENGTH, 1000, penalty)[1].float() * scale

    middle = estimate_from_others(signals.middle, 1, 20)
    difference = estimate_from_others(signals.difference, 2 * signals.difference_rms, 30)
    residual = estimate_from_others(
        signals.residual, (2 * smooth(signals.residual**2, [200])[0] + 0.1).sqrt(), 100
    )
    for values, lags in ((middle, (0, 2, 5)), (residual, (0, 2)), (difference, (0, 1))):
        yield from (2 * delay(values, lag) for lag in lags)
    yield 2 * smooth(difference * signals.difference, [200])[0] / signals.difference_rms**2


def _compute_pair_features(signals: Signals, horizon: int) -> list[Tensor]:
    """Return running correlations within three bands, and of the residual with two lagged bands."""
    scaled_fast = (signals.fast / (signals.difference_rms + 0.15)).tanh()
    middle = signals.middle.tanh()
    residual = signals.residual.tanh()
    off_diagonal = 1 - torch.eye(scaled_fast.shape[1])
    return [
        *(
            _compute_running_correlations(band, band, 500) * off_diagonal
            for band in (scaled_fast, middle, signals.slow.tanh())
        ),
        2 * _compute_running_correlations(residual, delay(middle, horizon), 1000),
        3 * _compute_running_correlations(residual, delay(scaled_fast, horizon), 1000),
    ]


def _compute_running_correlations(left: Tensor, right: Tensor, memory: int) -> Tensor:
    stacked = torch.cat([left, right], 1)
    block_count = math.ceil(len(left) / BLOCK_LENGTH)
    size = left.shape[1]
    correlations = torch.empty(block_count, size, size)
    for block, products in enumerate(
        islice(accumulate_past_products(stacked, stacked, BLOCK_LENGTH, memory), block_count)
    ):
        scale = (products.diagonal() + 5).rsqrt()
        correlations[block] = products[:size, size:] * scale[:size, None] * scale[size:]
    return correlations


def _compute_envelope(values: Tensor, span: float) -> Tensor:
    """Return a running maximum that decays towards `values` with time constant `span`."""
    envelope = values.numpy().copy()
    for t in range(1, len(envelope)):
        envelope[t] = np.maximum(
            envelope[t], envelope[t - 1] + (envelope[t] - envelope[t - 1]) / span
        )
    return torch.from_numpy(envelope)


def _forecast_by_analogues(
    state: Tensor, residual: Tensor, sharpness: float, horizon: int
) -> Tensor:
    """Average the residuals that followed past frames, weighted by cosine similarity of `state`."""
    state = state / (state.norm(dim=1, keepdim=True) + 1e-3)
    forecasts = []
    for rows in torch.arange(len(state)).split(256):
        past_rows = torch.arange(
            max(int(rows[0]) - MAX_ANALOGUE_AGE, 0), max(int(rows[-1]) - horizon + 1, 0)
        )
        age = rows[:, None] - past_rows
        log_similarity = sharpness * (state[rows] @ state[past_rows].T - 1)
        weights = (log_similarity - age.clamp(min=0) / 1000).exp() * (
            (age >= 2 * horizon) & (age <= MAX_ANALOGUE_AGE)
        )
        forecasts.append(
            weights @ residual[past_rows + horizon] / (weights.sum(1, keepdim=True) + 0.05)
        )
    return torch.cat(forecasts)
