"""The results, leaderboard entries and run directories that release 0.4.0 wrote open whole.

In tests/stored/0.4.0, absolute paths were rewritten to /example, and the digests of environment
variables were removed. Files that hold the atlas are left out. Only ridge's first fold keeps the
files that `--resume` reads, because no later release resumes an earlier release's run.
The models in pickled_runs/ hold wormbench objects, whose modules have moved since.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.support import ROOT, run_cli_json

import wormbench
from wormbench.leaderboard.store import Leaderboard
from wormbench.runner.worker.serialization import load_pickle, read_moved_names

STORED = ROOT / "tests/stored/0.4.0"
DATASETS = {
    "forecast": STORED / "dataset",
    "infer": STORED / "dataset",
    "classify": ROOT / "tests/stored/format1/classify",
    "rollout": ROOT / "tests/stored/format1/release",
}
MODELS = {
    "forecast": ("ridge", {}),
    "infer": ("gp", {}),
    "classify": ("logreg", {"settings": {"trials": 0}}),
    "rollout": ("var", {"settings": {"order": 1}, "realism": False}),
}
PICKLED_RUNS = STORED / "pickled_runs"
ONE_FOLD = {"folds": [0], "probes": False}


@pytest.fixture
def runs_directory():
    return shutil.copytree(STORED / "runs", Path(os.environ["WORMBENCH_CACHE"], "runs"))


def load_result(name):
    return wormbench.Result.load(STORED / f"results/{name}.json")


def assert_contains(loaded, stored):
    """Assert that every stored value is unchanged. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(loaded[key], value)
    elif isinstance(stored, list):
        for loaded_item, stored_item in zip(loaded, stored, strict=True):
            assert_contains(loaded_item, stored_item)
    else:
        assert loaded == stored


@pytest.mark.parametrize("task", DATASETS)
def test_a_result_opens_and_its_predictions_score_the_same(task):
    result = load_result(task)
    assert_contains(result.to_dict(), json.loads((STORED / f"results/{task}.json").read_text()))
    (predictions,) = STORED.glob(f"predictions/{task}.*")
    (rescored,) = wormbench.task(task).resolve_results([predictions], DATASETS[task])
    assert rescored.benchmark == result.benchmark
    assert rescored.per_unit == pytest.approx(result.per_unit, abs=1e-9)


@pytest.mark.parametrize("task", DATASETS)
def test_a_seeded_result_opens_and_compares(task):
    seeded = load_result(f"{task}-seeds")
    stored = json.loads((STORED / f"results/{task}-seeds.json").read_text())
    assert_contains(seeded.to_dict(), stored)
    assert [run.provenance.seed for run in seeded.seeds] == [0, 1]
    single = load_result(task)
    difference = wormbench.task(task).compare(seeded, single)
    assert difference.mean == pytest.approx(seeded.score.mean - single.score.mean)


def test_each_tasks_leaderboard_entry_opens():
    entries = Leaderboard(STORED / "board").read_entries()
    assert sorted(entry.result.task for entry in entries) == sorted(DATASETS)
    for entry in entries:
        assert (entry.name, entry.authors, entry.pretraining) == ("Example", "wormbench", "none")
        assert entry.result.to_dict() == load_result(entry.result.task).to_dict()


def test_runs_lists_and_prunes_the_run_directories(runs_directory):
    summaries = run_cli_json("runs", "list")
    assert sorted((run["task"], run["model"], run["state"], run["fits"]) for run in summaries) == [
        ("classify", "logreg", "finished", 10),
        ("forecast", "Shrink", "finished", 2),
        ("forecast", "Shrink", "finished", 2),
        ("forecast", "ridge", "finished", 2),
        ("infer", "gp", "finished", 3),
        ("rollout", "var", "finished", 1),
    ]
    run_cli_json("runs", "prune", "--all")
    assert not list(runs_directory.iterdir())


def test_load_model_reproduces_the_stored_predictions(runs_directory):
    with np.load(STORED / "predictions/forecast.npz") as expected:
        for animal in wormbench.load(DATASETS["forecast"]).animals:
            model = wormbench.load_model(STORED / "results/forecast.json", fold=animal.fold)
            predicted = model.predict(animal.x, animal.mask)
            np.testing.assert_allclose(predicted, expected[animal.id], atol=1e-6)


