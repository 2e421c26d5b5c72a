"""The commands that share results: `board`, `serve` and `publish`."""

import gc
import sys
from collections import defaultdict
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH, include_if
from wormbench.console.output import print_json
from wormbench.core.task_registry import find_task, get_hub_name, get_main_task_name, list_tasks
from wormbench.errors import WormbenchError, format_name_list, sanitize_text
from wormbench.harness import Harness

if TYPE_CHECKING:
    from wormbench.leaderboard.store import Entry, Leaderboard

store_option = option(
    "--store", type=PATH, default="leaderboard", help="The leaderboard's directory."
)
board_filter_options = options.combine_options(
    option("--task", help="Select only this task."),
    option("--dataset", help="Select only this dataset, by its name or the start of its digest."),
)
board = click.Group("board", help="List the leaderboard's entries, and add, verify or remove them.")


@board.command()
@argument("file", type=PATH)
@option("--name", required=True, help="The entry's name, which must be unique on its board.")
@option("--description", required=True, help="A short description of the model.")
@option("--authors", help="The model's authors.")
@option("--code", metavar="URL", help="A link to the model's code.")
@option("--pretraining", help="Other data that the model was trained on, or none.")
@store_option
def add(file: Path, store: Path, **metadata: Any) -> None:
    """Add a result record (.json) that you made. It keeps its status."""
    from wormbench.core.results import Result
    from wormbench.leaderboard.store import Leaderboard

    leaderboard = Leaderboard(store)
    is_new_store = not store.exists()
    entry = leaderboard.add(Result.load(file), **metadata)
    _print_added_entries([entry], leaderboard, is_new_store)


@board.command()
@argument("file", type=PATH)
@store_option
@option("--data", help="The dataset of the entry's task. Default: as for `run`.")
@option("--jobs", type=int, help="Number of folds to run in parallel.")
@option("--memory", help="Memory limit of each container. Default: 8g.")
@option(
    "--time-limit",
    type=float,
    help="Timeout in seconds for each fit and each copy of the model. Default: 6 hours.",
)
def verify(file: Path, store: Path, data: str | None, **execution_options: Any) -> None:
    """Run the model that an entry file names, in containers, and list it."""
    from wormbench.leaderboard.store import Leaderboard
    from wormbench.leaderboard.verification import verify_entry

    leaderboard = Leaderboard(store)
    is_new_store = not store.exists()
    entries = verify_entry(file, leaderboard, data, **execution_options)
    _print_added_entries(entries, leaderboard, is_new_store)


@board.command()
@argument("name")
@store_option
@board_filter_options
def remove(name: str, store: Path, task: str | None, dataset: str | None) -> None:
    """Delete an entry."""
    from wormbench.leaderboard.store import Leaderboard

    Leaderboard(store).remove(name, lambda entry: _matches_filter(entry, task, dataset))
    print(f"Removed {name} from the store {store.resolve()}.")


@board.command("list")
@store_option
@board_filter_options
@option("--together", is_flag=True, help="Rank all entries together, in one table.")
@options.as_json
def list_entries(
    store: Path, task: str | None, dataset: str | None, together: bool, as_json: bool
) -> None:
    """Print the references and entries, for each benchmark that has any."""
    from wormbench.leaderboard.ranking import Ranking
    from wormbench.leaderboard.store import Leaderboard
    from wormbench.leaderboard.tables import (
        build_leaderboard_tables,
        format_leaderboard_json,
        load_reference_entries,
    )
    from wormbench.report import tables, terminal

    gc.disable()  # a full store is a million objects, and none is garbage
    if task:
        find_task(task)  # raises if it is unknown
    entries = []
    for task_name in [task] if task else list_tasks():
        entries += load_reference_entries(task_name)
    entries += [
        entry for entry in Leaderboard(store).read_entries() if _matches_filter(entry, task)
    ]
    entries_by_board = defaultdict(list)
    for entry in entries:
        if _matches_filter(entry, task, dataset):
            entries_by_board[entry.board].append(entry)
    if dataset and not entries_by_board:
        dataset_names = dict.fromkeys(entry.result.benchmark.name for entry in entries)
        raise WormbenchError(
            f"Nothing is listed on {dataset!r}. "
            f"Datasets with entries: {format_name_list(dataset_names, 50) or 'none'}."
        )
    standings_by_board = {
        key: Ranking(board_entries).get_standings(together)
        for key, board_entries in entries_by_board.items()
    }
    if as_json:
        print(format_leaderboard_json(chain.from_iterable(standings_by_board.values())))
        return
    for (task_name, digest), standings in standings_by_board.items():
        label = sanitize_text(tables.format_benchmark_label(standings[0].entry.result.benchmark))
        print(f"\n{task_name}: {label}, digest {sanitize_text(digest, 16)}")
        for table in build_leaderboard_tables(standings):
            terminal.print_table(table)


