"""Read the text export of Randi et al. 2023: `N_gcamp.txt`, `N_t.txt` and `N_labels.txt`."""

import warnings
from pathlib import Path

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.io.tables import read_text
from wormbench.worms.sources.recording import Recording

TRACES_SUFFIX = "_gcamp.txt"


def get_animal_id(path: Path) -> str:
    return path.name[: -len(TRACES_SUFFIX)]


def read_randi(path: Path) -> Recording:
    """Read the traces in `path`, and their times and labels. Stimulus files are ignored."""
    animal_id = get_animal_id(path)
    time_file = path.with_name(f"{animal_id}_t.txt")
    label_file = path.with_name(f"{animal_id}_labels.txt")
    for file in (time_file, label_file):
        if not file.is_file():
            raise WormbenchError(f"{path.name} needs {file.name} beside it.")
    traces = _read_matrix(path)
    # An empty line is an unidentified cell, and some files have more of them than cells.
    labels = read_text(label_file).split("\n")
    column_count = traces.shape[1]
    if len(labels) < column_count or "".join(labels[column_count:]).strip():
        raise WormbenchError(
            f"{label_file.name} does not have one line for each of the {column_count} columns of "
            f"{path.name}. Keep an empty line for each unidentified cell."
        )
    return Recording(animal_id, _read_matrix(time_file).ravel(), traces, labels[:column_count])


def _read_matrix(path: Path) -> np.ndarray:
    lines = read_text(path).split("\n")
    try:
        with warnings.catch_warnings(action="error"):  # an empty file is only a warning
            return np.loadtxt(lines, ndmin=2)
    except (ValueError, UserWarning) as error:
        reason = str(error).partition(";")[0][:200]
        raise WormbenchError(f"{path.name} must be rows of numbers, and is not: {reason}") from None
