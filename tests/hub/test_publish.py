"""Publishing, against a Hub on loopback that implements the routes which the real clients use."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import requests
from gradio_client import Client, handle_file
from helpers.hub_server import serve_hub
from helpers.space_server import find_free_port, start_server
from helpers.support import (
    ROOT,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
    run_python,
)

import wormbench
from wormbench.hub import stage_repositories
from wormbench.io import wheel_builder

# Removes the checkout from `sys.path`, as on a machine without wormbench.
HIDE_CHECKOUT = (
    "import sys; sys.path[:] = [p for p in sys.path if not p.endswith(('src', 'baselines'))]\n"
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path) as server:
        yield server


def test_published_repositories_work_without_the_checkout(
    hub, official_benchmark, official_dataset_path
):
    published = run_cli_json("publish", "lab", "--data", official_dataset_path)
    assert list(published) == ["dataset", "metric", "space"]
    assert hub.created[-1]["volumes"] == [
        {"type": "bucket", "source": "lab/wormbench-leaderboard", "mountPath": "/data"}
    ]
    assert not hub.private["datasets/lab/wormbench"] and not hub.private["spaces/lab/wormbench"]
    np.savez("s.npz", **make_scaled_predictions(official_benchmark))
    expected = wormbench.score("s.npz", official_benchmark)
    assert run_cli_json("score", "s.npz", "--data", "lab/wormbench") == expected.to_dict()
    long_horizon = run_cli_json(
        "run", "persistence", "--data", "lab/wormbench", "--horizon", 16, "--no-probes"
    )
    reference = wormbench.references()["baseline/h16/persistence"]
    assert long_horizon["benchmark"]["digest"] == reference.benchmark.digest
    assert long_horizon["per_unit"] == pytest.approx(reference.per_unit, abs=1e-6)
    assert "could not be fetched" in run_cli_error("score", "s.npz", "--data", "lab/other")

    code = """
import datasets, evaluate
datasets.config.USE_PARQUET_EXPORT = False  # it would contact another host
sys.modules["wormbench"] = None
fold = datasets.load_dataset("lab/wormbench", "fold0").with_format("numpy")
metric = evaluate.load("lab/masked_r2")
for row in fold["test"]:
    x = row["x"]
    mask = row["mask"][:-4] & row["mask"][4:]
    metric.add(prediction=0.7 * x[:-4], reference=x[4:], mask=mask, animal=row["animal"])
