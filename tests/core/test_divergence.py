"""A diverged model fails a run, and a diverged unit of a file is named, in every task."""

import numpy as np
import pytest
from helpers.support import make_scaled_predictions, run_cli

import wormbench
from wormbench import WormbenchError, infer, rollout
from wormbench.core.divergence import describe_divergence


class ConstantModel:
    def __init__(self, value):
        self.value = float(value)

    def fit(self, train):
        pass

    def predict(self, x, mask):
        return np.full(x.shape, self.value)


class ExplodingRolloutModel:
    def fit(self, train):
        pass

    def predict(self, context, steps):
        return np.ones_like(context[:, :1]) * 1.05 ** np.arange(steps)[:, None]


@pytest.mark.parametrize(
    ("value", "message"), [("1e30", r"diverged: it returned 1e\+30 for"), ("nan", "only NaN for")]
)
@pytest.mark.parametrize("task", [wormbench, infer], ids=["forecast", "infer"])
def test_diverged_run_fails_and_names_the_animal(five_class_dataset_path, task, value, message):
    benchmark = wormbench.load(five_class_dataset_path)
    with pytest.raises(WormbenchError, match=message) as error:
        task.run(ConstantModel, benchmark, folds=[0], settings={"value": value})
    assert any(animal.id in str(error.value) for animal in benchmark.animals)


def test_diverged_rollout_run_fails_and_names_the_sequence(release_path):
    release = rollout.load(release_path)
    with pytest.raises(
        WormbenchError, match=f"diverged.*sequence {release.get_start_keys()[0][0]}, row 284"
    ):
        rollout.run(ExplodingRolloutModel, release)


@pytest.mark.parametrize("command", [("score",), ("infer", "score")])
def test_score_note_names_the_diverged_animal(small_benchmark, small_dataset_path, command):
    rng = np.random.default_rng(0)
    predictions = {
        animal.id: 0.1 * rng.normal(size=animal.x.shape) for animal in small_benchmark.animals
    }
    predictions[small_benchmark.animals[3].id] *= 200
    np.savez("f.npz", **predictions)
    text = " ".join(run_cli(*command, "f.npz", "--data", small_dataset_path).stdout.split())
    assert f"wrong scale, for animal {small_benchmark.animals[3].id} (R² -" in text


def test_score_note_names_the_diverged_sequence(release_path):
    release = rollout.load(release_path)
    forecast = np.tile(release.evaluated_rollouts[:, :90], (1, 8, 1))
    assert rollout.score(forecast, release, realism=False).notes == []
    forecast[3] *= 100
    (note,) = rollout.score(forecast, release, realism=False).notes
    assert "for sequence 45 (R² -" in note


def test_valid_predictions_get_no_note(small_benchmark):
    assert wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark).notes == []


@pytest.mark.parametrize(
    ("scores", "is_diverged"),
    [
        ([0.6, 0.5, -5], True),
        ([0.99, 0.99, -0.5], False),
        ([-1, -2, -5], False),
        ([-1e9, -1e9, -1e9], True),
    ],
)
def test_divergence_threshold_scales_with_the_median_error(scores, is_diverged):
    assert bool(describe_divergence(dict(zip("abc", scores, strict=True)), "unit")) == is_diverged
