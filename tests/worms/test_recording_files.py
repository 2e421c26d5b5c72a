"""Recordings as labs save them: each layout gives the same benchmark as a clean file."""

import bz2
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.io
from helpers.support import (
    compute_oracle_r2,
    make_recording,
    run_cli,
    run_cli_error,
    run_cli_json,
    serve_http,
)
from hypothesis import given
from hypothesis import strategies as st
from test_sources import make_dandi_handler, write_nwb

import wormbench
from wormbench import WormbenchError
from wormbench.worms.benchmark import Animal
from wormbench.worms.build import pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.sources import remote
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import ReadOptions, write_npz
from wormbench.worms.sources.remote import read_dandi
from wormbench.worms.storage import writer
from wormbench.worms.variants import build_causal_variant

NEURONS = ["AVAL", "RID", "VB2"]


def make_short_recording(seed=0, name=None, frames=40):
    recording = make_recording(name or f"w{seed}", NEURONS, seed, frames, period=0.5)
    return replace(recording, traces=recording.traces.round(4))


def to_wide_table(recording, time="time"):
    return pd.DataFrame(recording.traces, pd.Index(recording.time, name=time), recording.labels)


def to_long_table(recording):
    return to_wide_table(recording).melt(ignore_index=False, var_name="Neuron", value_name="dF/F")


def assert_reads_as(expected, **options):
    recordings = read_directory(Path(), ReadOptions(**options))
    for actual, recording in zip(recordings, expected, strict=True):
        columns = list(map(actual.labels.index, recording.labels))
        np.testing.assert_allclose(actual.traces[:, columns], recording.traces)
        np.testing.assert_allclose(actual.time, recording.time)
    return recordings


TABLE_WRITERS = {
    "xlsx": lambda recording: to_wide_table(recording).to_excel("w0.xlsx", startrow=2, startcol=1),
    "long": lambda recording: (
        to_long_table(recording).sample(frac=1, random_state=0).to_csv("w0.csv")
    ),
    "long, quoted": lambda recording: (
        to_long_table(recording).assign(note="a, b").to_csv("w0.csv", quoting=2)
    ),
    "long, decimal commas": lambda recording: to_long_table(recording).to_csv(
        "w0.csv", sep=";", decimal=","
    ),
    "long parquet": lambda recording: (
        to_long_table(recording).astype({"Neuron": "category"}).to_parquet("w0.parquet")
    ),
    "long xlsx": lambda recording: to_long_table(recording).to_excel("w0.xlsx", merge_cells=False),
    "ms": lambda recording: to_wide_table(
        replace(recording, time=1000 * recording.time), "Time (ms)"
    ).to_csv("w0.csv"),
    "minutes": lambda recording: to_wide_table(
        replace(recording, time=recording.time / 60), "time_min"
    ).to_csv("w0.csv"),
    "title": lambda recording: Path("w0.csv").write_text(
        f"AVAL over time\ntime,9:30\n{to_wide_table(recording).to_csv()}"
    ),
}
UNTIMED_WRITERS = {
    "csv": lambda recording: to_wide_table(recording).to_csv("w0.csv", index=False),
    "pandas index": lambda recording: (
        to_wide_table(recording).reset_index(drop=True).to_csv("w0.csv")
    ),
    "title": lambda recording: Path("w0.csv").write_text(
        f"Worm over time\n{to_wide_table(recording).to_csv(index=False)}"
    ),
    "frames": lambda recording: to_wide_table(
        replace(recording, time=np.arange(40)), "Frame"
    ).to_csv("w0.csv"),
    "npz": lambda recording: np.savez("w0.npz", traces=recording.traces, labels=recording.labels),
}


@pytest.mark.parametrize("layout", TABLE_WRITERS)
def test_table_layouts_read_identically(layout):
    TABLE_WRITERS[layout](make_short_recording())
    assert_reads_as([make_short_recording()])


