"""Test that a result never mixes versions of code or inputs, and that a run cleans up."""

import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
from helpers.support import (
    MODELS,
    list_run_files,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
    start_cli,
    wait_until,
)

import wormbench
from wormbench import WormbenchError
from wormbench.runner import environment

# Fold 1 fails, or waits, until the test removes a marker file.
MODEL = """
import json, os, time
from pathlib import Path
import numpy as np

class UserModel:
    def fit(self, train):
        list(train)
        if train.fold == 1:
            assert not os.path.exists("broken")
            os.makedirs(f"../waiting{{os.getpid()}}")
            while os.path.exists("../hold"):
                time.sleep(0.02)
        {read_statement}
    def predict(self, x, mask):
        return self.factor * x
"""
# The statement with which `fit` reads its factor, and a function that changes that input.
INPUTS = {
    "config": (
        "self.factor = json.load(open('config.json'))",
        lambda value: Path("config.json").write_text(str(value)),
    ),
    "helper": (
        "from helper import FACTOR; self.factor = FACTOR",
        lambda value: Path("helper.py").write_text(f"FACTOR = {value}"),
    ),
    "checkpoint": (
        "self.factor = np.load(f'fold{train.fold}.npy')",
        lambda value: [np.save(f"fold{fold}.npy", np.float32(value)) for fold in (0, 1)],
    ),
}
FROM_ENVIRONMENT = "self.factor = float(os.environ['FACTOR'])"


@pytest.fixture
def command(small_dataset_path):
    return (
        "run",
        "user_model.py:UserModel",
        "--folds",
        "0,1",
        "--jobs",
        "1",
        "--data",
        str(small_dataset_path),
    )


@pytest.fixture
def assert_scores(small_benchmark):
    def assert_result_matches(record, factor):
        expected = wormbench.score(
            make_scaled_predictions(small_benchmark, factor), small_benchmark
        ).per_unit
        assert record["status"] == "checked" and len(record["per_unit"]) == 4
        assert record["per_unit"] == pytest.approx(
            {unit: expected[unit] for unit in record["per_unit"]}
        )

    return assert_result_matches


def write_model(read_statement):
    Path("user_model.py").write_text(MODEL.format(read_statement=read_statement))


def list_waiting_fits():
    return list(Path("..").glob("waiting*"))


@pytest.mark.parametrize("kind", INPUTS)
def test_changed_input_is_never_mixed_with_finished_folds(kind, command, assert_scores):
    read_statement, change_input = INPUTS[kind]
    write_model(read_statement)
    change_input(0.1)
    Path("broken").touch()
    assert "fold 1" in run_cli_error(*command)
    Path("broken").unlink()
    change_input(0.75)
    process = run_cli(*command, "--resume", "--json")
    assert "has changed" in process.stderr
    assert_scores(json.loads(process.stdout), 0.75)


def test_only_the_printed_command_reuses_a_users_folds(command, assert_scores, monkeypatch):
    write_model(FROM_ENVIRONMENT)
    monkeypatch.setenv("FACTOR", "0.1")
    Path("broken").touch()
    resume_command = shlex.split(
        run_cli_error(*command).split("To finish the run: ")[1].splitlines()[0]
    )
    assert resume_command == ["wormbench", *command, "--resume"]
    Path("broken").unlink()
    monkeypatch.setenv("FACTOR", "0.75")
    assert_scores(run_cli_json(*command), 0.75)
    monkeypatch.setenv("FACTOR", "0.1")
    process = run_cli(*resume_command[1:], "--json")
    assert "Reusing 1 finished" in process.stderr
    assert_scores(json.loads(process.stdout), 0.1)


@pytest.mark.parametrize("kind", INPUTS)
def test_file_modified_during_a_run_fails_it_and_is_named(kind, command):
    read_statement, change_input = INPUTS[kind]
    write_model(read_statement)
    change_input(0.1)
    Path("../hold").touch()
    process = start_cli(*command)
    wait_until(list_waiting_fits)
    change_input(0.75)
    Path("../hold").unlink()
    output, error = process.communicate(timeout=120)
    name = {"config": "config.json", "helper": "helper.py", "checkpoint": "fold0.npy"}[kind]
    assert (process.returncode, output) == (2, "") and f"{name} changed while" in error
    assert "--resume" not in error


def test_model_file_may_be_edited_during_a_run(command, assert_scores):
    write_model("self.factor = 0.75")
    Path("../hold").touch()
    process = start_cli(*command, "--json")
    wait_until(list_waiting_fits)
    write_model("self.factor = 0.1")
    Path("../hold").unlink()
    assert_scores(json.loads(process.communicate(timeout=120)[0]), 0.75)


