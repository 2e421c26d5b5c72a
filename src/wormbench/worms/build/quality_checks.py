"""Detect smoothed traces, spikes and jumps, which would distort a score."""

from collections.abc import Iterable, Sequence

import numpy as np

from wormbench.errors import WormbenchError, format_name_list

MIN_LEVELS = 20  # a trace with fewer distinct values may be counts


# Thresholds of the smoothing test.
MAX_RAW_CORRELATION = -0.4
MAX_RAW_SIGN_CORRELATION = 0.0
CLIP_QUANTILE = 0.9
CLIP_FACTOR = 3
MIN_ECHO = 0.25
MAX_WINDOW_FRAMES = 100
# A running median repeats values. So do rounded traces, but those do at any lag.
MAX_REPEAT_FRACTION = 0.2
DISTANT_LAG = 20
MAX_REPEAT_RATIO = 10
STANDARD_ERRORS = 3


# In units of a trace's range, from its 5th to its 95th percentile. Real recordings reach 20.
MAX_EXCURSION = 30
MAX_SPIKE_FRAMES = 2
# In units of a trace's median step, for the median neuron. Real recordings reach 4.7.
MAX_SHARED_STEP = 6
MIN_STEP_NEURONS = 3
MIN_SEGMENT_FRAMES = 10
SEGMENT_FRAMES = 100
MIN_SHIFT_RATIO = 2  # of the shift in level to the interquartile range on either side


def compute_quantiles(values: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """Return (P, N) nearest-rank quantiles. An empty column gives NaN.

    This is several times faster than `np.nanquantile`, which loops over the columns.
    """
    last_rank = np.maximum((~np.isnan(values)).sum(axis=0) - 1, 0)
    ranks = np.outer(probabilities, last_rank).round().astype(int)
    return np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)


def compute_levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's number of distinct values, and the least distance between two."""
    distances = np.diff(np.sort(values, axis=0), axis=0)
    is_distinct = distances > 0
    return is_distinct.sum(axis=0) + 1, distances.min(axis=0, where=is_distinct, initial=np.inf)


