"""Draw figures, and render them as SVG or PDF. Inline SVG uses the page's text colour."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from wormbench.atlas import anatomy
from wormbench.core.stats import Comparison, Score
from wormbench.errors import WormbenchError
from wormbench.io.files import atomic_writer
from wormbench.io.outputs import FIGURE

TEXT_COLOUR = "#010203"  # a placeholder that `to_inline_svg` replaces
GREY = "#8a929c"
BLUE = "#2b7bd6"
ORANGE = "#d9690a"
VERDICT_COLOURS = {"better": BLUE, "tied": GREY, "too few": GREY, "worse": ORANGE}
DIVERGING_COLOURMAP = LinearSegmentedColormap.from_list("gain", [ORANGE, "#eeeeee", BLUE], N=33)

WIDTH_INCHES = 8
LONG_LABEL_LENGTH = 25
# A difference this many times the median would compress the rest, so it is drawn at the edge.
OUTLIER_FACTOR = 20

MICRONS_PER_ATLAS_UNIT = 100
HEAD_END_POSITION = -2.3  # along the body, in atlas units
MAX_ANNOTATED_NEURONS = 12


def create_axes(height: float, xlabel: str, ylabel: str = "") -> Axes:
    axes = Figure(figsize=(WIDTH_INCHES, height), layout="constrained").add_subplot()
    axes.set_xlabel(xlabel, color=TEXT_COLOUR)
    axes.set_ylabel(ylabel, color=TEXT_COLOUR)
    axes.tick_params(colors=TEXT_COLOUR, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    return axes


def label_rows(axes: Axes, labels: list[str]) -> None:
    """Label the y positions 0, 1, ... from top to bottom."""
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def draw_forest_plot(comparisons: Mapping[str, Comparison], measure: str) -> Axes:
    """Draw paired differences with their intervals, one row for each."""
    axes = create_axes(
        0.8 + 0.3 * len(comparisons), f"Difference in {measure}, with its 95% interval"
    )
    magnitudes = [abs(comparison.mean) for comparison in comparisons.values()]
    limit = OUTLIER_FACTOR * max(float(np.median(magnitudes)), 0.015)
    for row, comparison in enumerate(comparisons.values()):
        colour = VERDICT_COLOURS[comparison.verdict]
        if abs(comparison.mean) < limit or min(magnitudes) >= limit:
            axes.plot(comparison.ci or [np.nan] * 2, [row, row], color=colour, linewidth=2)
            axes.plot(comparison.mean, row, "o", color=colour, markersize=5)
        else:
            _annotate_outlier(axes, row, comparison.mean, colour)
    axes.axvline(0, color=GREY, linewidth=1, linestyle=":")
    label_rows(axes, list(comparisons))
    return axes


def draw_score_plot(scores: Mapping[str, Score], measure: str) -> Axes:
    """Draw `scores` with their intervals, one row for each."""
    axes = create_axes(0.8 + 0.3 * len(scores), f"{measure}, with its 95% interval")
    for row, score in enumerate(scores.values()):
        axes.plot(score.ci or [np.nan] * 2, [row, row], color=BLUE, linewidth=2, alpha=0.5)
        axes.plot(score.mean, row, "o", color=BLUE, markersize=5)
    label_rows(axes, list(scores))
    return axes


def draw_head_map(values: Mapping[str, float], label: str) -> Axes | None:
    """Draw each neuron's value at its position, in a left view of each side of the head.

    The neurons with the largest absolute values are annotated. Return None if no neuron of
    `values` is in the head.
    """
    positions = dict(zip(values, anatomy.load_positions(list(values)), strict=True))
    neurons = [neuron for neuron in values if positions[neuron][1] < HEAD_END_POSITION]
    if not neurons:
        return None
    _, x, y = MICRONS_PER_ATLAS_UNIT * np.array([positions[neuron] for neuron in neurons]).T
    panel_height = np.ptp(y) + 12
    x = x - x.min()
    y = y - y.min() + np.where(_is_on_right_side(neurons), 0, panel_height)
    head_values = np.array([values[neuron] for neuron in neurons])
    limit = np.abs(head_values).max() or 1

    axes = create_axes(6, "From nose to tail (µm), with the back up")
    style = {"cmap": DIVERGING_COLOURMAP, "vmin": -limit, "vmax": limit, "edgecolors": GREY}
    points = axes.scatter(x, y, 90, head_values, linewidths=0.5, **style)  # type: ignore[arg-type]
    for index in np.argsort(-np.abs(head_values))[:MAX_ANNOTATED_NEURONS]:
        axes.annotate(
            neurons[index],
            (x[index], y[index]),
            (6, 4),
            textcoords="offset points",
            fontsize=8,
            color=TEXT_COLOUR,
        )
    axes.axhline(panel_height - 6, color=GREY, linewidth=0.5)
    centres = [panel_height / 2 - 6, 1.5 * panel_height - 6]
    axes.set_yticks(centres, ["Right side", "Left side and midline"], rotation=90, va="center")
    axes.tick_params(axis="y", length=0)
    colourbar = axes.figure.colorbar(points, shrink=0.6)
    # The report's content security policy blocks embedded raster images.
    colourbar.solids.set_rasterized(False)  # type: ignore[union-attr]
    colourbar.set_label(label, color=TEXT_COLOUR, parse_math=False)
    colourbar.ax.tick_params(colors=TEXT_COLOUR, labelsize=9)
    return axes


def render_forest_plot(comparisons: Mapping[str, Comparison], measure: str = "R²") -> str:
    return to_inline_svg(draw_forest_plot(comparisons, measure))


def render_score_plot(scores: Mapping[str, Score], measure: str = "R²") -> str:
    return to_inline_svg(draw_score_plot(scores, measure))


def to_inline_svg(axes: Axes) -> str:
    """Return an HTML fragment with the figure, whose text inherits the page's colour."""
    document = _render_svg(axes, transparent=True)
    element = document[document.index("<svg") :].replace(TEXT_COLOUR, "currentColor")
    return f'<div class="scroll">{element}</div>'


