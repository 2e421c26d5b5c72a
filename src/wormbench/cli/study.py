"""The commands that test graphs: `study` and `findings`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click import option

from wormbench.console import options
from wormbench.console.options import PATH
from wormbench.console.output import show_tables
from wormbench.harness import Harness
from wormbench.io.outputs import REPORT


def build_study_command(harness: Harness) -> click.Command:
    metadata = harness.metadata

    @click.command("study")
    @option("--graph", default="connectome", help="The graph to test: a built-in name or a file.")
    @option("--model", default=metadata.study_model, help="Any model that uses a graph.")
    @options.make_data_option(metadata)
    @options.make_task_options(metadata, "load")
    @option(
        "--nulls",
        type=int,
        help=f"Null graphs per rung. Default: 200 for {metadata.study_model}, otherwise 19, and "
        "more with --by neuron.",
    )
    @option(
        "--rung",
        "rungs",
        multiple=True,
        help=f"A kind of null graph: {', '.join(metadata.study_rungs)}. Default: all.",
    )
    @option(
        "--by",
        multiple=True,
        type=click.Choice(["neuron", "condition"]),
        help="Also test each neuron, or compare conditions on the graph's gain.",
    )
    @options.control
    @options.report
    @options.settings
    @options.execution
    @options.as_json
    def command(
        graph: str,
        data: str | None,
        rungs: list[str],
        report: Path | None,
        as_json: bool,
        **kwargs: Any,
    ) -> None:
        """Test whether a graph helps, by comparing it with null graphs."""
        from wormbench.report.terminal import print_message
        from wormbench.studies.report import (
            build_study_summary,
            build_study_tables,
            format_conclusion,
        )
        from wormbench.studies.study import study

        benchmark = harness.load(data, **harness.pop_task_options(kwargs, "load"))
        result = study(graph, benchmark, rungs=rungs or None, task=harness.name, **kwargs)
        if report:
            from wormbench.studies.report import render_study_report

            REPORT.write_text(report, render_study_report(result))
        document = asdict(result) | {"verdict": result.verdict}
        show_tables(build_study_tables(result), document, as_json)
        if not as_json:
            print()
            for label, text in build_study_summary(result):
                print_message(f"{label}: {text}")
            print_message(format_conclusion(result))

    return command


@click.command()
@option(
    "--out",
    type=PATH,
    default="findings",
    help="Write the page, figures and measurements in this directory.",
)
@option("--data", help="The official dataset. Default: $WORMBENCH_DATA, else ./wormbench.")
@option("--nulls", default=200, help="Null graphs per rung, on the real data.")
@option(
    "--repeats",
    type=click.IntRange(1),
    default=20,
    help="Simulations for each control. The hidden-neuron control uses half as many.",
)
def findings(out: Path, data: str | None, nulls: int, repeats: int) -> None:
    """Run every study and control, and write the findings page. It resumes if stopped."""
    import wormbench
    from wormbench.studies.findings.measurements import run_measurements
    from wormbench.studies.findings.page import check_findings_directory, write_findings

    check_findings_directory(out)
    measurements = run_measurements(wormbench.load(data), out / "measurements.json", nulls, repeats)
    print(f"Wrote {write_findings(measurements, out)}")
