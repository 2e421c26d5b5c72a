"""One animal's raw traces, their neuron labels, and the options for reading them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names, to_atlas_name
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.archive import open_archive, write_archive
from wormbench.worms import drop_reasons

# Suffixes of repeated column names in pandas, R and Polars: AVAL.1, AVAL...7, AVAL_duplicated_0.
DUPLICATE_SUFFIX = re.compile(r"(\.+|_duplicated_)\d+$")


MAX_VALUES = 1 << 28  # frames × columns


@dataclass(frozen=True)
class ReadOptions:
    rate: float | None = None  # frames per second
    series: str | None = None  # the set of traces to read, if a file has several

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < np.inf:
            raise WormbenchError(
                f"`rate=...` must be a positive number of frames per second; got {self.rate!r}."
            )

    def compute_times(self, frames: np.ndarray, file_name: str) -> np.ndarray:
        """Convert frame numbers to seconds. Raise if `rate` is None."""
        if self.rate is None:
            raise WormbenchError(
                f"{file_name} has no times. Add them, in seconds and named time, or give the "
                "frames per second with `rate=...`. If it is not a recording, move it out of the "
                "directory."
            )
        return frames / self.rate

    def select_series(self, names: Sequence[str], default: str | None, file_name: str) -> str:
        """Return the name whose path ends with or contains `series`, or else `default`."""
        matches = [default] if default else list(names)
        if self.series:
            query = f"/{self.series.lower().strip('/')}/"
            paths = {name: f"/{name.lower()}/" for name in names}
            suffix_matches = [name for name in names if paths[name].endswith(query)]
            matches = suffix_matches or [name for name in names if query in paths[name]]
        if len(matches) == 1:
            return matches[0]
        if not names:
            problem = "no traces"
        elif self.series:
            problem = f"no single series {format_name_list([self.series])}"
        else:
            problem = "several series"
        choices = ", ".join(names[:20]) or "none"
        raise WormbenchError(
            f"{file_name} has {problem}. Choose with `series=...` from: {choices}."
        )


@dataclass(frozen=True, eq=False)
class Recording:
    """The raw traces of one session of one animal."""

    animal: str
    time: np.ndarray  # (T,) seconds
    traces: np.ndarray  # (T, N), NaN in gaps
    labels: list[str]  # N, as deposited
    positions: np.ndarray | None = None  # (N, 3) µm, NaN where unknown
    behaviour: Mapping[str, np.ndarray] = field(default_factory=dict)  # (S, 2): seconds, value
    session: str = ""
    condition: str | None = None
    file: str = ""  # relative to the source directory
    series: str = ""  # which traces were read, where a file may hold several
    masked: Mapping[str, int] = field(default_factory=dict)  # reason → count

    def __post_init__(self) -> None:
        if self.traces.dtype.kind not in "fiu" or self.time.dtype.kind not in "fiu":
            raise WormbenchError(f"{self.animal}: traces and times must be numbers.")
        if self.time.ndim != 1 or self.traces.shape != (len(self.time), len(self.labels)):
            raise WormbenchError(
                f"{self.animal}: traces have shape {self.traces.shape}, for {self.time.size} times "
                f"and {len(self.labels)} labels. Give one row per time and one column per label."
            )
        if len(self.time) < 2:
            raise WormbenchError(f"{self.animal} has fewer than two frames. Leave it out.")
        if self.positions is not None and self.positions.shape != (len(self.labels), 3):
            raise WormbenchError(f"{self.animal}: positions need one row of x, y, z per label.")
        if any(series.shape[1:] != (2,) for series in self.behaviour.values()):
            raise WormbenchError(
                f"{self.animal}: each behaviour needs two columns, time and value."
            )
        timed_rows = np.flatnonzero(np.isfinite(self.time))
        if len(timed_rows) < max(len(self.time) / 2, 2):
            raise WormbenchError(f"{self.animal}: most frames have no time. Fill in the times.")
        unordered_rows = timed_rows[1:][np.diff(self.time[timed_rows].astype(np.float64)) <= 0]
        if len(unordered_rows):
            raise WormbenchError(
                f"{self.animal}: time does not increase, by frame {unordered_rows[0] + 1}. "
                "Sort the frames and remove repeats."
            )

    @property
    def name(self) -> str:
        return f"{self.animal}_ses-{self.session}" if self.session else self.animal

    def add_masked_counts(self, counts: Mapping[str, int]) -> "Recording":
        """Return a copy whose `masked` includes the nonzero `counts`."""
        nonzero_counts = {reason: count for reason, count in counts.items() if count}
        return replace(self, masked={**self.masked, **nonzero_counts})


def describe_series(selected_name: str, names: Sequence[str]) -> str:
    """Return the text of the build summary for the selected series and its alternatives."""
    alternatives = [name for name in names if name != selected_name]
    if not alternatives:
        return selected_name
    return f"{selected_name} (`series=...` chooses among the others: {', '.join(alternatives)})"


def identify_neurons(labels: Sequence[str]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the column of each identified neuron, and the drop reason of each other label."""
    names = [to_atlas_name(DUPLICATE_SUFFIX.sub("", label.strip())) for label in labels]
    counts = Counter(names)
    columns = {}
    dropped = {}
    for column, (label, name) in enumerate(zip(labels, names, strict=True)):
        if name in get_neuron_names() and counts[name] == 1:
            columns[name] = column
        else:
            dropped[label.strip() or "(blank)"] = _get_drop_reason(name)
    return columns, dropped


