"""Provide wormbench's masked R² and paired bootstrap as an `evaluate` metric."""

import warnings
from collections.abc import Mapping
from typing import Any

import datasets
import evaluate
import numpy as np

from wormbench.core.stats import (
    CONFIDENCE,
    RESAMPLES,
    bootstrap_mean,
    compare_paired,
    get_interval_bounds,
)
from wormbench.core.tensors import as_array
from wormbench.worms.r2 import Sums, compute_r2, compute_sums, merge_sums

INPUTS_DESCRIPTION = """
Args:
    predictions, references: (B, T, K) arrays or tensors, already aligned. Lists of (T, K) arrays
        may differ in T. (B, K) is one frame per sample, as `wormbench.windows` gives them.
    mask: the same shape; true where an entry is scored.
    animal: B ids. Samples with the same id are pooled.
    baseline (compute only): {id: R²}, to add the paired difference.
    resamples, confidence (compute only): the bootstrap's settings.
Returns:
    r2, ci_low, ci_high, per_animal; with a baseline also difference, difference_ci_low,
    difference_ci_high, wins and verdict.
"""
# The limits of the check for transposed or unshifted inputs.
MAX_CHECKED_BATCHES = 4
MIN_FRAMES = 16
MAX_CHECKED_SIZE = 256  # frames and neurons
MIN_ENTRIES = 400


class MaskedR2(evaluate.Metric):
    """Store four sums per neuron and animal for each batch, never the arrays."""

    _checked_batch_count = 0  # since the last `compute`
    _round_count = 0  # calls of `compute`

    def _info(self) -> evaluate.MetricInfo:
        # `evaluate` routes arguments by these names, although the columns hold sums.
        features = {
            name: datasets.Value("binary") for name in ("predictions", "references", "mask")
        }
        return evaluate.MetricInfo(
            description="R² over masked entries, pooled within each animal, then averaged.",
            citation="",
            inputs_description=INPUTS_DESCRIPTION,
            features=datasets.Features({**features, "animal": datasets.Value("string")}),
        )

    def add_batch(
        self,
        *,
        predictions: Any = None,
        references: Any = None,
        mask: Any = None,
        animal: Any = None,
    ) -> None:
        """Add a batch of windows."""
        inputs = {"predictions": predictions, "references": references, "mask": mask}
        missing = [name for name, value in {**inputs, "animal": animal}.items() if value is None]
        if missing:
            raise ValueError(
                f"Give all of predictions, references, mask and animal; missing: {missing}."
            )
        ids = [str(name) for name in np.atleast_1d(as_array(animal)).tolist()]
        batches = [
            values if isinstance(values, list | tuple) else as_array(values)
            for values in inputs.values()
        ]
        if any(len(batch) != len(ids) for batch in batches):
            sizes = [len(batch) for batch in batches]
            raise ValueError(f"The batch sizes {sizes} differ from the {len(ids)} animal ids.")
        sums_by_animal: dict[str, list[Sums]] = {}
        if ids and np.ndim(as_array(batches[0][0])) == 1:
            frames = [as_array(batch) for batch in batches]
            id_array = np.array(ids)
            for name in dict.fromkeys(ids):
                sums_by_animal[name] = [
                    _compute_sums(name, *(batch[id_array == name] for batch in frames))
                ]
        else:
            for name, *window in zip(ids, *batches, strict=True):
                sums_by_animal.setdefault(name, []).append(
                    _compute_sums(name, *map(as_array, window))
                )
        if ids and self._checked_batch_count < MAX_CHECKED_BATCHES:
            self._checked_batch_count += 1
            self._warn_if_misaligned(batches, ids)
        merged = [_merge_sums(name, sums) for name, sums in sums_by_animal.items()]
        super().add_batch(
            predictions=[sums.sse.tobytes() for sums in merged],
            references=[sums.mean.tobytes() + sums.sst.tobytes() for sums in merged],
            mask=[sums.n.tobytes() for sums in merged],
            animal=list(sums_by_animal),
        )

    def _warn_if_misaligned(self, batches: list[Any], ids: list[str]) -> None:
        window = [as_array(batch[0]) for batch in batches]
        is_frame_batch = window[0].ndim == 1
        if is_frame_batch:
            window = [as_array(batch)[np.array(ids) == ids[0]] for batch in batches]
        if warning := _describe_misalignment(window, may_be_transposed=not is_frame_batch):
            self._checked_batch_count = MAX_CHECKED_BATCHES
            warnings.warn(warning, stacklevel=3)

    def add(self, *, prediction: Any = None, reference: Any = None, **inputs: Any) -> None:
        """Add one (T, K) window, or one frame."""
        sample = {"predictions": prediction, "references": reference, **inputs}
        self.add_batch(
            **{name: None if value is None else [value] for name, value in sample.items()}
        )

    def compute(self, **inputs: Any) -> dict[str, Any] | None:
        """Score the added samples, and reset the metric. Only process 0 gets the result."""
        # Adding first also lets a process with no samples synchronise with the others.
        batch = {name: inputs.pop(name, None) for name in self._feature_names()}
        is_empty = all(value is None for value in batch.values())
        self.add_batch(**({name: [] for name in batch} if is_empty else batch))
        try:
            return super().compute(**inputs)
        finally:
            self._checked_batch_count = 0
            # Rename the next round's files, so that processes do not race on this round's locks.
            self._round_count += 1
            self.info.experiment_id = f"{self.experiment_id.partition('@')[0]}@{self._round_count}"

    def _compute(
        self,
        *,
        predictions: list[bytes],
        references: list[bytes],
        mask: list[bytes],
        animal: list[str],
        baseline: Mapping[Any, float] | None = None,
        resamples: int = RESAMPLES,
        confidence: float = CONFIDENCE,
        **unused_options: Any,
    ) -> dict[str, Any]:
        if not animal:
            raise ValueError("There is nothing to score. Call add_batch before compute.")
        sums_by_animal: dict[str, list[Sums]] = {}
        for name, *columns in zip(animal, mask, references, predictions, strict=True):
            sums_by_animal.setdefault(name, []).append(
                Sums(*np.frombuffer(b"".join(columns)).reshape(4, -1))
            )
        per_animal = {
            name: compute_r2(_merge_sums(name, sums_by_animal[name]), name)
            for name in sorted(sums_by_animal)
        }
        score = bootstrap_mean(per_animal, resamples, confidence)
        result = {
            "r2": score.mean,
            "ci_low": get_interval_bounds(score.ci)[0],
            "ci_high": get_interval_bounds(score.ci)[1],
            "per_animal": per_animal,
        }
        if baseline is None:
            return result
        baseline_scores = {str(name): value for name, value in baseline.items()}
        comparison = compare_paired(per_animal, baseline_scores, resamples, confidence)
        return result | {
            "difference": comparison.mean,
            "difference_ci_low": get_interval_bounds(comparison.ci)[0],
            "difference_ci_high": get_interval_bounds(comparison.ci)[1],
            "wins": comparison.wins,
            "verdict": comparison.verdict,
        }


