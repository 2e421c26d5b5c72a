"""The rollout benchmark: chunk layout, split, normalisation and frozen evaluation starts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

import numpy as np

from wormbench.core.results import BenchmarkId
from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest
from wormbench.tasks.rollout.training_set import select_validation_sequences

SPLIT_SEED = 101
TRAINING_FRACTION = 0.8
DEFAULT_CHUNK_STEPS = 180
CHUNKS_PER_ROLLOUT = 5
MAX_STARTS_PER_SEQUENCE = 4
MIN_REGION_SD = 1e-6
# The size of the benchmark that `check` uses.
SAMPLE_SEQUENCES = 5
SAMPLE_CHUNKS = 10
SAMPLE_REGIONS = 16

Start = tuple[int, int]  # the indices of a sequence and a chunk in the tensor


@dataclass(frozen=True, eq=False)
class ChunkLayout:
    """The location of the tensor's S sequences of C chunks in the source table."""

    sequence_ids: np.ndarray  # (S,)
    first_position: np.ndarray  # (S, C): the itemPosition of each chunk's first step
    contiguous: np.ndarray  # (S, C) bool: False for padding, or for a gap in itemPosition


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    HOLDS_TEST_DATA = True

    tensor: np.ndarray  # (sequences, chunks, regions, steps) float32, memory-mapped
    regions: tuple[str, ...]
    layout: ChunkLayout
    rate_hz: float = 30
    official: bool = False
    simulated: bool = False
    short: bool = False  # score one window after the context, instead of a long rollout
    is_validation: bool = False  # score the training sequences that `split_validation` holds out
    source_fingerprints: tuple[str, ...] = ()  # of the tensors and tables that no worker may open
    # The source table's columns that are not regions, each with the reason. It is not stored.
    dropped_columns: Mapping[str, str] = field(default_factory=dict)

    @property
    def context_steps(self) -> int:
        return self.tensor.shape[-1] // 2

    @property
    def steps(self) -> int:
        """Return the number of steps in a forecast."""
        return self.context_steps * (1 if self.short else 2 * (CHUNKS_PER_ROLLOUT - 1))

    @cached_property
    def is_finite(self) -> np.ndarray:
        """Return the (S, C) mask of the chunks whose values are all finite."""
        return np.array([np.isfinite(sequence).all(axis=(1, 2)) for sequence in self.tensor])

    @property
    def usable(self) -> np.ndarray:
        """Return the (S, C) mask of the finite, contiguous chunks. Each is one short window."""
        return self.is_finite & self.layout.contiguous

    @cached_property
    def can_start(self) -> np.ndarray:
        """Return the (S, C) mask of the chunks that begin five usable chunks without a gap."""
        adjoins_next = np.diff(self.layout.first_position) == self.tensor.shape[-1]
        mask = self.usable
        for _ in range(CHUNKS_PER_ROLLOUT - 1):
            mask = self.usable & np.pad(adjoins_next & mask[:, 1:], ((0, 0), (0, 1)))
        return mask

    @cached_property
    def split(self) -> dict[str, np.ndarray]:
        """Return the indices of the training sequences, and of the scored `validation` ones."""
        candidates = np.flatnonzero(self.is_finite.any(axis=1))
        if len(candidates) < 2:
            raise WormbenchError(
                "The split needs at least 2 sequences with a chunk of finite values; "
                f"got {len(candidates)}."
            )
        shuffled = np.random.RandomState(SPLIT_SEED).permutation(candidates)
        train_count = int(TRAINING_FRACTION * len(shuffled))
        train = np.sort(shuffled[:train_count])
        validation = np.sort(shuffled[train_count:])
        if self.is_validation:
            validation = select_validation_sequences(train[self.usable[train].any(axis=1)])
            train = np.setdiff1d(train, validation)
        return {"train": train, "validation": validation}

    @cached_property
    def mean_and_sd(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each region's mean and standard deviation over the training contexts."""
        mean = self._average_training_contexts(lambda contexts: contexts)
        variance = self._average_training_contexts(lambda contexts: (contexts - mean[:, None]) ** 2)
        return mean, np.maximum(np.sqrt(variance), MIN_REGION_SD)

    @cached_property
    def starts(self) -> list[Start]:
        """Return up to four evenly spread starts per validation sequence, without overlap."""
        starts = []
        for sequence in self.split["validation"].tolist():
            disjoint_chunks: list[int] = []
            for chunk in np.flatnonzero(self.can_start[sequence]).tolist():
                if not disjoint_chunks or chunk >= disjoint_chunks[-1] + CHUNKS_PER_ROLLOUT:
                    disjoint_chunks.append(chunk)
            start_count = min(len(disjoint_chunks), MAX_STARTS_PER_SEQUENCE)
            indices = np.linspace(0, len(disjoint_chunks) - 1, start_count).astype(int)
            starts += [(sequence, disjoint_chunks[index]) for index in indices]
        if not starts:
            raise WormbenchError(
                f"No validation sequence has {CHUNKS_PER_ROLLOUT} consecutive chunks of "
                f"{self.tensor.shape[-1]} steps without a gap or NaN. Build with a smaller "
                "`chunk=...`."
            )
        return starts

    @cached_property
    def evaluated_rollouts(self) -> np.ndarray:
        """Return the rollouts at `starts`, as (starts, context_steps + steps, regions)."""
        return np.array([self.get_rollout(start) for start in self.starts])

    @cached_property
    def identity(self) -> BenchmarkId:
        if self.official:
            dataset_name = "widefield"
        else:
            dataset_name = "widefield-simulated" if self.simulated else "widefield-custom"
        rounded_moments = [f"{value:.6g}" for value in np.ravel(self.mean_and_sd)]
        digest = compute_digest(
            [self.regions, self.starts, rounded_moments], [self.evaluated_rollouts]
        )
        return BenchmarkId(f"{dataset_name}-{self.steps}", self.official, digest, self.simulated)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        mean, sd = self.mean_and_sd
        return (values - mean) / sd

    def denormalise(self, values: np.ndarray) -> np.ndarray:
        mean, sd = self.mean_and_sd
        return values * sd + mean

    def iter_windows(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the normalised context and target of each short window, each (steps, regions)."""
        for sequence in self.split[split]:
            for chunk in self.get_chunks(sequence):
                yield chunk[: self.context_steps], chunk[self.context_steps :]

    def get_chunks(self, sequence: int) -> np.ndarray:
        """Return a sequence's usable chunks, normalised, as (chunks, steps, regions)."""
        return self.normalise(self.tensor[sequence, self.usable[sequence]].mT).astype(np.float32)

    def get_rollout(self, start: Start) -> np.ndarray:
        """Return a context and its continuation in the recording's units, as (steps, regions)."""
        sequence, chunk = start
        traces = np.hstack(list(self.tensor[sequence, chunk : chunk + CHUNKS_PER_ROLLOUT]))
        return traces.T[: self.context_steps + self.steps]

    def get_start_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each start's sequenceId, and the itemPosition of its first forecast step."""
        sequences, chunks = np.transpose(self.starts)
        positions = self.layout.first_position[sequences, chunks] + self.context_steps
        return self.layout.sequence_ids[sequences], positions

    def _average_training_contexts(
        self, transform: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return each region's mean of `transform`, reading one sequence at a time."""
        total = np.zeros(self.tensor.shape[2])
        for sequence in self.split["train"]:
            contexts = self.tensor[sequence, self.is_finite[sequence], :, : self.context_steps]
            total += transform(contexts.astype(np.float64)).sum(axis=(0, 2))
        return total / (self.is_finite[self.split["train"]].sum() * self.context_steps)


def split_into_chunks(
    sequence_ids: np.ndarray, positions: np.ndarray, chunk_steps: int
) -> tuple[ChunkLayout, np.ndarray]:
    """Return the layout, and each row's index in a flat (S, C, chunk_steps) grid.

    A row that belongs to no complete chunk has the index −1.
    """
    row_order = np.lexsort((positions, sequence_ids))
    sequence_ids = sequence_ids[row_order]
    positions = positions[row_order]
    is_duplicate = (sequence_ids[1:] == sequence_ids[:-1]) & (positions[1:] == positions[:-1])
    if is_duplicate.any():
        row = is_duplicate.argmax()
        raise WormbenchError(
            f"Sequence {sequence_ids[row]} has itemPosition {positions[row]} twice. Keep one row."
        )
    unique_ids, first_rows, row_counts = np.unique(
        sequence_ids, return_index=True, return_counts=True
    )
    has_chunk = row_counts >= chunk_steps
    if not has_chunk.any():
        raise WormbenchError(
            f"A chunk has {chunk_steps} steps, but the longest sequence has {row_counts.max()} "
            "rows. Use a smaller `chunk=...`."
        )
    first_rows = first_rows[has_chunk]
    chunk_counts = row_counts[has_chunk] // chunk_steps
    first_position = np.zeros((len(chunk_counts), chunk_counts.max()), np.int64)
    contiguous = np.zeros(first_position.shape, bool)
    grid_indices = np.full(len(row_order), -1)
    for sequence, (first_row, chunk_count) in enumerate(zip(first_rows, chunk_counts, strict=True)):
        row_count = chunk_count * chunk_steps
        rows = slice(first_row, first_row + row_count)
        grid = positions[rows].reshape(chunk_count, chunk_steps)
        first_position[sequence, :chunk_count] = grid[:, 0]
        contiguous[sequence, :chunk_count] = grid[:, -1] - grid[:, 0] == chunk_steps - 1
        offset = sequence * first_position.shape[1] * chunk_steps
        grid_indices[row_order[rows]] = offset + np.arange(row_count)
    return ChunkLayout(unique_ids[has_chunk], first_position, contiguous), grid_indices


def build_sample_benchmark(benchmark: Benchmark | None) -> Benchmark:
    """Return a few sequences of `benchmark`, or of smoothed noise if it is None."""
    if benchmark:
        indices = np.flatnonzero(benchmark.can_start.any(axis=1))[:SAMPLE_SEQUENCES]
        layout = ChunkLayout(*(array[indices] for array in astuple(benchmark.layout)))
        return replace(benchmark, tensor=benchmark.tensor[indices], layout=layout, official=False)
    from scipy.signal import lfilter

    shape = (SAMPLE_SEQUENCES, SAMPLE_REGIONS, SAMPLE_CHUNKS * DEFAULT_CHUNK_STEPS)
    traces = lfilter([1], [1, -0.95], np.random.default_rng(0).normal(size=shape))
    tensor = traces.astype(np.float32).reshape(*shape[:2], SAMPLE_CHUNKS, -1).swapaxes(1, 2)
    first_position = np.tile(DEFAULT_CHUNK_STEPS * np.arange(SAMPLE_CHUNKS), (SAMPLE_SEQUENCES, 1))
    contiguous = np.ones(first_position.shape, bool)
    layout = ChunkLayout(np.arange(SAMPLE_SEQUENCES), first_position, contiguous)
    regions = tuple(f"region{index}" for index in range(SAMPLE_REGIONS))
    return Benchmark(tensor, regions, layout, simulated=True)
