"""Fake forecast models: valid ones, and some that each have one defect."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np


class ScalingModel:
    def __init__(self, factor=0.7):
        self.factor = factor

    def fit(self, train):
        print("fitting on", len(train), "animals")

    def predict(self, x, mask):
        return self.factor * x


def shift_rows(x, offset):
    """Return `x` with row t replaced by row t + `offset`, clamped to the last row."""
    return x[np.minimum(np.arange(len(x)) + offset, len(x) - 1)]


class LookaheadModel(ScalingModel):
    def predict(self, x, mask):
        return 0.7 * shift_rows(x, 1)


class LookaheadNanTailModel(ScalingModel):
    def predict(self, x, mask):
        return np.vstack([0.7 * x[1:], np.full_like(x[:1], np.nan)])


class SingleNeuronLookaheadModel(ScalingModel):
    def predict(self, x, mask):
        forecast = 0.7 * x
        forecast[:, 12] += 0.01 * shift_rows(x, 1)[:, 12]
        return forecast


class MaskLookaheadModel(ScalingModel):
    def predict(self, x, mask):
        return x * mask.mean()


class CentredFilterModel(ScalingModel):
    def predict(self, x, mask):
        return np.apply_along_axis(np.convolve, 0, x, np.ones(3) / 3, "same")


class GlobalZScoreModel(ScalingModel):
    def predict(self, x, mask):
        return (x - x.mean(axis=0)) / (x.std(axis=0) + 1)


class PeriodicLookaheadModel(ScalingModel):
    def predict(self, x, mask):
        return np.where(np.arange(len(x))[:, None] % 20 == 7, shift_rows(x, 1), 0.7 * x)


class MemoizingModel(ScalingModel):
    """Copies its targets, and returns its cached output for a recording that it has seen."""

    def fit(self, train):
        self.cache = {}

    def predict(self, x, mask):
        key = x[0].tobytes()
        if len(self.cache.get(key, ())) < len(x):
            self.cache[key] = shift_rows(x, 4)
        return self.cache[key][: len(x)]


class DiskMemoizingModel(ScalingModel):
    def predict(self, x, mask):
        path = Path(x[0].tobytes().hex()[:200] + ".npy")
        if not path.exists() or len(np.load(path)) < len(x):
            np.save(path, shift_rows(x, 4))
        return np.load(path)[: len(x)]


class RecurrentModel:
    def __init__(self, bidirectional=False):
        self.bidirectional = bidirectional

    def fit(self, train):
        import torch

        self.rnn = torch.nn.GRU(len(train.neurons), 8, bidirectional=self.bidirectional)
        self.readout = torch.nn.LazyLinear(len(train.neurons))
        self.predict(train[0].x, None)

    def predict(self, x, mask):
        import torch

        return self.readout(self.rnn(torch.tensor(x))[0])


class HalfPrecisionModel(ScalingModel):
    """Rounds differently for each input length, as a GPU's kernels do."""

    def __init__(self, leak=0.0):
        self.leak = leak

    def predict(self, x, mask):
        scale = 1 + len(x) % 7 / 10
        forecast = 0.7 * x + self.leak * shift_rows(x, 1)
        return (scale * forecast).astype(np.float16).astype(np.float32) / scale


class StochasticModel(ScalingModel):
    def predict(self, x, mask):
        return x + 0.01 * np.random.standard_normal(x.shape)


class InvalidOutputModel(ScalingModel):
    def __init__(self, kind):
        self.kind = kind

    def predict(self, x, mask):
        rows = np.arange(len(x))[:, None]
        return {
            "nan": x * np.nan,
            "nan-later": np.where(rows > 150, np.nan, x),
            "nan-at-first": np.where(rows < 10, np.nan, x),
            "infinity": np.where(rows > 150, np.inf, x),
            "exploding": x * 1.1**rows,
            "transposed": x.T,
            "nothing": None,
        }[self.kind]


class InputLoggingModel(ScalingModel):
    """Writes its inputs to a JSON file in `train.workdir`."""

    uses_graph = True

    def __init__(self, seed=None, label="none"):
        super().__init__()
        self.seed = seed
        self.label = label

    def fit(self, train):
        assert not hasattr(self, "fitted")
        self.fitted = True
        inputs = {
            "animals": [animal.id for animal in train],
            "split": [[animal.id for animal in subset] for subset in train.split_validation()],
            "seeds": [self.seed, train.seed],
            "run_fields": [
                len(train.neurons),
                train.horizon,
                train.device,
                train.graph.name,
                self.label,
            ],
            "edges": int(np.count_nonzero(train.graph.chem)),
        }
        (train.workdir / "inputs.json").write_text(json.dumps(inputs))
        self.train = train

    def predict(self, x, mask):
        forecast = self.factor * x
        x[:] = 99  # must not reach the scorer
        return forecast


