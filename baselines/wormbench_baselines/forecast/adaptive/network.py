"""Correct a frame's base forecast with one small network that all neurons share.

With about 30 animals, a network that can identify the animal and the frame memorises them. Training
therefore samples subsets of neurons, drops their identity embeddings at random, and adds noise to
the slow features.

The names of submodules, parameters and buffers are the keys of stored fits.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, silu

from wormbench_baselines.forecast.adaptive import extended_features
from wormbench_baselines.forecast.adaptive.features import FEATURE_GROUPS
from wormbench_baselines.forecast.adaptive.presets import Preset

MESSAGE_SIZE = 16
CHANNEL_COUNT = 4  # graph neighbours, learned affinity, fast partners, slow partners
LEARNED_CHANNEL_COUNT = 4  # added in an extended network, from the pair features
HORIZON_COUNT = 4  # the benchmark's horizon, then three others that only regularise
IDENTITY_DROPOUT = 0.5
SLOW_FEATURE_NOISE = 0.3


class FrameBatch(NamedTuple):
    """Hold B frames of S neurons each. They form G groups, each within one block."""

    group: Tensor  # (B,)
    mask: Tensor  # (B, S)
    neuron_features: Tensor  # (B, S, features)
    neurons: Tensor  # (G, S)
    pair_features: Tensor  # (G, S, S, features)
    scale: Tensor | float = 1  # (G, 1, 1): recorded neurons per sampled neuron
    is_reversed: Tensor | float = 0  # (G, 1, 1): 1 where the recording is reversed


class MessageBlock(nn.Module):
    def __init__(self, width: int, extended: bool) -> None:
        super().__init__()
        channel_count = CHANNEL_COUNT + LEARNED_CHANNEL_COUNT if extended else CHANNEL_COUNT
        message_width = channel_count * MESSAGE_SIZE
        self.send = nn.Linear(width, message_width)
        self.update = nn.Sequential(
            nn.Linear(width + message_width, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.heed = nn.Linear(width, message_width) if extended else None  # the message gate

    def forward(self, state: Tensor, adjacencies: list[Tensor]) -> Tensor:
        messages = self.send(state).chunk(len(adjacencies), -1)
        received = torch.cat(
            [adjacency @ chunk for adjacency, chunk in zip(adjacencies, messages, strict=True)], -1
        )
        if self.heed:
            received = received * (1 + self.heed(state).tanh())
        return state + self.update(torch.cat([state, received], -1))


class Network(nn.Module):
    """Predict corrections. `classes`, (K,), indexes the embeddings. `neighbours` is (K, K)."""

    classes: Tensor
    neighbours: Tensor

    def __init__(
        self, classes: Tensor, neighbours: Tensor, preset: Preset, uses_messages: bool
    ) -> None:
        super().__init__()
        self.uses_messages = uses_messages
        self.extended = preset.extended
        self.register_buffer("classes", classes)
        self.register_buffer("neighbours", neighbours)
        class_count = int(classes.max()) + 1
        width = preset.width
        input_size = preset.feature_count
        output_size = HORIZON_COUNT + 1 if self.extended else HORIZON_COUNT
        self.identity = nn.Parameter(0.1 * torch.randn(class_count, width))
        self.affinity = nn.Parameter(torch.zeros(class_count, class_count))
        self.read = nn.Linear(input_size, width)
        self.blocks = nn.ModuleList(MessageBlock(width, self.extended) for _ in range(preset.depth))
        self.write = nn.Linear(width, output_size)
        self.skip = nn.Linear(input_size, output_size)
        for parameter in (*self.write.parameters(), *self.skip.parameters()):
            nn.init.zeros_(parameter)
        if self.extended:
            self.reversal = nn.Parameter(torch.zeros(width))
            self.relate = nn.Sequential(
                nn.Linear(CHANNEL_COUNT + extended_features.EXTRA_PAIR_FEATURE_COUNT, 16),
                nn.SiLU(),
                nn.Linear(16, LEARNED_CHANNEL_COUNT),
            )

    def forward(self, batch: FrameBatch) -> Tensor:
        """Return (B, S, HORIZON_COUNT) corrections, then the log variance if extended."""
        classes = self.classes[batch.neurons]
        features = batch.neuron_features
        identity = embedding(classes[batch.group], self.identity)
        if self.training:
            identity = identity * (torch.rand_like(batch.mask) > IDENTITY_DROPOUT)[..., None]
            features = features.clone()
            for columns in (FEATURE_GROUPS["slow"], extended_features.EXTRA_SLOW_COLUMNS):
                noise = torch.randn_like(features[..., columns])
                features[..., columns] += SLOW_FEATURE_NOISE * noise
            if self.extended:
                identity = identity + (batch.is_reversed * self.reversal)[batch.group]
        encoded = self.read(features)
        state = silu(encoded + identity.to(encoded.dtype))
        adjacencies = self._build_adjacencies(batch, classes, state.dtype)
        for block in self.blocks:
            state = block(state, adjacencies)
        with torch.autocast(state.device.type, enabled=False):
            return 0.5 * self.write(state.float()) + 0.2 * self.skip(batch.neuron_features)

    def _build_adjacencies(
        self, batch: FrameBatch, classes: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        """Return each channel's (B, S, S) message weights, indexed [frame, receiver, sender]."""
        senders = batch.mask[:, None].to(dtype)
        if not self.uses_messages:
            senders = torch.zeros_like(senders)
        is_neighbour = gather_submatrices(self.neighbours, batch.neurons)
        affinities = gather_submatrices((8 * self.affinity).exp(), classes)
        regression_weights = batch.pair_features[..., :2]
        correlations = batch.pair_features[..., 2:]
        weights = [
            is_neighbour,
            affinities,
            *(weight * batch.scale for weight in regression_weights.unbind(-1)),
        ]
        if self.extended:
            pair_inputs = [
                10 * regression_weights,
                3 * correlations,
                affinities[..., None].log(),
                is_neighbour[..., None],
            ]
            weights += self.relate(torch.cat(pair_inputs, -1)).unbind(-1)
        adjacencies = [
            weight.to(dtype).index_select(0, batch.group) * senders for weight in weights
        ]
        normaliser = 4 / senders.sum(-1, keepdim=True).clamp(min=1)
        return [
            adjacencies[0] / (adjacencies[0].sum(-1, keepdim=True) + 0.5),
            adjacencies[1] / (adjacencies[1].sum(-1, keepdim=True) + 1e-3),
            *adjacencies[2:CHANNEL_COUNT],
            *(adjacency * normaliser for adjacency in adjacencies[CHANNEL_COUNT:]),
        ]


def gather_submatrices(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, S, S) submatrices for (B, S) indices."""
    return embedding(indices, matrix).gather(-1, indices[:, None].expand(-1, indices.shape[1], -1))
