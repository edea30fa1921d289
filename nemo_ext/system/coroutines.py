"""asyncio helpers for waiting on threads and on groups of tasks, with clean-up after an error or a cancellation."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from nemo_ext.system.threads import WorkerThread

# `in_thread` reuses its threads. malloc keeps the memory that a thread has freed for that thread, so starting a new
# thread for each step would hold on to gigabytes each time.
_idle_threads: list[WorkerThread] = []
_MOST_IDLE_THREADS = 8


class PrioritySemaphore:
    """An asyncio semaphore that serves urgent callers before the others, and each of the two in order of arrival."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0  # permits
        self._urgent, self._others = deque[asyncio.Future[None]](), deque[asyncio.Future[None]]()

    async def acquire(self, is_urgent: bool = False) -> None:
        """Waits for a permit."""
        if self.held < self.limit:
            self.held += 1
            return
        granted = asyncio.get_running_loop().create_future()
        (self._urgent if is_urgent else self._others).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # the permit came at the same moment
                self.release()
            raise

    def release(self) -> None:
        """Gives a permit back."""
        self.held -= 1
        self.resize(self.limit)

    def resize(self, limit: int) -> None:
        """Changes the number of permits. Any that are held above a lower limit stay valid until they are released."""
        self.limit = limit
        while self.held < limit and (waiting := self._urgent or self._others):
            if not (granted := waiting.popleft()).cancelled():
                self.held += 1
                granted.set_result(None)


async def wait_until_done(future: Future[Any], seconds: float | None = None) -> None:
    """Waits until a thread's future is done, or until `seconds` have passed.

    Nothing is raised for the future's error or for the timeout, and the future is never cancelled. The caller checks
    the future afterwards.
    """
    loop = asyncio.get_running_loop()
    is_done = asyncio.Event()

    def wake(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # the event loop may have closed in the meantime
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await is_done.wait()


async def in_thread[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a blocking function in a daemon thread, and returns its result.

    Unlike with `asyncio.to_thread`, a call that is stuck does not keep the program from exiting. Cancelling the caller
    interrupts the thread.
    """
    worker = _idle_threads.pop() if _idle_threads else WorkerThread()
    outcome = worker.submit(partial(function, *args, **kwargs))
    try:
        await wait_until_done(outcome)
    except asyncio.CancelledError:
        worker.interrupt()
        raise
    if len(_idle_threads) < _MOST_IDLE_THREADS:
        _idle_threads.append(worker)
    return outcome.result()


async def all_of[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs coroutines concurrently, and returns their results in order.

    The first error cancels the others and is raised unchanged, not wrapped in an ExceptionGroup.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancels the tasks and waits for them to end, discarding their results and errors."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
