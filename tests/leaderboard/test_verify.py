"""The input validation of `board verify`. Its runs are tested with the containers."""

from pathlib import Path

import pytest
import yaml
from helpers.support import ROOT, make_scaled_predictions, write_entry_file

import wormbench
from wormbench import WormbenchError
from wormbench.leaderboard.store import Leaderboard
from wormbench.leaderboard.verification import read_entry_file, verify_entry


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"authors": None}, "authors: Field required"),
        ({"pretraining": " "}, "pretraining: String should have"),
        ({"modle": "x"}, "modle: Extra inputs"),
        ({"code": "my repository"}, "https://"),
        ({"image": "lab/model:latest"}, "a tag can be moved"),
        ({"task": "other"}, "no task named"),
        ({"model": "../mine.py:Model"}, "path or a link"),
        ({"model": "link.py:Model"}, "path or a link"),
        ({"graphs": ["shuffled:0:../edges.csv"]}, "path or a link"),
        ({"graphs": ["none", "connectome"], "name": "n" * 55}, "1 to 60"),
        ({"options": {"probes": "no"}}, "no option 'probes'"),
        ({"name": "TAKEN"}, "is taken"),
    ],
)
def test_invalid_entry_file_is_rejected_with_its_cause(
    small_benchmark, small_dataset_path, fields, expected_message
):
    path = write_entry_file(**fields)
    result = wormbench.score(make_scaled_predictions(small_benchmark), small_benchmark)
    board = Leaderboard("board")
    board.add(result, "Taken", "x")
    Path("entries/link.py").symlink_to(Path("mine.py").resolve())
    with pytest.raises(WormbenchError, match=expected_message):
        verify_entry(path, board, small_dataset_path)
    assert len(board.read_entries()) == 1


def test_entry_file_accepts_bom_and_crlf_and_rejects_yaml():
    path = write_entry_file(authors="Zoë")
    expected = read_entry_file(path)
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_entry_file(path) == expected
    path.write_text("name: My model\n")
    with pytest.raises(WormbenchError, match="not TOML"):
        read_entry_file(path)


def test_workflow_is_manual_and_exposes_no_secret_to_the_model():
    workflow = yaml.safe_load((ROOT / ".github/workflows/verify.yml").read_text())
    assert list(workflow[True]) == ["workflow_dispatch"]  # YAML reads `on` as true
    run_job, list_job = (yaml.dump(job) for job in workflow["jobs"].values())
    assert "secrets." not in run_job + yaml.dump(workflow["env"])
    assert "entrant" not in list_job
