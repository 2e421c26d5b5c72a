"""Calls into each dependency, which `make test-oldest` repeats at the lowest allowed versions."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from helpers.hub_server import serve_hub
from helpers.support import make_recording, run_cli, run_python, write_flavell

from wormbench.worms.build.pipeline import read_recordings

LOAD_AND_EVALUATE_SCRIPT = """
import datasets, docker, evaluate, remfile, sys, wormbench
animal = datasets.load_dataset(sys.argv[1], "fold0").with_format("numpy")["test"][0]
x, mask = animal["x"], animal["mask"]
metric = evaluate.load(wormbench.metric_path())
metric.add(prediction=x, reference=x, mask=mask, animal=animal["animal"])
print(metric.compute()["r2"])
"""


def test_datasets_and_evaluate_read_a_built_dataset(small_dataset_path):
    assert float(run_python(LOAD_AND_EVALUATE_SCRIPT, small_dataset_path)) == 1


def test_hub_client_publishes_and_changes_visibility(small_dataset_path, monkeypatch, tmp_path):
    command = ("publish", "lab", "--data", small_dataset_path, "--name", "toy")
    with serve_hub(monkeypatch, tmp_path) as hub:
        run_cli(*command)
        assert hub.private["spaces/lab/toy"] and len(hub.volumes["spaces/lab/toy"]) == 2
        run_cli(*command, "--public")
        assert not hub.private["spaces/lab/toy"] and not hub.private["datasets/lab/toy"]


def test_each_reader_library_reads_a_recording():
    Path("lab").mkdir()
    expected = {
        name: make_recording(name, ["AVAL", "RID"], seed) for seed, name in enumerate("abc")
    }
    labels = {"1": {"label": "AVAL"}, "2": {"label": "RID"}}
    write_flavell(expected["a"], Path("lab"), labels, "labels.json")
    excel = expected["b"]
    frame = pd.DataFrame(excel.traces, pd.Index(excel.time, name="time"), excel.labels)
    frame.to_excel("lab/b.xlsx")
    matlab = expected["c"]
    variables = {"time": matlab.time, "traces": matlab.traces}
    scipy.io.savemat("lab/c.mat", variables | {"labels": np.array(matlab.labels, dtype=object)})
    recordings = read_recordings("lab")[0]
    assert sorted(recording.animal for recording in recordings) == list(expected)
    for recording in recordings:
        np.testing.assert_allclose(recording.traces, expected[recording.animal].traces, rtol=1e-6)
