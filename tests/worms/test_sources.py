"""Recordings from directories, DANDI and the mirror. The servers here are on loopback."""

import re
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar
from urllib.parse import parse_qs, unquote, urlsplit

import h5py
import numpy as np
import pynwb
import pytest
import scipy.stats
from datasets import load_dataset
from helpers.support import ROOT, QuietHandler, read_snippets, run_cli_error, run_shell, serve_http

import wormbench
from wormbench import WormbenchError
from wormbench.worms import registry
from wormbench.worms.build import pipeline, preprocess
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.sources import remote
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import Recording, write_npz
from wormbench.worms.sources.simulator import simulate

PADDING_BYTES = 27 * 10**9


def write_nwb(recording, path, linked=True):
    """Write the layout of DANDI:000776, with the neuron table in reverse column order."""
    nwb = pynwb.NWBFile("worm", recording.animal, datetime(2022, 6, 14, tzinfo=UTC))
    plane = nwb.create_imaging_plane(
        name="CalciumImVol",
        optical_channel=pynwb.ophys.OpticalChannel(
            name="green", description="GCaMP", emission_lambda=513.0
        ),
        description="head",
        device=nwb.create_device("microscope"),
        excitation_lambda=488.0,
        indicator="GCaMP7f",
        location="head",
    )
    activity = nwb.create_processing_module("CalciumActivity", "traces")
    segmentation = activity.add(pynwb.ophys.ImageSegmentation(name="CalciumSeriesSegmentation"))
    table = segmentation.create_plane_segmentation("centres", plane, "Aligned_neuron_coordinates")
    labels = ["", *reversed(recording.labels)]
    for row in range(len(labels)):
        table.add_roi(voxel_mask=[(row, 2 * row, 5, float(row != 1))])
    table.add_column("ID_labels", "names", labels if linked else [x.encode() for x in labels])
    series = pynwb.ophys.RoiResponseSeries(
        name="SignalCalciumImResponseSeries",
        data=np.column_stack([recording.traces, recording.time]).astype(np.float64),
        rois=table.create_roi_table_region("columns", list(reversed(range(len(labels))))),
        unit="fluorescence",
        timestamps=recording.time,
    )
    activity.add(pynwb.ophys.Fluorescence(name="SignalRawFluor")).add_roi_response_series(series)
    behaviour = nwb.create_processing_module("Behavior", "movement")
    clocks = {"velocity": {"timestamps": recording.time[::2]}, "pumping": {"rate": 20.0}}
    for name, clock in clocks.items():
        values = pynwb.TimeSeries(name=name, data=np.sin(recording.time[::2]), unit="a.u.", **clock)
        behaviour.add(pynwb.behavior.BehavioralTimeSeries(values, name=name))
    with pynwb.NWBHDF5IO(path, "w") as file:
        file.write(nwb)
    with h5py.File(path, "a") as file:
        if linked:
            group = file["processing/CalciumActivity"]
            group[series.name] = h5py.SoftLink(f"{group.name}/SignalRawFluor/{series.name}")
        # The images: only their last byte is written, so the file is sparse on disk.
        file.create_dataset("acquisition/images", (PADDING_BYTES,), "u1", fill_time="never")[-1] = 1


def make_dandi_handler(files):
    """Return a handler with the routes, paging and redirect that the `dandi` client uses."""
    assets = "/api/dandisets/000776/versions/0.241009.1509/assets/"

    class DandiHandler(QuietHandler):
        requests: ClassVar = []
        forbidden_assets: ClassVar = set()
        bytes_sent = 0

        def do_GET(self):
            url = urlsplit(self.path)
            host = f"http://{self.headers['Host']}"
            name = url.path.rstrip("/").rpartition("/")[2]
            self.requests.append(self.path)
            if self.requests.count(self.path) == 1 and name in ("assets", "0"):
                self.send_reply(503)
            elif url.path == assets:
                page = int(parse_qs(url.query).get("page", ["1"])[0])
                results = [
                    {
                        "asset_id": str(index),
                        "path": f"{file.stem}/{file.stem}_ses-1_ophys.nwb",
                        "size": file.stat().st_size,
                    }
                    for index, file in enumerate(files)
                ]
                next_url = f"{host}{assets}?page={page + 1}" if page * 3 < len(files) else None
                self.send_reply(
                    200,
                    {
                        "count": len(files),
                        "next": next_url,
                        "results": results[page * 3 - 3 : page * 3],
                    },
                )
            elif url.path.startswith(assets):
                self.send_reply(
                    200,
                    {"contentUrl": [f"{host}/api/assets/{name}/download/", f"{host}/blobs/{name}"]},
                )
            elif not url.path.startswith("/blobs/") or name in self.forbidden_assets:
                self.send_reply(403)
            else:
                start, end = map(
                    int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
                )
                with files[int(name)].open("rb") as file:
                    file.seek(start)
                    DandiHandler.bytes_sent += end + 1 - start
                    self.send_reply(206, file.read(end + 1 - start))

    return DandiHandler


