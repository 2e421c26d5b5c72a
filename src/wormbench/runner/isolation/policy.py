"""Decide which files a worker may open, and journal the ones that it reads."""

import os
import re
import stat
import time
from collections.abc import Sequence
from functools import cached_property
from importlib.util import source_from_cache
from pathlib import Path

from wormbench.core.task import FileGuard
from wormbench.core.task_registry import find_task
from wormbench.errors import describe_error
from wormbench.io.files import CacheSubdirectory, get_cache_directory, sample_fingerprint
from wormbench.runner import journal
from wormbench.runner.environment import is_installed
from wormbench.runner.isolation import paths
from wormbench.runner.isolation.config import IsolationConfig
from wormbench.runner.isolation.library_caches import is_shared_file
from wormbench.runner.isolation.ownership import WriteRegistry
from wormbench.runner.isolation.paths import is_within

CODE_FILE = re.compile(r"\.(py|pyc|so(\.\d+)*)$")
BYTECODE_FILE = re.compile(r"__pycache__[/\\][^./\\]+\.[^./\\]+(\.opt-\d)?\.pyc$")
KERNEL_FILE = re.compile(r"/(proc/(?!.*/(fd|cwd|root)/)|sys/|dev/(?!shm/))")
HUB_SNAPSHOT = re.compile(r"[/\\]models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]")
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
NO_CONTENT_FLAGS = getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_PATH", 0)


