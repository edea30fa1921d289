"""Runs the real `nemo-ext` command in a process of its own for tests, and tracks every process that it starts."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.forking import MARK, ForkedCommand

REPOSITORY = Path(__file__).parents[2]


class Command:
    """A running `nemo-ext` command. Leaving its `with` block kills every process that it has started.

    The command is forked from a server that has done the slow imports. It gets a new interpreter instead with `fresh`,
    with `env`, which libraries may read on import, or with `python`, which gives that interpreter other arguments than
    `-m nemo_ext`.
    """

    def __init__(self, *args, cwd, env=None, python=None, fresh=False):
        self._mark = uuid.uuid4().hex
        self._log = Path(cwd) / f"{self._mark}.log"
        # Ray's workers overwrite their environment with a title unless told not to.
        variables = {
            MARK: self._mark,
            "SPT_NOENV": "1",
            "PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'tests/support/site'}",
        }
        arguments, variables = list(map(str, args)), os.environ | variables | (env or {})
        self._log.touch()
        if not (fresh or env or python):
            self.process = ForkedCommand(arguments, cwd, variables, self._log)
            return
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *(python or ("-m", "nemo_ext")), *arguments],
                cwd=cwd,
                env=variables,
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
        return [each for each in found if (each.info["environ"] or {}).get(MARK) == self._mark]

    def wait_for(self, text, seconds=300, after=""):
        """Waits until the command has printed `text`, somewhere after the first time that it printed `after`."""
        deadline = time.monotonic() + seconds
        while (start := self.output.find(after)) < 0 or text not in self.output[start:]:
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def finish(self, status=0, seconds=900):
        assert self.process.wait(seconds) == status, self.output
        assert not self.processes()
        return self.output


def nemo_ext(*args, cwd, status=0, seconds=900, **options):
    with Command(*args, cwd=cwd, **options) as command:
        return command.finish(status, seconds)


def worker(run, log):
    """Returns the live worker process of a command that writes to the log file of this name."""
    for process in run.processes():
        with suppress(psutil.Error, OSError):
            if os.readlink(f"/proc/{process.pid}/fd/1").endswith(log):
                return process
    raise AssertionError(run.output)
