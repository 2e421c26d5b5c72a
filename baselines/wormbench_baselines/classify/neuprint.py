"""Implement NeuPRINT (Mi et al. 2023): classify self-supervised neuron embeddings."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from wormbench.classify import TrainingSet, standardised
from wormbench_baselines.classify.base import Settings
from wormbench_baselines.classify.networks import MLP, build_mlp, require_activity

EMBEDDING_SIZE = 64
WIDTH = 32
HEAD_COUNT = 2
MAX_WINDOW_LENGTH = 200
MASKED_FRACTION = 0.25
BATCH_SIZE = 48
CHANNEL_COUNT = 3  # the neuron's activity, and the other neurons' mean and standard deviation


class ReconstructionNetwork(nn.Module):
    """Reconstruct masked frames with one transformer layer over each frame and its predecessor."""

    def __init__(self, neuron_count: int, window_length: int) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(0.01 * torch.randn(neuron_count, EMBEDDING_SIZE))
        self.input_projection = nn.Linear(CHANNEL_COUNT + 1, WIDTH)
        self.embedding_projection = nn.Linear(EMBEDDING_SIZE, WIDTH)
        angles = torch.arange(window_length)[:, None] / 10_000 ** torch.linspace(0, 1, WIDTH // 2)
        self.positions = nn.Buffer(torch.cat([angles.sin(), angles.cos()], dim=1))
        self.qkv_projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.output_projection = nn.Linear(WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.feed_forward = build_mlp([WIDTH, 2 * WIDTH, WIDTH])
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, neurons: Tensor, windows: Tensor, is_masked: Tensor) -> Tensor:
        """Map (B,) neuron indices and their (B, T, CHANNEL_COUNT) windows to activity, (B, T)."""
        activity = windows[..., :1].masked_fill(is_masked[..., None], 0)
        inputs = torch.cat([activity, windows[..., 1:], is_masked[..., None]], dim=2)
        tokens = self.input_projection(inputs)
        tokens = tokens + self.embedding_projection(self.embeddings[neurons])[:, None]
        tokens = tokens + self.positions
        query, key, value = self.qkv_projection(tokens).unflatten(2, (3, HEAD_COUNT, -1)).unbind(2)
        previous_key = torch.cat([key[:, :1], key[:, :-1]], dim=1)
        previous_value = torch.cat([value[:, :1], value[:, :-1]], dim=1)
        # A softmax over two scores is the sigmoid of their difference.
        logit = (query * (previous_key - key)).sum(dim=3, keepdim=True) / query.shape[3] ** 0.5
        attended = value.lerp(previous_value, logit.sigmoid()).flatten(2)
        tokens = self.norms[0](tokens + self.output_projection(attended))
        return self.readout(self.norms[1](tokens + self.feed_forward(tokens)))[..., 0]


def compute_channels(values: np.ndarray) -> np.ndarray:
    """Map (T, N) activity to (N, T, CHANNEL_COUNT).

    The population statistics exclude the neuron itself, since they would leak its masked values.
    """
    is_finite = np.isfinite(values)
    x = np.nan_to_num(values)
    other_count = np.maximum(is_finite.sum(axis=1, keepdims=True) - is_finite, 1)
    mean = (x.sum(axis=1, keepdims=True) - x) / other_count
    variance = ((x**2).sum(axis=1, keepdims=True) - x**2) / other_count - mean**2
    return np.stack([values.T, mean.T, np.sqrt(variance.clip(0)).T], axis=2, dtype=np.float32)


def sample_batches(
    traces_by_neuron: list[list[np.ndarray]], window_length: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield neuron indices, each with one random window.

    Neurons are sampled uniformly, so that an embedding's norm does not encode its recording count.
    """
    rng = np.random.default_rng(seed)
    while True:
        neurons = rng.permutation(len(traces_by_neuron))[:BATCH_SIZE]
        traces = [traces_by_neuron[k][rng.integers(len(traces_by_neuron[k]))] for k in neurons]
        windows = []
        for trace in traces:
            start = rng.integers(len(trace) - window_length + 1)
            windows.append(trace[start : start + window_length])
        yield neurons, np.stack(windows)


class NeuPRINT(MLP):
    """Learn the embeddings once, in `steps` steps, and tune only the classifier."""

    defaults: ClassVar[Settings] = {**MLP.defaults, "steps": 600}
    constraints: ClassVar[Settings] = {**MLP.constraints, "steps": {"minimum": 1}}

    def prepare_inputs(self, train: TrainingSet) -> Any:
        traces: dict[str, list[np.ndarray]] = {neuron: [] for neuron in train.neurons}
        for recording in require_activity(train, "NeuPRINT").recordings:
            channels = compute_channels(recording.values)
            for neuron, trace in zip(recording.neurons, channels, strict=True):
                if neuron in traces:
                    traces[neuron].append(trace)
        lengths = [len(trace) for neuron_traces in traces.values() for trace in neuron_traces]
        window_length = min(MAX_WINDOW_LENGTH, *lengths)
        step_count = {**self.defaults, **self.given}["steps"]
        torch.manual_seed(train.seed)
        network = ReconstructionNetwork(len(traces), window_length).to(train.device)
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=step_count + 1)
        batches = sample_batches(list(traces.values()), window_length, train.seed)
        for batch in islice(batches, step_count):
            neurons, windows = (torch.as_tensor(array, device=train.device) for array in batch)
            is_missing = windows[..., 0].isnan()
            windows = windows.nan_to_num()
            is_masked = torch.rand(is_missing.shape, device=train.device) < MASKED_FRACTION
            errors = network(neurons, windows, is_masked | is_missing) - windows[..., 0]
            optimiser.zero_grad()
            (errors * (is_masked & ~is_missing)).square().mean().backward()
            optimiser.step()
            scheduler.step()
        embeddings = standardised(network.embeddings.detach().cpu().numpy())
        return torch.as_tensor(embeddings, device=train.device)
