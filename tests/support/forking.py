"""The tests' fork server, from which trainer ranks and `nemo-ext` commands are forked so that they start quickly.

Importing torch, transformers and Megatron takes about ten seconds, which is most of a short test. The server pays that
once for each pytest worker.
"""

import atexit
import ctypes
import multiprocessing
import os
import signal
import sys
from unittest import mock

MARK = "NEMO_EXT_TEST_MARK"  # the environment variable by which a test finds every process of one command
MARK_LENGTH = 32

multiprocessing.set_forkserver_preload(["tests.support.preload"])
os.environ.setdefault(MARK, "0" * MARK_LENGTH)  # the server inherits this placeholder; see `_overwrite_mark`
CONTEXT = multiprocessing.get_context("forkserver")


class ForkedCommand:
    """The `nemo-ext` command in a process from the fork server, with the methods of `subprocess.Popen` that tests use.

    The command runs as it would from a shell, with its real runtime and workers, except that its imports are done
    and that each worker computes in one thread.
    """

    def __init__(self, arguments, cwd, env, log):
        self._process = CONTEXT.Process(target=_run_command, args=(arguments, cwd, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        """Waits for the command to end, and returns its exit status, or None if it outlasts the timeout."""
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_command(arguments, cwd, env, log):
    """Gives a newly forked process the folder, environment and log of a command, and runs `nemo-ext` in it."""
    from nemo_ext.cli import main
    from nemo_ext.run import workers

    # Other tests keep the cores busy, so a worker's second thread would only add a fifth to its work.
    mock.patch.object(workers, "_cores", lambda recipe: 1).start()
    _overwrite_mark(env[MARK])
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.path.insert(0, str(cwd))  # as `python -m` does
    sys.argv = ["nemo-ext", *arguments]
    # `multiprocessing` ends its children without running their exit handlers, in which the command cleans up.
    atexit._clear()
    multiprocessing.util.Finalize(None, atexit._run_exitfuncs, exitpriority=0)
    main()


def _overwrite_mark(mark):
    """Writes a command's mark over the placeholder in the environment that this process was started with.

    /proc shows that original environment, and so would not show a change made through `os.environ`.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(mark) == len(os.environ[MARK]) == MARK_LENGTH
    ctypes.memmove(getenv(MARK.encode()), mark.encode(), MARK_LENGTH)
