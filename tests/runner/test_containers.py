"""Test runs on a real Docker engine. `.ci/run` provides one, with a base image and wheels."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import docker
import pytest
import yaml
from helpers.support import (
    COMMAND,
    MODELS,
    ROOT,
    list_run_files,
    read_snippets,
    require_or_skip,
    run_cli,
    run_cli_error,
    run_cli_json,
    run_shell,
    start_cli,
    wait_until,
    write_entry_file,
)

import wormbench
from wormbench.leaderboard.store import Leaderboard
from wormbench.runner.sandbox.docker import build_image

IMAGE = "wormbench-baselines:cpu"
pytestmark = pytest.mark.xdist_group("docker")


@pytest.fixture(scope="module")
def image_options():
    base, wheels = (os.environ.get(f"WORMBENCH_TEST_{name}") for name in ("BASE_IMAGE", "WHEELS"))
    require_or_skip(
        base and wheels, "WORMBENCH_TEST_BASE_IMAGE and WORMBENCH_TEST_WHEELS are not set"
    )
    return "--base", base, "--wheels", wheels


@pytest.fixture(scope="module")
def digests(image_options):
    return run_cli_json("image", *image_options)


@pytest.fixture
def list_containers(digests):
    """Yield a function that lists wormbench containers, and check that the test leaves none."""
    client = docker.from_env()

    def list_worker_containers():
        return client.containers.list(
            all=True, filters={"label": "wormbench.worker"}, ignore_removed=True
        )

    yield list_worker_containers
    assert list_worker_containers() == []
    client.close()


def test_ridge_is_verified_on_all_folds(list_containers, digests, worm_dataset_path):
    local = run_cli_json("run", "ridge", "--data", worm_dataset_path)
    container_result = run_cli_json("run", "ridge", "--data", worm_dataset_path, "--image", IMAGE)
    assert (container_result["status"], container_result["provenance"]["image"]) == (
        "verified",
        digests[IMAGE],
    )
    assert container_result["per_unit"] == pytest.approx(local["per_unit"], abs=1e-6)


def test_the_gnn_scores_the_same_in_a_container(list_containers, worm_dataset_path):
    command = ("run", "gnn", "--folds", 0, "--set", "epochs=2", "--data", worm_dataset_path)
    container_result = run_cli_json(*command, "--image", IMAGE)
    assert container_result["status"] == "verified"
    assert container_result["per_unit"] == pytest.approx(
        run_cli_json(*command, "--no-probes")["per_unit"], abs=1e-6
    )


def test_a_graph_classifier_scores_the_same_in_a_container(list_containers):
    command = ("classify", "run", "gat", "--folds", 0, "--set", "trials=2", "--set", "epochs=20")
    container_result = run_cli_json(*command, "--image", IMAGE)
    assert container_result["status"] == "verified"
    assert container_result["per_unit"] == run_cli_json(*command, "--no-probes")["per_unit"]


@pytest.mark.parametrize("model", ["gp", "gnn"])
def test_inference_scores_the_same_in_a_container(list_containers, official_dataset_path, model):
    command = ("infer", "run", model, "--folds", 9, "--data", official_dataset_path)
    container_result = run_cli_json(*command, "--image", IMAGE)
    assert container_result["status"] == "verified"
    assert container_result["per_unit"] == pytest.approx(
        run_cli_json(*command)["per_unit"], abs=1e-5
    )


def test_activity_needs_no_atlas_in_a_container(list_containers, activity_dataset_path):
    command = (
        "classify",
        "run",
        "logreg",
        "--features",
        "activity",
        "--data",
        activity_dataset_path,
    )
    assert run_cli_json(*command, "--folds", 0, "--image", IMAGE)["status"] == "verified"


def test_a_step_model_scores_the_same_in_a_container(list_containers, small_dataset_path):
    command = (
        "run",
        f"{MODELS}:StreamingMovingAverageModel",
        "--folds",
        0,
        "--data",
        small_dataset_path,
    )
    container_result = run_cli_json(*command, "--image", IMAGE)
    assert container_result["status"] == "verified"
    assert container_result["per_unit"] == run_cli_json(*command)["per_unit"]


def test_container_that_holds_the_gil_exits_when_the_run_is_killed(
    list_containers, small_dataset_path
):
    command = (
        "run",
        f"{MODELS}:GilHoldingModel",
        "--folds",
        0,
        "--data",
        small_dataset_path,
        "--image",
        IMAGE,
    )
    process = start_cli(*command)
    wait_until(
        lambda: any("holding the GIL" in log.read_text() for log in list_run_files("fold0/fit.log"))
    )
    process.kill()
    process.communicate()
    wait_until(lambda: not list_containers(), 30)


def test_the_manuals_commands_run(list_containers, image_options, small_dataset_path, monkeypatch):
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    ((_, _, code),) = read_snippets("docs/running.md", "docker")
    code = code.replace(" image\n", f" image {shlex.join(image_options)}\n")
    run_shell(code.replace(" --image", " --folds 0 --result last.json --image"))
    assert json.loads(Path("last.json").read_text())["status"] == "verified"


def test_the_template_runs(list_containers, small_dataset_path):
    result = run_cli_json(
        "run",
        "model:MyModel",
        "--image",
        "wormbench-model",
        "--folds",
        0,
        "--data",
        small_dataset_path,
    )
    assert result["status"] == "verified" and result["breakdown"]["overall"]["all"]["skill"] > 0


def test_model_is_confined_and_each_copy_is_a_new_container(
    list_containers, small_benchmark, small_dataset_path
):
    run_cli(
        "run",
        f"{MODELS}:SandboxReportModel",
        "--image",
        IMAGE,
        "--folds",
        2,
        "--data",
        small_dataset_path,
    )
    assert json.loads(
        list_run_files("fold2/fit.log")[0].read_text().partition("SANDBOX_REPORT")[2]
    ) == {
        "uid": 65534,
        "capabilities": 0,
        "no_new_privileges": "1",
        "root": "ro",
        "routes": 0,
        "animals": [animal.id for animal in small_benchmark.split(2)[0]],
    }


def test_lookahead_is_detected_in_a_container(list_containers, small_dataset_path):
    command = (
        "run",
        f"{MODELS}:MemoizingModel",
        "--image",
        IMAGE,
        "--folds",
        0,
        "--data",
        small_dataset_path,
    )
    assert "looks ahead" in run_cli_error(*command)


def build_failing_command(failure, data, folds="0,1"):
    model = (f"{MODELS}:FailingModel", "--set", f"failure={failure}")
    return (
        "run",
        *model,
        "--image",
        IMAGE,
        "--folds",
        folds,
        "--jobs",
        1,
        "--data",
        data,
        "--memory",
        "300m",
    )


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise", "fit raised ZeroDivisionError"),
        ("crash", "crashed (exit status 7)"),
        ("hang", "stopped after 10 s"),
        ("exhaust-memory", "ran out of its 300m of memory"),
        ("corrupt-protocol", "reply is not valid"),
    ],
)
def test_a_failure_is_explained_and_finished_folds_are_kept(
    list_containers, small_dataset_path, failure, message
):
    assert message in run_cli_error(
        *build_failing_command(failure, small_dataset_path), "--time-limit", 10
    )
    assert f"about to {failure}" in list_run_files("fold1/fit.log")[0].read_text()
    assert (
        "Reusing 1 finished"
        in run_cli(*build_failing_command(failure, small_dataset_path, folds=0), "--resume").stderr
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_container(list_containers, small_dataset_path, stop):
    process = start_cli(*build_failing_command("hang", small_dataset_path, folds=1))
    wait_until(
        lambda: any("about to" in log.read_text() for log in list_run_files("fold1/fit.log"))
    )
    (container,) = list_containers()
    limits = container.attrs["HostConfig"]
    assert (limits["NetworkMode"], limits["PidsLimit"], limits["MemorySwap"]) == (
        "none",
        512,
        300 << 20,
    )
    assert not container.attrs["Mounts"]
    process.send_signal(stop)
    process.communicate(timeout=60)
    if stop == signal.SIGKILL:
        wait_until(lambda: not list_containers(), 30)


def test_engine_errors_are_explained(list_containers, image_options, small_dataset_path):
    command = ("run", "ridge", "--data", small_dataset_path, "--image")
    assert "has no image nope" in run_cli_error(*command, "nope")
    assert "could not start" in run_cli_error(*command, image_options[1])  # it has no entry point
    assert "could not start" in run_cli_error(*command, IMAGE, "--memory", "lots")
    if not shutil.which("nvidia-smi"):
        assert "gpu" in run_cli_error(*command, IMAGE, "--set", "device=cuda")


def test_run_works_over_a_pipe_without_half_close(list_containers, small_benchmark, monkeypatch):
    class FakeNamedPipe:
        """Mimics the Docker library's NpipeSocket around a real connection."""

        def __init__(self, stream):
            self.stream = stream
            self.closed = False

        def __getattr__(self, name):
            if name == "_sock":
                raise AttributeError(name)
            if self.closed:
                raise RuntimeError("Can not reuse socket after connection was closed.")
            return getattr(self.stream._sock, name)

        def close(self, *direction):
            self.closed = True
            self.stream.close()

        shutdown = close

    attach = docker.APIClient.attach_socket
    monkeypatch.setattr(
        docker.APIClient, "attach_socket", lambda *a, **k: FakeNamedPipe(attach(*a, **k))
    )
    result = wormbench.run(f"{MODELS}:SandboxReportModel", small_benchmark, folds=[0], image=IMAGE)
    assert (
        result.status == "verified"
        and "SANDBOX_REPORT" in list_run_files("fold0/fit.log")[0].read_text()
    )


