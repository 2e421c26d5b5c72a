"""The installed command reproduces the published scores from the real recordings."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import run_cli, run_cli_json

import wormbench
from wormbench.core.results import load_benchmark_references
from wormbench.core.stats import bootstrap_mean
from wormbench.tasks.forecast.results import get_published_scores
from wormbench.worms import registry
from wormbench.worms.variants import build_causal_variant

OFFICIAL_DIGEST = "47cf1ec0c7a761487ab959a95a1a023bcdbc1b055408cbe0b7185e5f3c12d23d"


def test_frozen_digests_are_unchanged():
    assert registry.compute_split_digest() == (
        "00c8252e8ec05a79bc09e88907f162b9fe1fbff8a82bd7421cd1ad7cf2d972ac"
    )
    assert registry.get_official_dataset().digest == OFFICIAL_DIGEST


def test_build_and_its_export_are_official(shared):
    summary = run_cli_json("data", "build", "--from", shared / "forecast/recordings")
    assert summary["official"] is True
    assert (summary["digest"], summary["animals"]) == (OFFICIAL_DIGEST, 38)
    run_cli("data", "export", "export")
    Path("export/benchmark_meta.json").write_text('{"h": 4}')  # the study's file has other keys
    rebuild = run_cli("data", "build", "--from", "export/benchmark.npz", "--out", "again")
    assert "this is the official benchmark" in rebuild.stdout


def test_persistence_matches_every_published_animal(shared, official_dataset_path):
    result = run_cli_json("run", "persistence", "--data", official_dataset_path)
    assert result["score"]["mean"] == pytest.approx(0.428330, abs=5e-7)
    assert result["status"] == "checked"
    assert result["comparisons"]["published/persistence"]["verdict"] == "tied"
    with (shared / "forecast/published-scores.csv").open() as table:
        for row in csv.DictReader(table):
            animal_row = result["breakdown"]["animal"][row["animal"]]
            assert (animal_row["fold"], animal_row["n"]) == (int(row["fold"]), int(row["n"]))
            assert animal_row["r2"] == pytest.approx(float(row["persistence"]), abs=1e-7)
            for name in list(row)[3:]:
                published_scores = get_published_scores(OFFICIAL_DIGEST)[f"published/{name}"]
                assert published_scores[row["animal"]] == float(row[name])


@pytest.mark.parametrize(
    ("graph", "expected", "published"),
    [("none", 0.5509, 0.550876), ("connectome", 0.5629, 0.562937)],
)
def test_ridge_score_is_equal_in_every_interface(
    official_benchmark, official_dataset_path, graph, expected, published
):
    import evaluate

    cli_run = run_cli_json(
        "run", "ridge", "--graph", graph, "--data", official_dataset_path, "--out", "ridge.npz"
    )
    assert round(cli_run["score"]["mean"], 4) == expected
    cli_score = run_cli_json("score", "ridge.npz", "--data", official_dataset_path)
    assert cli_score["per_unit"] == cli_run["per_unit"]
    forecasts = dict(np.load("ridge.npz"))
    result = wormbench.score(forecasts, official_benchmark)
    assert result.per_unit == cli_run["per_unit"]
    assert (result.status, result.notes) == ("self-reported", [])

    def compute_metric(first_row):
        metric = evaluate.load(wormbench.metric_path())
        for animal in official_benchmark.animals:
            filled = np.where(np.isnan(forecasts[animal.id]), animal.x, forecasts[animal.id])
            rows = slice(first_row, len(animal.x) - 4)
            metric.add(
                prediction=filled[rows],
                reference=animal.x[4:][rows],
                mask=animal.scored(4)[rows],
                animal=animal.id,
            )
        return metric.compute()

    metric_scores = compute_metric(0)
    assert metric_scores["per_animal"] == pytest.approx(result.per_unit, abs=1e-10)
    interval = (metric_scores["ci_low"], metric_scores["ci_high"])
    assert interval == pytest.approx(result.score.ci, abs=1e-10)
    assert compute_metric(4)["r2"] == pytest.approx(published, abs=2e-5)  # the study skips 4 rows


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gnn_geometry", (0.579869, 0.564822, 0.595172)),
        ("gnn_connectome", (0.577612, 0.562249, 0.593641)),
        ("gnn_none", (0.574218, 0.558649, 0.590239)),
        ("gnn_full", (-0.168528, -0.246608, -0.098033)),
    ],
)
def test_published_intervals_are_reproduced(name, expected):
    score = wormbench.references()[f"published/{name}"].score
    assert (score.mean, *score.ci) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected", "verdict"),
    [
        ("gnn_shuffled_mean", (0.000145, -0.000676, 0.000900), "tied"),
        ("gnn_geometry", (-0.002256, -0.003577, -0.000750), "worse"),
        ("gnn_none", (0.003395, 0.001727, 0.005075), "better"),
    ],
)
def test_published_contrasts_need_no_data(name, expected, verdict):
    comparison = run_cli_json("compare", "published/gnn_connectome", f"published/{name}")
    assert (comparison["mean"], *comparison["ci"]) == pytest.approx(expected, abs=1e-6)
    assert comparison["verdict"] == verdict


def test_baseline_intervals_follow_from_per_animal_scores():
    records = load_benchmark_references("forecast", OFFICIAL_DIGEST)
    assert "baseline/ridge-connectome" in records
    for name, record in records.items():
        if not name.startswith("baseline/"):
            continue
        assert record.benchmark.digest == OFFICIAL_DIGEST and not record.partial
        assert record.status in ("checked", "verified")
        assert bootstrap_mean(record.per_unit).ci == pytest.approx(record.score.ci, abs=1e-12)


def test_causal_variant_identity_ignores_rounding_error(official_benchmark):
    variant = build_causal_variant(official_benchmark)
    first, *remaining = variant.animals
    rounded = replace(variant, animals=(replace(first, x=np.nextafter(first.x, 0)), *remaining))
    assert rounded.identity == variant.identity and variant.digest.startswith("7cbe061752324a1d")
    reversed_variant = replace(
        variant, animals=(replace(first, x=first.x[::-1].copy()), *remaining)
    )
    assert reversed_variant.digest != variant.digest and not variant.official


SWAPPED_COLUMNS = [*range(12), 13, 12, *range(14, 89)]  # AVAL and AVAR, which are correlated
CHANGES = {
    "two labels swapped": lambda animal: replace(
        animal, x=animal.x[:, SWAPPED_COLUMNS], mask=animal.mask[:, SWAPPED_COLUMNS]
    ),
    "scaled": lambda animal: replace(animal, x=2 * animal.x),
    "negated": lambda animal: replace(animal, x=-animal.x),
    "frame removed": lambda animal: replace(animal, x=animal.x[1:], mask=animal.mask[1:]),
    "another fold": lambda animal: replace(animal, fold=(animal.fold + 1) % 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_animal_makes_the_benchmark_unofficial(official_benchmark, change):
    changed = replace(
        official_benchmark,
        animals=(CHANGES[change](official_benchmark.animals[0]), *official_benchmark.animals[1:]),
    )
    assert not changed.official and changed.digest != OFFICIAL_DIGEST
    predictions = {animal.id: animal.x for animal in changed.animals}
    assert wormbench.score(predictions, changed).comparisons == {}


def test_nan_on_high_error_entries_does_not_raise_the_score(official_benchmark):
    forecasts = {}
    for animal in official_benchmark.animals:
        error = np.abs(animal.x - np.roll(animal.x, -4, axis=0))
        forecasts[animal.id] = np.where(error > np.median(error[animal.mask]), np.nan, animal.x)
    result = wormbench.score(forecasts, official_benchmark)
    assert result.score.mean == pytest.approx(0.428330, abs=5e-7)
    assert result.filled > 2_000_000
