"""The forecast task's commands: `data build`, `demo`, `horizons` and `reproduce`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

from wormbench.console import options
from wormbench.console.options import PATH
from wormbench.console.output import print_json, show_tables
from wormbench.core.results import Result, load_references
from wormbench.errors import WormbenchError, sanitize_text
from wormbench.harness import Harness

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HARNESS = Harness("forecast")
DEMO_CONTROL_GRAPHS = ("none", "shuffled:0", "nearest")
# A quarter of the real data, which is enough to distinguish the graphs.
DEMO_ANIMAL_COUNT = 20
DEMO_FRAME_COUNT = 800
HORIZON_BASELINES = ("persistence", "ridge-connectome", "adaptive-connectome-fast")
HORIZON_REFERENCE_PREFIXES = ("baseline/h1", "baseline", "baseline/h16")
FITS_PER_GPU = 8  # a fit needs about 1 GB, and its probes run on the CPU meanwhile

HorizonCurves = dict[str, dict[int, Result]]  # by model, then by horizon


@click.command()
@option(
    "--from",
    "source",
    default="dandi",
    help="dandi (default), mirror, simulated, a directory of recordings or benchmark.npz.",
)
@option("--out", type=PATH, help="Default: ./wormbench, or ./wormbench-simulated.")
@option(
    "--normalise",
    type=click.Choice(["whole", "causal"]),
    default="whole",
    help="causal builds the leak-free variant, by default in ./wormbench-causal.",
)
@option("--neurons", help="official, names like AVAL,AVAR, or a file of names.")
@option("--coverage", type=float, help="Keep neurons that this fraction of the animals has (0.5).")
@option("--horizon", type=int, help="The number of frames ahead to forecast (4).")
@option("--folds", type=int, help="The number of folds (5).")
@options.resample
@option("--rate", type=float, help="Frames per second, for recordings without times.")
@option("--series", help="Which traces to read from files that hold several.")
@option("--smoothed", is_flag=True, help="Accept smoothed traces. Every result then has a note.")
@option(
    "--causal-filter",
    is_flag=True,
    help="Declare that the traces were smoothed from current and earlier frames only.",
)
@option("--name", help="The dataset's name, for its card and its results.")
@option("--seed", type=int, help="The seed of the folds, or of a simulation.")
@option("--wiring", type=float, help="Simulation: synaptic strength, 0 to 3 (1).")
@option("--animals", type=int, help="Simulation: the number of animals (38).")
@option("--frames", type=int, help="Simulation: frames per animal (1600).")
@options.as_json
def build(
    source: str, out: Path | None, normalise: str, as_json: bool, **build_options: Any
) -> None:
    """Build the dataset directory, and report whether it is the official benchmark."""
    from wormbench.report.tables import format_benchmark_label
    from wormbench.report.terminal import render_flags
    from wormbench.worms import variants
    from wormbench.worms.build import pipeline
    from wormbench.worms.build.config import BuildConfig
    from wormbench.worms.build.report import (
        format_build_summary,
        summarize_build,
        write_quality_page,
    )
    from wormbench.worms.sources.directory import list_ignored_files
    from wormbench.worms.storage import reader, writer

    default_directory = reader.DATASET_KIND.default_directory

    def resolve_output_directory(is_simulated: bool, is_causal: bool) -> Path:
        name = default_directory
        if is_simulated:
            name += "-simulated"
        if is_causal:
            name += "-causal"
        directory = out or Path(name)
        writer.check_destination(directory, is_simulated)
        return directory

    resolve_output_directory(source == "simulated", normalise == "causal")  # before any download
    config_options = {
        name: value for name, value in sorted(build_options.items()) if value is not None
    }
    simulation_names = {"wiring", "animals", "frames"}
    if source == "simulated":
        simulation_names.add("seed")
    simulation_options = {
        name: config_options.pop(name) for name in sorted(simulation_names & config_options.keys())
    }
    benchmark, series = pipeline.build_with_series(
        source, BuildConfig(**config_options), **simulation_options
    )
    if normalise == "causal":
        benchmark = variants.build_causal_variant(benchmark)
    output_directory = resolve_output_directory(benchmark.simulated, benchmark.causal)
    if not out and not benchmark.official and writer.contains_official_dataset(output_directory):
        raise WormbenchError(
            f"{output_directory} holds the official benchmark, and this build differs from it. "
            "Choose another directory with --out."
        )
    writer.save_benchmark(benchmark, output_directory)

    recordings_directory = pipeline.find_recordings_directory(source)
    ignored_files = list_ignored_files(recordings_directory) if recordings_directory else []
    summary = summarize_build(benchmark, output_directory, ignored_files, series)
    summary_lines = list(map(render_flags, format_build_summary(benchmark, summary)))
    quality_path = write_quality_page(benchmark, summary_lines, output_directory)
    if as_json:
        print_json(summary | {"quality": str(quality_path)})
        return
    heading = f"Built {format_benchmark_label(benchmark.identity)} in {output_directory}"
    for line in [heading, *summary_lines]:
        print(sanitize_text(line))
    print(f"Look at the traces, gaps and noise in {quality_path}")
    next_command = "wormbench run ridge"
    if output_directory != Path(default_directory):
        next_command += f" --data {output_directory}"
    print(f"Next: {next_command}")


@click.command()
@option(
    "--out", type=PATH, default="wormbench-demo", help="The directory for the data and the report."
)
@options.as_json
def demo(out: Path, as_json: bool) -> None:
    """Run the whole forecast job on simulated worms, offline."""
    from wormbench.io.outputs import REPORT
    from wormbench.report import html, tables, terminal
    from wormbench.runner.run import Run
    from wormbench.worms.build import pipeline
    from wormbench.worms.storage import writer

    dataset_path = out / "wormbench-simulated"
    predictions_path = out / "ridge.npz"
    report_path = out / "report.html"
    REPORT.check(report_path)
    writer.save_benchmark(
        pipeline.build_benchmark("simulated", animals=DEMO_ANIMAL_COUNT, frames=DEMO_FRAME_COUNT),
        dataset_path,
    )
    benchmark = HARNESS.load(dataset_path)
    runs = [Run("ridge", graph) for graph in DEMO_CONTROL_GRAPHS]
    runs += [Run("ridge", "connectome", out=predictions_path), Run("persistence")]
    results = HARNESS.run_all(runs, benchmark)
    connectome_result = results[len(DEMO_CONTROL_GRAPHS)]
    comparisons = {
        result.label: HARNESS.compare(connectome_result, result)
        for result in results
        if result is not connectome_result
    }
    REPORT.write_text(
        report_path, html.render_report(connectome_result, predictions_path, benchmark, comparisons)
    )
    if as_json:
        print_json([result.to_dict() for result in results])
        return
    terminal.print_table(HARNESS.build_comparison_table(results).to_table())
    title = f"{connectome_result.label} minus each other model"
    terminal.print_table(tables.build_paired_table(comparisons, title))
    print(f"\nReport: {report_path}")
    print("For the 38 real worms: wormbench data build, and then: wormbench run ridge")


@click.command()
@argument("results", nargs=-1)
@option("--out", type=PATH, help="Draw them in this .svg or .pdf file.")
@options.as_json
def horizons(results: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Plot scores against the horizon. On the official data, our baselines are added."""
    from wormbench.report import plots
    from wormbench.report.tables import Table

    curves = _build_horizon_curves([Result.load(name) for name in results])
    if out:
        plots.save_figure(_draw_horizon_curves(curves), out)
    all_horizons = _list_horizons(curves)
    rows = [
        [name, *(_format_score_cell(curve.get(horizon)) for horizon in all_horizons)]
        for name, curve in curves.items()
    ]
    table = Table("R² by frames ahead", ["Model", *map(str, all_horizons)], rows)
    document = {
        name: {
            horizon: {"score": result.score.mean, "status": result.status}
            for horizon, result in curve.items()
        }
        for name, curve in curves.items()
    }
    show_tables([table], document, as_json)


