"""Detect forecasts that are misaligned, or were made from later frames.

Imaging noise cannot be forecast. So a sample of each animal's forecasts is regressed on the same
neuron's past and future frames, to measure what the future frames add. This detects mistakes and
direct copies. Only running a model shows that it is causal. benchmarks/screen.py calibrates the
limits.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wormbench.errors import format_name_list
from wormbench.worms import registry
from wormbench.worms.benchmark import Animal
from wormbench.worms.r2 import Sums, has_variance
from wormbench.worms.sources import SIMULATED_PREFIX

SAMPLE_COUNT = 1000
MIN_SAMPLE_COUNT = 200
PAST_FRAMES = 12
FUTURE_FRAMES = 8
# The limit for any data. Where neurons share slow signals, the future frames together explain much
# of a causal forecast, but any single frame still explains little.
MAX_FRAME_R2 = 0.5
# The limits for the recordings that were used for calibration, as long as they are noisy.
MAX_CALIBRATED_FRAME_R2 = 0.1
MAX_CALIBRATED_FUTURE_R2 = 0.45
MIN_NOISE_FRACTION = 0.1
# By chance alone, a regression on n samples can reach an R² of about this number divided by n.
CHANCE_R2_FACTOR = 15
# A copied neuron's error is under these fractions of persistence's error and of its noise.
COPY_ERROR_TO_PERSISTENCE = 0.01
COPY_ERROR_TO_NOISE = 0.1


@dataclass(frozen=True)
class LeakStatistics:
    """The regression of one animal's forecasts. Each R² is partial: given the other regressors."""

    sample_count: int = 0
    future_r2: float = 0  # of the forecast on all future frames, given the past
    frame_r2: float = 0  # the highest of the forecast on one future frame, given all other frames
    frame_lead: int = 0  # the number of rows by which that frame leads
    is_delayed: bool = False  # the forecast depends on row t − horizon instead of row t
    noise_fraction: float = 0  # of the target's variance given the past, left given all frames


@dataclass(frozen=True)
class LeakDiagnosis:
    leak: str | None  # the evidence of a leak, as the predicate of "The forecasts ..."
    is_delayed: bool = False


def detect_leak(
    animal: Animal, forecast: np.ndarray, sums: Sums, persistence: Sums, horizon: int
) -> LeakDiagnosis:
    """Screen one animal's forecast. `sums` are the forecast's, and `persistence` the baseline's."""
    statistics = compute_leak_statistics(animal, forecast, horizon, int(sums.n.sum()))
    if _has_copied_neuron(animal, forecast, sums, persistence, horizon):
        return LeakDiagnosis("copy their targets, in one neuron or more")
    chance_r2 = CHANCE_R2_FACTOR / max(statistics.sample_count, 1)
    is_calibrated = statistics.noise_fraction > MIN_NOISE_FRACTION and _is_calibration_data(animal)
    max_frame_r2 = MAX_CALIBRATED_FRAME_R2 if is_calibrated else MAX_FRAME_R2
    if statistics.frame_r2 > max_frame_r2 + chance_r2:
        if statistics.frame_lead == horizon:
            return LeakDiagnosis("copy their targets, at least in part")
        cause = "as if they were shifted early or smoothed"
        return LeakDiagnosis(f"carry the noise of row t + {statistics.frame_lead}, {cause}")
    if is_calibrated and statistics.future_r2 > MAX_CALIBRATED_FUTURE_R2 + chance_r2:
        return LeakDiagnosis("follow later rows more closely than the noise allows")
    return LeakDiagnosis(None, statistics.is_delayed)


def format_leak_notes(diagnoses: dict[str, LeakDiagnosis], horizon: int) -> list[str]:
    """Return a note on the most common leak, or on a delay. `diagnoses` is keyed by animal id."""
    rule = f"Row t must hold the forecast of row t + {horizon}, made from rows 0 to t."
    leaks = [diagnosis.leak for diagnosis in diagnoses.values() if diagnosis.leak]
    if leaks:
        leak = max(leaks, key=leaks.count)
        animal_ids = [key for key, diagnosis in diagnoses.items() if diagnosis.leak == leak]
        return [f"The forecasts for {format_name_list(animal_ids)} {leak}. {rule}"]
    delayed_count = sum(diagnosis.is_delayed for diagnosis in diagnoses.values())
    if 2 * delayed_count > len(diagnoses):
        return [
            f"The file looks shifted by the horizon, with each forecast in the row of its target. "
            f"{rule} If so, move it {horizon} rows up."
        ]
    return []


