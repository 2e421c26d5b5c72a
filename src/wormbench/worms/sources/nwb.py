"""Read the processed traces of an NWB file, and never its images."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from wormbench.errors import WormbenchError
from wormbench.worms.sources.recording import (
    ReadOptions,
    Recording,
    check_size,
    describe_series,
    identify_neurons,
    join_candidate_labels,
)

# The layout of DANDI:000776.
OFFICIAL_SERIES_PATHS = (
    "processing/CalciumActivity/SignalCalciumImResponseSeries",
    "processing/CalciumActivity/SignalRawFluor/SignalCalciumImResponseSeries",
)
NEURON_TABLE = "processing/CalciumActivity/CalciumSeriesSegmentation/Aligned_neuron_coordinates"
VOXEL_MICRONS = 0.54
# One label per ROI, in DANDI:000541 and DANDI:000692.
WORMID_LABELS = "processing/CalciumActivity/NeuronIDs/labels"
# OpenSourceBrain's copy of Kato et al. 2015 appends OrMore to every label, uncertain or not.
CELL_SERIES_NAME = re.compile(r"(?P<set>.+?)__(?P<index>\d+)__(?P<label>.*?)(OrMore)?")
LABEL_COLUMNS = ("id_labels", "neuron", "neuron_id", "neuron_name", "label", "labels", "name")
AUXILIARY_SERIES = re.compile("neuropil|background|reference|deconv|spike|event", re.IGNORECASE)
# The baseline of dF/F is often a centred window, so raw fluorescence takes precedence.
NORMALISED_SERIES = re.compile("df_?(o|over)?_?f", re.IGNORECASE)


class CellSeries(NamedTuple):
    column: int
    label: str
    series: h5py.Group


def read_nwb(
    file: Path | io.RawIOBase, animal_id: str, options: ReadOptions | None = None
) -> Recording:
    """Read the traces, labels, positions and behaviour from a local or remote NWB file."""
    options = options or ReadOptions()
    try:
        with h5py.File(file, "r") as nwb:
            official_path = next((name for name in OFFICIAL_SERIES_PATHS if nwb.get(name)), None)
            if official_path and not isinstance(file, Path):  # a search would cost many requests
                names = [official_path]
            else:
                names = [
                    name
                    for name in _find_paths(nwb, "RoiResponseSeries")
                    if name not in OFFICIAL_SERIES_PATHS
                ]
                names = [official_path, *names] if official_path else names
            if names:
                selected_name = options.select_series(
                    names, official_path or _find_default_series(names), animal_id
                )
                table = nwb.get(NEURON_TABLE) if selected_name == official_path else None
                recording = _read_roi_series(nwb[selected_name], table, animal_id, options)
            else:
                cells_by_set = _find_cell_series(nwb, animal_id)
                names = list(cells_by_set)
                raw_names = [name for name in names if "raw" in name.lower()]
                selected_name = options.select_series(
                    names, _find_default_series(raw_names or names), animal_id
                )
                recording = _read_cell_series(cells_by_set[selected_name], animal_id, options)
            module = nwb.get("processing/Behavior") or nwb.get("processing/behavior", {})
            return replace(
                recording,
                behaviour=_read_behaviour(module),
                series=describe_series(selected_name, names),
            )
    except WormbenchError:
        raise
    except Exception as error:  # h5py maps HDF5's errors to many kinds
        raise WormbenchError(f"{animal_id}: the NWB file cannot be read ({error}).") from None


def _find_paths(nwb: h5py.File, neurodata_type: str) -> list[str]:
    """Return the paths of all objects of this type."""
    paths = []

    def visit(path: str, item: h5py.HLObject) -> None:
        if item.attrs.get("neurodata_type") == neurodata_type:
            paths.append(path)

    nwb.visititems(visit)
    return paths


def _read_roi_series(
    series: h5py.Group, neuron_table: h5py.Group | None, animal_id: str, options: ReadOptions
) -> Recording:
    """Read a RoiResponseSeries. `neuron_table` overrides the table that it refers to."""
    rows = series["rois"][:]
    check_size(animal_id, series["data"].shape)
    table = neuron_table or series.file[series["rois"].attrs["table"]]
    labels = _read_labels(table)
    if not identify_neurons(labels.tolist())[0] and WORMID_LABELS in series.file:
        roi_count = len(labels)
        labels = np.array(_read_strings(series.file[WORMID_LABELS]))
        if len(labels) != roi_count and not np.array_equal(rows, np.arange(len(labels))):
            raise WormbenchError(
                f"{animal_id}: {WORMID_LABELS} has {len(labels)} labels for {roi_count} ROIs. "
                "It needs one for each."
            )
    return Recording(
        animal_id,
        _require_times(series, animal_id, options),
        series["data"][:],
        labels[rows].tolist(),
        _read_positions(table)[rows] if neuron_table and "voxel_mask" in table else None,
    )


def _find_cell_series(nwb: h5py.File, animal_id: str) -> dict[str, list[CellSeries]]:
    """Group the TimeSeries named like `traces_raw__0__AVAL` or `AVAL` into sets of traces."""
    cells_by_set: dict[str, list[CellSeries]] = {}
    for path in _find_paths(nwb, "TimeSeries"):
        parent, _, name = path.rpartition("/")
        if match := CELL_SERIES_NAME.fullmatch(name):
            cell = CellSeries(int(match["index"]), match["label"], nwb[path])
            cells_by_set.setdefault(f"{parent}/{match['set']}", []).append(cell)
        elif identify_neurons([name])[0]:
            cells_by_set.setdefault(parent, []).append(CellSeries(0, name, nwb[path]))
    if not cells_by_set:
        raise WormbenchError(
            f"{animal_id} has no traces: the NWB file needs a RoiResponseSeries, or one TimeSeries "
            "per cell, named like AVAL or traces__0__AVAL. Move it out of the directory."
        )
    return cells_by_set


def _read_cell_series(cells: list[CellSeries], animal_id: str, options: ReadOptions) -> Recording:
    cells = sorted(cells, key=lambda cell: cell.column)
    first_series = cells[0].series
    check_size(animal_id, (len(cells), *first_series["data"].shape))
    time = _require_times(first_series, animal_id, options)
    for cell in cells:
        has_same_times = np.array_equal(
            _require_times(cell.series, animal_id, options), time, equal_nan=True
        )
        if not has_same_times or cell.series["data"].shape not in (time.shape, (len(time), 1)):
            raise WormbenchError(
                f"{animal_id}: {cell.series.name} must have one value at each of the {len(time)} "
                f"times of {first_series.name}. Save all cells with the same timestamps."
            )
    traces = np.column_stack([cell.series["data"][:] for cell in cells])
    return Recording(animal_id, time, traces, [cell.label for cell in cells])


def _find_default_series(names: list[str]) -> str | None:
    """Return the only candidate for the neurons' signal, or None, as for two colour channels."""
    signals = [name for name in names if not AUXILIARY_SERIES.search(name)]
    raw_signals = [name for name in signals if not NORMALISED_SERIES.search(name)] or signals
    return raw_signals[0] if len(raw_signals) == 1 else None


