"""The `wormbench` command. Each command imports what it needs, so that start-up stays quick."""

import atexit
import gc
import shlex
import signal
import sys

import click

from wormbench import __version__
from wormbench.cli.groups import RootGroup
from wormbench.console.output import enable_ascii_fallback
from wormbench.errors import (
    RunInterruptedError,
    RunKeyboardInterrupt,
    WormbenchError,
    describe_error,
    sanitize_text,
)


@click.group(cls=RootGroup)
@click.version_option(__version__)
def app() -> None:
    """Does the C. elegans wiring diagram help predict brain activity?"""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    enable_ascii_fallback()
    # Imported objects are never garbage, and scanning them takes a tenth of a short command's time.
    gc.freeze()
    atexit.register(gc.freeze)
    try:
        app(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:
        is_resumable = isinstance(error.__cause__, RunKeyboardInterrupt)
        hints = [_format_resume_hint()] if is_resumable else []
        print("Interrupted.", *hints, sep="\n", file=sys.stderr)
        sys.exit(130)
    except (WormbenchError, OSError) as error:
        lines = map(sanitize_text, _format_error(error).splitlines())
        print("Error: " + "\n".join(lines), file=sys.stderr)
        sys.exit(2)


def _format_error(error: Exception) -> str:
    """Return the message with flags for its parameters, and the commands that reuse a run."""
    from wormbench.report.terminal import render_flags

    with click.Context(app):
        lines = [render_flags(describe_error(error))]
    if isinstance(error, RunInterruptedError):
        if error.resumable:
            lines.append(_format_resume_hint())
        if error.run_name and "run" in sys.argv[1:3]:
            lines.append(
                "The fit is kept. To try a corrected model on it without training, add: "
                f"--fits {error.run_name}"
            )
    return "\n".join(lines)


def _format_resume_hint() -> str:
    arguments = [argument for argument in sys.argv[1:] if argument not in ("--resume", "--fresh")]
    command = shlex.join(["wormbench", *arguments, "--resume"])
    return f"Finished folds are kept. To finish the run: {command}"
