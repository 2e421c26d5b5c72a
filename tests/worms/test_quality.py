"""Detection of zero filler, smoothing and duplicates, and the quality page."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import make_recording, run_cli, run_cli_error, run_cli_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, signal

import wormbench
from wormbench import Animal, WormbenchError
from wormbench.worms.build import duplicates, pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.duplicates import map_duplicates_to_originals
from wormbench.worms.build.invalid_samples import mask_invalid_samples
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.build.quality_checks import is_smoothed
from wormbench.worms.build.report import compute_noise_fraction
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import write_npz
from wormbench.worms.variants import build_held_out_benchmark

NEURONS = ["AVAL", "AVAR", "RID", "RIML", "RIMR", "VB2"]
SMOOTHERS = {
    "gaussian": lambda x: ndimage.gaussian_filter1d(x, 1, axis=0),
    "wide gaussian": lambda x: ndimage.gaussian_filter1d(x, 2, axis=0),
    "moving mean": lambda x: ndimage.uniform_filter1d(x, 3, axis=0),
    "savitzky-golay": lambda x: signal.savgol_filter(x, 7, 2, axis=0),
    "median": lambda x: ndimage.median_filter(x, (3, 1)),
}


def make_recordings(count=3, first_seed=0, **options):
    return [
        make_recording(f"w{seed}", NEURONS, seed=seed, **options)
        for seed in range(first_seed, first_seed + count)
    ]


def save_recordings(recordings, directory="lab"):
    for recording in recordings:
        write_npz(recording, Path(directory, f"{recording.animal}.npz"))
    return directory


def test_zero_filler_is_masked_like_nan():
    zeros = make_recordings()
    gaps = make_recordings()
    for recordings, filler in ((zeros, 0), (gaps, np.nan)):
        recordings[0].traces[[0, 50, 51]] = recordings[1].traces[70:90, 2] = filler
        recordings[0].traces[:, 5] = filler
    benchmark = preprocess(zeros, "")
    assert benchmark.digest == preprocess(gaps, "").digest
    assert [list(animal.masked.values()) for animal in benchmark.animals] == [[3], [20], []]
    assert benchmark.animals[0].dropped == {"VB2": "flat"}


def test_measured_zeros_are_not_masked():
    (recording,) = make_recordings(1)
    rng = np.random.default_rng(0)
    events = rng.exponential(size=(200, 6)) * (rng.random((200, 6)) < 0.1)
    for traces in (events, (events > 0) * 1.0, (recording.traces - 50).round(1)):
        assert (traces == 0).any()
        assert np.array_equal(
            mask_invalid_samples(replace(recording, traces=traces)).traces, traces
        )


def test_zero_filled_case_scores_as_its_control(shared):
    benchmark = pipeline.build_benchmark(str(shared / "cases/recordings/zero-filled-frames"))
    result = wormbench.score({animal.id: animal.x for animal in benchmark.animals}, benchmark)
    assert result.score.mean == pytest.approx(0.534, abs=1e-3)


@given(st.integers(0, 10**6), st.sampled_from(list(SMOOTHERS)), st.integers(2, 4))
def test_is_smoothed_distinguishes_smoothed_from_raw_traces(seed, smoother, decimals):
    raw = make_recording("a", NEURONS, seed, frames=400).traces
    smooth = SMOOTHERS[smoother](raw)
    raw[100:120] = smooth[100:120] = np.nan
    assert is_smoothed(smooth.round(decimals))
    assert not any(is_smoothed(x) for x in (raw, raw.round(), raw[:30], raw[:, :1]))


@pytest.mark.parametrize("seed", range(5))
def test_is_smoothed_detects_a_running_median_despite_long_gaps(seed):
    raw = make_recording("a", NEURONS, seed, frames=1600).traces
    smoothed = SMOOTHERS["median"](raw)
    raw[400:1000] = smoothed[400:1000] = np.nan
    assert is_smoothed(smoothed)
    assert not is_smoothed(raw)
    assert not is_smoothed(raw.round())


@pytest.mark.parametrize("width", [2, 3, 5, 21, 61])
def test_is_smoothed_detects_moving_windows_but_not_periodic_signals(width):
    noise = np.random.default_rng(0).normal(size=(800, 8))
    assert is_smoothed(ndimage.uniform_filter1d(noise, width, axis=0))
    assert is_smoothed(signal.savgol_filter(noise, width + 4, 2, axis=0))
    frames = np.arange(800)[:, None]
    assert not is_smoothed(noise + 10 * (frames % (width + 3) == 0))
    assert not is_smoothed(noise + 3 * np.sin(frames * 2 * np.pi / (width + 8)))
    assert not is_smoothed(np.where(noise[::-1] > 0.5, np.nan, noise))


def test_is_smoothed_flags_real_recordings_only_after_smoothing(shared):
    for directory in ("recordings", "samples"):
        for recording in read_directory(shared / "forecast" / directory):
            traces = recording.traces[:, np.isfinite(recording.traces).all(axis=0)][:, :20]
            assert not is_smoothed(recording.traces)
            assert all(is_smoothed(smooth(traces)) for smooth in SMOOTHERS.values())


def test_smoothed_traces_are_rejected_or_labelled_in_every_variant():
    save_recordings(
        [
            replace(recording, traces=SMOOTHERS["gaussian"](recording.traces))
            for recording in make_recordings(frames=300)
        ]
    )
    assert "later frames into earlier ones" in run_cli_error("data", "build", "--from", "lab")
    run_cli(
        "data", "build", "--from", "lab", "--smoothed", "--name", "smoothed", "--out", "smoothed"
    )
    run_cli("data", "export", "files", "--data", "smoothed")
    run_cli("data", "build", "--from", "files", "--normalise", "causal", "--out", "causal")
    raw = preprocess(make_recordings(first_seed=5), "")
    for benchmark in (
        *map(wormbench.load, ("smoothed", "causal")),
        build_held_out_benchmark(wormbench.load("smoothed"), raw),
    ):
        assert benchmark.smoothed and benchmark.caveats
    assert "were smoothed" in Path("smoothed/README.md").read_text() and not raw.caveats
    meta = Path("files/benchmark_meta.json")
    meta.write_text(meta.read_text().replace('"smoothed": true', '"smoothed": false'))
    with pytest.raises(WormbenchError, match="smoothed=True"):
        pipeline.build_benchmark("files")


@given(
    st.integers(0, 10**6),
    st.integers(0, 250),
    st.sampled_from([np.copy, lambda x: (x / 20).round(3), *SMOOTHERS.values()]),
)
def test_copy_is_found_at_any_offset(seed, start, transform):
    recordings = make_recordings(3, seed, frames=600)
    source = recordings[1]
    traces = transform(source.traces)[start : start + 350, :0:-1]
    copy = replace(source, animal="x", time=source.time[:350], traces=traces, labels=NEURONS[:0:-1])
    benchmark = preprocess([*recordings, copy], "", BuildConfig(smoothed=True, folds=3))
    assert [animal.copy_of for animal in benchmark.animals] == [None, None, None, source.animal]
    assert (source.animal, "x") in benchmark.folds.values()


def test_animals_with_a_shared_stimulus_are_not_duplicates():
    response = 10 * make_recording("a", NEURONS, seed=99, frames=600).traces
    response = ndimage.gaussian_filter1d(response, 3, axis=0)
    animals = preprocess(
        [
            replace(recording, traces=recording.traces + response)
            for recording in make_recordings(frames=600)
        ],
        "",
    ).animals
    assert np.corrcoef(animals[0].x[:, 0], animals[1].x[:, 0])[0, 1] > 0.97
    assert not any(animal.copy_of for animal in animals)


def test_real_copies_are_found_and_real_animals_are_distinct(official_benchmark):
    changed = [
        replace(
            animal,
            id=f"x{animal.id}",
            x=smooth(animal.x)[index + 1 :] * animal.mask[index + 1 :],
            mask=animal.mask[index + 1 :],
        )
        for index, (animal, smooth) in enumerate(
            zip(official_benchmark.animals, SMOOTHERS.values(), strict=False)
        )
    ]
    original_ids = map_duplicates_to_originals([*official_benchmark.animals, *changed])
    assert all(original == animal.removeprefix("x") for animal, original in original_ids.items())


def test_long_recordings_are_not_all_compared_and_their_copies_are_found(
    small_benchmark, monkeypatch
):
    recordings = [
        make_recording(f"w{n}", small_benchmark.neurons[:40], seed=n, frames=16_000)
        for n in range(12)
    ]
    animals = [
        Animal(recording.animal, recording.traces, np.ones((16_000, 40), bool), 0)
        for recording in recordings
    ]
    copy = ndimage.gaussian_filter1d(animals[0].x, 1, axis=0)[5000:]
    animals.append(Animal("x", copy, animals[0].mask[5000:], 0))
    compared_frames = []
    has_same_noise = duplicates._has_same_noise

    def record_comparison(first, second, offset, frames):
        compared_frames.append(frames)
        return has_same_noise(first, second, offset, frames)

    monkeypatch.setattr(duplicates, "_has_same_noise", record_comparison)
    original_ids = map_duplicates_to_originals(animals)
    assert {key: value for key, value in original_ids.items() if key != value} == {"x": "w0"}
    assert len(compared_frames) < len(animals)
    assert all(len(frames) < 2500 for frames in compared_frames)


def test_trimmed_duplicate_is_rejected_as_test_data():
    train = make_recordings()
    trimmed = replace(train[0], animal="new", time=train[0].time[1:], traces=train[0].traces[1:])
    with pytest.raises(WormbenchError, match="holds the test recordings new,"):
        build_held_out_benchmark(
            preprocess(train, ""), preprocess([trimmed, *make_recordings(1, first_seed=9)], "")
        )


def test_noise_fraction_matches_the_white_noise_variance():
    slow = np.sin(np.arange(20_000) / 50)[:, None] * 2**0.5
    x = 5 + slow + np.random.default_rng(0).normal(size=(20_000, 2)) * [0.5, 1]
    assert compute_noise_fraction(x, np.ones_like(x, bool)) == pytest.approx([0.2, 0.5], abs=0.02)


def test_every_build_has_a_quality_page():
    recordings = make_recordings()
    recordings[0].traces[10:15] = 0
    recordings[0].traces[:, 1] = 0
    recordings[2].labels[0] = "<script>"
    summary = run_cli_json("data", "build", "--from", save_recordings(recordings), "--out", "out")
    page = Path(summary["quality"]).read_text("utf-8")
    for phrase in ("5 frames that are 0 in every neuron", "flat: AVAR", "&lt;script&gt;", "2.5%"):
        assert phrase in page
    coverage, first, _, _ = (
        np.array(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"), int)
        for data in re.findall(r'base64,([^"]+)', page)
    )
    assert np.argwhere((coverage == 150).all(axis=2)).tolist() == [[0, 2], [1, 0]]
    assert np.flatnonzero((first == 150).all(axis=(0, 2))).tolist() == [10, 11, 12, 13, 14]
    x = wormbench.load("out").animals[0].x
    assert np.corrcoef(first[0, :, 0] - first[0, :, 2], x[:, 0])[0, 1] > 0.98