def _read_labels(table: h5py.Group) -> np.ndarray:
    """Return the ROIs' names, or else their ids, to which a label table can refer."""
    column_by_lowercase = {name.lower(): name for name in table}
    column = next(
        (column_by_lowercase[name] for name in LABEL_COLUMNS if name in column_by_lowercase), "id"
    )
    texts = _read_strings(table[column])
    if f"{column}_index" not in table:
        return np.array(texts)
    ends = table[f"{column}_index"][:].tolist()
    return np.array(
        [_join_label_parts(texts[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    )


def _join_label_parts(parts: list[str]) -> str:
    """Join a name that was saved letter by letter, or else several candidate names."""
    if len(parts) < 2 or all(len(part) <= 1 for part in parts):
        return "".join(parts)
    return join_candidate_labels(parts)


def _read_strings(dataset: h5py.Dataset) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in dataset[:]]


def _read_times(series: h5py.Group) -> np.ndarray | None:
    """Return the sample times in seconds, or None if there is only an invalid rate."""
    if "timestamps" in series:
        return series["timestamps"][:]
    start = series["starting_time"]
    if not 0 < start.attrs["rate"] < np.inf:
        return None
    return start[()] + np.arange(len(series["data"])) / start.attrs["rate"]


def _require_times(series: h5py.Group, animal_id: str, options: ReadOptions) -> np.ndarray:
    """Return the sample times. `options.rate` replaces an invalid rate in the file."""
    if (time := _read_times(series)) is not None:
        return time
    start = series["starting_time"]
    if options.rate is None:
        raise WormbenchError(
            f"{animal_id}: {series.name} has the rate {start.attrs['rate']:g}, which must be above "
            "0 and finite. Give the frames per second with `rate=...`."
        )
    return start[()] + np.arange(len(series["data"])) / options.rate


def _read_positions(table: h5py.Group) -> np.ndarray:
    """Return each neuron's first voxel in µm. This layout has one voxel per neuron."""
    voxels = table["voxel_mask"][:]
    if "voxel_mask_index" in table:
        voxels = voxels[np.append(0, table["voxel_mask_index"][:-1]).astype(int)]
    microns = np.column_stack([voxels[axis] for axis in "xyz"]) * VOXEL_MICRONS
    return np.where(voxels["weight"][:, None] > 0, microns, np.nan)


def _read_behaviour(module: h5py.Group) -> dict[str, np.ndarray]:
    """Return (S, 2) times and values for each series with one number per timestamp."""
    behaviour = {}
    groups = [item for item in module.values() if isinstance(item, h5py.Group)]
    for name, series in (pair for group in (module, *groups) for pair in group.items()):
        if not isinstance(series, h5py.Group) or "data" not in series:
            continue
        if "timestamps" in series or "starting_time" in series:
            data = series["data"]
            time = _read_times(series)
            if time is not None and data.size == len(time) and data.dtype.kind in "fiub":
                behaviour[name] = np.column_stack([time, data[()].ravel()]).astype(np.float64)
    return behaviour