@pytest.mark.parametrize("seed", [0, 1])
def test_load_model_restores_each_seed_of_a_users_model(runs_directory, seed):
    model = wormbench.load_model(STORED / "results/forecast-seeds.json", seed=seed)
    assert model.factor == np.random.default_rng(seed).uniform(0.5, 0.9)


@pytest.mark.parametrize("task", DATASETS)
def test_fits_are_reused_and_score_the_same(runs_directory, task, capfd):
    stored = load_result(task)
    model, options = MODELS[task]
    result = wormbench.task(task).run(model, DATASETS[task], fits=stored.provenance.run, **options)
    assert result.per_unit == pytest.approx(stored.per_unit, abs=1e-6)
    assert "will be trained" not in capfd.readouterr().err
    stored_directory = runs_directory / stored.provenance.run
    assert result.provenance.run != stored_directory.name
    assert type(wormbench.load_model(stored)) is type(wormbench.load_model(result))


def read_pickled_run(class_name):
    """Return the run's directory, and the scores that 0.4.0 gave it."""
    record = json.loads((PICKLED_RUNS / "scores.json").read_text())[class_name]
    return PICKLED_RUNS / record["run"], record["per_unit"]


@pytest.mark.parametrize("task", DATASETS)
def test_fit_that_holds_its_training_set_loads_and_scores_the_same(task):
    class_name = task.title()
    run_directory, expected = read_pickled_run(class_name)
    train = wormbench.load_model(run_directory).train
    assert type(train) is getattr(wormbench, task).TrainingSet
    assert train.progress(1, 2) is None
    if task != "rollout":
        np.testing.assert_array_equal(train.graph.chem, [[0, 1], [0, 0]])
    if task == "classify":
        np.testing.assert_array_equal(train.activity.recordings[0].values, np.eye(2))

    metadata = json.loads((run_directory / "run.json").read_text())
    Path("model.py").write_text(metadata["model"]["model"]["source"])
    options = {"realism": False, "probes": False} if task == "rollout" else ONE_FOLD
    result = wormbench.task(task).run(
        f"model.py:{class_name}", DATASETS[task], fits=run_directory, **options
    )
    assert result.per_unit == pytest.approx(expected, abs=1e-6)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11 bytecode")
def test_pickled_subclass_of_model_loads_and_scores_the_same():
    run_directory, expected = read_pickled_run("Notebook")
    model_class = type(wormbench.load_model(run_directory))
    assert model_class.__bases__ == (wormbench.Model,)
    for fits in (run_directory, None):  # a new fit calls the functions that the class refers to
        result = wormbench.run(model_class, DATASETS["forecast"], fits=fits, **ONE_FOLD)
        assert result.per_unit == pytest.approx(expected, abs=1e-6)


def test_every_moved_name_resolves():
    for old_name in read_moved_names():
        module, name = old_name.split(":")
        assert callable(load_pickle(f"c{module}\n{name}\n.".encode())), old_name  # GLOBAL, STOP


def test_runs_of_releases_without_run_json_are_listed_and_pruned():
    """0.1.0 and 0.2.0 named a run MODEL-DIGEST, and wrote only the directories of its fits."""
    runs_directory = Path(os.environ["WORMBENCH_CACHE"], "runs")
    run_name = "ridge-0123456789abcdef"
    foreign_files = [
        "notes-0123456789abcdef/week1/notes.txt",
        "my-best-run/fold0/fit.log",
        "renamed-0123456789abcdef/fold0/fit.log",
        "renamed-0123456789abcdef/run.json",
    ]
    run_files = [f"{run_name}/fold0/{name}" for name in ("fit.log", "state.safetensors")]
    for name in [*run_files, *foreign_files]:
        path = runs_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (0, 0))
    with pytest.raises(wormbench.WormbenchError, match=r"from a release before 0\.3\.0"):
        wormbench.load_model(run_name)
    assert [(run["name"], run["fits"]) for run in run_cli_json("runs", "list")] == [(run_name, 1)]
    # Listing takes the lock, which must not reset the age.
    assert [run["name"] for run in run_cli_json("runs", "prune", "--older-than", 30)] == [run_name]
    assert run_cli_json("runs", "prune", "--all") == []
    assert not (runs_directory / run_name).exists()
    assert all((runs_directory / name).exists() for name in foreign_files)
