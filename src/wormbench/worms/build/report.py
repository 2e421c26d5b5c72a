"""Report on a build, as text and as an HTML quality page."""

import base64
import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from wormbench.errors import format_name_list, sanitize_text
from wormbench.io.files import write_text
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.build.preprocess import list_conditions

PAGE_FILE = "quality.html"
MAX_COLUMNS = 800  # of a heat map; longer recordings are averaged
COLOUR_LEVELS = 31
LIMIT_SD = 3
BLUE = (23, 84, 166)
WHITE = (255, 255, 255)
ORANGE = (196, 78, 0)
GREY = (150, 150, 150)


def summarize_build(
    benchmark: Benchmark, directory: Path, ignored_files: Sequence[str], series: Mapping[str, str]
) -> dict[str, Any]:
    """Return the JSON summary of a build."""
    return asdict(benchmark.identity) | {
        "folder": str(directory),
        "animals": len(benchmark.animals),
        "neurons": len(benchmark.neurons),
        "departures": benchmark.departures,
        "horizon": benchmark.horizon,
        "period": benchmark.period,
        "dropped": {animal.id: animal.dropped for animal in benchmark.animals},
        "masked": {animal.id: animal.masked for animal in benchmark.animals if animal.masked},
        "copies": {animal.id: animal.copy_of for animal in benchmark.animals if animal.copy_of},
        "sessions": {
            animal.id: list(animal.sessions) for animal in benchmark.animals if animal.sessions
        },
        "conditions": dict(
            Counter(name for animal in benchmark.animals for name in list_conditions(animal))
        ),
        "behaviour": benchmark.behaviours,
        "behaviour_delays": {
            animal.id: animal.behaviour_delays
            for animal in benchmark.animals
            if any(animal.behaviour_delays.values())
        },
        "smoothed": benchmark.smoothed,
        "causal_filter": benchmark.causal_filter,
        "series": series,
        "unread": ignored_files,
    }


