"""Compute the gradients on a GPU, with one Triton program per window.

The plain network launches thousands of tiny kernels per step. Here the recurrence is two launches,
and the weights' gradients are a few large products afterwards. fused.py explains the six blocks.
Products inside the recurrence have 10-bit mantissas. With TRITON_INTERPRET=1, this runs on a CPU.

B, T and K count windows, frames and neurons. A trailing digit is a block's index. `d_x` is the
gradient with respect to `x`, and `x_t` is its transpose.
"""

import torch
import triton
import triton.language as tl

from wormbench_baselines.forecast.gnn.fused import FusedWeights
from wormbench_baselines.forecast.gnn.network import STATE_SIZE, Batch

MAX_NEURONS = tl.constexpr(128)
# More stages are a little faster, but need more shared memory than laptop GPUs have. With 4 warps,
# Triton 3.6 made an illegal memory access on an H100.
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1}


@triton.jit
def _load_block(
    matrix: tl.tensor, row: tl.constexpr, block: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Load the 16 × 16 block of a weight matrix that starts at (row, 16 · block)."""
    lanes = tl.arange(0, 16)
    return tl.load(matrix + (row + lanes[:, None]) * width + 16 * block + lanes[None, :])


@triton.jit
def _load_gates(gates: tl.tensor, edge_type: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, MAX_NEURONS)[:, None]
    j = tl.arange(0, MAX_NEURONS)[None, :]
    return tl.load(gates + (edge_type * K + i) * K + j, (i < K) & (j < K), 0.0).to(tl.float16)


@triton.jit
def _propagate(gates: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Multiply in float16, which is as precise as TF32 and fits a laptop GPU's shared memory."""
    return tl.dot(gates, tl.clamp(values, -6e4, 6e4).to(tl.float16))


@triton.jit
def _project_observation(
    local_weight: tl.tensor, bias: tl.tensor, block: tl.constexpr, x: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    lanes = 16 * block + tl.arange(0, 16)[None, :]
    return (
        bias
        + x * tl.load(local_weight + 16 * 96 + lanes)
        + mask * tl.load(local_weight + 17 * 96 + lanes)
    )


@triton.jit
def forward(
    gates: tl.tensor,
    local_weight: tl.tensor,
    message_weight: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tensor,  # (B, K, T, 32): state before the frame, x, mask, 1; the state is written
    states: tl.tensor,  # (B, K, T, 16): after the frame
    sent_messages: tl.tensor,  # (2, B, K, T, 16)
    messages: tl.tensor,  # (B, K, T, 32)
    activations: tl.tensor,  # (B, K, T, 64): blocks 2 to 5
    B: tl.constexpr,
    T: tl.constexpr,
    K: tl.constexpr,
) -> None:
    neurons = tl.arange(0, MAX_NEURONS)[:, None]
    lanes = tl.arange(0, 16)[None, :]
    in_bounds = neurons < K
    chem = _load_gates(gates, 0, K)
    gap = _load_gates(gates, 1, K)
    local0 = _load_block(local_weight, 0, 0, 96)
    local1 = _load_block(local_weight, 0, 1, 96)
    local2 = _load_block(local_weight, 0, 2, 96)
    local3 = _load_block(local_weight, 0, 3, 96)
    local4 = _load_block(local_weight, 0, 4, 96)
    chem3 = _load_block(message_weight, 0, 0, 48)
    gap3 = _load_block(message_weight, 16, 0, 48)
    chem4 = _load_block(message_weight, 0, 1, 48)
    gap4 = _load_block(message_weight, 16, 1, 48)
    chem5 = _load_block(message_weight, 0, 2, 48)
    gap5 = _load_block(message_weight, 16, 2, 48)
    bias += neurons * 96 + lanes
    bias0 = tl.load(bias, in_bounds, 0.0)
    bias1 = tl.load(bias + 16, in_bounds, 0.0)
    bias2 = tl.load(bias + 32, in_bounds, 0.0)
    bias3 = tl.load(bias + 48, in_bounds, 0.0)
    bias4 = tl.load(bias + 64, in_bounds, 0.0)
    bias5 = tl.load(bias + 80, in_bounds, 0.0)
    state = tl.zeros((MAX_NEURONS, 16), tl.float32)
    for t in range(T):
        row = (tl.program_id(0) * K + neurons) * T + t
        x = tl.load(inputs + row * 32 + 16, in_bounds, 0.0)
        mask = tl.load(inputs + row * 32 + 17, in_bounds, 0.0)
        chem_sent = tl.dot(state, local0, _project_observation(local_weight, bias0, 0, x, mask))
        gap_sent = tl.dot(state, local1, _project_observation(local_weight, bias1, 1, x, mask))
        state_term = tl.dot(state, local2, bias2)
        reset = tl.dot(state, local3, _project_observation(local_weight, bias3, 3, x, mask))
        update = tl.dot(state, local4, _project_observation(local_weight, bias4, 4, x, mask))
        chem_message = _propagate(chem, chem_sent)
        gap_message = _propagate(gap, gap_sent)
        reset = tl.sigmoid(tl.dot(chem_message, chem3, tl.dot(gap_message, gap3, reset)))
        update = tl.sigmoid(tl.dot(chem_message, chem4, tl.dot(gap_message, gap4, update)))
        candidate = tl.dot(
            chem_message,
            chem5,
            tl.dot(gap_message, gap5, _project_observation(local_weight, bias5, 5, x, mask)),
        )
        candidate = 2 * tl.sigmoid(2 * (candidate + reset * state_term)) - 1  # tanh
        tl.store(inputs + row * 32 + lanes, state, in_bounds)
        state = candidate + update * (state - candidate)
        tl.store(states + row * 16 + lanes, state, in_bounds)
        tl.store(sent_messages + row * 16 + lanes, chem_sent, in_bounds)
        tl.store(sent_messages + (B * K * T + row) * 16 + lanes, gap_sent, in_bounds)
        tl.store(messages + row * 32 + lanes, chem_message, in_bounds)
        tl.store(messages + row * 32 + 16 + lanes, gap_message, in_bounds)
        tl.store(activations + row * 64 + lanes, state_term, in_bounds)
        tl.store(activations + row * 64 + 16 + lanes, reset, in_bounds)
        tl.store(activations + row * 64 + 32 + lanes, update, in_bounds)
        tl.store(activations + row * 64 + 48 + lanes, candidate, in_bounds)


@triton.jit
def backward(
    gates_t: tl.tensor,
    state_weight_t: tl.tensor,  # (96, 16)
    message_weight_t: tl.tensor,  # (48, 32)
    readout: tl.tensor,
    inputs: tl.tensor,
    activations: tl.tensor,
    d_forecasts: tl.tensor,  # (B, K, T)
    d_blocks: tl.tensor,  # (B, K, T, 96)
    d_messages: tl.tensor,  # (2, B, K, T, 16)
    B: tl.constexpr,
    T: tl.constexpr,
    K: tl.constexpr,
) -> None:
    neurons = tl.arange(0, MAX_NEURONS)[:, None]
    lanes = tl.arange(0, 16)[None, :]
    in_bounds = neurons < K
    chem = _load_gates(gates_t, 0, K)
    gap = _load_gates(gates_t, 1, K)
    local0 = _load_block(state_weight_t, 0, 0, 16)
    local1 = _load_block(state_weight_t, 16, 0, 16)
    local2 = _load_block(state_weight_t, 32, 0, 16)
    local3 = _load_block(state_weight_t, 48, 0, 16)
    local4 = _load_block(state_weight_t, 64, 0, 16)
    chem3 = _load_block(message_weight_t, 0, 0, 32)
    gap3 = _load_block(message_weight_t, 0, 1, 32)
    chem4 = _load_block(message_weight_t, 16, 0, 32)
    gap4 = _load_block(message_weight_t, 16, 1, 32)
    chem5 = _load_block(message_weight_t, 32, 0, 32)
    gap5 = _load_block(message_weight_t, 32, 1, 32)
    readout = tl.load(readout + lanes)
    d_state = tl.zeros((MAX_NEURONS, 16), tl.float32)
    for step in range(T):
        row = (tl.program_id(0) * K + neurons) * T + T - 1 - step
        state = tl.load(inputs + row * 32 + lanes, in_bounds, 0.0)
        state_term = tl.load(activations + row * 64 + lanes, in_bounds, 0.0)
        reset = tl.load(activations + row * 64 + 16 + lanes, in_bounds, 0.0)
        update = tl.load(activations + row * 64 + 32 + lanes, in_bounds, 0.0)
        candidate = tl.load(activations + row * 64 + 48 + lanes, in_bounds, 0.0)
        d_state += tl.load(d_forecasts + row, in_bounds, 0.0) * readout
        d_mixed = d_state * (1 - update)
        d5 = d_mixed * (1 - candidate * candidate)
        d4 = d_mixed * (state - candidate) * update
        d2 = d5 * reset
        d3 = d2 * state_term * (1 - reset)
        d_chem = tl.dot(d3, chem3, tl.dot(d4, chem4, tl.dot(d5, chem5)))
        d_gap = tl.dot(d3, gap3, tl.dot(d4, gap4, tl.dot(d5, gap5)))
        d_state = tl.dot(d2, local2, tl.dot(d3, local3, tl.dot(d4, local4))) + d_state * update
        d0 = _propagate(chem, d_chem)
        d1 = _propagate(gap, d_gap)
        d_state = tl.dot(d0, local0, tl.dot(d1, local1, d_state))
        tl.store(d_messages + row * 16 + lanes, d_chem, in_bounds)
        tl.store(d_messages + (B * K * T + row) * 16 + lanes, d_gap, in_bounds)
        tl.store(d_blocks + row * 96 + lanes, d0, in_bounds)
        tl.store(d_blocks + row * 96 + 16 + lanes, d1, in_bounds)
        tl.store(d_blocks + row * 96 + 32 + lanes, d2, in_bounds)
        tl.store(d_blocks + row * 96 + 48 + lanes, d3, in_bounds)
        tl.store(d_blocks + row * 96 + 64 + lanes, d4, in_bounds)
        tl.store(d_blocks + row * 96 + 80 + lanes, d5, in_bounds)


def compute_gradients(fused: FusedWeights, batch: Batch) -> FusedWeights:
    x, mask, target, valid = (field.transpose(1, 2) for field in batch)
    window_count, neuron_count, frame_count = shape = x.shape
    sizes = (window_count, frame_count, neuron_count)
    inputs = x.new_empty(*shape, 2 * STATE_SIZE)
    messages = x.new_empty(*shape, 2 * STATE_SIZE)
    states = x.new_empty(*shape, STATE_SIZE)
    activations = x.new_empty(*shape, 4 * STATE_SIZE)
    sent_messages, d_messages = x.new_empty(2, 2, *shape, STATE_SIZE)
    d_blocks = x.new_empty(*shape, 6 * STATE_SIZE)
    inputs[..., STATE_SIZE : STATE_SIZE + 4] = torch.stack(
        [x * mask, mask, *[torch.ones_like(x)] * 2], -1
    )

    weights = (
        tensor.contiguous()
        for tensor in (fused.gates, fused.local_weight, fused.message_weight, fused.bias)
    )
    forward[(window_count,)](
        *weights, inputs, states, sent_messages, messages, activations, *sizes, **LAUNCH_OPTIONS
    )
    forecasts = states @ fused.readout + fused.offset[:, None]
    d_forecasts = (2 * (forecasts - target) * valid).contiguous()
    transposed = (
        tensor.mT.contiguous()
        for tensor in (fused.gates, fused.local_weight[:STATE_SIZE], fused.message_weight)
    )
    backward[(window_count,)](
        *transposed,
        fused.readout,
        inputs,
        activations,
        d_forecasts,
        d_blocks,
        d_messages,
        *sizes,
        **LAUNCH_OPTIONS,
    )

    # The column of ones in `inputs` makes one row of this product the gradient of the bias.
    by_neuron = (inputs[..., : STATE_SIZE + 4].mT @ d_blocks).sum(0)
    return FusedWeights(
        gates=(d_messages.flatten(3) @ sent_messages.flatten(3).mT).sum(1),
        local_weight=by_neuron[:, : STATE_SIZE + 2].sum(0),
        message_weight=(messages.mT @ d_blocks[..., 3 * STATE_SIZE :]).sum((0, 1)),
        bias=by_neuron[:, STATE_SIZE + 2],
        readout=(d_forecasts[..., None] * states).sum((0, 1, 2)),
        offset=d_forecasts.sum((0, 2)),
    )
