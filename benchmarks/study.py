"""Measure the time and the peak memory of `wormbench study`, as a whole command.

Usage: python benchmarks/study.py, beside a built ./wormbench.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import measure_wormbench

measure_wormbench("study", "--nulls", "19", "--rung", "degrees")  # fills the compilation cache
print("800 nulls on the official data:", measure_wormbench("study"))
with TemporaryDirectory() as temp_directory:
    dataset_path = Path(temp_directory, "data")
    size_flags = ("--animals", "380", "--frames", "300")
    measure_wormbench("data", "build", "--from", "simulated", *size_flags, "--out", dataset_path)
    print("The same on 380 short recordings:", measure_wormbench("study", "--data", dataset_path))
