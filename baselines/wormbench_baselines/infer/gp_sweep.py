"""Score `gp` on many graphs, computing each fold's trace statistics only once."""

from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from wormbench import Benchmark, Graph, infer
from wormbench_baselines.infer.gp import GP, build_kernels, fit_weights
from wormbench_baselines.infer.shared import Population, convert_errors_to_r2


@threadpool_limits.wrap(1)  # the matrices are too small to gain from threads
def score_graphs(
    benchmark: Benchmark, graphs: Sequence[Graph], model: GP
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R² of `infer run gp`, as (graphs, animals) and (graphs, neurons)."""
    first_train = infer.training_set(benchmark, 0, "none")
    kernels_by_graph = [build_kernels(first_train, graph) for graph in graphs]
    errors = np.zeros((len(graphs), len(benchmark.animals), len(benchmark.neurons)))
    for fold in range(len(infer.folds(benchmark))):
        train = infer.training_set(benchmark, fold, first_train.graph)
        population = Population(train)
        hidden = train.hidden_columns
        weights = np.vstack(
            [
                fit_weights(kernels, graph, population, hidden)
                for kernels, graph in zip(kernels_by_graph, graphs, strict=True)
            ]
        )
        for index, (masked, animal) in enumerate(zip(train, benchmark.animals, strict=True)):
            predictions = population.apply_weights(weights, masked.x, masked.mask)
            predictions = predictions.reshape(-1, len(graphs), len(hidden))
            residuals = (predictions - animal.x[:, None, hidden]) * animal.mask[:, None, hidden]
            errors[:, index, hidden] = np.square(residuals).sum(axis=0)
    return convert_errors_to_r2(benchmark, errors)
