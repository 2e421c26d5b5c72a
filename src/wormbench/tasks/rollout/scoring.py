"""Score rollouts by forecast skill, and by realism beside reference forecasts."""

import math
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.divergence import describe_divergence
from wormbench.core.results import Result
from wormbench.core.stats import Comparison, Score, bootstrap_mean, compare_paired
from wormbench.errors import WormbenchError
from wormbench.tasks.rollout.benchmark import Benchmark
from wormbench.tasks.rollout.leak_detection import describe_copies
from wormbench.tasks.rollout.reader import load
from wormbench.tasks.rollout.skill import compute_r2_against_mean
from wormbench.tasks.rollout.submission import read_submission

REFERENCE_NAMES = ("persistence", "training mean")

RealismScores = dict[str, float | None]
# Loss name → sequence id → the mean loss at each lead. The losses are "crps", and the squared
# errors of "model" and of each reference.
LossCurves = dict[str, dict[str, np.ndarray]]


def score(
    forecast: Any,
    benchmark: Benchmark | None = None,
    *,
    name: str | None = None,
    realism: bool = True,
) -> Result:
    """Score an array, .npz, CSV or Parquet file, in the recording's units."""
    benchmark = benchmark or load()
    raw_samples = read_submission(forecast, benchmark)
    raw_mean = raw_samples.mean(axis=0, dtype=np.float64)
    mean_forecast = benchmark.normalise(raw_mean)
    rollouts = benchmark.normalise(benchmark.evaluated_rollouts)
    context, truth = np.split(rollouts, [benchmark.context_steps], axis=1)
    squared_errors = (mean_forecast - truth) ** 2
    crps = [
        compute_crps(benchmark.normalise(raw_samples[:, start]), truth[start])
        for start in range(len(truth))
    ]
    curves = {
        "model": _average_by_sequence(squared_errors, benchmark),
        "persistence": _average_by_sequence((context[:, -1:] - truth) ** 2, benchmark),
        "training mean": _average_by_sequence(truth**2, benchmark),
        "crps": _average_by_sequence(np.array(crps), benchmark),
    }
    all_leads = slice(0, benchmark.steps)
    per_unit = _compute_r2(curves, "model", all_leads)
    copy_notes = describe_copies(mean_forecast, truth, benchmark)
    notes = list(copy_notes)
    if np.mean((raw_mean - truth) ** 2) < np.mean(squared_errors) / 4:
        notes.append("The values look normalised. Files must be in the recording's units.")
    notes += describe_divergence(per_unit, "sequence")
    default_name = Path(forecast).stem if isinstance(forecast, str | Path) else "forecast"
    return Result(
        task="rollout",
        model=name or default_name,
        benchmark=benchmark.identity,
        score=bootstrap_mean(per_unit),
        per_unit=per_unit,
        status="suspect" if copy_notes else "self-reported",
        notes=notes,
        comparisons={
            reference: compare_paired(per_unit, _compute_r2(curves, reference, all_leads))
            for reference in REFERENCE_NAMES
        },
        breakdown={
            "lead": {
                _format_lead_band(leads): _score_lead_band(curves, leads)
                for leads in _get_lead_bands(benchmark)
            },
            "sequence": {
                unit: {"crps": float(curve.mean())} for unit, curve in curves["crps"].items()
            },
            "curve": {
                key: {"rmse": _compute_rmse_curve(curves[key])}
                for key in ("model", *REFERENCE_NAMES)
            },
            "realism": _compare_realism(raw_samples[0], benchmark) if realism else {},
        },
    )


def rescore_with_crps(result: Result) -> Result:
    """Return `result` with the negative CRPS as its score, for comparisons."""
    if result.task != "rollout":
        raise WormbenchError(f"{result.label} is not a rollout result.")
    per_unit = {unit: -row["crps"] for unit, row in result.breakdown["sequence"].items()}
    return replace(result, per_unit=per_unit, score=bootstrap_mean(per_unit))


