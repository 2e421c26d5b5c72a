"""Read the Flavell lab's formats: `<uid>-data.h5` with its labels, and wormwideweb.org JSON."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wormbench.errors import WormbenchError
from wormbench.io.files import read_json
from wormbench.worms.sources.recording import (
    ReadOptions,
    Recording,
    check_size,
    describe_series,
    join_candidate_labels,
    orient_traces,
)

TRACES_PATH = "gcamp/trace_array_original"
DAG_TRACES_PATH = "gcamp/traces_array_F_F20"  # Dag et al. 2023, whose files lack TRACES_PATH
TIMES_PATH = "timing/timestamp_confocal"
LABELS_KEY = "idx_neuron-label"
LABEL_FILE = re.compile(r"[^.].*\.json(\.bz2)?", re.IGNORECASE)


JSON_TRACES_KEY = "trace_array"
JSON_GROUPS = ("gcamp", "timing", "behavior")
JSON_BEHAVIOURS = (
    "velocity",
    "angular_velocity",
    "head_angle",
    "head_curvature",
    "body_curvature",
    "pumping",
)


def read_flavell_labels(directory: Path) -> dict[str, Any]:
    """Read each recording's labels from the JSON files with `label` in their names."""
    labels_by_animal: dict[str, Any] = {}
    for path in sorted(filter(is_flavell_label_file, directory.iterdir())):
        for animal_id, entry in _read_label_file(path).items():
            if labels_by_animal.setdefault(animal_id, entry) != entry:
                raise WormbenchError(
                    f"Two label files in {directory} disagree on {animal_id}. Keep one."
                )
    return labels_by_animal


def is_flavell_label_file(path: Path) -> bool:
    return bool(LABEL_FILE.fullmatch(path.name)) and "label" in path.name.lower()


def read_flavell(path: Path, entries: Mapping[str, Any], options: ReadOptions) -> Recording:
    """Read an HDF5 recording. `entries` comes from `read_flavell_labels`."""
    animal_id = path.stem.removesuffix("-data")
    try:
        with h5py.File(path, "r") as file:
            names = [f"gcamp/{name}" for name in file["gcamp"]]
            is_dag_layout = TRACES_PATH not in names and DAG_TRACES_PATH in names
            series = options.select_series(
                names, DAG_TRACES_PATH if is_dag_layout else TRACES_PATH, path.name
            )
            for name in (series, TIMES_PATH):
                check_size(path.name, file[name].shape)
            traces = file[series][()]
            time = file[TIMES_PATH][()]
            frame_count, column_count = traces.shape
            shapes = {time.shape}
            if is_dag_layout:  # its timestamps may continue after the last frame
                time = time[:frame_count]
                shapes.add(time.shape)
            behaviour = {
                name: np.column_stack([time, values[: len(time)]]).astype(np.float64)
                for name, values in file.get("behavior", {}).items()
                if getattr(values, "shape", None) in shapes and values.dtype.kind in "fiub"
            }
    except WormbenchError:
        raise
    except Exception as error:  # h5py maps HDF5's errors to many kinds
        raise WormbenchError(
            f"{path.name} is damaged, or lacks {TRACES_PATH} (T, N) and {TIMES_PATH}: {error}"
        ) from None
    labels = _parse_column_labels(entries.get(animal_id, {}), column_count, animal_id)
    return Recording(animal_id, time, traces, labels, None, behaviour, series=series)


def is_wormwideweb_recording(path: Path) -> bool:
    """Distinguish a recording from other JSON files, such as settings."""
    return path.suffix.lower() == ".bz2" or f'"{JSON_TRACES_KEY}"'.encode() in path.read_bytes()


def read_wormwideweb(path: Path, options: ReadOptions) -> Recording:
    """Read a JSON recording, in the flat layout or the one with JSON_GROUPS."""
    document = read_json(path)
    animal_id = path.name[: path.name.lower().rindex(".json")]
    try:
        fields = document | {
            key: value for group in JSON_GROUPS for key, value in document.get(group, {}).items()
        }
        names = [key for key in fields if key.startswith("trace_")]
        series = options.select_series(names, JSON_TRACES_KEY, path.name)
        time = fields.get("timestamp_confocal")
        traces = orient_traces(np.array(fields[series], np.float64).T, time)
        if time is None:
            time = (
                60 * fields["avg_timestep"] * np.arange(len(traces))
            )  # avg_timestep is in minutes
        time = np.array(time, np.float64)
        behaviour = {
            name: np.column_stack([time, np.array(fields[name], np.float64)])
            for name in JSON_BEHAVIOURS
            if np.shape(fields.get(name)) == time.shape
        }
        entries = fields.get("labeled") or fields.get("label") or {}
        labels = _parse_column_labels(entries, traces.shape[1], animal_id)
    except WormbenchError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise WormbenchError(
            f"{path.name} is not a WormWideWeb recording: it needs the numbers {JSON_TRACES_KEY} "
            "and timestamp_confocal. Download it again, or move it out of the directory."
        ) from None
    return Recording(
        animal_id, time, traces, labels, None, behaviour, series=describe_series(series, names)
    )


def _read_label_file(path: Path) -> dict[str, Any]:
    """Read `{"data": {uid: {LABELS_KEY: labels}}}`, or Dag et al.'s `{uid: [labels, ...]}`."""
    document = read_json(path)
    if isinstance(document, dict):
        if isinstance(entries := document.get("data"), dict):
            return {
                animal_id: entry.get(LABELS_KEY) if isinstance(entry, dict) else None
                for animal_id, entry in entries.items()
            }
        if document and all(
            isinstance(entry, list) and entry and isinstance(entry[0], dict)
            for entry in document.values()
        ):
            return {animal_id: entry[0] for animal_id, entry in document.items()}
    raise WormbenchError(
        f"{path.name} is not a Flavell lab label file. Move it out of the directory."
    )


def _parse_column_labels(entries: Any, column_count: int, animal_id: str) -> list[str]:
    """Return one label per column, from entries whose keys count columns from 1."""
    try:
        label_by_column = {int(key): _select_label(value) for key, value in entries.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise WormbenchError(
            f"The labels of {animal_id} must map each column's number to its label and confidence."
        ) from None
    if invalid_columns := label_by_column.keys() - range(1, column_count + 1):
        raise WormbenchError(
            f"The labels of {animal_id} name column {min(invalid_columns)}, but its columns are "
            f"1 to {column_count}. Use the label file that goes with this recording."
        )
    return [label_by_column.get(column + 1, "") for column in range(column_count)]


def _select_label(candidates: Any) -> str:
    """Return the most confident label. A tie between different labels is marked as uncertain."""
    if not isinstance(candidates, list):
        return str(candidates["label"])
    max_confidence = max((float(candidate["confidence"]) for candidate in candidates), default=0)
    names = {
        str(candidate["label"])
        for candidate in candidates
        if float(candidate["confidence"]) == max_confidence
    }
    return join_candidate_labels(sorted(names))