@pytest.mark.parametrize("layout", UNTIMED_WRITERS)
def test_recording_without_times_needs_a_rate(layout):
    UNTIMED_WRITERS[layout](make_short_recording())
    with pytest.raises(WormbenchError, match=r"has no times.*`rate="):
        read_directory(Path())
    assert_reads_as([make_short_recording()], rate=2)


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (
            lambda recording: to_wide_table(replace(recording, time=1000 * recording.time)).to_csv(
                "a.csv"
            ),
            {},
            "milliseconds",
        ),
        (
            lambda recording: to_wide_table(recording).to_csv("a.csv"),
            {"rate": 4},
            "`rate=4` means 0.25 s",
        ),
        (
            lambda recording: to_wide_table(recording).to_csv("a.csv"),
            {"series": "raw"},
            "Leave out `series=",
        ),
        (
            lambda recording: pd.concat([to_long_table(recording)] * 2).to_csv("a.csv"),
            {},
            "several values for AVAL at 0",
        ),
        (
            lambda recording: to_long_table(recording).assign(raw=1).to_csv("a.csv"),
            {"series": "x"},
            "from: dF/F, raw",
        ),
        (
            lambda recording: to_wide_table(recording).T.to_csv("a.csv"),
            {"rate": 2},
            "neurons in its rows",
        ),
        (lambda recording: Path("a.xlsx").write_text("no"), {}, "not a spreadsheet"),
        (lambda recording: Path("a.mat").write_text("no"), {}, "cannot be read as a MATLAB"),
        (
            lambda recording: scipy.io.savemat("a.mat", {"x": 1}),
            {},
            "no variable or field named traces",
        ),
    ],
)
def test_unreadable_file_error_names_the_cause(write, options, message):
    write(make_short_recording())
    with pytest.raises(WormbenchError, match=message):
        read_directory(Path(), ReadOptions(**options))


@pytest.mark.parametrize("to_table", [to_wide_table, to_long_table])
def test_one_table_may_hold_every_animal(to_table):
    pd.concat(
        [to_table(make_short_recording(index)).assign(worm=f"w{index}") for index in range(2)]
    ).to_csv("all.csv")
    assert [
        recording.animal
        for recording in assert_reads_as([make_short_recording(0), make_short_recording(1)])
    ] == ["w0", "w1"]


def test_series_option_selects_a_sheet():
    with pd.ExcelWriter("w0.xlsx") as workbook:
        pd.DataFrame({"who": ["us"], "when": ["May"]}).to_excel(workbook, sheet_name="notes")
        to_wide_table(make_short_recording(0)).to_excel(workbook, sheet_name="green")
        to_wide_table(make_short_recording(1)).to_excel(workbook, sheet_name="red")
    with pytest.raises(WormbenchError, match="green, red"):
        read_directory(Path())
    assert_reads_as([make_short_recording(1)], series="Red")


def make_cell_array(items):
    array = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        array[0, index] = item
    return array


@pytest.mark.parametrize("version", ["5", "7.3"])
@pytest.mark.parametrize(
    ("traces", "labels", "time"),
    [("traces", "IDs", "timeVectorSeconds"), ("deltaFOverF_bc", "NeuronNames", "tv")],
)
@pytest.mark.parametrize("count", [1, 3])
def test_matlab_reader_reads_zimmer_lab_layouts(version, traces, labels, time, count):
    names = make_cell_array(
        [
            "AVAL",
            make_cell_array(["RID"]),
            "VB02",
            np.empty((0, 0)),
            make_cell_array(["RIML", "RIMR"]),
        ]
    )
    structs = np.empty((1, count), [(key, object) for key in (traces, labels, time, "traces_raw")])
    for index in range(count):
        values = np.column_stack(
            [make_short_recording(index).traces, make_short_recording(9).traces[:, :2]]
        )
        structs[0, index] = values, names, make_short_recording(index).time[None], values + 1
    if version == "5":
        scipy.io.savemat("WT.mat", {"WT": structs})
    else:
        hdf5storage.savemat("WT.mat", {"WT": structs}, store_python_metadata=False)
    expected = [
        replace(make_short_recording(index), labels=["AVAL", "RID", "VB02"])
        for index in range(count)
    ]
    recordings = assert_reads_as(expected)
    assert (
        recordings[-1].animal == ("WT-3" if count > 1 else "WT") and traces in recordings[0].series
    )
    assert recordings[0].labels[3:] == ["", "RIML/RIMR?"]
    assert_reads_as(
        [replace(recording, traces=recording.traces + 1) for recording in expected],
        series="traces_raw",
    )


def test_wbstruct_is_read_without_its_excluded_cells():
    simple = {
        "deltaFOverF": make_short_recording().traces,
        "ID": make_cell_array([make_cell_array(["AVAL"]), make_cell_array(["RID"])]),
    }
    scipy.io.savemat("a.mat", {"deltaFOverF": np.ones((40, 9)), "fps": 2, "simple": simple})
    assert_reads_as([replace(make_short_recording(), labels=["AVAL", "RID", ""])])


