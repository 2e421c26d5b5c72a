"""Sample batches of frames from all training animals, and train one network on them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from wormbench_baselines.forecast.adaptive.features import BLOCK_LENGTH, Features
from wormbench_baselines.forecast.adaptive.network import HORIZON_COUNT, FrameBatch, Network
from wormbench_baselines.forecast.adaptive.presets import Preset

FRAMES_PER_BATCH = 128
NEURONS_PER_FRAME = 40
AUXILIARY_HORIZON_WEIGHT = 0.2
WARM_UP_STEPS = 50
PROGRESS_INTERVAL = 50  # steps
TYPICAL_SQUARED_ERROR = 0.35

Recording = tuple[np.ndarray, np.ndarray]  # x and mask


class FrameSampler:
    """Store all recordings' features in flat tensors, without their unrecorded neurons.

    A cell is one neuron in one frame, and a pair is two neurons in one block of frames. If
    `preset.reversed_fraction` is positive, time-reversed copies follow the recordings.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        extract_features: Callable[[np.ndarray, np.ndarray, Tensor], Features],
        horizon: int,
        device: str,
        preset: Preset,
    ) -> None:
        self.frames_per_group = preset.frames_per_group
        self.forward_row_count = sum(len(x) for x, _ in recordings)
        if preset.reversed_fraction:
            reversed_recordings = [(x[::-1].copy(), mask[::-1].copy()) for x, mask in recordings]
            recordings = [*recordings, *reversed_recordings]
        masks = [torch.tensor(mask) for _, mask in recordings]
        is_recorded = torch.stack([mask.any(0) for mask in masks])
        lengths = torch.tensor([len(mask) for mask in masks])
        widths = is_recorded.sum(1)
        cell_counts = lengths * widths
        pair_counts = (lengths + BLOCK_LENGTH - 1) // BLOCK_LENGTH * widths**2

        self.neuron_features = torch.empty(
            int(cell_counts.sum()), preset.feature_count, dtype=torch.float16, device=device
        )
        self.x, self.base = torch.empty(2, len(self.neuron_features), device=device)
        self.pair_features = torch.empty(
            int(pair_counts.sum()), preset.pair_feature_count, dtype=torch.float16, device=device
        )
        for (x, mask), neuron_view, x_view, base_view, pair_view in zip(
            recordings,
            self.neuron_features.split(cell_counts.tolist()),
            self.x.split(cell_counts.tolist()),
            self.base.split(cell_counts.tolist()),
            self.pair_features.split(pair_counts.tolist()),
            strict=True,
        ):
            features = extract_features(x, mask, neuron_view.view(len(x), -1, preset.feature_count))
            x_view.copy_(torch.tensor(x)[:, features.neurons].flatten())
            base_view.copy_(features.base.flatten())
            pair_view.copy_(features.pair_features.flatten(0, 2))

        self.mask = torch.cat(masks).to(device)
        self.row_recordings = torch.repeat_interleave(lengths).to(device)
        # An unrecorded neuron maps to another's column. It is masked, and its loss weight is zero.
        self.columns = (is_recorded.cumsum(1) - 1).clamp(min=0).to(device)
        offsets = (counts.cumsum(0) - counts for counts in (lengths, cell_counts, pair_counts))
        self.layout = torch.stack([lengths, widths, *offsets], 1).to(device)
        self.horizons = torch.tensor(
            [horizon, max(horizon // 4, 1), max(horizon // 2, 1), 2 * horizon], device=device
        )
        self.horizon_weights = torch.tensor([1, *[AUXILIARY_HORIZON_WEIGHT] * 3], device=device)

    def sample_batch(self, reversed_fraction: float = 0) -> tuple[FrameBatch, Tensor, Tensor]:
        """Return random frames with random subsets of their neurons, targets, and loss weights."""
        device = self.mask.device
        group_count = FRAMES_PER_BATCH // self.frames_per_group
        rows = torch.randint(self.forward_row_count, (group_count, 1), device=device)
        rows[: round(reversed_fraction * group_count)] += self.forward_row_count
        is_reversed = (rows >= self.forward_row_count).float()
        row_mask = self.mask[rows[:, 0]].float()
        neuron_count = min(NEURONS_PER_FRAME, row_mask.shape[1])
        neurons = (row_mask + torch.rand_like(row_mask)).topk(neuron_count).indices
        scale = row_mask.sum(1) / row_mask.gather(1, neurons).sum(1).clamp(min=1)
        recordings = self.row_recordings[rows]
        columns = self.columns[recordings, neurons]
        layout = self.layout[recordings]
        length, width, first_row, _, first_pair = layout.unbind(-1)
        block = (rows - first_row) // BLOCK_LENGTH
        pairs = (first_pair + (block * width + columns) * width)[..., None] + columns[:, None]
        pair_features = self.pair_features.index_select(0, pairs.flatten()).view(*pairs.shape, -1)

        # A group's frames are spaced evenly within its block, to decorrelate their errors.
        spacing = BLOCK_LENGTH // self.frames_per_group
        shifts = torch.arange(self.frames_per_group, device=device) * spacing
        time = block * BLOCK_LENGTH + (rows - first_row + shifts) % BLOCK_LENGTH
        time = time.minimum(length - 1).view(-1, 1)
        group = torch.arange(group_count, device=device).repeat_interleave(self.frames_per_group)
        length, width, first_row, first_cell, _ = layout[group].unbind(-1)
        rows = first_row + time
        cells = first_cell + time * width + columns[group]
        mask = self.mask[rows, neurons[group]].float()

        has_target = (time + self.horizons < length)[:, None]
        horizons = torch.where(has_target, self.horizons, 0)
        target_cells = cells[..., None] + horizons * width[..., None]
        targets = self.x[target_cells] - self.base[cells][..., None]
        is_scored = has_target & self.mask[rows[..., None] + horizons, neurons[group][..., None]]
        batch = FrameBatch(
            group=group,
            mask=mask,
            neuron_features=self.neuron_features[cells].float(),
            neurons=neurons,
            pair_features=pair_features.float(),
            scale=scale[:, None, None],
            is_reversed=is_reversed[..., None],
        )
        return batch, targets, self.horizon_weights * is_scored * mask[..., None]


def train_network(
    network: Network, sampler: FrameSampler, preset: Preset, progress: Callable[[int], None]
) -> None:
    """Train the hidden matrices with Muon and the rest with AdamW, decaying linearly to zero."""
    matrices = [p for p in (network.read.weight, *network.blocks.parameters()) if p.ndim == 2]
    remaining = [p for p in network.parameters() if all(p is not matrix for matrix in matrices)]
    rate = preset.learning_rate
    decay = preset.weight_decay
    optimisers = [
        torch.optim.Muon(matrices, rate, decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(remaining, rate, (0.9, 0.99), weight_decay=decay, fused=True),
    ]
    uses_bfloat16 = preset.extended and _has_cpu_bfloat16()
    for step in range(preset.steps):
        remaining_fraction = 1 - step / preset.steps
        # The fraction of reversed recordings decays to zero over the last third of the steps.
        reversed_fraction = preset.reversed_fraction * min(3 * remaining_fraction, 1)
        batch, targets, weights = sampler.sample_batch(reversed_fraction)
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16):
            outputs = network(batch)
        (_compute_losses(outputs, targets) * weights).sum(-1).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        rate_factor = min((step + 1) / WARM_UP_STEPS, remaining_fraction)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * rate_factor
            optimiser.step()
        if step % PROGRESS_INTERVAL == 0:
            progress(step)


def _has_cpu_bfloat16() -> bool:
    """Check for native bfloat16, which doubles training speed. Emulating it is far slower."""
    from numba.core.codegen import get_host_cpu_features

    return "+avx512bf16" in get_host_cpu_features()


def _compute_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return squared errors, down-weighted by the predicted variance if `outputs` includes it."""
    errors = (outputs[..., :HORIZON_COUNT] - targets) ** 2
    log_variance = outputs[..., HORIZON_COUNT:]
    if not log_variance.numel():
        return errors
    relative_errors = errors[..., :1].detach() / TYPICAL_SQUARED_ERROR
    variance_loss = relative_errors * (-log_variance).exp() + log_variance
    return errors * (-log_variance.detach().clamp(-2, 2) / 2).exp() + 0.05 * variance_loss
