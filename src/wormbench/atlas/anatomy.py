"""Neuron names, classes, positions and synapse counts, from the data files of `wormneuroatlas`.

That package is never imported, because it contacts WormBase.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.tables import read_table

# Their sum is the atlas's default connectome, without its errors at VD9 and AWC.
RECONSTRUCTIONS = ("white_1986_whole", "white_1986_L4", "witvliet_2020_7", "witvliet_2020_8")
ATLAS_NAMES = {"AWCOFF": "AWCL", "AWCOF": "AWCL", "AWCON": "AWCR"}
# A class name has three characters, except in the ventral cord and part of the pharynx.
CLASS_PREFIX = re.compile(r"(AS|[DV][ABCD])(?=\d)|[IM]\d|MC|.{1,3}")
# Muscles, glands, glia and skin, as White, Varshney, Cook, Witvliet and OpenWorm name them.
OTHER_CELL = re.compile(
    r"[DV]BWM[LR]\d+|BWM-?[DV][LR]\d+|M[DV][LR]\d+|LEGACYBODYWALLMUSCLES|NMJ|BWM"
    r"|(PM|MC|VM|UM|E|G)\d[ADLPRV]{0,2}|(MU_?|M)?(ANAL|SPH|INT[LR]?|VULVA)|INTESTINE"
    r"|HYP\d*|HMC|BM|EXC_?(GL|CELL|GLAND)?|GLR[DV]?[LR]|(CEP|AM|PH|IL|OLQ|OLL)S[HO]\d?[DV]?[LR]"
    # Processes that were never assigned to one cell, such as NR_fragment, vncfrag and VAn.
    r"|DEFECATIONMUSCLES|\w*FRAG(MENT)?\d*|(AS|[DV][ABCD])N"
)
MAX_LISTED_LABELS = 100


def get_atlas_file(name: str) -> Path:
    return Path(str(distribution("wormneuroatlas").locate_file(f"wormneuroatlas/data/{name}")))


def normalize_label(label: str) -> str:
    """Return the canonical spelling of a label, such as `VB2` for `vb02`."""
    return re.sub(r"(?<=[A-Z])0+(?=[1-9])", "", label.strip().upper())


@lru_cache(maxsize=4096)
def to_atlas_name(label: str) -> str:
    """Normalize `label`, and map AWC's ON and OFF cells to their sides in the atlas."""
    name = normalize_label(label)
    return ATLAS_NAMES.get(name, name)


@cache
def get_neuron_names() -> frozenset[str]:
    """Return the names of the 302 neurons of the hermaphrodite."""
    names = get_atlas_file("neuron_ids.txt").read_text("utf-8").split()[1::2]
    return frozenset(ATLAS_NAMES.get(name, name) for name in names) | {"CANL", "CANR"}


def load_synapse_counts(
    neurons: Sequence[str], reconstructions: Sequence[str] = RECONSTRUCTIONS
) -> tuple[np.ndarray, np.ndarray]:
    """Return chemical and gap synapse counts, indexed [receiver, sender], without autapses."""
    index_by_name = {name: index for index, name in enumerate(neurons)}
    total = np.zeros((2, len(neurons), len(neurons)))
    for reconstruction in reconstructions:
        chem, gap = np.zeros_like(total)
        for pre, post, synapse_type, count in _read_synapses(reconstruction):
            if pre in index_by_name and post in index_by_name and pre != post:
                counts = chem if synapse_type == "chemical" else gap
                counts[index_by_name[post], index_by_name[pre]] += count
        total[0] += chem
        total[1] += np.maximum(gap, gap.T)
    return total[0], total[1]


def load_positions(neurons: Sequence[str]) -> np.ndarray:
    """Return (K, 3) soma positions in one model worm, in units of about 100 µm. CAN's are NaN."""
    header, *rows = get_atlas_file("anatlas_neuron_positions.txt").read_text("utf-8").splitlines()
    names = [ATLAS_NAMES.get(name, name) for name in header.removeprefix("#").split()]
    position_by_name = dict(zip(names, np.loadtxt(rows), strict=True))
    return np.array([position_by_name.get(name, np.full(3, np.nan)) for name in neurons])


def compute_pairwise_distances(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[:, None] - points[None], axis=-1)


def find_mirror_pairs(neurons: Sequence[str]) -> np.ndarray:
    """Return a (K, K) mask of left-right pairs, such as AVAL and AVAR."""
    mirror_names = [name[:-1] + {"L": "R", "R": "L"}.get(name[-1], "?") for name in neurons]
    return np.array(mirror_names)[:, None] == np.array(neurons)


def get_neuron_class(neuron: str) -> str:
    return next(CLASS_PREFIX.finditer(neuron))[0]


def extend_to_all_neurons(neurons: Sequence[str]) -> tuple[str, ...]:
    """Return `neurons`, followed by the rest of the 302 in sorted order."""
    return (*neurons, *sorted(get_neuron_names() - set(neurons)))


def is_cell(label: str) -> bool:
    """Return whether `label` names a neuron or another cell of the hermaphrodite."""
    name = to_atlas_name(label)
    return name in get_neuron_names() or bool(OTHER_CELL.fullmatch(name))


def validate_cell_names(line_by_label: Mapping[str, int], table_name: str) -> None:
    """Raise one error that lists every label that is not a cell, with its line number."""
    unknown_labels = [label for label in line_by_label if not is_cell(label)]
    if not unknown_labels:
        return
    lines = [
        f"  line {line_by_label[label]}: {format_name_list([label])!r} is not a "
        f"cell{_format_suggestion(to_atlas_name(label))}"
        for label in unknown_labels[:MAX_LISTED_LABELS]
    ]
    if len(unknown_labels) > MAX_LISTED_LABELS:
        lines.append(f"  and {len(unknown_labels) - MAX_LISTED_LABELS} more")
    raise WormbenchError(
        f"{table_name} names cells that the hermaphrodite lacks. Correct or remove them:\n"
        + "\n".join(lines)
    )


@cache
def _read_synapses(reconstruction: str) -> list[tuple[str, str, str, float]]:
    """Return (pre, post, synapse type, count) for each row of a reconstruction."""
    table = read_table(get_atlas_file(f"aconnectome_{reconstruction}.csv"), ("pre", "post"))
    pre, post = (map(normalize_label, table.get_strings(column)) for column in (0, 1))
    return list(zip(pre, post, table.get_strings(2), table.parse_numbers(3).tolist(), strict=True))


def _list_class_members(class_name: str) -> list[str]:
    """Return the neurons of a class, such as AVAL and AVAR for AVA."""
    pattern = re.compile(re.escape(class_name) + r"([DV]?[LR]|[DV]|\d+)")
    return sorted(filter(pattern.fullmatch, get_neuron_names())) if len(class_name) > 1 else []


def _format_suggestion(name: str) -> str:
    """Return the end of the message for an unknown `name`: its class members, or similar names."""
    if members := _list_class_members(name):
        member_list = format_name_list(members, 6)
        return f" but a class. Write a row for each neuron that is meant: {member_list}"
    matches = difflib.get_close_matches(name, sorted(get_neuron_names()), cutoff=0.7)
    return f". Did you mean {' or '.join(matches)}?" if matches else ""
