"""Built-in graphs, null graphs and edge lists."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from wormbench import WormbenchError
from wormbench.atlas import anatomy, null_models


def test_connectome_matches_independent_tables(shared):
    with (shared / "classify/neurons.csv").open() as file:
        positions = {
            row["name"]: [float(row[axis]) for axis in "xyz"] for row in csv.DictReader(file)
        }
    names = list(positions)
    expected = np.zeros((2, 300, 300))
    with (shared / "classify/anatomy_summed_clean.csv").open() as file:
        for row in csv.DictReader(file):
            if row["pre"] != row["post"]:
                layer = 0 if row["type"] == "chemical" else 1
                index = (layer, names.index(row["post"]), names.index(row["pre"]))
                expected[index] = float(row["synapses"])
    assert np.array_equal(anatomy.load_synapse_counts(names), expected)
    assert anatomy.load_positions(names) == pytest.approx(np.array(list(positions.values())))


@given(st.integers(0, 10**6))
def test_shuffle_preserves_degrees_and_weights(small_benchmark, seed):
    graph = small_benchmark.graph("connectome")
    shuffled = null_models.shuffle_graph(graph, seed)
    assert np.array_equal(shuffled.gap, shuffled.gap.T)
    for weights, shuffled_weights in ((graph.chem, shuffled.chem), (graph.gap, shuffled.gap)):
        for axis in (0, 1):
            assert np.array_equal((weights > 0).sum(axis), (shuffled_weights > 0).sum(axis))
        assert np.array_equal(np.sort(weights, None), np.sort(shuffled_weights, None))
        assert not shuffled_weights.diagonal().any()
        assert np.count_nonzero(weights * shuffled_weights) < 0.3 * np.count_nonzero(weights)


def test_nearest_and_random_graphs_preserve_neighbour_counts(small_benchmark):
    counts = small_benchmark.graph("connectome").neighbours.sum(axis=1)
    nearest = small_benchmark.graph("nearest")
    for graph in (nearest, small_benchmark.graph("random:3")):
        assert np.array_equal(graph.neighbours.sum(axis=1), counts)
        assert np.array_equal(graph.gap, graph.chem * graph.chem.T)
    points = anatomy.load_positions(small_benchmark.neurons)
    for i in np.flatnonzero(counts):
        expected = KDTree(points).query(points[i], counts[i] + 1)[0][1:]
        distances = np.linalg.norm(points[nearest.chem[i] > 0] - points[i], axis=1)
        assert np.sort(distances) == pytest.approx(expected)
    assert small_benchmark.graph("complete").neighbours.sum() == 89 * 88
    assert not small_benchmark.graph("none").neighbours.any()
    assert (
        small_benchmark.graph("shuffled:1").digest
        == small_benchmark.graph("Shuffled:1").digest
        != small_benchmark.graph("shuffled:2").digest
    )


CLEAN_CSV = "pre,post,type,weight\nAVAL,M4,chemical,2.5\nAVAR,AVAL,gap,3\nVB2,AVAL,chemical,1\n"
EDGE_LISTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces": CLEAN_CSV.replace(",", "  "),
    "semicolons and a decimal comma": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "from Excel": "\ufeffMy wiring,,,\n\n" + CLEAN_CSV.replace("\n", ",\r\n") + ",,,\n",
    "letter case": CLEAN_CSV.swapcase().replace("m4", " m04 "),
    "aliases": CLEAN_CSV.replace("gap", "Gap junction").replace("weight", "synapses"),
    "both directions": CLEAN_CSV + "AVAL,AVAR,electrical,3\n",
    "repeated rows": CLEAN_CSV.replace("2.5", "1") + "AVAL,M4,chem,1.5\n",
}


@pytest.mark.parametrize("variant", EDGE_LISTS)
def test_edge_list_variants_parse_identically(small_benchmark, variant):
    Path("edges.csv").write_text(EDGE_LISTS[variant], encoding="utf-8", newline="")
    graph = small_benchmark.graph("edges.csv")
    left, right, m4 = map(small_benchmark.neurons.index, ("AVAL", "AVAR", "M4"))
    assert graph.chem[m4, left] == graph.chem.sum() == 2.5
    assert graph.gap[left, right] == graph.gap[right, left] == graph.gap.sum() / 2 == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nAVAL,AVAR\n", "no header row with the columns pre, post"),
        ("pre,post\nAVAL,AVAR\nAVA,RID\n", "line 3: 'AVA' is not a cell"),
        ("pre,post,weight\nAVAL,AVAR,-1\n", "line 2: the weight must be .* >= 0; got '-1'"),
        ("pre;post;weight\nAVAL;AVAR;1,234\n", "'1,234' in column weight"),
        ("pre,post,weight\nAVAL,AVAR,2,5\n", "4 cells"),
        ("pre,post,type\nAVAL,AVAR,magic\n", "chemical or gap"),
        ('pre,post,note\nAVAL,AVAR,"odd\nRID,AVAL,fine\n', "never closed"),
        ("pre,post,pre\nAVAL,AVAR,RID\n", "2 columns named pre"),
        ("pre,post\nVB1,VB2\n", "No edge"),
    ],
)
def test_invalid_edge_list_error_names_the_cause(small_benchmark, text, message):
    Path("edges.csv").write_text(text)
    with pytest.raises(WormbenchError, match=message):
        small_benchmark.graph("edges.csv")
