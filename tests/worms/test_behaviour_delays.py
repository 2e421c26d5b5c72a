"""Filtered behaviour series must not give a model the future."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import make_recording, run_cli
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

import wormbench
from wormbench import Animal
from wormbench.worms.build import pipeline
from wormbench.worms.sources.recording import write_npz

TIME = 0.5 * np.arange(800)
# Each filter, with the number of later samples that it reads.
FILTERS = [
    (lambda x: ndimage.uniform_filter1d(x, 3), 1),
    (lambda x: ndimage.uniform_filter1d(x, 21), 10),
    (lambda x: ndimage.gaussian_filter1d(x, 2), 8),
    (lambda x: signal.savgol_filter(x, 25, 2), 12),
]


def make_animal(series, animal_id="worm", sample_time=TIME):
    x = np.zeros((len(TIME), 1))
    behaviour = {name: np.column_stack([sample_time, values]) for name, values in series.items()}
    return Animal(animal_id, x, x == 0, 0, time=TIME, behaviour=behaviour)


@given(st.integers(0, 10**6), st.sampled_from(FILTERS))
def test_smoothed_series_is_delayed_past_its_filter_and_a_raw_one_is_not(seed, case):
    apply_filter, lookahead = case
    raw = np.random.default_rng(seed).normal(size=len(TIME))
    smoothed = apply_filter(raw).astype(np.float32)
    animal = make_animal({"raw": raw, "smoothed": smoothed, "speed_causal": smoothed})
    values = animal.behaviour_at_frames(["raw", "smoothed", "speed_causal"])
    shift = np.isfinite(values[:, 1]).argmax()
    assert shift >= lookahead
    np.testing.assert_array_equal(values[shift:, 1], smoothed[:-shift])
    np.testing.assert_allclose(values[:, [0, 2]].T, [raw, smoothed], rtol=1e-6)


def test_long_window_on_a_fast_clock_is_delayed():
    sample_time = np.arange(8000) / 20
    smoothed = ndimage.uniform_filter1d(np.random.default_rng(0).normal(size=8000), 301)
    assert make_animal({"speed": smoothed}, sample_time=sample_time).behaviour_delays["speed"] > 7.5


def test_periodic_stimulus_is_not_delayed():
    assert make_animal({"stimulus": TIME % 60 < 10}).behaviour_delays == {"stimulus": 0}


def test_interpolated_gaps_are_withheld():
    values = np.random.default_rng(0).normal(size=len(TIME))
    values[100:161] = np.linspace(values[100], values[160], 61)
    is_missing = np.isnan(make_animal({"speed": values}).behaviour_at_frames(["speed"])[:, 0])
    assert is_missing[101:160].all()
    assert is_missing.sum() < 65


def test_flavell_filters_apply_to_that_labs_animals_only():
    noise = np.random.default_rng(0).normal(size=len(TIME))
    series = dict.fromkeys(["angular_velocity", "pumping"], noise)
    official = make_animal(series, "sub-2022-06-14-01-SWF702").behaviour_at_frames(list(series))
    assert official[15:, 0] == pytest.approx(noise[:-15])
    assert official[4:, 1] == pytest.approx(noise[:-4])
    assert not any(make_animal(series).behaviour_delays.values())
    assert make_animal(series | {"head_angle": noise}).behaviour_delays["pumping"] == 2


def test_real_flavell_file_keeps_its_posture_undelayed(shared):
    delays = pipeline.build_benchmark(str(shared / "forecast/samples")).animals[0].behaviour_delays
    assert (delays["angular_velocity"], delays["head_angle"]) == (7.5, 0)


def test_smoothed_behaviour_does_not_forecast_noise():
    for seed in range(3):
        recording = make_recording(f"w{seed}", ["AVAL", "AVAR"], seed, frames=800)
        noise = np.random.default_rng(seed).normal(size=(800, 2))
        speed = np.column_stack([recording.time, ndimage.uniform_filter1d(noise[:, 0], 9)])
        write_npz(
            replace(recording, traces=noise, behaviour={"speed": speed}), Path(f"lab/w{seed}.npz")
        )
    assert "Delayed by" in run_cli("data", "build", "--from", "lab", "--out", "out").stdout
    assert "Delayed by" in Path("out/quality.html").read_text("utf-8")
    for animal in wormbench.load("out").animals:
        assert animal.behaviour["speed"][0, 0] == 0  # stored as recorded, as by release 0.4.0
        values = np.nan_to_num(animal.behaviour_at_frames(["speed"])[:, 0])
        # Without the delay, the correlation with the target is 1/3.
        assert abs(np.corrcoef(values[:-4], animal.x[4:, 0])[0, 1]) < 0.15
