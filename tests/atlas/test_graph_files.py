"""Graph files in published formats and in common user formats."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.support import run_cli
from hypothesis import given
from hypothesis import strategies as st

from wormbench import WormbenchError
from wormbench.atlas import anatomy
from wormbench.atlas.graph_registry import load_graph

NEURONS = ["AVAL", "AVAR", "RID", "VB2"]


def load_from_text(text, name="edges.csv", selectors=""):
    Path(name).write_text(text, encoding="utf-8")
    return load_graph(name + selectors, NEURONS)


def to_edge_dict(weights):
    return {(NEURONS[pre], NEURONS[post]): weights[post, pre] for post, pre in np.argwhere(weights)}


@pytest.mark.parametrize(
    ("file", "chemical_count", "total_weight", "gap_count"),
    [
        ("herm_full_edgelist.csv", 657, 4505, 126),
        ("NeuronConnect.csv", 370, 1187, 79),
        ("witvliet_2020_7.xlsx", 449, 1757, 85),
        ("aconnectome_white_1986_A.csv", 346, 1029, 75),
        ("neuropeptide_short_range.csv", 2994, 7978, 0),
        ("synapse_count_matrices.xlsx#Dataset7", 449, 1757, 0),
        ("cook_2019_si5.xlsx#hermaphrodite chemical", 658, 4498, 0),
    ],
)
def test_published_files_match_pandas_counts(
    shared, small_benchmark, file, chemical_count, total_weight, gap_count
):
    graph = small_benchmark.graph(shared / "cases/graphs/published" / file)
    assert graph.chem.sum() == total_weight
    assert f"{chemical_count:,} chemical edges and {gap_count} gap junctions" in graph.description


@pytest.mark.parametrize(
    "text",
    [
        "pre,post,synapse_type,Nbr\nAVAL,RID,chemical,12\nAVAL,AVAR,electrical,5\n",
        "Source,Target,Value,class\nAVAL,RID,12,Send\nAVAL,AVAR,5,GapJunction\nRID,VB2,0,Send\n",
        "#source neuron, target neuron, chemical, gap\nAVAL,RID,12,\nAVAL,AVAR,0,5\n",
        ",From,To,Type,Count\n0,AVAL,RID,S,12\n1,AVAR,AVAL,EJ,5\n2,AVAL,dBWML1,S,9\n",
        "Neuron 1,Neuron 2,Type,Nbr\nAVAL,RID,S,2\nAVAL,RID,Sp,10\nRID,AVAL,R,12\nAVAL,AVAR,EJ,5\n",
        "Neuron 1,Neuron 2,Type,Nbr\nRID,AVAL,Rp,12\nAVAL,AVAR,EJ,5\nVB2,NMJ,NMJ,4\n",
        "From pre to post\npre post type synapses\nAVAL\tRID\tchemical\t12\nAVAR\tAVAL\tgap\t5\n",
    ],
)
def test_edge_list_accepts_alternative_headers_and_type_codes(text):
    graph = load_from_text(text)
    assert to_edge_dict(graph.chem) == {("AVAL", "RID"): 12}
    assert to_edge_dict(graph.gap) == {("AVAL", "AVAR"): 5, ("AVAR", "AVAL"): 5}


def test_ambiguous_weight_column_raises_unless_selected():
    text = "pre,post,near,far\nAVAL,RID,0,2\nRID,VB2,3,4\n"
    with pytest.raises(WormbenchError, match=r"near, far could be the weight.*edges\.csv#near"):
        load_from_text(text)
    graph = load_from_text(text, selectors="#near")
    assert to_edge_dict(graph.chem) == {("RID", "VB2"): 3} and graph.name == "edges.csv#near"
    assert "not using far" in graph.description and "1 of weight 0" in graph.description
    assert load_from_text(text, selectors="#unweighted").chem.sum() == 2
    with pytest.raises(WormbenchError, match="no sheet or column mid"):
        load_from_text(text, selectors="#mid")
    for text in ("pre,post,joined\nAVAL,RID,False\n", "pre,post,weight,synapses\nAVAL,RID,1,2\n"):
        with pytest.raises(WormbenchError, match="could be the weight"):
            load_from_text(text)


def test_unknown_cell_error_lists_every_label():
    with pytest.raises(WormbenchError) as error_info:
        load_from_text("pre,post\nAVAL,AVLR\nRIM,pm3d\nAVLR,RIDD\n")
    assert [line.split(" is ")[0] for line in str(error_info.value).splitlines()[1:]] == [
        "  line 2: 'AVLR'",
        "  line 3: 'RIM'",
        "  line 4: 'RIDD'",
    ]
    assert "each neuron that is meant: RIML, RIMR" in str(error_info.value)
    assert not any(map(anatomy.OTHER_CELL.fullmatch, anatomy.get_neuron_names()))


@given(st.integers(0, 10**6), st.sampled_from(["csv", "xlsx", "json", "long"]))
def test_graph_is_identical_in_every_file_format(tmp_path_factory, seed, file_format):
    rng = np.random.default_rng(seed)
    adjacency = rng.integers(0, 3, (4, 4)) * (1 - np.eye(4)) + np.eye(4, k=1)
    matrix = pd.DataFrame(adjacency, NEURONS, NEURONS).iloc[rng.permutation(4), rng.permutation(4)]
    edge_list = matrix.rename_axis(index="pre", columns="post").stack().reset_index(name="weight")
    path = tmp_path_factory.mktemp("graph") / f"wiring.{file_format}"
    writers = {
        "csv": matrix.replace(0, np.nan).to_csv,
        "xlsx": lambda path: matrix.to_excel(path, startrow=seed % 3, startcol=seed % 2),
        "json": lambda path: edge_list.to_json(path, orient="records"),
        "long": edge_list.to_csv,
    }
    writers[file_format](path)
    assert np.array_equal(load_graph(str(path), NEURONS).chem, adjacency.T)


def test_matrix_description_states_orientation():
    text = ",AVAL,RID\nAVAL,0,2\nRID,0,0\n"
    assert (
        to_edge_dict(load_from_text(text).chem) == {("AVAL", "RID"): 2}
        and "rows send" in load_from_text(text).description
    )
    for graph in (
        load_from_text(text, selectors="#columns-send"),
        load_from_text("post\\pre" + text),
    ):
        assert (
            to_edge_dict(graph.chem) == {("RID", "AVAL"): 2} and "columns send" in graph.description
        )
    assert load_from_text(text, "gap_junctions.csv").gap.sum() == 4
    with pytest.raises(WormbenchError, match="'AVLA' is not a cell"):
        load_from_text(",AVLA,RID,VB2\nAVAL,0,2,0\nRID,0,0,1\n")


def test_workbook_in_cook_layout_is_read_by_sheet():
    rows = [["", "", "", "HEAD"], [], ["", "", "", "AVAL", "VB02", "hyp"]]
    rows += [["HEAD", "", "AVAL", "", 3, 1], ["", "", "RID", 2]]
    with pd.ExcelWriter("si.xlsx") as workbook:
        pd.DataFrame([["A legend"]]).to_excel(workbook, sheet_name="legend")
        for sheet in ("herm chemical", "herm gap jn", "male chemical"):
            cells = pd.DataFrame(map(pd.Series, rows))
            cells.to_excel(workbook, sheet_name=sheet, header=False, index=False)
    with pytest.raises(WormbenchError, match="sheets herm chemical, herm gap jn, male chemical"):
        load_graph("si.xlsx", NEURONS)
    graph = load_graph("si.xlsx#herm chemical#herm gap jn", NEURONS)
    assert to_edge_dict(graph.chem) == {("AVAL", "VB2"): 3, ("RID", "AVAL"): 2}
    assert np.array_equal(graph.gap, graph.chem + graph.chem.T)


def test_nemanode_json_decodes_types_and_synapse_lists():
    rows = [
        {"ids": [7, 8], "pre": "AVAL", "post": "RID", "typ": 0, "syn": [1, 1], "pre_tid": [3, 4]},
        {"ids": [9], "pre": "AVAL", "post": "AVAR", "typ": 2, "syn": [1], "pre_tid": [5]},
    ]
    graph = load_from_text(json.dumps(rows), "edges.json")
    assert to_edge_dict(graph.chem) == {("AVAL", "RID"): 2} and graph.gap.sum() == 2


def test_run_prints_graph_description(small_dataset_path):
    Path("edges.csv").write_text("pre,post,value\nAVAL,AVAR,3\nAVAR,AVAL,0\nAVAL,pm4,1\n")
    stdout = run_cli("run", "ridge", "--graph", "edges.csv", "--data", small_dataset_path).stdout
    for phrase in ("weights from value", "1 of weight 0", "1 with muscles", "1 chemical edges"):
        assert phrase in " ".join(stdout.split())


@pytest.mark.parametrize("generator", ["shuffled", "rewired", "random"])
def test_null_of_nearest_graph_preserves_neighbour_counts(small_benchmark, generator):
    nearest = small_benchmark.graph("nearest")
    null_graph = small_benchmark.graph(f"{generator}:0:nearest")
    assert np.array_equal(null_graph.neighbours.sum(axis=1), nearest.neighbours.sum(axis=1))
    assert (
        null_graph.neighbours.sum() == 1362
        and (null_graph.neighbours & nearest.neighbours).sum() < 700
    )