def find_runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the column, start row and exclusive end row of each run of true rows."""
    padded = np.zeros((flags.shape[1], len(flags) + 2), bool)
    padded[:, 1:-1] = flags.T
    columns, rows = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), len(flags) + 1)
    return columns[::2], rows[::2], rows[1::2]


def normalize_scale(values: np.ndarray) -> np.ndarray:
    """Return column-major float64 values in (-1, 1), with NaN for infinities.

    Scaling by a power of two is exact, and prevents overflow in any units.
    """
    scaled = np.array(values, np.float64, order="F")
    scaled[np.isinf(scaled)] = np.nan
    largest = np.fmax.reduce(np.abs(scaled), axis=0, initial=0)
    scaled *= np.ldexp(1.0, -np.frexp(largest)[1].clip(min=-1000))
    return scaled


def is_smoothed(traces: np.ndarray) -> bool:
    """Return whether the median column of a (T, N) array is smoothed or denoised. Gaps are NaN.

    Smoothing leaks the target frame into earlier frames. Camera noise is independent between
    frames, so successive second differences are anticorrelated: −2/3 for pure noise, and −1/2 for
    a noise-free random walk. At larger lags they are uncorrelated. Smoothing changes one of these.
    """
    traces = normalize_scale(traces)
    differences = np.diff(traces, 2, axis=0)
    differences[np.abs(differences) < 8 * np.finfo(np.float64).eps] = 0  # rounding error
    has_pair = np.isfinite(differences[1:] + differences[:-1])
    is_usable = (np.abs(differences) > 0).any(axis=0) & has_pair.any(axis=0)
    if not is_usable.any():
        return False
    traces = traces[:, is_usable]
    differences = differences[:, is_usable]
    margin = STANDARD_ERRORS / np.sqrt(has_pair[:, is_usable].sum())
    correlations = _compute_autocorrelations(_clip_outliers(differences))
    repeat_limit = MAX_REPEAT_RATIO * _compute_repeat_fraction(traces, DISTANT_LAG)
    return bool(
        correlations[1] > MAX_RAW_CORRELATION + margin
        or _compute_sign_correlation(differences) > MAX_RAW_SIGN_CORRELATION + margin
        or _has_echo(correlations[2:], margin)
        or _compute_repeat_fraction(traces, 1) > max(MAX_REPEAT_FRACTION + margin, repeat_limit)
    )


def reject_smoothed_traces(named_traces: Iterable[tuple[str, np.ndarray]]) -> None:
    """Refuse smoothed traces. The test cannot tell a centred filter from a causal one."""
    if names := [name for name, traces in named_traces if is_smoothed(traces)]:
        raise WormbenchError(
            f"The traces of {format_name_list(names)} have been smoothed, denoised or "
            "interpolated. Unless the filter is causal, smoothing puts later frames into earlier "
            "ones, so any model would score too high. Build from the raw traces. "
            "Otherwise add `causal_filter=True` if the filter used only the current and earlier "
            "frames, or else `smoothed=True`. Every result then says so."
        )


def find_spikes(traces: np.ndarray) -> np.ndarray:
    """Flag the huge excursions that end within MAX_SPIKE_FRAMES, with no rise or decay."""
    values = normalize_scale(traces)
    median, limit = _compute_limits(values)
    deviations = np.abs(values - median)
    is_spike = np.zeros(values.shape, bool)
    for column in np.flatnonzero((deviations > limit).any(axis=0)):
        rows = np.flatnonzero(np.isfinite(values[:, column]))
        heights = np.pad(deviations[rows, column], 1)
        edges = np.flatnonzero(np.diff(heights > limit[column])) + 1
        for start, end in edges.reshape(-1, 2):
            is_abrupt = max(heights[start - 1], heights[end]) < heights[start:end].max() / 10
            if is_abrupt and end - start <= MAX_SPIKE_FRAMES:
                is_spike[rows[start - 1 : end - 1], column] = True
    return is_spike


def require_no_jumps(traces: np.ndarray, animal: str, neurons: Sequence[str]) -> None:
    """Refuse a huge jump in one trace, and a lasting step in most. Frames are counted from 1."""
    if not traces.size:
        return
    values = normalize_scale(traces)
    steps = _compute_steps(values)
    if step_rows := _find_shared_steps(values, steps):
        row = step_rows[0]
        column = np.nan_to_num(steps[row - 1]).argmax()
        raise WormbenchError(
            f"{animal}: most traces, such as {neurons[column]}, step to a new level at frame "
            f"{row + 1}, as where two files were concatenated. Every model would score too high. "
            "Split the file before that frame, into sessions named like worm1_ses-1 and "
            "worm1_ses-2."
        )
    jumps = np.argwhere(steps > _compute_limits(values)[1])
    if len(jumps):
        row, column = jumps[0]
        previous = traces[: row + 1, column]
        raise WormbenchError(
            f"{animal}: {neurons[column]} jumps from {previous[np.isfinite(previous)][-1]:.6g} to "
            f"{traces[row + 1, column]:.6g} at frame {row + 2}, which is over {MAX_EXCURSION} "
            "times the range of 90% of its samples. That would dominate the score. Replace the "
            "invalid samples with NaN, or remove the trace."
        )


def _clip_outliers(differences: np.ndarray) -> np.ndarray:
    """Limit large values, because one bright frame can have more variance than all the others."""
    limit = CLIP_FACTOR * compute_quantiles(np.abs(differences), [CLIP_QUANTILE])[0]
    limit[limit == 0] = np.inf
    return differences.clip(-limit, limit)


def _compute_sign_correlation(differences: np.ndarray) -> float:
    """Return the median column's lag-1 correlation of signs.

    A denoised trace keeps its abrupt rises, which dominate the variance, and curves one way
    between them.
    """
    products = differences[1:] * differences[:-1]
    agreeing_count = (products > 0).sum(axis=0)
    opposing_count = (products < 0).sum(axis=0)
    pair_count = np.maximum(np.isfinite(products).sum(axis=0), 1)
    return float(np.median((agreeing_count - opposing_count) / pair_count))


def _has_echo(correlations: np.ndarray, margin: float) -> bool:
    """Detect the sharp dip to −1/2 at the lag where a sample leaves a moving window.

    The dips of a periodic signal are either broad, or smaller than its peaks.
    """
    dips = -correlations[1:]
    is_sharp = (dips > MIN_ECHO + margin) & (correlations[:-1] > dips / 3 - margin)
    return bool((is_sharp & (dips > correlations.max(initial=0))).any())


def _compute_autocorrelations(values: np.ndarray) -> np.ndarray:
    """Return the median column's autocorrelations from lag 0, over the pairs that it has."""
    lags = min(MAX_WINDOW_FRAMES, len(values) // 4) + 2
    size = -(-(len(values) + lags) // 256) * 256
    sums, counts = (
        np.fft.irfft(np.abs(np.fft.rfft(array.T, size)) ** 2)[:, :lags]
        for array in (np.nan_to_num(values), np.isfinite(values))
    )
    covariances = sums / np.maximum(counts, 1)
    return np.median(covariances / covariances[:, :1], axis=0)


def _compute_repeat_fraction(traces: np.ndarray, lag: int) -> float:
    """Return the median column's fraction of equal values among its sample pairs at `lag`."""
    if len(traces) <= lag:
        return 1.0
    differences = traces[lag:] - traces[:-lag]
    pair_counts = np.maximum(np.isfinite(differences).sum(axis=0), 1)
    return float(np.median((differences == 0).sum(axis=0) / pair_counts))


def _compute_limits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and largest valid excursion. Counts and events have no limit."""
    low, lower_quartile, median, upper_quartile, high = compute_quantiles(
        values, [0.05, 0.25, 0.5, 0.75, 0.95]
    )
    return median, np.where(upper_quartile > lower_quartile, MAX_EXCURSION * (high - low), np.inf)


def _compute_steps(values: np.ndarray) -> np.ndarray:
    """Return (T - 1, N) distances from each sample to the previous one, across any gap."""
    is_sampled = np.isfinite(values)
    if is_sampled.all():
        return np.abs(np.diff(values, axis=0))
    latest_rows = np.maximum.accumulate(np.arange(len(values))[:, None] * is_sampled, axis=0)
    return np.abs(values[1:] - np.take_along_axis(values, latest_rows[:-1], axis=0))


def _find_shared_steps(values: np.ndarray, steps: np.ndarray) -> list[int]:
    """Return the first rows after the steps that most neurons make at once, and that last."""
    is_large = steps > MAX_SHARED_STEP * compute_quantiles(steps, [0.5])[0]
    min_count = max(MIN_STEP_NEURONS, values.shape[1] / 2)
    step_rows = []
    for row in np.flatnonzero(is_large.sum(axis=1) >= min_count) + 1:
        if not MIN_SEGMENT_FRAMES <= row <= len(values) - MIN_SEGMENT_FRAMES:
            continue
        before, after = (
            compute_quantiles(segment, [0.25, 0.5, 0.75])
            for segment in (values[:row][-SEGMENT_FRAMES:], values[row:][:SEGMENT_FRAMES])
        )
        shift = np.abs(after[1] - before[1])
        spread = np.maximum(before[2] - before[0], after[2] - after[0])
        is_lasting = (shift > MIN_SHIFT_RATIO * spread) & (shift > steps[row - 1] / 2)
        is_abrupt = is_large[row - 1] & (steps[row - 1] > shift / 2)
        if (is_lasting & is_abrupt).sum() >= min_count:
            step_rows.append(int(row))
    return step_rows
