"""Classify with scikit-learn's logistic regression and tree ensembles."""

from typing import Any, ClassVar

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from wormbench.classify import TrainingSet
from wormbench_baselines.classify.base import SearchRange, Settings, Split, TunedClassifier

LOGISTIC_FORMS = ("multinomial", "ovr", "ovr-l1")
FORESTS = {"extra": ExtraTreesClassifier, "forest": RandomForestClassifier}


class SklearnClassifier(TunedClassifier):
    def build_estimator(self, settings: Settings, column_count: int, seed: int) -> Any:
        raise NotImplementedError

    def fit_split(
        self, inputs: Any, train: TrainingSet, settings: Settings, split: Split
    ) -> np.ndarray:
        x = inputs.astype(np.float64)
        training_rows, _ = split
        estimator = self.build_estimator(settings, x.shape[1], train.seed)
        return estimator.fit(x[training_rows], train.y[training_rows]).predict_proba(x)


class Logistic(SklearnClassifier):
    """Fit a logistic regression. `form` is multinomial with L2, or one-vs-rest with L2 or L1."""

    defaults: ClassVar = {"C": 1.0, "form": "multinomial"}
    constraints: ClassVar = {"C": {"greater_than": 0}, "form": {"choices": LOGISTIC_FORMS}}
    search_space: ClassVar = {"C": SearchRange(1e-3, 1e3, log=True), "form": LOGISTIC_FORMS}

    def build_estimator(self, settings: Settings, column_count: int, seed: int) -> Any:
        estimator = LogisticRegression(C=settings["C"], max_iter=2000, random_state=seed)
        if settings["form"] == "multinomial":
            return estimator
        l1_ratio = 1.0 if settings["form"] == "ovr-l1" else 0.0
        return OneVsRestClassifier(estimator.set_params(solver="liblinear", l1_ratio=l1_ratio))


class Trees(SklearnClassifier):
    """Fit extra trees or a random forest. Each split considers D ** `breadth` of the D columns."""

    defaults: ClassVar = {"kind": "extra", "trees": 100, "leaf": 1, "breadth": 0.5}
    constraints: ClassVar = {
        "kind": {"choices": FORESTS},
        "trees": {"minimum": 1},
        "leaf": {"minimum": 1},
        "breadth": {"minimum": 0, "maximum": 1},
    }
    search_space: ClassVar = {
        "kind": tuple(FORESTS),
        "leaf": SearchRange(1, 8),
        "breadth": SearchRange(0.2, 0.8),
    }

    def build_estimator(self, settings: Settings, column_count: int, seed: int) -> Any:
        return FORESTS[settings["kind"]](
            settings["trees"],
            min_samples_leaf=settings["leaf"],
            max_features=round(column_count ** settings["breadth"]),
            random_state=seed,
        )
