"""Time `infer run linear` against the same computation in one process, and time a study."""

from measurement import measure_python, measure_wormbench

SINGLE_PROCESS_SOURCE = """
from wormbench import infer
from wormbench_baselines.infer.linear import Linear

benchmark = infer.load()
graph = infer.graph(benchmark)
traces = {animal.id: 0 * animal.x for animal in benchmark.animals}
for fold in range(len(infer.folds(benchmark))):
    train = infer.training_set(benchmark, fold, graph)
    model = Linear()
    model.fit(train)
    for animal in train:
        traces[animal.id] += model.predict(animal.x, animal.mask)
infer.score(traces, benchmark)
"""

single_process = measure_python("-c", SINGLE_PROCESS_SOURCE)
print(f"in one process: {single_process}")
run = measure_wormbench("infer", "run", "linear", "--fresh")
print(f"infer run linear: {run}, {run.wall_seconds / single_process.wall_seconds:.1f}x as long")
for rung in ("lengths", "classes"):
    study = measure_wormbench("infer", "study", "--rung", rung)
    print(f"200 nulls of {rung}: {study}, {study.wall_seconds / run.wall_seconds:.1f}x the run")
