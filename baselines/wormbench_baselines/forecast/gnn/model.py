"""Expose the reference GNN as a wormbench model."""

from collections.abc import Mapping

import numpy as np
import torch

from wormbench import TrainingSet, WormbenchError, validate_setting
from wormbench_baselines.forecast.gnn import cpu
from wormbench_baselines.forecast.gnn.fused import fuse_weights
from wormbench_baselines.forecast.gnn.network import Network
from wormbench_baselines.forecast.gnn.trainer import Trainer, cut_windows


class GNN:
    """Train the reference GNN. The defaults are the published settings.

    `normalise` averages each neuron's messages instead of summing them. `fast=False` trains and
    predicts with the plain definition.
    """

    uses_graph = True

    def __init__(
        self,
        epochs: int = 80,
        learning_rate: float = 0.002,
        normalise: bool = False,
        fast: bool = True,
    ) -> None:
        validate_setting("epochs", epochs, int, minimum=1)
        validate_setting("learning_rate", learning_rate, float, greater_than=0)
        validate_setting("normalise", normalise, bool)
        validate_setting("fast", fast, bool)
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.normalise = normalise
        self.fast = fast

    def fit(self, train: TrainingSet) -> None:
        seed = 1000 * (train.seed + 1) + train.fold  # seed 0 gives the study's 1000 + fold
        torch.manual_seed(seed)
        device = torch.device(train.device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        network = Network(np.array([train.graph.chem, train.graph.gap]), self.normalise).to(device)
        trainer = Trainer(network, cut_windows(train), self.learning_rate, self.fast)
        checkpoint = train.workdir / "checkpoint.safetensors" if train.workdir else None
        first_epoch = (
            trainer.load_checkpoint(checkpoint) if checkpoint and checkpoint.exists() else 0
        )
        for epoch in range(first_epoch, self.epochs):
            trainer.run_epoch(np.random.default_rng([seed, epoch]))
            if not torch.nn.utils.parameters_to_vector(network.parameters()).isfinite().all():
                raise WormbenchError(
                    f"Training diverged in epoch {epoch + 1} with "
                    f"learning_rate={self.learning_rate}. Lower `learning_rate`."
                )
            if checkpoint:
                trainer.save_checkpoint(checkpoint, epoch + 1)
            print(f"epoch {epoch + 1} of {self.epochs}")
            train.progress(epoch + 1, self.epochs)
        self.network = network.cpu()

    @torch.no_grad()
    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Predict on the CPU, since one recording is too small to gain from a GPU."""
        if self.fast:
            return cpu.predict(fuse_weights(self.network), x, mask)
        return self.network(*(torch.tensor(array[None]).float() for array in (x, mask)))[0].numpy()

    def save_state(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.network = Network(state["weights"], self.normalise)
        self.network.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
