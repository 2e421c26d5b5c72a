"""With WORMBENCH_TEST_STRICT, a test that skips fails, whichever way it skips."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from helpers.support import ROOT

SKIPPED_TESTS = """
import pytest

def test_import():
    pytest.importorskip("absent_module")

@pytest.mark.skipif(True, reason="there is no engine")
def test_marked():
    pass

def test_allowed():
    pytest.skip("there is no GPU")
"""


def test_strict_mode_fails_every_skip_that_is_not_allowed():
    shutil.copy(ROOT / "tests/helpers/strict_mode.py", "conftest.py")
    Path("test_functions.py").write_text(SKIPPED_TESTS)
    Path("test_module.py").write_text("import pytest\npytest.importorskip('absent_module')\n")
    environment = os.environ | {"WORMBENCH_TEST_STRICT": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.search("1 failed, 1 skipped, 2 errors", process.stdout), process.stdout
