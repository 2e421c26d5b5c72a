"""Files that earlier releases stored must load completely. Add to tests/stored, never edit it."""

import json
from dataclasses import asdict

from helpers.support import ROOT

import wormbench
from wormbench.leaderboard.store import Leaderboard
from wormbench.tasks.rollout.writer import validate_release
from wormbench.worms.build.pipeline import build_benchmark

STORED = ROOT / "tests/stored/format1"


def test_format_1_dataset_loads_and_scores_the_same():
    benchmark = wormbench.load(STORED / "dataset")
    result = wormbench.Result.load(STORED / "result.json")
    stored = json.loads((STORED / "result.json").read_text())
    loaded = result.to_dict()  # which has more fields
    assert stored.pop("provenance").items() <= loaded["provenance"].items()
    assert stored.items() <= loaded.items()
    exported = build_benchmark(str(STORED / "export"))
    assert benchmark.identity == exported.identity == result.benchmark
    predictions = {animal.id: animal.x for animal in benchmark.animals}
    assert abs(wormbench.compare(predictions, result, benchmark).mean) < 1e-12
    (entry,) = Leaderboard(STORED / "board").read_entries()
    assert (entry.name, asdict(entry.result)) == ("Persistence", asdict(result))


def test_format_1_release_loads_and_scores_the_same():
    release = validate_release(STORED / "release")
    result = wormbench.Result.load(STORED / "rollout.json")
    rescored = wormbench.rollout.score(release.evaluated_rollouts[:, [1] * release.steps], release)
    assert rescored.benchmark == result.benchmark
    assert abs(rescored.score.mean - result.score.mean) < 1e-6