@click.command()
@options.make_data_option(HARNESS.metadata)
@options.folds
@options.settings
@option("--out", type=PATH, help="Write the seven result records in this directory.")
@options.execution
@options.as_json
def reproduce(
    data: str | None, settings: dict[str, Any], out: Path | None, as_json: bool, **run_options: Any
) -> None:
    """Train the paper's seven GNN variants, and compare them with the published table."""
    from wormbench.io.outputs import RESULT
    from wormbench.runner.run import Run
    from wormbench.tasks.forecast.report import PUBLISHED_GNN_BY_GRAPH, build_reproduction_tables

    graphs = list(PUBLISHED_GNN_BY_GRAPH)
    result_paths = []
    if out:
        result_paths = [
            RESULT.check(out / f"gnn-{graph.replace(':', '-')}.json") for graph in graphs
        ]
    runs = [Run("gnn", graph, settings) for graph in graphs]
    results = HARNESS.run_all(runs, HARNESS.load(data), jobs_per_gpu=FITS_PER_GPU, **run_options)
    for path, result in zip(result_paths, results, strict=False):
        result.save(path)
    tables = build_reproduction_tables(dict(zip(graphs, results, strict=True)))
    show_tables(tables, [result.to_dict() for result in results], as_json)


COMMANDS = [demo, horizons, reproduce]
DATA_COMMANDS = [build]


