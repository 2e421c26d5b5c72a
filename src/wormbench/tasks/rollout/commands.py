"""The `wormbench rollout data` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH
from wormbench.console.output import print_json

if TYPE_CHECKING:
    from wormbench.tasks.rollout.benchmark import Benchmark


@click.command()
@option("--from", "source", help="A wide Parquet or CSV table, or a release. Default: the Hub's.")
@option("--out", type=PATH, default="wormbench-rollout", show_default=True)
@option("--region", multiple=True, help="A column to keep. Default: all.")
@option("--chunk", type=int, help="Steps in a chunk; half are context (180).")
@option("--rate", type=float, help="Steps per second. Default: the source release's, else 30.")
@option("--simulated", is_flag=True, help="Label its scores as simulated.")
@options.as_json
def build(
    source: str | None,
    out: Path,
    region: list[str],
    chunk: int | None,
    rate: float | None,
    simulated: bool,
    as_json: bool,
) -> None:
    """Write a release: tensor, metadata, manifests, card and Croissant."""
    from wormbench.tasks.rollout import reader, writer
    from wormbench.worms.build.report import format_dropped_labels

    source = source or reader.HUB_ID
    benchmark = writer.build_release(source, out, region, chunk, rate, simulated)
    if as_json:
        dropped = {"dropped": benchmark.dropped_columns}
        print_json(asdict(benchmark.identity) | _count_contents(benchmark) | dropped)
        return
    _print_summary(benchmark, "Built")
    for line in format_dropped_labels({source: benchmark.dropped_columns}):
        print(line)


@click.command()
@argument("directory", type=PATH)
@options.as_json
def validate(directory: Path, as_json: bool) -> None:
    """Check that a release's files agree with each other."""
    from wormbench.tasks.rollout.writer import validate_release

    benchmark = validate_release(directory)
    if as_json:
        print_json(asdict(benchmark.identity) | _count_contents(benchmark))
    else:
        _print_summary(benchmark, "Valid:")


def _count_contents(benchmark: "Benchmark") -> dict[str, int]:
    return {
        "sequences": len(benchmark.tensor),
        "regions": len(benchmark.regions),
        "short windows": int(benchmark.usable.sum()),
        "chunks with gaps": int((benchmark.is_finite & ~benchmark.layout.contiguous).sum()),
        "rollout starts": int(benchmark.can_start.sum()),
        "evaluated starts": len(benchmark.starts),
    }


def _print_summary(benchmark: "Benchmark", prefix: str) -> None:
    from wormbench.report.tables import format_benchmark_label

    print(f"{prefix} {format_benchmark_label(benchmark.identity)}")
    print(", ".join(f"{name}: {count:,}" for name, count in _count_contents(benchmark).items()))


DATA_COMMANDS = [build, validate]
