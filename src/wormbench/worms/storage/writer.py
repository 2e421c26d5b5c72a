"""Write a benchmark as a dataset directory, with Parquet tables for `datasets`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from wormbench.atlas import anatomy
from wormbench.atlas.anatomy import extend_to_all_neurons, get_neuron_class
from wormbench.errors import WormbenchError
from wormbench.io import dataset_writer
from wormbench.io.dataset_writer import build_edge_table, to_list_column
from wormbench.io.outputs import QUALITY_PAGE
from wormbench.worms import registry, splits
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.splits import build_class_folds
from wormbench.worms.storage import reader

# The single-table configs, in the order in which the dataset card documents them.
TABLE_ORDER = (
    "animals",
    "neurons",
    "edges",
    "frames",
    "infer_folds",
    "cells",
    "wiring",
    "behaviour",
)


def check_destination(directory: Path, simulated: bool) -> None:
    """Raise if `directory` has unrelated files, or if simulated data would replace real data."""
    dataset_kind = reader.DATASET_KIND
    reserved_name = dataset_kind.default_directory
    if simulated and reserved_name in (directory.name.lower(), directory.resolve().name.lower()):
        raise WormbenchError(
            f"A directory named {reserved_name} is for real data only. Choose another `out=...`."
        )
    dataset_writer.check_destination(dataset_kind, directory)
    QUALITY_PAGE.check_replaceable(directory / "quality.html")
    has_manifest = (directory / dataset_kind.manifest_file).exists()
    if simulated and has_manifest and not dataset_kind.read_manifest(directory).get("simulated"):
        raise WormbenchError(
            f"{directory} holds real data. Choose another `out=...` for simulations."
        )


def contains_official_dataset(directory: Path) -> bool:
    try:
        return reader.load(directory.resolve()).official
    except WormbenchError:
        return False


def save_benchmark(benchmark: Benchmark, directory: Path, hub_id: str | None = None) -> None:
    """Write the dataset to `directory`. The card's examples use `hub_id`, if there is one."""
    check_destination(directory, benchmark.simulated)
    arrays = {}
    for animal in benchmark.animals:
        arrays.update(reader.pack_animal_arrays(animal))
    configs = _build_configs(benchmark)
    atlas_tables = _build_atlas_tables(benchmark)
    card_values = {
        "atlas_configs": list(atlas_tables),
        "benchmark": benchmark,
        "dev": "fold0_dev" in configs,
        "address": hub_id or directory.resolve().name,
        "credits": registry.get_official_metadata()["credits"],
        "split_digest": registry.compute_split_digest(),
    }
    tables = _build_dataset_tables(benchmark, atlas_tables)
    manifest = _build_manifest(benchmark)
    content = dataset_writer.DatasetContent(
        benchmark.name, manifest, arrays, tables, configs, "README.md", card_values
    )
    dataset_writer.write_dataset(reader.DATASET_KIND, content, directory)


def _build_dataset_tables(
    benchmark: Benchmark, atlas_tables: dict[str, pa.Table]
) -> Iterator[tuple[str, pa.Table]]:
    """Yield the tables of the splits, then the single-table configs in TABLE_ORDER."""
    for fold in benchmark.folds:
        yield f"fold{fold}", _build_split_table(benchmark.split(fold)[1], len(benchmark.neurons))
    if _build_development_configs(benchmark):
        for index, animal in enumerate(benchmark.animals):
            yield f"animal{index}", _build_split_table([animal], len(benchmark.neurons))
    tables = {
        "animals": _build_animal_table(benchmark),
        "frames": pa.concat_tables(map(_build_frame_table, benchmark.animals)),
        "infer_folds": _build_class_fold_table(benchmark),
        **atlas_tables,
    }
    behaviour_tables = [
        _build_behaviour_table(animal, name)
        for animal in benchmark.animals
        for name in animal.behaviour
    ]
    if behaviour_tables:
        tables["behaviour"] = pa.concat_tables(behaviour_tables)
    for name in sorted(tables, key=TABLE_ORDER.index):
        yield name, tables[name]


def _build_atlas_tables(benchmark: Benchmark) -> dict[str, pa.Table]:
    """Return the tables that derive from `wormneuroatlas`, and so have its licence."""
    cells = extend_to_all_neurons(benchmark.neurons)
    return {
        "neurons": _build_neuron_table(benchmark),
        "edges": build_edge_table(
            benchmark.neurons, *anatomy.load_synapse_counts(benchmark.neurons)
        ),
        "cells": _build_cell_table(cells),
        "wiring": build_edge_table(cells, *anatomy.load_synapse_counts(cells)),
    }


def _build_development_configs(benchmark: Benchmark) -> dict[str, dict[str, list[str]]]:
    """Return the `foldN_dev` configs. They list per-animal tables, since they span folds."""
    table_names = {animal.id: f"animal{index}" for index, animal in enumerate(benchmark.animals)}
    configs = {}
    for fold in benchmark.folds:
        animals = [animal for animal in benchmark.animals if animal.fold != fold]
        if len(splits.list_distinct_recordings(animals)) > 1:
            training_animals, validation_animals = splits.split_animals(animals, fold)
            configs[f"fold{fold}_dev"] = {
                "train": [table_names[animal.id] for animal in training_animals],
                "validation": [table_names[animal.id] for animal in validation_animals],
            }
    return configs


