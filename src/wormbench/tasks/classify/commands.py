"""The commands that only the classify task has."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click import option

from wormbench.console import options
from wormbench.console.options import PATH
from wormbench.console.output import print_json, show_tables
from wormbench.core.task_registry import find_task

data_option = options.make_data_option(find_task("classify").metadata)


@click.command()
@option(
    "--from",
    "source",
    default="atlas",
    help="atlas (default: no recordings), dandi, mirror or a directory of recordings.",
)
@option("--out", type=PATH, default="wormbench-classify", show_default=True)
@options.resample
@options.as_json
def build(source: str, out: Path, resample: float | None, as_json: bool) -> None:
    """Write a dataset directory with a config for each fold, and with activity from recordings."""
    from wormbench.tasks.classify import dataset
    from wormbench.worms.build.pipeline import read_recordings
    from wormbench.worms.build.report import format_dropped_labels
    from wormbench.worms.sources.recording import identify_neurons

    dataset.check_destination(out, with_activity=source != "atlas")
    recordings = [] if source == "atlas" else read_recordings(source)[0]
    activity = dataset.build_activity(recordings, resample) if recordings else None
    benchmark = dataset.save_dataset(activity, out)
    covered_counts = {
        name: len(benchmark.get_covered_neurons(name)) for name in benchmark.feature_names
    }
    dropped = {recording.animal: identify_neurons(recording.labels)[1] for recording in recordings}
    if as_json:
        summary = {"folder": str(out), "covered": covered_counts, "dropped": dropped}
        print_json(asdict(benchmark.identity) | summary)
        return
    print(f"Built classify in {out}, with {len(recordings)} recordings")
    coverage = ", ".join(f"{name} {count}" for name, count in covered_counts.items())
    print(f"Neurons covered: {coverage}")
    for line in format_dropped_labels(dropped):
        print(line)


@click.command()
@data_option
@options.as_json
def features(data: str | None, as_json: bool) -> None:
    """Show each feature's coverage, and the similarity between positions and connections."""
    from wormbench.tasks.classify.benchmark import load
    from wormbench.tasks.classify.reproduction import build_feature_tables, summarize_features

    summary = summarize_features(load(data))
    show_tables(build_feature_tables(summary), summary, as_json)


@click.command()
@data_option
@option("--trials", type=click.IntRange(0), default=30, help="Per fold (30). 0 tunes nothing.")
@option("--model", "models", multiple=True, help="Only this model's rows. May be repeated.")
@option("--out", type=PATH, help="Write the result records in this directory.")
@options.execution
@options.as_json
def reproduce(
    data: str | None, trials: int, out: Path | None, as_json: bool, **run_options: Any
) -> None:
    """Measure the full table: every model and feature, both splits, and shuffled graphs."""
    from wormbench.core.results import load_references
    from wormbench.io.outputs import RESULT
    from wormbench.tasks.classify.benchmark import load
    from wormbench.tasks.classify.reproduction import (
        build_overview_tables,
        format_record_name,
        run_full_table,
    )

    if out:
        for reference in load_references("classify").values():
            RESULT.check(out / f"{format_record_name(reference)}.json")
    results = []
    for result in run_full_table(load(data), trials, **run_options):
        results.append(result)
        if out:
            result.save(out / f"{format_record_name(result)}.json")
    show_tables(build_overview_tables(results), [result.to_dict() for result in results], as_json)


@click.command()
@options.as_json
def table(as_json: bool) -> None:
    """Print the full table from the shipped records, beside the published one."""
    from wormbench.core.results import load_references
    from wormbench.tasks.classify.reproduction import build_overview_tables

    results = list(load_references("classify").values())
    show_tables(build_overview_tables(results), [result.to_dict() for result in results], as_json)


COMMANDS = [features, reproduce, table]
DATA_COMMANDS = [build]
