"""Record the inputs of a fit's workers, so that no result mixes two versions of one."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from wormbench.errors import WormbenchError
from wormbench.io.files import compute_file_digest

# Larger files, such as pretrained weights, are fingerprinted by evenly spread blocks.
MAX_HASHED_BYTES = 256 << 20
BLOCK_COUNT = 1024
BLOCK_BYTES = 64 << 10
ABSENT = "absent"  # the digest of a missing file or an unset variable

Kind = Literal["read", "library", "variable", "isolation"]


class Entry(NamedTuple):
    kind: Kind
    name: str  # a path, or the name of a library, a variable or an isolation mechanism
    digest: str  # or the library's version


class InconsistentInputsError(WormbenchError):
    """An input changed during a run, so the finished fits cannot form one result."""


def compute_fingerprint(path: Path) -> str:
    """Return a digest of the file's content, or `ABSENT`."""
    if not path.is_file():
        return ABSENT
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=100_000)
def _hash_file_version(path: Path, size: int, *times: int) -> str:
    if size <= MAX_HASHED_BYTES:
        return compute_file_digest(path)
    sha = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(BLOCK_COUNT):
            file.seek(block * (size - BLOCK_BYTES) // (BLOCK_COUNT - 1))
            sha.update(file.read(BLOCK_BYTES))
    return sha.hexdigest()


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)


def write_entries(descriptor: int, entries: Iterable[Entry]) -> None:
    """Append in one write, which survives a kill and which several processes can share."""
    content = "".join(f"\n{json.dumps(entry)}" for entry in entries).encode()
    while content:  # after a partial write, the next one raises the cause
        content = content[os.write(descriptor, content) :]


def append_entries(path: Path, entries: Iterable[Entry]) -> None:
    descriptor = open_for_append(path)
    try:
        write_entries(descriptor, entries)
    finally:
        os.close(descriptor)


def read_entries(path: Path) -> list[Entry]:
    """Return the distinct entries. Raises ValueError if the journal is damaged."""
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [Entry(*json.loads(line)) for line in dict.fromkeys(lines) if line]


def select_digests(entries: Iterable[Entry], kind: Kind) -> dict[str, str]:
    return {entry.name: entry.digest for entry in entries if entry.kind == kind}


def find_changed_file(entries: Iterable[Entry]) -> str | None:
    """Return the path of a file that was edited, created or deleted after it was read."""
    for entry in set(entries):
        if entry.kind == "read" and compute_fingerprint(Path(entry.name)) != entry.digest:
            return entry.name
    return None


def format_change_message(name: str) -> str:
    return (
        f"{name} changed while the run was going, so its folds would not all use the same one. "
        "Run it again."
    )


def check_consistency(entries: Iterable[Entry]) -> None:
    """Raise `InconsistentInputsError` if an input occurs with two digests."""
    digests: dict[tuple[str, str], str] = {}
    for entry in entries:
        if digests.setdefault((entry.kind, entry.name), entry.digest) != entry.digest:
            raise InconsistentInputsError(format_change_message(entry.name))
