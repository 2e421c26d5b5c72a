"""Compute causal running statistics. Row t of every output depends on rows 0 to t only."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def delay(values: Tensor, frame_count: int) -> Tensor:
    """Shift the rows later by `frame_count`, and pad the start with zeros."""
    return pad(values, (0, 0) * (values.ndim - 1) + (frame_count, 0))[: len(values)]


def fill_forward(x: Tensor, mask: Tensor) -> Tensor:
    """Fill gaps with the last sample, and with zero before the first."""
    last_sample_rows = (torch.arange(len(x))[:, None] * mask).cummax(0).values
    return (x * mask).gather(0, last_sample_rows)


def smooth(values: Tensor, spans: Sequence[float]) -> Tensor:
    """Return an exponential moving average per span, on a new first axis. Each starts at zero."""
    rates = 1 / np.array(spans, np.float32).reshape(-1, *[1] * (values.ndim - 1))
    means = values.numpy()[:, None] * rates
    for previous_row, row in pairwise(means):
        row += (1 - rates) * previous_row
    return torch.from_numpy(means).movedim(1, 0)


def accumulate_past_products(
    left: Tensor, right: Tensor, block_length: int, memory: float, latency: int = 0
) -> Iterator[Tensor]:
    """Yield for each block leftᵀ·right over all earlier blocks, with time constant `memory`.

    Row t of both is known only at frame t + `latency`. (T, ..., D) and (T, ..., E) give one
    (..., D, E) at a time, since all of them at once would take too much memory.
    """
    total = left.new_zeros(*left.shape[1:], right.shape[-1])
    for start in count(-latency, block_length):
        yield total
        rows = slice(max(start, 0), max(start + block_length, 0))
        product = left[rows].movedim(0, -1) @ right[rows].movedim(0, -2)
        total = product.add_(total, alpha=1 - block_length / memory)


def forecast_online_ridge(
    inputs: Tensor,
    targets: Tensor,
    horizon: int,
    block_length: int,
    memory: float,
    penalties: Sequence[float],
) -> list[Tensor]:
    """Return one forecast per penalty, from ridge regressions on the recording's past.

    `targets[t]` is the target of `inputs[t - horizon]`. The regression is refitted every
    `block_length` frames. (T, ..., D) and (T, ..., E) give (T, ..., E).
    """
    grams = accumulate_past_products(inputs, inputs, block_length, memory, horizon)
    cross_products = accumulate_past_products(
        inputs, targets[horizon:], block_length, memory, horizon
    )
    identity = torch.eye(inputs.shape[-1], dtype=inputs.dtype)
    forecasts = [torch.empty_like(targets) for _ in penalties]
    for start, gram, cross_product in zip(
        range(0, len(inputs), block_length), grams, cross_products, strict=False
    ):
        rows = inputs[start : start + block_length].movedim(0, -2)
        for penalty, forecast in zip(penalties, forecasts, strict=True):
            factor = torch.linalg.cholesky_ex(gram + penalty * identity).L
            if block_length < targets.shape[-1]:  # solve for whichever side is smaller
                block = torch.cholesky_solve(rows.mT, factor).mT @ cross_product
            else:
                block = rows @ torch.cholesky_solve(cross_product, factor)
            forecast[start : start + block_length] = block.movedim(-2, 0)
    return forecasts


def regress_on_other_neurons(
    signals: Tensor, block_length: int, memory: float, penalty: float
) -> tuple[Tensor, Tensor]:
    """Regress each neuron on all the others, over earlier blocks.

    Returns the weights, (blocks, K, K) with a row for each neuron, and their estimates, (T, K).
    """
    identity = torch.eye(signals.shape[1], dtype=signals.dtype)
    blocks = signals.split(block_length)
    weights = torch.empty(len(blocks), *identity.shape)
    estimates = torch.empty_like(signals)
    grams = accumulate_past_products(signals, signals, block_length, memory)
    for block, gram in zip(range(len(blocks)), grams, strict=False):
        precision = torch.linalg.inv(gram + penalty * identity)
        weights[block] = block_weights = identity - precision / precision.diagonal()[:, None]
        estimates[block * block_length : (block + 1) * block_length] = (
            blocks[block] @ block_weights.T
        )
    return weights, estimates
