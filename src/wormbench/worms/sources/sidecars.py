"""Read the tables beside the recordings: animal conditions and neuron labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.tables import (
    WORKBOOK_SUFFIXES,
    Table,
    find_tables,
    normalize_column_name,
    read_table,
    read_text,
    unify_spellings,
)
from wormbench.worms.sources.recording import Recording, identify_neurons

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
ANIMAL_COLUMNS = ("animal", "animal id", "worm", "worm id", "subject")
CONDITION_COLUMNS = ("condition", "genotype", "group", "strain", "treatment")


LABEL_TABLE_STEM = re.compile(r"(?:(.*)[_. -])?labels", re.IGNORECASE)
NAME_COLUMNS = ("label", "labels", "neuron", "neuron name", "name")
KEY_COLUMNS = ("column from 0", "column from 1", "column", "roi", "roi id", "index", "id")


def is_animal_sheet(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.stem.lower() == "animals"


def apply_animal_sheet(recordings: Sequence[Recording], path: Path) -> list[Recording]:
    """Set each condition. With a `file` column, files that share an animal become its sessions."""
    table = read_table(path, [ANIMAL_COLUMNS, (*CONDITION_COLUMNS, "file")])
    animal_ids = table.get_strings(table.find_column(*ANIMAL_COLUMNS))
    keys = table.get_strings(table.find_column("file")) if table.has_column("file") else animal_ids
    conditions = [""] * len(keys)
    if any(map(table.has_column, CONDITION_COLUMNS)):
        conditions = unify_spellings(table.get_strings(table.find_column(*CONDITION_COLUMNS)))
    row_by_key: dict[str, int] = {}
    for row, key in enumerate(keys):
        first_row = row_by_key.setdefault(key.lower().replace("\\", "/"), row)
        is_consistent = (
            animal_ids[first_row] == animal_ids[row] and conditions[first_row] == conditions[row]
        )
        if not animal_ids[row] or not is_consistent:
            raise table.make_row_error(
                row, f"{format_name_list([key])!r} needs one animal and one condition"
            )

    updated_recordings = []
    missing_names = []
    for recording in recordings:
        names = (recording.file, Path(recording.file).name, recording.name, recording.animal)
        rows = [row_by_key[name.lower()] for name in names if name.lower() in row_by_key]
        if not rows:
            missing_names.append(recording.name)
            continue
        if table.has_column("file"):
            recording = replace(recording, animal=animal_ids[rows[0]], session=recording.name)
        updated_recordings.append(
            replace(recording, condition=conditions[rows[0]] or recording.condition)
        )
    if missing_names:
        raise WormbenchError(
            f"{path.name} has no row for {format_name_list(missing_names, 20)}. Add one for each."
        )
    return updated_recordings


def is_label_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and bool(LABEL_TABLE_STEM.fullmatch(path.stem))


def apply_label_table(recording: Recording, file: Path, tables: Sequence[Path]) -> Recording:
    """Label an unlabelled recording from the first of `tables` that applies.

    `tables` is ordered nearest first. A table named after the recording takes precedence.
    """
    names = [name.lower() for name in (recording.name, file.stem, file.name, recording.animal)]
    prefixes = {path: LABEL_TABLE_STEM.sub(r"\1", path.stem).lower() for path in tables}
    specific_tables = [path for name in names for path in tables if prefixes[path] == name]
    if identify_neurons(recording.labels)[0]:
        if specific_tables:
            raise WormbenchError(
                f"{file.name} has labels, and so does {specific_tables[0].name}. Keep one."
            )
        return recording
    shared_tables = [path for path in tables if not prefixes[path]]
    for path in specific_tables + shared_tables:
        if (labels := _read_labels(path, recording, names)) is not None:
            return replace(recording, labels=labels)
    raise WormbenchError(
        f"There are no labels for {file.name}: none of its columns is named after one neuron, like "
        f"AVAL. Put {recording.name}_labels.csv beside it, with the columns `column` and `neuron`, "
        "or move it out of the directory. If it has neurons in its rows, transpose it."
    )


def _read_labels(path: Path, recording: Recording, names: Sequence[str]) -> list[str] | None:
    """Return one label per column, or None if the table has no row for any of `names`."""
    headings = set(map(normalize_column_name, NAME_COLUMNS))
    tables = find_tables(
        path, lambda cells: bool(headings & set(map(normalize_column_name, cells)))
    )
    if path.suffix.lower() not in WORKBOOK_SUFFIXES and not (tables and tables[0].columns[1:]):
        lines = read_text(path).splitlines()[tables[0].header_line if tables else 0 :]
        return _get_positional_labels([line.strip(' "') for line in lines], path, recording)
    if len(tables) != 1:
        raise WormbenchError(f"{path.name} needs one table with a column named neuron. Add it.")
    (table,) = tables
    rows = list(range(len(table.rows)))
    if any(map(table.has_column, ANIMAL_COLUMNS)):
        animal_ids = [
            name.lower() for name in table.get_strings(table.find_column(*ANIMAL_COLUMNS))
        ]
        name = next((name for name in names if name in animal_ids), None)
        if not name:
            return None
        rows = [row for row in rows if animal_ids[row] == name]
    labels = table.get_strings(table.find_column(*NAME_COLUMNS))
    if not any(map(table.has_column, KEY_COLUMNS)):
        return _get_positional_labels([labels[row] for row in rows], path, recording)
    label_by_column = dict(
        zip(_resolve_columns(table, rows, recording), (labels[row] for row in rows), strict=True)
    )
    return [label_by_column.get(column, label) for column, label in enumerate(recording.labels)]


def _get_positional_labels(labels: list[str], path: Path, recording: Recording) -> list[str]:
    """Return one label per column, in order. Surplus labels must be empty."""
    count = len(recording.labels)
    if len(labels) < count or any(labels[count:]):
        raise WormbenchError(
            f"{path.name} has {len(labels)} labels for the {count} columns of {recording.name}. "
            "Give one for each, or say which is which in a column named `column`."
        )
    return labels[:count]


def _resolve_columns(table: Table, rows: Sequence[int], recording: Recording) -> list[int]:
    """Return the recording's column that each row refers to, by heading or else by number."""
    key_index = table.find_column(*KEY_COLUMNS)
    heading = normalize_column_name(table.columns[key_index])
    cells = table.get_strings(key_index)
    keys = [cells[row] for row in rows]
    valid_keys = recording.labels
    if heading.startswith("columnfrom") or not any(valid_keys):
        bases = [int(heading[-1])] if heading.startswith("columnfrom") else [0, 1]
        columns = range(len(recording.labels))
        numberings = [[str(base + column) for column in columns] for base in bases]
        valid_numberings = [numbers for numbers in numberings if set(keys) <= set(numbers)]
        if len(valid_numberings) > 1:
            raise WormbenchError(
                f"{table.name} does not show whether it counts columns from 0 or from 1. Rename "
                f"its column {table.columns[key_index]} to column_from_0 or column_from_1."
            )
        valid_keys = (valid_numberings or numberings)[-1]
    for row, key in zip(rows, keys, strict=True):
        if valid_keys.count(key) != 1 or keys.count(key) > 1:
            raise table.make_row_error(
                row,
                f"{format_name_list([key])!r} must occur once, and be one of the columns of "
                f"{recording.name} ({format_name_list(valid_keys)})",
            )
    return list(map(valid_keys.index, keys))
