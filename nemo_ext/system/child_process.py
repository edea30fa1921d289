"""Runs users' code in a child process that can be killed together with every process that it has started."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from nemo_ext.system.processes import ignore_stop_signals

START_SECONDS = 600  # long, because the first imports from a shared file system are slow


class ChildProcess:
    """The parent's handle on a Python subprocess, with a two-way pipe to it in `connection`.

    The child runs `python -m module` in its own process group, with the parent's import path. The module must call
    `serve_parent`, and send a true value as its first message once it is ready.
    """

    def __init__(self, module: str) -> None:
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ENABLE_AUTO_CONNECT": "0"}
        self.connection, child_end = Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                env=os.environ | inherited,
                process_group=0,
                stdin=subprocess.DEVNULL,
            )
        self._poller = select.poll()  # `Connection.poll` would build a new selector for every call
        self._poller.register(self.connection, select.POLLIN)

    def wait_for_message(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether the child has sent a message or closed the pipe."""
        return bool(self._poller.poll(min(1000 * seconds, 2**31 - 1)))

    @property
    def was_killed(self) -> bool:
        """Whether the child is known to have ended, for whatever reason. This does not poll the process."""
        return self._process.returncode is not None

    def has_started(self) -> bool:
        """Waits for the child's first message, and returns whether that reports a successful start.

        Returns False if the child dies first, or sends nothing for `START_SECONDS`.
        """
        with suppress(EOFError, OSError):
            return self.wait_for_message(START_SECONDS) and bool(self.connection.recv())
        return False

    def kill(self) -> None:
        """Kills the child's whole process group, and waits for the child to end."""
        if not self.was_killed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def serve_parent(serve: Callable[[Connection], None]) -> None:
    """Runs in a `ChildProcess` as its entry point, and calls `serve` with the pipe to the parent.

    Returns when the pipe closes. If the parent dies, the child exits even if threads are still running. SIGTERM and
    SIGUSR1 are ignored, so that the child survives a pre-emption warning.
    """
    ignore_stop_signals()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))


def _exit_with_parent(parent: int) -> None:
    """Waits until the parent process has died, and then exits this process at once."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
