"""Test the adaptive forecaster, its features and its batch sampler."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import wormbench
from wormbench import TrainingSet
from wormbench_baselines.forecast.adaptive import extended_features, features, online
from wormbench_baselines.forecast.adaptive.model import Adaptive
from wormbench_baselines.forecast.adaptive.presets import PRESETS
from wormbench_baselines.forecast.adaptive.trainer import FrameSampler


def fit_model(benchmark, graph="connectome", preset="fast"):
    model = Adaptive(preset, members=1, steps=20)
    model.fit(TrainingSet(benchmark.animals[:3], benchmark.neurons, 4, benchmark.graph(graph)))
    return model


@pytest.fixture(scope="module", params=["fast", "large"])
def model(small_benchmark, request):
    return fit_model(small_benchmark, preset=request.param)


@pytest.mark.parametrize("outputs", [1, 20])
def test_online_ridge_matches_scikit_learn_on_past_frames(outputs):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(45, 3))
    targets = rng.normal(size=(45, outputs))
    (actual,) = online.forecast_online_ridge(
        torch.tensor(inputs), torch.tensor(targets), 4, 8, 80, [2.0]
    )
    past_rows = np.arange(4, 40)  # the last block starts at row 40
    oracle = Ridge(2.0, fit_intercept=False).fit(
        inputs[past_rows - 4], targets[past_rows], 0.9 ** (4 - past_rows // 8)
    )
    assert actual[40:].numpy() == pytest.approx(oracle.predict(inputs[40:]).reshape(5, outputs))


def test_partner_weights_match_leave_one_out_regression():
    signals = np.random.default_rng(0).normal(size=(32, 4))
    row = online.regress_on_other_neurons(torch.tensor(signals), 16, 100, 3.0)[0][1, 0].numpy()
    oracle = Ridge(3.0, fit_intercept=False).fit(signals[:16, 1:], signals[:16, 0])
    assert row == pytest.approx([0, *oracle.coef_])


@pytest.mark.parametrize("preset", ["fast", "large"])
def test_batch_matches_features_and_targets_of_sampled_frames(preset):
    rng = np.random.default_rng(0)
    model = Adaptive(preset)
    preset = PRESETS[preset]
    masks = [(rng.random((n, 9)) < 0.9) & (rng.random(9) < 0.7) for n in (37, 5, 20)]
    recordings = [(rng.normal(size=mask.shape).astype(np.float32) * mask, mask) for mask in masks]
    model.horizon = 4
    sampler = FrameSampler(recordings, model._extract_features, 4, "cpu", preset)
    torch.manual_seed(0)
    rows = torch.randint(62, (128 // preset.frames_per_group,))  # the first draw of `sample_batch`
    torch.manual_seed(0)
    batch, targets, weights = sampler.sample_batch(preset.reversed_fraction)
    assert batch.is_reversed.mean() == preset.reversed_fraction
    row_positions = [
        (recording, t) for recording, mask in enumerate(masks) for t in range(len(mask))
    ]
    for index, group in enumerate(batch.group):
        recording, first_frame = row_positions[rows[group]]
        x, mask = (
            array[:: -1 if batch.is_reversed[group] else 1].copy()
            for array in recordings[recording]
        )
        t = min(
            first_frame // 16 * 16 + (first_frame + index % preset.frames_per_group * 4) % 16,
            len(x) - 1,
        )
        recording_features = model._extract_features(x, mask)
        is_present = batch.mask[index].bool()
        neurons = batch.neurons[group, is_present]
        assert sorted(neurons.tolist()) == np.flatnonzero(mask[t]).tolist()
        columns = torch.searchsorted(recording_features.neurons, neurons)
        assert torch.equal(
            batch.neuron_features[index, is_present],
            recording_features.neuron_features[t, columns].half().float(),
        )
        block = t // features.BLOCK_LENGTH
        pair_features = recording_features.pair_features[block][columns][:, columns]
        assert torch.equal(
            batch.pair_features[group, is_present][:, is_present], pair_features.half().float()
        )
        assert not weights[index, ~is_present].any()
        if t + 4 >= len(x):
            assert not weights[index, :, 0].any()
            continue
        assert weights[index, is_present, 0].tolist() == mask[t + 4][neurons.tolist()].tolist()
        expected = torch.tensor(x[t + 4])[neurons] - recording_features.base[t, columns]
        assert torch.equal(targets[index, is_present, 0], expected)


def test_running_correlations_match_numpy_on_the_past():
    left, right = np.random.default_rng(0).normal(0, 100, (2, 40, 3))
    actual = extended_features._compute_running_correlations(
        torch.tensor(left), torch.tensor(right), 160
    )[2].numpy()
    weights = np.repeat([0.9, 1], 16)
    stacked = np.hstack([left, right])[:32] * weights[:, None] ** 0.5
    stacked /= np.linalg.norm(stacked, axis=0)
    assert actual == pytest.approx(stacked[:, :3].T @ stacked[:, 3:], abs=1e-4)


def test_analogue_forecast_recovers_periodic_residuals():
    state = torch.eye(50).repeat(12, 1)
    residual = torch.randn(50, 2, generator=torch.Generator().manual_seed(0)).repeat(12, 1)
    actual = extended_features._forecast_by_analogues(state, residual, 12, 4)
    assert actual[:50].abs().max() < 0.01
    assert actual[300:-4].numpy() == pytest.approx(residual[304:].numpy(), rel=0.02, abs=0.01)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 149), st.floats(0, 1))
def test_forecast_is_causal_for_any_length_and_mask(
    small_benchmark, model, seed, rows, missing_fraction
):
    rng = np.random.default_rng(seed)
    animal = small_benchmark.animals[9]
    first_frames = rng.integers(0, 150, 89) * (rng.random(89) < 0.3)
    mask = (
        animal.mask[:150]
        & (rng.random(89) >= missing_fraction)
        & (np.arange(150)[:, None] >= first_frames)
    )
    x = animal.x[:150] * mask
    full_forecast = model.predict(x, mask)
    prefix_forecast = model.predict(x[:rows], mask[:rows])
    assert np.isfinite(full_forecast).all()
    assert prefix_forecast[mask[:rows]] == pytest.approx(
        full_forecast[:rows][mask[:rows]], abs=2e-5
    )


def test_forecast_is_independent_of_position_and_cumulative_sum(small_benchmark, model):
    animal = small_benchmark.animals[9]
    x = np.tile(animal.x[:288, :], (30, 1))
    mask = np.tile(animal.mask[:288], (30, 1))
    mask[:, 12:] = False
    x[:288] += 3 * mask[:288]  # a running sum would carry this to the end
    last_period = model.predict(x, mask)[-288:]
    assert last_period == pytest.approx(model.predict(x[576:], mask[576:])[-288:], abs=0.01)


def test_graph_changes_forecast_and_feature_groups_cover_all_columns(small_benchmark):
    animal = small_benchmark.animals[9]
    model = fit_model(small_benchmark)
    without_edges = fit_model(small_benchmark, "none").predict(animal.x, animal.mask)
    assert not np.allclose(without_edges, model.predict(animal.x, animal.mask), atol=1e-5)
    assert (
        features.extract_features(animal.x, animal.mask, 4).neuron_features.shape[-1]
        == features.FEATURE_GROUPS["ridges"].stop
    )


@pytest.mark.parametrize("preset", ["fast", "large"])
def test_passes_probes_and_outscores_ridge_on_real_validation_animals(official_benchmark, preset):
    animals = [
        replace(a, x=a.x[:500], mask=a.mask[:500], fold=int(i > 1))
        for i, a in enumerate(official_benchmark.split(0)[0][:8])
    ]
    benchmark = replace(official_benchmark, animals=tuple(animals))
    runs = [
        wormbench.Run("adaptive", settings={"preset": preset, "members": 1, "steps": 150}),
        wormbench.Run("ridge"),
    ]
    adaptive, ridge = wormbench.run_all(runs, benchmark, folds=[0])
    assert adaptive.status == "checked" and adaptive.score.mean > ridge.score.mean + 0.01
