"""Create, reuse, list and remove run directories, and load the fits that they hold."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock, Timeout

from wormbench.core.results import Result
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, format_name_list, sanitize_text
from wormbench.io.files import PathLike, read_document, write_text
from wormbench.runner import journal
from wormbench.runner.environment import select_device
from wormbench.runner.isolation.variables import select_dependencies
from wormbench.runner.job import FIT_LOG_FILE, JOURNAL_FILE, STATE_FILE, get_runs_directory
from wormbench.runner.protocol import Arrays, ProtocolError, decode_arrays
from wormbench.runner.worker import model_loader
from wormbench.runner.worker.serialization import restore_model

FORMAT = 1
RUN_FILE = "run.json"
LOCK_FILE = ".lock"
SECONDS_PER_DAY = 86400
DIRECTORY_NAME = re.compile(r".*-[0-9a-f]{16}-\d{8}-\d{6}-[0-9a-f]{6}")
LEGACY_DIRECTORY_NAME = re.compile(r"[A-Za-z0-9-]+-[0-9a-f]{16}")  # of 0.1.0 and 0.2.0

# A void run failed a check, or mixed two versions of an input.
RunStatus = Literal["unfinished", "finished", "void"]


@dataclass(frozen=True)
class RunDirectory:
    """The directory of an active run, which holds `lock` until it ends."""

    path: Path
    lock: BaseFileLock
    metadata: dict[str, Any]

    def write_status(self, status: RunStatus) -> None:
        document = {"format": FORMAT, **self.metadata, "state": status}
        write_text(self.path / RUN_FILE, json.dumps(document))


@dataclass(frozen=True)
class CachedRun:
    """The directory of an earlier run."""

    path: Path
    metadata: dict[str, Any]  # its run.json

    def find_fit_directory(self, fit_name: str) -> str | None:
        if fit_name not in list_fit_names(self.path):
            return None
        return str(self.path.resolve() / fit_name)

    def read_state(self, fit_name: str) -> Arrays | None:
        """Return the saved model state of one fit, or None if the run has no such fit."""
        if fit_name not in list_fit_names(self.path):
            return None
        path = self.path / fit_name / STATE_FILE
        try:
            return decode_arrays(path.read_bytes())
        except ProtocolError:
            raise WormbenchError(f"{path} is damaged.") from None


@dataclass(frozen=True)
class RunSummary:
    """One row of `runs list`. The fields are its JSON keys."""

    name: str
    task: str
    model: str
    state: str  # a `RunStatus`, "running" or "unknown"
    fits: int
    bytes: int
    days: float  # since it was last used


def acquire_directory(
    model_name: str,
    cache_key: str,
    metadata: dict[str, Any],
    source: str,
    reusable_statuses: tuple[RunStatus, ...],
    log_message: Callable[[str], None],
) -> RunDirectory:
    """Lock an idle directory with the same `cache_key` and unchanged inputs, or else a new one."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", model_name)[:40]
    prefix = get_runs_directory() / f"{slug}-{cache_key[:16]}"
    environment = metadata["environment"]
    for path in _list_earlier_runs(prefix, environment) if reusable_statuses else ():
        lock = FileLock(path / LOCK_FILE, timeout=0)
        with suppress(Timeout):
            lock.acquire()
            if _read_metadata_or_empty(path).get("state") in reusable_statuses:
                changed_input = _find_changed_input(path, environment, source)
                if not changed_input:
                    return RunDirectory(path, lock, metadata)
                log_message(
                    f"{changed_input} has changed, so the work in {path.name} is not reused."
                )
            lock.release()
    path = Path(f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    path.mkdir(parents=True)
    lock = FileLock(path / LOCK_FILE)
    lock.acquire()
    return RunDirectory(path, lock, metadata)


def find_run(run: Result | PathLike, seed: int | None = None) -> CachedRun:
    """Locate a run from its result, its result file, its directory, or that directory's name."""
    if not isinstance(run, Result) and Path(run).is_file():
        run = Result.load(run)
    if isinstance(run, Result):
        path = get_runs_directory() / Path(_get_run_name(run, seed)).name
    else:
        path = Path(run) if Path(run).is_dir() else get_runs_directory() / run
    if _is_legacy_directory(path):
        raise WormbenchError(
            f"{sanitize_text(path)} is from a release before 0.3.0, which did not record the "
            "model's code and settings, so its fits cannot be loaded. Run the model again."
        )
    if not (path / RUN_FILE).is_file():
        raise WormbenchError(
            f"There is no run in {sanitize_text(path)}. It may have been pruned, or made on "
            "another machine. See: wormbench runs list"
        )
    metadata = _read_metadata(path)
    stored_seed = metadata["model"]["seed"]
    if seed not in (None, stored_seed):
        raise WormbenchError(f"{path.name} has seed {stored_seed}, not {seed}.")
    return CachedRun(path, metadata)


def list_fit_names(run_directory: Path) -> list[str]:
    """Return the names of the fits that have a saved model state."""
    return sorted(path.parent.name for path in run_directory.glob(f"*/{STATE_FILE}"))


def load_model(result: Result | PathLike, fold: int = 0, seed: int | None = None) -> Any:
    """Return the model that a run fitted for one fold, ready for `predict` or `step`.

    This executes the code in the run's directory, so load only runs that you trust.

    Args:
        result: The return value of `run`, its saved file, or the run's directory.
        fold: The fold whose model to load. A task without folds has only one model.
        seed: The seed whose model to load, if the result has several. By default, the first.
    """
    cached_run = find_run(result, seed)
    fields = cached_run.metadata["model"]
    if cached_run.metadata.get("trained_on", {}).get("image", True):
        raise WormbenchError(
            "That model ran in a container, and its state is loaded only there. Its arrays are in "
            f"{cached_run.path}."
        )
    fit_names = list_fit_names(cached_run.path)
    has_folds = find_task(fields["task"]).metadata.has_folds
    state = cached_run.read_state(f"fold{fold}" if has_folds or not fit_names else fit_names[0])
    if state is None:
        raise WormbenchError(
            f"{cached_run.path.name} has no fit of fold {fold}. It has "
            f"{format_name_list(fit_names, 10) or 'none'}."
        )
    with model_loader.isolate_imports(fields["model"]):
        model_class = model_loader.find_class(fields["model"], fields["task"])
        device = select_device(fields["device"])
        model = model_loader.build_model(
            model_class, fields["settings"], seed=fields["seed"], device=device
        )
        return restore_model(model, state)


def list_runs() -> list[RunSummary]:
    """Return a summary of each run directory in the cache, the oldest first."""
    summaries = []
    for path in get_runs_directory().glob("*/"):
        with suppress(FileNotFoundError):  # another process has just removed it
            if _is_run_directory(path):
                summaries.append(_summarize_run(path))
    return sorted(summaries, key=lambda summary: -summary.days)


def remove_runs(runs: Iterable[RunSummary]) -> list[RunSummary]:
    """Delete the directories of `runs`, except active ones, and return those that were deleted."""
    removed_runs = []
    for run in runs:
        path = get_runs_directory() / run.name
        with suppress(Timeout), FileLock(path / LOCK_FILE, timeout=0):
            shutil.rmtree(path)
            removed_runs.append(run)
    return removed_runs


def _read_metadata(path: Path) -> dict[str, Any]:
    return read_document(path / RUN_FILE, FORMAT, "run")


def _read_metadata_or_empty(path: Path) -> dict[str, Any]:
    try:
        return _read_metadata(path)
    except (OSError, ValueError):
        return {}


def _list_earlier_runs(prefix: Path, environment: dict[str, str]) -> list[Path]:
    """Return the runs of one key, starting with the one whose environment is the most similar."""

    def get_sort_key(path: Path) -> tuple[int, int]:
        return len(_diff_environment(path, environment)), -(path / RUN_FILE).stat().st_mtime_ns

    paths = prefix.parent.glob(f"{prefix.name}-*")
    return sorted(filter(_read_metadata_or_empty, paths), key=get_sort_key)


def _diff_environment(path: Path, environment: dict[str, str]) -> set[str]:
    """Return the names of the variables that differ between a stored run and `environment`."""
    stored_environment = _read_metadata_or_empty(path).get("environment", {})
    return {name for name, _ in stored_environment.items() ^ environment.items()}


def _find_changed_input(path: Path, environment: dict[str, str], source: str) -> str | None:
    """Name a file or variable that the run's model depends on, and that has changed since."""
    entries = []
    try:
        for journal_path in path.glob(f"*/{JOURNAL_FILE}"):
            entries += journal.read_entries(journal_path)
    except (ValueError, TypeError):
        return "Its journal"
    if names := select_dependencies(_diff_environment(path, environment), source, entries):
        return f"The environment variable {min(names)}"
    return journal.find_changed_file(entries)


def _get_run_name(result: Result, seed: int | None) -> str:
    results_by_seed = {run.provenance.seed: run for run in result.seeds or [result]}
    run_name = results_by_seed.get(seed, result).provenance.run
    if not run_name:
        raise WormbenchError(
            f"{sanitize_text(result.label)} has no fit of its own. Give the record that `run` "
            "wrote, before any merge."
        )
    return run_name


def _is_run_directory(path: Path) -> bool:
    """Return whether a run created `path`. A renamed copy or a symlink is the user's."""
    if path.is_symlink():
        return False
    return bool(DIRECTORY_NAME.fullmatch(path.name)) or _is_legacy_directory(path)


def _is_legacy_directory(path: Path) -> bool:
    """Return whether 0.1.0 or 0.2.0 created `path`. They wrote fit logs, but no run.json."""
    if not LEGACY_DIRECTORY_NAME.fullmatch(path.name) or (path / RUN_FILE).exists():
        return False
    return any(path.glob(f"*/{FIT_LOG_FILE}"))


def _summarize_run(path: Path) -> RunSummary:
    try:
        metadata = _read_metadata(path)
        task = str(metadata["model"]["task"])
        model_name = str(metadata["model"]["model"]["name"])
        status = str(metadata["state"])
        last_used_time = (path / RUN_FILE).stat().st_mtime
    except (OSError, ValueError, LookupError, TypeError):
        task = model_name = ""
        status = "unknown"
        # Taking the lock modifies the run directory, so the logs give its age if there are any.
        log_paths = list(path.glob(f"*/{FIT_LOG_FILE}")) or [path]
        last_used_time = max(log_path.stat().st_mtime for log_path in log_paths)
    try:
        with FileLock(path / LOCK_FILE, timeout=0):
            size = sum(file.lstat().st_size for file in path.rglob("*") if file.is_file())
    except Timeout:
        status = "running"
        size = 0
    age_days = (time.time() - last_used_time) / SECONDS_PER_DAY
    fit_count = len(list_fit_names(path))
    return RunSummary(path.name, task, model_name, status, fit_count, size, age_days)
