"""`table`, `compare --by`, reports of several runs, and figures as files."""

import csv
import io
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import click
import numpy as np
import pytest
from helpers.support import make_scaled_predictions, run_cli, run_cli_error, run_cli_json

import wormbench
from wormbench import Result, WormbenchError
from wormbench.cli import app
from wormbench.console.output import show_comparison, show_result
from wormbench.core.results import load_benchmark_references, load_key_references
from wormbench.report import tables
from wormbench.report.comparison import compute_differences
from wormbench.report.plots import draw_head_map

REFERENCE_NAMES = ["baseline/ridge-connectome", "published/gnn_none", "baseline/persistence"]


def test_table_matches_compare_in_every_format():
    frame = wormbench.table(REFERENCE_NAMES)
    assert list(frame.model) == REFERENCE_NAMES
    assert np.isnan(frame.difference[0])
    for row, name in list(zip(frame.itertuples(), REFERENCE_NAMES, strict=True))[1:]:
        expected = wormbench.compare(name, REFERENCE_NAMES[0])
        assert (row.difference_ci_low, row.difference_ci_high) == expected.ci
        assert (row.score, row.verdict) == (Result.load(name).score.mean, expected.verdict)
    csv_text = run_cli("table", *REFERENCE_NAMES, "--format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(csv_text)))
    assert [float(row["score"]) for row in rows] == list(frame.score)
    table = wormbench.task("forecast").build_comparison_table(REFERENCE_NAMES)
    assert "| published/gnn_none | 0.5742 |" in table.to_markdown()
    assert r"published/gnn\_none & 0.5742 &" in table.to_latex()


def test_table_escapes_names_in_every_format():
    result = Result.load(REFERENCE_NAMES[0])
    table = wormbench.task("forecast").build_comparison_table(
        {"=1|<b>\n\\x_ 5% &": result, "[1]": result}
    )
    assert table.to_csv().splitlines()[1].startswith("'=1|<b> \\x_ 5% &,")
    assert r"| =1\|\<b\> \\x\_ 5% \& |" in table.to_markdown()
    assert (
        r"=1\textbar{}\textless{}b\textgreater{} \textbackslash{}x\_ 5\% \& &" in table.to_latex()
    )
    assert "\n{[}1] &" in table.to_latex()
    wormbench.write_report(table.results, "r.html")
    assert "<b>" not in Path("r.html").read_text("utf-8")


def test_table_disambiguates_labels_and_rejects_mixed_benchmarks(small_benchmark):
    first = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark, name="mine")
    second = replace(first, provenance=replace(first.provenance, settings={"width": 8}))
    assert list(wormbench.table([first, second, first]).model) == [
        "mine (1)",
        "mine (width=8)",
        "mine (3)",
    ]
    with pytest.raises(WormbenchError, match="different benchmarks"):
        wormbench.table([first, REFERENCE_NAMES[0]])
    assert len(wormbench.table([Result.load("baseline/mlp-spatial")], references=True)) == 2


def test_differences_by_neuron_and_animal_locate_a_change(small_benchmark):
    predictions = make_scaled_predictions(small_benchmark)
    without_one_neuron = {
        animal: np.where(np.arange(89) == 5, 0, values) for animal, values in predictions.items()
    }
    first = wormbench.score(predictions, small_benchmark)
    second = wormbench.score(without_one_neuron, small_benchmark)
    by_neuron = compute_differences(first, second, "neuron")
    changed_neurons = [neuron for neuron, row in by_neuron.items() if row.difference]
    assert changed_neurons == [small_benchmark.neurons[5]]
    for animal, row in compute_differences(first, second, "animal").items():
        assert row.difference == first.per_unit[animal] - second.per_unit[animal]
    with pytest.raises(WormbenchError, match="have no condition"):
        compute_differences(first, second, "condition")


def test_compare_by_condition_uses_each_conditions_animals():
    rows = run_cli_json("compare", *REFERENCE_NAMES[:2], "--by", "condition")["by"]
    animal_counts = {condition: row["comparison"]["n"] for condition, row in rows.items()}
    assert animal_counts == {"baseline": 20, "heat": 18}
    ridge = Result.load(REFERENCE_NAMES[0])
    assert rows["heat"]["a"] == pytest.approx(ridge.breakdown["condition"]["heat"]["r2"])
    assert "no scores by neuron" in run_cli_error("compare", *REFERENCE_NAMES[:2], "--by", "neuron")


def test_reference_table_lists_key_or_all_references():
    result = Result.load("baseline/ridge-none")
    references = load_benchmark_references("forecast", result.benchmark.digest)
    best = max(references, key=lambda name: references[name].score.mean)
    expected = [best, "published/gnn_geometry", "baseline/ridge-connectome", "baseline/persistence"]
    assert list(load_key_references("forecast", result.benchmark.digest)) == expected
    assert [row[0] for row in tables.build_reference_table(result, "key").rows] == expected
    assert len(tables.build_reference_table(result, "all").rows) == len(references)


def test_terminal_shows_parameters_of_titles_and_verdicts_as_flags(capsys):
    result = Result.load("baseline/ridge-none")
    comparison = replace(wormbench.compare(result, result), seed_spread=0.01)
    assert "`seeds=3`" in tables.format_verdict("A", "B", comparison, "forecast")
    with click.Context(app):
        show_result(result, None, as_json=False, references="key")
        show_comparison("R²", result, result, comparison, as_json=False)
    output = capsys.readouterr().out
    assert "(--all-references shows the rest)" in output
    assert "Run with --seeds 3." in output


def test_run_on_several_graphs_writes_a_report_and_figures(small_dataset_path):
    options = "--graph none --graph connectome --folds 0 --no-probes --report r.html --figures pdf"
    run_cli("run", "ridge", "--data", small_dataset_path, *options.split())
    page = Path("r.html").read_text("utf-8")
    assert "Head map of ridge (connectome) minus ridge (none)" in page
    assert "<image" not in page
    assert [path.read_bytes()[:5] for path in Path("pdf").iterdir()] == [b"%PDF-"] * 3
    paths = wormbench.save_figures(REFERENCE_NAMES[0], "svg", "svg")
    assert any("head-map" in path.name for path in paths)
    assert all(ElementTree.parse(path).getroot().tag.endswith("svg") for path in paths)


def test_head_map_draws_head_neurons_at_their_positions():
    values = {"I1L": 1.0, "AVAL": 0.5, "AVAR": -0.5, "PLML": 9.0}
    (points,) = draw_head_map(values, "gain").collections
    nose, left, right = points.get_offsets()
    assert list(points.get_array()) == [1, 0.5, -0.5]
    assert nose[0] < left[0] == pytest.approx(right[0], abs=1)
    assert left[1] > right[1] + 10
    assert draw_head_map({"PLML": 1.0}, "gain") is None
