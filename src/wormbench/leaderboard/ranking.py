"""Rank the entries of one board.

An entry's rank is one plus the number of entries that `compare_results` calls better than it, or
better than an entry that scores at least as high. So a higher score never has a worse rank.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wormbench.core import stats
from wormbench.core.results import Result
from wormbench.core.significance import compare_results
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError
from wormbench.leaderboard.plausibility import (
    OPERATOR_STATUSES,
    explain_implausible_score,
    is_checked,
)
from wormbench.leaderboard.store import Entry

OPERATOR_GROUP = "Published, or run by us"
SELF_REPORTED_GROUP = "Self-reported"
COMBINED_GROUP = "All entries"
UNRANKED_GROUP = "Not ranked"
BEHAVIOUR_SUFFIX = ", with behaviour"

# An interval is above zero only if at most this many resamples show no gain.
MAX_RESAMPLES_WITHOUT_GAIN = math.ceil((1 - stats.CONFIDENCE) / 2 * stats.RESAMPLES)
BLOCK_SIZE = 64
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Standing:
    entry: Entry
    group: str  # the title of its table
    rank: int | None = None
    ranked_count: int = 0  # the number of entries that `rank` is out of
    unranked_reason: str = ""  # one or two sentences, if `rank` is None


class Ranking:
    """The ranks of one board's entries.

    A self-reported entry is ranked among all entries. The others are ranked among themselves, so
    that no upload changes their ranks. Models that were given behaviour are ranked separately.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = sorted(entries, key=lambda entry: (-entry.result.score.mean, entry.name))
        self._checked = [
            entry
            for entry in self._entries
            if is_checked(entry.result.status, entry.result.partial)
        ]
        self._pools: dict[tuple[bool, bool], _Pool] = {}

    def get_standings(self, together: bool = False) -> list[Standing]:
        """Return every standing, by group and then by score. `together` merges the groups."""
        titles = [COMBINED_GROUP, OPERATOR_GROUP, SELF_REPORTED_GROUP]
        titles += [title + BEHAVIOUR_SUFFIX for title in titles] + [UNRANKED_GROUP]
        standings = (self.get_standing(entry, together) for entry in self._entries)
        return sorted(standings, key=lambda standing: titles.index(standing.group))

    def get_standing(self, entry: Entry, together: bool = False) -> Standing:
        """Return the standing of `entry`. An unlisted upload gets the one it would have."""
        result = entry.result
        if reason := self.explain_exclusion(result):
            return Standing(entry, UNRANKED_GROUP, unranked_reason=reason)
        is_upload = result.status not in OPERATOR_STATUSES
        has_behaviour = bool(result.provenance.behaviour)
        group = SELF_REPORTED_GROUP if is_upload else OPERATOR_GROUP
        if together:
            group = COMBINED_GROUP
        if has_behaviour:
            group += BEHAVIOUR_SUFFIX
        if len(result.per_unit) < stats.MIN_VERDICT_UNITS:
            reason = (
                f"There are too few {find_task(result.task).metadata.units} for ranks: "
                f"{len(result.per_unit)}, and it takes at least {stats.MIN_VERDICT_UNITS}."
            )
            return Standing(entry, group, unranked_reason=reason)
        pool = self._get_pool(has_behaviour, include_uploads=together or is_upload)
        return Standing(entry, group, *pool.compute_rank(entry))

    def _get_pool(self, has_behaviour: bool, include_uploads: bool) -> "_Pool":
        key = has_behaviour, include_uploads
        if key not in self._pools:
            self._pools[key] = _Pool(
                entry
                for entry in (self._entries if include_uploads else self._checked)
                if bool(entry.result.provenance.behaviour) == has_behaviour
                and not self.explain_exclusion(entry.result)
            )
        return self._pools[key]

    def explain_exclusion(self, result: Result) -> str:
        """Return why `result` is kept out of the ranking, or "" if it is not."""
        if result.status == "suspect":
            return "A suspect result has no rank."
        if result.partial:
            return "A partial result has no rank."
        if result.status in OPERATOR_STATUSES:
            return ""
        checked_scores = ((entry.name, entry.result.score.mean) for entry in self._checked)
        return explain_implausible_score(result.score.mean, checked_scores)


class _Pool:
    """Entries that are ranked against each other, in descending order of score."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = list(entries)
        self._entry_ids = {(entry.name, entry.listed) for entry in self._entries}
        self._scores = np.array([entry.result.score.mean for entry in self._entries])
        self._beaten_scores = _find_beaten_scores([entry.result for entry in self._entries])

    def compute_rank(self, entry: Entry) -> tuple[int, int]:
        """Return the rank of `entry`, and the number of ranked entries including it."""
        score = entry.result.score.mean
        is_ahead = self._beaten_scores >= score - stats.RESOLUTION
        if (entry.name, entry.listed) in self._entry_ids:
            return 1 + int(is_ahead.sum()), len(self._entries)
        for index in np.flatnonzero(~is_ahead & (self._scores > score)):
            is_ahead[index] = _is_better(self._entries[index].result, entry.result)
        return 1 + int(is_ahead.sum()), len(self._entries) + 1


def _find_beaten_scores(results: Sequence[Result]) -> np.ndarray:
    """Return, for each of the sorted `results`, the highest score that it beats, or -inf."""
    beaten_scores = np.full(len(results), -np.inf)
    resampled = _resample_scores(results)
    for index, result in enumerate(results):
        for candidate_index in _iterate_candidates(resampled, index):
            if _is_better(result, results[candidate_index]):
                beaten_scores[index] = results[candidate_index].score.mean
                break
    return beaten_scores


def _is_better(first: Result, second: Result) -> bool:
    try:
        return compare_results(first, second).verdict == "better"
    except WormbenchError:  # one edited record must not make the whole ranking fail
        return False


def _resample_scores(results: Sequence[Result]) -> np.ndarray:
    """Return (results, resamples) means. A result with unusual units gets a row of NaN."""
    resampled = np.full((len(results), stats.RESAMPLES), np.nan)
    layouts = [
        (frozenset(result.per_unit), frozenset(result.weights.items())) for result in results
    ]
    for common_layout, _ in Counter(layouts).most_common(1):
        for index, result in enumerate(results):
            if layouts[index] == common_layout:
                resampled[index] = stats.resample_mean(result.per_unit, weights=result.weights)[1]
    return resampled.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def _iterate_candidates(resampled: np.ndarray, index: int) -> Iterator[int]:
    """Yield the later rows that row `index` may beat. A NaN row is never ruled out.

    This only saves calls of `compare_results`. All results are resampled with the same draws, so
    the resampled difference of a pair is the difference of their rows.
    """
    # Rounding to float32 keeps the order, and the margin rules out equal rows.
    threshold = resampled[index] - np.float32(stats.RESOLUTION / 4)
    for start in range(index + 1, len(resampled), BLOCK_SIZE):
        has_no_gain = resampled[start : start + BLOCK_SIZE] > threshold
        counts = has_no_gain.sum(axis=1, dtype=np.int16)
        yield from (start + np.flatnonzero(counts <= MAX_RESAMPLES_WITHOUT_GAIN)).tolist()
