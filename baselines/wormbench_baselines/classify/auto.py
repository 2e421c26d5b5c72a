"""Select the features and the estimator by cross-validation on the training neurons."""

from itertools import combinations, product
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from wormbench.classify import TrainingSet, standardised
from wormbench_baselines.classify.base import TransductiveClassifier, compute_brier_score

MAX_FEATURES_PER_CANDIDATE = 3
ENSEMBLE_SIZE = 3

Candidate = tuple[tuple[str, ...], Any]  # feature names and an estimator


class Auto(TransductiveClassifier):
    """Cross-validate each feature subset with each estimator, and average the best candidates."""

    def fit(self, train: TrainingSet) -> None:
        features = dict(train.features)
        if "spatial" in features:  # the worm is bilaterally symmetric
            features["mirrored"] = features["spatial"].copy()
            features["mirrored"][:, 0] = np.abs(features["mirrored"][:, 0])
        features = {name: standardised(values) for name, values in features.items()}
        subsets = [
            subset
            for size in range(1, MAX_FEATURES_PER_CANDIDATE + 1)
            for subset in combinations(features, size)
        ]
        estimators = [
            ExtraTreesClassifier(random_state=train.seed),
            LogisticRegression(C=1, max_iter=2000),
            LogisticRegression(C=0.02, max_iter=2000),
            KNeighborsClassifier(weights="distance"),
        ]
        candidates = list(product(subsets, estimators))

        def fit_candidate(candidate: Candidate, rows: np.ndarray) -> np.ndarray:
            """Fit on `rows`, and return all neurons' probabilities."""
            subset, estimator = candidate
            x = np.hstack([features[name] for name in subset]).astype(np.float64)
            return clone(estimator).fit(x[rows], train.y[rows]).predict_proba(x)

        losses = []
        for candidate in candidates:
            split_losses = []
            for training_rows, validation_rows in train.splits:
                probabilities = fit_candidate(candidate, training_rows)[validation_rows]
                split_losses.append(compute_brier_score(probabilities, train.y[validation_rows]))
            losses.append(np.mean(split_losses))
            train.progress(len(losses), len(candidates))
        ensemble = [candidates[i] for i in np.argsort(losses, kind="stable")[:ENSEMBLE_SIZE]]
        print(f"Selected: {ensemble}")
        labelled_rows = np.flatnonzero(train.y >= 0)
        member_probabilities = [fit_candidate(member, labelled_rows) for member in ensemble]
        self.store_predictions(train, np.mean(member_probabilities, axis=0))
