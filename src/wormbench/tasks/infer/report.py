"""Present infer results as lines, tables, figures and a page in the Space."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wormbench.core.results import Result
from wormbench.core.task import TaskReport
from wormbench.io.archive import write_archive
from wormbench.report.components import ExplorerView, Finding, ReferenceLabels, SubmissionGuide
from wormbench.report.tables import Table, format_interval, format_number
from wormbench.tasks.infer import dataset
from wormbench.tasks.infer.results import bootstrap_over_classes
from wormbench.tasks.infer.scoring import read_submission
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.r2 import compute_sums, has_variance
from wormbench.worms.submission import Predictions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TRACE_FRAMES = slice(0, 800)
EXTRA_KEYS_BY_BREAKDOWN = {
    "class": ["fold", "animals"],
    "neuron": ["animals"],
    "animal": ["neurons"],
}
REFERENCE_LABELS = ReferenceLabels(
    titles={"mean": "Mean of the rest", "linear": "Linear", "gp": "Gaussian process", "gnn": "GNN"}
)
EXAMPLE_CODE = """\
import numpy as np

data, fold_of = np.load("benchmark.npz"), np.load("infer.npz")["fold"]

predictions = {}
for animal in (name[2:] for name in data.files if name.startswith("X/")):
    x = data[f"X/{animal}"]
    predictions[animal] = np.zeros_like(x)
    for fold in set(fold_of):
        hidden = fold_of == fold  # your model may read only the other columns
        predictions[animal][:, hidden] = x[:, ~hidden].mean(axis=1, keepdims=True)
np.savez("submission.npz", **predictions)
"""
ANATOMY_FILE_DESCRIPTION = (
    "fold is the fold that hides each column. cells names all the neurons, with the columns "
    "first, and classes and positions describe them. chem and gap are their wiring, with "
    "receivers in rows and senders in columns."
)


class InferReport(TaskReport[Benchmark]):
    def format_headline(self, result: Result) -> list[tuple[str, str]]:
        intervals = f"{format_interval(result.score)} over animals"
        if "class" in result.breakdown:
            intervals += f", {format_interval(bootstrap_over_classes(result))} over classes"
        lines = [("R²", f"{result.score.mean:.6f} (95% interval {intervals})")]
        if result.partial and (overall := result.breakdown.get("overall", {}).get("all")):
            names = ", ".join(result.breakdown["class"])
            lines.append(("PARTIAL", f"{overall['classes']} of {overall['of']} classes ({names})"))
        if result.filled:
            lines.append(("Filled", f"{result.filled:,} NaN entries were scored as 0"))
        return lines

    def build_breakdown(self, result: Result, by: str) -> Table:
        extra_keys = EXTRA_KEYS_BY_BREAKDOWN[by]
        rows = [
            [name, format_number(metrics["r2"]), *(str(metrics[key]) for key in extra_keys)]
            for name, metrics in _sort_breakdown(result, by)
        ]
        headings = [heading.capitalize() for heading in (by, "R²", *extra_keys)]
        return Table(f"By {by}", headings, rows)

    def draw_figures(self, result: Result, predictions: Any, benchmark: Any) -> dict[str, Any]:
        from wormbench.report.plots import draw_head_map

        scores = {name: row["r2"] for name, row in result.breakdown["neuron"].items()}
        figures = {
            "Each class's score. Answering zero scores 0": _draw_class_scores(result),
            "Head map of each neuron's score": draw_head_map(scores, "R²"),
        }
        if predictions is not None:
            figures |= _draw_example_traces(result, predictions, benchmark)
        return figures

    def build_guide(self, benchmark: Benchmark, output_directory: Path) -> SubmissionGuide:
        from wormbench.worms import task_page

        folds = dataset.folds(benchmark)
        neuron_count = len(benchmark.neurons)
        # The example infers each neuron as the mean of the other classes.
        weights = np.ones((neuron_count, neuron_count), np.float32)
        for fold in folds:
            weights[np.ix_(fold.columns, fold.columns)] = 0
        weights /= weights.sum(axis=0)
        example_path = output_directory / "example_traces.npz"
        write_archive(example_path, {animal.id: animal.x @ weights for animal in benchmark.animals})
        file_descriptions = {
            path: task_page.EXPORT_DESCRIPTIONS.get(path.name, ANATOMY_FILE_DESCRIPTION)
            for path in dataset.export_inputs(benchmark, output_directory)
        }
        return SubmissionGuide(
            heading="What does the wiring say about a neuron that was never recorded?",
            summary=f"Infer each of {len(folds)} classes of C. elegans neurons from the "
            f"others, in {len(benchmark.animals)} animals, with a model that never saw that class.",
            files=file_descriptions,
            example=example_path,
            code=EXAMPLE_CODE,
            command="wormbench infer score submission.npz --data benchmark.npz",
            terms=task_page.define_terms(
                benchmark,
                "One class of neurons, such as AVAL and AVAR, which is hidden and then inferred.",
            ),
            rules=[
                f"Give one (T, {neuron_count}) float array per animal. Row t is for frame t.",
                "A fold hides one class in every animal. Use none of its traces, neither to fit "
                "nor to predict. The other neurons' whole recordings are allowed.",
                "R² is pooled within each animal, then averaged. NaN is scored as 0.",
            ],
            facts=task_page.describe_dataset(benchmark),
            max_bytes=task_page.compute_upload_limit(benchmark),
        )

    def build_explorer_view(
        self, result: Result, predictions: Path, benchmark: Benchmark, selection: Mapping[str, str]
    ) -> ExplorerView:
        from wormbench.worms import task_page

        def get_traces(animal: Animal) -> tuple[np.ndarray, np.ndarray]:
            _, raw_traces = _read_traces(predictions, benchmark, animal.id)
            is_scored = animal.mask & np.isin(benchmark.neurons, list(result.breakdown["neuron"]))
            return raw_traces, np.where(is_scored, np.nan_to_num(raw_traces), np.nan)

        return task_page.build_trace_view(benchmark, result, selection, get_traces)

    def get_finding(self) -> Finding:
        from wormbench.studies.findings import summary

        return summary.build_finding("infer")

    def get_reference_labels(self) -> ReferenceLabels:
        return REFERENCE_LABELS


def _sort_breakdown(result: Result, by: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the names and metrics of one breakdown, in descending order of R²."""
    return sorted(result.breakdown.get(by, {}).items(), key=lambda item: -item[1]["r2"])


