"""Find out which environment variables a model depends on."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from wormbench.io.files import compute_digest
from wormbench.runner import journal
from wormbench.runner.environment import PACKAGE_DIRECTORY, is_installed
from wormbench.runner.isolation.paths import is_within

# The harness or the batch system sets these for each worker or job, so they never count.
PER_JOB_VARIABLE = re.compile(
    r".*_(THREADS|VISIBLE_DEVICES|JOB_?ID)|WORMBENCH_.*|PYTORCH_NVML.*|PYTHON(PATH|IOENCODING)"
    r"|TMPDIR|HOSTNAME|PWD"
)
# These describe the machine or the terminal, and count only if the model's own code reads them.
MACHINE_VARIABLE = re.compile(
    r".*(_HOME|_PROXY|_CACHE|_CACHE_DIR|_CERT_FILE|_CA_BUNDLE)"
    r"|(SLURM|PBS|SGE|LSB|LSF|DASK|GITHUB|RUNNER|SSH|XDG|LC|LD|DYLD|HF|TERM|CONDA|JPY|JUPYTER"
    r"|PYTEST|VSCODE|NVIDIA|CUDA|SSL)(_.*)?|(MPL|PYTHON).*"
    r"|_|CI|COLORTERM|COLUMNS|DISPLAY|HOME|LANG|LANGUAGE|LINES|LOGNAME|NO_COLOR|OLDPWD|PATH"
    r"|SHELL|SHLVL|TEMP|TMP|TMUX|TZ|USER|USERNAME|USERPROFILE|VIRTUAL_ENV",
    re.IGNORECASE,
)
# No digest of a secret is stored.
SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|API_?KEY|ACCESS_KEY|SECRET|PASSWORD)(_|$)", re.I)
MAX_SEARCHED_BYTES = 4 << 20


class _ListedName(str):
    """A name from iterating over the environment, as a library does to copy all of it."""


def record_variable_reads(environment: Mapping[str, str], journal_descriptor: int) -> None:
    """Journal each variable that this process reads, with its value in `environment`."""
    recorded: set[str] = set()

    class RecordingEnviron(os._Environ):
        def __getitem__(self, name: str) -> str:
            if isinstance(name, str) and name not in recorded and _is_tracked(name):
                is_incidental = isinstance(name, _ListedName) or MACHINE_VARIABLE.fullmatch(name)
                caller = _find_caller(sys._getframe(1))
                is_model_code = not (is_installed(caller) or caller.startswith("<frozen"))
                if not is_within(caller, [PACKAGE_DIRECTORY]) and (
                    is_model_code or not is_incidental
                ):
                    recorded.add(name)
                    entry = journal.Entry("variable", name, hash_value(environment.get(name)))
                    journal.write_entries(journal_descriptor, [entry])
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            return map(_ListedName, super().__iter__())

    os.environ.__class__ = RecordingEnviron


def hash_value(value: str | None) -> str:
    return journal.ABSENT if value is None else compute_digest(value)[:16]


def hash_environment() -> dict[str, str]:
    """Return a digest of each variable's value, so that no value is stored."""
    return {str(name): hash_value(value) for name, value in os.environ.items() if _is_tracked(name)}


def select_dependencies(
    names: Iterable[str], source: str, entries: Iterable[journal.Entry]
) -> set[str]:
    """Return those of `names` that a model read, or that its `source` or files mention.

    A mention stands for the reads that cannot be observed, by native code and subprocesses.
    """
    entries = list(entries)
    names = set(names)
    selected = names & {entry.name for entry in entries if entry.kind == "variable"}
    candidates = [name for name in names - selected if not MACHINE_VARIABLE.fullmatch(name)]
    if not candidates:
        return selected
    pattern = re.compile(rb"\b(%b)\b" % b"|".join(re.escape(os.fsencode(n)) for n in candidates))
    selected.update(map(os.fsdecode, pattern.findall(source.encode(errors="replace"))))
    for path in {Path(entry.name) for entry in entries if entry.kind == "read"}:
        with suppress(OSError):
            if (
                not path.is_relative_to(PACKAGE_DIRECTORY)
                and path.stat().st_size <= MAX_SEARCHED_BYTES
            ):
                selected.update(map(os.fsdecode, pattern.findall(path.read_bytes())))
    return selected


def _is_tracked(name: str) -> bool:
    return not (PER_JOB_VARIABLE.fullmatch(name) or SECRET_VARIABLE.search(name))


def _find_caller(frame: Any) -> str:
    """Return the file of the innermost frame outside `os` and the mapping's own methods."""
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame.f_code.co_filename
