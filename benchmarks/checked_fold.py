"""Measure the overhead of probes and containers on a full GNN fold.

Usage: python benchmarks/checked_fold.py [IMAGE]
"""

import sys
import time

import wormbench

image = sys.argv[1] if len(sys.argv) > 1 else "wormbench-baselines:cpu"
benchmark = wormbench.load()


def time_fold(**options):
    start = time.perf_counter()
    result = wormbench.run(
        "gnn",
        benchmark,
        folds=[0],
        settings={"device": "cpu"},
        fresh=True,
        progress=False,
        **options,
    )
    seconds = time.perf_counter() - start
    print(f"{result.status}: {seconds:.1f} s, R² {result.score.mean:.9f}")
    return seconds


unchecked_seconds = time_fold(probes=False)
verified_seconds = time_fold(image=image)
print(f"overhead: {verified_seconds / unchecked_seconds - 1:.1%}")
