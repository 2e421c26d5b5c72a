"""Read forecasts and score them against a benchmark."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from wormbench.core.divergence import describe_divergence
from wormbench.core.results import Result
from wormbench.errors import WormbenchError, format_name_list
from wormbench.tasks.forecast import leak_detection
from wormbench.tasks.forecast.results import MetricsByName, build_result, find_abstained_folds
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.r2 import (
    MAX_ERROR,
    Sums,
    compute_r2,
    compute_squared_error,
    compute_sums,
    has_variance,
)
from wormbench.worms.storage.reader import load
from wormbench.worms.submission import ColumnMatcher, read_arrays
from wormbench.worms.submission import Predictions as Predictions
from wormbench.worms.variants import change_horizon


def score(
    predictions: Predictions,
    benchmark: Benchmark | None = None,
    *,
    partial: bool = False,
    name: str | None = None,
    horizon: int | None = None,
) -> Result:
    """Score {animal id: (T, K) forecast}, or an .npz of the same. Row t forecasts t + horizon."""
    benchmark = change_horizon(benchmark or load(), horizon)
    animal_metrics: MetricsByName = {}
    sums_by_animal = {}
    diagnoses = {}
    column_matcher = ColumnMatcher(benchmark.neurons)
    for animal, raw_forecast in read_submission(predictions, benchmark, partial):
        persistence = benchmark.persistence[animal.id]
        forecast, filled_count = fill_with_persistence(raw_forecast, animal, benchmark.horizon)
        sums = persistence._replace(sse=compute_weighted_error(forecast, animal, benchmark))
        sums_by_animal[animal.id] = sums
        diagnoses[animal.id] = leak_detection.detect_leak(
            animal, raw_forecast, sums, persistence, benchmark.horizon
        )
        if sums.sse.sum() > persistence.sse.sum():  # an accurate forecast skips this slow test
            column_matcher.add(animal, raw_forecast)
        metrics: dict[str, Any] = {
            **_compute_pooled_metrics(sums, persistence, animal),
            "n": int(sums.n.sum()),
            "filled": filled_count,
            "fold": animal.fold,
            "condition": animal.condition,
        }
        if animal.amplitudes:  # only datasets with user-defined conditions have them
            metrics["conditions"] = _score_conditions(forecast, sums, animal, benchmark)
        animal_metrics[animal.id] = metrics

    abstained_folds = find_abstained_folds(animal_metrics)
    predicted_metrics = {
        animal_id: metrics
        for animal_id, metrics in animal_metrics.items()
        if metrics["fold"] not in abstained_folds
    }
    # If every fold is NaN, persistence is scored, and the result is marked as partial.
    animal_metrics = predicted_metrics or animal_metrics
    scored_sums = {animal_id: sums_by_animal[animal_id] for animal_id in animal_metrics}
    is_file = isinstance(predictions, str | os.PathLike)
    result = build_result(
        name or (Path(str(predictions)).stem if is_file else "predictions"),
        benchmark.identity,
        animal_metrics,
        _compute_neuron_metrics(scored_sums, benchmark),
        {"of": len(benchmark.animals), "horizon": benchmark.horizon},
    )
    has_leak = any(diagnosis.leak for diagnosis in diagnoses.values())
    notes = [
        *leak_detection.format_leak_notes(diagnoses, benchmark.horizon),
        *describe_divergence(result.per_unit, "animal"),
        *column_matcher.describe(),
        *_describe_unscored_data(abstained_folds, benchmark),
        *benchmark.caveats,
    ]
    return replace(result, status="suspect" if has_leak else "self-reported", notes=notes)


def read_submission(
    predictions: Predictions, benchmark: Benchmark, partial: bool = False
) -> Iterator[tuple[Animal, np.ndarray]]:
    """Yield each animal with its (T, K) forecast, one at a time and in the order of ids."""
    return read_arrays(
        predictions,
        benchmark,
        lambda provided_ids: _require_complete_folds(provided_ids, benchmark, partial),
        benchmark.horizon,
    )


def fill_with_persistence(
    forecast: np.ndarray, animal: Animal, horizon: int
) -> tuple[np.ndarray, int]:
    """Replace each scored NaN with the current frame, so that abstaining gains nothing.

    Returns the forecast, which is a copy if it changed, and the number of replaced entries.
    """
    nan_indices = np.flatnonzero(np.isnan(forecast[:-horizon]) & animal.scored(horizon))
    if len(nan_indices):
        forecast = forecast.astype(np.promote_types(forecast.dtype, np.float32), order="C")
        forecast.put(nan_indices, animal.x.take(nan_indices))
    return forecast, len(nan_indices)


def compute_weighted_error(
    forecast: np.ndarray, animal: Animal, benchmark: Benchmark
) -> np.ndarray:
    """Return each neuron's sum of squared errors, times its weight in `benchmark`."""
    horizon = benchmark.horizon
    is_scored = animal.scored(horizon)
    error = compute_squared_error(forecast[:-horizon], animal.x[horizon:], is_scored)
    if not (error < MAX_ERROR).all():
        magnitudes = np.where(is_scored, np.abs(forecast[:-horizon]), 0)
        row, column = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        raise WormbenchError(
            f"{animal.id} has an infinite or overflowing value ({forecast[row, column]}) at row "
            f"{row}, neuron {benchmark.neurons[column]}. Fix the model, or use NaN to fall back "
            "on persistence."
        )
    return error * benchmark.weights(animal)


