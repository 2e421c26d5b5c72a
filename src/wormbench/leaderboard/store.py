"""Store entries in a directory, one JSON file each. A store has a board for each benchmark."""

import errno
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from wormbench.core.results import Result
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import MAX_DOCUMENT_BYTES, PathLike, compute_digest, write_text
from wormbench.leaderboard.plausibility import OPERATOR_STATUSES

FORMAT = 1
MAX_NAME_LENGTH = 60
MAX_DESCRIPTION_LENGTH = 500
MAX_FIELD_LENGTH = 200  # of authors, code and pretraining
MAX_ENTRIES = 2000
LISTABLE_STATUSES = (*OPERATOR_STATUSES, "self-reported", "suspect")
URL_PATTERN = re.compile(r"https?://[^\s/]+\S*")
NO_PRETRAINING_PATTERN = re.compile(
    r"(no|none|not|nothing|na|notapplicable|false)?|(no|not|without)pretrain(ing|ed)"
    r"|(trained)?fromscratch"
)


@dataclass(frozen=True, kw_only=True)
class Entry:
    format: int = FORMAT
    name: str
    description: str
    listed: str | None = None  # an ISO date; references have none
    user: str | None = None  # a Hugging Face user name
    authors: str | None = None
    code: str | None = None  # a URL
    pretraining: str | None = None  # other training data, or "none", as its authors declare
    withdrawal_digest: str | None = None  # of the secret key that lets its entrant remove it
    result: Result

    @property
    def board(self) -> tuple[str, str]:
        return self.result.task, self.result.benchmark.digest

    def has_withdrawal_key(self, key: str) -> bool:
        return self.withdrawal_digest is not None and self.withdrawal_digest == compute_digest(key)


ENTRY_ADAPTER = TypeAdapter(Entry)


class Leaderboard:
    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory)
        # By path and modification time. None marks an invalid file.
        self._cache: dict[tuple[Path, int], Entry | None] = {}

    def read_entries(self) -> list[Entry]:
        """Return the valid entries. An invalid file is logged once, and is not deleted."""
        return list(self._read_entries_by_path().values())

    def add(
        self,
        result: Result,
        name: str,
        description: str,
        user: str | None = None,
        withdrawal_key: str | None = None,
        **metadata: str | None,
    ) -> Entry:
        """Add an entry, without ever replacing one. `metadata` is for `validate_entry_metadata`."""
        if result.status not in LISTABLE_STATUSES:
            raise WormbenchError(
                f"A {result.status} result is never listed. List the record of a plain test run."
            )
        fields = validate_entry_metadata(name, description, **metadata)
        if withdrawal_key:
            fields["withdrawal_digest"] = compute_digest(withdrawal_key)
        today = datetime.now(UTC).date().isoformat()
        entry = ENTRY_ADAPTER.validate_python(
            {**fields, "listed": today, "user": user, "result": result}
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self.directory, os.W_OK):
            raise PermissionError(errno.EACCES, "Cannot write to the store", str(self.directory))
        with FileLock(self.directory / ".lock"):
            self.check_can_add(entry.board, [entry.name])
            path = self._get_path(entry.board, entry.name)
            write_text(path, json.dumps(asdict(entry), indent=1) + "\n")
        return entry

    def check_can_add(self, board: tuple[str, str], names: Sequence[str]) -> None:
        """Raise if one of `names` exists on `board`, or if `MAX_ENTRIES` would be exceeded."""
        for name in names:
            # Earlier releases derived an entry's path from its name alone.
            legacy_path = self._get_path(None, name)
            legacy_entry = _read_entry(legacy_path) if legacy_path.exists() else None
            has_legacy_entry = legacy_entry is not None and legacy_entry.board == board
            if has_legacy_entry or self._get_path(board, name).exists():
                raise WormbenchError(f"The name {name} is taken. Choose another.")
        if len(list(self.directory.glob("*.json"))) + len(names) > MAX_ENTRIES:
            raise WormbenchError(f"The leaderboard is full, at {MAX_ENTRIES} entries.")

    def remove(self, name: str, predicate: Callable[[Entry], bool] = lambda _: True) -> None:
        """Delete the entry `name` that satisfies `predicate`. It must be on a single board."""
        matches = {
            path: entry
            for path, entry in self._read_entries_by_path().items()
            if normalize_name(entry.name) == normalize_name(name) and predicate(entry)
        }
        if not matches:
            raise WormbenchError(
                f"{self.directory} has no entry named {name!r}. See: wormbench board list"
            )
        boards = sorted({entry.board for entry in matches.values()})
        if len(boards) > 1:
            board_names = format_name_list((f"{task} {digest[:16]}" for task, digest in boards), 10)
            raise WormbenchError(
                f"Several boards have an entry named {name!r}: {board_names}. Choose one with "
                "`task=...` or `dataset=...`."
            )
        for path in matches:
            path.unlink()

    def _read_entries_by_path(self) -> dict[Path, Entry]:
        old_cache = self._cache  # another thread may replace it
        new_cache = {}
        for path in sorted(self.directory.glob("*.json"), key=str):
            with suppress(FileNotFoundError):  # removed concurrently
                key = path, path.stat().st_mtime_ns
                new_cache[key] = old_cache[key] if key in old_cache else _read_entry(path)
        self._cache = new_cache
        return {path: entry for (path, _), entry in new_cache.items() if entry}

    def _get_path(self, board: tuple[str, str] | None, name: str) -> Path:
        identity = [*board, normalize_name(name)] if board else normalize_name(name)
        return self.directory / f"{compute_digest(identity)[:20]}.json"


