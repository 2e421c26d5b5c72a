"""Leaks and copies are suspect in every task, and valid predictions are not."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers.support import ROOT, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

import wormbench
from wormbench import Animal, Benchmark, classify, infer, merge, rollout
from wormbench.tasks.classify.leak_detection import describe_copies
from wormbench.tasks.forecast import leak_detection
from wormbench.tasks.rollout.leak_detection import compute_phase_scores, find_copies


def shift_earlier(x, row_count):
    return np.roll(x, -row_count, axis=0)


def predict_causally(x):
    """Forecast from each neuron's past and the other neurons' current frame."""
    return lfilter([0.5], [1, -0.4], x, axis=0) + 0.1 * np.tanh(x[:, ::-1])


def make_benchmark(traces, horizon=4):
    x = np.asarray(traces, np.float32)
    neurons = tuple(f"N{column}" for column in range(x.shape[1]))
    return Benchmark((Animal("worm", x, np.ones(x.shape, bool), 0),), neurons, horizon, "test")


@pytest.mark.parametrize(
    ("predict_with_leak", "expected_note"),
    [
        (lambda x: shift_earlier(x, 3), "noise of row t + 3"),
        (lambda x: shift_earlier(x, 5), "noise of row t + 5"),
        (lambda x: gaussian_filter1d(x, 2, axis=0), "noise of row t + 1"),
        (lambda x: shift_earlier(predict_causally(x), 1), "noise of row t + 1"),
        (lambda x: 0.7 * predict_causally(x) + 0.3 * shift_earlier(x, 4), "copy their targets"),
        (lambda x: np.where(np.arange(89) % 2, shift_earlier(x, 3), np.nan), "noise of row t + 3"),
    ],
)
def test_forecast_leak_in_one_fold_is_suspect(small_benchmark, predict_with_leak, expected_note):
    forecasts = {animal.id: predict_causally(animal.x) for animal in small_benchmark.animals}
    assert wormbench.score(forecasts, small_benchmark).status == "self-reported"
    forecasts |= {animal.id: predict_with_leak(animal.x) for animal in small_benchmark.split(3)[1]}
    result = wormbench.score(forecasts, small_benchmark)
    assert result.status == "suspect"
    assert expected_note in result.notes[0]
    assert small_benchmark.folds[3][0] in result.notes[0]


def test_forecast_leak_statistics_match_least_squares(small_benchmark):
    animal = small_benchmark.animals[0]
    forecast = shift_earlier(predict_causally(animal.x), 1)
    design = leak_detection._sample_design_matrix(animal, forecast, 4, 20_000).T
    design /= np.linalg.norm(design, axis=1, keepdims=True)

    def compute_residual(columns):
        return np.linalg.lstsq(design[:, columns], design[:, -1])[1][0]

    columns = list(range(21))  # the intercept, 12 past frames and 8 future frames
    full_residual = compute_residual(columns)
    expected_future_r2 = 1 - full_residual / compute_residual(columns[:13])
    expected_frame_r2 = 1 - full_residual / compute_residual(columns[:13] + columns[14:])
    statistics = leak_detection.compute_leak_statistics(animal, forecast, 4, 20_000)
    assert statistics.future_r2 == pytest.approx(expected_future_r2, abs=1e-6)
    assert statistics.frame_r2 == pytest.approx(expected_frame_r2, abs=1e-6)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.01, 0.2, 1]), st.sampled_from([1, 4, 16]))
def test_forecast_of_the_noiseless_signal_is_not_suspect(seed, noise_sd, horizon):
    rng = np.random.default_rng(seed)
    sinusoids = np.sin(np.arange(600 + horizon)[:, None] * rng.uniform(0.05, 0.4, 3))
    signal = sinusoids @ rng.normal(size=(3, 12))
    benchmark = make_benchmark(signal[:600] + noise_sd * rng.normal(size=(600, 12)), horizon)
    forecast = signal[horizon:] + 1e-3 * rng.normal(size=(600, 12))
    assert wormbench.score({"worm": forecast}, benchmark).status == "self-reported"


@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize("round_values", [np.float16, lambda x: x.round(4)])
def test_rounded_targets_of_smoothed_traces_are_copies(horizon, round_values):
    noise = np.random.default_rng(0).normal(size=(900, 6))
    benchmark = make_benchmark(5 * gaussian_filter1d(noise, 8, axis=0), horizon)
    forecast = round_values(shift_earlier(benchmark.animals[0].x, horizon))
    result = wormbench.score({"worm": forecast}, benchmark)
    assert result.status == "suspect"
    assert "copy their targets" in result.notes[0]


def test_all_nan_fold_is_omitted_and_makes_the_result_partial(small_benchmark, small_dataset_path):
    other_animals, fold_animals = small_benchmark.split(1)
    forecasts = {animal.id: predict_causally(animal.x) for animal in other_animals}
    nan_forecasts = {animal.id: np.full_like(animal.x, np.nan) for animal in fold_animals}
    expected = wormbench.score(forecasts, small_benchmark, partial=True)
    result = wormbench.score(forecasts | nan_forecasts, small_benchmark)
    assert replace(result, notes=[]) == expected
    assert "fold 1 is NaN" in result.notes[0]
    nan_result = wormbench.score(nan_forecasts, small_benchmark, partial=True)
    assert merge([expected, nan_result], partial=True).partial
    np.savez("f.npz", **forecasts, **nan_forecasts)
    assert "PARTIAL 8 of 10" in run_cli("score", "f.npz", "--data", small_dataset_path).stdout
    nan_forecasts.popitem()
    persistence = {animal.id: animal.x for animal in small_benchmark.animals}
    assert not wormbench.score(persistence | nan_forecasts, small_benchmark).partial


@pytest.mark.parametrize(
    "copied_slice", [np.s_[..., :13], np.s_[:, :600], np.s_[:, :200], np.s_[..., :2]]
)
def test_partially_copied_rollout_is_flagged(copied_slice):
    rng = np.random.default_rng(0)
    truth, forecast = lfilter([1], [1, -0.99], rng.normal(size=(2, 200, 720, 16)), axis=2)
    assert not np.concatenate(find_copies(forecast, truth, 90)).any()
    forecast[copied_slice] = truth[copied_slice].astype(np.float16)
    assert find_copies(forecast, truth, 90)[0].all()


def test_copied_rollout_note_names_the_sequence(release_path):
    release = rollout.load(release_path)
    forecast = np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1))
    forecast[3, :600] = release.evaluated_rollouts[3, 90:690]
    result = rollout.score(forecast, release, realism=False)
    assert result.status == "suspect"
    assert "sequence 45 copy" in result.notes[0]


@pytest.mark.parametrize(
    ("fold_count", "expected_note"), [(1, "in fold 0,"), (4, "folds 0, 1, 2, 3,")]
)
def test_types_copied_in_some_folds_are_suspect(fold_count, expected_note):
    atlas = classify.load()
    copied_neurons = {neuron for fold in range(fold_count) for neuron in atlas.folds[fold].test}
    predictions = {
        neuron: cell_type if neuron in copied_neurons else "inter"
        for neuron, cell_type in atlas.types.items()
    }
    result = classify.score(predictions)
    assert result.status == "suspect"
    assert expected_note in result.notes[0]


@pytest.mark.parametrize(
    ("error_counts", "expected_status"),
    [
        ([2, 2, 2, 2, 2], "suspect"),
        ([0, 7, 7, 7, 7], "suspect"),
        ([3, 25, 25, 25, 25], "suspect"),
        ([3, 7, 7, 7, 7], "self-reported"),
        ([5, 5, 5, 5, 5], "self-reported"),
    ],
)
def test_classify_status_depends_on_errors_per_fold(error_counts, expected_status):
    atlas = classify.load()
    predictions = dict(atlas.types)
    for fold, error_count in enumerate(error_counts):
        for neuron in list(atlas.folds[fold].test)[:error_count]:
            predictions[neuron] = "motor" if predictions[neuron] == "inter" else "inter"
    assert classify.score(predictions).status == expected_status


def test_no_classify_baseline_is_flagged():
    paths = list((ROOT / "baselines/results/classify").glob("*.json"))
    assert paths
    for path in paths:
        folds = json.loads(path.read_text())["breakdown"]["fold"]
        confusions = {}
        for fold, row in folds.items():
            correct_count = round(row["accuracy"] * row["neurons"])
            confusions[int(fold)] = np.array(
                [[correct_count, row["neurons"] - correct_count], [0, 0]]
            )
        assert describe_copies(confusions) == [], path.name
        for fold, matrix in confusions.items():
            assert describe_copies({fold: matrix}) == [], path.name


def read_sequences(path):
    values = pq.read_table(path).to_pandas().to_numpy()[:, 2:]
    return values.reshape(3, -1, values.shape[1])


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: 0.5 * x,
        lambda x: 3 - 1e-4 * x,
        lambda x: np.roll(x, 2, axis=1),
        lambda x: np.roll(x, -60, axis=1),
        lambda x: gaussian_filter1d(x, 20, axis=1),
        lambda x: lfilter([0.1], [1, -0.9], x, axis=1),
        lambda x: 0.5 * gaussian_filter1d(np.roll(x, 7, axis=1), 4, axis=1) + 1,
    ],
)
def test_transformed_copy_of_real_sequences_is_flagged(shared, transform):
    recordings = read_sequences(shared / "rollout/recordings.parquet")
    forecast = transform(recordings).astype(np.float32)
    assert np.concatenate(find_copies(forecast[:, 300:1020], recordings[:, 300:1020], 90)).any()


@pytest.mark.parametrize("name", ["model-16", "model-4"])
def test_published_forecasts_of_real_sequences_pass(shared, name):
    forecast = read_sequences(shared / f"rollout/{name}.parquet")
    truth = read_sequences(shared / "rollout/recordings.parquet")[:, 300:, : forecast.shape[2]]
    assert not np.concatenate(find_copies(forecast, truth, 90)).any()


def test_independent_spike_trains_are_not_flagged_as_copies():
    rng = np.random.default_rng(0)
    events = rng.random((2, 50, 720, 1)) < 0.002
    traces = lfilter([1], [1, -0.95], events, axis=2) + 0.001 * rng.normal(size=(2, 50, 720, 3))
    assert (np.concatenate(compute_phase_scores(*traces)) < 1).all()


def test_scaled_and_delayed_copy_names_its_sequence(release_path):
    release = rollout.load(release_path)
    forecast = np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1))
    assert rollout.score(forecast, release, realism=False).status == "self-reported"
    forecast[3] = 0.5 * release.evaluated_rollouts[3, 88:-2]
    result = rollout.score(forecast, release, realism=False)
    assert result.status == "suspect"
    assert "sequence 45 copy" in result.notes[0]


def test_scaled_copy_of_one_region_names_it(release_path):
    release = rollout.load(release_path)
    forecast = np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1))
    forecast[..., 1] = 0.5 * release.evaluated_rollouts[:, 88:-2, 1]
    result = rollout.score(forecast, release, realism=False)
    assert result.status == "suspect"
    assert f"region {release.regions[1]} copy" in result.notes[0]


@pytest.mark.parametrize(
    "transform", [lambda x: shift_earlier(x, -2), lambda x: gaussian_filter1d(x, 5, axis=0)]
)
def test_infer_copy_of_one_animal_is_suspect(official_benchmark, transform):
    traces = {animal.id: np.zeros_like(animal.x) for animal in official_benchmark.animals}
    copied_animal = official_benchmark.animals[5]
    result = infer.score(
        traces | {copied_animal.id: transform(copied_animal.x)}, official_benchmark
    )
    assert result.status == "suspect"
    assert f"In {copied_animal.id}, the traces" in result.notes[0]
