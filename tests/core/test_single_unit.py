"""One scored unit gives a score, and no interval."""

import json
from dataclasses import replace
from pathlib import Path

import evaluate
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers.support import make_scaled_predictions, make_wide_table, run_cli

import wormbench
from wormbench import Result, WormbenchError, rollout
from wormbench.core.stats import Score, compare_paired
from wormbench.report import plots
from wormbench.tasks.rollout.writer import build_release


def collect_intervals(text):
    """Return the value of every `ci` key in a JSON document."""
    intervals = []

    def visit_object(row):
        if "ci" in row:
            intervals.append(row["ci"])

    json.loads(text, object_hook=visit_object)
    return intervals


def test_single_sequence_has_no_interval_in_any_output():
    pq.write_table(make_wide_table((1000,) * 3), "t.parquet")
    release = build_release("t.parquet", Path("wormbench-rollout"))
    np.savez("f.npz", np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1)))
    output = run_cli("rollout", "score", "f.npz", "--result", "r.json", "--report", "r.html").stdout
    intervals = collect_intervals(Path("r.json").read_text())
    assert len(intervals) > 20 and not any(intervals) and "95% interval undefined" in output
    assert Result.load("r.json") == rollout.score("f.npz")
    assert "too few" in run_cli("rollout", "compare", "r.json", "f.npz").stdout
    metric = evaluate.load(wormbench.metric_path("rollout_skill"))
    targets = release.normalise(release.evaluated_rollouts)
    scores = metric.compute(predictions=targets / 2, references=targets, sequence=[1])
    assert (scores["r2"], scores["ci_low"], scores["ci_high"]) == (pytest.approx(0.75), None, None)


def test_single_animal_has_no_interval_and_zero_width_records_load(small_benchmark):
    animal = small_benchmark.animals[0]
    result = wormbench.score({animal.id: animal.x / 2}, replace(small_benchmark, animals=(animal,)))
    comparison = compare_paired(result.per_unit, {animal.id: -1})
    assert (result.score.ci, comparison.ci, comparison.verdict) == (None, None, "too few")
    assert "<svg" in plots.render_score_plot({"a": result.score})
    assert "<svg" in plots.render_forest_plot({"a": comparison})
    zero_width = replace(result, score=Score(result.score.mean, (result.score.mean,) * 2))
    zero_width.save("zero_width.json")
    assert Result.load("zero_width.json") == zero_width


def test_record_of_several_animals_without_an_interval_is_rejected(small_benchmark):
    result = wormbench.score(make_scaled_predictions(small_benchmark, 0.5), small_benchmark)
    replace(result, score=Score(result.score.mean, None)).save("r.json")
    with pytest.raises(WormbenchError, match="edited"):
        Result.load("r.json")
