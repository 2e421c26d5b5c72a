"""Format comparisons of conditions as tables, overall and per neuron."""

from collections.abc import Sequence
from dataclasses import replace

from wormbench.core.conditions import MIN_SAMPLE_SIZE, ConditionContrast, NeuronContrast
from wormbench.core.results import Result
from wormbench.core.significance import ALPHA, GroupContrast
from wormbench.core.task_registry import find_task
from wormbench.report.tables import (
    Table,
    collect_notes,
    format_benchmark_label,
    format_interval,
    format_number,
    label_results,
)

MIN_NEURON_ROWS = 3
NEURON_COLUMNS = ["Neuron", "Measure", "Animals", "Means", "Change", "Corrected p", "Verdict"]
AMPLITUDE_NOTE = (
    "The amplitude is a trace's standard deviation before z-scoring, in the units of its file. "
    "It also depends on the indicator's expression and on the imaging."
)
NOT_COMPARED_NOTE = (
    "Neurons were not compared, and the scores say nothing about amplitude, because traces are "
    f"z-scored. That takes {MIN_SAMPLE_SIZE} animals per condition, and results on your own "
    "recordings that were built and scored with wormbench 0.5 or later."
)


def build_contrast_table(
    contrasts: Sequence[GroupContrast], title: str, units: str, unit_count: int
) -> Table:
    """Build one row for each contrast. `unit_count` includes the units that none compared."""
    rows = [
        [
            f"{contrast.group} minus {contrast.control}",
            "{} and {}".format(*contrast.sizes),
            "{:.4f} and {:.4f}".format(*contrast.means),
            f"{contrast.difference:+.4f}",
            format_interval(contrast),
            format_number(contrast.p),
            format_number(contrast.corrected_p),
            contrast.verdict,
        ]
        for contrast in contrasts
    ]
    value_columns = ["Means", "Difference", "95% interval", "p", "Corrected p", "Verdict"]
    columns = ["Conditions", units.capitalize(), *value_columns]
    return Table(title, columns, rows, _format_contrast_notes(contrasts, units, unit_count))


def build_condition_table(results: Sequence[Result], contrasts: Sequence[GroupContrast]) -> Table:
    """Build the table of contrasts on one result's score, or on the difference of two."""
    metadata = find_task(results[0].task).metadata
    models = " minus ".join(label_results(results))
    title = f"{metadata.measure} of {models}, on {format_benchmark_label(results[0].benchmark)}"
    if any(result.partial for result in results):
        title += ", PARTIAL"
    unit_count = len(results[0].per_unit.keys() & results[-1].per_unit.keys())
    table = build_contrast_table(contrasts, title, metadata.units, unit_count)
    return replace(table, notes=[*table.notes, *collect_notes(results)])


def build_neuron_tables(contrasts: Sequence[ConditionContrast]) -> list[Table]:
    """Build a table of the differing neurons for each contrast that compared neurons."""
    return [_build_neuron_table(contrast) for contrast in contrasts if contrast.neurons]


def _format_contrast_notes(
    contrasts: Sequence[GroupContrast], units: str, unit_count: int
) -> list[str]:
    notes = []
    paired = [item for item in contrasts if isinstance(item, ConditionContrast) and item.paired]
    for contrast in paired:
        notes.append(
            f"{contrast.group} minus {contrast.control} is paired, over the {contrast.sizes[0]} "
            f"{units} that have both conditions."
        )
    if any(contrast.verdict == "too few" for contrast in contrasts):
        minimum = f"6 {units} in both conditions" if paired else f"4 {units} in each condition"
        notes.append(
            f'"Too few" means that no outcome in so few {units} could reach a corrected p of '
            f"{ALPHA}. Record at least {minimum}, and more for several comparisons."
        )
    if excluded_count := unit_count - _count_compared_units(contrasts):
        notes.append(
            f"{excluded_count} of the {unit_count} {units} are left out, because they have no "
            "condition or do not fit the pairing."
        )
    return notes


def _count_compared_units(contrasts: Sequence[GroupContrast]) -> int:
    """Count each unit once. In a plain `GroupContrast`, no unit is in two conditions."""
    units: set[str] = set()
    sizes: dict[str, int] = {}
    for contrast in contrasts:
        if isinstance(contrast, ConditionContrast):
            units.update(contrast.units)
        else:
            sizes.update(zip((contrast.group, contrast.control), contrast.sizes, strict=True))
    return len(units) + sum(sizes.values())


def _build_neuron_table(contrast: ConditionContrast) -> Table:
    tests = contrast.neurons
    significant_count = sum(test.verdict in ("higher", "lower") for test in tests)
    rows = [_format_neuron_row(test) for test in tests[: max(significant_count, MIN_NEURON_ROWS)]]
    summary = (
        f"{significant_count} of {len(tests)} tests show a difference after correcting for all "
        "of them. The table has those with the lowest p."
    )
    title = f"By neuron, {contrast.group} against {contrast.control}"
    return Table(title, NEURON_COLUMNS, rows, [summary, AMPLITUDE_NOTE])


def _format_neuron_row(test: NeuronContrast) -> list[str]:
    first, second = test.means
    if test.measure == "amplitude":
        means = f"{first:.4g} and {second:.4g}"
        change = f"×{first / second:.3g}"
    else:
        means = f"{first:.4f} and {second:.4f}"
        change = f"{first - second:+.4f}"
    sizes = "{} and {}".format(*test.sizes)
    return [
        test.neuron,
        test.measure,
        sizes,
        means,
        change,
        format_number(test.corrected_p),
        test.verdict,
    ]
