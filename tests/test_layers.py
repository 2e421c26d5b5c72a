"""Imports run one way, and the shared modules name no task."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers.support import ROOT

from wormbench.core.task_registry import list_builtin_tasks

PACKAGE = ROOT / "src/wormbench"
TASKS = list_builtin_tasks()
LAYERS = [
    {"errors"},
    {"core", "io"},
    {"atlas"},
    {"worms", "runner", "report"},
    {"harness", "console", "hub"},
    {"leaderboard", "studies", "tasks"},
    {"cli", "kit", *TASKS, "__init__", "__main__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
TASK_AGNOSTIC_PATHS = ["core", "io", "runner", "report", "console", "cli", "harness.py", "hub.py"]
TASK_AGNOSTIC_PATHS += ["errors.py", "leaderboard", ROOT / "space"]


def list_source_files(path):
    return [path] if path.is_file() else [*path.rglob("*.py"), *path.rglob("*.pyi")]


def iter_imported_names(source, package="wormbench"):
    """Yield the dotted name of each import at any depth, and each string that names a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            base = ".".join(filter(None, [package if node.level else None, node.module]))
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (f"{alias.name}.__init__" for alias in node.names)
        elif isinstance(node, ast.Constant):
            value = str(node.value)
            if re.fullmatch(r"wormbench[\w.]+\w", value) and value.count(".") > 1:
                yield value


def list_internal_imports(path):
    """Return the components after `wormbench.` of each name that the file imports."""
    package = ".".join(path.parent.relative_to(ROOT).parts[1:])
    source = path.read_text("utf-8")
    if path == PACKAGE / "core/task.py":  # its annotations name the types of every layer
        source = re.sub(r"if TYPE_CHECKING:\n(    .*\n|\n)+", "", source)
    names = [name.split(".") for name in iter_imported_names(source, package)]
    assert not any(parts[0] == "wormbench_baselines" for parts in names), path
    return [parts[1:] for parts in names if parts[0] == "wormbench" and parts[1] != "__version__"]


def test_import_scan_finds_lazy_imports():
    source = "from .a import b\ndef f():\n    import wormbench.c\n    load('wormbench.d.e')"
    expected = {"wormbench.a.b", "wormbench.c.__init__", "wormbench.d.e"}
    assert set(iter_imported_names(source)) == expected


def test_modules_import_no_higher_layer_and_no_other_task():
    for path in list_source_files(PACKAGE):
        importer = [part.partition(".")[0] for part in path.relative_to(PACKAGE).parts]
        for target in list_internal_imports(path):
            target_layer = LAYER_INDEX.get(target[0], len(LAYERS) - 1)
            assert target_layer <= LAYER_INDEX[importer[0]], (path, target)
            if importer[0] == target[0] == "tasks":
                assert importer[1] == target[1], (path, target)


@pytest.mark.parametrize("subsystem", TASK_AGNOSTIC_PATHS, ids=lambda path: Path(path).name)
def test_shared_modules_name_no_task(subsystem):
    for path in list_source_files(PACKAGE / subsystem):
        imports = list_internal_imports(path)
        assert not any(target[0] in ("tasks", *TASKS) for target in imports), path
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & {*TASKS}, path


def test_space_templates_and_scripts_name_no_task():
    paths = [path for path in ROOT.glob("space/*/*/*") if path.suffix in (".html", ".js", ".css")]
    assert paths
    for path in paths:
        assert not re.search(rf"\b({'|'.join(TASKS)})\b", path.read_text("utf-8")), path


def iter_runtime_imports(node):
    """Yield the imports that can run: those in functions too, but none under TYPE_CHECKING."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iter_runtime_imports(child)


def find_import_cycle(package_directory):
    """Return the modules of one import cycle in a package, or None."""
    paths = {}
    for path in package_directory.rglob("*.py"):
        parts = path.relative_to(package_directory.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        for node in iter_runtime_imports(ast.parse(path.read_text("utf-8"))):
            for alias in node.names:
                target = alias.name
                if isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    target = f"{base}.{alias.name}" if f"{base}.{alias.name}" in paths else base
                graph[module].add(target)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize(
    "directory", ["src/wormbench", "baselines/wormbench_baselines", "space/wormbench_space"]
)
def test_package_has_no_import_cycle(directory):
    assert (ROOT / directory / "__init__.py").is_file()
    assert find_import_cycle(ROOT / directory) is None


@pytest.mark.parametrize(
    ("header", "expected"),
    [("def load():", {"example.first", "example.second"}), ("if TYPE_CHECKING:", set())],
)
def test_cycle_search_counts_function_imports_but_not_type_imports(header, expected):
    package = Path("example")
    package.mkdir()
    (package / "first.py").write_text("from example.second import value\n")
    (package / "second.py").write_text(f"{header}\n    from . import first\n")
    assert set(find_import_cycle(package) or ()) == expected
