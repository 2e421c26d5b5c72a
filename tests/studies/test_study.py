"""Null models, permutation tests, sweeps and the findings page."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import (
    ROOT,
    compute_oracle_r2,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

import wormbench
from wormbench import Graph
from wormbench.atlas import anatomy
from wormbench.atlas.null_models import compute_length_bins
from wormbench.errors import InvalidSettingError
from wormbench.studies.findings.measurements import measure_zero_sum_gain
from wormbench.studies.null_models import sample_null_graphs
from wormbench.studies.permutation_test import run_permutation_tests
from wormbench.studies.report import format_conclusion
from wormbench.worms.build import pipeline
from wormbench.worms.variants import build_causal_variant
from wormbench_baselines.forecast.ridge import Ridge
from wormbench_baselines.forecast.ridge_sweep import score_graphs


def compute_degrees(graph):
    chem = graph.chem > 0
    gap = graph.gap > 0
    return np.array(
        [mask.sum(1) for mask in (chem, chem.T, gap, chem & chem.T, chem & gap, graph.neighbours)]
    )


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(["connectome", "gap", "monoamine"]))
def test_null_models_preserve_their_invariants_and_move_edges(small_benchmark, seed, name):
    graph = small_benchmark.graph(name)
    mirror_pairs = anatomy.find_mirror_pairs(small_benchmark.neurons)
    bins = compute_length_bins(
        anatomy.compute_pairwise_distances(anatomy.load_positions(small_benchmark.neurons))
    )
    for rung in ("degrees", "pairs", "lengths"):
        (null,) = sample_null_graphs(graph, small_benchmark, rung, range(seed, seed + 1))
        assert np.array_equal(compute_degrees(null), compute_degrees(graph))
        assert np.array_equal(np.sort(null.chem, None), np.sort(graph.chem, None))
        assert np.array_equal(null.gap, null.gap.T) and not null.chem.diagonal().any()
        assert null.neighbours[graph.neighbours].mean() < 0.9
        if rung != "degrees":
            assert np.array_equal(null.chem[mirror_pairs], graph.chem[mirror_pairs])
            assert np.array_equal(null.gap[mirror_pairs], graph.gap[mirror_pairs])
    assert np.array_equal(np.bincount(bins[null.neighbours]), np.bincount(bins[graph.neighbours]))


def smooth_traces(benchmark):
    animals = [
        replace(animal, x=gaussian_filter1d(animal.x, 6, axis=0) * animal.mask)
        for animal in benchmark.animals
    ]
    return replace(benchmark, animals=tuple(animals))


def keep_first_neuron_in_one_animal(benchmark):
    neuron_mask = np.arange(89) != 0
    animals = [
        replace(animal, x=animal.x * neuron_mask, mask=animal.mask & neuron_mask)
        for animal in benchmark.animals
    ]
    index = next(i for i, animal in enumerate(benchmark.animals) if animal.mask[:, 0].any())
    animals[index] = benchmark.animals[index]
    return replace(benchmark, animals=tuple(animals))


VARIANT_BUILDERS = {
    "plain": lambda benchmark: benchmark,
    "horizon 10": lambda benchmark: replace(benchmark, horizon=10),
    "causal": build_causal_variant,
    "a neuron in one animal": keep_first_neuron_in_one_animal,
    "smoothed": smooth_traces,
}


@pytest.mark.parametrize("variant", VARIANT_BUILDERS)
def test_sweep_scores_equal_full_run_scores(small_benchmark, variant):
    benchmark = VARIANT_BUILDERS[variant](small_benchmark)
    by_animal, by_neuron = score_graphs(
        benchmark, [small_benchmark.graph("none"), small_benchmark.graph("nearest")], Ridge()
    )
    result = wormbench.run(
        "ridge", benchmark, graph="nearest", settings={"penalty": 100}, probes=False
    )
    assert by_animal[1] == pytest.approx(list(result.per_unit.values()), abs=1e-6)
    expected = {name: row["r2"] for name, row in result.breakdown["neuron"].items()}
    scores = zip(benchmark.neurons, by_neuron[1], strict=True)
    actual = {name: score for name, score in scores if not np.isnan(score)}
    assert actual == pytest.approx(expected, abs=1e-5)


def test_p_value_depends_only_on_rank_among_nulls(small_benchmark):
    def get_scores(graphs):
        # The graph is far above 17 nulls on every animal, but 2 nulls score at least as well.
        return np.repeat([[0.5], [0], [0], [0.6], [0.5], *[[0.1]] * 17], 10, axis=1)

    study = run_permutation_tests(
        small_benchmark.graph("connectome"), small_benchmark, get_scores, ["degrees"], range(19)
    )
    assert study["rungs"]["degrees"].difference.verdict == "better"
    assert study["rungs"]["degrees"].p == 3 / 20


def test_study_detects_wiring_and_rejects_confounds():
    def run_study(**options):
        benchmark = pipeline.build_benchmark("simulated", animals=12, frames=1000, **options)
        return wormbench.study("connectome", benchmark, nulls=19, rungs=["degrees", "lengths"])

    assert run_study(wiring=2).helps
    confounded = run_study(wiring=0, confounded=True)
    assert confounded.rungs["degrees"].p == 0.05 and not confounded.helps


def test_study_command_accepts_custom_model_and_edge_list(small_dataset_path):
    Path("edges.csv").write_text("pre,post\nAVAL,RID\nM4,I3\nRIH,AVL\n")
    Path("model.py").write_text(
        "class NameSensitiveModel:\n"
        "    uses_graph = True\n"
        "    def fit(self, train): self.factor = 0.7 if train.graph.name == 'edges.csv' else 0.1\n"
        "    def predict(self, x, mask): return self.factor * x\n"
    )
    run_cli(
        "data", "build", "--from", "simulated", "--animals", 2, "--frames", 200, "--out", "tiny"
    )
    model_options = ("--graph", "edges.csv", "--model", "model.py:NameSensitiveModel")
    study = run_cli_json(
        "study", *model_options, "--rung", "random", "--horizon", 1, "--data", "tiny"
    )
    assert (study["helps"], study["horizon"], study["rungs"]["random"]["p"]) == (False, 1, 0.05)
    assert (study["verdict"], study["limitation"]) == ("cannot tell", "too few animals")
    assert study["status"] == "checked"
    assert "does not use a graph" in run_cli_error(
        "study", "--model", "persistence", "--data", small_dataset_path
    )
    assert "needs a graph with edges" in run_cli_error(
        "study", "--graph", "none", "--data", small_dataset_path
    )
    assert (
        "SIMULATED"
        in run_cli("study", "--nulls", 19, "--rung", "pairs", "--data", small_dataset_path).stdout
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nulls", 18, ">= 19 and <= 10000; got 18"),
        ("horizon", 0, ">= 1; got 0"),
        ("by", "animal", "'neuron', 'condition'; got 'animal'"),
        ("rungs", ["classes"], r"pairs, lengths; got \['classes'\]"),
    ],
)
def test_invalid_argument_error_names_value_and_valid_range(small_benchmark, name, value, message):
    with pytest.raises(InvalidSettingError, match=message) as error_info:
        wormbench.study("connectome", small_benchmark, **{name: value})
    assert error_info.value.name == name


def test_graph_that_cannot_be_shuffled_gives_no_verdict(small_benchmark):
    chem = np.zeros((89, 89))
    chem[12, 13] = 1
    study = wormbench.study(Graph(chem, 0 * chem), small_benchmark, nulls=19, rungs=["pairs"])
    assert (study.rungs["pairs"].p, study.rungs["pairs"].edges_kept) == (1, 1)
    assert study.verdict == "cannot tell" and "keep 100% of the edges" in format_conclusion(study)
    dissimilar_test = replace(study.rungs["pairs"], edges_kept=0.3)
    assert replace(study, rungs={"random": dissimilar_test, **study.rungs}).verdict == "no evidence"
    references = {"none": replace(study.references["none"], n=3)}
    assert "too few" in format_conclusion(
        replace(study, rungs={"random": dissimilar_test}, references=references)
    )


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("white-adult", "anatomy_white1986_A"),
        ("witvliet-8", "anatomy_witvliet2021_8"),
        ("monoamine", "monoamine_bentley2016"),
        ("neuropeptide", "neuropeptide_bentley2016"),
        ("signal-propagation", "functional_wt"),
    ],
)
def test_built_in_networks_match_independent_tables(shared, small_benchmark, name, table):
    with (shared / f"classify/{table}.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get("type") != "electrical"]
    if "q" in rows[0]:
        rows = [row for row in rows if row["q"] and float(row["q"]) < 0.05]
    neurons = small_benchmark.neurons
    pairs = {tuple(row.values())[:2] for row in rows}
    expected = {(pre, post) for pre, post in pairs if pre != post and {pre, post} <= set(neurons)}
    assert expected
    indices = np.argwhere(small_benchmark.graph(name).chem)
    assert {(neurons[pre], neurons[post]) for post, pre in indices} == expected


def test_causal_variant_has_no_lookahead_and_scale_invariant_scores(small_benchmark):
    variant = build_causal_variant(small_benchmark)
    changed_animals = [
        replace(animal, x=np.where(np.arange(300)[:, None] < 250, animal.x, 9 * animal.x))
        for animal in small_benchmark.animals
    ]
    changed_variant = build_causal_variant(replace(small_benchmark, animals=tuple(changed_animals)))
    assert np.array_equal(variant.animals[0].x[:50], changed_variant.animals[0].x[:50])
    result = wormbench.score(make_scaled_predictions(variant), variant)
    animal = variant.animals[0]
    sd = np.ma.masked_array(animal.x.astype(float), ~animal.mask).std(axis=0).filled(1)
    expected = compute_oracle_r2(
        make_scaled_predictions(variant)[animal.id] / sd, animal.x / sd, animal.mask
    )
    assert result.per_unit[animal.id] == pytest.approx(expected, abs=1e-9)


def test_causal_variant_is_separate_benchmark_without_zero_sum_leak(
    official_benchmark, official_dataset_path
):
    build_report = run_cli_json(
        "data", "build", "--from", official_dataset_path, "--normalise", "causal"
    )
    assert (build_report["name"], build_report["folder"], build_report["official"]) == (
        "wormbench-causal",
        "wormbench-causal",
        False,
    )
    run_cli("data", "export", "export", "--data", "wormbench-causal")
    assert run_cli_json("data", "build", "--from", "export")["digest"] == build_report["digest"]
    run_cli("run", "persistence", "--data", "wormbench-causal", "--folds", 0, "--result", "r.json")
    assert "different benchmarks" in run_cli_error("compare", "r.json", "published/persistence")
    assert measure_zero_sum_gain(official_benchmark).ci[0] > 0.004
    assert measure_zero_sum_gain(wormbench.load("wormbench-causal")).ci[1] < 1e-4


def test_findings_command_reproduces_committed_page(official_dataset_path):
    measurements = json.loads((ROOT / "docs/findings/measurements.json").read_text())
    expected = measurements.pop("network/gap")["rungs"]["lengths"]  # to be measured again
    Path("findings").mkdir()
    Path("findings/measurements.json").write_text(json.dumps(measurements))
    run_cli("findings", "--data", official_dataset_path)
    measurements = json.loads(Path("findings/measurements.json").read_text())
    actual = measurements["network/gap"]["rungs"]["lengths"]
    assert actual["null_scores"] == pytest.approx(expected["null_scores"], abs=2e-6)
    assert (
        Path("findings/README.md").read_bytes() == (ROOT / "docs/findings/README.md").read_bytes()
    )
