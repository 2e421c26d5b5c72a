"""The scoring API, the upload store and the server's limits."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from fastapi import HTTPException
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from helpers.space_server import find_free_port, start_server
from helpers.support import (
    ROOT,
    make_scaled_predictions,
    read_snippets,
    run_cli_error,
    run_cli_json,
)

import wormbench
from wormbench.core.task_registry import list_builtin_tasks

from .actions import MARKUP, get_first_fold, save_arrays

pytestmark = pytest.mark.xdist_group("space")


def call_endpoint(url, path, *arguments, api_name="/score"):
    return Client(url, verbose=False).predict(handle_file(path), *arguments, api_name=api_name)


def list_stored_files(server):
    return set(server.directory.glob("*/uploads/*/*"))


def test_the_endpoint_agrees_with_the_command_line(url, small_benchmark, small_dataset_path):
    np.savez(
        "submission.npz",
        **make_scaled_predictions(small_benchmark),
        **{"M/status": np.array("verified")},
    )
    snippet = read_snippets("docs/hosting.md", "server")[1][2].replace("http://127.0.0.1:7860", url)
    namespace = {}
    exec(snippet, namespace)
    assert namespace["result"] == run_cli_json(
        "score", "submission.npz", "--data", small_dataset_path
    )
    with pytest.raises(AppError) as error:
        call_endpoint(url, save_arrays("fold.npz", get_first_fold(small_benchmark)))
    expected_message = str(error.value).replace("`partial=True`", "--partial")
    assert (
        run_cli_error("score", "fold.npz", "--data", small_dataset_path)
        == f"Error: {expected_message}\n"
    )
    assert call_endpoint(url, "fold.npz", True)["partial"]
    with pytest.raises(AppError, match="&lt;img"):
        call_endpoint(url, save_arrays("bad.npz", {MARKUP: np.zeros(1)}))
    zeros = {
        animal.id: np.zeros(len(small_benchmark.neurons)) for animal in small_benchmark.animals
    }
    record = call_endpoint(url, save_arrays("zeros.npz", zeros), api_name="/score_smoothness")
    assert record["task"] == "smoothness"


def test_concurrent_identical_uploads_are_scored_and_deleted(server, small_benchmark):
    paths = [
        save_arrays(f"{factor}.npz", make_scaled_predictions(small_benchmark, factor))
        for factor in (0.3, 0.5, 0.7)
    ] * 4
    files_before = list_stored_files(server)
    client = Client(server.url, verbose=False, httpx_kwargs={"timeout": 120})
    jobs = [client.submit(handle_file(path), api_name="/score") for path in paths]
    records = [job.result() for job in jobs]
    expected = [wormbench.score(path, small_benchmark).per_unit for path in paths]
    assert [record["per_unit"] for record in records] == expected
    assert list_stored_files(server) == files_before


def test_the_server_listens_on_loopback_and_enforces_its_limits(server, small_dataset_path):
    url = server.url
    connections = psutil.Process(server.process.pid).net_connections()
    (address,) = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert address.ip == "127.0.0.1"
    files_before = list_stored_files(server)
    oversized = bytes(6_000_000)
    responses = [
        requests.post(f"{url}upload", files={"file": ("big.npz", oversized)}),
        requests.post(f"{url}gradio_api/upload", files={"files": ("big.npz", oversized * 50)}),
        requests.post(f"{url}list", bytes(20_000)),
        requests.post(f"{url}upload", b"not a form"),
        requests.post(f"{url}upload", headers={"Sec-Fetch-Site": "cross-site"}),
        requests.get(f"{url}file?name=../uploads"),
        requests.get(f"{url}?result=é"),
    ]
    assert [response.status_code for response in responses] == [413, 413, 413, 400, 403, 404, 410]
    Path("big.npz").write_bytes(oversized)
    with pytest.raises(AppError, match="over the limit of 4 MB"):
        call_endpoint(url, "big.npz")
    for name in ("../big.npz", "..", "a\0b", "é" * 300):
        response = requests.post(f"{url}upload", files={"file": (name, b"text")})
        assert response.status_code == 400 and str(server.directory) not in response.text
    assert list_stored_files(server) == files_before
    assert "another --port" in run_cli_error(
        "serve", "--port", address.port, "--data", small_dataset_path
    )


def test_the_store_releases_only_its_own_uploads_and_evicts_old_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "space")
    from wormbench_space import limits
    from wormbench_space.upload_store import ScoredUpload, Upload, UploadStore

    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 35)
    store = UploadStore(Path("uploads"))
    scored_fields = {"result": None, "visitor_id": "", "allow_partial": False}
    uploads = []
    for is_scored in (True, True, True, False):
        with store.allocate_path("s.npz") as path:
            path.write_bytes(bytes(10))
            upload = ScoredUpload(path, 10, **scored_fields) if is_scored else Upload(path, 10)
            store.add(upload)
            uploads.append(upload)
    evicted, expired, retained, unscored = uploads
    assert not evicted.path.exists()
    expired.created_at = 0
    with pytest.raises(HTTPException, match="expired"):
        store.get_scored(expired.token)
    Path("foreign.npz").touch()
    for path in ("foreign.npz", str(retained.path)):
        with pytest.raises(HTTPException, match="Upload a file"), store.consume(path):
            pass
    with store.consume(str(unscored.path)) as upload:
        assert upload.path.exists()
    assert set(Path().rglob("*.npz")) == {Path("foreign.npz"), retained.path}


def test_a_dataset_in_the_working_directory_is_not_served(
    small_dataset_path, release_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "space")
    from wormbench_space.benchmarks import load_benchmarks

    Path("wormbench-rollout").symlink_to(release_path)
    assert {*list_builtin_tasks()} - {*load_benchmarks(str(small_dataset_path), {})} == {"rollout"}
    assert "rollout" in load_benchmarks(str(small_dataset_path), {"rollout": "wormbench-rollout"})
    test_data = ROOT / "tests/stored/format1/dataset"
    benchmarks = load_benchmarks(str(small_dataset_path), {}, test_data=str(test_data))
    assert benchmarks["infer"].identity == wormbench.infer.load(test_data).identity
    assert "no release in absent" in run_cli_error(
        "serve", "--data", small_dataset_path, "--rollout-data", "absent"
    )


def test_the_pages_and_the_api_share_one_bounded_queue(small_dataset_path):
    code = """
