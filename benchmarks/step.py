"""Measure the harness's overhead on each frame of a `step` model."""

import timeit
from functools import partial

import numpy as np

import wormbench
from wormbench.worms.build.pipeline import build_benchmark

CALL_COUNT = 1000


class LatestFrameModel:
    def __init__(self, context=None):
        self.context = context

    def fit(self, train):
        pass

    def step(self, x, mask):
        return 0.7 * (x[:, -1] if self.context else x)


benchmark = build_benchmark("simulated")
for context in (None, 48, 512):
    settings = {"context": context}
    result = wormbench.run(
        LatestFrameModel, benchmark, settings=settings, jobs=1, probes=False, progress=False
    )
    x = np.zeros((8, context, 89) if context else (8, 89), np.float32)
    step = partial(LatestFrameModel(context).step, x, None)
    model_ms = 1000 * timeit.timeit(step, number=CALL_COUNT) / CALL_COUNT
    assert result.provenance.latency_ms is not None
    overhead_ms = result.provenance.latency_ms - model_ms
    print(f"context {context}: {overhead_ms:.3f} ms added to {model_ms:.3f} ms")
