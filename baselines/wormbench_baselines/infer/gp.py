"""Infer hidden neurons with a Gaussian process whose kernel is derived from anatomy."""

import numpy as np
from scipy.optimize import minimize

from wormbench import Graph
from wormbench.infer import TrainingSet
from wormbench_baselines.infer.shared import (
    Population,
    build_other_class_mask,
    compute_cosine_similarity,
    compute_degree_features,
    compute_distance_kernels,
)

DIFFUSION_STRENGTH = 3.0
L2_PENALTY = 1e-3
MAX_ITERATIONS = 40
# These keep the matrices finite and invertible at every point that the optimiser may evaluate.
PARAMETER_BOUND = 3.0
NUGGET = 1e-6
KERNEL_COUNT = 6
SLOPE_COUNT = 6  # three degree features for each of the two graph kernels
SAME_CLASS_KERNEL_INDEX = 1


class GP:
    """Model each frame as one sample of all neurons, with a covariance that has 12 parameters.

    The parameters are fitted by inferring each visible class from the others.
    """

    uses_graph = True
    deterministic = True

    def fit(self, train: TrainingSet) -> None:
        self.population = Population(train)
        self.hidden = train.hidden_columns
        kernels = build_kernels(train, train.graph)
        self.weights = fit_weights(kernels, train.graph, self.population, self.hidden)

    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        predictions = np.zeros_like(x)
        predictions[:, self.hidden] = self.population.apply_weights(self.weights, x, mask)
        return predictions


def build_kernels(train: TrainingSet, graph: Graph) -> np.ndarray:
    """Return (6, K, K) kernels: constant, same class, two of distance, gap and shared inputs."""
    size = len(train.neurons)
    return np.array(
        [
            np.ones((size, size)),
            ~build_other_class_mask(train),
            *compute_distance_kernels(train),
            _compute_diffusion_kernel(graph.gap)[:size, :size],
            compute_cosine_similarity(np.log1p(graph.chem[:size])) ** 2,
        ]
    )


def fit_weights(
    kernels: np.ndarray, graph: Graph, population: Population, hidden: list[int]
) -> np.ndarray:
    """Return the (hidden, visible) weights of the hidden neurons' conditional mean."""
    visible = population.visible
    degrees = compute_degree_features(graph, visible)[: kernels.shape[1]]
    data_covariance = population.covariance / population.covariance.trace()
    parameter_count = KERNEL_COUNT + SLOPE_COUNT
    optimum = minimize(
        compute_loss,
        np.zeros(parameter_count),
        args=(kernels.take(visible, 1).take(visible, 2), degrees[visible], data_covariance),
        method="L-BFGS-B",
        jac=True,
        bounds=[(-PARAMETER_BOUND, PARAMETER_BOUND)] * parameter_count,
        options={"maxiter": MAX_ITERATIONS},
    )
    covariance = np.eye(len(degrees)) + _scale_kernels(optimum.x, kernels, degrees).sum(axis=0)
    rows = _convert_to_correlation(covariance)[visible]
    return np.linalg.solve(rows[:, visible] + NUGGET * np.eye(len(visible)), rows[:, hidden]).T


def compute_loss(
    parameters: np.ndarray, kernels: np.ndarray, degrees: np.ndarray, data_covariance: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the penalised leave-one-class-out error, and its gradient."""
    identity = np.eye(len(data_covariance))
    same_class = kernels[SAME_CLASS_KERNEL_INDEX]
    terms = _scale_kernels(parameters, kernels, degrees)
    covariance = identity + terms.sum(axis=0)
    correlation = _convert_to_correlation(covariance)
    precision = np.linalg.inv(correlation + NUGGET * identity)
    conditional_covariance = np.linalg.inv(precision * same_class)
    residual_map = conditional_covariance @ precision  # row i maps a frame to neuron i's residual
    weighted_map = residual_map @ data_covariance
    loss = (weighted_map * residual_map).sum() + L2_PENALTY * parameters @ parameters

    # `d_x` is the gradient of the loss with respect to `x`.
    d_precision = 2 * conditional_covariance @ weighted_map
    d_precision -= (d_precision @ residual_map.T) * same_class
    d_correlation = -precision @ (d_precision + d_precision.T) @ precision / 2
    scale = covariance.diagonal() ** -0.5
    d_covariance = d_correlation - np.diag((d_correlation * correlation).sum(axis=1))
    d_covariance *= np.outer(scale, scale)
    d_log_row_scales = np.einsum("fij,ij->fi", terms, d_covariance)
    gradient = np.append(d_log_row_scales.sum(axis=1), 2 * d_log_row_scales[-2:] @ degrees)
    return loss, gradient + 2 * L2_PENALTY * parameters


def _scale_kernels(parameters: np.ndarray, kernels: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Multiply each kernel by its amplitude, and the two graph kernels by a function of degree."""
    terms = kernels * np.exp(parameters[:KERNEL_COUNT, None, None])
    scales = np.exp(parameters[KERNEL_COUNT:].reshape(2, -1) @ degrees.T)
    terms[-2:] *= scales[:, :, None] * scales[:, None]
    return terms


def _compute_diffusion_kernel(gap: np.ndarray) -> np.ndarray:
    """Return the correlation of white noise that diffuses through the gap junctions."""
    gap = np.maximum(gap, gap.T)
    scale = (gap.sum(axis=1) + 1e-9) ** -0.5
    laplacian = np.eye(len(gap)) - gap * np.outer(scale, scale)
    propagator = np.linalg.inv(np.eye(len(gap)) + DIFFUSION_STRENGTH * laplacian)
    return _convert_to_correlation(propagator @ propagator)


def _convert_to_correlation(covariance: np.ndarray) -> np.ndarray:
    scale = covariance.diagonal() ** -0.5
    return covariance * np.outer(scale, scale)
