"""Find recordings that appear under two names, which would be both trained on and tested.

Each window of a trace is hashed by the signs of its derivative. Sorting the hashes yields candidate
pairs of animals and their offset, without comparing every pair. A pair is a duplicate if the noise
of one predicts the noise of the other, which a shared stimulus cannot cause.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wormbench.worms.benchmark import Animal

BLUR_SIGMAS = (1.5, 2.5)  # in frames; blurring gives a smoothed duplicate the same hashes
WINDOW_FRAMES = 64  # every second frame gives one bit
MIN_SIGN_CHANGES = 4  # within a window
# One hash in SUBSAMPLE_FACTOR is kept for an animal with at least SUBSAMPLE_THRESHOLD samples.
SUBSAMPLE_FACTOR = 16
SUBSAMPLE_THRESHOLD = 20_000
MIN_MATCHES = 4
# Long recordings have sparse chance matches, so matches must be dense, and only a part is compared.
MAX_FRAMES_PER_MATCH = 500
COMPARED_FRAMES = 2000
FILTER_RADIUS = 6
MIN_SAMPLES = 100
MIN_EXPLAINED_FRACTION = 0.08  # of the noise variance
CHANCE_CORRECTION = 30  # divided by the sample count, the fraction that chance explains


def map_duplicates_to_originals(animals: Sequence[Animal]) -> dict[str, str]:
    """Map each animal's id to the smallest id among the animals with the same recording."""
    animal_ids = [animal.id for animal in animals]
    first_id_by_group: dict[int, str] = {}
    return {
        animal_id: first_id_by_group.setdefault(group, animal_id)
        for animal_id, group in sorted(zip(animal_ids, group_duplicates(animals), strict=True))
    }


def group_duplicates(animals: Sequence[Animal]) -> list[int]:
    """Return a group number for each animal. Animals with the same recording share one."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(animals)))
    for first, second, offset, frames in _find_candidates(animals):
        if groups.connected(first, second):
            continue
        if _has_same_noise(animals[first], animals[second], offset, frames):
            groups.merge(first, second)
    return [groups[index] for index in range(len(animals))]


def _hash_windows(animal: Animal, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes, with the neuron's column in the upper 32 bits, and their start frames."""
    from scipy.ndimage import gaussian_filter1d

    is_rising = gaussian_filter1d(animal.x, sigma, axis=0, order=1) > 0
    padding = max(WINDOW_FRAMES - len(is_rising), 0)
    hashes = np.pad(is_rising, ((0, padding), (0, 0))).astype(np.uint32)
    for bit_count in (1, 2, 4, 8, 16):
        hashes = hashes[: -2 * bit_count] << np.uint32(bit_count) | hashes[2 * bit_count :]
    is_selected = np.bitwise_count(hashes ^ hashes >> 1) >= MIN_SIGN_CHANGES
    if animal.mask.sum() >= SUBSAMPLE_THRESHOLD:
        # Selecting by value makes a duplicate keep the same hashes.
        is_selected &= hashes * np.uint32(2654435761) < 2**32 // SUBSAMPLE_FACTOR
    frames, columns = np.nonzero(is_selected)
    return columns << 32 | hashes[is_selected], frames.astype(np.int32)


def _hash_animals(animals: Sequence[Animal]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all hashes, with the start frame and the animal index of each."""
    hash_arrays, frame_arrays = zip(
        *(_hash_windows(animal, sigma) for animal in animals for sigma in BLUR_SIGMAS), strict=True
    )
    animal_indices = np.arange(len(hash_arrays), dtype=np.int32) // len(BLUR_SIGMAS)
    animal_indices = animal_indices.repeat(list(map(len, hash_arrays)))
    return np.concatenate(hash_arrays), np.concatenate(frame_arrays), animal_indices


def _find_candidates(animals: Sequence[Animal]) -> Iterator[tuple[int, int, int, range]]:
    """Yield two animal indices, the second's offset in frames, and the first's frames to test."""
    hashes, frames, animal_indices = _hash_animals(animals)
    order = hashes.argsort()
    hashes.sort()
    # Pairing only neighbours in this order still connects all duplicates.
    collisions = np.flatnonzero(hashes[1:] == hashes[:-1])
    first, second = np.sort([order[collisions], order[collisions + 1]], axis=0)
    matches = np.column_stack(
        [animal_indices[first], animal_indices[second], frames[second] - frames[first]]
    )
    pairs, inverse, counts = np.unique(matches, axis=0, return_inverse=True, return_counts=True)
    pair_order = inverse.ravel().argsort()
    pair_ends = counts.cumsum()
    match_frames = frames[first][pair_order]
    match_columns = hashes[collisions][pair_order] >> 32
    for index in np.flatnonzero((counts >= MIN_MATCHES) & (pairs[:, 0] != pairs[:, 1])):
        rows = slice(pair_ends[index] - counts[index], pair_ends[index])
        starts = match_frames[rows]
        span = np.ptp(starts)
        # By chance, one window of one neuron can match in several successive frames.
        is_scattered = np.ptp(match_columns[rows]) or span > WINDOW_FRAMES / 4
        if is_scattered and span <= MAX_FRAMES_PER_MATCH * counts[index]:
            first_index, second_index, offset = pairs[index].tolist()
            start = max(starts.min(), int(np.median(starts)) - COMPARED_FRAMES)
            end = min(starts.max(), start + COMPARED_FRAMES)
            compared_frames = range(start - WINDOW_FRAMES, end + 2 * WINDOW_FRAMES)
            yield first_index, second_index, offset, compared_frames


def _has_same_noise(first: Animal, second: Animal, offset: int, frames: range) -> bool:
    start = max(frames.start, 0, -offset)
    stop = min(frames.stop, len(first.x), len(second.x) - offset)
    if stop - start < 2 * FILTER_RADIUS + 3:
        return False
    mask = first.mask[start:stop] & second.mask[start + offset : stop + offset]
    is_common = mask.any(axis=0)
    first_noise, second_noise = (
        np.diff(np.where(mask, x, np.nan)[:, is_common], 2, axis=0)
        for x in (first.x[start:stop], second.x[start + offset : stop + offset])
    )
    explained_fraction = max(
        _compute_explained_fraction(first_noise, second_noise),
        _compute_explained_fraction(second_noise, first_noise),
    )
    return explained_fraction > MIN_EXPLAINED_FRACTION


def _compute_explained_fraction(source: np.ndarray, target: np.ndarray) -> float:
    """Regress `target` on a linear filter of `source`, and return the median R² beyond chance."""
    source = source / (np.sqrt(_sum_squares(source)) + 1e-30)
    target = target / (np.sqrt(_sum_squares(target)) + 1e-30)
    target = target[FILTER_RADIUS:-FILTER_RADIUS]
    is_finite = np.isfinite(target)
    if is_finite.sum() < MIN_SAMPLES:
        return 0.0
    windows = sliding_window_view(np.nan_to_num(source), 2 * FILTER_RADIUS + 1, axis=0)
    inputs = windows[is_finite].astype(np.float64)
    weights = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ target[is_finite])[0]
    sse = _sum_squares(target - windows @ weights)
    sst = _sum_squares(target)
    r2 = 1 - sse[sst > 0] / sst[sst > 0]
    return float(np.median(r2) - CHANCE_CORRECTION / is_finite.sum()) if len(r2) else 0.0


def _sum_squares(values: np.ndarray) -> np.ndarray:
    return np.nansum(values**2, axis=0)
