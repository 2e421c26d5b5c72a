"""Format a leaderboard's standings as tables, CSV and JSON."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from pydantic_core import to_json

from wormbench.core.results import Result, load_references
from wormbench.core.stats import get_interval_bounds
from wormbench.core.task_registry import find_task
from wormbench.errors import format_name_list
from wormbench.leaderboard.ranking import Standing
from wormbench.leaderboard.store import Entry, denies_pretraining
from wormbench.report.tables import Table, format_csv, format_interval, format_score


def load_reference_entries(task: str) -> list[Entry]:
    return [
        Entry(name=name, description=_describe_reference(result), result=result)
        for name, result in load_references(task).items()
    ]


def list_caveats(entry: Entry) -> list[str]:
    """Return the qualifiers to show beside the entry's status."""
    result = entry.result
    caveats = {
        "partial": result.partial,
        "with behaviour": result.provenance.behaviour,
        "pretrained": describe_pretraining(entry).startswith("yes"),
        "training data unknown": result.provenance.unknown_training,
        f"{result.filled:,} filled": result.filled,
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def describe_pretraining(entry: Entry) -> str:
    """Return the pretraining that the model or its authors declare, which no run can verify."""
    provenance = entry.result.provenance
    if provenance.pretrained:
        return f"yes: {provenance.pretrained}"
    if entry.pretraining and not denies_pretraining(entry.pretraining):
        return f"yes: {entry.pretraining}"
    if provenance.unknown_training:
        return "unknown"
    return "no" if entry.pretraining or not entry.listed else "not stated"


def list_notes(entry: Entry) -> list[str]:
    return [note for note in entry.result.notes if note != entry.description]


def build_leaderboard_tables(standings: Sequence[Standing]) -> list[Table]:
    """Build one table for each group of `standings`, which must be sorted by group."""
    tables = []
    for title, group in groupby(standings, lambda standing: standing.group):
        members = list(group)
        measure = find_task(members[0].entry.result.task).metadata.measure
        columns = ["Rank", "Entry", measure, "95% interval", "Status", "Description"]
        rows = [_format_row(standing) for standing in members]
        tables.append(Table(title, columns, rows, _collect_notes(members)))
    return tables


def format_leaderboard_json(standings: Iterable[Standing]) -> str:
    records = [
        {
            **vars(standing.entry),
            "group": standing.group,
            "rank": standing.rank,
            "unranked_reason": standing.unranked_reason,
        }
        for standing in standings
    ]
    return to_json(records, indent=1).decode()


def format_leaderboard_csv(standings: Iterable[Standing]) -> str:
    return format_csv([_build_csv_record(standing) for standing in standings])


def _describe_reference(result: Result) -> str:
    if result.status == "published":
        return result.notes[0] if result.notes else result.label
    settings = {**result.provenance.settings, "seed": result.provenance.seed}
    return ", ".join([result.label, *(f"{key}={value}" for key, value in settings.items())])


def _collect_notes(standings: Sequence[Standing]) -> list[str]:
    """Return why entries have no rank, and listed results' notes, such as a diverged unit."""
    names_by_note = defaultdict(list)
    for standing in standings:
        entry = standing.entry
        result_notes = list_notes(entry) if entry.listed else []
        for note in filter(None, [standing.unranked_reason, *result_notes]):
            names_by_note[note].append(entry.name)
    return [f"{format_name_list(names)}: {note}" for note, names in names_by_note.items()]


def _format_row(standing: Standing) -> list[str]:
    entry = standing.entry
    result = entry.result
    authors = entry.authors or entry.user
    return [
        str(standing.rank or ""),
        entry.name,
        format_score(result.score.mean),
        format_interval(result.score),
        ", ".join([result.status, *list_caveats(entry)]),
        f"{entry.description} (by {authors})" if authors else entry.description,
    ]


def _build_csv_record(standing: Standing) -> dict[str, Any]:
    entry = standing.entry
    result = entry.result
    ci_low, ci_high = get_interval_bounds(result.score.ci)
    return {
        "group": standing.group,
        "rank": standing.rank,
        "name": entry.name,
        "score": result.score.mean,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "status": result.status,
        "partial": result.partial,
        "filled": result.filled,
        "unknown_training": result.provenance.unknown_training,
        "pretrained": describe_pretraining(entry),
        "seconds": result.provenance.seconds,
        "device": result.provenance.device,
        "benchmark": result.benchmark.name,
        "description": entry.description,
        "authors": entry.authors or entry.user,
        "code": entry.code,
        "notes": " ".join(list_notes(entry)),
        "unranked_reason": standing.unranked_reason,
    }
