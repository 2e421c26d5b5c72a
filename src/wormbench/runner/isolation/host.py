"""Prepare a worker's private directories on the host, and clean them up after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from wormbench.runner.isolation import layers
from wormbench.runner.isolation.config import IsolationConfig

FILES_DIRECTORY = "files"  # of a job: the layer of its fit
WORK_DIRECTORY = "checkpoints"  # of a job: `train.workdir`


@contextmanager
def isolate_fit(config: IsolationConfig) -> Iterator[IsolationConfig]:
    """Complete `config` for the worker that fits the model. What it writes is kept."""
    job_directory = Path(config.job_directory)
    layer = job_directory / FILES_DIRECTORY
    workdir = job_directory / WORK_DIRECTORY
    workdir.mkdir(parents=True, exist_ok=True)
    with _create_state_directory(job_directory) as state_directory:
        try:
            yield replace(
                config,
                writer=config.job_directory,
                state_directory=state_directory,
                layer=str(layer),
                workdir=str(workdir),
            )
        finally:
            layers.prune_layer(layer)


@contextmanager
def isolate_copy(config: IsolationConfig, fit_directory: Path) -> Iterator[IsolationConfig]:
    """Complete `config` for a worker that sees what a fit wrote. Its own writes are discarded."""
    with _create_state_directory(Path(config.job_directory)) as state_directory:
        layer = Path(state_directory, FILES_DIRECTORY)
        layers.copy_layer(fit_directory / FILES_DIRECTORY, layer)
        yield replace(
            config,
            writer=state_directory,
            parent=str(fit_directory),
            state_directory=state_directory,
            layer=str(layer),
        )


def _create_state_directory(job_directory: Path) -> TemporaryDirectory[str]:
    job_directory.mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix=".worker-", dir=job_directory, ignore_cleanup_errors=True)
