"""Stage and publish a task on the Hub: its dataset, its metric, and the main task's Space."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, SpaceCard, Volume

from wormbench import __version__
from wormbench.core.task_registry import find_task, get_hub_name
from wormbench.errors import InvalidSettingError, WormbenchError, format_name_list
from wormbench.io.dataset_reader import ARRAYS_FILE
from wormbench.io.dataset_writer import GENERATED_CARD_FILE, LOCK_FILE
from wormbench.io.files import write_directory_atomically, write_text
from wormbench.io.wheel_builder import copy_resource, write_wheel

STORE_MOUNT = "/data"
DATA_MOUNT = "/dataset"
# An upload deletes the remote files that match, unless it includes them.
REPLACED_PATTERNS = ["data/*/*.parquet", f"data/*/{ARRAYS_FILE}", "wheel/*.whl"]
HUB_NAME_PATTERN = re.compile(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*")
# Captures a module's full name and its last component.
PACKAGE_IMPORT_PATTERN = re.compile(r"^from (wormbench[\w.]*\.(\w+)) import", re.MULTILINE)


@dataclass(frozen=True)
class Repository:
    """A Hub repository, and the local directory in which its files are staged."""

    id: str
    directory: Path
    private: bool = False
    sdk: str | None = None  # for Spaces

    @property
    def kind(self) -> str:
        return "space" if self.sdk else "dataset"


def stage_repositories(
    task_name: str,
    benchmark: Any,
    owner: str,
    output_directory: Path,
    name: str | None = None,
    public: bool = False,
    login: bool = False,
) -> list[Repository]:
    """Write the files of each repository to a subdirectory of `output_directory`.

    The dataset and its Space are private, unless `public` is true or the data is public already.
    """
    task = find_task(task_name)
    metadata = task.metadata
    official_name = get_hub_name(task_name)
    name = name or official_name
    _check_hub_name("owner", owner)
    _check_hub_name("name", name)
    if name == metadata.metric_name:
        raise WormbenchError(f"{owner}/{name} is the id of the metric. Choose another `name=...`.")
    if metadata.is_main and name.lower() == official_name and not benchmark.official:
        raise WormbenchError(
            f"Only the official data may be published as {name}, and "
            f"{benchmark.departures[0]}. Choose another `name=...`."
        )
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise WormbenchError(f"{output_directory} is not empty. Stage into a new directory.")
    is_private = not (public or task.is_public(benchmark))
    dataset = Repository(f"{owner}/{name}", output_directory / "dataset", is_private)
    repositories = [dataset]
    with write_directory_atomically(output_directory) as temporary_directory:
        # Regenerated from the validated arrays, so that no unrelated local file is uploaded.
        dataset_directory = temporary_directory / "dataset"
        dataset_directory.mkdir()
        task.stage_dataset(benchmark, dataset_directory, dataset.id)
        for file_name in (LOCK_FILE, GENERATED_CARD_FILE):
            (dataset_directory / file_name).unlink(missing_ok=True)
        if metadata.metric_name:
            _stage_metric(metadata.metric_name, temporary_directory / "metric")
            metric_id = f"{owner}/{metadata.metric_name}"
            repositories.append(Repository(metric_id, output_directory / "metric", sdk="static"))
        if metadata.is_main:
            _stage_space(temporary_directory / "space", dataset, login)
            space = replace(dataset, directory=output_directory / "space", sdk="gradio")
            repositories.append(space)
    return repositories


def upload_repositories(
    repositories: Sequence[Repository], public: bool = False
) -> list[tuple[Repository, str]]:
    """Upload the repositories. Return each with its visibility on the Hub, and its URL.

    A private repository becomes public only if `public` is true. Nothing changes if one that
    should be private is public.
    """
    api = HfApi()
    to_make_public = [item for item in repositories if _check_visibility(api, item, public)]
    published = []
    for repository in repositories:
        with _wrap_client_errors(repository):
            url = _create_repository(api, repository)
            api.upload_folder(
                repo_id=repository.id,
                repo_type=repository.kind,
                folder_path=repository.directory,
                delete_patterns=REPLACED_PATTERNS,
                commit_message=f"Publish with wormbench {__version__}",
            )
            if repository in to_make_public:  # `create_repo` never changes an existing repository
                api.update_repo_settings(repository.id, repo_type=repository.kind, private=False)
            is_private = bool(api.repo_info(repository.id, repo_type=repository.kind).private)
        published.append((replace(repository, private=is_private), url))
    return published


def _check_hub_name(parameter: str, value: str) -> None:
    if not HUB_NAME_PATTERN.fullmatch(value):
        raise InvalidSettingError(
            name=parameter,
            value=value,
            expected="letters and digits, separated by single '.', '_' or '-', like my-lab",
        )


def _stage_metric(name: str, directory: Path) -> None:
    """Copy a metric with the modules that it imports, so that it runs without wormbench."""
    copy_resource(f"metric/{name}", directory)
    script_path = directory / f"{name}.py"
    script = script_path.read_text(encoding="utf-8")
    for module, _ in PACKAGE_IMPORT_PATTERN.findall(script):
        shutil.copy(str(find_spec(module).origin), directory)  # type: ignore[union-attr]
    write_text(script_path, PACKAGE_IMPORT_PATTERN.sub(r"from .\2 import", script))
    page = '<p>An evaluate metric. See <a href="README.md">README.md</a>.</p>\n'
    write_text(directory / "index.html", page)


def _stage_space(directory: Path, dataset: Repository, login: bool) -> None:
    """Copy the Space, with a wheel of wormbench and the settings for `dataset`."""
    copy_resource("space", directory)
    wheel = write_wheel(directory / "wheel")
    # A Space installs its requirements before it has its files, so app.py installs the wheel.
    requirements = [line for line in requires("wormbench") or () if "extra ==" not in line]
    requirements += ["plotly", "gradio[oauth]" if login else "gradio"]
    write_text(directory / "requirements.txt", "\n".join(requirements) + "\n")
    # A private dataset is mounted, so that the Space needs no token.
    data = DATA_MOUNT if dataset.private else dataset.id
    settings = {"data": data, "store": STORE_MOUNT, "wheel": f"wheel/{wheel.name}"}
    write_text(directory / "settings.json", json.dumps(settings, indent=1) + "\n")
    card = SpaceCard.load(directory / "README.md")
    card.data["datasets"] = [dataset.id]
    card.data["hf_oauth"] = login
    card.save(directory / "README.md")


def _check_visibility(api: HfApi, repository: Repository, public: bool) -> bool:
    """Return whether `repository` exists as private and must become public.

    Raises if publishing would expose private data, or files that are not in the upload.
    """
    with _wrap_client_errors(repository):
        if not api.repo_exists(repository.id, repo_type=repository.kind):
            return False
        is_private = api.repo_info(repository.id, repo_type=repository.kind).private
        remote_files = api.list_repo_files(repository.id, repo_type=repository.kind)
    if repository.private and not is_private:
        raise WormbenchError(
            f"The {repository.kind} {repository.id} exists and is public, and this data is not "
            "official. Make it private, choose another `name=...`, or pass `public=True`."
        )
    if not (public and is_private):
        return False
    extra_files = [
        file
        for file in remote_files
        if not (repository.directory / file).exists()
        and not any(fnmatch(file, pattern) for pattern in (*REPLACED_PATTERNS, ".gitattributes"))
    ]
    if extra_files:
        raise WormbenchError(
            f"The {repository.kind} {repository.id} is private and holds files that are not in "
            f"this upload: {format_name_list(extra_files)}. Make it public in its settings on the "
            "Hub, or choose another name."
        )
    return True


def _create_repository(api: HfApi, repository: Repository) -> str:
    """Create the repository if necessary, and return its URL.

    A Gradio Space also gets a private bucket for its leaderboard.
    """
    volumes = []
    if repository.sdk == "gradio":
        bucket_id = f"{repository.id}-leaderboard"
        api.create_bucket(bucket_id, private=True, exist_ok=True)
        volumes.append(Volume(type="bucket", source=bucket_id, mount_path=STORE_MOUNT))
    url = api.create_repo(
        repository.id,
        repo_type=repository.kind,
        private=repository.private,
        space_sdk=repository.sdk,
        space_volumes=volumes or None,
        exist_ok=True,
    )
    if volumes and repository.private:
        # A separate call, because `create_repo` does not change the volumes of an existing Space.
        dataset_volume = Volume(
            type="dataset", source=repository.id, mount_path=DATA_MOUNT, read_only=True
        )
        api.set_space_volumes(repository.id, [*volumes, dataset_volume])
    return str(url)


@contextmanager
def _wrap_client_errors(repository: Repository) -> Iterator[None]:
    """Convert any error of the Hub client to a `WormbenchError` that names `repository`."""
    try:
        yield
    except Exception as error:  # the client's errors have no common base
        raise WormbenchError(
            f"Publishing the {repository.directory.name} as {repository.id} failed: {error}\n"
            "Log in with `hf auth login` and run this again. Hosting a Gradio Space may need a "
            "paid plan."
        ) from None