def format_build_summary(benchmark: Benchmark, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the text lines for a `summary` from `summarize_build`."""
    digest = benchmark.digest[:16]
    yield f"{summary['animals']} animals, {summary['neurons']} neurons, digest {digest}"
    duration = f" ({benchmark.horizon * benchmark.period:.3g} s)" if benchmark.period else ""
    yield f"{len(benchmark.folds)} folds, horizon {benchmark.horizon} frames{duration}"
    if summary["unread"]:
        yield f"Not read, as no known kind of recording: {format_name_list(summary['unread'], 20)}"
    for series, count in Counter(summary["series"].values()).items():
        yield f"Read from {count} of the files: {series}"
    yield from format_delay_lines(summary["behaviour_delays"])
    if benchmark.official:
        yield "It matches the published fingerprints: this is the official benchmark."
        return
    yield from benchmark.caveats
    if conditions := [f"{name} ({count})" for name, count in sorted(summary["conditions"].items())]:
        yield f"Conditions: {format_name_list(conditions, 20)}"
    if sessions := [
        f"{animal_id} ({len(names)})" for animal_id, names in summary["sessions"].items()
    ]:
        yield f"Several sessions, joined as one animal: {format_name_list(sessions, 20)}"
    if summary["behaviour"]:
        yield f"Behaviour: {format_name_list(summary['behaviour'], 20)}"
    for reason, count in sum(map(Counter, summary["masked"].values()), Counter[str]()).items():
        yield f"Masked: {count:,} {reason}"
    yield from format_dropped_labels(summary["dropped"])
    if copies := [f"{copy} of {original}" for copy, original in summary["copies"].items()]:
        yield f"Copies, which share their original's fold: {format_name_list(copies, 20)}"
    if not benchmark.simulated:
        yield f"It differs from the official benchmark: {'; '.join(benchmark.departures)}."


def format_delay_lines(delays: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    """Describe each delayed behaviour series, from animal → series → seconds."""
    delays_by_name: dict[str, list[float]] = {}
    for animal_delays in delays.values():
        for name, seconds in animal_delays.items():
            if seconds:
                delays_by_name.setdefault(name, []).append(seconds)
    for name, values in sorted(delays_by_name.items()):
        bounds = dict.fromkeys(f"{seconds:.3g}" for seconds in (min(values), max(values)))
        yield (
            f"Delayed by {' to '.join(bounds)} s in {len(values)} of the animals, since a filter "
            f"may have read that far ahead: {sanitize_text(name, 60)}"
        )


def format_dropped_labels(dropped: Mapping[str, Mapping[str, str]]) -> list[str]:
    """List the labels by reason, with animal counts, from animal → label → reason."""
    counts_by_reason: dict[str, Counter[str]] = {}
    for reasons in dropped.values():
        for label, reason in reasons.items():
            counts_by_reason.setdefault(reason, Counter())[sanitize_text(label, 60)] += 1
    lines = []
    for reason, counts in sorted(counts_by_reason.items()):
        labels = ", ".join(
            f"{label}×{count}" if count > 1 else label for label, count in sorted(counts.items())
        )
        lines += textwrap.wrap(f"Dropped, {reason}: {labels}", 100, subsequent_indent="  ")
    return lines


def write_quality_page(benchmark: Benchmark, summary: Sequence[str], directory: Path) -> Path:
    """Write the HTML page to `directory`, and return its path."""
    template = Path(__file__).with_name("quality_page.html").read_text(encoding="utf-8")
    coverage = np.array([animal.mask.mean(axis=0) for animal in benchmark.animals])
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        benchmark=benchmark,
        summary=summary,
        coverage=_encode_heat_map(np.where(coverage > 0, -coverage, np.nan).T),
        limit=LIMIT_SD,
        animals=[_summarize_animal(animal, benchmark.neurons) for animal in benchmark.animals],
    )
    write_text(directory / PAGE_FILE, page)
    return directory / PAGE_FILE


def compute_noise_fraction(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the (K,) fraction of each trace's variance that is white noise.

    Such noise has a sixth of the variance of its second differences, where slow signals have none.
    """
    is_complete = mask[2:] & mask[1:-1] & mask[:-2]
    with np.errstate(divide="ignore", invalid="ignore"):
        noise = (np.diff(x, 2, axis=0) ** 2 * is_complete).sum(axis=0) / is_complete.sum(axis=0) / 6
        count = mask.sum(axis=0)
        return np.minimum(noise / ((x**2).sum(axis=0) / count - (x.sum(axis=0) / count) ** 2), 1)


def _summarize_animal(animal: Animal, neurons: Sequence[str]) -> dict[str, Any]:
    """Return the template's values for one animal."""
    columns = np.flatnonzero(animal.mask.any(axis=0)).tolist()
    x = animal.x[:, columns]
    mask = animal.mask[:, columns]
    bin_starts = np.arange(0, len(x), math.ceil(len(x) / MAX_COLUMNS))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(x, bin_starts) / np.add.reduceat(mask, bin_starts, dtype=np.float32)
    noise_fractions = np.nan_to_num(compute_noise_fraction(x, mask))
    frame_count = sum(end - start for start, end in animal.sessions.values()) or len(x)
    labels_by_reason: dict[str, list[str]] = {}
    for label, reason in animal.dropped.items():
        labels_by_reason.setdefault(reason, []).append(label)
    return {
        "animal": animal,
        "neurons": [
            (neurons[column], fraction)
            for column, fraction in zip(columns, noise_fractions, strict=True)
        ],
        "frames": frame_count,
        "gaps": 1 - mask.sum() / frame_count / len(columns),
        "noise": np.median(noise_fractions),
        "heat_map": _encode_heat_map(means.T / LIMIT_SD),
        "dropped": labels_by_reason,
    }


def _encode_heat_map(values: np.ndarray) -> str:
    """Return a PNG data URL: blue for −1, white for 0, orange for 1, and grey for NaN."""
    steps = np.linspace(-1, 1, COLOUR_LEVELS)
    palette = np.array(
        [np.interp(steps, [-1, 0, 1], channel) for channel in zip(BLUE, WHITE, ORANGE, strict=True)]
    )
    levels = np.nan_to_num(
        ((values.clip(-1, 1) + 1) / 2 * (COLOUR_LEVELS - 1)).round(), nan=COLOUR_LEVELS
    )
    image = Image.fromarray(levels.astype(np.uint8))
    buffer = io.BytesIO()
    image.putpalette(np.vstack([palette.T, GREY]).astype(np.uint8).tobytes())
    image.save(buffer, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
