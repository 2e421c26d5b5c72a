"""Serialise model classes and fitted models. Only a process that runs the model unpickles them."""

import io
import json
import pickle
import sys
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from wormbench.core.tensors import as_array
from wormbench.errors import WormbenchError, format_name_list
from wormbench.runner.protocol import Arrays

PICKLE_KEY = "opaque"  # the state's only array, for a model without `save_state`
SENT_MODULE_MARKER = "__wormbench_sent__"  # an attribute of a module whose source the host sent
# Maps the "module:name" in pickles of earlier releases to the current "module:name".
MOVED_NAMES_FILE = Path(__file__).with_name("moved_names.json")


class _ClassPickler(cloudpickle.Pickler):
    """Rejects test data among the globals that a class from a script or notebook refers to."""

    def persistent_id(self, value: Any) -> None:
        if getattr(type(value), "HOLDS_TEST_DATA", False):
            raise WormbenchError(
                f"The model's code uses a variable that holds test data ({type(value).__name__}). "
                "It may learn only from the `train` that `fit` is given, which "
                "also has the names and sizes that it may need."
            )


class _MigratingUnpickler(pickle.Unpickler):
    """Resolves the classes and functions that have moved since the pickle was written."""

    def find_class(self, module: str, name: str) -> Any:
        if target := read_moved_names().get(f"{module}:{name}"):
            module, name = target.split(":")
        return super().find_class(module, name)


def pickle_class(model_class: type) -> bytes:
    buffer = io.BytesIO()
    _ClassPickler(buffer).dump(model_class)
    return buffer.getvalue()


def load_pickle(content: bytes) -> Any:
    """Unpickle a model class or a fitted model that this release or an earlier one wrote."""
    return _MigratingUnpickler(io.BytesIO(content)).load()


@cache
def read_moved_names() -> dict[str, str]:
    return json.loads(MOVED_NAMES_FILE.read_bytes())


def save_model(model: Any) -> Arrays:
    """Return the arrays of `model.save_state()`, or else the pickled model as one array."""
    if hasattr(model, "save_state"):
        return {name: as_array(value) for name, value in model.save_state().items()}
    try:
        return {PICKLE_KEY: np.frombuffer(cloudpickle.dumps(model), np.uint8)}
    except Exception as error:  # an object's `__reduce__` may raise anything
        names = [f"self.{name}" for name, value in vars(model).items() if not _can_pickle(value)]
        raise WormbenchError(
            f"The fit succeeded, but {format_name_list(names) or 'the model'} cannot be saved "
            f"({error}). Do not keep it on the model, or define save_state() and "
            "load_state(arrays)."
        ) from None


def restore_model(new_model: Any, state: Arrays) -> Any:
    """Return the fitted model. `state` must come from `save_model` for the same model."""
    if hasattr(new_model, "save_state"):
        new_model.load_state(state)
        return new_model
    if PICKLE_KEY not in state:
        raise WormbenchError("This fit was saved by save_state(), which the model now lacks.")
    model = load_pickle(state[PICKLE_KEY].tobytes())
    if type(model).__qualname__ == type(new_model).__qualname__:
        # The pickle holds a notebook's class by value, and the class may have been edited since.
        model.__class__ = type(new_model)
    return model


def install_multiprocessing_reducer() -> None:
    """Send the model's classes and functions by value to its child processes.

    `multiprocessing` pickles them by name. A spawned process, such as a DataLoader's, cannot
    import a class from a script or a notebook, and a file may have been edited during the run.
    """
    ForkingPickler.reducer_override = staticmethod(_reduce_by_value)  # type: ignore[method-assign, assignment]


def _reduce_by_value(value: Any) -> Any:
    if isinstance(value, type | FunctionType):
        module = sys.modules.get(value.__module__)
        with suppress(pickle.PicklingError, TypeError):  # pickling by name may still work
            if module and SENT_MODULE_MARKER in vars(module):
                return _load_by_value, (_dump_with_module(value, module),)
            if value.__module__ == "__main__" or not _is_reachable_by_name(value, module):
                return _load_by_value, (cloudpickle.dumps(value),)
    return NotImplemented


def _is_reachable_by_name(value: Any, module: ModuleType | None) -> bool:
    attribute: Any = module
    for name in value.__qualname__.split("."):
        attribute = getattr(attribute, name, None)
    return attribute is value


def _load_by_value(content: bytes) -> Any:
    """Unpickle a value from a parent or child, and enable sending its classes back."""
    install_multiprocessing_reducer()
    return pickle.loads(content)


def _dump_with_module(value: Any, module: ModuleType) -> bytes:
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
