"""Ablate each component of `adaptive`, and score it on the validation animals of fold 0.

Usage: python benchmarks/adaptive_ablation.py [SETTINGS_JSON ...]

Fold 0's test animals are never used. Each argument replaces the ablations with a variant.
"""

import json
import sys

import wormbench
from wormbench.report.tables import Table, format_comparison_cells
from wormbench.report.terminal import print_table

COMPONENTS = ("ridges", "partners", "partners,ridges", "messages", "slow", "identity")
DEFAULT_VARIANTS = [{"seed": 1}, *({"without": name} for name in COMPONENTS), {"preset": "default"}]
COLUMNS = ["Change", "R²", "Difference", "95% interval", "Wins", "Verdict"]

variants: list = [{}, *(list(map(json.loads, sys.argv[1:])) or DEFAULT_VARIANTS)]
runs = [wormbench.Run("adaptive", settings={"preset": "fast"} | variant) for variant in variants]
results = wormbench.run_all(runs, folds=[0], validate=True, probes=False)
rows = [
    [
        json.dumps(variant),
        f"{result.score.mean:.4f}",
        *format_comparison_cells(wormbench.compare(result, results[0])),
    ]
    for variant, result in zip(variants, results, strict=True)
]
print_table(Table("Changes to preset=fast", COLUMNS, rows))
