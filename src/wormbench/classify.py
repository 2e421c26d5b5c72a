"""The public names of the classify task."""

from typing import TYPE_CHECKING

from wormbench.harness import Harness, build_lazy_exports

_harness = Harness("classify")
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
    from wormbench.tasks.classify.benchmark import Benchmark as Benchmark
    from wormbench.tasks.classify.benchmark import load as load
    from wormbench.tasks.classify.official import TYPES as TYPES
    from wormbench.tasks.classify.scoring import score as score
    from wormbench.tasks.classify.task import Model as Model
    from wormbench.tasks.classify.training_set import TrainingSet as TrainingSet
    from wormbench.tasks.classify.training_set import standardised as standardised

__getattr__, __dir__ = build_lazy_exports(
    globals(),
    {
        "Benchmark": "wormbench.tasks.classify.benchmark",
        "TYPES": "wormbench.tasks.classify.official",
        "score": "wormbench.tasks.classify.scoring",
        "load": "wormbench.tasks.classify.benchmark",
        "Model": "wormbench.tasks.classify.task",
        "TrainingSet": "wormbench.tasks.classify.training_set",
        "standardised": "wormbench.tasks.classify.training_set",
    },
)
