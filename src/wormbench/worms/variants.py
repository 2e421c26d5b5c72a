"""Derive variants of a benchmark: another horizon, causal inputs, or separate test data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral

import numpy as np

from wormbench.core.results import BenchmarkId
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import compute_digest
from wormbench.worms import drop_reasons
from wormbench.worms.benchmark import Animal, Benchmark, assemble_benchmark
from wormbench.worms.r2 import compute_sums, has_variance
from wormbench.worms.registry import NamedDataset, load_named_datasets

CALIBRATION_FRAMES = 200
MIN_CALIBRATION_SAMPLES = 20


@dataclass(frozen=True, eq=False, repr=False)
class _HorizonVariant(Benchmark):
    """A benchmark at a changed horizon, whose identity derives from the original's."""

    @cached_property
    def _base_benchmark(self) -> Benchmark:
        return Benchmark(**{field.name: getattr(self, field.name) for field in fields(self)})

    @cached_property
    def _source_dataset(self) -> NamedDataset | None:
        for horizon in {dataset.horizon for dataset in load_named_datasets().values()}:
            if dataset := replace(self._base_benchmark, horizon=horizon).named_dataset:
                return dataset
        return None

    @property
    def frozen(self) -> bool:
        return self._source_dataset is not None

    @cached_property
    def identity(self) -> BenchmarkId:
        """Return one identity for all builds of a named dataset, so they share references."""
        base = self._base_benchmark
        if base.named_dataset:
            return base.identity
        if dataset := self._source_dataset:
            digest = compute_digest([dataset.digest, self.horizon])
            return BenchmarkId(self.custom_name or f"{dataset.name}-h{self.horizon}", False, digest)
        return replace(base.identity, name=f"{base.name}-h{self.horizon}")


def change_horizon(benchmark: Benchmark, horizon: int | None) -> Benchmark:
    """Return the benchmark at `horizon` frames, or unchanged if `horizon` is None."""
    if horizon is None or horizon == benchmark.horizon:
        return benchmark
    max_horizon = min(map(_compute_max_horizon, (*benchmark.animals, *benchmark.training)))
    if not isinstance(horizon, Integral) or not 1 <= int(horizon) <= max_horizon:
        raise WormbenchError(
            "`horizon=...` must be an integer number of frames, and this data allows 1 to "
            f"{max_horizon}; got {horizon!r}."
        )
    variant = _create_horizon_variant(benchmark, int(horizon))
    for animal_id, sums in variant.persistence.items():
        if not has_variance(sums).any():
            raise WormbenchError(
                f"{animal_id} has no varying target {horizon} frames ahead. Lower `horizon=...`."
            )
    return variant


def resolve_horizon_variant(benchmark: Benchmark) -> Benchmark:
    """Give a named dataset built at another horizon the same identity as `change_horizon` does."""
    named_horizons = {dataset.horizon for dataset in load_named_datasets().values()}
    if benchmark.smoothed or benchmark.horizon in named_horizons:
        return benchmark
    variant = _create_horizon_variant(benchmark, benchmark.horizon)
    return variant if variant.frozen else benchmark


def build_causal_variant(benchmark: Benchmark) -> Benchmark:
    """Standardise each trace by a calibration period, which is then removed.

    Z-scoring a whole recording makes each trace sum to zero, so its past leaks the mean of its
    future. Standardising again cancels that shift and scale. Later values can be very large, so
    the scorer alone weights each neuron by its inverse variance.
    """
    if benchmark.causal:
        return benchmark
    min_length = min(
        end - start
        for animal in benchmark.animals
        for start, end in _get_session_spans(animal).values()
    )
    if min_length <= CALIBRATION_FRAMES + benchmark.horizon:
        raise WormbenchError(
            f"Causal inputs use {CALIBRATION_FRAMES} frames for calibration, so each session needs "
            f"more than {CALIBRATION_FRAMES + benchmark.horizon} frames; the shortest has "
            f"{min_length}."
        )
    animals = [_recalibrate_animal(animal, benchmark.neurons) for animal in benchmark.animals]
    variant = replace(
        assemble_benchmark(
            animals, benchmark.neurons, benchmark.horizon, benchmark.source, causal=True
        ),
        smoothed=benchmark.smoothed,
        custom_name=benchmark.custom_name,
        causal_filter=benchmark.causal_filter,
    )
    return resolve_horizon_variant(variant)


