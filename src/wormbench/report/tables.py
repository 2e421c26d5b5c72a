"""Format results as labels, lines and tables of text, and tables as CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from wormbench.core import stats
from wormbench.core.aggregation import apply_single_seed_threshold
from wormbench.core.results import (
    BenchmarkId,
    Result,
    load_benchmark_references,
    load_key_references,
)
from wormbench.core.significance import compare_results
from wormbench.core.stats import Comparison, Score
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, sanitize_text

if TYPE_CHECKING:
    from wormbench.core.significance import GroupContrast

ReferenceSelection = Literal["default", "key", "all"]
RELATIONS = {
    "better": "better than",
    "tied": "tied with",
    "worse": "worse than",
    "too few": "not distinguishable from",
}
# Spreadsheets in some locales also start a cell after a semicolon.
FORMULA_START = re.compile(r"(^|;)(?=[\s\"]*[=+\-@])")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()  # sentences to show below the table


def label_results(results: Sequence[Result], names: Sequence[str | None] = ()) -> list[str]:
    """Return a unique label for each result, starting from its entry in `names` if it has one.

    Equal labels are extended with the settings that differ, then the status, then the position.
    """
    names = names or [None] * len(results)
    labels = [name or result.label for name, result in zip(names, results, strict=True)]
    labels = _append_differences(labels, results, _get_settings)
    labels = _append_differences(labels, results, lambda result: {"status": result.status})
    while len(counts := Counter(labels)) < len(labels):
        labels = [
            label if counts[label] == 1 else f"{label} ({position})"
            for position, label in enumerate(labels, 1)
        ]
    return labels


def format_benchmark_label(benchmark: BenchmarkId) -> str:
    if benchmark.simulated:
        return f"{benchmark.name} (SIMULATED data: scores say nothing about real animals)"
    if benchmark.name.endswith("-validation"):
        return benchmark.name
    if benchmark.official:
        return f"{benchmark.name} (official)"
    return f"{benchmark.name} (not the official benchmark)"


def format_score(value: float, sign: str = "", decimals: int = 4) -> str:
    """Format a score or a difference. A magnitude of 1000 or more gets an exponent."""
    return format(value, f"{sign}.{decimals}f" if abs(value) < 1000 else f"{sign}.2e")


def format_interval(estimate: "Score | Comparison | GroupContrast") -> str:
    """Format `estimate.ci`, with signs if it is the interval of a difference."""
    sign = "" if isinstance(estimate, Score) else "+"
    if not estimate.ci:
        return "undefined"
    return " to ".join(format_score(bound, sign) for bound in estimate.ci)


def format_number(value: float | None, style: str = ".4f") -> str:
    return "undefined" if value is None else format(value, style)


def build_summary(result: Result) -> list[tuple[str, str]]:
    """Return the (label, text) lines that summarise `result`."""
    provenance = result.provenance
    headline = find_task(result.task).report.format_headline(result)
    lines = [
        ("Model", result.label),
        ("Data", format_benchmark_label(result.benchmark)),
        *(headline or [format_score_line(result), *format_partial_lines(result)]),
        ("Status", f"{result.status}: {describe_status(result)}"),
    ]
    if result.seeds:
        scores = (f"{run.score.mean:.4f} (seed {run.provenance.seed})" for run in result.seeds)
        lines.append(("Seeds", f"{', '.join(scores)}; the intervals cover them"))
    if provenance.graph:
        lines.append(("Graph", provenance.graph.description or provenance.graph.name))
    if provenance.behaviour:
        measures = ", ".join(provenance.behaviour)
        lines.append(("Behaviour", f"{measures}; ranked apart from models that see only activity"))
    if provenance.image:
        lines.append(("Image", provenance.image))
    if provenance.pretrained:
        lines.append(("Pretrained", provenance.pretrained))
    if provenance.latency_ms:
        lines.append(("Latency", f"{provenance.latency_ms:.3g} ms for each frame"))
    return lines + [("Note", note) for note in result.notes]


def format_score_line(result: Result) -> tuple[str, str]:
    measure = find_task(result.task).metadata.measure
    score = format_score(result.score.mean, decimals=6)
    return measure, f"{score} (95% interval {format_interval(result.score)})"


def format_partial_lines(result: Result) -> list[tuple[str, str]]:
    """Return the summary line that lists a partial result's folds, or no line."""
    if not result.partial:
        return []
    return [("PARTIAL", f"folds {', '.join(result.breakdown.get('fold', ()))}")]


def describe_status(result: Result) -> str:
    """Describe the status. A run's checks vary by model and release, so its record is quoted."""
    if result.status not in ("checked", "verified"):
        return find_task(result.task).metadata.describe_status(result.status)
    provenance = result.provenance
    isolation = " in isolated containers" if result.status == "verified" else ""
    outcome = provenance.shown or f"it passed the checks of release {provenance.version}"
    return f"we ran the model{isolation}, and {outcome}"


def build_detail_tables(result: Result) -> list[Table]:
    """Return the task-specific tables that follow the summary."""
    return find_task(result.task).report.build_tables(result)


def build_breakdown_table(result: Result, by: str) -> Table:
    return find_task(result.task).report.build_breakdown(result, by)


def format_verdict(
    first: str, second: str, comparison: Comparison, task: str, units: str = ""
) -> str:
    """Return sentences on `first` minus `second`. `units` defaults to the task's."""
    units = units or find_task(task).metadata.units
    difference = format_score(comparison.mean, "+", decimals=6)
    sentences = [
        f"{first} is {RELATIONS[comparison.verdict]} {second}: {difference} (95% interval "
        f"{format_interval(comparison)}), higher on {comparison.wins} of {comparison.n} {units}."
    ]
    if comparison.seed_spread:
        sentences.append(
            "That is within the seed-to-seed spread of trained models "
            f"({comparison.seed_spread:.4f}), and a single seed cannot tell. Run with `seeds=3`."
        )
    return " ".join([*sentences, *format_sample_size_notes([comparison], units)])


