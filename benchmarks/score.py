"""Time `wormbench score`, as a whole process, against a process that only loads the arrays."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measurement import measure_python

import wormbench
from wormbench.worms.storage.npz_export import export_npz

LOAD_SOURCE = "import sys, numpy as np; arrays = [dict(np.load(path)) for path in sys.argv[1:]]"
SCRIPT_PATH = Path(sys.executable).with_name("wormbench")
FORMATS = ((np.savez, "float32"), (np.savez, "float64"), (np.savez_compressed, "float32"))
ROUND_COUNT = 21

with TemporaryDirectory() as temp_directory:
    benchmark = wormbench.load()
    submission_path = Path(temp_directory, "submission.npz")
    targets_path = export_npz(benchmark, Path(temp_directory))[0]
    # Ridge's forecasts contain NaN, as many submissions do.
    wormbench.run("ridge", benchmark, out=submission_path, progress=False)
    forecasts = dict(np.load(submission_path))
    commands = (
        ("-c", LOAD_SOURCE, submission_path, targets_path),
        (SCRIPT_PATH, "score", submission_path),
    )
    for save, dtype in FORMATS:
        save(submission_path, **{key: array.astype(dtype) for key, array in forecasts.items()})
        timings = [
            [measure_python(*command).wall_seconds for command in commands]
            for _ in range(ROUND_COUNT)
        ]
        load_seconds, score_seconds = np.median(timings, axis=0)
        ratio = score_seconds / load_seconds
        print(save.__name__, dtype, f"{score_seconds:.3f} s / {load_seconds:.3f} s = {ratio:.2f}x")
