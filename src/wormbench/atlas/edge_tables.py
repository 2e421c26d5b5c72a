"""Parse the edges of one table: an edge list or an adjacency matrix."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wormbench.atlas import anatomy
from wormbench.atlas.anatomy import is_cell, to_atlas_name, validate_cell_names
from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.tables import STARTS_AS_NUMBER, Table, normalize_column_name

ROWS_SEND = "rows-send"
COLUMNS_SEND = "columns-send"
AXIS_LABEL = re.compile(
    r"(?:(?P<sender>pre(?:synaptic|syn)?|sources?|send(?:ers?|ing)|from|origin)"
    r"|post(?:synaptic|syn)?|targets?|receiv(?:ers?|ing)|to)"
    r"(?:neurons?|cells?|names?|partners?)?(?![a-z])"
)
# The direction test needs this z-score of the sign test, and this ratio of the two pair counts.
# The ratio keeps large networks that are unrelated to synapses, such as neuropeptides, undecided.
MIN_Z_SCORE = 2.5
MIN_RATIO = 2
ENDPOINT_HEADERS = (
    ("pre", "post"),
    ("source", "target"),
    ("from", "to"),
    ("origin", "target"),
    ("presynaptic", "postsynaptic"),
    ("sender", "receiver"),
    ("neuron 1", "neuron 2"),
    ("sending cell", "receiving cell"),
)
WEIGHT_HEADER = re.compile(
    r"(edge|synapse|syn)?(weights?|counts?)|value|nbr|n|strength|sections|syn"
    r"|(n|num|number|numberof)?(synapses|connections)|number"
)
TYPE_HEADER = re.compile(r"(edge|synapse|syn|connection)?(type?|kind)")
ID_HEADER = re.compile(r"|(edge)?ids?|index|row|unnamed:\d+|(pre|post)t?id")
# WormAtlas lists each synapse twice: as sent (S, Sp), and as received (R, Rp).
EDGE_TYPE_ALIASES = {
    "chemical": ("chem", "chemical", "chemicalsynapse", "send", "s", "sp", "c", "nmj"),
    "gap": ("gap", "gapjunction", "gapjn", "gj", "ej", "electrical", "electricalsynapse", "e"),
    "received": ("r", "rp", "receive"),
}
EDGE_TYPE_BY_ALIAS = {
    alias: edge_type for edge_type, aliases in EDGE_TYPE_ALIASES.items() for alias in aliases
}
GAP_IN_NAME = re.compile(r"(?<![a-z])(gap|gj|elec)", re.IGNORECASE)
UNWEIGHTED = "unweighted"


class Edge(NamedTuple):
    pre: str
    post: str
    type: str  # a key of EDGE_TYPE_ALIASES
    weight: float


def is_edge_list_header(cells: list[str]) -> bool:
    return _find_endpoint_columns(cells) is not None


def is_matrix_header(cells: list[str]) -> bool:
    """Test for a row of cell names. A row of weights may have one name, on both of its sides."""
    names = {to_atlas_name(cell) for cell in cells[1:] if cell.strip()}
    if any(map(STARTS_AS_NUMBER.match, names)):
        return False
    return len(names) > 1 and not is_cell(cells[0]) and sum(map(is_cell, names)) * 2 >= len(names)


def parse_edge_list(table: Table, selectors: Collection[str]) -> tuple[list[Edge], str]:
    """Return the edges and a description of the parse. `selectors` may name the weight column."""
    endpoint_columns = _find_endpoint_columns(table.columns) or ()
    senders, receivers = map(table.get_strings, endpoint_columns)
    for column in endpoint_columns:
        table.find_column(table.columns[column])  # raises if the name is repeated
    line_by_label: dict[str, int] = {}
    for row, sender, receiver in zip(table.rows, senders, receivers, strict=True):
        line_by_label.setdefault(sender, row.line)
        line_by_label.setdefault(receiver, row.line)
    validate_cell_names(line_by_label, table.name)

    extra_columns = [
        column
        for column, name in enumerate(table.columns)
        if column not in endpoint_columns and not ID_HEADER.fullmatch(normalize_column_name(name))
    ]
    type_column = _find_type_column(table, extra_columns)
    extra_columns = [column for column in extra_columns if column != type_column]
    weight_columns = _find_weight_columns(table, extra_columns, selectors, type_column is not None)
    edges: list[Edge] = []
    notes = []
    optional_weight_columns: Sequence[int | None] = weight_columns or [None]
    for weight_column in optional_weight_columns:
        weight_header = "" if weight_column is None else table.columns[weight_column]
        if type_column is None:
            edge_type = EDGE_TYPE_BY_ALIAS.get(_to_alias(weight_header)) or _infer_edge_type(table)
            edge_types = [edge_type] * len(table.rows)
            type_note = f"read as {edge_type}"
        else:
            edge_types = _parse_edge_types(table, type_column)
            type_note = f"types from {table.columns[type_column]}"
        if weight_column is None:
            weights = [1.0] * len(table.rows)
        else:
            weights = _parse_weights(table, weight_column, allow_empty=len(weight_columns) > 1)
        edges += map(Edge, senders, receivers, edge_types, weights)
        notes += [f"weights from {weight_header}" if weight_header else UNWEIGHTED, type_note]
    unused_headers = [table.columns[i] for i in extra_columns if i not in weight_columns]
    if unused_headers:
        notes.append(f"not using {format_name_list(unused_headers, 10)}")
    sender_header, receiver_header = (table.columns[column] for column in endpoint_columns)
    return edges, f"an edge list from {sender_header} to {receiver_header}, {', '.join(notes)}"


def parse_adjacency_matrix(table: Table, selectors: Collection[str]) -> tuple[list[Edge], str]:
    """Return the edges and a description of the parse. Empty cells are 0.

    The row names are to the left of the first column whose header is a cell name.
    """
    first_named_column = next(index for index, name in enumerate(table.columns) if is_cell(name))
    first_column = first_named_column
    for index in reversed(range(first_named_column)):
        if any(map(is_cell, table.get_strings(index))):
            first_column = index + 1
            break
    table = _drop_repeated_headers(table, first_column)
    indices = [index for index in range(first_column, len(table.columns)) if table.columns[index]]
    row_names = table.get_strings(first_column - 1)
    column_names = [table.columns[index] for index in indices]
    line_by_label = dict.fromkeys(column_names, table.header_line)
    line_by_label |= {name: row.line for name, row in zip(row_names, table.rows, strict=True)}
    validate_cell_names(line_by_label, table.name)
    weights = np.column_stack([_parse_weights(table, index, allow_empty=True) for index in indices])
    edge_type = _infer_edge_type(table)
    description = "a matrix"
    if edge_type == "chemical":
        if declaration := _get_declared_orientation(table, first_column, selectors):
            orientation, note = declaration
        else:
            orientation = ROWS_SEND
            note = _check_rows_send(table, row_names, column_names, weights)
        description += f" in which {orientation.replace('-', ' ')}, {note}"
        if orientation == COLUMNS_SEND:
            row_names, column_names = column_names, row_names
            weights = weights.T
    edges = [
        Edge(row_names[i], column_names[j], edge_type, weights[i, j])
        for i, j in np.argwhere(weights)
    ]
    return edges, f"{description}, read as {edge_type}"


def _find_endpoint_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    """Return the sender's and receiver's column indices. `Source neuron` and `pre_cell` match."""
    stems = [
        re.sub(r"(?<=.)(neuron|cell|name)$", "", normalize_column_name(cell)) for cell in cells
    ]
    for headers in ENDPOINT_HEADERS:
        pre, post = (normalize_column_name(header).removesuffix("cell") for header in headers)
        if pre in stems and post in stems:
            return stems.index(pre), stems.index(post)
    return None


def _to_alias(text: str) -> str:
    """Reduce `text` to lower-case letters, as in the keys of `EDGE_TYPE_BY_ALIAS`."""
    return "".join(filter(str.isalpha, text.lower()))


def _infer_edge_type(table: Table) -> str:
    """Infer the edge type from the name of the sheet, or else of the file."""
    for name in (table.sheet, table.path.stem):
        if "chem" in name.lower():
            break
        if GAP_IN_NAME.search(name):
            return "gap"
    return "chemical"


def _find_type_column(table: Table, candidates: Sequence[int]) -> int | None:
    """Find the column of edge types by its header, or else by its values."""
    columns = [
        column
        for column in candidates
        if TYPE_HEADER.fullmatch(normalize_column_name(table.columns[column]))
    ]
    if not columns:
        columns = [column for column in candidates if _has_edge_type(table.get_strings(column))]
    if len(columns) > 1:
        headers = format_name_list(table.columns[column] for column in columns)
        raise WormbenchError(f"In {table.name}, each of {headers} could be the type. Keep one.")
    return columns[0] if columns else None


def _has_edge_type(cells: Sequence[str]) -> bool:
    aliases = map(_to_alias, set(cells))
    return any(len(alias) > 1 and alias in EDGE_TYPE_BY_ALIAS for alias in aliases)


def _parse_edge_types(table: Table, column: int) -> list[str]:
    edge_types = []
    for row_index, text in enumerate(table.get_strings(column)):
        edge_type = EDGE_TYPE_BY_ALIAS.get(_to_alias(text))
        if edge_type is None:
            raise table.make_row_error(
                row_index,
                f"the type {format_name_list([text])!r} in column "
                f"{format_name_list([table.columns[column]])} is unknown. Use chemical or gap",
            )
        edge_types.append(edge_type)
    return edge_types


def _find_weight_columns(
    table: Table, candidates: Sequence[int], selectors: Collection[str], has_type_column: bool
) -> list[int]:
    """Return no column, one column, or one for each edge type.

    Raise if the choice is ambiguous, since any numeric or boolean column may define the edges.
    """
    if UNWEIGHTED in selectors:
        return []
    headers = {column: normalize_column_name(table.columns[column]) for column in candidates}
    selector_keys = set(map(normalize_column_name, selectors))
    selected_columns = [column for column in candidates if headers[column] in selector_keys]
    if len(selected_columns) == 1:
        return selected_columns
    numeric_columns = [
        column for column in candidates if any(map(_is_weight_like, table.get_strings(column)))
    ]
    named_columns = [column for column in candidates if WEIGHT_HEADER.fullmatch(headers[column])]
    per_type_columns = [
        column
        for column in numeric_columns
        if not has_type_column
        and len(headers[column]) > 2
        and headers[column] in EDGE_TYPE_BY_ALIAS
    ]
    if not selected_columns:
        if len(named_columns) == 1 and not per_type_columns:
            return named_columns
        if per_type_columns and not named_columns:
            return per_type_columns
    ambiguous_columns = selected_columns or named_columns + per_type_columns or numeric_columns
    if ambiguous_columns:
        names = [table.columns[column] for column in ambiguous_columns]
        raise WormbenchError(
            f"In {table.name}, {format_name_list(names, 10)} could be the weight. Choose a "
            f"column, as in '{table.path.name}#{format_name_list(names[:1])}', or make every row "
            f"an edge with '{table.path.name}#{UNWEIGHTED}'."
        )
    return []


def _is_weight_like(cell: str) -> bool:
    return bool(STARTS_AS_NUMBER.match(cell)) or cell.lower() in ("true", "false", "yes", "no")


def _parse_weights(table: Table, column: int, allow_empty: bool) -> list[float]:
    weights = table.parse_numbers(column)
    if allow_empty:
        weights[np.isnan(weights)] = 0
    invalid_rows = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist()
    if invalid_rows:
        cell = format_name_list([table.get_strings(column)[invalid_rows[0]]])
        raise table.make_row_error(
            invalid_rows[0], f"the weight must be a finite number >= 0; got {cell!r}"
        )
    return weights.tolist()


def _drop_repeated_headers(table: Table, first_column: int) -> Table:
    """Blank the rows that only repeat the column names, so that line numbers stay valid."""
    body: list[list[str]] = [[] for _ in range(table.rows[-1].line if table.rows else 0)]
    for line, cells in table.rows:
        if not is_matrix_header(cells[max(first_column - 1, 0) :]):
            body[line - table.header_line - 1] = cells
    return replace(table, body=body)


def _get_declared_orientation(
    table: Table, first_column: int, selectors: Collection[str]
) -> tuple[str, str] | None:
    """Return the orientation in `selectors` or else in the axis labels, and a note on its source.

    `first_column` is the index of the first column of weights.
    """
    selector_keys = set(map(normalize_column_name, selectors))
    orientations = [
        name for name in (ROWS_SEND, COLUMNS_SEND) if normalize_column_name(name) in selector_keys
    ]
    if len(orientations) > 1:
        raise WormbenchError(f"{table.name}: give #{ROWS_SEND} or #{COLUMNS_SEND}, not both.")
    if orientations:
        return orientations[0], "as specified"
    column_labels = [cell for row in table.title_rows for cell in row[first_column:]]
    row_labels = table.columns[:first_column]
    row_labels += [cell for row in table.rows for cell in row.cells[:first_column]]
    label_by_orientation = {
        sender_orientation if match["sender"] else receiver_orientation: label.strip()
        for labels, sender_orientation, receiver_orientation in (
            (row_labels, ROWS_SEND, COLUMNS_SEND),
            (column_labels, COLUMNS_SEND, ROWS_SEND),
        )
        for label in labels
        if (match := AXIS_LABEL.match(normalize_column_name(label)))
    }
    if len(label_by_orientation) > 1:
        raise WormbenchError(
            f"{table.name} has the axis labels {label_by_orientation[ROWS_SEND][:60]!r} and "
            f"{label_by_orientation[COLUMNS_SEND][:60]!r}, which contradict each other. "
            + _format_orientation_hint(table)
        )
    if label_by_orientation:
        return next(iter(label_by_orientation)), "according to its axis labels"
    return None


def _check_rows_send(
    table: Table, row_names: Sequence[str], column_names: Sequence[str], weights: np.ndarray
) -> str:
    """Raise if `weights` is transposed relative to the connectome. Return a note on the test."""
    neurons = sorted(anatomy.get_neuron_names())
    row_one_hot, column_one_hot = (
        np.array([to_atlas_name(name) for name in names], dtype=str)[:, None] == neurons
        for names in (row_names, column_names)
    )
    adjacency = row_one_hot.T @ weights @ column_one_hot  # [sender, receiver]
    reference = anatomy.load_synapse_counts(neurons)[0].T
    is_dominant = adjacency > adjacency.T
    forward_count = int((is_dominant & (reference > reference.T)).sum())
    reversed_count = int((is_dominant & (reference < reference.T)).sum())
    if _is_significant_majority(reversed_count, forward_count):
        raise WormbenchError(
            f"{table.name} looks transposed: if rows send, {reversed_count:,} of "
            f"{reversed_count + forward_count:,} neuron pairs point against the known connectome. "
            + _format_orientation_hint(table)
        )
    if _is_significant_majority(forward_count, reversed_count):
        return "which agrees with the known connectome"
    return f"which is assumed (otherwise add #{COLUMNS_SEND})"


def _is_significant_majority(count: int, opposite_count: int) -> bool:
    is_significant = count - opposite_count > MIN_Z_SCORE * math.sqrt(count + opposite_count)
    return is_significant and count >= MIN_RATIO * opposite_count


def _format_orientation_hint(table: Table) -> str:
    source = "#".join(filter(None, [table.path.name, table.sheet]))
    return f"State the orientation: '{source}#{COLUMNS_SEND}' or '{source}#{ROWS_SEND}'."
