"""Measure how many animals a verdict needs, on simulated recordings of 1,600 frames.

Usage: python benchmarks/animals.py [DATASET_COUNT]

Each simulated dataset has a different seed.
"""

import sys
from collections import Counter

import numpy as np

import wormbench
from wormbench.core.significance import compute_contrasts
from wormbench.core.stats import compare_paired
from wormbench.worms.build.pipeline import build_benchmark
from wormbench_baselines.forecast.ridge import Ridge

DATASET_COUNT = int(sys.argv[1]) if sys.argv[1:] else 20
DRAW_COUNT = 1000
rng = np.random.default_rng(0)


def score_ridge(benchmark, graph_name, apart):
    """Return the cross-validated R² of each animal."""
    graph = benchmark.graph(graph_name)
    forecasts: dict[str, np.ndarray] = {}
    for fold in benchmark.folds:
        train, test = benchmark.split(fold)
        model = Ridge(apart=apart)
        model.fit(wormbench.TrainingSet(train, benchmark.neurons, benchmark.horizon, graph, fold))
        forecasts |= {animal.id: model.predict(animal.x, animal.mask) for animal in test}
    return wormbench.score(forecasts, benchmark).per_unit


def beats_every_rung(benchmark, seed):
    study = wormbench.study("connectome", benchmark, nulls=19, settings={"seed": seed})
    return all(rung.p <= 0.05 for rung in study.rungs.values())


def draw_scores(count, mean=0, prefix="a"):
    return {f"{prefix}{index}": score for index, score in enumerate(rng.normal(mean, 1, count))}


def detects_difference(group_size, effect):
    """Draw two groups whose means differ by `effect`, and return whether the test rejects."""
    scores = draw_scores(group_size) | draw_scores(group_size, effect, "b")
    contrast = compute_contrasts(scores, {unit: unit[0] for unit in scores})[0]
    return contrast.verdict in ("higher", "lower")


for animal_count in (2, 3, 4, 5, 6, 8, 12, 20, 38):
    false_positive_rate = np.mean(
        [
            compare_paired(draw_scores(animal_count), draw_scores(animal_count)).is_significant
            for _ in range(DRAW_COUNT)
        ]
    )
    print(f"{animal_count} animals, two equal models: {false_positive_rate:.0%} false positives")

for group_size in (4, 6, 10, 20):
    detection_rates = [
        np.mean([detects_difference(group_size, effect) for _ in range(DRAW_COUNT // 2)])
        for effect in (0, 1, 2)
    ]
    cells = (f"{rate:.0%}" for rate in detection_rates)
    print(f"{group_size} in each condition, 0, 1 and 2 sd apart:", *cells)

for animal_count in (2, 3, 4, 6):
    counts: Counter[str] = Counter()
    for seed in range(DATASET_COUNT):
        benchmark = build_benchmark("simulated", animals=animal_count, seed=seed)
        for apart in (False, True):
            comparison = compare_paired(
                score_ridge(benchmark, "connectome", apart), score_ridge(benchmark, "none", apart)
            )
            counts[f"ridge, apart={apart}: {comparison.verdict}"] += 1
            counts[f"ridge, apart={apart}: positive gain"] += int(comparison.mean > 0)
        counts["study: beats every rung"] += beats_every_rung(benchmark, seed)
        weakly_wired = build_benchmark("simulated", animals=animal_count, seed=seed, wiring=0.5)
        counts["study, wiring=0.5: beats every rung"] += beats_every_rung(weakly_wired, seed)
    summary = dict(sorted(counts.items()))
    print(f"{animal_count} animals, of {DATASET_COUNT} datasets: {summary}", flush=True)
