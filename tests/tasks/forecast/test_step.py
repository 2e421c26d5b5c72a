"""Models that get one frame at a time."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import models
from helpers.support import MODELS, make_scaled_predictions

import wormbench
from wormbench import WormbenchError
from wormbench.runner.worker.stepper import Stepper


def test_step_model_scores_as_its_predict_equivalent(small_benchmark):
    first_animal, *other_animals = small_benchmark.animals
    short_animal = replace(first_animal, x=first_animal.x[:170], mask=first_animal.mask[:170])
    benchmark = replace(small_benchmark, animals=(short_animal, *other_animals))
    folds = [short_animal.fold]
    step_result = wormbench.run(f"{MODELS}:StreamingMovingAverageModel", benchmark, folds=folds)
    predict_result = wormbench.run(f"{MODELS}:MovingAverageModel", benchmark, folds=folds)
    assert step_result.per_unit == pytest.approx(predict_result.per_unit, abs=1e-7)
    assert step_result.status == "checked"
    assert "before it was sent the next" in step_result.provenance.shown
    assert step_result.provenance.latency_ms > 0
    assert predict_result.provenance.latency_ms is None


def test_context_holds_the_last_frames(small_benchmark):
    class LaggedModel:
        context = 5

        def fit(self, train):
            pass

        def step(self, x, mask):
            assert x.shape == mask.shape == (2, 5, 89)
            assert not x[~mask].any()
            forecast = 0.7 * x[:, -1] + 0.1 * x[:, 0]
            x[:] = 99  # must not affect the next call
            return forecast

    expected_forecasts = make_scaled_predictions(small_benchmark)
    for animal in small_benchmark.animals:
        expected_forecasts[animal.id][4:] += 0.1 * animal.x[:-4]
    expected_scores = wormbench.score(expected_forecasts, small_benchmark).per_unit
    result = wormbench.run(LaggedModel, small_benchmark, folds=[2])
    assert result.per_unit == pytest.approx(
        {animal_id: expected_scores[animal_id] for animal_id in small_benchmark.folds[2]}
    )
    assert result.status == "checked"


def test_context_starts_padded_and_masked():
    class EchoModel:
        context = 3

        def step(self, x, mask):
            return x[0, :, 0].tolist(), mask[0, :, 0].tolist()

    stepper = Stepper(EchoModel())
    windows = [stepper.step(np.full((1, 1), t + 1.0), np.ones((1, 1), bool)) for t in range(11)]
    assert windows[0] == ([0, 0, 1], [False, False, True])
    assert windows[1][0] == [0, 1, 2]
    assert windows[2:] == [([t, t + 1, t + 2], [True] * 3) for t in range(1, 10)]


@pytest.mark.parametrize(
    ("context", "output_index", "expected_message"),
    [(0, 0, "context must be"), ("48", 0, "context must be"), (4, ..., "step returned shape")],
)
def test_invalid_context_or_output_shape_is_reported(
    small_benchmark, context, output_index, expected_message
):
    class InvalidModel:
        def __init__(self):
            self.context = context

        def fit(self, train):
            pass

        def step(self, x, mask):
            return x[output_index]

    with pytest.raises(WormbenchError, match=expected_message):
        wormbench.run(InvalidModel, small_benchmark, folds=[0])


def test_model_protocols_support_isinstance():
    assert isinstance(models.MovingAverageModel(), wormbench.Model)
    assert isinstance(models.StreamingMovingAverageModel(), wormbench.StreamingModel)
    assert not isinstance(models.StreamingMovingAverageModel(), wormbench.Model)
