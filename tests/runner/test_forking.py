"""Test that forked workers differ from new interpreters only in their start-up time."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers.support import list_run_files

import wormbench
from wormbench.runner import environment
from wormbench.runner.sandbox import local

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

MODEL = """
import json, os, sys, tempfile
import numpy as np
is_preloaded = {module_name!r} in sys.modules
{imports}
CALLS = []

class UserModel:
    def fit(self, train):
        CALLS.append("fit")
        report = {{"is_preloaded": is_preloaded, "scratch": tempfile.gettempdir()}}
        print(json.dumps(report | {extra_fields}))

    def predict(self, x, mask):
        assert "fit" not in sys.modules[__name__].CALLS
        return 0.7 * x
"""


def run_model(benchmark, imports, module_name, extra_fields="{}", **options):
    """Return the result, and the report that each fit printed."""
    source = MODEL.format(imports=imports, module_name=module_name, extra_fields=extra_fields)
    Path("user_model.py").write_text(source)
    earlier_logs = set(list_run_files("fold*/fit.log"))
    result = wormbench.run("user_model.py:UserModel", benchmark, **{"folds": [0, 1], **options})
    logs = sorted(set(list_run_files("fold*/fit.log")) - earlier_logs)
    return result, [json.loads(log.read_text().splitlines()[-1]) for log in logs]


def test_forks_share_only_libraries_and_give_the_same_result_as_spawned_workers(
    small_benchmark, monkeypatch
):
    forked, (first, second) = run_model(
        small_benchmark, "import scipy.fft", module_name="scipy.fft"
    )
    assert first["is_preloaded"] and second["is_preloaded"]
    assert first["scratch"] != second["scratch"]
    assert not Path(first["scratch"]).parent.exists()
    monkeypatch.setattr(local, "CAN_FORK", False)
    spawned, (first, _) = run_model(small_benchmark, "import scipy.fft", module_name="scipy.fft")
    assert not first["is_preloaded"] and (forked.status, forked.per_unit) == (
        "checked",
        spawned.per_unit,
    )
    for field_name in ("code", "files", "device"):
        assert getattr(forked.provenance, field_name) == getattr(spawned.provenance, field_name)
    assert forked.provenance.libraries.items() >= spawned.provenance.libraries.items()


def test_library_that_the_model_configures_or_shadows_is_not_preloaded(small_benchmark):
    imports = "os.environ['SCIPY_ARRAY_API'] = '1'\nimport scipy"
    _, (report,) = run_model(small_benchmark, imports, "scipy", folds=[0])
    assert not report["is_preloaded"]
    Path("optuna.py").write_text("IS_LOCAL = True")
    _, (report,) = run_model(small_benchmark, "from optuna import IS_LOCAL", "optuna", folds=[0])
    assert not report["is_preloaded"]


def test_library_that_starts_a_thread_is_never_forked(small_benchmark, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/optuna.py").write_text(
        "import threading\nhelper = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "helper.start()\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    result, (report,) = run_model(
        small_benchmark, "import optuna", "optuna", "{'alive': optuna.helper.is_alive()}", folds=[0]
    )
    assert (result.status, report["is_preloaded"], report["alive"]) == ("checked", False, True)


THREAD_FIELDS = """{"threads": [torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS,
    *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())],
    "sum": float((torch.ones(500, 500) @ torch.ones(500, 500)).sum() + np.sum(
        np.ones((500, 500)) @ np.ones((500, 500))))}"""


@pytest.mark.parametrize("limit", [None, "OMP_NUM_THREADS"])
def test_every_library_gets_the_jobs_cpu_count_or_the_users_limit(
    small_benchmark, monkeypatch, limit
):
    for name in environment.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if limit:
        monkeypatch.setenv(limit, "1")
    imports = "import numba, threadpoolctl, torch"
    _, (report,) = run_model(
        small_benchmark, imports, "torch", THREAD_FIELDS, folds=[0], probes=False
    )
    assert report["is_preloaded"] and report["sum"] == 2 * 500**3
    assert set(report["threads"]) == {1 if limit else environment.count_cpus()}


@pytest.mark.parametrize(
    ("groups", "files", "variables", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, {}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, {}, 3),
        ("0::/user/job", {"user/cpu.max": "400000 100000", "user/job/cpu.max": "max 1"}, {}, 4),
        ("3:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, {}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, {}, 64),
        ("", {}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "12"}, 6),
        ("", {}, {"NSLOTS": "", "NCPUS": "0"}, 64),
    ],
)
def test_cgroup_quota_or_scheduler_allocation_limits_the_cpu_count(
    monkeypatch, tmp_path, groups, files, variables, expected
):
    for name, text in {"membership": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(environment, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(environment, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name in environment.SCHEDULER_VARIABLES:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert environment.count_cpus() == expected
