"""Read an entrant's file, run its model in containers, and list the result as `verified`.

The file is untrusted, so nothing that it names runs on the host, and it cannot name a file outside
its own directory.
"""

import re
import tomllib
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wormbench.core.task_registry import get_main_task_name
from wormbench.errors import WormbenchError, explain_missing_extras, sanitize_text
from wormbench.harness import Harness
from wormbench.io.files import check_writable
from wormbench.leaderboard.store import Entry, Leaderboard, validate_entry_metadata
from wormbench.runner.run import Run

MAX_FILE_BYTES = 64 << 10
MAX_GRAPHS = 10
BASELINE_IMAGE = "wormbench-baselines:cpu"
PINNED_IMAGE = re.compile(r"([\w.:/-]+@)?sha256:[0-9a-f]{64}")


class EntryFile(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_min_length=1)

    name: str
    description: str
    authors: str
    code: str
    pretraining: str
    model: str
    image: str | None = None
    task: str = Field(default_factory=get_main_task_name)
    graphs: list[str] = Field(default=[], max_length=MAX_GRAPHS)
    settings: dict[str, Any] = {}
    options: dict[str, Any] = {}  # task-specific, such as features


def verify_entry(
    path: Path, leaderboard: Leaderboard, data: str | None, **execution_options: Any
) -> list[Entry]:
    """Run the model of an entry file, and add one entry for each of its graphs.

    The first entry is named NAME, and the others "NAME (GRAPH)". The input is validated before
    any model runs.
    """
    entry_file = read_entry_file(path)
    directory = path.resolve().parent
    harness = Harness(entry_file.task)
    graphs: list[str | None] = [*dict.fromkeys(entry_file.graphs)] or [None]
    names = [entry_file.name, *(f"{entry_file.name} ({graph})" for graph in graphs[1:])]
    metadata = entry_file.model_dump(include={"description", "authors", "code", "pretraining"})
    for name in names:
        validate_entry_metadata(name, **metadata)
    _check_task_options(entry_file, harness)
    model = _resolve_model(entry_file.model, directory)
    runs = [
        Run(model, graph and _resolve_graph(graph, directory), entry_file.settings)
        for graph in graphs
    ]
    benchmark = harness.load(data)
    check_writable(leaderboard.directory / ".lock")
    leaderboard.check_can_add((harness.name, benchmark.identity.digest), names)

    if entry_file.image and "@" in entry_file.image:
        _pull_image(entry_file.image)
    image = entry_file.image or BASELINE_IMAGE
    results = harness.run_all(
        runs, benchmark, image=image, **entry_file.options, **execution_options
    )
    for result in results:
        if result.status != "verified":
            raise WormbenchError(
                f"{result.label} has the status {result.status}, so nothing is listed. "
                + " ".join(result.notes)
            )
    return [
        leaderboard.add(result, name, **metadata)
        for result, name in zip(results, names, strict=True)
    ]


def read_entry_file(path: Path) -> EntryFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise WormbenchError(f"{path} exceeds {MAX_FILE_BYTES >> 10} KiB, an entry file's limit.")
    try:
        entry_file = EntryFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        details = "; ".join(
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()
        )
        raise WormbenchError(f"{path} is not a valid entry file. {details}.") from None
    except (ValueError, RecursionError) as error:
        raise WormbenchError(
            f'{path} is not TOML in UTF-8: {error}. Write lines like: name = "My model"'
        ) from None
    if entry_file.image and not PINNED_IMAGE.fullmatch(entry_file.image):
        raise WormbenchError(
            "`image` must be a digest, as in REPOSITORY@sha256:..., because a tag can be moved; "
            f"got {entry_file.image[:80]!r}."
        )
    return entry_file


def _check_task_options(entry_file: EntryFile, harness: Harness) -> None:
    valid_names = {option.name for option in harness.metadata.options if option.of == "run"}
    if unknown_names := entry_file.options.keys() - valid_names:
        raise WormbenchError(
            f"An entry of {entry_file.task} has no option {min(unknown_names)!r}. "
            f"Valid options: {', '.join(sorted(valid_names)) or 'none'}."
        )


def _resolve_model(model: str, directory: Path) -> str:
    source, separator, class_name = model.rpartition(":")
    return _resolve_file_name(source, directory) + separator + class_name


def _resolve_graph(graph: str, directory: Path) -> str:
    """Resolve any file name in `graph`, as in shuffled:0:book.xlsx#sheet."""
    return ":".join(_resolve_file_name(part.strip(), directory) for part in graph.split(":"))


def _resolve_file_name(name: str, directory: Path) -> str:
    """Return the path of `name` in `directory` if it is a file name, and otherwise `name`.

    The entrant's directory is never the host's working directory. A name that matches a file in
    the working directory is resolved too, so that it cannot refer to that file.
    """
    path = directory / name.partition("#")[0]
    if set(name) & set("/\\~") or (name and path.is_symlink()):
        raise WormbenchError(
            f"{sanitize_text(name, 80)} is a path or a link. Put the file itself in the directory "
            "of the entry file."
        )
    is_file = path.is_file() or Path(path.name).is_file() or name.endswith(".py")
    return str(directory / name) if name and is_file else name


def _pull_image(image: str) -> None:
    with explain_missing_extras():
        from docker.errors import DockerException

        from wormbench.runner.sandbox.docker import connect_to_engine

    with closing(connect_to_engine()) as client:
        try:
            client.images.pull(image)
        except DockerException as error:
            raise WormbenchError(f"Could not pull {image}: {error}") from None
