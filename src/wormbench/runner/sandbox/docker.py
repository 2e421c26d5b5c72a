"""Build Docker images, and run workers in containers whose only I/O is their standard streams."""

import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, LogConfig
from docker.utils import parse_bytes
from docker.utils.socket import STDERR, frames_iter

from wormbench.errors import WormbenchError, sanitize_text
from wormbench.io.files import get_resource_path
from wormbench.io.wheel_builder import write_wheel
from wormbench.runner.environment import (
    VISIBLE_GPUS_VARIABLE,
    build_thread_variables,
    list_visible_gpus,
    resolve_gpu_uuids,
)
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.sandbox.base import (
    CONTAINER_TIMEOUT_SECONDS,
    MAX_CONTAINER_LOG_BYTES,
    Process,
)

CONTAINER_LABEL = "wormbench.worker"
UNPRIVILEGED_USER = "65534:65534"
MAX_PROCESSES = 512
DEFAULT_MEMORY = "8g"
IMAGE_LIBRARIES = (
    "cloudpickle",
    "lazy-loader",
    "numba",
    "numpy",
    "optuna",
    "safetensors",
    "scikit-learn",
    "torch-geometric",
)


@dataclass(frozen=True)
class DockerSandbox:
    image: str
    timeout_seconds: float | None = CONTAINER_TIMEOUT_SECONDS
    memory: str = DEFAULT_MEMORY
    use_gpu: bool = False
    thread_count: int | None = None
    gpu_index: int | None = None

    def pin_version(self) -> Self:
        """Replace the tag by the image's digest, so that a rebuild cannot change a run midway."""
        with closing(connect_to_engine()) as client, _explain_docker_errors():
            try:
                return replace(self, image=client.images.get(self.image).id)
            except ImageNotFound:
                raise WormbenchError(
                    f"The engine has no image {self.image}. Pull it, or build it: wormbench image"
                ) from None

    def assign_resources(self, thread_count: int, gpu_index: int | None) -> Self:
        return replace(self, thread_count=thread_count, gpu_index=gpu_index)

    def start_process(self, log_path: Path, isolation: IsolationConfig) -> Process:
        with _explain_docker_errors():
            return _ContainerProcess(self, log_path)


class _ContainerProcess:
    def __init__(self, sandbox: DockerSandbox, log_path: Path) -> None:
        self._memory = sandbox.memory
        self._log_path = log_path
        self._start_time = int(time.time())
        self._stdout_buffer = bytearray()
        self._logged_bytes = 0
        self._is_killed = False
        device_requests = [build_gpu_request()] if sandbox.use_gpu else []
        self._client = connect_to_engine()
        self._container = _create_container(self._client, sandbox, device_requests)
        self._stream: Any = None
        try:
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            self._stream = self._container.attach_socket(params=streams)
            self._socket = getattr(self._stream, "_sock", self._stream)
            self._socket.settimeout(None)
            self._frames = frames_iter(self._socket, tty=False)
            self._container.start()
        except BaseException:
            self.close()
            raise
        log_path.touch()

    def write(self, content: bytes) -> None:
        try:
            self._socket.sendall(content)
        except Exception as error:  # Windows named pipes raise `pywintypes.error`
            raise BrokenPipeError from error

    def read(self, size: int) -> bytes:
        while len(self._stdout_buffer) < size:
            try:
                stream_id, content = next(self._frames)
            except Exception:  # each transport raises a different error at end of stream
                break
            if stream_id != STDERR:
                self._stdout_buffer += content
            elif (remaining_bytes := MAX_CONTAINER_LOG_BYTES - self._logged_bytes) > 0:
                with self._log_path.open("ab") as log_file:
                    self._logged_bytes += log_file.write(content[:remaining_bytes])
        content = bytes(memoryview(self._stdout_buffer)[:size])
        del self._stdout_buffer[:size]
        return content

    def kill(self) -> None:
        """Kill the container, and keep the stream readable for the last lines of its log."""
        self._is_killed = True
        direction = socket.SHUT_WR
        try:
            self._container.kill()
        except APIError:
            pass  # it has already exited
        except OSError:
            direction = socket.SHUT_RDWR  # the engine is unreachable, so a read would block forever
        # Windows named pipes and TLS cannot be half-closed. They close with the container.
        if direction == socket.SHUT_RDWR or type(self._socket) is socket.socket:
            with suppress(OSError):
                self._socket.shutdown(direction)

    def explain_exit(self) -> str:
        """Read the cause from the engine's events, because the container removes itself."""
        self._wait_for_removal()
        history = self._client.events(
            since=self._start_time - 60,
            until=f"{time.time():.6f}",
            filters={"container": self._container.id},
            decode=True,
        )
        events = {event["Action"]: event["Actor"]["Attributes"] for event in history}
        if "oom" in events:
            return f"ran out of its {self._memory} of memory. Raise `memory=...`."
        return f"crashed (exit status {events.get('die', {}).get('exitCode', 'unknown')})."

    def close(self) -> None:
        with suppress(OSError):
            while self._is_killed and self.read(1 << 20):
                pass
        with suppress(APIError, OSError):
            self._container.remove(force=True, v=True)
        self._wait_for_removal()
        if self._stream:
            self._stream.close()
        self._client.close()

    def _wait_for_removal(self) -> None:
        with suppress(APIError, OSError):
            self._container.wait(condition="removed", timeout=30)


