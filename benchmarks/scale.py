"""Measure each step's CPU time and peak memory, at the official size and at ten times that.

Usage: python benchmarks/scale.py [SIZE_NAME ...]

The worm has 302 neurons, so that dimension goes from 30 to 300.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from gradio_client import Client, handle_file
from measurement import ResourceUsage, measure_python, measure_wormbench

PORT = 7862
# The numbers of animals, frames and neurons.
SIZES = {
    "official size": (38, 1600, 89),
    "380 animals": (380, 1600, 89),
    "16,000 frames": (38, 16_000, 89),
    "30 neurons": (38, 1600, 30),
    "300 neurons": (38, 1600, 300),
}
GENERATE_SOURCE = """
import sys
import numpy as np
import scipy.signal
from wormbench.classify import Benchmark

animal_count, frame_count, neuron_count = map(int, sys.argv[1:])
rng = np.random.default_rng(0)
labels = rng.permutation(Benchmark().neurons)[:neuron_count]
for index in range(animal_count):
    drift, noise = rng.normal(size=(2, frame_count, neuron_count))
    traces = (scipy.signal.lfilter([1], [1, -0.9], drift, axis=0) + noise).astype(np.float32)
    np.savez(f"lab/{index}.npz", time=0.6 * np.arange(frame_count), traces=traces, labels=labels)
"""
METRIC_SOURCE = """
import evaluate
import wormbench

metric = evaluate.load(wormbench.metric_path())
for animal in wormbench.load().animals:
    metric.add_batch(
        predictions=animal.x[None, :-4],
        references=animal.x[None, 4:],
        mask=animal.scored(4)[None],
        animal=[animal.id],
    )
metric.compute()
"""


def measure_space():
    """Start the server, score one upload, and return the server's resource usage."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "wormbench", "serve", "--port", str(PORT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stdout.readline()  # printed once it listens
            client = Client(f"http://127.0.0.1:{PORT}", verbose=False, analytics_enabled=False)
            assert client.predict(handle_file("ridge.npz"), api_name="/score")["per_unit"]
            status = Path(f"/proc/{server.pid}/status").read_text()
            peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
            cpu_seconds = sum(psutil.Process(server.pid).cpu_times()[:2])
            return ResourceUsage(time.perf_counter() - start, cpu_seconds, peak_bytes / 1e9)
        finally:
            server.terminate()


print("| Size | build | run ridge | score | metric | Space |")
for size_name in sys.argv[1:] or SIZES:
    with TemporaryDirectory() as temp_directory:
        os.chdir(temp_directory)
        os.environ["WORMBENCH_DATA"] = f"{temp_directory}/data"
        os.environ["WORMBENCH_CACHE"] = f"{temp_directory}/cache"
        Path("lab").mkdir()
        measure_python("-c", GENERATE_SOURCE, *map(str, SIZES[size_name]))
        usages = [
            measure_wormbench("data", "build", "--from", "lab", "--out", "data"),
            measure_wormbench("run", "ridge", "--out", "ridge.npz"),
            measure_wormbench("score", "ridge.npz"),
            measure_python("-c", METRIC_SOURCE),
            measure_space(),
        ]
        cells = (f"{usage.cpu_seconds:.1f} s, {usage.peak_gigabytes:.2f} GB" for usage in usages)
        print(f"| {size_name} | {' | '.join(cells)} |", flush=True)
