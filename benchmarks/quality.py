"""Measure the sensitivity and the cost of the checks for smoothing and for duplicates.

Usage: python benchmarks/quality.py, beside a built ./wormbench.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage, signal

import wormbench
from wormbench.worms.build.duplicates import map_duplicates_to_originals
from wormbench.worms.build.pipeline import build_benchmark
from wormbench.worms.build.quality_checks import is_smoothed

TRIMMED_FRAMES = 37
COPY_PREFIX = "x"
TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.copy,
    "rounded to 1 decimal": lambda x: x.round(1),
    **{
        f"Gaussian, sd {sd}": partial(ndimage.gaussian_filter1d, sigma=sd, axis=0)
        for sd in (0.4, 0.5, 0.6, 1, 2, 4)
    },
    **{
        f"mean of {size}": partial(ndimage.uniform_filter1d, size=size, axis=0)
        for size in (3, 5, 9, 21)
    },
    "Savitzky-Golay, 13": lambda x: signal.savgol_filter(x, 13, 3, axis=0),
    "median of 5": lambda x: ndimage.median_filter(x, (5, 1)),
}


def make_trimmed_copy(animal):
    x = animal.x[TRIMMED_FRAMES:]
    return replace(animal, id=COPY_PREFIX + animal.id, x=x, mask=animal.mask[TRIMMED_FRAMES:])


animals = wormbench.load().animals
for name, transform in TRANSFORMS.items():
    transformed = [replace(animal, x=transform(animal.x) * animal.mask) for animal in animals]
    smoothed_count = sum(
        is_smoothed(np.where(animal.mask, animal.x, np.nan)) for animal in transformed
    )
    original_ids = map_duplicates_to_originals([*animals, *map(make_trimmed_copy, transformed)])
    detected_count = sum(original_ids[COPY_PREFIX + animal.id] == animal.id for animal in animals)
    false_match_count = sum(
        original_id not in (animal_id, animal_id.removeprefix(COPY_PREFIX))
        for animal_id, original_id in original_ids.items()
    )
    print(
        f"{name:22} {smoothed_count:2} of {len(animals)} detected as smoothed; "
        f"{detected_count:2} detected as trimmed copies; {false_match_count} false matches"
    )

for animal_count in (38, 190, 380):
    simulated_animals = build_benchmark("simulated", animals=animal_count).animals
    start = time.process_time()
    map_duplicates_to_originals(simulated_animals)
    seconds = time.process_time() - start
    print(f"{animal_count} animals: {seconds:.2f} s, {1000 * seconds / animal_count:.1f} ms each")
