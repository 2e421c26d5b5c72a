"""Score ridge on hundreds of graphs at once, without computing forecasts.

An animal's squared error is a quadratic form of the weights in its Gram matrix. So a graph costs
one small solve for each neuron and fold, and one such form for each neuron and animal. The
systems are too small for LAPACK to be fast, so Numba kernels solve them.

A symmetric matrix is packed as its upper triangle, with entry (i, j) at `row_offsets[i] + j`. Each
graph's row of `column_masks` selects its inputs and, last, the target. A solution holds the weights
of the inputs and −1 for the target, so that it maps a row of the design matrix to its residual.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from wormbench import Animal, Benchmark, Graph, WormbenchError, compile_cached
from wormbench_baselines.forecast.ridge import Ridge, has_history, stack_lags
from wormbench_baselines.forecast.simd import LANES, load, load_scalar, store, sum_lanes

# One penalty for every graph keeps them exchangeable. Validation selects this one for the
# connectome in all five official folds.
DEFAULT_PENALTY = 100.0
MAX_THREADS = 8
FRAMES_PER_BATCH = 4096
BLOCK_ROWS = 4  # rows of the Cholesky factor that are updated together
# Below this fraction of its diagonal entry, a pivot has too few digits left in single precision.
MIN_RELATIVE_PIVOT = 1e-5


class RidgeSweep:
    """Hold every animal's Gram matrix of the columns [1, each neuron's lags, each target]."""

    def __init__(self, benchmark: Benchmark, model: Ridge) -> None:
        self.animals = benchmark.animals
        self.horizon = benchmark.horizon
        self.lags = model.lags
        self.penalty = model.penalty or DEFAULT_PENALTY
        self.input_count = 1 + len(benchmark.neurons) * self.lags
        self.column_count = self.input_count + len(benchmark.neurons)
        self.upper_triangle = np.triu(np.ones((self.column_count, self.column_count), bool))
        self.diagonal_offsets = np.cumsum(np.append(0, np.arange(self.column_count, 1, -1)))
        self.row_offsets = self.diagonal_offsets - np.arange(self.column_count)
        self.usable = [
            has_history(a.mask, self.lags)[: -self.horizon] & a.mask[self.horizon :]
            for a in self.animals
        ]
        self.has_rows = np.array([usable.any(axis=0) for usable in self.usable])
        # Each animal occupies one lane of a SIMD vector.
        group_count = math.ceil(len(self.animals) / LANES)
        grams = allocate_aligned(group_count * self.upper_triangle.sum(), LANES)
        self.grams = grams.reshape(group_count, -1, LANES)
        self.animal_folds = np.unique([a.fold for a in self.animals], return_inverse=True)[1]

    def store_gram(self, animal_index: int) -> None:
        frames = np.flatnonzero(self.usable[animal_index].any(axis=1))
        group, lane = divmod(animal_index, LANES)
        self.grams[group, :, lane] = self._compute_gram(self.animals[animal_index], frames)

    def compute_errors(self, neuron: int, sources: np.ndarray) -> np.ndarray:
        """Return (graphs, animals) squared errors on the frames at which `neuron` has a history."""
        column_masks = np.zeros((len(sources), self.column_count), bool)
        column_masks[:, 1 : self.input_count] = sources.repeat(self.lags, axis=1)
        column_masks[:, [0, self.input_count + neuron]] = True
        has_rows = self.has_rows[:, neuron]
        gap_designs = {}  # the rows of an animal's Gram matrix that are unusable for this neuron
        for index in np.flatnonzero(has_rows).tolist():
            usable = self.usable[index]
            frames = np.flatnonzero(usable.any(axis=1) & ~usable[:, neuron])
            if len(frames):
                gap_designs[index] = self._build_design(self.animals[index], frames)
        solutions = self._fit_folds(neuron, column_masks, gap_designs)
        lane_folds = self._group_into_lanes(self.animal_folds)
        errors = np.hstack(
            [
                compute_squared_errors(grams, self.row_offsets, column_masks, solutions, folds)
                for grams, folds in zip(self.grams, lane_folds, strict=True)
            ]
        )[:, : len(has_rows)].astype(np.float64)
        for animal_index, design in gap_designs.items():
            residuals = solutions[self.animal_folds[animal_index]] @ design.T
            errors[:, animal_index] -= (residuals**2).sum(axis=1)
        return errors * has_rows

    def _fit_folds(
        self, neuron: int, column_masks: np.ndarray, gap_designs: dict[int, np.ndarray]
    ) -> np.ndarray:
        """Return (folds, graphs, columns) weights, with −1 for the target."""
        folds = np.arange(self.animal_folds.max() + 1)
        is_tested = self._group_into_lanes(
            (self.animal_folds[:, None] == folds) & self.has_rows[:, neuron, None]
        )
        test_grams = np.zeros((len(folds), self.grams.shape[1]), np.float32)
        for grams, fold_mask in zip(self.grams, is_tested.astype(np.float32), strict=True):
            test_grams += fold_mask.T @ grams.T
        for fold in np.unique(self.animal_folds[list(gap_designs)]):
            design = np.vstack(
                [rows for index, rows in gap_designs.items() if self.animal_folds[index] == fold]
            )
            test_grams[fold] -= (design.T @ design)[self.upper_triangle]
        systems = (1 - np.eye(len(folds), dtype=np.float32)) @ test_grams
        is_untrained = systems[:, 0] == 0
        systems[:, self.diagonal_offsets[1 : self.input_count]] += self.penalty
        systems[is_untrained, 0] = 1
        solutions = np.zeros((len(folds), *column_masks.shape), np.float32)
        if not solve_systems(systems, self.row_offsets, column_masks, solutions):
            raise WormbenchError(
                f"The traces are too collinear for ridge with a penalty of {self.penalty:g}. "
                f"Try `settings={{'penalty': {100 * self.penalty:g}}}`."
            )
        solutions[is_untrained, :, 1 + neuron * self.lags] = 1  # persistence, as for NaN
        return solutions

    def _compute_gram(self, animal: Animal, frames: np.ndarray) -> np.ndarray:
        gram = np.zeros(self.upper_triangle.shape)
        for start in range(0, len(frames), FRAMES_PER_BATCH):
            batch = frames[start : start + FRAMES_PER_BATCH]
            design = self._build_design(animal, batch).astype(np.float64)
            gram += design.T @ design
        return gram[self.upper_triangle]

    def _build_design(self, animal: Animal, frames: np.ndarray) -> np.ndarray:
        history = stack_lags(animal.x, self.lags)[frames].reshape(len(frames), -1)
        ones = np.ones((len(frames), 1), np.float32)
        return np.hstack([ones, history, animal.x[frames + self.horizon]], dtype=np.float32)

    def _group_into_lanes(self, by_animal: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(self.grams) * LANES, *by_animal.shape[1:]), by_animal.dtype)
        padded[: len(by_animal)] = by_animal
        return padded.reshape(-1, LANES, *by_animal.shape[1:])


def score_graphs(
    benchmark: Benchmark, graphs: Sequence[Graph], model: Ridge
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R² of `run ridge` at one penalty, as (graphs, animals) and (graphs, neurons)."""
    sweep = RidgeSweep(benchmark, model)
    animals = benchmark.animals
    neuron_count = len(benchmark.neurons)
    sources = np.array([graph.neighbours for graph in graphs]) | np.eye(neuron_count, dtype=bool)
    weights = np.array([benchmark.weights(animal) for animal in animals])
    fallback_errors = np.array(
        [_compute_fallback_errors(a, benchmark.horizon, model.lags) for a in animals]
    )
    sums = [benchmark.persistence[animal.id] for animal in animals]
    sst = np.array([animal_sums.sst for animal_sums in sums])
    has_variance = np.array([animal_sums.varies for animal_sums in sums])
    by_animal = np.ones((len(graphs), len(animals)))
    by_neuron = np.ones((len(graphs), neuron_count))
    with threadpool_limits(1), ThreadPoolExecutor(min(cpu_count(), MAX_THREADS)) as pool:
        list(pool.map(sweep.store_gram, range(len(animals))))
        neuron_errors = pool.map(sweep.compute_errors, range(neuron_count), sources.swapaxes(0, 1))
        for k, errors in enumerate(neuron_errors):
            errors = (errors + fallback_errors[:, k]) * weights[:, k]
            by_animal -= errors / sst.sum(axis=1)
            is_scored = has_variance[:, k]
            if is_scored.any():
                by_neuron[:, k] -= (errors[:, is_scored] / sst[is_scored, k]).mean(1)
            else:
                by_neuron[:, k] = np.nan
    return by_animal, by_neuron


