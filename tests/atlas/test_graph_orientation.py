"""The orientation of adjacency matrices, and the weights in connectome JSON files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wormbench import WormbenchError
from wormbench.atlas.graph_registry import load_graph
from wormbench.worms import registry

NEURONS = ["AVAL", "AVAR", "AVEL"]


def load_from_text(text, name="matrix.csv", selectors=""):
    Path(name).write_text(text, encoding="utf-8")
    return load_graph(name + selectors, NEURONS)


@pytest.mark.parametrize(
    "text",
    [
        ",,Pre,,\n,,AVAL,AVAR,AVEL\nPost,AVAL,0,0,7\n,AVAR,0,0,3\n",
        ",Presynaptic neuron\n,AVAL,AVAR,AVEL\nAVAL,0,0,7\nAVAR,0,0,3\n",
        ";;AVAL;AVAR;AVEL\n;AVAL;0;0;7\nTarget;AVAR;0;0;3\n",
        "to\\from,AVAL,AVAR,AVEL\nAVAL,0,0,7\nAVAR,0,0,3\n",
        ",Post\n,AVAL,AVAR\nAVEL,7,3\n",
        "pre/post,AVAL,AVAR\nAVEL,7,3\n",
    ],
)
def test_axis_labels_determine_orientation(text):
    graph = load_from_text(text)
    assert graph.chem.tolist() == [[0, 0, 7], [0, 0, 3], [0, 0, 0]]
    assert "according to its axis labels" in graph.description


def test_other_titles_are_not_axis_labels():
    graph = load_from_text(",Pre-stimulus counts\n,AVAL,AVAR\nAVEL,7,3\n")
    assert graph.chem[0, 2] == 7
    assert "assumed" in graph.description


def test_contradictory_orientations_raise():
    text = ",Pre\npre,AVAL,AVAR\nAVEL,7,3\n"
    with pytest.raises(WormbenchError, match="contradict"):
        load_from_text(text)
    assert load_from_text(text, selectors="#rows-send").chem[0, 2] == 7
    with pytest.raises(WormbenchError, match="not both"):
        load_from_text(text, selectors="#rows-send#columns-send")


@pytest.mark.parametrize("network", ["connectome", "white-l4", "witvliet-8"])
def test_transposed_matrix_raises_unless_orientation_is_specified(network):
    neurons = list(registry.get_official_neurons())
    expected = load_graph(network, neurons).chem
    pd.DataFrame(expected.T, neurons, neurons).to_csv("rows.csv")
    pd.DataFrame(expected, neurons, neurons).to_csv("columns.csv")
    graph = load_graph("rows.csv", neurons)
    assert np.array_equal(graph.chem, expected)
    assert "agrees with the known connectome" in graph.description
    with pytest.raises(WormbenchError, match=r"looks transposed.*columns\.csv#columns-send"):
        load_graph("columns.csv", neurons)
    assert np.array_equal(load_graph("columns.csv#columns-send", neurons).chem, expected)
    assert np.array_equal(load_graph("columns.csv#rows-send", neurons).chem, expected.T)


@pytest.mark.parametrize("network", ["neuropeptide", "monoamine", "shuffled:0", "random:0"])
def test_matrix_unrelated_to_synapses_is_accepted(network):
    neurons = list(registry.get_official_neurons())
    expected = load_graph(network, neurons).chem
    pd.DataFrame(expected.T, neurons, neurons).to_csv("matrix.csv")
    assert np.array_equal(load_graph("matrix.csv", neurons).chem, expected)


def test_names_may_repeat_on_the_right_and_below():
    text = ",AVAL,AVAR,\nAVEL,7,3,AVEL\n,AVAL,AVAR,\n,aval,avar,\n"
    assert load_from_text(text).chem[:, 2].tolist() == [7, 3, 0]
    grouped = ",,AVAL,AVAR,\n,AVAL,,,AVAL\nINTER,AVEL,7,3,AVEL\n,AVAR,,1,AVAR\n"
    assert load_from_text(grouped).chem[:, 2].tolist() == [7, 3, 0]
    with pytest.raises(WormbenchError, match="line 5: 'x'"):
        load_from_text(text + "AVAL,x,1,AVAL\n")


def test_json_weights_are_summed_and_fragments_are_skipped():
    fragments = ["Fragment", "NR_fragment", "vncfrag", "DefecationMuscles", "VAn"]
    rows = [{"pre": "AVEL", "post": name, "typ": 0, "syn": [17, 1]} for name in fragments]
    rows.append({"pre": "AVEL", "post": "AVAL", "typ": 0, "syn": [17, 1]})
    rows.append({"pre": "AVAL", "post": "AVAR", "typ": 2, "syn": [5]})
    graph = load_from_text(json.dumps(rows), "edges.json")
    assert graph.chem[0, 2] == graph.chem.sum() == 18
    assert graph.gap[0, 1] == 5
    assert "skipped 5 with muscles, fragments" in graph.description


@pytest.mark.parametrize(
    ("file", "pair_count", "total_weight"),
    [("cook_jarrell_2019_h.json", 658, 4498), ("white_1986_whole.json", 403, 1236)],
)
def test_published_json_files_match_expected_counts(shared, file, pair_count, total_weight):
    graph = load_graph(
        str(shared / "cases/graphs/published" / file), registry.get_official_neurons()
    )
    assert (np.count_nonzero(graph.chem), graph.chem.sum()) == (pair_count, total_weight)


def test_witvliet_workbook_equals_its_edge_list(shared):
    directory = shared / "cases/graphs/published"
    neurons = registry.get_official_neurons()
    matrix = load_graph(f"{directory}/synapse_count_matrices.xlsx#Dataset7", neurons).chem
    assert matrix[neurons.index("AVEL"), neurons.index("OLLR")] == 29
    assert np.array_equal(matrix, load_graph(f"{directory}/witvliet_2020_7.xlsx", neurons).chem)