def run_readme_setup():
    """Run the README's setup in this environment, with `make` as a dry run."""
    ((_, _, code),) = read_snippets("README.md", "setup")
    Path(".venv").symlink_to(sys.prefix)
    make = f"make -f {shlex.quote(str(ROOT / 'Makefile'))} -o .venv/.core -o .venv/.dev"
    run_shell(code.replace("make ", f"{make} --dry-run "))


def test_dandi_is_read_by_range_and_is_official(shared, official_benchmark, monkeypatch, tmp_path):
    recordings = read_directory(shared / "forecast/recordings")
    files = [tmp_path / f"{recording.animal}.nwb" for recording in recordings]
    for index, recording in enumerate(recordings):
        write_nwb(recording, files[index], linked=index % 2)
    server = make_dandi_handler(files)
    with serve_http(server) as url:
        monkeypatch.setenv("WORMBENCH_DANDI_API", f"{url}/api")
        server.forbidden_assets.add("20")
        assert "--from mirror" in run_cli_error("data", "build")
        assert not Path("wormbench").exists()
        server.forbidden_assets.clear()
        server.requests.clear()
        run_readme_setup()
    assert "/blobs/20" in server.requests and "/blobs/5" not in server.requests
    assert files[0].stat().st_size > PADDING_BYTES and server.bytes_sent < 38 * 4_000_000

    benchmark = wormbench.load()
    animal = benchmark.animals[0]
    recording = recordings[0]
    assert (
        benchmark.official
        and benchmark.digest == official_benchmark.digest
        and np.array_equal(animal.time, recording.time)
    )
    assert (animal.date, animal.condition) == ("2022-06-14", "baseline")
    row = len(recording.labels) - recording.labels.index("RID")
    assert animal.positions[benchmark.neurons.index("RID")] == pytest.approx(
        0.54 * np.array([row, 2 * row, 5])
    )
    assert np.array_equal(animal.behaviour["velocity"][:, 0], recording.time[::2])
    assert animal.behaviour["pumping"][20, 0] == 1
    table = load_dataset("wormbench", "behaviour", split="behaviour", cache_dir=str(tmp_path))
    assert set(table.unique("name")) == {"velocity", "pumping"}
    assert "recorded animals" in benchmark.graph("nearest").description
    assert "atlas" in official_benchmark.graph("nearest").description


def test_directory_may_mix_formats(tmp_path):
    recordings = simulate(registry.get_official_neurons(), animals=3, frames=100)
    write_npz(recordings[0], Path("simulated-01.npz"))
    write_nwb(recordings[1], Path("simulated-02_ses-1.nwb"))
    table = np.column_stack([recordings[2].time, recordings[2].traces])
    np.savetxt(
        "simulated-03.CSV",
        table,
        delimiter=";",
        header=";".join(["Time", *recordings[2].labels]),
        comments="",
    )
    assert (
        pipeline.build_benchmark(".").digest == preprocess.preprocess(recordings, "memory").digest
    )
    Path("simulated-04.nwb").write_text("not HDF5")
    with pytest.raises(WormbenchError, match="simulated-04: the NWB file cannot be read"):
        pipeline.build_benchmark(".")


def test_mirror_checks_and_reads_the_real_export(shared, official_benchmark, monkeypatch):
    content = (shared / "forecast/samples/sub-2023-01-05-01-SWF702.csv").read_bytes()
    name = "sub-2023-01-05-01-SWF702_ses-20230105_behavior+image+ophys.csv"
    checksum = {name: pipeline.get_mirror_checksums()[name]}

    class MirrorHandler(QuietHandler):
        body = content[:-9]

        def do_GET(self):
            if unquote(self.path) == f"/{name}":
                self.send_reply(200, self.body)
            else:
                self.send_reply(404)

    with serve_http(MirrorHandler) as url:
        monkeypatch.setenv("WORMBENCH_MIRROR", url)
        with pytest.raises(WormbenchError, match="checksum"):
            remote.read_mirror(checksum)
        MirrorHandler.body = content
        (recording,) = remote.read_mirror(checksum)
        assert "mirror failed: 404" in run_cli_error("data", "build", "--from", "mirror")
    assert remote.read_mirror(checksum)[0].labels == recording.labels  # now from the cache
    other_recordings = [
        candidate
        for candidate in read_directory(shared / "forecast/recordings")
        if candidate.animal != recording.animal
    ]
    rebuilt = preprocess.preprocess([recording, *other_recordings], "mixed")
    assert rebuilt.official and recording.labels.count("IL2VR") == 2


