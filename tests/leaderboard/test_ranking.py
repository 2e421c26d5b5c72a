"""Ranks, against a direct transcription of their definition."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.support import make_scaled_predictions, run_cli
from hypothesis import given
from hypothesis import strategies as st

import wormbench
from wormbench import Result
from wormbench.cli import app
from wormbench.core.results import BenchmarkId, Provenance, compute_overall_score, load_references
from wormbench.core.significance import compare_results
from wormbench.core.stats import compute_expansion_factor
from wormbench.core.task_registry import find_task
from wormbench.leaderboard.plausibility import explain_implausible_result
from wormbench.leaderboard.ranking import UNRANKED_GROUP, Ranking
from wormbench.leaderboard.rows import build_leaderboard_rows, label_entries
from wormbench.leaderboard.store import Entry
from wormbench.leaderboard.tables import (
    build_leaderboard_tables,
    format_leaderboard_csv,
    format_leaderboard_json,
    load_reference_entries,
)

BEST_REFERENCES = {
    "forecast": "baseline/adaptive-connectome-large",
    "infer": "baseline/gp-connectome",
    "classify": "baseline/auto-spatial+anatomy+degrees",
}


def make_result(values, task="forecast", status="checked", **fields):
    result = Result(
        task=task,
        model="model",
        benchmark=BenchmarkId("simulated", False, "simulated"),
        score=None,
        status=status,
        per_unit={f"unit{index}": float(value) for index, value in enumerate(values)},
        breakdown={"fold": {str(fold): {} for fold in range(5)}},
        **fields,
    )
    return replace(result, score=compute_overall_score(result))


def make_upload(reference, per_unit, name="upload", listed=None):
    result = replace(reference, per_unit=per_unit, status="self-reported", provenance=Provenance())
    result = replace(result, score=compute_overall_score(result))
    return Entry(name=name, description="x", listed=listed, result=result)


def make_entries(results):
    return [
        Entry(name=f"entry {index}", description="x", listed="2027-01-01", result=result)
        for index, result in enumerate(results)
    ]


def load_official_board(task):
    best = load_references(task)[BEST_REFERENCES[task]]
    entries = [
        entry for entry in load_reference_entries(task) if entry.result.benchmark == best.benchmark
    ]
    return best, entries


def compute_ranks(entries):
    ranking = Ranking(entries)
    return [ranking.get_standing(entry, together=True).rank for entry in entries]


def compute_expected_ranks(results):
    wins = np.array([[compare_results(a, b).verdict == "better" for b in results] for a in results])
    scores = np.array([result.score.mean for result in results])
    return [1 + wins[:, scores >= score - 1e-6].any(axis=1).sum() for score in scores]


@pytest.mark.parametrize("task", BEST_REFERENCES)
def test_reference_ranks_follow_compare_and_a_copy_has_the_same_rank(task):
    entries = load_official_board(task)[1][-25:]
    entries.append(replace(entries[3], name="a copy"))
    ranks = compute_ranks(entries)
    assert ranks == compute_expected_ranks([entry.result for entry in entries])
    assert ranks[-1] == ranks[3]


@given(st.sampled_from(["forecast", "classify"]), st.sampled_from([12, 38]), st.integers(0, 2**32))
def test_ranks_follow_compare_and_never_contradict_the_scores(task, unit_count, seed):
    """Cover near-ties, every kind of seed, and huge, equal and incomplete records."""
    rng = np.random.default_rng(seed)
    base = rng.normal(size=unit_count)
    noise = rng.choice([1e-6, 0.003, 0.05])
    weights = {f"unit{index}": int(rng.integers(1, 9)) for index in range(unit_count)}
    fields = {"task": task, "weights": weights if task == "classify" else {}}

    def draw_values():
        return base + noise * (rng.normal() + rng.standard_t(3, unit_count))

    results = [
        make_result(draw_values(), provenance=Provenance(seed=seed, code=str(index)), **fields)
        for index, seed in enumerate([None, None, None, 0, 0, 1])
    ]
    runs = draw_values() + noise * rng.normal(0, 0.2, (3, 1))
    seeds = [make_result(run, **fields) for run in runs]
    results += [
        make_result(runs.mean(axis=0), seeds=seeds, **fields),
        results[0],
        make_result(-1e60 * rng.random(unit_count), **fields),
        make_result(draw_values()[:7], **fields),
    ]
    ranks = compute_ranks(make_entries(results))
    negated_scores = [-result.score.mean for result in results]
    assert [rank for _, rank in sorted(zip(negated_scores, ranks, strict=True))] == sorted(ranks)
    # The incomplete record is compared on its own units, which may contradict its score.
    assert compute_ranks(make_entries(results[:-1])) == compute_expected_ranks(results[:-1])


@pytest.mark.parametrize("unit_count", [10, 38])
def test_ranks_change_exactly_where_the_verdict_does(unit_count):
    zero = make_result(np.zeros(unit_count))
    noise = np.random.default_rng(0).normal(size=unit_count)
    low, high = compare_results(make_result(noise), zero).ci
    threshold = 1e-6 - low + (compute_expansion_factor(unit_count) - 1) * (high - low) / 2
    ranks = [
        compute_ranks(make_entries([zero, make_result(noise + threshold + step)]))[0]
        for step in (-1e-2, -1e-8, 1e-8, 1e-2)
    ]
    assert ranks == [1, 1, 2, 2]


def test_a_result_that_diverges_on_one_animal_ranks_below_every_higher_score():
    _, entries = load_official_board("forecast")
    gnn = load_references("forecast")["published/gnn_connectome"]
    upload = make_upload(gnn, gnn.per_unit | {min(gnn.per_unit): -465.0})
    assert compare_results(upload.result, gnn).verdict == "tied"
    assert Ranking(entries).get_standing(upload).rank >= max(compute_ranks(entries)) > 30


def test_an_upload_has_one_rank_before_and_after_listing_and_moves_no_checked_entry():
    _, entries = load_official_board("forecast")
    rng = np.random.default_rng(0)
    ridge = load_references("forecast")["baseline/ridge-connectome"]
    checked_ranks = [standing.rank for standing in Ranking(entries).get_standings()]
    upload_ranks = []
    for index, gain in enumerate([0.0, 0.09, 0.015, 0.016, -0.2]):
        per_unit = {unit: r2 + rng.normal(gain, 0.01) for unit, r2 in ridge.per_unit.items()}
        upload = make_upload(ridge, per_unit, f"upload {index}")
        before = Ranking(entries).get_standing(upload)
        entries.append(replace(upload, listed="2027-01-01"))
        for together in (False, True):
            standings = Ranking(entries).get_standings(together)
            (after,) = (standing for standing in standings if standing.entry is entries[-1])
            assert (after.rank, after.ranked_count) == (before.rank, len(entries))
        assert before.ranked_count == len(entries)
        upload_ranks.append(before.rank)
    assert upload_ranks[0] > 20 and upload_ranks[1] == 1
    standings = Ranking(entries).get_standings()[: len(checked_ranks)]
    assert [standing.rank for standing in standings] == checked_ranks


@pytest.mark.parametrize(
    ("task", "score", "rank"),
    [
        ("infer", 0.334, None),
        ("infer", 0.2, 1),
        ("classify", 290 / 300, None),
        ("classify", 245 / 300, 1),
        ("forecast", 0.7, None),
        ("forecast", 0.68, 1),
    ],
)
def test_an_implausible_upload_has_no_rank_until_its_model_is_run(task, score, rank):
    best, entries = load_official_board(task)
    gain = score - best.score.mean
    upload = make_upload(best, {unit: value + gain for unit, value in best.per_unit.items()})
    standing = Ranking(entries).get_standing(upload)
    assert standing.rank == rank
    assert ("until its model has been run" in standing.unranked_reason) == (rank is None)
    assert (standing.group == UNRANKED_GROUP) == (rank is None)
    assert explain_implausible_result(upload.result) == standing.unranked_reason
    checked = replace(upload, result=replace(upload.result, status="checked"))
    assert Ranking([*entries, checked]).get_standing(checked).rank == 1
    assert explain_implausible_result(checked.result) == ""


def test_score_warns_of_an_implausible_file_and_leaves_its_record_unchanged(
    small_benchmark, small_dataset_path, monkeypatch
):
    reference = wormbench.score(make_scaled_predictions(small_benchmark, 0.1), small_benchmark)
    references = {"published/weak": lambda: replace(reference, status="published")}
    monkeypatch.setattr(type(find_task("forecast")), "get_published_results", lambda _: references)

    def run_score(factor):
        np.savez("predictions.npz", **make_scaled_predictions(small_benchmark, factor))
        arguments = ["score", "predictions.npz", "--data", str(small_dataset_path), "--json"]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert run_score(0.1).stderr == ""
    outcome = run_score(0.7)
    assert "implausibly far above the best checked entry (published/weak" in outcome.stderr
    record = json.loads(outcome.stdout)
    assert record["status"] == "self-reported"
    assert not any("implausibly" in note for note in record["notes"])


def test_board_add_prints_the_store_and_why_an_upload_has_no_rank(tmp_path):
    best, _ = load_official_board("infer")
    per_unit = {unit: value + 0.2 for unit, value in best.per_unit.items()}
    make_upload(best, per_unit).result.save("upload.json")
    command = ["board", "add", "upload.json", "--description", "x", "--store", tmp_path / "store"]
    add_output = run_cli(*command, "--name", "One").stdout
    assert f"in a new store {tmp_path / 'store'}." in add_output and "has been run" in add_output
    assert f"in the store {tmp_path / 'store'}." in run_cli(*command, "--name", "Two").stdout
    list_output = run_cli("board", "list", "--task", "infer", "--store", tmp_path / "store").stdout
    assert "One, Two: A self-reported score over 0.2686" in list_output


def test_with_five_units_entries_are_sorted_by_score_and_have_no_rank():
    entries = make_entries(make_result(np.arange(5) / 100 + gain) for gain in (0.2, 0.5, 0.3))
    standings = Ranking(entries).get_standings()
    assert [standing.entry.name[-1] for standing in standings] == ["1", "2", "0"]
    assert [row["rank"] for row in json.loads(format_leaderboard_json(standings))] == [None] * 3
    assert [
        row["rank"] for row in csv.DictReader(io.StringIO(format_leaderboard_csv(standings)))
    ] == [""] * 3
    (table,) = build_leaderboard_tables(standings)
    assert [row[0] for row in table.rows] == [""] * 3 and "too few animals" in table.notes[0]


def test_titles_are_unique_and_an_upload_never_changes_a_references():
    best, entries = load_official_board("forecast")
    before = {name: label.full_name for name, label in label_entries(entries).items()}
    assert before["published/persistence"] == "Persistence (published)"
    uploads = [
        make_upload(best, best.per_unit, title, "2027-01-01")
        for title in [*set(before.values()), "persistence", "Persistence (self-reported)"]
    ]
    after = {name: label.full_name for name, label in label_entries(entries + uploads).items()}
    assert len({title.casefold() for title in after.values()}) == len(entries) + len(uploads)
    assert before.items() <= after.items()


def test_two_named_runs_of_one_model_have_a_row_each():
    entries = make_entries([wormbench.references()["baseline/ridge-connectome"]] * 2)
    rows = build_leaderboard_rows(Ranking(entries).get_standings())
    assert [(row.label.title, row.variants) for row in rows] == [("entry 0", []), ("entry 1", [])]
