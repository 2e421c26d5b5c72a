"""An upload's rank, and its comparison with each entry of the board."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from wormbench.core.results import Result
from wormbench.core.significance import align_results, compare_results
from wormbench.core.stats import Comparison
from wormbench.errors import WormbenchError
from wormbench.leaderboard.ranking import OPERATOR_GROUP, SELF_REPORTED_GROUP, Standing
from wormbench.leaderboard.rows import LeaderboardRow
from wormbench.leaderboard.store import Entry
from wormbench.report import tables
from wormbench_space.state import TaskContext
from wormbench_space.upload_store import ScoredUpload

MAX_MODELS = 12
MAX_VARIANTS = 100
# A difference above this multiple of the median is clipped to the edge of the chart.
OUTLIER_RATIO = 8


@dataclass(frozen=True)
class ReferenceComparison:
    label: str
    comparison: Comparison  # the upload minus the reference
    entry: Entry | None = None  # None for a comparison that is part of the result record
    score: float | None = None  # the reference's, on the units that both cover


@dataclass(frozen=True, kw_only=True)
class ResultView:
    standing: Standing
    listed_entry: Entry | None
    best: ReferenceComparison | None  # among published and checked entries
    landmark: ReferenceComparison | None
    other_unit_comparisons: Mapping[str, Comparison]  # with `best`, by name of unit
    models: list[ReferenceComparison]
    variants: list[ReferenceComparison]  # folded entries, and models past MAX_MODELS

    @property
    def axis_limit(self) -> float:
        comparisons = [item.comparison for item in (*self.models, *self.variants)]
        extents = [max(map(abs, item.ci or [item.mean])) for item in comparisons]
        return 1.05 * min(max(extents), OUTLIER_RATIO * median(extents)) or 1


def build_result_view(context: TaskContext, upload: ScoredUpload) -> ResultView:
    result = upload.result
    board = context.get_board()
    listed_entry = next(
        (entry for entry in board.entries if entry.has_withdrawal_key(upload.withdrawal_key)), None
    )

    def select_rows(rows: Iterable[LeaderboardRow]) -> list[LeaderboardRow]:
        return [
            row
            for row in rows
            if row.standing.group in (OPERATOR_GROUP, SELF_REPORTED_GROUP)
            and row.standing.entry is not listed_entry
        ]

    def compare_first(rows: Iterable[LeaderboardRow]) -> ReferenceComparison | None:
        return next(iter(_compare_rows(result, list(rows)[:1])), None)

    model_rows = select_rows(board.get_rows())
    folded_rows = select_rows(row for parent in board.get_rows() for row in parent.variants)
    all_rows = [*model_rows, *folded_rows]
    landmark_name = context.reference_labels.landmark
    best = compare_first(row for row in model_rows if row.standing.group == OPERATOR_GROUP)
    landmark = compare_first(row for row in all_rows if row.standing.entry.name == landmark_name)
    other_unit_comparisons: Mapping[str, Comparison] = {}
    if best and best.entry:
        other_unit_comparisons = context.task.compare_over_other_units(result, best.entry.result)
    return ResultView(
        standing=board.ranking.get_standing(
            listed_entry or Entry(name="", description="", result=result)
        ),
        listed_entry=listed_entry,
        best=best,
        landmark=None if landmark == best else landmark,
        other_unit_comparisons=other_unit_comparisons,
        models=_compare_rows(result, model_rows[:MAX_MODELS])
        + _get_recorded_comparisons(result, all_rows),
        variants=_compare_rows(result, [*folded_rows, *model_rows[MAX_MODELS:]][:MAX_VARIANTS]),
    )


def _compare_rows(result: Result, rows: Iterable[LeaderboardRow]) -> list[ReferenceComparison]:
    comparisons = []
    for row in rows:
        entry = row.standing.entry
        try:
            comparison = compare_results(result, entry.result)
        except WormbenchError:  # the two results cover no common units
            continue
        _, reference = align_results(result, entry.result)
        comparisons.append(
            ReferenceComparison(row.label.full_name, comparison, entry, reference.score.mean)
        )
    return comparisons


def _get_recorded_comparisons(
    result: Result, rows: list[LeaderboardRow]
) -> list[ReferenceComparison]:
    """Return the record's comparisons, except with references that are on the board."""
    reference_names = {row.standing.entry.name for row in rows if not row.standing.entry.listed}
    reference_names |= {name.rpartition("/")[2] for name in reference_names}
    entry_labels = {row.label.full_name.casefold() for row in rows}
    return [
        ReferenceComparison(
            f"{name} (built in)" if name.casefold() in entry_labels else name, comparison
        )
        for name, comparison in tables.get_default_comparisons(result).items()
        if name not in reference_names
    ]
