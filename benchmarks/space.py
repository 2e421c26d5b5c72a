"""Time the Space from a received upload to its result, and send 100 files from 20 clients."""

import json
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import requests
from gradio_client import Client, handle_file

import wormbench

URL = "http://127.0.0.1:7861"
benchmark = wormbench.load()


def time_served_scoring(path):
    with path.open("rb") as file:
        (stored_path,) = requests.post(f"{URL}/gradio_api/upload", files={"files": file}).json()
    start = time.perf_counter()
    data = [{"path": stored_path, "meta": {"_type": "gradio.FileData"}}, False]
    event = requests.post(f"{URL}/gradio_api/call/score", json={"data": data}).json()["event_id"]
    response = requests.get(f"{URL}/gradio_api/call/score/{event}").text
    seconds = time.perf_counter() - start
    assert json.loads(response.rpartition("data: ")[2])[0]["status"] == "self-reported"
    return seconds


def time_local_scoring(path):
    start = time.perf_counter()
    wormbench.score(path, benchmark)
    return time.perf_counter() - start


def check_submission(client, path):
    """Send a new file, and return whether the response has that file's scores."""
    factor = 0.3 + secrets.randbelow(10**6) / 2e6
    forecasts = {animal.id: factor * animal.x for animal in benchmark.animals}
    np.savez(path, **forecasts)
    record = client.predict(handle_file(path), api_name="/score")
    return record["per_unit"] == wormbench.score(forecasts, benchmark).per_unit


with TemporaryDirectory() as temp_directory:
    command = [
        sys.executable,
        "-m",
        "wormbench",
        "serve",
        "--port",
        "7861",
        "--store",
        temp_directory,
    ]
    server = subprocess.Popen(command, stdout=subprocess.PIPE)
    try:
        assert server.stdout and server.stdout.readline()  # printed once it listens
        path = Path(temp_directory, "submission.npz")
        np.savez(path, **{animal.id: 0.7 * animal.x for animal in benchmark.animals})
        local, served = np.median(
            [(time_local_scoring(path), time_served_scoring(path)) for _ in range(21)], axis=0
        )
        print(
            f"in-process {local * 1e3:.0f} ms, served {served * 1e3:.0f} ms, {served / local:.2f}x"
        )

        clients = [Client(URL, verbose=False, analytics_enabled=False) for _ in range(20)]
        paths = [Path(temp_directory, f"{index}.npz") for index in range(20)]
        correct_count = 0
        with ThreadPoolExecutor(20) as pool:
            for sent_count in range(20, 101, 20):
                correct_count += sum(pool.map(check_submission, clients, paths))
                megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
                print(f"{correct_count} of {sent_count} correct, server memory {megabytes:.0f} MB")
    finally:
        server.terminate()
