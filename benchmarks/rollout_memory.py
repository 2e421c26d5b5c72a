"""Measure the peak memory of building, iterating and running on a generated full-size release."""

from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import measure_python, measure_wormbench

GENERATE_SOURCE = """
import sys
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.signal

STEP_COUNT = 38_000
rng = np.random.default_rng(0)
writer = None
for first_id in range(0, 287, 28):  # row groups of about a million rows, as pandas writes them
    ids = np.arange(first_id, min(first_id + 28, 287))
    values = scipy.signal.lfilter([1], [1, -0.98], rng.normal(size=(16, len(ids) * STEP_COUNT)))
    positions = np.tile(np.arange(STEP_COUNT), len(ids))
    columns = {"sequenceId": ids.repeat(STEP_COUNT), "itemPosition": positions}
    table = pa.table(columns | {f"region{index:02}": row for index, row in enumerate(values)})
    writer = writer or pq.ParquetWriter(sys.argv[1], table.schema, use_dictionary=False)
    writer.write_table(table)
writer.close()
"""
ITERATE_SOURCE = """
import sys
import wormbench

release = wormbench.rollout.load(sys.argv[1])
assert sum(1 for split in release.split for _ in release.iter_windows(split))
"""

with TemporaryDirectory() as temp_directory:
    table_path = Path(temp_directory, "table.parquet")
    release_path = Path(temp_directory, "release")
    measure_python("-c", GENERATE_SOURCE, table_path)
    build_flags = ("--from", table_path, "--out", release_path, "--simulated")
    print("build:", measure_wormbench("rollout", "data", "build", *build_flags))
    print("iterate:", measure_python("-c", ITERATE_SOURCE, release_path))
    run_flags = ("--data", release_path, "--fresh")
    print("run var, with realism:", measure_wormbench("rollout", "run", "var", *run_flags))
