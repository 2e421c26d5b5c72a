"""Calibrate the forecast task's leak detection: causal baselines must pass, and leaks must not.

Usage: python benchmarks/screen.py DIRECTORY [PREDICTIONS.npz ...]

The forecasts of short fits on a few animals are cached in DIRECTORY. Any further files are causal
predictions for the official data, such as those of full runs.
"""

import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

import wormbench
from wormbench import Benchmark, Model, TrainingSet
from wormbench.tasks.forecast.leak_detection import compute_leak_statistics
from wormbench.worms import registry
from wormbench.worms.build.pipeline import build_benchmark
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.sources import simulator
from wormbench.worms.variants import build_causal_variant
from wormbench_baselines.forecast.adaptive.model import Adaptive
from wormbench_baselines.forecast.gnn.model import GNN
from wormbench_baselines.forecast.ridge import Ridge

HORIZONS = (4, 1, 16)
GRAPH_NAMES = ("none", "connectome", "chemical", "gap", "nearest", "shuffled:0")
TRAINING_ANIMAL_COUNT = 6

Forecasts = dict[str, np.ndarray]


def smooth_traces(benchmark: Benchmark, sd: float) -> Benchmark:
    animals = []
    for animal in benchmark.animals:
        x = gaussian_filter1d(animal.x, sd, axis=0) * animal.mask
        animals.append(replace(animal, x=x.astype(np.float32)))
    return replace(benchmark, animals=tuple(animals))


def select_first_neurons(benchmark: Benchmark, count: int) -> Benchmark:
    animals = tuple(
        replace(animal, x=animal.x[:, :count], mask=animal.mask[:, :count], positions=None)
        for animal in benchmark.animals
    )
    return replace(benchmark, animals=animals, neurons=benchmark.neurons[:count])


def iter_variants() -> Iterator[tuple[str, Benchmark]]:
    official = wormbench.load()
    yield "official", official
    small = build_benchmark("simulated", animals=10, frames=300)
    yield "small", small
    yield "small-12", select_first_neurons(small, 12)
    yield "small-5", select_first_neurons(small, 5)
    for sd in (0.5, 1, 3):
        yield f"smoothed-{sd}", smooth_traces(select_first_neurons(official, 24), sd)
    yield "causal", build_causal_variant(official)
    yield "simulated", build_benchmark("simulated", animals=15)
    yield "strongly-wired", build_benchmark("simulated", animals=15, wiring=3, confounded=True)
    neurons = registry.get_official_neurons()[:24]
    for noise_sd in (0.0, 0.03, 0.1):
        simulator.IMAGING_NOISE = noise_sd
        recordings = simulator.simulate(neurons, animals=15, frames=900)
        yield f"noise-{noise_sd}", preprocess(recordings, "simulator")


def iter_models(neuron_count: int) -> Iterator[tuple[str, Model, str]]:
    """Yield the name, the unfitted model and the graph's name of each baseline."""
    for graph_name in GRAPH_NAMES:
        yield f"ridge-{graph_name}", Ridge(), graph_name
    if neuron_count <= 40:
        yield "ridge-40-lags", Ridge(lags=40, penalty=1e-3), "none"
    yield "gnn", GNN(epochs=6, learning_rate=0.005), "connectome"
    yield "adaptive", Adaptive("fast", steps=60), "connectome"


def predict_baselines(benchmark: Benchmark, cache_directory: Path) -> dict[str, Forecasts]:
    """Return each baseline's forecasts for fold 0."""
    train, test = benchmark.split(0)
    runs = {"persistence": {animal.id: animal.x for animal in test}}
    cache_directory.mkdir(parents=True, exist_ok=True)
    for name, model, graph_name in iter_models(len(benchmark.neurons)):
        path = cache_directory / f"{name.replace(':', '')}.npz"
        if not path.exists():
            animals = train[:TRAINING_ANIMAL_COUNT]
            graph = benchmark.graph(graph_name)
            with contextlib.redirect_stdout(io.StringIO()):
                model.fit(TrainingSet(animals, benchmark.neurons, benchmark.horizon, graph))
            forecasts: dict = {
                animal.id: model.predict(animal.x.copy(), animal.mask.copy()) for animal in test
            }
            np.savez(path, **forecasts)
        runs[name] = dict(np.load(path))
    return runs


def shift_earlier(forecasts: Forecasts, row_count: int) -> Forecasts:
    return {animal_id: np.roll(x, -row_count, axis=0) for animal_id, x in forecasts.items()}


def smooth_forecasts(forecasts: Forecasts) -> Forecasts:
    return {
        animal_id: gaussian_filter1d(np.nan_to_num(x), 2, axis=0)
        for animal_id, x in forecasts.items()
    }


def make_leaks(benchmark: Benchmark, causal_forecasts: Forecasts) -> dict[str, Forecasts]:
    """Return leaky forecasts for fold 0, made from the inputs and from `causal_forecasts`."""
    inputs = {animal.id: animal.x for animal in benchmark.split(0)[1]}
    forecasts = {animal_id: causal_forecasts[animal_id] for animal_id in inputs}
    targets = shift_earlier(inputs, benchmark.horizon)
    return {
        "float16 targets": {animal_id: x.astype(np.float16) for animal_id, x in targets.items()},
        "input 3 early": shift_earlier(inputs, 3),
        "input 5 early": shift_earlier(inputs, 5),
        "input smoothed": smooth_forecasts(inputs),
        "model 1 early": shift_earlier(forecasts, 1),
        "model smoothed": smooth_forecasts(forecasts),
        "model + 30% target": {
            animal_id: 0.7 * forecasts[animal_id] + 0.3 * targets[animal_id] for animal_id in inputs
        },
    }


def is_suspect(forecasts: Forecasts, benchmark: Benchmark) -> bool:
    return wormbench.score(forecasts, benchmark, partial=True).status == "suspect"


def report_detection(title: str, benchmark: Benchmark, runs: dict[str, Forecasts]) -> int:
    """Print a summary, and return the number of false positives. Leaks use the last run."""
    horizon = benchmark.horizon
    statistics = [
        compute_leak_statistics(animal, forecasts[animal.id], horizon, animal.scored(horizon).sum())
        for forecasts in runs.values()
        for animal in benchmark.animals
        if animal.id in forecasts
    ]
    false_positives = [name for name, forecasts in runs.items() if is_suspect(forecasts, benchmark)]
    leaks = make_leaks(benchmark, list(runs.values())[-1])
    missed = [name for name, forecasts in leaks.items() if not is_suspect(forecasts, benchmark)]
    print(
        f"{title:20} {len(runs):2} causal runs: "
        f"future ≤ {max(row.future_r2 for row in statistics):.2f}, "
        f"frame ≤ {max(row.frame_r2 for row in statistics):.3f}, "
        f"noise ≥ {min(row.noise_fraction for row in statistics):.2f}; "
        f"false positives {false_positives}; leaks missed {missed}"
    )
    return len(false_positives)


def main() -> None:
    cache_directory, *prediction_paths = map(Path, sys.argv[1:])
    false_positive_count = 0
    for path in prediction_paths:
        runs = {path.stem: dict(np.load(path))}
        false_positive_count += report_detection(path.stem, wormbench.load(), runs)
    for name, variant in iter_variants():
        for horizon in HORIZONS:
            title = f"{name}-{horizon}"
            benchmark = replace(variant, horizon=horizon)
            runs = predict_baselines(benchmark, cache_directory / title)
            false_positive_count += report_detection(title, benchmark, runs)
    sys.exit(false_positive_count > 0)


if __name__ == "__main__":
    main()