def _compute_fallback_errors(animal: Animal, horizon: int, lags: int) -> np.ndarray:
    """Return each neuron's persistence error on the frames at which ridge predicts NaN."""
    frames, neurons = np.nonzero(
        animal.scored(horizon) & ~has_history(animal.mask, lags)[:-horizon]
    )
    errors = animal.x[frames, neurons].astype(np.float64) - animal.x[frames + horizon, neurons]
    return np.bincount(neurons, errors**2, animal.x.shape[1])


@compile_cached(nogil=True)
def allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Return a float32 matrix of zeros that is aligned to cache lines, for fast vector loads."""
    values = np.zeros(row_count * column_count + LANES, np.float32)
    start = np.intp(LANES) - np.intp(values.ctypes.data // np.uintp(4) % np.uintp(LANES))
    return values[start : start + row_count * column_count].reshape(row_count, column_count)


@compile_cached(nogil=True)
def solve_systems(
    systems: np.ndarray, row_offsets: np.ndarray, column_masks: np.ndarray, solutions: np.ndarray
) -> bool:
    """Fill `solutions`, (systems, graphs, columns). Return False if a system is ill-conditioned."""
    width = (column_masks.shape[1] // LANES + 3) * LANES
    factor = allocate_aligned(width, width)
    solution = allocate_aligned(1, width)
    columns, sizes = _list_columns(column_masks)
    for system in range(len(systems)):
        for graph in range(len(column_masks)):
            size = sizes[graph]
            if not _factorise(systems[system], row_offsets, columns[graph, :size], factor):
                return False
            for j in range(size + LANES):
                solution[0, j] = 0
            solution[0, size - 1] = -1
            for i in range(size - 2, -1, -1):
                dot_product = load(factor, i, i + 1) * load(solution, 0, i + 1)
                for j in range(i + 1 + LANES, size, LANES):
                    dot_product += load(factor, i, j) * load(solution, 0, j)
                solution[0, i] = -sum_lanes(dot_product) / factor[i, i]
            for i in range(size):
                solutions[system, graph, columns[graph, i]] = solution[0, i]
    return True


@compile_cached(nogil=True, error_model="numpy")
def _factorise(
    system: np.ndarray, row_offsets: np.ndarray, columns: np.ndarray, factor: np.ndarray
) -> bool:
    """Write the upper Cholesky factor of `columns` to `factor`, except for the target's row."""
    size = len(columns)
    for i in range(0, size - 1, BLOCK_ROWS):
        first_column = i - i % LANES
        for row in range(i, i + BLOCK_ROWS):
            for j in (first_column, size):
                store(factor, row, j, load(factor, len(factor) - 1, 0))  # the last row is zero
            if row < size:
                # Unsigned indices skip Numba's check for negative ones.
                offset = np.uintp(row_offsets[columns[row]])
                for j in range(np.uintp(row), np.uintp(size)):
                    factor[np.uintp(row), j] = system[offset + columns[j]]
        for j in range(first_column, size, LANES):
            # a, b, c and d accumulate rows i to i + 3.
            a = load(factor, i, j)
            b = load(factor, i + 1, j)
            c = load(factor, i + 2, j)
            d = load(factor, i + 3, j)
            for k in range(i):
                upper_row = load(factor, k, j)
                a = a - load_scalar(factor, k, i) * upper_row
                b = b - load_scalar(factor, k, i + 1) * upper_row
                c = c - load_scalar(factor, k, i + 2) * upper_row
                d = d - load_scalar(factor, k, i + 3) * upper_row
            store(factor, i, j, a)
            store(factor, i + 1, j, b)
            store(factor, i + 2, j, c)
            store(factor, i + 3, j, d)
        for row in range(i, min(i + BLOCK_ROWS, size - 1)):
            pivot = load_scalar(factor, row, row)
            for k in range(i, row):
                pivot -= load_scalar(factor, k, row) ** 2
            if not pivot > MIN_RELATIVE_PIVOT * system[row_offsets[columns[row]] + columns[row]]:
                return False
            scale = np.float32(1) / np.sqrt(pivot)
            for j in range(first_column, size, LANES):
                a = load(factor, row, j)
                for k in range(i, row):
                    a = a - load_scalar(factor, k, row) * load(factor, k, j)
                store(factor, row, j, a * scale)
    return True


