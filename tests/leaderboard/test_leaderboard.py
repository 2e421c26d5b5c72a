"""The leaderboard's store, its rows and the `board` commands."""

import csv
import io
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import (
    COMMAND,
    ROOT,
    make_scaled_predictions,
    run_cli,
    run_cli_error,
    run_cli_json,
)

import wormbench
from wormbench import Result, WormbenchError
from wormbench.core.results import GraphId, Provenance
from wormbench.leaderboard.ranking import Ranking
from wormbench.leaderboard.rows import build_leaderboard_rows
from wormbench.leaderboard.store import Leaderboard
from wormbench.leaderboard.tables import format_leaderboard_csv, load_reference_entries

STORED_DIRECTORY = ROOT / "tests/stored/format1"


@pytest.fixture
def result(small_benchmark):
    return wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)


def get_standings(entries):
    return Ranking(entries).get_standings()


def score_scaled_predictions(benchmark, factor):
    return wormbench.score(make_scaled_predictions(benchmark, factor), benchmark)


def test_board_list_ranks_groups_separately_or_together(small_benchmark, result):
    rng = np.random.default_rng(0)
    jittered = {
        animal: values + 1e-3 * rng.normal(size=values.shape)
        for animal, values in make_scaled_predictions(small_benchmark).items()
    }
    leaked = {animal.id: np.roll(animal.x, -4, 0) for animal in small_benchmark.animals}
    first_fold = {animal.id: animal.x for animal in small_benchmark.split(0)[1]}
    results = {
        "upload": result,
        "jittered": wormbench.score(jittered, small_benchmark),
        "worst": score_scaled_predictions(small_benchmark, 0.1),
        "verified": replace(score_scaled_predictions(small_benchmark, 0.4), status="verified"),
        "behaviour": replace(result, status="verified", provenance=Provenance(behaviour=["speed"])),
        "leaked": wormbench.score(leaked, small_benchmark),
        "partial": wormbench.score(first_fold, small_benchmark, partial=True),
    }
    board = Leaderboard("leaderboard")
    for name in results:
        board.add(results[name], name, "a model")

    def get_ranks(*flags):
        records = run_cli_json(
            "board", "list", "--task", "forecast", "--dataset", small_benchmark.name, *flags
        )
        assert all(record["result"] == results[record["name"]].to_dict() for record in records)
        return {record["name"]: record["rank"] for record in records}

    common_ranks = {"upload": 1, "jittered": 1, "behaviour": 1, "leaked": None, "partial": None}
    assert get_ranks() == common_ranks | {"verified": 1, "worst": 4}
    assert get_ranks("--together") == common_ranks | {"verified": 3, "worst": 4}
    assert small_benchmark.name in run_cli_error("board", "list", "--dataset", "other")
    assert "no task named" in run_cli_error("board", "list", "--task", "other")


def test_main_row_is_never_a_shuffle_and_named_entries_have_separate_rows(small_benchmark, result):
    board = Leaderboard("board")
    scores = {}
    for name, graph, seed, factor in [
        ("Model", "connectome", 0, 0.4),
        ("Second seed", "connectome", 1, 0.5),
        ("Model (none)", "none", 0, 0.1),
        ("Model (shuffled:0)", "shuffled:0", 0, 0.6),
        ("Model (shuffled:1)", "shuffled:1", 0, 0.3),
        ("Model (shuffled:0:gap)", "shuffled:0:gap", 0, 0.2),
    ]:
        provenance = Provenance(code="same", seed=seed, graph=GraphId(graph, "", graph))
        run_result = score_scaled_predictions(small_benchmark, factor)
        scores[graph, seed] = run_result.score.mean
        board.add(replace(run_result, status="verified", provenance=provenance), name, "x")
    for name in ("upload 1", "upload 2"):
        board.add(result, name, "x")
    rows = {
        row.standing.entry.name: row
        for row in build_leaderboard_rows(get_standings(board.read_entries()))
    }
    variant_counts = {name: len(row.variants) for name, row in rows.items()}
    assert variant_counts == {"Second seed": 0, "Model": 4, "upload 1": 0, "upload 2": 0}
    shuffle_mean = (scores["shuffled:0", 0] + scores["shuffled:1", 0]) / 2
    expected = {
        "no edges": scores["connectome", 0] - scores["none", 0],
        "2 shuffles": scores["connectome", 0] - shuffle_mean,
    }
    gains = {control: comparison.mean for control, comparison in rows["Model"].wiring.items()}
    assert gains == pytest.approx(expected)


