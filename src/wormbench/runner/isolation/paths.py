"""Classify the paths that a worker accesses."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

PREFIX_DIRECTORIES = ("bin", "etc", "include", "lib", "lib64", "libexec", "sbin", "share", "ssl")
SYSTEM_DIRECTORIES = [
    *("/proc", "/sys", "/run", "/var/lib", "/var/cache", "/usr/local/cuda", "/System", "/Library"),
    *(
        Path(prefix, name)
        for prefix in ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
        for name in PREFIX_DIRECTORIES
    ),
]
SYSTEM_PREFIXES = tuple(f"{directory}{os.sep}" for directory in SYSTEM_DIRECTORIES)


def is_within(path: Path | str, directories: Iterable[Path | str]) -> bool:
    """Compare strings, which is far faster than `Path.is_relative_to`."""
    prefixes = tuple(str(directory).rstrip(os.sep) + os.sep for directory in directories)
    return f"{path}{os.sep}".startswith(prefixes)


def is_system_file(path: Path | str) -> bool:
    return str(path).startswith(SYSTEM_PREFIXES)


def get_layer_path(layer: Path, path: Path) -> Path:
    """Return where a worker's private `layer` holds its version of the absolute `path`."""
    return layer.joinpath(re.sub(r"\W", "", path.drive), *path.parts[1:])


def get_original_path(layer: Path, layer_path: Path) -> Path:
    """Invert `get_layer_path`."""
    root_name, *parts = layer_path.relative_to(layer).parts
    return Path(f"{root_name}:\\" if os.name == "nt" else f"/{root_name}", *parts)
