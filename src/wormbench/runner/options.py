"""Validate the options of a run, and the settings of its model."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wormbench.errors import WormbenchError
from wormbench.runner.environment import count_cpus
from wormbench.runner.worker.model_loader import build_model_reference

MAX_SEED = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    jobs: int | None = None  # concurrent jobs; by default one per CPU
    jobs_per_gpu: int = 1  # caps that default when the jobs use GPUs
    image: str | None = None
    scheduler: str | None = None
    memory: str | None = None  # per container
    time_limit: float | None = None  # in seconds, for the fit and for each copy of the model
    probes: bool = True
    validate: bool = False  # score each fold's validation units instead of its test units
    fresh: bool = False  # reuse no work, even of a baseline or an image
    resume: bool = False  # finish an interrupted run of any other model
    debug: bool = False  # run the model in this process
    fits: Any = None  # an earlier run, whose saved states are loaded instead of fitting
    check_saving: bool = False  # compare a restored copy with the model that was fitted
    progress: bool = True

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise WormbenchError(f"`jobs=...` must be above zero; got {self.jobs!r}.")
        if self.time_limit is not None and self.time_limit <= 0:
            raise WormbenchError(f"`time_limit=...` must be above zero; got {self.time_limit!r}.")
        if self.memory and not self.image:
            raise WormbenchError("`memory=...` limits a container, so it needs `image=...`.")
        if self.fresh and self.resume:
            raise WormbenchError(
                "`fresh=True` reuses no work, so it cannot be combined with `resume=True`."
            )
        if self.debug and (self.image or self.scheduler or self.time_limit):
            raise WormbenchError(
                "`debug=True` runs in this process. Drop `image=...`, `scheduler=...` and "
                "`time_limit=...`."
            )
        if (self.debug or self.fits) and self.resume:
            raise WormbenchError("`debug=True` and `fits=...` start a new run. Drop `resume=True`.")

    def get_concurrency(self, job_count: int, gpu_count: int) -> int:
        """Return how many jobs run at a time. `gpu_count` is 0 for a model that uses no GPU."""
        gpu_limit = self.jobs_per_gpu * gpu_count or job_count
        return min(job_count, self.jobs or min(gpu_limit, count_cpus()))


def build_model_fields(task: str, model: str | type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields from which a worker builds the model."""
    try:
        model_settings = json.loads(json.dumps(dict(settings), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise WormbenchError(
            f"Settings are recorded as JSON, so must be plain values: {error}."
        ) from None
    seed = model_settings.pop("seed", 0)
    device = model_settings.pop("device", "auto")
    if type(seed) is not int or not 0 <= seed <= MAX_SEED:
        raise WormbenchError(f"seed must be an integer from 0 to {MAX_SEED}; got {seed!r}.")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(device)):
        raise WormbenchError(f"device must be auto, cpu, cuda, cuda:N or mps; got {device!r}.")
    return {
        "task": task,
        "model": build_model_reference(model),
        "settings": model_settings,
        "seed": seed,
        "device": device,
    }


def requests_gpu(model_fields: Mapping[str, Any]) -> bool:
    return bool(model_fields["device"].startswith("cuda"))
