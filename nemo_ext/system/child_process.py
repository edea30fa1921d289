"""A process for users' code, which can be killed with all that it has started."""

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

from nemo_ext.system.processes import outlast_stop_signals

START_SECONDS = 600  # imports from a cold shared file system


class ChildProcess:
    """Runs a module that ends with `serve_parent`."""

    def __init__(self, module: str) -> None:
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ENABLE_AUTO_CONNECT": "0"}
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | inherited,
                process_group=0,
                stdin=subprocess.DEVNULL,
            )
        self._poller = select.poll()  # the connection's own poll builds a new one for every call
        self._poller.register(self.connection, select.POLLIN)

    def has_sent(self, seconds: float) -> bool:
        """Waits so long for a message, or for the end of the connection."""
        return bool(self._poller.poll(min(1000 * seconds, 2**31 - 1)))

    @property
    def was_killed(self) -> bool:
        """True once the process is known to have ended, for whatever reason."""
        return self._process.returncode is not None

    def has_started(self) -> bool:
        """Waits for its first message."""
        with suppress(EOFError, OSError):
            return self.has_sent(START_SECONDS) and bool(self.connection.recv())
        return False

    def kill(self) -> None:
        """Ends its whole process group."""
        if not self.was_killed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def serve_parent(serve: Callable[[Connection], None]) -> None:
    """The child's side. It ends with the connection or with the parent, whatever threads are left."""
    outlast_stop_signals()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
