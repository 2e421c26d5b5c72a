"""The rows of a board after search, filters and sorting, and their cost chart."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from wormbench.leaderboard.rows import LeaderboardRow
from wormbench.leaderboard.tables import describe_pretraining
from wormbench.report.components import Chart, Series
from wormbench_space.state import TaskContext

ROWS_PER_GROUP = 50
SORT_KEYS: dict[str, Callable[[LeaderboardRow], Any]] = {
    "rank": lambda row: row.standing.rank or 0,
    "score": lambda row: -row.standing.entry.result.score.mean,
    "wiring": lambda row: next((-gain.mean for gain in row.wiring.values()), math.inf),
    "cost": lambda row: row.standing.entry.result.provenance.seconds or math.inf,
    "name": lambda row: row.label.full_name.casefold(),
}


@dataclass(frozen=True)
class BoardQuery:
    search: str = ""
    status: str = ""
    pretrained: str = ""  # "yes", "no" or empty
    sort: str = "rank"
    together: bool = False
    unfold: bool = False
    show_all: bool = False
    first: str = ""  # the names of the two entries to compare
    second: str = ""


@dataclass(frozen=True)
class BoardView:
    query: BoardQuery
    groups: dict[str, list[LeaderboardRow]]
    omitted_count: int  # matching rows past the limit of each group
    has_entries: bool
    cost_chart: Chart | None
    sort_options = tuple(SORT_KEYS)


def build_board_view(
    context: TaskContext, query: BoardQuery, max_rows: int = ROWS_PER_GROUP
) -> BoardView:
    all_rows = context.get_board().get_rows(query.together)
    rows = [match for row in all_rows for match in _filter_row(row, query)]
    sort_key = SORT_KEYS.get(query.sort, SORT_KEYS["rank"])
    row_limit = None if query.show_all else max_rows
    groups = {
        title: sorted(group_rows, key=sort_key)[:row_limit]
        for title, group_rows in groupby(rows, lambda row: row.standing.group)
    }
    omitted_count = len(rows) - sum(map(len, groups.values()))
    cost_chart = _build_cost_chart(rows, context.metadata.measure)
    return BoardView(query, groups, omitted_count, bool(all_rows), cost_chart)


def _filter_row(parent: LeaderboardRow, query: BoardQuery) -> list[LeaderboardRow]:
    """Return the matching rows. Folded rows move to the top level if `parent` does not match."""
    folded_rows = [row for row in parent.variants if _matches_query(row, query)]
    if not _matches_query(parent, query):
        return folded_rows
    if query.unfold:
        return [replace(parent, variants=()), *folded_rows]
    return [replace(parent, variants=folded_rows)]


def _matches_query(row: LeaderboardRow, query: BoardQuery) -> bool:
    entry = row.standing.entry
    fields = (row.label.full_name, entry.name, entry.description, entry.authors, entry.user)
    text = " ".join(filter(None, fields)).casefold()
    return (
        all(term in text for term in query.search.casefold().split())
        and query.status in ("", entry.result.status)
        and query.pretrained in ("", describe_pretraining(entry).partition(":")[0])
    )


def _build_cost_chart(rows: list[LeaderboardRow], measure: str) -> Chart | None:
    points_by_device: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for row in rows:
        result = row.standing.entry.result
        if row.standing.rank and result.provenance.seconds:
            point = (result.provenance.seconds, result.score.mean, row.label.full_name)
            points_by_device[result.provenance.device or "unknown"].append(point)
    series = []
    for device, points in points_by_device.items():
        seconds, scores, labels = zip(*points, strict=True)
        series.append(Series(device, seconds, scores, labels=labels))
    if not series:
        return None
    caption = "Ranked rows that have a recorded time. Touch a point for its full name."
    return Chart(caption, "Seconds, summed over folds", measure, series, log_x=True)
