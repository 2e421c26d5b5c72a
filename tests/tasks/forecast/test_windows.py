"""`windows` with a DataLoader, `Trainer` and the metric; the dev configs; the metric's warnings."""

import warnings

import evaluate
import numpy as np
import pytest
import torch
from datasets import load_dataset
from helpers.support import make_scaled_predictions
from hypothesis import given
from hypothesis import strategies as st

import wormbench
from wormbench import WormbenchError
from wormbench.runner.worker.stepper import Stepper


@pytest.fixture(scope="module")
def metric():
    return evaluate.load(wormbench.metric_path())


@given(st.integers(1, 12), st.integers(1, 5), st.integers(6, 20))
def test_window_equals_the_input_of_a_step_model(context, horizon, frame_count):
    class EchoModel:
        def __init__(self):
            self.context = context

        def step(self, x, mask):
            return x[0], mask[0]

    rng = np.random.default_rng(frame_count)
    x = rng.normal(size=(frame_count, 3)).astype("f4")
    mask = rng.random((frame_count, 3)) < 0.8
    stepper = Stepper(EchoModel())
    examples = wormbench.windows([{"animal": "a", "x": x, "mask": mask}], context, horizon)
    assert len(list(examples)) == len(examples) == frame_count - horizon
    for t, example in enumerate(examples):
        step_x, step_mask = stepper.step(x[None, t], mask[None, t])
        assert (example["inputs"] == step_x).all()
        assert (example["input_mask"] == step_mask).all()
        assert (example["target"] == x[t + horizon]).all()
        assert (example["mask"] == mask[t] & mask[t + horizon]).all()


def test_metric_on_shuffled_windows_equals_the_benchmark_score(
    small_benchmark, small_dataset_path, metric
):
    examples = wormbench.windows(load_dataset(str(small_dataset_path), "fold0")["test"], context=8)
    assert np.shares_memory(examples[20]["inputs"], examples[21]["inputs"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        for batch in torch.utils.data.DataLoader(examples, 100, shuffle=True):
            metric.add_batch(
                predictions=0.7 * batch["inputs"][:, -1],
                references=batch["target"],
                mask=batch["mask"],
                animal=batch["animal"],
            )
    expected = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark).per_unit
    assert metric.compute()["per_animal"] == pytest.approx(
        {animal_id: expected[animal_id] for animal_id in small_benchmark.folds[0]}
    )


def test_trainer_accepts_windows(small_benchmark, metric):
    import transformers

    class ScalingModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.tensor(0.7))

        def forward(self, inputs, target, mask, animal_index):
            forecast = self.factor * inputs[:, -1]
            return {"loss": (forecast - target)[mask].square().mean(), "forecast": forecast}

    def compute_metrics(evaluation):
        target, mask, animal_index = evaluation.label_ids
        metrics = metric.compute(
            predictions=evaluation.predictions, references=target, mask=mask, animal=animal_index
        )
        return {"r2": metrics["r2"]}

    arguments = transformers.TrainingArguments(
        label_names=["target", "mask", "animal_index"], per_device_eval_batch_size=256, use_cpu=True
    )
    trainer = transformers.Trainer(ScalingModule(), arguments, compute_metrics=compute_metrics)
    result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    expected = result.breakdown["fold"]["0"]["r2"]
    examples = wormbench.windows(small_benchmark.split(0)[1], context=4)
    assert trainer.evaluate(examples)["eval_r2"] == pytest.approx(expected)


def test_windows_default_to_the_horizon_of_the_training_set(small_benchmark):
    train = wormbench.TrainingSet(small_benchmark.animals, small_benchmark.neurons, 9, None)
    assert wormbench.windows(train.split_validation()[0]).horizon == 9


def test_windows_reject_invalid_arguments(small_benchmark):
    for invalid_animals in (small_benchmark, {"train": []}, [{"x": 1}], []):
        with pytest.raises(WormbenchError):
            wormbench.windows(invalid_animals)
    with pytest.raises(WormbenchError, match=r"`context` must be .*; got 0"):
        wormbench.windows(small_benchmark.animals, context=0)
    with pytest.raises(WormbenchError, match=r"`horizon` must be .*; got 1\.5"):
        wormbench.windows(small_benchmark.animals, horizon=1.5)


def test_dev_configs_equal_the_validation_split_of_a_model(small_benchmark, small_dataset_path):
    dev_splits = load_dataset(str(small_dataset_path), "fold3_dev").with_format("numpy")
    train = wormbench.TrainingSet(
        small_benchmark.split(3)[0], small_benchmark.neurons, 4, None, fold=3
    )
    assert list(dev_splits) == ["train", "validation"]
    for rows, animals in zip(dev_splits.values(), train.split_validation(), strict=True):
        assert list(rows["animal"]) == [animal.id for animal in animals]
        assert (rows[0]["x"] == animals[0].x).all()


@pytest.mark.parametrize("fixture_name", ["small_benchmark", "official_benchmark"])
def test_metric_warns_only_about_misaligned_inputs(fixture_name, metric, request):
    def compute_metric(prediction, reference, mask):
        metric.compute(predictions=[prediction], references=[reference], mask=[mask], animal=["a"])

    for animal in request.getfixturevalue(fixture_name).animals[:10]:
        x = animal.x
        with pytest.warns(UserWarning, match="not shifted"):
            compute_metric(0.7 * x, x, animal.mask)
        with pytest.warns(UserWarning, match=r"\(B, K, T\)"):
            compute_metric(0.7 * x[:-4].T, x[4:].T, animal.scored(4).T)
        with warnings.catch_warnings(action="error", category=UserWarning):
            compute_metric(0.7 * x[:-1], x[1:], animal.scored(1))
