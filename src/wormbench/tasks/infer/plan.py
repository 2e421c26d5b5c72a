"""Plan an infer run: one fit per class, with that class masked in all that the model is sent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wormbench.atlas import anatomy
from wormbench.atlas.anatomy import extend_to_all_neurons, get_neuron_class
from wormbench.atlas.graph import Graph
from wormbench.core.divergence import check_outputs
from wormbench.core.results import Result
from wormbench.io.archive import write_archive
from wormbench.io.files import PathLike, compute_digest
from wormbench.runner.plan import (
    FitSpec,
    ModelClientFactory,
    ModelOutputs,
    RunConfig,
    RunPlan,
    build_predict_request,
)
from wormbench.runner.protocol import Arrays
from wormbench.tasks.infer import dataset
from wormbench.tasks.infer.scoring import score_folds
from wormbench.tasks.infer.training_set import TrainingSet, unpack_training_set
from wormbench.worms.benchmark import Benchmark

GUARANTEE = "no process of it was sent the class that it was inferring"
UNRECORDED_FIT_NAME = "unrecorded"


@dataclass(frozen=True, eq=False)
class MaskedArrays(Mapping[str, np.ndarray]):
    """One fold's arrays. Each is masked on access, or a run would hold 45 copies of the data."""

    recordings: Arrays
    anatomy: Arrays
    hidden_columns: list[int]
    column_count: int  # the recordings are padded with zeros to this width

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.anatomy:
            return self.anatomy[name]
        unmasked = self.recordings[name]
        masked = np.zeros((len(unmasked), self.column_count), unmasked.dtype)
        masked[:, : unmasked.shape[1]] = unmasked
        masked[:, self.hidden_columns] = 0
        return masked

    def __iter__(self) -> Iterator[str]:
        return iter((*self.recordings, *self.anatomy))

    def __len__(self) -> int:
        return len(self.recordings) + len(self.anatomy)

    def evaluate(self, create_client: ModelClientFactory) -> ModelOutputs:
        """Return each animal's inferred traces for the hidden columns."""
        outputs = []
        with create_client() as client:
            for animal_index in range(len(self.recordings) // 2):
                x = self[f"x/{animal_index}"]
                mask = self[f"mask/{animal_index}"]
                traces = client(build_predict_request(x=x, mask=mask), x.shape)
                outputs.append(traces.take(self.hidden_columns, axis=1))
        return ModelOutputs(outputs)


class NeuronMasker:
    """Builds the training data of any fold from one shared copy of the recordings."""

    def __init__(self, benchmark: Benchmark, graph: Graph) -> None:
        self.cells = extend_to_all_neurons(benchmark.neurons)
        self._neuron_count = len(benchmark.neurons)
        graph_description, graph_arrays = graph.pack()
        self._anatomy = {**graph_arrays, "positions": anatomy.load_positions(self.cells)}
        self._recordings = {
            f"{name}/{animal_index}": getattr(animal, name)
            for animal_index, animal in enumerate(benchmark.animals)
            for name in ("x", "mask")
        }
        self._description = {
            "animals": [animal.id for animal in benchmark.animals],
            "cells": self.cells,
            "classes": [get_neuron_class(cell) for cell in self.cells],
            "graph": graph_description,
        }

    def mask_columns(
        self, columns: Sequence[int], fold: int
    ) -> tuple[dict[str, Any], MaskedArrays]:
        """Return the arguments of `unpack_training_set`, with `columns` hidden.

        Columns beyond the benchmark's neurons are unrecorded cells, and widen the recordings.
        """
        column_count = max(self._neuron_count, max(columns) + 1)
        description = self._description | {
            "neurons": self.cells[:column_count],
            "hidden": [self.cells[column] for column in columns],
            "fold": fold,
        }
        arrays = MaskedArrays(self._recordings, self._anatomy, list(columns), column_count)
        return description, arrays


def training_set(
    benchmark: Benchmark, fold: int, graph: Graph | PathLike = "connectome"
) -> TrainingSet:
    """Return the argument of `fit` in one fold, for use outside a run."""
    folds = dataset.folds(benchmark)
    RunConfig("", [fold]).select_folds(range(len(folds)))  # raises if there is no such fold
    masker = NeuronMasker(benchmark, dataset.graph(benchmark, graph))
    return unpack_training_set(*masker.mask_columns(folds[fold].columns, fold))


def build_plan(benchmark: Benchmark, config: RunConfig, unrecorded: bool = False) -> RunPlan:
    """Return the fits of the selected folds, and the functions that validate and score them.

    `unrecorded` adds a fit for the cells that no animal has, and their columns to the predictions.
    """
    graph = dataset.graph(benchmark, config.graph)
    folds = dataset.folds(benchmark)
    masker = NeuronMasker(benchmark, graph)
    neuron_count = len(benchmark.neurons)
    animal_ids = [animal.id for animal in benchmark.animals]
    selected_folds = config.select_folds(list(range(len(folds))))
    fold_by_name = {f"fold{fold}": fold for fold in selected_folds}
    columns_by_name = {name: list(folds[fold].columns) for name, fold in fold_by_name.items()}
    if unrecorded:
        column_folds = dataset.get_column_folds(folds, len(masker.cells))
        if unrecorded_columns := np.flatnonzero(column_folds < 0).tolist():
            fold_by_name[UNRECORDED_FIT_NAME] = len(folds)
            columns_by_name[UNRECORDED_FIT_NAME] = unrecorded_columns

    def build_fit_spec(name: str) -> FitSpec:
        description, arrays = masker.mask_columns(columns_by_name[name], fold_by_name[name])
        return FitSpec(
            name,
            training_data=(description, arrays),
            evaluator=arrays.evaluate,
            test_units=animal_ids,
            fresh_copies=False,  # `fit` has already seen all that `predict` is sent
            scored=name != UNRECORDED_FIT_NAME,
        )

    def validate_outputs(fit_spec: FitSpec, model_outputs: ModelOutputs) -> None:
        if not fit_spec.scored:
            return
        columns = columns_by_name[fit_spec.name]
        neurons = [benchmark.neurons[column] for column in columns]
        for animal, traces in zip(benchmark.animals, model_outputs.outputs, strict=True):
            check_outputs(traces, animal.mask[:, columns], animal.id, neurons)

    def build_result(outputs_by_name: Mapping[str, ModelOutputs]) -> Result:
        column_count = len(masker.cells) if unrecorded else neuron_count
        inferred_columns = np.concatenate(list(columns_by_name.values()))
        predictions = {}
        for animal_index, animal in enumerate(benchmark.animals):
            outputs = [outputs_by_name[name].outputs[animal_index] for name in columns_by_name]
            traces = np.full((len(animal.x), column_count), np.nan, np.result_type(*outputs))
            traces[:, inferred_columns] = np.hstack(outputs)
            predictions[animal.id] = traces
        scored_predictions = {
            animal_id: traces[:, :neuron_count] for animal_id, traces in predictions.items()
        }
        result = score_folds(scored_predictions, benchmark, config.model_name, selected_folds)
        if config.output_path:
            write_archive(config.output_path, predictions)
        return result

    return RunPlan(
        fit_specs=[build_fit_spec(name) for name in fold_by_name],
        build_result=build_result,
        cache_key=compute_digest(benchmark.digest, (animal.x for animal in benchmark.animals)),
        guarantee=GUARANTEE,
        graph=graph,
        source_fingerprints=benchmark.source_fingerprints,
        validate_outputs=validate_outputs,
    )
