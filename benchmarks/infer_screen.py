"""Calibrate the infer task's leak detection: valid traces must pass, and copies must not.

Usage: python benchmarks/infer_screen.py [PREDICTIONS.npz ...]

The files are valid predictions for the official data, such as those of the baselines' runs.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from wormbench import infer
from wormbench.tasks.infer import leak_detection
from wormbench.worms.build.pipeline import build_benchmark

LAGS = (-4, -2, -1, 0, 1, 2, 4)
AVA_FOLD = 9
rng = np.random.default_rng(0)
# Each function takes a class's true traces and a valid prediction of them.
LEAKS = {
    "the trace": lambda x, prediction: x,
    "its partner": lambda x, prediction: x[:, ::-1],
    "smoothed by 2 frames": lambda x, prediction: gaussian_filter1d(x, 2, axis=0),
    "smoothed by 10 frames": lambda x, prediction: gaussian_filter1d(x, 10, axis=0),
    "a frame late": lambda x, prediction: np.roll(x, 1, 0),
    "mixed in at 50%": lambda x, prediction: (x + prediction) / 2,
    "mixed in at 10%": lambda x, prediction: 0.1 * x + 0.9 * prediction,
    "with noise of 0.3 sd": lambda x, prediction: x + 0.3 * rng.normal(size=x.shape),
}


def build_variant(benchmark, neuron_count, smoothing_sd=0):
    """Keep the first `neuron_count` neurons, and optionally smooth their traces."""
    animals = []
    for animal in benchmark.animals:
        x = gaussian_filter1d(animal.x, smoothing_sd, axis=0) if smoothing_sd else animal.x
        mask = animal.mask[:, :neuron_count]
        animals.append(replace(animal, x=x[:, :neuron_count] * mask, mask=mask))
    return replace(benchmark, animals=tuple(animals), neurons=benchmark.neurons[:neuron_count])


def predict_supervised(benchmark):
    """Regress each class on nearby frames of the other classes, training on other animals.

    This is stronger than any valid model, which never sees the class in any animal. It still
    never reads the traces that it infers, so it must pass.
    """
    designs = [
        np.hstack([np.roll(animal.x, lag, 0) for lag in LAGS]) for animal in benchmark.animals
    ]
    neuron_count = len(benchmark.neurons)
    traces = {}
    for half in (0, 1):
        gram = sum(design.T @ design for design in designs[1 - half :: 2]).astype(float)
        precision = np.linalg.inv(gram + 100 * np.eye(len(gram)))
        weights = np.zeros((len(gram), neuron_count), np.float32)
        for fold in infer.folds(benchmark):
            hidden = [
                column + neuron_count * lag_index
                for column in fold.columns
                for lag_index in range(len(LAGS))
            ]
            coefficients = -precision[:, hidden] @ np.linalg.inv(precision[np.ix_(hidden, hidden)])
            coefficients[hidden] = 0
            weights[:, fold.columns] = coefficients[:, LAGS.index(0) :: len(LAGS)]
        for animal, design in zip(benchmark.animals[half::2], designs[half::2], strict=True):
            traces[animal.id] = design @ weights
    return traces


def print_statistics(label, benchmark, traces):
    folds = infer.folds(benchmark)
    statistics = np.array(
        [
            leak_detection.compute_leak_statistics(animal, traces[animal.id] * animal.mask, folds)
            for animal in benchmark.animals
        ]
    )
    animal_ids = [animal.id for animal in benchmark.animals]
    notes = leak_detection.format_leak_notes(statistics, folds, animal_ids)
    finite_statistics = np.ma.masked_invalid(statistics)
    print(
        f"{label:36} maximum {finite_statistics.max():.2f}  "
        f"median over animals {np.ma.median(finite_statistics, axis=0).max():.2f}  "
        f"median over classes {np.ma.median(finite_statistics, axis=1).max():.2f}  "
        f"{'suspect' if notes else 'passes'}"
    )


def main():
    official = infer.load()
    print("Valid predictions")
    for path in sys.argv[1:]:
        print_statistics(Path(path).stem, official, np.load(path))
    simulated = build_benchmark("simulated", animals=12, wiring=3, confounded=True)
    variants = {
        "official": official,
        "12 neurons": build_variant(official, 12),
        "24 neurons, smoothed": build_variant(official, 24, 3),
        "simulated": simulated,
        "simulated, 12 neurons": build_variant(simulated, 12),
        "simulated, smoothed": build_variant(simulated, 40, 3),
        "simulated, 200 frames": build_benchmark("simulated", animals=4, frames=200),
    }
    for label, benchmark in variants.items():
        print_statistics(f"supervised, {label}", benchmark, predict_supervised(benchmark))

    print("Copies, in AVA alone")
    valid_traces = predict_supervised(official)
    columns = infer.folds(official)[AVA_FOLD].columns
    for label, add_leak in LEAKS.items():
        traces = {animal_id: values.copy() for animal_id, values in valid_traces.items()}
        for animal in official.animals:
            prediction = valid_traces[animal.id][:, columns]
            traces[animal.id][:, columns] = add_leak(animal.x[:, columns], prediction)
        print_statistics(label, official, traces)


if __name__ == "__main__":
    main()
