"""Implement the graph attention classifiers with torch-geometric."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv, TransformerConv

from wormbench_baselines.classify.base import Settings
from wormbench_baselines.classify.convolutions import GCN, GraphClassifier, GraphSAGE

# Stored fits may refer to GCN and GraphSAGE through this module.
__all__ = ["GAT", "GCN", "GraphSAGE", "GraphTransformer"]


class AttentionClassifier(GraphClassifier):
    """Concatenate `heads` attention heads in each hidden layer."""

    defaults: ClassVar[Settings] = {**GraphClassifier.defaults, "heads": 4}
    constraints: ClassVar[Settings] = {**GraphClassifier.constraints, "heads": {"minimum": 1}}
    search_space: ClassVar[dict[str, Any]] = {**GraphClassifier.search_space, "heads": (1, 2, 4, 8)}

    def build_edges(self, neighbours: np.ndarray) -> Tensor:
        receivers, senders = np.nonzero(neighbours)
        return torch.as_tensor(np.array([senders, receivers]))


class GAT(AttentionClassifier):
    """Implement the graph attention network of Veličković et al. (2018)."""

    def build_layer(self, input_size: int, output_size: int, heads: int) -> nn.Module:
        return GATConv(input_size, output_size // heads, heads)


class GraphTransformer(AttentionClassifier):
    """Implement the graph transformer of Shi et al. (2021)."""

    def build_layer(self, input_size: int, output_size: int, heads: int) -> nn.Module:
        return TransformerConv(input_size, output_size // heads, heads)
