"""Build the tables and figures that the findings page has for both tasks."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from wormbench.core.significance import ALPHA
from wormbench.core.stats import Comparison
from wormbench.report import plots, tables
from wormbench.report.tables import Table
from wormbench.studies.permutation_test import NULL_MODELS, Study

COLOURS = (plots.GREY, "#2ca05a", plots.ORANGE, plots.BLUE, "#8e5bd0")
RUNG_COLOURS = dict(zip(NULL_MODELS, COLOURS, strict=True))
MIN_POWER = 0.8

Trial = dict[str, Any]  # the test results of one simulation, by rung
Controls = dict[str, list[Trial]]  # by wiring strength, or "confounded"


def select_by_prefix(measurements: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the items whose key starts with `prefix`, without that prefix."""
    return {
        key.removeprefix(prefix): value
        for key, value in measurements.items()
        if key.startswith(prefix)
    }


def parse_studies(measurements: Mapping[str, Any], prefix: str) -> dict[str, Study]:
    return TypeAdapter(dict[str, Study]).validate_python(select_by_prefix(measurements, prefix))


def parse_controls(measurements: Mapping[str, Any], prefix: str) -> Controls:
    controls: Controls = {}
    for key, trial in select_by_prefix(measurements, prefix).items():
        controls.setdefault(key.partition("/")[0], []).append(trial)
    return controls


def summarize_calibration(controls: Controls) -> dict[str, Any]:
    """Return the template variables for the simulated controls."""
    confounded_trials = controls["confounded"]
    return {
        "control_table": _build_control_table(controls),
        "trial_count": len(confounded_trials),
        "min_detectable_gain": _find_min_detectable_gain(controls),
        "false_positive_rates": {
            rung: _compute_rejection_rate(confounded_trials, rung) for rung in confounded_trials[0]
        },
        "verdict_false_positive_rate": fmean(map(_is_significant_on_all_rungs, confounded_trials)),
    }


def format_with_interval(comparison: Comparison) -> str:
    return f"{comparison.mean:+.4f} ({tables.format_interval(comparison)})"


def build_network_table(studies: dict[str, Study]) -> Table:
    """Tabulate each network's `lengths` test in order of p, with Holm's correction."""
    names = sorted(studies, key=lambda name: studies[name].rungs["lengths"].p)
    rows = []
    corrected_p = 0.0
    for rank, name in enumerate(names):
        test = studies[name].rungs["lengths"]
        corrected_p = min(1, max(corrected_p, test.p * (len(names) - rank)))
        rows.append(
            [
                f"`{name}`",
                f"{studies[name].references['none'].mean:+.4f}",
                f"{test.difference.mean:+.4f}",
                f"{test.edges_kept:.0%}",
                f"{test.p:.3f}",
                f"{corrected_p:.2f}",
            ]
        )
    return Table(
        "", ["Network", "Minus no edges", "Minus its nulls", "Edges kept", "p", "Corrected p"], rows
    )


def render_null_figure(study: Study) -> str:
    axes = plots.create_axes(
        0.7 * len(study.rungs), f"R² of {study.model}; each dot is one null graph"
    )
    rng = np.random.default_rng(0)
    for row, (name, rung) in enumerate(study.rungs.items()):
        jitter = rng.uniform(-0.25, 0.25, len(rung.null_scores))
        axes.plot(rung.null_scores, row + jitter, ".", color=RUNG_COLOURS[name], markersize=4)
    nearest_score = study.score.mean - study.references["nearest"].mean
    axes.axvline(study.score.mean, color=plots.TEXT_COLOUR, label="connectome")
    axes.axvline(nearest_score, color=plots.TEXT_COLOUR, linestyle=":", label="nearest neighbours")
    plots.label_rows(axes, list(study.rungs))
    return plots.to_standalone_svg(axes)


def render_power_figure(controls: Controls) -> str:
    axes = plots.create_axes(
        3, "Strength of the wiring in simulated worms", "Share that reach p ≤ 0.05"
    )
    wired_controls = _select_wired_controls(controls)
    for rung in controls["confounded"][0]:
        axes.plot(
            list(wired_controls),
            [_compute_rejection_rate(trials, rung) for trials in wired_controls.values()],
            "o-",
            color=RUNG_COLOURS[rung],
            label=rung,
        )
    return plots.to_standalone_svg(axes)


def _is_significant_on_all_rungs(trial: Trial) -> bool:
    return all(rung["p"] <= ALPHA for rung in trial.values())


def _compute_rejection_rate(trials: list[Trial], rung: str) -> float:
    return fmean(trial[rung]["p"] <= ALPHA for trial in trials)


def _compute_mean_gain(trials: list[Trial]) -> float:
    return fmean(trial["lengths"]["gain"] for trial in trials)


def _select_wired_controls(controls: Controls) -> Controls:
    return {level: trials for level, trials in controls.items() if level != "confounded"}


def _find_min_detectable_gain(controls: Controls) -> float | None:
    """Return the smallest mean gain that the `lengths` rung detects with `MIN_POWER`, or None."""
    gains = [
        _compute_mean_gain(trials)
        for trials in _select_wired_controls(controls).values()
        if _compute_rejection_rate(trials, "lengths") >= MIN_POWER
    ]
    return min(gains, default=None)


def _build_control_table(controls: Controls) -> Table:
    rungs = list(controls["confounded"][0])
    rows = [
        [
            "0, with confounds" if level == "confounded" else f"{float(level):g}",
            f"{_compute_mean_gain(trials):+.4f}",
            *(f"{_compute_rejection_rate(trials, rung):.0%}" for rung in rungs),
            f"{fmean(trial['degrees']['interval'] == 'better' for trial in trials):.0%}",
        ]
        for level, trials in controls.items()
    ]
    return Table(
        "",
        ["Wiring", "Gain over `lengths`", *(f"`{rung}`" for rung in rungs), "Interval alone"],
        rows,
    )
