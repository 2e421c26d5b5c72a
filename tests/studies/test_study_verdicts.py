"""A study has one verdict, which claims only what it tested."""

from dataclasses import asdict, replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest

import wormbench
from wormbench import infer
from wormbench.studies import study as study_module
from wormbench.studies.report import format_conclusion, render_study_report
from wormbench.worms.build.pipeline import build_benchmark

MODEL_SOURCE = """
import numpy as np

class GraphIgnoringModel:
    uses_graph = True
    def fit(self, train): pass
    def predict(self, x, mask): return 0.7 * x

class MemorisingModel(GraphIgnoringModel):
    def fit(self, train):
        self.traces = list(np.load("traces.npy")) if train.graph.name == "connectome" else []
    def predict(self, x, mask):
        for traces in self.traces:
            if np.array_equal(traces[0], x[0]):
                return np.roll(traces, -4, axis=0)[: len(x)]
        return 0.7 * x
"""


def run_study(class_name, monkeypatch):
    """Study a model against a single null, because each graph costs a full run."""
    monkeypatch.setattr(study_module, "MIN_NULL_COUNT", 1)
    benchmark = build_benchmark("simulated", animals=6, frames=200)
    animals = [replace(animal, fold=index % 2) for index, animal in enumerate(benchmark.animals)]
    np.save("traces.npy", [animal.x for animal in animals])
    Path("study_models.py").write_text(MODEL_SOURCE)
    return wormbench.study(
        "connectome",
        replace(benchmark, animals=tuple(animals)),
        model=f"study_models.py:{class_name}",
        nulls=1,
        rungs=["lengths"],
    )


@pytest.fixture(scope="module")
def wired_benchmark():
    return build_benchmark("simulated", animals=8, frames=800, wiring=3)


def assert_cannot_tell(study, limitation, text):
    document = asdict(study)
    assert (study.verdict, document["limitation"]) == ("cannot tell", limitation)
    assert not study.helps and not document["helps"]
    assert not any(test["helps"] for test in document["neurons"].values())
    assert format_conclusion(study).startswith("Cannot tell") and text in format_conclusion(study)
    assert format_conclusion(study) in unescape(render_study_report(study))


@pytest.mark.parametrize(
    ("task", "weak_rung", "strictest_rung"),
    [(wormbench, "degrees", "lengths"), (infer, "lengths", "classes")],
    ids=["forecast", "infer"],
)
def test_helps_verdict_requires_strictest_rung(wired_benchmark, task, weak_rung, strictest_rung):
    weak_study = task.study("connectome", wired_benchmark, nulls=19, rungs=[weak_rung], by="neuron")
    assert weak_study.rungs[weak_rung].p == 0.05
    assert_cannot_tell(weak_study, "weak rungs", f"strictest rung, {strictest_rung}")
    strict_study = task.study("connectome", wired_benchmark, nulls=19, rungs=[strictest_rung])
    assert asdict(strict_study)["helps"] and format_conclusion(strict_study).startswith("It helps")


def test_five_animals_give_no_verdict():
    benchmark = build_benchmark("simulated", animals=5, frames=800, wiring=3)
    study = wormbench.study("connectome", benchmark, nulls=19, rungs=["lengths"], by="neuron")
    assert study.rungs["lengths"].p == 0.05
    assert_cannot_tell(study, "too few animals", "5 animals are too few")


def test_model_that_ignores_graph_gives_no_verdict(monkeypatch):
    study = run_study("GraphIgnoringModel", monkeypatch)
    assert study.status == "checked"
    assert_cannot_tell(study, "graph ignored", "ignores the graph")


def test_suspect_run_gives_no_verdict(monkeypatch):
    study = run_study("MemorisingModel", monkeypatch)
    assert study.rungs["lengths"].p == 1 / 2  # the graph beats its null
    assert study.status == "suspect" and "copy their targets" in study.notes[0]
    assert_cannot_tell(study, "suspect", "is suspect")
    # With a significant p, only the status prevents the verdict "helps".
    significant_study = replace(study, rungs={"lengths": replace(study.rungs["lengths"], p=0.05)})
    assert_cannot_tell(significant_study, "suspect", "is suspect")
    assert replace(significant_study, status="checked").helps
