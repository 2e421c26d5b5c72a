"""Implement GCN and GraphSAGE with sparse products, which avoids torch-geometric's slow import."""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wormbench.classify import TrainingSet
from wormbench_baselines.classify.base import Settings
from wormbench_baselines.classify.networks import NetworkClassifier, list_layer_sizes


class SparseAdjacency:
    """Store a [receiver, sender] matrix with its transpose, which every backward pass needs."""

    def __init__(self, dense: Tensor) -> None:
        self._dense = dense
        with warnings.catch_warnings(action="ignore"):  # torch warns that CSR tensors are in beta
            self.matrix = dense.to_sparse_csr()
            self.transpose = dense.T.to_sparse_csr()

    def to(self, device: str) -> "SparseAdjacency":
        return SparseAdjacency(self._dense.to(device))

    def __matmul__(self, x: Tensor) -> Tensor:
        return _SparseProduct.apply(self, x)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, adjacency: SparseAdjacency, x: Tensor) -> Tensor:
        context.adjacency = adjacency
        return torch.sparse.mm(adjacency.matrix, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.sparse.mm(context.adjacency.transpose, gradient)


# Both layers initialise their weights twice, as torch-geometric's do, so that seeds match.
class GCNLayer(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size, output_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(output_size))
        nn.init.xavier_uniform_(self.linear.weight)

    def forward(self, x: Tensor, adjacency: SparseAdjacency) -> Tensor:
        return adjacency @ self.linear(x) + self.bias


class SAGELayer(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.neighbour_linear = nn.Linear(input_size, output_size)
        self.root_linear = nn.Linear(input_size, output_size, bias=False)
        self.neighbour_linear.reset_parameters()
        self.root_linear.reset_parameters()

    def forward(self, x: Tensor, adjacency: SparseAdjacency) -> Tensor:
        return self.neighbour_linear(adjacency @ x) + self.root_linear(x)


class GraphNetwork(nn.Module):
    def __init__(self, x: Tensor, edges: Any, layers: Sequence[nn.Module], dropout: float) -> None:
        super().__init__()
        self.x = x
        self.edges = edges
        self.layers = nn.ModuleList(layers)
        self.dropout = nn.Dropout(dropout)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.layers[0](self.x, self.edges)
        for layer in self.layers[1:]:
            hidden = layer(self.dropout(hidden.relu()), self.edges)
        return hidden[rows]


class GraphClassifier(NetworkClassifier):
    """Stack graph layers on the unweighted neighbour graph."""

    uses_graph = True

    def prepare_inputs(self, train: TrainingSet) -> Any:
        edges = self.build_edges(train.graph.neighbours).to(train.device)
        return super().prepare_inputs(train), edges

    def build_edges(self, neighbours: np.ndarray) -> Any:
        """Convert a [receiver, sender] matrix to the layers' format, once for all trials."""
        return SparseAdjacency(torch.as_tensor(neighbours, dtype=torch.float32))

    def build_layer(self, input_size: int, output_size: int, heads: int) -> nn.Module:
        raise NotImplementedError

    def build_network(self, inputs: Any, settings: Settings) -> nn.Module:
        x, edges = inputs
        heads = settings.get("heads", 1)
        width = math.ceil(settings["width"] / heads) * heads
        *hidden_sizes, output_sizes = pairwise(
            list_layer_sizes(x.shape[1], width, settings["layers"])
        )
        layers = [self.build_layer(*sizes, heads=heads) for sizes in hidden_sizes]
        layers.append(self.build_layer(*output_sizes, heads=1))
        return GraphNetwork(x, edges, layers, settings["dropout"])


class GCN(GraphClassifier):
    """Implement the graph convolutional network of Kipf and Welling (2017)."""

    def build_edges(self, neighbours: np.ndarray) -> Any:
        with_self_loops = neighbours + np.eye(len(neighbours))
        scale = with_self_loops.sum(axis=1) ** -0.5
        return super().build_edges(scale[:, None] * with_self_loops * scale)

    def build_layer(self, input_size: int, output_size: int, heads: int) -> nn.Module:
        return GCNLayer(input_size, output_size)


class GraphSAGE(GraphClassifier):
    """Implement GraphSAGE (Hamilton et al. 2017) with mean aggregation."""

    def build_edges(self, neighbours: np.ndarray) -> Any:
        degrees = neighbours.sum(axis=1, keepdims=True)
        return super().build_edges(neighbours / np.maximum(degrees, 1))

    def build_layer(self, input_size: int, output_size: int, heads: int) -> nn.Module:
        return SAGELayer(input_size, output_size)
