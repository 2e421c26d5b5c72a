"""Print the output of commands, also on streams that cannot encode every character."""

import codecs
import io
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wormbench.core.results import Result
    from wormbench.core.stats import Comparison
    from wormbench.report.tables import ReferenceSelection, Table

ASCII_REPLACEMENTS = {
    "−": "-",
    "–": "-",
    "±": "+/-",
    "²": "2",
    "µ": "u",
    "×": "x",
    "←": "<-",
    "→": "->",
    "≤": "<=",
    "≥": ">=",
}


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1))


def show_tables(tables: Iterable["Table"], document: Any, as_json: bool) -> None:
    """Print `document` as JSON if `as_json` is true, and otherwise print `tables`."""
    from wormbench.report.terminal import print_table

    if as_json:
        print_json(document)
        return
    for table in tables:
        print_table(table)


def show_result(
    result: "Result",
    result_file: Path | None,
    as_json: bool,
    tables: Iterable["Table"] = (),
    references: "ReferenceSelection" = "default",
) -> None:
    """Save `result` if `result_file` is given, and print it as JSON or followed by `tables`."""
    from wormbench.report.terminal import print_result

    if result_file:
        result.save(result_file)
    if as_json:
        print(result.to_json())
    else:
        print_result(result, references)
        show_tables(tables, None, as_json=False)


def show_comparison(
    measure: str,
    first: "Result",
    second: "Result",
    comparison: "Comparison",
    as_json: bool,
    by: str | None = None,
) -> None:
    """Print `first` minus `second`, and with `by` their differences in that breakdown."""
    from wormbench.core.task_registry import find_task
    from wormbench.errors import sanitize_text
    from wormbench.report import tables
    from wormbench.report.comparison import build_difference_table, compute_differences
    from wormbench.report.terminal import print_message, print_table

    results = [first, second]
    labels = tables.label_results(results)
    differences = compute_differences(first, second, by) if by else {}
    is_partial = first.partial or second.partial
    comparisons_by_units = find_task(first.task).compare_over_other_units(first, second)
    if as_json:
        document = asdict(comparison)
        for key, label, result in zip("ab", labels, results, strict=True):
            document[key] = {"model": label, "status": result.status, "score": asdict(result.score)}
        document |= {"benchmark": asdict(first.benchmark), "partial": is_partial}
        for units, unit_comparison in comparisons_by_units.items():
            document[f"over_{units}"] = asdict(unit_comparison)
        if by:
            document["by"] = {name: asdict(difference) for name, difference in differences.items()}
        print_json(document)
        return
    for units, unit_comparison in {"": comparison, **comparisons_by_units}.items():
        print_message(
            tables.format_verdict(labels[0], labels[1], unit_comparison, first.task, units)
        )
    benchmark_label = tables.format_benchmark_label(first.benchmark)
    print(sanitize_text(f"Data: {benchmark_label}{', PARTIAL' if is_partial else ''}"))
    for label, result in zip(labels, results, strict=True):
        score = tables.format_score(result.score.mean, decimals=6)
        print(sanitize_text(f"{label}: {measure} {score}, {result.status}"))
    for note in tables.collect_notes(results):
        print_message(note)
    if by:
        print_table(build_difference_table(differences, by))


def enable_ascii_fallback() -> None:
    """Make stdout and stderr write an ASCII replacement for a character they cannot encode."""
    codecs.register_error("wormbench", _replace_with_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="wormbench")


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    replacements = (
        ASCII_REPLACEMENTS.get(character) or ascii(character)[1:-1]
        for character in error.object[error.start : error.end]
    )
    return "".join(replacements), error.end
