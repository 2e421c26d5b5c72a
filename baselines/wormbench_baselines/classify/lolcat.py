"""Implement LOLCAT (Schneider et al. 2023): attention pooling over a neuron's activity windows."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from wormbench.classify import TYPES, TrainingSet
from wormbench_baselines.classify.base import SearchRange, Settings
from wormbench_baselines.classify.networks import NetworkClassifier, build_mlp, require_activity

SAMPLED_WINDOW_COUNT = 32  # per neuron and training step; evaluation uses all windows
HEAD_SIZE = 8


class AttentionPoolingNetwork(nn.Module):
    """Classify neurons from `windows`, which concatenates `window_counts[k]` rows per neuron k."""

    def __init__(self, windows: Tensor, window_counts: Tensor, settings: Settings) -> None:
        super().__init__()
        self.windows = windows
        self.window_counts = window_counts
        self.offsets = window_counts.cumsum(0) - window_counts
        width = settings["width"]
        heads = settings["heads"]
        encoder_sizes = [windows.shape[1], *[width] * settings["layers"]]
        self.encoder = nn.Sequential(build_mlp(encoder_sizes, settings["dropout"]), nn.ReLU())
        self.gates = nn.ModuleList(build_mlp([width, HEAD_SIZE, 1]) for _ in range(heads))
        self.values = nn.ModuleList(build_mlp([width, HEAD_SIZE]) for _ in range(heads))
        self.classifier = build_mlp([HEAD_SIZE * heads, width, len(TYPES)], settings["dropout"])

    def forward(self, rows: Tensor) -> Tensor:
        offsets = self.offsets[rows]
        counts = self.window_counts[rows]
        if self.training:
            uniform = torch.rand(len(rows), SAMPLED_WINDOW_COUNT, device=rows.device)
            indices = offsets[:, None] + (uniform * counts[:, None]).long()
            return self._compute_logits(self.windows[indices])
        # Window counts differ, so each neuron is a batch of one.
        logits = [
            self._compute_logits(self.windows[None, offset : offset + count])
            for offset, count in zip(offsets.tolist(), counts.tolist(), strict=True)
        ]
        return torch.cat(logits)

    def _compute_logits(self, windows: Tensor) -> Tensor:
        """Map (neurons, windows, bins) to (neurons, types)."""
        encoded = self.encoder(windows)
        pooled = [
            (gate(encoded).softmax(dim=1) * value(encoded)).sum(dim=1)
            for gate, value in zip(self.gates, self.values, strict=True)
        ]
        return self.classifier(torch.cat(pooled, dim=1))


class LOLCAT(NetworkClassifier):
    defaults: ClassVar[Settings] = {**NetworkClassifier.defaults, "heads": 4, "dropout": 0.1}
    constraints: ClassVar[Settings] = {**NetworkClassifier.constraints, "heads": {"minimum": 1}}
    search_space: ClassVar[dict[str, Any]] = {
        **NetworkClassifier.search_space,
        "layers": SearchRange(1, 3),
        "width": SearchRange(16, 64, log=True),
    }

    def prepare_inputs(self, train: TrainingSet) -> Any:
        histograms = require_activity(train, "LOLCAT").histograms
        windows = np.concatenate([histograms[neuron] for neuron in train.neurons])
        windows = (windows - windows.mean(axis=0)) / windows.std()
        window_counts = [len(histograms[neuron]) for neuron in train.neurons]
        return (
            torch.as_tensor(windows, device=train.device),
            torch.as_tensor(window_counts, device=train.device),
        )

    def build_network(self, inputs: Any, settings: Settings) -> nn.Module:
        windows, window_counts = inputs
        return AttentionPoolingNetwork(windows, window_counts, settings)
