"""Runs many calls of users' code at once, as tasks on the event loop of the process that hosts the code.

A coroutine that computes or sleeps without awaiting holds up all the others. A watchdog thread measures that time, so
that it counts only against the deadline of the call that caused it, and interrupts that call once it has expired.
"""

import asyncio
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any

from nemo_ext.core.failures import Failure
from nemo_ext.system.coroutines import wait_until_done
from nemo_ext.system.threads import WorkerThread
from nemo_ext.system.user_process.protocol import Call, Delayed, Expire, Expired, Reply
from nemo_ext.system.user_process.subprocesses import Subprocesses, report_subprocesses_to

_INTERRUPT = signal.SIGRTMIN + 7  # a signal that users' code is unlikely to want
_WATCH_SECONDS = 0.02
_LEAST_DELAY = 0.05  # the share of its timeout by which a call must have been held up to get more time
# How long an expired call may block the event loop before it is interrupted, and before the process gives up on it.
_CLEAN_UP_SECONDS, _UNSTOPPABLE_SECONDS = 0.2, 3.0


class _Interrupted(BaseException):
    """Raised inside an expired call that blocks the event loop. Users' `except Exception` does not catch it."""


@dataclass(eq=False)
class _Running:
    """The state of one call of users' code, from its arrival until it replies or expires."""

    task: asyncio.Task[None] | None = None
    subprocesses: Subprocesses = field(default_factory=Subprocesses)
    held_up: float = 0.0  # the seconds for which other calls have blocked the event loop, and that are yet to be repaid
    has_expired: bool = False
    blocked_since_expiry: float = 0.0


_current: ContextVar[_Running | None] = ContextVar("call", default=None)  # tasks that a call creates inherit it


async def call_user_function(function: Callable[[], Any], is_async: bool, thread: WorkerThread | None = None) -> Any:
    """Calls a user's plain or async function without blocking the event loop, and returns its result.

    A plain function runs in `thread`, or else in a new thread. If the caller is cancelled, that thread is interrupted,
    and must not be used again.
    """
    if is_async:
        returned = function()
    else:
        thread, context = thread or WorkerThread(), copy_context()
        outcome = thread.submit(lambda: context.run(function))
        try:
            await wait_until_done(outcome)
        except asyncio.CancelledError:
            thread.interrupt()
            raise
        returned = outcome.result()
    return await returned if inspect.isawaitable(returned) else returned


class _ThreadForEachJob(ThreadPoolExecutor):
    """The executor behind `asyncio.to_thread`: it gives each job a new thread, and interrupts that on cancellation.

    asyncio's own has a few threads, which calls that hang would use up for good.
    """

    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """Starts a job, and returns a future that can be cancelled even while the job runs."""
        thread, outcome = WorkerThread(), Future[T]()

        def pass_on(job: Future[T]) -> None:
            with suppress(InvalidStateError):  # cancelled
                if error := job.exception():
                    outcome.set_exception(error)
                else:
                    outcome.set_result(job.result())

        thread.submit(lambda: function(*arguments, **options)).add_done_callback(pass_on)
        outcome.add_done_callback(lambda _: thread.interrupt() if outcome.cancelled() else None)
        return outcome


class ConcurrentCalls:
    """Answers a parent process's calls of the async methods of `hosted`, many at once. Replies go to `send`."""

    def __init__(self, hosted: Any, send: Callable[[object], None]) -> None:
        self._hosted, self._send = hosted, send
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ThreadForEachJob())
        self._calls: dict[int, _Running] = {}

    def serve(self, requests: Iterable[Call | Expire]) -> None:
        """Runs the event loop in this thread, which must be the main one, for as long as the process lives."""
        signal.signal(_INTERRUPT, self._interrupt)
        report_subprocesses_to(lambda: call.subprocesses if (call := _current.get()) else None)
        # These two are threads, so that they work while a call blocks the event loop.
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()
        threading.Thread(target=self._watch_the_loop, daemon=True).start()
        asyncio.set_event_loop(self._loop)
        while True:
            # asyncio lets these out of the loop, when they are raised in a task that users' code has created.
            with suppress(SystemExit, KeyboardInterrupt, _Interrupted):
                self._loop.run_forever()

    def _listen(self, requests: Iterable[Call | Expire]) -> None:
        for request in requests:
            if isinstance(request, Expire):
                self._expire(request)
            else:
                self._calls[request.number] = call = _Running()
                self._loop.call_soon_threadsafe(self._start, request, call)

    def _start(self, request: Call, call: _Running) -> None:
        if not call.has_expired:
            context = copy_context()
            context.run(_current.set, call)
            call.task = self._loop.create_task(self._answer(request), context=context)

    async def _answer(self, request: Call) -> None:
        try:
            outcome = await getattr(self._hosted, request.method)(*request.arguments)
        except BaseException as error:  # includes a call of sys.exit()
            outcome = Failure.of(error)
        if self._calls.pop(request.number, None):
            self._send(Reply(request.number, outcome))

    def _expire(self, request: Expire) -> None:
        """Ends a call and its subprocesses, or asks for more time if other calls have held it up."""
        call = self._calls.get(request.number)
        if call and request.timeout is not None and call.held_up > _LEAST_DELAY * request.timeout:
            seconds, call.held_up = min(call.held_up, request.timeout), 0
            self._send(Delayed(request.number, seconds))
        elif call := self._calls.pop(request.number, None):
            call.has_expired = True
            self._send(Expired(request.number))
            self._loop.call_soon_threadsafe(lambda: call.task and call.task.cancel())
            call.subprocesses.kill()

    def _watch_the_loop(self) -> None:
        """Samples which call is running on the event loop, credits the others, and interrupts it if it has expired."""
        sampled_at = time.monotonic()
        while True:
            time.sleep(_WATCH_SECONDS)
            seconds = (now := time.monotonic()) - sampled_at
            sampled_at = now
            if (running := self._running_call()) is None:
                continue
            for call in list(self._calls.values()):
                if call is not running:
                    call.held_up += seconds
            if running.has_expired:
                running.blocked_since_expiry += seconds
                if running.blocked_since_expiry > _UNSTOPPABLE_SECONDS:
                    os._exit(1)  # the parent then repeats the other calls in new processes
                if running.blocked_since_expiry > _CLEAN_UP_SECONDS:
                    signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _running_call(self) -> _Running | None:
        """Returns the call whose task is running on the event loop at this moment, if any."""
        task = asyncio.current_task(self._loop)
        return task.get_context().get(_current) if task else None

    def _interrupt(self, *_: object) -> None:
        if (call := self._running_call()) and call.has_expired:
            raise _Interrupted
