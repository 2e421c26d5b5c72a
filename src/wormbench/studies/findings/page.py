"""Render the findings page from the measurements and the baseline records."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
from pydantic import TypeAdapter

from wormbench.atlas.anatomy import get_neuron_class
from wormbench.core.results import Result, load_benchmark_references, load_reference
from wormbench.core.significance import compare_results
from wormbench.core.stats import Comparison, compare_paired
from wormbench.io.outputs import FIGURE, FINDINGS_PAGE
from wormbench.report.tables import Table, format_interval
from wormbench.studies.findings import components
from wormbench.studies.findings.components import format_with_interval
from wormbench.studies.permutation_test import NULL_MODELS, Study
from wormbench.studies.report import format_conclusion
from wormbench.tasks.infer.results import compare_classes
from wormbench.worms.registry import load_named_datasets

INFER_MODELS = ("gp", "linear", "gnn")
GAIN_COLUMNS = ("Gain, over animals", "Gain, over classes")
EXTREME_CLASS_COUNT = 6  # the classes listed at each end of the ranking by gain


def check_findings_directory(directory: Path) -> None:
    """Raise if `write_findings` could replace a file that it did not write."""
    FINDINGS_PAGE.check_replaceable(directory / "README.md")
    for path in directory.glob("*.svg"):
        FIGURE.check_replaceable(path)


def write_findings(measurements: dict[str, Any], output_directory: Path) -> Path:
    """Write the page and its figures to `output_directory`, and return the page's path."""
    forecast = _build_forecast_context(measurements)
    infer = _build_infer_context(measurements)
    for name, figure in (forecast["figures"] | infer["figures"]).items():
        FIGURE.write_text(output_directory / name, figure)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wormbench.report"),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "markdown": _render_markdown_table,
        "interval": format_interval,
        "with_interval": format_with_interval,
        "conclusion": format_conclusion,
        "gain": "{:+.4f}".format,
        "percent": "{:.0%}".format,
    }
    text = environment.get_template("findings.md").render(
        forecast=forecast, infer=infer, rungs=NULL_MODELS
    )
    FINDINGS_PAGE.write_text(output_directory / "README.md", text + "\n")
    return output_directory / "README.md"


def _build_forecast_context(measurements: Mapping[str, Any]) -> dict[str, Any]:
    horizon_studies = components.parse_studies(measurements, "horizon/")
    network_studies = {
        "connectome": horizon_studies["4"],
        **components.parse_studies(measurements, "network/"),
    }
    controls = components.parse_controls(measurements, "control/")
    zero_sum = components.select_by_prefix(measurements, "zero-sum/")
    causal_digest = load_named_datasets()["wormbench-causal"].digest
    causal_results = load_benchmark_references("forecast", causal_digest)
    return components.summarize_calibration(controls) | {
        "main_study": horizon_studies["4"],
        "figures": {
            "ladder.svg": components.render_null_figure(horizon_studies["4"]),
            "power.svg": components.render_power_figure(controls),
        },
        "horizon_table": _build_horizon_table(horizon_studies),
        "network_table": components.build_network_table(network_studies),
        "model_table": _build_forecast_model_table(),
        "zero_sum_gains": TypeAdapter(dict[str, Comparison]).validate_python(zero_sum),
        "causal_table": _build_causal_table(list(causal_results.values())),
        "adaptive_gain": compare_results(
            load_reference("forecast", "baseline/adaptive-none-fast"),
            load_reference("forecast", "published/gnn_none"),
        ),
    }


def _build_horizon_table(studies: dict[str, Study]) -> Table:
    rows = [["R² with the connectome", *(f"{study.score.mean:.4f}" for study in studies.values())]]
    for name in studies["4"].rungs:
        tests = [study.rungs[name] for study in studies.values()]
        cells = [f"{test.difference.mean:+.4f}, p = {test.p:.3f}" for test in tests]
        rows.append([f"minus `{name}`", *cells])
    for name in ("nearest", "none"):
        cells = [format_with_interval(study.references[name]) for study in studies.values()]
        rows.append([f"minus `{name}`", *cells])
    return Table("", ["Frames ahead", *studies], rows)


def _build_forecast_model_table() -> Table:
    rows = []
    for model, preset in (("gnn", ""), ("adaptive", "-fast")):
        graphs = ("connectome", "none", "nearest", "shuffled-0", "shuffled-1", "shuffled-2")
        connectome, none, nearest, *shuffles = (
            load_reference("forecast", f"baseline/{model}-{graph}{preset}").per_unit
            for graph in graphs
        )
        mean_shuffle = {
            animal: fmean(shuffle[animal] for shuffle in shuffles) for animal in connectome
        }
        gains = [
            format_with_interval(compare_paired(connectome, reference))
            for reference in (none, mean_shuffle, nearest)
        ]
        rows.append([f"`{model}{preset}`", f"{fmean(connectome.values()):.4f}", *gains])
    return Table(
        "", ["Model", "Connectome", "Minus no edges", "Minus three shuffles", "Minus nearest"], rows
    )


