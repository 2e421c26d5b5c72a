"""Compare results side by side, and by breakdown."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wormbench.core.results import Result
from wormbench.core.significance import align_results, compare_results, select_shared_folds
from wormbench.core.stats import Comparison, get_interval_bounds
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, sanitize_text
from wormbench.report import tables

LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "²": "$^2$",
    "−": "$-$",
    # At the start of a row, these two would be parsed as arguments of the preceding `\\`.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
# An underscore inside a word is not markup.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class ComparisonTable:
    """Results by name. Each is compared with the first."""

    results: Mapping[str, Result]

    def __post_init__(self) -> None:
        if not self.results:
            raise WormbenchError("`results` must have at least one result; got none.")
        _ = self.differences  # raises if the results cannot be compared

    @property
    def first(self) -> Result:
        return next(iter(self.results.values()))

    @cached_property
    def differences(self) -> dict[str, Comparison]:
        """Return each later result minus the first."""
        later_results = list(self.results.items())[1:]
        return {name: compare_results(result, self.first) for name, result in later_results}

    @cached_property
    def aligned(self) -> dict[str, Result]:
        """Return each result on the units that it shares with the first, like its difference."""
        return {name: align_results(result, self.first)[0] for name, result in self.results.items()}

    def to_records(self) -> list[dict[str, Any]]:
        return [
            _build_record(name, result, self.differences.get(name))
            for name, result in self.aligned.items()
        ]

    def to_table(self) -> tables.Table:
        rows = [
            _format_row(name, result, self.differences.get(name))
            for name, result in self.aligned.items()
        ]
        measure = find_task(self.first.task).metadata.measure
        interval = "95% interval"
        columns = ["Model", measure, interval, "Minus first", interval, "Wins", "Verdict", "Status"]
        title = tables.format_benchmark_label(self.first.benchmark)
        return tables.Table(title, columns, rows, self._collect_notes())

    def to_csv(self) -> str:
        return tables.format_csv(self.to_records())

    def to_markdown(self) -> str:
        table = self.to_table()
        lines = [
            _format_markdown_row(table.columns),
            "|---|" + "--:|" * (len(table.columns) - 3) + "---|---|",
            *map(_format_markdown_row, table.rows),
            "",
            f"Data: {_escape_markdown(table.title)}",
        ]
        return "\n".join(lines) + "\n"

    def to_latex(self) -> str:
        """Return a `tabular` environment, which requires the package booktabs."""
        table = self.to_table()
        column_count = len(table.columns)
        lines = [
            rf"\begin{{tabular}}{{l{'r' * (column_count - 3)}ll}}",
            r"\toprule",
            _format_latex_row(table.columns),
            r"\midrule",
            *map(_format_latex_row, table.rows),
            r"\bottomrule",
            rf"\multicolumn{{{column_count}}}{{l}}{{Data: {_escape_latex(table.title)}}} \\",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def _collect_notes(self) -> list[str]:
        results = list(self.results.values())
        units = find_task(self.first.task).metadata.units
        graphs = filter(None, (result.provenance.graph for result in results))
        graph_notes = [
            f"Graph {graph.name}: {graph.description}" for graph in graphs if graph.description
        ]
        notes = [
            *dict.fromkeys(graph_notes),
            *tables.collect_notes(results, list(self.results)),
            *tables.format_sample_size_notes(self.differences.values(), units),
        ]
        if any(result.partial for result in results):
            notes.append("Each row covers only the folds that it shares with the first row.")
        return notes


@dataclass(frozen=True)
class Difference:
    """The scores of two results in one row of a breakdown. The fields are JSON keys."""

    a: float
    b: float
    difference: float
    comparison: Comparison | None = None  # only if the row is a group of units


def name_results(results: Sequence[Result], names: Sequence[str | None] = ()) -> dict[str, Result]:
    """Return `results` by their unique labels."""
    return dict(zip(tables.label_results(results, names), results, strict=True))


def compute_differences(first: Result, second: Result, by: str) -> dict[str, Difference]:
    """Return `first` minus `second` for each row of the breakdown `by`, in descending order."""
    first, second = select_shared_folds(first, second)
    units = find_task(first.task).metadata.units
    shared_units = first.per_unit.keys() & second.per_unit
    unit_rows = {**second.breakdown, **first.breakdown}.get(units.removesuffix("s"), {})
    if f"{by}s" == units:
        differences = _subtract_scores(first.per_unit, second.per_unit)
    elif any(by in row for row in unit_rows.values()):
        units_by_group = defaultdict(list)
        for unit in sorted(shared_units):  # a fixed order makes the sums reproducible
            if unit_rows[unit][by] is not None:
                units_by_group[str(unit_rows[unit][by])].append(unit)
        differences = {
            group: _compare_on_units(first, second, group_units)
            for group, group_units in units_by_group.items()
        }
    else:
        first_scores = _get_breakdown_scores(first, by)
        second_scores = _get_breakdown_scores(second, by)
        if first.per_unit.keys() != second.per_unit.keys():
            raise WormbenchError(f"To compare by {by}, both must be scored on the same {units}.")
        differences = _subtract_scores(first_scores, second_scores)
    if not differences:
        raise WormbenchError(f"These {units} have no {by}.")
    return dict(sorted(differences.items(), key=lambda item: (-item[1].difference, item[0])))


def build_difference_table(differences: Mapping[str, Difference], by: str) -> tables.Table:
    rows = []
    for name, difference in differences.items():
        if difference.comparison:
            cells = tables.format_comparison_cells(difference.comparison)
        else:
            cells = [tables.format_score(difference.difference, "+")]
        scores = map(tables.format_score, (difference.a, difference.b))
        rows.append([name, *scores, *cells])
    columns = [by.capitalize(), "A", "B", "A minus B", "95% interval", "Wins", "Verdict"]
    return tables.Table(f"By {by}", columns[: len(rows[0])], rows)


def _get_breakdown_scores(result: Result, by: str) -> dict[str, float]:
    """Return the score of each row of a breakdown, which is the row's first value."""
    rows = result.breakdown.get(by)
    if not rows:
        raise WormbenchError(f"{result.label} has no scores by {by}. Compare another result.")
    return {name: next(iter(row.values())) for name, row in rows.items()}