def to_standalone_svg(axes: Axes) -> str:
    """Return a deterministic SVG document with an opaque background."""
    with rc_context({"svg.hashsalt": "wormbench"}):
        return _render_svg(axes, transparent=False)


def save_figure(axes: Axes, path: Path) -> None:
    """Write the figure as PDF or SVG, according to the suffix of `path`."""
    if path.suffix.lower() not in (".pdf", ".svg"):
        raise WormbenchError(f"The path of a figure must end in .pdf or .svg; got {path}.")
    FIGURE.check(path)
    with atomic_writer(path) as file, rc_context({"pdf.fonttype": 42}):  # journals need TrueType
        if path.suffix.lower() == ".svg":
            file.write(to_standalone_svg(axes).encode())
        else:
            _add_legend(axes)
            axes.figure.savefig(file, format="pdf", metadata={"CreationDate": None})  # type: ignore[union-attr]


def _annotate_outlier(axes: Axes, row: int, value: float, colour: str) -> None:
    """Write `value` with an arrow at the edge of the axes that it lies beyond."""
    style: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "color": colour}
    if value > 0:
        axes.text(1, row, f"{value:+.3g} →", va="center", ha="right", **style)
    else:
        axes.text(0, row, f"← {value:+.3g}", va="center", ha="left", **style)


def _is_on_right_side(neurons: list[str]) -> list[bool]:
    """Return whether each neuron is the right member of a bilateral pair."""
    all_neurons = sorted(anatomy.get_neuron_names())
    has_partner = anatomy.find_mirror_pairs(all_neurons).any(axis=1)
    paired_neurons = set(np.array(all_neurons)[has_partner])
    return [neuron in paired_neurons and neuron.endswith("R") for neuron in neurons]


def _add_legend(axes: Axes) -> None:
    _, labels = axes.get_legend_handles_labels()
    if labels:
        axes.legend(
            ncols=4 if max(map(len, labels)) < LONG_LABEL_LENGTH else 2,
            frameon=False,
            labelcolor=TEXT_COLOUR,
            loc="lower left",
            bbox_to_anchor=(0, 1),
        )


def _render_svg(axes: Axes, transparent: bool) -> str:
    _add_legend(axes)
    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(buffer, format="svg", transparent=transparent, metadata=empty_metadata)  # type: ignore[union-attr]
    return buffer.getvalue()
