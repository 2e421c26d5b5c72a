"""The commands that run models: `check`, `run`, `runs` and `image`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH, include_if
from wormbench.console.output import print_json, show_result, show_tables
from wormbench.errors import WormbenchError, format_name_list, sanitize_text
from wormbench.harness import Harness

if TYPE_CHECKING:
    from wormbench.runner.run_cache import RunSummary

graphs_option = option(
    "--graph",
    "graphs",
    multiple=True,
    help="connectome, none, complete, nearest, shuffled:SEED, another built-in graph or a file. "
    "Repeat it to compare graphs.",
)
probes_option = option(
    "--probes/--no-probes",
    default=True,
    help="Check the model for leaks. With --no-probes, the result is self-reported.",
)


def build_check_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command("check")
    @argument("model")
    @option("--data", help="Use a sample of this dataset. By default, no dataset is needed.")
    @options.make_task_options(metadata, "load", "run")
    @include_if(metadata.supports_graphs, option("--graph", help="A built-in graph, or a file."))
    @options.settings
    @option("--image", help="Run in isolated containers of this image.")
    @options.as_json
    def command(model: str, data: str | None, as_json: bool, **kwargs: Any) -> None:
        """Try a model on small data, before any long fit.

        It is fitted, saved, loaded again and checked as in a run. If its training has a fixed
        length, shorten that with --set.
        """
        from wormbench.report.terminal import render_flags

        outcomes = harness.check(model, data, **kwargs)
        if as_json:
            print_json(outcomes)
            return
        for name, outcome in outcomes.items():
            print(f"{name.capitalize():<10}{sanitize_text(render_flags(outcome))}")

    return command


def build_run_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command("run")
    @argument("model")
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load", "run", "score")
    @include_if(metadata.supports_graphs, graphs_option)
    @include_if(metadata.has_folds, options.folds)
    @option(
        "--validate",
        is_flag=True,
        help=f"For tuning: score validation {metadata.units} only.",
    )
    @option("--seeds", default=1, metavar="N", help="Run N seeds, and combine them in one result.")
    @options.settings
    @option(
        "--out",
        type=PATH,
        callback=options.check_output(None),
        help=f"Write the predictions ({metadata.prediction_suffix}) here.",
    )
    @options.result_file
    @options.report
    @options.figures
    @option(
        "--all-references",
        is_flag=True,
        help="Compare with every reference, not only the key ones.",
    )
    @include_if(metadata.has_probes, probes_option)
    @option("--debug", is_flag=True, help="Run in this process, so that breakpoint() works.")
    @option("--fits", metavar="RUN", help="Use this earlier run's weights instead of training.")
    @options.execution
    @options.as_json
    def command(
        model: str,
        data: str | None,
        settings: dict[str, Any],
        out: Path | None,
        result_file: Path | None,
        report: Path | None,
        figures: Path | None,
        figure_format: str,
        all_references: bool,
        as_json: bool,
        graphs: tuple[str, ...] = (),
        **kwargs: Any,
    ) -> None:
        """Fit a model, check it, and score it.

        MODEL is the name of a baseline, or file.py:Class, or package.module:Class.
        """
        from wormbench.runner.run import Run

        if len(graphs) > 1 and (out or result_file):
            raise WormbenchError(
                f"--out and --result require a single --graph; got {len(graphs)}. Use --json."
            )
        benchmark = harness.load(data, **harness.pop_task_options(kwargs, "load"))
        # Figures draw the predictions of a single test run. Without --out, those go to a temporary
        # file, which is written last, so that a killed run does not leave it behind.
        is_single_test_run = len(graphs) < 2 and not kwargs["validate"] and kwargs["seeds"] == 1
        figure_output = report or figures
        temporary_path = None
        predictions = None
        if figure_output and is_single_test_run:
            file_name = f".figures.{os.getpid()}{metadata.prediction_suffix}"
            temporary_path = figure_output.resolve().with_name(file_name)
            predictions = out or temporary_path
        try:
            runs = [
                Run(model, graph, settings, out or temporary_path) for graph in graphs or (None,)
            ]
            results = harness.run_all(runs, benchmark, **kwargs)
            if result_file:  # first, so that a failure below cannot lose the record
                results[0].save(result_file)
            if report:
                harness.write_report(results, report, predictions, benchmark)
            if figures:
                harness.save_figures(results, figures, figure_format, predictions, benchmark)
        finally:
            if temporary_path:
                temporary_path.unlink(missing_ok=True)
        if len(results) == 1:
            show_result(results[0], None, as_json, references="all" if all_references else "key")
        else:
            table = harness.build_comparison_table(results).to_table()
            show_tables([table], [result.to_dict() for result in results], as_json)

    return command


@click.group()
def runs() -> None:
    """List or remove the fits that earlier runs have saved."""


@runs.command("list")
@options.as_json
def list_runs(as_json: bool) -> None:
    """Show each run's directory, with its state, size and age."""
    from wormbench.io.files import get_cache_directory
    from wormbench.runner import run_cache

    _show_runs(f"Runs in {get_cache_directory() / 'runs'}", run_cache.list_runs(), as_json)


