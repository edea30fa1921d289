"""Prepares a process for a long job on a cluster."""

import resource
import signal
from multiprocessing import resource_tracker


def keep_signals_blocked() -> None:
    """Makes a block of SIGTERM last, so that processes started from here outlive the warning of a pre-emption.

    The first use of `multiprocessing` starts its resource tracker, which unblocks SIGTERM whatever it was before.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if signal.SIGTERM in blocked:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def allow_many_open_files() -> None:
    """Ray holds sockets to every worker, and the usual limit of 1024 is too low for a few nodes."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
