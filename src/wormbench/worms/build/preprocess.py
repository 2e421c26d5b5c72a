"""Convert recordings to a benchmark: select columns, z-score, join sessions and assign folds."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wormbench.worms import drop_reasons, registry
from wormbench.worms.benchmark import Animal, Benchmark, assemble_benchmark
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.duplicates import map_duplicates_to_originals
from wormbench.worms.build.invalid_samples import mask_invalid_samples
from wormbench.worms.build.quality_checks import reject_smoothed_traces, require_no_jumps
from wormbench.worms.sources.recording import Recording, identify_neurons, standardize_traces
from wormbench.worms.sources.resample import align_sampling_rates
from wormbench.worms.variants import resolve_horizon_variant

PAUSE_FRAMES = 100  # masked, between two sessions


def concatenate_sessions(sessions: Mapping[str, Animal], period: float, horizon: int) -> Animal:
    """Join the sessions on one time axis, with masked pauses that no forecast can span."""
    parts = list(sessions.values())
    if len(parts) == 1:
        return parts[0]
    pause_frames = max(PAUSE_FRAMES, horizon)
    padding = ((0, pause_frames), (0, 0))
    time_segments = []
    behaviour_segments: dict[str, list[np.ndarray]] = {}
    spans = {}
    start_row = 0
    start_time = 0.0
    for name, session in sessions.items():
        assert session.time is not None
        shift = start_time - session.time[0]
        pause_times = session.time[-1] + shift + period * np.arange(1, pause_frames + 1)
        time_segments += [session.time + shift, pause_times]
        for series_name, samples in session.behaviour.items():
            times = samples[:, 0]
            in_session = (times >= session.time[0] - period) & (times <= session.time[-1])
            behaviour_segments.setdefault(series_name, []).append(samples[in_session] + [shift, 0])
        spans[name] = (start_row, start_row + len(session.x))
        start_row += len(session.x) + pause_frames
        start_time = pause_times[-1] + period
    conditions = {
        name: session.condition for name, session in sessions.items() if session.condition
    }
    is_mixed = len(set(conditions.values())) > 1
    return replace(
        parts[0],
        x=np.concatenate([np.pad(part.x, padding) for part in parts])[:-pause_frames],
        mask=np.concatenate([np.pad(part.mask, padding) for part in parts])[:-pause_frames],
        time=np.concatenate(time_segments)[:-pause_frames],
        condition=None if is_mixed else next(iter(conditions.values()), None),
        session_conditions=conditions if is_mixed else {},
        amplitudes={name: values for part in parts for name, values in part.amplitudes.items()},
        behaviour={name: np.concatenate(segments) for name, segments in behaviour_segments.items()},
        dropped={label: reason for part in parts for label, reason in part.dropped.items()},
        masked=dict(sum((Counter(part.masked) for part in parts), Counter())),
        sessions=spans,
    )


def list_conditions(animal: Animal) -> list[str]:
    """Return the animal's condition, or those of its sessions if they differ."""
    return sorted(filter(None, {animal.condition, *animal.session_conditions.values()}))


