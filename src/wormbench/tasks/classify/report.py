"""Present classify results as lines, tables and a page in the Space."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from wormbench.core.results import Result
from wormbench.core.stats import Score
from wormbench.core.task import TaskReport
from wormbench.report.components import ReferenceLabels, SubmissionGuide
from wormbench.report.tables import Table, format_interval, format_partial_lines, format_score_line
from wormbench.tasks.classify.benchmark import Benchmark
from wormbench.tasks.classify.official import TYPES
from wormbench.tasks.classify.submission import export_inputs

MEASURE_LABELS = {"accuracy": "Accuracy", "f1": "Macro F1"}
MODEL_TITLES = {
    "auto": "Automatic selection",
    "gat": "Graph attention",
    "gcn": "Graph convolution",
    "logreg": "Logistic regression",
    "lolcat": "LOLCAT",
    "majority": "Commonest type",
    "mlp": "MLP",
    "neuprint": "NeuPRINT",
    "sage": "GraphSAGE",
    "transformer": "Graph transformer",
    "trees": "Trees",
}
EXAMPLE_CODE = """\
import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

data = np.load("features.npz")
x = np.nan_to_num(data["spatial"])
types = data["types"]

with open("submission.csv", "w") as file:
    print("neuron,type", file=file)
    for test in data["test"]:
        model = ExtraTreesClassifier(random_state=0).fit(x[~test], types[~test])
        for neuron, neuron_type in zip(data["neurons"][test], model.predict(x[test])):
            print(neuron, neuron_type, sep=",", file=file)
"""


class ClassifyReport(TaskReport[Benchmark]):
    def format_headline(self, result: Result) -> list[tuple[str, str]]:
        measures = result.breakdown.get("measure")
        if not measures:
            return [format_score_line(result)]
        measures = measures | {"accuracy": measures["accuracy"] | asdict(result.score)}
        lines = [(label, _format_measure(measures[name])) for name, label in MEASURE_LABELS.items()]
        return lines + format_partial_lines(result)

    def build_tables(self, result: Result) -> list[Table]:
        confusion_header = ["True type", *(f"Predicted {name}" for name in TYPES)]
        confusion_rows = [
            [true_type, *(f"{counts[predicted_type]:.4g}" for predicted_type in TYPES)]
            for true_type, counts in result.breakdown["confusion"].items()
        ]
        fold_rows = [
            [fold, str(row["neurons"]), *(f"{row[measure]:.4f}" for measure in MEASURE_LABELS)]
            for fold, row in result.breakdown["fold"].items()
        ]
        return [
            Table("Confusion matrix", confusion_header, confusion_rows),
            Table("By fold", ["Fold", "Neurons", *MEASURE_LABELS.values()], fold_rows),
        ]

    def build_guide(self, benchmark: Benchmark, output_directory: Path) -> SubmissionGuide:
        features_path, example_path = export_inputs(benchmark, output_directory)
        return SubmissionGuide(
            heading="Is a neuron sensory, inter or motor?",
            summary=f"Predict the type of {len(benchmark.neurons)} C. elegans neurons, each with "
            "a model that never saw the type of its class.",
            files={
                features_path: "One row per neuron in neurons, classes, types and the features "
                f"{', '.join(benchmark.feature_names)}. Each row of test marks the test neurons "
                "of one fold. chem and gap are the wiring, with receivers in rows and senders in "
                "columns."
            },
            example=example_path,
            code=EXAMPLE_CODE,
            command="wormbench classify score submission.csv",
            terms={
                "Class": "Neurons that are copies of one another, such as the pair AVAL and AVAR.",
                "Fold": "A group of whole classes that are tested together.",
            },
            rules=[
                "For each fold, train on the types of the other neurons, and predict the types of "
                "the marked ones.",
                "The types are public. Use neither a test neuron's type, nor what its name tells "
                "you.",
            ],
            max_bytes=1 << 20,
        )

    def get_reference_labels(self) -> ReferenceLabels:
        return ReferenceLabels(titles=MODEL_TITLES)


def _format_measure(measure: Mapping[str, Any]) -> str:
    """Format the pooled score with its interval, and the mean and sd over folds."""
    pooled_score = Score(measure["mean"], measure["ci"])
    fold_summary = f"{100 * measure['fold_mean']:.2f} ± {100 * measure['fold_sd']:.2f}% over folds"
    return f"{pooled_score.mean:.4f} (95% interval {format_interval(pooled_score)}); {fold_summary}"
