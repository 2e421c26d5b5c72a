"""Test a graph against each null model by permutation, overall and per neuron.

A confidence interval over animals ignores the variance between null graphs, and so can rate one
shuffle as better than another. A verdict therefore depends only on the graph's rank among nulls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from wormbench.atlas import null_models
from wormbench.atlas.graph import Graph
from wormbench.core.results import BenchmarkId, GraphId, Status
from wormbench.core.significance import ALPHA, GroupContrast
from wormbench.core.stats import (
    MIN_VERDICT_UNITS,
    RESOLUTION,
    Comparison,
    Score,
    bootstrap_mean,
    compare_paired,
)
from wormbench.errors import WormbenchError
from wormbench.studies.null_models import (
    average_within_classes,
    build_nearest_control,
    compute_edge_overlap,
    sample_null_graphs,
)
from wormbench.worms.benchmark import Benchmark, compute_neuron_distances

FORMAT = 1
MAX_EDGE_OVERLAP = 0.9  # nulls that keep this fraction of the edges are nearly the graph
MAX_BATCH_ELEMENTS = 1 << 23  # matrix elements of all the null graphs in memory together
MIN_BATCH_SEEDS = 20
# The rungs, from the weakest null model to the strictest.
NULL_MODELS: dict[str, str] = {
    "random": "random graphs with as many neighbours per neuron",
    "degrees": "shuffles that keep degrees, reciprocity and chemical-gap overlap",
    "pairs": "shuffles that also keep the left-right pairs",
    "lengths": "shuffles that also keep the distribution of edge lengths",
    "classes": "shuffles of whole classes, which keep lengths and left-right symmetry",
}

# Scores as (graphs, animals), or a pair of those and (graphs, neurons).
GraphScorer = Callable[[Sequence[Graph]], np.ndarray | tuple[np.ndarray, np.ndarray]]
StudyVerdict = Literal["helps", "no evidence", "cannot tell"]
# Why a study's verdict is "cannot tell".
Limitation = Literal["suspect", "graph ignored", "too few animals", "similar nulls", "weak rungs"]


@dataclass(frozen=True)
class PermutationTest:
    p: float  # one-sided: the fraction of all graphs that score at least as well as the tested one
    difference: Comparison  # the tested graph minus the mean of the nulls, paired by animal
    edges_kept: float  # near 1, the nulls hardly differ from the graph, and the test has no power
    null_scores: list[float]


@dataclass(frozen=True)
class NeuronTest:
    neighbours: int
    score: float
    gain: float  # over the mean null of the strictest rung
    p: float  # the maximum over rungs
    q: float  # corrected by Benjamini and Hochberg's method
    helps: bool


@dataclass(frozen=True)
class AnimalGain:
    gain: float  # over the mean null of the strictest rung
    condition: str | None


@dataclass(frozen=True, kw_only=True)
class Study:
    format: int = FORMAT
    model: str
    settings: dict[str, Any]
    benchmark: BenchmarkId
    horizon: int | None  # None if the task has no horizon
    graph: GraphId
    distances: str
    score: Score
    rungs: dict[str, PermutationTest]
    references: dict[str, Comparison]  # single graphs, which allow no test
    measure: str = "R²"
    required_rung: str = "lengths"  # the task's strictest, without which the graph cannot help
    status: Status | None = None  # of the model's runs, or None if its sweep replaced them
    notes: list[str] = field(default_factory=list)
    animals: dict[str, AnimalGain] = field(default_factory=dict, repr=False)
    neurons: dict[str, NeuronTest] = field(default_factory=dict, repr=False)  # smallest p first
    conditions: list[GroupContrast] = field(default_factory=list)
    # Derived from the fields above, so that no copy of a study holds another verdict.
    limitation: Limitation | None = field(init=False, default=None)
    helps: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "limitation", self._find_limitation())
        object.__setattr__(self, "helps", self.verdict == "helps")

    @property
    def strictest_rung(self) -> str:
        return list(self.rungs)[-1]

    @property
    def failed_rungs(self) -> list[str]:
        """Return the rungs that the graph did not beat, although their nulls differ from it."""
        return [
            name
            for name, test in self.rungs.items()
            if test.p > ALPHA and test.edges_kept < MAX_EDGE_OVERLAP
        ]

    def _find_limitation(self) -> Limitation | None:
        """Return the first reason why the tests support no verdict, or None."""
        if self.status == "suspect":
            return "suspect"
        if self._has_identical_scores():
            return "graph ignored"
        if self.references["none"].n < MIN_VERDICT_UNITS:
            return "too few animals"
        if self.failed_rungs:
            return None
        if any(rung.p > ALPHA for rung in self.rungs.values()):
            return "similar nulls"
        return None if self.required_rung in self.rungs else "weak rungs"

    @property
    def verdict(self) -> StudyVerdict:
        if self.limitation:
            return "cannot tell"
        return "no evidence" if self.failed_rungs else "helps"

    @property
    def can_test_neurons(self) -> bool:
        """Return whether a neuron can get the verdict "helps", whatever the overall p-value."""
        return self.required_rung in self.rungs and self.limitation in (None, "similar nulls")

    def _has_identical_scores(self) -> bool:
        differences = [comparison.mean for comparison in self.references.values()]
        for rung in self.rungs.values():
            differences += [score - self.score.mean for score in rung.null_scores]
        return all(abs(difference) <= RESOLUTION for difference in differences)


def run_permutation_tests(
    graph: Graph,
    benchmark: Benchmark,
    score_graphs: GraphScorer,
    rungs: Sequence[str],
    seeds: range,
    per_neuron: bool = False,
) -> dict[str, Any]:
    """Score `graph`, its references and one null per rung and seed, in batches of seeds.

    Returns:
        The measured fields of a `Study`, by name.
    """
    reference_graphs = [
        null_models.build_empty_graph(len(graph.chem)),
        build_nearest_control(graph, benchmark),
    ]
    base_graphs = [graph, *reference_graphs]
    if "classes" in rungs:
        base_graphs.append(average_within_classes(graph, benchmark))
    # A rung tests the version of the graph that is exchangeable with its nulls.
    tested_indices = [len(base_graphs) - 1 if rung == "classes" else 0 for rung in rungs]
    animal_ids = [animal.id for animal in benchmark.animals]

    overlap_sums = np.zeros(len(rungs))
    null_batches = []
    batch_size = max(MAX_BATCH_ELEMENTS // graph.chem.size // len(rungs), MIN_BATCH_SEEDS)
    for start in range(0, len(seeds), batch_size):
        batch_seeds = seeds[start : start + batch_size]
        graphs = list(base_graphs) if start == 0 else []
        for rung_index, rung in enumerate(rungs):
            tested_graph = base_graphs[tested_indices[rung_index]]
            nulls = sample_null_graphs(graph, benchmark, rung, batch_seeds)
            overlap_sums[rung_index] += sum(
                compute_edge_overlap(tested_graph, null, benchmark) for null in nulls
            )
            graphs += nulls
        output = score_graphs(graphs)
        del graphs, nulls  # free this batch before the next is sampled
        # The columns are the animals, and then the neurons if the scorer has those.
        scores = np.hstack(output) if isinstance(output, tuple) else output
        if per_neuron and scores.shape[1] == len(animal_ids):
            raise WormbenchError("This model is not scored by neuron. Leave out `by=['neuron']`.")
        if start == 0:
            base_scores, scores = np.split(scores, [len(base_graphs)])
        null_batches.append(scores.reshape(len(rungs), -1, scores.shape[1]))
    null_scores = np.concatenate(null_batches, axis=1)
    null_by_animal, null_by_neuron = np.split(null_scores, [len(animal_ids)], axis=2)
    tested_by_animal, tested_by_neuron = np.split(
        base_scores[tested_indices], [len(animal_ids)], axis=1
    )

    def map_to_animals(row: np.ndarray) -> dict[str, float]:
        return dict(zip(animal_ids, row[: len(animal_ids)].tolist(), strict=True))

    rung_tests = {}
    for rung_index, rung in enumerate(rungs):
        tested_scores = tested_by_animal[rung_index]
        rung_scores = null_by_animal[rung_index]
        null_means = rung_scores.mean(axis=1)
        exceedance_count = int((null_means >= tested_scores.mean() - RESOLUTION).sum())
        rung_tests[rung] = PermutationTest(
            p=(1 + exceedance_count) / (1 + len(seeds)),
            difference=compare_paired(
                map_to_animals(tested_scores), map_to_animals(rung_scores.mean(axis=0))
            ),
            edges_kept=float(overlap_sums[rung_index] / len(seeds)),
            null_scores=null_means.tolist(),
        )
    neuron_tests = {}
    if per_neuron:
        neighbour_counts = graph.neighbours[: len(benchmark.neurons)].sum(axis=1)
        neuron_tests = _compute_neuron_tests(
            benchmark.neurons, neighbour_counts, tested_by_neuron, null_by_neuron
        )
    graph_scores = map_to_animals(base_scores[0])
    gains = map_to_animals(tested_by_animal[-1] - null_by_animal[-1].mean(axis=0))
    return {
        "graph": GraphId(graph.name, graph.description, graph.digest),
        "distances": compute_neuron_distances(benchmark)[1],
        "score": bootstrap_mean(graph_scores),
        "rungs": rung_tests,
        "references": {
            reference.name: compare_paired(graph_scores, map_to_animals(base_scores[index]))
            for index, reference in enumerate(reference_graphs, start=1)
        },
        "animals": {
            animal.id: AnimalGain(gains[animal.id], animal.condition)
            for animal in benchmark.animals
        },
        "neurons": neuron_tests,
    }


def compute_required_null_count(test_count: int) -> int:
    """Return the null count at which one neuron that beats every null survives the correction."""
    return round(test_count / ALPHA)


def _compute_neuron_tests(
    neurons: Sequence[str],
    neighbour_counts: np.ndarray,
    tested_scores: np.ndarray,
    null_scores: np.ndarray,
) -> dict[str, NeuronTest]:
    """Test each neuron that has a neighbour and a score. Sort by p, and then by descending gain.

    `tested_scores` has shape (rungs, K), and `null_scores` has shape (rungs, nulls, K).
    """
    from scipy.stats import false_discovery_control

    indices = np.flatnonzero((neighbour_counts > 0) & np.isfinite(tested_scores[0]))
    exceedance_counts = (null_scores >= tested_scores[:, None] - RESOLUTION).sum(axis=1)
    p_values = (1 + exceedance_counts.max(axis=0)[indices]) / (1 + null_scores.shape[1])
    q_values = false_discovery_control(p_values)
    gains = (tested_scores[-1] - null_scores[-1].mean(axis=0))[indices]
    rows = np.column_stack([tested_scores[0, indices], gains, p_values, q_values]).tolist()
    tests = {
        neurons[index]: NeuronTest(int(neighbour_counts[index]), score, gain, p, q, q <= ALPHA)
        for index, (score, gain, p, q) in zip(indices.tolist(), rows, strict=True)
    }
    return dict(sorted(tests.items(), key=lambda item: (item[1].p, -item[1].gain)))