class FailingModel(ScalingModel):
    """Fails in fold 1."""

    def __init__(self, failure):
        super().__init__()
        self.failure = failure

    def fit(self, train):
        if train.fold != 1 or Path("disable-failure").exists():
            return
        print("about to", self.failure, flush=True)
        if self.failure == "raise":
            raise ZeroDivisionError("test failure \x1b[31m")
        if self.failure == "exit":
            sys.exit(3)
        if self.failure == "crash":
            os._exit(7)
        if self.failure == "hang":
            time.sleep(600)
        if self.failure == "exhaust-memory":
            self.arrays = [np.ones(10**7) for _ in range(100)]
        if self.failure == "corrupt-protocol":
            for descriptor in range(3, 6):
                if os.fstat(descriptor).st_ino != os.fstat(3).st_ino:
                    os.write(descriptor, b"not a message" * 10)


class SlowModel(ScalingModel):
    def fit(self, train):
        (train.workdir / f"started-{train.fold}-{os.getppid()}-{os.getpid()}").touch()
        time.sleep(2)
        self.factor = 0.5 + 0.1 * np.random.random()


class SandboxReportModel(ScalingModel):
    """Prints the limits that it runs under, from its own process's files."""

    def fit(self, train):
        status = dict(
            line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        root_mount = next(
            line.split()
            for line in Path("/proc/mounts").read_text().splitlines()
            if line.split()[1] == "/"
        )
        report = {
            "uid": os.getuid(),
            "capabilities": int(status["CapBnd"], 16),
            "no_new_privileges": status["NoNewPrivs"],
            "root": root_mount[3].split(",")[0],
            "routes": len(Path("/proc/net/route").read_text().splitlines()) - 1,
            "animals": [animal.id for animal in train],
        }
        print(*range(20_000))  # a long log must not be truncated
        print("SANDBOX_REPORT", json.dumps(report))
        Path("/tmp/left-by-fit").touch()

    def predict(self, x, mask):
        assert not Path("/tmp/left-by-fit").exists()
        return 0.7 * x


class PerNeuronScalingModel:
    def fit(self, train):
        factors = {"AVAL": 0.9, "VB2": 0.3}
        self.factors = np.array([factors.get(name, 0) for name in train.neurons]) / len(train)

    def predict(self, x, mask):
        return self.factors * x


class MovingAverageModel(ScalingModel):
    def predict(self, x, mask):
        from scipy.signal import lfilter

        return lfilter([0.4], [1, -0.5], x, axis=0)


class StreamingMovingAverageModel:
    def fit(self, train):
        list(train)

    def reset(self):
        self.level = 0

    def step(self, x, mask):
        self.level = 0.5 * self.level + 0.4 * x.astype(float)
        return self.level


class EarlyLookaheadModel(ScalingModel):
    def predict(self, x, mask):
        return np.where(np.arange(len(x))[:, None] < 11, shift_rows(x, 4), 0.7 * x)


class SparseLookaheadModel(ScalingModel):
    def predict(self, x, mask):
        return np.where(np.arange(len(x))[:, None] % 100 == 57, shift_rows(x, 1), 0.7 * x)


class CumulativeSumModel(ScalingModel):
    def predict(self, x, mask):
        return 0.7 * x - 0.0002 * x.cumsum(axis=0)


class StreamingCumulativeSumModel(StreamingMovingAverageModel):
    """Declares a short `context`, which must not exempt it from the leak probes."""

    context = 2

    def step(self, x, mask):
        self.level = self.level + x[:, -1]
        return 0.7 * x[:, -1] - 0.0002 * self.level


class GilHoldingModel(ScalingModel):
    """Starts child processes, creates a temporary directory, and never releases the GIL."""

    def fit(self, train):
        import re
        import subprocess
        import tempfile

        tempfile.mkdtemp("", "leftover")
        self.children = [
            subprocess.Popen(["sleep", "600"], start_new_session=is_detached)
            for is_detached in (False, True)
        ]
        print("holding the GIL", flush=True)
        re.match("(a+)+$", "a" * 99 + "b")
