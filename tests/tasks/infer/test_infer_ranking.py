"""An infer submission that learnt its hidden classes from other animals gets no rank."""

import numpy as np
import pytest
from helpers.support import run_cli, run_cli_json

from wormbench import Result, infer

RIDGE_PENALTY = 10_000
NO_RANK_NOTE = "It has no rank until its model has been run"


@pytest.fixture(scope="module")
def supervised_submission_path(official_benchmark, tmp_path_factory):
    """Regress each class on the other classes, with weights fitted on all other animals.

    This breaks the task's rule, but no trace is a copy, so the leak screen cannot detect it.
    """
    animals = official_benchmark.animals
    neuron_count = len(official_benchmark.neurons)
    grams = np.array([animal.x.T.astype(float) @ animal.x for animal in animals])
    weights = np.zeros_like(grams)  # (animals, inputs, outputs)
    for fold in infer.folds(official_benchmark):
        inputs = np.setdiff1d(np.arange(neuron_count), fold.columns)
        penalty = RIDGE_PENALTY * np.eye(len(inputs))
        for column in fold.columns:
            is_recorded = np.array([animal.mask[:, column].any() for animal in animals])
            recorded_grams = grams * is_recorded[:, None, None]
            training_grams = (recorded_grams.sum(axis=0) - recorded_grams)[:, inputs]
            weights[:, inputs, column] = np.linalg.solve(
                training_grams[..., inputs] + penalty, training_grams[..., [column]]
            )[..., 0]
    predictions = {
        animal.id: (animal.x @ animal_weights).astype(np.float32)
        for animal, animal_weights in zip(animals, weights, strict=True)
    }
    path = tmp_path_factory.mktemp("submission") / "supervised.npz"
    np.savez(path, **predictions)
    return path


def test_supervised_submission_gets_a_warning_and_no_rank(
    supervised_submission_path, official_dataset_path
):
    command = ("infer", "score", supervised_submission_path, "--data", official_dataset_path)
    assert NO_RANK_NOTE in run_cli(*command, "--result", "result.json").stderr
    result = Result.load("result.json")
    assert result.score.mean == pytest.approx(0.3365, abs=1e-3)
    assert result.status == "self-reported"

    entry_options = ("--name", "supervised", "--description", "Ridge regression")
    stdout = run_cli("board", "add", "result.json", *entry_options, "--store", "store").stdout
    assert NO_RANK_NOTE in stdout
    entries = run_cli_json("board", "list", "--task", "infer", "--store", "store")
    entry_by_name = {entry["name"]: entry for entry in entries}
    assert entry_by_name["supervised"]["rank"] is None
    assert NO_RANK_NOTE in entry_by_name["supervised"]["unranked_reason"]
    assert entry_by_name["baseline/gp-connectome"]["rank"] == 1


def test_plausible_submission_gets_no_warning(official_benchmark, official_dataset_path):
    zeros = {animal.id: np.zeros_like(animal.x) for animal in official_benchmark.animals}
    np.savez("zeros.npz", **zeros)
    process = run_cli("infer", "score", "zeros.npz", "--data", official_dataset_path)
    assert NO_RANK_NOTE not in process.stdout + process.stderr