def _build_split_table(animals: Sequence[Animal], neuron_count: int) -> pa.Table:
    """Return one row per animal. The metadata makes `datasets` read x and mask as Array2D."""
    offsets = np.cumsum([0, *(len(animal.x) for animal in animals)])
    columns = {
        "animal": pa.array([animal.id for animal in animals]),
        "fold": pa.array([animal.fold for animal in animals]),
    }
    features: dict[str, Any] = {
        "animal": {"_type": "Value", "dtype": "string"},
        "fold": {"_type": "Value", "dtype": "int64"},
    }
    for name, dtype in (("x", "float32"), ("mask", "bool")):
        frames = np.concatenate([getattr(animal, name) for animal in animals])
        columns[name] = pa.ListArray.from_arrays(offsets, to_list_column(frames))
        features[name] = {"_type": "Array2D", "dtype": dtype, "shape": [None, neuron_count]}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def _build_animal_table(benchmark: Benchmark) -> pa.Table:
    animals = benchmark.animals
    return pa.table(
        {
            "animal": [animal.id for animal in animals],
            "fold": [animal.fold for animal in animals],
            "date": pa.array([animal.date for animal in animals], pa.string()),
            "condition": pa.array([animal.condition for animal in animals], pa.string()),
            "heat_frame": pa.array([animal.heat_frame for animal in animals], pa.int64()),
            "frames": [len(animal.x) for animal in animals],
            "neurons": [int(animal.mask.any(axis=0).sum()) for animal in animals],
            "positions": pa.array(
                [
                    None if animal.positions is None else animal.positions.tolist()
                    for animal in animals
                ],
                pa.list_(pa.list_(pa.float64())),
            ),
        }
    )


def _build_neuron_table(benchmark: Benchmark) -> pa.Table:
    return pa.table(
        {
            "column": np.arange(len(benchmark.neurons)),
            "neuron": benchmark.neurons,
            "animals": sum(animal.mask.any(axis=0).astype(int) for animal in benchmark.animals),
            **dict(zip("xyz", anatomy.load_positions(benchmark.neurons).T, strict=True)),
        }
    )


def _build_class_fold_table(benchmark: Benchmark) -> pa.Table:
    folds = build_class_folds(benchmark)
    return pa.table(
        {
            "fold": np.arange(len(folds)),
            "class": [fold.name for fold in folds],
            "hidden": [[benchmark.neurons[column] for column in fold.columns] for fold in folds],
            "columns": [fold.columns for fold in folds],
        }
    )


def _build_cell_table(cells: Sequence[str]) -> pa.Table:
    positions = dict(zip("xyz", anatomy.load_positions(cells).T, strict=True))
    return pa.table({"neuron": cells, "class": list(map(get_neuron_class, cells)), **positions})


def _build_frame_table(animal: Animal) -> pa.Table:
    frame_count = len(animal.x)
    return pa.table(
        {
            "animal": pa.repeat(animal.id, frame_count),
            "fold": pa.repeat(animal.fold, frame_count),
            "frame": np.arange(frame_count),
            "time": pa.nulls(frame_count, pa.float64()) if animal.time is None else animal.time,
            "x": to_list_column(animal.x),
            "mask": to_list_column(animal.mask),
        }
    )


def _build_behaviour_table(animal: Animal, name: str) -> pa.Table:
    time, value = animal.behaviour[name].astype(np.float64).T
    labels = {"animal": pa.repeat(animal.id, len(time)), "name": pa.repeat(name, len(time))}
    return pa.table({**labels, "time": time, "value": value})


def _build_manifest(benchmark: Benchmark) -> dict[str, Any]:
    return {
        "task": "forecast",
        "source": benchmark.source,
        "simulated": benchmark.simulated,
        "causal": benchmark.causal,
        "smoothed": benchmark.smoothed,
        "source_fingerprints": benchmark.source_fingerprints,
        "causal_filter": benchmark.causal_filter,
        "name": benchmark.custom_name,
        "horizon": benchmark.horizon,
        "horizon_variant": benchmark.frozen and not benchmark.named_dataset,
        "neurons": benchmark.neurons,
        "animals": [
            {key: getattr(animal, key) for key in reader.ANIMAL_FIELDS}
            | {key: getattr(animal, key) for key in ("dropped", "masked", "sessions", "copy_of")}
            | {key: getattr(animal, key) for key in ("session_conditions", "amplitudes")}
            | {"behaviour": list(animal.behaviour)}
            for animal in benchmark.animals
        ],
    }


def _build_configs(benchmark: Benchmark) -> dict[str, dict[str, list[str]]]:
    """Return config → split → table names, for the configs that combine several tables."""
    fold_names = [f"fold{fold}" for fold in benchmark.folds]
    configs = {"default": {name: [name] for name in fold_names}}
    for test_name in fold_names:
        training_names = [name for name in fold_names if name != test_name]
        configs[test_name] = {"train": training_names, "test": [test_name]}
    configs["infer"] = {"animals": fold_names}
    return configs | _build_development_configs(benchmark)
