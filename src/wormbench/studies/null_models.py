"""Sample each rung's null graphs for a benchmark.

A graph's nodes are the benchmark's neurons, optionally followed by the rest of the 302. A shuffle
never swaps a recorded neighbour for an unrecorded one, which would bias the test.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wormbench.atlas import anatomy, null_models
from wormbench.atlas.anatomy import extend_to_all_neurons, get_neuron_class
from wormbench.atlas.graph import Graph
from wormbench.atlas.graph_registry import compute_atlas_distances
from wormbench.atlas.null_models import compute_length_bins, rewire_graph
from wormbench.worms.benchmark import Benchmark, compute_neuron_distances


def sample_null_graphs(graph: Graph, benchmark: Benchmark, rung: str, seeds: range) -> list[Graph]:
    """Return one null graph of the null model `rung` for each seed."""
    if rung == "random":
        return [null_models.build_random_graph(graph, seed) for seed in seeds]
    nodes = _get_node_names(graph, benchmark)
    is_recorded = np.arange(len(nodes)) < len(benchmark.neurons)
    length_bins = _compute_node_length_bins(nodes, benchmark)
    if rung != "classes":
        fixed_pairs = None if rung == "degrees" else anatomy.find_mirror_pairs(nodes)
        preserved_bins = length_bins if rung == "lengths" else None
        return [
            rewire_graph(graph, rung, seed, fixed_pairs, preserved_bins, is_recorded)
            for seed in seeds
        ]
    membership = _build_class_membership(nodes)
    class_graph = _contract_to_classes(graph, membership)
    is_class_recorded = membership @ is_recorded
    # The distance between two classes is the minimum over their members, on each axis in turn.
    for _ in range(2):
        length_bins = np.array([length_bins[members].min(axis=0) for members in membership]).T
    class_nulls = (
        rewire_graph(class_graph, rung, seed, length_bins=length_bins, group_mask=is_class_recorded)
        for seed in seeds
    )
    return [_expand_to_neurons(null, graph, membership) for null in class_nulls]


def average_within_classes(graph: Graph, benchmark: Benchmark) -> Graph:
    """Give every pair of neurons from two classes the mean weight between those classes."""
    membership = _build_class_membership(_get_node_names(graph, benchmark))
    return _expand_to_neurons(_contract_to_classes(graph, membership), graph, membership)


def build_nearest_control(graph: Graph, benchmark: Benchmark) -> Graph:
    """Build the nearest-neighbour graph that has the neighbour counts of `graph`."""
    nodes = _get_node_names(graph, benchmark)
    if len(nodes) > len(benchmark.neurons):
        distances, distance_source = compute_atlas_distances(nodes)
    else:
        distances, distance_source = compute_neuron_distances(benchmark)
    return null_models.build_nearest_graph(graph, distances, distance_source)


def compute_edge_overlap(graph: Graph, null: Graph, benchmark: Benchmark) -> float:
    """Return the fraction of the recorded neurons' neighbours in `graph` that `null` keeps."""
    recorded = slice(len(benchmark.neurons))
    return float(null.neighbours[recorded][graph.neighbours[recorded]].mean())


def _get_node_names(graph: Graph, benchmark: Benchmark) -> Sequence[str]:
    return extend_to_all_neurons(benchmark.neurons)[: len(graph.chem)]


def _compute_node_length_bins(nodes: Sequence[str], benchmark: Benchmark) -> np.ndarray:
    """Bin the benchmark's distances between recorded neurons, and the atlas's for other pairs."""
    recorded_count = len(benchmark.neurons)
    bins = compute_length_bins(compute_atlas_distances(nodes)[0], recorded_count)
    recorded_distances, _ = compute_neuron_distances(benchmark)
    bins[:recorded_count, :recorded_count] = compute_length_bins(recorded_distances)
    return bins


def _build_class_membership(nodes: Sequence[str]) -> np.ndarray:
    """Return a boolean matrix of shape (classes, nodes)."""
    classes = [get_neuron_class(node) for node in nodes]
    return np.unique(classes)[:, None] == classes


def _contract_to_classes(graph: Graph, membership: np.ndarray) -> Graph:
    """Return the graph of mean weights between classes."""
    pooling = membership / membership.sum(axis=1, keepdims=True)
    return replace(
        graph, chem=pooling @ graph.chem @ pooling.T, gap=pooling @ graph.gap @ pooling.T
    )


def _expand_to_neurons(class_graph: Graph, graph: Graph, membership: np.ndarray) -> Graph:
    """Broadcast `class_graph` to neurons. The edges within each class are those of `graph`."""
    class_indices = membership.argmax(axis=0)
    is_same_class = class_indices[:, None] == class_indices
    class_pairs = np.ix_(class_indices, class_indices)
    chem = np.where(is_same_class, graph.chem, class_graph.chem[class_pairs])
    gap = np.where(is_same_class, graph.gap, class_graph.gap[class_pairs])
    return replace(class_graph, chem=chem, gap=gap)
