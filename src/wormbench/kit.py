"""The public API for task plug-ins. docs/adding-a-task.md is the guide."""

from wormbench.core.results import BenchmarkId, Result
from wormbench.core.stats import Comparison, bootstrap_mean, compare_paired
from wormbench.core.task import FileGuard, Task, TaskMetadata, TaskOption, TaskReport
from wormbench.core.training_set import BaseTrainingSet
from wormbench.io.archive import open_archive, write_archive
from wormbench.io.files import compute_digest
from wormbench.report.components import (
    Chart,
    ExplorerView,
    Finding,
    ReferenceLabels,
    Series,
    SubmissionGuide,
)
from wormbench.report.tables import Table
from wormbench.runner.plan import (
    DisqualifiedError,
    FitSpec,
    ModelClient,
    ModelClientFactory,
    ModelOutputs,
    RequestEvaluator,
    RunConfig,
    RunPlan,
    build_predict_request,
)
from wormbench.worms.guard import build_worm_file_guard

__all__ = [
    "BaseTrainingSet",
    "BenchmarkId",
    "Chart",
    "Comparison",
    "DisqualifiedError",
    "ExplorerView",
    "FileGuard",
    "Finding",
    "FitSpec",
    "ModelClient",
    "ModelClientFactory",
    "ModelOutputs",
    "ReferenceLabels",
    "RequestEvaluator",
    "Result",
    "RunConfig",
    "RunPlan",
    "Series",
    "SubmissionGuide",
    "Table",
    "Task",
    "TaskMetadata",
    "TaskOption",
    "TaskReport",
    "bootstrap_mean",
    "build_predict_request",
    "build_worm_file_guard",
    "compare_paired",
    "compute_digest",
    "open_archive",
    "write_archive",
]
