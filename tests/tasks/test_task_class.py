"""The Task base class, the plug-in registry, and what each task imports."""

import ast
import json

import pytest
from helpers.support import ROOT, run_python

from wormbench import WormbenchError, kit
from wormbench.core.task_registry import find_task, list_builtin_tasks

PLUGIN_HEADER = """
from wormbench import kit
from wormbench.tasks.rollout.task import RolloutTask
"""


def test_misspelt_task_override_fails_at_class_definition():
    with pytest.raises(TypeError, match=r"CustomTask\.merge_fold overrides nothing.*'merge_folds'"):

        class CustomTask(kit.Task):
            def merge_fold(self, results): ...


def test_misspelt_report_override_fails_in_a_mixin_too():
    class Mixin:
        def build_table(self, result): ...

    with pytest.raises(
        TypeError, match=r"CustomReport\.build_table overrides nothing.*'build_tables'"
    ):

        class CustomReport(Mixin, kit.TaskReport): ...


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (
            "class CustomTask(RolloutTask):\n  def is_pubic(self, benchmark): ...",
            "mean 'is_public'",
        ),
        ("class CustomTask(kit.Task): ...", "abstract.*build_plan"),
        (
            "class CustomTask(RolloutTask):\n  metadata = {}",
            "CustomTask.metadata must be an instance",
        ),
        (
            "class CustomTask(RolloutTask):\n  report = kit.TaskReport",
            "CustomTask.report must be an instance",
        ),
        ("import json as CustomTask", "must name a subclass of wormbench.kit.Task"),
    ],
)
def test_invalid_plugin_is_rejected(source, expected_message, tmp_path, monkeypatch):
    module_name = f"plugin_{tmp_path.name}"
    (tmp_path / f"{module_name}.py").write_text(PLUGIN_HEADER + source)
    distribution = tmp_path / "custom-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: custom\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(
        f"[wormbench.tasks]\ncustom = {module_name}:CustomTask"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WormbenchError, match=f"plug-in 'custom'.*{expected_message}"):
        find_task("custom")


def test_guide_names_every_method():
    guide = (ROOT / "docs/adding-a-task.md").read_text("utf-8")
    names = [name for name in (*dir(kit.Task), *dir(kit.TaskReport)) if not name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("name", list_builtin_tasks())
def test_lazy_exports_match_the_typed_imports(name):
    nodes = list(ast.walk(ast.parse((ROOT / f"src/wormbench/{name}.py").read_text("utf-8"))))
    (lazy_exports,) = (ast.literal_eval(node) for node in nodes if isinstance(node, ast.Dict))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    assert lazy_exports == {
        alias.asname: node.module for node in imports for alias in node.names if alias.asname
    }


def test_worker_hooks_import_only_the_libraries_of_a_minimal_image():
    code = """
import json, sys
import numpy
initial_modules = set(sys.modules)
from wormbench.core.task_registry import list_builtin_tasks, find_task
for task in map(find_task, list_builtin_tasks()):
    task.import_worker_modules()
    task.get_file_guard(["animal"])
    task.encode_output([])
packages = {name.partition(".")[0] for name in sys.modules.keys() - initial_modules}
print(json.dumps(sorted(packages - sys.stdlib_module_names)))
"""
    packages = {name for name in json.loads(run_python(code)) if not name.startswith("_")}
    assert packages - {"numpy"} == {"lazy_loader", "wormbench"}