@compile_cached(nogil=True)
def compute_squared_errors(
    grams: np.ndarray,
    row_offsets: np.ndarray,
    column_masks: np.ndarray,
    solutions: np.ndarray,
    lane_folds: np.ndarray,
) -> np.ndarray:
    """Return (graphs, LANES) errors. Each column of `grams` is one animal's Gram matrix."""
    errors = np.zeros((len(column_masks), LANES), np.float32)
    lane_solutions = allocate_aligned(column_masks.shape[1], LANES)
    columns, sizes = _list_columns(column_masks)
    for graph in range(len(column_masks)):
        design = columns[graph, : sizes[graph]]
        for i in range(len(design)):
            for lane in range(LANES):
                lane_solutions[i, lane] = solutions[lane_folds[lane], graph, design[i]]
        error = load(errors, graph, 0)
        for i in range(len(design)):
            offset = row_offsets[design[i]]
            row = load(grams, offset + design[i], 0) * load(lane_solutions, i, 0) * 0.5
            for j in range(np.uintp(i + 1), np.uintp(len(design))):
                row += load(grams, offset + design[j], 0) * load(lane_solutions, j, 0)
            error += row * load(lane_solutions, i, 0)
        store(errors, graph, 0, error * 2)
    return errors


@compile_cached(nogil=True)
def _list_columns(column_masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's true entries, padded, and their counts."""
    columns = np.zeros(column_masks.shape, np.uint32)
    sizes = np.zeros(len(column_masks), np.intp)
    for graph in range(len(column_masks)):
        for column in range(column_masks.shape[1]):
            columns[graph, sizes[graph]] = column
            sizes[graph] += column_masks[graph, column]
    return columns, sizes
