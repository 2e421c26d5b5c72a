"""Compute neuron features from the atlas and from recordings. NaN marks an unmeasured value."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from wormbench.atlas import anatomy
from wormbench.atlas.graph import Graph
from wormbench.errors import WormbenchError
from wormbench.tasks.classify import official

WINDOW_SECONDS = 20
MIN_INTERVALS_PER_WINDOW = 3
MIN_INTERVAL_FRAMES = 2  # a trace must drop below the threshold between two events
MIN_PERIOD_SECONDS = 0.01
EDGE_CORRELATION_THRESHOLD = 0.3


@dataclass(frozen=True, eq=False)
class Traces:
    """One recording's identified neurons."""

    animal: str
    neurons: Sequence[str]
    values: np.ndarray = field(repr=False)  # (T, N) float32, z-scored, NaN in gaps

    def __post_init__(self) -> None:
        neuron_count = len(set(self.neurons))
        if self.values.shape[1:] != (neuron_count,):
            raise WormbenchError(
                f"The traces of {self.animal} must have the shape (frames, {neuron_count}), with "
                f"one column for each distinct neuron; got {self.values.shape}."
            )


@dataclass(frozen=True, eq=False)
class Activity:
    """Recordings that share one sampling period."""

    recordings: Sequence[Traces]
    period: float  # seconds between frames

    def __post_init__(self) -> None:
        if self.period < MIN_PERIOD_SECONDS:
            raise WormbenchError(
                f"The sampling period must be at least {MIN_PERIOD_SECONDS} s; got "
                f"{self.period:.3g} s. Use `resample=...`."
            )
        if self.window_frames <= MIN_INTERVAL_FRAMES * MIN_INTERVALS_PER_WINDOW + 1:
            raise WormbenchError(
                f"A sampling period of {self.period:.3g} s is too long for "
                f"{MIN_INTERVALS_PER_WINDOW} intervals in a window of {WINDOW_SECONDS} s. Provide "
                "recordings with a higher rate, and with times in seconds."
            )

    @property
    def window_frames(self) -> int:
        return round(WINDOW_SECONDS / self.period)

    @cached_property
    def histograms(self) -> dict[str, np.ndarray]:
        """Return each neuron's (windows, bins) over all recordings, if it has any window."""
        by_neuron: dict[str, list[np.ndarray]] = {}
        for recording in self.recordings:
            for neuron, trace in zip(recording.neurons, recording.values.T, strict=True):
                histograms = compute_interval_histograms(trace, self.window_frames)
                if len(histograms):
                    by_neuron.setdefault(neuron, []).append(histograms)
        return {neuron: np.concatenate(by_neuron[neuron]) for neuron in sorted(by_neuron)}

    def compute_mean_histograms(self, neurons: Sequence[str]) -> np.ndarray:
        """Return (neurons, bins), with NaN for a neuron that has no window."""
        missing = np.full((1, self.window_frames - MIN_INTERVAL_FRAMES - 1), np.nan)
        return np.array([self.histograms.get(neuron, missing).mean(axis=0) for neuron in neurons])

    def compute_correlations(self, neurons: Sequence[str]) -> np.ndarray:
        """Return each pair's n correlations summed and divided by n + 1, or NaN if n is zero."""
        index_by_neuron = {neuron: index for index, neuron in enumerate(neurons)}
        sums = np.zeros((len(neurons), len(neurons)))
        counts = np.zeros_like(sums)
        for recording in self.recordings:
            columns = np.flatnonzero(np.isin(recording.neurons, neurons)).tolist()
            indices = [index_by_neuron[recording.neurons[column]] for column in columns]
            correlations = _compute_pairwise_pearson(recording.values[:, columns])
            sums[np.ix_(indices, indices)] += np.nan_to_num(correlations)
            counts[np.ix_(indices, indices)] += np.isfinite(correlations)
        np.fill_diagonal(counts, 0)
        return np.where(counts > 0, sums / (counts + 1), np.nan)

    def build_graph(self, neurons: Sequence[str]) -> Graph:
        """Return the correlation graph of Lu et al., with its edges in both directions."""
        correlations = self.compute_correlations(neurons)
        weights = np.where(correlations > EDGE_CORRELATION_THRESHOLD, correlations, 0)
        description = (
            f"correlations above {EDGE_CORRELATION_THRESHOLD} in {len(self.recordings)} recordings"
        )
        return Graph(np.zeros_like(weights), weights, "correlation", description)


