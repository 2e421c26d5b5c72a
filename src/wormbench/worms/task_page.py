"""Shared parts of the worm tasks' pages in the Space: downloads, metadata and the explorer."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from wormbench.core.results import Result
from wormbench.io.archive import write_archive
from wormbench.report.components import Chart, ExplorerView, Series
from wormbench.worms import registry
from wormbench.worms.benchmark import Animal, Benchmark
from wormbench.worms.storage.npz_export import ARRAYS_FILE, META_FILE

GRAPHS = ("connectome", "shuffled:0", "shuffled:1", "shuffled:2", "nearest")
EXPORT_DESCRIPTIONS = {
    ARRAYS_FILE: "X/<animal> is the activity, with one row per frame and one column per neuron. "
    "M/<animal> is true where there is a sample, and X is 0 elsewhere.",
    META_FILE: "The neuron of each column, under neurons, and each animal's fold, under fold_of.",
}
VISIBLE_FRAME_COUNT = 300


def write_graphs(benchmark: Benchmark, path: Path) -> str:
    """Write the weights of GRAPHS to `path`, and return a description of the file."""
    graphs = {name: benchmark.graph(name) for name in GRAPHS}
    weights = {
        f"{name}/{kind}": getattr(graph, kind)
        for name, graph in graphs.items()
        for kind in ("chem", "gap")
    }
    write_archive(path, {**weights, "neurons": np.array(benchmark.neurons)})
    return (
        "The wiring and its controls. <graph>/chem counts chemical synapses and <graph>/gap gap "
        "junctions, with receivers in rows and senders in columns. The graphs are "
        f"{', '.join(GRAPHS)}."
    )


def describe_dataset(benchmark: Benchmark) -> dict[str, str]:
    """Return the rows of the page's metadata table."""
    scaling = (
        "standardised by a calibration period, and weighted by its variance when scored"
        if benchmark.causal
        else "z-scored over its whole recording"
    )
    credits = benchmark.named_dataset.credits if benchmark.named_dataset else {}
    return {
        "Frame period": f"{benchmark.period:.2g} s" if benchmark.period else "not recorded",
        "Values": f"Each identified neuron's calcium signal, {scaling}.",
        "Columns, in order": ", ".join(benchmark.neurons),
        "Wiring": registry.get_official_dataset().credits["wiring"],
        **{subject.capitalize(): credit for subject, credit in credits.items()},
        **({"Split SHA-256": registry.compute_split_digest()} if benchmark.official else {}),
    }


def compute_upload_limit(benchmark: Benchmark) -> int:
    """Return the bytes of a float64 array and a mask for each animal, plus a margin."""
    return (1 << 20) + 14 * sum(animal.x.size for animal in benchmark.animals)


def define_terms(benchmark: Benchmark, fold_definition: str) -> dict[str, str]:
    """Return the page's glossary."""
    return {
        "T": "The number of frames in an animal's recording. It can differ between animals.",
        "K": f"The number of neurons, {len(benchmark.neurons)}. Each is one column.",
        "Fold": fold_definition,
    }


def build_trace_view(
    benchmark: Benchmark,
    result: Result,
    selection: Mapping[str, str],
    get_traces: Callable[[Animal], tuple[np.ndarray, np.ndarray]],
) -> ExplorerView:
    """Plot the selected neuron's predictions over its true values.

    `get_traces` returns two (T, K) arrays by target frame: the submitted values, and the values
    that were scored once NaN was filled in. The second is NaN wherever nothing was scored.
    """
    animal_ids = list(result.per_unit)
    animal_id = selection["Animal"] if selection.get("Animal") in animal_ids else animal_ids[0]
    animal = next(animal for animal in benchmark.animals if animal.id == animal_id)
    submitted, scored = get_traces(animal)
    is_scored = ~np.isnan(scored)
    scored_neurons = [benchmark.neurons[index] for index in np.flatnonzero(is_scored.any(axis=0))]
    neuron = selection.get("Neuron", "")
    if neuron not in benchmark.neurons:
        neuron = scored_neurons[0]
    choices = {"Animal": animal_ids, "Neuron": benchmark.neurons}
    selected = {"Animal": animal_id, "Neuron": neuron}
    if neuron not in scored_neurons:
        note = f"{animal_id} has no scored {neuron}. It has {', '.join(scored_neurons)}."
        return ExplorerView(choices, selected, None, note)
    column = benchmark.neurons.index(neuron)
    frames = list(range(len(animal.x)))
    is_filled = is_scored & np.isnan(submitted)

    def extract_column(values: np.ndarray, mask: np.ndarray) -> list[float | None]:
        pairs = zip(values[:, column].tolist(), mask[:, column], strict=True)
        return [round(value, 3) if is_present else None for value, is_present in pairs]

    series = [
        Series("truth", frames, extract_column(animal.x, is_scored), line=True, muted=True),
        Series("yours", frames, extract_column(scored, is_scored & ~is_filled), line=True),
    ]
    if is_filled[:, column].any():
        series.append(Series("filled in for NaN", frames, extract_column(scored, is_filled)))
    chart = Chart(
        f"{neuron} in {animal_id}. Drag the slider to see other frames.",
        "Frame",
        "Activity (sd)",
        series,
        x_range=(0, min(VISIBLE_FRAME_COUNT, frames[-1])),
    )
    return ExplorerView(choices, selected, chart)
