"""Compute the anatomical kernels and trace statistics that the infer baselines share."""

import numpy as np

from wormbench import Benchmark, Graph
from wormbench.infer import TrainingSet

LENGTH_SCALES = (0.05, 0.2)  # of the distance kernels: about 5 and 20 µm
MIN_EIGENVALUE = 0.05
NOISE_VARIANCE = 1.0


def find_recorded_columns(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask.any(axis=0))


def build_other_class_mask(train: TrainingSet) -> np.ndarray:
    """Return a (K, K) mask of the pairs of neurons whose classes differ."""
    classes = np.array(train.classes[: len(train.neurons)])
    return classes[:, None] != classes


def compute_distance_kernels(train: TrainingSet) -> list[np.ndarray]:
    """Return a (K, K) kernel per length scale. A cell with no position gets an identity row."""
    positions = train.positions[: len(train.neurons)]
    distances = np.nan_to_num(np.linalg.norm(positions[:, None] - positions, axis=-1), nan=np.inf)
    np.fill_diagonal(distances, 0)
    return [np.exp(-distances / length_scale) for length_scale in LENGTH_SCALES]


def compute_cosine_similarity(rows: np.ndarray) -> np.ndarray:
    """Return the cosine of each pair of rows, with ones on the diagonal even for zero rows."""
    unit_rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    cosines = unit_rows @ unit_rows.T
    np.fill_diagonal(cosines, 1)
    return cosines


def compute_degree_features(graph: Graph, reference_cells: np.ndarray) -> np.ndarray:
    """Return the log gap, input and output degrees, (cells, 3), z-scored on `reference_cells`."""
    degrees = np.log1p([graph.gap.sum(axis=1), graph.chem.sum(axis=1), graph.chem.sum(axis=0)]).T
    mean = degrees[reference_cells].mean(axis=0)
    std = degrees[reference_cells].std(axis=0)
    return ((degrees - mean) / np.where(std > 1e-6, std, np.inf)).clip(-10, 10)


def convert_errors_to_r2(benchmark: Benchmark, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert squared errors, (graphs, animals, K), to R² by animal and by neuron."""
    sst = np.zeros(errors.shape[1:])
    for row, animal in zip(sst, benchmark.animals, strict=True):
        x = animal.x.astype(np.float64)
        row[:] = np.square(x).sum(axis=0) - x.sum(axis=0) ** 2 / animal.mask.sum(axis=0).clip(1)
    animal_sst = sst.sum(axis=1, keepdims=True)
    explained = (sst - errors) / animal_sst
    neuron_weights = (sst / animal_sst).sum(axis=0)
    by_neuron = explained.sum(axis=1) / np.where(neuron_weights > 0, neuron_weights, np.nan)
    return explained.sum(axis=2), by_neuron


class Population:
    """Estimate the visible neurons' covariance over all animals. Stored fits pickle this class."""

    def __init__(self, train: TrainingSet) -> None:
        coverage = np.array([animal.mask.mean(axis=0) for animal in train])
        self.visible = np.flatnonzero(coverage.any(axis=0))
        products = np.sum([a.x.T @ a.x / len(a.x) for a in train], axis=0, dtype=np.float64)
        pairwise = products / np.maximum(coverage.T @ coverage, 1)
        # Each pair is recorded in different animals, so the matrix may be indefinite.
        eigenvalues, eigenvectors = np.linalg.eigh(pairwise[np.ix_(self.visible, self.visible)])
        self.covariance = (eigenvectors * np.maximum(eigenvalues, MIN_EIGENVALUE)) @ eigenvectors.T

    def apply_weights(self, weights: np.ndarray, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return weighted sums of the visible neurons' posterior means, (T, len(weights)).

        The posterior mean imputes the neurons that this animal lacks, and denoises the others.
        """
        recorded = find_recorded_columns(mask[:, self.visible])
        noise = NOISE_VARIANCE * np.eye(len(recorded))
        noisy_covariance = self.covariance[np.ix_(recorded, recorded)] + noise
        coefficients = np.linalg.solve(noisy_covariance, self.covariance[recorded] @ weights.T)
        return x[:, self.visible[recorded]] @ coefficients
