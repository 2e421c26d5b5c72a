"""The contract of every built-in task, and of a task that a separate package installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.support import ROOT, run_cli, run_cli_error, run_cli_json, run_python

import wormbench
from wormbench.core.task_registry import find_task, get_main_task_name, list_builtin_tasks

# Each task's dataset fixture, and a fast baseline.
TASKS = {
    "forecast": ("small_dataset_path", "persistence"),
    "infer": ("five_class_dataset_path", "linear"),
    "classify": (None, "majority"),
    "rollout": ("release_path", "persistence"),
    "smoothness": ("small_dataset_path", "average"),
}


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    """A directory in which the example task's package is installed."""
    directory = tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", directory]
    command = [sys.executable, "-m", "pip", "install", *options, ROOT / "examples/smoothness"]
    subprocess.run(command, check=True, capture_output=True)
    return directory


@pytest.fixture(autouse=True)
def enable_plugin(plugin_directory, monkeypatch):
    monkeypatch.syspath_prepend(plugin_directory)
    monkeypatch.setenv("PYTHONPATH", str(plugin_directory), prepend=os.pathsep)
    yield
    find_task.cache_clear()


def test_every_task_is_tested_and_listed_in_the_help():
    assert set(list_builtin_tasks()) < set(TASKS)
    help_text = run_cli("--help").stdout
    assert all(name in help_text for name in TASKS.keys() - {get_main_task_name()})


@pytest.mark.parametrize("name", TASKS)
def test_task_supports_every_command(name, request):
    fixture_name, model = TASKS[name]
    dataset_path = request.getfixturevalue(fixture_name) if fixture_name else None
    data_flags = ("--data", dataset_path) if fixture_name else ()
    task = wormbench.task(name)
    metadata = find_task(name).metadata
    benchmark = task.load(dataset_path)
    predictions_path = f"predictions{metadata.prediction_suffix}"
    # Disable the optional parts of scoring, which are slow.
    score_options = {option.name: False for option in metadata.options if option.of == "score"}
    flags = (*data_flags, *(f"--no-{option}" for option in score_options))

    output_flags = ("--out", predictions_path, "--result", "result.json", "--report", "report.html")
    assert "checked: we ran the model" in run_cli(name, "run", model, *flags, *output_flags).stdout
    result = wormbench.Result.load("result.json")
    assert result.task == name
    assert result.benchmark == benchmark.identity
    assert result.partial is False
    assert metadata.measure in Path("report.html").read_text("utf-8")
    (api_result,) = task.run_all([wormbench.Run(model)], benchmark, **score_options)
    assert api_result.per_unit == result.per_unit

    scored = run_cli_json(name, "score", predictions_path, *flags)
    assert scored["per_unit"] == pytest.approx(result.per_unit)
    assert scored["status"] == "self-reported"
    assert task.score(predictions_path, benchmark, **score_options).per_unit == scored["per_unit"]
    comparison = run_cli_json(name, "compare", predictions_path, "result.json", *data_flags)
    assert comparison["verdict"] == ("tied" if comparison["n"] >= 6 else "too few")
    for measure in metadata.measures or [None]:
        difference = task.compare(result, predictions_path, benchmark, measure=measure)
        assert difference.mean == pytest.approx(0)
    if references := task.references(benchmark):
        reference_name, reference = next(iter(references.items()))
        assert task.compare(reference_name, reference).mean == 0

    table = task.table([result, predictions_path], benchmark)
    assert list(table.score) == pytest.approx([result.score.mean] * 2)
    assert task.check(model, benchmark)["contract"].startswith("passed")

    result_paths = ["result.json"]
    if metadata.has_folds:
        folds = [int(fold) for fold in result.breakdown["fold"]]
        task.run(model, benchmark, folds=folds[:2]).save("a.json")
        task.run(model, benchmark, folds=folds[2:]).save("b.json")
        assert "--partial" in run_cli_error(name, "merge", "a.json")
        result_paths = ["b.json", "a.json"]
    merged = run_cli_json(name, "merge", *result_paths)
    record = result.to_dict()
    for key in ("per_unit", "weights", "score", "status", "partial", "comparisons"):
        assert merged[key] == record[key]
    assert merged["breakdown"].keys() == record["breakdown"].keys()

    run_cli("board", "add", "result.json", "--name", "Example", "--description", "Example")
    board = {entry["name"]: entry["result"] for entry in run_cli_json("board", "list")}
    assert board["Example"]["task"] == name
    assert board["Example"]["score"] == record["score"]

    exported_paths = run_cli(name, "data", "export", "files", *data_flags).stdout.split()[1::2]
    assert exported_paths
    assert all(Path(path).stat().st_size for path in exported_paths)
    publish_flags = ("--name", "toy", "--dry-run", "staged", *data_flags)
    staged = run_cli_json(name, "publish", "lab", *publish_flags)
    assert ("metric" in staged) == bool(metadata.metric_name)
    assert any(Path(staged["dataset"]).iterdir())
    if name in list_builtin_tasks():
        assert task.load(staged["dataset"]).identity == benchmark.identity
    if metadata.metric_name:  # the metric must load without wormbench
        code = "import sys, evaluate; sys.modules['wormbench'] = None; evaluate.load(sys.argv[1])"
        run_python(code, Path(staged["metric"], f"{metadata.metric_name}.py"))


def test_each_flag_sets_the_same_parameter_in_every_task():
    from wormbench.cli.groups import build_task_group

    parameters_by_flag = {}
    for name in TASKS:
        for command in ("run", "score", "compare", "merge", "publish"):
            for option in build_task_group(name).commands[command].params:
                parameters_by_flag.setdefault(option.opts[0], set()).add(option.name)
    assert {"--result", "--measure", "--by", "--resume"} <= parameters_by_flag.keys()
    assert all(len(parameters) == 1 for parameters in parameters_by_flag.values())


def test_public_names_are_listed_and_imported_lazily():
    code = """
import json, sys, wormbench
names = dir(wormbench)
is_numpy_imported = "numpy" in sys.modules
for module in (wormbench, wormbench.infer, wormbench.classify, wormbench.rollout):
    for name in dir(module):
        getattr(module, name)
print(json.dumps([names, is_numpy_imported, dir(wormbench.rollout)]))
"""
    names, is_numpy_imported, rollout_names = json.loads(run_python(code))
    assert {"run", "score", "Model"} <= set(names)
    assert not is_numpy_imported
    assert {"run_all", "compare", "load", "Model"} <= set(rollout_names)


def test_reference_name_resolves_by_the_other_results_dataset():
    causal = wormbench.references()["baseline/causal/ridge-connectome"]
    assert wormbench.compare(causal, "baseline/ridge-connectome").mean == 0
    assert wormbench.compare("baseline/causal/ridge-connectome", causal).mean == 0
    with pytest.raises(wormbench.WormbenchError, match="different benchmarks"):
        wormbench.compare(causal, "published/persistence")
