"""Time each reader of recordings and graphs on a large file, against the bare library call."""

import json
import time
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import scipy.io

from wormbench.atlas.anatomy import get_neuron_names
from wormbench.atlas.graph_registry import load_graph
from wormbench.worms.sources.directory import read_directory

FRAME_COUNT = 8000
NEURONS = sorted(get_neuron_names())
LABELS = NEURONS[:100]

rng = np.random.default_rng(0)
traces = rng.normal(size=(FRAME_COUNT, len(LABELS))).round(6)
timestamps = 0.6 * np.arange(FRAME_COUNT)
wide_table = pd.DataFrame(traces, pd.Index(timestamps, name="time"), LABELS)
long_table = wide_table.melt(ignore_index=False, var_name="neuron")
matlab_fields = {"traces": traces, "tv": timestamps, "IDs": np.array(LABELS, object)}
wormwideweb_fields = {
    "trace_array": traces.T.tolist(),
    "timestamp_confocal": timestamps.tolist(),
    "labeled": {str(number): {"label": label} for number, label in enumerate(LABELS, start=1)},
}
matrix = pd.DataFrame(rng.integers(0, 9, (len(NEURONS), len(NEURONS))), NEURONS, NEURONS)
edges = matrix.rename_axis(index="pre", columns="post").stack().reset_index(name="weight")


def write_nwb(path):
    with h5py.File(path, "w") as file:
        file["rois/ID_labels"] = LABELS
        series = file.create_group("processing/signal")
        series.update(data=traces, timestamps=timestamps, rois=np.arange(len(LABELS)))
        series.attrs["neurodata_type"] = "RoiResponseSeries"
        series["rois"].attrs["table"] = file["rois"].ref


def read_hdf5_dataset(name, path):
    with h5py.File(path) as file:
        return file[name][()]


read_excel = partial(pd.read_excel, engine="calamine")
# Each maps a file name to a function that writes the file and the library call that reads it.
RECORDING_FORMATS: dict[str, tuple] = {
    "wide.csv": (wide_table.to_csv, pd.read_csv),
    "long.csv": (long_table.to_csv, pd.read_csv),
    "wide.parquet": (wide_table.to_parquet, pd.read_parquet),
    "wide.xlsx": (wide_table.to_excel, read_excel),
    "v5.mat": (lambda path: scipy.io.savemat(path, matlab_fields), scipy.io.loadmat),
    "v73.mat": (
        lambda path: hdf5storage.savemat(str(path), matlab_fields),
        partial(read_hdf5_dataset, "traces"),
    ),
    "web.json": (
        lambda path: path.write_text(json.dumps(wormwideweb_fields)),
        lambda path: json.loads(path.read_bytes()),
    ),
    "worm.nwb": (write_nwb, partial(read_hdf5_dataset, "processing/signal/data")),
}
GRAPH_FORMATS: dict[str, tuple] = {
    "edges.csv": (edges.to_csv, pd.read_csv),
    "edges.json": (partial(edges.to_json, orient="records"), pd.read_json),
    "matrix.csv": (matrix.to_csv, pd.read_csv),
    "matrix.xlsx": (matrix.to_excel, read_excel),
}


def read_with_wormbench(path):
    if path.name in GRAPH_FORMATS:
        self_edges = np.diag(np.diag(matrix))  # the reader drops these
        return load_graph(str(path), NEURONS).chem.T + self_edges
    return read_directory(path.parent)[0].traces


def measure_cpu_seconds(read, path):
    return min(timeit.repeat(partial(read, path), timer=time.process_time, number=1, repeat=3))


for name, (write, read_with_library) in (RECORDING_FORMATS | GRAPH_FORMATS).items():
    with TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, name)
        write(path)
        expected = matrix if name in GRAPH_FORMATS else traces
        assert np.array_equal(read_with_wormbench(path), expected)
        seconds = measure_cpu_seconds(read_with_wormbench, path)
        library_seconds = measure_cpu_seconds(read_with_library, path)
        ratio = seconds / library_seconds
        print(f"{name:13} {seconds:.3f} s against {library_seconds:.3f} s, {ratio:.1f}x as long")
