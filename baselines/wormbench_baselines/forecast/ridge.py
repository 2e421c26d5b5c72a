"""Fit one ridge regression per neuron, on recent frames of the neuron and its neighbours.

Each neuron's design matrix is a subset of the columns of one shared matrix, so an animal's Gram
matrix is computed once for all neurons, penalties and graphs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import combinations_with_replacement

import numpy as np

from wormbench import TrainingSet, validate_setting

PENALTIES = (1.0, 10.0, 100.0, 1000.0)
# Candidates for the other inputs, if they are penalised separately. 1e12 excludes them.
OTHER_PENALTIES = (100.0, 300.0, 1e3, 3e3, 1e4, 3e4, 1e5, 1e12)
SINGLE_ANIMAL_OTHER_PENALTY = 1e4
EQUAL_PENALTY_PAIRS = tuple((penalty, penalty) for penalty in PENALTIES)

PenaltyPair = tuple[float, float]  # for a neuron's own lags, and for its other inputs


def stack_lags(values: np.ndarray, lags: int) -> np.ndarray:
    """Map (T, K) to (T, K, lags), with zeros before the first frame."""
    padded = np.concatenate([np.zeros((lags - 1, values.shape[1]), values.dtype), values])
    return np.lib.stride_tricks.sliding_window_view(padded, lags, axis=0)[..., ::-1]


def has_history(mask: np.ndarray, lags: int) -> np.ndarray:
    """Return a (T, K) mask of the frames at which a neuron has a sample at every lag."""
    return reduce(np.logical_and, np.moveaxis(stack_lags(mask, lags), -1, 0))


def _compute_shifted_gram(x: np.ndarray, offsets: Sequence[int], row_count: int) -> np.ndarray:
    """Return the Gram matrix of the columns [1, `x[offset:][:row_count]` for each offset, 0].

    Pairs of blocks with the same shift share one product, less a few boundary rows.
    """
    width = x.shape[1]
    gram_size = 2 + len(offsets) * width
    gram = np.zeros((gram_size, gram_size))
    if not row_count:
        return gram

    @cache
    def multiply_shifted(shift: int) -> np.ndarray:
        return x[: len(x) - shift].T @ x[shift:]

    blocks = sorted(
        (offset, slice(1 + index * width, 1 + (index + 1) * width))
        for index, offset in enumerate(offsets)
    )
    for (offset, rows), (later_offset, columns) in combinations_with_replacement(blocks, 2):
        shift = later_offset - offset
        boundary = np.array([*range(offset), *range(offset + row_count, len(x) - shift)], int)
        block = multiply_shifted(shift) - x[boundary].T @ x[boundary + shift]
        gram[rows, columns] = block
        gram[columns, rows] = block.T
    sums = x.sum(axis=0)
    for offset, columns in blocks:
        block_sums = sums - x[:offset].sum(axis=0) - x[offset + row_count :].sum(axis=0)
        gram[0, columns] = gram[columns, 0] = block_sums
    gram[0, 0] = row_count
    return gram


class Moments:
    """Hold one animal's Gram matrix of the columns [1, each neuron's lags, each target]."""

    def __init__(self, x: np.ndarray, mask: np.ndarray, horizon: int, lags: int) -> None:
        is_present = mask.any(axis=0) | x.any(axis=0)
        self._x = x.compress(is_present, axis=1).astype(np.float64)
        self._offsets = [*range(lags - 1, -1, -1), lags - 1 + horizon]
        self._usable = has_history(mask, lags)[lags - 1 : -horizon] & mask[lags - 1 + horizon :]
        self.row_counts = self._usable.sum(axis=0)
        # Only the present neurons are stored, lag by lag. The others map to a last column of zeros.
        indices = 1 + np.arange(lags + 1) * is_present.sum() + (np.cumsum(is_present) - 1)[:, None]
        indices[~is_present] = -1
        self._stored_columns = np.concatenate([[0], indices[:, :lags].ravel(), indices[:, lags]])
        self._gram = _compute_shifted_gram(self._x, self._offsets, len(self._usable))
        targets = x[lags - 1 + horizon :] * self._usable
        sst_by_neuron = (targets**2).sum(0) - targets.sum(0) ** 2 / self.row_counts.clip(1)
        self.sst = float(sst_by_neuron.sum())

    def select_gram(self, neuron: int, columns: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of `columns`, over the rows that are usable for `neuron`."""
        stored_columns = self._stored_columns[columns]
        gram = self._gram.take(stored_columns, axis=0).take(stored_columns, axis=1)
        if self.row_counts[neuron] < len(self._usable):
            unusable_rows = np.flatnonzero(~self._usable[:, neuron])
            design = self._build_design(unusable_rows)[:, stored_columns]
            gram -= design.T @ design
        return gram

    def _build_design(self, rows: np.ndarray) -> np.ndarray:
        blocks = [self._x[rows + offset] for offset in self._offsets]
        return np.hstack([np.ones((len(rows), 1)), *blocks, np.zeros((len(rows), 1))])


