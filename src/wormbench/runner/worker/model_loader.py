"""Build a reference to a model on the host, and resolve it to an instance in the worker."""

import base64
import importlib
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoints, entry_points
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest
from wormbench.runner.environment import PACKAGE_DIRECTORY, is_installed
from wormbench.runner.isolation.paths import is_within
from wormbench.runner.journal import compute_fingerprint
from wormbench.runner.worker.serialization import SENT_MODULE_MARKER, load_pickle, pickle_class

# Importing these reads no data, and creates no channel through which forks could communicate.
PRELOADABLE_LIBRARIES = {
    "matplotlib",
    "numba",
    "optuna",
    "pandas",
    "scipy",
    "sklearn",
    "torch",
    "torch_geometric",
}


class _PreloadDetector:
    """A meta path finder that exits at the first import that the fork server could perform."""

    def __init__(self, preloaded: Collection[str], on_detect: Callable[[str], None]) -> None:
        self._preloaded = preloaded
        self._on_detect = on_detect
        self._initial_environment = dict(os.environ)
        self._initial_path = list(sys.path)
        self._imported_libraries = PRELOADABLE_LIBRARIES & sys.modules.keys()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        library = name.partition(".")[0]
        if library not in PRELOADABLE_LIBRARIES or name in self._preloaded:
            return
        # The server must import the same file, and a model may configure a library beforehand.
        worker_spec = PathFinder.find_spec(name, path or sys.path)
        server_spec = PathFinder.find_spec(name, path or self._initial_path)
        if (
            worker_spec
            and server_spec
            and worker_spec.origin == server_spec.origin
            and is_installed(str(worker_spec.origin))
            and (name == library or library in self._imported_libraries)
            and os.environ == self._initial_environment
        ):
            self._on_detect(name)
            os._exit(0)


def build_model_reference(model: str | type) -> dict[str, str]:
    """Return what a worker needs to find `model`, without importing it."""
    if isinstance(model, type):
        return {"name": model.__name__, "class": base64.b64encode(pickle_class(model)).decode()}
    if not isinstance(model, str):
        raise WormbenchError("Pass the model's class, not an instance: each fold builds its own.")
    if model.endswith(".py"):
        raise WormbenchError(f"Name the class too: {model}:MyModel")
    location, _, name = model.rpartition(":")
    if not location.endswith(".py"):
        return {"name": model}
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise WormbenchError(f"There is no file {location}. Check the path.")
    try:
        return {"name": name, "file": str(path), "source": decode_source(path.read_bytes())}
    except (UnicodeDecodeError, SyntaxError):
        raise WormbenchError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None


def get_entry_point_group(task: str) -> str:
    return find_task(task).metadata.model_entry_point_group or f"wormbench.models.{task}"


@cache
def list_registered_models(task: str) -> EntryPoints:
    return entry_points(group=get_entry_point_group(task))


def is_builtin_baseline(reference: Mapping[str, str], task: str) -> bool:
    if len(reference) > 1:  # it holds a class or source text
        return False
    modules = [
        entry.module for entry in list_registered_models(task).select(name=reference["name"])
    ]
    return bool(modules) and all(module.startswith("wormbench_baselines.") for module in modules)


def find_class(reference: Mapping[str, str], task: str) -> Any:
    """Import or unpickle the class that `reference` refers to."""
    name = reference["name"]
    if "class" in reference:  # from the caller's Python process; never sent to a container
        return load_pickle(base64.b64decode(reference["class"]))
    if "source" in reference:
        module = _import_source(Path(reference["file"]), reference["source"])
    elif ":" in name:
        module_name, _, name = name.partition(":")
        module = importlib.import_module(module_name)
    else:
        registered_models = list_registered_models(task)
        if name not in registered_models.names:
            choices = [*sorted(registered_models.names), "package.module:Class"]
            raise WormbenchError(
                f"There is no model named {name!r}. Use {', '.join(choices)} or file.py:Class."
            )
        return registered_models[name].load()
    if not inspect.isclass(getattr(module, name, None)):
        raise WormbenchError(f"{module.__name__} has no class {name}. Check its spelling.")
    return getattr(module, name)


