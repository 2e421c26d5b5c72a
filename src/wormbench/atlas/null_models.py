"""Generate the null graphs that a wiring diagram is compared with."""

import numpy as np

from wormbench.atlas.graph import Graph

ATTEMPTS_PER_EDGE = 10
ATTEMPTS_PER_CONNECTION = 15
# Most swaps change lengths and are rejected, so a length-preserving shuffle needs more attempts.
ATTEMPTS_PER_BINNED_CONNECTION = 60
# The bin edges, as quantiles of all distances. They are finest where crosstalk occurs.
LENGTH_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.55, 0.8)


def build_empty_graph(neuron_count: int) -> Graph:
    return Graph(
        np.zeros((neuron_count, neuron_count)),
        np.zeros((neuron_count, neuron_count)),
        "none",
        "no edges",
    )


def build_complete_graph(neuron_count: int) -> Graph:
    return Graph(
        1 - np.eye(neuron_count), 1 - np.eye(neuron_count), "complete", "every pair, in both slots"
    )


def shuffle_graph(graph: Graph, seed: int) -> Graph:
    """Rewire each edge type separately, keeping every neuron's degrees."""
    rng = np.random.default_rng(seed)
    chem = _swap_edges(graph.chem, rng, directed=True)
    # Where edges mean "reads from", gap junctions only mark the pairs that read each other.
    gap = chem * (chem.T > 0) if graph.senders_only else _swap_edges(graph.gap, rng, directed=False)
    description = "degree-preserving shuffle among the benchmark's neurons"
    return Graph(chem, gap, f"shuffled:{seed}", description, graph.senders_only)


def build_nearest_graph(graph: Graph, distances: np.ndarray, distance_source: str) -> Graph:
    """Connect each neuron to as many of its nearest neurons as it has neighbours in `graph`."""
    description = f"nearest neurons by {distance_source}"
    return _build_lowest_cost_graph(graph, distances, "nearest", description)


def build_random_graph(graph: Graph, seed: int) -> Graph:
    """Connect each neuron to as many random neurons as it has neighbours in `graph`."""
    costs = np.random.default_rng(seed).random(graph.chem.shape)
    description = "random senders, as many as neighbours"
    return _build_lowest_cost_graph(graph, costs, f"random:{seed}", description)


def compute_length_bins(distances: np.ndarray, reference_count: int | None = None) -> np.ndarray:
    """Return each distance's bin index. The first `reference_count` neurons set the bin edges."""
    reference = distances[:reference_count, :reference_count]
    finite_distances = reference[np.isfinite(reference) & ~np.eye(len(reference), dtype=bool)]
    return np.digitize(distances, np.quantile(finite_distances, LENGTH_QUANTILES))


