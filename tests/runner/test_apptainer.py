"""Test runs under a real Apptainer, in a small image that Docker builds. See `.ci/run`."""

import hashlib
import json
import os
import shlex
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from helpers.support import (
    MODELS,
    ROOT,
    list_run_files,
    read_snippets,
    require_or_skip,
    run_cli_error,
    run_cli_json,
    run_shell,
    start_cli,
    wait_until,
)

from wormbench.runner.sandbox.docker import build_image

pytestmark = pytest.mark.xdist_group("apptainer")

TAG = "wormbench-small:latest"
PACKAGES = ("wormbench", "numpy", "safetensors", "cloudpickle", "lazy_loader")
DOCKERFILE = """
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY site-packages /site-packages
ENV PYTHONPATH=/site-packages
ENTRYPOINT ["python3", "-m", "wormbench.runner.worker"]
"""
SANDBOX_REPORT_MODEL = """
import json, os, pathlib

class UserModel:
    def __init__(self, paths):
        self.paths = paths

    def fit(self, train):
        status = pathlib.Path("/proc/self/status").read_text()
        print(json.dumps({
            "visible_paths": [path for path in self.paths if os.path.exists(path)],
            "routes": len(pathlib.Path("/proc/net/route").read_text().splitlines()) - 1,
            "capabilities": int(status.partition("CapEff:")[2].split()[0], 16),
            "variables": [os.environ.get(name) for name in ("OMP_NUM_THREADS", "HOST_VARIABLE")],
            "few_processes": sum(map(str.isdigit, os.listdir("/proc"))) < 5,
        }))
        for directory in ("/tmp", "/dev/shm", pathlib.Path.home()):
            pathlib.Path(directory, "left-by-fit").touch()

    def predict(self, x, mask):
        for directory in ("/tmp", "/dev/shm", pathlib.Path.home()):
            assert not pathlib.Path(directory, "left-by-fit").exists()
        return 0.7 * x
"""


@pytest.fixture(scope="module")
def sif(tmp_path_factory, small_dataset_path):
    base = os.environ.get("WORMBENCH_TEST_BASE_IMAGE")
    require_or_skip(
        shutil.which("apptainer") and base, "this needs apptainer and WORMBENCH_TEST_BASE_IMAGE"
    )
    directory = tmp_path_factory.mktemp("image")
    for package in (Path(find_spec(name).origin).parent for name in PACKAGES):
        for source in (package, *package.parent.glob(f"{package.name}.libs")):
            ignore_tests = shutil.ignore_patterns("tests")
            shutil.copytree(source, directory / "site-packages" / source.name, ignore=ignore_tests)
    shutil.copy(ROOT / "docker/template/model.py", directory / "site-packages")
    (directory / "Dockerfile").write_text(DOCKERFILE)
    build_image(directory, TAG, {"BASE_IMAGE": base}, offline=True)
    file = tmp_path_factory.mktemp("sif") / "my model.sif"
    ((_, _, code),) = read_snippets("docs/running.md", "apptainer")
    code = code.replace("wormbench-model:latest", TAG).replace("model.sif", shlex.quote(str(file)))
    code = code.replace("build", "build --mksquashfs-args='-noD -noF'")  # no compression
    variables = {
        "APPTAINER_CACHEDIR": directory / "apptainer",
        "WORMBENCH_CACHE": directory / "cache",
    }
    exports = "".join(
        f"export {name}={shlex.quote(str(path))}\n" for name, path in variables.items()
    )
    run_shell(f"{exports}{code.rstrip()} --folds 0 --data {shlex.quote(str(small_dataset_path))}")
    yield file
    file.unlink()
    shutil.rmtree(directory)


def compute_image_digest(file):
    return "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest()


