"""Options that several commands share."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click import option

from wormbench.core.task import TaskMetadata, TaskOption
from wormbench.errors import WormbenchError
from wormbench.io.files import check_writable
from wormbench.io.outputs import REPORT, RESULT, OutputKind

PATH = click.Path(path_type=Path)

Decorator = Callable[[Any], Any]


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options in the given order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def include_if(condition: object, *decorators: Decorator) -> Decorator:
    """Return a decorator that adds the options only if `condition` is true."""
    return combine_options(*decorators) if condition else combine_options()


def make_data_option(metadata: TaskMetadata) -> Decorator:
    return option("--data", help=metadata.data_help)


def make_task_options(metadata: TaskMetadata, *functions: str) -> Decorator:
    """Return a decorator that adds the task's options of `functions`, such as "load"."""
    task_options = [task_option for task_option in metadata.options if task_option.of in functions]
    return combine_options(*map(_make_option, task_options))


def check_output(kind: OutputKind | None) -> Callable[[Any, Any, Path | None], Path | None]:
    """Return a callback that checks an output path before the command starts its work.

    Without `kind`, the function that writes the file checks what it would replace.
    """

    def check_path(context: Any, parameter: Any, path: Path | None) -> Path | None:
        if path:
            target = kind.check(path) if kind else check_writable(path)
            flag = parameter.opts[0]
            first_flag = context.meta.setdefault(f"output {target}", flag)
            if first_flag != flag:
                raise WormbenchError(f"{first_flag} and {flag} are both {path}. Give two paths.")
        return path

    return check_path


def _make_option(task_option: TaskOption) -> Decorator:
    name = task_option.name
    default = task_option.default
    flag_name = name.replace("_", "-")
    if isinstance(default, bool):
        flag = f"--{flag_name}/--no-{flag_name}" if default else f"--{flag_name}"
        return option(flag, name, is_flag=True, default=default, help=task_option.help)
    choices = task_option.choices
    return option(
        *(task_option.flags or [f"--{flag_name}"]),
        name,
        type=click.Choice(choices, case_sensitive=False) if choices else task_option.kind,
        default=default,
        show_default=True,
        help=task_option.help,
    )


def _check_directory(context: Any, parameter: Any, path: Path | None) -> Path | None:
    if path:
        check_writable(path / ".draft")
    return path


def _parse_folds(context: Any, parameter: Any, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(fold) for fold in text.replace(",", " ").split()]
    except ValueError:
        raise WormbenchError(f"--folds must be integers such as 0,1; got {text!r}.") from None


def _parse_settings(context: Any, parameter: Any, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator or not key.strip():
            raise WormbenchError(f"--set must be KEY=VALUE, such as epochs=10; got {pair!r}.")
        settings[key.strip()] = _parse_value(text.strip())
    return settings


def _parse_value(text: str) -> Any:
    """Parse a number, a boolean in any case, None or JSON. Return other text unchanged."""
    if text == "None":  # "none" is a string, such as a graph's name
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return text


resample = option(
    "--resample",
    type=float,
    metavar="SECONDS",
    help="Resample all recordings to this frame period.",
)
as_json = option("--json", "as_json", is_flag=True, help="Print one JSON document.")
control = option("--control", help="The condition to compare the others with. Default: all pairs.")
partial = option("--partial", is_flag=True, help="Accept input that covers only some folds.")
report = option(
    "--report", type=PATH, callback=check_output(REPORT), help="Write an HTML report here."
)
figures = combine_options(
    option(
        "--figures",
        type=click.Path(file_okay=False, path_type=Path),
        callback=_check_directory,
        help="Save the report's figures in this directory.",
    ),
    option(
        "--figure-format",
        type=click.Choice(["pdf", "svg"], case_sensitive=False),
        default="pdf",
        help="The file format of --figures. Default: pdf.",
    ),
)
result_file = option(
    "--result",
    "result_file",
    type=PATH,
    callback=check_output(RESULT),
    help="Write the result record (.json) here.",
)
folds = option("--folds", metavar="0,1", callback=_parse_folds, help="Run only these folds.")
settings = option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_settings,
    help="Set one of the model's settings, the seed or the device. Can be repeated.",
)
# The runner's execution options, which a command receives as keyword arguments.
execution = combine_options(
    option(
        "--jobs",
        type=int,
        help="Number of folds to run in parallel. Default: one per core, or fewer on a GPU.",
    ),
    option(
        "--image", help="Run in isolated containers of a Docker image, a .sif file or docker://..."
    ),
    option("--memory", help="Memory limit of each container. Default: 8g under Docker."),
    option(
        "--time-limit",
        type=float,
        help="Timeout in seconds for each fit and each copy of the model. "
        "Default: 6 hours in a container.",
    ),
    option("--scheduler", help="Send the folds to this dask scheduler."),
    option("--resume", is_flag=True, help="Finish an interrupted run of your own model."),
    option(
        "--fresh", is_flag=True, help="Do not reuse the cached folds of a baseline or an image."
    ),
)
