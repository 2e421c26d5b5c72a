"""Fit a vector autoregression one step ahead within chunks, and roll it out."""

import numpy as np

from wormbench import validate_setting
from wormbench.rollout import TrainingSet

CHUNKS_PER_BATCH = 256


class VAR:
    """Predict the mean rollout, or `samples` rollouts with the residuals' Gaussian noise."""

    deterministic = True

    def __init__(self, order: int = 4, penalty: float = 1.0, samples: int = 0) -> None:
        validate_setting("order", order, int, minimum=1)
        validate_setting("penalty", penalty, float, greater_than=0)
        validate_setting("samples", samples, int, minimum=0)
        self.order = order
        self.penalty = penalty
        self.samples = samples
        self.deterministic = samples == 0

    def fit(self, train: TrainingSet) -> None:
        validate_setting("order", self.order, int, minimum=1, maximum=train.context.shape[1])
        region_count = len(train.regions)
        # The columns are the intercept, `order` steps of inputs, and the target step.
        input_count = 1 + self.order * region_count
        column_count = input_count + region_count
        gram = np.zeros((column_count, column_count))
        for start in range(0, len(train), CHUNKS_PER_BATCH):
            chunks = train.chunks[start : start + CHUNKS_PER_BATCH]
            windows = np.lib.stride_tricks.sliding_window_view(chunks, self.order + 1, axis=1)
            rows = windows.mT.reshape(-1, column_count - 1)
            rows = np.hstack([np.ones((len(rows), 1)), rows])
            gram += rows.T @ rows
        self.weights = np.linalg.solve(
            gram[:input_count, :input_count] + self.penalty * np.eye(input_count),
            gram[:input_count, input_count:],
        )
        residual_map = np.vstack([self.weights, -np.eye(region_count)])
        residual_covariance = residual_map.T @ gram @ residual_map / gram[0, 0]
        self.noise = np.linalg.cholesky(residual_covariance + 1e-12 * np.eye(region_count))
        self.rng = np.random.default_rng(train.seed)

    def predict(self, context: np.ndarray, steps: int) -> np.ndarray:
        context_count, _, region_count = context.shape
        sample_count = max(self.samples, 1)
        shape = (sample_count, context_count, self.order + steps, region_count)
        trajectories = np.empty(shape, np.float32)
        trajectories[:, :, : self.order] = context[:, -self.order :]
        for step in range(steps):
            history = trajectories[:, :, step : step + self.order]
            inputs = history.reshape(sample_count, context_count, -1)
            prediction = self.weights[0] + inputs @ self.weights[1:]
            if self.samples:
                prediction += self.rng.standard_normal(prediction.shape) @ self.noise.T
            trajectories[:, :, self.order + step] = prediction
        return trajectories[:, :, self.order :]


class NoisyVAR(VAR):
    deterministic = False

    def __init__(self, order: int = 4, penalty: float = 1.0, samples: int = 8) -> None:
        super().__init__(order, penalty, samples)