def _compute_sums(
    animal: str, prediction: np.ndarray, reference: np.ndarray, mask: np.ndarray
) -> Sums:
    if prediction.ndim != 2 or not prediction.shape == reference.shape == mask.shape:
        raise ValueError(
            "predictions, references and mask must share one shape, (B, T, K), but a sample has "
            f"{prediction.shape}, {reference.shape} and {mask.shape}."
        )
    if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only true and false, or 1 and 0.")
    sums = compute_sums(prediction, reference, mask.astype(bool, copy=False))
    if not np.isfinite(sums.sse + sums.sst).all():
        raise ValueError(
            f"{animal} has NaN or infinity where the mask is true. Fill such predictions first: "
            "the benchmark uses the input, as in np.where(np.isnan(p), x, p)."
        )
    return sums


def _describe_misalignment(window: list[np.ndarray], may_be_transposed: bool) -> str | None:
    """Return a warning if the inputs appear transposed or unshifted, or else None.

    Real traces are autocorrelated in time, and their noise cannot be forecast.
    """
    prediction, reference, mask = window
    corner = slice(MAX_CHECKED_SIZE), slice(MAX_CHECKED_SIZE)
    forecast, target = (
        np.where(mask[corner], array[corner], np.nan) for array in (prediction, reference)
    )
    if len(target) < 3:
        return None
    time_correlation = _correlate(target[1:], target[:-1])
    neuron_correlation = _correlate(target[:, 1:], target[:, :-1])
    if (
        may_be_transposed
        and target.shape[1] >= MIN_FRAMES
        and neuron_correlation > max(0.5, time_correlation + 0.3)
    ):
        return (
            "The references are smooth along their last axis and not along the one before, as if "
            "they were (B, K, T). The metric takes (B, T, K): swap the last two axes."
        )
    differences = np.diff(target, axis=0)
    is_noisy = time_correlation > 0.3 and _correlate(differences[1:], differences[:-1]) < -0.05
    if (
        len(target) >= MIN_FRAMES
        and is_noisy
        and _correlate(np.diff(forecast, axis=0), differences) > 0.5
    ):
        return (
            "The predictions follow the noise of the references, as if the targets were not "
            "shifted. Score forecast[:-horizon] against x[horizon:], or use wormbench.windows."
        )
    return None


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r, or NaN with fewer than `MIN_ENTRIES` finite pairs."""
    is_finite = np.isfinite(first + second)
    if is_finite.sum() < MIN_ENTRIES:
        return np.nan
    with np.errstate(all="ignore"):
        return float(np.corrcoef(first[is_finite], second[is_finite])[0, 1])


def _merge_sums(animal: str, parts: list[Sums]) -> Sums:
    sizes = sorted({len(sums.n) for sums in parts})
    if len(sizes) > 1:
        raise ValueError(
            f"Samples of {animal} differ in their last axis, which must be neurons; got {sizes}."
        )
    return parts[0] if len(parts) == 1 else merge_sums(parts)
