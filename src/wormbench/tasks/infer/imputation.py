"""Write inferred traces for the neurons that recordings lack, with their measured accuracy."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wormbench.atlas.anatomy import extend_to_all_neurons, get_neuron_class
from wormbench.atlas.graph import Graph
from wormbench.core.results import Result
from wormbench.errors import WormbenchError, format_name_list
from wormbench.harness import Harness
from wormbench.io.archive import open_archive
from wormbench.io.files import PathLike, write_directory_atomically
from wormbench.report.tables import build_summary
from wormbench.runner.run import Run
from wormbench.tasks.infer import dataset
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.drop_reasons import is_exclusion
from wormbench.worms.sources.recording import identify_neurons

# No reader parses such a label as a neuron, so inferred traces cannot be loaded as recordings.
COLUMN_LABEL_TEMPLATE = "{} (inferred)"
README_TEMPLATE = """\
These traces are INFERRED, not recorded.

Each animal's file has a column for every neuron that was not recorded in that animal. Values are
in standard deviations of the true trace, and stay near 0 where the model knows little.

accuracy.csv says how far to trust each neuron. Its r2 is the share of variance that the model
explained when the neuron's class was hidden from it. A class that the dataset lacks cannot be
tested, so its r2 is empty. The tested classes are then the only guide. They are the best recorded
ones, so expect less of the others.

{notes}

The test, whose record is result.json:

{summary}
"""


def fill(
    out: PathLike,
    benchmark: Benchmark | None = None,
    *,
    model: str | type = "gp",
    animals: Sequence[str] = (),
    graph: Graph | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Write a table of inferred traces for each animal, and their accuracy, to the directory `out`.

    Returns the model's result on hidden classes. `options` are those of `run`.
    """
    benchmark = benchmark or dataset.load()
    selected_animals = select_animals(benchmark, animals)
    output_directory = Path(out)
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise WormbenchError(f"{output_directory} is in use. Choose a new or empty directory.")
    cells = extend_to_all_neurons(benchmark.neurons)
    with (
        write_directory_atomically(output_directory) as staging_directory,
        TemporaryDirectory() as temporary_directory,
    ):
        predictions_path = Path(temporary_directory, "all.npz")
        run = Run(model, graph, settings or {}, predictions_path, {"unrecorded": True})
        (result,) = Harness("infer").run_all([run], benchmark, **options)
        with open_archive(predictions_path) as archive:
            for animal in selected_animals:
                file_name = re.sub(r"[/\\]", "_", animal.id) + ".inferred.csv"
                _write_traces(staging_directory / file_name, animal, cells, archive.read(animal.id))
        _write_accuracy(staging_directory / "accuracy.csv", cells, result, benchmark)
        result.save(staging_directory / "result.json")
        _write_readme(staging_directory / "README.txt", result, selected_animals)
    return result


def select_animals(benchmark: Benchmark, animal_ids: Sequence[str]) -> list[Animal]:
    """Return the animals with these ids, each once, or all animals if there are no ids."""
    animal_by_id = {animal.id: animal for animal in benchmark.animals}
    unknown_ids = [animal_id for animal_id in animal_ids if animal_id not in animal_by_id]
    if unknown_ids:
        raise WormbenchError(
            f"There is no animal {format_name_list(unknown_ids)}. The dataset has "
            f"{format_name_list(animal_by_id)}."
        )
    return [animal_by_id[animal_id] for animal_id in dict.fromkeys(animal_ids or animal_by_id)]


def summarize_class_scores(result: Result) -> str:
    """Return a sentence on the distribution of R² over classes."""
    scores = np.array([row["r2"] for row in result.breakdown["class"].values()])
    return (
        f"The {len(scores)} tested classes have a median R² of {np.median(scores):.2f}, and "
        f"{(scores <= 0).sum()} did no better than a constant."
    )


def describe_excluded_traces(animals: Sequence[Animal]) -> list[str]:
    """Return a note on the recorded traces that the build excluded, if there are any."""
    counts = _count_excluded_neurons(animals)
    if not counts:
        return []
    return [
        f"{counts.total()} traces of {format_name_list(sorted(counts), 10)} were recorded but "
        "excluded by the build, and are not inferred. Use the recordings for them. To give the "
        "model the neurons that were excluded for low coverage, build the dataset with "
        "`coverage=0`."
    ]


def _find_excluded_neurons(animal: Animal) -> set[str]:
    """Return the neurons that were recorded in `animal` but are not in the dataset."""
    return {
        neuron
        for label, reason in animal.dropped.items()
        if is_exclusion(reason)
        for neuron in identify_neurons([label])[0]
    }


def _count_excluded_neurons(animals: Sequence[Animal]) -> Counter[str]:
    return Counter(neuron for animal in animals for neuron in _find_excluded_neurons(animal))


def _write_traces(path: Path, animal: Animal, cells: Sequence[str], traces: np.ndarray) -> None:
    """Write the columns of `traces` for the cells that were not recorded in `animal`."""
    recorded_cells = {cells[column] for column in np.flatnonzero(animal.mask.any(axis=0)).tolist()}
    recorded_cells |= _find_excluded_neurons(animal)
    columns = [column for column, cell in enumerate(cells) if cell not in recorded_cells]
    time_label = "frame" if animal.time is None else "time"
    times = np.arange(len(traces)) if animal.time is None else animal.time
    labels = [COLUMN_LABEL_TEMPLATE.format(cells[column]) for column in columns]
    np.savetxt(
        path,
        np.column_stack([times, traces[:, columns]]),
        fmt=["%.15g", *["%.4f"] * len(columns)],
        delimiter=",",
        header=",".join([time_label, *labels]),
        comments="",
    )


def _write_accuracy(path: Path, cells: Sequence[str], result: Result, benchmark: Benchmark) -> None:
    """Write each cell's R², or else that of its class, with the basis of the figure."""
    excluded_counts = _count_excluded_neurons(benchmark.animals)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["neuron", "class", "r2", "animals", "basis"])
        for cell in sorted(cells):
            class_name = get_neuron_class(cell)
            if metrics := result.breakdown["neuron"].get(cell):
                basis = "this neuron with its class hidden"
            elif metrics := result.breakdown["class"].get(class_name):
                basis = "the other neurons of its class"
            elif count := excluded_counts[cell]:
                basis = f"untested: recorded in {count} of the animals but excluded by the build"
            else:
                basis = "untested"
            r2_text = f"{metrics['r2']:.3f}" if metrics else ""
            animal_count = metrics["animals"] if metrics else 0
            writer.writerow([cell, class_name, r2_text, animal_count, basis])


def _write_readme(path: Path, result: Result, animals: Sequence[Animal]) -> None:
    summary = "\n".join(f"{label}: {text}" for label, text in build_summary(result))
    notes = "\n\n".join([summarize_class_scores(result), *describe_excluded_traces(animals)])
    path.write_text(README_TEMPLATE.format(notes=notes, summary=summary), encoding="utf-8")
