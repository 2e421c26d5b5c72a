"""Select the tasks to serve, and load their benchmarks."""

import os
import sys
from collections.abc import Mapping
from contextlib import chdir, suppress
from tempfile import TemporaryDirectory
from typing import Any

from wormbench.core.task_registry import get_hub_name, get_main_task_name, list_tasks
from wormbench.harness import Harness


def load_benchmarks(
    data: str | None, task_datasets: Mapping[str, str | None], **load_options: Any
) -> dict[str, Any]:
    """Load each task from `task_datasets`, else from the main task's dataset, else from none."""
    main_name = get_main_task_name()
    benchmarks = {main_name: Harness(main_name).load(data, **load_options)}
    # Other tasks expose only the data that the main task exposes, which is never a training set.
    main_dataset = (
        load_options.get("test_data")
        or data
        or os.environ.get("WORMBENCH_DATA")
        or get_hub_name(main_name)
    )
    for name in list_tasks():
        if name == main_name:
            continue
        variable = f"WORMBENCH_{name.upper().replace('-', '_')}_DATA"
        if dataset := task_datasets.get(name) or os.environ.get(variable):
            benchmarks[name] = Harness(name).load(dataset)
        elif (benchmark := _load_default_benchmark(name, main_dataset)) is not None:
            benchmarks[name] = benchmark
        else:
            print(f"For a page of {name}, give --{name}-data or set {variable}.", file=sys.stderr)
    return benchmarks


def _load_default_benchmark(name: str, main_dataset: str) -> Any:
    """Return None on any failure, so that an unconfigured task cannot stop the server."""
    with suppress(Exception):
        return Harness(name).load(main_dataset)
    # Served data is downloadable, so a dataset in the working directory must not be discovered.
    with suppress(Exception), TemporaryDirectory() as empty_directory, chdir(empty_directory):
        return Harness(name).load()
    return None
