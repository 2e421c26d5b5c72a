"""The state that requests share: one context per task, the leaderboard and the uploads."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from wormbench.core.results import Result
from wormbench.core.task_registry import find_task
from wormbench.harness import Harness
from wormbench.leaderboard.ranking import Ranking
from wormbench.leaderboard.rows import (
    LeaderboardRow,
    build_leaderboard_rows,
    get_reference_labels,
    label_entries,
)
from wormbench.leaderboard.store import Entry, Leaderboard
from wormbench.leaderboard.tables import load_reference_entries
from wormbench.report.components import ExplorerView, Finding, SubmissionGuide
from wormbench_space import limits
from wormbench_space.upload_store import ScoredUpload, UploadStore


class BoardSnapshot:
    """The entries of one board at one time, with their ranks and unique labels."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.ranking = Ranking(entries)
        self.labels = {name: label.full_name for name, label in label_entries(entries).items()}
        self._rows: dict[bool, list[LeaderboardRow]] = {}

    def get_rows(self, together: bool = False) -> list[LeaderboardRow]:
        if together not in self._rows:
            self._rows[together] = build_leaderboard_rows(self.ranking.get_standings(together))
        return self._rows[together]


class TaskContext:
    """One task on one benchmark."""

    def __init__(
        self, name: str, benchmark: Any, leaderboard: Leaderboard, download_directory: Path
    ) -> None:
        self.name = name
        self.benchmark = benchmark
        self.identity = benchmark.identity
        self.task = find_task(name)
        self.metadata = self.task.metadata
        self.reference_labels = get_reference_labels(name)
        self.endpoint_name = "score" if self.metadata.is_main else f"score_{name}"
        self.guide = self._build_guide(download_directory)
        self._leaderboard = leaderboard
        self._board: BoardSnapshot | None = None
        self._board_lock = threading.Lock()

    @cached_property
    def finding(self) -> Finding | None:
        return self.task.report.get_finding()

    def score_file(self, path: Path, allow_partial: bool) -> Result:
        options = {"partial": allow_partial} if self.metadata.has_folds else {}
        return Harness(self.name).score(path, self.benchmark, **options)

    def build_explorer_view(
        self, upload: ScoredUpload, selection: Mapping[str, str]
    ) -> ExplorerView | None:
        return self.task.report.build_explorer_view(
            upload.result, upload.path, self.benchmark, selection
        )

    def get_board(self) -> BoardSnapshot:
        """Return the current board, which is ranked again whenever its entries change."""
        with self._board_lock:
            entries = [
                entry
                for entry in (*self._references, *self._leaderboard.read_entries())
                if entry.board == (self.name, self.identity.digest)
            ]
            if self._board is None or self._board.entries != entries:
                self._board = BoardSnapshot(entries)
            return self._board

    @cached_property
    def _references(self) -> list[Entry]:
        return load_reference_entries(self.name)

    def _build_guide(self, output_directory: Path) -> SubmissionGuide:
        output_directory.mkdir(parents=True)
        if guide := self.task.report.build_guide(self.benchmark, output_directory):
            return guide
        paths = Harness(self.name).export(output_directory, self.benchmark)
        return SubmissionGuide(files=dict.fromkeys(paths, ""))


@dataclass(frozen=True, kw_only=True)
class AppState:
    contexts: Mapping[str, TaskContext]  # the main task is first
    leaderboard: Leaderboard
    uploads: UploadStore
    temp_directory: Path
    is_listing_enabled: bool
    requires_login: bool
    operator_url: str | None
    repository_url: str | None
    queue: limits.ScoringQueue = field(default_factory=limits.ScoringQueue)
    rate_limiter: limits.ListingRateLimiter = field(default_factory=limits.ListingRateLimiter)

    @property
    def max_upload_bytes(self) -> int:
        return max(context.guide.max_bytes for context in self.contexts.values())

    def get_context(self, task_name: str) -> TaskContext:
        """Return the named task's context, or the main task's if `task_name` is empty."""
        name = task_name or next(iter(self.contexts))
        if name not in self.contexts:
            raise HTTPException(404, "This server has no such task.")
        return self.contexts[name]

    def list_recent_uploads(self, visitor_id: str | None, task_name: str) -> list[ScoredUpload]:
        return [
            upload
            for upload in self.uploads.list_scored()
            if upload.visitor_id == visitor_id and upload.result.task == task_name
        ]

    def find_entry(self, withdrawal_key: str) -> Entry | None:
        entries = self.leaderboard.read_entries()
        return next((entry for entry in entries if entry.has_withdrawal_key(withdrawal_key)), None)
