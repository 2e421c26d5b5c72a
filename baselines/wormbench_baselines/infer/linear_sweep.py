"""Score `linear` on many graphs from each animal's Gram matrix, without predicting any trace.

The normal equations are built once with every class visible. Each fold then subtracts the
contribution of its hidden class.
"""

from collections.abc import Sequence

import numpy as np

from wormbench import Animal, Benchmark, Graph, infer
from wormbench_baselines.infer.linear import Linear, invert_nonzero, solve_normal_equations
from wormbench_baselines.infer.shared import convert_errors_to_r2, find_recorded_columns


class AnimalProducts:
    """Hold the inner products of one animal's N recorded neurons.

    Einsum indices: h is a fold, f and g are kernels, t is a target neuron and s a source neuron.
    """

    def __init__(self, animal: Animal, neuron_folds: np.ndarray, fold_count: int) -> None:
        self.columns = find_recorded_columns(animal.mask & (neuron_folds >= 0))
        x = animal.x[:, self.columns].astype(np.float64)
        mask = animal.mask[:, self.columns]
        self.products = x.T @ x
        self.folds = neuron_folds[self.columns]
        self.is_hidden = (self.folds == np.arange(fold_count)[:, None]).astype(float)  # (folds, N)
        self.within_class_products = self.products * (self.folds[:, None] == self.folds)
        self.unscored_frames = {k: x[~mask[:, k]] for k in np.flatnonzero(~mask.all(axis=0))}

    def build_normal_equations(self, kernels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each fold's Gram matrix and moments. `kernels` is (kernel, target, source)."""
        kernel_count = len(kernels)
        size = len(self.columns)
        by_source = np.ascontiguousarray(kernels.transpose(2, 0, 1))  # (source, kernel, target)
        flat_kernels = by_source.reshape(size, -1)
        is_visible = 1 - self.is_hidden

        def sum_visible_sources(values: np.ndarray) -> np.ndarray:
            return (is_visible @ values.reshape(size, -1)).reshape(-1, kernel_count, size)

        scales = invert_nonzero(sum_visible_sources(by_source)) * is_visible[:, None]
        target_products = sum_visible_sources(by_source * self.products[:, None])
        moments = np.einsum("hft,hft->hf", scales, target_products)
        projected = (self.products @ flat_kernels).reshape(by_source.shape)
        by_target = by_source.transpose(2, 1, 0).copy() @ projected.transpose(2, 0, 1).copy()
        gram = np.einsum("hft,fgt,hgt->hfg", scales, by_target.transpose(1, 2, 0).copy(), scales)
        projected -= (self.within_class_products @ flat_kernels).reshape(by_source.shape) / 2
        source_scales = scales[self.folds]
        source_terms = (by_source * source_scales) @ (projected * source_scales).swapaxes(1, 2)
        hidden_terms = np.tensordot(self.is_hidden, source_terms, 1)
        return gram - hidden_terms - hidden_terms.swapaxes(1, 2), moments

    def compute_errors(self, kernels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each neuron's squared error, (N,), with the weights of the fold that hides it."""
        scales = weights[self.folds].T * invert_nonzero(kernels.sum(axis=-1))
        residual_map = np.einsum("ft,fts->ts", scales, kernels) - np.eye(len(self.columns))
        errors = ((residual_map @ self.products) * residual_map).sum(axis=1)
        for k, frames in self.unscored_frames.items():
            errors[k] -= np.square(frames @ residual_map[k]).sum()
        return errors


def score_graphs(
    benchmark: Benchmark, graphs: Sequence[Graph], model: Linear
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R² of `infer run linear`, as (graphs, animals) and (graphs, neurons)."""
    folds = infer.folds(benchmark)
    train = infer.training_set(benchmark, 0, "none")
    neuron_folds = np.full(len(benchmark.neurons), -1)
    for fold_index, fold in enumerate(folds):
        neuron_folds[fold.columns] = fold_index
    animals = [AnimalProducts(animal, neuron_folds, len(folds)) for animal in benchmark.animals]
    errors = np.zeros((len(graphs), len(animals), len(neuron_folds)))
    for graph_errors, graph in zip(errors, graphs, strict=True):
        kernels = model.build_kernels(train, graph)
        subkernels = [kernels.take(a.columns, 1).take(a.columns, 2) for a in animals]
        equations = map(AnimalProducts.build_normal_equations, animals, subkernels)
        grams, moments = zip(*equations, strict=True)
        weights = solve_normal_equations(np.sum(grams, axis=0), np.sum(moments, axis=0))
        for row, animal, animal_kernels in zip(graph_errors, animals, subkernels, strict=True):
            row[animal.columns] = animal.compute_errors(animal_kernels, weights)
    return convert_errors_to_r2(benchmark, errors)