print(len(fold["train"]), metric.compute()["r2"])
"""
    train_count, r2 = run_python(HIDE_CHECKOUT + code).split()
    assert train_count == "30"
    assert float(r2) == pytest.approx(expected.breakdown["fold"]["0"]["r2"], abs=1e-10)

    for name, content in hub.repos["spaces/lab/wormbench"].items():
        Path("space", name).parent.mkdir(parents=True, exist_ok=True)
        Path("space", name).write_bytes(content)
    launcher = HIDE_CHECKOUT + "import runpy; runpy.run_path('app.py', run_name='__main__')"
    environment = os.environ | {
        "GRADIO_SERVER_PORT": str(find_free_port()),
        "WORMBENCH_STORE": "absent",
    }
    with start_server([sys.executable, "-c", launcher], cwd="space", env=environment) as (url, _):
        client = Client(url, verbose=False)
        assert client.predict(handle_file("s.npz"), api_name="/score") == expected.to_dict()
        result_url = requests.post(f"{url}upload", files={"example": (None, "on")}).json()["url"]
        assert "Listing is off" in requests.get(url + result_url).text
        fields = {"name": "Mine", "description": "Mine", "pretrained": "no"}
        assert requests.post(url + result_url.replace("./", "list"), fields).status_code == 403


def test_unofficial_data_needs_another_name_and_republishing_replaces_it(hub, small_dataset_path):
    assert "Only the official data" in run_cli_error("publish", "lab", "--data", small_dataset_path)
    dry_run = (
        "publish",
        "lab",
        "--data",
        small_dataset_path,
        "--name",
        "toy",
        "--dry-run",
        "staged",
    )
    run_cli(*dry_run, "--login")
    assert not hub.repos and "hf_oauth: true" in Path("staged/space/README.md").read_text("utf-8")
    assert "not empty" in run_cli_error(*dry_run)
    run_cli(
        "data", "build", "--from", "simulated", "--animals", 5, "--frames", 100, "--out", "other"
    )
    Path("other/private.txt").touch()
    for data in (small_dataset_path, "other"):
        run_cli("publish", "lab", "--data", data, "--name", "toy")
    files = hub.repos["datasets/lab/toy"]
    assert {name.split("/")[0] for name in files} == {"README.md", "wormbench.json", "data"}
    assert sum(name.endswith("fold0.parquet") for name in files) == 1


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        ("my lab", "toy", "`owner` must be .*; got 'my lab'"),
        ("lab", "../toy", "`name` must be .*; got '../toy'"),
        ("lab", "masked_r2", "lab/masked_r2 is the id of the metric"),
    ],
)
def test_invalid_hub_id_error_names_the_parameter(small_benchmark, owner, name, message):
    with pytest.raises(wormbench.WormbenchError, match=message):
        stage_repositories("forecast", small_benchmark, owner, Path("staged"), name)
    assert not Path("staged").exists()


def test_unofficial_data_is_private_by_default(hub, small_dataset_path):
    command = ("publish", "lab", "--data", small_dataset_path, "--name")
    assert run_cli(*command, "toy").stdout.count("(private)") == 2
    assert hub.private["datasets/lab/toy"] and hub.private["spaces/lab/toy"]
    mount_paths = {
        volume["source"]: volume["mountPath"] for volume in hub.volumes["spaces/lab/toy"]
    }
    settings = json.loads(hub.repos["spaces/lab/toy"]["settings.json"])
    assert mount_paths == {"lab/toy": settings["data"], "lab/toy-leaderboard": settings["store"]}

    run_cli(*command, "open", "--public")
    assert not hub.private["datasets/lab/open"] and not hub.private["spaces/lab/open"]
    hub.repos["datasets/lab/open"].clear()
    assert "exists and is public" in run_cli_error(*command, "open")
    assert not hub.repos["datasets/lab/open"]


def test_public_flag_changes_the_visibility_of_a_private_repository(hub, release_path):
    command = ("rollout", "publish", "lab", "--data", release_path)
    dataset = "datasets/lab/wormbench-rollout"
    run_cli(*command)
    hub.repos[dataset]["notes.txt"] = b"unpublished"
    assert "not in this upload: notes.txt" in run_cli_error(*command, "--public")
    assert hub.private[dataset]

    del hub.repos[dataset]["notes.txt"]
    assert "dataset (public)" in run_cli(*command, "--public").stdout
    assert not hub.private[dataset]


def test_private_repository_stays_private_and_is_reported_as_private(hub):
    dataset = "datasets/lab/wormbench-classify"
    hub.repos[dataset] = {}
    hub.private[dataset] = True
    assert "dataset (private)" in run_cli("classify", "publish", "lab").stdout
    assert hub.private[dataset]


def test_rollout_release_loads_from_its_hub_id(hub, release_path):
    published = run_cli_json("rollout", "publish", "lab", "--data", release_path)
    assert list(published) == ["dataset", "metric"]
    assert hub.private["datasets/lab/wormbench-rollout"]
    code = "import sys, wormbench; print(wormbench.rollout.load(sys.argv[1]).identity)"
    assert run_python(code, "lab/wormbench-rollout") == run_python(code, release_path)


def test_upload_contains_only_listed_files(monkeypatch):
    for name in wheel_builder.RESOURCES:
        shutil.copytree(ROOT / name, Path("copy", name))
    shutil.copy(ROOT / "mkdocs.yml", "copy")
    unlisted = [".env", "token.txt", "wormbench_space/keys.json", "wormbench_space/.venv/keys.py"]
    for resource, name in product(wheel_builder.RESOURCES, unlisted):
        path = Path("copy", resource, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a secret")
    monkeypatch.setattr(wheel_builder, "get_resource_path", Path("copy").joinpath)
    wheel_builder.copy_resource("space", Path("space"))
    assert not any(b"a secret" in path.read_bytes() for path in Path("space").rglob("*.*"))

    prefixes = {"src/": "", "baselines/wormbench_baselines/": "wormbench_baselines/"}
    prefixes |= {f"{name}/": f"wormbench/resources/{name}/" for name in wheel_builder.RESOURCES}
    prefixes["mkdocs.yml"] = "wormbench/resources/mkdocs.yml"
    list_command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    expected = {
        wheel_prefix + file.removeprefix(source_prefix)
        for file in subprocess.check_output(list_command, cwd=ROOT, text=True).splitlines()
        for source_prefix, wheel_prefix in prefixes.items()
        if file.startswith(source_prefix)
    }
    with zipfile.ZipFile(wheel_builder.write_wheel(Path("wheel"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
