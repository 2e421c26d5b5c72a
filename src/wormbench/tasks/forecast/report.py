"""Present forecast results as lines, tables, figures and a page in the Space."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from wormbench.core.results import Result
from wormbench.core.stats import Comparison, compare_paired
from wormbench.core.task import TaskReport
from wormbench.io.archive import write_archive
from wormbench.report.comparison import ComparisonTable, name_results
from wormbench.report.components import ExplorerView, Finding, ReferenceLabels, SubmissionGuide
from wormbench.report.tables import (
    Table,
    format_benchmark_label,
    format_interval,
    format_number,
    format_score_line,
)
from wormbench.tasks.forecast.results import get_published_scores
from wormbench.tasks.forecast.scoring import (
    Predictions,
    compute_weighted_error,
    fill_with_persistence,
    read_submission,
)
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.r2 import has_variance
from wormbench.worms.registry import load_named_datasets

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TRACE_FRAMES = slice(0, 400)
PUBLISHED_GNN_BY_GRAPH = {
    "connectome": "gnn_connectome",
    "none": "gnn_none",
    "shuffled:0": "gnn_shuffled_0",
    "shuffled:1": "gnn_shuffled_1",
    "shuffled:2": "gnn_shuffled_2",
    "nearest": "gnn_geometry",
    "complete": "gnn_full",
}
REFERENCE_LABELS = ReferenceLabels(
    titles={
        "adaptive": "Adaptive",
        "gnn": "GNN",
        "ridge": "Ridge",
        "persistence": "Persistence",
        "ChronosBolt": "Chronos-Bolt",
        "published": "Published GNN",
    },
    published={
        "published/persistence": ("persistence", None),
        **{
            f"published/{name}": ("published", graph)
            for graph, name in PUBLISHED_GNN_BY_GRAPH.items()
        },
        "published/gnn_shuffled_mean": ("published", "shuffled:mean"),
    },
    code={"published": "https://github.com/rohit-ravi2/worm-graph-dynamics"},
    landmark="published/gnn_connectome",
)
EXAMPLE_CODE = """\
import json
import numpy as np

data = np.load("benchmark.npz")
wiring = np.load("graphs.npz")["connectome/chem"]
with open("benchmark_meta.json") as file:
    fold_of = json.load(file)["fold_of"]

predictions = {}
for fold in sorted(set(fold_of.values())):
    train = [animal for animal in fold_of if fold_of[animal] != fold]  # fit your model on these
    for animal in (animal for animal in fold_of if fold_of[animal] == fold):
        x, mask = data[f"X/{animal}"], data[f"M/{animal}"]
        predictions[animal] = 0.7 * x  # row t is your forecast, made from rows 0 to t
