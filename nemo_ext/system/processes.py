"""Prepares a process for a long job on a cluster, and makes sure that it ends."""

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
    """Makes a block of SIGTERM last, so that processes started from here outlive the warning of a pre-emption.

    The first use of `multiprocessing` starts its resource tracker, which unblocks SIGTERM whatever it was before.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if signal.SIGTERM in blocked:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def outlast_stop_signals() -> None:
    """Keeps this process alive through a pre-emption's warning, since the run needs it to finish and save a step."""
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)


def allow_many_open_files() -> None:
    """Ray holds sockets to every worker, and the usual limit of 1024 is too low for a few nodes."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def kill_all(processes: Sequence[psutil.Process]) -> None:
    """Kills them, and gives them a moment to go."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


def kill_children(spared: Collection[psutil.Process]) -> None:
    """For the end of a command: whatever users' code has started ends with it."""
    doomed = [child for child in psutil.Process().children() if child not in spared]
    for child in list(doomed):
        with suppress(psutil.NoSuchProcess):
            doomed += child.children(recursive=True)
    kill_all(doomed)


def exit_despite_threads(status: int, spared: Collection[psutil.Process]) -> None:
    """Python waits at its exit for every thread. One that users' code has left blocked would hold a job's nodes."""

    def watch() -> None:
        time.sleep(_LINGERING_SECONDS)
        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        if others:
            print(f"warning: the thread {others[0].name} has not ended, and is left behind", file=sys.stderr)
            kill_children(spared)
            sys.stdout.flush()
            os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
