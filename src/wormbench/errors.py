"""Exception classes, and helpers for their messages.

Library code never names a command-line flag. An error message or a result's note refers to a
parameter as a keyword argument with a literal value, in backticks: `partial=True`, or `chunk=...`
for any value. That is correct as it stands in Python, and survives wrapping, the worker protocol
and JSON. Each front end rewords it with `render_parameters`.
"""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

EXTRA_OF_MODULE = {
    "torch": "baselines",
    "numba": "baselines",
    "optuna": "baselines",
    "torch_geometric": "baselines",
    "docker": "docker",
    "distributed": "cluster",
    "fastapi": "space",
    "gradio": "space",
    "plotly": "space",
}

PARAMETER_REFERENCE = r"`(\w+)=([^`\n]+)`"

# Takes a parameter's name and value (`...` for any value). Returns the front end's wording, or
# None if the front end has no such control.
ParameterFormatter = Callable[[str, Any], str | None]


class WormbenchError(ValueError):
    """A problem that the user can fix. The message names the cause and the fix.

    Attributes:
        message: The description of the problem.
        hint: Advice that a front end omits if it lacks a parameter that the advice refers to.
    """

    # Every subclass must be constructible from a message alone, as pickle requires.
    def __init__(self, message: str = "", *, hint: str = "") -> None:
        super().__init__(f"{message} {hint}" if hint else message)
        self.message = message
        self.hint = hint

    def render(self, format_parameter: ParameterFormatter) -> str:
        """Return the message and the hint in a front end's wording."""
        message = render_parameters(self.message, format_parameter)
        hint = render_parameters(self.hint, format_parameter)
        if not hint or re.search(PARAMETER_REFERENCE, hint):
            return message
        return f"{message} {hint}"


class InvalidSettingError(WormbenchError):
    """A setting is outside its valid range, which `expected` describes."""

    def __init__(
        self, message: str = "", *, name: str = "", value: Any = None, expected: str = ""
    ) -> None:
        super().__init__(message or f"`{name}` must be {expected}; got {value!r}.")
        self.name = name
        self.value = value
        self.expected = expected


class RunInterruptedError(WormbenchError):
    """A run failed after it had started, and its work may be reusable.

    Attributes:
        run_name: The run directory that holds saved fits, for `fits`. None if there is none.
        resumable: Whether `resume=True` can finish the run.
    """

    def __init__(
        self, message: str = "", *, run_name: str | None = None, resumable: bool = False
    ) -> None:
        super().__init__(message)
        self.run_name = run_name
        self.resumable = resumable


class RunKeyboardInterrupt(KeyboardInterrupt):
    """Ctrl-C during a run that `resume=True` can finish."""


def describe_error(error: Exception) -> str:
    """Return the message of an error, without the number of an `OSError`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


def render_parameters(text: str, format_parameter: ParameterFormatter) -> str:
    """Replace each parameter reference in `text` with the result of `format_parameter`."""

    def render_reference(match: re.Match[str]) -> str:
        from ast import literal_eval

        try:
            value = literal_eval(match[2])
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return match[0]  # not a literal, so not a reference
        return format_parameter(match[1], value) or match[0]

    return re.sub(PARAMETER_REFERENCE, render_reference, text)


def validate_setting(
    name: str,
    value: Any,
    expected_type: type[int | float | bool] | None = None,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    greater_than: float | None = None,
    choices: Collection[Any] | None = None,
) -> None:
    """Raise `InvalidSettingError` unless `value` is valid for the setting `name`.

    Args:
        name: The setting's name, for the message.
        value: The value to check.
        expected_type: `int`, `bool`, or `float`, which accepts any finite number and is the
            default. A bool is not a number.
        minimum: The inclusive lower bound of a number.
        maximum: The inclusive upper bound of a number.
        greater_than: The exclusive lower bound of a number.
        choices: The allowed values, instead of a type and bounds.
    """
    from numbers import Integral, Real

    if choices is not None:
        is_valid = value in list(choices)
        expected = f"one of {', '.join(map(repr, choices))}"
    elif expected_type is bool:
        is_valid = isinstance(value, bool)
        expected = "true or false"
    else:
        bounds = [
            (symbol, compare, bound)
            for symbol, compare, bound in (
                (">", operator.gt, greater_than),
                (">=", operator.ge, minimum),
                ("<=", operator.le, maximum),
            )
            if bound is not None
        ]
        is_valid = (
            isinstance(value, Integral if expected_type is int else Real)
            and not isinstance(value, bool)
            and math.isfinite(value)
            and all(compare(value, bound) for _, compare, bound in bounds)
        )
        type_name = "an integer" if expected_type is int else "a finite number"
        limits = " and ".join(f"{symbol} {bound}" for symbol, _, bound in bounds)
        expected = f"{type_name} {limits}".strip()
    if not is_valid:
        raise InvalidSettingError(name=name, value=value, expected=expected)


def format_name_list(names: Iterable[str], max_items: int = 3) -> str:
    """Join the first `max_items` names, each truncated to 60 characters, and count the rest."""
    names = list(names)
    text = ", ".join(name if len(name) <= 60 else name[:57] + "..." for name in names[:max_items])
    return text if len(names) <= max_items else f"{text} and {len(names) - max_items} more"


def sanitize_text(text: object, max_length: int = 2000) -> str:
    """Truncate untrusted text, and replace its non-printable characters with spaces."""
    return "".join(
        character if character.isprintable() else " " for character in str(text)[:max_length]
    )


@contextmanager
def explain_missing_extras() -> Iterator[None]:
    """Convert a failed import of an optional library to an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in EXTRA_OF_MODULE:
            raise
        raise WormbenchError(
            f"This needs {error.name}, which is not installed. Run: "
            f'pip install "wormbench[{EXTRA_OF_MODULE[error.name]}]"'
        ) from None
