"""Simulated worms: a noisy rate network on the real connectome, seen through calcium imaging.

The constants make persistence and ridge score near their real values. It is a test bed for models
and for the harness, not a model of the animal.
"""

from collections.abc import Sequence

import numpy as np

from wormbench.atlas import anatomy
from wormbench.errors import WormbenchError
from wormbench.worms.sources import SIMULATED_PREFIX
from wormbench.worms.sources.recording import Recording

FRAME_SECONDS = 0.6
WARM_UP_FRAMES = 100
MAX_SAMPLES = 200_000_000

CHEMICAL_GAIN = 0.45
GAP_GAIN = 0.25
INHIBITORY_FRACTION = 0.35
STATE_COUNT = 3  # behavioural states, such as forward, reverse and turn
BOUT_FRAMES = 35
BEHAVIOUR_GAIN = 0.3
INTRINSIC_NOISE = 0.45
CALCIUM_FRAMES = 5.5
IMAGING_NOISE = 0.34
SHARED_DRIVE = 0.5
CROSSTALK = 0.5
CROSSTALK_RANGE = 0.03  # about 3 µm
DROPOUT_FRACTION = 0.05  # of traces


def simulate(
    neurons: Sequence[str],
    *,
    animals: int = 38,
    frames: int = 1600,
    wiring: float = 1.0,
    seed: int = 0,
    confounded: bool = False,
) -> list[Recording]:
    """Return one simulated recording per animal.

    `wiring` scales every synapse: at 0 the connectome has no effect on activity. `confounded` adds
    effects that resemble wiring: left and right partners share their drive, and nearby neurons
    have optical crosstalk.
    """
    if not (0 <= wiring <= 3 and animals >= 2 and frames >= 100 and seed >= 0):
        raise WormbenchError(
            "A simulation needs wiring from 0 to 3, 2 or more animals, 100 or more frames and a "
            f"seed of 0 or more; got {wiring=}, {animals=}, {frames=} and {seed=}."
        )
    sample_count = animals * frames * len(neurons)
    if sample_count > MAX_SAMPLES:
        raise WormbenchError(
            f"A simulation holds at most {MAX_SAMPLES:,} samples; got {sample_count:,}. "
            "Lower `animals=...` or `frames=...`."
        )
    rng = np.random.default_rng(seed)
    mixing = np.eye(len(neurons))
    if confounded:
        mixing += SHARED_DRIVE * anatomy.find_mirror_pairs(neurons)
    mixing /= np.linalg.norm(mixing, axis=0)
    calcium = _simulate_calcium(neurons, animals, frames, wiring, mixing, rng)
    if confounded:
        distances = anatomy.compute_pairwise_distances(anatomy.load_positions(neurons))
        proximity = np.exp(-distances / CROSSTALK_RANGE)
        calcium += CROSSTALK * calcium @ (proximity - np.eye(len(neurons)))
    detection_rates = rng.uniform(0.55, 0.98, len(neurons))
    noise = IMAGING_NOISE * rng.lognormal(0, 0.45, len(neurons))
    digit_count = max(2, len(str(animals)))
    animal_ids = [f"{SIMULATED_PREFIX}{index + 1:0{digit_count}}" for index in range(animals)]
    return [
        _simulate_imaging(animal_id, calcium[:, index], neurons, detection_rates, noise, rng)
        for index, animal_id in enumerate(animal_ids)
    ]


def _simulate_calcium(
    neurons: Sequence[str],
    animal_count: int,
    frame_count: int,
    wiring: float,
    mixing: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (T, animals, K) levels. Signs are shared; tuning and speeds vary by animal."""
    shape = (animal_count, len(neurons))
    chem, gap = np.log1p(anatomy.load_synapse_counts(neurons))
    chem *= np.where(rng.random(len(neurons)) < INHIBITORY_FRACTION, -1, 1)
    chem *= wiring * CHEMICAL_GAIN / np.maximum(np.linalg.norm(chem, axis=1, keepdims=True), 1)
    gap *= wiring * GAP_GAIN / np.maximum(gap.sum(axis=1, keepdims=True), 1)
    coupling = gap - np.diag(gap.sum(axis=1))
    tuning = rng.normal(size=(STATE_COUNT, 1, len(neurons))) + rng.normal(
        0, 0.4, (STATE_COUNT, *shape)
    )
    tuning = tuning @ mixing
    speed = np.minimum(rng.uniform(0.08, 0.3, len(neurons)) * rng.lognormal(0, 0.2, shape), 0.5)
    gain = rng.lognormal(0, 0.2, shape)

    states = rng.integers(0, STATE_COUNT, animal_count)
    voltage = np.zeros(shape)
    level = np.zeros(shape)
    history = np.empty((WARM_UP_FRAMES + frame_count, *shape), np.float32)
    for frame in history:
        switches = rng.random(animal_count) < 1 / BOUT_FRAMES
        states = np.where(switches, rng.integers(0, STATE_COUNT, animal_count), states)
        drive = BEHAVIOUR_GAIN * tuning[states, np.arange(animal_count)]
        drive += gain * (np.tanh(voltage) @ chem.T) + voltage @ coupling.T
        voltage += speed * (drive - voltage)
        voltage += INTRINSIC_NOISE * np.sqrt(2 * speed) * (rng.standard_normal(shape) @ mixing)
        level += (np.logaddexp(0, voltage) - level) / CALCIUM_FRAMES
        frame[:] = level
    return history[WARM_UP_FRAMES:]


def _simulate_imaging(
    animal_id: str,
    calcium: np.ndarray,
    neurons: Sequence[str],
    detection_rates: np.ndarray,
    noise: np.ndarray,
    rng: np.random.Generator,
) -> Recording:
    """Add imaging noise, omit undetected neurons, and insert gaps in some traces."""
    frame_count = len(calcium)
    noise = noise * rng.lognormal(0, 0.15) * calcium.std(axis=0)
    traces = calcium + noise * rng.standard_normal(calcium.shape)
    for neuron in np.flatnonzero(rng.random(len(neurons)) < DROPOUT_FRACTION):
        start = rng.integers(frame_count)
        traces[start : start + rng.integers(2, frame_count // 25), neuron] = np.nan
    detected_columns = np.flatnonzero(rng.random(len(neurons)) < detection_rates).tolist()
    time = np.arange(frame_count) * FRAME_SECONDS
    return Recording(
        animal_id,
        time,
        traces[:, detected_columns].astype(np.float32),
        [neurons[column] for column in detected_columns],
    )
