"""Locate, recognise and read a dataset directory, locally or on the Hub."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.io.archive import SizeLimitError, open_archive
from wormbench.io.files import PathLike, read_document

ARRAYS_FILE = "arrays.npz"
CARD_FILE = "README.md"
CACHED_CARD_FILE = "dataset_info.json"
QUALITY_FILE = "quality.html"  # contains plots of the traces
CONTENT_HASH_LENGTH = 16
CONTENT_REFERENCE = re.compile(rb"data/[0-9a-f]{16}/[\w-]+\.parquet|, content [0-9a-f]{16}")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
PARQUET_SIGNATURE = b"PAR1"
ARROW_SIGNATURES = (b"ARROW1", b"\xff\xff\xff\xff")  # the file format and the stream format
MAX_SCHEMA_BYTES = 256 << 10


@dataclass(frozen=True)
class DatasetKind:
    """The manifest, default location and build command of one type of dataset."""

    manifest_file: str
    format: int
    default_directory: str
    environment_variable: str  # overrides `default_directory`
    build_command: str

    def locate(self, data: PathLike | None) -> Path:
        """Return the directory of `data`, a path or Hub id, or of the default dataset."""
        name = os.fspath(
            data or os.environ.get(self.environment_variable) or self.default_directory
        )
        directory = resolve_dataset_directory(
            name, [self.manifest_file, f"data/*/{ARRAYS_FILE}"], self.build_command
        )
        if not (directory / self.manifest_file).is_file():
            out_option = "" if name == self.default_directory else f" --out {name}"
            raise WormbenchError(
                f"There is no wormbench dataset in {name}. "
                f"Build it with: {self.build_command}{out_option}"
            )
        return directory

    def read_manifest(self, directory: Path) -> dict[str, Any]:
        return read_document(directory / self.manifest_file, self.format, "dataset manifest")

    @contextmanager
    def open_dataset(
        self, directory: Path
    ) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
        """Yield the manifest and the arrays. Report a data error in the block as corruption."""
        manifest = self.read_manifest(directory)
        try:
            with open_archive(directory / "data" / manifest["content"] / ARRAYS_FILE) as archive:
                arrays = {name: archive.read(name) for name in archive.names}
            yield manifest, arrays
        except SizeLimitError as error:
            raise WormbenchError(
                f"The dataset in {directory} is too large: {error} Build it from fewer recordings."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise WormbenchError(
                f"The dataset in {directory} is incomplete or damaged. Build it again: "
                f"{self.build_command} --out {directory}"
            ) from None


def resolve_dataset_directory(name: str, file_patterns: Sequence[str], build_command: str) -> Path:
    """Return the path `name`, or download `file_patterns` if it is absent and is a Hub id."""
    directory = Path(name).expanduser()
    if directory.exists() or not HUB_ID.fullmatch(name):
        return directory
    return download_dataset(
        name, file_patterns, f"Check the name, or build the data: {build_command} --out {name}"
    )


def download_dataset(
    repository: str, file_patterns: Sequence[str], suggestion: str, revision: str | None = None
) -> Path:
    """Download the matching files from the Hub. `suggestion` ends the error message."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repository,
                repo_type="dataset",
                revision=revision,
                allow_patterns=list(file_patterns),
            )
        )
    except Exception as error:  # the client's errors have no common base
        raise WormbenchError(
            f"{repository} is not a directory, and could not be fetched from the Hugging Face "
            f"Hub ({type(error).__name__}). {suggestion}"
        ) from None


def find_nearby_manifest(path: Path, manifest_file: str) -> dict[str, Any] | None:
    """Return the manifest of the dataset whose card, manifest or data file is `path`, or None."""
    is_data_file = (
        path.parent.parent.name == "data" and len(path.parent.name) == CONTENT_HASH_LENGTH
    )
    if is_data_file or path.name in (manifest_file, CARD_FILE, QUALITY_FILE):
        with suppress(OSError, ValueError):
            directory = path.parents[2] if is_data_file else path.parent
            return json.loads((directory / manifest_file).read_bytes())
    return None


def is_dataset_metadata(path: Path) -> bool:
    """Check for a wormbench dataset card, or its copy in the cache of `datasets`.

    `datasets` reads one of these two files before any data file.
    """
    if path.name not in (CARD_FILE, CACHED_CARD_FILE):
        return False
    return bool(CONTENT_REFERENCE.search(path.read_bytes()))


def list_array_names(path: Path) -> set[str]:
    """Return the names of the arrays in an .npz, or an empty set for any other file."""
    # The Hub's cache stores files without their names.
    if path.suffix == ".npz" or path.parent.name == "blobs":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            return {name.removesuffix(".npy") for name in names if name.endswith(".npy")}
    return set()


def has_columns(path: Path, columns: Iterable[str]) -> bool:
    """Check for a Parquet or Arrow table with all of `columns`, whatever the file's name."""
    size = path.stat().st_size
    with path.open("rb") as file:
        schema = file.read(MAX_SCHEMA_BYTES)
        if schema.startswith(PARQUET_SIGNATURE):
            footer_end = file.seek(max(0, size - 8))
            file.seek(max(0, footer_end - int.from_bytes(file.read(4), "little")))
            schema = file.read(MAX_SCHEMA_BYTES)
        elif not schema.startswith(ARROW_SIGNATURES):
            return False
    # Both formats store a name as plain text after its length.
    patterns = (re.escape(bytes([len(name)])) + b"\0{0,3}" + name.encode() for name in columns)
    return all(re.search(pattern, schema) for pattern in patterns)
