"""Plan a classify run: one fit for each fold, and one probe fit on permuted labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wormbench.core.results import Result
from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest
from wormbench.runner.plan import (
    FitSpec,
    ModelOutputs,
    RequestEvaluator,
    RunConfig,
    RunPlan,
    build_predict_request,
)
from wormbench.tasks.classify import leak_detection
from wormbench.tasks.classify.benchmark import Benchmark
from wormbench.tasks.classify.features import parse_feature_names
from wormbench.tasks.classify.official import TYPES, Fold
from wormbench.tasks.classify.scoring import score_folds
from wormbench.tasks.classify.submission import write_submission
from wormbench.tasks.classify.training_set import TrainingSet, pack_training_set


def build_plan(
    benchmark: Benchmark, config: RunConfig, features: str | Sequence[str] = "spatial"
) -> RunPlan:
    feature_names = parse_feature_names(features)
    benchmark = benchmark.restrict_for_features(feature_names)
    feature_values = {name: benchmark.get_feature(name) for name in feature_names}
    activity = benchmark.activity if "activity" in feature_names else None
    graph = config.get_graph(benchmark)
    folds = {index: benchmark.folds[index] for index in config.select_folds(list(benchmark.folds))}

    def build_fit_spec(index: int, is_probe: bool) -> FitSpec:
        fold = folds[index]
        labels = {
            neuron: leak_detection.LABEL_PERMUTATION[label] if is_probe else label
            for neuron, label in benchmark.types.items()
            if neuron not in fold.test
        }
        train = TrainingSet(
            benchmark.neurons, labels, feature_values, graph, fold.validation, activity, index
        )
        return FitSpec(
            f"probe{index}" if is_probe else f"fold{index}",
            pack_training_set(train),
            RequestEvaluator([build_predict_request(neurons=fold.test)], [(len(fold.test),)]),
            fresh_copies=False,  # `predict` receives nothing that `fit` has not seen
            scored=not is_probe,
        )

    def build_result(outputs: Mapping[str, ModelOutputs]) -> Result:
        predictions = {
            index: _decode_types(outputs[f"fold{index}"], fold) for index, fold in folds.items()
        }
        if config.output_path:
            write_submission(config.output_path, predictions)
        result = score_folds(predictions, benchmark, config.model_name)
        provenance = replace(
            result.provenance, features="+".join(feature_names), probes=int(config.probes)
        )
        notes = [*result.notes, *_describe_coverage(benchmark, feature_names)]
        result = replace(result, notes=notes, provenance=provenance)
        if not config.probes:
            return result
        probe_counts = {
            str(index): leak_detection.count_probe_matches(
                predictions[index], _decode_types(outputs[f"probe{index}"], fold), benchmark
            )
            for index, fold in folds.items()
        }
        return leak_detection.apply_probe_verdict(result, probe_counts)

    fit_specs = [build_fit_spec(index, is_probe=False) for index in folds]
    if config.probes:
        fit_specs += [build_fit_spec(index, is_probe=True) for index in folds]
    _, training_arrays = fit_specs[0].training_data
    return RunPlan(
        fit_specs=fit_specs,
        build_result=build_result,
        cache_key=compute_digest(
            [benchmark.identity.digest, benchmark.split, feature_names], training_arrays.values()
        ),
        guarantee=leak_detection.PROBE_GUARANTEE if config.probes else None,
        graph=graph,
        validate_outputs=_validate_outputs,
    )


def _validate_outputs(fit_spec: FitSpec, outputs: ModelOutputs) -> None:
    if not np.isin(outputs.outputs[0], range(len(TYPES))).all():
        raise WormbenchError("The model's output must hold only 0, 1 and 2. See docs/protocol.md.")


def _decode_types(outputs: ModelOutputs, fold: Fold) -> dict[str, str]:
    types = [TYPES[int(code)] for code in outputs.outputs[0]]
    return dict(zip(fold.test, types, strict=True))


def _describe_coverage(benchmark: Benchmark, feature_names: Sequence[str]) -> list[str]:
    """Return a note for each feature that was not measured for all of the benchmark's neurons."""
    neurons = set(benchmark.neurons)
    notes = []
    for name in feature_names:
        covered_count = len(neurons.intersection(benchmark.get_covered_neurons(name)))
        if covered_count < len(neurons):
            notes.append(
                f"{name} covers {covered_count} of these {len(neurons)} neurons, and being "
                f"measured hints at the type. `neurons={name!r}` keeps only those."
            )
    return notes
