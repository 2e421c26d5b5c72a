"""Mask the values that are certainly not samples, such as filler and interpolated gaps."""

from dataclasses import replace

import numpy as np

from wormbench.worms import registry
from wormbench.worms.build.quality_checks import (
    MIN_LEVELS,
    compute_levels,
    compute_quantiles,
    find_runs,
    find_spikes,
    is_smoothed,
    normalize_scale,
)
from wormbench.worms.sources.recording import Recording, identify_neurons

# Thresholds for filled gaps.
RELATIVE_TOLERANCE = 1e-5  # covers float32, and text with six significant digits
FALSE_POSITIVE_RATE = 0.004  # per sample
MAX_CHANCE_RATE = 0.25
CONTEXT_FRAMES = 4  # on either side of a run; they measure the local noise
# Up to 2.4% of the Flavell lab's published samples are collinear, and those files stay unchanged.
MIN_RECORDING_FRACTION = 0.03
MIN_TRACE_FRACTION = 0.25
MIN_FILLED_COUNT = 5  # a short recording has fewer by chance
# A running median and upsampling also give such samples, but in many short runs.
FILTER_RUN_FRACTION = 0.05


# Traces that are 0 more often than this are events, in which 0 is a real value.
SPARSE_FRACTION = 0.05
MAX_CHANCE_FRAMES = 1e-4  # expected frames in which all neurons agree by chance
MIN_SENTINEL_COUNT = 3
MIN_GAP_LEVELS = 5  # from a placeholder to the nearest sample, in units of the rounding
MAX_SENTINELS = 2  # at each end of the range


