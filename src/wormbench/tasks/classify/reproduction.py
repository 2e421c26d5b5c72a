"""Run and tabulate the full classify comparison and feature summary, beside published values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from wormbench.core.results import Result
from wormbench.core.significance import compare_results
from wormbench.errors import WormbenchError, format_name_list
from wormbench.report.tables import Table
from wormbench.tasks.classify import official
from wormbench.tasks.classify.benchmark import Benchmark
from wormbench.tasks.classify.official import TYPES
from wormbench.tasks.classify.report import MEASURE_LABELS
from wormbench.tasks.classify.training_set import standardised

if TYPE_CHECKING:
    from wormbench.runner.run import Run

FEATURE_MODELS = ("logreg", "trees", "mlp")
ACTIVITY_MODELS = ("lolcat", "neuprint")
GRAPH_MODELS = ("gcn", "sage", "gat", "transformer")
# The features of each column of the table, and the graph that graph models get with them.
GRAPH_BY_FEATURES = {
    "spatial": "signal-propagation",
    "connection": "signal-propagation",
    "activity": "correlation",
    "spatial+degrees": "connectome",
    "anatomy": "connectome",
}
AUTO_MODEL_FEATURES = ("spatial", "spatial+anatomy+degrees")
PUBLISHED_LOGREG_SETTINGS = {"C": 10, "form": "ovr"}

Cells = dict[tuple[str, str], str]  # (model, features) → text


def run_full_table(
    benchmark: Benchmark, trials: int, models: Collection[str] = (), **run_options: Any
) -> Iterator[Result]:
    """Yield the results of `models`, or of all models, as each column of the table finishes."""
    from wormbench.harness import Harness

    groups = list(_iter_run_groups(benchmark, trials))
    available_models = dict.fromkeys(str(run.model) for runs, _ in groups for run in runs)
    if unknown_models := set(models) - set(available_models):
        raise WormbenchError(
            f"The table has no {format_name_list(unknown_models)}. Its models are "
            f"{', '.join(available_models)}."
        )
    for runs, group_benchmark in groups:
        selected_runs = [run for run in runs if not models or run.model in models]
        if selected_runs:
            yield from Harness("classify").run_all(selected_runs, group_benchmark, **run_options)


def format_record_name(result: Result) -> str:
    """Return a name such as gcn-spatial-connectome, or auto-spatial-stratified-activity."""
    graph = result.provenance.graph
    suffix = result.benchmark.name.removeprefix("classify").removeprefix("-grouped")
    parts = [result.model, result.provenance.features, graph.name if graph else None]
    return "-".join(filter(None, parts)).replace(":", "-") + suffix


def build_overview_tables(results: Iterable[Result]) -> list[Table]:
    """Return a table for each benchmark, then the gains over shuffles, then the published table."""
    results_by_benchmark: dict[str, list[Result]] = {}
    for result in results:
        results_by_benchmark.setdefault(result.benchmark.name, []).append(result)
    tables = []
    for name, group in sorted(results_by_benchmark.items()):
        cells = {
            (result.model, result.provenance.features or ""): _format_measures(result)
            for result in group
            if not _get_source_graph(result)
        }
        tables.append(_build_grid(f"{name}: accuracy / macro F1, % ± sd over folds", cells))
    gain_cells: Cells = {}
    for group in results_by_benchmark.values():
        gain_cells |= _format_graph_gains(group)
    if gain_cells:
        title = "Accuracy on the real graph minus a shuffle, points (95% interval)"
        tables.append(_build_grid(title, gain_cells))
    published_cells = {
        (model, feature): f"{scores['accuracy']} / {scores['f1']}"
        for model, row in official.load_metadata()["published"].items()
        for feature, scores in row.items()
    }
    tables.append(_build_grid("Published by Lu et al., on other data and splits", published_cells))
    return tables


def summarize_features(benchmark: Benchmark) -> dict[str, Any]:
    """Return each feature's coverage, and the similarity between positions and connections."""
    positions = standardised(benchmark.get_feature("spatial"))
    connections = benchmark.get_feature("connection")
    is_stimulated = np.isfinite(connections).any(axis=1)
    connections = np.nan_to_num(connections)
    return {
        "features": {
            name: {
                "values": benchmark.get_feature(name).shape[1],
                "neurons": benchmark.get_covered_neurons(name),
            }
            for name in benchmark.feature_names
        },
        "similarity": {
            "all neurons": _correlate_similarities(positions, connections),
            "stimulated neurons only": _correlate_similarities(
                positions[is_stimulated], connections[is_stimulated]
            ),
            "published": official.load_metadata()["published_similarity"],
        },
    }


