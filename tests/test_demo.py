"""The demo and the first example work without the optional libraries."""

import os
import re
from pathlib import Path

from helpers.support import ROOT, run_cli, run_cli_error, run_python


def test_demo_runs_without_torch_and_scores_near_the_official_data(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no torch', name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    output = run_cli("demo").stdout
    assert "SIMULATED" in output and "wormbench data build" in output
    scores = {name: float(r2) for name, r2 in re.findall(r"^  (\S.*?) +(0\.\d{4})", output, re.M)}
    assert abs(scores["persistence"] - 0.428) < 0.03
    assert abs(scores["ridge (none)"] - 0.551) < 0.03
    assert scores["ridge (connectome)"] > scores["ridge (shuffled:0)"] > scores["ridge (none)"]
    assert "Simulated data" in Path("wormbench-demo/report.html").read_text(encoding="utf-8")
    assert not Path("wormbench").exists()
    message = run_cli_error("run", "gnn", "--data", "wormbench-demo/wormbench-simulated")
    assert 'pip install "wormbench[baselines]"' in message


def test_scoring_loads_no_heavy_library(small_dataset_path, monkeypatch):
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    assert "R² on wormbench-simulated" in run_python(
        (ROOT / "examples/first_submission.py").read_text("utf-8")
    )
    modules = run_python(
        "import sys; from wormbench.cli import app;"
        "app(['score', 'submission.npz'], standalone_mode=False); print(*sys.modules)"
    ).split()
    heavy_libraries = {
        "torch",
        "gradio",
        "docker",
        "distributed",
        "datasets",
        "pyarrow",
        "matplotlib",
    }
    assert "numpy" in modules and not heavy_libraries & set(modules)
