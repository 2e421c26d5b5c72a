"""Results with several seeds, and the tie threshold for a single seed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers.support import run_cli

import wormbench
from wormbench import Result, WormbenchError, classify
from wormbench.core.aggregation import aggregate_seeds
from wormbench.core.results import BenchmarkId, Provenance
from wormbench.core.seeds import widen_interval
from wormbench.core.significance import compare_results
from wormbench.core.stats import bootstrap_mean
from wormbench.report.comparison import compute_differences

MODEL_SOURCE = """
import random
import numpy as np

class ShrinkageModel:
    def __init__(self, factor=0.3, noise="none", size=0.3, random_state=0, deterministic=None):
        self.factor = factor
        self.noise = noise
        self.size = size
        self.random_state = random_state
        self.deterministic = noise == "none" if deterministic is None else deterministic

    def fit(self, train):
        np.random.default_rng()  # as importing scipy.signal does, to no effect
        train.split_validation()
        self.factor += self.size * {
            "none": lambda: 0,
            "global": np.random.random,
            "python": random.random,
            "seeded": lambda: np.random.default_rng(train.seed).random(),
            "unseeded": lambda: np.random.default_rng().random(),
            "setting": lambda: np.random.default_rng(self.random_state).random(),
        }[self.noise]()

    def predict(self, x, mask):
        return self.factor * x
