"""Take the measurements of the findings page, saving after each so that a run can resume."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.atlas.graph_registry import NETWORKS
from wormbench.core.stats import Comparison
from wormbench.errors import WormbenchError
from wormbench.harness import Harness
from wormbench.io.files import read_document, write_text
from wormbench.studies.study import MIN_NULL_COUNT, study
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.build.pipeline import build_benchmark
from wormbench.worms.variants import build_causal_variant

FORMAT = 1
HORIZONS = (1, 4, 10)
FORECAST_WIRING_LEVELS = (0.0, 0.1, 0.25, 0.5, 1.0)
INFER_WIRING_LEVELS = (0.0, 0.25, 0.5, 1.0)
INFER_NETWORKS = ("gap", "chemical", "monoamine", "neuropeptide", "signal-propagation")
GP_NULL_DIVISOR = 3  # gp is slow to fit, so it gets this many times fewer nulls
EMA_SPANS = (1, 2, 4, 8, 16, 40, 100, 200)  # of the exponential moving averages, in frames
STORED_DECIMALS = 6
SCORE_TOLERANCE = 2e-6

Steps = dict[str, Callable[..., Any]]  # the function that takes each measurement, by its key


def run_measurements(benchmark: Benchmark, path: Path, nulls: int, repeats: int) -> dict[str, Any]:
    """Take the measurements that the file at `path` lacks, and return all of them.

    Args:
        benchmark: The official benchmark.
        path: The JSON file, which is written after each measurement.
        nulls: The number of null graphs for each rung, on the real data.
        repeats: The number of simulations for each forecast control. Infer gets half as many.
    """
    if not benchmark.official:
        raise WormbenchError(
            "The findings are about the official data. Build it: wormbench data build"
        )
    header: dict[str, Any] = {
        "format": FORMAT,
        "graph": benchmark.graph("nearest").digest,
        "nulls": nulls,
    }
    saved = read_document(path, FORMAT, "file of measurements") if path.exists() else dict(header)
    if not header.items() <= saved.items():
        raise WormbenchError(
            f"{path} was measured with other settings. Delete it, or change `out=...`."
        )
    steps_by_task = {
        "forecast": _build_forecast_steps(benchmark, nulls, repeats),
        "infer": _build_infer_steps(benchmark, nulls, repeats),
    }
    steps: Steps = {}
    for task, task_steps in steps_by_task.items():
        steps |= task_steps
        # A task's measurements are kept only if a sample of its first one can be reproduced.
        first_key = next(iter(task_steps))
        if first_key in saved and not _is_reproducible(saved[first_key], task_steps[first_key]):
            print(f"This release scores differently, so part of {path} is redone.", file=sys.stderr)
            saved = {key: value for key, value in saved.items() if _get_task_name(key) != task}
            saved |= header

    for number, (key, step) in enumerate(steps.items(), start=1):
        if key not in saved:
            print(f"{number} of {len(steps)}: {key}", file=sys.stderr)
            saved[key] = step()
            lines = (
                f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(saved.items())
            )
            write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
    return {key: saved[key] for key in (*header, *steps)}


def measure_zero_sum_gain(benchmark: Benchmark) -> Comparison:
    """Measure the leak from z-scoring, which makes each trace sum to zero.

    Compare a regression on moving averages with one that has an extra feature: the mean that the
    remaining frames must have for a zero sum.
    """
    horizon = benchmark.horizon
    features = {animal.id: _compute_features(animal) for animal in benchmark.animals}
    gram_matrices = {}
    for animal in benchmark.animals:
        features_and_target = np.dstack([features[animal.id][:-horizon], animal.x[horizon:]])
        weighted = features_and_target * np.sqrt(benchmark.weights(animal))[:, None]
        rows = weighted[animal.scored(horizon)]
        gram_matrices[animal.id] = rows.T @ rows

    def predict(feature_count: int) -> dict[str, np.ndarray]:
        predictions = {}
        columns = slice(feature_count)
        for train, test in map(benchmark.split, benchmark.folds):
            gram = np.sum([gram_matrices[animal.id] for animal in train], axis=0)
            coefficients = np.linalg.solve(gram[columns, columns], gram[columns, -1])
            for animal in test:
                predictions[animal.id] = features[animal.id][..., columns] @ coefficients
        return predictions

    average_count = len(EMA_SPANS)
    return Harness("forecast").compare(
        predict(average_count + 1), predict(average_count), benchmark
    )


def _compute_features(animal: Animal) -> np.ndarray:
    """Return (T, K, features): the moving averages, and then the zero-sum feature."""
    x = animal.x
    averages = np.empty((*x.shape, len(EMA_SPANS)), np.float32)
    state = np.zeros((x.shape[1], len(EMA_SPANS)))
    for frame_index, frame in enumerate(x):
        state += (frame[:, None] - state) / EMA_SPANS
        averages[frame_index] = state
    remaining_counts = np.maximum(np.arange(len(x))[::-1, None], 1).astype(np.float32)
    return np.dstack([averages, -x.cumsum(axis=0) / remaining_counts])


def _build_forecast_steps(benchmark: Benchmark, nulls: int, repeats: int) -> Steps:
    measure = partial(_measure_study, benchmark=benchmark, nulls=nulls)
    steps: Steps = {
        f"horizon/{horizon}": partial(measure, "connectome", horizon=horizon)
        for horizon in HORIZONS
    }
    for name in NETWORKS:
        if name != "connectome":
            steps[f"network/{name}"] = partial(measure, name, rungs=["lengths"])
    steps["zero-sum/official"] = lambda: asdict(measure_zero_sum_gain(benchmark))
    steps["zero-sum/causal"] = lambda: asdict(
        measure_zero_sum_gain(build_causal_variant(benchmark))
    )
    return steps | _build_control_steps("forecast", "control", FORECAST_WIRING_LEVELS, repeats)


def _build_infer_steps(benchmark: Benchmark, nulls: int, repeats: int) -> Steps:
    measure = partial(_measure_study, benchmark=benchmark, nulls=nulls, task="infer")
    steps: Steps = {"infer/linear": partial(measure, "connectome")}
    for name in INFER_NETWORKS:
        steps[f"infer/network/{name}"] = partial(measure, name, rungs=["lengths"])
    gp_null_count = max(nulls // GP_NULL_DIVISOR, MIN_NULL_COUNT)
    for rung in ("lengths", "classes"):
        steps[f"infer/gp/{rung}"] = partial(
            measure, "connectome", model="gp", nulls=gp_null_count, rungs=[rung], by="neuron"
        )
    trial_count = ceil(repeats / 2)
    return steps | _build_control_steps("infer", "infer/control", INFER_WIRING_LEVELS, trial_count)


def _build_control_steps(
    task: str, prefix: str, wiring_levels: Sequence[float], trial_count: int
) -> Steps:
    steps: Steps = {}
    for seed in range(trial_count):
        measure = partial(_measure_control, task, seed)
        for level in wiring_levels:
            steps[f"{prefix}/{level}/{seed}"] = partial(measure, wiring=level)
        steps[f"{prefix}/confounded/{seed}"] = partial(measure, wiring=0, confounded=True)
    return steps


def _get_task_name(key: str) -> str:
    return "infer" if key.startswith("infer/") else "forecast"


def _is_reproducible(saved_study: dict[str, Any], step: Callable[..., Any]) -> bool:
    """Return whether `step` reproduces the first null scores of each rung of `saved_study`."""
    return all(
        np.allclose(
            rung["null_scores"],
            saved_study["rungs"][name]["null_scores"][:MIN_NULL_COUNT],
            rtol=0,
            atol=SCORE_TOLERANCE,
        )
        for name, rung in step(nulls=MIN_NULL_COUNT)["rungs"].items()
    )


def _measure_study(graph: str, benchmark: Benchmark, **options: Any) -> dict[str, Any]:
    """Run a study, and return it as JSON without `animals` and with rounded null scores."""
    document = asdict(study(graph, benchmark, **options))
    del document["animals"]
    for rung in document["rungs"].values():
        rung["null_scores"] = [round(score, STORED_DECIMALS) for score in rung["null_scores"]]
    return document


def _measure_control(task: str, seed: int, **simulation_options: Any) -> dict[str, Any]:
    """Run a study on simulated data. `seed` selects both the simulation and the null graphs."""
    benchmark = build_benchmark("simulated", seed=seed, **simulation_options)
    result = study(
        "connectome", benchmark, nulls=MIN_NULL_COUNT, task=task, settings={"seed": seed}
    )
    return {
        name: {
            "p": rung.p,
            "gain": round(rung.difference.mean, STORED_DECIMALS),
            "interval": rung.difference.verdict,
        }
        for name, rung in result.rungs.items()
    }