def _read_traces(
    predictions: Predictions, benchmark: Benchmark, animal_id: str
) -> tuple[Animal, np.ndarray]:
    submission = read_submission(predictions, benchmark)
    return next((animal, traces) for animal, traces in submission if animal.id == animal_id)


def _draw_class_scores(result: Result) -> Axes:
    from wormbench.report.plots import BLUE, create_axes

    scores = {name: metrics["r2"] for name, metrics in _sort_breakdown(result, "class")}
    axes = create_axes(3, "", "R²")
    axes.bar(range(len(scores)), list(scores.values()), color=BLUE)
    axes.set_xticks(range(len(scores)), list(scores), rotation=90, parse_math=False)
    return axes


def _draw_example_traces(
    result: Result, predictions: Predictions, benchmark: Benchmark
) -> dict[str, Axes]:
    """Plot the best, median and worst neuron of the median animal, to avoid selection bias."""
    sorted_ids = sorted(result.per_unit, key=result.per_unit.__getitem__)
    animal, raw_traces = _read_traces(predictions, benchmark, sorted_ids[len(sorted_ids) // 2])
    sums = compute_sums(np.where(np.isnan(raw_traces), 0, raw_traces), animal.x, animal.mask)
    is_scored = has_variance(sums) & np.isin(benchmark.neurons, list(result.breakdown["neuron"]))
    r2_by_column = {
        int(column): 1 - sums.sse[column] / sums.sst[column] for column in np.flatnonzero(is_scored)
    }
    columns = sorted(r2_by_column, key=r2_by_column.__getitem__)
    examples = {"Best": columns[-1], "Median": columns[len(columns) // 2], "Worst": columns[0]}
    figures = {}
    for rank, column in examples.items():
        title = (
            f"{rank} neuron of the median animal, {animal.id}: "
            f"{benchmark.neurons[column]}, R² {r2_by_column[column]:.2f}"
        )
        figures[title] = _draw_trace(animal, raw_traces, column)
    return figures


def _draw_trace(animal: Animal, traces: np.ndarray, column: int) -> Axes:
    """Plot one neuron's recorded and inferred traces."""
    from wormbench.report.plots import BLUE, GREY, create_axes

    axes = create_axes(2.4, "Frame", "Activity (sd)")
    for values, label, colour in ((animal.x, "recorded", GREY), (traces, "inferred", BLUE)):
        trace = np.where(animal.mask[:, column], values[:, column], np.nan)[TRACE_FRAMES]
        axes.plot(trace, color=colour, linewidth=1.1, label=label)
    return axes
