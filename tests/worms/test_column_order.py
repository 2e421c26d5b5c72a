"""A file whose columns are in another order gets a note, and an inaccurate file does not."""

import numpy as np
import pytest

import wormbench
from wormbench import infer


def get_column_notes(result):
    return [note for note in result.notes if "match other neurons" in note]


def infer_from_correlated_neurons(benchmark):
    """Average the three neurons of other classes that correlate most with each neuron."""
    correlations = sum(animal.x.T @ animal.x for animal in benchmark.animals)
    for fold in infer.folds(benchmark):
        correlations[np.ix_(fold.columns, fold.columns)] = -np.inf
    weights = (correlations >= np.sort(correlations, axis=0)[-3]) / 3
    return {animal.id: animal.x @ weights for animal in benchmark.animals}


def test_shifted_forecast_names_the_matching_neurons(small_benchmark):
    forecasts = {
        animal.id: np.roll(0.7 * animal.x, 1, axis=1) for animal in small_benchmark.animals
    }
    (note,) = get_column_notes(wormbench.score(forecasts, small_benchmark))
    column, _, neuron = note.split(": ")[1].split(",")[0].split()
    assert small_benchmark.neurons[small_benchmark.neurons.index(column) - 1] == neuron


@pytest.mark.parametrize(
    "predict",
    [
        lambda x: 5 * x,
        lambda x: -x,
        lambda x: np.zeros_like(x),
        lambda x: np.random.default_rng(0).normal(size=x.shape),
        lambda x: 9 * x.mean(axis=1, keepdims=True) + 0 * x,
    ],
)
@pytest.mark.parametrize("task", [wormbench, infer], ids=["forecast", "infer"])
def test_inaccurate_file_with_correct_column_order_has_no_note(small_benchmark, task, predict):
    predictions = {animal.id: predict(animal.x) for animal in small_benchmark.animals}
    assert get_column_notes(task.score(predictions, small_benchmark)) == []


def test_shuffled_infer_traces_have_a_note_and_ordered_ones_do_not(official_benchmark):
    traces = infer_from_correlated_neurons(official_benchmark)
    order = np.random.default_rng(0).permutation(len(official_benchmark.neurons))
    shuffled = {animal_id: values[:, order] for animal_id, values in traces.items()}
    assert get_column_notes(infer.score(shuffled, official_benchmark))
    too_large = {animal_id: 5 * values for animal_id, values in traces.items()}
    assert get_column_notes(infer.score(too_large, official_benchmark)) == []


def test_few_badly_inferred_classes_have_no_note(small_benchmark):
    is_predicted = np.zeros(len(small_benchmark.neurons), bool)
    for fold in infer.folds(small_benchmark)[:3]:
        is_predicted[fold.columns] = True
    traces = {
        animal.id: np.where(is_predicted, np.roll(animal.x, 20, axis=1), np.nan)
        for animal in small_benchmark.animals
    }
    assert get_column_notes(infer.score(traces, small_benchmark, partial=True)) == []
