"""A command that is killed in mid-write, or runs out of disk space, loses no stored file."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers.support import ROOT, make_recording, make_scaled_predictions, make_wide_table, run_cli

import wormbench
from wormbench import classify
from wormbench.worms.sources.recording import write_npz

STORED_DIRECTORY = ROOT / "tests/stored/format1"
MAX_FILE_BYTES = 1000
# Past this limit a write fails as on a full disk, or the kernel kills the process with SIGXFSZ.
SIZE_LIMITED_CLI = f"""
import resource, signal, sys
from wormbench.cli import main
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv.pop(1)))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def limit_file_size(event, arguments):
    if event == "now" or (event == "open" and f".{{sys.argv[-1]}}." in str(arguments[0])):
        resource.setrlimit(resource.RLIMIT_FSIZE, ({MAX_FILE_BYTES}, {MAX_FILE_BYTES}))
sys.addaudithook(limit_file_size)
if "--folds" not in sys.argv:  # a run is not limited until it opens its output file
    sys.audit("now")
main()
"""
WRITE_COMMANDS = [
    "data build --from simulated --animals 2 --frames 100 --out dataset",
    "data export export",
    "score forecasts.npz --result result.json",
    "score forecasts.npz --report report.html",
    "run persistence --folds 0 --out forecasts.npz",
    "board add classify.json --name New --description New --store board",
    "publish lab --name toy --dry-run staged",
    "rollout data build --from table.parquet --out new",
    "rollout data export contexts.npz --data release --short",
    "classify data build --from recordings --out classify",
    "classify run majority --folds 0,1,2 --out types.csv",
]


def read_visible_files():
    return {
        path: path.read_bytes()
        for path in Path().rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.parts)
    }


def run_size_limited_cli(signal_handler, *arguments):
    command = [sys.executable, "-Bc", SIZE_LIMITED_CLI, signal_handler, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("command", WRITE_COMMANDS)
def test_failed_write_keeps_existing_files(
    command, small_benchmark, small_dataset_path, monkeypatch
):
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    shutil.copytree(STORED_DIRECTORY, ".", dirs_exist_ok=True)
    np.savez("forecasts.npz", **make_scaled_predictions(small_benchmark))
    pq.write_table(make_wide_table(), "table.parquet")
    write_npz(make_recording("a", classify.Benchmark().neurons), Path("recordings/a.npz"))
    shutil.copy(ROOT / "tests/stored/0.4.0/report.html", ".")
    Path("types.csv").write_text("neuron,type,fold\n")
    original_files = read_visible_files()
    for signal_handler, status in (("SIG_IGN", 2), ("SIG_DFL", -signal.SIGXFSZ)):
        process = run_size_limited_cli(signal_handler, *command.split())
        assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
        assert status < 0 or "File too large" in process.stderr
        assert read_visible_files() == original_files
    run_cli(*command.split())
    assert read_visible_files() != original_files and wormbench.load("dataset").animals


def test_run_reports_a_failed_journal_write(small_dataset_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # or workers leave truncated bytecode
    process = run_size_limited_cli("SIG_IGN", "run", "ridge", "--data", small_dataset_path)
    assert process.returncode == 2 and "File too large" in process.stderr, process.stderr
    assert "Traceback" not in process.stderr
