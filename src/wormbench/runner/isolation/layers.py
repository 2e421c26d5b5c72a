"""Manage layers: the private directories that receive what a worker writes.

A layer holds each file under its absolute path. Where no overlay can be mounted, the worker runs
inside its layer, in which symbolic links stand for the user's files.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from wormbench.runner.isolation.paths import get_layer_path, get_original_path, is_within

# Subdirectories past this many entries are linked whole. The access policy covers writes to them.
MAX_MIRRORED_ENTRIES = 1000


def create_mirror(layer: Path, shared_directories: list[Path]) -> bool:
    """Link the current and the home directory into `layer`. Return False if that is impossible."""
    current_directory = Path.cwd()
    home = Path.home().resolve()
    directories = [*_select_subdirectories(current_directory, shared_directories), home / ".cache"]
    directories += [*current_directory.parents, home, *home.parents]
    try:
        for directory in directories:
            get_layer_path(layer, directory).mkdir(parents=True, exist_ok=True)
        for directory in dict.fromkeys(directories):
            limit = None if directory in (current_directory, home) else MAX_MIRRORED_ENTRIES
            mirror = get_layer_path(layer, directory)
            for entry in _list_entries(directory, limit):
                with suppress(FileExistsError):
                    (mirror / entry.name).symlink_to(entry.path, entry.is_dir())
    except OSError:  # on Windows, links need a privilege
        return False
    return True


def copy_layer(source: Path, target: Path) -> None:
    """Copy what a worker wrote into another worker's layer."""

    def list_ignored(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if not _is_output(source, Path(directory, name))]

    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=list_ignored, dirs_exist_ok=True)


def prune_layer(layer: Path) -> None:
    """Remove everything but what the worker wrote, and `layer` itself if that is nothing."""
    for directory, subdirectories, files in os.walk(layer, topdown=False):
        for path in (Path(directory, name) for name in [*subdirectories, *files]):
            with suppress(OSError):  # a directory that is not empty stays
                if not _is_output(layer, path):
                    path.unlink()
                elif get_original_path(layer, path).is_dir():
                    path.rmdir()
    with suppress(OSError):
        layer.rmdir()


def _is_output(layer: Path, path: Path) -> bool:
    """Distinguish a worker's entries from a mirror's links, an overlay's whiteouts and sockets."""
    if path.is_symlink():
        target = Path(str(path.readlink()).removeprefix("\\\\?\\"))
        return not target.is_absolute() or get_layer_path(layer, target) != path
    return path.is_file() or path.is_dir()


def _select_subdirectories(root: Path, shared_directories: list[Path]) -> list[Path]:
    """Return `root` and its shallowest subdirectories, up to `MAX_MIRRORED_ENTRIES` entries."""
    selected = []
    remaining = MAX_MIRRORED_ENTRIES
    pending = deque([root])
    while pending and remaining > 0:
        directory = pending.popleft()
        entries = _list_entries(directory, remaining + 1)
        is_environment = any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries)
        is_excluded = is_environment or is_within(directory, shared_directories)
        if directory == root or not (is_excluded or len(entries) > remaining):
            selected.append(directory)
            remaining -= len(entries)
            children = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
            pending.extend(Path(entry.path) for entry in children if entry.name != ".git")
    return selected


def _list_entries(directory: Path, limit: int | None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(islice(entries, limit))
    except OSError:
        return []