def find_filled_samples(traces: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (T, N) masks of the held samples and of the interpolated samples.

    Noise rarely makes successive samples collinear. The probability depends on the file's
    precision, so a coarsely rounded trace needs a longer run. Both masks are empty where such
    samples are rare, or are the output of a filter.
    """
    is_held = np.zeros(traces.shape, bool, order="F")
    is_interpolated = np.zeros_like(is_held)
    if len(traces) < MIN_LEVELS or not traces.size:
        return is_held, is_interpolated
    values = normalize_scale(traces)
    residuals = _compute_residuals(values, time)
    level_count, resolution = compute_levels(values)
    tolerance = np.maximum(2.01 * resolution, RELATIVE_TOLERANCE * np.abs(values))
    is_linear = residuals <= tolerance
    is_repeat = np.zeros_like(is_held)
    is_repeat[1:] = values[1:] == values[:-1]
    is_constant = is_repeat & np.roll(is_repeat, -1, axis=0)
    is_resting = _find_resting_samples(values)
    is_testable = level_count >= MIN_LEVELS
    candidates = (is_repeat & ~is_resting | is_linear & ~is_constant) & is_testable
    if not _select_frequent_columns(candidates, values).any():
        return is_held, is_interpolated
    if _has_short_runs(candidates) and is_smoothed(traces):
        return is_held, is_interpolated  # masking would hide the filter from the smoothing test
    is_held = _select_improbable_runs(candidates & is_repeat & ~is_resting, residuals, tolerance)
    is_interpolated = _select_improbable_runs(is_linear & is_testable, residuals, tolerance)
    is_interpolated &= ~(is_resting | is_held)
    is_frequent = _select_frequent_columns(is_held | is_interpolated, values)
    return is_held & is_frequent, is_interpolated & is_frequent


def mask_invalid_samples(recording: Recording, keep_filled: bool = False) -> Recording:
    """Set placeholders, spikes and filled gaps of the identified neurons to NaN.

    `keep_filled` skips the filled gaps, which cannot be told from the output of some filters.
    """
    columns = list(identify_neurons(recording.labels)[0].values())
    if not columns:
        return recording
    values = np.array(recording.traces[:, columns], np.float64, order="F")
    values[np.isinf(values)] = np.nan
    counts: dict[str, int] = {}

    def mask_samples(reason: str, selection: np.ndarray) -> None:
        """Mask (T,) frames or (T, N) samples."""
        if selection.any():
            counts[reason] = counts.get(reason, 0) + int(selection.sum())
            values[selection] = np.nan

    mask_samples("frames that are 0 in every neuron", _find_zero_frames(values))
    mask_samples("samples of 0 in a trace that never comes near 0", _find_isolated_zeros(values))
    mask_samples("frames with one value in every neuron", _find_uniform_frames(values))
    for sign in (1, -1):
        for _ in range(MAX_SENTINELS):
            if not (is_sentinel := _find_sentinels(sign * values)).any():
                break
            mask_samples("samples with a sentinel value, such as -1 or -9999", is_sentinel)
    mask_samples("samples in spikes far outside their trace's range", find_spikes(values))
    # The official recordings have interpolated gaps too, but their digests are frozen.
    if not keep_filled and recording.animal not in registry.get_official_folds():
        is_held, is_interpolated = find_filled_samples(values, recording.time)
        mask_samples("samples that hold the previous value", is_held)
        mask_samples("samples that were linearly interpolated", is_interpolated)
    if not counts:
        return recording
    traces = recording.traces.astype(np.float64)
    traces[:, columns] = values
    return replace(recording, traces=traces).add_masked_counts(counts)


def _find_resting_samples(values: np.ndarray) -> np.ndarray:
    """Flag 0, and a minimum that a trace returns to, as a rectified or deconvolved trace does."""
    is_minimum = values == np.fmin.reduce(values, axis=0)
    return_counts = (is_minimum[1:] & ~is_minimum[:-1]).sum(axis=0)
    return (values == 0) | is_minimum & (return_counts > 1)


def _compute_residuals(values: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return absolute second differences, by frame index or by timestamp, whichever is less."""
    steps = np.diff(values, axis=0)
    intervals = np.diff(time.astype(np.float64))[:, None]
    residuals = np.full_like(values, np.nan)
    with np.errstate(all="ignore"):  # a behaviour series may repeat a timestamp
        timed_residuals = np.abs(steps[1:] - steps[:-1] * (intervals[1:] / intervals[:-1]))
    residuals[1:-1] = np.fmin(np.abs(steps[1:] - steps[:-1]), timed_residuals)
    return residuals


def _select_improbable_runs(
    flags: np.ndarray, residuals: np.ndarray, tolerance: np.ndarray
) -> np.ndarray:
    """Keep the runs that are too long to be chance, given the noise on either side."""
    columns, starts, ends = find_runs(flags)
    offsets = np.arange(CONTEXT_FRAMES)[:, None]
    context_rows = np.vstack([starts - 1 - offsets, ends + offsets]).clip(0, len(flags) - 1)
    noise = compute_quantiles(residuals[context_rows, columns], [0.5])[0]
    with np.errstate(all="ignore"):
        chance_rate = tolerance[starts, columns] / noise
        is_improbable = chance_rate ** (ends - starts) < FALSE_POSITIVE_RATE
    is_selected = is_improbable & (chance_rate < MAX_CHANCE_RATE)
    selected = np.zeros_like(flags)
    selected.T[flags.T] = np.repeat(is_selected, ends - starts)
    return selected


def _select_frequent_columns(flags: np.ndarray, values: np.ndarray) -> np.ndarray:
    counts = flags.sum(axis=0)
    sample_counts = np.isfinite(values).sum(axis=0)
    min_total = max(MIN_RECORDING_FRACTION * sample_counts.sum(), MIN_FILLED_COUNT)
    is_frequent_overall = counts.sum() > min_total
    return is_frequent_overall | (counts > MIN_TRACE_FRACTION * sample_counts)


def _has_short_runs(flags: np.ndarray) -> bool:
    run_fractions = (flags[1:] & ~flags[:-1]).mean(axis=0)
    return bool(np.median(run_fractions) > FILTER_RUN_FRACTION)


def _find_zero_frames(values: np.ndarray) -> np.ndarray:
    is_zero = values == 0
    is_measured = np.isfinite(values) & ~is_zero
    is_zero = is_zero[:, is_measured.any(axis=0)]
    is_blank = is_zero.any(axis=1) & ~is_measured.any(axis=1)
    if is_blank.any() and np.median(is_zero[~is_blank].mean(axis=0)) > SPARSE_FRACTION:
        is_blank[:] = False
    return is_blank


def _find_isolated_zeros(values: np.ndarray) -> np.ndarray:
    is_zero = values == 0
    for column in np.flatnonzero(is_zero.any(axis=0)):
        is_zero[:, column] &= _is_isolated_minimum(0, values[:, column])
    return is_zero


def _find_uniform_frames(values: np.ndarray) -> np.ndarray:
    """Flag the frames in which more neurons have one nonzero value than chance explains."""
    minimum = np.fmin.reduce(values, axis=1)
    sample_counts = np.isfinite(values).sum(axis=1)
    is_uniform = (minimum == np.fmax.reduce(values, axis=1)) & (minimum != 0) & (sample_counts > 1)
    if not is_uniform.any():
        return is_uniform
    differences = np.diff(values[~is_uniform], axis=1)
    tie_rate = ((differences == 0).sum() + 1) / (np.isfinite(differences).sum() + 1)
    return is_uniform & (len(values) * tie_rate ** (sample_counts - 1) < MAX_CHANCE_FRAMES)


def _find_sentinels(values: np.ndarray) -> np.ndarray:
    """Flag each column's minimum, if that exact value recurs and lies far below the others."""
    minima = np.fmin.reduce(values, axis=0)
    is_minimum = values == minima
    counts = is_minimum.sum(axis=0)
    # Standardised events rest at an arbitrary minimum, which is no whole number.
    is_plausible = (minima != 0) & ((minima % 1 == 0) | (counts < len(values) / 2))
    is_recurrent = is_plausible & (counts >= MIN_SENTINEL_COUNT)
    is_isolated = np.zeros(len(minima), bool)
    for column in np.flatnonzero(np.isin(minima, minima[is_recurrent])):
        is_isolated[column] = _is_isolated_minimum(minima[column], values[:, column])
    return is_minimum & is_isolated & np.isin(minima, minima[is_recurrent & is_isolated])


def _is_isolated_minimum(value: float, trace: np.ndarray) -> bool:
    samples = trace[np.isfinite(trace) & (trace != value)]
    levels = np.unique(samples)
    if len(levels) < MIN_LEVELS:
        return False
    min_distance = max((np.median(samples) - levels[0]) / 2, MIN_GAP_LEVELS * np.diff(levels).min())
    return bool(levels[0] - value > min_distance)
