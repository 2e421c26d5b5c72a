"""Read recordings from a table: wide, with a column per neuron, or long, with a row per sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.columns import PARQUET_SUFFIXES, ColumnReader
from wormbench.io.tables import (
    MISSING_VALUES,
    STARTS_AS_NUMBER,
    Table,
    find_tables,
    normalize_column_name,
)
from wormbench.worms import drop_reasons
from wormbench.worms.sources.recording import (
    ReadOptions,
    Recording,
    check_size,
    describe_series,
    identify_neurons,
)

# Names are matched without case, spaces, hyphens and underscores. The first pattern wins.
TIME_PATTERNS = (r"time", r"time[(\[]?s[)\]]?", r"seconds", r"timestamp", r"t")
TIME_STEM = r"(elapsed)?(t|time|timestamps?|elapsed)(in)?[(\[/]?"
SECONDS_PER_UNIT = {
    **dict.fromkeys(TIME_PATTERNS, 1.0),
    TIME_STEM + r"(s|secs?|seconds)?[)\]]?": 1.0,
    TIME_STEM + r"(ms|msec|milliseconds)[)\]]?": 0.001,
    TIME_STEM + r"(min|mins|minutes)[)\]]?": 60.0,
}
FRAME_PATTERNS = (r"(frame|volume)s?(number|index|idx)?",)
NEURON_PATTERNS = (r"(neuron|cell)(name|id|label)?", r"label", r"name", r"roi(id)?")
ANIMAL_PATTERNS = (r"(animal|worm|subject)(id)?",)
VALUE_PATTERNS = (r"value|activity|signal|trace|fluorescence|f|d?elta?f/?f0?|df/?f0?|ratio",)
BEHAVIOUR_PATTERN = re.compile(
    r"behaviou?r|veloc|speed|curv|angle|pump|revers|forward|turn|heading|state|stim|temperature"
)
UNNAMED_PREFIX = "\0"  # of the generated column names of a table without a header


@dataclass(frozen=True)
class _Layout:
    """The role of each column of a table."""

    time_column: str | None  # times or frame numbers
    animal_column: str | None
    neuron_column: str | None  # only in a long table
    trace_columns: list[str]  # those that are parsed
    label_columns: list[str]  # in a wide table, these include the unparsed ones
    behaviour_columns: list[str]
    series: str


def read_table_recordings(path: Path, options: ReadOptions) -> list[Recording]:
    """Return one recording, or one for each value of an `animal` column."""
    table, sheet = _open_table(path, options)
    if path.suffix.lower() in PARQUET_SUFFIXES:  # text is limited by its bytes
        check_size(path.name, (table.row_count, len(table.names)))
    layout = _detect_layout(table, sheet, options, path.name)
    values, categories = table.read(
        [*layout.trace_columns, *layout.behaviour_columns, *filter(None, [layout.time_column])],
        list(filter(None, [layout.animal_column, layout.neuron_column])),
    )
    trace_count = len(layout.trace_columns)

    def build_recording(animal_id: str, rows: np.ndarray | slice) -> Recording:
        animal_values = values[rows]
        time = _convert_to_seconds(animal_values[:, -1], layout.time_column, options, path.name)
        behaviour_values = animal_values[:, trace_count:].T
        behaviour = {
            re.sub(r"(?i)^behaviou?r[ _/:.-]+", "", name): np.column_stack([time, column])
            for name, column in zip(layout.behaviour_columns, behaviour_values, strict=False)
        }
        masked_counts = {}
        if layout.neuron_column:
            labels, all_codes = categories[layout.neuron_column]
            codes = all_codes[rows]
            is_valid = np.isfinite(time) & np.array(list(map(bool, labels)), bool)[codes]
            masked_counts = {"rows without a time or a neuron": int((~is_valid).sum())}
            time, traces, labels = _pivot_samples(
                time[is_valid], animal_values[is_valid, 0], codes[is_valid], labels, table.name
            )
            behaviour = {name: _deduplicate_samples(samples) for name, samples in behaviour.items()}
        else:
            traces = np.full((len(animal_values), len(layout.label_columns)), np.nan, order="F")
            columns = list(map(layout.label_columns.index, layout.trace_columns))
            traces[:, columns] = animal_values[:, :trace_count]
            labels = [
                "" if name.startswith(UNNAMED_PREFIX) else name for name in layout.label_columns
            ]
        recording = Recording(
            animal_id, time, traces, labels, behaviour=behaviour, series=layout.series
        )
        return recording.add_masked_counts(masked_counts)

    if not layout.animal_column or len(categories[layout.animal_column][0]) < 2:
        return [build_recording(path.stem, slice(None))]
    animal_ids, animal_codes = categories[layout.animal_column]
    if "" in animal_ids:
        raise WormbenchError(
            f"In {path.name}, the column {layout.animal_column} has empty cells. Fill them."
        )
    return [
        build_recording(animal_id, np.flatnonzero(animal_codes == code))
        for code, animal_id in enumerate(animal_ids)
    ]


def _detect_layout(
    table: ColumnReader, sheet: str, options: ReadOptions, file_name: str
) -> _Layout:
    time_column = _find_column(table.names, [*SECONDS_PER_UNIT, *FRAME_PATTERNS])
    animal_column = _find_column(table.names, ANIMAL_PATTERNS)
    neuron_column = None if _has_neuron(table.names) else _find_column(table.names, NEURON_PATTERNS)
    if neuron_column and not time_column:
        raise WormbenchError(
            f"{file_name} has neurons in its rows, and no column named time or frame. Add one, or "
            "give each neuron a column."
        )
    data_columns = [
        name
        for name in table.names
        if name not in (time_column, animal_column, neuron_column)
        and not _find_column([name], FRAME_PATTERNS)
    ]
    behaviour_columns = [
        name
        for name in data_columns
        if BEHAVIOUR_PATTERN.search(name.lower()) and not table.is_text(name)
    ]
    label_columns = [name for name in data_columns if name not in behaviour_columns]
    series = sheet
    if neuron_column:
        numeric_columns = [name for name in label_columns if not table.is_text(name)]
        default_column = _find_column(numeric_columns, VALUE_PATTERNS)
        trace_columns = [options.select_series(numeric_columns, default_column, table.name)]
        series = describe_series(trace_columns[0], numeric_columns)
    elif column_of := identify_neurons(label_columns)[0]:
        # The other columns are reported as dropped, but never parsed.
        trace_columns = [label_columns[column] for column in column_of.values()]
    else:  # the labels are in a sidecar table
        label_columns = [name for name in label_columns if not table.is_text(name)]
        trace_columns = label_columns
    if not trace_columns:
        raise WormbenchError(f"{file_name} has no traces. Move it out of the directory.")
    return _Layout(
        time_column,
        animal_column,
        neuron_column,
        trace_columns,
        label_columns,
        behaviour_columns,
        series,
    )


def _open_table(path: Path, options: ReadOptions) -> tuple[ColumnReader, str]:
    """Return the table, and a description of its sheet if the workbook has several."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return ColumnReader(path, ()), ""
    tables = find_tables(
        path,
        lambda cells: (
            _has_time_column(cells)
            and (_has_neuron(cells) or bool(_find_column(cells, NEURON_PATTERNS)))
        ),
        lambda cells: _has_time_column(cells) and len(cells) > 1,
        lambda cells: _has_neuron(cells[1:]) or (_has_neuron(cells) and len(cells) == 1),
        lambda cells: len(cells) > 1 and any(cells) and _is_header_row(cells),
    ) or list(map(_add_generated_header, find_tables(path, _is_numeric_row, first_match=True)))
    if not tables:
        raise WormbenchError(
            f"{path.name} has no header row with the columns time and neurons like AVAL. Add one, "
            "or move it out of the directory."
        )
    if len(tables) == 1:
        return ColumnReader(tables[0], ()), ""
    sheets = [table.sheet for table in tables]
    neuron_sheets = [table.sheet for table in tables if _has_neuron(table.columns)]
    sheet = options.select_series(
        sheets, neuron_sheets[0] if len(neuron_sheets) == 1 else None, path.name
    )
    return ColumnReader(tables[sheets.index(sheet)], ()), describe_series(sheet, sheets)


