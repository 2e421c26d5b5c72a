"""Evaluate a fitted model while testing causality: by prefix, by streaming and by intervention."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import SystemRandom
from typing import Any, NamedTuple

import numpy as np

from wormbench.io.files import CacheSubdirectory, compute_digest, get_cache_directory, write_text
from wormbench.runner.plan import (
    ModelClient,
    ModelClientFactory,
    ModelOutputs,
    build_predict_request,
)
from wormbench.runner.protocol import Message
from wormbench.runner.worker.stepper import create_gap_frames
from wormbench.tasks.forecast.training_set import TrainingAnimal

CUTS_PER_FOLD = 96
# A model need not accept a shorter input, so a shorter prefix is padded with noise.
MIN_INPUT_FRAMES = 16
MAX_FAILED_CUTS_PER_ANIMAL = 8
# Far above float32 rounding. Biasing forecasts by this much would gain about 1e-4 of R².
TOLERANCE = 1e-4
# In half precision, rounding depends on the input's length by up to this much, absolute and
# relative. bfloat16 has 8 significant bits.
ROUNDING_TOLERANCE = 0.03
SAME_LENGTH_NOTE = (
    "Its forecasts vary slightly with the input's length, as rounding in half precision does, so "
    "the probes replaced the later frames with noise instead of cutting them off."
)

INTERVENTION_OFFSET = 0.5
INTERVENTION_ANIMAL_COUNT = 3
SEGMENT_COUNT = 8  # the offset is added to the first segment, and the last one is measured
# Valid baselines respond by up to 0.006, at a horizon of 16. A cumulative sum responds by 0.025.
MAX_ZERO_SUM_RESPONSE = 0.008
# The longest time constant that a running mean may have, in frames. In a short recording, such a
# mean still responds to the offset, so its response is added to the limit.
MAX_TIME_CONSTANT = 200


class Cut(NamedTuple):
    """A prefix of one test animal's recording."""

    row_count: int
    animal_index: int


