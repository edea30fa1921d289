"""A pytest plugin: in CI, a skip fails unless it has one of two excuses."""

import os
import re

import pytest

_ALLOWED_SKIPS = re.compile(r"needs (\d+ GPU|third-party)")


def _fail_if_wrongly_skipped(report):
    """CI installs all that it can, so there any other skip means that something went untested."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not _ALLOWED_SKIPS.match(reason):
            report.outcome = "failed"
            report.longrepr = f"In CI, only a missing GPU or third-party data excuses a skip. This one: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_wrongly_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_wrongly_skipped((yield))
