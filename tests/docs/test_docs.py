"""Test that the manual's snippets run, its commands exist and its links resolve."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers.support import (
    ROOT,
    SHARED,
    make_recording,
    make_scaled_predictions,
    make_wide_table,
    read_snippets,
    run_cli,
    run_python,
    run_shell,
)

from wormbench.cli import app
from wormbench.worms.sources.recording import write_npz

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "metric/masked_r2/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
# Maps a page and a `needs=` marker to the test module that runs the marked snippets.
MARKED_SNIPPET_TESTS = {
    ("README.md", "setup"): "worms/test_sources.py",
    ("docs/hosting.md", "server"): "space/test_space_api.py",
    ("docs/running.md", "docker"): "runner/test_containers.py",
    ("docs/running.md", "apptainer"): "runner/test_apptainer.py",
    ("docs/running.md", "slurm"): "runner/test_cluster.py",
}


def find_missing_input(code, benchmark):
    """Return the reason why a snippet cannot run on this machine, or None if it can."""
    if not SHARED.is_dir() and re.search(r"--from recordings|wormbench-(causal|classify)", code):
        return f"the real recordings are not in {SHARED}"
    if not benchmark.official and re.search(r"published/|baseline/|findings", code):
        return "this needs the real worms: wormbench data build"
    return None


def convert_to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def get_page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(read_snippets, PAGES)), ids=get_page_name)
def test_snippets_run(page, worm_benchmark, worm_dataset_path):
    Path("wormbench").symlink_to(worm_dataset_path)
    Path("recordings").symlink_to(SHARED / "forecast/recordings")
    np.savez("submission.npz", **make_scaled_predictions(worm_benchmark))
    pq.write_table(make_wide_table(), "table.parquet")
    for index in range(8):
        recording = make_recording(f"worm{index}", worm_benchmark.neurons[:12], seed=index)
        write_npz(recording, Path("my-lab" if index < 6 else "unseen", f"worm{index}.npz"))
    skip_reasons = []
    for language, file_name, code in read_snippets(page):
        if file_name:
            Path(file_name).write_text(code)
        elif reason := find_missing_input(code, worm_benchmark):
            skip_reasons.append(reason)
        elif language == "python":
            run_python(code)
        else:
            run_shell(code)
    if skip_reasons:
        pytest.skip(f"{len(skip_reasons)} snippets did not run: {'; '.join(set(skip_reasons))}")


def test_dataset_card_snippets_run(small_dataset_path):
    shutil.copytree(small_dataset_path, small_dataset_path.name)
    run_cli("classify", "data", "build")
    for directory in (small_dataset_path.name, "wormbench-classify"):
        ((_, _, code),) = read_snippets(Path(directory, "README.md").resolve())
        assert run_python(f"{code}print(*fold)").split() == ["train", "test"]


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_marked_snippets_have_a_test(page):
    page_name = get_page_name(page)
    for marker in re.findall(r"^```\w+ needs=(\S+)", page.read_text("utf-8"), re.M):
        source = (ROOT / "tests" / MARKED_SNIPPET_TESTS[page_name, marker]).read_text("utf-8")
        assert f'read_snippets("{page_name}", "{marker}")' in source


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_inline_commands_and_flags_exist(page):
    for line in re.findall(r"`wormbench ([^`]+)`", page.read_text("utf-8")):
        command = app
        arguments = shlex.split(line)
        while arguments and isinstance(command, click.Group):
            command = command.get_command(None, arguments.pop(0))
            assert command, line
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in map(convert_to_anchor, headings)


def test_tutorial_model_is_short_and_runs_on_simulated_data(small_dataset_path, monkeypatch):
    """Run only the tutorial's snippets whose outcome depends on the dataset."""
    monkeypatch.setenv("WORMBENCH_DATA", str(small_dataset_path))
    (_, _, data_snippet), (_, file_name, model_source), *_ = read_snippets("docs/tutorial.md")
    assert "(16, 89) (89,)" in run_python(data_snippet)
    assert len(model_source.splitlines()) < 40
    Path(file_name).write_text(model_source)
    run_cli("run", f"{file_name}:Net", "--folds", 0, "--result", "net.json")
    _, row = run_cli("table", "net.json", "--references", "--format", "csv").stdout.splitlines()
    assert float(row.split(",")[1]) > 0.3
    assert ",checked," in row


def test_site_builds_strictly(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Fit a model fold by fold" in (tmp_path / "site/docs/api/index.html").read_text("utf-8")
    assert "```" not in (tmp_path / "site/docs/models/index.html").read_text("utf-8")