def connect_to_engine() -> Any:
    try:
        return docker.from_env()
    except DockerException:
        raise WormbenchError(
            "No Docker engine can be reached: start Docker, or set DOCKER_HOST."
        ) from None


def build_gpu_request() -> DeviceRequest:
    """Return a request for the GPUs that are visible to this process."""
    devices = list_visible_gpus()
    if devices == []:
        raise WormbenchError(f"device is cuda, but {VISIBLE_GPUS_VARIABLE} hides every GPU.")
    uuids = resolve_gpu_uuids(devices or [])
    return DeviceRequest(count=0 if uuids else -1, device_ids=uuids, capabilities=[["gpu"]])


def build_baseline_image(
    cuda: bool, torch: str | None, base: str | None, wheels: Path | None, extra_index: str | None
) -> tuple[str, str]:
    """Build the baseline image, and return its tag and digest. `wheels` makes it offline."""
    if torch and not re.fullmatch(r"cpu|cu\d{3}", torch):
        raise WormbenchError(f"`torch=...` takes cpu or a CUDA build such as cu126; got {torch!r}.")
    if torch == "cpu" and cuda:
        raise WormbenchError("`cuda=True` needs a CUDA build of PyTorch, such as `torch='cu126'`.")
    cuda = cuda or torch not in (None, "cpu")
    has_custom_source = bool(wheels or extra_index)
    python_image = f"python:{sys.version_info.major}.{sys.version_info.minor}"
    torch_build = torch or ("" if cuda else "cpu")
    build_arguments = {
        # Triton compiles a launcher, so the CUDA image needs the full base's C compiler.
        "BASE_IMAGE": base or (python_image if cuda else f"{python_image}-slim"),
        "TORCH": build_torch_requirement(cuda, torch if has_custom_source else None),
        "TORCH_BUILD": "" if has_custom_source else torch_build,
        "LIBRARIES": " ".join(map(_pin_requirement, IMAGE_LIBRARIES)),
        "PIP_NO_INDEX": "1" if wheels else "0",
        "PIP_EXTRA_INDEX_URL": extra_index or "",
    }
    tag = f"wormbench-baselines:{'cuda' if cuda else 'cpu'}"
    with TemporaryDirectory() as scratch:
        context = Path(scratch)
        shutil.copy(get_resource_path("docker/Dockerfile"), context)
        write_wheel(context / "wormbench")
        (context / "wheels").mkdir()
        for wheel in wheels.glob("*.whl") if wheels else ():
            shutil.copy(wheel, context / "wheels")
        return tag, build_image(context, tag, build_arguments, offline=bool(wheels))


def build_image(directory: Path, tag: str, arguments: Mapping[str, str], offline: bool) -> str:
    """Build the Dockerfile in `directory`, and return the image's digest."""
    if not (directory / "Dockerfile").is_file():
        raise WormbenchError(
            f"{directory} has no Dockerfile. Start from {get_resource_path('docker/template')}"
        )
    with closing(connect_to_engine()) as client:
        try:
            for event in client.api.build(
                str(directory),
                tag=tag,
                buildargs=dict(arguments),
                network_mode="none" if offline else None,
                forcerm=True,
                decode=True,
            ):
                if "error" in event:
                    raise DockerException(event["error"])
                if line := sanitize_text(event.get("stream", "")).strip():
                    print(line, file=sys.stderr)
        except DockerException as error:
            raise WormbenchError(f"Building {tag} failed: {error}") from None
        return client.images.get(tag).id


def build_torch_requirement(cuda: bool, torch_build: str | None) -> str:
    """Return a pip requirement for the installed release of PyTorch, in a matching build."""
    requirement = _pin_requirement("torch")
    release = requirement.partition("==")[2]
    if release and torch_build:
        return f"{requirement}+{torch_build}"
    return f"{requirement},!={release}+cpu" if release and cuda else requirement


def _pin_requirement(library: str) -> str:
    """Pin `library` to its installed release, if any, so that a container scores the same."""
    try:
        return f"{library}=={version(library).partition('+')[0]}"
    except PackageNotFoundError:
        return library


def _create_container(
    client: Any, sandbox: DockerSandbox, device_requests: list[DeviceRequest]
) -> Any:
    # Volumes that the image declares would be unlimited disk space, so they become tmpfs too.
    volumes = client.images.get(sandbox.image).attrs["Config"].get("Volumes") or {}
    variables = build_thread_variables(sandbox.thread_count)
    if sandbox.gpu_index is not None:
        variables[VISIBLE_GPUS_VARIABLE] = str(sandbox.gpu_index)
    return client.containers.create(
        sandbox.image,
        stdin_open=True,  # with detach=False, stdin closes when the harness exits
        detach=False,
        auto_remove=True,
        init=True,
        network_mode="none",
        read_only=True,
        tmpfs=dict.fromkeys(("/tmp", *volumes), "exec,mode=1777"),
        user=UNPRIVILEGED_USER,
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        mem_limit=parse_bytes(sandbox.memory),
        memswap_limit=parse_bytes(sandbox.memory),
        pids_limit=MAX_PROCESSES,
        log_config=LogConfig(type="none"),
        device_requests=device_requests,
        environment={"HOME": "/tmp", "PYTHONUNBUFFERED": "1", **variables},
        labels=[CONTAINER_LABEL],
    )


@contextmanager
def _explain_docker_errors() -> Iterator[None]:
    try:
        yield
    except DockerException as error:
        reason = error.explanation if isinstance(error, APIError) else error
        raise WormbenchError(f"Docker could not start the model's container: {reason}") from None