def _require_complete_folds(provided_ids: set[str], benchmark: Benchmark, partial: bool) -> None:
    missing_ids = [animal.id for animal in benchmark.animals if animal.id not in provided_ids]
    if missing_ids and not partial:
        raise WormbenchError(
            f"{len(missing_ids)} of {len(benchmark.animals)} animals are missing: "
            f"{format_name_list(missing_ids)}. Add them, or score whole folds with `partial=True`."
        )
    for fold, fold_ids in benchmark.folds.items():
        missing_ids = [animal_id for animal_id in fold_ids if animal_id not in provided_ids]
        if 0 < len(missing_ids) < len(fold_ids):
            raise WormbenchError(
                f"Fold {fold} is missing {format_name_list(missing_ids)}. A partial score needs "
                "whole folds: add these animals or remove the rest of the fold."
            )


def _compute_pooled_metrics(sums: Sums, persistence: Sums, animal: Animal) -> dict[str, Any]:
    """Return the R² of the forecast and of persistence, and the skill of one against the other."""
    persistence_error = persistence.sse.sum()
    return {
        "r2": compute_r2(sums, animal.id),
        "persistence": compute_r2(persistence, animal.id),
        "skill": float(1 - sums.sse.sum() / persistence_error) if persistence_error > 0 else None,
    }


def _score_conditions(
    forecast: np.ndarray, animal_sums: Sums, animal: Animal, benchmark: Benchmark
) -> MetricsByName:
    """Return each condition's metrics. `animal_sums` are those of `forecast` on all frames."""
    if animal.condition:
        metrics = _compute_condition_metrics(
            animal_sums, benchmark.persistence[animal.id], animal.amplitudes, animal, benchmark
        )
        return {animal.condition: metrics}
    horizon = benchmark.horizon
    targets = animal.x[horizon:]
    weights = benchmark.weights(animal)
    condition_metrics = {}
    for condition in sorted(set(animal.session_conditions.values())):
        sessions = [name for name, value in animal.session_conditions.items() if value == condition]
        in_condition = np.zeros(len(targets), bool)
        for session in sessions:
            in_condition[slice(*animal.sessions[session])] = True
        mask = animal.scored(horizon) & in_condition[:, None]
        unweighted = compute_sums(animal.x[:-horizon], targets, mask)
        if not has_variance(unweighted).any():
            continue
        persistence = unweighted._replace(
            mean=unweighted.mean * np.sqrt(weights),
            sst=unweighted.sst * weights,
            sse=unweighted.sse * weights,
        )
        error = compute_squared_error(forecast[:-horizon], targets, mask)
        condition_metrics[condition] = _compute_condition_metrics(
            persistence._replace(sse=error * weights), persistence, sessions, animal, benchmark
        )
    return condition_metrics


def _compute_condition_metrics(
    sums: Sums, persistence: Sums, sessions: Iterable[str], animal: Animal, benchmark: Benchmark
) -> dict[str, Any]:
    amplitudes: dict[str, list[float]] = {}
    for session in sessions:
        for neuron, amplitude in animal.amplitudes.get(session, {}).items():
            amplitudes.setdefault(neuron, []).append(amplitude)
    return {
        **_compute_pooled_metrics(sums, persistence, animal),
        "neuron_r2": {
            benchmark.neurons[column]: float(1 - sums.sse[column] / sums.sst[column])
            for column in np.flatnonzero(has_variance(sums))
        },
        "neuron_amplitude": {name: geometric_mean(values) for name, values in amplitudes.items()},
    }


def _compute_neuron_metrics(
    sums_by_animal: Mapping[str, Sums], benchmark: Benchmark
) -> MetricsByName:
    """Return each neuron's R², averaged over the animals in which it is defined."""
    sums = Sums(*np.swapaxes(list(sums_by_animal.values()), 0, 1))  # fields are (animals, K)
    persistence_sse = [benchmark.persistence[animal_id].sse for animal_id in sums_by_animal]
    is_defined = has_variance(sums)
    animal_counts = is_defined.sum(axis=0)
    weights = is_defined / np.where(is_defined, sums.sst, 1) / np.maximum(animal_counts, 1)
    model_r2 = 1 - (sums.sse * weights).sum(axis=0)
    persistence_r2 = 1 - (persistence_sse * weights).sum(axis=0)
    return {
        neuron: {
            "r2": float(model_r2[column]),
            "persistence": float(persistence_r2[column]),
            "animals": int(animal_counts[column]),
        }
        for column, neuron in enumerate(benchmark.neurons)
        if animal_counts[column]
    }


def _describe_unscored_data(abstained_folds: list[int], benchmark: Benchmark) -> list[str]:
    notes = [
        f"Every forecast of fold {fold} is NaN, so the result is partial."
        for fold in abstained_folds
    ]
    if benchmark.unscored:
        neurons = ", ".join(benchmark.unscored)
        notes.append(f"Not scored, because the training data lacks them: {neurons}.")
    return notes
