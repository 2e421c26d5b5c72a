"""Temporary storage for the files that the pages and the API receive, and for their results."""

import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import HTTPException

from wormbench.core.results import Result
from wormbench.errors import sanitize_text
from wormbench_space import limits

MAX_FILE_NAME_BYTES = 240


def create_token() -> str:
    return secrets.token_hex(16)


@dataclass
class Upload:
    path: Path  # the only file in its directory
    size_bytes: int
    created_at: float = field(default_factory=time.time)

    @property
    def remaining_seconds(self) -> float:
        return self.created_at + 3600 * limits.RETENTION_HOURS - time.time()


@dataclass(kw_only=True)
class ScoredUpload(Upload):
    result: Result
    visitor_id: str
    allow_partial: bool
    token: str = field(default_factory=create_token)  # grants access to the result page
    withdrawal_key: str = field(default_factory=create_token)
    listing_lock: threading.Lock = field(default_factory=threading.Lock)


class UploadStore:
    """Keep uploads until they expire, and evict the oldest when the store is over its limits."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._uploads: dict[str, Upload] = {}  # by path, oldest first

    @contextmanager
    def allocate_path(self, file_name: str) -> Iterator[Path]:
        """Yield a unique path, and delete it unless the block passes it to `add`."""
        path = self._directory / create_token() / sanitize_file_name(file_name)
        path.parent.mkdir(parents=True)
        try:
            yield path
        finally:
            if str(path) not in self._uploads:
                shutil.rmtree(path.parent, ignore_errors=True)

    def add(self, upload: Upload) -> None:
        with self._lock:
            self._uploads[str(upload.path)] = upload
        self.evict()

    @contextmanager
    def consume(self, path: str) -> Iterator[Upload]:
        """Yield the unscored upload at the client-supplied `path`, and then delete it."""
        with self._lock:
            upload = self._uploads.get(path)
            if upload is None or isinstance(upload, ScoredUpload):
                raise HTTPException(
                    400, "Upload a file for each call. With gradio_client, pass handle_file(path)."
                )
            del self._uploads[path]
        try:
            yield upload
        finally:
            shutil.rmtree(upload.path.parent, ignore_errors=True)

    def list_scored(self) -> list[ScoredUpload]:
        """Return the scored uploads, newest first."""
        self.evict()
        with self._lock:
            uploads = reversed(self._uploads.values())
            return [upload for upload in uploads if isinstance(upload, ScoredUpload)]

    def get_scored(self, token: str) -> ScoredUpload:
        for upload in self.list_scored():
            if secrets.compare_digest(upload.token.encode(), token.encode()):
                return upload
        raise HTTPException(
            410,
            f"This result has expired. A result is kept for up to {limits.RETENTION_HOURS} hours, "
            "and not over a restart. Upload the file again.",
        )

    def evict(self) -> None:
        with self._lock:
            total_bytes = sum(upload.size_bytes for upload in self._uploads.values())
            for key, upload in list(self._uploads.items()):
                if (
                    upload.remaining_seconds <= 0
                    or len(self._uploads) > limits.MAX_STORED_UPLOADS
                    or total_bytes > limits.MAX_STORED_BYTES
                ):
                    total_bytes -= self._uploads.pop(key).size_bytes
                    shutil.rmtree(upload.path.parent, ignore_errors=True)


def sanitize_file_name(file_name: str) -> str:
    """Return a valid file name. Shorten it in the middle, since seeds usually come last."""
    name = sanitize_text(file_name).replace("/", "_").replace("\\", "_").lstrip(".") or "upload"
    encoded = name.encode()
    if len(encoded) <= MAX_FILE_NAME_BYTES:
        return name
    half = MAX_FILE_NAME_BYTES // 2
    return f"{encoded[:half].decode(errors='ignore')}…{encoded[-half:].decode(errors='ignore')}"
