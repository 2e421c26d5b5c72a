"""Write a release with its manifests and Croissant description, and validate one."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wormbench.errors import WormbenchError
from wormbench.io.files import (
    atomic_writer,
    compute_file_digest,
    get_resource_path,
    sample_fingerprint,
    write_directory_atomically,
    write_text,
)
from wormbench.tasks.rollout import reader
from wormbench.tasks.rollout.benchmark import DEFAULT_CHUNK_STEPS, Benchmark, split_into_chunks
from wormbench.tasks.rollout.reader import NETHOBENCH_TABLE_FILE, TENSOR_FILE, WideTable

MAX_TENSOR_BYTES = 64 << 30
# The terms that the Croissant specification's context defines.
CROISSANT_TERMS = (
    "citeAs column extract field fileProperty fileObject fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate "
    "separator source subField transform equivalentProperty"
)
CROISSANT_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: f"cr:{term}" for term in CROISSANT_TERMS.split()},
}
CROISSANT_TYPES = {"int64": "sc:Integer", "bool": "sc:Boolean", "string": "sc:Text"}


def build_release(
    source: str,
    output_directory: Path,
    regions: Sequence[str] | None = None,
    chunk: int | None = None,
    rate_hz: float | None = None,
    simulated: bool = False,
) -> Benchmark:
    """Write a release to `output_directory` atomically, and return its benchmark.

    Args:
        source: A wide table, the directory of a release, or a Hub id.
        output_directory: A directory that is empty or does not exist.
        regions: The columns of a table to keep. The default is `WideTable.regions`.
        chunk: The number of steps in each chunk of a table.
        rate_hz: Steps per second. The default is a source release's rate, or 30 for a table.
        simulated: Whether to label the scores as simulated.
    """
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise WormbenchError(
            f"{output_directory} is not empty. Remove it, or choose another `out=...`."
        )
    if chunk is not None and (chunk < 4 or chunk % 2):
        raise WormbenchError(f"`chunk=...` must be an even integer >= 4; got {chunk}.")
    if rate_hz is not None and not 0 < rate_hz < math.inf:
        raise WormbenchError(f"`rate=...` must be a finite number > 0; got {rate_hz}.")
    with write_directory_atomically(output_directory) as draft_directory:
        tensor_path = draft_directory / TENSOR_FILE
        tensor_path.parent.mkdir(parents=True)
        if Path(source).is_file():
            chunk_steps = chunk or DEFAULT_CHUNK_STEPS
            benchmark = _convert_table(Path(source), regions, chunk_steps, tensor_path)
        elif regions or chunk:
            raise WormbenchError(
                "`region=...` and `chunk=...` apply only to a table, but `source=...` is not a "
                f"file; got {source}."
            )
        else:
            benchmark = _copy_release(source, draft_directory)
        benchmark = replace(
            benchmark,
            rate_hz=rate_hz or benchmark.rate_hz,
            simulated=simulated or benchmark.simulated,
        )
        _write_metadata_files(benchmark, draft_directory)
        # Release the memory map, because some systems cannot rename a mapped file.
        benchmark = replace(benchmark, tensor=np.empty(0))
    benchmark = replace(benchmark, tensor=reader.map_tensor(output_directory / TENSOR_FILE))
    return reader.add_release_fingerprints(benchmark, output_directory)


def stage_dataset(benchmark: Benchmark, output_directory: Path) -> None:
    _save_tensor(output_directory / TENSOR_FILE, benchmark.tensor)
    _write_metadata_files(benchmark, output_directory)


def validate_release(directory: Path) -> Benchmark:
    """Check a release's tensor against its manifests, or against Nethobench's table."""
    benchmark = reader.load(directory)
    if (directory / reader.METADATA_FILE).is_file():
        for name, expected_manifest in _build_manifests(benchmark).items():
            if not pq.read_table(directory / _get_manifest_file(name)).equals(expected_manifest):
                raise WormbenchError(
                    f"The manifest {name} does not match the tensor. Build it again."
                )
        return benchmark
    table = WideTable(directory / NETHOBENCH_TABLE_FILE)
    chunk_steps = benchmark.tensor.shape[-1]
    _, grid_indices = split_into_chunks(*table.read_keys(), chunk_steps)
    chunks = benchmark.tensor.reshape(-1, len(benchmark.regions), chunk_steps)
    for indices, table_values in table.iter_indexed_batches(benchmark.regions, grid_indices):
        tensor_values = chunks[indices // chunk_steps, :, indices % chunk_steps]
        if not np.array_equal(tensor_values, table_values.astype(np.float32), equal_nan=True):
            raise WormbenchError(
                f"The tensor in {directory} differs from its table. Download both again."
            )
    return benchmark


def _convert_table(
    table_path: Path, regions: Sequence[str] | None, chunk_steps: int, tensor_path: Path
) -> Benchmark:
    table = WideTable(table_path)
    region_names = sorted(set(regions or table.regions))
    if not region_names:
        raise WormbenchError(
            f"{table.name} has no numeric column apart from keys, times and poses. Select the "
            "regions with `region=...`."
        )
    layout, grid_indices = split_into_chunks(*table.read_keys(), chunk_steps)
    shape = (*layout.contiguous.shape, len(region_names), chunk_steps)
    if 4 * math.prod(shape) > MAX_TENSOR_BYTES:
        raise WormbenchError(
            f"A tensor of shape {shape} exceeds the limit of {MAX_TENSOR_BYTES >> 30} GiB."
        )
    # Allocate the file first, so that a full disk raises here instead of crashing the memory map.
    _save_tensor(tensor_path, np.broadcast_to(np.float32(np.nan), shape))
    tensor = np.load(tensor_path, mmap_mode="r+")
    chunks = tensor.reshape(-1, len(region_names), chunk_steps)
    for indices, values in table.iter_indexed_batches(region_names, grid_indices):
        chunks[indices // chunk_steps, :, indices % chunk_steps] = values
    tensor.flush()
    return Benchmark(
        np.asarray(tensor),
        tuple(region_names),
        layout,
        source_fingerprints=(sample_fingerprint(table_path),),
        dropped_columns={} if regions else table.dropped_columns,
    )


def _copy_release(source: str, output_directory: Path) -> Benchmark:
    source_directory, benchmark = reader.open_release(source)
    _save_tensor(output_directory / TENSOR_FILE, benchmark.tensor)
    if benchmark.official:  # without the table, the copy could not be verified as official
        shutil.copyfile(
            source_directory / NETHOBENCH_TABLE_FILE, output_directory / NETHOBENCH_TABLE_FILE
        )
    return benchmark


def _save_tensor(path: Path, tensor: np.ndarray) -> None:
    with atomic_writer(path) as file:
        # NumPy writes directly to a real file object, and then drops the errno of a failed write.
        np.save(SimpleNamespace(write=file.write), tensor)


def _write_metadata_files(benchmark: Benchmark, directory: Path) -> None:
    """Write the manifests, the metadata, the Croissant description and the card."""
    manifests = _build_manifests(benchmark)
    tensor_sha256 = compute_file_digest(directory / TENSOR_FILE)
    (directory / "manifests").mkdir()
    for name, manifest in manifests.items():
        pq.write_table(manifest, directory / _get_manifest_file(name))
    mean, sd = benchmark.mean_and_sd
    metadata = {
        "format": reader.FORMAT_VERSION,
        "shape": benchmark.tensor.shape,
        "dimensions": ["sequences", "subsequences", "regions", "timepoints"],
        "region_names": benchmark.regions,
        "rate_hz": float(benchmark.rate_hz),
        "official": benchmark.official,
        "simulated": benchmark.simulated,
        "sha256": tensor_sha256,
        "source_fingerprints": benchmark.source_fingerprints,
        "partition": {name: sequences.tolist() for name, sequences in benchmark.split.items()},
        "mean": mean.tolist(),
        "sd": sd.tolist(),
    }
    write_text(directory / reader.METADATA_FILE, json.dumps(metadata, indent=1) + "\n")
    croissant = _build_croissant(benchmark, directory, manifests, tensor_sha256)
    write_text(directory / "croissant.json", json.dumps(croissant, indent=1))
    template_text = get_resource_path("dataset_card/rollout.md").read_text(encoding="utf-8")
    template = jinja2.Template(template_text, trim_blocks=True)
    card = template.render(benchmark=benchmark, manifests=manifests, **metadata)
    write_text(directory / "README.md", card + "\n")


def _get_manifest_file(name: str) -> str:
    return f"manifests/{name}.parquet"


def _build_manifests(benchmark: Benchmark) -> dict[str, pa.Table]:
    """Return the tables of all chunks, of the short windows, and of the rollout starts."""
    layout = benchmark.layout
    sequence_indices, chunk_indices = np.indices(layout.contiguous.shape)
    split_names = np.full(len(layout.sequence_ids), "unused", dtype="U10")
    for split_name, sequences in benchmark.split.items():
        split_names[sequences] = split_name
    is_evaluated = np.zeros_like(layout.contiguous)
    is_evaluated[*np.transpose(benchmark.starts)] = True
    common_columns = {
        "sequence": sequence_indices,
        "sequenceId": layout.sequence_ids[sequence_indices],
        "subsequence": chunk_indices,
        "first_position": layout.first_position,
        "split": split_names[sequence_indices],
    }

    def build_table(mask: np.ndarray, **extra_columns: np.ndarray) -> pa.Table:
        columns = common_columns | extra_columns
        return pa.table({name: column[mask] for name, column in columns.items()})

    return {
        "subsequences": build_table(
            np.ones_like(is_evaluated), unbroken=layout.contiguous, finite=benchmark.is_finite
        ),
        "short_windows": build_table(benchmark.usable),
        "rollout_starts": build_table(benchmark.can_start, evaluated=is_evaluated),
    }


def _build_croissant(
    benchmark: Benchmark, directory: Path, manifests: Mapping[str, pa.Table], tensor_sha256: str
) -> dict[str, Any]:
    files = [_build_croissant_file(TENSOR_FILE, "application/octet-stream", tensor_sha256)]
    for file in map(_get_manifest_file, manifests):
        sha256 = compute_file_digest(directory / file)
        files.append(_build_croissant_file(file, "application/x-parquet", sha256))
    return {
        "@context": CROISSANT_CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": benchmark.identity.name,
        "description": f"Chunks of {len(benchmark.regions)} regions' activity, for forecasting.",
        "version": f"{reader.FORMAT_VERSION}.0.0",
        "distribution": files,
        "recordSet": [
            {
                "@type": "cr:RecordSet",
                "@id": name,
                "field": [_build_croissant_field(name, column) for column in manifest.schema],
            }
            for name, manifest in manifests.items()
        ],
    }


def _build_croissant_file(file: str, media_type: str, sha256: str) -> dict[str, str]:
    return {
        "@type": "cr:FileObject",
        "@id": Path(file).name,
        "name": Path(file).name,
        "contentUrl": file,
        "encodingFormat": media_type,
        "sha256": sha256,
    }


def _build_croissant_field(manifest_name: str, column: pa.Field) -> dict[str, Any]:
    return {
        "@type": "cr:Field",
        "@id": f"{manifest_name}/{column.name}",
        "dataType": CROISSANT_TYPES[str(column.type)],
        "source": {
            "fileObject": {"@id": f"{manifest_name}.parquet"},
            "extract": {"column": column.name},
        },
    }