def _find_column(names: Sequence[str], patterns: Sequence[str]) -> str | None:
    """Return the first name that matches the earliest matching pattern."""
    normalized_names = list(map(normalize_column_name, names))
    for pattern in map(re.compile, patterns):
        for name, normalized_name in zip(names, normalized_names, strict=True):
            if pattern.fullmatch(normalized_name):
                return name
    return None


def _has_time_column(cells: Sequence[str]) -> bool:
    return bool(_find_column(cells, [*SECONDS_PER_UNIT, *FRAME_PATTERNS]))


def _has_neuron(cells: Sequence[str]) -> bool:
    columns, dropped = identify_neurons(cells)
    return bool(columns) or drop_reasons.REPEATED_LABEL in dropped.values()


def _is_header_row(cells: Sequence[str]) -> bool:
    """Return whether the cells are non-numeric, or are column numbers from 0 or 1."""
    names = [cell.strip() for cell in cells if cell.strip().lower() not in MISSING_VALUES]
    is_numbered = any(
        names == [str(index + base) for index in range(len(names))] for base in (0, 1)
    )
    return len(names) > 1 and (is_numbered or not any(map(STARTS_AS_NUMBER.match, names)))


def _is_numeric_row(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if cell.lower() not in MISSING_VALUES]
    return len(cells) > 1 and bool(values) and all(map(STARTS_AS_NUMBER.match, values))