def measure_amplitudes(
    recording: Recording, column_of: Mapping[str, int], neurons: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Return `Animal.amplitudes` for one session. The traces in `column_of` must vary."""
    amplitudes = {}
    for neuron in filter(column_of.__contains__, neurons):
        trace = recording.traces[:, column_of[neuron]].astype(np.float64)
        trace = trace[np.isfinite(trace)]
        scale = np.abs(trace).max()  # keeps the squares in range for any units
        amplitudes[neuron] = float((trace / scale).std() * scale)
    return {recording.session: amplitudes}


def preprocess(
    recordings: Sequence[Recording], source: str, config: BuildConfig | None = None
) -> Benchmark:
    """Clean, check and standardise `recordings`. `source` describes their origin."""
    config = config or BuildConfig()
    horizon = config.horizon or registry.get_official_metadata()["horizon"]
    recordings = sorted(
        (mask_invalid_samples(recording, keep_filled=config.smoothed) for recording in recordings),
        key=_get_session_sort_key,
    )
    _check_traces(recordings, config)  # before resampling, which averages
    recordings, period = align_sampling_rates(recordings, config.resample)
    neurons_by_animal: dict[str, set[str]] = defaultdict(set)
    for recording in recordings:
        neurons_by_animal[recording.animal].update(_find_varying_columns(recording))
    neurons, exclusion_reason = config.select_neurons(neurons_by_animal)
    sessions_by_animal: dict[str, dict[str, Animal]] = defaultdict(dict)
    for recording in recordings:
        session = _build_animal(recording, neurons, exclusion_reason)
        sessions_by_animal[recording.animal][recording.session] = session
    animals = [
        concatenate_sessions(sessions, period, horizon) for sessions in sessions_by_animal.values()
    ]
    if config.resample:  # resampling renumbers the frames
        animals = [replace(animal, heat_frame=None) for animal in animals]
    benchmark = replace(
        assemble_benchmark(_assign_folds(animals, config), neurons, horizon, source),
        smoothed=config.accepts_smoothing,
        causal_filter=config.causal_filter,
    )
    return resolve_horizon_variant(benchmark)


def get_official_conditions(animal_id: str) -> dict[str, Any]:
    """Return an official animal's date, condition and heat frame. All are None for others."""
    entry = registry.get_official_metadata()["animals"].get(animal_id, {})
    return {key: entry.get(key) for key in ("date", "condition", "heat_frame")}


def _assign_folds(animals: Sequence[Animal], config: BuildConfig) -> list[Animal]:
    """Set `fold` and `copy_of`. Duplicates share a fold, so none trains on its own test data."""
    original_ids = map_duplicates_to_originals(animals)
    fold_of = config.assign_folds(set(original_ids.values()))
    assigned_animals = []
    for animal in animals:
        original_id = original_ids[animal.id]
        copy_of = None if original_id == animal.id else original_id
        assigned_animals.append(replace(animal, fold=fold_of[original_id], copy_of=copy_of))
    return assigned_animals


def _check_traces(recordings: Sequence[Recording], config: BuildConfig) -> None:
    named_traces = []
    for recording in recordings:
        columns = _find_varying_columns(recording)
        traces = recording.traces[:, list(columns.values())]
        require_no_jumps(traces, recording.name, list(columns))
        named_traces.append((recording.name, traces))
    if not config.accepts_smoothing:
        reject_smoothed_traces(named_traces)


def _get_session_sort_key(recording: Recording) -> str:
    """Return a key that sorts session 2 before session 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), recording.session)


def _find_varying_columns(recording: Recording) -> dict[str, int]:
    """Return the column of each identified neuron whose samples vary."""
    traces = recording.traces
    is_finite = np.isfinite(traces)
    first_samples = traces[is_finite.argmax(axis=0), np.arange(traces.shape[1])]
    is_varying = (is_finite & (traces != first_samples)).any(axis=0)
    column_of, _ = identify_neurons(recording.labels)
    return {name: column for name, column in column_of.items() if is_varying[column]}


def _build_animal(recording: Recording, neurons: Sequence[str], exclusion_reason: str) -> Animal:
    """Convert one session to standardised columns in the order of `neurons`."""
    column_of = _find_varying_columns(recording)
    identified_columns, dropped = identify_neurons(recording.labels)
    for name, column in identified_columns.items():
        label = recording.labels[column].strip()
        if name not in column_of:
            has_sample = np.isfinite(recording.traces[:, column]).any()
            dropped[label] = drop_reasons.CONSTANT_TRACE if has_sample else drop_reasons.EMPTY_TRACE
        elif name not in neurons:
            dropped[label] = exclusion_reason
    target_columns = [index for index, neuron in enumerate(neurons) if neuron in column_of]
    source_columns = [column_of[neurons[index]] for index in target_columns]
    traces = np.full((len(recording.time), len(neurons)), np.nan)
    traces[:, target_columns] = recording.traces[:, source_columns]
    positions = None
    if recording.positions is not None:
        positions = np.full((len(neurons), 3), np.nan)
        positions[target_columns] = recording.positions[source_columns]
    metadata = get_official_conditions(recording.animal)
    metadata["condition"] = recording.condition or metadata["condition"]
    return Animal(
        recording.animal,
        *standardize_traces(traces),
        fold=0,
        time=recording.time.astype(np.float64),
        positions=positions,
        behaviour=recording.behaviour,
        dropped=dropped,
        masked=recording.masked,
        amplitudes=measure_amplitudes(recording, column_of, neurons) if recording.condition else {},
        **metadata,
    )