np.savez("submission.npz", **predictions)
"""


class ForecastReport(TaskReport[Benchmark]):
    def format_headline(self, result: Result) -> list[tuple[str, str]]:
        lines = [format_score_line(result)]
        if overall := result.breakdown.get("overall", {}).get("all"):
            baseline = f"persistence, whose R² is {overall['persistence']:.4f}"
            lines.append(("Skill", f"{format_number(overall['skill'])} against {baseline}"))
            if result.partial:
                folds = ", ".join(result.breakdown["fold"])
                lines.append(
                    ("PARTIAL", f"{overall['animals']} of {overall['of']} animals (folds {folds})")
                )
        if result.filled:
            lines.append(("Filled", f"{result.filled:,} NaN entries were scored as persistence"))
        return lines

    def compute_comparisons(self, result: Result) -> dict[str, Comparison]:
        """Return the published comparisons, or else one with persistence, which any data allows."""
        persistence = {name: row["persistence"] for name, row in result.breakdown["animal"].items()}
        return result.comparisons or {"persistence": compare_paired(result.per_unit, persistence)}

    def build_breakdown(self, result: Result, by: str) -> Table:
        extra_keys = ["fold", "condition", "n", "filled"] if by == "animal" else ["animals"]
        rows = [
            [
                name,
                format_number(metrics["r2"]),
                format_number(metrics["persistence"]),
                format_number(metrics["r2"] - metrics["persistence"], "+.4f"),
                *("" if metrics[key] is None else str(metrics[key]) for key in extra_keys),
            ]
            for name, metrics in result.breakdown.get(by, {}).items()
        ]
        headings = [by, "R²", "persistence", "gain", *extra_keys]
        if by == "neuron":
            rows.sort(key=lambda row: -float(row[headings.index("gain")]))
        return Table(f"By {by}", [heading.capitalize() for heading in headings], rows)

    def draw_figures(self, result: Result, predictions: Any, benchmark: Any) -> dict[str, Any]:
        from wormbench.report.plots import draw_head_map

        gains = {
            name: row["r2"] - row["persistence"] for name, row in result.breakdown["neuron"].items()
        }
        figures = {
            "Each animal's score, above that of persistence": _draw_animal_scores(result),
            "Head map of each neuron's gain over persistence": draw_head_map(gains, "Gain in R²"),
        }
        if predictions is not None:
            figures |= _draw_example_traces(result, predictions, benchmark)
        return figures

    def format_credits(self, result: Result) -> str:
        for dataset in load_named_datasets().values():
            if dataset.digest == result.benchmark.digest:
                return " ".join(
                    f"{subject.capitalize()}: {credit}."
                    for subject, credit in dataset.credits.items()
                )
        return ""

    def build_guide(self, benchmark: Benchmark, output_directory: Path) -> SubmissionGuide:
        from wormbench.worms import task_page
        from wormbench.worms.storage.npz_export import export_npz

        example_path = output_directory / "example_submission.npz"
        write_archive(example_path, {animal.id: 0.7 * animal.x for animal in benchmark.animals})
        file_descriptions = {
            path: task_page.EXPORT_DESCRIPTIONS[path.name]
            for path in export_npz(benchmark, output_directory)
        }
        graphs_path = output_directory / "graphs.npz"
        file_descriptions[graphs_path] = task_page.write_graphs(benchmark, graphs_path)
        horizon = benchmark.horizon
        neuron_count = len(benchmark.neurons)
        duration = f" ({horizon * benchmark.period:.2g} s)" if benchmark.period else ""
        return SubmissionGuide(
            heading="Does the worm's wiring diagram help predict its brain activity?",
            summary=f"Forecast {neuron_count} C. elegans neurons {horizon} frames{duration} "
            f"ahead, in {len(benchmark.animals)} animals, each with a model that never trained "
            "on it.",
            files=file_descriptions,
            example=example_path,
            code=EXAMPLE_CODE,
            command="wormbench score submission.npz --data benchmark.npz",
            terms=task_page.define_terms(
                benchmark,
                "A group of animals that are tested together. Each animal is in one fold, and "
                "its forecast must come from a model that was trained without that fold.",
            ),
            rules=[
                f"Give one (T, {neuron_count}) float array per animal. Row t forecasts row t + "
                f"{horizon}, from rows 0 to t only.",
                "Train on the other folds. Choose settings on training animals.",
                "Build no test data into a model. Use neither a recording's length, nor the "
                "position in it, nor the fact that each trace sums to zero.",
                "R² is pooled within each animal, then averaged. NaN is scored as "
                '"nothing changes".',
            ],
            facts=task_page.describe_dataset(benchmark),
            max_bytes=task_page.compute_upload_limit(benchmark),
        )

    def build_explorer_view(
        self, result: Result, predictions: Path, benchmark: Benchmark, selection: Mapping[str, str]
    ) -> ExplorerView:
        from wormbench.worms import task_page

        horizon = benchmark.horizon

        def get_traces(animal: Animal) -> tuple[np.ndarray, np.ndarray]:
            _, raw_forecast = _read_forecast(predictions, benchmark, animal.id)
            forecast, _ = fill_with_persistence(raw_forecast, animal, horizon)
            scored_forecast = np.where(animal.scored(horizon), forecast[:-horizon], np.nan)
            padding = np.full((horizon, forecast.shape[1]), np.nan)
            return (
                np.vstack([padding, raw_forecast[:-horizon]]),
                np.vstack([padding, scored_forecast]),
            )

        return task_page.build_trace_view(benchmark, result, selection, get_traces)

    def get_finding(self) -> Finding:
        from wormbench.studies.findings import summary

        return summary.build_finding("forecast")

    def get_reference_labels(self) -> ReferenceLabels:
        return REFERENCE_LABELS


def build_reproduction_tables(results: Mapping[str, Result]) -> list[Table]:
    """Compare GNN results, keyed by graph, with the published scores if the dataset has any."""
    connectome_result = results["connectome"]
    scores_by_model = get_published_scores(connectome_result.benchmark.digest)
    if not scores_by_model:
        return [ComparisonTable(name_results(list(results.values()))).to_table()]
    reproduced_scores = {graph: result.per_unit for graph, result in results.items()}
    published_scores = {
        graph: {
            animal_id: scores_by_model[f"published/{name}"][animal_id]
            for animal_id in connectome_result.per_unit
        }
        for graph, name in PUBLISHED_GNN_BY_GRAPH.items()
    }
    score_rows = [
        [
            graph,
            f"{result.score.mean:.4f}",
            format_interval(result.score),
            f"{fmean(published_scores[graph].values()):.4f}",
            f"{compare_paired(result.per_unit, published_scores[graph]).mean:+.4f}",
        ]
        for graph, result in results.items()
    ]
    graphs_by_label = {
        "none": ["none"],
        "mean of shuffles": [graph for graph in results if graph.startswith("shuffled")],
        "nearest": ["nearest"],
    }
    contrast_rows = [
        [
            label,
            *_format_contrast(reproduced_scores, graphs),
            *_format_contrast(published_scores, graphs),
        ]
        for label, graphs in graphs_by_label.items()
    ]
    title = f"GNN on {format_benchmark_label(connectome_result.benchmark)}"
    if connectome_result.partial:
        title += ", PARTIAL"
    return [
        Table(title, ["Graph", "Ours", "95% interval", "Published", "Difference"], score_rows),
        Table(
            "Connectome minus",
            ["Graph", "Ours", "95% interval", "Published", "95% interval"],
            contrast_rows,
        ),
    ]


def _format_contrast(
    scores_by_graph: Mapping[str, Mapping[str, float]], graphs: list[str]
) -> list[str]:
    """Return the mean and the interval of the connectome's score minus the mean of `graphs`."""
    connectome_scores = scores_by_graph["connectome"]
    control_scores = {
        animal_id: fmean(scores_by_graph[graph][animal_id] for graph in graphs)
        for animal_id in connectome_scores
    }
    comparison = compare_paired(connectome_scores, control_scores)
    return [f"{comparison.mean:+.4f}", format_interval(comparison)]


