"""Build a wheel of the installed wormbench for images and Spaces, as no package index has it."""

import shutil
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from wheel.wheelfile import WheelFile

from wormbench import __version__
from wormbench.core.task_registry import list_builtin_tasks
from wormbench.io.files import get_resource_path

# These patterns are an allowlist, so that a .env or data file beside the code is never published.
PACKAGES = {
    "wormbench": (
        *("**/*.py", "**/__init__.pyi", "py.typed", ".huggingface.yaml", "worms/build/*.html"),
        *("report/templates/*.html", "report/templates/*.css", "report/templates/*.md"),
        *("worms/fingerprints/*.json", "tasks/*/official.json", "runner/worker/*.json"),
    ),
    "wormbench_baselines": ("**/*.py", "py.typed"),
}
RESOURCES = {
    "baselines/results": tuple(f"{task}*/*.json" for task in list_builtin_tasks()),
    "dataset_card": ("*.md",),
    "docker": ("**/Dockerfile", "template/model.py", "template/requirements.txt"),
    "docs": ("**/*.md", "**/*.svg", "findings/*.json", "hooks.py", "space.png"),
    "metric": ("*/README.md", "*/*.py"),
    "space": (
        *("README.md", "app.py", "wormbench_space/**/*.py"),
        *("wormbench_space/templates/*.html", "wormbench_space/static/*.css"),
        "wormbench_space/static/*.js",
    ),
}


def copy_resource(name: str, output_directory: Path) -> None:
    """Copy the allowlisted files of a resource directory, such as space or metric/masked_r2."""
    root_name = name.partition("/")[0]
    source_directory = get_resource_path(name)
    for file in _list_allowed_files(get_resource_path(root_name), RESOURCES[root_name]):
        if file.is_relative_to(source_directory):
            target = output_directory / file.relative_to(source_directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def write_wheel(output_directory: Path) -> Path:
    """Write the wheel into `output_directory`, and return its path."""
    files = {"wormbench/resources/mkdocs.yml": get_resource_path("mkdocs.yml")}

    def add_files(prefix: str, root: Path, patterns: tuple[str, ...]) -> None:
        for file in _list_allowed_files(root, patterns):
            files[f"{prefix}/{file.relative_to(root).as_posix()}"] = file

    for name, patterns in PACKAGES.items():
        add_files(name, Path(str(find_spec(name).origin)).parent, patterns)  # type: ignore[union-attr]
    for name, patterns in RESOURCES.items():
        add_files(f"wormbench/resources/{name}", get_resource_path(name), patterns)
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"wormbench-{__version__}-py3-none-any.whl"
    with WheelFile(path, "w") as wheel:
        for name in sorted(files):
            wheel.writestr(name, files[name].read_bytes())
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            text = distribution("wormbench").read_text(name) or ""
            wheel.writestr(f"{wheel.dist_info_path}/{name}", text)
    return path


def _list_allowed_files(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """List the matches of `patterns`. Wildcards match no hidden file, and nothing in resources/."""
    matches = {file.relative_to(root) for pattern in patterns for file in root.glob(pattern)}
    return [
        root / file
        for file in sorted(matches)
        if str(file) in patterns
        or not (file.parts[0] == "resources" or any(part[0] == "." for part in file.parts))
    ]
