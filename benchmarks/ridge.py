"""Time ridge on the published study's 14 graphs and five folds, against a scikit-learn loop.

Both select the penalty on validation animals. The loop fits each neuron separately. It is timed
on fold 0 and every ninth neuron, for each graph, and extrapolated. Each side has one thread.
"""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np
from measurement import time_call
from sklearn.linear_model import Ridge as SklearnRidge

import wormbench
from wormbench_baselines.forecast.ridge import (
    PENALTIES,
    Moments,
    Ridge,
    fit_weights,
    has_history,
    stack_lags,
)

LAG_COUNT = 5
GRAPH_NAMES = ["none", "complete", "connectome", "nearest"]
GRAPH_NAMES += [f"{null}:{seed}" for null in ("shuffled", "random") for seed in range(5)]
benchmark = wormbench.load()
horizon = benchmark.horizon
sampled_neurons = range(0, len(benchmark.neurons), 9)


def iter_training_sets(folds):
    for graph_name in GRAPH_NAMES:
        for fold in folds:
            animals = benchmark.split(fold)[0]
            graph = benchmark.graph(graph_name)
            yield wormbench.TrainingSet(animals, benchmark.neurons, horizon, graph, fold)


def build_design(animals, neuron, sources):
    """Return the design matrix and the targets for regressing `neuron` on `sources`."""
    rows = []
    targets = []
    for animal in animals:
        has_lags = has_history(animal.mask[:, [neuron]], LAG_COUNT)[:-horizon, 0]
        is_usable = has_lags & animal.mask[horizon:, neuron]
        lags = stack_lags(animal.x[:, sources], LAG_COUNT)[:-horizon][is_usable]
        rows.append(lags.reshape(-1, LAG_COUNT * len(sources)))
        targets.append(animal.x[horizon:, neuron][is_usable])
    return np.concatenate(rows), np.concatenate(targets)


def fit_with_sklearn():
    for train in iter_training_sets([0]):
        for neuron in sampled_neurons:
            sources = [neuron, *np.flatnonzero(train.graph.neighbours[neuron])]
            training, validation = (
                build_design(animals, neuron, sources) for animals in train.split_validation()
            )
            scores = [
                SklearnRidge(penalty).fit(*training).score(*validation) for penalty in PENALTIES
            ]
            SklearnRidge(PENALTIES[np.argmax(scores)]).fit(*build_design(train, neuron, sources))


def fit_with_shared_moments():
    moments = {
        animal.id: Moments(animal.x, animal.mask, horizon, LAG_COUNT)
        for animal in benchmark.animals
    }
    for train in iter_training_sets(benchmark.folds):
        training, validation = (
            [moments[animal.id] for animal in animals] for animals in train.split_validation()
        )
        sources = train.graph.neighbours | np.eye(len(train.neurons), dtype=bool)
        fit_weights(training, validation, sources, LAG_COUNT)


def fit_separately():
    for train in iter_training_sets(benchmark.folds):
        Ridge(apart=False).fit(train)


def run_with_harness():
    runs = [wormbench.Run("ridge", graph_name) for graph_name in GRAPH_NAMES]
    wormbench.run_all(runs, benchmark, fresh=True, progress=False)


extrapolation = len(benchmark.folds) * len(benchmark.neurons) / len(sampled_neurons)
sklearn_seconds = time_call(fit_with_sklearn) * extrapolation
print(f"scikit-learn, from {len(sampled_neurons)} neurons of one fold: {sklearn_seconds:.0f} s")
for label, function in {
    "one Gram matrix per animal for all fits": fit_with_shared_moments,
    "a separate Ridge.fit for each": fit_separately,
    "wormbench.run_all, with probes and scoring, on all cores": run_with_harness,
}.items():
    seconds = time_call(function)
    print(f"{label}: {seconds:.1f} s, {sklearn_seconds / seconds:.1f}x")