def _add_generated_header(table: Table) -> Table:
    return replace(
        table,
        columns=[f"{UNNAMED_PREFIX}{index + 1}" for index in range(len(table.columns))],
        header_line=table.header_line - 1,
        body=None if table.body is None else [table.columns, *table.body],
    )


def _convert_to_seconds(
    column: np.ndarray, time_column: str | None, options: ReadOptions, file_name: str
) -> np.ndarray:
    if time_column is None:
        return options.compute_times(np.arange(len(column)), file_name)
    for pattern, unit in SECONDS_PER_UNIT.items():
        if _find_column([time_column], [pattern]):
            return column * unit
    return options.compute_times(column, file_name)


def _pivot_samples(
    time: np.ndarray, values: np.ndarray, codes: np.ndarray, labels: list[str], file_name: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Convert a long table to times, (T, N) traces and labels. `codes` index `labels`."""
    times, frames = np.unique(time, return_inverse=True)
    unique_codes, columns = np.unique(codes, return_inverse=True)
    column_labels = [labels[code] for code in unique_codes]
    check_size(file_name, (len(times), len(column_labels)))
    repeated_cells = np.flatnonzero(np.bincount(frames * len(column_labels) + columns) > 1)
    if len(repeated_cells):
        frame, column = divmod(repeated_cells[0], len(column_labels))
        raise WormbenchError(
            f"{file_name} has several values for {format_name_list([column_labels[column]])} at "
            f"{times[frame]:g} s. Keep one, or identify the animals in a column named animal."
        )
    traces = np.full((len(times), len(column_labels)), np.nan)
    traces[frames, columns] = values
    return times, traces, column_labels


def _deduplicate_samples(samples: np.ndarray) -> np.ndarray:
    """Keep one finite sample per time, since a long table repeats it for every neuron."""
    samples = samples[np.isfinite(samples).all(axis=1)]
    return samples[np.unique(samples[:, 0], return_index=True)[1]]
