"""Read a user's wiring diagram, and describe how it was parsed."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.atlas.anatomy import get_neuron_names, to_atlas_name
from wormbench.atlas.edge_tables import (
    COLUMNS_SEND,
    EDGE_TYPE_ALIASES,
    ROWS_SEND,
    UNWEIGHTED,
    Edge,
    is_edge_list_header,
    is_matrix_header,
    parse_adjacency_matrix,
    parse_edge_list,
)
from wormbench.atlas.graph import Graph
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import read_json
from wormbench.io.tables import Table, find_tables, normalize_column_name

NEMANODE_TYPES = {"0": "chemical", "2": "gap"}


def parse_graph_path(name: str) -> tuple[Path, list[str]] | None:
    """Split `book.xlsx#sheet#column` into a path and its selectors, or return None if no file."""
    parts = name.split("#")
    for end in range(len(parts), 0, -1):
        path = "#".join(parts[:end])
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return Path(path), parts[end:]
    return None


def read_graph(path: Path, selectors: Sequence[str], neurons: Sequence[str]) -> Graph:
    """Read the edges among `neurons`. `selectors` name sheets, a weight column or an orientation.

    Repeated rows are summed. A gap junction may be listed in one direction or in both.
    """
    edges = []
    notes = []
    for table in _select_tables(path, selectors):
        parse = parse_edge_list if is_edge_list_header(table.columns) else parse_adjacency_matrix
        table_edges, description = parse(table, selectors)
        edges += table_edges
        notes.append(f"sheet {table.sheet}, {description}" if table.sheet else description)
    chem, gap, skip_counts = _accumulate_weights(edges, neurons)
    if not (chem.any() or gap.any()):
        raise WormbenchError(
            f"No edge in {path.name} joins two of the benchmark's neurons "
            f"({format_name_list(neurons)}). For a graph without edges, use: none"
        )
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skip_counts.most_common())
    notes.append(f"of {len(edges):,} entries, skipped {reasons or 'none'}")
    return Graph(chem, gap, "#".join([path.name, *selectors]), f"{path.name}: {'; '.join(notes)}")


def _select_tables(path: Path, selectors: Sequence[str]) -> list[Table]:
    """Return the tables whose sheets are in `selectors`, or else the file's only table."""
    if path.suffix.lower() == ".json":
        tables = _read_json_tables(path)
    else:
        tables = find_tables(path, is_edge_list_header, is_matrix_header)
    if not tables:
        raise WormbenchError(
            f"{path.name} has no header row with the columns pre, post (or source, target), and "
            "is not a matrix with neurons' names above and beside it. Add the names."
        )
    selector_keys = set(map(normalize_column_name, selectors))
    named_tables = [
        table for table in tables if normalize_column_name(table.sheet) in selector_keys
    ]
    if not named_tables and len(tables) > 1:
        raise WormbenchError(
            f"{path.name} has a graph on each of the sheets "
            f"{format_name_list((table.sheet for table in tables), 20)}. "
            f"Choose one or more, as in '{path.name}#{tables[0].sheet}#{tables[1].sheet}'."
        )
    selected_tables = named_tables or tables
    _validate_selectors(path, selectors, selected_tables)
    return selected_tables


def _validate_selectors(path: Path, selectors: Sequence[str], tables: Sequence[Table]) -> None:
    valid_selectors = []
    for table in tables:
        valid_selectors.append(table.sheet)
        if is_edge_list_header(table.columns):
            valid_selectors += [UNWEIGHTED, *table.columns]
        else:
            valid_selectors += [ROWS_SEND, COLUMNS_SEND]
    valid_keys = set(map(normalize_column_name, valid_selectors))
    invalid_selectors = [
        name for name in selectors if normalize_column_name(name) not in valid_keys
    ]
    if invalid_selectors:
        raise WormbenchError(
            f"{path.name} has no sheet or column {format_name_list(invalid_selectors)}. "
            f"After #, give one of: {format_name_list(filter(None, valid_selectors), 20)}."
        )


def _read_json_tables(path: Path) -> list[Table]:
    """Read each edge list, which is an array of objects at the top level or under a key."""
    document = read_json(path)
    values_by_key = document if isinstance(document, dict) else {"": document}
    tables = []
    for key, rows in values_by_key.items():
        if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
            continue
        columns = list(dict.fromkeys(name for row in rows for name in row))
        if is_edge_list_header(columns):
            body = [[_format_cell(name, row.get(name, "")) for name in columns] for row in rows]
            tables.append(Table(path, columns, separator="", header_line=0, sheet=key, body=body))
    return tables


def _format_cell(column: str, value: Any) -> str:
    """Convert a JSON value to a cell's text, decoding NemaNode's `syn` and `typ` fields."""
    # NemaNode lists a 1 for each synapse, and WormWideWeb's copy of Cook et al. lists one total.
    if column == "syn" and isinstance(value, list) and all(map(_is_count, value)):
        return str(sum(value))
    text = value if isinstance(value, str) else json.dumps(value)
    return NEMANODE_TYPES.get(text.removesuffix(".0"), text) if column == "typ" else text


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**53


def _accumulate_weights(
    edges: Sequence[Edge], neurons: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, Counter[str]]:
    """Return the chemical weights, the gap weights, and the number of skipped edges by reason."""
    index_by_name = {name: index for index, name in enumerate(neurons)}
    labels = {label for edge in edges for label in (edge.pre, edge.post)}
    name_by_label = {label: to_atlas_name(label) for label in labels}
    shape = (len(neurons), len(neurons))
    layers = {edge_type: np.zeros(shape) for edge_type in EDGE_TYPE_ALIASES}
    chemical_pairs = {
        (name_by_label[edge.pre], name_by_label[edge.post])
        for edge in edges
        if edge.type == "chemical"
    }
    skip_counts: Counter[str] = Counter()
    for edge in edges:
        pre = name_by_label[edge.pre]
        post = name_by_label[edge.post]
        if edge.type == "received" and (post, pre) in chemical_pairs:
            skip_counts["that repeat a synapse from the receiver's side"] += 1
        elif pre not in get_neuron_names() or post not in get_neuron_names():
            skip_counts["with muscles, fragments or other cells"] += 1
        elif pre not in index_by_name or post not in index_by_name:
            skip_counts["with neurons outside the benchmark"] += 1
        elif pre == post:
            skip_counts["from a neuron to itself"] += 1
        elif not edge.weight:
            skip_counts["of weight 0"] += 1
        else:
            layers[edge.type][index_by_name[post], index_by_name[pre]] += edge.weight
    gap = np.maximum(layers["gap"], layers["gap"].T)
    return layers["chemical"] + layers["received"].T, gap, skip_counts