def validate_entry_metadata(
    name: str,
    description: str,
    authors: str | None = None,
    code: str | None = None,
    pretraining: str | None = None,
) -> dict[str, str]:
    """Return the text fields with normalised whitespace, without the empty optional ones."""
    fields = {
        "name": _validate_text("name", name, MAX_NAME_LENGTH),
        "description": _validate_text("description", description, MAX_DESCRIPTION_LENGTH),
    }
    for field, text in {"authors": authors, "code": code, "pretraining": pretraining}.items():
        if text and text.strip():
            fields[field] = _validate_text(field, text, MAX_FIELD_LENGTH)
    if "/" in unicodedata.normalize("NFKC", name):
        raise WormbenchError(
            f"The name must not contain a slash, which marks a reference; got {fields['name']!r}."
        )
    if "code" in fields and not URL_PATTERN.fullmatch(fields["code"]):
        raise WormbenchError(
            f"The link to the code must be a URL that starts with https://; got {fields['code']!r}."
        )
    return fields


def denies_pretraining(statement: str) -> bool:
    """Return whether the whole `statement` means "none", as "N/A" and "No pretraining" do."""
    return bool(NO_PRETRAINING_PATTERN.fullmatch(re.sub(r"[\W_]", "", statement.casefold())))


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def _read_entry(path: Path) -> Entry | None:
    """Return the entry, or log a warning and return None if the file is invalid."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise WormbenchError(f"it is over {MAX_DOCUMENT_BYTES >> 20} MiB")
        entry = ENTRY_ADAPTER.validate_json(path.read_bytes())
        if entry.format > FORMAT:
            raise WormbenchError(f"it has format {entry.format}. Upgrade wormbench.")
        entry.result.check(path)
        if entry.result.status not in LISTABLE_STATUSES:
            raise WormbenchError(f"its status is {entry.result.status!r}, which cannot be listed")
        if entry.code and not URL_PATTERN.fullmatch(entry.code):
            raise WormbenchError("its `code` is not an HTTP or HTTPS URL")
    except (ValueError, OSError) as error:
        logging.getLogger(__name__).warning("Skipping the entry %s: %s", path, error)
        return None
    return entry


def _validate_text(field: str, text: str, max_length: int) -> str:
    text = " ".join(text.split())
    requirement = f"The {field} must have 1 to {max_length} printable characters"
    if not 1 <= len(text) <= max_length:
        raise WormbenchError(f"{requirement}; got {len(text)}.")
    for character in text:
        if not character.isprintable():
            raise WormbenchError(f"{requirement}; got the character {character!r}.")
    return text
