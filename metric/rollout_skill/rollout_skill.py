"""Provide the rollout task's R² as an `evaluate` metric."""

from typing import Any

import datasets
import evaluate
import numpy as np

from wormbench.core.stats import bootstrap_mean, get_interval_bounds
from wormbench.core.tensors import as_array
from wormbench.tasks.rollout.skill import compute_r2_against_mean

INPUTS_DESCRIPTION = """
Args:
    predictions, references: (B, steps, R) arrays or tensors, normalised by the training data.
    sequence: B ids. Rollouts with the same id are pooled.
Returns:
    r2, ci_low, ci_high, per_sequence.
"""


class RolloutSkill(evaluate.Metric):
    """Store two sums for each rollout, never the arrays."""

    def _info(self) -> evaluate.MetricInfo:
        dtypes = {"predictions": "float64", "references": "float64", "sequence": "string"}
        return evaluate.MetricInfo(
            description="R² against the training mean, pooled within each sequence, then averaged.",
            citation="",
            inputs_description=INPUTS_DESCRIPTION,
            features=datasets.Features(
                {name: datasets.Value(dtype) for name, dtype in dtypes.items()}
            ),
        )

    def add_batch(self, *, predictions: Any, references: Any, sequence: Any) -> None:
        """Add a batch of rollouts."""
        forecast, target = (
            as_array(array).astype(np.float64) for array in (predictions, references)
        )
        ids = [str(name) for name in as_array(sequence).tolist()]
        if forecast.shape != target.shape or target.ndim != 3 or len(ids) != len(target):
            raise ValueError(
                "Give predictions and references of one shape, (B, steps, R), and B ids; got "
                f"{forecast.shape}, {target.shape} and {len(ids)} ids."
            )
        sse, sst = (np.einsum("btr,btr->b", array, array) for array in (forecast - target, target))
        if not np.isfinite(sse).all():
            raise ValueError("A rollout has NaN or infinity. Every step must be forecast.")
        super().add_batch(predictions=sse, references=sst, sequence=ids)

    def add(self, *, prediction: Any = None, reference: Any = None, **inputs: Any) -> None:
        """Add one (steps, R) rollout."""
        sample = {"predictions": prediction, "references": reference, **inputs}
        self.add_batch(**{name: [value] for name, value in sample.items()})

    def _compute(
        self,
        *,
        predictions: list[float],
        references: list[float],
        sequence: list[str],
        **unused_options: Any,
    ) -> dict[str, Any]:
        names, sequence_indices = np.unique(sequence, return_inverse=True)
        sums = (np.bincount(sequence_indices, column) for column in (predictions, references))
        per_sequence = dict(zip(names.tolist(), map(compute_r2_against_mean, *sums), strict=True))
        score = bootstrap_mean(per_sequence)
        return {
            "r2": score.mean,
            "ci_low": get_interval_bounds(score.ci)[0],
            "ci_high": get_interval_bounds(score.ci)[1],
            "per_sequence": per_sequence,
        }
