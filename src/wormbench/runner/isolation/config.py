"""Describe how one local worker is to be isolated."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

CONFIG_VARIABLE = "WORMBENCH_ISOLATION"  # the path of the worker's `IsolationConfig`


@dataclass(frozen=True, kw_only=True)
class IsolationConfig:
    """All paths are absolute, with their links resolved."""

    task: str
    journal: str
    job_directory: str  # the only part of any run's directory that the worker can access
    model_file: str | None = None  # its text is sent by the host, so edits to it are harmless
    model_package: str | None = None  # journaled even if it is installed
    test_units: list[str] = field(default_factory=list)
    source_fingerprints: list[str] = field(default_factory=list)  # of the raw recordings
    start_time: float = float("inf")  # source files saved after this are refused
    # The remaining fields differ between the workers of one job, and are set in host.py.
    writer: str = ""  # identifies this worker, and stays the same for a fit that is resumed
    parent: str | None = None  # the directory of the fit that this worker restores
    state_directory: str = ""  # temporary, on the filesystem of `layer`
    layer: str = ""  # receives what the worker writes
    workdir: str | None = None  # `train.workdir`

    @cached_property
    def refusal_file(self) -> Path:
        """Return the file that describes an access that fails the run, even if it is handled."""
        return Path(self.state_directory, "refusal")

    @cached_property
    def denial_file(self) -> Path:
        """Return the file that describes the last access that only raised `PermissionError`."""
        return Path(self.state_directory, "denial")

    def save(self) -> dict[str, str]:
        """Write this to a file, and return the environment variable that names it."""
        path = Path(self.state_directory, "config.json")
        path.write_text(json.dumps(asdict(self)))
        return {CONFIG_VARIABLE: str(path)}


def load_config() -> IsolationConfig | None:
    """Take this process's config from its environment. A container has none."""
    if path := os.environ.pop(CONFIG_VARIABLE, None):
        return IsolationConfig(**json.loads(Path(path).read_bytes()))
    return None
