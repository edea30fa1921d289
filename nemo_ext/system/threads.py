"""Work in a thread that does not keep the program from ending."""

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
    """Runs functions one after another in the same thread, which ends once the lane is dropped."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._work,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._work.put, None)

    def submit[T](self, function: Callable[[], T], outcome: Future[T] | None = None) -> Future[T]:
        """The outcome goes to the given future, or to a new one."""
        outcome = outcome or Future()
        self._work.put((function, outcome))
        return outcome

    def interrupt(self) -> None:
        """Ends a loop in Python at once, and a blocking call when it returns. The lane is of no use afterwards."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )


class LoopThread:
    """An event loop of its own, for coroutines that code without one starts."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self, afterwards: Sequence[Callable[[], Awaitable[None]]] = ()) -> None:
        """Cancels what still runs, and then awaits these."""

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
    with suppress(SystemExit):  # an interruption that came too late
        while item := work.get():
            function, outcome = item
            try:
                result = function()
            except BaseException as error:  # sys.exit() too
                outcome.set_exception(error)
            else:
                outcome.set_result(result)
                del result
            del item, function, outcome  # they may be all that keeps the lane alive
