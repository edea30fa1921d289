"""Runs code that may fail or never return."""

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


def within(seconds: float, function: Callable[[], Any], lane: WorkerThread | None = None) -> Any:
    """Runs the function in another thread. Whatever goes wrong becomes a ToolFailure."""
    lane = lane or WorkerThread()
    outcome = lane.submit(function)
    if not wait([outcome], seconds).done:
        lane.interrupt()
        raise timed_out(seconds)
    if (error := outcome.exception()) is None or isinstance(error, ToolFailure):
        return outcome.result()
    raise as_failure(error)


def timed_out(seconds: float) -> ToolFailure:
    """The failure of a call that was given so long."""
    detail = f"it took longer than tools.timeout={seconds:g} seconds"
    return ToolFailure("timeout", f"no reply within {seconds:g} seconds", detail=detail)


def as_failure(error: BaseException) -> ToolFailure:
    """The policy is told the error, and the log gets its traceback."""
    cause, detail = type(error).__name__, "".join(traceback.format_exception(error, limit=-3)).strip()
    return ToolFailure("exception", f"{cause}: {error!s:.{_MESSAGE_LENGTH}}", cause, detail)


_LOOP, _STARTING = asyncio.new_event_loop(), threading.Lock()
_LOOP_THREAD = threading.Thread(target=_LOOP.run_forever, daemon=True)


def awaited(result: Any) -> Any:
    """All coroutines share one loop, since a client that a tool keeps is bound to its loop."""
    if not inspect.iscoroutine(result):
        return result
    with _STARTING:
        if not _LOOP_THREAD.is_alive():
            _LOOP_THREAD.start()
    outcome = asyncio.run_coroutine_threadsafe(result, _LOOP)
    try:
        while not wait([outcome], 0.1).done:  # in short waits, which an interruption can end
            pass
        return outcome.result()
    finally:
        outcome.cancel()