def format_sample_size_notes(comparisons: Iterable[Comparison], units: str) -> list[str]:
    """Return a note on the smallest sample that prevented a verdict, or no note."""
    counts = (comparison.n for comparison in comparisons if _has_too_few_units(comparison))
    count = min(counts, default=0)
    if not count:
        return []
    if count >= stats.MIN_VERDICT_UNITS:
        return [
            f"There are too few {units} for so small a difference: with {count}, an interval must "
            f"exclude zero when it is made {stats.compute_expansion_factor(count):.2f} times as "
            "wide."
        ]
    return [
        f"There are too few {units} for a verdict: with {count}, one of two equal models wins on "
        f"all of them {2 ** (1 - count):.0%} of the time. It takes at least "
        f"{stats.MIN_VERDICT_UNITS}."
    ]


def format_short_verdict(comparison: Comparison) -> str:
    """Return `comparison.verdict`, with the cause of a tie whose interval excludes zero."""
    if comparison.seed_spread:
        return "tied (one seed)"
    if comparison.verdict == "tied" and _has_too_few_units(comparison):
        return "tied (too few)"
    return comparison.verdict


def format_comparison_cells(comparison: Comparison) -> list[str]:
    wins = f"{comparison.wins}/{comparison.n}"
    difference = format_score(comparison.mean, "+")
    return [difference, format_interval(comparison), wins, format_short_verdict(comparison)]


def build_paired_table(
    comparisons: Mapping[str, Comparison], title: str = "R²: paired differences"
) -> Table:
    rows = [[name, *format_comparison_cells(comparisons[name])] for name in comparisons]
    return Table(title, ["Against", "Difference", "95% interval", "Wins", "Verdict"], rows)


def get_default_comparisons(result: Result) -> dict[str, Comparison]:
    """Return the stored comparisons, or else those that the task computes from the record."""
    if result.comparisons or not result.breakdown:
        return result.comparisons
    comparisons = find_task(result.task).report.compute_comparisons(result)
    return apply_single_seed_threshold(replace(result, comparisons=comparisons)).comparisons


def build_reference_table(result: Result, selection: ReferenceSelection = "default") -> Table:
    """Build the table of paired differences from references.

    "default" selects the result's default comparisons, "key" adds the key references of its
    benchmark, and "all" adds every reference.
    """
    comparisons = get_default_comparisons(result)
    title = f"{find_task(result.task).metadata.measure}: paired differences"
    references = {}
    if selection != "default":
        load = load_key_references if selection == "key" else load_benchmark_references
        references = load(result.task, result.benchmark.digest)
    if not references:
        return build_paired_table(comparisons, title)
    # Keep only the default comparisons that are not with a reference, under either of its names.
    short_names = {name.rpartition("/")[2] for name in references}
    comparisons = {
        name: comparison
        for name, comparison in comparisons.items()
        if "/" not in name and name not in short_names
    }
    for name in sorted(references, key=lambda name: -references[name].score.mean):
        with suppress(WormbenchError):  # some tasks cannot compare a partial result
            comparisons[name] = compare_results(result, references[name])
    if selection == "key":
        title += " (`all_references=True` shows the rest)"
    return build_paired_table(comparisons, title)


def collect_notes(results: Sequence[Result], labels: Sequence[str] = ()) -> list[str]:
    """Return the notes of the unpublished results. One that not all share starts with a label."""
    notes_by_label = {
        label: result.notes
        for label, result in zip(labels or label_results(results), results, strict=True)
        if result.status != "published"
    }
    lines = []
    for label, notes in notes_by_label.items():
        for note in notes:
            is_shared = all(note in result_notes for result_notes in notes_by_label.values())
            lines.append(note if is_shared else f"{label}: {note}")
    return list(dict.fromkeys(lines))


def format_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return a header of the first record's keys, and one line for each record."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(record.keys() for record in records[:1])
    writer.writerows(map(_escape_formula, record.values()) for record in records)
    return buffer.getvalue()


def _escape_formula(value: Any) -> Any:
    """Insert an apostrophe wherever a spreadsheet would evaluate text as a formula."""
    return FORMULA_START.sub(r"\1'", sanitize_text(value)) if isinstance(value, str) else value


def _get_settings(result: Result) -> dict[str, Any]:
    settings = dict(result.provenance.settings)
    if result.seeds:
        settings["seeds"] = len(result.seeds)
    elif result.provenance.seed is not None:
        settings["seed"] = result.provenance.seed
    return settings


def _append_differences(
    labels: Sequence[str],
    results: Sequence[Result],
    get_fields: Callable[[Result], dict[str, Any]],
) -> list[str]:
    """Extend each label with the fields in which results with that label differ."""
    rows = list(zip(labels, map(get_fields, results), strict=True))
    extended = []
    for label, fields in rows:
        duplicates = [row_fields for row_label, row_fields in rows if row_label == label]
        differences = [
            f"{key}={value}"
            for key, value in fields.items()
            if any(duplicate.get(key) != value for duplicate in duplicates)
        ]
        extended.append(f"{label} ({', '.join(differences)})" if differences else label)
    return extended


def _has_too_few_units(comparison: Comparison) -> bool:
    """Return whether `n` is too small for any verdict, or for the one that `ci` suggests."""
    is_tied = comparison.verdict == "tied" and not comparison.seed_spread
    excludes_zero = stats.compute_verdict(comparison.ci, stats.LARGE_SAMPLE_UNITS) != "tied"
    return comparison.n < stats.MIN_VERDICT_UNITS or (is_tied and excludes_zero)
