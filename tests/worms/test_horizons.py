"""Other horizons, set on loading a dataset or on building it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.support import compute_oracle_r2, make_scaled_predictions, run_cli_error, run_cli_json

import wormbench
from wormbench import Result, WormbenchError
from wormbench.core.results import load_key_references
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.pipeline import build_benchmark
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.sources.recording import Recording
from wormbench.worms.storage import writer
from wormbench.worms.variants import change_horizon


def test_run_score_and_load_agree_with_a_build_and_an_oracle(small_benchmark, small_dataset_path):
    expected = {
        animal.id: compute_oracle_r2(animal.x, animal.x, animal.mask, horizon=8)
        for animal in small_benchmark.animals
    }
    np.savez("p.npz", **make_scaled_predictions(small_benchmark, 1))
    score_result = run_cli_json("score", "p.npz", "--data", small_dataset_path, "--horizon", 8)
    run_result = wormbench.run("persistence", small_benchmark, horizon=8, folds=[0], probes=False)
    assert score_result["per_unit"] == pytest.approx(expected)
    assert run_result.per_unit.items() <= score_result["per_unit"].items()
    assert wormbench.score("p.npz", small_benchmark, horizon=8).per_unit == score_result["per_unit"]
    built_benchmark = build_benchmark("simulated", BuildConfig(horizon=8), animals=10, frames=300)
    assert (
        run_result.benchmark.digest
        == wormbench.load(small_dataset_path, horizon=8).digest
        == built_benchmark.digest
    )
    with pytest.raises(WormbenchError, match="different benchmarks"):
        wormbench.compare(run_result, wormbench.score("p.npz", small_benchmark))


def test_horizon_must_fit_the_recordings(small_benchmark, small_dataset_path):
    assert "allows 1 to 298" in run_cli_error(
        "run", "ridge", "--data", small_dataset_path, "--horizon", 0
    )
    two_session_animal = replace(
        small_benchmark.animals[0], sessions={"1": (0, 100), "2": (120, 300)}
    )
    with pytest.raises(WormbenchError, match="allows 1 to 20"):
        change_horizon(
            replace(small_benchmark, animals=(two_session_animal, *small_benchmark.animals[1:])), 21
        )


def test_builds_that_differ_in_their_last_bits_share_a_horizons_references(official_benchmark):
    perturbed = replace(
        official_benchmark,
        animals=tuple(
            replace(animal, x=np.nextafter(animal.x, 0)) for animal in official_benchmark.animals
        ),
    )
    variant = change_horizon(official_benchmark, 16)
    assert variant.identity == change_horizon(perturbed, 16).identity and not variant.official
    assert change_horizon(variant, 4).identity == official_benchmark.identity
    reference = wormbench.references(variant)["baseline/persistence"]
    expected = {
        animal.id: compute_oracle_r2(animal.x, animal.x, animal.mask, horizon=16)
        for animal in official_benchmark.animals
    }
    assert reference.per_unit == pytest.approx(expected)


def test_scores_are_plotted_against_the_horizon(small_benchmark):
    curves = run_cli_json("horizons", "--out", "curves.svg")
    assert all(
        list(curve) == ["1", "4", "16"]
        for curve in (curves["persistence"], curves["ridge (connectome)"])
    )
    assert curves["adaptive (connectome), preset=fast"]["16"]["status"] == "checked"
    digest = Result.load("baseline/h16/persistence").benchmark.digest
    assert list(load_key_references("forecast", digest)) == [
        "baseline/adaptive-connectome-fast",
        "baseline/ridge-connectome",
        "baseline/persistence",
    ]
    assert "<svg" in Path("curves.svg").read_text("utf-8")
    results = {
        horizon: wormbench.score(
            make_scaled_predictions(small_benchmark),
            small_benchmark,
            horizon=horizon,
            name="custom",
        )
        for horizon in (2, 4)
    }
    for horizon, result in results.items():
        result.save(f"{horizon}.json")
    expected = {
        str(horizon): {"score": result.score.mean, "status": "self-reported"}
        for horizon, result in results.items()
    }
    assert run_cli_json("horizons", "4.json", "2.json") == {"custom": expected}
    assert "one dataset" in run_cli_error("horizons", "2.json", "baseline/persistence")


def test_build_at_horizon_16_compares_with_load_at_horizon_16(
    official_benchmark, official_dataset_path
):
    recordings = [
        Recording(
            animal.id,
            animal.time,
            np.where(animal.mask, animal.x, np.nan),
            official_benchmark.neurons,
        )
        for animal in official_benchmark.animals
    ]
    built = preprocess(recordings, "test", BuildConfig(horizon=16))
    expected = wormbench.load(official_dataset_path, horizon=16).identity
    assert built.identity == expected
    writer.save_benchmark(built, Path("h16"))
    assert wormbench.load("h16").identity == expected

    # A manifest from before 0.5 keeps the content digest, which its stored results have.
    path = Path("h16/wormbench.json")
    manifest = json.loads(path.read_text())
    del manifest["horizon_variant"]
    path.write_text(json.dumps(manifest))
    assert wormbench.load("h16").name == "wormbench-custom"
