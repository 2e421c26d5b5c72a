"""The public names of the rollout task."""

from typing import TYPE_CHECKING

from wormbench.harness import Harness, build_lazy_exports

_harness = Harness("rollout")
run = _harness.run
run_all = _harness.run_all
compare = _harness.compare
merge = _harness.merge
export = _harness.export
write_report = _harness.write_report
references = _harness.references
check = _harness.check
table = _harness.table
save_figures = _harness.save_figures

if TYPE_CHECKING:
    from wormbench.tasks.rollout.benchmark import Benchmark as Benchmark
    from wormbench.tasks.rollout.nethobench import realism as realism
    from wormbench.tasks.rollout.reader import load as load
    from wormbench.tasks.rollout.scoring import score as score
    from wormbench.tasks.rollout.task import Model as Model
    from wormbench.tasks.rollout.training_set import TrainingSet as TrainingSet

__getattr__, __dir__ = build_lazy_exports(
    globals(),
    {
        "Benchmark": "wormbench.tasks.rollout.benchmark",
        "realism": "wormbench.tasks.rollout.nethobench",
        "score": "wormbench.tasks.rollout.scoring",
        "load": "wormbench.tasks.rollout.reader",
        "Model": "wormbench.tasks.rollout.task",
        "TrainingSet": "wormbench.tasks.rollout.training_set",
    },
)