def test_preprocess_identifies_labels_and_z_scores_traces():
    traces = np.random.default_rng(0).normal(5, 3, (50, 7))
    traces[10:20, 0] = np.nan
    traces[3, 0] = np.inf
    traces[:, 6] = 0.1
    labels = [" aval", "M04", "AVAR?", "RID", "RID", "", "AVL"]
    recordings = [Recording(name, np.arange(50.0), traces, labels) for name in "ab"]
    benchmark = preprocess.preprocess(recordings, "test")
    animal = benchmark.animals[0]
    column = benchmark.neurons.index("AVAL")
    assert {benchmark.neurons[index] for index in np.flatnonzero(animal.mask.any(0))} == {
        "AVAL",
        "M4",
    }
    assert animal.dropped["AVL"] == "flat"
    finite = np.isfinite(traces[:, 0])
    assert np.array_equal(animal.mask[:, column], finite)
    assert animal.x[finite, column] == pytest.approx(
        scipy.stats.zscore(traces[finite, 0]), abs=1e-6
    )
    assert not animal.x[~animal.mask].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": np.arange(50.0) / 2}, "one frame rate"),
        ({"time": np.arange(50.0)[::-1]}, "does not increase, by frame 2"),
        ({"labels": ["x", "y"]}, "no labels for b.npz"),
        ({"traces": np.ones((2, 50))}, "one row per time"),
        ({"time": np.arange(3.0), "traces": np.eye(3, 2)}, "too short"),
    ],
)
def test_invalid_recording_error_names_the_cause(change, message):
    valid_arrays = {
        "time": np.arange(50.0),
        "traces": np.eye(50, 2, -9),
        "labels": ["AVAL", "AVAR"],
    }
    np.savez("a.npz", **valid_arrays)
    np.savez("b.npz", **valid_arrays | change)
    assert message in run_cli_error("data", "build", "--from", ".", "--out", "../out")


def test_assign_folds_reproduces_the_official_folds():
    renamed = {f"{animal}x": fold for animal, fold in registry.get_official_folds().items()}
    assert BuildConfig().assign_folds(renamed) == renamed


def test_simulator_is_seeded_and_wiring_controls_the_graph_effect():
    def compute_gain_over_shuffle(wiring):
        benchmark = pipeline.build_benchmark("simulated", animals=15, frames=800, wiring=wiring)
        runs = [wormbench.Run("ridge", graph) for graph in ("connectome", "shuffled:0")]
        return wormbench.compare(*wormbench.run_all(runs, benchmark, folds=[0], probes=False)).mean

    assert abs(compute_gain_over_shuffle(0)) < 0.003 and compute_gain_over_shuffle(2) > 0.01
    first, repeated, reseeded = (
        pipeline.build_benchmark("simulated", animals=4, frames=200, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first.digest == repeated.digest != reseeded.digest
    assert any(
        (animal.mask.any(0) & ~animal.mask.all(0)).any() and not animal.mask.any(0).all()
        for animal in first.animals
    )


def test_nwb_reader_accepts_a_custom_layout():
    (recording, _) = simulate(registry.get_official_neurons(), animals=2, frames=100)
    write_nwb(recording, Path("a.nwb"), linked=False)
    (expected,) = read_directory(Path())
    with h5py.File("a.nwb", "a") as file:
        file.move("processing/CalciumActivity", "processing/ophys")
        table = file["processing/ophys/CalciumSeriesSegmentation/Aligned_neuron_coordinates"]
        table.move("ID_labels", "Neuron")
    (actual,) = read_directory(Path())
    assert actual.labels == expected.labels and actual.positions is None
    np.testing.assert_array_equal(actual.traces, expected.traces)
    with h5py.File("a.nwb", "a") as file:
        group = file["processing/ophys/SignalRawFluor"]
        group.copy("SignalCalciumImResponseSeries", "Red")
    with pytest.raises(WormbenchError, match=r"several series.*/Red, .*/SignalCalcium"):
        read_directory(Path())
