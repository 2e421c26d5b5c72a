"""Plan a rollout run: one fit, and one `predict` call for each round of starts."""

from collections.abc import Mapping

import numpy as np

from wormbench.core.divergence import check_outputs
from wormbench.core.results import Result
from wormbench.errors import WormbenchError
from wormbench.io.archive import write_archive
from wormbench.io.files import compute_digest
from wormbench.runner.plan import (
    FitSpec,
    ModelOutputs,
    RequestEvaluator,
    RunConfig,
    RunPlan,
    build_predict_request,
)
from wormbench.tasks.rollout.benchmark import Benchmark
from wormbench.tasks.rollout.scoring import score
from wormbench.tasks.rollout.submission import MAX_SAMPLES, read_submission

GUARANTEE = "it was sent no later context of a sequence until it had answered the earlier ones"


def build_plan(benchmark: Benchmark, config: RunConfig, realism: bool = True) -> RunPlan:
    """Plan one fit in normalised units. The saved forecast is in the recording's units."""
    training_arrays = _build_training_arrays(benchmark)
    rollout_shape = (benchmark.steps, len(benchmark.regions))
    raw_contexts = benchmark.evaluated_rollouts[:, : benchmark.context_steps]
    contexts = benchmark.normalise(raw_contexts).astype(np.float32)
    rounds = _group_starts_into_rounds(benchmark)
    requests = [
        build_predict_request(context=contexts[start_indices], steps=benchmark.steps)
        for start_indices in rounds
    ]
    output_shapes = [(len(start_indices), *rollout_shape) for start_indices in rounds]
    evaluator = RequestEvaluator(requests, output_shapes, MAX_SAMPLES)

    def validate_outputs(fit_spec: FitSpec, outputs: ModelOutputs) -> None:
        sequence_ids, _ = benchmark.get_start_keys()
        is_scored = np.ones(rollout_shape, bool)
        for sample in read_submission(_concatenate_rounds(outputs, rounds), benchmark):
            for sequence_id, forecast in zip(sequence_ids, sample, strict=True):
                check_outputs(forecast, is_scored, f"sequence {sequence_id}", benchmark.regions)

    def build_result(outputs_by_fit: Mapping[str, ModelOutputs]) -> Result:
        normalised_forecast = _concatenate_rounds(outputs_by_fit["fit"], rounds)
        forecast = benchmark.denormalise(normalised_forecast).astype(np.float32)
        if config.output_path:
            write_archive(config.output_path, {"forecast": forecast})
        return score(forecast, benchmark, name=config.model_name, realism=realism)

    return RunPlan(
        fit_specs=[FitSpec("fit", ({"regions": benchmark.regions}, training_arrays), evaluator)],
        build_result=build_result,
        cache_key=compute_digest(benchmark.identity.digest, training_arrays.values()),
        guarantee=GUARANTEE,
        source_fingerprints=benchmark.source_fingerprints,
        validate_outputs=validate_outputs,
    )


def _group_starts_into_rounds(benchmark: Benchmark) -> list[np.ndarray]:
    """Return the indices of every sequence's first start, then of every second one, and so on.

    A later context reveals how an earlier rollout ends, so the two are never in the same call.
    """
    sequences = np.array([sequence for sequence, _ in benchmark.starts])
    round_indices = np.arange(len(sequences)) - np.searchsorted(sequences, sequences)
    return [np.flatnonzero(round_indices == index) for index in range(round_indices.max() + 1)]


def _concatenate_rounds(outputs: ModelOutputs, rounds: list[np.ndarray]) -> np.ndarray:
    """Return the forecasts of all rounds, in the order of the benchmark's starts."""
    if len({output.shape[:-3] for output in outputs.outputs}) > 1:
        raise WormbenchError(
            "predict must return the same number of samples in every call; got the shapes "
            f"{', '.join(str(output.shape) for output in outputs.outputs)}."
        )
    start_order = np.concatenate(rounds).argsort()
    return np.concatenate(outputs.outputs, axis=-3).take(start_order, axis=-3)


def _build_training_arrays(benchmark: Benchmark) -> dict[str, np.ndarray]:
    sequences = benchmark.split["train"]
    chunk_sequences = np.repeat(sequences, benchmark.usable[sequences].sum(axis=1))
    if not len(chunk_sequences):
        raise WormbenchError("Every training chunk has a gap. Build with a smaller `chunk=...`.")
    shape = (len(chunk_sequences), 2 * benchmark.context_steps, len(benchmark.regions))
    chunks = np.empty(shape, np.float32)
    for sequence in sequences:
        chunks[chunk_sequences == sequence] = benchmark.get_chunks(sequence)
    return {"chunks": chunks, "sequence": chunk_sequences}
