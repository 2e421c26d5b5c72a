"""Combine the results of several seeds, or of separate folds, into one result."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from itertools import combinations, product
from statistics import fmean
from typing import Any

from wormbench.core.results import (
    Provenance,
    Result,
    compute_overall_score,
    load_benchmark_references,
)
from wormbench.core.seeds import average_json, widen_comparison, widen_interval
from wormbench.core.significance import adjust_for_seed_variance, compare_results
from wormbench.core.stats import Comparison, Score, compute_verdict
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, format_name_list

# A measure's name, both results scored by that measure, and their difference.
MeasureComparison = tuple[str, Result, Result, Comparison]

IDENTICAL_SEEDS_NOTE = (
    "Every seed gave the same scores, so the seeds do not measure this model's variance. If it "
    "uses no random numbers, give it deterministic = True. Otherwise seed it from train.seed."
)
# The fields of `Provenance` that need not be equal across the results that are merged.
PER_FOLD_FIELDS = (
    "deterministic",
    "device",
    "seconds",
    "latency_ms",
    "run",
    "files",
    "libraries",
    "environment",
    "isolation",
    "unknown_training",
)


def aggregate_seeds(runs: Sequence[Result]) -> Result:
    """Return a result whose values are the means over `runs`, which it stores in `seeds`."""
    first = runs[0]
    if len(runs) == 1:
        return first
    if any(run.per_unit.keys() != first.per_unit.keys() for run in runs):
        raise WormbenchError("Some seeds gave only NaN for a whole fold. Fix the model.")
    ignores_seed = all(run.per_unit == first.per_unit for run in runs)
    notes = [note for run in runs for note in run.notes]
    if ignores_seed and not first.provenance.deterministic:
        notes.append(IDENTICAL_SEEDS_NOTE)
    is_suspect = any(run.status == "suspect" for run in runs)
    result = replace(
        first,
        per_unit=average_json([run.per_unit for run in runs]),
        seeds=list(runs),
        status="suspect" if is_suspect else first.status,
        partial=any(run.partial for run in runs),
        filled=sum(run.filled for run in runs),
        notes=list(dict.fromkeys(notes)),
        breakdown=_average_and_widen([run.breakdown for run in runs]),
        provenance=replace(
            first.provenance,
            seconds=round(sum(run.provenance.seconds or 0 for run in runs), 2),
            deterministic=first.provenance.deterministic and ignores_seed,
        ),
    )
    result = replace(result, score=compute_overall_score(result))
    references = load_benchmark_references(result.task, result.benchmark.digest)
    comparisons = {}
    for name in first.comparisons:
        if name in references:
            comparisons[name] = compare_results(result, references[name])
        else:
            by_seed = [run.comparisons[name] for run in runs]
            comparisons[name] = _average_comparisons(by_seed, _get_mean_scores(runs))
    return replace(result, comparisons=comparisons)


def apply_single_seed_threshold(run: Result) -> Result:
    """Adjust `run.comparisons` for seed variance, which a task's scoring does not include."""
    unseeded_reference = replace(run, per_unit={}, model="", seeds=[], provenance=Provenance())
    seed_scores = [_get_mean_scores(run.seeds)]
    comparisons = {
        name: adjust_for_seed_variance(comparison, run, unseeded_reference, seed_scores)
        for name, comparison in run.comparisons.items()
    }
    return replace(run, comparisons=comparisons)


def compare_measure_over_seeds(
    compare_runs: Callable[[Result, Result], MeasureComparison],
    first: Result,
    second: Result,
    measure: str,
) -> MeasureComparison:
    """Apply `compare_runs` to each pair of single-seed runs, and average the comparisons."""
    first_runs = _split_seeds(first)
    second_runs = _split_seeds(second)
    outputs = [compare_runs(*pair) for pair in product(first_runs, second_runs)]
    labels, first_results, second_results, comparisons = zip(*outputs, strict=True)
    # `product` varies `second_runs` fastest, so these slices select each run once.
    first_results = first_results[:: len(second_runs)]
    second_results = second_results[: len(second_runs)]
    seed_scores = [_get_mean_scores(first_results), _get_mean_scores(second_results)]
    comparison = _average_comparisons(comparisons)
    return (
        labels[0],
        replace(first, score=_average_scores(first_results)),
        replace(second, score=_average_scores(second_results)),
        adjust_for_seed_variance(comparison, first, second, seed_scores, measure),
    )


