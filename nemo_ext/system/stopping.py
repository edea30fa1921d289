"""A run's response to being told to stop, by SIGTERM, by SIGUSR1, or by the file that the Slurm script makes."""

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
    is_listening: bool = False
    is_deferring: bool = False
    was_signalled: bool = False


_state = _State()  # signals belong to the whole process


def is_requested() -> bool:
    """Whether the run has been told to stop."""
    return _state.was_signalled or os.path.exists(os.environ.get(STOP_FILE_VARIABLE, ""))


@contextmanager
def listening() -> Iterator[None]:
    """Within this, a signal raises Suspended at once, since a run that is starting has nothing to save."""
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
    """Within this, a signal is only recorded, for `is_requested`."""
    was_deferring, _state.is_deferring = _state.is_deferring, True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Within this, Ctrl-C is ignored too. For short work that would leave processes behind if it were cut off."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        stack.enter_context(deferring())
        yield


@contextmanager
def keeping_the_signals() -> Iterator[None]:
    """For starting a library that installs handlers of its own, and cannot be interrupted while it starts."""
    with deferring():
        yield
    if is_listening():
        for number in _SIGNALS:
            signal.signal(number, _on_signal)
        stop_if_signalled()


def is_listening() -> bool:
    """Whether this thread is within `listening`."""
    return _state.is_listening and threading.current_thread() is threading.main_thread()


def stop_if_signalled() -> None:
    """For a point at which there is nothing to save."""
    if _state.was_signalled:
        raise Suspended("Stopped as asked, with nothing new to save. The same command continues the run.")


def _on_signal(*_: object) -> None:
    is_first, _state.was_signalled = not _state.was_signalled, True
    if is_first and not _state.is_deferring:  # a second must not break into the cleaning up
        stop_if_signalled()
