"""The commands on results: `score`, `compare`, `merge`, `table`, `conditions`, `data export`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH, include_if
from wormbench.console.output import show_comparison, show_result, show_tables
from wormbench.core.significance import align_results
from wormbench.harness import Harness


def build_score_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command("score", help=f"Score a file of predictions.\n\nFILE is {metadata.submission}.")
    @argument("file", type=PATH)
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load", "score")
    @include_if(metadata.has_folds, options.partial)
    @include_if(
        metadata.breakdowns,
        option("--by", type=click.Choice(metadata.breakdowns), help="Also print this breakdown."),
    )
    @options.report
    @options.figures
    @options.result_file
    @options.as_json
    def command(
        file: Path,
        data: str | None,
        report: Path | None,
        figures: Path | None,
        figure_format: str,
        result_file: Path | None,
        as_json: bool,
        by: str | None = None,
        **kwargs: Any,
    ) -> None:
        from wormbench.leaderboard.plausibility import explain_implausible_result
        from wormbench.report.tables import build_breakdown_table

        benchmark = harness.load(data, **harness.pop_task_options(kwargs, "load"))
        result = harness.score(file, benchmark, **kwargs)
        if report:
            harness.write_report(result, report, file, benchmark)
        if figures:
            harness.save_figures(result, figures, figure_format, file, benchmark)
        breakdown_tables = [build_breakdown_table(result, by)] if by else []
        show_result(result, result_file, as_json, breakdown_tables)
        if reason := explain_implausible_result(result):
            sys.stdout.flush()  # so that the warning comes last where both streams share a file
            print(f"\nWarning: {reason}", file=sys.stderr)

    return command


def build_compare_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command(
        "compare",
        help=f"Compare two models: A minus B, on the same {metadata.units}.\n\nEach is a file of "
        "predictions, a result record (.json), or the name of a reference, as "
        "`wormbench board list` shows it.",
    )
    @argument("a")
    @argument("b")
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load")
    @include_if(metadata.has_folds, options.partial)
    @include_if(
        metadata.measures,
        option(
            "--measure",
            type=click.Choice(metadata.measures),
            help="The measure to compare on. Default: the first.",
        ),
    )
    @include_if(
        metadata.breakdowns,
        option(
            "--by",
            type=click.Choice(metadata.breakdowns),
            help="Also print the differences in this breakdown.",
        ),
    )
    @options.as_json
    def command(
        a: str,
        b: str,
        data: str | None,
        as_json: bool,
        measure: str | None = None,
        by: str | None = None,
        **kwargs: Any,
    ) -> None:
        first, second = harness.resolve_results([a, b], data, **kwargs)
        measure_name, *results, comparison = harness.compare_on_measure(first, second, measure)
        if first.partial or second.partial:  # show each score on the units of the difference
            _, *aligned, _ = harness.compare_on_measure(*align_results(first, second), measure)
            results = [
                replace(result, score=aligned_result.score)
                for result, aligned_result in zip(results, aligned, strict=True)
            ]
        show_comparison(measure_name, results[0], results[1], comparison, as_json, by)

    return command


def build_merge_command(harness: Harness) -> click.Command:
    @click.command("merge")
    @argument("files", type=PATH, nargs=-1, required=True)
    @options.partial
    @options.result_file
    @options.as_json
    def command(files: list[Path], partial: bool, result_file: Path | None, as_json: bool) -> None:
        """Merge the result records of folds that were run separately.

        The records must have the same data, code and settings.
        """
        show_result(harness.merge(files, partial), result_file, as_json)

    return command


def build_export_command(harness: Harness) -> click.Command:
    @click.command("export", help=harness.metadata.export_help)
    @argument("path", type=PATH)
    @options.make_data_option(harness.metadata)
    @options.make_task_options(harness.metadata, "load")
    def command(path: Path, data: str | None, **load_options: Any) -> None:
        files = harness.export(path, harness.load(data, **load_options))
        print(f"Wrote {' and '.join(map(str, files))}")

    return command


def build_table_command(harness: Harness, overview: click.Command | None = None) -> click.Command:
    """Build the command. Without arguments it invokes the task's `overview`, if there is one."""
    metadata = harness.metadata

    @click.command("table")
    @argument("results", nargs=-1, required=overview is None)
    @option(
        "--format",
        "output_format",
        type=click.Choice(["text", "csv", "markdown", "latex"], case_sensitive=False),
        default="text",
        help="The output format. Default: text.",
    )
    @option("--references", is_flag=True, help="Add the best references and simple baselines.")
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load")
    @include_if(metadata.has_folds, options.partial)
    @options.report
    @options.figures
    @options.as_json
    def command(
        results: tuple[str, ...],
        output_format: str,
        report: Path | None,
        figures: Path | None,
        figure_format: str,
        as_json: bool,
        **kwargs: Any,
    ) -> None:
        """Show results side by side, each with its difference from the first.

        Each is a result record (.json), the name of a reference, or a file of predictions.
        """
        if overview and not results:
            if output_format != "text" or report or figures:
                raise click.UsageError("--format, --report and --figures need RESULTS.")
            click.get_current_context().invoke(overview, as_json=as_json)
            return
        table = harness.build_comparison_table(results, **kwargs)
        if report:
            harness.write_report(table.results, report)
        if figures:
            harness.save_figures(table.results, figures, figure_format)
        if as_json or output_format == "text":
            show_tables([table.to_table()], table.to_records(), as_json)
        else:
            print(getattr(table, f"to_{output_format}")(), end="")

    if overview:
        command.epilog = f"Without RESULTS: {overview.help}"
    return command


def build_conditions_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command(
        "conditions",
        help="Compare conditions, such as genotypes, on A's score or on A minus B, and on each "
        "neuron's amplitude and score.\n\nEach is a "
        "file of predictions, a result record (.json), or the name of a reference.",
    )
    @argument("a")
    @argument("b", required=False)
    @options.control
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load")
    @options.as_json
    def command(
        a: str, b: str | None, control: str | None, data: str | None, as_json: bool, **kwargs: Any
    ) -> None:
        from wormbench.report.conditions import (
            NOT_COMPARED_NOTE,
            build_condition_table,
            build_neuron_tables,
        )

        results = harness.resolve_results([a] if b is None else [a, b], data, **kwargs)
        contrasts = harness.conditions(*results, control=control)
        condition_table = build_condition_table(results, contrasts)
        neuron_tables = build_neuron_tables(contrasts)
        if not neuron_tables:
            condition_table = replace(
                condition_table, notes=[*condition_table.notes, NOT_COMPARED_NOTE]
            )
        show_tables([condition_table, *neuron_tables], list(map(asdict, contrasts)), as_json)

    return command
