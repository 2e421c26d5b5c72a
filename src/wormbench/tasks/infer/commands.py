"""The infer task's command: `fill`."""

from pathlib import Path
from typing import Any

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH
from wormbench.console.output import show_result
from wormbench.core.task_registry import find_task


@click.command()
@argument("output_directory", type=PATH)
@options.make_data_option(find_task("infer").metadata)
@option("--animal", "animals", multiple=True, help="Write only this animal. Default: all.")
@option("--model", default="gp", show_default=True, help="Any model of this task.")
@option("--graph", help="A built-in graph, or a file. Default: connectome.")
@options.settings
@options.execution
@options.as_json
def fill(output_directory: Path, data: str | None, as_json: bool, **fill_options: Any) -> None:
    """Write inferred traces for the neurons that recordings lack, with their accuracy.

    OUTPUT_DIRECTORY must be new or empty. The accuracy is measured by hiding each recorded class
    in turn.
    """
    from wormbench.tasks.infer import imputation
    from wormbench.tasks.infer.dataset import load

    benchmark = load(data)
    result = imputation.fill(output_directory, benchmark, **fill_options)
    show_result(result, None, as_json)
    if as_json:
        return
    print(
        f"\nWrote INFERRED traces to {output_directory}. Check accuracy.csv there before using one."
    )
    print(imputation.summarize_class_scores(result))
    selected_animals = imputation.select_animals(benchmark, fill_options["animals"])
    for note in imputation.describe_excluded_traces(selected_animals):
        print(note)


COMMANDS = [fill]
