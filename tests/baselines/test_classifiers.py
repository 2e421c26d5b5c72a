"""Test the classify baselines against their papers' formulas and on synthetic signals."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.support import run_cli_error, run_cli_json
from torch_geometric.nn import GCNConv, SAGEConv

from wormbench import Graph, WormbenchError, classify
from wormbench.classify import TYPES, TrainingSet
from wormbench.tasks.classify.features import Activity, Traces
from wormbench_baselines.classify import graph_networks as graphs
from wormbench_baselines.classify import networks, neuprint
from wormbench_baselines.classify.auto import Auto
from wormbench_baselines.classify.base import compute_brier_score
from wormbench_baselines.classify.classical import Logistic, Trees
from wormbench_baselines.classify.lolcat import LOLCAT
from wormbench_baselines.classify.networks import MLP

BENCHMARK = classify.Benchmark()
FOLD = BENCHMARK.folds[0]
TYPE_INDICES = np.array([TYPES.index(label) for label in BENCHMARK.types.values()])
GRAPH_MODELS = [graphs.GCN, graphs.GraphSAGE, graphs.GAT, graphs.GraphTransformer]


def make_training_set(features, graph=None, **fields):
    labels = {neuron: label for neuron, label in BENCHMARK.types.items() if neuron not in FOLD.test}
    graph = graph or BENCHMARK.graph("none")
    return TrainingSet(BENCHMARK.neurons, labels, features, graph, FOLD.validation, **fields)


def fit_and_score(model, train):
    model.fit(train)
    return np.mean(np.array(model.predict(FOLD.test)) == [BENCHMARK.types[n] for n in FOLD.test])


def test_logistic_regression_reproduces_published_accuracy():
    settings = ("--set", "C=10", "--set", "form=ovr")
    result = run_cli_json("classify", "run", "logreg", "--split", "holdouts", *settings)
    metrics = result["breakdown"]["measure"]["accuracy"]
    assert (round(100 * metrics["fold_mean"], 2), round(100 * metrics["fold_sd"], 2)) == (
        56.33,
        4.52,
    )


@pytest.mark.parametrize("model", GRAPH_MODELS)
def test_layer_matches_dense_formula(model):
    torch.manual_seed(0)
    x = torch.randn(7, 5)
    senders = (torch.rand(7, 7) < 0.4) & ~torch.eye(7, dtype=bool)
    senders[0] = False
    layer = model().build_layer(5, 4, heads=1)
    with_self_loops = senders | torch.eye(7, dtype=bool)
    if model is graphs.GCN:
        scale = with_self_loops.sum(1) ** -0.5
        expected = (scale[:, None] * with_self_loops * scale) @ layer.linear(x) + layer.bias
    elif model is graphs.GraphSAGE:
        mean = senders.float() @ x / senders.sum(1, keepdim=True).clamp(min=1)
        expected = layer.neighbour_linear(mean) + layer.root_linear(x)
    elif model is graphs.GAT:
        h = layer.lin(x)
        scores = (h @ layer.att_dst.ravel())[:, None] + h @ layer.att_src.ravel()
        scores = torch.nn.functional.leaky_relu(scores, 0.2).masked_fill(
            ~with_self_loops, -torch.inf
        )
        expected = scores.softmax(1) @ h + layer.bias
    else:
        scores = (layer.lin_query(x) @ layer.lin_key(x).T / 2).masked_fill(~senders, -torch.inf)
        expected = layer.lin_skip(x) + scores.softmax(1).nan_to_num() @ layer.lin_value(x)
    torch.testing.assert_close(layer(x, model().build_edges(senders.numpy())), expected)


@pytest.mark.parametrize(
    ("model", "reference_class"), [(graphs.GCN, GCNConv), (graphs.GraphSAGE, SAGEConv)]
)
def test_layers_and_adam_match_torch_geometric_and_torch(model, reference_class):
    adjacency = np.random.default_rng(0).random((7, 7)) < 0.4
    adjacency[np.diag_indices(7)] = False
    x = torch.randn(7, 5)
    edge_index = torch.as_tensor(adjacency.T).nonzero().T
    torch.manual_seed(0)
    layer = model().build_layer(5, 4, heads=1)
    sparse_adjacency = model().build_edges(adjacency)
    torch.manual_seed(0)
    reference_layer = reference_class(5, 4)
    adam = networks.FunctionalAdam(list(layer.parameters()), 0.01, 0.1)
    optimiser = torch.optim.Adam(reference_layer.parameters(), 0.01, weight_decay=0.1)
    for _ in range(5):
        adam.take_step(layer(x, sparse_adjacency).sin().sum())
        optimiser.zero_grad()
        reference_layer(x, edge_index).sin().sum().backward()
        optimiser.step()
    torch.testing.assert_close(layer(x, sparse_adjacency), reference_layer(x, edge_index))


@pytest.mark.parametrize("model", GRAPH_MODELS)
def test_graph_model_uses_informative_edges(model):
    rng = np.random.default_rng(0)
    features = {"noisy": np.eye(3)[TYPE_INDICES] + 1.5 * rng.normal(size=(300, 3))}
    same_type_edges = (TYPE_INDICES[:, None] == TYPE_INDICES) & (rng.random((300, 300)) < 0.08)
    planted = Graph(same_type_edges, np.zeros((300, 300)))
    assert fit_and_score(model(), make_training_set(features, planted)) > 0.85
    assert fit_and_score(model(), make_training_set(features)) < 0.7


@pytest.mark.parametrize("model", [Logistic, Trees, MLP, Auto])
def test_model_uses_informative_feature(model):
    rng = np.random.default_rng(0)
    signal = np.eye(3)[TYPE_INDICES] + 0.2 * rng.normal(size=(300, 3))
    train = make_training_set({"noise": rng.normal(size=(300, 4)), "signal": signal})
    assert fit_and_score(model(), train) > 0.9


@pytest.mark.parametrize("model", [LOLCAT(), neuprint.NeuPRINT(steps=300)], ids=type)
def test_activity_models_detect_period_and_reject_static_features(model):
    rng = np.random.default_rng(0)
    periods = np.array([5, 7, 9])[TYPE_INDICES]
    phase = 2 * np.pi * np.arange(400)[:, None] / periods + 7 * rng.random(300)
    values = (np.sin(phase) + 0.1 * rng.normal(size=phase.shape)).astype(np.float32)
    activity = Activity([Traces("synthetic", BENCHMARK.neurons, values)], 0.5)
    features = {"activity": activity.compute_mean_histograms(BENCHMARK.neurons)}
    assert fit_and_score(model, make_training_set(features, activity=activity)) > 0.85
    with pytest.raises(WormbenchError, match="no meaning on a static feature such as spatial"):
        model.fit(make_training_set({"spatial": BENCHMARK.get_feature("spatial")}))


def test_neuprint_reconstruction_depends_only_on_previous_frame():
    values = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    network = neuprint.ReconstructionNetwork(1, 20)
    is_masked = (torch.arange(20) == 10)[None]

    def reconstruct(frame):
        perturbed = values + 3 * (np.arange(20) == frame)[:, None] * np.eye(4, dtype=np.float32)[0]
        windows = torch.as_tensor(neuprint.compute_channels(perturbed)[:1])
        return network(torch.zeros(1, dtype=int), windows, is_masked)[0, 10].item()

    has_effect = [abs(reconstruct(frame) - reconstruct(-1)) > 1e-4 for frame in (8, 9, 10, 11)]
    assert has_effect == [False, True, False, False]


def test_best_weights_are_restored():
    train = make_training_set({"noise": np.random.default_rng(0).normal(size=(300, 200))})
    model = MLP()
    split = train.split_validation()

    def compute_validation_loss(epochs):
        settings = {**model.defaults, "epochs": epochs, "patience": 1000}
        probabilities = model.fit_split(model.prepare_inputs(train), train, settings, split)
        return compute_brier_score(probabilities[split[1]], train.y[split[1]])

    # On noise, every epoch after the first validation overfits.
    assert compute_validation_loss(100) == compute_validation_loss(5)


def test_search_resumes_exactly(tmp_path):
    class RecordingLogistic(Logistic):
        def fit_split(self, inputs, train, settings, split):
            fitted_settings.append(settings)
            assert not set(np.concatenate(split)) & set(train.rows(FOLD.test))
            return super().fit_split(inputs, train, settings, split)

    def interrupt(done, total):
        if done == 12:
            raise KeyboardInterrupt

    train = make_training_set({"spatial": BENCHMARK.get_feature("spatial")})
    fitted_settings = []
    RecordingLogistic(trials=15).fit(train)
    uninterrupted = fitted_settings.copy()
    fitted_settings.clear()
    with pytest.raises(KeyboardInterrupt):
        RecordingLogistic(trials=15).fit(replace(train, workdir=tmp_path, progress=interrupt))
    RecordingLogistic(trials=15).fit(replace(train, workdir=tmp_path))
    assert fitted_settings == uninterrupted and len(uninterrupted) == 15 + 4
    losses = json.loads((tmp_path / "losses.json").read_text())
    assert uninterrupted[-1] == uninterrupted[np.argmin(losses)]


def test_activity_is_scored_on_the_recorded_neurons(activity_dataset_path):
    command = ("classify", "run", "gcn", "--features", "activity", "--graph", "correlation")
    result = run_cli_json(
        *command, "--data", activity_dataset_path, "--folds", 0, "--set", "trials=2"
    )
    assert (result["benchmark"]["name"], result["status"]) == (
        "classify-grouped-activity",
        "checked",
    )


def test_invalid_setting_is_named():
    message = run_cli_error("classify", "run", "logreg", "--set", "form=best")
    assert "`form` must be one of 'multinomial', 'ovr', 'ovr-l1'; got 'best'." in message
    for settings in ({"depth": 3}, {"width": 1.5}, {"trials": -1}):
        with pytest.raises(WormbenchError, match=next(iter(settings))):
            MLP(**settings)
