"""Test what differs on macOS and Windows. Other platforms simulate the differences."""

import os
from pathlib import Path

import pytest
from helpers.support import run_python

import wormbench
from wormbench.io.files import write_directory_atomically
from wormbench.runner.sandbox import local

MULTIPROCESSING_MODEL = """
import multiprocessing
import numpy as np

FACTOR = 0.5

class Rows:
    def __getitem__(self, index):
        return Row(FACTOR * index)

class Row:
    def __init__(self, value):
        self.value = value

def put_row(rows, queue):
    queue.put(rows[1])

class UserModel:
    def fit(self, train):
        EDIT
        context = multiprocessing.get_context(METHOD)
        queue = context.Queue()
        context.Process(target=put_row, args=(Rows(), queue)).start()
        row = queue.get(timeout=60)
        assert isinstance(row, Row) and row.value == 0.5

    def predict(self, x, mask):
        return x
"""
SCRIPT = """
import torch, wormbench, sys

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

class UserModel:
    def fit(self, train):
        loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
        assert sum(loader) == 6

    def predict(self, x, mask):
        return x

print(wormbench.run(UserModel, wormbench.load(sys.argv[1]), folds=[0]).status)
"""


def test_a_scripts_dataset_reaches_a_spawned_data_loader(small_dataset_path):
    assert run_python(SCRIPT, small_dataset_path).split() == ["checked"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"] if os.name == "posix" else ["spawn"])
def test_child_processes_run_the_original_model_source(small_benchmark, monkeypatch, method):
    monkeypatch.setattr(local, "CAN_FORK", False)
    edit = "__import__('pathlib').Path(__file__).write_text('raise SystemExit')"
    code = MULTIPROCESSING_MODEL.replace("METHOD", repr(method)).replace("EDIT", edit)
    Path("user_model.py").write_text(code)
    assert wormbench.run("user_model.py:UserModel", small_benchmark, folds=[0]).status == "checked"


def test_empty_directory_is_filled_where_rename_cannot_replace_it(monkeypatch):
    def replace_like_windows(source, target, replace=Path.replace):
        if Path(target).is_dir():
            raise PermissionError(target)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_like_windows)
    Path("out").mkdir()
    with write_directory_atomically(Path("out")) as temporary_directory:
        (temporary_directory / "first").touch()
    with pytest.raises(OSError), write_directory_atomically(Path("out")) as temporary_directory:
        (temporary_directory / "second").touch()
    assert os.listdir("out") == ["first"]  # noqa: PTH208


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_unencodable_characters_are_replaced(encoding):
    code = "from wormbench import cli; cli.app = lambda **_: print('\\u22121 \\u7ebf'); cli.main()"
    options = {"env": os.environ | {"PYTHONIOENCODING": encoding}, "encoding": encoding}
    assert run_python(code, **options) == "-1 \\u7ebf\n"