def compute_crps(samples: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the fair CRPS, which does not favour more samples.

    For a single sample, it is the absolute error.
    """
    sample_count = len(samples)
    rank_weights = 2 * np.arange(sample_count) - sample_count + 1
    spread = np.tensordot(rank_weights, np.sort(samples, axis=0), 1)
    return np.abs(samples - truth).mean(axis=0) - spread / max(sample_count * (sample_count - 1), 1)


def _average_by_sequence(losses: np.ndarray, benchmark: Benchmark) -> dict[str, np.ndarray]:
    """Reduce (starts, steps, regions) losses to each sequence's mean at each lead."""
    sequence_ids, _ = benchmark.get_start_keys()
    return {
        str(sequence_id): losses[sequence_ids == sequence_id].mean(axis=(0, 2))
        for sequence_id in np.unique(sequence_ids)
    }


def _compute_r2(curves: LossCurves, loss_name: str, leads: slice) -> dict[str, float]:
    mean_curves = curves["training mean"]
    return {
        unit: compute_r2_against_mean(curve[leads].sum(), mean_curves[unit][leads].sum())
        for unit, curve in curves[loss_name].items()
    }


def _compute_rmse_curve(curves_by_sequence: dict[str, np.ndarray]) -> list[float]:
    return np.sqrt(np.mean(list(curves_by_sequence.values()), axis=0)).round(6).tolist()


def _get_lead_bands(benchmark: Benchmark) -> list[slice]:
    """Return consecutive bands of leads, then the whole short window and the whole rollout."""
    context_steps = benchmark.context_steps
    edges = sorted({0, 1, context_steps // 9, context_steps // 3, context_steps, benchmark.steps})
    consecutive_bands = [slice(start, stop) for start, stop in pairwise(edges)]
    cumulative_bands = [slice(0, stop) for stop in sorted({context_steps, benchmark.steps})]
    return consecutive_bands + cumulative_bands


def _format_lead_band(leads: slice) -> str:
    return f"{leads.start + 1}-{leads.stop}" if leads.stop > leads.start + 1 else str(leads.stop)


def _score_lead_band(curves: LossCurves, leads: slice) -> dict[str, Any]:
    r2 = _compute_r2(curves, "model", leads)
    rmse = {unit: float(curve[leads].mean()) ** 0.5 for unit, curve in curves["model"].items()}
    crps = {unit: float(curve[leads].mean()) for unit, curve in curves["crps"].items()}
    estimates: dict[str, Score | Comparison] = {
        "r2": bootstrap_mean(r2),
        "rmse": bootstrap_mean(rmse),
        "crps": bootstrap_mean(crps),
        "against_persistence": compare_paired(r2, _compute_r2(curves, "persistence", leads)),
    }
    return {
        key: {**asdict(estimate), "ci": list(estimate.ci) if estimate.ci else None}
        for key, estimate in estimates.items()
    }


def _compare_realism(raw_forecast: np.ndarray, benchmark: Benchmark) -> dict[str, RealismScores]:
    """Score the forecast and the references on each sequence's first start, normalised.

    The result is empty if realism is undefined on this benchmark.
    """
    reference_scores = _score_reference_realism(benchmark)
    if not reference_scores:
        return {}
    forecast = benchmark.normalise(raw_forecast[_find_first_starts(benchmark)])
    return {"this forecast": _score_realism(forecast, benchmark), **reference_scores}


def _find_first_starts(benchmark: Benchmark) -> np.ndarray:
    """Return the index of each validation sequence's first start."""
    sequence_ids, _ = benchmark.get_start_keys()
    return np.unique(sequence_ids, return_index=True)[1]


def _score_realism(forecast: np.ndarray, benchmark: Benchmark) -> RealismScores:
    from wormbench.tasks.rollout.nethobench import realism

    rollouts = benchmark.evaluated_rollouts[_find_first_starts(benchmark)]
    truth = benchmark.normalise(rollouts[:, benchmark.context_steps :])
    try:
        scores = realism(truth, forecast, benchmark.rate_hz)
    except WormbenchError:  # too few sequences or steps, or a constant region
        return {}
    return {key: None if math.isnan(value) else value for key, value in scores.items()}


@lru_cache(maxsize=2)
def _score_reference_realism(benchmark: Benchmark) -> dict[str, RealismScores]:
    forecasts = _build_reference_forecasts(benchmark)
    scores = {name: _score_realism(forecast, benchmark) for name, forecast in forecasts.items()}
    return scores if any(scores.values()) else {}


def _build_reference_forecasts(benchmark: Benchmark) -> dict[str, np.ndarray]:
    """Return normalised trivial forecasts, and rollouts of training sequences as an upper bound."""
    rollouts = benchmark.evaluated_rollouts[_find_first_starts(benchmark)]
    contexts = benchmark.normalise(rollouts[:, : benchmark.context_steps])
    sequence_count, context_steps, region_count = contexts.shape
    rows = contexts.reshape(-1, region_count)
    covariance = np.atleast_2d(np.cov(rows.T))
    forecasts = {
        "persistence": contexts[:, [-1] * benchmark.steps],
        "repeated context": contexts[:, np.arange(benchmark.steps) % context_steps],
        "white noise": np.random.default_rng(0).multivariate_normal(
            rows.mean(axis=0), covariance, (sequence_count, benchmark.steps)
        ),
    }
    training_starts = [
        (sequence, int(benchmark.can_start[sequence].argmax()))
        for sequence in benchmark.split["train"]
        if benchmark.can_start[sequence].any()
    ]
    if training_starts:
        training_rollouts = [
            benchmark.get_rollout(training_starts[index % len(training_starts)])[context_steps:]
            for index in range(sequence_count)
        ]
        forecasts["other real data (ceiling)"] = benchmark.normalise(np.array(training_rollouts))
    return forecasts
