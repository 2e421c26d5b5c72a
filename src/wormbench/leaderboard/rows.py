"""Label a leaderboard's entries, and group them into one row for each model."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from statistics import fmean

from wormbench.core.results import Result
from wormbench.core.significance import compare_results
from wormbench.core.stats import Comparison, bootstrap_mean
from wormbench.core.task_registry import find_task
from wormbench.leaderboard.plausibility import OPERATOR_STATUSES
from wormbench.leaderboard.ranking import UNRANKED_GROUP, Standing
from wormbench.leaderboard.store import Entry, normalize_name
from wormbench.report.components import ReferenceLabels

# The kinds of graph that replace the wiring in order to measure its effect.
CONTROL_GRAPH_LABELS = {
    "none": "no edges",
    "complete": "complete graph",
    "nearest": "nearest neighbours",
    "shuffled": "shuffle",
    "rewired": "rewiring",
    "random": "random graph",
}


@dataclass(frozen=True)
class EntryLabel:
    model: str
    title: str
    graph: str | None
    variant: str  # distinguishes it from the model's other entries

    @property
    def full_name(self) -> str:
        return f"{self.title} ({self.variant})" if self.variant else self.title

    @property
    def is_control(self) -> bool:
        return (self.graph or "").partition(":")[0] in CONTROL_GRAPH_LABELS


@dataclass(frozen=True)
class LeaderboardRow:
    standing: Standing
    label: EntryLabel
    wiring: dict[str, Comparison]  # this entry minus the same model with each control graph
    variants: Sequence["LeaderboardRow"] = ()


def get_reference_labels(task: str) -> ReferenceLabels:
    return find_task(task).report.get_reference_labels() or ReferenceLabels()


def label_entries(entries: Iterable[Entry]) -> dict[str, EntryLabel]:
    """Return each entry's label by its name. No two labels have the same `full_name`."""
    # References come first, so that no listed entry changes their labels.
    entries = sorted(entries, key=lambda entry: (not _is_reference(entry), entry.name))
    name_counts = Counter(
        normalize_name(_label_entry(entry).full_name) for entry in entries if _is_reference(entry)
    )
    used_names = {name for name, name_count in name_counts.items() if name_count > 1}
    labels = {}
    for entry in entries:
        label = _label_entry(entry)
        suffixes = chain([entry.result.status], map(str, count(2)))
        while normalize_name(label.full_name) in used_names:
            variant = ", ".join(filter(None, [label.variant, next(suffixes)]))
            label = replace(label, variant=variant)
        used_names.add(normalize_name(label.full_name))
        labels[entry.name] = label
    return labels


def build_leaderboard_rows(standings: Sequence[Standing]) -> list[LeaderboardRow]:
    """Return one row for each model or named entry, in the order of `standings`."""
    labels = label_entries(standing.entry for standing in standings)
    rows_by_model: dict[Hashable, list[LeaderboardRow]] = defaultdict(list)
    for index, standing in enumerate(standings):
        row = LeaderboardRow(standing, labels[standing.entry.name], {})
        rows_by_model[standing.group, _get_model_key(row) or index].append(row)
    rows_by_title: dict[Hashable, list[LeaderboardRow]] = defaultdict(list)
    for model_key, model_rows in rows_by_model.items():
        control_rows = [row for row in model_rows if row.label.is_control]
        for row in model_rows:
            # `board verify` names an entrant's further graphs "NAME (GRAPH)".
            title = row.label.title.removesuffix(f" ({row.label.graph})")
            wiring = _compare_with_controls(row, control_rows)
            rows_by_title[model_key, title].append(replace(row, wiring=wiring))
    indices = {id(standing): index for index, standing in enumerate(standings)}
    merged_rows = map(_merge_variants, rows_by_title.values())
    return sorted(merged_rows, key=lambda row: indices[id(row.standing)])


def _is_reference(entry: Entry) -> bool:
    # Only the name of a reference may contain a slash.
    return not entry.listed and "/" in entry.name


def _label_entry(entry: Entry) -> EntryLabel:
    result = entry.result
    provenance = result.provenance
    reference_labels = get_reference_labels(result.task)
    recorded_graph = provenance.graph.name if provenance.graph else None
    model, graph = reference_labels.published.get(entry.name, (result.model, recorded_graph))
    title = reference_labels.titles.get(model, model) if _is_reference(entry) else entry.name
    return EntryLabel(model, title, graph, _format_variant(result, graph))


