"""Placeholders, filled gaps, spikes, steps, rate changes and filters in a lab's recordings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.support import make_recording, run_cli_json
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

import wormbench
from wormbench import WormbenchError
from wormbench.tasks.rollout.reader import WideTable
from wormbench.worms.build import pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.invalid_samples import mask_invalid_samples
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.build.quality_checks import is_smoothed
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import write_npz
from wormbench.worms.storage.npz_export import export_npz
from wormbench.worms.variants import build_causal_variant, build_held_out_benchmark

NEURONS = ["AVAL", "AVAR", "RID", "RIML", "RIMR", "VB2"]
SEEDS = st.integers(0, 10**6)


def make_long_recording(seed=0):
    return make_recording(f"w{seed}", NEURONS, seed, frames=400)


def build_with_control_animal(recording, **options):
    return preprocess([recording, make_long_recording(10**7)], "", BuildConfig(**options))


@given(SEEDS, st.integers(0, 6))
def test_raw_traces_are_unchanged_at_any_precision(seed, decimals):
    recording = make_long_recording(seed)
    animals = build_with_control_animal(
        replace(recording, traces=recording.traces.round(decimals))
    ).animals
    assert all(animal.mask.all() and not animal.masked for animal in animals)


@pytest.mark.parametrize("value", [-1, -9999, -99.9, 65535])
@pytest.mark.parametrize("selection", [np.s_[[7, 90, 91]], np.s_[100:160, 2], np.s_[5::50, :2]])
def test_sentinels_are_masked_and_counted(value, selection):
    recording = make_long_recording()
    expected = recording.traces.copy()
    expected[selection] = np.nan
    recording.traces[selection] = value
    cleaned = mask_invalid_samples(recording)
    np.testing.assert_array_equal(cleaned.traces, expected)
    assert list(cleaned.masked.values()) == [
        3 if isinstance(selection, list) else np.isnan(expected).sum()
    ]


@given(SEEDS, st.sampled_from(["linear", "index", "hold"]), st.sampled_from([3, 8]))
def test_filled_gaps_are_masked(seed, method, decimals):
    recording = make_long_recording(seed)
    rng = np.random.default_rng(seed)
    time = recording.time + rng.uniform(0, 0.05, 400)
    is_gap = np.zeros((400, 6), bool)
    for column in range(6):
        for start in range(20, 360, 60):
            is_gap[start + rng.integers(20) :][: rng.integers(5, 25), column] = True
    table = pd.DataFrame(np.where(is_gap, np.nan, recording.traces), time)
    filled = table.ffill() if method == "hold" else table.interpolate(method)
    traces = filled.to_numpy().round(decimals)
    cleaned = mask_invalid_samples(replace(recording, time=time, traces=traces))
    is_masked = np.isnan(cleaned.traces)
    assert is_masked[is_gap].all()
    assert is_masked[~is_gap].mean() < 0.01
    assert sum(cleaned.masked.values()) == is_masked.sum()


def test_upsampled_traces_are_refused_instead_of_masked():
    recording = make_long_recording()
    columns = [np.interp(np.arange(400) / 3.3, np.arange(400), x) for x in recording.traces.T]
    with pytest.raises(WormbenchError, match="smoothed, denoised or interpolated"):
        build_with_control_animal(replace(recording, traces=np.column_stack(columns)))


def test_huge_spikes_are_masked_and_longer_excursions_are_refused():
    recording = make_long_recording()
    recording.traces[[0, 200, 201], [1, 3, 3]] = [4000, -2500, -2600]
    animal = build_with_control_animal(recording).animals[0]
    assert np.argwhere(~animal.mask).tolist() == [[0, 1], [200, 3], [201, 3]]
    recording.traces[300:310, 2] += 4000
    with pytest.raises(WormbenchError, match=r"w0: RID jumps from .* at frame 301,"):
        build_with_control_animal(recording)


@given(SEEDS, st.integers(30, 370), st.booleans())
def test_step_between_files_is_refused_with_its_frame(seed, row, has_gap):
    recording = make_long_recording(seed)
    recording.traces[row:] += 25 * np.random.default_rng(seed).choice([-1, 1], 6)
    if has_gap:
        recording.traces[row - 3 : row] = np.nan
    with pytest.raises(WormbenchError, match=f"w{seed}: most traces.* at frame {row + 1},"):
        build_with_control_animal(recording)


def test_decaying_shared_response_is_not_a_step():
    recording = make_long_recording()
    recording.traces[200:] += 25 * np.exp(-np.arange(200) / 20)[:, None]
    assert build_with_control_animal(recording).animals[0].mask.all()


@pytest.mark.parametrize("periods", [(0.6, 0.15), (0.15, 0.6), (0.6, 0.45), (0.3, 0.6)])
def test_rate_change_is_refused_with_a_resampling_period_that_works(periods):
    recording = replace(make_long_recording(), time=np.repeat(periods, [250, 150]).cumsum())
    with pytest.raises(WormbenchError, match=r"w0: .* near frame 250\..* `resample=0.6`$"):
        build_with_control_animal(recording)
    animal = build_with_control_animal(recording, resample=0.6).animals[0]
    assert np.diff(animal.time) == pytest.approx(0.6)
    assert animal.mask.all()


@given(SEEDS)
def test_skipped_frames_and_jitter_are_not_a_rate_change(seed):
    rng = np.random.default_rng(seed)
    frames = rng.choice([1, 2, 3], 400, p=[0.75, 0.2, 0.05]).cumsum()
    time = 0.6 * frames + rng.uniform(0, 0.05, 400)
    assert build_with_control_animal(
        replace(make_long_recording(), time=time)
    ).period == pytest.approx(0.6, rel=0.02)


@given(SEEDS, st.sampled_from([3, 1000]), st.integers(1, 5))
def test_bright_frames_do_not_hide_smoothing(seed, height, frame_count):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(400, 6))
    glitches = height * np.isin(np.arange(400), rng.integers(400, size=frame_count))[:, None]
    assert is_smoothed(ndimage.gaussian_filter1d(noise, 3, axis=0) + glitches)
    assert not is_smoothed(noise + glitches)


@given(SEEDS)
def test_is_smoothed_distinguishes_denoised_from_noisy_transients(seed):
    rng = np.random.default_rng(seed)
    events = rng.exponential(size=(400, 6)) * (rng.random((400, 6)) < 0.1)
    denoised = 1 + signal.lfilter([1], [1, -0.93], events, axis=0)
    assert is_smoothed(denoised.round(3))
    assert not is_smoothed(denoised + rng.normal(0, 0.02, denoised.shape))


def test_causal_filter_is_accepted_and_propagates_to_variants():
    coefficients = signal.savgol_coeffs(13, 1, pos=12)  # leiferlab/pumpprobe's setting
    for seed in range(3):
        recording = make_long_recording(seed)
        traces = signal.lfilter(coefficients, 1, recording.traces, axis=0)[12:]
        filtered = replace(recording, time=recording.time[12:], traces=traces)
        write_npz(filtered, Path("lab", f"w{seed}.npz"))
    with pytest.raises(WormbenchError, match="causal_filter=True"):
        pipeline.build_benchmark("lab")
    assert (
        run_cli_json("data", "build", "--from", "lab", "--causal-filter", "--out", "out")["masked"]
        == {}
    )
    benchmark = wormbench.load("out")
    export_npz(benchmark, Path("export"))
    test_recordings = [make_long_recording(8), make_long_recording(9)]
    for variant in (
        benchmark,
        pipeline.build_benchmark("export"),
        build_causal_variant(benchmark),
        build_held_out_benchmark(benchmark, preprocess(test_recordings, "")),
    ):
        (note,) = wormbench.score(
            {animal.id: animal.x for animal in variant.animals}, variant
        ).notes
        assert "declared causal" in note
    (caveat,) = build_held_out_benchmark(
        benchmark, preprocess(test_recordings, "", BuildConfig(smoothed=True))
    ).caveats
    assert "later frames into earlier ones" in caveat


def test_pose_columns_are_not_regions():
    pose = ["NOSE_X", "NOSE_Y", "nose_likelihood", "tailBaseX", "tailBaseY", "x paw 1", "y paw 1"]
    regions = ["MOp", "VISp", "area_x", "cortex", "nose"]
    pd.DataFrame(0, range(3), ["sequenceId", "itemPosition", *pose, *regions]).to_csv(
        "table.csv", index=False
    )
    assert WideTable(Path("table.csv")).regions == regions


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("clean", 0.124),
        ("gaps-nan", 0.065),
        ("gaps-interpolated", 0.065),
        ("minus-one-frames", 0.124),
        ("sentinel-9999", 0.124),
        ("huge-spikes", 0.124),
        ("smoothed-with-glitch", "smoothed"),
        ("denoised", "smoothed"),
        ("stitched-step", "frame 201"),
        ("rate-switch", "resample=0.5"),
    ],
)
def test_shared_cases_score_as_their_controls_or_are_refused(shared, name, expected):
    source = str(shared / "cases/recordings" / name)
    if isinstance(expected, str):
        with pytest.raises(WormbenchError, match=expected):
            pipeline.build_benchmark(source)
        return
    benchmark = pipeline.build_benchmark(source)
    result = wormbench.score({animal.id: animal.x for animal in benchmark.animals}, benchmark)
    assert result.score.mean == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("directory", ["forecast/recordings", "forecast/samples", "other-labs"])
def test_real_recordings_are_unchanged_under_any_name(shared, directory):
    for recording in read_directory(shared / directory):
        renamed = replace(recording, animal="renamed")
        assert mask_invalid_samples(renamed) is renamed
