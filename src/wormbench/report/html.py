"""Render the self-contained HTML report of one or several results, and save its figures."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes

from wormbench.core.results import Result
from wormbench.core.stats import Comparison
from wormbench.core.task_registry import find_task
from wormbench.io.outputs import FIGURE
from wormbench.report import plots, tables
from wormbench.report.comparison import ComparisonTable, compute_differences

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("wormbench.report"), autoescape=True, trim_blocks=True
)
MAX_HEAD_MAPS = 8
MAX_FILE_NAME_WORDS = 7


def render_report(
    result: Result,
    predictions: Any = None,
    benchmark: Any = None,
    comparisons: Mapping[str, Comparison] | None = None,
) -> str:
    """Return the report of one result. `comparisons` replaces the result's default ones."""
    task = find_task(result.task)
    metadata = task.metadata
    comparisons = comparisons or tables.get_default_comparisons(result)
    figures = _draw_task_figures(result, predictions, benchmark)
    return TEMPLATES.get_template("report.html").render(
        result=result,
        metadata=metadata,
        summary=tables.build_summary(result),
        comparisons=tables.build_paired_table(comparisons),
        forest_plot=plots.render_forest_plot(comparisons, metadata.measure) if comparisons else "",
        figures=_render_figures(figures),
        tables=tables.build_detail_tables(result),
        breakdowns=[tables.build_breakdown_table(result, by) for by in metadata.breakdowns],
        credits=task.report.format_credits(result),
    )


def render_comparison_report(table: ComparisonTable) -> str:
    """Return the report of several results side by side."""
    task = find_task(table.first.task)
    return TEMPLATES.get_template("comparison.html").render(
        result={**vars(table.first), "label": f"{len(table.results)} results"},
        metadata=task.metadata,
        summary=[("Data", tables.format_benchmark_label(table.first.benchmark))],
        table=table.to_table(),
        figures=_render_figures(_draw_comparison_figures(table)),
        summaries={name: tables.build_summary(result) for name, result in table.results.items()},
        credits=task.report.format_credits(table.first),
    )


def save_figures(
    table: ComparisonTable,
    output_directory: Path,
    file_format: str,
    predictions: Any = None,
    benchmark: Any = None,
) -> list[Path]:
    """Write each figure of the report to a file named after its caption, and return the paths."""
    if table.differences:
        figures = _draw_comparison_figures(table)
    else:
        figures = _draw_task_figures(table.first, predictions, benchmark)
        if comparisons := tables.get_default_comparisons(table.first):
            measure = find_task(table.first.task).metadata.measure
            figures["Paired differences"] = plots.draw_forest_plot(comparisons, measure)
    paths = []
    for number, (caption, axes) in enumerate(figures.items(), 1):
        words = re.findall(r"[a-z0-9]+", caption.lower().replace("'", ""))[:MAX_FILE_NAME_WORDS]
        path = FIGURE.find_free_path(output_directory / f"{number}-{'-'.join(words)}.{file_format}")
        plots.save_figure(axes, path)
        paths.append(path)
    return paths


def _render_figures(figures: Mapping[str, Axes]) -> dict[str, str]:
    return {caption: plots.to_inline_svg(axes) for caption, axes in figures.items()}


def _draw_task_figures(result: Result, predictions: Any, benchmark: Any) -> dict[str, Axes]:
    if not result.breakdown:  # a published score
        return {}
    figures = find_task(result.task).report.draw_figures(result, predictions, benchmark)
    return {caption: axes for caption, axes in figures.items() if axes}


def _draw_comparison_figures(table: ComparisonTable) -> dict[str, Axes]:
    measure = find_task(table.first.task).metadata.measure
    first_name = next(iter(table.results))
    scores = {name: result.score for name, result in table.aligned.items()}
    return {
        "Scores": plots.draw_score_plot(scores, measure),
        f"Paired differences from {first_name}": plots.draw_forest_plot(table.differences, measure),
        **_draw_head_maps(table, measure),
    }


def _draw_head_maps(table: ComparisonTable, measure: str) -> dict[str, Axes]:
    """Draw the differences by neuron from the first result that has scores by neuron."""
    names = [
        name
        for name, result in table.results.items()
        if "neuron" in result.breakdown and result.per_unit.keys() == table.first.per_unit.keys()
    ]
    figures = {}
    for name in names[1 : 1 + MAX_HEAD_MAPS]:
        rows = compute_differences(table.results[name], table.results[names[0]], "neuron")
        differences = {neuron: row.difference for neuron, row in rows.items()}
        if axes := plots.draw_head_map(differences, f"Difference in {measure}"):
            figures[f"Head map of {name} minus {names[0]}"] = axes
    return figures
