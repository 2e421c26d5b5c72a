"""Analyses of a lab's own data: conditions, per-neuron tests, small samples and behaviour."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.linear_model
from helpers.support import run_cli, run_cli_error, run_cli_json
from hypothesis import given, settings
from hypothesis import strategies as st

import wormbench
from wormbench import Graph, TrainingSet, WormbenchError
from wormbench.core.significance import compute_contrasts
from wormbench.leaderboard.ranking import Ranking
from wormbench.leaderboard.store import Leaderboard
from wormbench.leaderboard.tables import build_leaderboard_tables
from wormbench.studies import permutation_test
from wormbench.worms import registry
from wormbench.worms.splits import build_validation_benchmark
from wormbench.worms.variants import change_horizon
from wormbench_baselines.forecast.ridge import OTHER_PENALTIES, Ridge

NEURONS = list(registry.get_official_neurons()[::4])


def build_groups(**groups):
    values = {
        f"{name}{i}": value for name, group in groups.items() for i, value in enumerate(group)
    }
    return values, {unit: unit.rstrip("0123456789") for unit in values}


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(2, 6))
def test_contrast_matches_scipy(seed, size_a, size_b):
    rng = np.random.default_rng(seed)
    a = rng.normal(1, 2, size_a)
    b = rng.normal(0, 1, size_b)
    (contrast,) = compute_contrasts(*build_groups(a=a, b=b))

    def compute_absolute_t(a, b, axis):
        return abs(scipy.stats.ttest_ind(a, b, axis=axis, equal_var=False).statistic)

    welch_interval = scipy.stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert contrast.ci == pytest.approx(welch_interval, abs=1e-4)
    expected = scipy.stats.permutation_test((a, b), compute_absolute_t, alternative="greater")
    assert contrast.p == pytest.approx(expected.pvalue)


def test_contrasts_are_corrected_and_small_groups_get_no_verdict():
    base = np.arange(12.0)
    values, group_by_unit = build_groups(
        wt=base, far=base + 30, near=base + 1, one=[99], three=[50, 51, 52]
    )
    contrasts = {
        contrast.group: contrast for contrast in compute_contrasts(values, group_by_unit, "wt")
    }
    assert [contrast.verdict for contrast in contrasts.values()] == [
        "higher",
        "no evidence",
        "too few",
        "higher",
    ]
    assert (
        contrasts["far"].corrected_p == pytest.approx(3 * contrasts["far"].p)
        and not contrasts["one"].ci
    )
    assert compute_contrasts(*build_groups(a=[1, 2, 3], b=[11, 12, 13]))[0].verdict == "too few"
    assert compute_contrasts(*build_groups(a=[1, 1, 1, 1], b=[2, 2, 2, 2]))[0].verdict == "lower"
    assert compute_contrasts(*build_groups(a=[1, 1, 1, 1], b=[1, 1, 1, 1]))[0].p == 1


@pytest.fixture(scope="module")
def lab_directory(tmp_path_factory):
    """Build data where speed drives neuron 2, and neuron 0 drives neuron 1 except in mutants."""
    directory = tmp_path_factory.mktemp("lab")
    rng = np.random.default_rng(0)
    for index, condition in enumerate(["wt"] * 5 + ["mutant"] * 5):
        traces = rng.normal(size=(300, len(NEURONS)))
        speed = rng.normal(size=300)
        if condition == "wt":
            traces[4:, 1] += 2 * traces[:-4, 0]
        traces[4:, 2] += 2 * speed[:-4]
        table = pd.DataFrame(traces, pd.Index(0.5 * np.arange(300), name="time"), NEURONS)
        speed[100:110] = np.nan
        condition_directory = directory / "files" / condition
        condition_directory.mkdir(parents=True, exist_ok=True)
        table.assign(speed=50 + 9 * speed).to_csv(condition_directory / f"w{index}.csv")
    run_cli(
        "data", "build", "--from", directory / "files", "--out", directory / "data", "--folds", 2
    )
    (directory / "edges.csv").write_text(
        "pre,post\n" + "".join(f"{NEURONS[k]},{NEURONS[k + 1]}\n" for k in (0, 4, 6))
    )
    return directory


def test_conditions_command_detects_mutant_without_edge(lab_directory):
    data_option = ("--data", lab_directory / "data")
    graph_path = lab_directory / "edges.csv"
    run_cli("run", "ridge", *data_option, "--graph", graph_path, "--result", "a.json")
    run_cli("run", "ridge", *data_option, "--graph", "none", "--out", "b.npz")
    (contrast,) = run_cli_json("conditions", "a.json", "b.npz", *data_option, "--control", "wt")
    assert (contrast["group"], contrast["verdict"], contrast["sizes"]) == (
        "mutant",
        "lower",
        [5, 5],
    )
    assert contrast["p"] == 2 / 252 and contrast["ci"][1] < 0
    assert "no evidence" in run_cli("conditions", "b.npz", *data_option).stdout
    assert "mutant, wt" in run_cli_error("conditions", "a.json", "--control", "WT")


def test_study_identifies_driven_neuron_and_condition(lab_directory, monkeypatch):
    data = lab_directory / "data"
    edges = lab_directory / "edges.csv"
    options = ("--rung", "random", "--by", "neuron", "--by", "condition", "--report", "s.html")
    study = run_cli_json("study", "--data", data, "--graph", edges, *options, "--nulls", 60)
    assert set(study["neurons"]) == {NEURONS[k] for k in (0, 1, 4, 5, 6, 7)}
    assert max(study["neurons"], key=lambda name: study["neurons"][name]["gain"]) == NEURONS[1]
    assert study["conditions"][0]["verdict"] == "lower"
    page = Path("s.html").read_text()
    assert page.count("<svg") == 3 and "3 chemical edges" in page and "No neuron gets a" in page
    assert not any(test["helps"] for test in study["neurons"].values())

    monkeypatch.setattr(permutation_test, "MAX_BATCH_ELEMENTS", 1)
    batched_study = wormbench.study(
        edges, wormbench.load(data), nulls=60, rungs=["random"], by="neuron"
    )
    assert batched_study.rungs["random"].null_scores == pytest.approx(
        study["rungs"]["random"]["null_scores"], abs=1e-7
    )
    assert {name: test.p for name, test in batched_study.neurons.items()} == {
        name: test["p"] for name, test in study["neurons"].items()
    }


def test_neuron_verdict_requires_every_rung_and_corrected_p(small_benchmark):
    def get_scores(graphs):
        by_neuron = np.random.default_rng(0).random((len(graphs), 89))
        by_neuron[0, :20] = 2
        by_neuron[0, 20:] = 0.5
        by_neuron[-50:, 0] = 3  # nulls of the last rung
        return np.zeros((len(graphs), len(small_benchmark.animals))), by_neuron

    ring = np.roll(np.eye(89), 1, 0)
    graph = Graph(ring, 0 * ring)
    tests = permutation_test.run_permutation_tests(
        graph, small_benchmark, get_scores, ["random", "degrees"], range(199), per_neuron=True
    )["neurons"]
    assert {name for name, test in tests.items() if test.helps} == set(
        small_benchmark.neurons[1:20]
    )
    assert tests[small_benchmark.neurons[1]].q == pytest.approx(0.005 * 89 / 19, rel=0.1)


def test_study_by_condition_raises_without_conditions(small_benchmark):
    animals = tuple(replace(animal, condition=None) for animal in small_benchmark.animals)
    unlabelled_benchmark = replace(small_benchmark, animals=animals)
    with pytest.raises(WormbenchError, match=r"animals\.csv"):
        wormbench.study("connectome", unlabelled_benchmark, by="condition")


def test_useful_graph_does_not_lower_score_on_small_dataset():
    run_cli("data", "build", "--from", "simulated", "--animals", 4, "--frames", 800, "--out", "lab")
    command = ("run", "ridge", "--data", "lab", "--graph", "none", "--graph", "connectome")
    output = run_cli(*command, "--no-probes").stdout
    assert "better" not in output and "too few animals for a verdict" in output
    assert "727 chemical edges and 170 gap junctions" in output
    single_penalty_output = run_cli(*command, "--no-probes", "--set", "apart=false").stdout
    assert re.search(r" 4/4 +too few", output) and re.search(
        r" 0/4 +too few", single_penalty_output
    )


def test_separate_penalties_match_scikit_learn(lab_directory):
    # A larger penalty on some columns is equivalent to scaling those columns down.
    benchmark = wormbench.load(lab_directory / "data")
    graph = benchmark.graph(lab_directory / "edges.csv")
    test, *train = benchmark.animals[:5]
    columns = [benchmark.neurons.index(name) for name in NEURONS[1::-1]]
    model = Ridge(1, 10, apart=True)
    model.fit(TrainingSet(train, benchmark.neurons, 4, graph))
    design = np.vstack([animal.x[:-4, columns] for animal in train]).astype(float)
    target = np.concatenate([animal.x[4:, columns[0]] for animal in train]).astype(float)
    forecast = model.predict(test.x, test.mask)[:, columns[0]]
    matches = []
    for neighbour_penalty in OTHER_PENALTIES:
        scale = [1, (10 / neighbour_penalty) ** 0.5]
        oracle = sklearn.linear_model.Ridge(10).fit(design * scale, target)
        matches.append(np.allclose(oracle.predict(test.x[:, columns] * scale), forecast, 0, 1e-5))
    assert sum(matches) == 1 and not matches[-1]


def test_ridge_uses_single_penalty_on_official_benchmark(official_benchmark, small_benchmark):
    for benchmark, is_frozen in ((official_benchmark, True), (small_benchmark, False)):
        assert benchmark.frozen == is_frozen
        assert change_horizon(benchmark, 8).frozen == is_frozen
        assert build_validation_benchmark(benchmark, 0).frozen == is_frozen
    expected = wormbench.references(official_benchmark)["baseline/ridge-connectome"].per_unit
    scores = wormbench.run("ridge", official_benchmark, folds=[0], probes=False).per_unit
    assert scores == pytest.approx({animal: expected[animal] for animal in scores}, abs=1e-6)


MODEL_SOURCE = f"""
import numpy as np

