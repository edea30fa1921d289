"""Runs code that may fail or never return."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from nemo_ext.threads import Task
from nemo_ext.tools.reaction import ToolFailure

_MESSAGE_LENGTH = 300


def within(seconds: float, function: Callable[[], Any]) -> Any:
    """The function's result, or a ToolFailure."""
    outcome = Task(function)
    if not wait([outcome], seconds).done:
        outcome.interrupt()
        raise ToolFailure("timeout", f"no reply within {seconds:g} seconds")
    if (error := outcome.exception()) is None or isinstance(error, ToolFailure):
        return outcome.result()
    raise ToolFailure("exception", f"{type(error).__name__}: {error!s:.{_MESSAGE_LENGTH}}")


def awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result
