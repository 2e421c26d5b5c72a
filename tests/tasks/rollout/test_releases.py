"""Building, copying, loading and guarding rollout releases."""

import hashlib
import json
import shutil
from pathlib import Path

import mlcroissant
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers.support import make_wide_table, run_cli, run_cli_error, run_cli_json
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wormbench
from wormbench import WormbenchError, rollout
from wormbench.io import archive
from wormbench.io.files import compute_file_digest
from wormbench.tasks.rollout import reader
from wormbench.tasks.rollout.reader import (
    NETHOBENCH_TABLE_FILE,
    NETHOBENCH_TENSOR_FILE,
    TENSOR_FILE,
    WideTable,
)
from wormbench.tasks.rollout.writer import build_release

BUILD_COMMAND = ("rollout", "data", "build")
VALIDATE_COMMAND = ("rollout", "data", "validate")


@pytest.fixture
def official_release(release_path, monkeypatch):
    """A mock of Nethobench's release, whose checksums count as official."""
    Path("hub/data").mkdir(parents=True)
    shutil.copy(release_path / TENSOR_FILE, Path("hub", NETHOBENCH_TENSOR_FILE))
    pq.write_table(make_wide_table(), Path("hub", NETHOBENCH_TABLE_FILE))
    pin_checksums("hub", monkeypatch)
    return "hub"


def pin_checksums(directory, monkeypatch):
    checksums = {
        file: compute_file_digest(Path(directory, file)) for file in reader.OFFICIAL_SHA256
    }
    monkeypatch.setattr(reader, "OFFICIAL_SHA256", checksums)


def edit_metadata(directory, **changes):
    path = Path(directory, reader.METADATA_FILE)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run_file_reader(benchmark, path):
    """Run a model that reads `path` in `fit`."""
    absolute_path = str(Path(path).resolve())

    class FileReadingModel:
        def fit(self, train):
            Path(absolute_path).read_bytes()

        def predict(self, context, steps):
            return np.zeros((len(context), steps, context.shape[-1]))

    return rollout.run(FileReadingModel, benchmark, realism=False)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.integers(0, 10**6))
def test_rollouts_never_span_a_gap_or_padding(seed):
    rng = np.random.default_rng(seed)
    table = make_wide_table([200, 3, 90, 200, 150, 200])
    values = np.where(rng.random(len(table)) < 0.003, np.nan, table["itemPosition"].to_numpy())
    table = table.append_column("clock", pa.array(values)).filter(rng.random(len(table)) > 0.01)
    pq.write_table(table.take(rng.permutation(len(table))), "table.parquet")
    shutil.rmtree("out", ignore_errors=True)
    benchmark = build_release("table.parquet", Path("out"), ["clock"], chunk=4)
    assert benchmark.layout.sequence_ids.tolist() == [3, 17, 24, 31, 38]
    for sequence, chunk in np.ndindex(benchmark.can_start.shape):
        positions = benchmark.tensor[sequence, chunk : chunk + 5].ravel()
        is_contiguous = len(positions) == 20 and (np.diff(positions) == 1).all()
        assert benchmark.can_start[sequence, chunk] == is_contiguous


def test_build_gives_the_same_release_from_parquet_and_csv(shared):
    parquet_path = shared / "rollout/recordings.parquet"
    csv_options = pyarrow.csv.WriteOptions(delimiter=";")
    pyarrow.csv.write_csv(pq.read_table(parquet_path), "table.csv", csv_options)
    summary = run_cli_json(*BUILD_COMMAND, "--from", parquet_path)
    assert summary["short windows"] == 18
    assert summary["rollout starts"] == 6
    assert summary["evaluated starts"] == 1
    assert run_cli_json(*BUILD_COMMAND, "--from", "table.csv", "--out", "from-csv") == summary
    assert summary.pop("dropped") == {}
    assert run_cli_json(*VALIDATE_COMMAND, "from-csv") == summary
    assert "not empty" in run_cli_error(*BUILD_COMMAND, "--from", "table.csv")
    assert run_cli_json("rollout", "run", "var")["breakdown"]["lead"]["1"]["r2"]["mean"] > 0.9


def test_croissant_is_valid_and_reads_the_manifests(release_path):
    dataset = mlcroissant.Dataset(release_path / "croissant.json")
    assert not dataset.metadata.issues.errors
    assert sum(row["rollout_starts/evaluated"] for row in dataset.records("rollout_starts")) == 4


