"""Runs tool and environment code under a timeout, and converts its errors and timeouts to `ToolFailure`."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from nemo_ext.envs.tools.interface import ToolFailure
from nemo_ext.system.threads import WorkerThread

_MESSAGE_LENGTH = 300


def run_with_timeout(seconds: float, function: Callable[[], Any], thread: WorkerThread | None = None) -> Any:
    """Runs `function` in another thread, and returns its result. Raises `ToolFailure` on any error or a timeout.

    It runs in `thread` if that is given, and else in a new thread. After a timeout the thread is interrupted, and must
    not be used again.
    """
    thread = thread or WorkerThread()
    outcome = thread.submit(function)
    if not wait([outcome], seconds).done:
        thread.interrupt()
        raise timed_out(seconds)
    if (error := outcome.exception()) is None or isinstance(error, ToolFailure):
        return outcome.result()
    raise as_failure(error)


def timed_out(seconds: float) -> ToolFailure:
    """Returns the `ToolFailure` for a call that did not finish within its timeout of `seconds`."""
    detail = f"it took longer than tools.timeout={seconds:g} seconds"
    return ToolFailure("timeout", f"no reply within {seconds:g} seconds", detail=detail)


def as_failure(error: BaseException) -> ToolFailure:
    """Converts an exception to a `ToolFailure`, with a short message for the policy and the traceback for the log."""
    cause, detail = type(error).__name__, "".join(traceback.format_exception(error, limit=-3)).strip()
    return ToolFailure("exception", f"{cause}: {error!s:.{_MESSAGE_LENGTH}}", cause, detail)


_LOOP, _STARTING = asyncio.new_event_loop(), threading.Lock()
_LOOP_THREAD = threading.Thread(target=_LOOP.run_forever, daemon=True)


def run_if_coroutine(result: Any) -> Any:
    """Runs `result` to completion and returns its value if it is a coroutine. Any other value is returned unchanged.

    All coroutines run on one background event loop, because an async client that a tool keeps is bound to its loop.
    """
    if not inspect.iscoroutine(result):
        return result
    with _STARTING:
        if not _LOOP_THREAD.is_alive():
            _LOOP_THREAD.start()
    outcome = asyncio.run_coroutine_threadsafe(result, _LOOP)
    try:
        while not wait([outcome], 0.1).done:  # short waits, so that this thread can be interrupted on a timeout
            pass
        return outcome.result()
    finally:
        outcome.cancel()
