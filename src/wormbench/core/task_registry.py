"""Find built-in and installed tasks by name."""

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from wormbench.core.task import Task, TaskMetadata, TaskReport
from wormbench.errors import WormbenchError, sanitize_text

ENTRY_POINT_GROUP = "wormbench.tasks"
BUILTIN_TASKS_DIRECTORY = Path(__file__).parents[1] / "tasks"


def list_builtin_tasks() -> list[str]:
    """Return the names of the built-in tasks, without importing them."""
    names = os.listdir(BUILTIN_TASKS_DIRECTORY)  # noqa: PTH208
    return sorted(name for name in names if name.isalpha())


def list_tasks() -> list[str]:
    """Return the names of the built-in tasks, then those of the installed ones."""
    from importlib.metadata import entry_points

    installed_names = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*list_builtin_tasks(), *installed_names]))


@cache
def get_main_task_name() -> str:
    return next(name for name in list_builtin_tasks() if find_task(name).metadata.is_main)


@cache
def find_task(name: str) -> Task[Any]:
    """Return the single instance of a built-in or installed task."""
    if name in list_builtin_tasks():
        module = import_module(f"wormbench.tasks.{name}.task")
        return getattr(module, f"{name.capitalize()}Task")()
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            return _instantiate_task(entry_point.load())
        except Exception as error:  # importing a plug-in runs arbitrary code
            raise WormbenchError(
                f"The task plug-in {name!r} ({entry_point.value}) failed to load. "
                f"{type(error).__name__}: {error}"
            ) from error
    raise WormbenchError(
        f"There is no task named {sanitize_text(name, 60)!r}. Use {', '.join(list_tasks())}, or "
        "install the package that provides it."
    )


def _instantiate_task(task_class: object) -> Task[Any]:
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise TypeError("The entry point must name a subclass of wormbench.kit.Task.")
    task = task_class()
    for name, expected_type in (("metadata", TaskMetadata), ("report", TaskReport)):
        if not isinstance(getattr(task, name, None), expected_type):
            raise TypeError(
                f"{task_class.__name__}.{name} must be an instance of {expected_type.__name__}."
            )
    return task


def get_hub_name(task: str) -> str:
    """Return the name of a task's official dataset on the Hub."""
    return "wormbench" if find_task(task).metadata.is_main else f"wormbench-{task}"
