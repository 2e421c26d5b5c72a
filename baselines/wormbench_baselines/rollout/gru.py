"""Map a context window to the next window with a GRU, and roll it out autoregressively."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from wormbench import validate_setting
from wormbench.rollout import TrainingSet

BATCH_SIZE = 64
VALIDATION_COUNT = 20  # per fit
MAX_VALIDATION_CHUNKS = 1024


class Network(nn.Module):
    """Predict the next window. Stored fits pickle this class and its attribute names."""

    def __init__(self, region_count: int, window_length: int, width: int) -> None:
        super().__init__()
        self.read = nn.GRU(region_count, width, batch_first=True)  # the encoder
        self.write = nn.Linear(width, window_length * region_count)  # the decoder
        # A linear autoregression that all regions share.
        self.own_past = nn.Linear(window_length, window_length, bias=False)
        nn.init.zeros_(self.write.weight)
        nn.init.constant_(self.own_past.weight, 1 / window_length)

    def forward(self, context: Tensor) -> Tensor:
        autoregression = self.own_past(context.mT).mT
        _, final_state = self.read(context)
        return autoregression + self.write(final_state[0]).view_as(context)


class GRU:
    """Train for `steps` steps, and keep the weights with the lowest validation loss."""

    def __init__(self, width: int = 64, steps: int = 2000, learning_rate: float = 1e-3) -> None:
        validate_setting("width", width, int, minimum=1)
        validate_setting("steps", steps, int, minimum=1)
        validate_setting("learning_rate", learning_rate, float, greater_than=0)
        self.width = width
        self.steps = steps
        self.learning_rate = learning_rate

    def fit(self, train: TrainingSet) -> None:
        training, validation = (torch.from_numpy(part.chunks) for part in train.split_validation())
        validation = validation[:: math.ceil(len(validation) / MAX_VALIDATION_CHUNKS)]
        network = Network(len(train.regions), train.context.shape[1], self.width).to(train.device)
        optimiser = torch.optim.AdamW(network.parameters(), self.learning_rate)

        def compute_loss(chunks: Tensor) -> Tensor:
            context, target = chunks.to(train.device).chunk(2, dim=1)
            return (network(context) - target).square().mean()

        best_loss = math.inf
        validation_interval = max(self.steps // VALIDATION_COUNT, 1)
        for step in range(self.steps + 1):
            if step % validation_interval == 0:
                with torch.no_grad():
                    validation_loss = float(compute_loss(validation))
                if validation_loss < best_loss:
                    best_loss = validation_loss
                    self.network = copy.deepcopy(network).cpu()
                train.progress(step, self.steps)
            optimiser.zero_grad()
            compute_loss(training[torch.randint(len(training), (BATCH_SIZE,))]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimiser.step()

    @torch.no_grad()
    def predict(self, context: np.ndarray, steps: int) -> np.ndarray:
        windows = [torch.tensor(context)]
        for _ in range(math.ceil(steps / context.shape[1])):
            windows.append(self.network(windows[-1]))
        return torch.cat(windows[1:], dim=1)[:, :steps].numpy()
