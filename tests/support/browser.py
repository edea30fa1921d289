"""Loads an HTML file in headless Chromium, with host name lookups blocked, so that tests can inspect its DOM."""

import os
import shutil
import subprocess
import tempfile

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def dom_of(page):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
