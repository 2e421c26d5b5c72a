"""Align behaviour series with the frames, so that no frame holds information from later ones.

A dataset stores each series as it was recorded. Delays are applied on reading, so they also cover
the datasets that earlier releases built.
"""

import re
from collections.abc import Collection

import numpy as np

from wormbench.worms.build.invalid_samples import find_filled_samples
from wormbench.worms.build.quality_checks import is_smoothed
from wormbench.worms.sources.resample import GAP_PERIODS

ROUNDING_SECONDS = 1e-6
CAUSAL_SUFFIX = "_causal"  # declares that a series uses no later sample
MAX_STATE_LEVELS = 3  # a series with so few distinct values is a state or a stimulus
MIN_TEST_SAMPLES = 50
MIN_CORRELATION = 0.05

# How many seconds ahead each filter of flavell-lab/BehaviorDataNIR.jl reads. That pipeline made
# the series of DANDI:000776 and of WormWideWeb.
FLAVELL_LOOKAHEAD_SECONDS = {
    "angular_velocity": 7.5,  # a centred Savitzky-Golay derivative over 15 s
    "pumping": 2.0,  # a centred moving average over 4 s
    # Total-variation denoising of the position has no window. Its influence is negligible by 5 s.
    "velocity": 5.0,
    # A reversal is a negative velocity in two successive frames.
    "reversal_events": 6.0,
    "reversal_vec": 6.0,
    # Posture is measured in single video frames.
    "body_curvature": 0.0,
    "head_angle": 0.0,
    "head_curvature": 0.0,
    "nose_angle": 0.0,
    "nose_curling": 0.0,
    "worm_curvature": 0.0,
}
FLAVELL_ANIMAL_ID = re.compile(r"\d{4}-\d\d-\d\d-\d\d(?!\d)")


def get_known_lookaheads(animal_id: str, names: Collection[str]) -> dict[str, float]:
    """Return the Flavell lab's lookaheads if the id or the series' names identify its pipeline."""
    has_flavell_names = "angular_velocity" in names and (
        "head_angle" in names or "head_curvature" in names
    )
    if has_flavell_names or FLAVELL_ANIMAL_ID.search(animal_id):
        return FLAVELL_LOOKAHEAD_SECONDS
    return {}


def compute_delay(
    name: str, samples: np.ndarray, time: np.ndarray, known_lookahead: float | None
) -> float:
    """Return the seconds by which to delay (S, 2) samples of time and value.

    The smoothing test decides for a series without a `known_lookahead`.
    """
    if known_lookahead is not None:
        return known_lookahead
    samples = _sort_samples(samples)
    levels = np.unique(samples[np.isfinite(samples[:, 1]), 1])
    is_testable = len(samples) >= MIN_TEST_SAMPLES and len(levels) > MAX_STATE_LEVELS
    if name.endswith(CAUSAL_SUFFIX) or not is_testable:
        return 0.0
    period = _compute_period(samples)
    # A window of hundreds of samples shows only at the lower rate of the frames.
    stride = max(round(np.median(np.diff(time)) / period), 1) if period else 1
    values = samples[:, 1:]
    if not any(is_smoothed(values[::step]) for step in {1, stride}):
        return 0.0
    return round(_estimate_lookahead(values[:, 0]) * period, 6)


def align_to_frames(samples: np.ndarray, time: np.ndarray, delay: float) -> np.ndarray:
    """Return the latest value at or before each `time - delay`, or NaN if it is outdated."""
    samples = _sort_samples(samples)
    if len(samples) < 2:
        return np.full(len(time), np.nan, np.float32)
    sample_time, values = samples.T
    _, interpolated = find_filled_samples(samples[:, 1:], sample_time)
    is_valid = ~interpolated[:, 0] & (np.abs(values) <= np.finfo(np.float32).max)
    latest = np.searchsorted(sample_time, time - delay + ROUNDING_SECONDS, side="right") - 1
    is_recent = time - delay - sample_time[latest] <= GAP_PERIODS * _compute_period(samples)
    is_available = (latest >= 0) & is_recent & is_valid[latest]
    return np.where(is_available, values[latest], np.nan).astype(np.float32)


def _sort_samples(samples: np.ndarray) -> np.ndarray:
    samples = samples[np.isfinite(samples[:, 0])].astype(np.float64)
    return samples[samples[:, 0].argsort(kind="stable")]


def _compute_period(samples: np.ndarray) -> float:
    return float(np.median(np.diff(samples[:, 0])))


def _estimate_lookahead(values: np.ndarray) -> int:
    """Return an upper estimate of how many samples ahead the filter of a smoothed series reads.

    A filter correlates samples over most of its half-width or more, and a slow signal only adds to
    that. So twice the lag at which the autocorrelation vanishes covers it.
    """
    is_finite = np.isfinite(values)
    scaled = values / np.abs(values[is_finite]).max()
    centred = np.where(is_finite, scaled - scaled[is_finite].mean(), 0)
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centred, 2 * len(centred))) ** 2)
    return 2 * int(np.argmax(covariances < MIN_CORRELATION * covariances[0]))
