"""Time the metric against an `evaluate.Metric` that stores arrays, on 100 batches of 32×64×89."""

import time
from pathlib import Path

import datasets
import evaluate
import numpy as np

import wormbench


class ReferenceMetric(evaluate.Metric):
    def _info(self):
        dtypes = {"predictions": "float32", "references": "float32", "mask": "bool"}
        features = {
            name: datasets.List(datasets.List(datasets.Value(dtype)))
            for name, dtype in dtypes.items()
        }
        return evaluate.MetricInfo(
            "", "", datasets.Features({**features, "animal": datasets.Value("string")})
        )

    def _compute(self, predictions, references, mask, animal):
        arrays = [np.array(values) for values in (predictions, references, mask)]
        animal_ids = np.array(animal)
        scores = []
        for animal_id in set(animal):
            forecast, target, is_scored = (array[animal_ids == animal_id] for array in arrays)
            mean = (target * is_scored).sum((0, 1)) / is_scored.sum((0, 1))
            residual_sum = ((forecast - target) ** 2)[is_scored].sum()
            total_sum = ((target - mean) ** 2)[is_scored].sum()
            scores.append(1 - residual_sum / total_sum)
        return {"r2": np.mean(scores)}


def time_metric(metric, frame_count=64):
    """Return the seconds spent in `add_batch` and `compute`, and print the state's size."""
    rng = np.random.default_rng(0)
    seconds = 0.0
    for _ in range(100):
        y, noise = rng.standard_normal((2, 32, frame_count, 89), np.float32)
        mask = np.repeat(rng.random((32, 1, 89)) < 0.8, frame_count, axis=1)
        animal_ids = [f"worm{index}" for index in rng.integers(0, 38, 32)]
        start = time.perf_counter()
        metric.add_batch(predictions=y + noise / 2, references=y, mask=mask, animal=animal_ids)
        seconds += time.perf_counter() - start
    megabytes = Path(metric.cache_file_name).stat().st_size / 1e6
    start = time.perf_counter()
    r2 = metric.compute()["r2"]
    seconds += time.perf_counter() - start
    print(f"{metric.name}, T = {frame_count}: {seconds:.2f} s, {megabytes:.1f} MB, R² {r2:.9f}")
    return seconds


metric_seconds = time_metric(evaluate.load(wormbench.metric_path()))
time_metric(evaluate.load(wormbench.metric_path()), frame_count=640)
print(f"{time_metric(ReferenceMetric()) / metric_seconds:.1f}x")
