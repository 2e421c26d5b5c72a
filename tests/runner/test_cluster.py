"""Test runs on a real dask scheduler, whose loopback workers have separate caches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from helpers.support import (
    MODELS,
    list_run_files,
    read_snippets,
    run_cli_error,
    run_cli_json,
    run_python,
    start_cli,
    wait_until,
)


@pytest.fixture
def cluster(tmp_path):
    """Yield the scheduler's address, and a function that starts a worker."""
    workers = []
    with (
        LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as scheduler,
        Client(scheduler) as client,
    ):

        def start_worker(*options):
            directory = tmp_path / f"worker{len(workers)}"
            directory.mkdir()
            command = [
                sys.executable,
                "-m",
                "distributed.cli.dask_worker",
                scheduler.scheduler_address,
            ]
            command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", *options]
            environment = os.environ | {"WORMBENCH_CACHE": str(directory / "cache")}
            workers.append(subprocess.Popen(command, cwd=directory, env=environment))
            client.wait_for_workers(len(workers), timeout=60)
            return workers[-1], directory

        yield scheduler.scheduler_address, start_worker
        for worker in workers:
            worker.kill()
            worker.wait()


def test_a_run_survives_a_killed_worker_and_scores_the_same(cluster, small_dataset_path):
    address, start_worker = cluster
    killed_worker, worker_directory = start_worker()
    start_worker()
    command = (
        "run",
        f"{MODELS}:SlowModel",
        "--set",
        "seed=3",
        "--folds",
        "0,1,2",
        "--data",
        small_dataset_path,
    )
    process = start_cli(*command, "--scheduler", address, "--json")
    wait_until(lambda: list(worker_directory.glob("cache/runs/*/*/checkpoints/started-*")))
    killed_worker.kill()
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert not list_run_files("*/*/started-*") and len(list_run_files("fold*/fit.log")) == 3
    result = json.loads(output)
    assert result["status"] == "checked"
    assert result["per_unit"] == pytest.approx(run_cli_json(*command)["per_unit"], abs=1e-6)


def test_gpu_jobs_run_on_gpu_workers_and_failures_are_reported(cluster, small_dataset_path):
    address, start_worker = cluster
    _, cpu_directory = start_worker()
    options = ("--scheduler", address, "--data", small_dataset_path, "--folds", "0,1")
    gpu_command = ("run", f"{MODELS}:InputLoggingModel", "--set", "device=cuda", *options)
    assert "--resources GPU=1" in run_cli_error(*gpu_command)
    _, gpu_directory = start_worker("--resources", "GPU=1")
    assert run_cli_json(*gpu_command)["provenance"]["device"] == "cuda"
    assert not list(cpu_directory.rglob("inputs.json"))
    assert len(list(gpu_directory.rglob("inputs.json"))) == 2
    assert "looks ahead" in run_cli_error("run", f"{MODELS}:LookaheadModel", *options)
    streaming_command = ("run", f"{MODELS}:StreamingMovingAverageModel", *options)
    assert (
        run_cli_json(*streaming_command)["per_unit"]
        == run_cli_json(*streaming_command[:2], *options[2:])["per_unit"]
    )
    gnn = ("run", "gnn", "--set", "epochs=1", "--data", small_dataset_path, "--folds", 0, "--fresh")
    gnn += ("--no-probes",)
    remote = run_cli_json(*gnn, "--scheduler", address)
    assert remote["per_unit"] == pytest.approx(run_cli_json(*gnn)["per_unit"], abs=1e-6)


def test_scheduler_without_workers_is_reported(cluster, small_dataset_path):
    command = ("run", "ridge", "--scheduler", cluster[0], "--data", small_dataset_path)
    error = run_cli_error(*command, "--time-limit", 3)
    assert "Waiting for one: dask worker" in error and "has had no workers for 3 s" in error


def test_documented_slurm_snippet_runs_with_fake_commands(small_dataset_path, monkeypatch):
    """The fake sbatch runs jobs on this machine, without a GPU. The first job is killed."""
    Path("user_model.py").write_text(
        "import os, signal\nclass UserModel:\n"
        "    def fit(self, train):\n"
        "        if not os.path.exists('ended'):\n"
        "            os.mkdir('ended'), os.killpg(int(os.environ['JOB']), signal.SIGKILL)\n"
        "    def predict(self, x, mask): return x\n"
    )
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "1s")
    fake_commands = {
        "sbatch": 'cp "$1" job$$.sh; setsid bash -c "JOB=\\$\\$ exec bash job$$.sh" '
        '>/dev/null 2>&1 & echo "job $!"',
        "scancel": 'kill -- "-$1"',
    }
    for name, script in fake_commands.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    ((_, _, code),) = read_snippets("docs/running.md", "slurm")
    loopback = 'interface="lo", scheduler_options={"dashboard_address": "127.0.0.1:0"}, cores='
    local = '"--dashboard-address", "127.0.0.1:0", "--resources"'
    changes = {"cores=": loopback, '"--resources"': local, "jobs=5": "jobs=1"}
    changes['"gnn"'] = '"user_model.py:UserModel", folds=[0]'
    for old, new in changes.items():
        code = code.replace(old, new)
    assert run_python(f"{code}print(result.status)", timeout=300).split() == ["checked"]
    assert all("#SBATCH -t 08:00:00" in job.read_text() for job in Path().glob("job*.sh"))
    assert len(list(Path().glob("job*.sh"))) == 2