def build_model(model_class: Any, settings: Mapping[str, Any], **run_settings: Any) -> Any:
    """Construct the model. It gets `run_settings`, such as `seed`, only if it names them."""
    class_name = model_class.__name__
    for methods in (["fit"], ["predict", "step"]):
        if not any(callable(getattr(model_class, method, None)) for method in methods):
            raise WormbenchError(
                f"{class_name} has no {methods[0]} method. A model needs fit, and predict or step."
            )
    parameters = inspect.signature(model_class).parameters.values()
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    for name, value in settings.items():
        if name not in defaults and not accepts_any_keyword:
            valid_names = ", ".join(dict.fromkeys([*defaults, *run_settings]))
            raise WormbenchError(
                f"{class_name} has no setting {name!r}. Its settings are: {valid_names}."
            )
        if isinstance(defaults.get(name), int | float) and isinstance(value, str):
            raise WormbenchError(
                f"The setting {name} takes a value like {defaults[name]}, not {value!r}."
            )
    accepted_settings = {name: value for name, value in run_settings.items() if name in defaults}
    return model_class(**settings, **accepted_settings)


def find_package(model_class: type) -> str | None:
    """Return the directory of the package that defines `model_class`, or its module's file."""
    package = sys.modules.get(model_class.__module__.partition(".")[0])
    if not (file := getattr(package, "__file__", None)):
        return None
    return str(Path(file).parent) if hasattr(package, "__path__") else file


def hash_imported_code(package: str | None) -> str:
    """Return a digest of the imported modules, except libraries, wormbench and the sent file."""
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    files = {
        file
        for namespace in namespaces
        if isinstance(file := namespace.get("__file__"), str)
        and SENT_MODULE_MARKER not in namespace
    }
    return compute_digest(
        sorted(
            compute_fingerprint(Path(file))
            for file in files
            if Path(file).is_absolute()
            and not is_within(file, [PACKAGE_DIRECTORY])
            and (not is_installed(file) or (package and is_within(file, [package])))
        )
    )


@contextmanager
def isolate_imports(reference: Mapping[str, str]) -> Iterator[None]:
    """Keep a model's file apart from a module of the same name in the caller's process."""
    stem = Path(reference.get("file", "")).stem
    names = [stem, f"user_{stem}"] if stem else []
    original_path = list(sys.path)
    original_modules = {name: sys.modules[name] for name in names if name in sys.modules}
    for name, module in original_modules.items():
        if (file := getattr(module, "__file__", None)) and not is_installed(file):
            del sys.modules[name]
    sys.path.append(str(Path.cwd()))
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(original_modules)
        sys.path[:] = original_path


@contextmanager
def detect_preloadable_imports(
    preloaded: Collection[str] | None, on_detect: Callable[[str], None]
) -> Iterator[None]:
    """Report the first import that the fork server could perform, and exit the process there.

    `preloaded` names the modules that the server already imports. It is None without a server.
    """
    if preloaded is None:
        yield
        return
    detector = _PreloadDetector(preloaded, on_detect)
    sys.meta_path.insert(0, detector)
    try:
        yield
    finally:
        sys.meta_path.remove(detector)


def _import_source(path: Path, source: str) -> ModuleType:
    """Execute the text that the host read, so that an edit during a run affects no later fold."""
    sys.path.insert(0, str(path.parent))
    if not path.is_file():  # in a container or on another machine; tracebacks need the text
        path = Path(tempfile.mkdtemp()) / path.name
        path.write_text(source, encoding="utf-8")
    existing_module = sys.modules.get(path.stem)
    is_name_in_use = path.stem in sys.modules and not hasattr(existing_module, SENT_MODULE_MARKER)
    name = f"user_{path.stem}" if is_name_in_use else path.stem
    module = sys.modules[name] = sys.modules[f"user_{path.stem}"] = ModuleType(name)
    setattr(module, SENT_MODULE_MARKER, True)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module