def test_model_is_verified_and_sees_no_host_resource(
    sif, small_dataset_path, tmp_path, monkeypatch
):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes").touch()
    Path("user_model.py").write_text(SANDBOX_REPORT_MODEL)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    # A cluster's module sets such variables to mount its filesystems.
    for name in (
        "APPTAINER_BIND",
        "SINGULARITY_BINDPATH",
        "APPTAINERENV_HOST_VARIABLE",
        "HOST_VARIABLE",
    ):
        monkeypatch.setenv(name, str(small_dataset_path))
    paths = [
        small_dataset_path,
        Path("user_model.py").resolve(),
        tmp_path / "home/notes",
        "/site-packages",
    ]
    command = ("run", "user_model.py:UserModel", "--set", f"paths={json.dumps(paths, default=str)}")
    result = run_cli_json(*command, "--image", sif, "--folds", 0, "--data", small_dataset_path)
    assert (result["status"], result["provenance"]["image"]) == (
        "verified",
        compute_image_digest(sif),
    )
    assert json.loads(list_run_files("fold0/fit.log")[0].read_text().splitlines()[-1]) == {
        "visible_paths": ["/site-packages"],
        "routes": 0,
        "capabilities": 0,
        "variables": ["1", None],
        "few_processes": True,
    }
    local = run_cli_json(
        "run", f"{MODELS}:ScalingModel", "--folds", 0, "--data", small_dataset_path
    )
    assert result["per_unit"] == local["per_unit"]


def test_image_uri_is_pulled_and_pinned_by_digest(sif, small_dataset_path, monkeypatch):
    """A fake command handles `pull`, so no registry is needed. The real one does the rest."""
    real_command = shutil.which("apptainer")
    Path("apptainer").write_text(
        f'#!/bin/sh\n[ "$2" = pull ] || exec "{real_command}" "$@"\n'
        f'[ "$4" = docker://lab/model ] && exec cp "{sif}" "$3"\n'
        'echo "FATAL:   manifest unknown" >&2; exit 255\n'
    )
    Path("apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    command = (
        "run",
        f"{MODELS}:ScalingModel",
        "--folds",
        0,
        "--data",
        small_dataset_path,
        "--no-probes",
    )
    assert run_cli_json(*command, "--image", "docker://lab/model")["provenance"][
        "image"
    ] == compute_image_digest(sif)
    assert "manifest unknown" in run_cli_error(*command, "--image", "docker://lab/typo")
    shutil.rmtree(Path(os.environ["WORMBENCH_CACHE"], "images"))


def start_hanging_run(sif, data, *options):
    model = (f"{MODELS}:FailingModel", "--set", "failure=hang")
    process = start_cli("run", *model, "--image", sif, "--data", data, *options)
    wait_until(
        lambda: any("about to" in log.read_text() for log in list_run_files("fold1/fit.log"))
    )
    return process


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_leaves_no_process_or_temporary_file(
    sif, small_dataset_path, tmp_path, monkeypatch, stop
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    process = start_hanging_run(sif, small_dataset_path, "--folds", 1)
    processes = psutil.Process(process.pid).children(recursive=True)
    assert len(processes) > 3 and any(scratch.glob("*/tmp"))
    process.send_signal(stop)
    process.communicate(timeout=60)
    wait_until(lambda: not any(scratch.glob("*/tmp")), 30)
    wait_until(lambda: all(not p.is_running() or p.status() == "zombie" for p in processes[1:]), 30)


def test_image_rebuilt_during_a_run_is_rejected(sif, small_dataset_path):
    shutil.copy(sif, "copy.sif")
    Path("user_model.py").write_text(
        "import time\nclass UserModel:\n"
        "    def fit(self, train): print('fitting'); time.sleep(3)\n"
        "    def predict(self, x, mask): return x\n"
    )
    process = start_cli(
        "run",
        "user_model.py:UserModel",
        "--image",
        "copy.sif",
        "--folds",
        0,
        "--data",
        small_dataset_path,
    )
    wait_until(lambda: list_run_files("fold0/fit.log"))
    with Path("copy.sif").open("ab") as file:
        file.write(b"more")
    assert "copy.sif changed while the run was going" in process.communicate(timeout=120)[1]
    Path("copy.sif").unlink()


def test_invalid_images_are_explained(sif, small_dataset_path, monkeypatch):
    command = ("run", "ridge", "--data", small_dataset_path, "--image")
    assert "There is no file" in run_cli_error(*command, "typo.sif")
    Path("cut.sif").write_text("not an image")
    assert "format not recognized" in run_cli_error(*command, "cut.sif")
    monkeypatch.setenv("PATH", "")
    assert "module load apptainer" in run_cli_error(*command, sif)
