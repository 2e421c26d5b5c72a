"""`infer fill`: the inferred traces of unrecorded neurons, and their accuracy."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers.support import make_recording, run_cli, run_cli_error

from wormbench import infer
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.sources.recording import identify_neurons
from wormbench.worms.storage import writer


def read_accuracy_rows():
    with Path("out/accuracy.csv").open() as file:
        return {row["neuron"]: row for row in csv.DictReader(file)}


def test_fill_writes_the_unrecorded_neurons_of_each_animal(five_class_dataset_path):
    command = ("infer", "fill", "out", "--data", five_class_dataset_path)
    assert "no animal nobody" in run_cli_error(*command, "--animal", "nobody")
    assert "INFERRED" in run_cli(*command).stdout
    assert "in use" in run_cli_error(*command)
    benchmark = infer.load(five_class_dataset_path)
    result = infer.run("gp", benchmark, out="expected.npz")
    assert json.loads(Path("out/result.json").read_text())["per_unit"] == result.per_unit

    cells = infer.training_set(benchmark, 0).cells
    compared_count = 0
    for animal in benchmark.animals:
        header, *rows = Path(f"out/{animal.id}.inferred.csv").read_text().splitlines()
        traces = dict(zip(header.split(","), np.loadtxt(rows, delimiter=",").T, strict=True))
        assert traces.pop("time") == pytest.approx(animal.time)
        assert not identify_neurons(list(traces))[0]
        missing_columns = np.flatnonzero(~animal.mask.any(axis=0))
        expected_columns = [*missing_columns, *range(10, 302)]
        assert list(traces) == [f"{cells[column]} (inferred)" for column in expected_columns]
        assert np.isfinite(list(traces.values())).all()
        assert traces["RIML (inferred)"].std() > 0.01
        for column in missing_columns:
            expected = np.load("expected.npz")[animal.id][:, column]
            assert traces[f"{cells[column]} (inferred)"] == pytest.approx(expected, abs=1e-4)
            compared_count += 1
    assert compared_count > 0

    accuracy = read_accuracy_rows()
    assert len(accuracy) == 302
    assert accuracy["AVAL"]["r2"] == f"{result.breakdown['neuron']['AVAL']['r2']:.3f}"
    assert accuracy["RMDR"]["r2"] == f"{result.breakdown['class']['RMD']['r2']:.3f}"
    assert accuracy["RIML"]["r2"] == ""
    assert accuracy["RIML"]["basis"] == "untested"


def test_recorded_traces_that_the_build_excluded_are_not_inferred():
    neurons = ["AVAL", "AVAR", "RIML", "RID"]
    recordings = [make_recording(f"w{index}", neurons, index, frames=60) for index in range(4)]
    recordings.append(make_recording("extra", [*neurons, "vb02", "AIBL", "AIBL"], 9, frames=60))
    writer.save_benchmark(preprocess(recordings, "test"), Path("data"))
    stdout = run_cli("infer", "fill", "out", "--data", "data", "--model", "linear").stdout
    assert "1 traces of VB2 were recorded" in stdout
    assert "VB2 were recorded" in Path("out/README.txt").read_text()
    header = Path("out/extra.inferred.csv").read_text().splitlines()[0]
    assert "VB2 (inferred)" not in header
    assert "AIBL (inferred)" in header  # its two columns are ambiguous, so it has no recording
    assert "VB2 (inferred)" in Path("out/w0.inferred.csv").read_text()
    accuracy = read_accuracy_rows()
    assert "recorded in 1 of the animals" in accuracy["VB2"]["basis"]
    assert accuracy["VB3"]["basis"] == "untested"
