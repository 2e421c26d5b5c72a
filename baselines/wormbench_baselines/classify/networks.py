"""Train the neural network classifiers, and define the MLP."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from wormbench import WormbenchError
from wormbench.classify import TYPES, TrainingSet
from wormbench_baselines.classify.base import (
    SearchRange,
    Settings,
    Split,
    TunedClassifier,
    compute_brier_score,
)

VALIDATION_INTERVAL = 5  # epochs


class NetworkClassifier(TunedClassifier):
    """Train with full-batch Adam and early stopping, then restore the best weights."""

    defaults: ClassVar[Settings] = {
        "layers": 2,
        "width": 32,
        "dropout": 0.3,
        "rate": 0.01,
        "decay": 5e-4,
        "epochs": 200,
        "patience": 20,
    }
    constraints: ClassVar[Settings] = {
        "layers": {"minimum": 1},
        "width": {"minimum": 1},
        "dropout": {"minimum": 0, "maximum": 1},
        "rate": {"greater_than": 0},
        "decay": {"minimum": 0},
        "epochs": {"minimum": 1},
        "patience": {"minimum": 1},
    }
    search_space: ClassVar[dict[str, Any]] = {
        "layers": SearchRange(2, 4),
        "width": SearchRange(16, 128, log=True),
        "dropout": SearchRange(0.0, 0.7),
        "rate": SearchRange(1e-3, 3e-2, log=True),
        "decay": SearchRange(1e-5, 1e-2, log=True),
    }

    def prepare_inputs(self, train: TrainingSet) -> Any:
        return torch.as_tensor(train.x, device=train.device)

    def build_network(self, inputs: Any, settings: Settings) -> nn.Module:
        """Build a module that maps row indices to logits."""
        raise NotImplementedError

    def fit_split(
        self, inputs: Any, train: TrainingSet, settings: Settings, split: Split
    ) -> np.ndarray:
        torch.manual_seed(train.seed)
        network = self.build_network(inputs, settings).to(train.device)
        optimiser = FunctionalAdam(list(network.parameters()), settings["rate"], settings["decay"])
        training_rows, validation_rows = split
        training_indices = torch.as_tensor(training_rows, device=train.device)
        targets = torch.as_tensor(train.y[training_rows], device=train.device)

        @torch.no_grad()
        def predict_probabilities(rows: np.ndarray) -> np.ndarray:
            logits = network.eval()(torch.as_tensor(rows, device=train.device))
            network.train()
            return logits.softmax(dim=1).cpu().numpy()

        best_loss = np.inf
        best_epoch = 0
        best_weights = {}
        for epoch in range(1, settings["epochs"] + 1):
            optimiser.take_step(nn.functional.cross_entropy(network(training_indices), targets))
            if epoch % VALIDATION_INTERVAL and epoch < settings["epochs"]:
                continue
            probabilities = predict_probabilities(validation_rows)
            loss = compute_brier_score(probabilities, train.y[validation_rows])
            if loss < best_loss:
                best_loss = loss
                best_epoch = epoch
                best_weights = {name: value.clone() for name, value in network.state_dict().items()}
            elif epoch - best_epoch >= settings["patience"]:
                break
        if not best_weights:
            raise WormbenchError(f"Training diverged with rate={settings['rate']}. Lower `rate`.")
        network.load_state_dict(best_weights)
        return predict_probabilities(np.arange(len(train.neurons)))


class FunctionalAdam:
    """Hold the state of torch's functional `adam`.

    The optimiser class imports `torch._dynamo`, which takes longer than a whole fit.
    """

    def __init__(self, parameters: list[Any], learning_rate: float, weight_decay: float) -> None:
        self.parameters = parameters
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.first_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self.step_counts = [parameter.new_zeros(()) for parameter in parameters]

    def take_step(self, loss: Tensor) -> None:
        """Update the parameters with the gradient of `loss`."""
        gradients = torch.autograd.grad(loss, self.parameters)
        with torch.no_grad():
            adam(
                self.parameters,
                [gradient.contiguous() for gradient in gradients],
                self.first_moments,
                self.second_moments,
                [],
                self.step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.learning_rate,
                weight_decay=self.weight_decay,
                eps=1e-8,
                maximize=False,
            )


def build_mlp(sizes: Sequence[int], dropout: float = 0) -> nn.Sequential:
    """Build linear layers with ReLU and dropout between them."""
    modules: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        if modules:
            modules += [nn.ReLU(), nn.Dropout(dropout)]
        modules.append(nn.Linear(input_size, output_size))
    return nn.Sequential(*modules)


def list_layer_sizes(input_size: int, width: int, layer_count: int) -> list[int]:
    return [input_size, *[width] * (layer_count - 1), len(TYPES)]


class RowLookup(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = x

    def forward(self, rows: Tensor) -> Tensor:
        return self.x[rows]


class MLP(NetworkClassifier):
    def build_network(self, inputs: Any, settings: Settings) -> nn.Module:
        sizes = list_layer_sizes(inputs.shape[1], settings["width"], settings["layers"])
        return nn.Sequential(RowLookup(inputs), build_mlp(sizes, settings["dropout"]))


def require_activity(train: TrainingSet, model_name: str) -> Any:
    """Return `train.activity`, or raise if the training set has any other feature."""
    if list(train.features) != ["activity"]:
        static_feature = next(name for name in train.features if name != "activity")
        raise WormbenchError(
            f"{model_name} reads activity over time, and has no meaning on a static feature such "
            f"as {static_feature}. Use `features='activity'`."
        )
    return train.activity
