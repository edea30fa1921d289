"""Process set-up and clean-up for long cluster jobs: stop signals, the open-file limit, and a reliable exit."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker

import psutil

_LINGERING_SECONDS = 5


def keep_signals_blocked() -> None:
    """Keeps `multiprocessing` from unblocking SIGTERM later, if the signal is blocked now.

    Child processes inherit the block, and need it to survive a pre-emption warning. The first use of `multiprocessing`
    starts its resource tracker, which unblocks SIGTERM. So this starts the tracker now and restores the signal mask.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if signal.SIGTERM in blocked:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def ignore_stop_signals() -> None:
    """Makes this process ignore SIGTERM and SIGUSR1, the signals that warn of a pre-emption.

    The run still needs its worker processes after the warning, to finish the step and save a checkpoint.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)


def allow_many_open_files() -> None:
    """Raises this process's limit on open files to the hard limit.

    Ray holds sockets to every worker, and the usual limit of 1024 is too low for even a few nodes.
    """
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def kill_all(processes: Sequence[psutil.Process], wait_seconds: float = 1) -> None:
    """Sends SIGKILL to the processes, and waits up to `wait_seconds` for them to end."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if wait_seconds:
        psutil.wait_procs(processes, timeout=wait_seconds)


def kill_children(spared: Collection[psutil.Process]) -> None:
    """Kills all of this process's descendants, except the children in `spared` and their descendants.

    This is called when a command ends, so that no process started by users' code outlives it.
    """
    descendants = [child for child in psutil.Process().children() if child not in spared]
    for child in list(descendants):
        with suppress(psutil.NoSuchProcess):
            descendants += child.children(recursive=True)
    kill_all(descendants)


def exit_despite_threads(status: int, spared: Collection[psutil.Process]) -> None:
    """Starts a watchdog that forces this process to exit with `status` if non-daemon threads delay its exit.

    Call it just before exiting. Python waits at exit for every non-daemon thread, so one that users' code has left
    blocked would hold a job's nodes. After a few seconds the watchdog prints a warning, kills the child processes not
    in `spared`, and exits.
    """

    def watch() -> None:
        time.sleep(_LINGERING_SECONDS)
        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        if others:
            print(f"warning: the thread {others[0].name} has not ended, and is left behind", file=sys.stderr)
            kill_children(spared)
            sys.stdout.flush()
            os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
