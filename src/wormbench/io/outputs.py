"""Protect the user's files: an output replaces only an earlier output of the same kind.

A kind is recognised by the file's content, so the outputs of every release are recognised.
"""

import csv
import json
import os
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from wormbench.errors import WormbenchError
from wormbench.io.files import MAX_DOCUMENT_BYTES, PathLike, check_writable, write_text

HEADER_BYTES = 4096
PAGE_POLICY = b"\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'"
PAGE_STYLE = b":root { color-scheme: light dark; }\nbody { font: 16px/1.5 system-ui"
# An .npz file states its kind in the zip comment. Releases up to 0.4.0 wrote no comment.
PREDICTIONS_COMMENT = b"wormbench predictions"
EXPORT_COMMENT = b"wormbench export"


class OutputExistsError(WormbenchError):
    """The output path holds a file that wormbench did not write as this kind of output."""

    def __init__(self, message: str = "", *, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class OutputKind:
    description: str  # a noun phrase, for error messages
    matches: Callable[[Path], bool]  # may raise on a file of another format

    def can_write(self, path: PathLike) -> bool:
        """Return whether `path` is absent, empty, or an output of this kind."""
        target = Path(path)
        if not target.exists():
            return True
        with suppress(OSError, ValueError, RecursionError, csv.Error, zipfile.BadZipFile):
            return target.is_file() and (target.stat().st_size == 0 or self.matches(target))
        return False

    def check_replaceable(self, path: PathLike) -> None:
        """Raise `OutputExistsError` unless `can_write(path)`. Create nothing."""
        if not self.can_write(path):
            raise OutputExistsError(
                f"{path} exists and is not {self.description} that wormbench wrote, so it was "
                "left unchanged. Choose another path, or move that file.",
                path=Path(path),
            )

    def check(self, path: PathLike) -> Path:
        """Raise if a write to `path` would fail or destroy a file. Call it before the work."""
        target = check_writable(path)
        self.check_replaceable(path)
        return target

    def write_text(self, path: PathLike, text: str) -> None:
        self.check(path)
        write_text(path, text)

    def find_free_path(self, path: Path) -> Path:
        """Return the first writable path among NAME.EXT, NAME-2.EXT, NAME-3.EXT and so on."""
        if self.can_write(path):
            return path
        candidates = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
        return next(filter(self.can_write, candidates))


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES).replace(b"\r\n", b"\n")


def _read_json_keys(path: Path) -> set[str]:
    with path.open("rb") as file:
        document = json.loads(file.read(MAX_DOCUMENT_BYTES))
    return set(document) if isinstance(document, dict) else set()


def _is_page(path: Path, policy_suffix: bytes) -> bool:
    header = _read_header(path)
    return PAGE_POLICY + policy_suffix in header and PAGE_STYLE in header


def _is_figure(path: Path) -> bool:
    """Recognise Matplotlib output without the date that Matplotlib and editors add by default."""
    content = path.read_bytes()
    if content.startswith(b"%PDF"):
        return b"/Creator (Matplotlib" in content and b"Date (" not in content
    is_matplotlib = b'\n <g id="figure_1">' in content
    return content.startswith(b"<?xml") and is_matplotlib and b"<metadata" not in content


RESULT = OutputKind(
    "a result record", lambda path: {"format", "benchmark", "per_unit"} <= _read_json_keys(path)
)
DATASET_MANIFEST = OutputKind(
    "a dataset manifest", lambda path: {"format", "content"} <= _read_json_keys(path)
)
REPORT = OutputKind("an HTML report", lambda path: _is_page(path, b'">'))
QUALITY_PAGE = OutputKind("a quality page", lambda path: _is_page(path, b'; img-src data:">'))
FINDINGS_PAGE = OutputKind(
    "a findings page", lambda path: b"`wormbench findings` writes this page" in _read_header(path)
)
FIGURE = OutputKind("a figure", _is_figure)


