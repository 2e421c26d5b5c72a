"""Load the built-in graphs and null graphs by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from wormbench.atlas import anatomy, null_models
from wormbench.atlas.graph import Graph
from wormbench.atlas.graph_reader import parse_graph_path, read_graph
from wormbench.errors import WormbenchError
from wormbench.io.tables import read_table

MAX_RESPONSE_Q = 0.05
Weights = tuple[np.ndarray, np.ndarray]  # chemical and gap
WeightLoader = Callable[[Sequence[str]], Weights]
Distances = tuple[np.ndarray, str]  # (K, K), and a description of their source
GraphFactories = Mapping[str, Callable[[], Graph]]


def _load_chemical_weights(neurons: Sequence[str]) -> Weights:
    chem, gap = anatomy.load_synapse_counts(neurons)
    return chem, np.zeros_like(gap)


def _load_gap_weights(neurons: Sequence[str]) -> Weights:
    chem, gap = anatomy.load_synapse_counts(neurons)
    return np.zeros_like(chem), gap


def _load_reconstruction(reconstruction: str, neurons: Sequence[str]) -> Weights:
    return anatomy.load_synapse_counts(neurons, [reconstruction])


def _load_extrasynaptic_weights(ligand_type: str, neurons: Sequence[str]) -> Weights:
    """Weight each edge by its number of ligand-receptor pairs."""
    path = anatomy.get_atlas_file(f"esconnectome_{ligand_type}_Bentley_2016.csv")
    table = read_table(path, ["target neuron"])
    senders = map(anatomy.normalize_label, table.get_strings(0))
    receivers = map(anatomy.normalize_label, table.get_strings(1))
    index_by_name = {name: index for index, name in enumerate(neurons)}
    weights = np.zeros((len(neurons), len(neurons)))
    for pre, post in zip(senders, receivers, strict=True):
        if pre in index_by_name and post in index_by_name and pre != post:
            weights[index_by_name[post], index_by_name[pre]] += 1
    return weights, np.zeros_like(weights)


def _load_significant_responses(neurons: Sequence[str]) -> Weights:
    is_significant = load_signal_propagation(neurons, "q") < MAX_RESPONSE_Q
    np.fill_diagonal(is_significant, False)
    return is_significant, np.zeros_like(is_significant)


NETWORKS: dict[str, tuple[WeightLoader, str]] = {
    "connectome": (
        anatomy.load_synapse_counts,
        "White et al. 1986 and Witvliet et al. 2021, summed",
    ),
    "chemical": (_load_chemical_weights, "the connectome's chemical synapses"),
    "gap": (_load_gap_weights, "the connectome's gap junctions"),
    "white-whole": (
        partial(_load_reconstruction, "white_1986_whole"),
        "White et al. 1986, whole animal",
    ),
    "white-adult": (partial(_load_reconstruction, "white_1986_A"), "White et al. 1986, adult N2U"),
    "white-l4": (partial(_load_reconstruction, "white_1986_L4"), "White et al. 1986, larva JSH"),
    "witvliet-7": (
        partial(_load_reconstruction, "witvliet_2020_7"),
        "Witvliet et al. 2021, adult 7",
    ),
    "witvliet-8": (
        partial(_load_reconstruction, "witvliet_2020_8"),
        "Witvliet et al. 2021, adult 8",
    ),
    "monoamine": (
        partial(_load_extrasynaptic_weights, "monoamines"),
        "predicted by Bentley et al. 2016",
    ),
    "neuropeptide": (
        partial(_load_extrasynaptic_weights, "neuropeptides"),
        "predicted by Bentley et al. 2016",
    ),
    "signal-propagation": (
        _load_significant_responses,
        "responses with q < 0.05 in Randi et al. 2023",
    ),
}
NULL_GENERATORS: dict[str, Callable[[Graph, int], Graph]] = {
    "shuffled": null_models.shuffle_graph,
    "random": null_models.build_random_graph,
    "rewired": lambda graph, seed: null_models.rewire_graph(graph, "rewired", seed),
}
NULL_NAME = re.compile(
    rf"(?P<generator>{'|'.join(NULL_GENERATORS)}):(?P<seed>\d{{1,18}})(?::(?P<base>[^:]+))?",
    re.IGNORECASE,
)


def load_graph(
    name: str,
    neurons: Sequence[str],
    distances: Callable[[], Distances] | None = None,
    extra_graphs: GraphFactories | None = None,
) -> Graph:
    """Load a graph, and append its edge counts to its description.

    Args:
        name: A built-in graph, a file, or a null graph as GENERATOR:SEED[:BASE], such as
            shuffled:0. BASE is the connectome by default.
        neurons: The nodes, in order.
        distances: Returns the distances for `nearest`. By default they come from the atlas.
        extra_graphs: Further graphs, by name.
    """
    get_distances = distances or partial(compute_atlas_distances, neurons)
    factories: GraphFactories = {
        "none": partial(null_models.build_empty_graph, len(neurons)),
        "complete": partial(null_models.build_complete_graph, len(neurons)),
        "nearest": lambda: null_models.build_nearest_graph(
            load_network("connectome", neurons), *get_distances()
        ),
        **{network: partial(load_network, network, neurons) for network in NETWORKS},
        **(extra_graphs or {}),
    }
    graph = _resolve_graph(name, neurons, factories)
    if not graph.neighbours.any():
        return graph
    chemical_count = np.count_nonzero(graph.chem)
    gap_count = np.count_nonzero(np.triu(graph.gap))
    counts = f"{chemical_count:,} chemical edges and {gap_count:,} gap junctions"
    return replace(graph, description=f"{graph.description}; {counts}")


def load_network(name: str, neurons: Sequence[str]) -> Graph:
    load_weights, description = NETWORKS[name]
    return Graph(*load_weights(neurons), name, description)


def load_signal_propagation(neurons: Sequence[str], measure: str) -> np.ndarray:
    """Return wild-type `measure` (dFF or q), indexed [responder, stimulated]. NaN is unmeasured."""
    import h5py

    with h5py.File(anatomy.get_atlas_file("funatlas.h5"), "r") as atlas:
        names = [anatomy.to_atlas_name(name) for name in atlas["neuron_ids"][:].astype(str)]
        values = np.where(atlas["wt/occ1"][:] > 0, atlas[f"wt/{measure}"][:], np.nan)
    # Index -1 selects the NaN padding.
    indices = [names.index(neuron) if neuron in names else -1 for neuron in neurons]
    return np.pad(values, (0, 1), constant_values=np.nan)[np.ix_(indices, indices)]


def compute_atlas_distances(neurons: Sequence[str]) -> Distances:
    """Return distances between atlas positions, which are infinite where a position is missing."""
    distances = anatomy.compute_pairwise_distances(anatomy.load_positions(neurons))
    return np.where(np.isnan(distances), np.inf, distances), "atlas positions"


def _resolve_graph(name: str, neurons: Sequence[str], factories: GraphFactories) -> Graph:
    if factory := factories.get(name.strip().lower()):
        return factory()
    if match := NULL_NAME.fullmatch(name.strip()):
        base_graph = _resolve_graph(match["base"] or "connectome", neurons, factories)
        null = NULL_GENERATORS[match["generator"].lower()](base_graph, int(match["seed"]))
        if not match["base"]:
            return null
        description = f"{null.description}, made from {base_graph.description}"
        return replace(null, name=f"{null.name}:{base_graph.name}", description=description)
    if path_and_selectors := parse_graph_path(name):
        return read_graph(*path_and_selectors, neurons)
    valid_names = [*factories, *(f"{generator}:SEED" for generator in NULL_GENERATORS)]
    raise WormbenchError(
        f"{name!r} is neither a graph nor a file. Use {', '.join(valid_names)}, "
        "or the path of an edge list or matrix."
    )
