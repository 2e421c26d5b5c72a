"""Present a study as text, tables and a self-contained HTML page."""

from math import ceil
from typing import TYPE_CHECKING

import numpy as np

from wormbench import __version__
from wormbench.core.significance import ALPHA
from wormbench.core.stats import MIN_VERDICT_UNITS, RESOLUTION
from wormbench.report.conditions import build_contrast_table
from wormbench.report.tables import Table, format_benchmark_label, format_interval
from wormbench.studies.permutation_test import (
    NULL_MODELS,
    Limitation,
    Study,
    compute_required_null_count,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_NEURONS = 25
OVERFITTING_NOTE = (
    "The model did better with no edges. Extra inputs overfit a small dataset, whichever graph "
    "chooses them, and a study compares graphs of one size. To measure the gain over no edges, use "
    "`run` with `graph='none'` and with this graph."
)


def build_study_tables(study: Study) -> list[Table]:
    tables = [_build_rung_table(study)]
    if study.neurons:
        tables.append(_build_neuron_table(study))
    if study.conditions:
        title = f"Gain in {study.measure} over the rung {study.strictest_rung}, by condition"
        tables.append(build_contrast_table(study.conditions, title, "animals", len(study.animals)))
    return tables


def build_study_summary(study: Study) -> list[tuple[str, str]]:
    """Return the (label, text) pairs that accompany the tables."""
    summary = [("Graph", study.graph.description or study.graph.name)]
    if study.status:
        summary.append(("Status", study.status))
    if study.neurons:
        summary.append(("Neurons", _summarize_neuron_tests(study)))
    summary += [("Note", note) for note in study.notes]
    if study.references["none"].mean < -RESOLUTION:
        summary.append(("Note", OVERFITTING_NOTE))
    return summary


def format_conclusion(study: Study) -> str:
    name = study.graph.name
    if study.limitation:
        return f"Cannot tell: {_describe_limitation(study, study.limitation)}"
    if study.helps:
        return f"It helps: {name} beats every kind of null tried, at p ≤ {ALPHA}."
    return f"No evidence that it helps: {name} does not beat {NULL_MODELS[study.failed_rungs[0]]}."


def render_study_report(study: Study) -> str:
    from wormbench.report import plots
    from wormbench.report.html import TEMPLATES

    null_caption = (
        "Each dot is a null graph. The graph under test, in blue, beats a rung if it is to the "
        "right of nearly all of its dots."
    )
    animal_caption = f"Each animal's gain over the nulls of the rung {study.strictest_rung}."
    axes_by_caption = {
        null_caption: _plot_null_scores(study),
        animal_caption: _plot_animal_gains(study),
    }
    if study.neurons:
        caption = "The neurons with the smallest p. Those that survive the correction are blue."
        axes_by_caption[caption] = _plot_neuron_gains(study)
    return TEMPLATES.get_template("study.html").render(
        result={
            "label": f"{study.model} with {study.graph.name}",
            "benchmark": study.benchmark,
            "provenance": {"version": __version__},
        },
        summary=[("Verdict", format_conclusion(study)), *build_study_summary(study)],
        rungs={name: NULL_MODELS[name] for name in study.rungs},
        figures={caption: plots.to_inline_svg(axes) for caption, axes in axes_by_caption.items()},
        tables=build_study_tables(study),
    )


def _build_rung_table(study: Study) -> Table:
    rows = [
        [
            f"{name} ({len(rung.null_scores)})",
            f"{rung.difference.mean:+.4f}",
            format_interval(rung.difference),
            f"{rung.edges_kept:.0%}",
            f"{rung.p:.3f}",
        ]
        for name, rung in study.rungs.items()
    ]
    rows += [
        [name, f"{comparison.mean:+.4f}", format_interval(comparison), "", "no test"]
        for name, comparison in study.references.items()
    ]
    horizon_text = f" {study.horizon} frames ahead," if study.horizon else ""
    title = (
        f"{study.model} with {study.graph.name},{horizon_text} on "
        f"{format_benchmark_label(study.benchmark)}: {study.measure} {study.score.mean:.4f}"
    )
    return Table(title, ["Against", "Difference", "95% interval", "Edges kept", "p"], rows)


def _build_neuron_table(study: Study) -> Table:
    rows = [
        [
            name,
            str(test.neighbours),
            f"{test.score:.4f}",
            f"{test.gain:+.4f}",
            f"{test.p:.4f}",
            f"{test.q:.3f}",
            "helps" if test.helps else "",
        ]
        for name, test in study.neurons.items()
    ]
    columns = ["Neuron", "Neighbours", study.measure, "Gain", "p", "q", "Verdict"]
    return Table(f"By neuron, with the gain over the rung {study.strictest_rung}", columns, rows)


def _summarize_neuron_tests(study: Study) -> str:
    if not study.can_test_neurons:
        return (
            f"No neuron gets a verdict. That needs the rung {study.required_rung}, at least "
            f"{MIN_VERDICT_UNITS} animals, and a model that uses the graph and is not suspect."
        )
    test_count = len(study.neurons)
    significant_neurons = [name for name, test in study.neurons.items() if test.helps]
    summary = (
        f"The graph helps {len(significant_neurons)} of the {test_count} neurons that have "
        f"neighbours, at a false discovery rate of {ALPHA:.0%}"
    )
    if significant_neurons:
        return f"{summary}: {', '.join(significant_neurons)}."
    null_count = len(study.rungs[study.strictest_rung].null_scores)
    required_count = compute_required_null_count(test_count)
    if null_count >= required_count:
        return f"{summary}."
    return (
        f"{summary}. With {null_count} nulls, it could not have found fewer than "
        f"{ceil(required_count / (null_count + 1))}. To find a single one, use "
        f"`nulls={required_count}`."
    )


def _describe_limitation(study: Study, limitation: Limitation) -> str:
    name = study.graph.name
    match limitation:
        case "suspect":
            return (
                f"a run of {study.model} is suspect, so its scores are no evidence. See the note."
            )
        case "graph ignored":
            return (
                f"{study.model} has the same score with every graph, even with no edges, so it "
                "ignores the graph. Check that its predictions depend on train.graph."
            )
        case "too few animals":
            return (
                f"{study.references['none'].n} animals are too few for a verdict, whatever the p. "
                f"Record at least {MIN_VERDICT_UNITS}."
            )
        case "similar nulls":
            rung_name = next(key for key, rung in study.rungs.items() if rung.p > ALPHA)
            return (
                f"the nulls of the rung {rung_name} keep {study.rungs[rung_name].edges_kept:.0%} "
                f"of the edges of {name}, so they are nearly the same graph. Try a sparser graph, "
                "such as its strongest edges, or data with more neurons."
            )
        case "weak rungs":
            return (
                f"{name} beats the nulls tried, but confounds such as crosstalk between near "
                f"neurons can do that too. Add the strictest rung, {study.required_rung}."
            )


def _plot_null_scores(study: Study) -> "Axes":
    from wormbench.report import plots

    axes = plots.create_axes(1.2 + 0.5 * len(study.rungs), study.measure)
    for row, rung in enumerate(study.rungs.values()):
        _plot_strip(axes, rung.null_scores, row, plots.GREY)
        tested_score = np.mean(rung.null_scores) + rung.difference.mean
        axes.plot([tested_score] * 2, [row - 0.5, row + 0.5], color=plots.BLUE, linewidth=2)
    plots.label_rows(axes, [f"{name}, p = {test.p:.3f}" for name, test in study.rungs.items()])
    return axes


def _plot_animal_gains(study: Study) -> "Axes":
    from wormbench.report import plots

    gains_by_condition: dict[str, list[float]] = {}
    for animal in study.animals.values():
        gains_by_condition.setdefault(animal.condition or "no condition", []).append(animal.gain)
    axes = plots.create_axes(
        1 + 0.5 * len(gains_by_condition), f"Gain in {study.measure}, with the mean"
    )
    for row, gains in enumerate(gains_by_condition.values()):
        _plot_strip(axes, gains, row, plots.BLUE)
        axes.plot([np.mean(gains)] * 2, [row - 0.4, row + 0.4], color=plots.TEXT_COLOUR)
    axes.axvline(0, color=plots.GREY, linestyle=":")
    labels = list(gains_by_condition)
    plots.label_rows(axes, ["animals"] if labels == ["no condition"] else labels)
    return axes


def _plot_neuron_gains(study: Study) -> "Axes":
    from wormbench.report import plots

    tests = dict(list(study.neurons.items())[:MAX_PLOTTED_NEURONS])
    axes = plots.create_axes(0.8 + 0.22 * len(tests), f"Gain in {study.measure}")
    colours = [plots.BLUE if test.helps else plots.GREY for test in tests.values()]
    axes.barh(range(len(tests)), [test.gain for test in tests.values()], color=colours)
    plots.label_rows(axes, [f"{name}, q = {test.q:.3f}" for name, test in tests.items()])
    return axes


def _plot_strip(axes: "Axes", values: list[float], row: int, colour: str) -> None:
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(values))
    axes.plot(values, row + jitter, "o", color=colour, markersize=3.5, alpha=0.6)
