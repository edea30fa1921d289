"""Runs functions and coroutines in background daemon threads, which never keep the program from exiting."""

import asyncio
import ctypes
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class WorkerThread:
    """A daemon thread that runs submitted functions one at a time, in order.

    The thread ends once this object has been garbage-collected and the queued functions have run.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._work,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._work.put, None)

    def submit[T](self, function: Callable[[], T], outcome: Future[T] | None = None) -> Future[T]:
        """Queues a function, and returns the future for its result or error: `outcome` if given, or else a new one."""
        outcome = outcome or Future()
        self._work.put((function, outcome))
        return outcome

    def interrupt(self) -> None:
        """Raises SystemExit in the thread, to stop the function that it is running.

        Python code stops at once, and a blocking call only when it returns. Do not use this worker thread afterwards.
        """
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )


class LoopThread:
    """An asyncio event loop in a daemon thread, on which synchronous code can run coroutines."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the event loop, and returns a future for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self, afterwards: Sequence[Callable[[], Awaitable[None]]] = ()) -> None:
        """Cancels the remaining tasks, awaits each clean-up function in `afterwards`, and stops the loop's thread."""

        async def finish() -> None:
            running = asyncio.all_tasks() - {asyncio.current_task()}
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            for step in afterwards:
                await step()

        self.submit(finish()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _serve(work: queue.SimpleQueue[Any]) -> None:
    """Runs the functions in a `WorkerThread`'s queue, and sets their futures, until it takes None from the queue."""
    with suppress(SystemExit):  # from an `interrupt` that arrived after the function had returned
        while item := work.get():
            function, outcome = item
            try:
                result = function()
            except BaseException as error:  # includes the SystemExit of sys.exit()
                outcome.set_exception(error)
            else:
                outcome.set_result(result)
                del result
            del item, function, outcome  # these references could keep the WorkerThread from being collected