def test_time_columns_are_not_regions():
    time_columns = ["time", "Time (s)", "t", "time_ms", "index", "frame", "Frame No.", "timestamp"]
    regions = ["M1", "MOs", "RSP", "S", "SSp-n", "TEa", "frontal", "temporal"]
    table = make_wide_table((20,) * 5).select(["sequenceId", "itemPosition"]).to_pandas()
    table[time_columns + regions] = np.random.default_rng(0).normal(size=(100, 16))
    table.to_csv("table.csv")
    assert WideTable(Path("table.csv")).regions == regions
    benchmark = build_release("table.csv", Path("selected"), ["time"], chunk=4)
    assert benchmark.regions == ("time",)
    assert benchmark.dropped_columns == {}


@pytest.mark.parametrize("name", ["wide.csv", "wide.parquet"])
def test_text_column_is_not_a_region(name):
    clean_table = make_wide_table((20,) * 5).to_pandas()
    clean_table.to_parquet("clean.parquet")
    table = clean_table.rename(
        columns={"sequenceId": "Sequence ID", "itemPosition": "item_position"}
    )
    table = table.assign(remarks="checked", motor=table["motor"].astype(str))
    if name.endswith("csv"):
        table.to_csv(name)
    else:
        table.to_parquet(name)
    summary, clean_summary = (
        run_cli_json(*BUILD_COMMAND, "--from", file, "--out", f"{file}-built", "--chunk", 4)
        for file in (name, "clean.parquet")
    )
    assert summary == clean_summary | {"dropped": {"remarks": "text column"}}
    assert summary["regions"] == 3


def test_build_lists_the_dropped_columns():
    table = make_wide_table((20,) * 5).to_pandas()
    table[["NOSE_X", "NOSE_Y", "NOSE_likelihood", "time", "area_x"]] = 1.0
    table.to_parquet("table.parquet")
    lines = run_cli(*BUILD_COMMAND, "--from", "table.parquet", "--chunk", 4).stdout.splitlines()
    assert "regions: 4," in lines[1]
    assert lines[2:] == [
        "Dropped, pose column: NOSE_X, NOSE_Y, NOSE_likelihood",
        "Dropped, time or index column: time",
    ]


def test_nethobench_release_loads_from_a_directory_and_the_hub(release_path, monkeypatch):
    release = rollout.load(release_path)
    Path("copy/data").mkdir(parents=True)
    np.save(Path("copy", NETHOBENCH_TENSOR_FILE), release.tensor)
    assert "shows the gaps" in run_cli_error(*VALIDATE_COMMAND, "copy")
    pq.write_table(make_wide_table(), Path("copy", NETHOBENCH_TABLE_FILE))
    summary = run_cli_json(*VALIDATE_COMMAND, "copy")
    assert summary["digest"] == release.identity.digest
    assert summary["official"] is False

    download_options = {}

    def download_snapshot(repository, **options):
        download_options.update(options)
        return "copy"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    with pytest.raises(WormbenchError, match="checksum"):
        rollout.load(reader.HUB_ID)
    assert download_options["revision"] == "6e45145353ec1b99b22984a4075187cd9bba5408"
    pin_checksums("copy", monkeypatch)
    assert build_release(reader.HUB_ID, Path("built")).official

    np.save(Path("copy", NETHOBENCH_TENSOR_FILE), release.tensor[:, :, ::-1])
    assert "differs from its table" in run_cli_error(*VALIDATE_COMMAND, "copy")


def test_official_status_depends_on_content_and_not_on_metadata(release_path, official_release):
    shutil.copytree(release_path, "custom")
    edit_metadata("custom", official=True)
    assert not rollout.load("custom").official
    build_release(official_release, Path("copy"))
    edit_metadata("copy", official=False)
    build_release("copy", Path("second-copy"))
    assert rollout.load("second-copy").identity == rollout.load(official_release).identity
    assert rollout.load("second-copy").official
    edit_metadata("second-copy", region_names=["motor", "barrel", "visual"])
    assert not rollout.load("second-copy").official


@pytest.mark.parametrize("column", ["sequenceId", "first_position", "unbroken"])
def test_copy_with_an_edited_manifest_is_not_official(official_release, column):
    build_release(official_release, Path("copy"))
    manifest_path = Path("copy", reader.CHUNK_MANIFEST_FILE)
    manifest = pq.read_table(manifest_path).to_pydict()
    manifest[column][10] = type(manifest[column][10])(0)
    pq.write_table(pa.table(manifest), manifest_path)
    assert not rollout.load("copy").official


