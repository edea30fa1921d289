"""Checks that the processes which users' code started in a test have ended."""

import time
from contextlib import suppress

import psutil


def noted(log, word):
    """Returns what follows `word` on each line of the log of `tests/support/unruly.py` that starts with it."""
    lines = log.read_text().splitlines() if log.exists() else []
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{word} ")]


def assert_ended(pids):
    """Waits for killed processes to go. A zombie has ended, since it only waits for its parent to notice."""
    deadline = time.monotonic() + 30
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, psutil.Process(pid).cmdline()
                time.sleep(0.01)
