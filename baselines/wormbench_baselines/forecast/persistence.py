"""Forecast that each neuron keeps its current value."""

import numpy as np

from wormbench import TrainingSet


class Persistence:
    deterministic = True

    def fit(self, train: TrainingSet) -> None:
        """Do nothing, since the model has no parameters."""

    def predict(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return x
