"""Align recordings to one sampling rate, so that a horizon has one duration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.worms.sources.recording import MAX_VALUES, Recording

RATE_TOLERANCE = 0.1
MAX_PERIOD_SECONDS = 10  # a longer period is treated as a wrong unit
GAP_PERIODS = 1.5  # a longer step between frames means that some are missing
RATE_BLOCK_FRAMES = 30  # the period is measured over blocks of this length


def check_time_unit(recording: Recording, rate: float | None) -> None:
    """Refuse times that disagree with a given rate, or that look like milliseconds."""
    period = estimate_period(recording.time[np.isfinite(recording.time)])
    if rate and abs(period * rate - 1) > RATE_TOLERANCE:
        raise WormbenchError(
            f"The times in {recording.file} are {period:.4g} s apart, but `rate={rate:g}` means "
            f"{1 / rate:.4g} s. Leave out `rate=...`, or correct the times. A column that counts "
            "frames must be named frame, and one of milliseconds time_ms."
        )
    if not rate and period >= MAX_PERIOD_SECONDS:
        raise WormbenchError(
            f"The times in {recording.file} are {period:.4g} apart, which looks like milliseconds "
            "(ms) and not seconds. Give seconds, or name a table's column time_ms. If frames "
            f"really are {period:.4g} s apart, add: `rate={1 / period:.3g}`"
        )


def align_sampling_rates(
    recordings: Sequence[Recording], resample: float | None = None
) -> tuple[list[Recording], float]:
    """Return the recordings with NaN for missing frames, and their common period.

    `resample` is a new period in seconds. Without it, the recordings' periods must agree.
    """
    recordings = list(map(_fill_missing_times, recordings))
    if resample is not None:
        if not 0 < resample < np.inf:
            raise WormbenchError(
                "`resample=...` must be a positive number of seconds between frames; "
                f"got {resample!r}."
            )
        return [_convert_to_period(recording, resample) for recording in recordings], resample
    for recording in recordings:
        _require_constant_rate(recording, recordings)
    periods = [(estimate_period(recording.time), recording.animal) for recording in recordings]
    min_period, fastest_id = min(periods)
    max_period, slowest_id = max(periods)
    if max_period > min_period * (1 + RATE_TOLERANCE):
        raise WormbenchError(
            f"Frames are {min_period:.3g} s apart in {fastest_id} and {max_period:.3g} s in "
            f"{slowest_id}, so a number of frames would mean different times. Use one frame rate, "
            f"or add: `resample={max_period:.3g}`"
        )
    median_period = float(np.median([period for period, _ in periods]))
    return list(map(_insert_skipped_frames, recordings)), median_period


def estimate_period(time: np.ndarray) -> float:
    """Return the mean step, excluding gaps. The median is biased where times are rounded."""
    steps = np.diff(time.astype(np.float64))
    return float(steps[steps < 1.75 * np.median(steps)].mean())


def resample_recording(recording: Recording, period: float) -> Recording:
    """Average the samples since the previous frame, so that no frame uses a later sample.

    No sample is used twice, since repeated values would inflate forecast scores.
    """
    slowest_period = _compute_slowest_period(recording.time)
    if period < slowest_period / (1 + RATE_TOLERANCE):
        raise WormbenchError(
            f"{recording.animal} has frames {slowest_period:.3g} s apart, so it cannot fill frames "
            f"{period:g} s apart. Use `resample={slowest_period:.3g}` or more."
        )
    elapsed = recording.time.astype(np.float64) - recording.time[0]
    frame_indices = np.ceil(elapsed / period - 1e-6)  # tolerates rounding at a frame boundary
    traces = _allocate_traces(recording, frame_indices[-1] + 1)
    frames, starts = np.unique(frame_indices.astype(int), return_index=True)
    is_finite = np.isfinite(recording.traces)
    sums = np.add.reduceat(np.where(is_finite, recording.traces, 0), starts, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        traces[frames] = sums / np.add.reduceat(is_finite, starts, dtype=int)
    time = recording.time[0] + period * np.arange(len(traces))
    return replace(recording, time=time, traces=traces)


def _compute_block_periods(time: np.ndarray) -> np.ndarray:
    """Return the period of each of the consecutive blocks of about RATE_BLOCK_FRAMES frames."""
    steps = np.diff(time.astype(np.float64))
    if len(steps) < 2 * RATE_BLOCK_FRAMES:
        return np.array([estimate_period(time)])
    starts = np.arange(0, len(steps), RATE_BLOCK_FRAMES).clip(max=len(steps) - RATE_BLOCK_FRAMES)
    blocks = steps[starts[:, None] + np.arange(RATE_BLOCK_FRAMES)]
    periods = blocks.mean(axis=1, where=blocks < 1.75 * np.median(blocks, axis=1, keepdims=True))
    # A block that still has regular steps, and whose other steps are multiples, only skips frames.
    period = estimate_period(time)
    multiples = blocks / period
    is_on_grid = (np.abs(multiples - multiples.round().clip(1)) < 2 * RATE_TOLERANCE).all(axis=1)
    skips_frames = is_on_grid & (multiples.round() == 1).any(axis=1) & (periods > period)
    return np.where(skips_frames, period, periods)


def _has_rate_change(periods: np.ndarray) -> bool:
    return bool(periods.max() > periods.min() * (1 + 2 * RATE_TOLERANCE))


def _compute_slowest_period(time: np.ndarray) -> float:
    periods = _compute_block_periods(time)
    if not _has_rate_change(periods):
        return estimate_period(time)
    return float(np.median(periods[periods > periods.max() / (1 + RATE_TOLERANCE)]))


def _require_constant_rate(recording: Recording, recordings: Sequence[Recording]) -> None:
    periods = _compute_block_periods(recording.time)
    if not _has_rate_change(periods):
        return
    # The cumulative deviation from the mean step peaks where the rate changes.
    steps = np.diff(recording.time.astype(np.float64)).clip(periods.min(), periods.max())
    frame = np.abs(np.cumsum(steps - steps.mean())).argmax() + 2
    slowest_period = max(_compute_slowest_period(other.time) for other in recordings)
    raise WormbenchError(
        f"{recording.name}: the frame rate changes near frame {frame}. Frames are between "
        f"{periods.min():.3g} s and {periods.max():.3g} s apart, so a number of frames would mean "
        f"different times. Use one frame rate, or add: `resample={slowest_period:.3g}`"
    )


def _fill_missing_times(recording: Recording) -> Recording:
    """Estimate the missing timestamps, and mask their frames."""
    has_time = np.isfinite(recording.time)
    if has_time.all():
        return recording
    rows = np.arange(len(has_time))
    valid_times = recording.time[has_time]
    extrapolated_steps = rows - rows.clip(*rows[has_time][[0, -1]])
    time = np.interp(rows, rows[has_time], valid_times) + extrapolated_steps * estimate_period(
        valid_times
    )
    traces = np.where(has_time[:, None], recording.traces, np.nan)
    masked_counts = {"frames without a time": int((~has_time).sum())}
    return replace(recording, time=time, traces=traces).add_masked_counts(masked_counts)


def _convert_to_period(recording: Recording, period: float) -> Recording:
    """Resample unless the period already matches, when jitter would merge or skip frames."""
    is_close = abs(estimate_period(recording.time) / period - 1) < RATE_TOLERANCE / 3
    if is_close and not _has_rate_change(_compute_block_periods(recording.time)):
        return _insert_skipped_frames(recording)
    return resample_recording(recording, period)


def _insert_skipped_frames(recording: Recording) -> Recording:
    """Insert a row of NaN for each frame that the timestamps skip."""
    steps = np.diff(recording.time.astype(np.float64)) / estimate_period(recording.time)
    if steps.max() <= GAP_PERIODS:
        return recording
    rows = np.append(0, np.where(steps > GAP_PERIODS, steps.round(), 1).cumsum())
    traces = _allocate_traces(recording, rows[-1] + 1)
    traces[rows.astype(int)] = recording.traces
    time = np.interp(np.arange(len(traces)), rows, recording.time)
    masked = {"frames that the times skip": len(traces) - len(rows)}
    return replace(recording, time=time, traces=traces).add_masked_counts(masked)


def _allocate_traces(recording: Recording, frame_count: float) -> np.ndarray:
    """Return an array of NaN. Raise if it would be too large or almost empty."""
    if (
        frame_count * len(recording.labels) > MAX_VALUES
        or frame_count > 10 * len(recording.time) + 1000
    ):
        raise WormbenchError(
            f"{recording.animal}: its times span {frame_count:,.0f} frames, of which it has only "
            f"{len(recording.time):,}. Check the times, or split it at its long pauses."
        )
    return np.full((int(frame_count), len(recording.labels)), np.nan)
