"""Read a directory of recordings."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.columns import PARQUET_SUFFIXES
from wormbench.worms.sources import flavell, randi
from wormbench.worms.sources.matlab import read_matlab
from wormbench.worms.sources.nwb import read_nwb
from wormbench.worms.sources.recording import ReadOptions, Recording, read_npz
from wormbench.worms.sources.resample import check_time_unit
from wormbench.worms.sources.sidecars import (
    TABLE_SUFFIXES,
    apply_animal_sheet,
    apply_label_table,
    is_animal_sheet,
    is_label_table,
)
from wormbench.worms.sources.table import read_table_recordings

FLAVELL_SUFFIXES = (".h5", ".hdf5")
JSON_SUFFIXES = (".json", ".json.bz2")
READERS: dict[str, Callable[[Path, ReadOptions], list[Recording]]] = {
    ".npz": lambda path, options: [read_npz(path, options)],
    **dict.fromkeys((*TABLE_SUFFIXES, *PARQUET_SUFFIXES), read_table_recordings),
    ".nwb": lambda path, options: [read_nwb(path, path.stem, options)],
    ".mat": read_matlab,
    **dict.fromkeys(JSON_SUFFIXES, lambda path, options: [flavell.read_wormwideweb(path, options)]),
    randi.TRACES_SUFFIX: lambda path, _: [randi.read_randi(path)],
}
RECORDING_SUFFIXES = (*READERS, *FLAVELL_SUFFIXES)
# In subdirectories with these names, files of the same name are sessions of one animal.
PHASE_NAMES = ("before", "during", "after", "pre", "post")


def read_directory(directory: Path, options: ReadOptions | None = None) -> list[Recording]:
    """Return one recording per session, with the labels and conditions of any sidecar tables."""
    options = options or ReadOptions()
    all_files = _list_files(directory)
    recording_files = [path for path in all_files if _get_recording_suffix(path)]
    if not recording_files:
        raise WormbenchError(
            f"{directory} holds no recordings. Give a directory of "
            f"{', '.join(RECORDING_SUFFIXES)} files."
        )
    label_tables = list(filter(is_label_table, all_files))
    read_labels = cache(flavell.read_flavell_labels)
    recordings = []
    for path in recording_files:
        suffix = _get_recording_suffix(path)
        if suffix in FLAVELL_SUFFIXES:
            entries: dict[str, Any] = read_labels(directory) | read_labels(path.parent)
            file_recordings = [flavell.read_flavell(path, entries, options)]
        else:
            file_recordings = READERS[suffix](path, options)
        candidate_tables = [
            table
            for parent in (path.parent, directory)
            for table in label_tables
            if table.parent == parent
        ]
        relative_path = path.relative_to(directory).as_posix()
        for recording in file_recordings:
            animal_id, _, session = recording.animal.partition("_ses-")
            recording = replace(recording, animal=animal_id, session=session, file=relative_path)
            check_time_unit(recording, options.rate)
            recordings.append(apply_label_table(recording, path, candidate_tables))
    if options.series and not any(recording.series for recording in recordings):
        raise WormbenchError(f"No file in {directory} has several series. Leave out `series=...`.")
    recordings = _apply_subdirectory_names(recordings)
    for path in all_files:
        if path.parent == directory and is_animal_sheet(path):
            recordings = apply_animal_sheet(recordings, path)
    _require_distinct(recordings, directory)
    return recordings


def list_ignored_files(directory: Path) -> list[str]:
    """Return the files that `read_directory` skips, such as those in unsupported formats."""
    files = _list_files(directory)
    randi_prefixes = tuple(
        f"{randi.get_animal_id(path)}_"
        for path in files
        if _get_recording_suffix(path) == randi.TRACES_SUFFIX
    )
    return [
        str(path.relative_to(directory))
        for path in files
        if not (
            _get_recording_suffix(path)
            or _is_label_file(path)
            or path.name.startswith(randi_prefixes)
        )
        and not (is_animal_sheet(path) and path.parent == directory)
    ]


def _list_files(directory: Path) -> list[Path]:
    """List `directory`, and also its subdirectories if it has no recording at the top level."""
    entries = _list_entries(directory)
    if any(map(_get_recording_suffix, entries)):
        return entries
    return [file for path in entries for file in (_list_entries(path) if path.is_dir() else [path])]


def _list_entries(directory: Path) -> list[Path]:
    """List the visible entries, and expand the `sub-*` directories of a DANDI download."""
    return sorted(
        path
        for path in (*directory.iterdir(), *directory.glob("sub-*/*"))
        if not path.name.startswith((".", "~$", "__MACOSX"))
        and not (path.is_dir() and path.name.startswith("sub-"))
    )


def _is_label_file(path: Path) -> bool:
    return flavell.is_flavell_label_file(path) or is_label_table(path)


def _get_recording_suffix(path: Path) -> str:
    """Return the matching item of RECORDING_SUFFIXES, or "" if `path` is not a recording."""
    if _is_label_file(path) or is_animal_sheet(path) or not path.is_file():
        return ""
    name = path.name.lower()
    suffix = next((suffix for suffix in RECORDING_SUFFIXES if name.endswith(suffix)), "")
    if suffix in JSON_SUFFIXES and not flavell.is_wormwideweb_recording(path):
        return ""
    return suffix


def _apply_subdirectory_names(recordings: Sequence[Recording]) -> list[Recording]:
    """Use subdirectory names as conditions, and as prefixes if the recordings' names collide."""
    parents = [Path(recording.file).parts[:-1] for recording in recordings]
    if not all(parts and not parts[0].startswith("sub-") for parts in parents):
        return list(recordings)
    names = [parts[0] for parts in parents]
    has_collision = len({recording.name.lower() for recording in recordings}) < len(recordings)
    if has_collision and all(name.lower() in PHASE_NAMES for name in names):
        return [
            replace(
                recording,
                session=f"{name}-{recording.session}" if recording.session else name,
                condition=name,
            )
            for recording, name in zip(recordings, names, strict=True)
        ]
    is_per_animal = len(set(names)) == len(names)
    return [
        replace(
            recording,
            animal=f"{name}-{recording.animal}" if has_collision else recording.animal,
            condition=None if is_per_animal else name,
        )
        for recording, name in zip(recordings, names, strict=True)
    ]


def _require_distinct(recordings: Sequence[Recording], directory: Path) -> None:
    """Raise if names repeat or differ only in case.

    A recording without a session must be its animal's only one, since it may duplicate a session.
    """
    name_counts = Counter(recording.name.lower() for recording in recordings)
    animal_counts = Counter(recording.animal.lower() for recording in recordings)
    animal_ids = {recording.animal for recording in recordings}
    spelling_counts = Counter(animal_id.lower() for animal_id in animal_ids)
    repeated_ids = set()
    for recording in recordings:
        counts = name_counts if recording.session else animal_counts
        if counts[recording.name.lower()] > 1 or spelling_counts[recording.animal.lower()] > 1:
            repeated_ids.add(recording.animal)
    if repeated_ids:
        raise WormbenchError(
            f"{directory} has several files for {format_name_list(sorted(repeated_ids))}. Keep one "
            "each, or name sessions like worm_ses-1 and worm_ses-2."
        )
