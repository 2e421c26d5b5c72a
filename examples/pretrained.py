"""Forecast each neuron separately with a pretrained model from the Hub, without fine-tuning.

pip install chronos-forecasting
wormbench run examples/pretrained.py:ChronosBolt
"""

import numpy as np
import torch
from chronos import ChronosBoltPipeline


class ChronosBolt:
    pretrained = "amazon/chronos-bolt-tiny"  # marks the result as pretrained
    deterministic = True  # no prediction depends on the seed

    def __init__(self, context=512, device="cpu", dtype="float32"):
        self.context = context
        self.options = {"device_map": device, "dtype": dtype}

    def fit(self, train):
        self.horizon = train.horizon

    def reset(self):
        self.pipeline = ChronosBoltPipeline.from_pretrained(self.pretrained, **self.options)

    def step(self, x, mask):
        """Map the last frames of B animals, (B, context, K), to a forecast, (B, K)."""
        forecast = np.zeros_like(x[:, -1])
        is_recorded = mask[:, -1]
        if is_recorded.any():
            traces = np.where(mask, x, np.nan).swapaxes(1, 2)[is_recorded]  # NaN is missing
            quantiles = self.pipeline.predict(torch.from_numpy(traces), self.horizon)
            forecast[is_recorded] = quantiles[..., -1].mean(
                dim=1
            )  # R² rewards the mean, not the median
        return forecast
