"""Train and tune every classifier with one procedure, so that their scores are comparable."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from wormbench import WormbenchError, atomic_writer, validate_setting
from wormbench.classify import TYPES, TrainingSet

Settings = Mapping[str, Any]
Split = Sequence[np.ndarray]  # the training rows and the validation rows


@dataclass(frozen=True)
class SearchRange:
    low: float
    high: float
    log: bool = False

    def suggest_value(self, trial: Any, name: str) -> float:
        suggest = trial.suggest_int if isinstance(self.high, int) else trial.suggest_float
        return suggest(name, self.low, self.high, log=self.log)


def compute_brier_score(probabilities: np.ndarray, y: np.ndarray) -> float:
    """Compute the loss that selects settings and epochs. Accuracy on 60 neurons is too coarse."""
    return float(((probabilities - np.eye(len(TYPES))[y]) ** 2).sum(axis=1).mean())


class TransductiveClassifier:
    """Predict all neurons during `fit`, which receives their features, and keep only the labels."""

    answers: dict[str, str]  # neuron → predicted type; stored fits use this name

    def store_predictions(self, train: TrainingSet, probabilities: np.ndarray) -> None:
        labels = (TYPES[index] for index in probabilities.argmax(axis=1))
        self.answers = dict(zip(train.neurons, labels, strict=True))

    def predict(self, neurons: Sequence[str]) -> list[str]:
        return [self.answers[neuron] for neuron in neurons]


class TunedClassifier(TransductiveClassifier):
    """Search for settings on the first inner split, then average one fit per inner split.

    A setting that is passed to the constructor is excluded from the search.
    """

    defaults: ClassVar[Settings]
    # The keyword arguments of `validate_setting` for each setting in `defaults`.
    constraints: ClassVar[Mapping[str, Mapping[str, Any]]]
    search_space: ClassVar[Mapping[str, SearchRange | tuple[Any, ...]]]

    def __init__(self, trials: int = 0, **fixed_settings: Any) -> None:
        validate_setting("trials", trials, int, minimum=0)
        for name, value in fixed_settings.items():
            if name not in self.defaults:
                valid_names = ", ".join(["trials", *self.defaults, "seed", "device"])
                raise WormbenchError(
                    f"{type(self).__name__} has no setting {name!r}. "
                    f"Its settings are: {valid_names}."
                )
            validate_setting(name, value, type(self.defaults[name]), **self.constraints[name])
        self.trials = trials
        self.given = fixed_settings  # stored fits use this name

    def prepare_inputs(self, train: TrainingSet) -> Any:
        """Compute the inputs that all settings and splits share."""
        return train.x

    def fit_split(
        self, inputs: Any, train: TrainingSet, settings: Settings, split: Split
    ) -> np.ndarray:
        """Fit on the training rows of `split`, and return all neurons' probabilities, (K, 3).

        The validation rows may be used for early stopping.
        """
        raise NotImplementedError

    def fit(self, train: TrainingSet) -> None:
        inputs = self.prepare_inputs(train)
        settings = {**self.defaults, **self.given, **self._search_settings(inputs, train)}
        print(f"Settings: {settings}")
        probabilities = [self.fit_split(inputs, train, settings, split) for split in train.splits]
        self.store_predictions(train, np.mean(probabilities, axis=0))

    def _search_settings(self, inputs: Any, train: TrainingSet) -> Settings:
        """Return the best trial's settings.

        The sampler is seeded, so replaying the checkpoint's losses resumes a search exactly.
        """
        search_space = {
            name: domain for name, domain in self.search_space.items() if name not in self.given
        }
        if not self.trials or not search_space:
            return {}
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=train.seed))
        study.enqueue_trial({name: self.defaults[name] for name in search_space})
        checkpoint = train.workdir / "losses.json" if train.workdir else None
        losses = json.loads(checkpoint.read_bytes()) if checkpoint and checkpoint.exists() else []
        split = train.split_validation()
        _, validation_rows = split
        for trial_index in range(self.trials):
            trial = study.ask()
            for name, domain in search_space.items():
                if isinstance(domain, SearchRange):
                    domain.suggest_value(trial, name)
                else:
                    trial.suggest_categorical(name, domain)
            if trial_index == len(losses):
                settings = {**self.defaults, **self.given, **trial.params}
                probabilities = self.fit_split(inputs, train, settings, split)[validation_rows]
                losses.append(compute_brier_score(probabilities, train.y[validation_rows]))
                if checkpoint:
                    with atomic_writer(checkpoint) as file:
                        file.write(json.dumps(losses).encode())
            study.tell(trial, losses[trial_index])
            train.progress(trial_index + 1, self.trials + len(train.splits))
        return study.best_params