def test_build_hashes_each_data_file_once(official_release, monkeypatch):
    hashed_paths = []
    original_file_digest = hashlib.file_digest

    def record_file_digest(file, algorithm):
        hashed_paths.append(Path(file.name))
        return original_file_digest(file, algorithm)

    monkeypatch.setattr("hashlib.file_digest", record_file_digest)
    assert build_release(official_release, Path("copy")).official
    data_files = sorted(path.name for path in hashed_paths if path.parent.name == "data")
    assert data_files == ["data-clean-all.parquet", "data100_ba16.npy", "tensor.npy"]


def test_copy_keeps_the_rate_unless_one_is_given():
    pq.write_table(make_wide_table((20,) * 5), "table.parquet")
    run_cli(*BUILD_COMMAND, "--from", "table.parquet", "--chunk", 4, "--rate", 8, "--out", "a")
    run_cli(*BUILD_COMMAND, "--from", "a", "--out", "b")
    run_cli(*BUILD_COMMAND, "--from", "a", "--out", "c", "--rate", 30)
    assert [rollout.load(name).rate_hz for name in "abc"] == [8, 8, 30]


def test_model_cannot_read_a_copy_of_the_tensor(release_path):
    shutil.copytree(release_path, "release")
    edit_metadata("release", source_fingerprints=[])  # as in a release built before 0.5
    benchmark = rollout.load("release")
    shutil.copy(release_path / TENSOR_FILE, "backup.bin")
    with pytest.raises(WormbenchError, match=r"backup\.bin.*test data"):
        run_file_reader(benchmark, "backup.bin")
    np.save("unrelated.npy", np.zeros_like(benchmark.tensor))
    assert Path("unrelated.npy").stat().st_size == Path("backup.bin").stat().st_size
    assert run_file_reader(benchmark, "unrelated.npy").status == "checked"


def test_model_cannot_read_the_export_or_the_datasets_cache(release_path):
    import datasets

    benchmark = rollout.load(release_path)
    (export_path,) = rollout.export("export", benchmark)
    table_path = str(release_path.with_name("table.parquet"))
    dataset = datasets.load_dataset("parquet", data_files=table_path, cache_dir="datasets")
    for path in (export_path, dataset["train"].cache_files[0]["filename"]):
        with pytest.raises(WormbenchError, match=f"{Path(path).name}.*test data"):
            run_file_reader(benchmark, path)


@pytest.mark.parametrize(
    ("file", "use_built_release"), [(NETHOBENCH_TENSOR_FILE, False), (NETHOBENCH_TABLE_FILE, True)]
)
def test_model_cannot_read_a_blob_in_the_hub_cache(
    official_release, file, use_built_release, monkeypatch
):
    source_path = Path(official_release, file)
    blob_path = Path("hub-cache/datasets--lab--widefield/blobs", compute_file_digest(source_path))
    blob_path.parent.mkdir(parents=True)
    shutil.copy(source_path, blob_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub-cache").resolve()))
    if use_built_release:
        benchmark = build_release(official_release, Path("built"))
    else:
        benchmark = rollout.load(official_release)
    with pytest.raises(WormbenchError, match=f"{blob_path.name}.*test data"):
        run_file_reader(benchmark, blob_path)


@pytest.mark.parametrize("task", ["forecast", "rollout"])
def test_hub_id_loads_beside_a_directory_named_like_its_owner(
    task, small_dataset_path, release_path, monkeypatch
):
    load, directory = {
        "forecast": (wormbench.load, small_dataset_path),
        "rollout": (rollout.load, release_path),
    }[task]

    def download_snapshot(repository, allow_patterns, **_):
        assert repository == "lab/worms"
        for pattern in allow_patterns:
            for path in directory.glob(pattern):
                target = "snapshot" / path.relative_to(directory)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        return "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    Path("lab").mkdir()
    assert load("lab/worms").identity == load(directory).identity
    Path("lab/worms").mkdir()
    with pytest.raises(WormbenchError, match="There is no"):
        load("lab/worms")


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_BYTES"])
def test_dataset_over_a_limit_is_reported_as_too_large(small_dataset_path, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 5)
    with pytest.raises(WormbenchError, match=r"too large.*the limit"):
        wormbench.load(small_dataset_path)