def orient_traces(
    traces: np.ndarray, time: Sized | None, labels: Sized | None = None
) -> np.ndarray:
    """Transpose `traces` if only that fits the length of `time`, or else of `labels`."""
    row_count, column_count = traces.shape
    if time is not None:
        return traces.T if row_count != len(time) == column_count else traces
    return traces.T if labels is not None and column_count != len(labels) == row_count else traces


def check_size(name: str, shape: Sequence[int]) -> None:
    """Raise if an array of this `shape` has more than MAX_VALUES elements."""
    if math.prod(shape) > MAX_VALUES:
        raise WormbenchError(
            f"{name} holds {math.prod(shape):,} values, and the limit is {MAX_VALUES:,}. Split it."
        )


def join_candidate_labels(names: Sequence[str]) -> str:
    """Return one label for a cell's candidate names, marked as uncertain if there are several."""
    label = "/".join(names)
    return f"{label}?" if len(names) > 1 else label


def standardize_traces(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardise each column over its finite samples, and return the values and their mask."""
    mask = np.isfinite(traces)
    count = np.maximum(mask.sum(axis=0), 1)
    # Scaling by a power of two is exact, and keeps the squares of any units in range.
    largest = np.abs(traces, where=mask, out=np.zeros(traces.shape), dtype=np.float64).max(axis=0)
    traces = np.ldexp(traces.astype(np.float64), -np.frexp(largest)[1])
    # Starting from one of its own samples leaves a constant column exactly zero.
    first_samples = traces[mask.argmax(axis=0), np.arange(traces.shape[1])]
    values = np.subtract(traces, first_samples, out=np.zeros(traces.shape), where=mask)
    centred = (values - values.sum(axis=0) / count) * mask
    std = np.sqrt((centred**2).sum(axis=0) / count)
    return np.where(mask, centred / np.where(std > 0, std, 1), 0).astype(np.float32), mask


def read_npz(path: Path, options: ReadOptions | None = None) -> Recording:
    """Read the arrays traces and, if present, time, labels, positions and behaviour/NAME."""
    with open_archive(path) as archive:
        if "traces" not in archive.names or len(archive.read_header("traces").shape) != 2:
            raise WormbenchError(
                f"{path.name} is not a recording: it needs the arrays time, traces and labels. "
                "Move it out of the directory."
            )
        frame_count, column_count = archive.read_header("traces").shape
        if "time" in archive.names:
            time = archive.read("time")
        else:
            time = (options or ReadOptions()).compute_times(np.arange(frame_count), path.name)
        traces = archive.read("traces")
        if "labels" in archive.names:
            labels = archive.read("labels").astype(str).ravel().tolist()
        else:
            labels = [""] * column_count
        positions = archive.read("positions") if "positions" in archive.names else None
        behaviour = {
            name.removeprefix("behaviour/"): archive.read(name)
            for name in archive.names
            if name.startswith("behaviour/")
        }
        return Recording(path.stem, time, traces, labels, positions, behaviour)


def write_npz(recording: Recording, path: Path) -> None:
    arrays = {"time": recording.time, "traces": recording.traces}
    arrays["labels"] = np.array(recording.labels, dtype=str)
    if recording.positions is not None:
        arrays["positions"] = recording.positions
    arrays |= {f"behaviour/{name}": series for name, series in recording.behaviour.items()}
    write_archive(path, arrays)


def _get_drop_reason(name: str) -> str:
    if name in get_neuron_names():
        return drop_reasons.REPEATED_LABEL
    if not name:
        return drop_reasons.UNLABELLED
    if "?" in name:
        return drop_reasons.UNCERTAIN_LABEL
    if any(name + side in get_neuron_names() for side in ("L", "DL", "1")):
        return drop_reasons.CLASS_LABEL
    return drop_reasons.UNKNOWN_LABEL
