"""Custom recordings: file formats, build options and separate test data."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import scipy.stats
from helpers.support import (
    MODELS,
    compute_oracle_r2,
    make_recording,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
    write_flavell,
    write_randi,
)
from hypothesis import given
from hypothesis import strategies as st

import wormbench
from wormbench import WormbenchError, classify
from wormbench.worms.build import pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import Recording, identify_neurons, write_npz
from wormbench.worms.sources.resample import resample_recording
from wormbench.worms.storage import writer

NEURONS = ["AVAL", "AVAR", "CANL", "PVM", "VB2"]


def make_recordings(count=4, labels=NEURONS, first_seed=0, **options):
    return [
        make_recording(f"worm{seed}", labels, seed=seed, **options)
        for seed in range(first_seed, first_seed + count)
    ]


def build_benchmark(recordings, directory=None, **options):
    benchmark = preprocess(recordings, "a test", BuildConfig(**options))
    if directory:
        writer.save_benchmark(benchmark, Path(directory))
    return benchmark


def test_every_file_format_gives_the_same_benchmark():
    recordings = make_recordings(6)
    directory = Path("lab")
    directory.mkdir()
    tables = [
        pd.DataFrame(recording.traces, pd.Index(recording.time, name="Time (s)"), recording.labels)
        for recording in recordings
    ]
    write_npz(recordings[0], directory / "worm0.npz")
    tables[1].to_csv(directory / "worm1.CSV")
    tables[2].assign(note="fine").to_csv(directory / "worm2.tsv", sep="\t")
    tables[3].to_parquet(directory / "worm3.parquet")
    write_randi(recordings[4], directory)
    entries = {
        str(index + 1): {"label": name, "confidence": 4} for index, name in enumerate(NEURONS)
    }
    entries["1"] = [{"label": "RID", "confidence": 2}, entries["1"]]
    write_flavell(recordings[5], directory, entries)
    (directory / "worm6.pkl").write_text("")
    summary = run_cli_json("data", "build", "--from", directory, "--out", "out")
    assert (summary["digest"], summary["unread"]) == (
        build_benchmark(recordings).digest,
        ["worm6.pkl"],
    )
    assert summary["dropped"]["worm2"] == {"note": "not the name of a neuron"}
    assert wormbench.load("out").neurons == tuple(NEURONS)


@given(st.integers(0, 10**6), st.sampled_from(",;\t| "), st.sampled_from(["\n", "\r\n", "\r"]))
def test_table_reader_ignores_separators_titles_and_extra_rows(
    tmp_path_factory, seed, separator, newline
):
    rng = np.random.default_rng(seed)
    recording = make_recording("a", ["AVAL", "RID"], seed, frames=6)
    recording.traces[rng.random((6, 2)) < 0.2] = np.nan
    gap = rng.choice(["NA", "nan", "n/a"] if separator == " " else ["NA", "nan", "n/a", ""])
    header = ["time", "note", *recording.labels]
    rows = [header] + [
        [str(time), '"a, b"', *(gap if np.isnan(value) else str(value) for value in values)]
        for time, values in zip(recording.time, recording.traces, strict=True)
    ]
    for extra_row in ([], [""] * 4, header):
        if rng.random() < 0.3:
            rows.insert(3, extra_row)
    title_lines = ['A "title', ""] if rng.random() < 0.5 else []
    lines = [*title_lines, *map(separator.join, rows)]
    directory = tmp_path_factory.mktemp("table")
    (directory / "a.csv").write_text(newline.join(lines))
    (actual,) = read_directory(directory)
    np.testing.assert_array_equal(actual.time, recording.time)
    np.testing.assert_array_equal(actual.traces[:, 1:], recording.traces)


def test_real_samples_are_read(shared):
    directory = shutil.copytree(shared / "forecast/samples", "lab")
    output = run_cli("data", "build", "--from", directory, "--out", "out").stdout
    assert "on several columns: IL2VR" in output and "SMDD?" in output
    benchmark = wormbench.load("out")
    flavell, export = benchmark.animals
    with h5py.File(shared / "forecast/samples/2022-08-02-31-data.h5") as file:
        expected = scipy.stats.zscore(file["gcamp/trace_array_original"][:, 1])
    assert flavell.x[:, benchmark.neurons.index("RIVR")] == pytest.approx(expected, abs=1e-5)
    assert "velocity" in flavell.behaviour and flavell.dropped["AIM?"] == "marked as uncertain"
    assert not export.mask[:, benchmark.neurons.index("IL2VR")].any()


def test_every_dropped_label_has_its_reason():
    labels = [
        "avaL",
        "",
        "RIG",
        "AIY?",
        "AMsoL",
        "VB02",
        "vb2",
        "RID",
        "RID.1",
        "AWCON",
        "M1",
        "M4",
    ]
    mislabelled = make_recording("odd", labels)
    mislabelled.traces[:, -1] = np.nan
    (animal, *_) = build_benchmark([mislabelled, *make_recordings(2, ["AVAL", "AWCR"])]).animals
    assert animal.mask.all() and animal.dropped == {
        "(blank)": "unlabelled",
        "RIG": "a class, without its side or number",
        "AIY?": "marked as uncertain",
        "AMsoL": "not the name of a neuron",
        **dict.fromkeys(["VB02", "vb2", "RID", "RID.1"], "on several columns"),
        "M1": "in fewer than 50% of the animals",
        "M4": "without any sample",
    }


def test_repeated_parquet_column_is_dropped_not_renamed():
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table([[0.0, 1], [1, 2], [3, 4], [5, 7]], names=["time", "AVAL", "AVAL", "RID"])
    pq.write_table(table, "a.parquet")
    (recording,) = read_directory(Path())
    assert identify_neurons(recording.labels) == ({"RID": 2}, {"AVAL": "on several columns"})


def test_randi_reader_keeps_the_columns_of_unidentified_cells():
    recording = make_recording("11", ["", "AVAL", "", "merge", "RID", ""])
    recording.traces[3, 1] = np.nan
    write_randi(recording, Path(), blank_label_count=39)
    (actual,) = read_directory(Path())
    assert actual.labels == recording.labels
    np.testing.assert_array_equal(actual.traces, recording.traces)
    Path("11_labels.txt").write_text("AVAL\nmerge\nRID\n")
    with pytest.raises(WormbenchError, match="one line for each of the 6 columns"):
        read_directory(Path())


def test_randi_exports_give_the_classify_task_its_activity_and_graph():
    neurons = classify.Benchmark().neurons[::2]
    for number in range(2):
        recording = make_recording(str(number), neurons, seed=number, period=0.5)
        recording.traces[:, 1] = recording.traces[:, 0]
        write_randi(recording, Path())
    run_cli("classify", "data", "build", "--from", ".", "--out", "../out")
    benchmark = classify.load("../out", neurons="correlation")
    assert benchmark.neurons == neurons and benchmark.get_feature("activity").shape == (150, 37)
    assert benchmark.graph("correlation").gap[0, 1] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"0": {"label": "AVAL"}}, "columns are 1 to 5"), ({"1": "AVAL"}, "label and confidence")],
)
def test_flavell_reader_rejects_invalid_labels(entries, message):
    write_flavell(make_recording("a", NEURONS), Path(), entries)
    with pytest.raises(WormbenchError, match=message):
        read_directory(Path())
    Path("neuropal_label.json.bz2").unlink()
    with pytest.raises(WormbenchError, match=r"no labels for a-data\.h5"):
        read_directory(Path())


def test_build_config_sets_neurons_folds_and_horizon():
    recordings = [
        *make_recordings(3),
        *make_recordings(3, ["AVAL", "RID"], first_seed=3),
        make_recording("z", ["AVAL"], seed=9),
    ]
    assert build_benchmark(recordings).neurons == ("AVAL",)
    assert len(build_benchmark(recordings, coverage=3 / 7).neurons) == 6
    Path("list.csv").write_text('\ufeffNeuron\r\n"rid"\r\n\r\nAVAL  # ours\r\n')
    assert build_benchmark(recordings, neurons="list.csv").neurons == ("RID", "AVAL")
    Path("list.csv").write_text("Our cells\nside;Name\nnone;AVAL\n")
    assert build_benchmark(recordings, neurons="list.csv").neurons == ("AVAL",)
    assert len(build_benchmark(recordings, neurons="official").neurons) == 89
    folds = build_benchmark(recordings, folds=3, seed=1, horizon=2).folds
    assert sorted(map(len, folds.values())) == [2, 2, 3]
    assert (
        folds
        == build_benchmark(recordings[::-1], folds=3, seed=1).folds
        != build_benchmark(recordings, folds=3).folds
    )
    for options, message in [
        ({"neurons": "AVA"}, "neither a neuron nor a file"),
        ({"neurons": "M1"}, "No recording has"),
        ({"folds": 8}, "cannot fill"),
        ({"horizon": 0}, "at least 1"),
        ({"horizon": 500}, "too short"),
        ({"coverage": 50}, "from 0 to 1"),
    ]:
        with pytest.raises(WormbenchError, match=message):
            build_benchmark(recordings, **options)


def test_prebuilt_benchmark_rejects_build_options(small_dataset_path):
    with pytest.raises(WormbenchError, match="already a benchmark"):
        pipeline.build_benchmark(str(small_dataset_path), BuildConfig(horizon=2))


def test_copy_shares_the_fold_of_its_original():
    recordings = make_recordings(5)
    copy = replace(
        recordings[2],
        animal="again",
        traces=3 * recordings[2].traces[:150, :3] + 1,
        time=recordings[2].time[:150],
        labels=NEURONS[:3],
    )
    assert ("again", "worm2") in build_benchmark([*recordings, copy]).folds.values()


def test_skipped_frames_are_inserted_as_masked_rows():
    complete, other = make_recordings(2)
    rows = np.r_[:50, 53:200]
    animal = build_benchmark(
        [replace(complete, time=complete.time[rows], traces=complete.traces[rows]), other]
    ).animals[0]
    assert np.flatnonzero(~animal.mask[:, 0]).tolist() == [50, 51, 52]
    assert animal.time == pytest.approx(complete.time)
    with pytest.raises(WormbenchError, match="long pauses"):
        build_benchmark([replace(complete, time=complete.time + 1e9 * (complete.time > 9)), other])


def test_rounded_or_jittery_times_make_no_gaps():
    rounded = [
        replace(recording, time=recording.time.round(1))
        for recording in make_recordings(2, period=0.25)
    ]
    jitter = np.random.default_rng(0).uniform(-0.05, 0.05, 200)
    jittery = [replace(recording, time=recording.time + jitter) for recording in make_recordings(2)]
    for benchmark in (build_benchmark(rounded), build_benchmark(jittery, resample=0.6)):
        assert all(animal.mask.all() and len(animal.x) == 200 for animal in benchmark.animals)


def test_mixed_rates_are_refused_unless_resampled():
    recordings = [*make_recordings(2, period=0.25), *make_recordings(2, first_seed=2, period=0.5)]
    with pytest.raises(WormbenchError, match=r"resample=0\.5"):
        build_benchmark(recordings)
    with pytest.raises(WormbenchError, match="cannot fill frames"):
        build_benchmark(recordings, resample=0.25)
    benchmark = build_benchmark(recordings, resample=0.5)
    assert benchmark.period == 0.5 and [len(animal.x) for animal in benchmark.animals] == [
        101,
        101,
        200,
        200,
    ]


@given(st.integers(0, 10**6), st.floats(1.1, 5))
def test_resampling_averages_the_samples_since_the_last_frame(seed, period):
    rng = np.random.default_rng(seed)
    time = rng.uniform(0.5, 1.1, 40).cumsum()
    traces = rng.normal(size=(40, 2))
    traces[rng.random((40, 2)) < 0.2] = np.nan
    result = resample_recording(Recording("a", time, traces, ["AVAL", "RID"]), period)
    for frame_time, row in zip(result.time, result.traces, strict=True):
        window = pd.DataFrame(
            traces[(time > frame_time - period + 1e-9) & (time <= frame_time + 1e-9)]
        )
        np.testing.assert_allclose(row, window.mean())


@pytest.mark.parametrize("model", ["ridge", "gnn", "adaptive"])
def test_baselines_run_on_other_neurons_and_horizons(model):
    benchmark = build_benchmark(make_recordings(6), horizon=2)
    settings = {"ridge": {}, "gnn": {"epochs": 1}, "adaptive": {"preset": "fast", "steps": 20}}[
        model
    ]
    result = wormbench.run(
        model, benchmark, folds=[0], settings=settings, graph="nearest", probes=False
    )
    assert result.filled < 100 and not result.comparisons and not result.benchmark.official


@pytest.mark.parametrize("horizon", [1, 4])
def test_accurate_forecast_of_smoothed_traces_is_not_suspect(horizon):
    smoothed_recordings = [
        replace(recording, traces=scipy.ndimage.gaussian_filter1d(recording.traces, 8, axis=0))
        for recording in make_recordings(frames=900)
    ]
    benchmark = build_benchmark(smoothed_recordings, horizon=horizon, smoothed=True)
    slope = {
        animal.id: animal.x + horizon * np.diff(animal.x, axis=0, prepend=animal.x[:1])
        for animal in benchmark.animals
    }
    forecast_result = wormbench.score(slope, benchmark)
    assert forecast_result.breakdown["overall"]["all"]["skill"] > 0.75
    assert (forecast_result.status, forecast_result.notes) == ("self-reported", benchmark.caveats)
    copied = {animal.id: np.roll(animal.x, -horizon, axis=0) for animal in benchmark.animals}
    assert wormbench.score(copied, benchmark).status == "suspect"


def test_separate_test_data_is_matched_by_name():
    train = build_benchmark(make_recordings(3), "train")
    test = build_benchmark(
        make_recordings(2, ["RID", "VB2", "AVAL"], first_seed=7), "test", neurons="VB2,RID,AVAL"
    )
    data = ("--data", "train", "--test-data", "test")
    result = run_cli_json("run", f"{MODELS}:PerNeuronScalingModel", *data, "--out", "p.npz")
    assert result["status"] == "checked" and "lacks them: RID" in result["notes"][0]
    for animal in test.animals:
        x = animal.x[:, [0, 2]]
        mask = animal.mask[:, [0, 2]]
        expected = compute_oracle_r2(x * [0.3, 0.9] / 3, x, mask)  # three animals trained it
        assert result["per_unit"][animal.id] == pytest.approx(expected)
    assert run_cli_json("score", "p.npz", *data)["per_unit"] == result["per_unit"]
    assert result["benchmark"]["digest"] not in (train.digest, test.digest)
    build_benchmark(make_recordings(4), "train")
    assert wormbench.load("train", "test").digest != result["benchmark"]["digest"]


def test_incompatible_test_data_is_rejected(small_dataset_path):
    build_benchmark(make_recordings(3), "train")
    for recordings, options, message in [
        (
            [
                replace(recording, animal=recording.animal + "b")
                for recording in make_recordings(2, first_seed=2)
            ],
            {},
            "also holds the test recordings worm2b",
        ),
        (make_recordings(2, first_seed=5), {"horizon": 2}, "--horizon 4"),
        (make_recordings(2, first_seed=5, period=0.2), {}, "--resample 0.6"),
        (make_recordings(2, ["RID"], first_seed=5), {}, "share no neuron"),
    ]:
        build_benchmark(recordings, "test", **options)
        assert message in run_cli_error(
            "run", "persistence", "--data", "train", "--test-data", "test"
        )
    assert wormbench.load(small_dataset_path, "train").simulated


def test_official_animals_as_test_data_get_no_references(official_dataset_path, small_dataset_path):
    benchmark = wormbench.load(small_dataset_path, official_dataset_path)
    result = wormbench.score(make_scaled_predictions(benchmark), benchmark)
    assert not result.benchmark.official and not result.comparisons


def test_animal_ids_may_match_savez_parameter_names():
    build_benchmark(
        [
            replace(recording, animal=name)
            for recording, name in zip(make_recordings(2), ("file", "allow_pickle"), strict=True)
        ],
        "data",
    )
    run_cli("run", "persistence", "--data", "data", "--out", "p.npz")
    assert sorted(np.load("p.npz")) == ["allow_pickle", "file"]


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_traces_may_be_in_any_unit(unit):
    scaled = build_benchmark(
        [replace(recording, traces=unit * recording.traces) for recording in make_recordings(2)]
    )
    assert scaled.animals[0].x == pytest.approx(
        build_benchmark(make_recordings(2)).animals[0].x, abs=1e-6
    )


def test_study_trains_on_the_training_data():
    build_benchmark(make_recordings(3), "train")
    build_benchmark(make_recordings(2, first_seed=3), "test")
    benchmark = wormbench.load("train", "test")
    study = wormbench.study("gap", benchmark, rungs=["pairs"], progress=False)
    assert study.score.mean == pytest.approx(
        wormbench.run("ridge", benchmark, graph="gap").score.mean
    )


def test_custom_build_replaces_the_official_dataset_only_with_out(official_dataset_path):
    shutil.copytree(official_dataset_path, "wormbench")
    for recording in make_recordings(2):
        write_npz(recording, Path("lab", f"{recording.animal}.npz"))
    assert "holds the official benchmark" in run_cli_error("data", "build", "--from", "lab")
    assert wormbench.load().official
    run_cli("data", "build", "--from", "lab", "--out", "wormbench")
    assert wormbench.load().neurons == tuple(NEURONS)