def compute_leak_statistics(
    animal: Animal, forecast: np.ndarray, horizon: int, scored_count: int
) -> LeakStatistics:
    """Regress a sample of `forecast` on the frames around it.

    `scored_count` is the animal's number of scored entries, which sets the stride of the sample.
    """
    leads = _get_leads(horizon)
    design = _sample_design_matrix(animal, forecast, horizon, scored_count)
    sample_count = design.shape[1]
    if sample_count < MIN_SAMPLE_COUNT:
        return LeakStatistics()
    design /= np.sqrt(np.einsum("ln,ln->n", design, design))  # so that no spike dominates the fit
    gram = np.vecdot(design[:, None], design)  # `@` waits for BLAS threads, long on a busy machine
    # Without this ridge, smooth traces and purely linear forecasts would leave only rounding error.
    gram += np.diag([1e-14] * (len(gram) - 1) + [1e-12]) * sample_count
    # Indices into `leads`. Those into `gram` are one higher, because of the intercept.
    current_index = leads.index(0)
    target_index = leads.index(horizon)
    # Each row sums to that variable's residual sum of squares, given the intercept and the past.
    residuals = np.linalg.cholesky(gram)[:, current_index + 2 :] ** 2
    precision = np.linalg.inv(gram)
    frame_r2 = (precision[-1] ** 2 / precision[-1, -1] / precision.diagonal())[1:-1]
    best_future_index = current_index + 1 + int(frame_r2[current_index + 1 :].argmax())
    target_noise = 1 / (precision.diagonal()[target_index + 1] * (1 - frame_r2[target_index]))
    has_dominant_frame = frame_r2.max() > max(0.1, 10 * frame_r2[current_index])
    return LeakStatistics(
        sample_count=sample_count,
        future_r2=float(1 - residuals[-1, -1] / residuals[-1].sum()),
        frame_r2=float(frame_r2[best_future_index]),
        frame_lead=leads[best_future_index],
        is_delayed=leads[frame_r2.argmax()] == -horizon and has_dominant_frame,
        noise_fraction=float(target_noise / residuals[target_index + 1].sum()),
    )


@lru_cache
def _get_leads(horizon: int) -> list[int]:
    """Return the offsets from a forecast's row of the rows that it is regressed on."""
    near_target = range(max(horizon - FUTURE_FRAMES // 2, 1), horizon + FUTURE_FRAMES // 2 + 1)
    return sorted({-horizon, *range(1 - PAST_FRAMES, FUTURE_FRAMES + 1), *near_target})


def _sample_design_matrix(
    animal: Animal, forecast: np.ndarray, horizon: int, scored_count: int
) -> np.ndarray:
    """Return one column per sampled entry: 1, the neuron's value at each lead, the forecast."""
    leads = _get_leads(horizon)
    frame_count, neuron_count = animal.x.shape
    stride = max(scored_count // SAMPLE_COUNT, 1)
    while math.gcd(stride, neuron_count) > 1:  # or it would visit only some of the neurons
        stride += 1
    indices = np.arange(-leads[0] * neuron_count, (frame_count - leads[-1]) * neuron_count, stride)
    mask = animal.mask.ravel()
    indices = indices[mask[indices] & mask[indices + horizon * neuron_count]]
    values = forecast[np.divmod(indices, neuron_count)]
    is_finite = np.isfinite(values)
    design = np.ones((len(leads) + 2, is_finite.sum()))
    offsets = neuron_count * np.array(leads)[:, None]
    design[1:-1] = animal.x.ravel().take(indices[is_finite] + offsets)
    design[-1] = values[is_finite]
    return design


def _has_copied_neuron(
    animal: Animal, forecast: np.ndarray, sums: Sums, persistence: Sums, horizon: int
) -> bool:
    is_candidate = has_variance(sums) & (sums.sse < COPY_ERROR_TO_PERSISTENCE * persistence.sse)
    if not is_candidate.any():
        return False
    columns = np.flatnonzero(is_candidate).tolist()
    if any(_is_error_below_noise(animal, forecast, column, horizon) for column in columns):
        return True
    # A causal forecast of a smooth trace can be as accurate as a rounded copy, but only the copy
    # preserves the order of the targets.
    is_compared = animal.scored(horizon) & is_candidate & np.isfinite(forecast[:-horizon])
    values = forecast[:-horizon][is_compared]
    targets = animal.x[horizon:][is_compared]
    values = values[np.lexsort((values, targets))]
    return len(values) >= MIN_SAMPLE_COUNT // 10 and bool((values[1:] >= values[:-1]).all())


def _is_error_below_noise(animal: Animal, forecast: np.ndarray, column: int, horizon: int) -> bool:
    """Check if a neuron's forecasts are far better than a fit to the frames around each target."""
    radius = FUTURE_FRAMES
    trace = animal.x[:, column].astype(np.float64)
    target_rows = np.arange(max(radius, horizon), len(trace) - radius)
    window_rows = target_rows[:, None] + np.arange(-radius, radius + 1)
    values = forecast[target_rows - horizon, column]
    is_valid = animal.mask[:, column][window_rows].all(axis=1) & np.isfinite(values)
    if is_valid.sum() < MIN_SAMPLE_COUNT:
        return False
    targets = trace[target_rows[is_valid]]
    neighbours = np.delete(trace[window_rows[is_valid]], radius, axis=1)
    noise = targets - neighbours @ np.linalg.lstsq(neighbours, targets)[0]
    return bool(((values[is_valid] - targets) ** 2).sum() < COPY_ERROR_TO_NOISE * (noise**2).sum())


def _is_calibration_data(animal: Animal) -> bool:
    return (
        animal.id.startswith(SIMULATED_PREFIX)
        or animal.id in registry.get_official_metadata()["animals"]
    )
