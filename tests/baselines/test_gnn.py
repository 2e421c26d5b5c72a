"""Test the reference GNN and its fast paths."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers.support import (
    list_run_files,
    require_or_skip,
    run_cli_json,
    run_python,
    start_cli,
    wait_until,
)
from hypothesis import given
from hypothesis import strategies as st

import wormbench
from wormbench import Graph, TrainingSet
from wormbench.cli import app
from wormbench.runner import run
from wormbench_baselines.forecast.gnn import cpu, fused
from wormbench_baselines.forecast.gnn.model import GNN
from wormbench_baselines.forecast.gnn.network import Batch, Network
from wormbench_baselines.forecast.gnn.trainer import cut_windows

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def make_random_case(seed, neuron_count, density, normalise=False, window_count=3, frame_count=7):
    """Return a network with perturbed parameters, and a batch with gaps."""
    torch.manual_seed(seed)
    weights = (torch.rand(2, neuron_count, neuron_count) < density) * torch.randint(
        1, 9, (2, neuron_count, neuron_count)
    )
    network = Network(weights.numpy(), normalise)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    x, target = torch.randn(2, window_count, frame_count, neuron_count)
    mask, valid = (torch.rand(2, window_count, frame_count, neuron_count) < 0.8).float()
    return network, Batch(x, mask, target, valid)


def compute_gradient_error(network, batch, kernel):
    """Return the largest relative error of a parameter's gradient, against float64 autograd."""
    fused.backward(network, batch, kernel)
    actual = [parameter.grad.clone() for parameter in network.parameters()]
    fused.backward(network.double(), Batch(*(field.double() for field in batch)), None)
    pairs = zip(actual, (parameter.grad for parameter in network.parameters()), strict=True)
    return float(
        torch.stack(
            [
                (gradient - reference).norm() / (reference.norm() + 1e-3)
                for gradient, reference in pairs
            ]
        ).max()
    )


def test_plain_network_matches_numpy_definition():
    network, batch = make_random_case(0, 4, 0.5, window_count=1, frame_count=3)
    # p: parameters; h: states; v: observations; c: edge type; i: receiver; j: sender.
    p = {name: value.double().numpy() for name, value in network.state_dict().items()}
    h = np.zeros((4, 16))
    expected = np.zeros((3, 4))

    def sigmoid(value):
        return 1 / (1 + np.exp(-value))

    for t in range(3):
        v = np.column_stack([batch.x[0, t] * batch.mask[0, t], batch.mask[0, t]])
        messages = np.zeros((4, 2, 16))
        for c, i, j in np.argwhere(p["weights"]):
            logit = p["gate_bias"][c] + p["gate_slope"][c] * np.log(1 + p["weights"][c, i, j])
            message = p[f"messages.{c}.weight"] @ np.r_[h[j], v[j]] + p[f"messages.{c}.bias"]
            messages[i, c] += sigmoid(logit.item() + p["gate_offset"][c, i, j]) * message
        for i in range(4):
            inputs = np.r_[v[i], p["embedding"][i], messages[i].ravel()]
            input_terms = (p["cell.weight_ih"] @ inputs + p["cell.bias_ih"]).reshape(3, 16)
            state_terms = (p["cell.weight_hh"] @ h[i] + p["cell.bias_hh"]).reshape(3, 16)
            reset, update = sigmoid(input_terms[:2] + state_terms[:2])
            h[i] = (1 - update) * np.tanh(input_terms[2] + reset * state_terms[2]) + update * h[i]
            expected[t, i] = (
                p["readout.weight"][0] @ np.r_[h[i], p["embedding"][i]] + p["readout.bias"][0]
            )
    assert network(batch.x, batch.mask)[0].detach().numpy() == pytest.approx(expected, abs=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 50), st.sampled_from([0, 0.1, 0.6]), st.booleans())
def test_cpu_kernels_match_autograd(seed, size, density, normalise):
    network, batch = make_random_case(seed, size, density, normalise)
    actual = cpu.predict(fused.fuse_weights(network), batch.x[0].numpy(), batch.mask[0].numpy())
    assert actual == pytest.approx(network(batch.x, batch.mask)[0].detach().numpy(), abs=1e-4)
    assert compute_gradient_error(network, batch, cpu.compute_gradients) < 2e-4


def test_interpreted_gpu_kernels_match_autograd():
    require_or_skip(find_spec("triton"), "Triton is not installed")
    code = """
from test_gnn import compute_gradient_error, make_random_case
from wormbench_baselines.forecast.gnn import gpu
cases = [make_random_case(0, size, 0.1) for size in (5, 89)]
print(max(compute_gradient_error(*case, gpu.compute_gradients) for case in cases))
"""
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": search_path}
    assert float(run_python(code, env=environment)) < 5e-3


