"""Compiled code runs where neither the installation nor the home directory is writable."""

import os
import shutil
from pathlib import Path

from helpers.support import ROOT, run_python

COMPILE_SCRIPT = """
import sys, wormbench
import wormbench_baselines.forecast.gnn.cpu
import wormbench_baselines.forecast.ridge_sweep
print(wormbench.__file__, wormbench.load(sys.argv[1]).graph("rewired:0").digest)
"""


def test_kernels_compile_without_a_cache_directory(small_benchmark, small_dataset_path):
    """Block each cache directory with a file, because permissions would not block root."""
    for package in ("src/wormbench", "baselines/wormbench_baselines"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, Path("site", Path(package).name), ignore=ignore)
    for module in list(Path("site").rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    Path("home").touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(Path.cwd() / "home"))
    environment |= {"PYTHONPATH": str(Path.cwd() / "site")}
    environment.pop("NUMBA_CACHE_DIR", None)
    imported_file, digest = run_python(COMPILE_SCRIPT, small_dataset_path, env=environment).split()
    assert Path(imported_file).is_relative_to(Path.cwd())
    assert digest == small_benchmark.graph("rewired:0").digest
