"""Shrink each neuron's current value by a learned factor. Replace this model with yours."""

import numpy as np

from wormbench import TrainingSet


class MyModel:
    def fit(self, train: TrainingSet) -> None:
        horizon = train.horizon
        inputs = np.concatenate([animal.x[:-horizon] * animal.mask[horizon:] for animal in train])
        targets = np.concatenate([animal.x[horizon:] for animal in train])
        self.factor = (inputs * targets).sum(axis=0) / ((inputs * inputs).sum(axis=0) + 1)

    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return (T, K) forecasts. Row t predicts row t + horizon from rows 0 to t only."""
        return x * self.factor
