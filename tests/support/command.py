"""Runs the real `nemo-ext` command as a subprocess for tests, and tracks every process that it starts."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]


class Command:
    def __init__(self, *args, cwd, env=None, python=("-m", "nemo_ext")):
        self._mark = uuid.uuid4().hex
        self._log = Path(cwd) / f"{self._mark}.log"
        # Ray's workers overwrite their environment with a title unless told not to.
        variables = {
            "NEMO_EXT_TEST_MARK": self._mark,
            "SPT_NOENV": "1",
            "PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'tests/support/site'}",
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *python, *map(str, args)],
                cwd=cwd,
                env=os.environ | variables | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def processes(self):
        """Returns every live process of this command: its own, its descendants and any that they have orphaned."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("NEMO_EXT_TEST_MARK") == self._mark]

    def wait_for(self, text, seconds=300):
        deadline = time.monotonic() + seconds
        while text not in self.output:
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def finish(self, status=0, seconds=900):
        assert self.process.wait(seconds) == status, self.output
        assert not self.processes()
        return self.output


def nemo_ext(*args, cwd, status=0, seconds=900, **options):
    with Command(*args, cwd=cwd, **options) as command:
        return command.finish(status, seconds)
