"""Runs code that may fail or never return."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from nemo_ext.tools.reaction import ToolFailure

_MESSAGE_LENGTH = 300


def within(seconds: float, function: Callable[[], Any]) -> Any:
    """The function's result, or a ToolFailure."""
    outcome: Future = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # sys.exit() too
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True, name="tool")
    thread.start()
    if not wait([outcome], seconds).done:
        # This ends a loop in Python at once, and a blocking call when it returns. Nothing waits for either.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise ToolFailure("timeout", f"no reply within {seconds:g} seconds")
    if (error := outcome.exception()) is None or isinstance(error, ToolFailure):
        return outcome.result()
    raise ToolFailure("exception", f"{type(error).__name__}: {error!s:.{_MESSAGE_LENGTH}}")


def awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result