def _read_forecast(
    predictions: Predictions, benchmark: Benchmark, animal_id: str
) -> tuple[Animal, np.ndarray]:
    submission = read_submission(predictions, benchmark, partial=True)
    return next((animal, forecast) for animal, forecast in submission if animal.id == animal_id)


def _draw_animal_scores(result: Result) -> Axes:
    """Plot each animal's R² above its persistence score, in order of the latter."""
    from wormbench.report.plots import BLUE, GREY, create_axes

    rows = sorted(result.breakdown["animal"].values(), key=lambda row: row["persistence"])
    model_r2 = [row["r2"] for row in rows]
    persistence_r2 = [row["persistence"] for row in rows]
    axes = create_axes(3, "Animals, ordered by persistence", "R²")
    axes.vlines(range(len(rows)), persistence_r2, model_r2, color=GREY, linewidth=0.7)
    axes.plot(persistence_r2, "o", color=GREY, markersize=4, label="persistence")
    axes.plot(model_r2, "o", color=BLUE, markersize=5, label="this model")
    axes.set_xticks([])
    return axes


def _draw_example_traces(
    result: Result, predictions: Predictions, benchmark: Benchmark
) -> dict[str, Axes]:
    """Plot the best, median and worst neuron of the median animal, to avoid selection bias."""
    sorted_ids = sorted(result.per_unit, key=result.per_unit.__getitem__)
    animal, raw_forecast = _read_forecast(predictions, benchmark, sorted_ids[len(sorted_ids) // 2])
    forecast, _ = fill_with_persistence(raw_forecast, animal, benchmark.horizon)
    errors = compute_weighted_error(forecast, animal, benchmark)
    persistence = benchmark.persistence[animal.id]
    r2_by_column = {
        int(column): 1 - errors[column] / persistence.sst[column]
        for column in np.flatnonzero(has_variance(persistence))
    }
    columns = sorted(r2_by_column, key=r2_by_column.__getitem__)
    examples = {"Best": columns[-1], "Median": columns[len(columns) // 2], "Worst": columns[0]}
    figures = {}
    for rank, column in examples.items():
        title = (
            f"{rank} neuron of the median animal, {animal.id}: "
            f"{benchmark.neurons[column]}, R² {r2_by_column[column]:.2f}"
        )
        figures[title] = _draw_trace(animal, raw_forecast, column, benchmark.horizon)
    return figures


def _draw_trace(animal: Animal, forecast: np.ndarray, column: int, horizon: int) -> Axes:
    """Plot one neuron's recording and its forecast, which is aligned with its target frames."""
    from wormbench.report.plots import BLUE, GREY, create_axes

    target_frames = np.arange(horizon, len(animal.x))[TRACE_FRAMES]
    is_scored = animal.scored(horizon)[:, column]
    axes = create_axes(2.4, "Frame", "Activity (sd)")
    for values, label, colour in (
        (animal.x[horizon:], "truth", GREY),
        (forecast[:-horizon], "forecast", BLUE),
    ):
        trace = np.where(is_scored, values[:, column], np.nan)[TRACE_FRAMES]
        axes.plot(target_frames, trace, color=colour, linewidth=1.1, label=label)
    return axes
