"""Calibrate the rollout task's leak detection: valid rollouts must pass, and copies must not.

Usage: python benchmarks/rollout_screen.py [RECORDINGS.parquet]

The file holds real sequences of equal length, in the wide format. A phase score of 1 or more
marks a copy.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pyarrow.parquet as pq
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.signal import lfilter

from wormbench.rollout import TrainingSet
from wormbench.tasks.rollout.leak_detection import compute_phase_scores, find_copies
from wormbench_baselines.rollout.gru import GRU
from wormbench_baselines.rollout.naive import Persistence, RepeatedContext
from wormbench_baselines.rollout.var import VAR, NoisyVAR

CONTEXT_STEPS = 90
rng = np.random.default_rng(0)
TRANSFORMS = {
    "scaled and offset": lambda x: 0.5 * x + 1,
    "2 steps late": lambda x: np.roll(x, 2, axis=1),
    "30 steps early": lambda x: np.roll(x, -30, axis=1),
    "Gaussian, sd 5": lambda x: gaussian_filter1d(x, 5, axis=1),
    "Gaussian, sd 10": lambda x: gaussian_filter1d(x, 10, axis=1),
    "Gaussian, sd 20": lambda x: gaussian_filter1d(x, 20, axis=1),
    "Gaussian, sd 45": lambda x: gaussian_filter1d(x, 45, axis=1),
    "moving average of 30": lambda x: uniform_filter1d(x, 30, axis=1),
    "exponential average": lambda x: lfilter([0.05], [1, -0.95], x, axis=1),
    "noise of 0.5 sd": lambda x: x + 0.5 * rng.normal(size=x.shape),
}


def generate_datasets() -> Iterator[tuple[str, np.ndarray]]:
    """Yield arrays of (sequences, steps, regions)."""
    for path in sys.argv[1:]:
        table = pq.read_table(path).to_pandas()
        yield "real", np.array([rows.to_numpy()[:, 2:] for _, rows in table.groupby("sequenceId")])
    noise = rng.normal(size=(60, 1140, 4))
    yield "autoregressive", lfilter([1], [1, -0.99], noise + noise[..., :1], axis=1)
    yield "smooth", gaussian_filter1d(noise, 6, axis=1)
    events = rng.random((60, 1140, 1)) < 0.002
    yield "sparse", lfilter([1], [1, -0.95], events, axis=1) + 0.01 * noise
    yield "periodic", np.sin(np.arange(1140) * np.pi / 15)[:, None] + 0.5 * noise


def report_detection(label: str, forecast: np.ndarray, truth: np.ndarray) -> bool:
    """Print the largest phase score, and return whether the forecast is flagged."""
    score = max(scores.max() for scores in compute_phase_scores(forecast, truth))
    is_flagged = any(mask.any() for mask in find_copies(forecast, truth, CONTEXT_STEPS))
    print(f"  {label:32} {score:.2f}  {'suspect' if is_flagged else 'passes'}")
    return is_flagged


false_positive_count = 0
for name, traces in generate_datasets():
    traces = ((traces - traces.mean(axis=(0, 1))) / traces.std(axis=(0, 1))).astype(np.float32)
    training, test = np.split(traces, [len(traces) * 2 // 3])
    chunks = training[:, :1080].reshape(-1, 2 * CONTEXT_STEPS, traces.shape[2])
    regions = tuple(map(str, range(traces.shape[2])))
    sequence_ids = np.arange(len(training)).repeat(6)
    train = TrainingSet(chunks=chunks, sequence=sequence_ids, regions=regions)
    models: list = [Persistence(), RepeatedContext(), VAR(), NoisyVAR(samples=1), GRU(steps=40)]
    for model in models:
        model.fit(train)
    for step_count in (720, 90):
        print(f"{name}, {len(test)} starts of {step_count} steps")
        targets = np.s_[:, 300 : 300 + step_count]
        for model in models:
            forecast = model.predict(test[:, 300 - CONTEXT_STEPS : 300], step_count)
            forecast = forecast.reshape(test[targets].shape).astype(float)
            false_positive_count += report_detection(type(model).__name__, forecast, test[targets])
        false_positive_count += report_detection(
            "another sequence", training[: len(test)][targets], test[targets]
        )
        if name in ("real", "autoregressive"):
            for label, transform in TRANSFORMS.items():
                report_detection(f"copy, {label}", transform(test)[targets], test[targets])
sys.exit(false_positive_count > 0)
