"""Test `check`, debug runs, and the fits in the run cache."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from helpers.support import MODELS, list_run_files, run_cli, run_cli_error, run_cli_json

import wormbench
from wormbench import Result, WormbenchError

MODEL = """
import os, threading
import numpy as np

class UserModel:
    factor = 0.1

    def fit(self, train):
        self.factor = 0.5 + len(list(train)) / 100 + train.fold / 10 + train.seed
        with open(train.workdir / "fits", "a") as log:
            print(os.getpid(), file=log)
        {fit}

    def predict(self, x, mask):
        return {predict}

class IncompleteStateModel(UserModel):
    def save_state(self):
        return {{"factor": np.array(self.factor)}}

    def load_state(self, arrays):
        pass
"""


def write_model(fit="pass", predict="self.factor * x"):
    Path("user_model.py").write_text(MODEL.format(fit=fit, predict=predict))
    return "user_model.py:UserModel"


def test_check_needs_no_data_and_leaves_no_run():
    assert "later frames were cut off" in run_cli("check", write_model()).stdout
    assert not list_run_files("run.json")


@pytest.mark.parametrize(
    ("name", "statements", "message"),
    [
        ("UserModel", {"predict": "x.T"}, "must return"),
        ("UserModel", {"predict": "x - x.mean(axis=0)"}, "looks ahead"),
        ("UserModel", {"fit": "self.trainer = threading.Lock()"}, "self.trainer.*save_state"),
        ("IncompleteStateModel", {}, "predictions change after it is saved and loaded"),
    ],
)
def test_check_reports_each_defect(small_benchmark, name, statements, message):
    write_model(**statements)
    with pytest.raises(WormbenchError, match=message):
        wormbench.check(f"user_model.py:{name}", small_benchmark)


@pytest.mark.parametrize(
    ("task", "model"), [("rollout", "var-noise"), ("classify", "majority"), ("infer", "linear")]
)
def test_check_works_in_every_task(task, model):
    assert wormbench.task(task).check(model)["saving"].startswith("passed")


def test_module_in_training_mode_is_named(small_benchmark):
    fit = "import torch; self.net = torch.nn.BatchNorm1d(len(train.neurons))"
    model = write_model(fit, "self.net(__import__('torch').tensor(x))")
    with pytest.raises(WormbenchError, match=r"self\.net answered in training mode.*\.eval\(\)"):
        wormbench.check(model, small_benchmark)


def test_debug_runs_in_process_and_is_never_checked(small_benchmark):
    original_path = list(sys.path)
    result = wormbench.run(write_model(), small_benchmark, folds=[0, 1], debug=True)
    assert [path.read_text() for path in list_run_files("*/*/fits")] == [f"{os.getpid()}\n"] * 2
    assert (result.status, result.provenance.shown) == ("self-reported", None)
    assert "user_model" not in sys.modules and sys.path == original_path
    assert wormbench.load_model(result, 1).factor == pytest.approx(0.68)
    with pytest.raises(ZeroDivisionError):
        wormbench.run(write_model(fit="1 / 0"), small_benchmark, debug=True)


def test_breakpoint_and_print_work_in_the_command(small_dataset_path):
    model = write_model(fit="print('hello'); breakpoint()")
    options = ("--data", small_dataset_path, "--folds", 0, "--debug")
    stdout = run_cli("run", model, *options, input="p len(train) * 111\nc\n").stdout
    assert "hello" in stdout and "(Pdb) 888" in stdout and "self-reported" in stdout


@pytest.mark.parametrize("fault", ["x - x.mean(axis=0)", "1 / 0"])
def test_corrected_predict_reuses_the_fit(small_benchmark, small_dataset_path, fault):
    failure = run_cli_error(
        "run", write_model(predict=fault), "--data", small_dataset_path, "--folds", 0
    )
    name = re.search(r"add: --fits (\S+)", failure)[1]
    result = wormbench.run(write_model(), small_benchmark, folds=[0], fits=name)
    assert len(list_run_files("*/*/fits")) == 1 and result.status == "self-reported"
    expected = wormbench.score(
        {a.id: 0.58 * a.x for a in small_benchmark.split(0)[1]}, small_benchmark, partial=True
    )
    assert result.per_unit == pytest.approx(expected.per_unit)
    with pytest.raises(WormbenchError, match="differs from this run in its data"):
        wormbench.run(write_model(), small_benchmark, folds=[0], fits=name, validate=True)


def test_load_model_returns_each_folds_fit_with_its_original_code(small_benchmark):
    options = {"probes": False, "folds": [0, 2]}
    first = wormbench.run(write_model(), small_benchmark, seeds=2, **options)
    second = wormbench.run(write_model(predict="-self.factor * x"), small_benchmark, **options)
    second.save("second.json")
    Path("user_model.py").unlink()
    ones = np.ones(1)
    run_directory = list_run_files("run.json")[0].parents[1] / first.provenance.run
    load_arguments = [(first, 2), ("second.json", 2), (run_directory, 0), (first, 0, 1)]
    predictions = [
        wormbench.load_model(*arguments).predict(ones, ones)[0] for arguments in load_arguments
    ]
    assert predictions == pytest.approx([0.78, -0.78, 0.58, 1.58])
    with pytest.raises(WormbenchError, match=r"no fit of fold 1\. It has fold0, fold2"):
        wormbench.load_model(first, 1)
    with pytest.raises(WormbenchError, match="has seed 0, not 7"):
        wormbench.load_model(first, seed=7)

    metadata = json.loads((run_directory / "run.json").read_text())
    metadata["trained_on"]["image"] = True
    (run_directory / "run.json").write_text(json.dumps(metadata))
    with pytest.raises(WormbenchError, match="ran in a container"):
        wormbench.load_model(first)


def test_runs_are_listed_and_pruned(small_benchmark):
    runs = [
        wormbench.Run(f"{MODELS}:ScalingModel", settings={"factor": f}) for f in (0.5, 0.6, 0.7)
    ]
    results = wormbench.run_all(runs, small_benchmark, folds=[0], probes=False)
    old, active, new = (result.provenance.run for result in results)
    root = list_run_files("run.json")[0].parents[1]
    os.utime(root / old / "run.json", (0, 0))
    assert "Say which runs" in run_cli_error("runs", "prune")
    with FileLock(root / active / ".lock"):
        states = {run["name"]: run["state"] for run in run_cli_json("runs", "list")}
        assert states == {old: "finished", active: "running", new: "finished"}
        assert [run["name"] for run in run_cli_json("runs", "prune", "--older-than", 30)] == [old]
        assert [run["name"] for run in run_cli_json("runs", "prune", "--all")] == [new]
    assert [path.name for path in root.iterdir()] == [active]
    with pytest.raises(WormbenchError, match="may have been pruned"):
        wormbench.load_model(new)


def test_merge_names_the_file_that_differs_and_ignores_the_others(small_benchmark):
    model = write_model(fit="import helper")

    def run_fold(fold, **files):
        for name, text in files.items():
            Path(f"{name}.py").write_text(text)
        return wormbench.run(model, small_benchmark, folds=[fold], probes=False)

    first = run_fold(0, helper="A = 1", plots="B = 1")
    assert len(wormbench.merge([first, run_fold(1, plots="B = 22")], partial=True).per_unit) == 4
    with pytest.raises(WormbenchError, match=r"helper\.py"):
        wormbench.merge([first, run_fold(1, helper="A = 22")], partial=True)


def test_result_loads_by_reference_name():
    for name, task in [("published/gnn_none", "forecast"), ("baseline/mlp-spatial", "classify")]:
        assert Result.load(name) == wormbench.task(task).references()[name]
    with pytest.raises(WormbenchError, match="neither a file nor a reference"):
        Result.load("baseline/nothing")
