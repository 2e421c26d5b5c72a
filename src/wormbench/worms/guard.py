"""Detect whether a file that a model opens contains its test animals."""

import re
from collections.abc import Collection
from functools import partial
from mmap import ACCESS_READ, mmap
from pathlib import Path

from wormbench.core.task import FileGuard
from wormbench.io.dataset_reader import (
    find_nearby_manifest,
    has_columns,
    is_dataset_metadata,
    list_array_names,
)

MANIFEST_FILE = "wormbench.json"
MIN_ID_LENGTH = 5  # a shorter id, such as 1, can match an unrelated file name


def build_worm_file_guard(test_units: Collection[str]) -> FileGuard:
    """Return a predicate for the files that hold any of the animals in `test_units`."""
    return partial(_contains_animals, test_ids=test_units)


def _contains_animals(path: Path, test_ids: Collection[str]) -> bool:
    if not test_ids:
        return False
    if manifest := find_nearby_manifest(path, MANIFEST_FILE):
        return any(animal["id"] in test_ids for animal in manifest["animals"])
    if any(part in test_ids for name in list_array_names(path) for part in name.split("/")):
        return True
    if has_columns(path, ["animal", "fold"]):
        with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            return any(content.find(animal_id.encode()) >= 0 for animal_id in test_ids)
    long_ids = [re.escape(animal_id) for animal_id in test_ids if len(animal_id) >= MIN_ID_LENGTH]
    if long_ids and re.match(f"({'|'.join(long_ids)})($|[._-])", path.name):
        return True
    return is_dataset_metadata(path)
