"""Starts a Python module as a child process that can be killed together with every process that it has started."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from nemo_ext.system.processes import kill_all


class ChildProcess:
    """The parent's handle on a Python subprocess, with a two-way socket to it in `connection`.

    The child runs `python -m module` in its own process group, with the parent's import path. Its two arguments are the
    file descriptor of its end of the socket, and the `marker` to pass to `kill_with_descendants`.
    """

    def __init__(self, module: str) -> None:
        self._marker = f"NEMO_EXT_CHILD_{uuid.uuid4().hex}"
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ENABLE_AUTO_CONNECT": "0", self._marker: "1"}
        self.connection, child_end = Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(child_end.fileno()), self._marker],
                pass_fds=[child_end.fileno()],
                env=os.environ | inherited,
                process_group=0,
                stdin=subprocess.DEVNULL,
            )

    def kill(self) -> None:
        """Kills the child and every process that it has started, and waits for the child to end."""
        if self._process.returncode is None:
            with suppress(psutil.NoSuchProcess):  # other code has waited for it
                kill_with_descendants(self._process.pid, self._marker)
            self._process.wait()


def kill_with_descendants(pid: int, marker: str) -> None:
    """Kills a `ChildProcess` and all that it has started. The child may call this on itself.

    A descendant may have left the process group, and may have lost its parent in a crash. It still has `marker`, the
    name of an environment variable that it inherited, so the descendants are found in all three ways.
    """
    child = psutil.Process(pid)
    descendants, born = set(child.children(recursive=True)), child.create_time()
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.pid != pid and other.create_time() >= born and marker in other.environ():
                descendants.add(other)
    if pid != os.getpid():
        child.kill()  # first, so that it starts no others
    kill_all(list(descendants), wait_seconds=0)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
