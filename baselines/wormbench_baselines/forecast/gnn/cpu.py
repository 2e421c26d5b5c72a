"""Compute the forward and backward passes on one CPU core. fused.py explains the six blocks.

A neuron's 16 state values are one SIMD vector, and a window's activations fit in the cache.
`d_x` is the gradient with respect to `x`, and `x_t` is its transpose. t indexes frames, i receivers
and j senders or columns.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from wormbench import compile_cached
from wormbench_baselines.forecast.gnn.fused import FusedWeights
from wormbench_baselines.forecast.gnn.network import STATE_SIZE, Batch
from wormbench_baselines.forecast.simd import (
    LANES,
    MAX_LANES,
    load,
    load_scalar,
    make_load,
    split_exponent,
    store,
    sum_lanes,
)

DENSE_THRESHOLD = 0.3  # above this edge density, matrix products are faster than edge lists
FRAMES_PER_PREDICTION = 64
TILE_ROWS = 6  # rows of a matrix product that are computed together

# The first columns of blocks 2 to 5.
CANDIDATE_STATE = 32
RESET = 48
UPDATE = 64
CANDIDATE = 80
LOG2 = math.log(2)


class PaddedWeights(NamedTuple):
    """Hold `FusedWeights`, or their gradients, padded to whole tiles."""

    gates: np.ndarray  # (2, rows, columns)
    local_weight: np.ndarray
    message_weight: np.ndarray
    message_weight_t: np.ndarray
    state_weight_t: np.ndarray  # the rows that read the state, transposed
    bias: np.ndarray
    readout: np.ndarray  # (1, 16)
    offset: np.ndarray


class EdgeList(NamedTuple):
    """Hold the edges in CSR order, by type and receiver. The list is empty if `is_dense`."""

    is_dense: bool
    row_offsets: np.ndarray  # (2·K + 1,)
    senders: np.ndarray
    gates: np.ndarray
    gradients: np.ndarray  # (edges, 16), to be summed over lanes


class Tape(NamedTuple):
    """Hold a window's activations, and the buffers of its backward pass."""

    state: np.ndarray  # (T + 1, rows, 32): state, x, mask
    blocks: np.ndarray  # (T, rows, 96)
    messages: np.ndarray  # (T, rows, 32)
    forecast: np.ndarray  # (T, K)
    d_blocks: np.ndarray  # (rows, 96)
    d_messages: np.ndarray  # (rows, 32)
    d_state: np.ndarray  # (rows, 16)
    sent_messages_t: np.ndarray  # (16, columns)
    zeros: np.ndarray  # (rows, 32)


def _make_tiled_product(lanes: int) -> Any:
    load = make_load(lanes)

    @njit
    def add_tiles(
        out: Any, initial: Any, left: Any, right: Any, first_column: int, end_column: int
    ) -> None:
        for i in range(0, out.shape[0], TILE_ROWS):
            for j in range(first_column, end_column, lanes):
                # a to f accumulate rows i to i + 5.
                a = load(initial, i, j)
                b = load(initial, i + 1, j)
                c = load(initial, i + 2, j)
                d = load(initial, i + 3, j)
                e = load(initial, i + 4, j)
                f = load(initial, i + 5, j)
                for k in range(right.shape[0]):
                    row = load(right, k, j)
                    a += load_scalar(left, i, k) * row
                    b += load_scalar(left, i + 1, k) * row
                    c += load_scalar(left, i + 2, k) * row
                    d += load_scalar(left, i + 3, k) * row
                    e += load_scalar(left, i + 4, k) * row
                    f += load_scalar(left, i + 5, k) * row
                store(out, i, j, a)
                store(out, i + 1, j, b)
                store(out, i + 2, j, c)
                store(out, i + 3, j, d)
                store(out, i + 4, j, e)
                store(out, i + 5, j, f)

    return add_tiles


_add_wide_tiles = _make_tiled_product(MAX_LANES)
_add_narrow_tiles = _make_tiled_product(LANES)


