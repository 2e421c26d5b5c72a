"""Present rollout results as tables, a figure and a page in the Space."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.results import Result
from wormbench.core.task import TaskReport
from wormbench.io.archive import write_archive
from wormbench.report.components import (
    Chart,
    ExplorerView,
    ReferenceLabels,
    Series,
    SubmissionGuide,
)
from wormbench.report.tables import Table, format_number
from wormbench.tasks.rollout.benchmark import Benchmark
from wormbench.tasks.rollout.submission import export_inputs

REALISM_COLUMNS = {
    "Composite": "composite_score",
    "Distribution": "family_distribution",
    "Temporal": "family_temporal_spectral",
    "Relational": "family_relational",
    "Geometry": "family_geometry",
    "States": "family_state_dynamics",
    "Fidelity": "FIDELITY_SCORE",
}
EXAMPLE_CODE = """\
import numpy as np

data = np.load("contexts.npz")
last_step = data["context"][:, -1:]  # your model goes here
np.savez("submission.npz", forecast=np.repeat(last_step, data["steps"], axis=1))
"""


class RolloutReport(TaskReport[Benchmark]):
    def build_tables(self, result: Result) -> list[Table]:
        lead_rows = [
            [
                band,
                *(_format_estimate(estimates[key]) for key in ("r2", "rmse", "crps")),
                _format_estimate(estimates["against_persistence"], "+.3f"),
            ]
            for band, estimates in result.breakdown["lead"].items()
        ]
        realism_rows = [
            [name, *(format_number(scores.get(key), ".3f") for key in REALISM_COLUMNS.values())]
            for name, scores in result.breakdown["realism"].items()
        ]
        tables = [
            Table(
                "By lead, with 95% intervals",
                ["Steps", "R²", "RMSE", "CRPS", "R² minus persistence"],
                lead_rows,
            ),
            Table(
                "Realism, which is easy to game and never ranked",
                ["Forecast", *REALISM_COLUMNS],
                realism_rows,
            ),
        ]
        return [table for table in tables if table.rows]

    def draw_figures(self, result: Result, predictions: Any, benchmark: Any) -> dict[str, Any]:
        from wormbench.report import plots

        axes = plots.create_axes(3, "Steps ahead", "RMSE (sd)")
        colours = (plots.BLUE, plots.ORANGE, plots.GREY)
        for (name, curve), colour in zip(result.breakdown["curve"].items(), colours, strict=True):
            axes.plot(range(1, len(curve["rmse"]) + 1), curve["rmse"], color=colour, label=name)
        axes.set_xscale("log")
        return {"Error by lead": axes}

    def build_guide(self, benchmark: Benchmark, output_directory: Path) -> SubmissionGuide:
        (contexts_path,) = export_inputs(benchmark, output_directory)
        training_path = _export_training_set(benchmark, output_directory)
        last_step = benchmark.evaluated_rollouts[:, [benchmark.context_steps - 1]]
        example_forecast = last_step.repeat(benchmark.steps, axis=1)
        example_path = output_directory / "example_rollouts.npz"
        write_archive(example_path, {"forecast": example_forecast})
        return SubmissionGuide(
            heading="How far ahead can mouse cortex be forecast?",
            summary=f"From {benchmark.context_steps} steps of {len(benchmark.regions)} regions, "
            f"forecast the next {benchmark.steps}.",
            files={
                training_path: "The training sequences, in the recording's units. chunks is "
                "(chunks, steps, regions). sequenceId and itemPosition say where each chunk "
                "begins.",
                contexts_path: "context is (starts, steps, regions), and regions names its last "
                "axis. sequenceId and itemPosition say where each forecast begins.",
            },
            example=example_path,
            code=EXAMPLE_CODE,
            rules=[
                f"Give one array of shape {example_forecast.shape}, in the order and units of the "
                "contexts, or a wide table. For an ensemble, add a first axis of samples.",
                "Train on training.npz, and forecast from the context alone.",
            ],
            facts={
                "Frame period": f"{1 / benchmark.rate_hz:.2g} s",
                "Columns, in order": ", ".join(benchmark.regions),
            },
            # Allow eight float32 samples, or a CSV.
            max_bytes=(1 << 20) + 32 * benchmark.evaluated_rollouts.size,
        )

    def build_explorer_view(
        self, result: Result, predictions: Path, benchmark: Benchmark, selection: Mapping[str, str]
    ) -> ExplorerView:
        series = [
            Series(name, list(range(1, len(curve["rmse"]) + 1)), curve["rmse"], line=True)
            for name, curve in result.breakdown["curve"].items()
        ]
        chart = Chart("Error by lead", "Steps ahead", "RMSE (sd)", series, log_x=True)
        return ExplorerView({}, {}, chart)

    def get_reference_labels(self) -> ReferenceLabels:
        return ReferenceLabels(titles={"persistence": "Persistence", "var": "VAR", "gru": "GRU"})


def _format_estimate(estimate: Mapping[str, Any], format_spec: str = ".3f") -> str:
    mean = format(estimate["mean"], format_spec)
    if not estimate["ci"]:
        return mean
    low, high = estimate["ci"]
    return f"{mean} ({low:{format_spec}} to {high:{format_spec}})"


def _export_training_set(benchmark: Benchmark, output_directory: Path) -> Path:
    train_indices = benchmark.split["train"]
    rows, chunk_indices = np.nonzero(benchmark.usable[train_indices])
    sequence_indices = train_indices[rows]
    path = output_directory / "training.npz"
    arrays = {
        "chunks": benchmark.tensor[sequence_indices, chunk_indices].mT,
        "sequenceId": benchmark.layout.sequence_ids[sequence_indices],
        "itemPosition": benchmark.layout.first_position[sequence_indices, chunk_indices],
    }
    write_archive(path, arrays)
    return path
