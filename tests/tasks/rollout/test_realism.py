"""The realism scores, against Nethobench's values and scikit-learn."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_selection import mutual_info_regression

import wormbench
from wormbench.tasks.rollout.nethobench import geometry
from wormbench.tasks.rollout.nethobench.relational import (
    JitteredSamples,
    estimate_mutual_information,
)


def read_sequences(shared, name):
    table = pq.read_table(shared / f"rollout/{name}.parquet").sort_by(
        [("sequenceId", "ascending"), ("itemPosition", "ascending")]
    )
    return np.column_stack(table.columns[2:]).reshape(3, -1, table.num_columns - 2)


def build_reference_pairs(shared):
    """Return the (truth, forecast) pairs that expected-scores.json describes, by name."""
    recordings = read_sequences(shared, "recordings")
    forecasts = read_sequences(shared, "model-16")
    long_sequences = recordings.reshape(2, 1710, 16)[..., ::2]
    truth_windows = []
    forecast_windows = []
    for index in range(58):
        gain = 1 + index / 100
        sequence = index % 3
        offset = 6 * (index // 3)
        truth_windows.append(gain * recordings[sequence, 300 + offset : 1020 + offset])
        forecast_windows.append(gain * forecasts[sequence, offset : 720 + offset])
    return {
        "model-16": (recordings[:, 300:], forecasts),
        "model-4": (recordings[:, 300:, :4], read_sequences(shared, "model-4")),
        "repeated-context": (recordings[:, 300:1020], np.tile(recordings[:, 210:300], (1, 8, 1))),
        "last-value": (recordings[:, 300:1020], recordings[:, [299] * 720]),
        "long-4hz": (long_sequences, 0.8 * long_sequences[:, ::-1] + 10),
        "windows-58": (truth_windows, forecast_windows),
    }


@pytest.mark.parametrize(
    "name", ["model-16", "model-4", "repeated-context", "last-value", "long-4hz", "windows-58"]
)
def test_realism_matches_nethobench(shared, name):
    reference = json.loads((shared / "rollout/expected-scores.json").read_text())["pairs"][name]
    truth, forecast = build_reference_pairs(shared)[name]
    scores = wormbench.rollout.realism(truth, forecast, rate_hz=reference["sampling_rate_hz"])
    expected = {
        key: np.nan if value is None else value for key, value in reference["scores"].items()
    }
    assert scores == pytest.approx(expected, abs=1e-6, nan_ok=True)


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 8]))
def test_mutual_information_matches_scikit_learn_with_ties(seed, decimals):
    signal, noise = np.random.default_rng(seed).normal(size=(2, 100))
    x = signal.round(decimals)
    y = (signal + noise).round(decimals)
    expected = mutual_info_regression(x[:, None], y, n_neighbors=5, random_state=0)[0]
    actual = estimate_mutual_information(JitteredSamples(x, 0), JitteredSamples(y, 1))
    assert actual == pytest.approx(expected, abs=1e-12)


def test_lifetimes_of_a_square_have_one_loop():
    square = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
    component_lifetimes, loop_lifetimes = geometry.compute_lifetimes(square)
    assert component_lifetimes.tolist() == [1, 1, 1]
    assert loop_lifetimes.tolist() == [pytest.approx(2**0.5 - 1)]


@pytest.mark.parametrize(
    ("make_forecast", "expected_message"),
    [
        (lambda truth: truth[:, :70], "same shape"),
        (lambda truth: truth * np.nan, "`forecast` must hold only finite"),
        (lambda truth: truth * [1, 0, 1], "region 1 of `forecast` is constant"),
        (lambda truth: 0 * truth, "constant"),
    ],
)
def test_realism_rejects_an_invalid_forecast(make_forecast, expected_message):
    truth = np.random.default_rng(0).normal(size=(2, 90, 3))
    with pytest.raises(wormbench.WormbenchError, match=expected_message):
        wormbench.rollout.realism(truth, make_forecast(truth))
