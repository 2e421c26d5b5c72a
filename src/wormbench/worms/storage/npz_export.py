"""The download format of the original study: benchmark.npz and benchmark_meta.json."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.archive import open_archive, write_archive
from wormbench.io.files import atomic_writer, read_document
from wormbench.worms import registry
from wormbench.worms.benchmark import CUSTOM_NAME_PATTERN, Animal, Benchmark, assemble_benchmark
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.preprocess import get_official_conditions

FORMAT = 1
ARRAYS_FILE = "benchmark.npz"
META_FILE = "benchmark_meta.json"
EXPORT_SIGNATURE = re.compile(rb'"name": "wormbench|"own_name":')


def export_npz(benchmark: Benchmark, directory: Path) -> list[Path]:
    """Write the arrays and the metadata to `directory`, and return their paths."""
    arrays = {f"X/{animal.id}": animal.x for animal in benchmark.animals}
    arrays |= {f"M/{animal.id}": animal.mask for animal in benchmark.animals}
    metadata = {
        "format": FORMAT,
        "name": benchmark.name,
        "digest": benchmark.digest,
        "neurons": benchmark.neurons,
        "horizon": benchmark.horizon,
        "causal": benchmark.causal,
        "smoothed": benchmark.smoothed,
        "causal_filter": benchmark.causal_filter,
        "own_name": benchmark.custom_name,
        "fold_of": {animal.id: animal.fold for animal in benchmark.animals},
    }
    with atomic_writer(directory / META_FILE) as file:  # both complete before either is replaced
        file.write(json.dumps(metadata, indent=1).encode() + b"\n")
        file.flush()
        write_archive(directory / ARRAYS_FILE, arrays)
    return [directory / ARRAYS_FILE, directory / META_FILE]


def import_npz(path: Path) -> Benchmark:
    """Read a benchmark.npz that wormbench or the original study exported."""
    with open_archive(path) as archive:
        animal_ids = sorted(name[2:] for name in archive.names if name.startswith("X/"))
        if not animal_ids or not {f"M/{animal_id}" for animal_id in animal_ids} <= set(
            archive.names
        ):
            raise WormbenchError(
                f"{path.name} is not a benchmark.npz: it needs the arrays X/<animal> and "
                "M/<animal>. To build from recordings, give their directory."
            )
        metadata = _read_metadata(path.with_name(META_FILE), animal_ids)
        animals = [
            _build_animal(
                animal_id, archive.read(f"X/{animal_id}"), archive.read(f"M/{animal_id}"), metadata
            )
            for animal_id in animal_ids
        ]
    benchmark = assemble_benchmark(
        animals, metadata["neurons"], metadata["horizon"], path.name, metadata.get("causal") is True
    )
    return replace(
        benchmark,
        smoothed=metadata.get("smoothed") is True,
        custom_name=metadata.get("own_name"),
        causal_filter=metadata.get("causal_filter") is True,
    )


def _read_metadata(path: Path, animal_ids: list[str]) -> dict[str, Any]:
    """Read the metadata of a wormbench export. For other files, use the official values."""
    if not path.is_file() or not EXPORT_SIGNATURE.search(path.read_bytes()):
        horizon = registry.get_official_metadata()["horizon"]
        return {
            "neurons": registry.get_official_neurons(),
            "horizon": horizon,
            "fold_of": BuildConfig().assign_folds(animal_ids),
        }
    metadata = read_document(path, FORMAT, "benchmark description")
    folds = metadata.get("fold_of")
    neurons = metadata.get("neurons")
    horizon = metadata.get("horizon")
    name = metadata.get("own_name")
    if not (
        isinstance(folds, dict)
        and sorted(folds) == animal_ids
        and all(type(fold) is int for fold in folds.values())
        and isinstance(neurons, list)
        and len(get_neuron_names() & set(map(str, neurons))) == len(neurons)
        and type(horizon) is int
        and horizon > 0
        and (name is None or CUSTOM_NAME_PATTERN.fullmatch(str(name)))
    ):
        raise WormbenchError(f"{path} does not describe the arrays beside it. Export both again.")
    return metadata


def _build_animal(
    animal_id: str, x: np.ndarray, mask: np.ndarray, metadata: dict[str, Any]
) -> Animal:
    neuron_count = len(metadata["neurons"])
    if (
        x.shape != mask.shape
        or x.shape[1:] != (neuron_count,)
        or not {x.dtype.kind, mask.dtype.kind} <= set("fiub")
    ):
        raise WormbenchError(
            f"X and M of {format_name_list([animal_id])} have shapes {x.shape} and {mask.shape}. "
            f"Both must be numbers of shape (T, {neuron_count})."
        )
    is_sampled = np.ascontiguousarray((mask > 0) & np.isfinite(x))
    values = np.where(is_sampled, x, 0).astype(np.float32, order="C")
    return Animal(
        animal_id,
        values,
        is_sampled,
        metadata["fold_of"][animal_id],
        **get_official_conditions(animal_id),
    )