def test_wormwideweb_reader_reads_both_layouts():
    labels = {
        str(index + 1): {"label": name, "confidence": 4} for index, name in enumerate(NEURONS)
    }
    speed = list(range(40))
    flat = {
        "trace_array": make_short_recording(0).traces.T.tolist(),
        "avg_timestep": 0.5 / 60,
        "labeled": labels,
    }
    grouped = {
        "gcamp": {"trace_array": make_short_recording(1).traces.tolist()},
        "timing": {"timestamp_confocal": make_short_recording(1).time.tolist()},
        "behavior": {"velocity": speed, "reversal_events": [[1, 2]]},
        "label": labels,
    }
    Path("w0.json").write_text(json.dumps(flat | {"velocity": speed}))
    Path("w1.json.bz2").write_bytes(bz2.compress(json.dumps(grouped).encode()))
    Path("settings.json").write_text("{}")
    for actual in assert_reads_as([make_short_recording(0), make_short_recording(1)]):
        assert list(actual.behaviour) == ["velocity"] and actual.behaviour["velocity"][-1, 1] == 39


def test_shared_cases_match_their_controls(shared):
    def build_case(name, **options):
        return pipeline.build_benchmark(
            str(shared / "cases/recordings" / name), BuildConfig(**options)
        )

    for name in ("title-with-time", "long-table", "genotype-sheet"):
        assert build_case(name).digest == build_case("csv-behaviour").digest
    assert build_case("no-time-column", rate=2).digest == build_case("csv-behaviour").digest
    clean = build_case("xlsx-file")
    for name in ("mat-file", "wormwideweb-json", "nwb-ragged-labels", "nwb-raw-and-dff"):
        assert build_case(name).digest == clean.digest
    for name, series in (("nwb-raw-and-dff", "SignalDFoF"), ("nwb-three-series", "neuropil")):
        directory = shared / "cases/recordings" / name
        first, selected = (
            read_directory(directory, ReadOptions(series=s))[0] for s in (None, series)
        )
        with h5py.File(directory / "w0.nwb") as file:
            assert np.array_equal(selected.traces, file[selected.series.split()[0]]["data"])
        assert series.lower() in selected.series.split()[0].lower()
        assert "Fluor" in first.series.split()[0]
    animal = build_case("nwb-nan-timestamp").animals[0]
    assert (~animal.mask).sum() == 8 and animal.time == pytest.approx(clean.animals[0].time)


def test_first_frame_without_a_time_is_masked():
    recordings = [make_short_recording(0), make_short_recording(1)]
    recordings[0].time[[0, 7]] = np.nan
    animal = preprocess(recordings, "").animals[0]
    assert np.flatnonzero(~animal.mask[:, 0]).tolist() == [0, 7]
    assert animal.time == pytest.approx(make_short_recording().time)


def write_unlabelled_npz(recording):
    np.savez("w0.npz", time=recording.time, traces=recording.traces)


@pytest.mark.parametrize(
    ("write", "name", "text"),
    [
        (write_unlabelled_npz, "w0_labels.csv", "AVAL\nRID\nVB2\n"),
        (write_unlabelled_npz, "labels.csv", "Neuron\nAVAL\nRID\nVB2\n"),
        (write_unlabelled_npz, "w0_labels.csv", "roi,label\n2,VB2\n0,AVAL\n1,RID\n"),
        (
            write_unlabelled_npz,
            "labels.csv",
            "worm;column;name\nw0;3;VB2\nw1;1;M4\nw0;1;AVAL\nw0;2;RID\n",
        ),
        (
            lambda recording: to_wide_table(replace(recording, labels=["n7", "n3", "n5"])).to_csv(
                "w0.csv"
            ),
            "w0.labels.tsv",
            "roi\tneuron\nn3\tRID\nn5\tVB2\nn7\tAVAL\n",
        ),
        (
            lambda recording: np.savetxt("w0.csv", recording.traces, delimiter=","),
            "labels.csv",
            "AVAL\nRID\nVB2",
        ),
        (
            lambda recording: pd.DataFrame(recording.traces).to_csv("w0.csv"),
            "labels.csv",
            "AVAL\nRID\nVB2",
        ),
        (
            lambda recording: scipy.io.savemat("w0.mat", {"traces": recording.traces}),
            "labels.csv",
            "AVAL\nRID\nVB2",
        ),
    ],
)
def test_sidecar_table_labels_the_recording(write, name, text):
    write(make_short_recording())
    with pytest.raises(WormbenchError, match="no labels for w0"):
        read_directory(Path(), ReadOptions(rate=2))
    Path(name).write_text(text)
    assert_reads_as([make_short_recording()], rate=2)


