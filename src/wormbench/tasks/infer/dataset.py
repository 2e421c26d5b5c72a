"""Load and export the worm dataset with folds of classes and the wiring of all 302 neurons."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wormbench.atlas import anatomy
from wormbench.atlas.anatomy import extend_to_all_neurons, get_neuron_class
from wormbench.atlas.graph import Graph
from wormbench.errors import WormbenchError
from wormbench.io.files import PathLike
from wormbench.worms.benchmark import Benchmark
from wormbench.worms.splits import ClassFold, build_class_folds
from wormbench.worms.storage import reader

ANATOMY_FILE = "infer.npz"


def load(data: PathLike | None = None) -> Benchmark:
    """Open a dataset directory or Hub id. The default is $WORMBENCH_DATA, else ./wormbench."""
    benchmark = reader.load(data)
    folds(benchmark)  # raises if the dataset does not suit the task
    return benchmark


def folds(benchmark: Benchmark) -> list[ClassFold]:
    """Return the class that each fold hides. Raise if the dataset does not suit the task."""
    if benchmark.causal:
        raise WormbenchError(
            f"infer scores z-scored traces, but those of {benchmark.name} are standardised from "
            "the past only. Use a dataset that was built without `normalise=...`."
        )
    if benchmark.training:
        raise WormbenchError(
            "infer fits and tests on the same animals. Load the benchmark without `test_data`."
        )
    class_folds = build_class_folds(benchmark)
    if len(class_folds) < 2:
        raise WormbenchError(
            "infer hides one class of neurons and reads the others, so it needs a dataset with "
            f"two classes or more; got {len(class_folds)}."
        )
    return class_folds


def graph(benchmark: Benchmark, source: Graph | PathLike = "connectome") -> Graph:
    """Return a graph over all 302 neurons, with those of `benchmark` first.

    `source` is the name of a built-in graph, a file, or a `Graph`, which is padded if it covers
    only the benchmark's neurons.
    """
    from wormbench.atlas.graph_registry import load_graph

    cells = extend_to_all_neurons(benchmark.neurons)
    if not isinstance(source, Graph):
        return load_graph(str(source), cells)
    node_count = len(source.chem)
    if node_count not in (len(benchmark.neurons), len(cells)):
        raise WormbenchError(
            f"The graph must cover the {len(benchmark.neurons)} neurons in order, or those and "
            f"then the rest of the {len(cells)} in alphabetical order; got {node_count} neurons."
        )
    padding = (0, len(cells) - node_count)
    return replace(source, chem=np.pad(source.chem, padding), gap=np.pad(source.gap, padding))


def get_column_folds(class_folds: Sequence[ClassFold], column_count: int) -> np.ndarray:
    """Return the index of the fold that hides each column, or -1 if none does."""
    column_folds = np.full(column_count, -1)
    for fold_index, fold in enumerate(class_folds):
        column_folds[fold.columns] = fold_index
    return column_folds


def export_inputs(benchmark: Benchmark, output_directory: Path) -> list[Path]:
    """Write the recordings and `ANATOMY_FILE`, and return the paths of the files."""
    from wormbench.io.archive import write_archive
    from wormbench.worms.storage.npz_export import export_npz

    column_folds = get_column_folds(folds(benchmark), len(benchmark.neurons))
    recording_paths = export_npz(benchmark, output_directory)
    cells = extend_to_all_neurons(benchmark.neurons)
    _, graph_arrays = graph(benchmark).pack()
    arrays = {
        "fold": column_folds,
        "cells": np.array(cells),
        "classes": np.array([get_neuron_class(cell) for cell in cells]),
        "positions": anatomy.load_positions(cells),
        **graph_arrays,
    }
    anatomy_path = output_directory / ANATOMY_FILE
    write_archive(anatomy_path, arrays)
    return [*recording_paths, anatomy_path]
