"""Recordings in the layouts that labs publish, written here as the labs' own code writes them."""

import json
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pytest
from helpers.support import make_recording

from wormbench import WormbenchError
from wormbench.worms.build import pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import ReadOptions

EXPECTED = make_recording("worm", ["AVAL", "", "VB02"], frames=40, period=0.25)


def assert_matches_expected(recording):
    assert recording.labels == EXPECTED.labels
    assert np.array_equal(recording.traces, EXPECTED.traces)
    assert recording.time == pytest.approx(EXPECTED.time)


def write_wormid_nwb(containers, labels=EXPECTED.labels, rate=4.0):
    """Write the layout of focolab/NWBelegans, whose ROI tables have no names."""
    with h5py.File("worm.nwb", "w") as nwb:
        module = nwb.create_group("processing/CalciumActivity")
        table = module.create_group("CalciumSeriesSegmentation/Seg_tpoint_0")
        table["id"] = np.arange(3)
        module["NeuronIDs/labels"] = np.array(labels, dtype=h5py.string_dtype())
        for offset, path in enumerate(containers):
            series = module.create_group(path)
            series.attrs["neurodata_type"] = "RoiResponseSeries"
            series["data"] = EXPECTED.traces + offset
            series.create_dataset("rois", data=np.arange(3)).attrs["table"] = table.ref
            series.create_dataset("starting_time", data=0.0).attrs["rate"] = rate


DANDI_000541 = [
    "SignalRawFluor/SignalCalciumImResponseSeries",
    "SignalRawFluordNMF/dNMFCalciumImResponseSeries",
]
DANDI_000692 = ["SignalDFoF/SignalCalciumImResponseSeries"]


@pytest.mark.parametrize("containers", [DANDI_000541, DANDI_000692])
def test_nwb_reader_reads_wormid_labels(containers):
    write_wormid_nwb(containers)
    assert_matches_expected(*read_directory(Path()))
    write_wormid_nwb(containers, labels=["RID", *EXPECTED.labels])
    with pytest.raises(WormbenchError, match="4 labels for 3 ROIs"):
        read_directory(Path())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [0.0, -1.0, np.nan])
def test_invalid_nwb_rate_is_named_and_can_be_replaced(rate):
    write_wormid_nwb(DANDI_000692, rate=rate)
    with pytest.raises(WormbenchError, match=f"has the rate {rate:g}.*`rate="):
        read_directory(Path())
    assert_matches_expected(*read_directory(Path(), ReadOptions(rate=4)))


def write_cell_series(nwb, name, data, time=EXPECTED.time):
    series = nwb.create_group(f"acquisition/{name}")
    series.attrs["neurodata_type"] = "TimeSeries"
    series["data"] = data
    series["timestamps"] = time


def test_nwb_reader_reads_one_series_per_cell():
    with h5py.File("worm.nwb", "w") as nwb:
        write_cell_series(nwb, "States", np.ones(40))
        for offset, prefix in enumerate(["traces_raw", "traces", "tracesDif"]):
            for column, name in enumerate(["2__AVALOrMore", "9__", "10__VB02"]):
                write_cell_series(nwb, f"{prefix}__{name}", EXPECTED.traces[:, column] + offset)
    assert_matches_expected(*read_directory(Path()))
    (corrected,) = read_directory(Path(), ReadOptions(series="traces"))
    assert np.array_equal(corrected.traces, EXPECTED.traces + 1)
    with h5py.File("worm.nwb", "a") as nwb:
        write_cell_series(nwb, "traces_raw__11__RID", np.ones(40), EXPECTED.time + 1)
    with pytest.raises(WormbenchError, match=r"11__RID.*same timestamps"):
        read_directory(Path())


def test_nwb_file_without_traces_error_names_the_required_series():
    with h5py.File("worm.nwb", "w") as nwb:
        write_cell_series(nwb, "States", np.ones(40))
    with pytest.raises(WormbenchError, match="needs a RoiResponseSeries"):
        read_directory(Path())


def test_matlab_reader_reads_kaplan_2020():
    fields = ("traces_bleach_corrected", "neuron_ID", "time_vector")
    structs = np.empty((1, 2), [(name, object) for name in fields])
    for index in range(2):
        structs[0, index] = EXPECTED.traces, np.array([EXPECTED.labels], object), EXPECTED.time
    hdf5storage.savemat("RIS.mat", {"RIShisCl_Neuron2019": structs}, store_python_metadata=False)
    first, second = read_directory(Path())
    assert_matches_expected(first)
    assert_matches_expected(second)


def test_flavell_reader_reads_dag_2023():
    Path("swf702_with_id").mkdir()
    with h5py.File("swf702_with_id/2022-06-14-01-data.h5", "w") as file:
        file["gcamp/traces_array_F_F20"] = EXPECTED.traces
        file["timing/timestamp_confocal"] = 0.25 * np.arange(42)
        file["behavior/velocity"] = np.arange(40)
    labels = {"1": {"label": "AVAL"}, "3": {"label": "VB02"}}
    Path("NeuroPAL_labels_dict.json").write_text(json.dumps({"2022-06-14-01": [labels, {}]}))
    (recording,) = read_directory(Path())
    assert_matches_expected(recording)
    assert recording.behaviour["velocity"][-1].tolist() == [9.75, 39]


def test_shared_nwb_cases_build_or_name_the_invalid_rate(shared):
    directory = shared / "cases/recordings"
    benchmark = pipeline.build_benchmark(
        str(directory / "nwb-one-series-per-cell"), BuildConfig(folds=2)
    )
    assert {"AVAL", "AVAR", "RIML"} <= set(benchmark.neurons)
    with pytest.raises(WormbenchError, match="has the rate 0"):
        pipeline.build_benchmark(str(directory / "nwb-rate-zero"))
