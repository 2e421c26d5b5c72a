"""Time whole commands, and print the Markdown table of docs/speed.md. Run it on an idle machine.

Each time is the minimum over the rounds. Every command starts with an empty cache, so no work is
reused. With --against, two checkouts alternate, and a second table compares them.
"""

import argparse
import configparser
import os
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import CommandFailedError, ResourceUsage, measure_python

MODELS_SOURCE = """
import torch

class Trivial:
    def fit(self, train):
        self.factor = torch.full((len(train.neurons),), 0.7)

    def predict(self, x, mask):
        return self.factor * torch.from_numpy(x)

class Steps:
    fit = Trivial.fit
    step = Trivial.predict
"""
FIVE_FITS_SOURCE = """
import wormbench
from wormbench_baselines.forecast.ridge import Ridge

benchmark = wormbench.load()
for fold in benchmark.folds:
    animals = benchmark.split(fold)[0]
    graph = benchmark.graph("connectome")
    Ridge().fit(wormbench.TrainingSet(animals, benchmark.neurons, benchmark.horizon, graph, fold))
"""
# This command writes the files that `score` and `table` read.
RIDGE_COMMAND = "run ridge --out ridge.npz --result ridge.json"
COMMANDS = [
    "run models.py:Trivial",
    RIDGE_COMMAND,
    "score ridge.npz",
    "classify run gcn",
    "study",
    "demo",
    "run models.py:Steps",
    "check models.py:Trivial",
    "run ridge --validate",
    "infer run linear",
    "table ridge.json published/gnn_connectome",
]
# Maps a command to the description and the source of Python code that it cannot avoid running.
LOWER_BOUNDS = {
    "run models.py:Trivial": ("one import of torch", "import torch"),
    RIDGE_COMMAND: ("its five fits in one process", FIVE_FITS_SOURCE),
}


class Checkout:
    """A source tree of wormbench, with a temporary directory in which its commands run."""

    def __init__(self, root: Path, temp_directory: Path, dataset_path: Path) -> None:
        self.working_directory = temp_directory / "work"
        self.working_directory.mkdir(parents=True)
        (self.working_directory / "models.py").write_text(MODELS_SOURCE)
        write_entry_points(root, temp_directory)
        import_paths = (temp_directory, root.resolve() / "src", root.resolve() / "baselines")
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
            "WORMBENCH_DATA": str(dataset_path.resolve()),
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def measure_python(self, *arguments: str) -> ResourceUsage:
        with TemporaryDirectory() as cache_directory:
            environment = self.environment | {"WORMBENCH_CACHE": cache_directory}
            return measure_python(*arguments, cwd=self.working_directory, environment=environment)

    def measure_command(self, command: str) -> ResourceUsage:
        return self.measure_python("-m", "wormbench", *command.split())


@dataclass(frozen=True)
class CommandTiming:
    command: str
    current: ResourceUsage
    reference: ResourceUsage | None
    lower_bound: ResourceUsage | None

    @property
    def label(self) -> str:
        return f"`{self.command.partition(' --out')[0]}`"


def write_entry_points(root: Path, directory: Path) -> None:
    """Write the entry points of the checkout at `root`, to shadow the installed wormbench's."""
    metadata_directory = directory / "wormbench-0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: wormbench\nVersion: 0\n")
    project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (metadata_directory / "entry_points.txt").open("w") as file:
        entry_points.write(file)


def select_fastest(usages: list[ResourceUsage]) -> ResourceUsage:
    return min(usages, key=lambda usage: usage.wall_seconds)


def time_command(
    command: str, current: Checkout, reference: Checkout | None, round_count: int
) -> CommandTiming:
    current_usages = []
    reference_usages = []
    lower_bound_usages = []
    for _ in range(round_count):
        current_usages.append(current.measure_command(command))
        if reference:
            try:
                reference_usages.append(reference.measure_command(command))
            except CommandFailedError as error:  # an earlier release may lack the command
                print(f"In the other checkout, {error}", file=sys.stderr)
        if command in LOWER_BOUNDS:
            lower_bound_usages.append(current.measure_python("-c", LOWER_BOUNDS[command][1]))
    return CommandTiming(
        command,
        select_fastest(current_usages),
        select_fastest(reference_usages) if reference_usages else None,
        select_fastest(lower_bound_usages) if lower_bound_usages else None,
    )


def format_times(usage: ResourceUsage, decimals: int) -> list[str]:
    return [f"{usage.wall_seconds:.{decimals}f} s", f"{usage.cpu_seconds:.{decimals}f} s"]


def format_lower_bound(timing: CommandTiming) -> str:
    if timing.lower_bound is None:
        return ""
    seconds = timing.lower_bound.wall_seconds
    description = LOWER_BOUNDS[timing.command][0]
    return f"{timing.current.wall_seconds / seconds:.1f}× {description} ({seconds:.1f} s)"


def format_reference(timing: CommandTiming) -> list[str]:
    if timing.reference is None:
        return ["failed", "", ""]
    speedup = timing.reference.wall_seconds / timing.current.wall_seconds
    return [*format_times(timing.reference, 2), f"{speedup:.2f}×"]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--data", type=Path, default=os.environ.get("WORMBENCH_DATA", "wormbench"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="time only the commands that contain this text")
    options = parser.parse_args()
    commands = [command for command in COMMANDS if options.only in command]
    with TemporaryDirectory() as temp_directory:
        root = Path(__file__).resolve().parents[1]
        current = Checkout(root, Path(temp_directory, "current"), options.data)
        reference = None
        if options.against:
            reference = Checkout(options.against, Path(temp_directory, "reference"), options.data)
        if RIDGE_COMMAND not in commands and any(" ridge." in command for command in commands):
            commands.insert(0, RIDGE_COMMAND)
        print_header("Command", "Wall time", "CPU time", "Ratio to a lower bound")
        timings = []
        for command in commands:
            timing = time_command(command, current, reference, options.rounds)
            print_row(timing.label, *format_times(timing.current, 1), format_lower_bound(timing))
            timings.append(timing)
    if reference:
        print()
        print_header(
            "Command", "Wall time", "CPU time", "Other wall time", "Other CPU time", "Speed-up"
        )
        for timing in timings:
            print_row(timing.label, *format_times(timing.current, 2), *format_reference(timing))


if __name__ == "__main__":
    main()
