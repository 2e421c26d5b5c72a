"""Locate, hash and read files, and write them atomically."""

import bz2
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wormbench.errors import WormbenchError

PathLike = str | os.PathLike[str]
MAX_DOCUMENT_BYTES = 16 << 20
MAX_JSON_BYTES = 256 << 20
FINGERPRINT_SAMPLE_BYTES = 64 << 10


class CacheSubdirectory(StrEnum):
    """The subdirectories of the cache that hold fits or data. No model may open their files."""

    RUNS = "runs"
    DESCRIBE = "describe"
    WRITE_REGISTRY = "written"
    DANDI = "dandi"
    MIRROR = "mirror"
    FAILED_PROBES = "caught"


def get_cache_directory() -> Path:
    """Return the directory of downloads and run caches, all of which can be recreated."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("WORMBENCH_CACHE") or user_cache_path("wormbench")).resolve()


def get_resource_path(name: str) -> Path:
    """Return a path relative to the repository root, or its copy inside an installed wheel."""
    package_directory = Path(__file__).parents[1]
    wheel_resources = package_directory / "resources"
    root = wheel_resources if wheel_resources.is_dir() else package_directory.parents[1]
    return root / name


def metric_path(name: str = "masked_r2") -> str:
    """Return the path to pass to `evaluate.load`. `name` is masked_r2 or rollout_skill."""
    return str(get_resource_path(f"metric/{name}"))


def compute_digest(description: Any, arrays: Iterable[np.ndarray] = ()) -> str:
    """Return the SHA-256 of `description` as JSON (sorted keys, no spaces), then of `arrays`."""
    canonical_json = json.dumps(description, sort_keys=True, separators=(",", ":"))
    hasher = hashlib.sha256(canonical_json.encode())
    for array in arrays:
        hasher.update(f"{array.dtype.str}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sample_fingerprint(path: Path) -> str:
    """Return `size:digest` of a file's first and last bytes, which identifies its copies."""
    size = path.stat().st_size
    with path.open("rb") as file:
        hasher = hashlib.sha256(file.read(FINGERPRINT_SAMPLE_BYTES))
        file.seek(max(0, size - FINGERPRINT_SAMPLE_BYTES))
        hasher.update(file.read())
    return f"{size}:{hasher.hexdigest()[:16]}"


def read_document(path: PathLike, max_format: int, description: str) -> dict[str, Any]:
    """Read a JSON file that wormbench wrote, whose `format` must be at most `max_format`.

    `description` names the type of document in error messages.
    """
    prefix = f"{path} is not a {description}"
    if Path(path).stat().st_size > MAX_DOCUMENT_BYTES:
        raise WormbenchError(f"{prefix}: it is over {MAX_DOCUMENT_BYTES >> 20} MiB.")
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        raise WormbenchError(f"{prefix}: it is not JSON, or is cut off.") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise WormbenchError(f"{prefix}: it has no format version.")
    if document["format"] > max_format:
        raise WormbenchError(
            f"{path} has format {document['format']}, and this release reads up to "
            f"{max_format}. Upgrade wormbench."
        )
    return document


def read_json(path: Path) -> Any:
    """Parse a `.json` or `.json.bz2` file."""
    try:
        with (bz2.open if path.suffix.lower() == ".bz2" else open)(path, "rb") as file:
            return json.loads(file.read(MAX_JSON_BYTES))
    except (ValueError, OSError, EOFError, RecursionError):
        raise WormbenchError(
            f"{path.name} is not JSON, is cut off, or is over {MAX_JSON_BYTES >> 20} MiB. Save or "
            "download it again."
        ) from None


def check_writable(path: PathLike) -> Path:
    """Create the parent directory, raise if `path` is not writable, and return it resolved.

    Call it before a long computation, so that the computation does not end in a failed write.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if (target.exists() and not target.is_file()) or not os.access(target.parent, os.W_OK):
        raise WormbenchError(f"Cannot write {path}. Give a file name in a writable directory.")
    return target


@contextmanager
def atomic_writer(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file whose content replaces `path` only once it is complete and on disk."""
    target = check_writable(path)
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno and not error.filename:  # such as ENOSPC
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory that replaces an empty or absent `directory` on success."""
    from tempfile import TemporaryDirectory

    target = directory.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".draft-") as temporary_directory:
        staging_directory = Path(temporary_directory, "draft")
        staging_directory.mkdir()
        yield staging_directory
        if target.is_dir():
            target.rmdir()  # Windows cannot rename over a directory, even an empty one
        staging_directory.replace(target)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with atomic_writer(path) as file:
        file.write(text.encode())