def _subtract_scores(a: Mapping[str, float], b: Mapping[str, float]) -> dict[str, Difference]:
    return {name: Difference(a[name], b[name], a[name] - b[name]) for name in a.keys() & b}


def _compare_on_units(first: Result, second: Result, units: list[str]) -> Difference:
    first_scores = {unit: first.per_unit[unit] for unit in units}
    second_scores = {unit: second.per_unit[unit] for unit in units}
    # `compare_results` uses the shared units, so only one result is restricted. The other must
    # keep its breakdown and all its units, which give the fraction of the folds that is compared.
    if first.breakdown:
        comparison = compare_results(first, replace(second, per_unit=second_scores))
    else:
        comparison = compare_results(replace(first, per_unit=first_scores), second)
    first_mean = sum(first_scores.values()) / len(first_scores)
    return Difference(first_mean, first_mean - comparison.mean, comparison.mean, comparison)


def _build_record(name: str, result: Result, difference: Comparison | None) -> dict[str, Any]:
    ci_low, ci_high = get_interval_bounds(result.score.ci)
    return {
        "model": name,
        "score": result.score.mean,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "difference": difference and difference.mean,
        "difference_ci_low": difference and get_interval_bounds(difference.ci)[0],
        "difference_ci_high": difference and get_interval_bounds(difference.ci)[1],
        "wins": difference and difference.wins,
        "verdict": difference and difference.verdict,
        "n": len(result.per_unit),
        "seeds": len(result.seeds) or 1,
        "status": result.status,
        "partial": result.partial,
        "pretrained": result.provenance.pretrained,
        "benchmark": result.benchmark.name,
    }


def _format_row(name: str, result: Result, difference: Comparison | None) -> list[str]:
    return [
        name,
        tables.format_score(result.score.mean),
        tables.format_interval(result.score),
        *(tables.format_comparison_cells(difference) if difference else [""] * 4),
        _format_status(result),
    ]


def _format_status(result: Result) -> str:
    labels: list[str] = [result.status]
    if result.seeds:
        labels.append(f"{len(result.seeds)} seeds")
    if result.provenance.pretrained:
        labels.append("pretrained")
    if result.partial:
        labels.append("PARTIAL")
    return ", ".join(labels)


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", sanitize_text(text))


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    """Escape special characters, and typeset the sign of a negative number as a minus."""
    text = re.sub(r"(?<!\S)-(?=\d)", "−", sanitize_text(text))
    return text.translate(str.maketrans(LATEX_ESCAPES))
