"""Plan a forecast run: one fit per fold, evaluated on that fold's test animals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from wormbench.core.divergence import check_outputs
from wormbench.core.results import Result
from wormbench.errors import WormbenchError
from wormbench.io.archive import write_archive
from wormbench.io.files import compute_digest
from wormbench.runner.plan import (
    DisqualifiedError,
    FitSpec,
    ModelClientFactory,
    ModelOutputs,
    RequestEvaluator,
    RunConfig,
    RunPlan,
    build_predict_request,
)
from wormbench.tasks.forecast import evaluators
from wormbench.tasks.forecast.scoring import score
from wormbench.tasks.forecast.training_set import TrainingAnimal, TrainingSet, pack_training_set
from wormbench.worms.benchmark import Animal, Benchmark


def build_plan(benchmark: Benchmark, config: RunConfig) -> RunPlan:
    """Return the fits of the selected folds, and the functions that validate and score them."""
    graph = config.get_graph(benchmark)
    fold_by_name = {f"fold{fold}": fold for fold in config.select_folds(list(benchmark.folds))}
    test_animals_by_name = {name: benchmark.split(fold)[1] for name, fold in fold_by_name.items()}
    behaviours = _select_behaviours(benchmark, config)
    model_inputs = {
        animal: _to_training_animal(animal, behaviours)
        for animal in (*benchmark.animals, *benchmark.training)
    }

    def build_fit_spec(name: str, fold: int) -> FitSpec:
        training_animals, test_animals = benchmark.split(fold)
        training_set = TrainingSet(
            [model_inputs[animal] for animal in training_animals],
            benchmark.neurons,
            horizon=benchmark.horizon,
            graph=graph,
            fold=fold,
            behaviours=behaviours,
            official=benchmark.frozen,
        )
        test_inputs = [model_inputs[animal] for animal in test_animals]
        return FitSpec(
            name,
            training_data=pack_training_set(training_set),
            evaluator=_create_evaluator(test_inputs, benchmark, config),
            test_units=[animal.id for animal in test_animals],
        )

    def validate_outputs(fit_spec: FitSpec, model_outputs: ModelOutputs) -> None:
        test_animals = test_animals_by_name[fit_spec.name]
        if "failure" in model_outputs.metadata:
            row_count, animal_index = model_outputs.metadata["cut"]
            evaluators.record_failed_cut(model_inputs[test_animals[animal_index]], row_count)
            raise DisqualifiedError(model_outputs.metadata["failure"])
        for animal, forecast in zip(test_animals, model_outputs.outputs, strict=True):
            is_scored = animal.scored(benchmark.horizon)
            check_outputs(forecast[: len(is_scored)], is_scored, animal.id, benchmark.neurons)

    def build_result(outputs_by_name: Mapping[str, ModelOutputs]) -> Result:
        predictions = {
            animal.id: forecast
            for name, animals in test_animals_by_name.items()
            for animal, forecast in zip(animals, outputs_by_name[name].outputs, strict=True)
        }
        result = score(predictions, benchmark, partial=True, name=config.model_name)
        if config.output_path:
            write_archive(config.output_path, predictions)
        result = replace(result, provenance=replace(result.provenance, behaviour=list(behaviours)))
        fold_metadata = [outputs_by_name[name].metadata for name in fold_by_name]
        return _add_evaluation_metadata(result, fold_metadata, config)

    input_arrays = (
        array
        for animal in model_inputs.values()
        for name, array in animal.inputs().items()
        if name != "mask"
    )
    return RunPlan(
        fit_specs=[build_fit_spec(name, fold) for name, fold in fold_by_name.items()],
        build_result=build_result,
        cache_key=compute_digest([benchmark.digest, behaviours], input_arrays),
        guarantee=_describe_guarantee(benchmark, config) if config.probes else None,
        graph=graph,
        source_fingerprints=benchmark.source_fingerprints,
        validate_outputs=validate_outputs,
    )


def _select_behaviours(benchmark: Benchmark, config: RunConfig) -> tuple[str, ...]:
    if not config.behaviour:
        return ()
    if not benchmark.behaviours:
        raise WormbenchError(
            f"{config.model_name} uses behaviour, and {benchmark.name} has none. Build the data "
            "from files with columns such as velocity, or the official data with `source='dandi'`."
        )
    return benchmark.behaviours


def _to_training_animal(animal: Animal, behaviours: Sequence[str]) -> TrainingAnimal:
    behaviour = animal.behaviour_at_frames(behaviours) if behaviours else None
    return TrainingAnimal(animal.id, animal.x, animal.mask, behaviour, animal.copy_of)


def _create_evaluator(
    animals: Sequence[TrainingAnimal], benchmark: Benchmark, config: RunConfig
) -> Callable[[ModelClientFactory], ModelOutputs]:
    check_zero_sum = config.probes and not benchmark.causal
    if config.streaming:
        return evaluators.StreamingEvaluator(animals, config.context, check_zero_sum)
    if config.probes:
        failed_cuts = evaluators.load_failed_cuts(animals)
        return evaluators.PrefixEvaluator(animals, benchmark.neurons, failed_cuts, check_zero_sum)
    return RequestEvaluator(
        requests=[build_predict_request(**animal.inputs()) for animal in animals],
        shapes=[animal.x.shape for animal in animals],
    )


def _describe_guarantee(benchmark: Benchmark, config: RunConfig) -> str:
    if config.streaming:
        guarantee = "it answered each frame before it was sent the next"
    else:
        guarantee = (
            "its forecasts stayed the same when later frames were cut off, at each of the first "
            f"{evaluators.MIN_INPUT_FRAMES} frames and at {evaluators.CUTS_PER_FOLD} random ones "
            "in each fold"
        )
    if not benchmark.causal:
        guarantee += "; a test for use of the zero sum found none"
    return guarantee


def _add_evaluation_metadata(
    result: Result, fold_metadata: Sequence[Mapping[str, Any]], config: RunConfig
) -> Result:
    """Add the probe count, the latency and the evaluators' notes to `result`."""
    probe_count = 0
    latency_ms = None
    if config.streaming:
        latency_ms = fmean(metadata["latency_ms"] for metadata in fold_metadata)
    elif config.probes:
        probe_count = evaluators.CUTS_PER_FOLD
    provenance = replace(result.provenance, probes=probe_count, latency_ms=latency_ms)
    result = replace(result, provenance=provenance)
    if any(metadata.get("same_length_probes") for metadata in fold_metadata):
        result = replace(result, notes=[*result.notes, evaluators.SAME_LENGTH_NOTE])
    if note := evaluators.describe_zero_sum_violation(fold_metadata):
        return replace(result, status="suspect", notes=[*result.notes, note])
    return result