ATLAS_FEATURES: dict[str, Callable[[], np.ndarray]] = {
    "spatial": lambda: anatomy.load_positions(official.get_neurons()),
    "connection": lambda: _load_responses().T,
    "response": lambda: _load_responses(),
    "anatomy": lambda: np.log1p(np.hstack(_load_synapse_matrices())),
    "degrees": lambda: _compute_degrees(),
}
ACTIVITY_FEATURES: dict[str, Callable[[Activity, Sequence[str]], np.ndarray]] = {
    "activity": Activity.compute_mean_histograms,
    "correlation": Activity.compute_correlations,
}
FEATURE_NAMES = (*ATLAS_FEATURES, *ACTIVITY_FEATURES)


def parse_feature_names(features: str | Iterable[str]) -> tuple[str, ...]:
    """Split a combination such as spatial+degrees into names, in the order of FEATURE_NAMES."""
    text = features if isinstance(features, str) else "+".join(features)
    requested_names = re.split(r"[+,\s]+", text.strip().lower())
    for name in requested_names:
        if name not in FEATURE_NAMES:
            raise WormbenchError(
                f"There is no feature {name!r}. Use {', '.join(FEATURE_NAMES)}, or several joined "
                "by +."
            )
    return tuple(name for name in FEATURE_NAMES if name in requested_names)


def pack_activity(
    activity: Activity | None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return `activity` as JSON fields and named arrays."""
    recordings = activity.recordings if activity else []
    fields = {
        "period": activity.period if activity else None,
        "recordings": {recording.animal: recording.neurons for recording in recordings},
    }
    return fields, {f"traces/{recording.animal}": recording.values for recording in recordings}


def unpack_activity(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Activity | None:
    """Invert `pack_activity`."""
    recordings = [
        Traces(animal, neurons, arrays[f"traces/{animal}"])
        for animal, neurons in fields["recordings"].items()
    ]
    return Activity(recordings, fields["period"]) if recordings else None


def compute_interval_histograms(trace: np.ndarray, window_frames: int) -> np.ndarray:
    """Return each window's fractions of intervals of 2, 3, ... `window_frames` − 2 frames.

    An interval lies between two events, and an event is a rise above the window's mean plus one
    standard deviation. Windows with a gap or with too few intervals are omitted.
    """
    window_count = len(trace) // window_frames
    windows = trace[: window_count * window_frames].reshape(-1, window_frames).astype(np.float64)
    thresholds = windows.mean(axis=1, keepdims=True) + windows.std(axis=1, keepdims=True)
    is_above = windows > thresholds
    event_windows, event_frames = np.nonzero(is_above[:, 1:] & ~is_above[:, :-1])
    in_same_window = np.diff(event_windows) == 0
    bins = np.diff(event_frames)[in_same_window] - MIN_INTERVAL_FRAMES
    counts = np.zeros((window_count, window_frames - MIN_INTERVAL_FRAMES - 1), np.float32)
    np.add.at(counts, (event_windows[1:][in_same_window], bins), 1)
    counts = counts[counts.sum(axis=1) >= MIN_INTERVALS_PER_WINDOW]
    return counts / counts.sum(axis=1, keepdims=True)


def _compute_pairwise_pearson(values: np.ndarray) -> np.ndarray:
    """Return the correlations between columns, on the frames where both are finite."""
    is_finite = np.isfinite(values).astype(np.float64)
    x = np.nan_to_num(values).astype(np.float64)
    frame_counts = is_finite.T @ is_finite
    sums = x.T @ is_finite
    with np.errstate(divide="ignore", invalid="ignore"):
        squares = (x**2).T @ is_finite - sums**2 / frame_counts
        correlations = (x.T @ x - sums * sums.T / frame_counts) / np.sqrt(squares * squares.T)
    is_defined = (frame_counts > 2) & (np.minimum(squares, squares.T) > 1e-9)
    return np.where(is_defined, correlations, np.nan)


def _load_responses() -> np.ndarray:
    """Return ΔF/F as [responder, stimulated]. The diagonal is no connection, so it is NaN."""
    from wormbench.atlas.graph_registry import load_signal_propagation

    responses = load_signal_propagation(official.get_neurons(), "dFF")
    np.fill_diagonal(responses, np.nan)
    return responses


def _load_synapse_matrices() -> list[np.ndarray]:
    """Return the counts of outputs, inputs and gap junctions, each with one row per neuron."""
    chem, gap = anatomy.load_synapse_counts(official.get_neurons())
    return [chem.T, chem, gap]


def _compute_degrees() -> np.ndarray:
    """Return log(1 + n) of the synapses and of the partners in each synapse matrix."""
    columns = []
    for counts in _load_synapse_matrices():
        columns += [counts.sum(axis=1), (counts > 0).sum(axis=1)]
    return np.log1p(np.column_stack(columns))