@requires_gpu
@pytest.mark.parametrize(("size", "density"), [(5, 0.5), (89, 0), (89, 0.05), (128, 1)])
def test_gpu_kernels_match_autograd(size, density):
    from wormbench_baselines.forecast.gnn import gpu

    network, batch = make_random_case(
        0, size, density, density == 1, window_count=32, frame_count=64
    )
    assert (
        compute_gradient_error(
            network.cuda(), Batch(*(field.cuda() for field in batch)), gpu.compute_gradients
        )
        < 1e-2
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_fast_and_plain_training_agree(small_benchmark, device):
    train = TrainingSet(
        small_benchmark.animals[:6],
        small_benchmark.neurons,
        4,
        small_benchmark.graph("connectome"),
        device=device,
    )
    test_animal = small_benchmark.animals[9]
    forecasts = []
    for fast in (True, False):
        model = GNN(epochs=2, fast=fast)
        model.fit(train)
        forecasts.append(model.predict(test_animal.x, test_animal.mask))
    # Adam amplifies a GPU's rounding errors for a few weights, so compare the mean on a GPU.
    # With one epoch fewer, the mean difference is 0.17.
    differences = np.abs(forecasts[0] - forecasts[1])
    assert differences.max() < 1e-4 if device == "cpu" else differences.mean() < 5e-3


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("edge_type", [0, 1])
def test_perturbation_propagates_only_along_directed_edges(small_benchmark, fast, edge_type):
    weights = np.zeros((2, 89, 89))
    weights[edge_type, 20, 10] = weights[edge_type, 30, 20] = 3  # 10 → 20 → 30
    model = GNN(epochs=1, fast=fast)
    model.fit(TrainingSet(small_benchmark.animals[:1], small_benchmark.neurons, 4, Graph(*weights)))
    x = small_benchmark.animals[1].x[:12]
    mask = np.ones((12, 89), bool)

    def find_first_changed_frames(neuron):
        perturbed = x.copy()
        perturbed[5, neuron] += 1
        changed = model.predict(perturbed, mask) != model.predict(x, mask)
        return {int(k): int(changed[:, k].argmax()) for k in np.flatnonzero(changed.any(axis=0))}

    assert find_first_changed_frames(10) == {10: 5, 20: 5, 30: 6}
    assert find_first_changed_frames(30) == {30: 5}


def test_windows_follow_the_protocol(small_benchmark):
    animal = small_benchmark.animals[0]
    windows = cut_windows(
        TrainingSet([animal], small_benchmark.neurons, 4, small_benchmark.graph("none"))
    ).numpy()
    assert len(windows) - 1 == len(range(0, 300 - 68, 32)) and not windows[-1].any()
    assert np.array_equal(
        windows[2],
        [animal.x[64:128], animal.mask[64:128], animal.x[68:132], animal.scored(4)[64:128]],
    )


def test_killed_run_resumes_to_identical_scores(small_dataset_path):
    command = ("run", "gnn", "--folds", 0, "--set", "epochs=30", "--data", small_dataset_path)
    process = start_cli(*command)
    wait_until(
        lambda: any("epoch 3 " in log.read_text() for log in list_run_files("fold0/fit.log"))
    )
    process.kill()
    process.communicate()
    assert not list_run_files("fold0/outcome.json")
    resumed = run_cli_json(*command)
    epochs = re.findall(r"epoch (\d+)", list_run_files("fold0/fit.log")[0].read_text())
    assert epochs[-1] == "30" and len(epochs) == len(set(epochs))
    weights = safetensors.numpy.load_file(list_run_files("fold0/state.safetensors")[0])
    assert weights["cell.weight_ih"].shape == (48, 42)
    assert resumed["status"] == "checked"
    assert run_cli_json(*command, "--fresh", "--no-probes")["per_unit"] == resumed["per_unit"]


def test_reproduce_prints_scores_beside_published_table(official_dataset_path, monkeypatch, capsys):
    """Substitute ridge for the seven GNN fits."""
    make_run = wormbench.Run
    monkeypatch.setattr(run, "Run", lambda _, *arguments: make_run("ridge", *arguments))
    options = [
        "--data",
        str(official_dataset_path),
        "--folds",
        "4",
        "--set",
        "lags=1",
        "--out",
        "r",
    ]
    app(["reproduce", *options], standalone_mode=False)
    output = capsys.readouterr().out
    assert "PARTIAL" in output and "mean of shuffles" in output
    assert len({path.read_text() for path in Path("r").glob("gnn-*.json")}) == 7


@pytest.mark.parametrize(("graph", "expected"), [("connectome", 0.089599), ("none", 0.106478)])
def test_short_fit_matches_reference_score(small_benchmark, graph, expected):
    """Compare with release 0.2.0, whose full fits are within 0.004 of the published scores."""
    settings = {"epochs": 8, "device": "cpu"}
    result = wormbench.run(
        "gnn", small_benchmark, graph=graph, settings=settings, folds=[0], probes=False
    )
    assert result.score.mean == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_gpu_kernels_compile_within_shared_memory_limit(capability):
    require_or_skip(find_spec("triton"), "Triton is not installed")
    import triton
    from triton.backends.compiler import GPUTarget

    from wormbench_baselines.forecast.gnn import gpu

    sizes = {"B": 32, "T": 64, "K": 89}
    for kernel in (gpu.forward, gpu.backward):
        signature = {name: "constexpr" if name in sizes else "*fp32" for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, sizes)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), gpu.LAUNCH_OPTIONS)
        assert compiled.metadata.shared <= 99 << 10
