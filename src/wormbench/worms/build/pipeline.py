"""Build the benchmark from any source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.errors import WormbenchError
from wormbench.io.files import sample_fingerprint
from wormbench.worms import registry
from wormbench.worms.benchmark import Benchmark
from wormbench.worms.build.config import BuildConfig
from wormbench.worms.build.preprocess import preprocess
from wormbench.worms.build.quality_checks import reject_smoothed_traces
from wormbench.worms.sources.directory import read_directory
from wormbench.worms.sources.recording import ReadOptions, Recording
from wormbench.worms.sources.remote import read_dandi, read_mirror
from wormbench.worms.sources.simulator import simulate
from wormbench.worms.storage import reader
from wormbench.worms.storage.npz_export import ARRAYS_FILE, import_npz


def build_benchmark(
    source: str, config: BuildConfig | None = None, **simulator_options: Any
) -> Benchmark:
    """Build from dandi, mirror, simulated, a directory (recordings or a dataset) or an .npz."""
    return build_with_series(source, config, **simulator_options)[0]


def build_with_series(
    source: str, config: BuildConfig | None = None, **simulator_options: Any
) -> tuple[Benchmark, dict[str, str]]:
    """Build a benchmark, and return the series read from each file that can have several."""
    config = config or BuildConfig()
    read_options = ReadOptions(config.rate, config.series)
    if read_options != ReadOptions() and not find_recordings_directory(source):
        raise WormbenchError("`rate=...` and `series=...` apply only to a directory of recordings.")
    recordings: Sequence[Recording] = []
    if source == "simulated":
        settings = ", ".join(f"{key}={value}" for key, value in simulator_options.items())
        recordings = simulate(registry.get_official_neurons(), **simulator_options)
        benchmark = preprocess(recordings, f"simulator({settings})", config)
    elif simulator_options:
        raise WormbenchError(
            f"`{next(iter(simulator_options))}=...` applies only to `source='simulated'`."
        )
    elif prebuilt_path := _find_prebuilt_path(source):
        benchmark = _load_prebuilt(prebuilt_path, config)
    else:
        recordings, description = read_recordings(source, read_options)
        benchmark = preprocess(recordings, description, config)
        if directory := find_recordings_directory(source):
            fingerprints = {
                sample_fingerprint(directory / recording.file) for recording in recordings
            }
            benchmark = replace(benchmark, source_fingerprints=tuple(sorted(fingerprints)))
    if benchmark.named_dataset and (config.name or config.accepts_smoothing):
        raise WormbenchError(
            f"This build is {benchmark.name}, which keeps its name and is not smoothed. "
            "Leave out `name=...`, `smoothed=True` and `causal_filter=True`."
        )
    series = {recording.file: recording.series for recording in recordings if recording.series}
    if config.name:
        benchmark = replace(benchmark, custom_name=config.name)
    return benchmark, series


def find_recordings_directory(source: str) -> Path | None:
    """Return `source` as a path if it is a directory of raw recordings."""
    path = Path(source).expanduser()
    is_builtin = source in ("dandi", "mirror", "simulated")
    return path if path.is_dir() and not is_builtin and not _find_prebuilt_path(source) else None


def read_recordings(
    source: str, read_options: ReadOptions | None = None
) -> tuple[list[Recording], str]:
    """Return the recordings of `source`, and a description of it for the manifest."""
    if source == "dandi":
        return read_dandi(), "DANDI:000776"
    if source == "mirror":
        return read_mirror(get_mirror_checksums()), "the CSV export of DANDI:000776"
    if directory := find_recordings_directory(source):
        return read_directory(directory, read_options), "a folder of recordings"
    raise WormbenchError(
        f"There is no source {source!r} of recordings. Use dandi, mirror, or the directory that "
        "holds one file per animal."
    )


def get_mirror_checksums() -> dict[str, str]:
    """Return the SHA-256 of each of the mirror's files, by file name."""
    return {
        f"{animal}_ses-{entry['date'].replace('-', '')}_behavior+image+ophys.csv": entry["sha256"]
        for animal, entry in registry.get_official_metadata()["animals"].items()
    }


def _load_prebuilt(path: Path, config: BuildConfig) -> Benchmark:
    if config != BuildConfig(
        name=config.name, smoothed=config.smoothed, causal_filter=config.causal_filter
    ):
        raise WormbenchError(
            f"{path} is already a benchmark, with its own neurons, folds, horizon and frames. "
            "To choose others, build from the recordings."
        )
    benchmark = reader.load(path) if path.is_dir() else import_npz(path)
    if config.accepts_smoothing:
        return replace(benchmark, smoothed=True, causal_filter=config.causal_filter)
    if path.is_file() and not benchmark.smoothed:  # an .npz need not come from a checked build
        reject_smoothed_traces(
            (animal.id, np.where(animal.mask, animal.x, np.nan)) for animal in benchmark.animals
        )
    return benchmark


def _find_prebuilt_path(source: str) -> Path | None:
    """Return the dataset directory or benchmark.npz that `source` names, if any."""
    path = Path(source).expanduser()
    if source in ("dandi", "mirror"):
        return None
    if (path / reader.DATASET_KIND.manifest_file).is_file() or path.is_file():
        return path
    return path / ARRAYS_FILE if (path / ARRAYS_FILE).is_file() else None
