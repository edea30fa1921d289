"""Spreads calls of users' code over processes, and finds the call at fault when a process dies or gets stuck.

Nothing shows which of a process's calls brought it down. So they are divided among several new processes, and all run
again at the same time. A process that is lost again is divided again, and only a call that fails alone is blamed.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, Self

from nemo_ext.core.failures import Failure, Kind
from nemo_ext.system.coroutines import PrioritySemaphore
from nemo_ext.system.user_process.parent import Deadline, SharedArgument, UserProcess
from nemo_ext.system.user_process.protocol import Start

log = logging.getLogger(__name__)

_DIVISIONS = (
    8  # the processes among which a lost one's calls are divided; of 64 calls, none is repeated more than twice
)
_MOST_EXTRA_PROCESSES = 16  # at a time, since each holds its own copy of the user's code


class ProcessLost(Exception):
    """Raised when a lease's process was lost, perhaps through another's call. The lease has moved to a new process.

    All state in the old process is gone, so the lease's holder must begin its work again.
    """


class Lease:
    """One holder's place in a process that hosts users' code, for a series of calls. Release it, or use `with`."""

    def __init__(self, process: UserProcess, release: Callable[["Lease"], None]) -> None:
        self.process, self._release = process, release
        self.has_lost_state = False

    async def call(self, deadline: Deadline, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the hosted object, and returns its result or a `Failure`. May raise `ProcessLost`."""
        if not self.has_lost_state:
            process = self.process
            outcome = await process.call(deadline, method.__name__, *arguments)
            if not (self.has_lost_state and outcome is process.end_failure):
                return outcome
        self.has_lost_state = False
        raise ProcessLost

    def release(self) -> None:
        """Gives the place back to the pool."""
        self._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class UserPool:
    """The processes that host one piece of users' code. Use it on one event loop, and `close` it there.

    In each process, `build` loads the code and returns the hosted object. Its methods are async, and many run at once.
    With `is_serial` they may be plain, and each process has one lease at a time, whose calls run in its main thread.
    `name` says what the code is, for the log.

    A call that hung may leave a stuck thread or a held lock behind. With `replaces_after_hang`, which suits code that
    keeps no state, its process then gets no new calls, and is ended once its other calls have finished.
    """

    def __init__(
        self, name: str, build: Callable[[], Any], size: int, is_serial: bool = False, replaces_after_hang: bool = False
    ) -> None:
        self._replaces_after_hang = replaces_after_hang
        self._name, self._start, self._size = name, Start(build, is_serial), size
        self._regular: list[UserProcess] = []  # the processes that new leases go to
        self._leases: dict[UserProcess, list[Lease]] = {}  # of every process that has not gone yet
        self._isolating: set[UserProcess] = set()  # the extra processes that were started for a single lease
        self._free_processes, self._extra_permits = PrioritySemaphore(size), asyncio.Semaphore(_MOST_EXTRA_PROCESSES)
        self._is_closed = False

    def start(self) -> None:
        """Starts the processes that are not running. Otherwise the next lease does so."""
        assert not self._is_closed
        ended = [process for process in self._regular if process.end_failure]
        self._regular = [process for process in self._regular if not process.end_failure]
        while len(self._regular) < self._size:
            self._regular.append(self._new_process(ended.pop() if ended else None))

    async def lease(self, is_urgent: bool = False, shared: SharedArgument | None = None) -> Lease:
        """Returns a place in the least busy process, or in one that already has the argument `shared`.

        A serial pool waits for a free process, and serves urgent callers first.
        """
        if self._start.is_serial:
            await self._free_processes.acquire(is_urgent)
            shared = None
        self.start()
        process = min(
            self._regular, key=lambda each: (not shared or each.shared is not shared, len(self._leases[each]))
        )
        self._leases[process].append(lease := Lease(process, self._release))
        return lease

    async def call(self, deadline: Deadline, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the hosted object in any process, and returns its result or a `Failure`.

        The call is repeated if its process is lost through another call.
        """
        shared = next((each for each in arguments if isinstance(each, SharedArgument)), None)
        with await self.lease(shared=shared) as lease:
            while True:
                with suppress(ProcessLost):
                    outcome = await lease.call(deadline, method, *arguments)
                    has_hung = isinstance(outcome, Failure) and outcome.kind is Kind.HANG
                    if has_hung and self._replaces_after_hang and lease.process in self._regular:
                        self._regular.remove(lease.process)
                    return outcome

    async def close(self) -> None:
        """Kills all the processes, with every process that they have started, and waits until they have gone."""
        self._is_closed = True
        for process in self._leases:
            process.end()
        if self._leases:
            await asyncio.wait([process.gone for process in self._leases])

    def _new_process(self, predecessor: UserProcess | None, is_extra: bool = False) -> UserProcess:
        permit = self._extra_permits if is_extra else nullcontext()
        process = UserProcess(self._start, self._move_leases, permit, predecessor)
        self._leases[process] = []

        def forget(_: object) -> None:
            del self._leases[process]
            self._isolating.discard(process)

        process.gone.add_done_callback(forget)
        return process

    def _release(self, lease: Lease) -> None:
        if self._start.is_serial:
            self._free_processes.release()
        if (others := self._leases.get(lease.process)) is not None:
            others.remove(lease)
            if not others and lease.process not in self._regular:
                lease.process.end()

    def _move_leases(self, lost: UserProcess) -> None:
        """Moves the leases of a process that has died or got stuck to new processes, unless one alone is to blame."""
        leases = self._leases[lost]
        if lost in self._isolating or not leases:
            return
        if self._start.is_serial:  # a call in flight is to blame, and serial calls keep no state
            self._regular[self._regular.index(lost)] = successor = self._new_process(lost)
            successors = [successor]
        else:
            if lost in self._regular:
                log.warning("The process of %s was lost, and its %d calls are made again", self._name, len(leases))
            successors = [self._new_process(lost, is_extra=True) for _ in leases[:_DIVISIONS]]
        for lease, successor in zip(leases, itertools.cycle(successors)):
            lease.process, lease.has_lost_state = successor, not self._start.is_serial
            self._leases[successor].append(lease)
        if not self._start.is_serial:
            self._isolating.update(each for each in successors if len(self._leases[each]) == 1)
        leases.clear()