def test_labels_that_could_be_off_by_one_are_refused():
    write_unlabelled_npz(make_short_recording())
    for text, message in [
        ("column,neuron\n1,RID\n", "from 0 or from 1"),
        ("column,neuron\n0,AVAL\n3,RID\n", "line 2: '0' must"),
        ("AVAL\nRID\n", "2 labels for the 3 columns"),
    ]:
        Path("labels.csv").write_text(text)
        with pytest.raises(WormbenchError, match=message):
            read_directory(Path())
    Path("labels.csv").write_text("column_from_0,neuron\n1,RID\n")
    assert read_directory(Path())[0].labels == ["", "RID", ""]


def test_sessions_are_one_animal_and_no_forecast_spans_them():
    parts = {
        "a_ses-10": make_short_recording(0, frames=250),
        "a_ses-2": make_short_recording(1, frames=300),
    }
    for name, recording in {**parts, "b": make_short_recording(2, frames=250)}.items():
        behaviour = {"speed": np.column_stack([recording.time, recording.traces[:, 0]])}
        write_npz(replace(recording, behaviour=behaviour), Path("lab", f"{name}.npz"))
    writer.save_benchmark(pipeline.build_benchmark("lab"), Path("out"))
    benchmark = wormbench.load("out")
    joined = benchmark.animals[0]
    assert joined.sessions == {"2": (0, 300), "10": (400, 650)} and benchmark.period == 0.5
    assert joined.scored(4).sum() == 3 * (296 + 246)
    separate_sessions = preprocess(list(parts.values()), "")
    assert np.array_equal(joined.x[400:], separate_sessions.animals[0].x)
    speed = joined.behaviour_at_frames(["speed"])
    assert speed[400:, 0] == pytest.approx(parts["a_ses-10"].traces[:, 0])
    assert np.isfinite(speed).sum() == 551
    result = wormbench.score({animal.id: animal.x for animal in benchmark.animals}, benchmark)
    assert list(result.per_unit) == ["a", "b"]
    assert result.per_unit["a"] == pytest.approx(compute_oracle_r2(joined.x, joined.x, joined.mask))
    causal = build_causal_variant(benchmark).animals[0]
    start, end = causal.sessions["10"]
    assert np.array_equal(causal.x[start:end], build_causal_variant(separate_sessions).animals[0].x)
    assert causal.mask.sum() == 3 * (100 + 50)
    shutil.copy("lab/b.npz", "lab/a.npz")
    with pytest.raises(WormbenchError, match="several files for a"):
        pipeline.build_benchmark("lab")


def read_conditions():
    return {animal.id: animal.condition for animal in pipeline.build_benchmark("lab").animals}


def test_conditions_come_from_subdirectories_or_a_sheet():
    for index, name in enumerate(["wt/a", "wt/b", "unc-31/a"]):
        write_npz(make_short_recording(index), Path("lab", f"{name}.npz"))
    assert read_conditions() == {"unc-31-a": "unc-31", "wt-a": "wt", "wt-b": "wt"}
    sheet = Path("lab/animals.csv")
    sheet.write_text("File;Worm;Genotype\nwt/a.npz;one;N2\nb.npz;one;N2\nunc-31/a.npz;two;\n")
    assert read_conditions() == {"one": "N2", "two": "unc-31"}
    for index, name in enumerate("cd"):  # now the subdirectories are not read
        write_npz(make_short_recording(index), Path("lab", f"{name}.npz"))
    sheet.write_text("animal,condition\nC,fed\n")
    with pytest.raises(WormbenchError, match="no row for d"):
        read_conditions()
    sheet.write_text("animal,condition\nC,fed\nd,starved\n")
    assert read_conditions() == {"c": "fed", "d": "starved"}


@pytest.mark.parametrize("to_table", [to_wide_table, to_long_table])
def test_behaviour_columns_are_kept_and_unnamed_cells_are_not(to_table):
    for index in range(2):
        table = to_table(make_short_recording(index))
        extra_columns = {
            "Velocity": table.index * 2,
            "behaviour_eggs": 1,
            "state": "fwd",
            "roi7": 0.5,
        }
        table.assign(**extra_columns).to_csv(f"w{index}.csv")
    benchmark = pipeline.build_benchmark(".")
    values = benchmark.animals[0].behaviour_at_frames(benchmark.behaviours)
    assert benchmark.behaviours == ("Velocity", "eggs") and np.isfinite(values).all()
    assert values[:, 0].tolist() == list(range(40))


