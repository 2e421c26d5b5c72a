"""Resource limits of the server, the scoring queue and the rate limiter for listings."""

import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import anyio
from fastapi import HTTPException

MAX_QUEUED_UPLOADS = 64
MAX_CONCURRENT_SCORERS = 2
MAX_FORM_BYTES = 16 << 10
UPLOAD_TIMEOUT_MINUTES = 30
RETENTION_HOURS = 2
MAX_STORED_UPLOADS = 500
MAX_STORED_BYTES = 4 << 30
MAX_LISTINGS_PER_HOUR = 100
MAX_LISTINGS_PER_CLIENT = 10

T = TypeVar("T")


class ScoringQueue:
    """Bound the uploads that wait, from the pages and the API together. Waiting uses no thread."""

    def __init__(self) -> None:
        self._slots = anyio.Semaphore(MAX_QUEUED_UPLOADS)
        self._workers = anyio.CapacityLimiter(MAX_CONCURRENT_SCORERS)

    @asynccontextmanager
    async def reserve_slot(self) -> AsyncIterator[None]:
        try:
            self._slots.acquire_nowait()
        except anyio.WouldBlock:
            raise HTTPException(503, "Too many files are waiting. Try again in a minute.") from None
        try:
            yield
        finally:
            self._slots.release()

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._workers)


class ListingRateLimiter:
    def __init__(self) -> None:
        self._listings: deque[tuple[float, str]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def acquire(self, client_id: str) -> Iterator[None]:
        """Count one listing for `client_id`, unless the block raises."""
        with self._lock:
            while self._listings and self._listings[0][0] < time.monotonic() - 3600:
                self._listings.popleft()
            client_count = sum(owner == client_id for _, owner in self._listings)
            if (
                client_count >= MAX_LISTINGS_PER_CLIENT
                or len(self._listings) >= MAX_LISTINGS_PER_HOUR
            ):
                raise HTTPException(
                    429,
                    f"Too many listings: the limit is {MAX_LISTINGS_PER_CLIENT} an hour each, and "
                    f"{MAX_LISTINGS_PER_HOUR} in all. Try again later.",
                )
            yield
            self._listings.append((time.monotonic(), client_id))