def define_predictions_kind(benchmark: Any, fields: Sequence[str]) -> OutputKind:
    """Return the kind of a run's predictions: an archive, or a CSV file with header `fields`."""
    # The arrays of an archive without a comment: `fields`, or one for each animal.
    array_names = {*fields, *(animal.id for animal in getattr(benchmark, "animals", ()))}

    def is_predictions_file(path: Path) -> bool:
        if zipfile.is_zipfile(path):
            return _is_archive(path, PREDICTIONS_COMMENT, array_names)
        return bool(fields) and _read_header(path).startswith(f"{','.join(fields)}\n".encode())

    return OutputKind("a file of predictions", is_predictions_file)


@contextmanager
def stage_predictions(path: PathLike, kind: OutputKind) -> Iterator[Path]:
    """Yield a temporary path for a task to write, which replaces `path` if the block succeeds."""
    target = kind.check(path)
    staged_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part{target.suffix}")
    try:
        yield staged_path
        if staged_path.exists():
            kind.check_replaceable(path)
            _commit_staged_file(staged_path, target, PREDICTIONS_COMMENT)
    finally:
        staged_path.unlink(missing_ok=True)


def write_export(path: Path, write_files: Callable[[Path], Sequence[Path]]) -> list[Path]:
    """Call `write_files` on a staging path, then move all of its files to `path`, or none."""
    from tempfile import TemporaryDirectory

    directory = path if path.is_dir() else path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory, prefix=".draft-") as temporary_directory:
        staging_root = Path(temporary_directory, "export" if path.is_dir() else path.name)
        exported_paths = write_files(staging_root)
        targets = {
            staged_path: path / staged_path.relative_to(staging_root)
            for staged_path in sorted(Path(temporary_directory).rglob("*"))
            if staged_path.is_file()
        }
        for staged_path, target in targets.items():
            is_export = partial(_is_earlier_export, staged_path=staged_path)
            OutputKind("an export", is_export).check(target)
        for staged_path, target in targets.items():
            _commit_staged_file(staged_path, target.resolve(), EXPORT_COMMENT)
    return [targets[staged_path] for staged_path in exported_paths]


def _is_archive(path: Path, comment: bytes, array_names: Collection[str]) -> bool:
    """Recognise an archive by `comment`, or without a comment by the names of its arrays."""
    with zipfile.ZipFile(path) as archive:
        if archive.comment:
            return archive.comment == comment
        return all(
            member.filename.removesuffix(".npy") in array_names
            and member.compress_type == zipfile.ZIP_STORED
            for member in archive.infolist()
        )


def _commit_staged_file(staged_path: Path, target: Path, comment: bytes) -> None:
    if zipfile.is_zipfile(staged_path):
        with staged_path.open("r+b") as file:
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = comment
            file.flush()
            os.fsync(file.fileno())
    staged_path.replace(target)


def _read_csv_columns(path: Path) -> dict[str, set[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return {name: set(values) for name, *values in zip(*csv.reader(file), strict=True)}


def _is_earlier_export(path: Path, staged_path: Path) -> bool:
    """Return whether `path` has the structure of the new export at `staged_path`."""
    if zipfile.is_zipfile(staged_path):
        with zipfile.ZipFile(staged_path) as archive:
            array_names = {name.removesuffix(".npy") for name in archive.namelist()}
        return _is_archive(path, EXPORT_COMMENT, array_names)
    if staged_path.suffix == ".json":
        keys = _read_json_keys(path)
        if "format" in keys and len(keys) > 1 and keys <= _read_json_keys(staged_path):
            return True
    if staged_path.suffix == ".csv":
        # A constant column is a placeholder. Other values in it are the user's predictions.
        old_columns = _read_csv_columns(path)
        new_columns = _read_csv_columns(staged_path)
        return list(old_columns) == list(new_columns) and all(
            old_columns[name] == values for name, values in new_columns.items() if len(values) == 1
        )
    return path.read_bytes() == staged_path.read_bytes()