@runs.command()
@argument("names", nargs=-1)
@option(
    "--older-than",
    type=click.FloatRange(0),
    metavar="DAYS",
    help="Select runs that were last used this many days ago or earlier.",
)
@option("--unfinished", is_flag=True, help="Select runs that were interrupted or failed a check.")
@option("--all", "all_runs", is_flag=True, help="Select every run that is not in progress.")
@option("--dry-run", is_flag=True, help="Only show what would be removed.")
@options.as_json
def prune(
    names: tuple[str, ...],
    older_than: float | None,
    unfinished: bool,
    all_runs: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove the runs that meet every condition given. Result records are kept."""
    from wormbench.runner import run_cache

    if not (names or unfinished or all_runs or older_than is not None):
        raise WormbenchError("Say which runs: give names, --older-than, --unfinished or --all.")
    summaries = run_cache.list_runs()
    if unknown_names := sorted(set(names) - {run.name for run in summaries}):
        raise WormbenchError(
            f"There is no run named {format_name_list(unknown_names)}. See: wormbench runs list"
        )
    excluded_states = ("running", "finished") if unfinished else ("running",)
    selected_runs = [
        run
        for run in summaries
        if run.state not in excluded_states
        and (not names or run.name in names)
        and (older_than is None or run.days >= older_than)
    ]
    if dry_run:
        _show_runs("Would remove", selected_runs, as_json)
    else:
        _show_runs("Removed", run_cache.remove_runs(selected_runs), as_json)


@click.command()
@argument("directory", type=PATH, required=False)
@option("--tag", default="wormbench-model", help="The name of your model's image.")
@option("--cuda", is_flag=True, help="Build for NVIDIA GPUs.")
@option("--torch", help="A build of PyTorch, such as cu126 for older GPUs.")
@option("--base", help="An image with Python to start from.")
@option(
    "--wheels",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Install from this directory of wheels, offline.",
)
@option("--extra-index", help="Another package index to install from.")
@options.as_json
def image(
    directory: Path | None,
    tag: str,
    cuda: bool,
    torch: str | None,
    base: str | None,
    wheels: Path | None,
    extra_index: str | None,
    as_json: bool,
) -> None:
    """Build the baseline image, and your model's image on top of it.

    DIRECTORY contains your Dockerfile. By default, the template is built.
    """
    from wormbench.errors import explain_missing_extras
    from wormbench.io.files import get_resource_path

    with explain_missing_extras():
        from wormbench.runner.sandbox import docker

    baseline_tag, baseline_digest = docker.build_baseline_image(
        cuda, torch, base, wheels, extra_index
    )
    directory = directory or get_resource_path("docker/template")
    model_digest = docker.build_image(
        directory, tag, {"BASE_IMAGE": baseline_tag}, offline=bool(wheels)
    )
    if as_json:
        print_json({baseline_tag: baseline_digest, tag: model_digest})
    else:
        print(f"Built {baseline_tag} and {tag}. Next: wormbench run ridge --image {baseline_tag}")


def _show_runs(title: str, summaries: list["RunSummary"], as_json: bool) -> None:
    from wormbench.report.tables import Table

    rows = [
        [run.name, run.task, run.state, str(run.fits), f"{run.bytes / 1e6:.1f}", f"{run.days:.1f}"]
        for run in summaries
    ]
    total_megabytes = sum(run.bytes for run in summaries) / 1e6
    title = f"{title}: {len(summaries)}, with {total_megabytes:.1f} MB"
    table = Table(title, ["Name", "Task", "State", "Fits", "MB", "Days"], rows)
    show_tables([table], [asdict(run) for run in summaries], as_json)
