from . import classify as classify
from . import forecast as forecast
from . import kit as kit
from . import rollout as rollout
from .atlas.graph import Graph as Graph
from .core.errors import WormbenchError as WormbenchError
from .core.results import Result as Result
from .forecast import compare as compare
from .forecast import export as export
from .forecast import merge as merge
from .forecast import references as references
from .forecast import run as run
from .forecast import run_all as run_all
from .forecast import write_report as write_report
from .harness import task as task
from .io.files import atomic_writer as atomic_writer
from .io.files import metric_path as metric_path
from .runner.running import Run as Run
from .studies.study import study as study
from .tasks.forecast.contract import Model as Model
from .tasks.forecast.contract import StreamingModel as StreamingModel
from .tasks.forecast.scoring import score as score
from .tasks.forecast.training import TrainingSet as TrainingSet
from .worms.benchmark import Animal as Animal
from .worms.benchmark import Benchmark as Benchmark
from .worms.store import load as load

__version__: str
