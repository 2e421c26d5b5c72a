"""Print the standard deviation of one fold's score over seeds. The largest is a task's `seed_sd`.

wormbench run gnn --seeds 5 --result gnn.json
python benchmarks/seed_spread.py gnn.json ...

Records of single seeds are grouped by model and settings.
"""

import sys
from collections import defaultdict

import numpy as np

import wormbench
from wormbench.core.task_registry import find_task


def get_fold_scores(result, measure):
    """Return the score of each fold, or that of the only fit in a task without folds."""
    task = find_task(result.task)
    if task.metadata.has_folds:
        # In the infer task, each class is a fold.
        rows = result.breakdown["class" if task.metadata.folds_split_units else "fold"]
        return [row[measure or "r2"] for row in rows.values()]
    if measure in task.metadata.measures[1:]:
        result = task.compare_on_measure(result, result, measure)[1]
    return [result.score.mean]


def main(paths):
    groups: defaultdict[tuple, dict] = defaultdict(dict)
    for record in map(wormbench.Result.load, paths):
        for result in record.seeds or [record]:
            key = result.task, result.benchmark.name, result.label, str(result.provenance.settings)
            groups[key][result.provenance.seed] = result
    for key, results_by_seed in sorted(groups.items()):
        results = list(results_by_seed.values())
        if len(results) < 2:
            continue
        for measure in find_task(results[0].task).metadata.measures or [""]:
            scores = np.array([get_fold_scores(result, measure) for result in results])
            sd = np.sqrt(scores.var(axis=0, ddof=1).mean())
            print(*key, f"{len(results)} seeds: sd of one fold's {measure or 'score'} {sd:.5f}")


if __name__ == "__main__":
    main(sys.argv[1:])
