"""A comparison has one verdict, and two distinct labels, in every output format."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers.support import run_cli, run_cli_json

import wormbench
from wormbench import Result
from wormbench.core.results import compute_overall_score
from wormbench.report.tables import label_results

PRESETS = ["baseline/adaptive-connectome-large", "baseline/adaptive-connectome-fast"]


def select_animals(name, animal_count):
    result = Result.load(name)
    result = replace(result, per_unit=dict(list(result.per_unit.items())[:animal_count]))
    return replace(result, score=compute_overall_score(result))


@pytest.mark.parametrize(("animal_count", "expected"), [(5, "too few"), (6, "better")])
def test_every_format_has_the_same_verdict(animal_count, expected):
    names = ["baseline/persistence", "baseline/ridge-connectome"]
    results = [select_animals(name, animal_count) for name in names]
    table = wormbench.task("forecast").build_comparison_table(results)
    assert wormbench.compare(results[1], results[0]).verdict == expected
    assert table.to_records()[1]["verdict"] == expected
    assert list(csv.DictReader(io.StringIO(table.to_csv())))[1]["verdict"] == expected
    assert table.to_table().rows[1][-2] == expected
    assert f"| {expected} |" in table.to_markdown() and f"& {expected} &" in table.to_latex()


def test_stored_win_on_five_animals_loads_as_too_few():
    document = Result.load("baseline/ridge-connectome").to_dict()
    assert document["comparisons"]["published/persistence"]["verdict"] == "better"
    document["comparisons"]["published/persistence"]["n"] = 5
    Path("old.json").write_text(json.dumps(document))
    assert Result.load("old.json").comparisons["published/persistence"].verdict == "too few"


def test_compare_labels_two_presets_distinctly():
    large, fast = (f"adaptive (connectome) (preset={preset})" for preset in ("large", "fast"))
    assert f"{large} is better than {fast}:" in run_cli("compare", *PRESETS).stdout
    comparison = run_cli_json("compare", *PRESETS)
    assert (comparison["a"]["model"], comparison["b"]["model"]) == (large, fast)


def test_labels_are_unique_if_a_name_has_a_number_suffix():
    results = [Result.load("baseline/persistence")] * 3
    assert len(set(label_results(results, ["a", "a", "a (1)"]))) == 3
