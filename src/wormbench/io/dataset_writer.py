"""Write a Hugging Face dataset repository, and keep the user's edits to its card.

The data files go in a directory named by their hash, which the card and the manifest point to.
Replacing those two switches readers over atomically, and `datasets`, whose cache ignores file
contents, gets new paths.
"""

import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from filelock import FileLock

from wormbench.errors import WormbenchError
from wormbench.io.archive import write_archive
from wormbench.io.dataset_reader import ARRAYS_FILE, CARD_FILE, CONTENT_HASH_LENGTH, DatasetKind
from wormbench.io.files import (
    atomic_writer,
    compute_digest,
    compute_file_digest,
    get_resource_path,
    write_text,
)
from wormbench.io.outputs import DATASET_MANIFEST

GENERATED_CARD_FILE = ".generated-card.md"  # the card without the user's edits
LOCK_FILE = ".lock"
STAGING_DIRECTORY = ".draft-dataset"
ROW_GROUP_BYTES = 1 << 20  # small groups let the viewer page without reading everything

FRONT_MATTER = re.compile(r"\A---\n(.*?\n)---\n", re.DOTALL)
CONFIGS_BLOCK = re.compile(r"^configs:.*\n(?:(?:- | ).*\n)*", re.MULTILINE)
# This line replaces the configs block during the merge.
CONFIGS_PLACEHOLDER = "configs:\n"
GENERATED_DESCRIPTION = re.compile(r"(.*), content [0-9a-f]{16}")
TEMPLATE_EXPRESSION = re.compile(r"\{\{.*?\}\}")
# A template line with less literal text than this would match the user's lines too.
MIN_LITERAL_LENGTH = 16


@dataclass(frozen=True)
class DatasetContent:
    name: str
    manifest: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]  # for wormbench
    tables: Iterable[tuple[str, pa.Table]]  # for `datasets`
    # Config → split → tables. A table that is in no config becomes one.
    configs: Mapping[str, Mapping[str, Sequence[str]]]
    card: str  # a template in dataset_card/
    card_values: Mapping[str, Any]


def check_destination(kind: DatasetKind, directory: Path) -> None:
    """Raise unless `directory` is absent, has no visible file, or holds a dataset of this kind."""
    manifest_path = directory / kind.manifest_file
    DATASET_MANIFEST.check_replaceable(manifest_path)
    if manifest_path.exists():
        kind.read_manifest(directory)
        _read_card(directory / CARD_FILE)
    elif directory.is_file() or any(not path.name.startswith(".") for path in directory.glob("*")):
        raise WormbenchError(
            f"{directory} holds other files and is not a wormbench dataset of this task. "
            "Choose another `out=...`."
        )


