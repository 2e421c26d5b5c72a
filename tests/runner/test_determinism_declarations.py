"""Test that a baseline with `deterministic = True` predicts the same for every seed."""

from dataclasses import replace

import numpy as np
import pytest

import wormbench
from wormbench import classify, infer, rollout
from wormbench_baselines.classify.majority import Majority
from wormbench_baselines.forecast.persistence import Persistence
from wormbench_baselines.forecast.ridge import Ridge
from wormbench_baselines.infer.gp import GP
from wormbench_baselines.infer.linear import Linear, Mean
from wormbench_baselines.rollout import naive
from wormbench_baselines.rollout.var import VAR, NoisyVAR


def make_forecast_case(dataset_directory):
    benchmark = wormbench.load(dataset_directory)
    *animals, test_animal = benchmark.animals
    train = wormbench.TrainingSet(animals, benchmark.neurons, 4, benchmark.graph("connectome"))
    return train, (test_animal.x, test_animal.mask)


def make_infer_case(dataset_directory):
    train = infer.training_set(infer.load(dataset_directory), 0)
    return train, (train[0].x, train[0].mask)


def make_rollout_case(dataset_directory):
    chunks = np.random.default_rng(0).standard_normal((6, 20, 2), np.float32)
    train = rollout.TrainingSet(chunks, np.arange(len(chunks)), ["a", "b"])
    return train, (train.context, 5)


def make_classify_case(dataset_directory):
    benchmark = classify.Benchmark()
    fold = benchmark.folds[0]
    labels = {name: label for name, label in benchmark.types.items() if name not in fold.test}
    graph = benchmark.graph("none")
    return classify.TrainingSet(benchmark.neurons, labels, {}, graph, fold.validation), (fold.test,)


@pytest.mark.parametrize(
    ("make_case", "model_class", "settings", "expected"),
    [
        (make_forecast_case, Persistence, {}, True),
        (make_forecast_case, Ridge, {}, True),
        (make_infer_case, Mean, {}, True),
        (make_infer_case, Linear, {}, True),
        (make_infer_case, GP, {}, True),
        (make_classify_case, Majority, {}, True),
        (make_rollout_case, naive.Persistence, {}, True),
        (make_rollout_case, naive.RepeatedContext, {}, True),
        (make_rollout_case, VAR, {}, True),
        (make_rollout_case, VAR, {"samples": 2}, False),
        (make_rollout_case, NoisyVAR, {}, False),
    ],
)
def test_declaration_matches_seed_dependence(
    five_class_dataset_path, make_case, model_class, settings, expected
):
    train, inputs = make_case(five_class_dataset_path)
    predictions = []
    for seed in (0, 1):
        model = model_class(**settings)
        model.fit(replace(train, seed=seed))
        predictions.append(model.predict(*inputs))
    assert model.deterministic is expected
    assert (
        np.asarray(predictions[0]).tobytes() == np.asarray(predictions[1]).tobytes()
    ) is expected