@given(st.integers(0, 10**6))
def test_behaviour_at_a_frame_is_the_latest_sample_before_it(seed):
    rng = np.random.default_rng(seed)
    sample_time = rng.uniform(0, 3) + rng.choice([0.1, 0.7, 4], 30, p=[0.3, 0.6, 0.1]).cumsum()
    samples = pd.DataFrame({"t": sample_time, "v": rng.normal(size=30)})
    time = 0.5 * np.arange(50)
    x = np.zeros((50, 1))
    animal = Animal("a", x, x == 0, 0, time=time, behaviour={"v": rng.permutation(samples.values)})
    values = animal.behaviour_at_frames(["v", "absent"])
    tolerance = 1.5 * samples.t.diff().median()
    expected = pd.merge_asof(pd.DataFrame({"t": time}), samples, on="t", tolerance=tolerance).v
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-6)
    assert np.isnan(values[:, 1]).all()


def test_long_table_ignores_letter_case_and_counts_invalid_rows():
    for index in range(2):
        table = to_long_table(make_short_recording(index)).reset_index()
        table.loc[5, "Neuron"] = "aval"
        table.loc[50, "time"] = np.nan
        table.to_csv(f"w{index}.csv", index=False)
    Path("animals.csv").write_text("animal,genotype\nw0,N2\nw1,n2\n")
    benchmark = pipeline.build_benchmark(".")
    assert list(benchmark.neurons) == NEURONS
    assert [
        (animal.condition, int((~animal.mask).sum()), animal.masked) for animal in benchmark.animals
    ] == 2 * [("N2", 1, {"rows without a time or a neuron": 1})]


def test_custom_name_is_validated_and_preserved(official_dataset_path):
    for index in range(2):
        write_npz(make_short_recording(index), Path("lab", f"w{index}.npz"))
    summary = run_cli_json("data", "build", "--from", "lab", "--name", "smith-lab", "--out", "out")
    assert summary["digest"] == pipeline.build_benchmark("lab").digest
    assert run_cli_json("run", "persistence", "--data", "out")["benchmark"]["name"] == "smith-lab"
    readme = Path("out/README.md").read_text()
    assert "# smith-lab" in readme and "license:" not in readme and "GPL-3.0" in readme
    run_cli("data", "export", "files", "--data", "out")
    assert pipeline.build_benchmark("files").identity == wormbench.load("out").identity
    for name in ("wormbench", "WormBench-causal", "<b>", ""):
        with pytest.raises(WormbenchError, match=r"`name=\.\.\.` takes"):
            BuildConfig(name=name)
    assert "keeps its name" in run_cli_error(
        "data", "build", "--from", official_dataset_path, "--name", "ours"
    )
    manifest = Path("out/wormbench.json")
    manifest.write_text(manifest.read_text().replace("smith-lab", "wormbench"))
    with pytest.raises(WormbenchError, match="damaged"):
        wormbench.load("out")
    assert "license: [cc-by-4.0, gpl-3.0]" in (official_dataset_path / "README.md").read_text()


def test_dandi_files_are_read_concurrently(monkeypatch, tmp_path):
    files = [tmp_path / f"w{index}.nwb" for index in range(remote.PARALLEL_DOWNLOADS)]
    for index, file in enumerate(files):
        write_nwb(make_short_recording(index), file)
    barrier = threading.Barrier(len(files), timeout=60)
    requested_paths = set()

    class BarrierHandler(make_dandi_handler(files)):
        """Blocks the first read of each file until every file has a pending read."""

        def do_GET(self):
            if self.path.startswith("/blobs/") and self.path not in requested_paths:
                requested_paths.add(self.path)
                barrier.wait()
            super().do_GET()

    with serve_http(BarrierHandler) as url:
        monkeypatch.setenv("WORMBENCH_DANDI_API", f"{url}/api")
        assert [recording.animal for recording in read_dandi()] == [file.stem for file in files]
    assert not barrier.broken


def test_truncated_download_is_fetched_again():
    path = Path("cache/w0.npz")
    remote.fetch_recordings([path], lambda _: make_short_recording())
    content = path.read_bytes()
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        (actual,) = remote.fetch_recordings([path], lambda _: make_short_recording())
        assert np.array_equal(
            actual.traces, make_short_recording().traces
        ) and path.stat().st_size == len(content)
