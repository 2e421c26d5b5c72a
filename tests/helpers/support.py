"""Helpers that several test files use."""

import bz2
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import scipy.signal

from wormbench.worms.sources.recording import Recording

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("WORMBENCH_TEST_SHARED", ROOT.parent / "shared"))
COMMAND = str(Path(sys.executable).with_name("wormbench"))
MODELS = str(ROOT / "tests/helpers/models.py")
CLASSIFIERS = str(ROOT / "tests/helpers/classifiers.py")


def require_or_skip(condition, reason):
    """Skip the test unless `condition` holds. In strict mode, a skip fails."""
    if not condition:
        pytest.skip(reason)


def run_cli(*arguments, status=0, **options):
    """Run the installed command, check its exit status, and return the completed process."""
    process = subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def run_cli_error(*arguments, **options):
    """Run a command that must fail with a user error, and return its stderr."""
    process = run_cli(*arguments, status=2, **options)
    assert process.stdout == ""
    return process.stderr


def start_cli(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # The child would otherwise inherit an ignored SIGINT when pytest runs in the background.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen([COMMAND, *map(str, arguments)], preexec_fn=reset_sigint, **pipes)


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_snippets(page, needs=None):
    """Return (language, file name, code) for each code block of `page` marked with `needs`."""
    blocks = re.findall(
        r"^```(sh|python)(?: file=(\S+))?(?: needs=(\S+))?\n(.*?)^```",
        (ROOT / page).read_text("utf-8"),
        re.M | re.S,
    )
    return [
        (language, file_name, code)
        for language, file_name, requirement, code in blocks
        if requirement == (needs or "")
    ]


def run_shell(code):
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-e", "-c", code], check=True, env=os.environ | {"PATH": path})


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def list_run_files(pattern):
    return sorted(Path(os.environ["WORMBENCH_CACHE"]).glob(f"runs/*/{pattern}"))


def make_scaled_predictions(benchmark, factor=0.7):
    """Return a leak-free submission: each animal's input times `factor`."""
    return {animal.id: factor * animal.x for animal in benchmark.animals}


def compute_oracle_r2(forecast, x, mask, horizon=4):
    """Score one animal with scikit-learn: each neuron's R², weighted by its sum of squares."""
    from sklearn.metrics import r2_score

    scores = []
    weights = []
    for column in range(x.shape[1]):
        rows = np.flatnonzero(mask[:-horizon, column] & mask[horizon:, column])
        if len(rows):
            targets = x[rows + horizon, column].astype(float)
            predictions = forecast[rows, column].astype(float)
            predictions = np.where(np.isnan(predictions), x[rows, column], predictions)
            scores.append(r2_score(targets, predictions))
            weights.append(targets.var() * len(rows))
    return np.average(scores, weights=weights)


def make_wide_table(lengths=(1900,) * 10):
    """Return a table of three regions, each an AR(1) process at a different scale."""
    noise = np.random.default_rng(0).normal(size=(sum(lengths), 3))
    values = scipy.signal.lfilter([1], [1, -0.95], noise, axis=0) * [1, 5, 20] + [0, 50, 300]
    keys = {
        "sequenceId": np.repeat(7 * np.arange(len(lengths)) + 3, lengths),
        "itemPosition": np.concatenate([100 + np.arange(length) for length in lengths]),
    }
    return pa.table(keys | dict(zip(("visual", "motor", "barrel"), values.T, strict=True)))


def make_recording(animal, labels, seed=0, frames=200, period=0.6):
    """Return a recording of slow drift plus noise."""
    drift, noise = np.random.default_rng(seed).normal(size=(2, frames, len(labels)))
    traces = 50 + scipy.signal.lfilter([1], [1, -0.9], drift, axis=0) + noise
    return Recording(animal, period * np.arange(frames), traces, list(labels))


def write_randi(recording, directory, blank_label_count=0):
    np.savetxt(directory / f"{recording.animal}_gcamp.txt", recording.traces)
    np.savetxt(directory / f"{recording.animal}_t.txt", recording.time)
    labels = "".join(f"{label}\n" for label in recording.labels) + "\n" * blank_label_count
    (directory / f"{recording.animal}_labels.txt").write_text(labels)
    (directory / f"{recording.animal}_stim_neurons.txt").write_text("-1\n")


def write_flavell(recording, directory, entries, label_file_name="neuropal_label.json.bz2"):
    with h5py.File(directory / f"{recording.animal}-data.h5", "w") as file:
        file["gcamp/trace_array_original"] = recording.traces
        file["timing/timestamp_confocal"] = recording.time
    labels = json.dumps({"data": {recording.animal: {"idx_neuron-label": entries}}}).encode()
    (directory / label_file_name).write_bytes(
        bz2.compress(labels) if ".bz2" in label_file_name else labels
    )


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_reply(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serve_http(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def write_entry_file(**changes):
    """Write the manual's entry for `board verify` with `changes`. None removes a field."""
    manual = (ROOT / "docs/hosting.md").read_text("utf-8")
    fields = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.S)[1]) | changes
    lines = []
    for key, value in fields.items():
        if value:
            toml_value = json.dumps(value, ensure_ascii=False).replace(": ", " = ")
            lines.append(f"{key} = {toml_value}\n")
    path = Path("entries/my-model.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines), "utf-8")
    return path
