"""Provide the majority-class baseline."""

from collections.abc import Sequence

import numpy as np

from wormbench.classify import TYPES, TrainingSet


class Majority:
    """Predict the most frequent type among the training neurons."""

    deterministic = True

    def fit(self, train: TrainingSet) -> None:
        self.answer = TYPES[np.bincount(train.y[train.y >= 0]).argmax()]

    def predict(self, neurons: Sequence[str]) -> list[str]:
        return [self.answer] * len(neurons)
