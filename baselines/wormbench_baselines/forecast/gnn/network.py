"""Define the reference GNN in plain PyTorch, which is the oracle for the fast paths."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

STATE_SIZE = 16
EMBEDDING_SIZE = 8
EDGE_TYPE_COUNT = 2  # chemical, gap


class Batch(NamedTuple):
    """Hold windows of recordings. Every field is float32 and (B, T, K)."""

    x: Tensor
    mask: Tensor
    target: Tensor
    valid: Tensor


class Network(nn.Module):
    """Run one GRU per neuron, with gated messages along the edges.

    `weights` is (2, K, K), indexed [type, receiver, sender]. `normalise` averages the messages.
    """

    weights: Tensor

    def __init__(self, weights: np.ndarray, normalise: bool = False) -> None:
        super().__init__()
        neuron_count = weights.shape[-1]
        self.normalise = normalise
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.embedding = nn.Parameter(0.1 * torch.randn(neuron_count, EMBEDDING_SIZE))
        self.gate_bias = nn.Parameter(torch.zeros(EDGE_TYPE_COUNT, 1, 1))
        self.gate_slope = nn.Parameter(torch.zeros(EDGE_TYPE_COUNT, 1, 1))
        self.gate_offset = nn.Parameter(torch.zeros(EDGE_TYPE_COUNT, neuron_count, neuron_count))
        self.messages = nn.ModuleList(
            nn.Linear(STATE_SIZE + 2, STATE_SIZE) for _ in range(EDGE_TYPE_COUNT)
        )
        self.cell = nn.GRUCell(2 + EMBEDDING_SIZE + EDGE_TYPE_COUNT * STATE_SIZE, STATE_SIZE)
        self.readout = nn.Linear(STATE_SIZE + EMBEDDING_SIZE, 1)

    def compute_gates(self) -> Tensor:
        has_edge = self.weights > 0
        logits = self.gate_bias + self.gate_slope * self.weights.log1p() + self.gate_offset
        gates = logits.sigmoid() * has_edge
        return gates / has_edge.sum(-1, keepdim=True).clamp(min=1) if self.normalise else gates

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the forecasts, (B, T, K)."""
        gates = self.compute_gates()
        embedding = self.embedding.expand(len(x), -1, -1)
        state = x.new_zeros(*embedding.shape[:2], STATE_SIZE)
        forecasts = []
        for observation in torch.stack([x * mask, mask], -1).unbind(1):
            message_inputs = torch.cat([state, observation], -1)
            messages = [
                gate @ affine(message_inputs)
                for gate, affine in zip(gates, self.messages, strict=True)
            ]
            inputs = torch.cat([observation, embedding, *messages], -1)
            state = self.cell(inputs.flatten(0, 1), state.flatten(0, 1)).view_as(state)
            forecasts.append(self.readout(torch.cat([state, embedding], -1)).squeeze(-1))
        return torch.stack(forecasts, 1)

    def compute_mse(self, batch: Batch) -> Tensor:
        """Return the mean squared error over valid targets."""
        squared_errors = (self(batch.x, batch.mask) - batch.target) ** 2 * batch.valid
        return squared_errors.sum() / batch.valid.sum().clamp(min=1)

    def compute_penalty(self) -> Tensor:
        return 0.001 * self.gate_offset.abs().mean((1, 2)).sum()
