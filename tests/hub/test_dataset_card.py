"""A dataset's card states each config's licence, and a rebuild keeps the user's edits to it."""

import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from helpers.support import ROOT, run_cli

from wormbench import WormbenchError
from wormbench.atlas import anatomy
from wormbench.worms.build import pipeline
from wormbench.worms.storage import writer

CARD = Path("new/dataset/README.md")


@pytest.fixture(scope="module")
def benchmark():
    return pipeline.build_benchmark("simulated", animals=3, frames=100)


@pytest.fixture(scope="module")
def fresh_card(benchmark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fresh") / "dataset"
    writer.save_benchmark(benchmark, directory)
    return (directory / "README.md").read_text("utf-8")


@pytest.fixture(params=["0.4.0", "current"])
def existing_dataset(request):
    if request.param == "current":
        writer.save_benchmark(
            pipeline.build_benchmark("simulated", animals=2, frames=100), CARD.parent
        )
    else:
        shutil.copytree(ROOT / "tests/stored/0.4.0/dataset", CARD.parent)


def edit_card(card):
    card = re.sub(r"pretty_name: .*", "pretty_name: Smith lab\nlanguage: en", card)
    return card.replace("## Score\n", "**Imaged at 20 °C.**\n\n## Score\n") + "\nCite us.\n"


def test_rebuild_replaces_an_unedited_card(existing_dataset, benchmark, fresh_card):
    writer.save_benchmark(benchmark, CARD.parent)
    assert CARD.read_text("utf-8") == fresh_card
    assert len(list(CARD.parent.glob("data/*"))) == 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_rebuild_keeps_card_edits(existing_dataset, benchmark, fresh_card, encoding, newline):
    CARD.write_text(edit_card(CARD.read_text("utf-8")), encoding, newline=newline)
    for _ in range(2):
        writer.save_benchmark(benchmark, CARD.parent)
        assert CARD.read_text("utf-8") == edit_card(fresh_card)


def test_rebuild_updates_the_data_paths_of_a_rewritten_card(benchmark):
    writer.save_benchmark(pipeline.build_benchmark("simulated", animals=2, frames=100), CARD.parent)
    CARD.write_text("# Our worms\n\nAll in our own words.\n")
    writer.save_benchmark(benchmark, CARD.parent)
    _, metadata, body = CARD.read_text("utf-8").split("---\n", 2)
    assert "# Our worms\n\nAll in our own words.\n" in body
    paths = yaml.safe_load(metadata)["configs"][0]["data_files"][0]["path"]
    assert paths and all((CARD.parent / path).exists() for path in paths)


def test_rebuild_keeps_user_configs_and_files(existing_dataset, benchmark):
    config = "- config_name: notes\n  data_files: notes.csv\n"
    CARD.write_text(CARD.read_text("utf-8").replace("configs:\n", f"configs:\n{config}"), "utf-8")
    (user_file := next(CARD.parent.glob("data/*")) / "mine.parquet").touch()
    writer.save_benchmark(benchmark, CARD.parent)
    assert config in CARD.read_text("utf-8")
    assert list(user_file.parent.iterdir()) == [user_file]


def test_rebuild_rejects_a_card_that_is_not_utf8(existing_dataset, benchmark):
    CARD.write_text(CARD.read_text("utf-8"), "utf-16")
    with pytest.raises(WormbenchError, match="not UTF-8"):
        writer.save_benchmark(benchmark, CARD.parent)


def test_build_command_overwrites_its_output_but_not_a_user_file(existing_dataset):
    command = ("data", "build", "--from", "simulated", "--animals", 2, "--frames", 100)
    for _ in range(2):
        run_cli(*command, "--out", CARD.parent)
    CARD.with_name("quality.html").write_text("The user's own.")
    assert "quality.html" in run_cli(*command, "--out", CARD.parent, status=2).stderr


def test_gpl_configs_are_those_that_depend_on_the_atlas(benchmark, fresh_card, monkeypatch):
    def read_tables(directory):
        writer.save_benchmark(benchmark, Path(directory))
        return {path.stem: pq.read_table(path) for path in Path(directory).rglob("*.parquet")}

    original_tables = read_tables("original")
    load_positions = anatomy.load_positions
    load_synapse_counts = anatomy.load_synapse_counts
    monkeypatch.setattr(anatomy, "load_positions", lambda names: load_positions(names) + 1)
    monkeypatch.setattr(
        anatomy,
        "load_synapse_counts",
        lambda names: [2 * matrix for matrix in load_synapse_counts(names)],
    )
    changed = {
        name
        for name, table in read_tables("changed").items()
        if not table.equals(original_tables[name])
    }
    (row,) = re.findall(r"^\| (.*) \| GPL", fresh_card, re.M)
    assert set(re.findall(r"`(\w+)`", row)) == changed == {"neurons", "edges", "cells", "wiring"}
