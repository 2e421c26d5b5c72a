"""`wormbench.infer.study`: the test of a graph against its null models, on this task."""

from functools import partial

from wormbench.studies.study import study as run_study

study = partial(run_study, task="infer")
