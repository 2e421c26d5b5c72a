"""Test the ridge baseline against scikit-learn."""

import numpy as np
import pytest
import sklearn.linear_model

from wormbench import TrainingSet
from wormbench_baselines.forecast.ridge import Ridge


@pytest.mark.parametrize(("graph", "horizon"), [("none", 1), ("connectome", 4), ("nearest", 10)])
def test_ridge_matches_scikit_learn_on_data_with_gaps(small_benchmark, graph, horizon):
    train, (test_animal, _) = small_benchmark.split(0)
    graph = small_benchmark.graph(graph)
    model = Ridge(penalty=10)
    model.fit(TrainingSet(train, small_benchmark.neurons, horizon, graph))
    forecast = model.predict(test_animal.x, test_animal.mask)
    gapped_neurons = np.flatnonzero(
        sum(animal.mask.any(0) & ~animal.mask.all(0) for animal in train) * test_animal.mask.any(0)
    )
    assert len(gapped_neurons) > 5
    for k in gapped_neurons:
        sources = [k, *np.flatnonzero(graph.neighbours[k])]
        rows = [
            (animal.x[t - 4 : t + 1, sources].ravel(), animal.x[t + horizon, k])
            for animal in train
            for t in range(4, len(animal.x) - horizon)
            if animal.mask[t - 4 : t + 1, k].all() and animal.mask[t + horizon, k]
        ]
        design, target = (np.array(column, float) for column in zip(*rows, strict=True))
        oracle = sklearn.linear_model.Ridge(alpha=10).fit(design, target)
        predicted_frames = [
            t for t in range(4, len(test_animal.x)) if test_animal.mask[t - 4 : t + 1, k].all()
        ]
        expected = oracle.predict(
            [test_animal.x[t - 4 : t + 1, sources].ravel() for t in predicted_frames]
        )
        assert forecast[predicted_frames, k] == pytest.approx(expected, abs=1e-5)
        assert np.isnan(np.delete(forecast[:, k], predicted_frames)).all()
