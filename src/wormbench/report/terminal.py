"""Print results and tables as plain text. Users' text is never interpreted as markup."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from wormbench.core.results import Result
from wormbench.errors import render_parameters, sanitize_text
from wormbench.report import tables


def render_flags(text: str) -> str:
    """Replace parameter references with flags. The running command's options have priority."""

    def format_parameter(name: str, value: Any) -> str | None:
        root_command = click.get_current_context().find_root().command
        for option in _iterate_options(root_command, sys.argv[1:]):
            if option.name == name or f"--{name.replace('_', '-')}" in option.opts:
                return _format_flag(option, value)
        return None

    return render_parameters(text, format_parameter)


def print_message(text: str) -> None:
    """Print one line of library text, with flags for its parameters and no control characters."""
    print(sanitize_text(render_flags(text)))


def print_table(table: tables.Table) -> None:
    """Print aligned columns, which are never truncated for a narrow terminal or a pipe."""
    rows = [[sanitize_text(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{render_flags(table.title)}")
    for row_label, *values in rows:
        cells = (value.rjust(width) for value, width in zip(values, widths[1:], strict=True))
        print("  ".join(("", row_label.ljust(widths[0]), *cells)).rstrip())
    for note in table.notes:
        print_message(note)


def print_result(result: Result, references: tables.ReferenceSelection = "default") -> None:
    summary = tables.build_summary(result)
    label_width = max(8, *(len(label) + 1 for label, _ in summary))
    for label, text in summary:
        print(f"{label:<{label_width}}{sanitize_text(render_flags(text))}")
    reference_table = tables.build_reference_table(result, references)
    if reference_table.rows:
        print_table(reference_table)
    for table in tables.build_detail_tables(result):
        print_table(table)


def _iterate_options(command: click.Command, arguments: Sequence[str]) -> Iterator[click.Option]:
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in dict.fromkeys([*arguments[:1], *command.list_commands(context)]):
            if subcommand := command.get_command(context, name):
                yield from _iterate_options(subcommand, arguments[1:])
    yield from (option for option in command.params if isinstance(option, click.Option))


def _format_flag(option: click.Option, value: Any) -> str | None:
    flag = next(name for name in option.opts if name.startswith("--"))
    if value is False:
        return next(iter(option.secondary_opts), None)
    if value is True or value is ...:
        return flag
    if isinstance(value, dict):
        return " ".join(shlex.join([flag, f"{key}={item}"]) for key, item in value.items())
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return shlex.join([flag, str(value)])
