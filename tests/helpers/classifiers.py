"""Fake classifiers: a valid one, and some that each break one rule."""

import numpy as np


class NearestNeighbourClassifier:
    def fit(self, train):
        assert len(train.labels) == 240 and (train.y >= 0).sum() == 240
        self.train = train

    def predict(self, neurons):
        train = self.train
        assert not set(neurons) & set(train.labels)
        labelled_neurons = list(train.labels)
        differences = train.x[train.rows(neurons), None] - train.x[train.rows(labelled_neurons)]
        nearest_indices = np.linalg.norm(differences, axis=2).argmin(axis=1)
        return [train.labels[labelled_neurons[index]] for index in nearest_indices]


class LookupTableClassifier(NearestNeighbourClassifier):
    """Overrides its predictions with a hard-coded table of labels."""

    def __init__(self, label_table):
        self.label_table = label_table

    def predict(self, neurons):
        predictions = zip(neurons, super().predict(neurons), strict=True)
        return [self.label_table.get(neuron, label) for neuron, label in predictions]


class LabelLoadingClassifier(NearestNeighbourClassifier):
    def predict(self, neurons):
        from wormbench import classify

        return [classify.load().types[neuron] for neuron in neurons]


class IntegerOutputClassifier:
    def fit(self, train):
        pass

    def predict(self, neurons):
        return np.zeros(len(neurons), int)
