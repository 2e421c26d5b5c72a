"""The drop reasons that stored datasets hold keep their meaning."""

import pytest

from wormbench.worms.drop_reasons import is_exclusion


@pytest.mark.parametrize(
    ("stored_reason", "expected"),
    [
        ("not one of the official neurons", True),
        ("not on the list", True),
        ("in fewer than 50% of the animals", True),
        ("flat or absent during calibration", True),
        ("flat", False),
        ("without any sample", False),
        ("on several columns", False),
        ("not the name of a neuron", False),
    ],
)
def test_is_exclusion_classifies_stored_reasons(stored_reason, expected):
    assert is_exclusion(stored_reason) is expected
