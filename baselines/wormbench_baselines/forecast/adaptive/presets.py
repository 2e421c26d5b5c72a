"""Define the model sizes and their training hyperparameters."""

from dataclasses import dataclass

from wormbench_baselines.forecast.adaptive.extended_features import (
    EXTRA_NEURON_FEATURE_COUNT,
    EXTRA_PAIR_FEATURE_COUNT,
)
from wormbench_baselines.forecast.adaptive.features import FEATURE_COUNT


@dataclass(frozen=True)
class Preset:
    members: int
    steps: int
    width: int
    depth: int = 2
    learning_rate: float = 6e-3
    weight_decay: float = 0.1
    # Whether to add the extended features, learn message weights from the pair features, and
    # predict the error variance.
    extended: bool = False
    reversed_fraction: float = 0  # of training frames, which come from time-reversed recordings
    frames_per_group: int = 1  # a group shares its neurons and its block

    @property
    def feature_count(self) -> int:
        """Return the number of input features per neuron."""
        return FEATURE_COUNT + (EXTRA_NEURON_FEATURE_COUNT if self.extended else 0)

    @property
    def pair_feature_count(self) -> int:
        """Return the number of input features per pair of neurons."""
        return 2 + (EXTRA_PAIR_FEATURE_COUNT if self.extended else 0)


PRESETS = {
    "default": Preset(members=3, steps=1600, width=96),
    "fast": Preset(members=1, steps=1000, width=64),
    "large": Preset(
        members=5,
        steps=3200,
        width=128,
        learning_rate=1.2e-2,
        weight_decay=0.2,
        extended=True,
        reversed_fraction=0.5,
        frames_per_group=4,
    ),
}