@compile_cached("void(f4[:, :], f4[:, :], f4[:, :], f4[:, :])")
def add_product(out: np.ndarray, initial: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Set `out = initial + left @ right`. `out` must consist of whole 6 × 16 tiles."""
    wide_columns = out.shape[1] // MAX_LANES * MAX_LANES
    _add_wide_tiles(out, initial, left, right, 0, wide_columns)
    _add_narrow_tiles(out, initial, left, right, wide_columns, out.shape[1])


@njit
def sigmoid(value: Any) -> Any:
    """Compute the sigmoid to float32 precision, with exp as a power of two times a series."""
    power, remainder = split_exponent(value * (-1 / LOG2))
    x = remainder * LOG2
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return 1 / (1 + power * series)


@compile_cached()
def forward(
    weights: PaddedWeights, edges: EdgeList, tape: Tape, x: np.ndarray, mask: np.ndarray
) -> None:
    """Run from tape.state[0], and fill the tape."""
    frame_count, neuron_count = x.shape
    readout = load(weights.readout, 0, 0)
    for t in range(frame_count):
        state = tape.state[t]
        next_state = tape.state[t + 1]
        blocks = tape.blocks[t]
        messages = tape.messages[t]
        for i in range(neuron_count):
            state[i, LANES] = x[t, i] * mask[t, i]
            state[i, LANES + 1] = mask[t, i]
        add_product(blocks, weights.bias, state, weights.local_weight)
        for edge_type in range(2):
            column = edge_type * LANES
            if edges.is_dense:
                block = slice(column, column + LANES)
                add_product(
                    messages[:, block], tape.zeros, weights.gates[edge_type], blocks[:, block]
                )
                continue
            for i in range(neuron_count):
                message = load(tape.zeros, 0, 0)
                for edge in range(
                    edges.row_offsets[edge_type * neuron_count + i],
                    edges.row_offsets[edge_type * neuron_count + i + 1],
                ):
                    message += edges.gates[edge] * load(blocks, edges.senders[edge], column)
                store(messages, i, column, message)
        add_product(blocks[:, RESET:], blocks[:, RESET:], messages, weights.message_weight)
        # Two short loops overlap their iterations better than one long one.
        for i in range(neuron_count):
            store(blocks, i, RESET, sigmoid(load(blocks, i, RESET)))
            store(blocks, i, UPDATE, sigmoid(load(blocks, i, UPDATE)))
        for i in range(neuron_count):
            state_term = load(blocks, i, RESET) * load(blocks, i, CANDIDATE_STATE)
            candidate = 2 * sigmoid(2 * (load(blocks, i, CANDIDATE) + state_term)) - 1  # tanh
            new_state = candidate + load(blocks, i, UPDATE) * (load(state, i, 0) - candidate)
            store(blocks, i, CANDIDATE, candidate)
            store(next_state, i, 0, new_state)
            tape.forecast[t, i] = sum_lanes(new_state * readout) + weights.offset[i]


@compile_cached()
def backward(
    weights: PaddedWeights,
    edges: EdgeList,
    tape: Tape,
    target: np.ndarray,
    valid: np.ndarray,
    d_weights: PaddedWeights,
) -> None:
    """Add the gradients of the summed squared error to `d_weights` and `edges.gradients`."""
    frame_count, neuron_count = target.shape
    d_blocks = tape.d_blocks
    d_messages = tape.d_messages
    d_state = tape.d_state
    readout = load(weights.readout, 0, 0)
    zero = load(tape.zeros, 0, 0)
    d_state[:] = 0
    for t in range(frame_count - 1, -1, -1):
        state = tape.state[t]
        next_state = tape.state[t + 1]
        blocks = tape.blocks[t]
        d_readout = load(d_weights.readout, 0, 0)
        for i in range(neuron_count):
            d_forecast = 2 * (tape.forecast[t, i] - target[t, i]) * valid[t, i]
            d_weights.offset[i] += d_forecast
            d_readout += d_forecast * load(next_state, i, 0)
            d_new_state = load(d_state, i, 0) + d_forecast * readout
            reset = load(blocks, i, RESET)
            update = load(blocks, i, UPDATE)
            candidate = load(blocks, i, CANDIDATE)
            d_mixed = d_new_state * (1 - update)
            d_candidate = d_mixed * (1 - candidate * candidate)
            d_state_term = d_candidate * reset
            store(d_blocks, i, 0, zero)
            store(d_blocks, i, LANES, zero)
            store(d_blocks, i, CANDIDATE_STATE, d_state_term)
            store(d_blocks, i, RESET, d_state_term * load(blocks, i, CANDIDATE_STATE) * (1 - reset))
            store(d_blocks, i, UPDATE, d_mixed * (load(state, i, 0) - candidate) * update)
            store(d_blocks, i, CANDIDATE, d_candidate)
            store(d_state, i, 0, d_new_state * update)
        store(d_weights.readout, 0, 0, d_readout)
        add_product(d_messages, tape.zeros, d_blocks[:, RESET:], weights.message_weight_t)
        add_product(
            d_weights.message_weight_t,
            d_weights.message_weight_t,
            d_blocks[:, RESET:].T,
            tape.messages[t],
        )
        for edge_type in range(2):
            _backward_messages(weights, edges, tape, blocks, edge_type, neuron_count, d_weights)
        add_product(d_state, d_state, d_blocks, weights.state_weight_t)
        add_product(d_weights.local_weight, d_weights.local_weight, state.T, d_blocks)
        for i in range(neuron_count):
            for j in range(0, d_blocks.shape[1], LANES):
                store(d_weights.bias, i, j, load(d_weights.bias, i, j) + load(d_blocks, i, j))


@njit
def _backward_messages(
    weights: PaddedWeights,
    edges: EdgeList,
    tape: Tape,
    blocks: np.ndarray,
    edge_type: int,
    neuron_count: int,
    d_weights: PaddedWeights,
) -> None:
    column = edge_type * LANES
    d_blocks = tape.d_blocks
    if edges.is_dense:
        block = slice(column, column + LANES)
        add_product(
            d_blocks[:, block], tape.zeros, weights.gates[edge_type].T, tape.d_messages[:, block]
        )
        sent_messages_t = tape.sent_messages_t
        for j in range(np.uintp(neuron_count)):
            for lane in range(LANES):
                sent_messages_t[lane, j] = load_scalar(blocks, j, column + lane)
        add_product(
            d_weights.gates[edge_type],
            d_weights.gates[edge_type],
            tape.d_messages[:, block],
            sent_messages_t,
        )
        return
    for i in range(neuron_count):
        d_message = load(tape.d_messages, i, column)
        for edge in range(
            edges.row_offsets[edge_type * neuron_count + i],
            edges.row_offsets[edge_type * neuron_count + i + 1],
        ):
            j = edges.senders[edge]
            store(d_blocks, j, column, load(d_blocks, j, column) + edges.gates[edge] * d_message)
            d_gate = d_message * load(blocks, j, column)
            store(edges.gradients, edge, 0, load(edges.gradients, edge, 0) + d_gate)


def compute_gradients(fused: FusedWeights, batch: Batch) -> FusedWeights:
    _, frame_count, neuron_count = batch.x.shape
    weights = _pad_weights(fused)
    edges, gate_indices = _build_edge_list(fused)
    tape = _allocate_tape(frame_count, neuron_count)
    d_weights = PaddedWeights(*(_allocate_aligned(*array.shape) for array in weights))
    torch.set_flush_denormal(True)  # saturated gates produce denormals, which are slow
    for x, mask, target, valid in zip(*(field.numpy() for field in batch), strict=True):
        forward(weights, edges, tape, x, mask)
        backward(weights, edges, tape, target, valid, d_weights)
    torch.set_flush_denormal(False)
    d_weights.gates[gate_indices] += edges.gradients.sum(axis=1)
    parts = (
        d_weights.gates[:, :neuron_count, :neuron_count],
        d_weights.local_weight,
        d_weights.message_weight_t.T,
        d_weights.bias[:neuron_count],
        d_weights.readout[0],
        d_weights.offset,
    )
    return FusedWeights(*map(torch.from_numpy, parts))


def predict(fused: FusedWeights, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Run the network over a (T, K) recording."""
    weights = _pad_weights(fused)
    edges, _ = _build_edge_list(fused)
    tape = _allocate_tape(FRAMES_PER_PREDICTION, x.shape[1])
    x, mask = (np.array(array, dtype=np.float32, order="C") for array in (x, mask))
    forecast = np.empty_like(x)
    for start in range(0, len(x), FRAMES_PER_PREDICTION):
        frames = slice(start, start + FRAMES_PER_PREDICTION)
        forward(weights, edges, tape, x[frames], mask[frames])
        forecast[frames] = tape.forecast[: len(x) - start]
        tape.state[0] = tape.state[-1]
    return forecast


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate zeros with torch, which aligns them to cache lines for fast vector loads."""
    return torch.zeros(shape).numpy()


def _pad_to_shape(tensor: Tensor, *shape: int) -> np.ndarray:
    array = _allocate_aligned(*(shape or tensor.shape))
    array[tuple(map(slice, tensor.shape))] = tensor.detach().numpy()
    return array


def _round_up_to_tiles(neuron_count: int) -> tuple[int, int]:
    """Return the row and column counts of the smallest whole tiles that hold the neurons."""
    rows = neuron_count + -neuron_count % TILE_ROWS
    return rows, rows + -rows % STATE_SIZE


def _pad_weights(fused: FusedWeights) -> PaddedWeights:
    rows, columns = _round_up_to_tiles(len(fused.offset))
    return PaddedWeights(
        gates=_pad_to_shape(fused.gates, 2, rows, columns),
        local_weight=_pad_to_shape(fused.local_weight),
        message_weight=_pad_to_shape(fused.message_weight),
        message_weight_t=_pad_to_shape(fused.message_weight.T),
        state_weight_t=_pad_to_shape(fused.local_weight[:STATE_SIZE, :CANDIDATE].T),
        bias=_pad_to_shape(fused.bias, rows, 6 * STATE_SIZE),
        readout=_pad_to_shape(fused.readout[None]),
        offset=_pad_to_shape(fused.offset),
    )


def _build_edge_list(fused: FusedWeights) -> tuple[EdgeList, tuple[np.ndarray, ...]]:
    """Return the edge list, and its edges' indices in `fused.gates`."""
    gates = fused.gates.detach().numpy()
    is_dense = bool(np.count_nonzero(gates) > DENSE_THRESHOLD * gates.size)
    is_listed = np.zeros(gates.shape, bool) if is_dense else gates != 0
    gate_indices = np.nonzero(is_listed)
    row_offsets = np.append(0, is_listed.sum(axis=-1).cumsum()).astype(np.uint32)
    senders = gate_indices[2].astype(np.uint32)
    return EdgeList(
        is_dense,
        row_offsets,
        senders,
        gates[gate_indices],
        _allocate_aligned(len(senders), STATE_SIZE),
    ), gate_indices


def _allocate_tape(frame_count: int, neuron_count: int) -> Tape:
    rows, columns = _round_up_to_tiles(neuron_count)
    return Tape(
        state=_allocate_aligned(frame_count + 1, rows, 2 * STATE_SIZE),
        blocks=_allocate_aligned(frame_count, rows, 6 * STATE_SIZE),
        messages=_allocate_aligned(frame_count, rows, 2 * STATE_SIZE),
        forecast=_allocate_aligned(frame_count, neuron_count),
        d_blocks=_allocate_aligned(rows, 6 * STATE_SIZE),
        d_messages=_allocate_aligned(rows, 2 * STATE_SIZE),
        d_state=_allocate_aligned(rows, STATE_SIZE),
        sent_messages_t=_allocate_aligned(STATE_SIZE, columns),
        zeros=_allocate_aligned(rows, 2 * STATE_SIZE),
    )