def test_concurrent_runs_use_separate_directories(command, assert_scores, monkeypatch):
    write_model(FROM_ENVIRONMENT)
    Path("../hold").touch()
    runs = {}
    for factor in (0.1, 0.75):
        monkeypatch.setenv("FACTOR", str(factor))
        runs[factor] = start_cli(*command, "--json")
    wait_until(lambda: len(list_waiting_fits()) == 2)
    Path("../hold").unlink()
    for factor, process in runs.items():
        output, stderr = process.communicate(timeout=120)
        assert_scores(json.loads(output), factor)
        run_directory = Path(stderr.split("weights and logs are in ")[1].strip())
        assert safetensors.numpy.load_file(run_directory / "fold1/state.safetensors")
    assert len(list_run_files("run.json")) == 2


def test_upgraded_plugin_is_not_resumed(command, assert_scores, monkeypatch):
    def install_plugin(factor):
        metadata = Path("site-packages/user_model-1.dist-info")
        metadata.mkdir(parents=True, exist_ok=True)
        (metadata / "METADATA").write_text("Name: user-model\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(
            "[wormbench.models]\nuser_model = user_model:UserModel\n"
        )
        Path("site-packages/user_model.py").write_text(
            MODEL.format(read_statement=f"self.factor = {factor}")
        )

    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").resolve()), prepend=os.pathsep)
    command = ("run", "user_model", *command[2:])
    install_plugin(0.1)
    Path("broken").touch()
    assert "fold 1" in run_cli_error(*command)
    Path("broken").unlink()
    install_plugin(0.75)
    assert_scores(run_cli_json(*command, "--resume"), 0.75)


def test_baseline_is_refitted_for_another_harness_or_library(small_benchmark, monkeypatch, capsys):
    def is_reused():
        result = wormbench.run("persistence", small_benchmark, folds=[0], probes=False)
        assert result.provenance.libraries["numpy"] == np.__version__
        assert result.provenance.harness == environment.compute_harness_digest()
        return "Reusing" in capsys.readouterr().err

    assert [is_reused(), is_reused()] == [False, True]
    Path("more/other-2.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(Path("more").resolve())
    assert [is_reused(), is_reused()] == [False, True]
    for module in ("run", "environment"):
        monkeypatch.setattr(f"wormbench.runner.{module}.compute_harness_digest", lambda: "edited")
    assert not is_reused()


READ_STATEMENTS = {
    "wormbench": "import wormbench; wormbench.load()",
    "datasets": "import datasets; datasets.load_dataset(os.environ['WORMBENCH_DATA'], 'fold0')",
    "arrays": "np.load(next(Path(os.environ['WORMBENCH_DATA']).glob('data/*/arrays.npz')))",
    "export": "np.load('export/benchmark.npz')",
    "caught": "exec('try: np.load(\"export/benchmark.npz\")\\nexcept Exception: pass')",
}


@pytest.mark.parametrize("method", READ_STATEMENTS)
def test_model_cannot_open_the_benchmark(method, small_benchmark, small_dataset_path, monkeypatch):
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    wormbench.export("export", small_benchmark)
    write_model(f"{READ_STATEMENTS[method]}; self.factor = 0.7")
    with pytest.raises(WormbenchError, match="holds the benchmark's test data"):
        wormbench.run("user_model.py:UserModel", small_benchmark, folds=[0])


def test_class_that_captures_the_benchmark_is_rejected(small_benchmark):
    class ClosureModel:
        def fit(self, train):
            self.x = small_benchmark.animals[0].x

    with pytest.raises(WormbenchError, match="holds test data"):
        wormbench.run(ClosureModel, small_benchmark)


def test_files_that_a_model_reads_are_recorded(small_benchmark):
    np.savez("weights.npz", factor=0.7)
    write_model("self.factor = np.load('weights.npz')['factor']")
    result = wormbench.run("user_model.py:UserModel", small_benchmark, folds=[0])
    assert set(result.provenance.files) == {"user_model.py", "weights.npz"}
    assert result.status == "checked" and not result.provenance.unknown_training


def test_fit_that_never_reads_its_data_is_marked(small_benchmark):
    result = wormbench.run(f"{MODELS}:ScalingModel", small_benchmark, folds=[0], probes=False)
    assert result.provenance.unknown_training and "cannot know" in result.notes[-1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "time limit"])
def test_no_process_or_temporary_file_outlives_a_run(
    small_dataset_path, stop, tmp_path, monkeypatch
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    limit = ("--time-limit", 8) if stop == "time limit" else ()
    process = start_cli(
        "run", f"{MODELS}:GilHoldingModel", "--folds", 0, "--data", small_dataset_path, *limit
    )
    wait_until(
        lambda: any("holding the GIL" in log.read_text() for log in list_run_files("fold0/fit.log"))
    )
    processes = psutil.Process(process.pid).children(recursive=True)
    assert sum(process.name() == "sleep" for process in processes) == 2
    assert list(scratch.rglob("leftover*"))
    if not limit:
        process.send_signal(stop)
    message = process.communicate(timeout=60)[1]
    wait_until(lambda: not any(map(is_alive, processes)) and not any(scratch.iterdir()), 30)
    assert stop == signal.SIGKILL or "--resume" in message
    assert process.returncode == {signal.SIGKILL: -9, "time limit": 2}.get(stop, 130)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
