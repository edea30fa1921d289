"""Lets coroutines wait for threads and for each other, so that an error or an interruption ends them all."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from nemo_ext.system.threads import WorkerThread

# malloc keeps what a thread has freed for that thread, so a new one for each step would keep gigabytes each.
_idle_lanes: list[WorkerThread] = []
_MOST_IDLE_LANES = 8


async def settled(future: Future[Any], seconds: float | None = None) -> None:
    """Waits until the future is done, or for so long. It neither raises the future's error nor cancels it."""
    loop = asyncio.get_running_loop()
    is_done = asyncio.Event()

    def wake(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # the loop has ended meanwhile
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await is_done.wait()


async def in_thread[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Unlike `asyncio.to_thread`, a call that is stuck does not keep the program from ending."""
    lane = _idle_lanes.pop() if _idle_lanes else WorkerThread()
    outcome = lane.submit(partial(function, *args, **kwargs))
    try:
        await settled(outcome)
    except asyncio.CancelledError:
        lane.interrupt()
        raise
    if len(_idle_lanes) < _MOST_IDLE_LANES:
        _idle_lanes.append(lane)
    return outcome.result()


async def all_of[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. The first error cancels the others, and is raised as it is."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Ends the tasks, and discards their outcomes."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
