"""Test hosts that differ from this one, with fake nvidia-smi and apptainer commands."""

import os
from pathlib import Path

import pytest
from helpers.support import run_cli_error

from wormbench import WormbenchError
from wormbench.runner.sandbox import docker


def write_command(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)


@pytest.fixture(autouse=True)
def prepend_to_path(monkeypatch, isolated_directories):
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")


def test_docker_gets_the_uuids_of_the_visible_indices(monkeypatch):
    """As under Slurm, the job sees two of the host's GPUs, as indices 0 and 1."""
    arguments = "--query-gpu=uuid --format=csv,noheader"
    write_command("nvidia-smi", f'[ "$*" = "{arguments}" ] && printf "GPU-c2\\nGPU-d3\\n"')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-a0,0")
    assert docker.build_gpu_request().device_ids == ["GPU-d3", "GPU-a0", "GPU-c2"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(WormbenchError, match=r"must be below 2.*got 2"):
        docker.build_gpu_request()

    write_command("nvidia-smi", "exit 9")
    with pytest.raises(WormbenchError, match="nvidia-smi could not resolve"):
        docker.build_gpu_request()


def test_apptainers_usage_error_is_shown(small_dataset_path):
    message = 'Error for command "run": unknown flag: --no-eval'
    write_command("apptainer", f"echo '{message}' >&2; exit 1")
    Path("model.sif").touch()
    error = run_cli_error(
        "run", "persistence", "--image", "model.sif", "--data", small_dataset_path
    )
    assert "could not be started by Apptainer: unknown flag: --no-eval" in error
