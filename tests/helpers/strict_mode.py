"""Hooks that turn a skip into a failure when WORMBENCH_TEST_STRICT is set.

WORMBENCH_TEST_ALLOWED_SKIPS is a regular expression for further reasons that remain skips.
"""

import os
import re

import pytest

NO_GPU = "no GPU"


def fail_if_skipped(report):
    if report.skipped and os.environ.get("WORMBENCH_TEST_STRICT"):
        reason = str(report.longrepr)
        allowed = filter(None, [NO_GPU, os.environ.get("WORMBENCH_TEST_ALLOWED_SKIPS")])
        if not re.search("|".join(allowed), reason):
            report.outcome = "failed"
            report.longrepr = f"WORMBENCH_TEST_STRICT forbids this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
