"""The base class of every task's training set."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self


def _ignore(*arguments: int) -> None:
    """Do nothing. This is the default callback, for use outside a run."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseTrainingSet:
    """The fields that the runner sets in every task's training set."""

    # The fields that a model must read to learn anything.
    DATA_FIELDS: ClassVar[tuple[str, ...]] = ()

    seed: int = 0
    device: str = "cpu"
    # A directory for checkpoints. It is empty in a new run, and keeps its files in a resumed one.
    workdir: Path | None = None
    # Call with (done, total) to drive the progress bar.
    progress: Callable[[int, int], None] = _ignore
    # Called on each access to a field in `DATA_FIELDS`.
    on_read: Callable[[], None] = field(default=_ignore, repr=False)

    def __getattribute__(self, name: str) -> Any:
        if name in type(self).DATA_FIELDS:
            self.on_read()
        return super().__getattribute__(name)

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `dataclasses.replace`, do not trigger `on_read`."""
        values = {item.name: vars(self)[item.name] for item in fields(self)}
        return type(self)(**values | changes)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the fitting process's callbacks and `workdir`."""
        self.on_read()
        callbacks = dict.fromkeys(("progress", "on_read"), _ignore)
        return {**self.__dict__, **callbacks, "workdir": None}
