"""Train a small graph network to infer each visible class from the others."""

import numpy as np
import torch
from torch import nn

from wormbench import validate_setting
from wormbench.infer import TrainingSet
from wormbench_baselines.infer.shared import (
    Population,
    build_other_class_mask,
    compute_degree_features,
    compute_distance_kernels,
)

EDGE_TYPE_COUNT = 3  # gap, chemical input, chemical output
DEGREE_FEATURE_COUNT = 3
SPATIAL_KERNEL_COUNT = 3  # a constant kernel and two distance kernels
SHRINKAGE = 3.0  # added to each normalising sum, so that a few weak paths get little weight


class Network(nn.Module):
    """Pass traces along gated edges for two hops, through any of the 302 cells.

    Messages are linear in the traces, so the network returns each visible neuron's weight for each
    target, and never processes a trace.
    """

    def __init__(self, train: TrainingSet, visible: np.ndarray, width: int) -> None:
        super().__init__()
        self.visible = torch.as_tensor(visible)
        self.degrees = _to_tensor(compute_degree_features(train.graph, visible))
        self.source_mask = _to_tensor(build_other_class_mask(train)[:, visible])
        distance_kernels = compute_distance_kernels(train)
        spatial_kernels = np.array([np.ones_like(distance_kernels[0]), *distance_kernels])
        self.spatial_kernels = _to_tensor(spatial_kernels[:, :, visible])
        adjacency = _to_tensor(np.array([train.graph.gap, train.graph.chem, train.graph.chem.T]))
        self.adjacency_shape = adjacency.shape
        self.edges = adjacency.nonzero(as_tuple=True)  # type, receiver, sender
        log_weights = adjacency[self.edges].log1p()[:, None]
        endpoint_degrees = [self.degrees[cells] for cells in self.edges[1:]]
        self.edge_features = torch.cat([log_weights, *endpoint_degrees], dim=1)

        self.gates = nn.Parameter(torch.zeros(EDGE_TYPE_COUNT, 1 + 2 * DEGREE_FEATURE_COUNT))
        self.embedding = nn.Linear(DEGREE_FEATURE_COUNT, width)
        channel_count = SPATIAL_KERNEL_COUNT + EDGE_TYPE_COUNT + EDGE_TYPE_COUNT**2
        self.readout = nn.Parameter(torch.zeros(width, channel_count))
        self.readout_bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, targets: torch.Tensor) -> torch.Tensor:
        """Return (targets, visible) weights, which are zero within each target's class."""
        logits = (self.edge_features * self.gates[self.edges[0]]).sum(dim=1)
        gates = torch.zeros(self.adjacency_shape).index_put(
            self.edges, (logits + self.edge_features[:, 0]).exp()
        )
        transitions = gates / (gates.sum(dim=-1, keepdim=True) + 1)
        first_hop = transitions[:, :, self.visible]
        last_hop = transitions[:, targets]
        paths = [
            self.spatial_kernels[:, targets],
            first_hop[:, targets],
            (last_hop[:, None] @ first_hop).flatten(0, 1),
        ]
        messages = torch.cat(paths) * self.source_mask[targets]
        messages = messages / (messages.sum(dim=-1, keepdim=True) + SHRINKAGE)
        gains = self.readout_bias + self.embedding(self.degrees[targets]).tanh() @ self.readout
        return torch.einsum("tc,ctv->tv", gains, messages)


class GNN:
    uses_graph = True

    def __init__(self, width: int = 8, steps: int = 100, decay: float = 0.03) -> None:
        validate_setting("width", width, int, minimum=1)
        validate_setting("steps", steps, int, minimum=1)
        validate_setting("decay", decay, float, minimum=0)
        self.width = width
        self.steps = steps
        self.decay = decay

    def fit(self, train: TrainingSet) -> None:
        self.population = Population(train)
        self.hidden = train.hidden_columns
        network = Network(train, self.population.visible, self.width)
        covariance = _to_tensor(self.population.covariance)
        optimiser = torch.optim.Adam(network.parameters(), lr=0.03)
        penalised_parameters = (network.gates, network.readout, network.readout_bias)
        for step in range(self.steps):
            residual_map = torch.eye(len(covariance)) - network(network.visible)
            penalty = sum(parameter.square().sum() for parameter in penalised_parameters)
            loss = ((residual_map @ covariance) * residual_map).sum() / covariance.trace()
            optimiser.zero_grad()
            (loss + self.decay * penalty).backward()
            optimiser.step()
            train.progress(step + 1, self.steps)
        self.weights = network(torch.tensor(self.hidden)).detach().numpy()

    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        predictions = np.zeros_like(x)
        predictions[:, self.hidden] = self.population.apply_weights(self.weights, x, mask)
        return predictions


def _to_tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
