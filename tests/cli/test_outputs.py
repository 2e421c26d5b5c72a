"""A command replaces or deletes only what wormbench wrote as the same kind of output."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.support import ROOT, run_cli, run_cli_error, run_cli_json
from matplotlib.figure import Figure

import wormbench
from wormbench.io import outputs
from wormbench.io.outputs import OutputExistsError
from wormbench.studies.findings.page import check_findings_directory

STORED = ROOT / "tests/stored/0.4.0"
DATASETS = {
    "forecast": STORED / "dataset",
    "infer": STORED / "dataset",
    "classify": ROOT / "tests/stored/format1/classify",
    "rollout": ROOT / "tests/stored/format1/release",
}
MODELS = {
    "forecast": "persistence",
    "infer": "mean",
    "classify": "majority",
    "rollout": "persistence",
}
USER_FILE_NAMES = [
    "README.md",
    "report.html",
    "figure.svg",
    "gnn-none.json",
    "gcn-anatomy-connectome.json",
]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_nothing_ran():
    assert not list(Path(os.environ["WORMBENCH_CACHE"]).glob("runs/*"))


@pytest.fixture
def user_files():
    """Write a dataset, and files of the user's whose names resemble those of outputs."""
    shutil.copytree(STORED / "dataset", "dataset")
    shutil.copy(STORED / "results/classify.json", ".")
    np.savez("worm.npz", time=np.arange(9.0), traces=np.ones((9, 2)))
    Path("cells.csv").write_text("neuron,type\nAVAL,inter\n")
    for name in USER_FILE_NAMES:
        Path(name).write_text("The user's own.\n")
    return read_files()


@pytest.mark.parametrize(
    "command",
    [
        "run ridge --data dataset --out worm.npz",
        "run ridge --data dataset --result dataset/wormbench.json",
        "run ridge --data dataset --report dataset/quality.html",
        "study --data dataset --report report.html",
        "classify run majority --out cells.csv",
        "classify data build --out .",
        "classify reproduce --out .",
        "reproduce --data dataset --out .",
        "findings --data dataset --out .",
        "demo --out .",
        "horizons --out figure.svg",
    ],
)
def test_a_command_refuses_a_foreign_file_before_it_runs(command, user_files):
    assert "that wormbench wrote, so it was left unchanged" in run_cli_error(*command.split())
    assert read_files() == user_files
    assert_nothing_ran()


def test_two_outputs_cannot_share_a_path():
    assert "are both same" in run_cli_error("run", "ridge", "--out", "same", "--result", "same")


def test_python_functions_refuse_a_foreign_file(user_files):
    result = wormbench.Result.load(STORED / "results/forecast.json")
    (data_file,) = Path("dataset").glob("data/*/arrays.npz")
    for path in ("dataset/wormbench.json", "worm.npz", "README.md", data_file):
        for write in (result.save, lambda path: wormbench.write_report(result, path)):
            with pytest.raises(OutputExistsError):
                write(path)
        with pytest.raises(OutputExistsError):
            wormbench.run("persistence", "dataset", out=path)
    assert read_files() == user_files
    assert_nothing_ran()


def test_each_kind_matches_only_its_own_stored_files():
    expected = {
        outputs.RESULT: ["results/*"],
        outputs.REPORT: ["report.html"],
        outputs.QUALITY_PAGE: ["dataset/quality.html"],
        outputs.DATASET_MANIFEST: ["dataset/wormbench.json"],
        outputs.FIGURE: ["figures/*"],
    }
    files = [path for path in STORED.rglob("*") if path.is_file() and path.stat().st_size]
    for kind, patterns in expected.items():
        matched = set(filter(kind.can_write, files))
        assert matched and matched == {path for glob in patterns for path in STORED.glob(glob)}
    check_findings_directory(ROOT / "docs/findings")


@pytest.mark.parametrize("task", DATASETS)
def test_a_run_replaces_its_own_outputs_and_those_of_0_4_0(task):
    harness = wormbench.task(task)
    benchmark = harness.load(DATASETS[task])
    (stored_predictions,) = STORED.glob(f"predictions/{task}.*")
    predictions = Path(shutil.copy(stored_predictions, "."))
    shutil.copy(STORED / f"results/{task}.json", "result.json")
    shutil.copy(STORED / "report.html", ".")
    options = {"realism": False} if task == "rollout" else {}
    for _ in range(2):
        result = harness.run(MODELS[task], benchmark, out=predictions, **options)
        result.save("result.json")
        harness.write_report(result, "report.html")
    assert harness.compare(predictions, "result.json", benchmark).mean == pytest.approx(0, abs=1e-6)
    assert set(Path().iterdir()) == {predictions, Path("report.html"), Path("result.json")}


def test_predictions_replace_those_on_other_animals(small_benchmark):
    wormbench.run("persistence", small_benchmark, out="out.npz", probes=False)
    benchmark = wormbench.load(DATASETS["forecast"])
    wormbench.run("persistence", benchmark, out="out.npz", probes=False)
    with np.load("out.npz") as archive:
        assert set(archive) == {animal.id for animal in benchmark.animals}


@pytest.mark.parametrize("task", ["infer", "classify", "rollout"])
def test_an_export_replaces_only_an_export(task):
    harness = wormbench.task(task)
    benchmark = harness.load(DATASETS[task])
    shutil.copytree(STORED / "exports" / task, "export")
    harness.export("export", benchmark)
    files = harness.export("export", benchmark)
    assert sorted(files) == sorted(Path("export").iterdir())
    for path in files:
        exported = path.read_bytes()
        if path.suffix == ".npz":
            np.savez(path, traces=np.ones((9, 2)))
        elif path.suffix == ".csv":
            path.write_bytes(exported.replace(b"motor", b"inter", 1))
        else:
            path.write_text('{"name": "mine"}')
        before = read_files()
        with pytest.raises(OutputExistsError, match=path.name):
            harness.export("export", benchmark)
        assert read_files() == before
        path.write_bytes(exported)


def test_an_export_is_not_replaced_by_predictions():
    benchmark = wormbench.rollout.load(DATASETS["rollout"])
    assert wormbench.rollout.export("contexts.npz", benchmark) == [Path("contexts.npz")]
    with pytest.raises(OutputExistsError):
        wormbench.rollout.run("persistence", benchmark, out="contexts.npz")


@pytest.mark.parametrize("format", ["pdf", "svg"])
def test_a_figure_takes_another_name_than_the_users_file(format):
    result = wormbench.Result.load(STORED / "results/forecast.json")
    first_path, *other_paths = wormbench.save_figures(result, "figures", format)
    Figure().add_subplot().figure.savefig(first_path)
    user_figure = first_path.read_bytes()
    expected = [first_path.with_stem(f"{first_path.stem}-2"), *other_paths]
    for _ in range(2):
        assert wormbench.save_figures(result, "figures", format) == expected
    assert first_path.read_bytes() == user_figure


def test_prune_ignores_directories_that_no_run_created():
    runs = shutil.copytree(STORED / "runs", Path(os.environ["WORMBENCH_CACHE"], "runs"))
    (runs / "thesis").mkdir()
    (runs / "thesis/chapter.tex").write_text("The user's own.")
    next(runs.glob("ridge-*")).rename(runs / "best-ridge")
    assert run_cli_json("runs", "prune", "--unfinished") == []
    run_cli("runs", "prune", "--all")
    assert sorted(runs.iterdir()) == [runs / "best-ridge", runs / "thesis"]
    assert list(runs.glob("thesis/*")) == [runs / "thesis/chapter.tex"]
