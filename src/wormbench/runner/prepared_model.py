"""Build a model once before its jobs, so that a bad name or setting is reported at once."""

import base64
import os
import re
import shutil
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from wormbench.errors import sanitize_text
from wormbench.io.files import CacheSubdirectory, compute_digest, get_cache_directory
from wormbench.runner import journal
from wormbench.runner.environment import PACKAGE_DIRECTORY
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.isolation.host import isolate_copy
from wormbench.runner.job import JOURNAL_FILE, parse_library_entries
from wormbench.runner.protocol import Message
from wormbench.runner.sandbox.base import Sandbox, StopEvent, start_worker
from wormbench.runner.sandbox.local import LocalSandbox
from wormbench.runner.worker.model_loader import is_builtin_baseline

# cloudpickle tags each class with an id that is new in every process.
CLASS_ID_PATTERN = re.compile(rb"\x8c [0-9a-f]{32}")
OPTIMIZER_PATTERN = re.compile(rb"optim(\.[A-Z]| import [A-Z]|\x94)")  # in source, or in a pickle
# These select a GPU without being asked, and allocate most of its memory.
GPU_SELECTING_LIBRARIES = {"jax", "tensorflow"}


@dataclass(frozen=True)
class PreparedModel:
    fields: dict[str, Any]  # from `build_model_fields`
    sandbox: Sandbox
    description: dict[str, Any]  # the worker's reply to `describe`, which is not trusted
    journal_entries: list[journal.Entry]

    @property
    def name(self) -> str:
        return self.fields["model"]["name"].rpartition(":")[2]

    @property
    def uses_graph(self) -> bool:
        return self.description.get("uses_graph") is True

    @property
    def uses_behaviour(self) -> bool:
        return self.description.get("uses_behaviour") is True

    @property
    def pretrained(self) -> str | None:
        name = self.description.get("pretrained")
        return sanitize_text(name, 100) if name else None

    @property
    def is_streaming(self) -> bool:
        return self.description.get("streaming") is True

    @property
    def context(self) -> int | None:
        context = self.description.get("context")
        return context if type(context) is int and context > 0 else None

    @property
    def gpu_indices(self) -> list[int | None]:
        """The GPUs over which jobs are distributed. [None] lets the model select its GPU."""
        requested_device = self.fields["device"]
        indices = self.description.get("gpus")
        if isinstance(indices, list) and len(indices) > 1 and ":" not in requested_device:
            return [index for index in indices if type(index) is int and index >= 0] or [None]
        if str(self.description.get("device", requested_device)).startswith("cuda"):
            return [None]
        libraries = {entry.name for entry in self.journal_entries if entry.kind == "library"}
        selects_gpu = requested_device == "auto" and libraries & GPU_SELECTING_LIBRARIES
        if selects_gpu and not self.sandbox.image and shutil.which("nvidia-smi"):
            return [None]
        return []

    @property
    def is_baseline(self) -> bool:
        return is_builtin_baseline(self.fields["model"], self.fields["task"])

    @property
    def source(self) -> str:
        """The model's source text or pickled class, as the host sends it."""
        reference = self.fields["model"]
        return reference.get("source", "") + _decode_class(reference).decode("ascii", "replace")

    @property
    def variable_digests(self) -> dict[str, str]:
        """Digests of the workers' environment variables, if the model may depend on them."""
        return {} if self.sandbox.image or self.is_baseline else self.description["variables"]

    @property
    def sent_code_digest(self) -> str:
        """A digest of the code that the host sends, which does not rely on the worker's reply."""
        reference = self.fields["model"]
        pickled_class = CLASS_ID_PATTERN.sub(b"", _decode_class(reference))
        return compute_digest([reference.get("source"), pickled_class.hex()])

    @property
    def code_digest(self) -> str:
        return compute_digest([sanitize_text(self.description.get("code")), self.sent_code_digest])


def prepare_model(fields: dict[str, Any], sandbox: Sandbox, stop: StopEvent) -> PreparedModel:
    """Build the model in a worker, and return its description with the pinned sandbox."""
    sandbox = sandbox.pin_version()
    directory = get_cache_directory() / CacheSubdirectory.DESCRIBE / os.urandom(6).hex()
    log_path = directory.with_suffix(".log")
    journal_path = directory / JOURNAL_FILE
    base_isolation = IsolationConfig(
        task=fields["task"],
        journal=str(journal_path),
        job_directory=str(directory),
        model_file=fields["model"].get("file"),
    )
    try:
        # Each worker stops at the first import that the fork server could preload.
        while True:
            forking = sandbox if isinstance(sandbox, LocalSandbox) and sandbox.server else None
            request = Message({"op": "describe", **fields})
            if forking:
                request.fields["preloaded"] = forking.preloaded_modules
            with (
                isolate_copy(base_isolation, directory) as isolation,
                start_worker(sandbox, log_path, stop, isolation) as worker,
            ):
                reply = worker.send_request(request, max_bytes=0)
            if not forking or "preload" not in reply.fields:
                break
            sandbox = forking.add_preloaded_module(reply.fields["preload"])
        entries = journal.read_entries(journal_path) + parse_library_entries(reply)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
    log_path.unlink()
    if forking and "torch" in forking.preloaded_modules and _uses_optimizer(fields, entries):
        sandbox = forking.add_preloaded_module("torch._dynamo")  # optimisers import it on first use
    return PreparedModel(fields, sandbox, reply.fields, entries)


def _uses_optimizer(fields: dict[str, Any], entries: list[journal.Entry]) -> bool:
    """Return whether the model's code, sent or imported, refers to `torch.optim`."""
    reference = fields["model"]
    sent_code = [reference.get("source", "").encode(), _decode_class(reference)]
    paths = (Path(entry.name) for entry in entries if entry.name.endswith(".py"))
    imported_code = (
        path.read_bytes()
        for path in paths
        if not path.is_relative_to(PACKAGE_DIRECTORY) and path.exists()
    )
    return any(OPTIMIZER_PATTERN.search(code) for code in chain(sent_code, imported_code))


def _decode_class(reference: dict[str, str]) -> bytes:
    """Return the pickled class in a model reference, or no bytes if it has none."""
    return base64.b64decode(reference.get("class", ""))