class AccessPolicy:
    """One worker's rules. `overlays` are copy-on-write, apart from `shared_directories`."""

    def __init__(
        self,
        config: IsolationConfig,
        project_directories: Sequence[Path],
        overlays: Sequence[Path],
        shared_directories: Sequence[Path],
    ) -> None:
        cache = get_cache_directory()
        self._config = config
        self._project_directories = project_directories
        self._system_projects = list(filter(paths.is_system_file, project_directories))
        self._overlays = overlays
        self._shared_directories = shared_directories
        self._protected_directories = [cache / name for name in CacheSubdirectory]
        private_directories = [os.environ.get("TMPDIR"), config.layer, config.workdir]
        self._private_directories = [os.path.realpath(path) for path in private_directories if path]
        self._job_directories = [config.job_directory, config.parent or config.job_directory]
        self._package = [config.model_package] if config.model_package else []
        self._source_sizes = {text.partition(":")[0] for text in config.source_fingerprints}
        self._journaled: set[journal.Entry] = set()
        self.registry = WriteRegistry(
            cache / CacheSubdirectory.WRITE_REGISTRY, config.writer, config.parent
        )

    def check_access(self, path: str, flags: int) -> bool:
        """Return whether the worker may open the absolute `path` with these `open` flags."""
        if flags & NO_CONTENT_FLAGS or KERNEL_FILE.match(path):
            return True
        reads = not flags & os.O_WRONLY
        if reads and BYTECODE_FILE.search(path):  # an import opens this in place of the source
            path = source_from_cache(path)
        if reads and CODE_FILE.search(path) and self._is_library_file(path):
            return True  # by far the commonest case
        try:
            return self._check_file(os.path.normpath(path), os.path.realpath(path), flags)
        except Exception as error:  # the work cannot be vouched for, as when the disk is full
            return self._refuse(
                f"The model's access to {path} could not be checked: {describe_error(error)}"
            )

    def _record_entry(self, entry: journal.Entry) -> None:
        if entry not in self._journaled:
            journal.append_entries(Path(self._config.journal), [entry])
            self._journaled.add(entry)

    def _check_file(self, path: str, real_path: str, flags: int) -> bool:
        if is_within(real_path, self._private_directories):
            self._record_absence_in_mirror(real_path, flags)
            return True
        is_job_file = is_within(real_path, self._job_directories)
        if is_within(real_path, self._protected_directories) and not is_job_file:
            return self._refuse(
                f"The model tried to open {path}, which belongs to another fold or run, or to the "
                "benchmark. Load a fit that you want to inspect outside of a run."
            )
        truncates = bool(flags & (os.O_TRUNC | os.O_EXCL))
        writes = bool(flags & WRITE_FLAGS)
        is_copy_on_write = is_within(real_path, self._overlays) and not is_within(
            real_path, self._shared_directories
        )
        if is_copy_on_write and not truncates and self._is_in_layer(real_path):
            return True
        # An overlay copies the old content on any open for writing, and the copy is readable.
        keeps_content = not flags & os.O_WRONLY or is_copy_on_write
        if keeps_content and not truncates and not self._check_read(path, real_path, writes):
            return False
        if writes and not is_copy_on_write and not is_shared_file(real_path):
            self.registry.record_write(real_path, truncates)
        return True

    def _record_absence_in_mirror(self, real_path: str, flags: int) -> None:
        """Journal a missing file of the project, which a mirror has no link for."""
        layer = Path(self._config.layer)
        if flags & WRITE_FLAGS or not is_within(real_path, [layer]) or Path(real_path).exists():
            return
        original_path = str(paths.get_original_path(layer, Path(real_path)))
        if not os.path.lexists(original_path):
            self._check_read(original_path, original_path, writes=False)

    def _check_read(self, path: str, real_path: str, writes: bool) -> bool:
        try:
            status = Path(real_path).stat()
        except OSError:
            in_project = is_within(real_path, self._project_directories)
            if in_project and not writes and not is_shared_file(real_path):
                self._record_input(path, None)
            return True
        if not stat.S_ISREG(status.st_mode) or not os.access(real_path, os.R_OK):
            return True
        if self._contains_test_data(path, real_path, status.st_size):
            return self._refuse(
                f"The model tried to open {path}, which holds the benchmark's test data. It may "
                "learn only from the `train` that `fit` is given. If that line is meant for "
                'running the file as a script, put it under: if __name__ == "__main__":'
            )
        if snapshot := HUB_SNAPSHOT.search(path):
            self._record_entry(
                journal.Entry("library", snapshot[1].replace("--", "/"), snapshot[2])
            )
        if is_shared_file(real_path):
            return True
        if origin := self.registry.find_foreign_writer(real_path):
            self._config.denial_file.write_text(
                f"{path} {origin}, so it could hold this fold's test data and cannot be read. "
                "Delete it, and keep such files in train.workdir. If you wrote it yourself, "
                "save it again.",
                "utf-8",
                "backslashreplace",
            )
            return False
        return writes or self.registry.has_written(real_path) or self._record_input(path, status)

    def _record_input(self, path: str, status: os.stat_result | None) -> bool:
        """Journal a file's version, or its absence. Refuse a module saved since the run began."""
        is_shared_object = CODE_FILE.search(path) and not path.endswith(".py")
        if self._is_library_file(path) or (
            is_shared_object and not is_within(path, self._project_directories)
        ):
            return True
        if is_within(path, [self._config.layer]):  # a mirror's link, which is temporary
            path = os.path.realpath(path)
        if path == self._config.model_file or is_within(path, self._job_directories):
            return True
        digest = journal.compute_fingerprint(Path(path)) if status else journal.ABSENT
        self._record_entry(journal.Entry("read", path, digest))
        is_new = status is not None and self._config.start_time < status.st_mtime <= time.time()
        if is_new and path.endswith(".py"):
            return self._refuse(journal.format_change_message(path))
        return True

    def _contains_test_data(self, path: str, real_path: str, size: int) -> bool:
        fingerprints = self._config.source_fingerprints
        is_candidate = str(size) in self._source_sizes
        if is_candidate and sample_fingerprint(Path(real_path)) in fingerprints:
            return True
        guard = self._file_guard
        return guard is not None and any(guard(Path(name)) for name in {path, real_path})

    @cached_property
    def _file_guard(self) -> FileGuard | None:
        return find_task(self._config.task).get_file_guard(self._config.test_units)

    def _is_library_file(self, path: str) -> bool:
        if is_installed(path):
            return not is_within(path, self._package)
        # A project can lie in a system directory, as in /run/media or /var/lib/jenkins.
        return paths.is_system_file(path) and not is_within(path, self._system_projects)

    def _is_in_layer(self, real_path: str) -> bool:
        return paths.get_layer_path(Path(self._config.layer), Path(real_path)).is_file()

    def _refuse(self, message: str) -> bool:
        if not self._config.refusal_file.exists():
            self._config.refusal_file.write_text(message, "utf-8", "backslashreplace")
        return False
