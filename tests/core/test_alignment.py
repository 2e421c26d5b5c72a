"""When a partial result is compared with a complete one, all scores cover the same data."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.support import make_scaled_predictions, run_cli, run_cli_json

import wormbench
from wormbench import WormbenchError, classify, infer
from wormbench.core.aggregation import aggregate_seeds
from wormbench.core.results import load_references
from wormbench.core.significance import align_results, compare_results
from wormbench.tasks.infer.results import select_folds


def make_traces(benchmark, seed):
    rng = np.random.default_rng(seed)
    return {
        animal.id: 0.1 * animal.x + rng.normal(0, 0.3, animal.x.shape)
        for animal in benchmark.animals
    }


def score_classes(traces, benchmark, folds):
    columns = [column for fold in folds for column in infer.folds(benchmark)[fold].columns]
    is_scored = np.isin(np.arange(len(benchmark.neurons)), columns)
    masked = {animal: np.where(is_scored, values, np.nan) for animal, values in traces.items()}
    return infer.score(masked, benchmark, partial=True)


def test_table_and_compare_show_scores_on_the_shared_animals(small_benchmark):
    predictions = make_scaled_predictions(small_benchmark)
    fold = {animal.id: predictions[animal.id] for animal in small_benchmark.split(0)[1]}
    wormbench.score(fold, small_benchmark, partial=True).save("partial.json")
    complete = wormbench.score(make_scaled_predictions(small_benchmark, 0.3), small_benchmark)
    complete.save("complete.json")
    expected = np.mean([complete.per_unit[animal] for animal in fold])
    first, second = run_cli_json("table", "partial.json", "complete.json")
    assert (second["score"], second["n"]) == (pytest.approx(expected), len(fold))
    assert second["difference"] == pytest.approx(second["score"] - first["score"])
    comparison = run_cli_json("compare", "partial.json", "complete.json")
    assert comparison["b"]["score"]["mean"] == pytest.approx(expected)


def test_partial_infer_result_is_compared_on_the_shared_classes(small_benchmark):
    partial = score_classes(make_traces(small_benchmark, 0), small_benchmark, [0, 3, 5])
    runs = [make_traces(small_benchmark, seed) for seed in (1, 2)]
    complete = aggregate_seeds([infer.score(traces, small_benchmark) for traces in runs])
    expected = aggregate_seeds(
        [score_classes(traces, small_benchmark, [0, 3, 5]) for traces in runs]
    )
    aligned = align_results(partial, complete)[1]
    assert aligned.per_unit == pytest.approx(expected.per_unit)
    assert aligned.score.ci == pytest.approx(expected.score.ci)
    for compare in (compare_results, infer.compare_classes):
        assert compare(partial, complete).ci == pytest.approx(compare(partial, expected).ci)
    breakdown = {key: rows for key, rows in complete.breakdown.items() if key != "sums"}
    with pytest.raises(WormbenchError, match="Score or run it again"):
        compare_results(partial, replace(complete, breakdown=breakdown))


@pytest.mark.parametrize("name", load_references("infer"))
def test_infer_reference_scores_follow_from_its_sums(name):
    reference = load_references("infer")[name]
    recomputed = select_folds(reference, reference.breakdown["fold"])
    assert recomputed.per_unit == pytest.approx(reference.per_unit, abs=1e-6)


def test_classify_table_accepts_a_partial_file_or_no_argument():
    benchmark = classify.load()
    neurons = benchmark.folds[1].test
    classify.score(dict.fromkeys(neurons, "motor"), benchmark, partial=True).save("partial.json")
    first, best = run_cli_json("classify", "table", "partial.json", "--references")
    reference = load_references("classify")[best["model"]]
    expected = np.mean([reference.per_unit[benchmark.classes[neuron]] for neuron in neurons])
    assert best["score"] == pytest.approx(expected)
    assert best["difference"] == pytest.approx(best["score"] - first["score"])
    assert "logreg" in run_cli("classify", "table").stdout