def _build_causal_table(results: list[Result]) -> Table:
    rows = []
    for result in sorted(results, key=lambda result: -result.score.mean):
        settings = [f"{key}={value}" for key, value in result.provenance.settings.items()]
        label = ", ".join([result.label, *settings])
        rows.append([label, f"{result.score.mean:.4f}", format_interval(result.score)])
    return Table("", ["Model", "R²", "95% interval"], rows)


def _build_infer_context(measurements: Mapping[str, Any]) -> dict[str, Any]:
    linear_study = components.parse_studies(measurements, "infer/linear")[""]
    gp_studies = components.parse_studies(measurements, "infer/gp/")
    network_studies = components.parse_studies(measurements, "infer/network/")
    controls = components.parse_controls(measurements, "infer/control/")
    gp_result = _load_infer_result("gp", "connectome")
    class_gains = _compute_class_gains(gp_studies["lengths"], gp_result)
    return components.summarize_calibration(controls) | {
        "main_study": linear_study,
        "gp_studies": gp_studies,
        "gp_result": gp_result,
        "gp_result_without_graph": _load_infer_result("gp", "none"),
        "class_comparison": _compare_class_gains(class_gains, gp_result),
        "figures": {"infer-ladder.svg": components.render_null_figure(linear_study)},
        "model_table": _build_infer_model_table(),
        "rung_table": _build_infer_rung_table(linear_study, gp_studies, gp_result),
        "network_table": components.build_network_table(
            {"connectome": linear_study, **network_studies}
        ),
        "class_table": _build_class_table(class_gains, gp_result),
    }


def _load_infer_result(model: str, graph: str) -> Result:
    return load_reference("infer", f"baseline/{model}-{graph}")


def _build_infer_model_table() -> Table:
    rows = []
    for model in INFER_MODELS:
        with_graph = _load_infer_result(model, "connectome")
        without_graph = _load_infer_result(model, "none")
        rows.append(
            [
                f"`{model}`",
                f"{with_graph.score.mean:.4f}",
                f"{without_graph.score.mean:.4f}",
                format_with_interval(compare_results(with_graph, without_graph)),
                format_with_interval(compare_classes(with_graph, without_graph)),
            ]
        )
    return Table("", ["Model", "With the connectome", "Position alone", *GAIN_COLUMNS], rows)


def _build_infer_rung_table(
    linear_study: Study, gp_studies: Mapping[str, Study], result: Result
) -> Table:
    study_rungs = [(linear_study, rung) for rung in linear_study.rungs]
    study_rungs += [(study, rung) for rung, study in gp_studies.items()]
    rows = []
    for study, rung in study_rungs:
        test = study.rungs[rung]
        class_gain = ""
        if study.neurons:
            class_gain = format_with_interval(
                _compare_class_gains(_compute_class_gains(study, result), result)
            )
        rows.append(
            [
                f"`{study.model}`",
                f"`{rung}` ({len(test.null_scores)})",
                format_with_interval(test.difference),
                class_gain,
                f"{test.edges_kept:.0%}",
                f"{test.p:.3f}",
            ]
        )
    return Table("", ["Model", "Nulls", *GAIN_COLUMNS, "Edges kept", "p"], rows)


def _compute_class_gains(study: Study, result: Result) -> dict[str, float]:
    """Return each class's gain over the mean null, largest first. `result` weights its neurons."""
    neurons_by_class: dict[str, list[str]] = {}
    for neuron in study.neurons:
        neurons_by_class.setdefault(get_neuron_class(neuron), []).append(neuron)
    gains = {
        class_name: fmean(
            [study.neurons[neuron].gain for neuron in neurons],
            weights=[result.breakdown["neuron"][neuron]["weight"] for neuron in neurons],
        )
        for class_name, neurons in neurons_by_class.items()
    }
    return dict(sorted(gains.items(), key=lambda item: -item[1]))


def _compare_class_gains(gains: Mapping[str, float], result: Result) -> Comparison:
    """Compare the class gains with zero, resampling classes with the weights of `result`."""
    weights = {name: row["weight"] for name, row in result.breakdown["class"].items()}
    return compare_paired(gains, dict.fromkeys(gains, 0), weights=weights)


def _build_class_table(gains: Mapping[str, float], result: Result) -> Table:
    def format_cells(name: str) -> list[str]:
        return [name, f"{result.breakdown['class'][name]['r2']:.2f}", f"{gains[name]:+.2f}"]

    class_names = list(gains)
    pairs = zip(class_names[:EXTREME_CLASS_COUNT], reversed(class_names), strict=False)
    rows = [[*format_cells(top), *format_cells(bottom)] for top, bottom in pairs]
    return Table("", ["Largest gain", "R²", "Gain", "Largest loss", "R²", "Gain"], rows)


def _render_markdown_table(table: Table) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
