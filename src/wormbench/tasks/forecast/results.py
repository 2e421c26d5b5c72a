"""Build forecast results from per-animal metrics, separate folds or published scores."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

from wormbench.core.conditions import get_condition_rows
from wormbench.core.results import BenchmarkId, Provenance, Result
from wormbench.core.seeds import average_json
from wormbench.core.stats import bootstrap_mean, compare_paired
from wormbench.errors import WormbenchError
from wormbench.worms.registry import NamedDataset, load_named_datasets

MetricsByName = dict[str, dict[str, Any]]


def build_result(
    model: str,
    benchmark: BenchmarkId,
    animal_metrics: MetricsByName,
    neuron_metrics: MetricsByName,
    benchmark_fields: dict[str, int],
) -> Result:
    """Build a self-reported result with its breakdowns.

    `benchmark_fields` holds the benchmark's "horizon", and its number of animals as "of".
    """
    per_unit = {animal_id: row["r2"] for animal_id, row in animal_metrics.items()}
    rows_by_condition: dict[str, list[Any]] = {}
    rows_by_fold: dict[int, list[Any]] = {}
    for row in animal_metrics.values():
        rows_by_fold.setdefault(row["fold"], []).append(row)
        for condition, condition_row in get_condition_rows(row).items():
            rows_by_condition.setdefault(condition, []).append(condition_row)
    lacks_animals = len(animal_metrics) < benchmark_fields["of"]
    return Result(
        task="forecast",
        model=model,
        benchmark=benchmark,
        score=bootstrap_mean(per_unit),
        per_unit=per_unit,
        status="self-reported",
        partial=lacks_animals or bool(find_abstained_folds(animal_metrics)),
        filled=sum(row["filled"] for row in animal_metrics.values()),
        comparisons={
            name: compare_paired(per_unit, scores)
            for name, scores in get_published_scores(benchmark.digest).items()
        },
        breakdown={
            "overall": {"all": _average_metrics(list(animal_metrics.values())) | benchmark_fields},
            "condition": {
                name: _average_metrics(rows) for name, rows in sorted(rows_by_condition.items())
            },
            "fold": {
                str(fold): _average_metrics(rows) for fold, rows in sorted(rows_by_fold.items())
            },
            "animal": animal_metrics,
            "neuron": neuron_metrics,
        },
    )


def find_abstained_folds(animal_metrics: MetricsByName) -> list[int]:
    """Return the folds in which every scored entry was NaN."""
    rows = animal_metrics.values()
    predicted_folds = {row["fold"] for row in rows if row["filled"] < row["n"]}
    return sorted({row["fold"] for row in rows} - predicted_folds)


def merge_folds(results: Sequence[Result]) -> Result:
    """Combine the results of separate folds into one."""
    for result in results:
        scores = {animal_id: row["r2"] for animal_id, row in result.breakdown["animal"].items()}
        if scores != result.per_unit:
            raise WormbenchError(
                f"The breakdown of {result.label} differs from its scores. Run its folds again."
            )
    # An animal that several folds validate on counts once, with its mean.
    animal_metrics = average_json(
        [result.breakdown["animal"] for result in results], constant_keys=("fold",)
    )
    first = results[0]
    overall = first.breakdown["overall"]["all"]
    benchmark_fields: dict[str, int] = {
        key: overall[key] for key in ("of", "horizon") if key in overall
    }
    benchmark_fields["of"] = max(benchmark_fields["of"], len(animal_metrics))
    return build_result(
        first.model,
        first.benchmark,
        dict(sorted(animal_metrics.items())),
        _merge_neuron_metrics([result.breakdown["neuron"] for result in results]),
        benchmark_fields,
    )


@cache
def get_published_scores(digest: str) -> dict[str, dict[str, float]]:
    """Return each published model's R² by animal, on the dataset with this digest."""
    scores_by_model: dict[str, dict[str, float]] = {}
    for dataset in load_named_datasets().values():
        if dataset.digest != digest or not dataset.references:
            continue
        for animal_id, entry in dataset.animals.items():
            scores = entry["scores"]
            shuffled_mean = fmean(score for name, score in scores.items() if "shuffled" in name)
            for name, score in {**scores, "gnn_shuffled_mean": shuffled_mean}.items():
                scores_by_model.setdefault(f"published/{name}", {})[animal_id] = score
    return scores_by_model


def get_published_results() -> dict[str, Callable[[], Result]]:
    """Return, by name, a function that builds each published result."""
    return {
        name: partial(_build_published_result, dataset, name)
        for dataset in load_named_datasets().values()
        for name in get_published_scores(dataset.digest)
    }


def _build_published_result(dataset: NamedDataset, name: str) -> Result:
    scores = dict(get_published_scores(dataset.digest)[name])
    return Result(
        task="forecast",
        model=name,
        benchmark=dataset.identity,
        score=bootstrap_mean(scores),
        per_unit=scores,
        status="published",
        notes=[dataset.references[name.removeprefix("published/")]],
        provenance=Provenance(citation=dataset.credits["scores"]),
    )


def _average_metrics(rows: list[dict[str, Any]]) -> dict[str, Any]:
    skills = [row["skill"] for row in rows if row["skill"] is not None]
    return {
        "r2": sum(row["r2"] for row in rows) / len(rows),
        "persistence": sum(row["persistence"] for row in rows) / len(rows),
        "skill": sum(skills) / len(skills) if skills else None,
        "animals": len(rows),
    }


def _merge_neuron_metrics(fold_metrics: Sequence[MetricsByName]) -> MetricsByName:
    """Average each neuron's metrics over folds, weighted by their numbers of animals."""
    merged_metrics = {}
    for neuron in sorted({neuron for metrics in fold_metrics for neuron in metrics}):
        rows = [metrics[neuron] for metrics in fold_metrics if neuron in metrics]
        animal_count = sum(row["animals"] for row in rows)
        means = {
            key: sum(row[key] * row["animals"] for row in rows) / animal_count
            for key in ("r2", "persistence")
        }
        merged_metrics[neuron] = means | {"animals": animal_count}
    return merged_metrics