def write_dataset(kind: DatasetKind, content: DatasetContent, directory: Path) -> None:
    """Write `content` to `directory`, and delete the data files of the previous build."""
    check_destination(kind, directory)
    directory.mkdir(parents=True, exist_ok=True)
    staging_directory = directory / STAGING_DIRECTORY
    with FileLock(directory / LOCK_FILE):
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            table_digests = _write_data_files(content, staging_directory)
            table_names = list(table_digests)
            digest = compute_digest([table_digests, content.manifest], content.arrays.values())
            content_hash = digest[:CONTENT_HASH_LENGTH]
            manifest = {"format": kind.format, "content": content_hash, **content.manifest}
            template_path = get_resource_path("dataset_card") / content.card
            template = template_path.read_text(encoding="utf-8")
            generated_card = _render_card(template, content, content_hash, table_names)
            card = generated_card
            if old_card := _read_card(directory / CARD_FILE):
                base_card = _read_card(directory / GENERATED_CARD_FILE)
                card = merge_card(old_card, generated_card, base_card, template)
            index_files = {
                kind.manifest_file: json.dumps(manifest, indent=1) + "\n",
                CARD_FILE: card,
            }
            for name, text in index_files.items():
                if not (directory / name).exists():  # without a card, `datasets` infers the splits
                    write_text(directory / name, text)
            old_hash = kind.read_manifest(directory).get("content")
            content_directory = directory / "data" / content_hash
            content_directory.mkdir(parents=True, exist_ok=True)
            for file in staging_directory.iterdir():
                file.replace(content_directory / file.name)
            for name, text in {**index_files, GENERATED_CARD_FILE: generated_card}.items():
                write_text(directory / name, text)
            for subdirectory in (directory / "data").iterdir():
                if subdirectory.name == old_hash != content_hash:
                    _remove_content(subdirectory, table_names, old_card or "")
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def merge_card(edited: str, generated: str, base: str | None, template: str) -> str:
    """Apply the user's edits to `generated`. Where both change a line, keep the user's.

    Args:
        edited: The current card.
        generated: The card of the new build. Its configs replace those of earlier builds.
        base: The card that the previous build generated, or None if that was not stored.
        template: The lines of the card's templates, from which a missing `base` is inferred.
    """
    if not FRONT_MATTER.match(edited):
        edited = f"---\n{CONFIGS_PLACEHOLDER}---\n{edited}"
    old_configs = _read_configs(edited)
    new_configs = _read_configs(generated)
    edited_lines = _split_lines(edited)
    generated_lines = _split_lines(generated)
    if base is None:
        old_name = _get_dataset_name(old_configs)
        new_name = _get_dataset_name(new_configs)
        renamed_lines = [line.replace(new_name, old_name) for line in generated_lines]
        base_lines = _infer_base(edited_lines, generated_lines, renamed_lines, template)
    else:
        base_lines = _split_lines(base)
    merged = "".join(_merge_lines(base_lines, edited_lines, generated_lines))
    new_names = {config["config_name"] for config in new_configs}
    user_configs = [
        config
        for config in old_configs
        if config.get("config_name") not in new_names and not _get_dataset_name([config])
    ]
    block = yaml.safe_dump({"configs": [*new_configs, *user_configs]}, sort_keys=False)
    return merged.replace(CONFIGS_PLACEHOLDER, block, 1)


def to_list_column(matrix: np.ndarray) -> pa.Array:
    """Convert a (T, K) array to a column of T lists."""
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def build_edge_table(neurons: Sequence[str], chem: np.ndarray, gap: np.ndarray) -> pa.Table:
    """Build a table with one row for each nonzero weight of `chem` and of `gap`."""
    weights = np.array([chem, gap])
    names = np.array(neurons)
    layer, post, pre = np.nonzero(weights)
    edge_types = np.array(["chemical", "gap"])[layer]
    return pa.table(
        {"pre": names[pre], "post": names[post], "type": edge_types, "weight": weights[weights > 0]}
    )


def _read_card(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else None
    except UnicodeDecodeError:
        raise WormbenchError(
            f"{path} is not UTF-8 text, so its edits cannot be kept. Save it as UTF-8."
        ) from None


def _remove_content(directory: Path, tables: Sequence[str], card: str) -> None:
    """Delete the files of an earlier build, and `directory` unless the user added a file."""
    listed_tables = re.findall(rf"data/{re.escape(directory.name)}/([\w-]+)\.parquet", card)
    for name in (ARRAYS_FILE, *(f"{table}.parquet" for table in {*tables, *listed_tables})):
        (directory / name).unlink(missing_ok=True)
    if not any(directory.iterdir()):
        directory.rmdir()


def _write_data_files(content: DatasetContent, directory: Path) -> dict[str, str]:
    """Write the arrays and the Parquet tables. Return the digest of each table."""
    write_archive(directory / ARRAYS_FILE, content.arrays)
    table_digests = {}
    for name, table in content.tables:
        with atomic_writer(directory / f"{name}.parquet") as file:
            pq.write_table(
                table,
                file,
                row_group_size=max(1, ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1)),
                compression="zstd",
                use_dictionary=False,
                write_page_index=True,
            )
        table_digests[name] = compute_file_digest(directory / f"{name}.parquet")
    return table_digests


