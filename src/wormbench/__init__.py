"""Does the C. elegans wiring diagram help predict brain activity?"""

from typing import TYPE_CHECKING

from wormbench.lazy import lazy_names

__version__ = "0.2.0"

if TYPE_CHECKING:
    from wormbench import classify as classify
    from wormbench import rollout as rollout
    from wormbench.atlas.graph import Graph as Graph
    from wormbench.core.errors import WormbenchError as WormbenchError
    from wormbench.core.results import Result as Result
    from wormbench.io.files import atomic_writer as atomic_writer
    from wormbench.io.files import metric_path as metric_path
    from wormbench.studies.study import study as study
    from wormbench.tasks.forecast.entries import compare as compare
    from wormbench.tasks.forecast.plan import Run as Run
    from wormbench.tasks.forecast.plan import run as run
    from wormbench.tasks.forecast.plan import run_all as run_all
    from wormbench.tasks.forecast.scoring import score as score
    from wormbench.tasks.forecast.training import TrainingSet as TrainingSet
    from wormbench.worms.benchmark import Animal as Animal
    from wormbench.worms.benchmark import Benchmark as Benchmark
    from wormbench.worms.store import load as load

_MODULE_OF = {
    "Animal": "worms.benchmark",
    "Benchmark": "worms.benchmark",
    "Graph": "atlas.graph",
    "Result": "core.results",
    "Run": "tasks.forecast.plan",
    "TrainingSet": "tasks.forecast.training",
    "WormbenchError": "core.errors",
    "atomic_writer": "io.files",
    "classify": "classify",
    "compare": "tasks.forecast.entries",
    "load": "worms.store",
    "metric_path": "io.files",
    "rollout": "rollout",
    "run": "tasks.forecast.plan",
    "run_all": "tasks.forecast.plan",
    "score": "tasks.forecast.scoring",
    "study": "studies.study",
}
__all__ = list(_MODULE_OF)


__getattr__ = lazy_names(_MODULE_OF)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
