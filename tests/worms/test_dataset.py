"""The dataset directory, as `datasets` and wormbench read it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from datasets import get_dataset_config_names, load_dataset
from helpers.support import ROOT, run_cli, run_cli_error, run_cli_json, run_python

import wormbench
from wormbench import WormbenchError
from wormbench.worms.build import pipeline
from wormbench.worms.storage import writer


@pytest.fixture
def load_with_datasets(tmp_path):
    return lambda *arguments: load_dataset(*map(str, arguments), cache_dir=str(tmp_path / "hf"))


def simulate_benchmark(seed=0):
    return pipeline.build_benchmark("simulated", animals=5, frames=100, seed=seed)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_folds_load_exactly_from_a_relative_path(
    worm_benchmark, worm_dataset_path, load_with_datasets, monkeypatch, kind
):
    monkeypatch.chdir(worm_dataset_path.parent)
    fold = load_with_datasets(worm_dataset_path.name, "fold3").with_format(kind)
    assert fold["test"].column_names == ["animal", "fold", "x", "mask"]
    for rows, animals in zip((fold["train"], fold["test"]), worm_benchmark.split(3), strict=True):
        rows_by_id = {str(row["animal"]): row for row in rows}
        assert sorted(rows_by_id) == [animal.id for animal in animals]
        for animal in animals:
            x, mask = (np.asarray(rows_by_id[animal.id][name]) for name in ("x", "mask"))
            assert (x.dtype, mask.dtype) == (np.float32, bool)
            assert x.tobytes() == animal.x.tobytes() and np.array_equal(mask, animal.mask)


def test_every_config_loads_in_the_documented_order(
    small_benchmark, small_dataset_path, load_with_datasets
):
    folds = [f"fold{fold}" for fold in range(5)]
    tables = ["animals", "neurons", "edges", "frames"]
    dev = [f"{fold}_dev" for fold in folds]
    configs = ["default", *folds, "infer", *dev, *tables, "infer_folds", "cells", "wiring"]
    assert get_dataset_config_names(str(small_dataset_path)) == configs
    assert list(load_with_datasets(small_dataset_path)) == folds
    for fold, ids in small_benchmark.folds.items():
        splits = load_with_datasets(small_dataset_path, f"fold{fold}")
        assert tuple(splits["test"]["animal"]) == ids
        assert len(splits["train"]) == 8 and not set(ids) & set(splits["train"]["animal"])
    rows = {name: load_with_datasets(small_dataset_path, name)[name] for name in tables}
    assert [len(rows[name]) for name in tables] == [10, 89, 727 + 340, 3000]
    assert rows["frames"][301]["x"] == small_benchmark.animals[1].x[1].tolist()
    rows["edges"].to_csv("edges.csv")
    assert small_benchmark.graph("edges.csv").digest == small_benchmark.graph("connectome").digest
    assert "**Simulated data.**" in (small_dataset_path / "README.md").read_text(encoding="utf-8")


def test_rebuild_invalidates_the_cache_and_keeps_other_files(load_with_datasets):
    directory = Path("data")
    for seed in (0, 1, 0):
        benchmark = simulate_benchmark(seed)
        writer.save_benchmark(benchmark, directory)
        row = load_with_datasets(directory, "fold0")["test"].with_format("numpy")[0]
        assert np.array_equal(row["x"], benchmark.split(0)[1][0].x)
        assert wormbench.load(directory).digest == benchmark.digest
        with (directory / "notes.txt").open("a") as notes:
            notes.write("note ")
    assert (directory / "notes.txt").read_text() == "note " * 3
    assert len(list((directory / "data").iterdir())) == 1


@pytest.mark.parametrize("config", [(), ("fold0",)])
@pytest.mark.parametrize("location", ["beside the clone", "beside the package"])
def test_source_directories_do_not_load_as_the_dataset(
    small_dataset_path, load_with_datasets, monkeypatch, config, location
):
    if location == "beside the clone":
        shutil.copytree(small_dataset_path, "wormbench/wormbench")
        shutil.copy(ROOT / ".huggingface.yaml", "wormbench")
    else:
        monkeypatch.chdir(Path(wormbench.__file__).parents[1])
    with pytest.raises(FileNotFoundError, match="source code, not its dataset"):
        load_with_datasets("wormbench", *config)


def test_unrelated_directory_is_neither_loaded_nor_overwritten(load_with_datasets):
    Path("wormbench").mkdir()
    Path("wormbench/notes.json").write_text('{"a": 1}')
    with pytest.raises(ValueError, match="fold0"):
        load_with_datasets("wormbench", "fold0")
    assert "wormbench data build" in run_cli_error("run", "ridge")
    assert "holds other files" in run_cli_error("data", "build", "--from", "somewhere")
    assert [path.name for path in Path("wormbench").iterdir()] == ["notes.json"]


def test_simulated_data_stays_labelled_and_out_of_the_default_directory(official_dataset_path):
    options = ("data", "build", "--from", "simulated", "--animals", 5, "--frames", 100)
    summary = run_cli_json(*options)
    assert summary["folder"] == "wormbench-simulated" and not summary["official"]
    assert "real data only" in run_cli_error(*options, "--out", "wormbench")
    shutil.copytree(official_dataset_path, "real-data")
    assert "holds real data" in run_cli_error(*options, "--out", "real-data")
    run_cli("data", "export", "export", "--data", "wormbench-simulated")
    rebuilt = run_cli_json("data", "build", "--from", "export/benchmark.npz")
    assert (rebuilt["digest"], rebuilt["simulated"]) == (summary["digest"], True)
    assert not Path("wormbench").exists()


@pytest.mark.parametrize("extra_rename_count", range(0, 15, 2))
def test_interrupted_build_leaves_a_complete_dataset(
    load_with_datasets, monkeypatch, extra_rename_count
):
    old = simulate_benchmark(0)
    new = simulate_benchmark(1)
    directory = Path("data")
    writer.save_benchmark(old, directory)
    replace = Path.replace
    steps = iter(range(8 + extra_rename_count))

    def replace_until_interrupted(self, target):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_interrupted)
        writer.save_benchmark(new, directory)
    assert wormbench.load(directory).digest in (old.digest, new.digest)
    assert len(load_with_datasets(directory, "fold0")["train"]) == 4
    writer.save_benchmark(new, directory)
    assert wormbench.load(directory).digest == new.digest


def test_load_reports_corruption_and_newer_formats(small_dataset_path):
    directory = Path(shutil.copytree(small_dataset_path, "copy"))
    arrays = next(directory.glob("data/*/arrays.npz"))
    arrays.write_bytes(arrays.read_bytes()[:1000])
    with pytest.raises(WormbenchError, match="Build it again"):
        wormbench.load(directory)
    writer.save_benchmark(wormbench.load(small_dataset_path), directory)
    assert len(wormbench.load(directory).animals) == 10
    (directory / "wormbench.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(WormbenchError, match="Upgrade wormbench"):
        wormbench.load(directory)


def test_torch_example_learns(small_dataset_path):
    output = run_python((ROOT / "examples/torch_loop.py").read_text("utf-8"), small_dataset_path)
    assert float(output.split()[-1]) > 0.3
