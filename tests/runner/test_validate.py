"""Test that `validate=True` scores the split of `split_validation()`, and no test unit."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers.support import MODELS, compute_oracle_r2, list_run_files, run_cli, run_cli_error

import wormbench
from wormbench import WormbenchError, classify, rollout
from wormbench.leaderboard.store import Leaderboard

LOGGING_MODEL = f"{MODELS}:InputLoggingModel"


def read_logged_inputs(result, fold):
    runs_directory = list_run_files("run.json")[0].parents[1]
    path = runs_directory / result.provenance.run / f"fold{fold}/checkpoints/inputs.json"
    return json.loads(path.read_text())


def test_validation_uses_the_split_of_split_validation(small_benchmark):
    test_result = wormbench.run(LOGGING_MODEL, small_benchmark, folds=[0, 1], probes=False)
    splits = {fold: read_logged_inputs(test_result, fold)["split"] for fold in (0, 1)}
    result = wormbench.run(
        LOGGING_MODEL, small_benchmark, folds=[0, 1], validate=True, probes=False
    )
    assert [read_logged_inputs(result, fold)["animals"] for fold in splits] == [
        training_ids for training_ids, _ in splits.values()
    ]
    held_out = [
        a for a in small_benchmark.animals if any(a.id in ids for _, ids in splits.values())
    ]
    assert result.per_unit == pytest.approx(
        {a.id: compute_oracle_r2(0.7 * a.x, a.x, a.mask) for a in held_out}
    )
    assert (result.status, list(result.breakdown["fold"])) == ("validation", ["0", "1"])
    with pytest.raises(WormbenchError, match="cannot be compared with a test result"):
        wormbench.compare(result, test_result)
    with pytest.raises(WormbenchError, match="never listed"):
        Leaderboard("board").add(result, "tuned", "A validation result.")


def test_duplicate_animal_is_in_the_same_subset_as_its_original(small_benchmark):
    copies = (replace(a, id=f"copy-{a.id}", copy_of=a.id) for a in small_benchmark.animals)
    doubled = replace(small_benchmark, animals=(*small_benchmark.animals, *copies))
    test_result = wormbench.run(LOGGING_MODEL, doubled, folds=[0], probes=False)
    training_ids, held_out = read_logged_inputs(test_result, 0)["split"]
    assert len(held_out) == 4 and held_out[2:] == [f"copy-{unit}" for unit in held_out[:2]]
    result = wormbench.run(LOGGING_MODEL, doubled, folds=[0], validate=True, probes=False)
    assert read_logged_inputs(result, 0)[
        "animals"
    ] == training_ids and result.per_unit.keys() == set(held_out)


def test_validation_score_does_not_depend_on_test_animals(small_benchmark):
    modified_animals = [
        replace(a, x=a.x[::-1].copy()) if a.fold == 0 else a for a in small_benchmark.animals
    ]
    first, second = (
        wormbench.run("ridge", benchmark, folds=[0], validate=True, probes=False)
        for benchmark in (
            small_benchmark,
            replace(small_benchmark, animals=tuple(modified_animals)),
        )
    )
    assert (
        first.per_unit == second.per_unit and not first.per_unit.keys() & small_benchmark.folds[0]
    )


def test_an_animal_that_several_folds_validate_on_counts_once(small_benchmark):
    class FoldDependentModel:
        def fit(self, train):
            self.factor = 0.5 + train.fold / 10

        def predict(self, x, mask):
            return self.factor * x

    result = wormbench.run(FoldDependentModel, small_benchmark, validate=True, probes=False)
    scores = {}
    for fold in small_benchmark.folds:
        train = wormbench.TrainingSet(
            small_benchmark.split(fold)[0], small_benchmark.neurons, 4, None, fold
        )
        for a in train.split_validation()[1]:
            scores.setdefault(a.id, []).append(
                compute_oracle_r2((0.5 + fold / 10) * a.x, a.x, a.mask)
            )
    assert max(map(len, scores.values())) > 1
    assert result.per_unit == pytest.approx(
        {unit: np.mean(values) for unit, values in scores.items()}
    )


def test_validate_flag_marks_the_result_and_rejects_conflicts(small_dataset_path):
    command = ("run", "persistence", "--data", small_dataset_path, "--validate", "--no-probes")
    stdout = run_cli(*command, "--folds", "0", "--result", "a.json", "--report", "a.html").stdout
    assert "validation: scored on validation animals" in stdout and "PARTIAL" not in stdout
    assert "Add --folds 0" in run_cli_error(*command, "--out", "p.npz")
    assert "not merged" in run_cli_error("merge", "a.json")


@pytest.mark.parametrize("split", ["grouped", "holdouts"])
def test_a_classifier_gets_neither_test_nor_validation_types(split):
    class LabelLoggingModel:
        def fit(self, train):
            assert all(map(len, train.split_validation()))
            (train.workdir / "labels.json").write_text(json.dumps(list(train.labels)))

        def predict(self, neurons):
            return ["motor"] * len(neurons)

    benchmark = classify.load(split=split)
    result = classify.run(LabelLoggingModel, benchmark, folds=[2], validate=True, probes=False)
    fold = benchmark.folds[2]
    (labels_path,) = list_run_files("fold2/checkpoints/labels.json")
    labelled_neurons = set(json.loads(labels_path.read_text()))
    assert labelled_neurons == set(benchmark.neurons) - {*fold.test, *fold.validation[0]}
    motor = [benchmark.types[neuron] == "motor" for neuron in fold.validation[0]]
    assert (result.status, result.score.mean) == ("validation", pytest.approx(np.mean(motor)))


def test_a_rollout_is_scored_on_held_out_training_sequences(release_path):
    benchmark = rollout.load(release_path)
    result = rollout.run("persistence", benchmark, validate=True, realism=False)
    held_out = benchmark.layout.sequence_ids[benchmark.split["train"][::5]]
    assert (result.status, set(result.per_unit)) == ("validation", set(map(str, held_out)))
