"""Handles requests to stop a run: SIGTERM, SIGUSR1, or the stop file that the Slurm job script creates.

While a run is starting it has nothing to save, so a signal raises `Suspended` at once (see `listening`). During
training a signal is only recorded (see `deferring`), and the loop asks `is_requested` so that it can save a checkpoint
first.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from nemo_ext.core.errors import Suspended

STOP_FILE_VARIABLE = "NEMO_EXT_STOP_FILE"
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@dataclass
class _State:
    """How the signals that stop a run (SIGTERM and SIGUSR1) are being handled, and whether one has arrived."""

    is_listening: bool = False  # the signal handlers are installed
    is_deferring: bool = False  # a signal is only recorded, and raises nothing
    was_signalled: bool = False


_state = _State()  # global, because signal handlers belong to the whole process


def is_requested() -> bool:
    """Returns whether the run has been asked to stop, by a signal or by the stop file."""
    return _state.was_signalled or os.path.exists(os.environ.get(STOP_FILE_VARIABLE, ""))


@contextmanager
def listening() -> Iterator[None]:
    """Makes SIGTERM and SIGUSR1 stop the run at once in the `with` block, by raising `Suspended`.

    That suits a run that is still starting and has nothing to save. Within a nested `deferring` block, a signal is only
    recorded. The previous handlers are restored afterwards. This does nothing when nested, or outside the main thread.
    """
    if _state.is_listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as handlers:
        handlers.callback(vars(_state).update, vars(_State()))
        _state.is_listening = True
        for number in _SIGNALS:
            handlers.callback(signal.signal, number, signal.signal(number, _on_signal))
        yield


@contextmanager
def deferring() -> Iterator[None]:
    """Keeps SIGTERM and SIGUSR1 from stopping the run in the `with` block.

    They are only recorded, for `is_requested`.
    """
    was_deferring, _state.is_deferring = _state.is_deferring, True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignores Ctrl-C in the `with` block, and only records SIGTERM and SIGUSR1 there instead of stopping the run.

    Use it for short work that would leave processes behind if it were interrupted.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        stack.enter_context(deferring())
        yield


@contextmanager
def restoring_signal_handlers() -> Iterator[None]:
    """Only records SIGTERM and SIGUSR1 in the `with` block, and reinstalls the run's own handlers for them afterwards.

    Use it to start a library, such as Ray, that installs its own handlers and cannot be interrupted while it starts. A
    signal that was recorded raises `Suspended` when the block ends. Outside `listening`, no handlers are installed.
    """
    with deferring():
        yield
    if is_listening():
        for number in _SIGNALS:
            signal.signal(number, _on_signal)
        stop_if_signalled()


def is_listening() -> bool:
    """Returns whether this is the main thread and the run's handlers for SIGTERM and SIGUSR1 are installed."""
    return _state.is_listening and threading.current_thread() is threading.main_thread()


def stop_if_signalled() -> None:
    """Stops the run, by raising `Suspended`, if SIGTERM or SIGUSR1 has arrived.

    Call it only where the run has nothing new to save.
    """
    if _state.was_signalled:
        raise Suspended("Stopped as asked, with nothing new to save. The same command continues the run.")


def _on_signal(*_: object) -> None:
    is_first, _state.was_signalled = not _state.was_signalled, True
    if is_first and not _state.is_deferring:  # a second signal must not interrupt the clean-up after the first
        stop_if_signalled()
