"""Test the selection and sharing of GPUs, with fake devices. No CUDA code runs here."""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.support import list_run_files
from packaging.requirements import Requirement

import wormbench
from wormbench import WormbenchError
from wormbench.runner import environment, options
from wormbench.runner.prepared_model import PreparedModel
from wormbench.runner.sandbox import docker
from wormbench.runner.sandbox.local import LocalSandbox

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
# Compute capabilities.
V100 = (7, 0)
L4 = (8, 9)
H100 = (9, 0)
FUTURE = (13, 0)

# GPU 5 is a V100. Each fit waits for another, so the run ends only if two run concurrently.
FAKE_GPU_MODEL = f"""
import os, pathlib, time, torch

gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: len(gpus)
torch.cuda.get_device_capability = lambda index: {V100} if gpus[index] == "5" else {H100}
torch.cuda.get_arch_list = lambda: {CUDA_13}

class UserModel:
    def fit(self, train):
        print(*gpus, train.device)
        os.mkdir(f"../started{{train.fold}}")
        while len(list(pathlib.Path("..").glob("started*"))) < 2:
            time.sleep(0.01)

    def predict(self, x, mask):
        return x
"""


def install_fake_torch(monkeypatch, *gpus, architectures=CUDA_13):
    cuda = SimpleNamespace(
        is_available=lambda: bool(gpus),
        device_count=lambda: len(gpus),
        get_device_capability=gpus.__getitem__,
        get_device_name=lambda index: "old GPU",
        get_arch_list=lambda: architectures,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, __version__="2"))


@pytest.mark.parametrize(
    ("gpus", "architectures", "expected"),
    [
        ([], [], "cpu"),
        ([V100], CUDA_13, "cpu"),
        ([V100], ["sm_70", "sm_90"], "cuda"),
        ([V100, L4], CUDA_13, "cuda:1"),
        ([FUTURE], CUDA_13, "cuda"),
        ([FUTURE], CUDA_13[:-1], "cpu"),
        ([H100], ["gfx90a"], "cuda"),
    ],
)
def test_auto_skips_a_gpu_that_torch_has_no_kernels_for(monkeypatch, gpus, architectures, expected):
    install_fake_torch(monkeypatch, *gpus, architectures=architectures)
    assert environment.select_device("auto") == expected


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        ([], "cuda", "finds no GPU"),
        ([H100], "cuda:1", "finds no such GPU"),
        ([V100], "cuda", "cannot use the old GPU"),
        ([H100, V100], "cuda:1", "cannot use the old GPU"),
    ],
)
def test_requested_gpu_is_never_replaced(monkeypatch, gpus, device, message):
    install_fake_torch(monkeypatch, *gpus)
    with pytest.raises(WormbenchError, match=message):
        environment.select_device(device)


def test_folds_are_distributed_over_the_usable_visible_gpus(small_benchmark, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,GPU-a1")
    monkeypatch.setattr(options, "count_cpus", lambda: 8)
    Path("user_model.py").write_text(FAKE_GPU_MODEL)
    wormbench.run(
        "user_model.py:UserModel", small_benchmark, folds=[0, 1], probes=False, time_limit=120
    )
    assignments = Counter(
        log.read_text().splitlines()[-1] for log in list_run_files("fold*/fit.log")
    )
    assert assignments == {"3 cuda": 1, "GPU-a1 cuda": 1}


@pytest.mark.parametrize(
    ("description", "libraries", "expected"),
    [
        ({"device": "cpu", "gpus": []}, [], 5),
        ({"device": "cuda", "gpus": [0]}, [], 1),
        ({"device": "cuda", "gpus": [0, 1, 3]}, [], 3),
        ({"device": "cpu", "gpus": []}, ["jax"], 1),
    ],
)
def test_gpu_count_limits_concurrency_only_for_gpu_models(
    monkeypatch, description, libraries, expected
):
    monkeypatch.setattr(options, "count_cpus", lambda: 8)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    entries = [SimpleNamespace(kind="library", name=name) for name in libraries]
    model = PreparedModel({"device": "auto"}, LocalSandbox(), description, entries)
    assert options.RunOptions().get_concurrency(5, len(model.gpu_indices)) == expected


def test_container_requests_only_the_visible_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert docker.build_gpu_request().count == -1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-b2, GPU-a1,-1,0")
    request = docker.build_gpu_request()
    assert (request.count, request.device_ids) == (0, ["MIG-b2", "GPU-a1"])
    for value in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        with pytest.raises(WormbenchError, match="hides every GPU"):
            docker.build_gpu_request()


@pytest.mark.parametrize(
    ("cuda", "build", "expected"),
    [
        (False, None, ["", "+cpu", "+cu126"]),
        (True, None, ["", "+cu126"]),
        (True, "cu126", ["+cu126"]),
    ],
)
def test_image_pins_the_installed_torch_release_in_a_matching_build(
    monkeypatch, cuda, build, expected
):
    monkeypatch.setattr(docker, "version", lambda library: "2.13.0+cpu")
    allowed = Requirement(docker.build_torch_requirement(cuda, build)).specifier
    assert [tag for tag in ("", "+cpu", "+cu126") if f"2.13.0{tag}" in allowed] == expected
    assert "2.14.0" not in allowed
