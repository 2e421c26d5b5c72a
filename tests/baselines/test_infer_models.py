"""Test the baselines of the infer task, and its study."""

import numpy as np
import pytest
from helpers.support import run_cli, run_cli_error
from scipy.optimize import approx_fprime

import wormbench
from wormbench import infer
from wormbench.atlas.anatomy import get_neuron_class
from wormbench.studies.null_models import average_within_classes, sample_null_graphs
from wormbench.worms.build.pipeline import build_benchmark
from wormbench_baselines.infer import gp, gp_sweep
from wormbench_baselines.infer.gnn import GNN
from wormbench_baselines.infer.gp import GP
from wormbench_baselines.infer.linear import Linear, Mean
from wormbench_baselines.infer.linear_sweep import score_graphs


def score_in_process(model, benchmark, graph="connectome", folds=None):
    traces = {a.id: np.full(a.x.shape, np.nan) for a in benchmark.animals}
    for fold in folds or range(len(infer.folds(benchmark))):
        train = infer.training_set(benchmark, fold, graph)
        model.fit(train)
        for a in train:
            columns = train.hidden_columns
            traces[a.id][:, columns] = model.predict(a.x, a.mask)[:, columns]
    return infer.score(traces, benchmark, partial=True)


def test_linear_is_least_squares_on_averages(five_class_dataset_path):
    train = infer.training_set(infer.load(five_class_dataset_path), 1)
    model = Linear()
    model.fit(train)
    kernels = model.build_kernels(train, train.graph)
    inputs = []
    targets = []
    for animal in train:
        is_recorded = animal.mask.any(axis=0)
        for k in np.flatnonzero(is_recorded):
            rows = kernels[:, k] * is_recorded
            inputs.append(animal.x @ (rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-9)).T)
            targets.append(animal.x[:, k])
    expected = np.linalg.lstsq(np.vstack(inputs), np.concatenate(targets))[0]
    assert model.weights == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("graph", ["connectome", "none", "random:0"])
def test_linear_sweep_matches_run(small_benchmark, graph):
    graph = infer.graph(small_benchmark, graph)
    result = score_in_process(Linear(), small_benchmark, graph)
    by_animal, by_neuron = score_graphs(small_benchmark, [graph], Linear())
    for name, row in result.breakdown["neuron"].items():
        assert by_neuron[0, small_benchmark.neurons.index(name)] == pytest.approx(
            row["r2"], abs=1e-5
        )
    assert by_animal[0] == pytest.approx(list(result.per_unit.values()), abs=1e-6)


@pytest.mark.parametrize("model", [Linear, GP, GNN])
def test_connectome_improves_score_on_simulated_data(model):
    benchmark = build_benchmark("simulated", animals=6, frames=600, wiring=2)
    folds = [3, 9, 11, 34, 37]
    with_graph, without_graph = (
        score_in_process(model(), benchmark, g, folds) for g in ("connectome", "none")
    )
    assert with_graph.score.mean > without_graph.score.mean + 0.01


def test_scores_match_shipped_records(official_benchmark):
    records = infer.references(official_benchmark)
    for name, model, graph in (
        ("mean", Mean(), "none"),
        ("linear-none", Linear(), "none"),
        ("linear-connectome", Linear(), "connectome"),
        ("linear-connectome-no-position", Linear(position=False), "connectome"),
    ):
        (scores,), _ = score_graphs(
            official_benchmark, [infer.graph(official_benchmark, graph)], model
        )
        assert scores == pytest.approx(
            list(records[f"baseline/{name}"].per_unit.values()), abs=1e-6
        )
    full_run_r2 = records["baseline/gp-connectome"].breakdown["neuron"]["RID"]["r2"]
    fold_index = [fold.name for fold in infer.folds(official_benchmark)].index("RID")
    # One fold weights animals equally; a full run, by the neuron's fraction of their variance.
    result = score_in_process(GP(), official_benchmark, folds=[fold_index])
    assert result.score.mean == pytest.approx(full_run_r2, abs=0.02)