@dataclass(frozen=True)
class PrefixEvaluator:
    """Evaluates a model that has `predict`. A failed probe is reported in the outputs' metadata."""

    animals: Sequence[TrainingAnimal]
    neurons: Sequence[str]
    failed_cuts: Sequence[Cut]
    check_zero_sum: bool

    def __call__(self, create_client: ModelClientFactory) -> ModelOutputs:
        cuts = self._sample_cuts()
        # Prefixes go first, so that no forecast of a full recording exists to be cached.
        with create_client() as client:
            prefix_forecasts = [self._predict_prefix(client, cut) for cut in cuts]
        with create_client() as client:

            def predict(animals: Sequence[TrainingAnimal]) -> list[np.ndarray]:
                return [_predict(client, animal.inputs()) for animal in animals]

            forecasts = predict(self.animals)
            metadata = {}
            if self.check_zero_sum:
                metadata = measure_zero_sum_response(self.animals, predict)
        if self._has_only_rounding_mismatches(cuts, prefix_forecasts, forecasts):
            # The rounding is the same for inputs of one length, so any difference left is a leak.
            with create_client() as client:
                prefix_forecasts = [self._predict_with_random_future(client, cut) for cut in cuts]
            metadata["same_length_probes"] = True
        # Longest first: the failure nearest to a real input is the easiest to reproduce.
        for cut, actual in reversed(list(zip(cuts, prefix_forecasts, strict=True))):
            expected = forecasts[cut.animal_index]
            mismatches = self._find_mismatches(cut, actual, expected)
            if len(mismatches):
                row, column = mismatches[-1]
                failure = (
                    f"Causality probe failed on {self.animals[cut.animal_index].id}, row {row}, "
                    f"neuron {self.neurons[column]}: the forecast is {expected[row, column]:.6g} "
                    f"from the whole recording and {actual[row, column]:.6g} from its first "
                    f"{cut.row_count} rows. {self._diagnose_mismatch(cut, create_client)}"
                )
                return ModelOutputs(forecasts, {"failure": failure, "cut": list(cut)})
        return ModelOutputs(forecasts, metadata)

    def _sample_cuts(self) -> list[Cut]:
        """Return random cuts and `failed_cuts`, shortest first.

        The sample is unseeded, since a model that knew the cuts could be causal only there.
        """
        rng = SystemRandom()
        lengths = [len(animal.x) for animal in self.animals]
        cuts = set(self.failed_cuts)
        for row_count in range(1, MIN_INPUT_FRAMES + 1):
            animal_indices = [index for index, length in enumerate(lengths) if row_count < length]
            if animal_indices:
                cuts.add(Cut(row_count, rng.choice(animal_indices)))
        candidates = [
            (row_count, animal_index)
            for animal_index, length in enumerate(lengths)
            for row_count in range(MIN_INPUT_FRAMES, length)
        ]
        sample = rng.sample(candidates, min(CUTS_PER_FOLD, len(candidates)))
        cuts.update(Cut(*candidate) for candidate in sample)
        return sorted(cuts)

    def _predict_prefix(self, client: ModelClient, cut: Cut) -> np.ndarray:
        animal = self.animals[cut.animal_index]
        inputs = {name: array[: cut.row_count] for name, array in animal.inputs().items()}
        padding_length = min(MIN_INPUT_FRAMES, len(animal.x)) - cut.row_count
        if padding_length > 0:
            rng = np.random.default_rng(cut.row_count)
            padding = {name: array[[-1] * padding_length] for name, array in inputs.items()}
            padding["x"] = rng.standard_normal(padding["x"].shape, np.float32) * inputs["mask"][-1]
            if "behaviour" in padding:
                padding["behaviour"] += rng.standard_normal(padding["behaviour"].shape, np.float32)
            inputs = {name: np.vstack([array, padding[name]]) for name, array in inputs.items()}
        return _predict(client, inputs)

    def _predict_with_random_future(self, client: ModelClient, cut: Cut) -> np.ndarray:
        """Predict from the full recording, with noise in every input from the cut on."""
        row_count, animal_index = cut
        rng = np.random.default_rng(row_count)
        inputs = {name: array.copy() for name, array in self.animals[animal_index].inputs().items()}
        for name, array in inputs.items():
            noise = rng.standard_normal(array[row_count:].shape, np.float32)
            array[row_count:] = noise > 0 if name == "mask" else noise
        inputs["x"][~inputs["mask"]] = 0
        return _predict(client, inputs)

    def _has_only_rounding_mismatches(
        self,
        cuts: Sequence[Cut],
        prefix_forecasts: Sequence[np.ndarray],
        forecasts: Sequence[np.ndarray],
    ) -> bool:
        """Check for mismatches that are all within the precision of 16-bit arithmetic."""
        has_mismatch = False
        for cut, actual in zip(cuts, prefix_forecasts, strict=True):
            expected = forecasts[cut.animal_index]
            indices = tuple(self._find_mismatches(cut, actual, expected).T)
            if len(indices[0]):
                has_mismatch = True
                tolerance = ROUNDING_TOLERANCE
                if not np.allclose(actual[indices], expected[indices], tolerance, tolerance):
                    return False
        return has_mismatch

    def _find_mismatches(self, cut: Cut, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return each (row, column) before `cut` at which two forecasts differ.

        Entries without a sample are never scored, so they are not compared.
        """
        prefix = slice(cut.row_count)
        if first[prefix].tobytes() == second[prefix].tobytes():  # the common case, NaN included
            return np.empty((0, 2), int)
        is_close = np.isclose(
            first[prefix], second[prefix], rtol=TOLERANCE / 10, atol=TOLERANCE, equal_nan=True
        )
        return np.argwhere(~is_close & self.animals[cut.animal_index].mask[prefix])

    def _diagnose_mismatch(self, cut: Cut, create_client: ModelClientFactory) -> str:
        """Repeat a failed probe, to distinguish a stochastic model from a non-causal one."""
        with create_client() as client:
            first = self._predict_prefix(client, cut)
            repeats = [self._predict_prefix(client, cut)]
        with create_client() as client:
            repeats.append(self._predict_prefix(client, cut))
        if any(len(self._find_mismatches(cut, first, repeat)) for repeat in repeats):
            return (
                "The model is not deterministic: the same input gave different outputs, so it "
                "cannot be checked. In `predict`, disable dropout and sampling (in PyTorch, call "
                ".eval() on the module), and keep no state between calls."
            )
        return (
            "The model looks ahead, or keeps state between calls. Row t may use only rows 0 to t "
            "of this call: no centred filter, no statistic of the whole recording, not its "
            "length, and no special treatment of its last rows."
        )


@dataclass(frozen=True)
class StreamingEvaluator:
    """Evaluates a model that has `step`, by sending it one frame of all animals at a time."""

    animals: Sequence[TrainingAnimal]
    context: int | None
    check_zero_sum: bool

    def __call__(self, create_client: ModelClientFactory) -> ModelOutputs:
        with create_client() as client:
            start_time = time.perf_counter()
            forecasts = _stream_frames(client, self.animals)
            elapsed_ms = 1000 * (time.perf_counter() - start_time)
        metadata = {"latency_ms": elapsed_ms / max(map(len, forecasts))}

        def predict(animals: Sequence[TrainingAnimal]) -> list[np.ndarray]:
            with create_client() as client:
                return _stream_frames(client, animals)

        if self.check_zero_sum and not self._uses_only_short_context(create_client, forecasts):
            metadata |= measure_zero_sum_response(self.animals, predict)
        return ModelOutputs(forecasts, metadata)

    def _uses_only_short_context(
        self, create_client: ModelClientFactory, forecasts: list[np.ndarray]
    ) -> bool:
        """Check that the model's memory is too short for the slow zero-sum test to be needed.

        A new copy of the model must reproduce one late forecast from its context window alone.
        """
        frame_count = min(len(animal.x) for animal in self.animals)
        intervention_lag = frame_count - 2 * (frame_count // SEGMENT_COUNT)
        if not self.context or self.context > intervention_lag:
            return False
        last_frames = slice(frame_count - self.context, frame_count)
        batch = _stack_inputs(self.animals)
        window = {name: array[last_frames].swapaxes(0, 1) for name, array in batch.items()}
        mask = window["mask"][:, -1]
        with create_client() as client:
            actual = client(Message({"op": "step", "first": True}, window), mask.shape)
        expected = np.array([forecast[frame_count - 1] for forecast in forecasts])
        return bool(np.allclose(actual[mask], expected[mask], rtol=0, atol=TOLERANCE))


def measure_zero_sum_response(
    animals: Sequence[TrainingAnimal],
    predict: Callable[[Sequence[TrainingAnimal]], list[np.ndarray]],
) -> dict[str, Any]:
    """Test whether a model uses the fact that a z-scored trace sums to zero.

    In such a trace, a high start implies a low remainder. So an offset is added to the first
    segment of the longest recordings, and then subtracted. A model that uses the zero sum shifts
    its forecasts for the last segment in the opposite direction, and no other model responds.

    Returns:
        The mean response as "moved", and the largest valid opposite response as "allowed". Run
        directories store these keys.
    """
    longest_animals = sorted(animals, key=lambda animal: -len(animal.x))[:INTERVENTION_ANIMAL_COUNT]
    offsets = (INTERVENTION_OFFSET, -INTERVENTION_OFFSET)
    forecasts = predict(
        [_add_initial_offset(animal, offset) for animal in longest_animals for offset in offsets]
    )
    animal_responses = []
    for animal, raised, lowered in zip(
        longest_animals, forecasts[::2], forecasts[1::2], strict=True
    ):
        segment_length = len(animal.x) // SEGMENT_COUNT
        last_segment = slice(len(animal.x) - segment_length, None)
        with np.errstate(invalid="ignore"):
            response = (raised[last_segment].astype(np.float64) - lowered[last_segment]) / 2
        has_offset = animal.mask[:segment_length].any(axis=0)
        is_measured = animal.mask[last_segment] & has_offset & np.isfinite(response)
        animal_responses.append(response[is_measured])
    responses = np.concatenate(animal_responses)
    # The lags of the first segment's end and start, in time constants, at the last segment's start.
    lags = len(longest_animals[-1].x) / MAX_TIME_CONSTANT * (1 - np.array([2, 1]) / SEGMENT_COUNT)
    running_mean_response = INTERVENTION_OFFSET * -np.diff(np.exp(-lags))[0]
    return {
        "moved": float(responses.mean()) if len(responses) else 0.0,
        "allowed": MAX_ZERO_SUM_RESPONSE + running_mean_response,
    }


def describe_zero_sum_violation(fold_metadata: Sequence[Mapping[str, Any]]) -> str | None:
    """Return a note if the lowest of the folds' zero-sum responses is beyond its limit."""
    metadata = min(fold_metadata, key=lambda metadata: metadata.get("moved", 0))
    response = metadata.get("moved", 0)
    min_response = -metadata.get("allowed", MAX_ZERO_SUM_RESPONSE)
    if response >= min_response:
        return None
    return (
        f"It uses the zero sum that z-scoring leaves: adding {INTERVENTION_OFFSET} to the first "
        f"eighth of a recording moves its forecasts for the last eighth by {response:+.3f}, where "
        f"{min_response:+.3f} is allowed. Use no sum over the whole past, and give running means "
        f"a time constant of at most {MAX_TIME_CONSTANT} frames. Or run on data built with "
        "`normalise='causal'`."
    )


def load_failed_cuts(animals: Sequence[TrainingAnimal]) -> list[Cut]:
    """Return the cuts at which earlier runs failed. Reusing them makes a retry pointless."""
    return [
        Cut(row_count, animal_index)
        for animal_index, animal in enumerate(animals)
        for row_count in _read_failed_row_counts(animal)
    ]


def record_failed_cut(animal: TrainingAnimal, row_count: int) -> None:
    """Add a cut to the cache that `load_failed_cuts` reads."""
    row_counts = list(dict.fromkeys([row_count, *_read_failed_row_counts(animal)]))
    write_text(_get_failed_cuts_path(animal), json.dumps(row_counts[:MAX_FAILED_CUTS_PER_ANIMAL]))


def _read_failed_row_counts(animal: TrainingAnimal) -> list[int]:
    with suppress(OSError, ValueError, TypeError):
        return [int(count) for count in json.loads(_get_failed_cuts_path(animal).read_bytes())]
    return []


def _get_failed_cuts_path(animal: TrainingAnimal) -> Path:
    digest = compute_digest([animal.id, len(animal.x)])
    return get_cache_directory() / CacheSubdirectory.FAILED_PROBES / f"{digest[:16]}.json"


def _add_initial_offset(animal: TrainingAnimal, offset: float) -> TrainingAnimal:
    in_first_segment = np.arange(len(animal.x))[:, None] < len(animal.x) // SEGMENT_COUNT
    return replace(animal, x=animal.x + np.float32(offset) * (in_first_segment & animal.mask))


def _predict(client: ModelClient, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    return client(build_predict_request(**inputs), inputs["x"].shape)


def _stream_frames(client: ModelClient, animals: Sequence[TrainingAnimal]) -> list[np.ndarray]:
    """Call `step` once per frame, and return each animal's (T, K) forecast."""
    batch = _stack_inputs(animals)
    step_outputs = []
    for frame_index, x in enumerate(batch["x"]):
        frame = {name: array[frame_index] for name, array in batch.items()}
        request = Message({"op": "step", "first": frame_index == 0}, frame)
        step_outputs.append(client(request, x.shape))
    forecasts = np.stack(step_outputs, axis=1)
    return [forecast[: len(animal.x)] for animal, forecast in zip(animals, forecasts, strict=True)]


def _stack_inputs(animals: Sequence[TrainingAnimal]) -> dict[str, np.ndarray]:
    """Return each input as (T, B, columns). Shorter recordings are padded with missing samples."""
    shape = (max(len(animal.x) for animal in animals), len(animals))
    batch = {
        name: create_gap_frames(name, shape, array) for name, array in animals[0].inputs().items()
    }
    for animal_index, animal in enumerate(animals):
        for name, array in animal.inputs().items():
            batch[name][: len(array), animal_index] = array
    return batch
