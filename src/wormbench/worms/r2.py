"""Masked R², as sums that can be merged across batches and processes.

Imports nothing from wormbench: the Hub's copy of the metric carries this file.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Squared errors above this would overflow once summed and resampled.
MAX_ERROR = 1e290


class Sums(NamedTuple):
    """One animal's scored entries. Each field is float64, with one value per neuron."""

    n: np.ndarray
    mean: np.ndarray  # of the targets
    sst: np.ndarray  # about that mean
    sse: np.ndarray

    @property
    def varies(self) -> np.ndarray:
        return has_variance(self)


class _MaskedReducer:
    """Sums masked columns. Most are entirely true or false, so only partial ones are masked."""

    def __init__(self, mask: np.ndarray) -> None:
        self.n = np.einsum("tk->k", mask, dtype=np.int32).astype(np.float64)
        self._partial_columns = np.flatnonzero((self.n > 0) & (self.n < len(mask)))
        self._partial_mask = mask[:, self._partial_columns]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._reduce("tk->k", values, 1)

    def sum_squares(self, values: np.ndarray) -> np.ndarray:
        return self._reduce("tk,tk->k", values, 2)

    def _reduce(self, subscripts: str, values: np.ndarray, power: int) -> np.ndarray:
        totals = np.where(self.n > 0, np.einsum(subscripts, *[values] * power), 0)
        masked_values = np.where(self._partial_mask, values[:, self._partial_columns], 0)
        totals[self._partial_columns] = (masked_values**power).sum(axis=0)
        return totals


def compute_squared_error(
    predictions: np.ndarray, targets: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Sum over time, from (T, K) to (K,). Entries outside the mask may hold anything."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.subtract(predictions, targets, dtype=np.float64, order="C", casting="unsafe")
        return _MaskedReducer(mask).sum_squares(error)


def compute_sums(predictions: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> Sums:
    """Reduce (T, K) arrays over time."""
    reducer = _MaskedReducer(mask)
    with np.errstate(invalid="ignore", over="ignore"):
        values = targets.astype(np.float64, order="C")
        mean = reducer.sum(values) / np.maximum(reducer.n, 1)
        values -= mean
        sst = reducer.sum_squares(values)
        np.subtract(predictions, targets, out=values, dtype=np.float64, casting="unsafe")
        return Sums(reducer.n, mean, sst, reducer.sum_squares(values))


def merge_sums(parts: Sequence[Sums] | np.ndarray) -> Sums:
    """Combine the sums of disjoint segments of one animal (Chan's parallel variance)."""
    n, mean, sst, sse = np.swapaxes(parts, 0, 1)
    pooled_mean = (n * mean).sum(axis=0) / np.maximum(n.sum(axis=0), 1)
    between_sst = n * (mean - pooled_mean) ** 2
    return Sums(n.sum(axis=0), pooled_mean, (sst + between_sst).sum(axis=0), sse.sum(axis=0))


def has_variance(sums: Sums) -> np.ndarray:
    """Flag the neurons whose targets differ by more than the rounding error of their mean."""
    return sums.sst > 1e-24 * sums.n * sums.mean**2


def compute_r2(sums: Sums, animal_id: str) -> float:
    """Return 1 − SSE/SST, with both pooled over the animal's neurons."""
    if not has_variance(sums).any():
        raise ValueError(f"R² is undefined for {animal_id}: it has no scored targets that vary.")
    return float(1 - sums.sse.sum() / sums.sst.sum())
