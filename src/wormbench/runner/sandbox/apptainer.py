"""Run workers under Apptainer, which clusters provide instead of Docker."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from wormbench.errors import WormbenchError, sanitize_text
from wormbench.io.files import compute_file_digest, get_cache_directory
from wormbench.runner.environment import build_gpu_variables, build_thread_variables
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.sandbox.base import (
    CONTAINER_TIMEOUT_SECONDS,
    MAX_CONTAINER_LOG_BYTES,
    Process,
)
from wormbench.runner.sandbox.local import ChildProcess, build_python_environment

IMAGE_URI = re.compile(r"(docker|oras|library)://|docker-(daemon|archive):")
# By default, Apptainer shares the home and working directories, the network and much else.
CONFINEMENT_FLAGS = (
    "--containall",
    "--no-privs",
    "--no-eval",
    "--net",
    "--network=none",
    "--no-mount=hostfs,bind-paths,cwd",
    "--pwd=/",  # --cwd needs Apptainer 1.3
)
# Its other variables can mount directories, and clusters set them.
ALLOWED_VARIABLES = ("APPTAINER_UNSQUASH",)
APPTAINER_FAILURE_STATUS = 255
# An unknown flag gives exit status 1, as a model's failure does.
USAGE_ERROR = re.compile(r'^Error for command "\w+": (.*)', re.MULTILINE)


@dataclass(frozen=True)
class ApptainerSandbox:
    source: str  # a file path, or a URI until it is pinned
    timeout_seconds: float | None = CONTAINER_TIMEOUT_SECONDS
    memory: str | None = None
    use_gpu: bool = False
    image: str | None = None  # the file's digest, once it is pinned
    thread_count: int | None = None
    gpu_index: int | None = None

    def pin_version(self) -> Self:
        if self.image:
            return self
        if not shutil.which("apptainer"):
            raise WormbenchError(
                f"{self.source} needs Apptainer 1.1 or newer, and there is no apptainer command. "
                "On a cluster, try: module load apptainer"
            )
        if IMAGE_URI.match(self.source):
            path = _pull_image(self.source).resolve()
        else:
            path = Path(self.source).expanduser().resolve()
        return replace(self, source=str(path), image=_compute_image_digest(path))

    def assign_resources(self, thread_count: int, gpu_index: int | None) -> Self:
        return replace(self, thread_count=thread_count, gpu_index=gpu_index)

    def start_process(self, log_path: Path, isolation: IsolationConfig) -> Process:
        if _compute_image_digest(Path(self.source)) != self.image:
            raise WormbenchError(f"{self.source} changed while the run was going. Run it again.")
        return _ApptainerProcess(self, log_path)


class _ApptainerProcess(ChildProcess):
    def __init__(self, sandbox: ApptainerSandbox, log_path: Path) -> None:
        self._log_path = log_path
        scratch = TemporaryDirectory(ignore_cleanup_errors=True)  # becomes its /tmp and its home
        command = [sys.executable, "-P", "-m", "wormbench.runner.worker.supervisor"]
        command += ["apptainer", "--quiet", "--nocolor", "run", *CONFINEMENT_FLAGS]
        command.append(f"--workdir={scratch.name}")
        if sandbox.use_gpu:
            command.append("--nv")
        if sandbox.memory:
            command.append(f"--memory={sandbox.memory}")
        command.append(sandbox.source)
        environment = _build_environment(sandbox)
        super().__init__(command, environment, log_path, scratch, MAX_CONTAINER_LOG_BYTES)

    def explain_exit(self) -> str:
        status = self.wait()
        output = self._log_path.read_bytes()
        if status == APPTAINER_FAILURE_STATUS and (reason := _parse_last_error(output)):
            return f"could not be started by Apptainer: {reason}"
        if usage_error := USAGE_ERROR.search(output.decode(errors="replace")):
            return (
                f"could not be started by Apptainer: {sanitize_text(usage_error[1], 500)}. "
                "wormbench needs Apptainer 1.1 or newer."
            )
        return super().explain_exit()


def is_apptainer_image(image: str) -> bool:
    return image.lower().endswith(".sif") or bool(IMAGE_URI.match(image))


def _build_environment(sandbox: ApptainerSandbox) -> dict[str, str]:
    """Return the environment of the apptainer command, which sets the container's variables."""
    container_variables = build_thread_variables(sandbox.thread_count) | {"PYTHONUNBUFFERED": "1"}
    if sandbox.use_gpu:
        container_variables |= build_gpu_variables(sandbox.gpu_index)
    environment = {
        name: value
        for name, value in build_python_environment().items()
        if name in ALLOWED_VARIABLES or not name.startswith(("APPTAINER", "SINGULARITY"))
    }
    for name, value in container_variables.items():
        environment[f"APPTAINERENV_{name}"] = value
    return environment


def _parse_last_error(output: bytes) -> str:
    messages = re.findall(r"(?:FATAL|ERROR) *: +(.*)", output.decode(errors="replace"))
    return sanitize_text(messages[-1], 500) if messages else ""


def _pull_image(uri: str) -> Path:
    """Download an image into the cache. Apptainer caches conversions, so the file is stable."""
    directory = get_cache_directory() / "images"
    directory.mkdir(parents=True, exist_ok=True)
    print(f"Fetching {uri}. The first time can take minutes.", file=sys.stderr)
    with TemporaryDirectory(dir=directory) as scratch:
        temporary_path = Path(scratch, "image.sif")
        command = ["apptainer", "--nocolor", "pull", str(temporary_path), uri]
        process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        if process.returncode:
            reason = _parse_last_error(process.stderr)
            raise WormbenchError(f"Apptainer could not fetch {uri}: {reason}")
        path = directory / f"{compute_file_digest(temporary_path)}.sif"
        if not path.exists():
            temporary_path.replace(path)
    return path


def _compute_image_digest(path: Path) -> str:
    if not path.is_file():
        raise WormbenchError(f"There is no file {path} on {os.uname().nodename}. Check the path.")
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache
def _hash_file_version(path: Path, *version: int) -> str:
    return f"sha256:{compute_file_digest(path)}"
