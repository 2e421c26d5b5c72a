"""Measure `wormbench board list` on a full store of entries, simulated around ridge's record."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measurement import measure_wormbench

import wormbench
from wormbench.core.stats import bootstrap_mean
from wormbench.leaderboard.store import MAX_ENTRIES, Entry

os.environ["OMP_NUM_THREADS"] = "1"
ridge = wormbench.references()["baseline/ridge-connectome"]
rng = np.random.default_rng(0)

with TemporaryDirectory() as store_directory:
    for index in range(MAX_ENTRIES):
        shift = rng.normal(0, 0.01)
        per_unit = {unit: score + rng.normal(shift, 0.01) for unit, score in ridge.per_unit.items()}
        result = replace(ridge, per_unit=per_unit, score=bootstrap_mean(per_unit))
        entry = Entry(name=f"entry {index}", description="x", listed="2027-01-01", result=result)
        Path(store_directory, f"{index}.json").write_text(json.dumps(asdict(entry), indent=1))
    for flags in ([], ["--json"]):
        usage = measure_wormbench("board", "list", "--store", store_directory, *flags)
        print(" ".join(["board list", *flags]), usage, sep=": ")
