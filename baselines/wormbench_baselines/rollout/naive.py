"""Provide the rollout baselines that have no parameters."""

import numpy as np

from wormbench.rollout import TrainingSet


class Persistence:
    deterministic = True

    def fit(self, train: TrainingSet) -> None:
        """Do nothing, since the model has no parameters."""

    def predict(self, context: np.ndarray, steps: int) -> np.ndarray:
        return context[:, [-1] * steps]


class RepeatedContext(Persistence):
    def predict(self, context: np.ndarray, steps: int) -> np.ndarray:
        return context[:, np.arange(steps) % context.shape[1]]
