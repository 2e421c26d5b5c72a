"""Apply the best isolation that this system has to a worker, and journal which one that is."""

import errno
import os
import shutil
import site
import socket
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from wormbench.io.files import CacheSubdirectory, get_cache_directory
from wormbench.runner import journal
from wormbench.runner.environment import find_project_packages
from wormbench.runner.isolation import layers, overlay, paths
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.isolation.library_caches import create_library_caches
from wormbench.runner.isolation.policy import AccessPolicy
from wormbench.runner.isolation.variables import record_variable_reads

# The supervisor and the fit write to these, so no overlay may cover them.
WORK_DIRECTORIES = (
    CacheSubdirectory.RUNS,
    CacheSubdirectory.DESCRIBE,
    CacheSubdirectory.WRITE_REGISTRY,
)


class Confinement:
    """Built before the supervisor forks the worker, so that both see the same files."""

    def __init__(self, config: IsolationConfig) -> None:
        _create_gpu_devices()
        self._config = config
        self._environment = dict(os.environ)
        os.environ["WORMBENCH_WORKDIR"] = config.workdir or ""
        project_directories = [Path.cwd()]
        if config.model_file:
            project_directories.append(Path(config.model_file).parent)
        shared = [*list_shared_directories(), Path(os.environ["TMPDIR"]).resolve()]
        shared = [path for path in shared if not paths.is_within(Path.cwd(), [path])]
        # The caches must not move with the home directory.
        os.environ["WORMBENCH_CACHE"] = str(get_cache_directory())
        layer = Path(config.layer)
        overlays = overlay.mount_overlays(
            [*project_directories, Path.home().resolve()],
            shared,
            layer,
            Path(config.state_directory, "overlay"),
        )
        self._policy = AccessPolicy(config, project_directories, overlays, shared)
        if overlays:
            self._write_isolation = "overlay"
        elif layers.create_mirror(layer, shared):
            self._write_isolation = "mirror"
            _enter_mirror(layer)
        else:
            self._write_isolation = "none"
        self._channel = socket.socketpair() if sys.platform == "linux" else None

    def start_in_supervisor(self, worker_id: int) -> None:
        if self._channel:
            from wormbench.runner.isolation import seccomp

            self._channel[1].close()
            seccomp.start_listener(self._channel[0], worker_id, self._policy.check_access)

    def start_in_worker(self) -> None:
        has_filter = False
        journal_descriptor = journal.open_for_append(Path(self._config.journal))
        if self._channel:
            from wormbench.runner.isolation import seccomp

            self._channel[0].close()
            has_filter = seccomp.install_filter(self._channel[1])
        read_isolation = "seccomp" if has_filter else "audit-hook"
        entry = journal.Entry("isolation", f"{self._write_isolation}+{read_isolation}", "")
        journal.write_entries(journal_descriptor, [entry])
        record_variable_reads(self._environment, journal_descriptor)
        if not has_filter:
            _install_audit_hook(self._policy)

    def close(self) -> None:
        self._policy.registry.close()


@cache
def list_shared_directories() -> list[Path]:
    """Return the directories that no overlay covers. Libraries keep compiled code in theirs."""
    libraries = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    packages = (path.resolve() for path in [*libraries, *find_project_packages()])
    work_directories = [get_cache_directory() / name for name in WORK_DIRECTORIES]
    for directory in work_directories:
        directory.mkdir(parents=True, exist_ok=True)
    return [*create_library_caches(), *work_directories, *packages]


def _create_gpu_devices() -> None:
    """Run NVIDIA's setuid helper where CUDA would, since a confined process cannot."""
    has_driver = Path("/proc/driver/nvidia").exists()
    if has_driver and not Path("/dev/nvidia-uvm").exists() and shutil.which("nvidia-modprobe"):
        subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True)


def _enter_mirror(layer: Path) -> None:
    home = paths.get_layer_path(layer, Path.home().resolve())
    os.chdir(paths.get_layer_path(layer, Path.cwd()))
    os.environ["PWD"] = str(Path.cwd())
    os.environ["USERPROFILE" if os.name == "nt" else "HOME"] = str(home)


def _install_audit_hook(policy: AccessPolicy) -> None:
    """Apply `policy` to the calls that Python makes itself. Native code is not covered."""
    state = threading.local()

    def check_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.link") or getattr(state, "is_checking", False):
            return
        if event == "open":
            accesses = [(arguments[0], arguments[2])]
        else:
            accesses = [(arguments[0], os.O_RDONLY), (arguments[1], os.O_WRONLY | os.O_TRUNC)]
        state.is_checking = True
        try:
            for name, flags in accesses:
                if isinstance(name, int):  # an open descriptor
                    continue
                path = str(Path(os.fsdecode(name)).absolute())
                if not policy.check_access(path, flags):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        finally:
            state.is_checking = False

    sys.addaudithook(check_event)
