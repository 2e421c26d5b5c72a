"""Conditions compared by neuron, and paired by animal."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers.support import compute_oracle_r2, make_recording, make_scaled_predictions, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st

import wormbench
from wormbench.core.conditions import compare_neurons
from wormbench.worms import registry
from wormbench.worms.build import pipeline
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.sources.recording import write_npz
from wormbench.worms.storage import writer
from wormbench.worms.variants import build_causal_variant

NEURONS = registry.get_official_neurons()[:12]


def write_recording(path, seed, scale=1, noise=0):
    recording = make_recording("", NEURONS, seed, frames=300)
    traces = recording.traces + noise * np.random.default_rng(seed + 999).normal(size=(300, 12))
    write_npz(replace(recording, traces=traces * scale), Path("lab", f"{path}.npz"))
    return traces * scale


def build_and_load():
    writer.save_benchmark(pipeline.build_benchmark("lab", BuildConfig(folds=2)), Path("data"))
    return wormbench.load("data")


def get_differences(contrast):
    return {
        (test.neuron, test.measure, test.verdict)
        for test in contrast.neurons
        if test.verdict in ("higher", "lower")
    }


def test_scaled_and_noisy_neurons_are_detected():
    scale = np.where(np.arange(12) < 3, 1 / 8, 1)
    noise = np.where(np.arange(12) == 5, 8, 0)
    traces = [write_recording(f"mutant/m{seed}", seed, scale, noise) for seed in range(6)]
    for seed in range(6, 12):
        write_recording(f"wt/w{seed}", seed)
    benchmark = build_and_load()
    result = wormbench.score(make_scaled_predictions(benchmark), benchmark)
    result.save("result.json")
    (contrast,) = wormbench.conditions("result.json", control="wt")
    expected = {(neuron, "amplitude", "lower") for neuron in NEURONS[:3]}
    expected.add((NEURONS[5], "amplitude", "higher"))
    assert get_differences(contrast) == expected | {(NEURONS[5], "score", "lower")}
    (test,) = (
        item
        for item in contrast.neurons
        if (item.neuron, item.measure) == (NEURONS[0], "amplitude")
    )
    assert test.means[0] == pytest.approx(scipy.stats.gmean(np.std(traces, axis=1)[:, 0]))
    assert "5 of 24 tests show a difference" in run_cli("conditions", "result.json").stdout
    (gain,) = wormbench.conditions(result, result, control="wt")
    assert get_differences(gain) == expected


@pytest.mark.parametrize("paths", [("w{}_ses-1", "w{}_ses-2"), ("w{}", "w{}")])
def test_sessions_before_and_after_are_paired_by_animal(paths):
    for index in range(7):
        brightness = 3**index  # hides the effect from an unpaired test
        write_recording("before/" + paths[0].format(index), index, brightness)
        write_recording("after/" + paths[1].format(index), 50 + index, brightness / 4, noise=2)
    write_recording("before/" + paths[0].format("x"), 99)
    benchmark = build_and_load()
    result = wormbench.score(make_scaled_predictions(benchmark), benchmark)
    assert {name: row["animals"] for name, row in result.breakdown["condition"].items()} == {
        "after": 7,
        "before": 8,
    }
    scores = {"before": [], "after": []}
    for animal in benchmark.animals[:7]:
        for session, span in animal.sessions.items():
            x = animal.x[slice(*span)]
            scores[animal.session_conditions[session]].append(
                compute_oracle_r2(0.7 * x, x, animal.mask[slice(*span)])
            )
    (contrast,) = wormbench.conditions(result, control="before")
    assert (contrast.paired, contrast.sizes, contrast.verdict) == (True, (7, 7), "lower")
    assert contrast.p == 2 / 2**7
    expected = scipy.stats.ttest_rel(scores["after"], scores["before"]).confidence_interval()
    assert contrast.ci == pytest.approx(expected)
    assert get_differences(contrast) >= {(neuron, "amplitude", "lower") for neuron in NEURONS}
    result.save("result.json")
    output = " ".join(run_cli("conditions", "result.json").stdout.split())
    assert "paired, over the 7 animals" in output
    assert "1 of the 8 animals are left out" in output
    with pytest.raises(wormbench.WormbenchError, match="within an animal"):
        wormbench.study("ridge", benchmark, by=["condition"])
    causal = build_causal_variant(benchmark)
    causal_result = wormbench.score(make_scaled_predictions(causal), causal)
    assert wormbench.conditions(causal_result)[0].sizes == (7, 7)


def make_neuron_values(values):
    return [
        {(str(column), "score"): value for column, value in enumerate(row) if np.isfinite(value)}
        for row in values
    ]


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_single_paired_test_matches_scipy(seed):
    first, second = np.random.default_rng(seed).normal(size=(2, 7, 1))
    (test,) = compare_neurons(make_neuron_values(first), make_neuron_values(second), True, 1)
    expected = scipy.stats.permutation_test(
        ((first - second).ravel(),), np.mean, permutation_type="samples"
    )
    assert test.corrected_p == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("paired", [False, True])
def test_family_wise_error_rate_is_controlled_with_missing_neurons(paired):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(200):
        values = rng.normal(size=(2, 6, 30))
        values[rng.random(values.shape) < 0.15] = np.nan
        tests = compare_neurons(*map(make_neuron_values, values), paired, 1)
        false_positive_count += tests[0].corrected_p <= 0.05
    assert false_positive_count <= scipy.stats.binom.ppf(0.99, 200, 0.05)
