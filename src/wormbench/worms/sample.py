"""Build a small benchmark, on which a model can be checked in seconds."""

from dataclasses import replace

from wormbench.worms.benchmark import Benchmark

ANIMAL_COUNT = 6
TEST_ANIMAL_COUNT = 2
FRAME_COUNT = 256


def build_sample_benchmark(benchmark: Benchmark | None) -> Benchmark:
    """Return the first frames of a subset of the animals, or simulated animals for None."""
    if benchmark is None:
        from wormbench.worms.build.pipeline import build_benchmark

        return build_benchmark("simulated", animals=ANIMAL_COUNT, frames=FRAME_COUNT)
    training_animals, test_animals = benchmark.split(min(benchmark.folds))
    selected_animals = test_animals[:TEST_ANIMAL_COUNT] + [
        replace(animal, fold=test_animals[0].fold + 1)
        for animal in training_animals[: ANIMAL_COUNT - TEST_ANIMAL_COUNT]
    ]
    rows = slice(FRAME_COUNT + benchmark.horizon)
    animals = tuple(
        replace(
            animal,
            x=animal.x[rows],
            mask=animal.mask[rows],
            time=None if animal.time is None else animal.time[rows],
        )
        for animal in selected_animals
    )
    return replace(benchmark, animals=animals, training=())