def _format_variant(result: Result, graph: str | None) -> str:
    provenance = result.provenance
    parts = []
    if provenance.features:
        parts.append(provenance.features.replace("+", " + "))
    if provenance.behaviour:
        parts.append("behaviour")
    if graph:
        parts.append(_format_graph_name(graph))
    parts += [f"{key}={value}" for key, value in provenance.settings.items()]
    if result.seeds:
        parts.append(f"{len(result.seeds)} seeds")
    elif provenance.seed:
        parts.append(f"seed {provenance.seed}")
    return ", ".join(parts)


def _format_graph_name(graph: str) -> str:
    """Spell out a control graph's name: "shuffled:0:gap" becomes "shuffle 0 of gap"."""
    kind, *arguments = graph.split(":", 2)
    if kind not in CONTROL_GRAPH_LABELS:
        return graph
    if not arguments:
        return CONTROL_GRAPH_LABELS[kind]
    return f"{CONTROL_GRAPH_LABELS[kind]} {' of '.join(arguments)}"


def _get_model_key(row: LeaderboardRow) -> Hashable:
    """Return a key that one model's entries share, or None if the model is unknown."""
    entry = row.standing.entry
    provenance = entry.result.provenance
    if _is_reference(entry):
        return row.label.model
    if entry.result.status in OPERATOR_STATUSES and provenance.code:
        settings = json.dumps(provenance.settings, sort_keys=True)
        return row.label.model, provenance.code, provenance.image, settings, entry.authors
    return None


def _merge_variants(rows: Sequence[LeaderboardRow]) -> LeaderboardRow:
    """Return the model's main row, with the other `rows` as its variants.

    The main row has the highest score among those with the lowest seed and no control graph,
    because another seed or a shuffle can score higher by chance.
    """
    main_row = min(
        rows,
        key=lambda row: (
            row.label.is_control,
            row.standing.entry.result.provenance.seed or 0,
            -row.standing.entry.result.score.mean,
        ),
    )
    variants = [row for row in rows if row is not main_row]
    # If only other settings were run with control graphs, use the best of those.
    source_row = next((row for row in (main_row, *variants) if row.wiring), main_row)
    suffix = "" if source_row is main_row else f", as {source_row.label.full_name}"
    wiring = {control + suffix: comparison for control, comparison in source_row.wiring.items()}
    return replace(main_row, variants=variants, wiring=wiring)


def _compare_with_controls(
    row: LeaderboardRow, control_rows: Sequence[LeaderboardRow]
) -> dict[str, Comparison]:
    """Return `row` minus the same configuration with no edges, and with its graph's shuffles."""
    if not row.label.graph or row.label.is_control or row.standing.group == UNRANKED_GROUP:
        return {}
    result = row.standing.entry.result
    controls = {
        control_row.label.graph: control_row.standing.entry.result
        for control_row in control_rows
        if _get_configuration(control_row.standing.entry.result) == _get_configuration(result)
    }
    comparisons = {}
    if "none" in controls:
        comparisons["no edges"] = compare_results(result, controls["none"])
    shuffles = [controls[graph] for graph in controls if _is_shuffle_of(graph, row.label.graph)]
    if shuffles:
        label = "its shuffle" if len(shuffles) == 1 else f"{len(shuffles)} shuffles"
        comparisons[label] = compare_results(result, _average_results(shuffles))
    return comparisons


def _get_configuration(result: Result) -> tuple[object, ...]:
    provenance = result.provenance
    return provenance.settings, provenance.features, provenance.behaviour, provenance.seed


def _is_shuffle_of(graph: str | None, source_graph: str) -> bool:
    kind, _, arguments = (graph or "").partition(":")
    seed, _, source = arguments.partition(":")
    is_shuffle = kind in ("shuffled", "rewired") and seed.isdigit()
    return is_shuffle and (source or "connectome") == source_graph


def _average_results(results: Sequence[Result]) -> Result:
    """Return the mean result by unit, and by seed if every result has several seeds."""
    first = results[0]
    per_unit = {unit: fmean(result.per_unit[unit] for result in results) for unit in first.per_unit}
    runs_by_seed = zip(*(result.seeds for result in results), strict=False)
    seeds = [_average_results(runs) for runs in runs_by_seed]
    score = bootstrap_mean(per_unit, weights=first.weights)
    return replace(first, per_unit=per_unit, score=score, seeds=seeds)
