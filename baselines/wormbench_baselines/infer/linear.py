"""Predict a hidden trace as a linear combination of kernel averages of the visible traces."""

import numpy as np

from wormbench import Graph, validate_setting
from wormbench.infer import TrainingSet
from wormbench_baselines.infer.shared import (
    build_other_class_mask,
    compute_cosine_similarity,
    compute_distance_kernels,
    find_recorded_columns,
)


class Linear:
    """Fit one weight per kernel, shared by all neurons, by inferring each visible class."""

    uses_graph = True
    deterministic = True

    def __init__(self, position: bool = True) -> None:
        validate_setting("position", position, bool)
        self.position = position

    def build_kernels(self, train: TrainingSet, graph: Graph) -> np.ndarray:
        """Return each source neuron's weight in each target's averages, (kernels, K, K)."""
        neuron_count = len(train.neurons)
        kernels = [np.ones((neuron_count, neuron_count))]
        if self.uses_graph:
            chem = np.log1p(graph.chem)
            gap = np.log1p(graph.gap)
            shared_partners = compute_cosine_similarity((gap + chem + chem.T)[:neuron_count]) ** 3
            for kernel in (gap, chem, chem.T, shared_partners):
                kernels.append(kernel[:neuron_count, :neuron_count])
        if self.position:
            kernels += compute_distance_kernels(train)
        return np.array(kernels) * build_other_class_mask(train)

    def fit(self, train: TrainingSet) -> None:
        kernels = self.build_kernels(train, train.graph)
        gram = np.zeros((len(kernels), len(kernels)))
        moments = np.zeros(len(kernels))
        for animal in train:
            recorded = find_recorded_columns(animal.mask)
            products = (animal.x.T @ animal.x)[np.ix_(recorded, recorded)]
            averages = normalise_rows(kernels.take(recorded, 1).take(recorded, 2))
            flat_averages = averages.reshape(len(kernels), -1)
            gram += (averages @ products).reshape(flat_averages.shape) @ flat_averages.T
            moments += flat_averages @ products.ravel()
        self.weights = solve_normal_equations(gram, moments)
        self.hidden = train.hidden_columns
        self.rows = kernels[:, self.hidden]

    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        coefficients = np.tensordot(self.weights, normalise_rows(self.rows * mask.any(axis=0)), 1)
        predictions = np.zeros_like(x)
        predictions[:, self.hidden] = x @ coefficients.T.astype(x.dtype)
        return predictions


class Mean(Linear):
    """Predict the mean of all visible neurons, times one fitted weight."""

    uses_graph = False

    def __init__(self) -> None:
        super().__init__(position=False)


def normalise_rows(kernels: np.ndarray) -> np.ndarray:
    return kernels * invert_nonzero(kernels.sum(axis=-1, keepdims=True))


def invert_nonzero(sums: np.ndarray) -> np.ndarray:
    """Return `1 / sums`, with zero where a sum is at most 1e-6."""
    return np.divide(1, sums, out=np.zeros_like(sums), where=sums > 1e-6)


def solve_normal_equations(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solve with the pseudoinverse, since kernels may be zero or collinear."""
    return (np.linalg.pinv(gram, rcond=1e-7, hermitian=True) @ moments[..., None])[..., 0]