class BehaviourModel:
    uses_behaviour = True
    def fit(self, train):
        assert train.behaviours == ("speed",) and train[0].behaviour.shape == (300, 1)
        self.neuron_index = train.neurons.index("{NEURONS[2]}")
    def predict(self, x, mask, behaviour):
        one_hot = np.arange(x.shape[1]) == self.neuron_index
        return np.nan_to_num(behaviour / 9 - 50 / 9) * 0.9 * one_hot

class LookaheadModel(BehaviourModel):
    def predict(self, x, mask, behaviour):
        return super().predict(x, mask, np.roll(behaviour, -1, 0))

class SteppingModel:
    uses_behaviour = True
    context = 3
    fit = BehaviourModel.fit
    def step(self, x, mask, behaviour):
        assert np.isnan(behaviour[~mask.any(axis=2)]).all()
        return BehaviourModel.predict(self, x[:, -1], None, behaviour[:, -1])

class NoBehaviourModel:
    def fit(self, train):
        assert train[0].behaviour is None and not train.behaviours
    def predict(self, x, mask):
        return 0 * x
"""


def test_behaviour_is_opt_in_and_ranked_separately(lab_directory, small_benchmark):
    Path("m.py").write_text(MODEL_SOURCE)
    benchmark = wormbench.load(lab_directory / "data")
    runs = [
        wormbench.Run(f"m.py:{name}")
        for name in ("BehaviourModel", "SteppingModel", "NoBehaviourModel")
    ]
    runs.append(wormbench.Run("ridge", "none", {"behaviour": True}))
    results = wormbench.run_all(runs, benchmark)
    behaviour_result, stepping_result, no_behaviour_result, ridge_result = results
    assert (
        stepping_result.per_unit == pytest.approx(behaviour_result.per_unit)
        and behaviour_result.status == "checked"
    )
    assert (behaviour_result.label, no_behaviour_result.label) == (
        "BehaviourModel (behaviour)",
        "NoBehaviourModel",
    )
    for result in (behaviour_result, ridge_result):
        assert result.breakdown["neuron"][NEURONS[2]]["r2"] > 0.7
    board = Leaderboard("board")
    for result in results:
        board.add(result, result.model, "a test")
    tables = {
        table.title: [row[1] for row in table.rows]
        for table in build_leaderboard_tables(Ranking(board.read_entries()).get_standings())
    }
    assert [len(labels) for title, labels in tables.items() if "behaviour" in title] == [3]
    with pytest.raises(WormbenchError, match="Causality probe failed"):
        wormbench.run("m.py:LookaheadModel", benchmark, folds=[0])
    with pytest.raises(WormbenchError, match="has none"):
        wormbench.run("m.py:BehaviourModel", small_benchmark)
    with pytest.raises(WormbenchError, match="does not give"):
        wormbench.task("infer").run("m.py:BehaviourModel", small_benchmark)