def rewire_graph(
    graph: Graph,
    name: str,
    seed: int,
    fixed_pairs: np.ndarray | None = None,
    length_bins: np.ndarray | None = None,
    group_mask: np.ndarray | None = None,
) -> Graph:
    """Shuffle whole connections, which preserves more of `graph` than its degrees.

    A connection is all the edges between two neurons: synapses in each direction, and a gap
    junction. Only connections of the same type swap endpoints. So each neuron keeps its degree of
    every edge type, its reciprocal and chemical-gap connections, and its number of neighbours.

    Args:
        graph: The graph to shuffle.
        name: The result is named `name:seed`.
        seed: The random seed.
        fixed_pairs: A (K, K) mask of the pairs that stay connected or unconnected.
        length_bins: (K, K) bin indices. Each bin keeps its number of connections.
        group_mask: A (K,) mask. Each neuron keeps its degrees inside and outside this group.
    """
    from wormbench.atlas.rewiring_kernel import swap_endpoints  # Numba is slow to import

    rng = np.random.default_rng(seed)
    is_fixed = np.eye(len(graph.chem), dtype=bool)
    if fixed_pairs is not None:
        is_fixed = is_fixed | fixed_pairs
    layers = np.array([graph.chem, graph.gap])
    # A bit field encodes each connection's type, relative to the neuron of its row.
    type_codes = np.tensordot([8, 2, 4, 1], np.concatenate([layers, layers.swapaxes(1, 2)]) > 0, 1)
    if group_mask is not None:
        type_codes += (type_codes > 0) * (32 * group_mask[:, None] + 16 * group_mask)
    # List each connection once, in the orientation that has the larger code.
    is_symmetric = (type_codes == type_codes.T) & (type_codes > 0)
    is_canonical = (type_codes > type_codes.T) | np.triu(is_symmetric)
    old_endpoints = np.argwhere(is_canonical & ~is_fixed)
    connection_types = type_codes[*old_endpoints.T]

    if length_bins is None:
        length_bins = np.zeros_like(type_codes)
        attempt_count = ATTEMPTS_PER_CONNECTION * len(old_endpoints)
    else:
        attempt_count = ATTEMPTS_PER_BINNED_CONNECTION * len(old_endpoints)
    first_indices = rng.integers(0, max(len(old_endpoints), 1), attempt_count)
    second_indices = np.empty_like(first_indices)
    for type_code in np.unique(connection_types):
        attempt_mask = connection_types[first_indices] == type_code
        candidates = np.flatnonzero(connection_types == type_code)
        second_indices[attempt_mask] = rng.choice(candidates, attempt_mask.sum())
    flips = is_symmetric[*old_endpoints.T][first_indices] & (rng.random(attempt_count) < 0.5)
    endpoints = old_endpoints.copy()
    is_occupied = (type_codes > 0) | is_fixed
    swap_endpoints(endpoints, is_occupied, length_bins, first_indices, second_indices, flips)

    rewired = layers * is_fixed
    old_rows, old_columns = old_endpoints.T
    rows, columns = endpoints.T
    rewired[:, rows, columns] = layers[:, old_rows, old_columns]
    rewired[:, columns, rows] = layers[:, old_columns, old_rows]
    description = "shuffle of whole connections, which keeps each neuron's number of neighbours"
    return Graph(rewired[0], rewired[1], f"{name}:{seed}", description, graph.senders_only)


def _build_lowest_cost_graph(graph: Graph, costs: np.ndarray, name: str, description: str) -> Graph:
    """Give each neuron its lowest-cost senders, as many as it has neighbours in `graph`."""
    costs = np.where(np.eye(len(costs), dtype=bool), np.inf, costs)
    ranks = costs.argsort(axis=1, kind="stable").argsort(axis=1)
    adjacency = (ranks < graph.neighbours.sum(axis=1, keepdims=True)) & np.isfinite(costs)
    return Graph(adjacency, adjacency & adjacency.T, name, description, senders_only=True)


def _swap_edges(weights: np.ndarray, rng: np.random.Generator, directed: bool) -> np.ndarray:
    """Apply double-edge swaps: (a, b) and (c, d) become (a, d) and (c, b), with their weights."""
    shuffled = weights.copy()
    edges = np.argwhere(weights if directed else np.triu(weights)).tolist()
    if len(edges) < 2:
        return shuffled
    attempt_count = ATTEMPTS_PER_EDGE * len(edges)
    index_pairs = rng.integers(0, len(edges), (attempt_count, 2)).tolist()
    flips = rng.random(attempt_count) < 0.5
    for (first_index, second_index), flip in zip(index_pairs, flips, strict=True):
        a, b = edges[first_index]
        c, d = edges[second_index]
        if flip and not directed:
            c, d = d, c
        if a == d or c == b or shuffled[a, d] or shuffled[c, b]:
            continue
        shuffled[a, d] = shuffled[a, b]
        shuffled[c, b] = shuffled[c, d]
        shuffled[a, b] = shuffled[c, d] = 0
        if not directed:
            shuffled[d, a] = shuffled[a, d]
            shuffled[b, c] = shuffled[c, b]
            shuffled[b, a] = shuffled[d, c] = 0
        edges[first_index] = (a, d)
        edges[second_index] = (c, b)
    return shuffled