def _render_card(
    template: str, content: DatasetContent, content_hash: str, table_names: list[str]
) -> str:
    configured_tables = {
        table
        for splits in content.configs.values()
        for split_tables in splits.values()
        for table in split_tables
    }
    single_table_configs = {
        table: {table: [table]} for table in table_names if table not in configured_tables
    }
    configs = [
        {
            "config_name": name,
            "description": f"{content.name}, content {content_hash}",
            "data_files": [
                {
                    "split": split,
                    "path": [f"data/{content_hash}/{table}.parquet" for table in tables],
                }
                for split, tables in splits.items()
            ],
        }
        for name, splits in {**content.configs, **single_table_configs}.items()
    ]
    return jinja2.Template(template, keep_trailing_newline=True, trim_blocks=True).render(
        configs=yaml.safe_dump({"configs": configs}, sort_keys=False),
        tables=table_names,
        **content.card_values,
    )


def _read_configs(card: str) -> list[dict[str, Any]]:
    if block := CONFIGS_BLOCK.search(card):
        with suppress(yaml.YAMLError, TypeError, ValueError):
            return [dict(config) for config in yaml.safe_load(block[0])["configs"]]
    return []


def _get_dataset_name(configs: Sequence[dict[str, Any]]) -> str:
    """Return the name in the first generated config's description, or "" if there is none."""
    descriptions = (str(config.get("description")) for config in configs)
    matches = map(GENERATED_DESCRIPTION.fullmatch, descriptions)
    return next((match[1] for match in matches if match), "")


def _split_lines(card: str) -> list[str]:
    """Split `card` into lines, with a placeholder for the configs at the front matter's end."""
    metadata = FRONT_MATTER.match(card)
    assert metadata
    head = f"---\n{CONFIGS_BLOCK.sub('', metadata[1])}{CONFIGS_PLACEHOLDER}---\n"
    return [f"{line}\n" for line in (head + card[metadata.end() :]).removesuffix("\n").split("\n")]


def _infer_base(
    edited: list[str], generated: list[str], renamed: list[str], template: str
) -> list[str]:
    """Return the lines of `edited` that a build may have generated."""
    literals = (TEMPLATE_EXPRESSION.split(line) for line in template.splitlines())
    patterns = [
        re.compile(".*".join(map(re.escape, parts)) + "\n")
        for parts in literals
        if len(parts) == 1 or len("".join(parts)) >= MIN_LITERAL_LENGTH
    ]
    metadata_lines = generated[: generated.index(CONFIGS_PLACEHOLDER)]
    metadata_by_key = {line.partition(":")[0]: line for line in metadata_lines}
    base = edited[:1]
    for index, line in enumerate(edited[1:], 1):
        key = line.partition(":")[0]
        if line == base[-1] == "\n":
            continue  # it separates a paragraph of the user's
        if line in generated or line in renamed or any(regex.fullmatch(line) for regex in patterns):
            base.append(line)
        elif index < edited.index(CONFIGS_PLACEHOLDER) and key in metadata_by_key:
            base.append(metadata_by_key[key])  # the user changed this key's value
    return base[:-1] if base[-1] == "\n" else base


def _merge_lines(base: list[str], edited: list[str], generated: list[str]) -> list[str]:
    merged = []
    user_changes = _align_lines(base, edited)
    build_changes = _align_lines(base, generated)
    for index, base_line in enumerate([*base, ""]):
        user_insertions, user_line = user_changes[index]
        build_insertions, build_line = build_changes[index]
        merged += [line for line in build_insertions if line not in user_insertions]
        merged += user_insertions
        merged.append(build_line if user_line == base_line else user_line)
    return merged


def _align_lines(base: list[str], changed: list[str]) -> list[tuple[list[str], str]]:
    """Return (insertions, replacement) for each line of `base`, and for its end.

    The insertions precede the line. The replacement is "" for a deleted line.
    """
    insertions: list[list[str]] = [[] for _ in range(len(base) + 1)]
    replacements = [""] * (len(base) + 1)
    opcodes = SequenceMatcher(None, base, changed, autojunk=False).get_opcodes()
    for _, base_start, base_end, start, end in opcodes:
        paired_count = min(base_end - base_start, end - start)
        replacements[base_start : base_start + paired_count] = changed[start : start + paired_count]
        insertions[base_end] += changed[start + paired_count : end]
    return list(zip(insertions, replacements, strict=True))
