"""The comparison of any two entries of a board, or of two of a visitor's results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wormbench.core.results import Result
from wormbench.core.significance import align_results, compare_results
from wormbench.errors import WormbenchError
from wormbench.leaderboard.store import Entry
from wormbench.report import tables
from wormbench_space.state import TaskContext


@dataclass(frozen=True)
class ComparisonSide:
    label: str
    entry: Entry
    aligned_result: Result  # restricted to what both sides cover


@dataclass(frozen=True)
class PairView:
    sides: Sequence[ComparisonSide] = ()
    verdicts: Sequence[str] = ()
    error: str = ""


def build_pair_view(
    context: TaskContext,
    entries: Mapping[str, Entry],
    labels: Mapping[str, str],
    keys: tuple[str, str],
) -> PairView:
    """Compare the two `entries` that `keys` select. An empty key means no selection yet."""
    if not all(keys):
        return PairView()
    if any(key not in entries for key in keys):
        return PairView(error="One of the two is not available any more. Choose another.")
    if keys[0] == keys[1]:
        return PairView(error="Choose two different ones.")
    first, second = (entries[key].result for key in keys)
    try:
        comparisons = {
            "": compare_results(first, second),
            **context.task.compare_over_other_units(first, second),
        }
    except WormbenchError as error:
        return PairView(error=str(error))
    sides = [
        ComparisonSide(labels[key], entries[key], result)
        for key, result in zip(keys, align_results(first, second), strict=True)
    ]
    first_label, second_label = (_qualify_label(side) for side in sides)
    verdicts = [
        tables.format_verdict(first_label, second_label, comparison, context.name, units)
        for units, comparison in comparisons.items()
    ]
    return PairView(sides, verdicts)


def _qualify_label(side: ComparisonSide) -> str:
    result = side.entry.result
    flags = {"suspect": result.status == "suspect", "partial": result.partial}
    qualifiers = ", ".join(name for name, applies in flags.items() if applies)
    return f"{side.label} ({qualifiers})" if qualifiers else side.label
