"""Convert recordings to activity, and write the task as a dataset directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from wormbench.errors import WormbenchError
from wormbench.io import dataset_writer
from wormbench.tasks.classify import official
from wormbench.tasks.classify.benchmark import DATASET_KIND, Benchmark
from wormbench.tasks.classify.features import Activity, Traces, pack_activity
from wormbench.worms.build.invalid_samples import mask_invalid_samples
from wormbench.worms.sources import SIMULATED_PREFIX
from wormbench.worms.sources.recording import Recording, identify_neurons, standardize_traces
from wormbench.worms.sources.resample import align_sampling_rates

HOLDOUT_SPLITS = ("train", "validation", "test")
# The prefix of the config names of each cross-validation split.
CONFIG_PREFIXES = {"grouped": "fold", "stratified": "stratified"}


def build_activity(recordings: Sequence[Recording], resample: float | None = None) -> Activity:
    """Return the standardised traces of the identified neurons, at one sampling period."""
    if any(recording.animal.startswith(SIMULATED_PREFIX) for recording in recordings):
        raise WormbenchError(
            "The activity of simulated worms does not depend on neuron type. Use real recordings."
        )
    recordings, period = align_sampling_rates(list(map(mask_invalid_samples, recordings)), resample)
    traces = []
    for recording in sorted(recordings, key=lambda recording: recording.name):
        columns, _ = identify_neurons(recording.labels)
        if not columns:
            raise WormbenchError(
                f"No label in {recording.animal} names a single neuron, such as AVAL. Remove that "
                "recording."
            )
        values, mask = standardize_traces(recording.traces[:, list(columns.values())])
        traces.append(Traces(recording.name, list(columns), np.where(mask, values, np.nan)))
    return Activity(traces, period)


def check_destination(output_directory: Path, with_activity: bool) -> None:
    """Raise if a build would overwrite other files, or drop a dataset's recordings."""
    dataset_writer.check_destination(DATASET_KIND, output_directory)
    if with_activity or not (output_directory / DATASET_KIND.manifest_file).exists():
        return
    if DATASET_KIND.read_manifest(output_directory).get("recordings"):
        raise WormbenchError(
            f"{output_directory} holds recordings, which this build would drop. "
            "Pass `source=...`, or another `out=...`."
        )


def save_dataset(
    activity: Activity | None, output_directory: Path, hub_id: str | None = None
) -> Benchmark:
    benchmark = Benchmark(recorded_activity=activity)
    activity_fields, arrays = pack_activity(activity)
    manifest = {"task": "classify", **activity_fields}
    card_values = {
        "benchmark": benchmark,
        "address": hub_id or output_directory.resolve().name,
        "credits": official.load_metadata()["credits"],
    }
    tables = _iter_tables(benchmark)
    content = dataset_writer.DatasetContent(
        "classify", manifest, arrays, tables, _build_configs(), "classify.md", card_values
    )
    dataset_writer.write_dataset(DATASET_KIND, content, output_directory)
    return benchmark


def _build_configs() -> dict[str, dict[str, list[str]]]:
    """Return the names of the tables in each split of each `datasets` config."""
    configs = {"default": {f"fold{fold}": [f"grouped{fold}"] for fold in official.FOLDS}}
    for split, prefix in CONFIG_PREFIXES.items():
        table_names = [f"{split}{fold}" for fold in official.FOLDS]
        for fold, test_table in enumerate(table_names):
            train_tables = [name for name in table_names if name != test_table]
            validation_table = table_names[(fold + 1) % len(table_names)]
            configs[f"{prefix}{fold}"] = {"train": train_tables, "test": [test_table]}
            configs[f"{prefix}{fold}_dev"] = {
                "train": [name for name in train_tables if name != validation_table],
                "validation": [validation_table],
            }
    for fold in official.FOLDS:
        configs[f"holdout{fold}"] = {split: [f"holdout{fold}-{split}"] for split in HOLDOUT_SPLITS}
    return configs


def _iter_tables(benchmark: Benchmark) -> Iterator[tuple[str, pa.Table]]:
    neurons = benchmark.neurons
    feature_columns = {
        name: dataset_writer.to_list_column(benchmark.get_feature(name).astype(np.float32))
        for name in benchmark.feature_names
    }
    table = pa.table(
        {
            "neuron": neurons,
            "class": list(benchmark.classes.values()),
            "type": list(benchmark.types.values()),
            **feature_columns,
        }
    )
    for split in CONFIG_PREFIXES:
        for index, fold in official.build_folds(split, neurons).items():
            yield f"{split}{index}", table.filter(np.isin(neurons, fold.test))
    for index, fold in official.build_folds("holdouts", neurons).items():
        is_validation = np.isin(neurons, fold.validation[0])
        is_test = np.isin(neurons, fold.test)
        masks = (~is_validation & ~is_test, is_validation, is_test)
        for split, mask in zip(HOLDOUT_SPLITS, masks, strict=True):
            yield f"holdout{index}-{split}", table.filter(mask)
    graph = benchmark.graph("connectome")
    yield "edges", dataset_writer.build_edge_table(neurons, graph.chem, graph.gap)
