"""Test that every baseline rejects an invalid setting when it is constructed."""

import inspect
from importlib.metadata import entry_points

import pytest

from wormbench import InvalidSettingError


def list_baseline_settings():
    """Return each baseline's class with each of its setting names."""
    all_entry_points = entry_points()
    model_classes = [
        entry_point.load()
        for group in sorted(all_entry_points.groups)
        if group.startswith("wormbench.models")
        for entry_point in all_entry_points.select(group=group)
        if entry_point.module.startswith("wormbench_baselines.")
    ]
    settings = []
    for model_class in model_classes:
        parameters = inspect.signature(model_class).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names += getattr(model_class, "defaults", {})
        settings += [(model_class, name) for name in names]
    return settings


def test_every_setting_rejects_a_negative_value():
    settings = list_baseline_settings()
    assert {"lags", "dropout", "position", "samples"} <= {name for _, name in settings}
    for model_class, name in settings:
        with pytest.raises(InvalidSettingError, match=f"`{name}` must be .+; got .*7"):
            model_class(**{name: -7})
