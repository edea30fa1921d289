"""The parent's handle on one process that hosts users' code: it starts the process, calls it, and keeps deadlines."""

import asyncio
import itertools
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_ext.core.failures import Failure, Kind
from nemo_ext.system.child_process import ChildProcess
from nemo_ext.system.user_process import protocol
from nemo_ext.system.user_process.protocol import Call, Delayed, Expire, Expired, Reply, Share, Shared, Start

_START_SECONDS = 600  # long, because the first imports from a shared file system are slow
# The bounds on how long a process has to confirm that it has ended a call. Between them, it has the call's timeout.
_LEAST_GRACE, _MOST_GRACE = 1.0, 10.0
_READING_SECONDS = 0.05  # enough to read a reply that came in time, if this event loop has been held up
_DIED = Failure(Kind.CRASH, "its process died")


@dataclass(frozen=True)
class Deadline:
    """The time that one call of users' code may take."""

    seconds: float
    key: str  # the recipe's key that sets it, for the failure's message
    # For a call whose clock restarts: returns the `time.monotonic` time of the last restart, or None during a stop.
    counts_from: Callable[[], float | None] = lambda: -math.inf

    @property
    def failure(self) -> Failure:
        """The failure of a call that has passed this deadline."""
        return Failure(Kind.HANG, f"it took longer than {self.key}={self.seconds:g} seconds")


@dataclass(frozen=True, eq=False)
class SharedArgument:
    """Wraps a large argument that several calls in a row have in common, so that a process is sent it only once."""

    value: Any


@dataclass
class _Pending:
    """A call that has been sent, with the timer for the next thing to do if it does not reply."""

    outcome: asyncio.Future[Any]
    deadline: Deadline
    timer: asyncio.TimerHandle


class UserProcess:
    """One child process that hosts users' code. Create and use it on one event loop.

    The process is never restarted. Once it has ended, `end_failure` says why, and is the result of every call.
    """

    def __init__(
        self,
        start: Start,
        on_lost: Callable[["UserProcess"], None],
        permit: AbstractAsyncContextManager[Any],
        predecessor: "UserProcess | None" = None,
    ) -> None:
        """Starts the process in the background, once its `predecessor` has gone and it holds `permit`.

        `on_lost` is called if the process dies or gets stuck after it has started.
        """
        self._start, self._on_lost = start, on_lost
        self._numbers, self._pending = itertools.count(), dict[int, _Pending]()
        self.shared: SharedArgument | None = None  # the one that the process holds
        self.is_settled = asyncio.Event()  # set once the process is ready for calls, or has ended
        self.end_failure: Failure | None = None
        self.gone = asyncio.create_task(self._run(permit, predecessor))  # done once all its children are killed

    async def call(self, deadline: Deadline, method: str, *arguments: Any) -> Any:
        """Calls a method of the hosted object, and returns its result or a `Failure`.

        The time that the process takes to start does not count against the deadline.
        """
        await self.is_settled.wait()
        if self.end_failure:
            return self.end_failure
        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._send(Call(number, method, tuple(map(self._sent_once, arguments))))
        timer = loop.call_later(deadline.seconds, self._check_deadline, number)
        self._pending[number] = pending = _Pending(loop.create_future(), deadline, timer)
        try:
            return await pending.outcome
        except asyncio.CancelledError:
            if self._start.is_serial:
                self.end()
            elif not self.end_failure:
                self._send(Expire(number, None))
            raise
        finally:
            self._pending.pop(number).timer.cancel()

    def end(self, failure: Failure = _DIED) -> None:
        """Gives each call in flight the result `failure`, and has the process killed in the background."""
        if self.end_failure:
            return
        self.end_failure = failure
        self.is_settled.set()
        for number in self._pending:
            self._finish(number, failure)
        if self.gone is not asyncio.current_task():
            self.gone.cancel()

    async def _run(self, permit: AbstractAsyncContextManager[Any], predecessor: "UserProcess | None") -> None:
        """Starts the process, reads its messages until it ends, and then kills whatever is left of it."""
        if predecessor:  # it may hold a port or a GPU that the user's code needs
            await asyncio.wait([predecessor.gone])
            del predecessor
        async with permit:
            try:
                child = ChildProcess("nemo_ext.system.user_process.child")
            except OSError as error:
                self.end(Failure(Kind.OUTAGE, f"its process did not start: {error}"))
                return
            try:
                with child.connection:
                    ours = socket.socket(fileno=os.dup(child.connection.fileno()))
                reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                with closing(self._writer):
                    await self._read_until_it_ends(reader)
            finally:
                self.end()
                killing = asyncio.get_running_loop().run_in_executor(None, child.kill)
                try:
                    await asyncio.shield(killing)
                finally:  # also if the event loop is being shut down
                    await killing

    async def _read_until_it_ends(self, reader: asyncio.StreamReader) -> None:
        self._send(self._start)
        try:
            failure = await asyncio.wait_for(protocol.receive(reader), _START_SECONDS)
        except (EOFError, OSError):  # includes the timeout
            failure = Failure(Kind.OUTAGE, "it died or hung while it loaded the code")
        if failure:
            self.end(replace(failure, kind=Kind.OUTAGE, reason=f"its process did not start: {failure.reason}"))
            return
        self.is_settled.set()
        with suppress(EOFError, OSError):
            while True:
                self._handle(await protocol.receive(reader))
        self._lose(_DIED)

    def _handle(self, message: Reply | Expired | Delayed) -> None:
        if (pending := self._pending.get(message.number)) is None:
            return
        match message:
            case Reply():
                self._finish(message.number, message.outcome)
            case Expired():
                self._finish(message.number, pending.deadline.failure)
            case Delayed():
                _reschedule(pending, message.seconds, self._check_deadline, message.number)

    def _check_deadline(self, number: int) -> None:
        """Has the process end a call that is past its deadline, and kills the process if it cannot or does not."""
        pending, now = self._pending[number], time.monotonic()
        deadline = pending.deadline
        since = deadline.counts_from()
        if (left := (now if since is None else since) + deadline.seconds - now) > 0:
            _reschedule(pending, left, self._check_deadline, number)
        elif self._start.is_serial:
            _reschedule(pending, _READING_SECONDS, self._lose, deadline.failure)
        else:
            self._send(Expire(number, deadline.seconds))
            grace = min(max(deadline.seconds, _LEAST_GRACE), _MOST_GRACE)
            _reschedule(pending, grace, self._lose, deadline.failure)

    def _finish(self, number: int, outcome: Any) -> None:
        pending = self._pending[number]
        pending.timer.cancel()
        if not pending.outcome.done():
            pending.outcome.set_result(outcome)

    def _lose(self, failure: Failure) -> None:
        if not self.end_failure:
            self.end(failure)
            self._on_lost(self)

    def _sent_once(self, argument: Any) -> Any:
        """Returns what stands for an argument in a call, after sending the value of a shared one if necessary."""
        if not isinstance(argument, SharedArgument):
            return argument
        if argument is not self.shared:
            self._send(Share(argument.value))
            self.shared = argument
        return Shared

    def _send(self, message: object) -> None:
        self._writer.write(protocol.encode(message))


def _reschedule(pending: _Pending, seconds: float, action: Callable[[Any], None], argument: Any) -> None:
    """Replaces the timer of a call that has not replied."""
    pending.timer.cancel()
    pending.timer = asyncio.get_running_loop().call_later(seconds, action, argument)
