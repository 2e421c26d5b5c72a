"""Expose the adaptive forecaster as a wormbench model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from wormbench import TrainingSet, atomic_writer, validate_setting
from wormbench_baselines.forecast.adaptive.extended_features import extend_features
from wormbench_baselines.forecast.adaptive.features import (
    BLOCK_LENGTH,
    FEATURE_GROUPS,
    Features,
    extract_features,
)
from wormbench_baselines.forecast.adaptive.network import FrameBatch, Network
from wormbench_baselines.forecast.adaptive.presets import PRESETS
from wormbench_baselines.forecast.adaptive.trainer import FrameSampler, train_network

NETWORK_ABLATIONS = ("identity", "messages")
ABLATIONS = ("slow", "partners", "ridges", *NETWORK_ABLATIONS)
BLOCKS_PER_PREDICTION = 2


class Adaptive:
    """Train an ensemble of `members` networks on features that are refitted within each animal.

    `preset` supplies the defaults of `members` and `steps`. `without` lists the components to
    ablate, such as "partners,ridges".
    """

    uses_graph = True

    def __init__(
        self,
        preset: str = "default",
        members: int | None = None,
        steps: int | None = None,
        without: str = "",
    ) -> None:
        self.without = set(re.findall(r"\w+", str(without)))
        validate_setting("preset", preset, choices=PRESETS)
        valid_ablations = NETWORK_ABLATIONS if PRESETS[preset].extended else ABLATIONS
        for ablation in sorted(self.without):
            validate_setting("without", ablation, choices=valid_ablations)
        sizes = {"members": members, "steps": steps}
        overrides: dict[str, Any] = {
            key: value for key, value in sizes.items() if value is not None
        }
        for name, value in overrides.items():
            validate_setting(name, value, int, minimum=1)
        self.preset = replace(PRESETS[preset], **overrides)

    def fit(self, train: TrainingSet) -> None:
        self.horizon = train.horizon
        members = self.preset.members
        steps = self.preset.steps
        recordings = [(animal.x, animal.mask) for animal in train if animal.mask.any()]
        sampler = FrameSampler(
            recordings, self._extract_features, self.horizon, train.device, self.preset
        )
        classes = _index_bilateral_classes(train.neurons)
        if "identity" in self.without:
            classes = torch.zeros_like(classes)
        self.networks = nn.ModuleList()
        for member in range(members):
            torch.manual_seed(
                int(np.random.default_rng([train.seed, train.fold, member]).integers(2**63))
            )
            network = self._build_network(classes, torch.tensor(train.graph.neighbours).float())
            checkpoint = train.workdir / f"member{member}.safetensors" if train.workdir else None
            if checkpoint and checkpoint.exists():
                network.load_state_dict(safetensors.torch.load_file(checkpoint))
            else:
                report = partial(_report_progress, train, member * steps, members * steps)
                train_network(network.to(train.device), sampler, self.preset, report)
            self.networks.append(network.cpu().eval())
            if checkpoint:
                with atomic_writer(checkpoint) as file:
                    file.write(safetensors.torch.save(network.state_dict()))

    @torch.no_grad()
    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        forecast = np.zeros(x.shape, np.float32)
        if not mask.any():
            return forecast
        features = self._extract_features(x, mask)
        corrections = []
        for start in range(0, len(features.pair_features), BLOCKS_PER_PREDICTION):
            pair_features = features.pair_features[start : start + BLOCKS_PER_PREDICTION]
            rows = slice(start * BLOCK_LENGTH, (start + BLOCKS_PER_PREDICTION) * BLOCK_LENGTH)
            batch_mask = features.mask[rows].float()
            neurons = features.neurons.expand(len(pair_features), -1)
            group = torch.arange(len(batch_mask)) // BLOCK_LENGTH
            batch = FrameBatch(
                group, batch_mask, features.neuron_features[rows], neurons, pair_features
            )
            corrections.append(
                torch.stack([network(batch)[..., 0] for network in self.networks]).mean(0)
            )
        forecast[:, features.neurons.numpy()] = (features.base + torch.cat(corrections)).numpy()
        return forecast

    def save_state(self) -> dict[str, Tensor]:
        return {**self.networks.state_dict(), "horizon": torch.tensor(self.horizon)}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        tensors = {name: torch.tensor(array) for name, array in state.items()}
        self.horizon = int(tensors.pop("horizon"))
        self.networks = nn.ModuleList(
            self._build_network(tensors["0.classes"], tensors["0.neighbours"]).eval()
            for _ in range(self.preset.members)
        )
        self.networks.load_state_dict(tensors)

    def _build_network(self, classes: Tensor, neighbours: Tensor) -> Network:
        return Network(classes, neighbours, self.preset, "messages" not in self.without)

    def _extract_features(
        self, x: np.ndarray, mask: np.ndarray, out: Tensor | None = None
    ) -> Features:
        if out is None:
            out = torch.empty(len(x), mask.any(axis=0).sum(), self.preset.feature_count)
        features = extract_features(x, mask, self.horizon, out)
        if self.preset.extended:
            return extend_features(features, self.horizon)
        for group in self.without & FEATURE_GROUPS.keys():
            features.neuron_features[..., FEATURE_GROUPS[group]] = 0
        if "partners" in self.without:
            features.pair_features.zero_()
        return features


def _report_progress(train: TrainingSet, previous_steps: int, total: int, step: int) -> None:
    train.progress(previous_steps + step, total)


def _index_bilateral_classes(neurons: Sequence[str]) -> Tensor:
    """Return an index per neuron, which the left and right members of a pair share."""
    class_names = {
        name: name[:-1]
        for name in neurons
        if name[-1] in "LR" and (len(name) > 3 or name[1].isdigit())
    }
    return torch.from_numpy(
        np.unique([class_names.get(name, name) for name in neurons], return_inverse=True)[1]
    )