def test_row_without_a_control_uses_a_variants_wiring_comparison():
    runs = ("ridge-connectome", "adaptive-connectome", "adaptive-connectome-fast")
    names = [f"baseline/{run}" for run in (*runs, "adaptive-none-fast")]
    entries = [entry for entry in load_reference_entries("forecast") if entry.name in names]
    adaptive, ridge = build_leaderboard_rows(get_standings(entries))
    assert adaptive.standing.entry.name == names[1] and not ridge.wiring
    expected = wormbench.compare(names[2], names[3])
    assert adaptive.wiring == {"no edges, as Adaptive (connectome, preset=fast)": expected}


def test_names_are_unique_per_board_including_legacy_entries(result):
    shutil.copytree(STORED_DIRECTORY / "board", "leaderboard")
    board = Leaderboard("leaderboard")
    with pytest.raises(WormbenchError, match="is taken"):
        board.add(Result.load(STORED_DIRECTORY / "result.json"), "persistence", "again")
    board.add(Result.load(STORED_DIRECTORY / "classify.json"), "Persistence", "of another task")
    board.add(result, "Persistence", "on other data")
    assert "--task or --dataset" in run_cli_error("board", "remove", "Persistence")
    run_cli("board", "remove", "Persistence", "--task", "classify")
    legacy_digest = json.loads((STORED_DIRECTORY / "result.json").read_text())["benchmark"][
        "digest"
    ]
    run_cli("board", "remove", "Persistence", "--dataset", legacy_digest[:8])
    assert [entry.description for entry in board.read_entries()] == ["on other data"]


@pytest.mark.parametrize("link", ["javascript:alert(1)", "example.org/model", "https://a b"])
def test_code_link_must_be_an_http_url(result, link):
    with pytest.raises(WormbenchError, match="https://"):
        Leaderboard("board").add(result, "Mine", "x", code=link)


@pytest.mark.parametrize(
    "name",
    ["My model", " my  MODEL", "\uff2dy model", "published/x", "../x", "", "a\x00", "a" * 61],
)
def test_duplicate_or_invalid_name_is_rejected(result, name):
    board = Leaderboard("board")
    board.add(result, "My model", "the first")
    with pytest.raises(WormbenchError):
        board.add(result, name, "the second")
    assert [entry.description for entry in board.read_entries()] == ["the first"]


def test_concurrent_adds_lose_no_entry_and_remove_deletes_one(result):
    replace(result, status="verified").save("r.json")
    command = [COMMAND, "board", "add", "r.json", "--description", "mine", "--name"]
    processes = [
        subprocess.Popen([*command, name]) for name in ("a", "b", "c", "same", "same", "same")
    ]
    assert sorted(process.wait() for process in processes) == [0, 0, 0, 0, 2, 2]
    run_cli("board", "remove", "B")
    assert "no entry" in run_cli_error("board", "remove", "B")
    entries = Leaderboard("leaderboard").read_entries()
    assert {(entry.name, entry.result.status) for entry in entries} == {
        (name, "verified") for name in ("a", "c", "same")
    }
    assert "SIMULATED" in run_cli("board", "list").stdout


def test_corrupt_file_and_failed_write_affect_no_other_entry(result, monkeypatch, caplog):
    board = Leaderboard("board")
    board.add(result, "truncated", "x")
    (truncated_path,) = Path("board").glob("*.json")
    truncated_path.write_text(truncated_path.read_text()[:200])
    Path("board/other.json").write_text('{"format": 1, "name": 3}')
    board.add(result, "intact", "x")

    def raise_disk_full(descriptor):
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk"):
        patch.setattr("os.fsync", raise_disk_full)
        board.add(result, "retried", "x")
    assert [entry.result for entry in board.read_entries()] == [result]
    assert truncated_path.exists() and truncated_path.name in caplog.text
    assert board.add(result, "retried", "x").name == "retried"


def test_csv_export_escapes_formulas(result):
    board = Leaderboard("board")
    board.add(result, "=1+1", '@SUM(A1), "x";=2')
    csv_text = format_leaderboard_csv(get_standings(board.read_entries()))
    (row,) = csv.DictReader(io.StringIO(csv_text))
    assert (row["name"], row["description"]) == ("'=1+1", "'@SUM(A1), \"x\";'=2")
    assert float(row["score"]) == result.score.mean
