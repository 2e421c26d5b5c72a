"""Read wide tables, and releases in wormbench's or Nethobench's format, locally or from the Hub."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wormbench.errors import WormbenchError
from wormbench.io.columns import ColumnReader
from wormbench.io.dataset_reader import download_dataset, resolve_dataset_directory
from wormbench.io.files import PathLike, compute_file_digest, read_document, sample_fingerprint
from wormbench.tasks.rollout.benchmark import Benchmark, ChunkLayout, split_into_chunks

FORMAT_VERSION = 1
DEFAULT_DIRECTORY = "wormbench-rollout"
ENVIRONMENT_VARIABLE = "WORMBENCH_ROLLOUT_DATA"
BUILD_COMMAND = "wormbench rollout data build"
METADATA_FILE = "rollout.json"
TENSOR_FILE = "data/tensor.npy"
CHUNK_MANIFEST_FILE = "manifests/subsequences.parquet"

HUB_ID = "Nethobench/nethobench-widefield-v1"
HUB_REVISION = "6e45145353ec1b99b22984a4075187cd9bba5408"
NETHOBENCH_TENSOR_FILE = "data/data100_ba16.npy"
NETHOBENCH_TABLE_FILE = "data/data-clean-all.parquet"
OFFICIAL_SHA256 = {
    NETHOBENCH_TENSOR_FILE: "d77a70c594ae851c969cd3242a774607238dbf37ac3e526a66f98d6685668af5",
    NETHOBENCH_TABLE_FILE: "7b8ecd89b8f94fac6e377883965227a24613fcbaa498e4779eda0f7145798d98",
}

KEY_COLUMNS = ("sequenceId", "itemPosition")
# Names of columns that count time or rows, such as `time`, `Time (s)`, `frame_idx` and `level_0`.
TIME_COLUMN_PATTERN = re.compile(
    r"t|t(s|sec|ms)|(elapsed|abs|rel)?((date|frame)?time(stamp|step|point)?|date|clock|elapsed"
    r"|second|sec|frame|sample|step|row|index|idx|level0)s?"
    r"(in)?(s|secs?|seconds|ms|msec|us|ns|min|id|idx|index|n|no|nr|num|number|count)?"
)
# A tracked body part's columns, such as `NOSE_X`, `noseY`, `x_nose` and `nose_likelihood`.
POSE_FIELDS = {"x", "y", "z", "likelihood", "confidence", "conf", "score", "prob", "p"}
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


class WideTable(ColumnReader):
    """A table with one row for each step, the two key columns, and one column for each region."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, KEY_COLUMNS)
        self._value_columns = set(self.names) - set(map(self.find_column, KEY_COLUMNS))

    @cached_property
    def dropped_columns(self) -> dict[str, str]:
        """Return the columns that are neither keys nor regions, each with the reason."""
        pose_columns = _find_pose_columns(self._value_columns)
        reasons = {}
        for name in sorted(self._value_columns):
            if name in pose_columns:
                reasons[name] = "pose column"
            elif _is_time_column(name):
                reasons[name] = "time or index column"
            elif self.is_text(name):
                reasons[name] = "text column"
        return reasons

    @property
    def regions(self) -> list[str]:
        return sorted(self._value_columns - self.dropped_columns.keys())

    @property
    def cell_count(self) -> int:
        return self.row_count * len(self.names)

    def read_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's sequenceId and itemPosition."""
        batches = []
        for batch in self.iter_batches(KEY_COLUMNS):
            if not (np.abs(batch) < 2**53).all() or (batch % 1).any():
                raise WormbenchError(
                    f"In {self.name}, every {' and '.join(KEY_COLUMNS)} must be an integer of "
                    "magnitude below 2**53."
                )
            batches.append(batch.T.astype(np.int64))
        if not any(batch.size for batch in batches):
            raise WormbenchError(f"{self.name} has no rows.")
        sequence_ids, positions = np.hstack(batches)
        return sequence_ids, positions

    def iter_indexed_batches(
        self, columns: Sequence[str], row_indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of `row_indices` and their values, without the rows whose index is −1."""
        offset = 0
        for batch in self.iter_batches(columns):
            indices = row_indices[offset : offset + len(batch)]
            offset += len(batch)
            yield indices[indices >= 0], batch[indices >= 0]


def load(data: PathLike | None = None, *, short: bool = False) -> Benchmark:
    """Open a directory or a Hub id: by default $WORMBENCH_ROLLOUT_DATA, or ./wormbench-rollout."""
    _, benchmark = open_release(data, short)
    return benchmark


def open_release(data: PathLike | None, short: bool = False) -> tuple[Path, Benchmark]:
    """Return the local directory of a release, and its benchmark."""
    name = os.fspath(data or os.environ.get(ENVIRONMENT_VARIABLE) or DEFAULT_DIRECTORY)
    if name == HUB_ID:
        return _download_official_release(short)
    files = [METADATA_FILE, TENSOR_FILE, CHUNK_MANIFEST_FILE, NETHOBENCH_TABLE_FILE]
    directory = resolve_dataset_directory(name, files, BUILD_COMMAND)
    if (directory / METADATA_FILE).is_file():
        return directory, _open_wormbench_release(directory, short)
    if (directory / NETHOBENCH_TENSOR_FILE).is_file():
        return directory, _open_nethobench_release(directory, short)
    raise WormbenchError(f"There is no release in {name}. Build one with: {BUILD_COMMAND}")


def map_tensor(path: Path) -> np.ndarray:
    """Memory-map a release's tensor, and check its type and shape."""
    try:
        tensor = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise WormbenchError(f"{path} is truncated, or is not a plain NumPy array.") from None
    if tensor.ndim != 4 or tensor.dtype != np.float32 or tensor.shape[-1] % 2:
        raise WormbenchError(
            f"{path} must be float32 with the shape (sequences, chunks, regions, steps), and an "
            f"even number of steps; got {tensor.dtype} of shape {tensor.shape}."
        )
    return np.asarray(tensor)


def add_release_fingerprints(benchmark: Benchmark, directory: Path) -> Benchmark:
    """Add the fingerprints of a release's tensor and table, so that no worker may open a copy."""
    paths = [directory / file for file in (TENSOR_FILE, *OFFICIAL_SHA256)]
    fingerprints = {sample_fingerprint(path) for path in paths if path.is_file()}
    fingerprints.update(benchmark.source_fingerprints)
    return replace(benchmark, source_fingerprints=tuple(sorted(fingerprints)))


def _find_pose_columns(names: Iterable[str]) -> set[str]:
    """Return the columns of each body part that has an x and a y. `area_x` alone is a region."""
    body_parts: dict[tuple[str, ...], dict[str, str]] = {}  # body part → column → field
    for name in names:
        words = [word.lower() for word in WORD_PATTERN.findall(name)]
        for index, word in enumerate(words):
            if word in POSE_FIELDS:
                body_parts.setdefault((*words[:index], *words[index + 1 :]), {})[name] = word
    pose_columns: set[str] = set()
    for fields in body_parts.values():
        if {"x", "y"} <= set(fields.values()):
            pose_columns.update(fields)
    return pose_columns


def _is_time_column(name: str) -> bool:
    return bool(TIME_COLUMN_PATTERN.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def _download_official_release(short: bool) -> tuple[Path, Benchmark]:
    advice = "Try again, or pass the directory of a copy."
    directory = download_dataset(HUB_ID, list(OFFICIAL_SHA256), advice, HUB_REVISION)
    benchmark = _open_nethobench_release(directory, short)
    if not benchmark.official:
        raise WormbenchError(f"The download does not match its checksums. Delete {directory}.")
    return directory, benchmark


def _open_wormbench_release(directory: Path, short: bool) -> Benchmark:
    metadata = read_document(directory / METADATA_FILE, FORMAT_VERSION, "release's metadata")
    tensor = map_tensor(directory / TENSOR_FILE)
    tensor_sha256 = compute_file_digest(directory / TENSOR_FILE)
    if tensor_sha256 != metadata.get("sha256"):
        raise WormbenchError(
            f"The tensor in {directory} does not match its checksum. Build it again."
        )
    try:
        manifest = pq.read_table(directory / CHUNK_MANIFEST_FILE)
        sequence_ids, first_position, contiguous = (
            manifest[column].to_numpy().reshape(tensor.shape[:2])
            for column in ("sequenceId", "first_position", "unbroken")
        )
        regions = np.reshape(metadata["region_names"], tensor.shape[2]).astype(str).tolist()
        simulated = bool(metadata["simulated"])
        rate_hz = abs(metadata["rate_hz"])
        fingerprints = tuple(map(str, metadata.get("source_fingerprints", ())))
    except (ValueError, LookupError, TypeError, OSError, pa.ArrowException):
        raise WormbenchError(f"The release in {directory} is damaged. Build it again.") from None
    layout = ChunkLayout(sequence_ids[:, 0], first_position, contiguous)
    official = tensor_sha256 == OFFICIAL_SHA256[NETHOBENCH_TENSOR_FILE] and _matches_official_table(
        directory / NETHOBENCH_TABLE_FILE, regions, layout, tensor.shape[-1]
    )
    benchmark = Benchmark(
        tensor,
        tuple(regions),
        layout,
        rate_hz,
        official,
        simulated,
        short,
        source_fingerprints=fingerprints,
    )
    return add_release_fingerprints(benchmark, directory)


def _matches_official_table(
    path: Path, regions: list[str], layout: ChunkLayout, chunk_steps: int
) -> bool:
    """Check that `path` is the official table, and that `regions` and `layout` follow from it.

    The tensor determines the split, but only the table determines names, ids, gaps and starts.
    """
    if not path.is_file() or compute_file_digest(path) != OFFICIAL_SHA256[NETHOBENCH_TABLE_FILE]:
        return False
    table = WideTable(path)
    expected_layout, _ = split_into_chunks(*table.read_keys(), chunk_steps)
    has_same_layout = all(map(np.array_equal, astuple(layout), astuple(expected_layout)))
    return has_same_layout and regions == table.regions


def _open_nethobench_release(directory: Path, short: bool) -> Benchmark:
    """Open the tensor with its source table, because the tensor has no ids, names or gaps."""
    tensor = map_tensor(directory / NETHOBENCH_TENSOR_FILE)
    if not (directory / NETHOBENCH_TABLE_FILE).is_file():
        raise WormbenchError(
            f"{directory} lacks {NETHOBENCH_TABLE_FILE}, which shows the gaps in recordings. "
            "Download it."
        )
    table = WideTable(directory / NETHOBENCH_TABLE_FILE)
    layout, _ = split_into_chunks(*table.read_keys(), tensor.shape[-1])
    expected_shape = (*layout.contiguous.shape, len(table.regions), tensor.shape[-1])
    if tensor.shape != expected_shape:
        raise WormbenchError(
            f"The tensor in {directory} has the shape {tensor.shape}, but its table implies "
            f"{expected_shape}. Download both again."
        )
    official = all(
        compute_file_digest(directory / file) == sha256 for file, sha256 in OFFICIAL_SHA256.items()
    )
    benchmark = Benchmark(
        tensor,
        tuple(table.regions),
        layout,
        official=official,
        short=short,
        dropped_columns=table.dropped_columns,
    )
    return add_release_fingerprints(benchmark, directory)