import sys, time, wormbench
from pathlib import Path
from wormbench_space import limits, server, state
limits.MAX_QUEUED_UPLOADS = 2
state.TaskContext.score_file = lambda *_: time.sleep(60)
server.serve({"forecast": wormbench.load(sys.argv[1])}, Path("board"), port=int(sys.argv[2]))
"""
    command = [sys.executable, "-c", code, small_dataset_path, find_free_port()]
    python_path = os.pathsep.join(filter(None, [str(ROOT / "space"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TMPDIR": str(Path.cwd()), "PYTHONPATH": python_path}
    with start_server(command, env=environment) as (url, process), ThreadPoolExecutor(3) as pool:
        (path,) = requests.post(f"{url}gradio_api/upload", files={"files": b"x"}).json()
        form = {"example": (None, "on")}
        futures = [pool.submit(requests.post, f"{url}upload", files=form) for _ in range(3)]
        page_response = next(as_completed(futures)).result()
        data = [{"path": path, "meta": {"_type": "gradio.FileData"}}, False]
        event = requests.post(f"{url}gradio_api/call/score", json={"data": data}).json()
        api_response = requests.get(f"{url}gradio_api/call/score/{event['event_id']}")
        process.kill()
    assert page_response.status_code == 503
    assert "Too many files are waiting" in page_response.text
    assert "Too many files are waiting" in api_response.text
