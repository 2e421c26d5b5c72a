"""The public names of the infer task."""

from typing import TYPE_CHECKING

from wormbench.harness import Harness, build_lazy_exports

_harness = Harness("infer")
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
    from wormbench.tasks.infer.dataset import folds as folds
    from wormbench.tasks.infer.dataset import graph as graph
    from wormbench.tasks.infer.dataset import load as load
    from wormbench.tasks.infer.imputation import fill as fill
    from wormbench.tasks.infer.plan import training_set as training_set
    from wormbench.tasks.infer.results import compare_classes as compare_classes
    from wormbench.tasks.infer.scoring import score as score
    from wormbench.tasks.infer.study import study as study
    from wormbench.tasks.infer.task import Model as Model
    from wormbench.tasks.infer.training_set import TrainingSet as TrainingSet

__getattr__, __dir__ = build_lazy_exports(
    globals(),
    {
        "folds": "wormbench.tasks.infer.dataset",
        "graph": "wormbench.tasks.infer.dataset",
        "load": "wormbench.tasks.infer.dataset",
        "fill": "wormbench.tasks.infer.imputation",
        "training_set": "wormbench.tasks.infer.plan",
        "compare_classes": "wormbench.tasks.infer.results",
        "score": "wormbench.tasks.infer.scoring",
        "study": "wormbench.tasks.infer.study",
        "Model": "wormbench.tasks.infer.task",
        "TrainingSet": "wormbench.tasks.infer.training_set",
    },
)
