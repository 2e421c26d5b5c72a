"""Regroup the network's parameters for the fast paths, which compute gradients analytically.

Each frame, a neuron has six blocks of 16 pre-activations:

    0 chemical message   1 gap message   2 candidate (from state)
    3 reset gate         4 update gate   5 candidate (from inputs)

All six get `bias + [state, x, mask] @ local_weight`, and blocks 3 to 5 also get
`messages @ message_weight`. The regrouping is ordinary PyTorch, so autograd propagates a kernel's
gradients to the parameters.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wormbench_baselines.forecast.gnn.network import EMBEDDING_SIZE, STATE_SIZE, Batch, Network


class FusedWeights(NamedTuple):
    gates: Tensor  # (2, K, K)
    local_weight: Tensor  # (18, 96)
    message_weight: Tensor  # (32, 48)
    bias: Tensor  # (K, 96)
    readout: Tensor  # (16,)
    offset: Tensor  # (K,)


# Returns the gradients of a batch's summed squared error.
GradientKernel = Callable[[FusedWeights, Batch], FusedWeights]


def fuse_weights(network: Network) -> FusedWeights:
    cell = network.cell
    observation_weight, embedding_weight, message_weight = cell.weight_ih.T.split(
        [2, EMBEDDING_SIZE, 2 * STATE_SIZE]
    )
    readout, embedding_readout = network.readout.weight[0].split([STATE_SIZE, EMBEDDING_SIZE])
    send_weight = torch.cat([affine.weight for affine in network.messages]).T  # type: ignore[misc]
    send_bias = torch.cat([affine.bias for affine in network.messages])  # type: ignore[misc]

    def pad_state_blocks(gru_values: Tensor) -> Tensor:
        """Map PyTorch's order (reset, update, candidate) to blocks 2, 3 and 4 of six."""
        return pad(gru_values.roll(STATE_SIZE, -1), (2 * STATE_SIZE, STATE_SIZE))

    def pad_input_blocks(gru_values: Tensor) -> Tensor:
        return pad(gru_values, (3 * STATE_SIZE, 0))

    local_weight = torch.cat(
        [pad_state_blocks(cell.weight_hh.T), pad_input_blocks(observation_weight)]
    )
    bias = pad_input_blocks(network.embedding @ embedding_weight + cell.bias_ih)
    return FusedWeights(
        gates=network.compute_gates(),
        local_weight=local_weight + pad(send_weight, (0, 4 * STATE_SIZE)),
        message_weight=message_weight.contiguous(),
        bias=bias + pad_state_blocks(cell.bias_hh) + pad(send_bias, (0, 4 * STATE_SIZE)),
        readout=readout,
        offset=network.embedding @ embedding_readout + network.readout.bias,
    )


def backward(network: Network, batch: Batch, kernel: GradientKernel | None) -> None:
    """Set each parameter's gradient of the training loss. If `kernel` is None, use autograd."""
    network.zero_grad()
    if kernel is None:
        (network.compute_mse(batch) + network.compute_penalty()).backward()
        return
    fused = fuse_weights(network)
    with torch.no_grad():
        target_count = batch.valid.sum().clamp(min=1)
        gradients = [gradient / target_count for gradient in kernel(fused, batch)]
    torch.autograd.backward([*fused, network.compute_penalty()], [*gradients, None])