def build_serve_command() -> click.Command:
    harness = Harness(get_main_task_name())
    # A task's name need not be a valid parameter name.
    task_by_parameter = {
        f"task_data_{index}": name
        for index, name in enumerate(list_tasks())
        if name != harness.name
    }

    @click.command("serve")
    @option("--port", type=click.IntRange(1, 65535), default=7860, show_default=True)
    @store_option
    @options.make_data_option(harness.metadata)
    @options.make_task_options(harness.metadata, "load")
    @option(
        "--host",
        default="127.0.0.1",
        help="The address to listen on. 0.0.0.0 accepts connections from other machines.",
    )
    @options.combine_options(
        *(
            option(f"--{name}-data", parameter, help=f"The dataset of {name}.")
            for parameter, name in task_by_parameter.items()
        )
    )
    @option(
        "--operator",
        envvar="WORMBENCH_OPERATOR",
        help="A web or mailto: link at which visitors can contact you.",
    )
    @option(
        "--repository",
        envvar="WORMBENCH_REPOSITORY",
        help="The URL of the repository that takes entries as pull requests.",
    )
    def command(port: int, store: Path, data: str | None, host: str, **kwargs: Any) -> None:
        """Run the Space on this machine, to score uploads and show the leaderboard."""
        from wormbench.errors import explain_missing_extras
        from wormbench.io.files import get_resource_path

        sys.path.insert(0, str(get_resource_path("space")))
        datasets = {name: kwargs.pop(parameter) for parameter, name in task_by_parameter.items()}
        benchmarks = import_module("wormbench_space.benchmarks").load_benchmarks(
            data, datasets, **harness.pop_task_options(kwargs, "load")
        )
        with explain_missing_extras():
            server = import_module("wormbench_space.server")
        server.serve(benchmarks, store, host, port, **kwargs)

    return command


def build_publish_command(harness: Harness) -> click.Command:
    metadata = harness.metadata
    parts = ["dataset"]
    if metadata.metric_name:
        parts.append("metric")
    if metadata.is_main:
        parts.append("Space")

    @click.command("publish", help=f"Upload to the Hub: the {', the '.join(parts)}.")
    @argument("owner")
    @options.make_data_option(metadata)
    @option("--name", help=f"The dataset's name. Default: {get_hub_name(harness.name)}.")
    @option("--public", is_flag=True, help="Make the data public, even if it is not official.")
    @option("--dry-run", type=PATH, help="Only stage the repositories, in this directory.")
    @include_if(
        metadata.is_main, option("--login", is_flag=True, help="Require a Hub login for listing.")
    )
    @options.as_json
    def command(
        owner: str, data: str | None, dry_run: Path | None, as_json: bool, **stage_options: Any
    ) -> None:
        from tempfile import TemporaryDirectory

        from wormbench import hub

        with TemporaryDirectory() as temporary_directory:
            directory = dry_run or Path(temporary_directory, "staged")
            benchmark = harness.load(data)
            repositories = hub.stage_repositories(
                harness.name, benchmark, owner, directory, **stage_options
            )
            if dry_run:
                locations = [(repository, str(repository.directory)) for repository in repositories]
            else:
                locations = hub.upload_repositories(repositories, stage_options["public"])
        if as_json:
            print_json(
                {repository.directory.name: str(location) for repository, location in locations}
            )
            return
        action = "Staged" if dry_run else "Published"
        for repository, location in locations:
            visibility = "private" if repository.private else "public"
            print(f"{action} the {repository.directory.name} ({visibility}): {location}")

    return command


def _matches_filter(entry: "Entry", task: str | None, dataset: str | None = None) -> bool:
    benchmark = entry.result.benchmark
    return task in (None, entry.result.task) and (
        dataset in (None, benchmark.name) or benchmark.digest.startswith(dataset or "")
    )


def _print_added_entries(
    entries: list["Entry"], leaderboard: "Leaderboard", is_new_store: bool
) -> None:
    """Print the store's path, and why an entry has no rank if it has none."""
    from wormbench.leaderboard.plausibility import is_checked
    from wormbench.leaderboard.ranking import Ranking
    from wormbench.leaderboard.tables import load_reference_entries

    store = f"{'a new' if is_new_store else 'the'} store {leaderboard.directory.resolve()}"
    for entry in entries:
        result = entry.result
        print(f"Listed {entry.name} as {result.status}, on {result.benchmark.name}, in {store}.")
        if is_checked(result.status, result.partial):
            continue
        all_entries = [*load_reference_entries(result.task), *leaderboard.read_entries()]
        ranking = Ranking(candidate for candidate in all_entries if candidate.board == entry.board)
        if reason := ranking.explain_exclusion(result):
            print(sanitize_text(reason))
