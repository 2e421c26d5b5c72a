"""Open a built dataset directory."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.io.dataset_reader import DatasetKind
from wormbench.io.files import PathLike
from wormbench.worms.benchmark import CUSTOM_NAME_PATTERN, Animal, Benchmark
from wormbench.worms.variants import change_horizon, resolve_horizon_variant

DATASET_KIND = DatasetKind(
    "wormbench.json", 1, "wormbench", "WORMBENCH_DATA", "wormbench data build"
)
ANIMAL_FIELDS = ("id", "fold", "date", "condition", "heat_frame")


def load(
    data: PathLike | None = None, test_data: PathLike | None = None, horizon: int | None = None
) -> Benchmark:
    """Open a dataset directory, a Hub id or an exported benchmark.npz.

    The default is $WORMBENCH_DATA, else ./wormbench.

    With `test_data` there is one fold, which trains on all of `data` and tests on `test_data`.
    `horizon` is the number of frames ahead to forecast. It defaults to the dataset's.
    """
    if test_data:
        from wormbench.worms.variants import build_held_out_benchmark

        return build_held_out_benchmark(
            load(data, horizon=horizon), load(test_data, horizon=horizon)
        )
    path = Path(data or os.environ.get(DATASET_KIND.environment_variable, "")).expanduser()
    if path.suffix.lower() == ".npz" and path.is_file():
        from wormbench.worms.storage.npz_export import import_npz

        return change_horizon(import_npz(path), horizon)
    with DATASET_KIND.open_dataset(DATASET_KIND.locate(data)) as (manifest, arrays):
        benchmark = Benchmark(
            tuple(_unpack_animal(entry, arrays) for entry in manifest["animals"]),
            tuple(manifest["neurons"]),
            manifest["horizon"],
            manifest["source"],
            manifest["causal"],
            smoothed=bool(manifest.get("smoothed")),
            causal_filter=manifest.get("causal_filter") is True,
            source_fingerprints=tuple(map(str, manifest.get("source_fingerprints", ()))),
            custom_name=manifest.get("name"),
        )
        if not _is_well_formed(benchmark):
            raise ValueError("the manifest does not describe the arrays")
    if manifest.get("horizon_variant"):  # without it, stored results have the content digest
        benchmark = resolve_horizon_variant(benchmark)
    return change_horizon(benchmark, horizon)


def pack_animal_arrays(animal: Animal) -> dict[str, np.ndarray]:
    """Return the animal's arrays, keyed by their names in the archive."""
    arrays = {
        "x": animal.x,
        "mask": animal.mask,
        "time": animal.time,
        "positions": animal.positions,
    }
    arrays |= {f"behaviour/{name}": series for name, series in animal.behaviour.items()}
    return {f"{animal.id}/{name}": array for name, array in arrays.items() if array is not None}


def _is_well_formed(benchmark: Benchmark) -> bool:
    """Return whether the manifest's values have the expected types, and fit the arrays."""
    custom_name = benchmark.custom_name
    return (
        type(benchmark.horizon) is int
        and type(benchmark.causal) is bool
        and all(isinstance(name, str) and name.isalnum() for name in benchmark.neurons)
        and (custom_name is None or bool(CUSTOM_NAME_PATTERN.fullmatch(custom_name)))
        and len(benchmark.animals) > 0
        and all(_is_well_formed_animal(animal, benchmark) for animal in benchmark.animals)
    )


def _is_well_formed_animal(animal: Animal, benchmark: Benchmark) -> bool:
    amplitudes = (value for values in animal.amplitudes.values() for value in values.values())
    return (
        type(animal.fold) is int
        and isinstance(animal.condition, str | None)
        and animal.session_conditions.keys() <= animal.sessions.keys()
        and all(isinstance(name, str) for name in animal.session_conditions.values())
        and all(0 < amplitude < np.inf for amplitude in amplitudes)
        and animal.x.shape[1:] == (len(set(benchmark.neurons)),)
        and 0 < benchmark.horizon < len(animal.x)
    )


def _unpack_animal(entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> Animal:
    prefix = entry["id"]
    return Animal(
        x=arrays[f"{prefix}/x"],
        mask=arrays[f"{prefix}/mask"],
        time=arrays.get(f"{prefix}/time"),
        positions=arrays.get(f"{prefix}/positions"),
        behaviour={name: arrays[f"{prefix}/behaviour/{name}"] for name in entry["behaviour"]},
        dropped=dict(entry.get("dropped", {})),
        masked={reason: int(count) for reason, count in entry.get("masked", {}).items()},
        sessions={
            name: (int(start), int(end)) for name, (start, end) in entry.get("sessions", {}).items()
        },
        copy_of=entry.get("copy_of"),
        session_conditions=dict(entry.get("session_conditions", {})),
        amplitudes={
            session: {neuron: float(value) for neuron, value in values.items()}
            for session, values in entry.get("amplitudes", {}).items()
        },
        **{key: entry[key] for key in ANIMAL_FIELDS},
    )
