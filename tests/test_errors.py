"""Typed errors, and how each front end words their parameter references."""

import pickle

import click
import numpy as np
import pytest

from wormbench import InvalidSettingError, RunInterruptedError, WormbenchError, validate_setting
from wormbench.cli import app
from wormbench.report.terminal import render_flags


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("score", "Pass `partial=True`.", "Pass --partial."),
        ("run", "Raise `time_limit=...`, or `seeds=3`.", "Raise --time-limit, or --seeds 3."),
        ("run", "`settings={'device': 'cpu'}`", "--set device=cpu"),
        ("run", "`folds=[0, 2]` `out='my run.npz'`", "--folds 0,2 --out 'my run.npz'"),
        ("rollout score", "`realism=False`", "--no-realism"),
        ("run", "Build with `resample=0.6`.", "Build with --resample 0.6."),
        ("classify run", "`neurons='activity'`", "--covered-by activity"),
        ("data build", "`neurons=...`", "--neurons"),
        ("run", "`weights_only=False` `seeds=n` `out`", "`weights_only=False` `seeds=n` `out`"),
    ],
)
def test_command_line_renders_parameters_as_flags(command, text, expected, monkeypatch):
    monkeypatch.setattr("sys.argv", ["wormbench", *command.split()])
    with click.Context(app):
        assert render_flags(text) == expected


def test_hint_is_omitted_without_a_control_for_its_parameter():
    error = WormbenchError("Too few rows.", hint="Try `short=True`.")
    assert str(error) == "Too few rows. Try `short=True`."
    assert error.render(lambda name, value: None) == "Too few rows."
    assert error.render(lambda name, value: f"the {name} box") == "Too few rows. Try the short box."


@pytest.mark.parametrize(
    "error",
    [
        WormbenchError("Problem.", hint="Advice."),
        InvalidSettingError(name="width", value=0, expected="an integer >= 1"),
        RunInterruptedError("Problem.", run_name="ridge-1", resumable=True),
    ],
)
def test_fields_survive_pickling(error):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("limits", "expected", "valid_values", "invalid_values"),
    [
        (
            {"expected_type": int, "minimum": 1, "maximum": 50},
            "an integer >= 1 and <= 50",
            [1, 50, np.int64(2)],
            [0, 51, 2.0, True, "2", None],
        ),
        (
            {"expected_type": float, "greater_than": 0},
            "a finite number > 0",
            [1e-9, 3],
            [0, float("nan"), float("inf"), [1]],
        ),
        ({"expected_type": bool}, "true or false", [False], [0, "true"]),
        ({"choices": {"a": 1, "b": 2}}, "one of 'a', 'b'", ["b"], ["c", ["a"]]),
    ],
)
def test_invalid_setting_names_the_value_and_range(limits, expected, valid_values, invalid_values):
    for value in valid_values:
        validate_setting("width", value, **limits)
    for value in invalid_values:
        with pytest.raises(InvalidSettingError) as raised:
            validate_setting("width", value, **limits)
        assert str(raised.value) == f"`width` must be {expected}; got {value!r}."
        assert raised.value.name == "width"