"""


def run_models(benchmark, *settings_per_run, **options):
    Path("m.py").write_text(MODEL_SOURCE)
    runs = [
        wormbench.Run("m.py:ShrinkageModel", settings=settings) for settings in settings_per_run
    ]
    return wormbench.run_all(runs, benchmark, **{"folds": [0], "probes": False, **options})


def test_determinism_is_declared_and_checked(small_benchmark):
    noise_sources = ["none", "global", "python", "seeded", "unseeded"]
    declared = ({"noise": noise, "deterministic": True} for noise in noise_sources)
    results = run_models(small_benchmark, {"deterministic": False}, *declared)
    assert [result.provenance.deterministic for result in results] == [False, True, *[False] * 4]
    has_note = [any("another seed" in note for note in result.notes) for result in results]
    assert has_note == [False, False, *[True] * 4]


@pytest.mark.parametrize("deterministic", [False, True])
def test_runs_that_differ_only_in_a_random_state_are_tied(small_benchmark, deterministic):
    settings = {"noise": "setting", "deterministic": deterministic}
    first, second = run_models(
        small_benchmark, settings, {**settings, "random_state": 3}, folds=[0, 1, 2]
    )
    comparison = compare_results(first, second)
    assert comparison.ci[0] > 0.01 and comparison.verdict == "tied"


def test_identical_seed_scores_do_not_make_a_model_deterministic(small_benchmark):
    settings = {"deterministic": False}
    low, high = run_models(
        small_benchmark, settings, {**settings, "factor": 0.3005}, seeds=2, folds=[0, 1, 2]
    )
    comparison = compare_results(high, low)
    assert comparison.ci[0] > 0 and comparison.verdict == "tied"
    assert any("deterministic = True" in note for note in high.notes)


def test_small_gain_is_significant_only_for_a_deterministic_model(small_benchmark):
    stochastic = {"noise": "global", "size": 0}
    low, high, small_gain, large_gain, seed_1, seed_0 = run_models(
        small_benchmark,
        {},
        {"factor": 0.3005},
        {"factor": 0.3005, **stochastic},
        {"factor": 0.6, **stochastic},
        {"noise": "global", "seed": 1},
        {"noise": "global"},
        folds=[0, 1, 2],
    )
    assert compare_results(high, low).verdict == "better"
    assert compare_results(large_gain, low).verdict == "better"
    assert compare_results(small_gain, low).verdict == "tied"
    assert compare_results(low, small_gain).verdict == "tied"
    between_seeds = compare_results(seed_0, seed_1)
    assert between_seeds.ci[0] > 0.01 and between_seeds.verdict == "tied"
    small_gain.save("a.json")
    low.save("b.json")
    assert "within the seed-to-seed spread" in run_cli("compare", "a.json", "b.json").stdout


def test_multi_seed_result_averages_merges_and_validates_its_seeds(small_benchmark):
    settings = {"noise": "global", "seed": 4}
    (result,) = run_models(small_benchmark, settings, seeds=3, folds=[0])
    (next_fold,) = run_models(small_benchmark, settings, seeds=3, folds=[1])
    (single_seed,) = run_models(small_benchmark, {**settings, "seed": 6})
    assert [run.provenance.seed for run in result.seeds] == [4, 5, 6]
    assert result.seeds[2].per_unit == single_seed.per_unit
    assert result.score.mean == pytest.approx(np.mean([run.score.mean for run in result.seeds]))
    assert result.score.ci[0] < bootstrap_mean(result.per_unit).ci[0] - 0.01
    assert compare_results(result, result).ci == (0, 0)
    merged = wormbench.merge([result, next_fold], partial=True)
    assert merged.per_unit == result.per_unit | next_fold.per_unit and len(merged.seeds) == 3

    result.save("r.json")
    assert Result.load("r.json").score == result.score
    record = result.to_dict()
    Path("r.json").write_text(json.dumps(record | {"seeds": record["seeds"][:2]}))
    with pytest.raises(WormbenchError, match="not the means of its seeds"):
        Result.load("r.json")
    with pytest.raises(WormbenchError, match="from 1 to 20"):
        run_models(small_benchmark, {}, seeds=0)


def test_seed_interval_matches_welch():
    first = [0.50, 0.53, 0.49]
    second = [0.40, 0.41, 0.45, 0.38]
    mean = np.mean(first) - np.mean(second)
    expected = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert widen_interval(mean, (mean, mean), first, second) == pytest.approx(tuple(expected))


def test_equal_models_with_several_seeds_are_rarely_significant():
    rng = np.random.default_rng(0)

    def make_result(gain=0):
        runs = []
        for seed in range(3):
            scores = gain + rng.normal(0, 0.01) + rng.normal(0, 0.005, 38)
            per_unit = {str(unit): float(score) for unit, score in enumerate(scores)}
            run = Result(
                task="forecast",
                model="m",
                benchmark=BenchmarkId("synthetic", False, "0"),
                score=bootstrap_mean(per_unit),
                status="checked",
                provenance=Provenance(seed=seed),
                per_unit=per_unit,
            )
            runs.append(run)
        return aggregate_seeds(runs)

    pairs = [(make_result(), make_result()) for _ in range(100)]
    assert sum(compare_results(*pair).verdict != "tied" for pair in pairs) <= 8
    unseeded_pairs = [
        [replace(result, seeds=[], provenance=Provenance()) for result in pair] for pair in pairs
    ]
    assert sum(compare_results(*pair).verdict != "tied" for pair in unseeded_pairs) > 50
    assert compare_results(make_result(0.08), make_result()).verdict == "better"


def test_secondary_measure_is_averaged_over_seeds():
    class RandomClassifier:
        def fit(self, train):
            self.rng = np.random.default_rng(train.seed)

        def predict(self, neurons):
            return self.rng.choice(classify.TYPES, len(neurons))

    result = classify.run(RandomClassifier, folds=[0], seeds=3, probes=False)
    f1 = [run.breakdown["measure"]["f1"]["mean"] for run in result.seeds]
    comparison = classify.compare(result, result.seeds[0], measure="f1")
    assert comparison.mean == pytest.approx(np.mean(f1) - f1[0]) and comparison.verdict == "tied"


def test_single_seed_threshold_grows_with_fewer_folds():
    reference = Result.load("baseline/gnn-connectome")
    higher_scores = {animal: score + 0.004 for animal, score in reference.per_unit.items()}
    improved = replace(reference, model="other", per_unit=higher_scores)
    assert compare_results(improved, reference).verdict == "better"
    by_fold = compute_differences(improved, reference, "fold").values()
    assert [difference.comparison.verdict for difference in by_fold] == ["tied"] * 5


def test_published_contrasts_keep_their_verdicts():
    for first, second, verdict in [
        ("published/gnn_connectome", "published/gnn_none", "better"),
        ("published/gnn_connectome", "published/gnn_geometry", "worse"),
        ("baseline/gnn-connectome", "baseline/gnn-none", "better"),
    ]:
        assert wormbench.compare(first, second).verdict == verdict
