"""Summarize the findings for the Space."""

import json
from statistics import fmean

from pydantic import TypeAdapter

from wormbench.io.files import get_resource_path
from wormbench.report.components import Chart, Finding, Series
from wormbench.studies.permutation_test import NULL_MODELS, Study
from wormbench.studies.report import format_conclusion

# For each task, its main study's key among the measurements, and the study's question.
MAIN_STUDIES = {
    "forecast": ("horizon/4", "Does the wiring help to forecast a recorded neuron?"),
    "infer": ("infer/linear", "Does the wiring help to infer a neuron that was never recorded?"),
}


def build_finding(task: str) -> Finding:
    """Return the conclusion and chart for `task`, with the other tasks' conclusions."""
    measurements = json.loads(get_resource_path("docs/findings/measurements.json").read_bytes())
    studies = {}
    conclusions = {}
    for name, (key, question) in MAIN_STUDIES.items():
        studies[name] = TypeAdapter(Study).validate_python(measurements[key])
        conclusions[name] = f"{question} {format_conclusion(studies[name])}"
    study = studies[task]
    gain = study.references["none"].mean
    random_gain = gain - study.rungs["random"].difference.mean
    lengths_gain = gain - study.rungs["lengths"].difference.mean
    gain_text = (
        f"With the {study.model} model, the connectome adds {gain:+.4f} R² to no edges. Random "
        f"neighbours add {random_gain:+.4f}, and shuffles that keep edge lengths "
        f"{lengths_gain:+.4f}."
    )
    paragraphs = [conclusions.pop(task), gain_text]
    return Finding(paragraphs, _build_null_chart(study), list(conclusions.values()))


def _build_null_chart(study: Study) -> Chart:
    """Plot null scores as differences, because a rung may test its own version of the graph."""
    series = []
    for name, rung in study.rungs.items():
        tested_score = fmean(rung.null_scores) + rung.difference.mean
        differences = [score - tested_score for score in rung.null_scores]
        series.append(Series(name, differences, [name] * len(differences)))
    legend = " ".join(f"{name}: {NULL_MODELS[name]}." for name in study.rungs)
    x_label = "R² minus the connectome's"
    return Chart(f"Each dot is one graph. {legend}", x_label, "", series, marks={"connectome": 0})