def _build_horizon_curves(results: Sequence[Result]) -> HorizonCurves:
    """Group results by model and settings. Add the baselines if they are on the same dataset."""
    references = load_references("forecast")
    baseline_names = [
        f"{prefix}/{model}" for model in HORIZON_BASELINES for prefix in HORIZON_REFERENCE_PREFIXES
    ]
    baselines = [references[name] for name in baseline_names if name in references]
    all_results = list(results)
    if all(_get_dataset_key(result) == _get_dataset_key(baselines[0]) for result in results):
        all_results = [*baselines, *results]
    curves: HorizonCurves = {}
    for result in all_results:
        if result.partial or _get_dataset_key(result) != _get_dataset_key(all_results[0]):
            fault = "is partial" if result.partial else "is on other data than the first result"
            raise WormbenchError(
                f"{result.label} {fault}. Give whole results on one dataset, which differ in the "
                "horizon."
            )
        settings = (f"{key}={value}" for key, value in result.provenance.settings.items())
        name = ", ".join([result.label, *settings])
        curves.setdefault(name, {})[_get_horizon(result)] = result
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def _get_dataset_key(result: Result) -> tuple[str, list[str]]:
    """Return a key that is equal for results on one dataset, at any horizon."""
    name = result.benchmark.name.replace(f"-h{_get_horizon(result)}", "")
    return name, sorted(result.per_unit)


def _get_horizon(result: Result) -> int:
    """Return the horizon that `result` records, or else that of its named dataset."""
    from wormbench.worms.registry import load_named_datasets

    if result.task == "forecast":
        if horizon := result.breakdown.get("overall", {}).get("all", {}).get("horizon"):
            return horizon
        for dataset in load_named_datasets().values():
            if dataset.digest == result.benchmark.digest:
                return dataset.horizon
    raise WormbenchError(f"{result.label} records no forecast horizon. Score it again.")


def _list_horizons(curves: HorizonCurves) -> list[int]:
    return sorted({horizon for curve in curves.values() for horizon in curve})


def _format_score_cell(result: Result | None) -> str:
    if not result:
        return ""
    text = f"{result.score.mean:.4f}"
    return f"{text} (suspect)" if result.status == "suspect" else text


def _draw_horizon_curves(curves: HorizonCurves) -> "Axes":
    from wormbench.report.plots import TEXT_COLOUR, create_axes

    axes = create_axes(4, "Frames ahead", "R², with its 95% interval")
    for name, curve in curves.items():
        scores = [result.score for result in curve.values()]
        label = name.replace("$", r"\$")
        (line,) = axes.plot(list(curve), [score.mean for score in scores], "o-", label=label)
        low, high = zip(*(score.ci or [score.mean] * 2 for score in scores), strict=True)
        axes.fill_between(list(curve), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    suspect_points = [
        (horizon, result.score.mean)
        for curve in curves.values()
        for horizon, result in curve.items()
        if result.status == "suspect"
    ]
    if suspect_points:
        x, y = zip(*suspect_points, strict=True)
        axes.plot(x, y, "x", color=TEXT_COLOUR, markersize=10, label="suspect")
    ticks = _list_horizons(curves)
    axes.set_xscale("log")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    return axes
