"""The event loop of a `Learner`, which runs in a thread of its own so that a notebook's loop is not in the way."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Self

from nemo_ext.system.threads import LoopThread


class BackgroundLoop:
    """An asyncio event loop in its own thread, to which blocking code can hand work. Use it in a `with` block."""

    def __enter__(self) -> Self:
        self.thread, self._stack, self._lock = LoopThread(), AsyncExitStack(), asyncio.Lock()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.thread.submit(self._stack.aclose()).result()
        finally:
            self.thread.close()

    def enter[T](self, context: AbstractAsyncContextManager[T]) -> T:
        """Enters an asynchronous context manager on the loop, and returns its value. It stays open until the loop
        closes.
        """
        return self.thread.submit(self._stack.enter_async_context(context)).result()

    def run_uninterrupted[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` on the loop, after any work that was given before, and returns its result.

        Ctrl-C ends only the wait and not the work, so that an interrupted cell never leaves the trainer's ranks
        half-way through an update.
        """

        async def in_turn() -> T:
            async with self._lock:
                return await work()

        return self.thread.submit(in_turn()).result()

    def wait(self) -> None:
        """Waits for any work that is still running because its caller was interrupted."""
        self.run_uninterrupted(lambda: asyncio.sleep(0))