def build_held_out_benchmark(train: Benchmark, test: Benchmark) -> Benchmark:
    """Return a single fold with the neurons of `train`. Other neurons of `test` are unscored."""
    from wormbench.worms.build.duplicates import group_duplicates

    _require_compatible(train, test)
    if not set(train.neurons) & set(test.neurons):
        raise WormbenchError(
            "The two datasets share no neuron. Build both with one `neurons=...` list."
        )
    # Index -1 selects the empty column that `reorder_columns` appends.
    columns = [test.neurons.index(name) if name in test.neurons else -1 for name in train.neurons]

    def reorder_columns(array: np.ndarray) -> np.ndarray:
        return np.pad(array, ((0, 0), (0, 1))).take(columns, 1)

    animals = [
        replace(
            animal,
            x=reorder_columns(animal.x),
            mask=reorder_columns(animal.mask),
            fold=0,
            positions=None,
        )
        for animal in test.animals
    ]
    groups = group_duplicates([*animals, *train.animals])
    training_groups = set(groups[len(animals) :])
    duplicate_ids = [
        animal.id
        for animal, group in zip(animals, groups, strict=False)
        if group in training_groups
    ]
    if duplicate_ids:
        raise WormbenchError(
            f"The training data also holds the test recordings {format_name_list(duplicate_ids)}, "
            "so the score would be too high. Remove them from one of the two."
        )
    return replace(
        assemble_benchmark(animals, train.neurons, train.horizon, test.source, train.causal),
        training=train.animals,
        unscored=tuple(neuron for neuron in test.neurons if neuron not in train.neurons),
        smoothed=train.smoothed or test.smoothed,
        causal_filter={data.causal_filter for data in (train, test) if data.smoothed} == {True},
        custom_name=test.custom_name and f"{test.custom_name}-held-out",
    )


def _create_horizon_variant(benchmark: Benchmark, horizon: int) -> _HorizonVariant:
    values = {field.name: getattr(benchmark, field.name) for field in fields(Benchmark)}
    values["horizon"] = horizon
    return _HorizonVariant(**values)


def _compute_max_horizon(animal: Animal) -> int:
    """Return the largest horizon at which no forecast spans two sessions."""
    pauses = (
        following[0] - previous[1] for previous, following in pairwise(animal.sessions.values())
    )
    return min([len(animal.x) - 2, *pauses])


def _get_session_spans(animal: Animal) -> Mapping[str, Sequence[int]]:
    return animal.sessions or {"": (0, len(animal.x))}


def _recalibrate_animal(animal: Animal, neurons: Sequence[str]) -> Animal:
    """Calibrate each session. Remove the first calibration period, and mask the later ones."""
    x = np.zeros_like(animal.x)
    mask = np.zeros_like(animal.mask)
    is_dropped = np.zeros(len(neurons), bool)
    for start, end in _get_session_spans(animal).values():
        calibration = slice(start, start + CALIBRATION_FRAMES)
        rows = slice(calibration.stop, end)
        sums = compute_sums(animal.x[calibration], animal.x[calibration], animal.mask[calibration])
        is_usable = has_variance(sums) & (sums.n >= MIN_CALIBRATION_SAMPLES)
        std = np.sqrt(np.divide(sums.sst, sums.n, out=np.ones_like(sums.n), where=is_usable))
        mask[rows] = animal.mask[rows] & is_usable
        x[rows] = np.where(mask[rows], (animal.x[rows] - sums.mean) / std, 0)
        is_dropped |= animal.mask[start:end].any(axis=0) & ~is_usable
    dropped = {
        neurons[column]: drop_reasons.NOT_CALIBRATED
        for column in np.flatnonzero(is_dropped).tolist()
    }
    return replace(
        animal,
        x=x[CALIBRATION_FRAMES:],
        mask=mask[CALIBRATION_FRAMES:],
        dropped={**animal.dropped, **dropped},
        time=None if animal.time is None else animal.time[CALIBRATION_FRAMES:],
        heat_frame=animal.heat_frame and animal.heat_frame - CALIBRATION_FRAMES,
        sessions={
            name: (start, end - CALIBRATION_FRAMES)
            for name, (start, end) in animal.sessions.items()
        },
    )


def _require_compatible(train: Benchmark, test: Benchmark) -> None:
    from wormbench.worms.sources.resample import RATE_TOLERANCE

    if train.horizon != test.horizon:
        raise WormbenchError(
            f"The horizon is {train.horizon} frames in the training data and {test.horizon} in the "
            f"test data. Build the test data with `horizon={train.horizon}`."
        )
    if train.causal != test.causal:
        raise WormbenchError(
            "The two datasets are normalised differently. Use one `normalise=...`."
        )
    if train.period and test.period:
        min_period, max_period = sorted((train.period, test.period))
        if max_period > min_period * (1 + RATE_TOLERANCE):
            raise WormbenchError(
                f"Frames are {train.period:.3g} s apart in the training data and {test.period:.3g} "
                f"s in the test data. Build the faster one with `resample={max_period:.3g}`."
            )
