"""In CI, a test may skip only for want of a GPU or of third-party files."""

import os
import subprocess
import sys

import pytest

from tests.support.command import REPOSITORY


@pytest.mark.parametrize(("reason", "passes"), [("needs 2 GPU(s)", True), ("needs Chromium", False)])
def test_in_ci_only_hardware_and_third_party_data_excuse_a_skip(reason, passes, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it():\n    pytest.skip({reason!r})\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "-p", "no:cacheprovider", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"CI": "true"}, capture_output=True)
    assert done.returncode == (0 if passes else 1)