def merge_results(results: Sequence[Result], partial: bool = False) -> Result:
    """Merge results of disjoint folds, which must have the same data, model and settings."""
    if not results or any(result.status == "published" for result in results):
        raise WormbenchError(
            "`results` must hold at least one result of a run, and no published score."
        )
    if any(result.status == "validation" for result in results):
        raise WormbenchError("Validation results are not merged. Validate the folds in one run.")
    seed_counts = [len(result.seeds) or 1 for result in results]
    if len({len(result.seeds) for result in results}) > 1:
        raise WormbenchError(
            f"These results differ in their seeds: the counts are {seed_counts}. "
            "Run every fold with the same `seeds=...`."
        )
    first = results[0]
    if first.seeds:
        by_seed = zip(*(result.seeds for result in results), strict=True)
        return aggregate_seeds([merge_results(runs, partial) for runs in by_seed])
    for pair in combinations(results, 2):
        _check_mergeable(*pair)
    fold_counts = Counter(fold for result in results for fold in _get_folds(result))
    if duplicate_folds := [fold for fold, count in fold_counts.items() if count > 1]:
        raise WormbenchError(
            f"Fold {format_name_list(duplicate_folds)} is given more than once. "
            "Give each fold once."
        )
    try:
        merged = find_task(first.task).merge_folds(results)
    except (LookupError, TypeError, ZeroDivisionError):
        raise WormbenchError("A result's breakdown is damaged. Run its folds again.") from None
    if merged.partial and not partial:
        raise WormbenchError(
            f"Folds {', '.join(sorted(fold_counts))} do not cover the whole benchmark. "
            "Add the other folds, or pass `partial=True`."
        )
    is_suspect = any(result.status == "suspect" for result in (merged, *results))
    merged = replace(
        merged,
        status="suspect" if is_suspect else first.status,
        provenance=_merge_provenances([result.provenance for result in results]),
        notes=sorted({note for result in (merged, *results) for note in result.notes}),
    )
    return apply_single_seed_threshold(merged)


def _split_seeds(result: Result) -> list[Result]:
    """Return one result per seed, with `seed` cleared so that no seed adjustment applies to it."""
    runs = result.seeds or [result]
    return [replace(run, provenance=replace(run.provenance, seed=None)) for run in runs]


def _get_mean_scores(runs: Sequence[Result]) -> list[float]:
    return [run.score.mean for run in runs]


def _average_scores(runs: Sequence[Result]) -> Score:
    return Score(**_average_and_widen([asdict(run.score) for run in runs]))


def _average_comparisons(
    comparisons: Sequence[Comparison], seed_scores: Sequence[float] = ()
) -> Comparison:
    """Return the mean comparison, with its interval widened by the variance of `seed_scores`."""
    mean = fmean(comparison.mean for comparison in comparisons)
    ci = average_json([comparison.ci for comparison in comparisons])
    wins = round(fmean(comparison.wins for comparison in comparisons))
    average = Comparison(mean, ci and tuple(ci), wins, comparisons[0].n, "tied")
    return widen_comparison(average, seed_scores)


def _average_and_widen(values: Sequence[Any]) -> Any:
    """Average one JSON value per seed, and widen each `ci` by the seed variance of its `mean`."""
    if not all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return average_json(values)
    average = {key: _average_and_widen([value[key] for value in values]) for key in values[0]}
    if average.keys() >= {"mean", "ci"}:
        seed_scores = [value["mean"] for value in values]
        average["ci"] = widen_interval(average["mean"], average["ci"], seed_scores)
        if "verdict" in average:
            average["verdict"] = compute_verdict(average["ci"], average["n"])
    return average


def _get_folds(result: Result) -> Collection[str]:
    return result.breakdown.get("fold", {"0": {}}).keys()


def _merge_provenances(provenances: Sequence[Provenance]) -> Provenance:
    latencies = [item.latency_ms for item in provenances if item.latency_ms]
    devices = {item.device or "" for item in provenances}
    isolations = {item.isolation for item in provenances if item.isolation}
    return replace(
        provenances[0],
        device=", ".join(sorted(devices)) or None,
        seconds=sum(item.seconds or 0 for item in provenances),
        latency_ms=fmean(latencies) if latencies else None,
        run=None,
        isolation=", ".join(sorted(isolations)) or None,
        files=dict(pair for item in provenances for pair in item.files.items()),
        libraries=dict(pair for item in provenances for pair in item.libraries.items()),
        deterministic=all(item.deterministic for item in provenances),
        unknown_training=any(item.unknown_training for item in provenances),
    )


def _check_mergeable(first: Result, second: Result) -> None:
    """Raise if the results differ in an invariant or in an environment variable."""
    second_invariants = _get_invariants(second)
    for name, value in _get_invariants(first).items():
        if name in second_invariants and value != second_invariants[name]:
            raise WormbenchError(
                f"These results differ in their {name} ({value} and {second_invariants[name]}). "
                "Merge only folds of one model, run on the same data with the same settings."
            )
    differences = first.provenance.environment.items() ^ second.provenance.environment.items()
    if differences:
        variable_name, _ = min(differences)
        raise WormbenchError(
            f"These results differ in the environment variable {variable_name}, which the "
            "model uses. Run every fold with the same value."
        )


def _get_invariants(result: Result) -> dict[str, Any]:
    """Return the values that all folds must share, by label, with the likeliest causes first."""
    provenance = result.provenance
    invariants = {"task": result.task, "data": result.benchmark.digest, "model": result.model}
    if result.status != "suspect":
        invariants["status"] = result.status
    return {
        **invariants,
        **{f"copy of {name}": digest for name, digest in provenance.files.items()},
        **{f"release of {name}": version for name, version in provenance.libraries.items()},
        **{key: value for key, value in asdict(provenance).items() if key not in PER_FOLD_FIELDS},
    }
