"""Time a GNN training step, in the reference implementation and in the fast path.

Usage: python benchmarks/gnn_step.py [cpu|cuda]

On a CPU both get one thread.
"""

import sys
import time

import numpy as np
import torch

import wormbench
from wormbench_baselines.forecast.gnn.network import Network
from wormbench_baselines.forecast.gnn.trainer import BATCH_SIZE, Trainer, cut_windows


def time_step(trainer: Trainer) -> float:
    """Return the median seconds of a whole step: batching, forward, backward and Adam."""
    device = trainer.windows.device
    step_count = 40 if device.type == "cuda" else 4
    timings = []
    for _ in range(6):
        batches = torch.randint(len(trainer.windows) - 1, (step_count, BATCH_SIZE), device=device)
        start = time.perf_counter()
        for batch in batches:
            trainer.step(batch)
        trainer.network.readout.bias.item()  # waits for the GPU
        timings.append((time.perf_counter() - start) / step_count)
    return float(np.median(timings[1:]))  # the first round compiles


def main(device: str = "cpu") -> None:
    torch.set_num_threads(1)
    benchmark = wormbench.load()
    animals = benchmark.split(0)[0]
    for name in ("connectome", "none", "complete"):
        graph = benchmark.graph(name)
        train = wormbench.TrainingSet(animals, benchmark.neurons, benchmark.horizon, graph)
        weights = np.array([graph.chem, graph.gap])
        windows = cut_windows(train)
        plain_ms, fast_ms = (
            1e3 * time_step(Trainer(Network(weights).to(device), windows, 0.002, fast))
            for fast in (False, True)
        )
        print(f"{name}: plain {plain_ms:.1f} ms, fast {fast_ms:.2f} ms, {plain_ms / fast_ms:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
