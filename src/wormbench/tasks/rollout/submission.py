"""Export the contexts, and read the forecasts that are submitted for them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.tensors import as_array
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.archive import open_archive, write_archive
from wormbench.tasks.rollout.benchmark import Benchmark
from wormbench.tasks.rollout.reader import WideTable

MAX_SAMPLES = 32
MAX_MAGNITUDE = np.float64(1e30)
# A table may also hold contexts and other rows, up to this many times the cells that are scored.
MAX_TABLE_CELL_RATIO = 20


def export_inputs(benchmark: Benchmark, output_path: Path) -> list[Path]:
    """Write the contexts to `output_path` if it is an .npz, else to a file inside it."""
    if output_path.suffix.lower() != ".npz":
        output_path = output_path / "contexts.npz"
    sequence_ids, first_positions = benchmark.get_start_keys()
    arrays = {
        "context": benchmark.evaluated_rollouts[:, : benchmark.context_steps],
        "steps": np.array(benchmark.steps),
        "regions": np.array(benchmark.regions),
        "sequenceId": sequence_ids,
        "itemPosition": first_positions,
    }
    write_archive(output_path, arrays)
    return [output_path]


def read_submission(forecast: Any, benchmark: Benchmark) -> np.ndarray:
    """Read an array, an .npz or a wide table as (samples, starts, steps, regions)."""
    expected_shape = (len(benchmark.starts), benchmark.steps, len(benchmark.regions))
    if not isinstance(forecast, str | Path):
        values = as_array(forecast)
        _check_array_layout(values.shape, values.dtype, expected_shape)
    elif Path(forecast).suffix.lower() == ".npz":
        values = _read_archive(forecast, expected_shape)
    else:
        values = _read_table(WideTable(Path(forecast)), benchmark, expected_shape)
    values = values.reshape(-1, *expected_shape)
    is_valid = np.abs(values) < MAX_MAGNITUDE
    if not is_valid.all():
        _, start, step, region = np.argwhere(~is_valid)[0]
        sequence_ids, first_positions = benchmark.get_start_keys()
        raise WormbenchError(
            "The forecast is missing, NaN, infinite or over 1e30 for sequence "
            f"{sequence_ids[start]}, itemPosition {first_positions[start] + step}, "
            f"{benchmark.regions[region]}. Provide every step of every start, and check that the "
            "model does not diverge."
        )
    return values


def _check_array_layout(
    shape: tuple[int, ...], dtype: np.dtype, expected_shape: tuple[int, ...]
) -> None:
    has_sample_axis = len(shape) == 4 and 1 <= shape[0] <= MAX_SAMPLES
    sample_shape = shape[1:] if has_sample_axis else shape
    if sample_shape != expected_shape or dtype.kind not in "fiu":
        raise WormbenchError(
            f"`forecast` must be numeric with the shape (starts, steps, regions) = "
            f"{expected_shape}, optionally after an axis of 1 to {MAX_SAMPLES} samples; got "
            f"{dtype.name} of shape {shape}."
        )


def _read_archive(path: str | Path, expected_shape: tuple[int, ...]) -> np.ndarray:
    with open_archive(path) as archive:
        name = archive.names[0] if len(archive.names) == 1 else "forecast"
        if name not in archive.names:
            raise WormbenchError(
                "The file must hold a single array, or one named forecast; got "
                f"{format_name_list(archive.names) or 'no array'}."
            )
        header = archive.read_header(name)
        _check_array_layout(header.shape, header.dtype, expected_shape)
        return archive.read(name)


def _read_table(
    table: WideTable, benchmark: Benchmark, expected_shape: tuple[int, ...]
) -> np.ndarray:
    """Return the scored rows as (starts × steps, regions), with NaN for the missing ones."""
    max_cell_count = MAX_TABLE_CELL_RATIO * math.prod(expected_shape) + 10**6
    if table.cell_count > max_cell_count:
        raise WormbenchError(
            f"{table.name} must have at most {max_cell_count:,} cells; got {table.cell_count:,}. "
            "Keep only the rows of the forecast."
        )
    sequence_ids, positions = table.read_keys()
    row_indices = np.full(len(sequence_ids), -1)
    start_keys = zip(*benchmark.get_start_keys(), strict=True)
    for start, (sequence_id, first_position) in enumerate(start_keys):
        in_rollout = (
            (sequence_ids == sequence_id)
            & (positions >= first_position)
            & (positions < first_position + benchmark.steps)
        )
        row_indices[in_rollout] = start * benchmark.steps + positions[in_rollout] - first_position
        if len(np.unique(row_indices[in_rollout])) < in_rollout.sum():
            raise WormbenchError(
                f"{table.name} repeats an itemPosition of sequence {sequence_id}. Keep one row."
            )
    start_count, step_count, region_count = expected_shape
    values = np.full((start_count * step_count, region_count), np.nan)
    for indices, batch in table.iter_indexed_batches(benchmark.regions, row_indices):
        values[indices] = batch
    return values