def build_feature_tables(summary: Mapping[str, Any]) -> list[Table]:
    """Tabulate the return value of `summarize_features`."""
    coverage_header = ["Feature", "Values", "Neurons", *map(str.capitalize, TYPES)]
    coverage_rows = []
    for name, feature in summary["features"].items():
        types = [official.get_neuron_types()[neuron] for neuron in feature["neurons"]]
        counts = [feature["values"], len(types), *map(types.count, TYPES)]
        coverage_rows.append([name, *map(str, counts)])
    similarity_rows = [[name, f"{value:.3f}"] for name, value in summary["similarity"].items()]
    return [
        Table("Coverage", coverage_header, coverage_rows),
        Table("Spatial against connection similarity", ["Pairs of", "r"], similarity_rows),
    ]


def _iter_run_groups(benchmark: Benchmark, trials: int) -> Iterator[tuple[list["Run"], Benchmark]]:
    """Yield the table's runs with their benchmark. Activity is omitted without recordings."""
    from wormbench.runner.run import Run

    def create_run(model: str, features: str, graph: str | None = None, **settings: Any) -> Run:
        return Run(model, graph, settings, options={"features": features})

    def select_available(names: Iterable[str]) -> list[str]:
        return [name for name in names if name != "activity" or benchmark.recorded_activity]

    yield [Run("logreg", settings=PUBLISHED_LOGREG_SETTINGS)], replace(benchmark, split="holdouts")
    for split in ("grouped", "stratified"):
        split_benchmark = replace(benchmark, split=split)
        auto_runs = [create_run("auto", features) for features in AUTO_MODEL_FEATURES]
        yield [Run("majority"), *auto_runs], split_benchmark
        for features in select_available(GRAPH_BY_FEATURES):
            models = list(FEATURE_MODELS)
            if features == "activity":
                models += ACTIVITY_MODELS
            graphs = [GRAPH_BY_FEATURES[features]]
            if split == "grouped":
                graphs.append(f"rewired:0:{GRAPH_BY_FEATURES[features]}")
            runs = [create_run(model, features, trials=trials) for model in models]
            for model in GRAPH_MODELS:
                runs += [create_run(model, features, graph, trials=trials) for graph in graphs]
            yield runs, split_benchmark
        # Compare each measured feature with position alone, on the neurons that it covers.
        for features in select_available(["connection", "activity"]):
            runs = [Run("majority"), create_run("auto", "spatial"), create_run("auto", features)]
            yield runs, split_benchmark.restrict_to_covered(features)


def _format_measures(result: Result) -> str:
    measures = [result.breakdown["measure"][name] for name in MEASURE_LABELS]
    return " / ".join(
        f"{100 * measure['fold_mean']:.1f} ± {100 * measure['fold_sd']:.1f}" for measure in measures
    )


def _get_source_graph(result: Result) -> str | None:
    """Return GRAPH if the result used a shuffle named NULL:SEED:GRAPH, else None."""
    parts = result.provenance.graph.name.split(":") if result.provenance.graph else []
    return parts[2] if len(parts) == 3 else None


def _format_graph_gains(results: Sequence[Result]) -> Cells:
    """Format each model's accuracy on the real graph minus its accuracy on the shuffled one."""
    results_by_label = {result.label: result for result in results}
    cells = {}
    for shuffled in filter(_get_source_graph, results):
        features = shuffled.provenance.features or ""
        real = results_by_label.get(f"{shuffled.model} ({features}, {_get_source_graph(shuffled)})")
        if real:
            gain = compare_results(real, shuffled)
            interval = " to ".join(f"{100 * bound:+.1f}" for bound in gain.ci or ())
            cells[real.model, features] = f"{100 * gain.mean:+.1f} ({interval or 'no interval'})"
    return cells


def _build_grid(title: str, cells: Cells) -> Table:
    """Return a table of models by features. Models outside the fixed order come last."""
    model_order = ["majority", "auto", "trees", *official.load_metadata()["published"]]
    models = {model for model, _ in cells}
    row_names = [model for model in dict.fromkeys(model_order) if model in models]
    row_names += sorted(models.difference(model_order))
    column_names = sorted(
        {features for _, features in cells}, key=lambda features: (features != "spatial", features)
    )
    rows = [
        [model, *(cells.get((model, features), "") for features in column_names)]
        for model in row_names
    ]
    return Table(title, ["Model", *column_names], rows)


def _correlate_similarities(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r between two features' cosine similarities, over pairs of neurons."""
    return float(np.corrcoef(_compute_cosines(first), _compute_cosines(second))[0, 1])


def _compute_cosines(rows: np.ndarray) -> np.ndarray:
    unit_rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return (unit_rows @ unit_rows.T)[np.triu_indices(len(rows), 1)]
