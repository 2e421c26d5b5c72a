"""Decide whether a self-reported score is too high to be ranked.

`wormbench score` imports this module, so it must not import the store, which is slow to load.
"""

from collections.abc import Iterable

from wormbench.core.results import Result, iter_reference_documents

OPERATOR_STATUSES = ("published", "checked", "verified")
# The share of the best checked entry's remaining error (1 - score) that an upload may remove and
# still be ranked. The official forecast's largest advance, adaptive over the best GNN, removed 14%.
MAX_ERROR_REDUCTION = 0.15


def is_checked(status: str, partial: bool) -> bool:
    """Return whether an entry is complete, and was either published or run by the operator."""
    return status in OPERATOR_STATUSES and not partial


def explain_implausible_score(score: float, checked_scores: Iterable[tuple[str, float]]) -> str:
    """Return why a self-reported `score` has no rank, or "" if it is plausible.

    `checked_scores` has the (name, score) of each checked entry, in any order. It is consumed only
    up to the first entry that makes `score` plausible.
    """
    exceeded_scores = {}
    for name, checked_score in checked_scores:
        if checked_score >= 1 or score <= _compute_limit(checked_score):
            return ""
        exceeded_scores[name] = checked_score
    if not exceeded_scores:
        return ""
    best_name = min(exceeded_scores, key=lambda name: (-exceeded_scores[name], name))
    best_score = exceeded_scores[best_name]
    return (
        f"A self-reported score over {_compute_limit(best_score):.4f} is implausibly far above "
        f"the best checked entry ({best_name}, {best_score:.4f}). It has no rank until its model "
        "has been run and checked."
    )


def explain_implausible_result(result: Result) -> str:
    """Return `explain_implausible_score` for `result` on a board that has only the references."""
    if result.status != "self-reported" or result.partial:
        return ""
    documents = iter_reference_documents(result.task, result.benchmark.digest)
    checked_scores = (
        (name, document["score"]["mean"])
        for name, document in documents
        if is_checked(document["status"], document["partial"])
    )
    return explain_implausible_score(result.score.mean, checked_scores)


def _compute_limit(checked_score: float) -> float:
    return checked_score + MAX_ERROR_REDUCTION * (1 - checked_score)
