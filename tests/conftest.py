import os

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "OMP_NUM_THREADS": "1",  # tests run in parallel
    "OPENBLAS_NUM_THREADS": "1",
    "NO_PROXY": "127.0.0.1,localhost",
}
os.environ.pop("WORMBENCH_DATA", None)
os.environ.pop("WORMBENCH_CLASSIFY_DATA", None)

import shutil
import tempfile
from importlib.util import find_spec

import pyarrow.parquet as pq
import pytest
from helpers.strict_mode import (
    pytest_make_collect_report,  # noqa: F401
    pytest_runtest_makereport,  # noqa: F401
)
from helpers.support import ROOT, SHARED, make_wide_table, require_or_skip, run_cli

import wormbench
from wormbench.tasks.rollout.writer import build_release
from wormbench.worms.build import pipeline
from wormbench.worms.storage import writer

HF_HOME = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = HF_HOME.name

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile(
        "quick", max_examples=40, derandomize=True, deadline=None, database=None
    )
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Start each test in an empty directory, with an empty cache."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("WORMBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def small_dataset_path(tmp_path_factory):
    """Build a dataset of ten simulated worms of 300 frames."""
    directory = tmp_path_factory.mktemp("data") / "wormbench-simulated"
    writer.save_benchmark(pipeline.build_benchmark("simulated", animals=10, frames=300), directory)
    return directory


@pytest.fixture(scope="session")
def small_benchmark(small_dataset_path):
    return wormbench.load(small_dataset_path)


@pytest.fixture(scope="session")
def five_class_dataset_path(tmp_path_factory):
    """Build six simulated worms with five neuron classes, so that infer has five folds."""
    from wormbench.worms.build.config import BuildConfig
    from wormbench.worms.build.preprocess import preprocess
    from wormbench.worms.sources.simulator import simulate

    neurons = ["AIBL", "AIBR", "AVAL", "AVAR", "AVEL", "AVER", "RID", "RMDDL", "RMDL", "RMDVR"]
    directory = tmp_path_factory.mktemp("data") / "few-simulated"
    recordings = simulate(neurons, animals=6, frames=300)
    writer.save_benchmark(preprocess(recordings, "simulation", BuildConfig(neurons)), directory)
    return directory


@pytest.fixture(scope="session")
def release_path(tmp_path_factory):
    """Build a rollout release of ten simulated sequences of 1,900 steps."""
    directory = tmp_path_factory.mktemp("release")
    pq.write_table(make_wide_table(), directory / "table.parquet")
    build_release(str(directory / "table.parquet"), directory / "release", simulated=True)
    return directory / "release"


@pytest.fixture(scope="session")
def shared():
    require_or_skip(SHARED.is_dir(), f"the real recordings are not in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def worm_dataset_path(tmp_path_factory):
    """Return the official dataset, from its recordings or ./wormbench, or else a simulated one."""
    directory = tmp_path_factory.mktemp("data") / "wormbench"
    if SHARED.is_dir():
        writer.save_benchmark(
            pipeline.build_benchmark(str(SHARED / "forecast/recordings")), directory
        )
    elif writer.contains_official_dataset(ROOT / "wormbench"):
        shutil.copytree(ROOT / "wormbench", directory)
    else:
        directory = directory.with_name("simulated")
        writer.save_benchmark(pipeline.build_benchmark("simulated"), directory)
    return directory


@pytest.fixture(scope="session")
def worm_benchmark(worm_dataset_path):
    return wormbench.load(worm_dataset_path)


@pytest.fixture(scope="session")
def official_dataset_path(worm_benchmark, worm_dataset_path):
    require_or_skip(worm_benchmark.official, "this needs the real worms: wormbench data build")
    return worm_dataset_path


@pytest.fixture(scope="session")
def official_benchmark(worm_benchmark, official_dataset_path):
    return worm_benchmark


@pytest.fixture(scope="session")
def activity_dataset_path(shared, tmp_path_factory):
    """Build the classify dataset from the 38 real worms."""
    directory = tmp_path_factory.mktemp("data") / "wormbench-classify"
    run_cli(
        "classify", "data", "build", "--from", shared / "forecast/recordings", "--out", directory
    )
    return directory
