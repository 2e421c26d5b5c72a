"""Read MATLAB files in the Zimmer lab's layouts: one animal, or a struct array of several."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.worms.sources.recording import (
    ReadOptions,
    Recording,
    check_size,
    describe_series,
    join_candidate_labels,
    orient_traces,
)

# Each in order of preference. The first three kinds of traces are corrected for bleaching.
TRACE_FIELDS = ("traces", "traces_bleach_corrected", "deltaFOverF_bc", "deltaFOverF", "traces_raw")
LABEL_FIELDS = ("IDs", "NeuronNames", "NeuronIds", "neuron_ID", "ID", "labels")
TIME_FIELDS = ("timeVectorSeconds", "tv", "time_vector", "time")
MAX_BYTES = 2 << 30


def read_matlab(path: Path, options: ReadOptions) -> list[Recording]:
    """Return one recording for each struct that contains traces."""
    from pymatreader import read_mat

    if path.stat().st_size > MAX_BYTES:
        raise WormbenchError(f"{path.name} is over {MAX_BYTES >> 30} GiB, the limit. Split it.")
    try:
        with warnings.catch_warnings(action="ignore"):  # about objects in fields that go unused
            structs = list(_find_animal_structs(read_mat(path)))
        recordings = [
            _build_recording(
                f"{path.stem}-{number}" if len(structs) > 1 else path.stem, fields, options
            )
            for number, fields in enumerate(structs, start=1)
        ]
    except WormbenchError:
        raise
    except Exception as error:  # SciPy and h5py raise many kinds
        raise WormbenchError(f"{path.name} cannot be read as a MATLAB file ({error}).") from None
    if not recordings:
        raise WormbenchError(
            f"{path.name} has no variable or field named {', '.join(TRACE_FIELDS)}. Rename the "
            "traces, or move it out of the directory."
        )
    return recordings


def _find_animal_structs(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the fields of each struct that contains traces, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _find_animal_structs(item)
    if not isinstance(value, dict):
        return
    if isinstance(value.get("simple"), dict):  # a wbstruct, without the excluded cells
        value = {key: value[key] for key in (*TIME_FIELDS, "fps") if key in value} | value["simple"]
    traces = _get_first_field(value, TRACE_FIELDS)
    if traces is None:
        yield from _find_animal_structs([value[key] for key in sorted(value)])
    elif isinstance(traces, list):  # a struct array has one list for each field
        sequences: dict[str, Any] = {
            key: items for key, items in value.items() if np.iterable(items)
        }
        per_animal_fields = {
            key: items
            for key, items in sequences.items()
            if len(items) == len(traces) and not isinstance(items, dict)
        }
        for index in range(len(traces)):
            yield value | {key: items[index] for key, items in per_animal_fields.items()}
    else:
        yield value


def _get_first_field(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _build_recording(animal_id: str, fields: Mapping[str, Any], options: ReadOptions) -> Recording:
    names = [key for key, value in fields.items() if getattr(value, "ndim", 0) == 2]
    series = options.select_series(
        names, next((key for key in TRACE_FIELDS if key in names), None), animal_id
    )
    check_size(animal_id, fields[series].shape)
    time = _get_first_field(fields, TIME_FIELDS)
    cells = _get_first_field(fields, LABEL_FIELDS)
    labels = None if cells is None else list(map(_parse_label, cells))
    traces = orient_traces(np.asarray(fields[series], np.float64), time, labels)
    if time is None:
        frames = np.arange(len(traces))
        time = (
            frames / float(fields["fps"])
            if "fps" in fields
            else options.compute_times(frames, animal_id)
        )
    if labels is None or cells is fields.get("ID"):  # ID ends at the last named cell
        labels = (labels or []) + [""] * (traces.shape[1] - len(labels or []))
    time = np.asarray(time, np.float64)
    return Recording(animal_id, time, traces, labels, series=describe_series(series, names))


def _parse_label(cell: Any) -> str:
    """Return the label of a MATLAB cell, which may contain several candidate names."""
    return join_candidate_labels(sorted(set(_flatten_strings(cell)) - {"", "---"}))


def _flatten_strings(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell.strip()
    elif isinstance(cell, list | np.ndarray):
        for item in cell if isinstance(cell, list) else cell.ravel():
            yield from _flatten_strings(item)
