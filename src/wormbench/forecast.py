"""The public names of the forecast task."""

from typing import TYPE_CHECKING

from wormbench.harness import Harness, build_lazy_exports

_harness = Harness("forecast")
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
conditions = _harness.conditions

if TYPE_CHECKING:
    from wormbench.tasks.forecast.scoring import score as score
    from wormbench.tasks.forecast.task import Model as Model
    from wormbench.tasks.forecast.task import StreamingModel as StreamingModel
    from wormbench.tasks.forecast.training_set import TrainingSet as TrainingSet
    from wormbench.tasks.forecast.training_set import windows as windows
    from wormbench.worms.storage.reader import load as load

__getattr__, __dir__ = build_lazy_exports(
    globals(),
    {
        "load": "wormbench.worms.storage.reader",
        "score": "wormbench.tasks.forecast.scoring",
        "Model": "wormbench.tasks.forecast.task",
        "StreamingModel": "wormbench.tasks.forecast.task",
        "TrainingSet": "wormbench.tasks.forecast.training_set",
        "windows": "wormbench.tasks.forecast.training_set",
    },
)
