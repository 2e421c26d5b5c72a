"""Detect rollouts that copy the recording.

Two tests apply. The error test finds a verbatim copy of a few regions or steps. The phase test
finds a copy that was scaled, offset, delayed or smoothed: those operations change the amplitude
of each frequency, or add a phase that is linear in it, so the phase differences stay aligned.
benchmarks/rollout_screen.py measures both on genuine and copied rollouts.
"""

from collections.abc import Iterator

import numpy as np

from wormbench.errors import format_name_list
from wormbench.tasks.rollout.benchmark import Benchmark

# Errors as fractions of the recording's variance, over a rollout's second half and in one segment.
MAX_HALF_ERROR = 0.1
MAX_SEGMENT_ERROR = 0.05
MIN_SEGMENT_STEPS = 20
MIN_COPIED_FRACTION = 0.1
MIN_COPIED_SEGMENTS = 3

# A copy's phase correlation is at least MIN_PHASE_CORRELATION of an exact copy's, and so far above
# chance that correlation² × independent frequencies is at least MIN_RAYLEIGH_STATISTIC.
MIN_PHASE_CORRELATION = 0.6
MIN_RAYLEIGH_STATISTIC = 20
MIN_BAND_FREQUENCIES = 22
LAG_OVERSAMPLING = 4
# The correlation of complex Gaussian noise with its own phase.
COPY_CORRELATION = np.pi**0.5 / 2


def describe_copies(forecast: np.ndarray, truth: np.ndarray, benchmark: Benchmark) -> list[str]:
    """Return a note that names the copied sequences or regions, or an empty list."""
    copied_starts, copied_regions = find_copies(forecast, truth, benchmark.context_steps)
    if copied_starts.any():
        sequence_ids = np.unique(benchmark.get_start_keys()[0][copied_starts])
        subject = f"sequence {format_name_list(map(str, sequence_ids))}"
    elif copied_regions.any():
        subject = f"region {format_name_list(np.array(benchmark.regions)[copied_regions].tolist())}"
    else:
        return []
    return [
        f"The forecasts for {subject} copy the recording, in whole or in part, possibly scaled, "
        "delayed or smoothed. Make each forecast from its context alone."
    ]


def find_copies(
    forecast: np.ndarray, truth: np.ndarray, context_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the copied starts and regions of (starts, steps, regions) arrays."""
    start_scores, region_scores = compute_phase_scores(forecast, truth)
    is_verbatim = _find_verbatim_copies(forecast - truth, truth, context_steps)
    return is_verbatim | (start_scores >= 1), region_scores >= 1


def compute_phase_scores(forecast: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each start's and each region's largest phase correlation, divided by its limit.

    The maximum is over the whole rollout and its quarters, and over frequency bands and lags.
    """
    start_count, _, region_count = truth.shape
    start_scores = np.zeros(start_count)
    region_scores = np.zeros(region_count)
    for cross_spectra in _generate_cross_spectra(forecast, truth):
        # Regions are correlated, so only starts count as independent samples.
        start_scores = np.maximum(start_scores, _score_spectra(cross_spectra.mean(axis=1), 1))
        by_region = _score_spectra(cross_spectra.mean(axis=0), start_count)
        region_scores = np.maximum(region_scores, by_region)
    return start_scores, region_scores


def _generate_cross_spectra(forecast: np.ndarray, truth: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (starts, regions, frequencies) for each window and each low-pass band.

    Smoothing erases the high frequencies, so each band has half as many as the one before.
    """
    step_count = truth.shape[1]
    for window_steps in (step_count, step_count // 4):
        if window_steps < 2 * MIN_BAND_FREQUENCIES:
            continue
        for first_step in range(0, step_count - window_steps + 1, window_steps):
            window = np.s_[:, first_step : first_step + window_steps]
            forecast_phases = _compute_phases(forecast[window]).conj()
            truth_phases = _compute_phases(truth[window])
            band_size = truth_phases.shape[-1]
            while band_size >= MIN_BAND_FREQUENCIES:
                # A constant envelope keeps one spike from matching a jump in a genuine forecast.
                signal = _normalise_amplitude(np.fft.ifft(truth_phases[..., :band_size]))
                yield np.fft.fft(signal, norm="ortho") * forecast_phases[..., :band_size]
                band_size //= 2


def _compute_phases(traces: np.ndarray) -> np.ndarray:
    """Return the spectrum of the increments at unit amplitude, without the zero frequency."""
    increments = np.diff(np.ascontiguousarray(traces.mT))
    taper = np.hanning(increments.shape[-1]) ** 0.5
    spectrum = np.fft.rfft(increments * taper, traces.shape[1])[..., 1:]
    return _normalise_amplitude(spectrum).astype(np.complex64)


def _normalise_amplitude(values: np.ndarray) -> np.ndarray:
    return values * (1 / np.maximum(np.abs(values), np.finfo(values.dtype).tiny))


def _score_spectra(cross_spectra: np.ndarray, sample_count: int) -> np.ndarray:
    """Return each row's correlation at its best lag, divided by the limit."""
    band_size = cross_spectra.shape[1]
    by_lag = np.fft.fft(cross_spectra, LAG_OVERSAMPLING * band_size)
    correlation = np.abs(by_lag).max(axis=1) / band_size
    chance_limit = (MIN_RAYLEIGH_STATISTIC / (band_size * sample_count)) ** 0.5
    return correlation / max(chance_limit, MIN_PHASE_CORRELATION * COPY_CORRELATION)


def _find_verbatim_copies(error: np.ndarray, truth: np.ndarray, context_steps: int) -> np.ndarray:
    second_half = np.s_[:, truth.shape[1] // 2 :]
    half_error = error[second_half].var(axis=1).sum(axis=-1)
    half_variance = truth[second_half].var(axis=1).sum(axis=-1)
    is_close = _find_close_segments(error, truth, max(context_steps // 2, MIN_SEGMENT_STEPS))
    required_count = max(MIN_COPIED_FRACTION * is_close.shape[1], MIN_COPIED_SEGMENTS)
    return (half_error < MAX_HALF_ERROR * half_variance) | (is_close.sum(axis=1) >= required_count)


def _find_close_segments(error: np.ndarray, truth: np.ndarray, segment_steps: int) -> np.ndarray:
    """Test each region in segments of `segment_steps`. Skip the first, which can be forecast."""
    start_count, step_count, region_count = truth.shape
    segment_count = max(step_count // segment_steps - 1, 0)
    tested_steps = np.s_[:, step_count - segment_count * segment_steps :]
    shape = (start_count, segment_count, segment_steps, region_count)
    mean_error = (error[tested_steps].reshape(shape) ** 2).mean(axis=2)
    is_close = mean_error < MAX_SEGMENT_ERROR * truth[tested_steps].reshape(shape).var(axis=2)
    return is_close.reshape(start_count, segment_count * region_count)
