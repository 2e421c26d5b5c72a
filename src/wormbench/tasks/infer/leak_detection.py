"""Detect inferred traces that were made from the hidden class's recordings.

Every trace has a residual that no linear combination of the animal's other classes explains. A
valid model correlates only weakly with that residual, and a copy correlates fully. This detects
mistakes and direct copies, but not a model that learnt the class from other animals. Only running
a model shows that a class was hidden. benchmarks/infer_screen.py calibrates the limits.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from wormbench.errors import format_name_list
from wormbench.tasks.infer.dataset import get_column_folds
from wormbench.worms.benchmark import Animal
from wormbench.worms.splits import ClassFold

# The limits are on the partial R² of an inferred trace on its class, given the other classes.
MAX_PARTIAL_R2 = 0.95
# The limit on one class's median over animals, and the number of animals that it requires.
MAX_CLASS_MEDIAN = 0.3
MIN_ANIMAL_COUNT = 5
# The limit on one animal's median over classes, which detects a copy of only a few animals, and
# the number of classes that it requires.
MAX_ANIMAL_MEDIAN = 0.2
MIN_CLASS_COUNT = 10
MIN_DEGREES_OF_FREEDOM = 100  # frames minus neurons; with fewer, chance explains too much
# A component with less than this fraction of an inferred trace's variance may be rounding error.
ROUNDING_VARIANCE_FRACTION = 1e-5


def compute_leak_statistics(
    animal: Animal, traces: np.ndarray, folds: Sequence[ClassFold]
) -> np.ndarray:
    """Return each fold's highest partial R² in `animal`, or NaN where it cannot be measured.

    `traces` must be zero where the animal has no sample.
    """
    columns = np.flatnonzero(animal.mask.any(axis=0))
    fold_r2 = np.full(len(folds) + 1, np.nan)  # the last element is for neurons without a fold
    if len(traces) > len(columns) + MIN_DEGREES_OF_FREEDOM:
        column_folds = get_column_folds(folds, traces.shape[1])[columns]
        mask = animal.mask.take(columns, axis=1)
        recorded = _normalize_traces(animal.x.take(columns, axis=1), mask)
        inferred = _normalize_traces(traces.take(columns, axis=1), mask)
        np.fmax.at(fold_r2, column_folds, _compute_partial_r2(recorded, inferred, column_folds))
    return fold_r2[:-1]


def format_leak_notes(
    partial_r2: np.ndarray, folds: Sequence[ClassFold], animal_ids: Sequence[str]
) -> list[str]:
    """Return a note that names the copied classes or animals, if there are any.

    `partial_r2` has one row per animal, from `compute_leak_statistics`.
    """
    is_copied_class = (partial_r2 > MAX_PARTIAL_R2).any(axis=0)
    is_copied_class |= _is_majority_above(partial_r2, MAX_CLASS_MEDIAN, MIN_ANIMAL_COUNT, axis=0)
    is_copied_animal = _is_majority_above(partial_r2, MAX_ANIMAL_MEDIAN, MIN_CLASS_COUNT, axis=1)
    if is_copied_class.any():
        names = format_name_list(fold.name for fold in compress(folds, is_copied_class))
        evidence = f"The traces for {names} follow that class's own recordings."
    elif is_copied_animal.any():
        names = format_name_list(compress(animal_ids, is_copied_animal))
        evidence = f"In {names}, the traces of most classes follow their own recordings."
    else:
        return []
    return [f"{evidence} Hide the whole class, left and right, from all that the model reads."]


def _is_majority_above(values: np.ndarray, limit: float, min_count: int, axis: int) -> np.ndarray:
    """Check along `axis` that `min_count` or more values are finite, and most exceed `limit`."""
    finite_counts = np.isfinite(values).sum(axis=axis)
    return (2 * (values > limit).sum(axis=axis) > finite_counts) & (finite_counts >= min_count)


def _normalize_traces(traces: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scale each column to a maximum magnitude of 1, and centre its samples."""
    scaled = traces / np.abs(traces).max(axis=0).astype(np.float64).clip(1e-300)
    return (scaled - scaled.sum(axis=0) / mask.sum(axis=0)) * mask


def _compute_partial_r2(
    recorded: np.ndarray, inferred: np.ndarray, column_folds: np.ndarray
) -> np.ndarray:
    """Return each inferred column's R² on its class's recordings, given the other classes'."""
    gram = recorded.T @ recorded
    cross_products = recorded.T @ inferred
    precision = np.linalg.inv(gram + 1e-9 * gram.max(initial=1) * np.eye(len(gram)))
    weights = precision @ cross_products
    is_same_class = column_folds[:, None] == column_folds
    class_products = np.linalg.solve(precision * is_same_class, weights * is_same_class)
    # Sums of squares: the part that only the class explains, the total and the residual.
    class_ss = (class_products * weights).sum(axis=0)
    total_ss = np.einsum("tk,tk->k", inferred, inferred)
    residual_ss = np.maximum(total_ss - (weights * cross_products).sum(axis=0), 0)
    return class_ss / (class_ss + residual_ss + ROUNDING_VARIANCE_FRACTION * total_ss + 1e-12)