def test_gp_sweep_matches_run(five_class_dataset_path):
    benchmark = infer.load(five_class_dataset_path)
    graphs = [infer.graph(benchmark, name) for name in ("connectome", "none", "complete")]
    for graph, *sweep_scores in zip(
        graphs, *gp_sweep.score_graphs(benchmark, graphs, GP()), strict=True
    ):
        result = score_in_process(GP(), benchmark, graph)
        by_neuron = [result.breakdown["neuron"][name]["r2"] for name in benchmark.neurons]
        assert np.hstack(sweep_scores) == pytest.approx(
            [*result.per_unit.values(), *by_neuron], abs=1e-6
        )


def test_gp_gradient_matches_finite_differences_and_is_finite_at_bounds(five_class_dataset_path):
    train = infer.training_set(infer.load(five_class_dataset_path), 0)
    rng = np.random.default_rng(0)
    kernels = gp.build_kernels(train, train.graph)
    arguments = kernels, rng.normal(size=(10, 3)), np.cov(rng.normal(size=(10, 30)))
    parameters = rng.normal(0, 0.5, 12)
    expected = approx_fprime(parameters, lambda point: gp.compute_loss(point, *arguments)[0])
    assert gp.compute_loss(parameters, *arguments)[1] == pytest.approx(expected, abs=1e-4)
    for corner in rng.choice([-gp.PARAMETER_BOUND, gp.PARAMETER_BOUND], (50, 12)):
        assert np.isfinite(
            np.hstack(gp.compute_loss(corner, kernels, np.full((10, 3), 10), arguments[2]))
        ).all()


@pytest.mark.parametrize("rung", ["degrees", "lengths"])
def test_nulls_preserve_degrees_to_recorded_and_unrecorded_partners(small_benchmark, rung):
    graph = infer.graph(small_benchmark)
    (null,) = sample_null_graphs(graph, small_benchmark, rung, range(1))
    for partners in (slice(89), slice(89, None)):
        for layer in (lambda g: g.chem, lambda g: g.chem.T, lambda g: g.gap):
            original, shuffled = ((layer(g)[:, partners] > 0).sum(axis=1) for g in (graph, null))
            assert np.array_equal(original, shuffled)
    assert null.neighbours[graph.neighbours].mean() < 0.6


def test_class_nulls_give_class_members_identical_edges(small_benchmark):
    graph = infer.graph(small_benchmark)
    classes = np.array(
        [get_neuron_class(cell) for cell in infer.training_set(small_benchmark, 0).cells]
    )
    first_members = np.unique(classes, return_index=True)[1]
    representatives = first_members[np.searchsorted(classes[first_members], classes)]
    averaged = average_within_classes(graph, small_benchmark)
    is_other_class = classes[:, None] != classes
    ava, ave = (np.flatnonzero(classes == name) for name in ("AVA", "AVE"))
    assert averaged.chem[ava[0], ave[1]] == pytest.approx(graph.chem[np.ix_(ava, ave)].mean())
    (null,) = sample_null_graphs(graph, small_benchmark, "classes", range(1))
    for layer in ("chem", "gap"):
        original = getattr(averaged, layer)
        shuffled = getattr(null, layer)
        assert np.array_equal(
            shuffled[is_other_class],
            shuffled[np.ix_(representatives, representatives)][is_other_class],
        )
        assert np.array_equal(shuffled[~is_other_class], getattr(graph, layer)[~is_other_class])
        class_edges = [
            matrix[np.ix_(first_members, first_members)] > 0 for matrix in (original, shuffled)
        ]
        assert np.array_equal(*(matrix.sum(axis=1) for matrix in class_edges))
        assert not np.array_equal(*class_edges)


def test_study_detects_wiring_and_rejects_confounds(small_dataset_path):
    def run_study(**simulation):
        benchmark = build_benchmark("simulated", animals=8, frames=800, **simulation)
        return infer.study("connectome", benchmark, nulls=19, rungs=["degrees", "classes"])

    wired_study = run_study(wiring=2)
    confounded_study = run_study(wiring=0, confounded=True)
    assert wired_study.helps and wired_study.horizon is None and not confounded_study.helps
    command = ("infer", "study", "--data", small_dataset_path, "--nulls", 19, "--rung")
    assert "classes (19)" in run_cli(*command, "classes").stdout
    assert "The rungs are" in run_cli_error(*command[1:], "classes")
    with pytest.raises(wormbench.WormbenchError, match="no horizon"):
        infer.study("connectome", wormbench.load(small_dataset_path), horizon=2)