def test_missing_engine_is_reported_in_one_line(small_dataset_path, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    message = run_cli_error("run", "ridge", "--image", IMAGE, "--data", small_dataset_path)
    assert message.count("\n") == 1 and "No Docker engine" in message


def test_the_workflows_lint():
    require_or_skip(shutil.which("actionlint"), "actionlint is not installed")
    subprocess.run(["actionlint"], cwd=ROOT, check=True)


def test_the_baseline_workflow_steps_produce_merged_results(list_containers, image_options, shared):
    """One directory replaces the artifacts, and ridge on a CPU replaces the GNN on a GPU."""
    workflow = yaml.safe_load((ROOT / ".github/workflows/baselines.yml").read_text())
    environment = os.environ | {
        "PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}",
        "MODEL": "ridge",
        "SOURCE": str(shared / "forecast/recordings"),
        "DEVICE": "cpu",
        "GITHUB_OUTPUT": "outputs",
        "IMAGE": IMAGE,
        "IMAGE_OPTIONS": " ".join(image_options),
    }

    def run_job(name, is_image_missing=False, **matrix):
        for step in (step for step in workflow["jobs"][name]["steps"] if "run" in step):
            # The small base image makes the round trip through a file, in a tenth of the time.
            script = step["run"].replace('image.tar "$IMAGE"', f"image.tar {image_options[1]}")
            if "if" not in step or is_image_missing:
                subprocess.run(["bash", "-e", "-c", script], env=environment | matrix, check=True)

    run_job("prepare")
    matrix = workflow["jobs"]["train"]["strategy"]["matrix"]
    for fold in matrix["fold"]:
        run_job("train", fold == 0, FOLD=str(fold), GRAPH=matrix["graph"][2])
    run_job("merge")
    Path("image.tar").unlink()
    assert not Path("outputs").exists()  # the engine had the image, so no job asked for it
    Path("inputs/image-id").write_text("sha256:" + "0" * 64)
    with pytest.raises(subprocess.CalledProcessError):
        run_job("train", FOLD="0", GRAPH="none")
    assert Path("outputs").read_text() == "missing=true\n"
    merged = json.loads(Path("results/ridge-shuffled-0.json").read_text())
    assert (merged["status"], merged["partial"], len(merged["per_unit"])) == ("verified", False, 38)


def test_a_worker_in_another_language_is_verified(
    list_containers, image_options, small_dataset_path
):
    build_image(
        ROOT / "tests/foreign", "wormbench-perl", {"BASE_IMAGE": image_options[1]}, offline=True
    )
    result = run_cli_json(
        "run", "anything", "--image", "wormbench-perl", "--folds", 0, "--data", small_dataset_path
    )
    assert result["status"] == "verified" and result["breakdown"]["overall"]["all"]["skill"] == 0


def test_a_rollout_is_verified(list_containers, release_path):
    command = ("rollout", "run", "var-noise", "--data", release_path, "--no-realism")
    container_result = run_cli_json(*command, "--image", IMAGE)
    assert container_result["status"] == "verified"
    assert container_result["per_unit"] == pytest.approx(
        run_cli_json(*command)["per_unit"], abs=1e-6
    )


def test_an_entry_is_verified_and_listed_by_the_workflows_step(
    list_containers, digests, small_dataset_path
):
    def run_verify_step(file):
        workflow = yaml.safe_load((ROOT / ".github/workflows/verify.yml").read_text())
        (step,) = (
            step for step in workflow["jobs"]["run"]["steps"] if step.get("name") == "Verify"
        )
        run_shell(f"FILE={file} DATA={small_dataset_path}\n{step['run']}")

    Path("entrant").symlink_to(".")
    file = write_entry_file(image=digests[IMAGE])
    shutil.copy(ROOT / "docker/template/model.py", "entries/my_model.py")
    run_verify_step(file)
    shutil.copy(MODELS, "entries")
    file = write_entry_file(name="LookaheadModel", model="models.py:LookaheadModel")
    error = run_cli_error(
        "board", "verify", file, "--data", small_dataset_path, "--store", "verified"
    )
    assert "later" in error or "ahead" in error
    (entry,) = Leaderboard("verified").read_entries()
    assert (entry.name, entry.authors, entry.result.status) == (
        "My model",
        "Your names",
        "verified",
    )
    assert entry.result.provenance.image == digests[IMAGE] and not entry.result.partial
