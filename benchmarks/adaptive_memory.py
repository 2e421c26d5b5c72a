"""Measure the peak memory of `adaptive` on five simulated recordings of 16,000 frames."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import measure_wormbench

with TemporaryDirectory() as temp_directory:
    os.environ["WORMBENCH_CACHE"] = temp_directory
    dataset_path = Path(temp_directory, "data")
    size_flags = ("--animals", "5", "--frames", "16000")
    measure_wormbench("data", "build", "--from", "simulated", *size_flags, "--out", dataset_path)
    run_flags = ("--folds", "0", "--set", "steps=20", "--no-probes")
    print(measure_wormbench("run", "adaptive", "--data", dataset_path, *run_flags))