def fit_weights(
    training: Iterable[Moments],
    validation: Iterable[Moments],
    sources: np.ndarray,
    lags: int,
    penalties: Sequence[PenaltyPair] = EQUAL_PENALTY_PAIRS,
) -> np.ndarray:
    """Select a penalty on `validation`, refit on all animals, and return (1 + K·lags, K) weights.

    `sources[k]` masks the inputs of neuron k. Animals are consumed one at a time, so that memory
    does not grow with their number.
    """
    neuron_count = len(sources)
    input_count = 1 + neuron_count * lags
    input_columns = [np.flatnonzero(np.append(True, np.repeat(row, lags))) for row in sources]
    columns = [np.append(inputs, input_count + k) for k, inputs in enumerate(input_columns)]
    is_self_lag = [(inputs - 1) // lags == k for k, inputs in enumerate(input_columns)]
    grams = [np.zeros((len(indices), len(indices))) for indices in columns]
    for animal in training:
        for k in np.flatnonzero(animal.row_counts).tolist():
            grams[k] += animal.select_gram(k, columns[k])
    solutions = [_solve_ridge(grams[k], is_self_lag[k], penalties) for k in range(neuron_count)]

    losses = np.zeros(len(penalties))  # 1 − R², summed over validation animals
    for animal in (animal for animal in validation if animal.sst > 0):
        for k in np.flatnonzero(animal.row_counts).tolist():
            validation_gram = animal.select_gram(k, columns[k])
            losses += (solutions[k] @ validation_gram * solutions[k]).sum(axis=1) / animal.sst
            grams[k] += validation_gram
    best_penalty = penalties[int(losses.argmin())]

    weights = np.zeros((input_count, neuron_count))
    for k, (inputs, gram) in enumerate(zip(input_columns, grams, strict=True)):
        if gram[0, 0]:
            weights[inputs, k] = _solve_ridge(gram, is_self_lag[k], [best_penalty])[0, :-1]
        else:  # no training rows: scoring replaces NaN forecasts by persistence
            weights[inputs, k] = np.nan
    return weights


def _solve_ridge(
    gram: np.ndarray, is_self_lag: np.ndarray, penalties: Sequence[PenaltyPair]
) -> np.ndarray:
    """Return one row per penalty pair: the weights, and −1 for the target in the last column.

    Column 0 is the unpenalised intercept. The other inputs are eliminated once per distinct
    penalty, which leaves a small Schur complement for the columns in `is_self_lag`.
    """
    solutions = np.zeros((len(penalties), len(gram)))
    solutions[:, -1] = -1
    if gram[0, 0] == 0:
        return solutions
    retained = np.array([0, *np.flatnonzero(is_self_lag), len(gram) - 1])
    eliminated = np.flatnonzero(~is_self_lag)[1:]
    self_penalties, other_penalties = np.array(penalties).T
    unique_penalties, inverse = np.unique(other_penalties, return_inverse=True)
    systems = np.tile(gram.take(eliminated, 0).take(eliminated, 1), (len(unique_penalties), 1, 1))
    np.einsum("pii->pi", systems)[:] += unique_penalties[:, None]
    cross_products = gram[eliminated[:, None], retained]
    projections = np.linalg.solve(systems, cross_products)[inverse]
    schur = gram[retained[:, None], retained] - cross_products.T @ projections
    np.einsum("pii->pi", schur)[:, 1:] += self_penalties[:, None]
    solutions[:, retained[:-1]] = np.linalg.solve(schur[:, :-1, :-1], schur[:, :-1, -1:])[..., 0]
    solutions[:, eliminated] = -(projections @ solutions[:, retained, None])[..., 0]
    return solutions


class Ridge:
    """Forecast each neuron from recent frames of itself and its graph neighbours.

    Args:
        lags: The number of frames of history.
        penalty: The L2 penalty. By default it is selected on validation animals.
        apart: Whether inputs other than the neuron's own lags get a separate penalty, which
            prevents overfitting on few animals. By default they do, unless `penalty` is set or
            the dataset is official and `behaviour` is false.
        behaviour: Whether to add the behaviour variables to those other inputs.
    """

    uses_graph = True
    deterministic = True

    def __init__(
        self,
        lags: int = 5,
        penalty: float | None = None,
        apart: bool | None = None,
        behaviour: bool = False,
    ) -> None:
        validate_setting("lags", lags, int, minimum=1, maximum=50)
        validate_setting("behaviour", behaviour, bool)
        if penalty is not None:
            validate_setting("penalty", penalty, float, greater_than=0)
        if apart is not None:
            validate_setting("apart", apart, bool)
        self.lags = lags
        self.penalty = penalty
        self.apart = apart
        self.uses_behaviour = behaviour
        self.can_be_swept = not (apart or behaviour)
        self.scaling = np.empty((2, 0))  # each behaviour's mean and standard deviation

    def fit(self, train: TrainingSet) -> None:
        if self.uses_behaviour:
            behaviour = np.ma.masked_invalid(np.vstack([np.asarray(a.behaviour) for a in train]))
            mean = behaviour.mean(axis=0, dtype=float)
            std = behaviour.std(axis=0, dtype=float)
            self.scaling = np.array([mean.filled(0), np.ma.masked_equal(std, 0).filled(np.inf)])
        neuron_count = len(train.neurons)
        behaviour_count = self.scaling.shape[1]
        sources = np.pad(train.graph.neighbours, (0, behaviour_count))
        sources |= np.eye(len(sources), dtype=bool)
        sources[:neuron_count, neuron_count:] = True
        penalties = self._list_penalties(train)
        if len(penalties) > 1 and len({animal.copy_of or animal.id for animal in train}) > 1:
            training, validation = map(self._iterate_moments, train.split_validation())
        else:
            training = self._iterate_moments(train)
            validation = iter(())
        weights = fit_weights(training, validation, sources, self.lags, penalties)
        self.weights = weights[:, :neuron_count]

    def _list_penalties(self, train: TrainingSet) -> list[PenaltyPair]:
        self_penalties = [self.penalty] if self.penalty else PENALTIES
        is_official = train.official and not self.uses_behaviour
        is_separate = not (is_official or self.penalty) if self.apart is None else self.apart
        if not is_separate:
            return [(penalty, penalty) for penalty in self_penalties]
        if len(train) < 2:  # there is no validation animal
            return [(self_penalties[0], SINGLE_ANIMAL_OTHER_PENALTY)]
        return [(penalty, other) for penalty in self_penalties for other in OTHER_PENALTIES]

    def _iterate_moments(self, train: TrainingSet) -> Iterator[Moments]:
        for animal in train:
            x, mask = self._append_behaviour(animal.x, animal.mask, animal.behaviour)
            yield Moments(x, mask, train.horizon, self.lags)

    def _append_behaviour(
        self, x: np.ndarray, mask: np.ndarray, behaviour: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Append the z-scored behaviour columns, masked so that they are never targets."""
        if not self.uses_behaviour:
            return x, mask
        scaled = np.nan_to_num((behaviour - self.scaling[0]) / self.scaling[1])
        return np.hstack([x, scaled]), np.hstack([mask, np.zeros(scaled.shape, bool)])

    def predict(
        self, x: np.ndarray, mask: np.ndarray, behaviour: np.ndarray | None = None
    ) -> np.ndarray:
        inputs, _ = self._append_behaviour(x, mask, behaviour)
        sources = np.flatnonzero(inputs.any(axis=0))
        targets = np.flatnonzero(mask.any(axis=0))
        values = inputs.take(sources, axis=1).astype(np.float64)
        weights = self.weights[:, targets]
        predictions = np.tile(weights[0], (len(x), 1))
        for lag in range(min(self.lags, len(x))):
            predictions[lag:] += values[: len(x) - lag] @ weights[1 + sources * self.lags + lag]
        forecast = np.empty(x.shape, np.float32)
        forecast[:, targets] = predictions
        forecast[~has_history(mask, self.lags)] = np.nan
        return forecast

    def save_state(self) -> dict[str, np.ndarray]:
        state = {"weights": self.weights}
        if self.uses_behaviour:
            state["scaling"] = self.scaling
        return state

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.weights = state["weights"]
        self.scaling = state.get("scaling", self.scaling)
